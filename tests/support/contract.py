"""Which bound holds for which transform, input and lowering."""

import numpy as np
import PIL.Image
import torch
from torchvision.transforms import v2

from dalivision._base.versions import resizes_bytes_in_fixed_point
from tests.support.oracle import (
    BUILTIN,
    IDENTICAL,
    LOWERINGS,
    ONE_LEVEL,
    Bound,
    assert_same,
    attempt,
    both,
    error_of,
    image_pairs,
    limit_of,
    moved,
)


def check(case, value, lowering, seed, is_photo=True, **options):
    """Holds one call to the contract, and returns its errors in levels, or None if it was refused."""
    if type(case.transform).__module__ == "timm.data.auto_augment" and not isinstance(value, PIL.Image.Image):
        # timm refuses a tensor only if an operation is drawn, so strict may refuse before timm does.
        value = moved(value, LOWERINGS[lowering].get("device", "cpu"))
        assert_same(*both([case.transform], value, lowering=lowering, seed=seed, may_refuse=True))
        return None
    ours, theirs = both([case.transform], value, lowering=lowering, seed=seed, may_refuse=True, **options)
    if theirs is None:
        return None
    errors = []
    for mine, other in image_pairs(ours, theirs):
        error = error_of(mine, other)
        levels = error * (255 / case.scale if other.dtype.kind == "f" else 1)
        errors.append(levels)
        if "builtin" not in lowering:
            _check_kernels(case, value, other, error, levels, lowering, seed)
        else:
            _check_builtin(case, value, other, error, levels, lowering, seed, is_photo)
    return errors


def _check_kernels(case, value, other, error, levels, lowering, seed):
    is_pil = isinstance(value, PIL.Image.Image)
    if case.kind == "nearest warp":
        return _check_ties(case, value, error, lowering, seed)
    if case.kind == "chain":
        return _check_chain(levels, 0.995)
    bound = ONE_LEVEL
    if case.kind in ("exact", "nearest resize") or (
        "resize" in case.kind and case.name[:2] == "v2" and not is_pil and not _goes_through_floats(case)
    ):
        bound = (
            ONE_LEVEL
            if other.dtype.kind == "f" and case.kind not in ("exact", "nearest resize")
            else IDENTICAL
        )
    elif case.kind == "preset":  # a level of the resized uint8 image, as a float
        bound = Bound(1, 1 / 255 + 1e-6)
    assert error.max(initial=0) <= limit_of(bound, other, case.scale)
    return None


def _goes_through_floats(case):
    """As v1 does everywhere, v2 does without AVX2, and with AVX-512 before torchvision 0.24."""
    return case.kind == "bilinear resize" and not resizes_bytes_in_fixed_point(v2.InterpolationMode.BILINEAR)


def _check_builtin(case, value, other, error, levels, lowering, seed, is_photo):
    if case.kind.startswith("nearest"):
        _check_ties(case, value, error, lowering, seed)
    elif case.kind == "chain":
        # A level's difference before a threshold, or a tie in a warp, is magnified by what follows.
        assert np.median(levels) <= 1.001
        assert levels.mean() < 1.5
    elif case.kind == "cubic resize":
        assert not is_photo or min(other.shape[-2:]) < 64 or levels.mean() < 0.5
        _check_slope(case, value, lowering, seed)
    elif case.kind in ("bilinear resize", "preset"):
        assert levels[..., 1:-1, 1:-1].max(initial=0) <= 1.001
    else:
        assert error.max(initial=0) <= limit_of(BUILTIN, other, case.scale)


def _check_slope(case, value, lowering, seed):
    """Cubic filters differ on noise and at the edges. On a slope they agree where each pixel comes from."""
    height, width = v2.functional.get_size(value)
    if not height * width:
        return  # there is no slope to put on it
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    slope = torch.stack([rows, columns, rows]).float()
    if isinstance(value, PIL.Image.Image):
        slope = v2.functional.to_pil_image(slope.byte())
    ((mine, other),) = image_pairs(*both([case.transform], slope, lowering=lowering, seed=seed))
    sizes = zip(_source_size(case, slope, seed), other.shape[1:], strict=True)
    for axis, (old, new) in enumerate(sizes):
        shift = np.expand_dims(_shift_at_the_edges(old, new, case.transform.interpolation), 1 - axis)
        error = np.abs(mine[axis].astype(float) - other[axis] - shift)
        assert error.max() <= 0.1 * max(old / new, 1) + (other.dtype.kind != "f")


