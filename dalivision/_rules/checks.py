"""Checks of attributes and arguments that several translators and ops share."""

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
    """Returns whether the value is one finite number, of any type."""
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError):
        return False


def are_reals(values: Any) -> bool:
    """Returns whether the value is a flat sequence of finite numbers."""
    return hasattr(values, "__len__") and getattr(values, "ndim", 1) == 1 and all(map(is_real, values))


def is_pair(values: Any) -> bool:
    """Returns whether the value is a sequence of two finite numbers."""
    if type(values) is tuple and len(values) == 2:  # it is asked at each call, so the usual case is quick
        return is_real(values[0]) and is_real(values[1])
    return are_reals(values) and len(values) == 2


def is_tensor_pair(values: object) -> bool:
    """Returns whether the value is a tensor of shape (2,)."""
    return isinstance(values, torch.Tensor) and values.shape == (2,)


def is_v1_fill(fill: object) -> bool:
    """Returns whether v1's warps and policies can convert this fill to floats, as they do first."""
    return isinstance(fill, int | float) or are_reals(fill)


def is_dict(value: object) -> bool:
    """Returns whether the value is a dict."""
    return isinstance(value, dict)


def optional(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Returns a check that also accepts None."""
    return lambda value: value is None or check(value)


def arithmetic_of(picture: Picture, api: Api, dtypes: Collection[torch.dtype] = PIXEL_DTYPES) -> Arithmetic:
    """Returns the library whose rounding an op has to match. It declines a dtype outside `dtypes`."""
    if picture.form.dtype not in dtypes and not picture.is_mask:
        raise Declined(f"the dtype is {picture.form.dtype} by then, not uint8 or float32")
    return Arithmetic.PIL if picture.kind is PIL_IMAGE else Arithmetic.V1 if api is Api.V1 else Arithmetic.V2


def by_torchvision(helper: Callable[..., Result], *arguments: object) -> Result:
    """Calls a helper of torchvision's, and declines if that raises: the fallback then reports the error."""
    try:
        return helper(*arguments)
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise Declined(f"torchvision refuses an argument ({error})") from None


def require_one_leading_dim(picture: Picture, arithmetic: Arithmetic) -> None:
    """Declines a tensor of more than four dims under v1, which refuses it for this op."""
    require(arithmetic is not Arithmetic.V1 or len(picture.lead) < 2, "v1 takes at most four dims here")


def require_size(height: int, width: int) -> None:
    """Declines unless both sides are positive ints."""
    problem = "the size is not a positive int"
    require(is_int(height) and is_int(width), problem)
    require((height > 0) & (width > 0), problem)


def are_numbers(values: object, count: int) -> bool:
    """Returns whether the value is a list or tuple of `count` numbers, concrete or symbolic."""
    return isinstance(values, list | tuple) and len(values) == count and all(map(is_number, values))


def require_full_precision(picture: Picture) -> None:
    """Declines under autocast, which lowers the precision of convolutions and matrix products."""
    require(
        not torch.is_autocast_enabled(picture.device.type),
        "autocast changes its result",
    )


def interpolation_name(interpolation: object, api: Api) -> str:
    """Returns the name of an interpolation mode, such as "bilinear", or declines an invalid one."""
    if type(interpolation) is str:
        require(api is Api.V2, "v1 takes no interpolation as a string")
    return by_torchvision(check_interpolation, interpolation).value


def fill_levels(fill: object, picture: Picture) -> tuple[float, ...]:
    """Returns a fill as one value for each channel. It declines values outside the dtype's range."""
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
    """Returns the value as a float. It declines NaN, a non-number, or one outside the bounds."""
    require(is_number(value), reason)
    value = float(value) if is_known(value) else value
    require((low <= value) & (value <= high), reason)
    return value
