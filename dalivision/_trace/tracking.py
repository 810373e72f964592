"""Follows the geometry of a sample's images inside a `Track`, and declines where no matrix describes it.

A picture's trail is the matrix from its pixels to the input's, with both sizes.
"""

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import get_size

from .._base.errors import Declined, UnsupportedTransform
from .._base.options import Transform
from .._io.decode import Decode
from .._io.video.decode import DecodeVideo
from .._ir.columns import Table
from .._ir.picture import Picture
from .._ir.steps import IDENTITY
from .._ir.trail import Trail
from .._registry.registry import translated_class
from .fallback import ANNOTATION_UTILITIES, Fallback
from .sample import Sample, as_meta, exact_type

_NAMES = """ColorJitter ConvertImageDtype GaussianBlur GaussianNoise Grayscale JPEG Normalize PILToTensor RGB
RandomAdjustSharpness RandomAutocontrast RandomChannelPermutation RandomEqualize RandomErasing RandomGrayscale
RandomInvert RandomPhotometricDistort RandomPosterize RandomSolarize ToDtype ToImage ToPILImage ToPureTensor
ToTensor UniformTemporalSubsample"""
# These move nothing, so a trail goes on even where torchvision has run them.
_KEEP_POSITIONS = {getattr(api, name) for name in _NAMES.split() for api in (v1, v2) if hasattr(api, name)}
_KEEP_POSITIONS |= set(ANNOTATION_UTILITIES)


def images_of(sample: Sample) -> list[Picture]:
    """Returns the sample's pending images that v2 acts on or `Track` already follows, without masks."""
    sample.open()
    for index, leaf in enumerate(sample.leaves):
        if hasattr(type(leaf), "_as_picture"):  # a lazy image may have a trail, though v2 would pass over it
            sample.leaves[index] = sample.picture(leaf)
    return [
        leaf
        for index, leaf in enumerate(sample.leaves)
        if type(leaf) is Picture and not leaf.is_mask and getattr(leaf.original, "ndim", 3) > 2
        if leaf.trail or index in sample.targets
    ]


def trail_of(sample: Sample) -> Trail | None:
    """Returns the coordinate matrix and sizes that `Track` has recorded for the sample's images, or None."""
    return next((image.trail for image in images_of(sample)), None)


def geometry_of(trail: Trail, table: Table) -> list[torch.Tensor]:
    """Returns each sample's input-to-output 3x3 matrix, input size and output size, as three tensors."""
    backwards = table.matrix(trail.matrix, np.float64).reshape(-1, 3, 3)
    if not np.linalg.det(backwards).all() or not (matrices := np.linalg.inv(backwards))[:, 2, 2].all():
        raise UnsupportedTransform("Track has no matrix for a warp that was drawn: it is degenerate.")
    sizes = (table.matrix(size, np.int64) for size in (trail.input_size, trail.size))
    return list(map(torch.from_numpy, (matrices / matrices[:, 2:, 2:] + 0.0, *sizes)))  # no -0.0


def start(sample: Sample) -> None:
    """Starts tracking each image's coordinates, from the identity matrix. Declines if their sizes differ."""
    for image in images_of(sample):
        image.trail = _new_trail(image)
    _check_alike(images_of(sample))


def check_trail(
    sample: Sample, transform: Transform, before: Trail | None, count: int, fallback: Fallback | None
) -> None:
    """Raises `Declined` unless one coordinate matrix still describes all `count` images after a transform."""
    images = images_of(sample)
    if type(transform) is Decode and transform.min_size:
        raise Declined("min_size shrinks each file by a factor of its own")
    if not (fallback and fallback.is_foreign):
        _restore_trails(images, translated_class(type(transform)), before)
    trails = [image.trail for image in images if image.trail]
    if len(trails) < max(count, len(images)):
        raise Declined(fallback.reason.split("; ")[0] if fallback else "it makes several images, or new ones")
    if len(trails) > max(count, 1) and type(transform) is not Decode:
        raise Declined("it makes several images of one")
    for trail in trails:
        if trail.problem:
            raise Declined(trail.problem)
    _check_alike(images)


def check_unambiguous(sample: Sample) -> None:
    """Raises `Declined` if the image is a plain tensor, and another one in the sample could pass for it."""
    for image in images_of(sample):
        others = (leaf for leaf in sample.leaves if leaf is not image and exact_type(leaf) is torch.Tensor)
        if image.kind is torch.Tensor and any(_is_like(as_meta(leaf), image) for leaf in others):
            raise Declined(
                "the sample has several plain tensors of the image's size, so make that a tv_tensors.Image"
            )


def _is_like(tensor: torch.Tensor, image: Picture) -> bool:
    """Returns whether a plain tensor could pass for the image: it has its size, and is no bool mask."""
    return tensor.ndim > 2 and tensor.shape[-2:] == _size_of(image) and tensor.dtype is not torch.bool


def _restore_trails(images: list[Picture], cls: type, before: Trail | None) -> None:
    """Gives a coordinate matrix to untracked images, if `cls` only decodes or moves no pixels."""
    has_moved = before is not None and before.matrix is not IDENTITY
    for image in images:
        if image.trail is None and cls in _KEEP_POSITIONS:
            image.trail = before if has_moved else _new_trail(image)
        elif image.trail is None and cls in (Decode, DecodeVideo) and not has_moved:
            image.trail = _new_trail(image)


def _check_alike(images: list[Picture]) -> None:
    """Raises `Declined` unless all images have the same tracked coordinate matrix and sizes."""
    if any(image.trail != images[0].trail for image in images[1:]):
        raise Declined("the sample's images differ in size, or have not been moved alike")


def _new_trail(image: Picture) -> Trail:
    """Returns a new record of an image's geometry for `Track`: its current size and the identity matrix."""
    return Trail(_size_of(image), _size_of(image))


def _size_of(image: Picture) -> tuple[int, int]:
    """Returns an image's height and width."""
    height, width = get_size(as_meta(image)) if image.unsupported_reason else image.form[1:3]
    return height, width
