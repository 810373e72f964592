"""Which source pixels each output pixel of a resize reads, and at what weights.

The formulas, and the precision of each operation in them, are those of torch and of Pillow.
"""

import math
from typing import NamedTuple

import numpy as np

from ....._jit.casts import f32, f64
from ....._jit.compiler import helper
from ....._jit.pointers import Array, view
from ..memory import Pixel
from ..vector import multiply_add

_BILINEAR, _BICUBIC, _LANCZOS, _BOX, _HAMMING = range(5)  # as in FILTERS
PIL_BITS = 22


class Axis(NamedTuple):
    """A resize along one axis of `size` pixels, from `offset` to `offset + span`, to `resized` outputs.

    Only the `kept` outputs from `first` on are computed.
    """

    size: int
    resized: int
    first: int
    kept: int
    flipped: bool
    filter: int
    antialias: bool
    offset: float
    span: float


class Weights(NamedTuple):
    """For each wanted output: where its taps start, how many there are, and their weights.

    Starts count from `summary[FIRST]`. `exact` holds the weights before they are rounded.
    """

    summary: Array
    starts: Array
    taps: Array
    exact: Array
    weights: Array


# The summary: the first source index that is read, how many are, and the weights' fraction bits.
FIRST, EXTENT, BITS = range(3)


@helper
def is_identity(axis: Axis) -> bool:
    return axis.size == axis.resized and axis.span == axis.size and axis.offset == 0


@helper
def _radius(axis: Axis) -> float:
    """Returns the filter's support to either side, before antialiasing stretches it."""
    return 0.5 if axis.filter == _BOX else 1.0 if axis.filter == _HAMMING else axis.filter + 1.0


@helper
def _support(axis: Axis) -> float:
    """Returns the filter's support to either side, in source pixels."""
    return _radius(axis) * (max(axis.span / axis.resized, 1.0) if axis.antialias else 1.0)


@helper
def _max_taps(axis: Axis) -> int:
    return 2 * int(_support(axis)) + 4


@helper
def table_size(axis: Axis) -> int:
    return 8 * (3 + 2 * axis.kept + (2 * axis.kept + 1) * _max_taps(axis))


@helper
def table_at(address: int, axis: Axis, weight: Pixel) -> Weights:
    count, taps = axis.kept, _max_taps(axis)
    words = view(address, 3 + 2 * count, np.int64)
    exact_at = address + 8 * len(words)
    # The spare row is for outputs that are not wanted.
    exact = view(exact_at, (count + 1, taps), np.float64)
    weights = view(exact_at + 8 * (count + 1) * taps, (count, 2 * taps), weight)
    return Weights(words[:3], words[3 : 3 + count], words[3 + count :], exact, weights)


@helper
def _sinc(x: float) -> float:
    return math.sin(x * math.pi) / (x * math.pi) if x else 1.0


@helper
def _response(axis: Axis, x: float) -> float:
    if axis.filter == _BOX:
        return 1.0 if -0.5 < x <= 0.5 else 0.0
    x = abs(x)
    if axis.filter == _HAMMING:  # Pillow's constants are float32, and do not quite add up to 1
        window = f64(f32(0.54)) + f64(f32(0.46)) * math.cos(x * math.pi) if x else 1.0
        return _sinc(x) * window if x < 1 else 0.0
    if axis.filter == _BILINEAR:
        return max(1.0 - x, 0.0)
    if axis.filter == _LANCZOS:
        return _sinc(x) * _sinc(x / 3) if x < 3 else 0.0
    a = -0.5 if axis.antialias else -0.75
    if x < 1:
        return ((a + 2) * x - (a + 3)) * x * x + 1
    return (((x - 5) * x + 8) * x - 4) * a if x < 2 else 0.0


