"""Resizes, fixed and random."""

import functools
from collections.abc import Sequence
from typing import Any

from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2.functional._geometry import (
    _compute_resized_output_size,
    _do_native_uint8_resize_on_cpu,
)

from .._errors import require
from .._picture import Picture
from .._sample import Sample
from .._steps import Crop, Dialect, Resize, Step
from .checks import arithmetic, interpolation_name, require_one_leading_dim
from .crops import crop
from .draws import make_params, stand_in
from .registry import translates

_NEAREST = ("nearest", "nearest-exact")
_SMOOTH = ("bilinear", "bicubic", "lanczos")


def resize(
    picture: Picture, dialect: Dialect, size: Any, interpolation: Any, antialias: Any, max_size: Any = None
) -> Sequence[Step]:
    require(dialect is Dialect.V2 or size is not None, "v1 needs a size")
    require(size is None or isinstance(size, int) or len(size) in (1, 2), "the size is not one or two ints")
    old_size = picture.form[1:3]
    new_size = _compute_resized_output_size(old_size, size, max_size)
    return _scale(picture, dialect, old_size, new_size, interpolation, antialias)


def resized_crop(
    picture: Picture,
    dialect: Dialect,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Any,
    interpolation: Any,
    antialias: Any,
) -> Sequence[Step]:
    new_size = _compute_resized_output_size((height, width), size)
    return (
        *crop(picture, dialect, top, left, height, width),
        *_scale(picture, dialect, (height, width), new_size, interpolation, antialias),
    )


def _scale(
    picture: Picture, api: Dialect, old: Sequence[int], new: Sequence[int], interpolation: Any, antialias: Any
) -> Sequence[Step]:
    dialect, name, (height, width) = arithmetic(picture, api), interpolation_name(interpolation, api), new
    require(name in _SMOOTH or name in _NEAREST, f"{name} interpolation is not translated")
    require(type(height) is type(width) is int and height > 0 and width > 0, "the size is not a positive int")
    if dialect is Dialect.PIL:
        require(antialias is not False, "PIL always antialiases, and torchvision warns of antialias=False")
        antialias = True
    elif name == "lanczos":
        require(dialect is Dialect.V2 and antialias, "Lanczos on a tensor takes v2 and antialias=True")
    if (height, width) == old:
        return ()
    require_one_leading_dim(picture, dialect)
    require(antialias is None or type(antialias) is bool, "antialias is not a bool")
    if picture.builtin:
        require(name != "bicubic" or antialias, "DALI has no match for bicubic without antialiasing")
    elif dialect is Dialect.V2 and name == "bilinear" and not _has_fixed_point_bilinear():
        dialect = Dialect.V1
    picture.check_size(height, width)
    return (Resize(height, width, name, bool(antialias), dialect, Crop(0, 0, height, width)),)


@functools.cache
def _has_fixed_point_bilinear() -> bool:
    """On some processors v2 goes through floats, as v1 does."""
    return _do_native_uint8_resize_on_cpu(InterpolationMode.BILINEAR)


@translates(v1.Resize, v2.Resize)
def _resize(t: Any, sample: Sample) -> None:
    sample.apply(resize, size=t.size, interpolation=t.interpolation, max_size=t.max_size, antialias=t.antialias)


@translates(v2.RandomResize, v2.RandomShortestSize, v2.ScaleJitter)
def _random_resize(t: Any, sample: Sample) -> None:
    sample.apply(resize, **make_params(t, sample), interpolation=t.interpolation, antialias=t.antialias)


@translates(v1.RandomResizedCrop, v2.RandomResizedCrop)
def _random_resized_crop(t: Any, sample: Sample) -> None:
    if sample.dialect is Dialect.V1:
        drawn = t.get_params(stand_in(sample.leaves[0]), t.scale, t.ratio)
        window = dict(zip(Crop._fields, drawn, strict=True))
    else:
        window = make_params(t, sample)
    sample.apply(resized_crop, **window, size=t.size, interpolation=t.interpolation, antialias=t.antialias)
