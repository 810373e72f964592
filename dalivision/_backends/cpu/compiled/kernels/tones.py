"""Kernels that map each level of a channel to another."""

import numpy as np

from ....._ir import steps
from ....._ir.steps import Amount, Arithmetic, NoArguments, Tables
from ....._jit.casts import f32, f64, i32, u8, u64
from ....._jit.compiler import helper, view_helper
from ....._jit.pointers import Array, copy_values, view
from ..instructions import Body, kernel
from ..memory import TEMP_A, Frame, Pixel, Work, aligned_parts, flat, scratch
from .levels import clamp, clamper


@kernel(steps.SOLARIZE)
def solarize(pixel: Pixel) -> Body:
    top = pixel(255 if pixel is np.uint8 else 1)

    def run(source: Frame, target: Frame, args: Amount, work: Work) -> None:
        threshold = pixel(args.value)
        for channel in range(source.channels):
            for values, out in aligned_parts(flat(source, channel, pixel), flat(target, channel, pixel)):
                for i in range(len(out)):
                    out[i] = pixel(top - values[i]) if values[i] >= threshold else values[i]

    return run


@kernel(steps.LIFT)
def lift() -> Body:
    def run(source: Frame, target: Frame, args: Amount, work: Work) -> None:
        amount = u8(int(args.value))
        for channel in range(source.channels):
            values, out = flat(source, channel, np.uint8), flat(target, channel, np.uint8)
            for i in range(len(out)):
                out[i] = u8(values[i] + amount) if values[i] < u8(128) else values[i]

    return run


@kernel(steps.POSTERIZE)
def posterize(pixel: Pixel) -> Body:
    is_byte = pixel is np.uint8

    def run(source: Frame, target: Frame, args: Amount, work: Work) -> None:
        mask, levels = u8(0xFF00 >> int(args.value)), f32(1 << int(args.value))
        for channel in range(source.channels):
            for values, out in aligned_parts(flat(source, channel, pixel), flat(target, channel, pixel)):
                for i in range(len(out)):
                    if is_byte:
                        out[i] = values[i] & mask
                    else:
                        out[i] = clamp(np.floor(values[i] * levels), levels - f32(1)) * (f32(1) / levels)

    return run


@helper
def _byte_range(values: Array) -> tuple[float, float]:
    low = high = values[0]
    for i in range(len(values)):
        low, high = min(low, values[i]), max(high, values[i])
    return f32(low), f32(high)


@helper
def _float_range(values: Array) -> tuple[float, float]:
    """Returns the minimum and maximum. Comparing the bits vectorizes, and sorts NaN to an end."""
    low, high = i32(2**31 - 1), i32(-(2**31))
    for i in range(len(values)):
        key = _ordered(f32(values[i]).view(np.int32))
        low, high = min(low, key), max(high, key)
    least, most = i32(_ordered(low)).view(f32), i32(_ordered(high)).view(f32)
    return (least, most) if least == least and most == most else (f32(np.nan), f32(np.nan))


@helper
def _ordered(bits: int) -> int:
    return i32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@kernel(steps.AUTOCONTRAST)
def autocontrast(pixel: Pixel, arithmetic: Arithmetic) -> Body:
    finish, is_pil, is_v1 = clamper(pixel), arithmetic is Arithmetic.PIL, arithmetic is Arithmetic.V1
    top, value_range = (255, _byte_range) if pixel is np.uint8 else (1, _float_range)

    def run(source: Frame, target: Frame, args: NoArguments, work: Work) -> None:
        for channel in range(source.channels):
            values, out = flat(source, channel, pixel), flat(target, channel, pixel)
            low, high = value_range(values)
            if is_pil:
                gain = top / f64(high - low)
            elif is_v1:
                gain = f32(1) / (high - low) * f32(top)
            else:
                gain = (high - low) * f32(1 / top)
            if low == high or (is_v1 and not np.isfinite(gain)):
                low, gain = f32(0), f32(1)
            for i in range(len(out)):
                if is_pil:
                    out[i] = finish(f32(np.floor(values[i] * gain - low * gain)))
                elif is_v1:
                    out[i] = finish((f32(values[i]) - low) * gain)
                else:
                    out[i] = finish((f32(values[i]) - low) / gain)

    return run


_WAYS = 4  # neighbours tend to be equal, and would wait for each other at a single counter


@view_helper
def _histogram(values: Array, counts: Array) -> Array:
    for way in range(_WAYS):
        for level in range(256):
            counts[way, level] = 0
    for group in range(len(values) // _WAYS):
        for way in range(_WAYS):
            counts[way, values[u64(group * _WAYS + way)]] += 1
    for i in range(len(values) // _WAYS * _WAYS, len(values)):
        counts[0, values[i]] += 1
    for way in range(1, _WAYS):
        for level in range(256):
            counts[0, level] += counts[way, level]
    return counts[0]


@kernel(steps.EQUALIZE)
def equalize() -> Body:
    def run(source: Frame, target: Frame, args: NoArguments, work: Work) -> None:
        table_at = scratch(work, TEMP_A, 256 + 8 * _WAYS * 256)
        table = view(table_at, 256, np.uint8)
        for channel in range(source.channels):
            values, out = flat(source, channel, np.uint8), flat(target, channel, np.uint8)
            counts = _histogram(values, view(table_at + 256, (_WAYS, 256), np.int64))
            brightest = 255
            while not counts[brightest]:
                brightest -= 1
            step = (len(values) - counts[brightest]) // 255
            if not step:
                copy_values(values, out)
                continue
            darker = step // 2
            for level in range(256):
                table[level] = min(darker // step, 255)
                darker += counts[level]
            for i in range(len(out)):
                out[i] = table[values[i]]

    return run


@kernel(steps.LOOKUP)
def lookup() -> Body:
    def run(source: Frame, target: Frame, args: Tables, work: Work) -> None:
        for channel in range(source.channels):
            table = view(work.constants + args.levels + 256 * channel, 256, np.uint8)
            values, out = flat(source, channel, np.uint8), flat(target, channel, np.uint8)
            for i in range(len(out)):
                out[i] = table[values[i]]

    return run
