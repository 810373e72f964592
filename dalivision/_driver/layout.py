"""Gives `channels_last` to the images of a result that our kernels have not written, such as a fallback's."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torchvision import tv_tensors

from .._base.options import Settings
from .._ir.picture import PIL_IMAGE, Picture

_IMAGES = (tv_tensors.Image, tv_tensors.Video)


def in_memory_format(result: Any, settings: Settings, sample: object = None) -> Any:
    """Collating drops the types that tell an image from a mask, so a batch comes with a `sample` of it."""
    if not settings.channels_last:
        return result
    is_image = _are_images(tree_leaves(result), 4) if sample is None else _are_images(tree_leaves(sample), 3)

    def converted(leaf: Any) -> Any:
        is_due = isinstance(leaf, torch.Tensor) and leaf.ndim == 4 and next(is_image, False)
        if not is_due or leaf.is_contiguous(memory_format=torch.channels_last):
            return leaf
        return leaf.contiguous(memory_format=torch.channels_last).as_subclass(type(leaf))

    return tree_map(converted, result)


def _are_images(leaves: Sequence[Any], dims: int) -> Iterator[bool]:
    """For each leaf of these many dims. As in v2, plain tensors are images only if nothing else is."""
    kinds = [leaf.kind if type(leaf) is Picture else type(leaf) for leaf in leaves]
    has_typed_image = any(issubclass(kind, (PIL_IMAGE, *_IMAGES)) for kind in kinds)
    for leaf, kind in zip(leaves, kinds, strict=True):
        if len(getattr(leaf, "shape", ())) == dims:
            yield issubclass(kind, _IMAGES) if has_typed_image else kind is torch.Tensor
