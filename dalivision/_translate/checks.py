"""Conditions that several twins share."""

import functools
import math
from typing import Any

import torch

from .._errors import Declined, require
from .._picture import PIL_IMAGE, PIXEL_DTYPES, Picture
from .._steps import Dialect
from .._versions import check_interpolation

# A frame's channels, and its blocks of 32 rows, each go on an axis of a CUDA launch grid.
_LAUNCH_GRID_END = 65_535


def arithmetic(picture: Picture, dialect: Dialect) -> Dialect:
    """Whose arithmetic applies, for a picture whose dtype the kernels compute in."""
    if picture.form.dtype not in PIXEL_DTYPES:
        raise Declined(f"the dtype is {picture.form.dtype} by then, not uint8 or float32; convert it later")
    if picture.builtin and max(picture.form.channels, picture.form.height // 32) >= _LAUNCH_GRID_END:
        raise Declined("the image has more channels or rows than a GPU can launch for; transform it in parts")
    return Dialect.PIL if picture.kind is PIL_IMAGE else dialect


def require_one_leading_dim(picture: Picture, dialect: Dialect) -> None:
    require(dialect is not Dialect.V1 or len(picture.lead) < 2, "v1 takes at most four dims here")


def require_full_precision(picture: Picture) -> None:
    """For functionals that convolve or multiply matrices, which autocast would narrow."""
    require(
        not torch.is_autocast_enabled(picture.device.type),
        "autocast changes its result; call it outside autocast",
    )


def interpolation_name(interpolation: Any, dialect: Dialect) -> str:
    if type(interpolation) is str:
        require(dialect is not Dialect.V1, "v1 takes no interpolation as a string")
    return _interpolation_name(interpolation)


@functools.lru_cache(maxsize=None, typed=True)
def _interpolation_name(interpolation: Any) -> str:
    return check_interpolation(interpolation).value


def fill_levels(fill: Any, picture: Picture) -> tuple[float, ...]:
    """A fill as a value for each channel, all of which the picture's dtype can hold."""
    channels, _, _, dtype = picture.form
    values = fill if isinstance(fill, list | tuple) else (fill or 0,)
    require(len(values) in (1, channels), "the fill does not match the channels")
    low, high = (0, 255) if dtype is torch.uint8 else (-1e38, 1e38)
    for value in values:
        require(
            isinstance(value, int | float) and low <= value <= high, "the fill is not a value of the dtype"
        )
    return tuple(values) * (channels // len(values))


def finite(value: Any) -> float:
    require(math.isfinite(value), "a parameter is not finite")
    return float(value)
