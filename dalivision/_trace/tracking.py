"""Keeps the trail of a sample's images from one transform to the next, and refuses where it breaks."""

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import get_size

from .._base.errors import Declined
from .._base.options import Transform
from .._io.decode import Decode
from .._io.video.decode import DecodeVideo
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
    """Those that v2 acts on, and any that have come from those."""
    sample.open()
    return [
        leaf
        for index, leaf in enumerate(sample.leaves)
        if type(leaf) is Picture and not leaf.is_mask and getattr(leaf.original, "ndim", 3) > 2
        if leaf.trail or index in sample.targets
    ]


def trail_of(sample: Sample) -> Trail | None:
    """That of all its images. It is None if the sample has none yet, as before a Decode."""
    return next((image.trail for image in images_of(sample)), None)


def start(sample: Sample) -> None:
    for image in images_of(sample):
        image.trail = _new_trail(image)
    _check_alike(images_of(sample))


def carry_on(
    sample: Sample, transform: Transform, before: Trail | None, count: int, fallback: Fallback | None
) -> None:
    """Declines unless the trail leads through the transform, which was given `count` images."""
    images = images_of(sample)
    if type(transform) is Decode and transform.min_size:
        raise Declined("min_size shrinks each file by a factor of its own")
    if not (fallback and fallback.is_foreign):
        _mend(images, translated_class(type(transform)), before)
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
    """v2 takes the first plain tensor for the image, but a user's code may mean another."""
    for image in images_of(sample):
        others = (leaf for leaf in sample.leaves if leaf is not image and exact_type(leaf) is torch.Tensor)
        if image.kind is torch.Tensor and any(_is_like(as_meta(leaf), image) for leaf in others):
            raise Declined(
                "the sample has several plain tensors of the image's size, so make that a tv_tensors.Image"
            )


def _is_like(tensor: torch.Tensor, image: Picture) -> bool:
    return tensor.ndim > 2 and tensor.shape[-2:] == _size_of(image) and tensor.dtype is not torch.bool


def _mend(images: list[Picture], cls: type, before: Trail | None) -> None:
    """Gives a trail to each image that a stock transform has decoded, or has left in place."""
    has_moved = before is not None and before.matrix is not IDENTITY
    for image in images:
        if image.trail is None and cls in _KEEP_POSITIONS:
            image.trail = before if has_moved else _new_trail(image)
        elif image.trail is None and cls in (Decode, DecodeVideo) and not has_moved:
            image.trail = _new_trail(image)


def _check_alike(images: list[Picture]) -> None:
    if any(image.trail != images[0].trail for image in images[1:]):
        raise Declined("the sample's images differ in size, or have not been moved alike")


def _new_trail(image: Picture) -> Trail:
    return Trail(_size_of(image), _size_of(image))


def _size_of(image: Picture) -> tuple[int, int]:
    height, width = get_size(as_meta(image)) if image.unsupported_reason else image.form[1:3]
    return height, width