def _shift_at_the_edges(old, new, interpolation):
    """Where a filter reaches outside, DALI repeats the edge and torchvision renormalizes the weights.

    That moves an output pixel's centre of mass by this many source pixels.
    """
    scale, centres = max(old / new, 1), (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.arange(-int(3 * scale) - 1, old + int(3 * scale) + 1)
    x = np.abs(taps - centres) / scale
    if interpolation in (v2.InterpolationMode.BICUBIC, PIL.Image.BICUBIC):
        weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5 * (x < 2))
    else:
        weights = np.sinc(x) * np.sinc(x / 3) * (x < 3)
    inside = weights * (taps >= 0) * (taps < old)
    return weights @ taps.clip(0, old - 1) / weights.sum(1) - inside @ taps / inside.sum(1)


def _source_size(case, image, seed):
    """That of the window which the transform resizes."""
    t = case.transform
    if hasattr(t, "get_params"):
        return attempt(t.get_params, [image, t.scale, t.ratio], seed).value[2:]
    return v2.functional.get_size(image)


def _check_chain(levels, share):
    """For a transform of several steps, each of which has a case of its own."""
    assert (levels <= 1.001).mean() >= share


def _check_ties(case, value, error, lowering, seed):
    """Where the pixel differs, it is the one beside it in the source, and the coordinate was a tie."""
    if not error.any():
        return
    is_pil = isinstance(value, PIL.Image.Image)
    height, width = v2.functional.get_size(value)
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    ramp = torch.stack([rows, columns, rows]) + 2  # clear of the fills
    ramp = v2.functional.to_pil_image(ramp.byte()) if is_pil else ramp.float()
    ((mine, other),) = image_pairs(*both([case.transform], ramp, lowering=lowering, seed=seed))
    mine, other = mine[:2].astype(float), other[:2].astype(float)
    differs = (mine != other).any(axis=0)
    assert not (error.reshape(-1, *differs.shape).any(axis=0) & ~differs).any()
    is_inside = (mine >= 2).all(axis=0) & (other >= 2).all(axis=0)
    assert np.abs(mine - other)[:, is_inside].max(initial=0) <= 1
    distances = _distance_from_tie(case, ramp, mine, other, seed)
    assert distances[(mine != other) & is_inside].max(initial=0) < 2e-3


def _distance_from_tie(case, ramp, mine, other, seed):
    if case.kind == "nearest resize":
        return _resize_tie_distance(case, ramp, other.shape[1:], seed)
    smooth = type(case.transform).__new__(type(case.transform))
    vars(smooth).update(vars(case.transform), interpolation=v2.InterpolationMode.BILINEAR)
    exact = attempt(smooth, [ramp], seed).value[:2].numpy()
    # Near the source's edge the fill is blended in, and the ramp no longer tells the coordinate.
    sides = np.array(ramp.shape[1:]).reshape(2, 1, 1)
    is_clear = ((np.minimum(mine, other) > 2) & (np.maximum(mine, other) < sides + 1)).all(axis=0)
    return np.abs(exact - (mine + other) / 2) * is_clear


def _resize_tie_distance(case, ramp, size, seed):
    source = _source_size(case, ramp, seed)
    is_exact = (
        isinstance(ramp, PIL.Image.Image)
        or case.transform.interpolation is v2.InterpolationMode.NEAREST_EXACT
    )
    positions = [(np.arange(new) + 0.5 * is_exact) * old / new for old, new in zip(source, size, strict=True)]
    return np.stack(np.meshgrid(*[np.abs(each - each.round()) for each in positions], indexing="ij"))