@helper
def _antialiased(axis: Axis, output: int, weights: Array, real: Pixel) -> tuple[int, int, float]:
    scale = real(axis.span) / real(axis.resized)
    stretch = max(scale, real(1))
    support, shrink = real(_radius(axis)) * stretch, real(1) / stretch
    centre = real(axis.offset + scale * (output + 0.5))
    start = max(int(centre - support + 0.5), 0)
    taps = min(min(int(centre + support + 0.5), axis.size) - start, len(weights))
    total = largest = 0.0
    for tap in range(taps):
        weights[tap] = real(_response(axis, real((real(tap + start) - centre + 0.5) * shrink)))
        total = real(total + weights[tap])
    for tap in range(taps):
        weights[tap] = real(weights[tap] / total) if total else 0.0
        largest = max(largest, weights[tap])
    return start, taps, largest


@helper
def _interpolated(axis: Axis, output: int, weights: Array, is_single: bool) -> tuple[int, int, float]:
    """Fills one output's weights without antialiasing. Taps outside the axis are clamped to its ends."""
    if is_single:
        position = f64(multiply_add(f32(axis.size) / f32(axis.resized), output + 0.5, -0.5))
    else:
        position = axis.size / axis.resized * (output + 0.5) - 0.5
    if axis.filter == _BILINEAR:
        position = max(position, 0.0)
    nearest, reach = min(math.floor(position), axis.size - 1), axis.filter + 1
    start = max(nearest - reach + 1, 0)
    taps = min(nearest + reach + 1, axis.size) - start
    for tap in range(taps):
        weights[tap] = 0
    largest = 0.0
    for offset in range(1 - reach, reach + 1):
        tap = min(max(nearest + offset, 0), axis.size - 1) - start
        weights[tap] += _response(axis, offset - (position - nearest))
        largest = max(largest, weights[tap])
    return start, taps, largest


@helper
def _compute(axis: Axis, table: Weights, real: Pixel, is_single: bool) -> float:
    """Fills all but the rounded weights, and returns the largest weight of any output, wanted or not."""
    largest, first, last = 0.0, axis.size, 0
    for output in range(axis.resized):
        row = axis.first + axis.kept - 1 - output if axis.flipped else output - axis.first
        is_wanted = 0 <= row < axis.kept
        weights = table.exact[row if is_wanted else axis.kept]
        if is_identity(axis):
            weights[0], start, taps, peak = 1.0, output, 1, 1.0
        elif axis.antialias:
            start, taps, peak = _antialiased(axis, output, weights, real)
        else:
            start, taps, peak = _interpolated(axis, output, weights, is_single)
        largest = max(largest, peak)
        if is_wanted:
            table.starts[row], table.taps[row] = start, taps
            first, last = min(first, start), max(last, start + taps)
    table.summary[FIRST], table.summary[EXTENT] = first, last - first
    for row in range(axis.kept):
        table.starts[row] -= first
    return largest


@helper
def fill_float_table(axis: Axis, table: Weights, parts: int) -> None:
    _compute(axis, table, np.float32, True)
    for row in range(axis.kept):
        for tap in range(table.taps[row]):
            table.weights[row, tap] = table.exact[row, tap]


@helper
def fill_fixed_table(axis: Axis, table: Weights, parts: int) -> None:
    """Lays weights out for `weigh_bytes`: torch's int16 in one part, or Pillow's 22 bits in two."""
    largest = _compute(axis, table, np.float64, False)
    bits = 0
    while bits < PIL_BITS and (parts == 2 or int(0.5 + largest * (2 << bits)) < 1 << 15):
        bits += 1
    table.summary[BITS] = bits
    # With the same number of taps throughout, the loop over them is never mispredicted.
    most = 0
    for row in range(axis.kept):
        most = max(most, table.taps[row])
    most = min(most + most % 2, table.summary[EXTENT])
    for row in range(axis.kept):
        start = min(table.starts[row], table.summary[EXTENT] - most)
        skipped, exact, weights = table.starts[row] - start, table.exact[row], table.weights[row]
        for tap in range(most + most % 2):
            scaled = exact[tap - skipped] * (1 << bits) if 0 <= tap - skipped < table.taps[row] else 0.0
            weight = int(scaled + math.copysign(0.5, scaled))
            if parts == 1:
                weights[tap] = weight
            else:
                weights[2 * tap - tap % 2], weights[2 * tap - tap % 2 + 2] = weight >> 8, weight & 255
        table.starts[row], table.taps[row] = start, most
