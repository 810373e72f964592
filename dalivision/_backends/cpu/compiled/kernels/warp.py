"""Affine, perspective and elastic warps, by the arithmetic of torchvision's grid and of `grid_sample`.

The source is copied into a sheet of 32-bit words with a border of zeros: one float, or the bytes of
one or three channels, to a word. Then no fetch needs a test, and one fetch serves all those channels.
"""

import numpy as np

from ....._ir import steps
from ....._ir.steps import Mapping
from ....._jit.casts import f32, i32, u32
from ....._jit.compiler import helper
from ....._jit.pointers import Array, view
from ..instructions import Body, kernel
from ..memory import TEMP_A, TEMP_B, Frame, Pixel, Work, line, plane, scratch
from ..vector import load_pair, multiply_add
from .levels import rounder

_BORDER = 2
# For each output pixel: the pairs of words north and south of it, its position among them, and their cover.
Row = tuple[Array, Array, Array, Array, Array]


@helper
def _locate(
    source: Frame, target: Frame, args: Mapping, columns: Array, grid: Array, y: int, xs: Array, ys: Array
) -> None:
    """Fills `xs` and `ys` with the source position of each pixel of output row `y`."""
    half_width, half_height, one = f32(0.5 * source.width), f32(0.5 * source.height), f32(1)
    a, b, c = f32(args.a) / half_width, f32(args.b) / half_width, f32(args.c) / half_width
    d, e, f = f32(args.d) / half_height, f32(args.e) / half_height, f32(args.f) / half_height
    g, h, is_perspective = f32(args.g), f32(args.h), args.is_perspective
    left = f32(0.5) if is_perspective else f32(0.5 - 0.5 * target.width)
    row = f32(y + 0.5) if is_perspective else f32(y + 0.5 - 0.5 * target.height)
    is_fused = args.is_fused
    for x in range(len(xs) if args.has_grid else 0):
        xs[x], ys[x] = grid[0, y, x], grid[1, y, x]
    for x in range(0 if args.has_grid else len(xs)):
        column = left + columns[x]
        across, down = _dot(column, a, row, b, is_fused) + c, _dot(column, d, row, e, is_fused) + f
        if is_perspective:
            depth = _dot(column, g, row, h, is_fused) + one
            across, down = across / depth - one, down / depth - one
        xs[x], ys[x] = across, down
    for x in range(len(xs)):
        xs[x] = _confine(multiply_add(xs[x] + one, half_width, -0.5), f32(source.width))
        ys[x] = _confine(multiply_add(ys[x] + one, half_height, -0.5), f32(source.height))


@helper
def _dot(x: float, a: float, y: float, b: float, is_fused: bool) -> float:
    return multiply_add(y, b, x * a) if is_fused else x * a + y * b


@helper
def _confine(position: float, size: float) -> float:
    """Clamps a position that is far outside the frame, or NaN, to the border."""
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


@kernel(steps.WARP)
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
    def blend(target: Frame, first: int, count: int, y: int, row: Row, args: Mapping) -> None:
        """Writes a row of `count` channels. With a literal count, they share one vectorized loop."""
        north, south, xs, ys, cover = row
        outs = (
            line(target, first, y, pixel),
            line(target, first + min(1, count - 1), y, pixel),
            line(target, first + count - 1, y, pixel),
        )
        levels, is_filled, is_v1 = args.fills[first:], args.is_filled, args.is_v1
        fills = f32(levels[0]), f32(levels[min(1, count - 1)]), f32(levels[count - 1])
        for x in range(target.width):
            nw, ne, sw, se = north[2 * x if bilinear else x], north[2 * x + 1], south[2 * x], south[2 * x + 1]
            across, down, covered = xs[x], ys[x], cover[x]
            for channel in range(count):
                shift, fill = u32(8 * channel), fills[channel]
                value = unpack(nw, shift)
                if bilinear:
                    corners = (value, unpack(ne, shift), unpack(sw, shift), unpack(se, shift))
                    value = _bilinear(corners, across, down)
                    filled = (
                        value * covered + (f32(1) - covered) * fill
                        if is_v1
                        else (value - fill) * covered + fill
                    )
                    value = filled if is_filled else value
                else:
                    value = value if covered else fill
                outs[channel][x] = finish(value)

    def run(source: Frame, target: Frame, args: Mapping, work: Work) -> None:
        pitch, width = source.width + 2 * _BORDER, target.width
        size, origin = (source.height + 2 * _BORDER) * pitch, i32(_BORDER * pitch + _BORDER)
        sheet_at, lines_at = scratch(work, TEMP_A, 4 * size), scratch(work, TEMP_B, 4 * 9 * width)
        words = view(sheet_at, size, u32)
        for i in range(size):
            words[i] = 0
        # A word and its eastern neighbour are fetched as one.
        pairs, halves = view(lines_at, (2, width), np.uint64), view(lines_at, (2, 2 * width), u32)
        reals, offsets = view(lines_at + 16 * width, (4, width), f32), view(lines_at + 32 * width, width, u32)
        north, south, columns, xs, ys, cover = pairs[0], pairs[1], reals[0], reals[1], reals[2], reals[3]
        for x in range(width):
            columns[x] = x  # converting a 64-bit counter in each row would halve the lanes
        right, bottom = f32(source.width), f32(source.height)
        grid = view(work.constants + args.grid, (2, target.height, width), f32)

        count = 3 if is_byte and source.channels >= 3 else 1
        for start in range(0, source.channels, count):
            first = min(start, source.channels - count)
            fill_sheet(source, first, count, view(sheet_at, (size // pitch, pitch), u32))
            for y in range(target.height):
                _locate(source, target, args, columns, grid, y, xs, ys)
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
                    offsets[x] = i32(i32(i32(row) * i32(pitch)) + i32(column)) + origin
                for x in range(width):
                    if bilinear:
                        north[x], south[x] = (
                            load_pair(words, offsets[x]),
                            load_pair(words, offsets[x] + pitch),
                        )
                    else:
                        halves[0, x] = words[offsets[x]]
                fetched = (halves[0], halves[1], xs, ys, cover)
                if is_byte and count == 3:
                    blend(target, first, 3, y, fetched, args)
                else:
                    blend(target, first, 1, y, fetched, args)

    return run
