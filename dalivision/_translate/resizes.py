"""Resizes, fixed and random."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from .._errors import require
from .._picture import Picture
from .._sample import Sample
from .._steps import Crop, Dialect, Resize, Step
from .._versions import TENSORS_HAVE_LANCZOS, resized_size, resizes_bytes_in_fixed_point
from .checks import arithmetic, interpolation_name, require_one_leading_dim
from .crops import crop
from .draws import below, make_params, real_cell, size_of
from .registry import translates
from .repeats import Redraw, same_steps

_FILTERS = ("nearest", "nearest-exact", "bilinear", "bicubic", "lanczos")


def resize(
    picture: Picture, dialect: Dialect, size: Any, interpolation: Any, antialias: Any, max_size: Any = None
) -> Sequence[Step]:
    require(dialect is Dialect.V2 or size is not None, "v1 needs a size")
    require(size is None or isinstance(size, int) or len(size) in (1, 2), "the size is not one or two ints")
    old_size = picture.form[1:3]
    new_size = resized_size(old_size, size, max_size)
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
    new_size = size if type(size) is tuple and len(size) == 2 else resized_size((height, width), size)
    return (
        *crop(picture, dialect, top, left, height, width),
        *_scale(picture, dialect, (height, width), new_size, interpolation, antialias),
    )


def _scale(
    picture: Picture, api: Dialect, old: Sequence[int], new: Sequence[int], interpolation: Any, antialias: Any
) -> Sequence[Step]:
    dialect, name, (height, width) = arithmetic(picture, api), interpolation_name(interpolation, api), new
    require(name in _FILTERS, "box and Hamming interpolation are not translated; use bilinear or bicubic")
    require(type(height) is type(width) is int and height > 0 and width > 0, "the size is not a positive int")
    if dialect is Dialect.PIL:
        require(
            antialias is not False,
            "PIL always antialiases, and torchvision warns of antialias=False; set it to True",
        )
        antialias = True
    elif name == "lanczos":
        require(
            TENSORS_HAVE_LANCZOS and dialect is Dialect.V2 and antialias,
            "Lanczos on a tensor takes v2 from torchvision 0.27, and antialias=True",
        )
    if (height, width) == old:
        return ()
    require_one_leading_dim(picture, dialect)
    require(antialias is None or type(antialias) is bool, "antialias is not a bool")
    if picture.builtin:
        require(
            name != "bicubic" or antialias,
            "DALI has no match for bicubic without antialiasing; set antialias=True",
        )
    elif dialect is Dialect.V2 and name == "bilinear" and not _has_fixed_point_bilinear():
        dialect = Dialect.V1
    if width == 1 < height != old[0] and dialect is not Dialect.PIL:
        require(
            name.startswith("nearest"), "torch may give a one-column result one row's weights; make it wider"
        )
    picture.check_size(height, width)
    return (Resize(height, width, name, bool(antialias), dialect, Crop(0, 0, height, width)),)


@functools.cache
def _has_fixed_point_bilinear() -> bool:
    """On some processors v2 goes through floats, as v1 does."""
    return resizes_bytes_in_fixed_point(InterpolationMode.BILINEAR)


@translates(v1.Resize, v2.Resize)
def _resize(t: Any, sample: Sample) -> Redraw:
    sample.apply(
        resize, size=t.size, interpolation=t.interpolation, max_size=t.max_size, antialias=t.antialias
    )
    return same_steps


@translates(v2.RandomResize, v2.RandomShortestSize, v2.ScaleJitter)
def _random_resize(t: Any, sample: Sample) -> None:
    sample.apply(resize, **make_params(t, sample), interpolation=t.interpolation, antialias=t.antialias)


@translates(v1.RandomResizedCrop, v2.RandomResizedCrop)
def _random_resized_crop(t: Any, sample: Sample) -> None:
    is_v2 = sample.dialect is Dialect.V2
    log_ratio = t._log_ratio.tolist() if is_v2 else _logarithms(*t.ratio, torch.get_default_dtype())
    top, left, height, width = _draw_window(*size_of(sample), t.scale, t.ratio, log_ratio)
    sample.apply(
        resized_crop,
        top=top,
        left=left,
        height=height,
        width=width,
        size=t.size,
        interpolation=t.interpolation,
        antialias=t.antialias,
    )


@functools.lru_cache(maxsize=16)
def _logarithms(low: float, high: float, dtype: torch.dtype) -> list[float]:
    return torch.tensor((low, high), dtype=dtype).log().tolist()


def _draw_window(height: int, width: int, scale: Any, ratio: Any, log_ratio: list[float]) -> tuple[int, ...]:
    """Makes the draws of `get_params`, in a fraction of its time."""
    cell, values = real_cell()
    for _ in range(10):
        cell.uniform_(scale[0], scale[1])
        area = height * width * float(values[0])
        cell.uniform_(log_ratio[0], log_ratio[1]).exp_()
        aspect = float(values[0])
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return below(height - rows + 1), below(width - columns + 1), rows, columns
    # Failing that, it is the largest centred window of an allowed aspect.
    rows = round(width / min(ratio)) if width / height < min(ratio) else height
    columns = round(height * max(ratio)) if width / height > max(ratio) and rows == height else width
    return (height - rows) // 2, (width - columns) // 2, rows, columns
