"""Pillow's Gaussian blur: three passes of a box along each axis, each rounded to levels."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....._ir import steps
from ....._ir.steps import Form
from ..casts import f32, u32
from ..instructions import Body, Instruction, kernel
from ..jit import helper
from ..memory import TEMP_A, TEMP_B, Array, Frame, Work, copy_values, plane, scratch_array

_PASSES, _BITS = 3, 24


class Box(NamedTuple):
    """Values within `radius` have the `inner` weight, and the next to either side the `outer`."""

    radius: int
    inner: int
    outer: int
    is_vertical: bool


@helper
def _add(totals: Array, values: Array, weight: int) -> None:
    for x in range(len(totals)):
        totals[x] = u32(totals[x] + u32(u32(values[x]) * u32(weight)))


@kernel(Box)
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
                    totals[x] = 1 << _BITS - 1
                for tap in range(-reach, reach + 1):
                    values = (
                        rows[min(max(y + tap, 0), height - 1)] if args.is_vertical else padded[reach + tap :]
                    )
                    _add(totals, values, args.outer if abs(tap) == reach else args.inner)
                for x in range(width):
                    outs[y, x] = totals[x] >> _BITS

    return run


def encode_box_blur(step: steps.BoxBlur, form: Form) -> Iterator[Instruction]:
    """The box has the Gaussian's variance (Gwosdek et al., 2011), worked out in Pillow's float32."""
    variance, one = f32(step.sigma) * f32(step.sigma) / f32(_PASSES), f32(1)
    whole = f32((float(f32((12 * float(variance) + 1) ** 0.5)) - 1) // 2)
    part = (whole + whole + one) * (whole * (whole + one) - f32(3) * variance)
    radius = whole + part / (f32(6) * (variance - (whole + one) * (whole + one)))
    inner = int(f32(1 << _BITS) / (radius + radius + one))
    outer = ((1 << _BITS) - (2 * int(radius) + 1) * inner) // 2
    for is_vertical in (False,) * _PASSES + (True,) * _PASSES:
        yield Instruction(box_blur(), Box(int(radius), inner, outer, is_vertical), form)
