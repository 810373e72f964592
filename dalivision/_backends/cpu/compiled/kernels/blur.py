"""A separable Gaussian blur."""

import math

import numpy as np

from ....._ir import steps
from ....._ir.steps import Window
from ....._jit.compiler import helper, view_helper
from ....._jit.pointers import Array, view
from ..instructions import Body, kernel
from ..memory import TEMP_A, TEMP_B, TEMP_C, Frame, Pixel, Work, plane, scratch, scratch_array
from ..vector import LANES, weigh_floats, whole_lanes
from .levels import rounder

# Outer taps whose weights add up to less than this move a byte by under a thousandth of a level.
_NEGLIGIBLE = 2e-6


@view_helper
def _gaussian(weights: Array, sigma: float, negligible: float) -> Array:
    radius, total = len(weights) // 2, 0.0
    for tap in range(len(weights)):
        weights[tap] = math.exp(-0.5 * ((tap - radius) / sigma) ** 2)
        total += weights[tap]
    for tap in range(len(weights)):
        weights[tap] /= total
    dropped, lost = 0, 2.0 * weights[0]
    while lost < negligible:
        dropped += 1
        lost += 2 * weights[dropped]
    return weights[dropped : len(weights) - dropped]


@helper
def _reflect(index: int, size: int) -> int:
    return size - 1 - abs(size - 1 - abs(index))


@kernel(steps.BLUR)
def blur(pixel: Pixel) -> Body:
    # Floats keep every tap, since an infinity gets through any weight.
    finish, negligible = rounder(pixel), _NEGLIGIBLE if pixel is np.uint8 else 0.0

    def run(source: Frame, target: Frame, args: Window, work: Work) -> None:
        height, width, y_size, x_size = source.height, source.width, args.height, args.width
        weights = scratch_array(work, TEMP_A, y_size + x_size, np.float32)
        ys, xs = (
            _gaussian(weights[:y_size], args.sigma, negligible),
            _gaussian(weights[y_size:], args.sigma, negligible),
        )
        y_radius, x_radius = len(ys) // 2, len(xs) // 2
        pitch = whole_lanes(width)
        # Rows are staged a batch at a time: a vector load stalls on stores that are still in flight.
        wide = pitch + whole_lanes(2 * x_radius)
        staged = view(scratch(work, TEMP_B, 4 * 8 * wide), (8, wide), np.float32)
        smeared = scratch_array(work, TEMP_C, (height + 2 * y_radius) * pitch, np.float32)
        for line in range(len(staged)):
            for x in range(wide):
                staged[line, x] = 0  # leftovers might be subnormal, which is slow

        for channel in range(source.channels):
            rows, outs = plane(source, channel, pixel), plane(target, channel, pixel)
            for top in range(0, height + 2 * y_radius, len(staged)):
                lines = min(len(staged), height + 2 * y_radius - top)
                for line in range(lines):
                    row, inner = rows[_reflect(top + line - y_radius, height)], staged[line][x_radius:]
                    for x in range(width):
                        inner[x] = row[x]
                    for x in range(x_radius):
                        staged[line, x], inner[width + x] = row[x_radius - x], row[width - 2 - x]
                for line in range(lines):
                    for x in range(0, pitch, LANES):
                        weigh_floats(staged[line], x, 1, xs, len(xs), smeared, (top + line) * pitch + x)
            for y in range(height):
                # A smeared row is not needed once the output row of its number is done.
                for x in range(y * pitch, (y + 1) * pitch, LANES):
                    weigh_floats(smeared, x, pitch, ys, len(ys), smeared, x)
                done, out = smeared[y * pitch :], outs[y]
                for x in range(width):
                    out[x] = finish(done[x])

    return run
