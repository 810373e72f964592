"""Hue shifts through HSV: torchvision's in floats, and Pillow's in bytes."""

import numpy as np

from ....._ir import steps
from ....._ir.steps import Amount, Arithmetic
from ....._jit.casts import f32, f64, i32
from ....._jit.compiler import helper
from ..instructions import Body, kernel
from ..memory import Frame, Pixel, Work, for_each_colour, rgb
from .levels import clamp


@helper
def _hue_terms(
    red: float, green: float, blue: float, most: float, spread: float
) -> tuple[float, float, float]:
    """Returns terms (a, b, c) such that the hue is a + b - c, in sixths of a turn."""
    base = f32(0) if most == red else f32(2) if most == green else f32(4)
    plus = blue if most == red else red if most == green else green
    minus = green if most == red else blue if most == green else red
    return base, (most - plus) / spread, (most - minus) / spread


@helper
def _arrange(sector: float, most: float, least: float, falling: float, rising: float) -> tuple[float, ...]:
    """Returns red, green and blue for one of the six sectors of the hue circle."""
    middle = falling if (sector == f32(1)) | (sector == f32(3)) | (sector == f32(5)) else rising
    return (
        _pick(sector, f32(1), most, least, middle),
        _pick(sector, f32(3), most, least, middle),
        _pick(sector, f32(5), most, least, middle),
    )


@helper
def _pick(sector: float, falls_in: float, most: float, least: float, middle: float) -> float:
    since = sector - falls_in
    since = since + f32(6) if since < f32(0) else since
    value = most if since > f32(3) else least
    return middle if (since == f32(0)) | (since == f32(3)) else value


@kernel(steps.HUE)
def hue(pixel: Pixel, arithmetic: Arithmetic) -> Body:
    is_byte, is_v1 = pixel is np.uint8, arithmetic is Arithmetic.V1

    @helper
    def read(value: float) -> float:
        if is_byte:
            return f32(value) / f32(255) if is_v1 else f32(value) * f32(1 / 255)
        return value

    @helper
    def write(value: float) -> float:
        if is_byte:
            return i32(value * f32(255.999))
        return value

    @for_each_colour
    @helper
    def shifted(old_red: float, old_green: float, old_blue: float, shift: float) -> tuple[float, ...]:
        red, green, blue, one = read(old_red), read(old_green), read(old_blue), f32(1)
        most = max(red, green, blue)
        if not is_byte and (red != red) | (green != green) | (blue != blue):
            most = f32(np.nan)
        spread = most - min(red, green, blue)
        saturation = spread / (most if spread else one)
        base, plus, minus = _hue_terms(red, green, blue, most, spread if spread else one)
        sixths = base + plus - minus
        turn = (sixths / f32(6) if is_v1 else sixths * f32(1 / 6)) + one
        turn = turn - np.floor(turn) + shift
        sixths = (turn - np.floor(turn)) * f32(6)
        sector = np.floor(sixths)
        part = sixths - sector
        rising = one - saturation * (one - part) if is_v1 else saturation * part + (one - saturation)
        red, green, blue = _arrange(
            sector if sector < f32(6) else f32(0) if sector == f32(6) else f32(4),  # 4 is torch's for NaN
            most,
            clamp((one - saturation) * most, one),
            clamp((one - saturation * part) * most, one),
            clamp(rising * most, one),
        )
        if is_v1 and not is_byte and part != part:
            red = green = blue = part  # v1 selects by multiplying, which spreads a NaN
        return write(red), write(green), write(blue)

    def run(source: Frame, target: Frame, args: Amount, work: Work) -> None:
        shifted(rgb(source, pixel), rgb(target, pixel), f32(args.value))

    return run


@kernel(steps.PIL_HUE)
def pil_hue() -> Body:
    """Pillow rounds hue and saturation to bytes, and mixes float32 with float64 on the way."""

    @for_each_colour
    @helper
    def shifted(old_red: int, old_green: int, old_blue: int, shift: int) -> tuple[int, ...]:
        red, green, blue = f32(old_red), f32(old_green), f32(old_blue)
        most = max(red, green, blue)
        spread = most - min(red, green, blue)
        base, plus, minus = _hue_terms(red, green, blue, most, max(spread, f32(1)))
        turn = f64(f32(f64(base) + f64(plus) - f64(minus))) / 6 + 1
        level = i32(i32(f64(f32(turn - np.floor(turn))) * 255) + shift) & 255
        saturation = f32(i32(f64(spread / max(most, f32(1))) * 255)) / f32(255)

        sixths = f64(i32(level)) * 6 / 255
        sector = np.floor(sixths)
        part = f32(sixths - sector)
        red, green, blue = _arrange(
            f32(sector) if sector < 6 else f32(0),
            most,
            f32(np.floor(most * (1.0 - saturation) + 0.5)),
            f32(np.floor(most * (1.0 - saturation * part) + 0.5)),
            f32(np.floor(most * (1.0 - saturation * (1.0 - part)) + 0.5)),
        )
        return i32(red), i32(green), i32(blue)

    def run(source: Frame, target: Frame, args: Amount, work: Work) -> None:
        shifted(rgb(source, np.uint8), rgb(target, np.uint8), i32(args.value * 255))

    return run
