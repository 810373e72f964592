"""Pillow's Gaussian blur: three passes of a box along each axis, each rounded to levels."""

import numpy as np

from ....._ir import steps
from ....._ir.steps import BOX_BITS, Box
from ....._jit.casts import u32
from ....._jit.compiler import helper
from ....._jit.pointers import Array, copy_values
from ..instructions import Body, kernel
from ..memory import TEMP_A, TEMP_B, Frame, Work, plane, scratch_array


@helper
def _add(totals: Array, values: Array, weight: int) -> None:
    for x in range(len(totals)):
        totals[x] = u32(totals[x] + u32(u32(values[x]) * u32(weight)))


@kernel(steps.BOX_BLUR)
def box_blur() -> Body:
    def run(source: Frame, target: Frame, args: Box, work: Work) -> None:
        height, width, reach = source.height, source.width, args.radius + 1
        totals, padded = (
            scratch_array(work, TEMP_A, width, u32),
            scratch_array(work, TEMP_B, width + 2 * reach, np.uint8),
        )
        for channel in range(source.channels):
            rows, outs = plane(source, channel, np.uint8), plane(target, channel, np.uint8)
            for y in range(height):
                copy_values(rows[y], padded[reach : reach + width])
                for x in range(reach):
                    padded[x], padded[reach + width + x] = rows[y, 0], rows[y, width - 1]
                for x in range(width):
                    totals[x] = 1 << BOX_BITS - 1
                for tap in range(-reach, reach + 1):
                    values = (
                        rows[min(max(y + tap, 0), height - 1)] if args.is_vertical else padded[reach + tap :]
                    )
                    _add(totals, values, args.outer if abs(tap) == reach else args.inner)
                for x in range(width):
                    outs[y, x] = totals[x] >> BOX_BITS

    return run
