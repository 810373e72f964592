"""Turning a computed float32 back into a pixel."""

from typing import Any

import numpy as np

from ....._jit.casts import f32, i32, u8
from ....._jit.compiler import helper
from ..memory import Pixel


@helper
def clamp(value: float, top: float) -> float:
    """Clamps to [0, top]. NaN is kept, as in torch."""
    value = f32(0) if value < f32(0) else value
    return top if value > top else value


@helper
def _clamped_byte(value: float) -> int:
    return u8(i32(clamp(value, f32(255))))


@helper
def _clamped_float(value: float) -> float:
    return clamp(value, f32(1))


@helper
def _rounded_byte(value: float) -> int:
    return u8(i32(np.rint(value)))


@helper
def _unrounded_float(value: float) -> float:
    return value


def clamper(pixel: Pixel) -> Any:
    """Clamps to the pixel's range, and truncates to a level."""
    return _clamped_byte if pixel is np.uint8 else _clamped_float


def rounder(pixel: Pixel) -> Any:
    """Rounds a value that is in range to the nearest level."""
    return _rounded_byte if pixel is np.uint8 else _unrounded_float
