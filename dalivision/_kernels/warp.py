"""Affine and perspective warps, by the arithmetic of torchvision's grid and of `grid_sample`.

The source is copied into a sheet of 32-bit words with a border of zeros: one float, or the bytes of
one or three channels, to a word. Then no fetch needs a test, and one fetch serves all those channels.
"""

import numpy as np

from .casts import f32, i32, u32
from .jit import helper
from .levels import rounder
from .memory import TEMP_A, TEMP_B, Array, Body, Frame, Pixel, Work, kernel, line, plane, scratch, view
from .vector import load_pair, multiply_add

_BORDER = 2
# The arguments: eight coefficients, three flags, and a fill for each channel.
_PERSPECTIVE, _FILLED, _FUSED, _FILLS = range(8, 12)
# For each output pixel: the pairs of words north and south of it, its place among them, and their cover.
Row = tuple[Array, Array, Array, Array, Array]


@helper
def _locate(source: Frame, target: Frame, args: Array, columns: Array, y: int, xs: Array, ys: Array) -> None:
    """Where in the source each pixel of output row `y` lies."""
    half_width, half_height, one = f32(0.5 * source.width), f32(0.5 * source.height), f32(1)
    a, b, c = f32(args[0]) / half_width, f32(args[1]) / half_width, f32(args[2]) / half_width
    d, e, f = f32(args[3]) / half_height, f32(args[4]) / half_height, f32(args[5]) / half_height
    g, h, is_perspective = f32(args[6]), f32(args[7]), args[_PERSPECTIVE] != 0
    left = f32(0.5) if is_perspective else f32(0.5 - 0.5 * target.width)
    row = f32(y + 0.5) if is_perspective else f32(y + 0.5 - 0.5 * target.height)
    is_fused = args[_FUSED] != 0
    for x in range(len(xs)):
        column = left + columns[x]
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
        c = plane(source, last, stored)
        for y in range(source.height):
            words = sheet[y + _BORDER][_BORDER:]
            for x in range(source.width):
                if is_byte:
                    words[x] = u32(a[y, x]) | u32(b[y, x]) << 8 | u32(c[y, x]) << 16
                else:
                    words[x] = a[y, x]

    @helper
    def blend(target: Frame, first: int, count: int, y: int, row: Row, args: Array) -> None:
        """Writes a row of `count` channels. With a literal count, they share one vectorized loop."""
        north, south, xs, ys, cover = row
        outs = (
            line(target, first, y, pixel),
            line(target, first + min(1, count - 1), y, pixel),
            line(target, first + count - 1, y, pixel),
        )
        at, is_filled = _FILLS + first, args[_FILLED] != 0
        fills = f32(args[at]), f32(args[at + min(1, count - 1)]), f32(args[at + count - 1])
        for x in range(target.width):
            nw, ne, sw, se = north[2 * x if bilinear else x], north[2 * x + 1], south[2 * x], south[2 * x + 1]
            across, down, covered = xs[x], ys[x], cover[x]
            for channel in range(count):
                shift, fill = u32(8 * channel), fills[channel]
                value = unpack(nw, shift)
                if bilinear:
                    corners = (value, unpack(ne, shift), unpack(sw, shift), unpack(se, shift))
                    value = _bilinear(corners, across, down)
                    value = (value - fill) * covered + fill if is_filled else value
                else:
                    value = value if covered else fill
                outs[channel][x] = finish(value)

    def run(source: Frame, target: Frame, args: Array, work: Work) -> None:
        pitch, width = source.width + 2 * _BORDER, target.width
        size, origin = (source.height + 2 * _BORDER) * pitch, i32(_BORDER * pitch + _BORDER)
        sheet_at, lines_at = scratch(work, TEMP_A, 4 * size), scratch(work, TEMP_B, 4 * 9 * width)
        words = view(sheet_at, size, u32)
        for i in range(size):
            words[i] = 0
        # A word and its eastern neighbour are fetched as one.
        pairs, halves = view(lines_at, (2, width), np.uint64), view(lines_at, (2, 2 * width), u32)
        reals, places = view(lines_at + 16 * width, (4, width), f32), view(lines_at + 32 * width, width, u32)
        north, south, columns, xs, ys, cover = pairs[0], pairs[1], reals[0], reals[1], reals[2], reals[3]
        for x in range(width):
            columns[x] = x  # converting a 64-bit counter in each row would halve the lanes
        right, bottom = f32(source.width), f32(source.height)

        count = 3 if is_byte and source.channels >= 3 else 1
        for start in range(0, source.channels, count):
            first = min(start, source.channels - count)
            fill_sheet(source, first, count, view(sheet_at, (size // pitch, pitch), u32))
            for y in range(target.height):
                _locate(source, target, args, columns, y, xs, ys)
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
                    places[x] = i32(i32(i32(row) * i32(pitch)) + i32(column)) + origin
                for x in range(width):
                    if bilinear:
                        north[x], south[x] = load_pair(words, places[x]), load_pair(words, places[x] + pitch)
                    else:
                        halves[0, x] = words[places[x]]
                fetched = (halves[0], halves[1], xs, ys, cover)
                if is_byte and count == 3:
                    blend(target, first, 3, y, fetched, args)
                else:
                    blend(target, first, 1, y, fetched, args)

    return run
