"""Affine and perspective warps, by the arithmetic of torchvision's grid and of `grid_sample`.

The source is copied into a sheet of 32-bit words with a border of zeros: one float, or the bytes of
up to four channels, to a word. Then no fetch needs a test, and one fetch serves all those channels.
"""

import numpy as np

from .casts import f32, i32, u32, u64
from .jit import helper
from .levels import rounder
from .memory import TEMP_A, TEMP_B, Array, Body, Frame, Pixel, Work, kernel, plane, scratch, view
from .vector import load_pair, multiply_add

_BORDER, _EAST = 2, u64(32)
# The arguments: eight coefficients, three flags, and a fill for each channel.
_PERSPECTIVE, _FILLED, _FUSED, _FILLS = range(8, 12)


@helper
def _locate(source: Frame, target: Frame, args: Array, y: int, xs: Array, ys: Array) -> None:
    """Where in the source each pixel of output row `y` lies."""
    half_width, half_height, one = f32(0.5 * source.width), f32(0.5 * source.height), f32(1)
    a, b, c = f32(args[0]) / half_width, f32(args[1]) / half_width, f32(args[2]) / half_width
    d, e, f = f32(args[3]) / half_height, f32(args[4]) / half_height, f32(args[5]) / half_height
    g, h, is_perspective = f32(args[6]), f32(args[7]), args[_PERSPECTIVE] != 0
    left = f32(0.5) if is_perspective else f32(0.5 - 0.5 * target.width)
    row = f32(y + 0.5) if is_perspective else f32(y + 0.5 - 0.5 * target.height)
    is_fused = args[_FUSED] != 0
    for x in range(len(xs)):
        column = left + f32(i32(x))
        across, down = _dot(column, a, row, b, is_fused) + c, _dot(column, d, row, e, is_fused) + f
        if is_perspective:
            depth = _dot(column, g, row, h, is_fused) + one
            across, down = across / depth - one, down / depth - one
        xs[x] = _confine(multiply_add(across + one, half_width, -0.5), f32(source.width))
        ys[x] = _confine(multiply_add(down + one, half_height, -0.5), f32(source.height))


@helper
def _dot(x: float, a: float, y: float, b: float, is_fused: bool) -> float:
    return multiply_add(y, b, x * a) if is_fused else x * a + y * b


@helper
def _confine(position: float, size: float) -> float:
    """Moves what lies far outside, and NaN, onto the border."""
    position = position if position > f32(-_BORDER) else f32(-_BORDER)
    return position if position < size else size


@helper
def _inside(index: float, size: float) -> float:
    return f32(1) if (index >= f32(0)) & (index < size) else f32(0)


@helper
def _bilinear(corners: tuple[float, ...], x: float, y: float) -> float:
    left, up = f32(1) - x, f32(1) - y
    total = multiply_add(corners[1], up * x, corners[0] * (up * left))
    return multiply_add(corners[3], y * x, multiply_add(corners[2], y * left, total))


@kernel
def warp(pixel: Pixel, bilinear: bool) -> Body:
    is_byte, finish = pixel is np.uint8, rounder(pixel)
    per_word = 4 if is_byte else 1

    @helper
    def unpack(word: int, shift: int) -> float:
        if is_byte:
            return f32(i32(u32(word) >> shift) & 255)
        return u32(word).view(f32)

    @helper
    def fill_sheet(source: Frame, first: int, count: int, sheet: Array) -> None:
        stored = pixel if is_byte else u32
        last = first + count - 1
        a, b = plane(source, first, stored), plane(source, min(first + 1, last), stored)
        c, d = plane(source, min(first + 2, last), stored), plane(source, last, stored)
        for y in range(source.height):
            words = sheet[y + _BORDER][_BORDER:]
            for x in range(source.width):
                if is_byte:
                    words[x] = u32(a[y, x]) | u32(b[y, x]) << 8 | u32(c[y, x]) << 16 | u32(d[y, x]) << 24
                else:
                    words[x] = a[y, x]

    def run(source: Frame, target: Frame, args: Array, work: Work) -> None:
        pitch, width = source.width + 2 * _BORDER, target.width
        size = (source.height + 2 * _BORDER) * pitch
        sheet_at, lines_at = scratch(work, TEMP_A, 4 * size), scratch(work, TEMP_B, 4 * 8 * width)
        words = view(sheet_at, size, u32)
        for i in range(size):
            words[i] = 0
        reals = view(lines_at, (3, width), f32)
        xs, ys, cover, places = reals[0], reals[1], reals[2], view(lines_at + 4 * 3 * width, width, u32)
        # A word and its eastern neighbour are fetched as one.
        pairs = view(lines_at + 4 * 4 * width, (2, width), np.uint64)
        north, south = pairs[0], pairs[1]
        right, bottom, is_filled = f32(source.width), f32(source.height), args[_FILLED] != 0

        for first in range(0, source.channels, per_word):
            count = min(per_word, source.channels - first)
            fill_sheet(source, first, count, view(sheet_at, (size // pitch, pitch), u32))
            for y in range(target.height):
                _locate(source, target, args, y, xs, ys)
                for x in range(width):
                    if bilinear:
                        column, row = np.floor(xs[x]), np.floor(ys[x])
                        xs[x], ys[x] = xs[x] - column, ys[x] - row
                        west, east = _inside(column, right), _inside(column + f32(1), right)
                        above, below = _inside(row, bottom), _inside(row + f32(1), bottom)
                        cover[x] = _bilinear(
                            (above * west, above * east, below * west, below * east), xs[x], ys[x]
                        )
                    else:
                        column, row = np.rint(xs[x]), np.rint(ys[x])
                        cover[x] = _inside(column, right) * _inside(row, bottom)
                    places[x] = (i32(row) + _BORDER) * i32(pitch) + i32(column) + _BORDER
                for x in range(width):
                    north[x] = load_pair(words, places[x])
                    if bilinear:
                        south[x] = load_pair(words, places[x] + pitch)
                for channel in range(count):
                    out, shift = plane(target, first + channel, pixel)[y], u32(8 * channel & 31)
                    fill = f32(args[_FILLS + first + channel])
                    for x in range(width):
                        value = unpack(north[x], shift)
                        if bilinear:
                            corners = (
                                value,
                                unpack(north[x] >> _EAST, shift),
                                unpack(south[x], shift),
                                unpack(south[x] >> _EAST, shift),
                            )
                            value = _bilinear(corners, xs[x], ys[x])
                            if is_filled:
                                value = (value - fill) * cover[x] + fill
                        else:
                            value = value if cover[x] else fill
                        out[x] = finish(value)

    return run
