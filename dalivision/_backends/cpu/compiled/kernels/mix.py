"""The kernel that stands before, between and after the branches of a `Mix`."""

import numpy as np

from ....._ir import steps
from ....._ir.steps import Term
from ....._jit.casts import f32
from ....._jit.compiler import helper
from ....._jit.pointers import copy_values, view
from ..instructions import Body, kernel
from ..memory import MIX_ORIGINAL, MIX_SUM, Frame, Pixel, Work, flat, scratch
from .levels import clamp

_FADES, _SUM_THEN_FADE = steps.Mixing.FADES.value, steps.Mixing.SUM_THEN_FADE.value


@helper
def _fade(start: float, end: float, share: float) -> float:
    return np.floor(clamp(start + share * (end - start), f32(255)))


@kernel(steps.MIX)
def mix(pixel: Pixel) -> Body:
    whole = np.int32 if pixel is np.uint8 else np.float32

    def run(source: Frame, target: Frame, args: Term, work: Work) -> None:
        term, terms, offset, mixing = args
        weights = view(work.constants + offset + 4 * terms * work.frame_index, terms, np.float32)
        weight = weights[term] if term or not mixing else f32(mixing == _FADES)
        shape = (source.channels, source.height * source.width)
        originals = view(scratch(work, MIX_ORIGINAL, shape[0] * shape[1] * source.itemsize), shape, pixel)
        sums = view(scratch(work, MIX_SUM, shape[0] * shape[1] * 4), shape, np.float32)
        for channel in range(source.channels):
            values, out, total = flat(source, channel, pixel), flat(target, channel, pixel), sums[channel]
            if term == 0:
                copy_values(values, originals[channel])
            if term and mixing == _FADES:
                for i in range(len(total)):
                    total[i] = _fade(total[i], f32(values[i]), weight)
            else:
                for i in range(len(total)):
                    total[i] = (total[i] if term else f32(0)) + weight * f32(values[i])
            if term < terms - 1:
                copy_values(originals[channel], out)
            elif mixing == _SUM_THEN_FADE:
                for i in range(len(out)):
                    out[i] = whole(_fade(f32(originals[channel, i]), np.floor(total[i]), weights[0]))
            else:
                for i in range(len(out)):
                    out[i] = whole(total[i])

    return run
