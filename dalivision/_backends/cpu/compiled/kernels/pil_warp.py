"""Pillow's affine and perspective warps, whose arithmetic is in float64 and truncates.

The source is copied into a sheet of 32-bit words that repeats its edges, so that no fetch needs a test.
"""

import numpy as np

from ....._ir import steps
from ....._ir.steps import CornerMapping
from ....._jit.casts import f64, i32, u32
from ....._jit.compiler import helper
from ....._jit.pointers import Array, view
from ..instructions import Body, kernel
from ..interpolation import interpolator
from ..memory import TEMP_A, TEMP_B, Frame, Work, line, plane, scratch

_BORDER = 2
_FIXED_ONE, _FIXED_LIMIT = 65536.0, 32768.0


@helper
def _locate(m: CornerMapping, columns: Array, y: int, xs: Array, ys: Array) -> None:
    """Fills `xs` and `ys` with the source position of each pixel of output row `y`."""
    across, down, depth = m.b * (y + 0.5), m.e * (y + 0.5), m.h * (y + 0.5)
    for x in range(len(xs)):
        xs[x], ys[x] = m.a * columns[x] + across + m.c, m.d * columns[x] + down + m.f
    for x in range(len(xs) if m.is_perspective else 0):
        distance = m.g * columns[x] + depth + 1
        xs[x], ys[x] = xs[x] / distance, ys[x] / distance


@helper
def _fixed(value: float) -> float:
    return np.floor(value * _FIXED_ONE + 0.5) / _FIXED_ONE


@helper
def _is_fixed_point(m: CornerMapping, height: int, width: int) -> bool:
    """Returns whether Pillow steps through a nearest affine warp in fixed point, and not in floats."""
    reach = 0.0
    for corner in range(4):
        x, y = width * (corner & 1), height * (corner >> 1)
        reach = max(reach, abs(x * m.a + y * m.b + m.c), abs(x * m.d + y * m.e + m.f))
    return (m.b != 0 or m.d != 0) and reach < _FIXED_LIMIT


@helper
def _step_along(x: float, y: float, right: float, down: float, xs: Array, ys: Array) -> None:
    """Fills `xs` and `ys` by running sums, whose rounding decides Pillow's ties."""
    for column in range(len(xs)):
        xs[column], ys[column] = x, y
        x, y = x + right, y + down


@helper
def _fill_sheet(source: Frame, sheet: Array) -> None:
    middle, last, width = source.channels // 2, source.channels - 1, source.width
    a, b, c = plane(source, 0, np.uint8), plane(source, middle, np.uint8), plane(source, last, np.uint8)
    for row in range(len(sheet)):
        y, words = min(max(row - _BORDER, 0), source.height - 1), sheet[row][_BORDER:]
        for x in range(width):
            words[x] = u32(a[y, x]) | u32(b[y, x]) << 8 | u32(c[y, x]) << 16
        for x in range(_BORDER):
            sheet[row, x], words[width + x] = words[0], words[width - 1]


@helper
def _nearest(words: Array, at: int, pitch: int, across: float, down: float) -> int:
    return words[at]


@kernel(steps.PIL_WARP)
def pil_warp(taps: int) -> Body:
    interpolate = _nearest if taps == 1 else interpolator(taps)
    centre, lead = (0.5, taps // 2 - 1) if taps > 1 else (0.0, 0)

    def run(source: Frame, target: Frame, args: CornerMapping, work: Work) -> None:
        pitch, width = source.width + 2 * _BORDER, target.width
        size, origin = (source.height + 2 * _BORDER) * pitch, i32((_BORDER - lead) * (pitch + 1))
        sheet_at, lines_at = scratch(work, TEMP_A, 4 * size), scratch(work, TEMP_B, 32 * width)
        _fill_sheet(source, view(sheet_at, (size // pitch, pitch), u32))
        words, reals = view(sheet_at, size, u32), view(lines_at, (3, width), f64)
        marks = view(lines_at + 24 * width, (2, width), u32)
        columns, xs, ys, is_inside = reals[0], reals[1], reals[2], marks[1]
        offsets = results = marks[0]
        for x in range(width):
            columns[x] = x + 0.5
        a, b, c, d, e, f = args[:6]
        start_x, start_y = c + b * 0.5 + a * 0.5, f + e * 0.5 + d * 0.5
        if taps == 1 and _is_fixed_point(args, target.height, width):
            start_x, start_y = _fixed(c + a * 0.5 + b * 0.5), _fixed(f + d * 0.5 + e * 0.5)
            a, b, d, e = _fixed(a), _fixed(b), _fixed(d), _fixed(e)
        right, bottom = f64(source.width), f64(source.height)
        for y in range(target.height):
            if taps == 1 and not args.is_perspective:
                _step_along(start_x, start_y, a, d, xs, ys)
                start_x, start_y = start_x + b, start_y + e
            else:
                _locate(args, columns, y, xs, ys)
            for x in range(width):
                is_in = (xs[x] >= 0) & (xs[x] < right) & (ys[x] >= 0) & (ys[x] < bottom)
                across, down = xs[x] - centre if is_in else 0.0, ys[x] - centre if is_in else 0.0
                column, row = np.floor(across), np.floor(down)
                xs[x], ys[x], is_inside[x] = across - column, down - row, is_in
                offsets[x] = i32(i32(i32(row) * i32(pitch)) + i32(column)) + origin
            for x in range(width):
                results[x] = interpolate(words, offsets[x], pitch, xs[x], ys[x])
            for channel in range(source.channels):
                out, fill = line(target, channel, y, np.uint8), u32(args.fills[channel])
                shift = 8 * channel & 31  # the mask lets LLVM shift in 32 bits, which AVX2 is far quicker at
                for x in range(width):
                    out[x] = u32(results[x] >> u32(shift)) if is_inside[x] else fill

    return run
