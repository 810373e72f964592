"""Pillow's Gaussian blur: three passes of a box along each axis, each rounded to levels."""

import numpy as np

from ....._ir import steps
from ....._ir.steps import BOX_BITS, Box
from ....._jit.casts import u8, u16, u32, u64
from ....._jit.compiler import helper, unaliased_helper
from ....._jit.pointers import Array
from ..instructions import Body, kernel
from ..memory import TEMP_A, Frame, Work, flat, scratch_array

_CHUNK = 2048  # values whose sums stay in the first-level cache
_WIDEST = 24  # the radius beyond which a sliding sum is faster than adding up each box in vectors


@helper
def _level(inside: int, beside: int, box: Box) -> int:
    total = u32(u32(inside) * u32(box.inner)) + u32(u32(beside) * u32(box.outer))
    return u8(u32(total + u32(1 << BOX_BITS - 1)) >> u32(BOX_BITS))


@unaliased_helper
def _blur_run(values: Array, out: Array, step: int, box: Box, sums: Array) -> None:
    """Box-blurs `values` into `out`. Taps are `step` apart, and `values` has a margin for them."""
    for i in range(len(out)):
        sums[i] = values[u64(step + i)]
    for tap in range(2, 2 * box.radius + 2):
        shifted = values[tap * step :]
        for i in range(len(out)):
            sums[i] = u16(sums[i] + shifted[i])
    last = values[(2 * box.radius + 2) * step :]
    for i in range(len(out)):
        out[i] = _level(sums[i], u32(values[i]) + u32(last[i]), box)


@helper
def _slide(values: Array, out: Array, step: int, length: int, box: Box, first: int, last: int) -> None:
    """Blurs a part of one line, whose ends repeat."""
    total = np.int64(0)
    for tap in range(first - box.radius, first + box.radius + 1):
        total += np.int64(values[u64(min(max(tap, 0), length - 1) * step)])
    before = values[u64(max(first - box.radius - 1, 0) * step)]
    for at in range(first, last):
        after = values[u64(min(at + box.radius + 1, length - 1) * step)]
        out[u64(at * step)] = _level(u32(total), u32(before) + u32(after), box)
        before = values[u64(max(at - box.radius, 0) * step)]
        total += np.int64(after) - np.int64(before)


@kernel(steps.BOX_BLUR)
def box_blur() -> Body:
    def run(source: Frame, target: Frame, args: Box, work: Work) -> None:
        """Blurs each plane as one flat array, and then corrects the ends of its lines."""
        height, width, reach = source.height, source.width, args.radius + 1
        step, length, lines, apart = (
            (width, height, width, 1) if args.is_vertical else (1, width, height, width)
        )
        is_vectorized = args.radius <= _WIDEST and 2 * reach < length
        sums, margin = scratch_array(work, TEMP_A, _CHUNK, np.uint16), reach * step
        for channel in range(source.channels):
            values, out = flat(source, channel, np.uint8), flat(target, channel, np.uint8)
            for at in range(margin, len(out) - margin if is_vectorized else 0, _CHUNK):
                _blur_run(
                    values[at - margin :], out[at : min(at + _CHUNK, len(out) - margin)], step, args, sums
                )
            for line in range(lines):
                own, written = values[line * apart :], out[line * apart :]
                _slide(own, written, step, length, args, 0, reach if is_vectorized else length)
                if is_vectorized:
                    _slide(own, written, step, length, args, length - reach, length)

    return run
