"""The parity contract, as assertions against torchvision."""

import random
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from dalivision._base import cuda
from dalivision._base.versions import KeyPoints
from dalivision._registry.registry import walk

NEEDS_CUDA = pytest.mark.skipif(not cuda.is_available(), reason="there is no CUDA device")
NEEDS_HARDWARE = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
LOWERINGS = {
    "kernels": {},
    "builtin": {"operators": "builtin"},
    "cuda": {"device": "cuda"},
    "cuda-builtin": {"device": "cuda", "operators": "builtin"},
}
EACH_KERNELS = ["kernels", pytest.param("cuda", marks=NEEDS_CUDA)]
EACH_BUILTIN = ["builtin", pytest.param("cuda-builtin", marks=NEEDS_HARDWARE)]
EACH_LOWERING = [*EACH_KERNELS, *EACH_BUILTIN]


class Bound(NamedTuple):
    """The largest error in levels for integers, and in value for floats in [0, 1]."""

    levels: float
    floats: float


IDENTICAL = Bound(0, 1e-6)
ONE_LEVEL = Bound(1, 1e-4)
BUILTIN = Bound(1, 1 / 255)


class Outcome(NamedTuple):
    value: object
    error: Exception | None
    state: tuple


class RngStates:
    """The present states of the three global RNGs, which `seed_all` takes in place of a seed."""

    def __init__(self):
        self.states = torch.get_rng_state(), random.getstate(), np.random.get_state()

    def restore(self):
        setters = torch.set_rng_state, random.setstate, np.random.set_state
        for set_state, state in zip(setters, self.states, strict=True):
            set_state(state)


def seed_all(seed):
    if isinstance(seed, RngStates):
        return seed.restore()
    # torch.manual_seed formats a traceback for each kind of device that is not in use, which is slow.
    (torch.manual_seed if torch.cuda.is_available() else torch.default_generator.manual_seed)(seed)
    random.seed(seed)
    np.random.seed(seed)


def random_state():
    _, words, *rest = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), words.tobytes(), rest


def attempt(function, inputs, seed):
    seed_all(seed)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torchvision\.")
            return Outcome(function(*inputs), None, random_state())
    except Exception as error:
        return Outcome(None, error, ())


def moved(value, device):
    return tree_map_only(torch.Tensor, lambda leaf: leaf.to(device), value)


def in_torchvision(transforms, is_on_gpu):
    """The oracle. It runs on the CPU, except for transforms that draw on the device of their input."""

    def on_gpu(transform):
        return lambda *inputs: moved(transform(*moved(inputs, "cuda")), "cpu")

    if not is_on_gpu:
        return v2.Compose(transforms)
    names = [{type(member).__name__ for member in walk([each])} for each in transforms]
    pairs = zip(transforms, names, strict=True)
    compose = v2.Compose([on_gpu(each) if own & {"AugMix", "GaussianNoise"} else each for each, own in pairs])
    return lambda *inputs: moved(compose(*inputs), "cuda")


def both(transforms, *inputs, lowering="kernels", seed=0, may_refuse=False, **options):
    """Our result and torchvision's, after checking all that must always be identical.

    Only with `may_refuse` may torchvision refuse the input. We must then raise the same type of exception,
    and both results are None.
    """
    before = tree_map(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, inputs)
    ours = attempt(dalivision.Compose(transforms, **LOWERINGS[lowering], **options), inputs, seed)
    for old, new in zip(tree_flatten(before)[0], tree_flatten(inputs)[0], strict=True):
        if torch.is_tensor(old) and not old.is_meta and not _are_plainly_equal(new, old):
            torch.testing.assert_close(new, old, rtol=0, atol=0, equal_nan=True, msg="the input was modified")
    theirs = attempt(in_torchvision(transforms, "cuda" in lowering), inputs, seed)
    if theirs.error is not None:
        if not may_refuse:
            raise theirs.error
        assert type(ours.error) is type(theirs.error), f"we gave {ours.error!r}, torchvision {theirs.error!r}"
        return None, None
    if ours.error is not None:
        raise ours.error
    assert ours.state == theirs.state, "the generators are in another state"
    return ours.value, theirs.value


def _are_plainly_equal(first, second):
    """It is many times quicker than `assert_close`, which knows NaN and sparse tensors too."""
    is_dense = first.layout is torch.strided and not first.is_nested
    return is_dense and first.dtype is second.dtype and torch.equal(first, second)


