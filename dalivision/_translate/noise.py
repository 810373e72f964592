"""GaussianNoise draws in the order of its input's memory, and our results are always contiguous.

So where torchvision's pixels would lie in another order by then, it has to make them itself.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from .._base.options import Transform
from .._ir.picture import PIL_IMAGE
from .fallback import Fallback
from .registry import members
from .sample import Sample

KEEPS_LAYOUT = Fallback(
    "a later GaussianNoise draws in the order in which torchvision stores this", by_design=True
)
_INTERLEAVING = (v2.ToImage, v1.PILToTensor, v2.PILToTensor)


def last_noise(transforms: Sequence[Transform]) -> int:
    """The index of the last transform that is a GaussianNoise or holds one, or else -1."""
    for index in reversed(range(len(transforms))):
        each = transforms[index]
        if isinstance(each, v2.GaussianNoise) or ((held := members(each)) and last_noise(list(held)) >= 0):
            return index
    return -1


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
