"""Kernels that blend a frame with a duller one: black, grey, its mean or its blur."""

from typing import Any

import numpy as np

from ....._ir import steps
from ....._ir.steps import Amount, Arithmetic, NoArguments
from ....._jit.casts import f32, i32, u16
from ....._jit.compiler import helper
from ....._jit.pointers import Array
from ..instructions import Body, kernel
from ..memory import Frame, Pixel, Work, flat, for_each_colour, plane, rgb
from ..vector import multiply_add
from .levels import clamper


def _luma(pixel: Pixel, arithmetic: Arithmetic) -> Any:
    is_byte, is_pil, is_v1 = pixel is np.uint8, arithmetic is Arithmetic.PIL, arithmetic is Arithmetic.V1

    @helper
    def luma(red: float, green: float, blue: float) -> float:
        if is_pil:
            return f32(i32(i32(red) * 19595 + i32(green) * 38470 + i32(blue) * 7471 + 0x8000) >> 16)
        value = f32(red) * f32(0.2989)
        if is_v1:
            value = value + f32(green) * f32(0.587) + f32(blue) * f32(0.114)
        else:
            value = multiply_add(blue, 0.114, multiply_add(green, 0.587, value))
        return np.floor(value) if is_byte else value

    return luma


def _blender(pixel: Pixel, arithmetic: Arithmetic) -> Any:
    finish, is_pil, is_v1 = clamper(pixel), arithmetic is Arithmetic.PIL, arithmetic is Arithmetic.V1

    @helper
    def blend(value: float, dull: float, factor: float) -> float:
        if is_pil:
            return finish(dull + f32(factor) * (f32(value) - dull))
        if is_v1:
            return finish(f32(factor) * f32(value) + f32(1 - factor) * dull)
        return finish(multiply_add(dull, 1 - factor, f32(value) * f32(factor)))

    return blend


@kernel(steps.GRAY)
def gray(pixel: Pixel, arithmetic: Arithmetic) -> Body:
    luma, whole = _luma(pixel, arithmetic), i32 if pixel is np.uint8 else f32

    def run(source: Frame, target: Frame, args: NoArguments, work: Work) -> None:
        (red, green, blue), out = rgb(source, pixel), flat(target, 0, pixel)
        for i in range(len(out)):
            out[i] = whole(luma(red[i], green[i], blue[i]))

    return run


@kernel(steps.BRIGHTNESS)
def brightness(pixel: Pixel) -> Body:
    finish = clamper(pixel)

    def run(source: Frame, target: Frame, args: Amount, work: Work) -> None:
        factor = f32(args.value)
        for channel in range(source.channels):
            values, out = flat(source, channel, pixel), flat(target, channel, pixel)
            for i in range(len(out)):
                out[i] = finish(f32(values[i]) * factor)

    return run


@kernel(steps.SATURATION)
def saturation(pixel: Pixel, arithmetic: Arithmetic) -> Body:
    luma, blend = _luma(pixel, arithmetic), _blender(pixel, arithmetic)

    @for_each_colour
    @helper
    def saturated(red: float, green: float, blue: float, factor: float) -> tuple[float, ...]:
        dull = luma(red, green, blue)
        return blend(red, dull, factor), blend(green, dull, factor), blend(blue, dull, factor)

    def run(source: Frame, target: Frame, args: Amount, work: Work) -> None:
        saturated(rgb(source, pixel), rgb(target, pixel), args.value)

    return run


_BLOCK = 4096  # few enough levels for an int32 to add up


@kernel(steps.CONTRAST)
def contrast(pixel: Pixel, arithmetic: Arithmetic) -> Body:
    luma, blend, is_pil = _luma(pixel, arithmetic), _blender(pixel, arithmetic), arithmetic is Arithmetic.PIL
    summand = i32 if pixel is np.uint8 else np.float64

    @helper
    def mean_gray(frame: Frame) -> float:
        total, count = 0.0, frame.height * frame.width
        for start in range(0, count, _BLOCK):
            part, length = summand(0), min(count - start, _BLOCK)
            if frame.channels == 1:
                grays = flat(frame, 0, pixel)[start:]
                for i in range(length):
                    part = summand(part + summand(grays[i]))
            else:
                reds, greens, blues = rgb(frame, pixel)
                red, green, blue = reds[start:], greens[start:], blues[start:]
                for i in range(length):
                    part = summand(part + summand(luma(red[i], green[i], blue[i])))
            total += part
        return f32(int(total / count + 0.5)) if is_pil else f32(total) / f32(count)

    def run(source: Frame, target: Frame, args: Amount, work: Work) -> None:
        factor, mean = args.value, mean_gray(source)
        for channel in range(source.channels):
            values, out = flat(source, channel, pixel), flat(target, channel, pixel)
            for i in range(len(out)):
                out[i] = blend(values[i], mean, factor)

    return run


@kernel(steps.SHARPNESS)
def sharpness(pixel: Pixel, arithmetic: Arithmetic) -> Body:
    blend, finish = _blender(pixel, arithmetic), clamper(pixel)
    is_byte, is_v1, is_v2 = pixel is np.uint8, arithmetic is Arithmetic.V1, arithmetic is Arithmetic.V2
    summand = u16 if is_byte else f32  # a sum of nine levels is exact either way

    @helper
    def keep(value: float, factor: float) -> float:
        """Returns a border pixel, which is not blurred. v1 still blends it, which can cost a level."""
        return blend(value, f32(value), factor) if is_v1 else finish(f32(value))

    @helper
    def three(row: Array, x: int) -> float:
        return summand(summand(row[x]) + summand(row[x + 1]) + summand(row[x + 2]))

    def run(source: Frame, target: Frame, args: Amount, work: Work) -> None:
        factor, height, width = args.value, source.height, source.width
        for channel in range(source.channels):
            rows, outs = plane(source, channel, pixel), plane(target, channel, pixel)
            for y in range(height):
                row, out = rows[y], outs[y]
                is_inner = 0 < y < height - 1
                for x in range(0, width, width - 1 if is_inner else 1):
                    out[x] = keep(row[x], factor)
                if not is_inner:
                    continue
                above, below = rows[y - 1], rows[y + 1]
                for x in range(width - 2):
                    value = f32(row[x + 1])
                    total = summand(three(above, x) + three(row, x) + three(below, x))
                    dull = (f32(total) + f32(4) * value) * f32(1 / 13)
                    if is_byte:
                        dull = np.rint(dull)
                    if is_v2:
                        out[x + 1] = finish(multiply_add(dull - value, 1 - factor, value))
                    else:
                        out[x + 1] = blend(value, dull, factor)

    return run