def image_pairs(ours, theirs):
    """Checks that all but the pixels of images are identical, and returns those as pairs of arrays."""
    (our_leaves, our_structure), (their_leaves, their_structure) = tree_flatten(ours), tree_flatten(theirs)
    assert our_structure == their_structure
    pairs = []
    for mine, other in zip(our_leaves, their_leaves, strict=True):
        assert type(mine) is type(other)
        if isinstance(other, PIL.Image.Image):
            assert (mine.mode, mine.size, mine.getpalette()) == (other.mode, other.size, other.getpalette())
            pairs.append(tuple(np.atleast_3d(np.asarray(x)).transpose(2, 0, 1) for x in (mine, other)))
        elif not torch.is_tensor(other):
            np.testing.assert_equal(mine, other)
        elif other.ndim < 3 or isinstance(other, tv_tensors.Mask | KeyPoints):
            assert vars(mine) == vars(other)  # format, canvas size and clamping mode
            torch.testing.assert_close(mine.cpu(), other.cpu(), rtol=0, atol=0, equal_nan=True)
        else:
            assert (mine.shape, mine.dtype, mine.device) == (other.shape, other.dtype, other.device)
            pairs.append(tuple(_as_array(x) for x in (mine, other)))
    return pairs


def _as_array(tensor):
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def error_of(mine, other):
    """The absolute difference. Where a value is not finite, it has to be the same on both sides."""
    if np.array_equal(mine, other):
        return np.zeros(other.shape)
    mine, other = mine.astype(np.float64), other.astype(np.float64)
    with np.errstate(invalid="ignore"):
        is_same = (mine == other) | (np.isnan(mine) & np.isnan(other))
        return np.where(is_same, 0, np.nan_to_num(np.abs(mine - other), nan=np.inf, posinf=np.inf))


def limit_of(bound, array, scale=1):
    return bound.floats * scale if array.dtype.kind == "f" else bound.levels


def assert_close(ours, theirs, bound=IDENTICAL, scale=1):
    for mine, other in image_pairs(ours, theirs):
        assert np.array_equal(mine, other) or error_of(mine, other).max() <= limit_of(bound, other, scale)


def assert_same(ours, theirs):
    assert_close(ours, theirs, Bound(0, 0))


def assert_batch_ends_as_the_loop(compose, samples, seed):
    """Uncollated, `batch` ends as a loop over torchvision's Compose, and has the bits of a loop over ours.

    With our kernels, nearly all values are within a level of torchvision's. DALI's operators differ by more
    in resizes and at ties, which later steps spread, so there each transform is held to its own bound.
    """
    batched = attempt(lambda: compose.batch(samples, collate=False), [], seed)
    with mock.patch("dalivision._driver.run.try_cached_plan", return_value=None):  # it forces eager tracing
        looped = attempt(lambda: list(map(compose, samples)), [], seed)
    theirs = attempt(lambda: list(map(in_torchvision(compose.transforms, compose.device), samples)), [], seed)
    for other in (theirs, looped):
        assert (type(batched.error), batched.state) == (type(other.error), other.state), other.error
    assert_same(batched.value, looped.value)
    levels = np.concatenate(
        [[], *(_levels_apart(*pair) for pair in image_pairs(batched.value, theirs.value))]
    )
    if compose.operators == "auto":
        assert (levels > 1.001).sum() <= 0.005 * len(levels)
    elif (levels > 1.001).any():
        from tests.support import contract  # which imports this module

        lowering = "cuda-builtin" if compose.device else "builtin"
        stepwise = v2.Compose([contract.checking(each, lowering) for each in compose.transforms])
        outcome = attempt(lambda: list(map(stepwise, samples)), [], seed)
        if outcome.error:
            raise outcome.error
        # DALI rounds once for a conversion and Normalize together, and twice for the two apart.
        assert_close(batched.value, outcome.value, Bound(0, 1e-6), scale=1000)


def _levels_apart(mine, other):
    """Floats that have been normalized, or never scaled, span more than 1."""
    if np.array_equal(mine, other):
        return np.zeros(other.size)
    finite = other[np.isfinite(other)].astype(np.float64)
    span = max(finite.max(initial=0) - finite.min(initial=0), 1) if other.dtype.kind == "f" else 255
    return error_of(mine, other).ravel() * 255 / span


def assert_parity(transforms, *inputs, bound=IDENTICAL, scale=1, lowering="kernels", **options):
    """Returns our result."""
    ours, theirs = both(transforms, *inputs, lowering=lowering, **options)
    assert_close(ours, theirs, max(bound, BUILTIN) if "builtin" in lowering else bound, scale)
    return ours


def assert_refused(transforms, *inputs, **options):
    assert both(transforms, *inputs, may_refuse=True, **options) == (None, None)


def accepted_by_torchvision(transforms, values, seeds):
    compose = v2.Compose(transforms)
    return [value for value in values if all(attempt(compose, [value], seed).error is None for seed in seeds)]
