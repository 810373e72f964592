"""Keeps the trail of a sample's images from one transform to the next, and refuses where it breaks."""

from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import get_size

from .._base.errors import Declined
from .._base.options import Transform
from .._io.decode import Decode
from .._io.video.decode import DecodeVideo
from .._ir.picture import Picture
from .._ir.trail import Trail
from .fallback import ANNOTATION_UTILITIES, Fallback
from .registry import translated_class
from .sample import Sample, as_meta

_NAMES = """ColorJitter ConvertImageDtype GaussianBlur GaussianNoise Grayscale JPEG Normalize PILToTensor RGB
RandomAdjustSharpness RandomAutocontrast RandomChannelPermutation RandomEqualize RandomErasing RandomGrayscale
RandomInvert RandomPhotometricDistort RandomPosterize RandomSolarize ToDtype ToImage ToPILImage ToPureTensor
ToTensor UniformTemporalSubsample"""
# These move nothing, so a trail goes on even where torchvision has run them.
_KEEP_POSITIONS = {getattr(api, name) for name in _NAMES.split() for api in (v1, v2) if hasattr(api, name)}
_KEEP_POSITIONS |= {Decode, DecodeVideo, *ANNOTATION_UTILITIES}


def trail_of(sample: Sample) -> Trail | None:
    """That of all its images. It is None if the sample has none yet, as before a Decode."""
    sample.open()
    return next((image.trail for image in sample.images()), None)


def start(sample: Sample) -> None:
    sample.open()
    for image in sample.images():
        size = _size_of(image)
        image.trail = Trail(size, size)
    _check_alike(sample)


def carry_on(
    sample: Sample, transform: Transform, before: Trail | None, count: int, fallback: Fallback | None
) -> None:
    """Declines unless the trail leads through the transform, which was given `count` images."""
    sample.open()
    images, is_foreign = sample.images(), fallback is not None and fallback.is_foreign
    if type(transform) is Decode and transform.min_size:
        raise Declined("min_size shrinks each file by a factor of its own")
    is_turned = type(transform) is Decode and transform.apply_exif_orientation and before is not None
    if translated_class(type(transform)) in _KEEP_POSITIONS and not (is_foreign or is_turned):
        for image in images:
            image.trail = image.trail or before or Trail(_size_of(image), _size_of(image))
    elif len(images) > max(count, 1):
        raise Declined("it makes several images of one")
    if (count and not images) or any(image.trail is None for image in images):
        raise Declined(_why_lost(fallback))
    if problem := next(
        (image.trail.problem for image in images if image.trail and image.trail.problem), None
    ):
        raise Declined(problem)
    _check_alike(sample)


def _why_lost(fallback: Fallback | None) -> str:
    if fallback is None:
        return "it gives an image whose origin is not known"
    return fallback.reason.split("; ")[0]


def _check_alike(sample: Sample) -> None:
    first, *others = [image.trail for image in sample.images()] or [None]
    if any(each != first for each in others):
        raise Declined("the sample's images differ in size, or have not been moved alike")


def _size_of(image: Picture) -> tuple[int, int]:
    height, width = get_size(as_meta(image)) if image.unsupported_reason else image.form[1:3]
    return height, width
