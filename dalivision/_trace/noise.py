"""torch draws noise in the order of an image's memory, and our results are always contiguous.

So where torchvision's pixels would lie in another order by then, it has to make them itself.
"""

import functools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torchvision import transforms as v1
from torchvision.transforms import v2

from .._base.options import Transform
from .._ir.picture import PIL_IMAGE, Picture
from .._registry.patches import names_in
from .._registry.registry import RULES, members
from .fallback import Fallback
from .sample import Sample

KEEPS_LAYOUT = Fallback("later noise is drawn in the order in which torchvision stores this", by_design=True)
_INTERLEAVING = (v2.ToImage, v1.PILToTensor, v2.PILToTensor)
_LAMBDAS = (v1.Lambda, v2.Lambda)
_NOISY_NAMES = {"rand_like", "randn_like", "randint_like", "empty_like", "poisson", "gaussian_noise"}


def last_noise(transforms: Sequence[Transform]) -> int:
    """The index of the last transform that draws such noise or holds one that does, or else -1."""
    for index in reversed(range(len(transforms))):
        each = transforms[index]
        if last_noise(list(held)) >= 0 if (held := members(each)) else draws_noise(each):
            return index
    return -1


def draws_noise(transform: Any) -> bool:
    """Of a user's code, only the names that it uses itself are known, and not those of what it calls."""
    kind: type = type(transform)
    if kind in _LAMBDAS:
        return draws_noise(transform.lambd)
    if kind is functools.partial:
        return draws_noise(transform.func)
    if kind is types.FunctionType or kind is types.MethodType:
        return _uses_noisy_name(getattr(transform, "__code__", None))
    return kind not in RULES and _has_noisy_method(kind)


@functools.lru_cache(256)
def _has_noisy_method(cls: type) -> bool:
    methods = (getattr(x, "__func__", x) for base in cls.__mro__ for x in vars(base).values())
    return issubclass(cls, v2.GaussianNoise) or any(
        _uses_noisy_name(method.__code__)
        for method in methods
        if type(method) is types.FunctionType and method.__module__ != torch.nn.Module.__module__
    )


@functools.lru_cache(1024)
def _uses_noisy_name(code: types.CodeType | None) -> bool:
    return code is not None and any(name in _NOISY_NAMES for name, _ in names_in(code))


def holds_tensor(sample: Sample) -> bool:
    """Unlike a PIL image, one has a layout that a user's code may change."""
    return any(
        leaf.kind is not PIL_IMAGE if type(leaf) is Picture else torch.is_tensor(leaf) and leaf.ndim > 2
        for leaf in tree_leaves(sample.value())
    )


def has_own_layout(transform: Any, sample: Sample) -> bool:
    """Whether torchvision's result of this transform may not be contiguous, though it is no mere crop."""
    if members(transform):
        return False  # they are asked in their turn
    if isinstance(transform, v2.RandomRotation) and transform.degrees[0] == transform.degrees[1]:
        return transform.degrees[0] % 180 == 90
    return any(
        isinstance(transform, _INTERLEAVING) if picture.kind is PIL_IMAGE else _is_permuted(picture.original)
        for picture in sample.pictures()
    )


def _is_permuted(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_nested:
        return False
    strides = [
        stride for stride, length in zip(value.stride(), value.shape, strict=True) if stride and length > 1
    ]
    return strides != sorted(strides, reverse=True)
