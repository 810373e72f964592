"""Conditions that several translators and ops share."""

import math
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch

from .._base.errors import Declined
from .._base.versions import check_interpolation
from .._ir.columns import is_int, is_known, is_number, require
from .._ir.picture import PIL_IMAGE, PIXEL_DTYPES, Picture
from .._ir.steps import Arithmetic
from .._registry.registry import Api

Result = TypeVar("Result")
_RANGES = {
    torch.uint8: (0, 255),
    torch.uint16: (0, 65535),
    torch.int16: (-32768, 32767),
    torch.float16: (-65504, 65504),
}


def is_real(value: Any) -> bool:
    """Whether it is one finite number, of any type."""
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError):
        return False


def are_reals(values: Any) -> bool:
    return hasattr(values, "__len__") and getattr(values, "ndim", 1) == 1 and all(map(is_real, values))


def is_pair(values: Any) -> bool:
    if type(values) is tuple and len(values) == 2:  # it is asked at each call, so the usual case is quick
        return is_real(values[0]) and is_real(values[1])
    return are_reals(values) and len(values) == 2


def is_tensor_pair(values: object) -> bool:
    return isinstance(values, torch.Tensor) and values.shape == (2,)


def is_v1_fill(fill: object) -> bool:
    """v1's warps and policies turn their fill into floats before a functional sees it."""
    return isinstance(fill, int | float) or are_reals(fill)


def is_dict(value: object) -> bool:
    return isinstance(value, dict)


def optional(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: value is None or check(value)


def arithmetic_of(picture: Picture, api: Api, dtypes: Collection[torch.dtype] = PIXEL_DTYPES) -> Arithmetic:
    """Whose arithmetic applies, for a picture of one of the dtypes that an op has kernels for."""
    if picture.form.dtype not in dtypes and not picture.is_mask:
        raise Declined(f"the dtype is {picture.form.dtype} by then, not uint8 or float32")
    return Arithmetic.PIL if picture.kind is PIL_IMAGE else Arithmetic.V1 if api is Api.V1 else Arithmetic.V2


def by_torchvision(helper: Callable[..., Result], *arguments: object) -> Result:
    """Calls a helper of torchvision's. What that refuses, the functional is left to explain."""
    try:
        return helper(*arguments)
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise Declined(f"torchvision refuses an argument ({error})") from None


def require_one_leading_dim(picture: Picture, arithmetic: Arithmetic) -> None:
    require(arithmetic is not Arithmetic.V1 or len(picture.lead) < 2, "v1 takes at most four dims here")


def require_size(height: int, width: int) -> None:
    problem = "the size is not a positive int"
    require(is_int(height) and is_int(width), problem)
    require((height > 0) & (width > 0), problem)


def are_numbers(values: object, count: int) -> bool:
    return isinstance(values, list | tuple) and len(values) == count and all(map(is_number, values))


def require_full_precision(picture: Picture) -> None:
    """For functionals that convolve or multiply matrices, which autocast would narrow."""
    require(
        not torch.is_autocast_enabled(picture.device.type),
        "autocast changes its result",
    )


def interpolation_name(interpolation: object, api: Api) -> str:
    if type(interpolation) is str:
        require(api is Api.V2, "v1 takes no interpolation as a string")
    return by_torchvision(check_interpolation, interpolation).value


def fill_levels(fill: object, picture: Picture) -> tuple[float, ...]:
    """A fill as a value for each channel, all of which the picture's dtype can hold."""
    channels, _, _, dtype = picture.form
    values = fill if isinstance(fill, list | tuple) else (0 if fill is None else fill,)
    require(len(values) in (1, channels), "the fill does not match the channels")
    low, high = _RANGES.get(dtype, (-1e38, 1e38))
    for value in values:
        require(
            isinstance(value, int | float) and low <= value <= high, "the fill is not a value of the dtype"
        )
    return tuple(values) * (channels // len(values))


def within(value: float, low: float, high: float, reason: str) -> float:
    """The value as a float, unless it is no number or lies outside these bounds, as NaN does."""
    require(is_number(value), reason)
    value = float(value) if is_known(value) else value
    require((low <= value) & (value <= high), reason)
    return value
