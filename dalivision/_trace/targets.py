"""Decides which of a sample's leaves are its images, by torchvision's v2 rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torchvision import tv_tensors

from .._base.containers import map_leaves
from .._ir.picture import PIL_IMAGE, Picture

IMAGE_KINDS = (PIL_IMAGE, tv_tensors.Image, tv_tensors.Video)


def kind_of(leaf: object) -> type:
    """Returns a leaf's type or, for a pending or lazy image, the type that it will have once computed."""
    return leaf.kind if type(leaf) is Picture else getattr(type(leaf), "_real_class", type(leaf))


def find_images(leaves: Sequence[object]) -> tuple[list[int], list[int]]:
    """Returns the indices of the images, and those of the masks, boxes and key points.

    The images are all PIL images, `Image`s and `Video`s or, only if there is none, the first plain tensor.
    """
    images, annotations, plain = list[int](), list[int](), list[int]()
    for index, leaf in enumerate(leaves):
        kind = leaf.kind if type(leaf) is Picture else type(leaf)
        if kind is not torch.Tensor and issubclass(kind, (PIL_IMAGE, tv_tensors.TVTensor)):
            (images if issubclass(kind, IMAGE_KINDS) else annotations).append(index)
        elif not plain and issubclass(kind, torch.Tensor):
            plain.append(index)
    return images or plain, annotations


def find_result_images(leaves: Sequence[Any]) -> list[int]:
    """Returns the indices of a result's images. Unlike in an input, several plain tensors may be views."""
    images, _ = find_images(leaves)
    if images and issubclass(kind_of(leaves[images[0]]), IMAGE_KINDS):
        return images
    return [n for n, leaf in enumerate(leaves) if kind_of(leaf) is torch.Tensor and len(leaf.shape) > 2]


def with_channels_last(result: Any, sample_leaves: Sequence[Any], dims: int) -> Any:
    """Returns the result with its 4-D images in `channels_last`, such as those that a fallback has made.

    Collating drops the types that tell an image from a mask, so those are read from the leaves of one
    sample, in which the images have `dims` dims.
    """
    images = find_result_images(sample_leaves)
    is_image = (n in images for n, x in enumerate(sample_leaves) if len(getattr(x, "shape", ())) == dims)

    def convert(leaf: Any) -> Any:
        is_due = isinstance(leaf, torch.Tensor) and leaf.ndim == 4 and next(is_image, False)
        if is_due and not leaf.is_contiguous(memory_format=torch.channels_last):
            return leaf.contiguous(memory_format=torch.channels_last).as_subclass(type(leaf))
        return leaf

    return map_leaves(convert, result)
