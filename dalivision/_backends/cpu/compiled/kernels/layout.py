"""Kernels that move pixels without computing with them."""

from ....._ir import steps
from ....._ir.steps import Axes, NoArguments, Padding, Patch, Picks
from ....._jit.casts import u64
from ....._jit.compiler import helper
from ....._jit.pointers import Array, copy_values, view
from ..instructions import ANYTHING, LINES, Body, kernel
from ..memory import Frame, Pixel, Work, flat, line, plane, rgb
from ..vector import LANES, reverse

_CONSTANT, _EDGE, _REFLECT, _SYMMETRIC = range(4)  # as in PADDING_MODES
_PIXELS_IN_CACHE = 256


@helper
def _deinterleave(source: Frame, target: Frame, step: int, pixel: Pixel) -> None:
    """Copies interleaved RGB to planes. Pass a literal `step`, so that the loop vectorizes."""
    reds, greens, blues = rgb(target, pixel)
    width = source.width
    for y in range(source.height):
        row = view(source.address + y * source.row_stride, (width - 1) * step + 3, pixel)
        red, green, blue = reds[y * width :], greens[y * width :], blues[y * width :]
        for x in range(width):
            at = u64(x * step)
            red[x], green[x], blue[x] = row[at], row[at + u64(1)], row[at + u64(2)]


@kernel(steps.GATHER, reads=ANYTHING)
def gather(pixel: Pixel) -> Body:
    """Copies a frame of any strides."""

    def run(source: Frame, target: Frame, args: NoArguments, work: Work) -> None:
        step, width = source.pixel_stride // source.itemsize, source.width
        is_rgb = source.channels == 3 and source.channel_stride == source.itemsize
        if is_rgb and step == 3:
            _deinterleave(source, target, 3, pixel)
        elif is_rgb and step == 4:
            _deinterleave(source, target, 4, pixel)
        elif step == 1 and source.row_stride == target.row_stride:
            for channel in range(source.channels):
                copy_values(flat(source, channel, pixel), flat(target, channel, pixel))
        else:
            for channel in range(source.channels):
                rows = plane(target, channel, pixel)
                for y in range(source.height):
                    address = source.address + channel * source.channel_stride + y * source.row_stride
                    row, out = view(address, (width - 1) * step + 1, pixel), rows[y]
                    if step == 1:
                        copy_values(row, out)
                    else:
                        for x in range(width):
                            out[x] = row[u64(x * step)]

    return run


@kernel(steps.SCATTER)
def scatter(pixel: Pixel) -> Body:
    def run(source: Frame, target: Frame, args: NoArguments, work: Work) -> None:
        channels, count = source.channels, source.height * source.width
        out = view(target.address, count * channels, pixel)
        if channels == 3:  # a literal count lets the loop vectorize
            reds, greens, blues = rgb(source, pixel)
            for i in range(count):
                at = u64(3 * i)
                out[at], out[at + u64(1)], out[at + u64(2)] = reds[i], greens[i], blues[i]
            return
        for first in range(0, count, _PIXELS_IN_CACHE):
            for channel in range(channels):
                values = flat(source, channel, pixel)[first : first + _PIXELS_IN_CACHE]
                for i in range(len(values)):
                    out[u64((first + i) * channels + channel)] = values[i]

    return run


@kernel(steps.FLIP, reads=LINES)
def flip(pixel: Pixel) -> Body:
    def run(source: Frame, target: Frame, args: Axes, work: Work) -> None:
        horizontal, vertical = args
        height, width = source.height, source.width
        for channel in range(source.channels):
            for y in range(height):
                row = line(source, channel, y, pixel)
                out = line(target, channel, height - 1 - y if vertical else y, pixel)
                if not horizontal:
                    copy_values(row, out)
                elif width < LANES:
                    for x in range(width):
                        out[x] = row[u64(width - 1 - x)]
                else:
                    for x in range(0, width - LANES, LANES):
                        reverse(row, width - LANES - x, out, x)
                    reverse(row, 0, out, width - LANES)

    return run


@helper
def _fold(index: int, size: int, mode: int) -> int:
    """Returns the source index that a padding mode reads for `index`."""
    if 0 <= index < size:
        return index
    if mode == _EDGE or size == 1:
        return 0 if index < 0 else size - 1
    period = 2 * size - 2 if mode == _REFLECT else 2 * size
    index %= period
    return index if index < size else period - index - (mode == _SYMMETRIC)


@helper
def _fill(values: Array, value: float) -> None:
    for i in range(len(values)):
        values[i] = value


@kernel(steps.PAD, reads=LINES)
def pad(pixel: Pixel) -> Body:
    def run(source: Frame, target: Frame, args: Padding, work: Work) -> None:
        top, left, mode, fills = args
        first = min(max(-left, 0), target.width)
        last = max(min(source.width - left, target.width), first)
        for channel in range(source.channels):
            fill = pixel(fills[channel])
            for y in range(target.height):
                out = line(target, channel, y, pixel)
                if mode == _CONSTANT and not 0 <= top + y < source.height:
                    _fill(out, fill)
                    continue
                row = line(source, channel, _fold(top + y, source.height, mode), pixel)
                copy_values(row[max(left, 0) :], out[first:last])
                if mode == _CONSTANT:
                    _fill(out[:first], fill)
                    _fill(out[last:], fill)
                else:
                    for x in range(first):
                        out[x] = row[_fold(left + x, source.width, mode)]
                    for x in range(last, target.width):
                        out[x] = row[_fold(left + x, source.width, mode)]

    return run


@kernel(steps.PICK_CHANNELS)
def pick_channels(pixel: Pixel) -> Body:
    def run(source: Frame, target: Frame, args: Picks, work: Work) -> None:
        for channel in range(target.channels):
            copy_values(flat(source, int(args.order[channel]), pixel), flat(target, channel, pixel))

    return run


@kernel(steps.ERASE)
def erase(pixel: Pixel) -> Body:
    def run(source: Frame, target: Frame, args: Patch, work: Work) -> None:
        top, left, height, width, offset, is_flat = args
        values = view(
            work.constants + offset,
            (source.channels, 1 if is_flat else height, 1 if is_flat else width),
            pixel,
        )
        for channel in range(source.channels):
            copy_values(flat(source, channel, pixel), flat(target, channel, pixel))
            rows, fill = plane(target, channel, pixel), values[channel, 0, 0]
            for y in range(height):
                out = rows[top + y][left : left + width]
                if is_flat:
                    _fill(out, fill)
                else:
                    copy_values(values[channel, y], out)

    return run
