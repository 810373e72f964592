"""The steps for a tensor's arithmetic with numbers, or with one value for each channel."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._ir.columns import require
from .._ir.picture import PIXEL_DTYPES, Picture
from .._ir.steps import ADD, AT_LEAST, AT_MOST, DIVIDE, MULTIPLY, Calculate, Convert, Lookup, Step

_ALIASES = {
    "add": "add __add__ __radd__ __iadd__",
    "sub": "sub subtract __sub__ __isub__",
    "rsub": "rsub __rsub__",
    "mul": "mul multiply __mul__ __rmul__ __imul__",
    "div": "div divide true_divide __truediv__ __itruediv__ __idiv__",
    "neg": "neg __neg__",
    "clamp": "clamp clip",
    "clamp_min": "clamp_min",
    "clamp_max": "clamp_max",
    "bytes only": "floor_divide __floordiv__ remainder __mod__ __and__ __or__ __xor__ __lshift__ __rshift__",
}
NAMES = {name: own for own, names in _ALIASES.items() for name in names.split()}
NAMES |= {f"{name}_": own for name, own in NAMES.items() if not name.startswith("__")}


def is_in_place(name: str) -> bool:
    """Returns whether the method of this name writes to its tensor."""
    return name.startswith("__i") if name.startswith("__") else name.endswith("_")


def steps_of(
    picture: Picture,
    name: str,
    function: Any,
    arguments: Sequence[Any],
    keywords: dict[str, Any],
    is_reflected: bool,
    ndim: int,
    channel_dim: int | None,
) -> Sequence[Step]:
    """Returns the steps for arithmetic or `clamp` on an image tensor: a lookup table, or float operations.

    `arguments` are the call's others, and `is_reflected` says that the tensor was the second one. The tensor
    has `ndim` dims, and its channels run along the negative `channel_dim`, if along any.
    """
    operation, (channels, _, _, dtype) = NAMES[name], picture.form
    require(dtype in PIXEL_DTYPES and not picture.is_mask, "its dtype has no kernel")
    require(not (is_reflected and is_in_place(name)), "it writes to the other tensor")
    require(keywords.keys() <= ({"min", "max"} if "clamp" in operation else set()), "it has options")
    operands = [each for each in (*arguments, *keywords.values()) if each is not None]
    kinds = {_dtype_of(each, picture, ndim, channel_dim) for each in operands}
    if dtype is torch.uint8 and operation != "div" and kinds <= {dtype}:
        # torch itself fills in the table, so it wraps around, and refuses, as torch does.
        levels = torch.arange(256, dtype=dtype, device="cpu").repeat(channels, 1, 1)
        rest, keywords = list(map(_as_column, arguments)), {n: _as_column(x) for n, x in keywords.items()}
        table = function(rest[0], levels, *rest[1:]) if is_reflected else function(levels, *rest, **keywords)
        return (Lookup(table),)
    require(dtype is torch.float32 or not is_in_place(name), "torch refuses to write floats to bytes")
    require(torch.get_default_dtype() is torch.float32, "torch's default dtype is not float32")
    cast = [Convert(torch.float32)] * (dtype is torch.uint8)
    return (*cast, Calculate(_operations(operation, arguments, keywords, is_reflected, channels)))


def _as_column(operand: Any) -> Any:
    """Returns a tensor operand on the CPU with the shape (N, 1, 1), and a number as it is."""
    return operand.cpu().reshape(-1, 1, 1) if isinstance(operand, torch.Tensor) else operand


def _dtype_of(operand: Any, picture: Picture, ndim: int, channel_dim: int | None) -> torch.dtype:
    """Returns an operand's dtype, or declines. An int counts as uint8, since it does not promote that."""
    if type(operand) is int or isinstance(operand, float):
        require(abs(operand) <= (2**24 if type(operand) is int else 1e38), "a number is out of range")
        return torch.uint8 if type(operand) is int else torch.float32
    is_plain = (
        type(operand) is torch.Tensor and operand.device == picture.device and not operand.requires_grad
    )
    require(is_plain and 1 <= len(shape := operand.shape) <= ndim, "it is no plain tensor")
    if (count := shape.numel()) != 1:
        require(channel_dim is not None and count == picture.form.channels, "it varies over the frame")
        require(shape[channel_dim:][0] == count and len(shape) >= -channel_dim, "it varies along another dim")  # type: ignore[operator]
    require(operand.dtype in PIXEL_DTYPES, "its dtype has no kernel")
    return operand.dtype


def _operations(
    operation: str, arguments: Sequence[Any], keywords: dict[str, Any], is_reflected: bool, channels: int
) -> dict[int, Sequence[float]]:
    """Translates arithmetic or `clamp` to a dict from each primitive operation to its per-channel values."""

    def values(operand: Any, sign: float = 1.0) -> Sequence[float]:
        numbers = operand.flatten().tolist() if isinstance(operand, torch.Tensor) else [operand]
        require(not any(map(math.isnan, numbers)), "a number is NaN")
        return [sign * number for number in numbers] * (channels // len(numbers))

    if "clamp" in operation:
        names = {"clamp": ("min", "max"), "clamp_min": ("min",), "clamp_max": ("max",)}[operation]
        bounds = dict(**dict(zip(names[: len(arguments)], arguments, strict=True)), **keywords)
        found = {AT_LEAST if n == "min" else AT_MOST: values(x) for n, x in bounds.items() if x is not None}
        is_alike = len({torch.is_tensor(x) for x in bounds.values() if x is not None}) == 1
        require(is_alike and bounds.keys() <= set(names) and not is_reflected, "its bounds are odd")
        return found
    if operation == "neg":
        require(not arguments, "it has arguments")
        return {MULTIPLY: values(-1)}
    (operand,) = arguments
    if operation in ("sub", "rsub"):
        is_subtracted = (operation == "rsub") != is_reflected  # the image is
        return {MULTIPLY: values(-1), ADD: values(operand)} if is_subtracted else {ADD: values(operand, -1.0)}
    require(operation != "div" or not is_reflected, "it divides by the image")
    return {{"add": ADD, "mul": MULTIPLY, "div": DIVIDE}[operation]: values(operand)}
