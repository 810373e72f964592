"""Which bound holds for which transform, input and lowering."""

import copy

import numpy as np
import PIL.Image
import torch
from torch.utils._pytree import tree_flatten
from torchvision.transforms import v2

import dalivision
from dalivision._base.versions import check_interpolation, resizes_bytes_in_fixed_point
from tests.support.catalogue import CASES, RESIZE_KINDS, Case
from tests.support.oracle import (
    BUILTIN,
    IDENTICAL,
    LOWERINGS,
    ONE_LEVEL,
    Bound,
    RngStates,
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
    errors, value = [], _first_image(value)
    for mine, other in image_pairs(ours, theirs):
        error = error_of(mine, other)
        levels = error * (255 / case.scale if other.dtype.kind == "f" else 1)
        errors.append(levels)
        if "builtin" not in lowering:
            _check_kernels(case, value, other, error, levels, lowering, seed)
        else:
            _check_builtin(case, value, other, error, levels, lowering, seed, is_photo)
    return errors


def checking(transform, lowering):
    """Returns a function that runs `transform` alone in that lowering, and holds the call to the contract.

    A container stays torchvision's, with each of its members checked.
    """
    if isinstance(transform, torch.nn.Sequential):
        transform = v2.Compose(list(transform))
    if hasattr(transform, "transforms") and type(transform).__module__.startswith("torchvision."):
        container = copy.copy(transform)
        vars(container)["transforms"] = [checking(each, lowering) for each in transform.transforms]
        return container

    def run(*inputs):
        value, seed = inputs if len(inputs) > 1 else inputs[0], RngStates()
        check(_case_for(transform, value), value, lowering, seed, is_photo=False)
        seed.restore()
        return dalivision.Compose([transform], **LOWERINGS[lowering])(value)

    return run


def _case_for(transform, value):
    """Returns the transform with its row of the contract, and with the scale of the floats in `value`."""
    known = [case for case in CASES if type(case.transform) is type(transform)]
    kinds, mode = {case.kind for case in known}, check_interpolation(getattr(transform, "interpolation", 0))
    kind = next((case.kind for case in known if case.transform is transform), None)
    if kind is None and "bilinear resize" in kinds:
        kind = RESIZE_KINDS[mode]
    elif kind is None and "nearest warp" in kinds and RESIZE_KINDS[mode] == "nearest resize":
        kind = "nearest warp"
    elif kind is None:
        kind = next((each for each in ("chain", "preset") if each in kinds), "blend")
    image = _first_image(value)
    is_float = torch.is_tensor(image) and image.is_floating_point() and image.numel()
    magnitude = max(1, image.nan_to_num(0, 0, 0).abs().max().item()) if is_float else 1
    return Case(transform, kind, magnitude * max((case.scale for case in known), default=1))


def _first_image(sample):
    leaves = tree_flatten(sample)[0]
    return next((x for x in leaves if isinstance(x, PIL.Image.Image) or getattr(x, "ndim", 0) > 2), sample)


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
        _check_builtin_chain(case, levels, is_photo)
    elif case.kind == "cubic resize":
        assert not is_photo or min(other.shape[-2:]) < 64 or levels.mean() < 0.5
        _check_slope(case, value, lowering, seed)
    elif case.kind in ("bilinear resize", "preset"):
        assert levels[..., 1:-1, 1:-1].max(initial=0) <= 1.001
    else:
        assert error.max(initial=0) <= limit_of(BUILTIN, other, case.scale)


def _check_builtin_chain(case, levels, is_photo):
    """A threshold magnifies a level's difference, and a tie in a warp may move a row or a column."""
    is_resize = "Resize" in case.name  # timm's or open_clip's, which may draw a cubic filter
    assert not is_photo or levels.mean() < 0.5
    for bound, share in ((1, 0.85), (8, 0.995)) if is_resize else ((1, 0.97), (2, 0.995)):
        lines = 0 if is_photo or not levels.size else sum(levels.size // side for side in levels.shape[-2:])
        assert (levels > bound + 0.001).sum() <= (1 - share) * levels.size + lines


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
