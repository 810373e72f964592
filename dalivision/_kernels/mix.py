"""The kernel that stands before, between and after the branches of a `Mix`."""

import numpy as np

from .casts import f32
from .memory import (
    MIX_ORIGINAL,
    MIX_SUM,
    Array,
    Body,
    Frame,
    Pixel,
    Work,
    copy_values,
    flat,
    kernel,
    scratch,
    view,
)


@kernel
def mix(pixel: Pixel) -> Body:
    """Adds the source to the sum. The target gets the original frame or, after the last term, the sum."""
    whole = np.int32 if pixel is np.uint8 else np.float32

    def run(source: Frame, target: Frame, args: Array, work: Work) -> None:
        term, terms = int(args[0]), int(args[1])
        weight = view(int(args[2]), (int(args[3]), terms), np.float32)[work.frame_index, term]
        shape = (source.channels, source.height * source.width)
        originals = view(scratch(work, MIX_ORIGINAL, shape[0] * shape[1] * source.itemsize), shape, pixel)
        sums = view(scratch(work, MIX_SUM, shape[0] * shape[1] * 4), shape, np.float32)
        for channel in range(source.channels):
            values, out, total = flat(source, channel, pixel), flat(target, channel, pixel), sums[channel]
            if term == 0:
                copy_values(values, originals[channel])
            for i in range(len(total)):
                total[i] = (total[i] if term else f32(0)) + weight * f32(values[i])
            if term < terms - 1:
                copy_values(originals[channel], out)
            else:
                for i in range(len(out)):
                    out[i] = whole(total[i])

    return run
