"""Resizing: the width first, then the height, rounding where torch and Pillow do.

Both passes are one operation, a weighted sum of rows. For the width, a strip of rows is transposed
first, which also makes interleaved channels a mere matter of addressing.
"""

import numpy as np

from ....._ir import steps
from ....._ir.steps import Arithmetic, Factors, Resizing
from ....._jit.casts import f32, u32, u64
from ....._jit.compiler import helper
from ....._jit.pointers import Array, copy_values, view
from ..instructions import ANYTHING, ROWS, Body, kernel
from ..memory import (
    TABLES,
    TEMP_A,
    TEMP_B,
    TEMP_C,
    Frame,
    Pixel,
    Work,
    flat,
    line,
    plane,
    scratch,
    scratch_array,
)
from ..vector import (
    LANES,
    TILE_BYTES,
    multiply_add,
    prefetch,
    transpose,
    weigh_bytes,
    weigh_floats,
    whole_lanes,
)
from .filters import (
    BITS,
    EXTENT,
    FIRST,
    Axis,
    Weights,
    fill_fixed_table,
    fill_float_table,
    is_identity,
    table_at,
    table_size,
)

_NEAREST, _NEAREST_EXACT, _PIL = range(3)  # as in NEAREST_RULES

# `LANES` rows to prefetch: their address, their stride and their length in bytes.
Block = tuple[int, int, int]
_NOTHING, _LINE = (0, 0, 0), 64


@helper
def _axes(source: Frame, target: Frame, args: Resizing) -> tuple[Axis, Axis]:
    height, width, top, left, flips_rows, flips_columns, filter, antialias, y, x, y_span, x_span = args
    return (
        Axis(source.height, height, top, target.height, flips_rows, filter, antialias, y, y_span),
        Axis(source.width, width, left, target.width, flips_columns, filter, antialias, x, x_span),
    )


@helper
def _transpose_block(
    source: Array, stride: int, rows: int, columns: int, target: Array, target_stride: int
) -> None:
    tile_columns = TILE_BYTES // source.itemsize
    tile_rows = 2 * tile_columns
    if rows < tile_rows or columns < tile_columns:
        for row in range(rows):
            for column in range(columns):
                target[column * target_stride + row] = source[row * stride + column]
        return
    # The last tiles overlap their neighbours, so that none reaches outside the block.
    for top in range(0, rows, tile_rows):
        row = min(top, rows - tile_rows)
        for left in range(0, columns, tile_columns):
            column = min(left, columns - tile_columns)
            transpose(
                source, row * stride + column, stride, target, column * target_stride + row, target_stride
            )


@kernel(steps.RESAMPLE, reads=ROWS)
def resample(pixel: Pixel, arithmetic: Arithmetic) -> Body:
    """V1 sums in floats, and rounds bytes only at the end. The others sum bytes in fixed point."""
    is_float, parts = arithmetic is Arithmetic.V1, 2 if arithmetic is Arithmetic.PIL else 1
    weight, between = (np.float32, np.float32) if is_float else (np.int16, np.uint8)
    itemsize, between_size = np.dtype(pixel).itemsize, np.dtype(between).itemsize
    fill_table, weigh_fixed = fill_float_table if is_float else fill_fixed_table, weigh_bytes(parts)

    @helper
    def weigh_rows(
        rows: Array, stride: int, table: Weights, out: Array, width: int, taps: int, upcoming: Block
    ) -> None:
        bits, last = table.summary[BITS], width - LANES
        ahead, ahead_stride, ahead_bytes = upcoming
        lines = LANES * (ahead_bytes // _LINE + 2) if ahead_bytes else 0
        fetched, quota = 0, lines // len(table.starts) + 1
        for row in range(len(table.starts)):
            due = min(fetched + quota, lines)
            while fetched < due:
                prefetch(ahead + fetched % LANES * ahead_stride + fetched // LANES * _LINE)
                fetched += 1
            index = u64(row)
            at, weights, x = table.starts[index] * stride, table.weights[index], 0
            while True:
                if is_float:
                    weigh_floats(rows, at + x, stride, weights, table.taps[index], out, row * width + x)
                else:
                    weigh_fixed(rows, at + x, stride, weights, taps, bits, out, row * width + x)
                if x >= last:
                    break
                x = min(x + LANES, last)

    @helper
    def resample_rows(
        rows: Array, stride: int, table: Weights, out: Array, width: int, upcoming: Block
    ) -> None:
        """Writes a weighted sum of `rows` for each entry of the table. `width` is at least `LANES`."""
        taps = table.taps[0]
        # With a constant count, the loop over taps unrolls and its addresses are computed once.
        if taps == 2 and not is_float:
            weigh_rows(rows, stride, table, out, width, np.int64(2), upcoming)
        elif taps == 4 and not is_float:
            weigh_rows(rows, stride, table, out, width, np.int64(4), upcoming)
        else:
            weigh_rows(rows, stride, table, out, width, taps, upcoming)

    def run(source: Frame, target: Frame, args: Resizing, work: Work) -> None:
        y_axis, x_axis = _axes(source, target, args)
        tables_at = scratch(work, TABLES, table_size(y_axis) + table_size(x_axis))
        ys, xs = table_at(tables_at, y_axis, weight), table_at(tables_at + table_size(y_axis), x_axis, weight)
        # Frames share tables if they share the instruction and the size: one program serves many sizes.
        last, wanted = work.tables_for, (work.instruction, source.height, source.width)
        if (last[0], last[1], last[2]) != wanted:
            last[0], last[1], last[2] = wanted
            for axis, table in ((y_axis, ys), (x_axis, xs)):
                fill_table(axis, table, parts)

        step, stride = source.pixel_stride // itemsize, source.row_stride // itemsize
        group = source.channels if source.channel_stride == itemsize and step >= source.channels else 1
        height, span = ys.summary[EXTENT], (xs.summary[EXTENT] - 1) * step + group
        width, pitch = target.width, whole_lanes(target.width)
        columns = scratch_array(work, TEMP_A, max(span, target.height) * LANES, pixel)
        narrowed = scratch_array(work, TEMP_C, pitch * LANES, between)
        rows_at = scratch(work, TEMP_B, group * height * pitch * between_size)
        rows = view(rows_at, (group, height * pitch), between)
        spare = columns  # for the last pass, if the target's rows are too short to take `LANES` values

        corner = (
            source.address + ys.summary[FIRST] * source.row_stride + xs.summary[FIRST] * source.pixel_stride
        )
        count, lanes, share = min(height, LANES), np.int64(LANES), span * itemsize // group
        for first in range(0, source.channels, group):
            values = view(corner + first * source.channel_stride, (height - 1) * stride + span, pixel)
            for top in range(0, height, LANES):
                y = min(top, height - count)
                _transpose_block(values[y * stride :], stride, count, span, columns, lanes)
                # The next strip is fetched during this one's sums. The processor's own prefetcher
                # does not follow so many rows at once.
                following = (
                    y + LANES if top + LANES < height else group * source.channel_stride // source.row_stride
                )
                ahead = np.int64(values.ctypes.data) + following * source.row_stride
                for channel in range(group):
                    upcoming = (ahead + channel * share, source.row_stride, share)
                    resample_rows(columns[channel * LANES :], step * LANES, xs, narrowed, lanes, upcoming)
                    _transpose_block(narrowed, lanes, pitch, count, rows[channel][y * pitch :], pitch)
            for channel in range(group):
                out = flat(target, first + channel, pixel)
                resample_rows(
                    rows[channel], pitch, ys, out if width >= LANES else spare, max(width, LANES), _NOTHING
                )
                for y in range(target.height if width < LANES else 0):
                    copy_values(spare[y * LANES :], out[y * width : (y + 1) * width])

    return run


@helper
def _nearest_offsets(axis: Axis, is_small: bool, stride: int, offsets: Array) -> None:
    scale = f32(axis.size) / f32(axis.resized)
    position = axis.offset + 0.5 * (axis.span / axis.resized)
    for output in range(axis.first + axis.kept):
        if is_identity(axis):
            index = output
        elif axis.filter == _NEAREST:
            index = int(f32(output) * scale)
        elif axis.filter == _NEAREST_EXACT and is_small:
            index = int(f32((output + 0.5) * scale))
        elif axis.filter == _NEAREST_EXACT:
            index = int(f32(multiply_add(scale, output + 0.5, -0.5) + 0.5))
        else:
            index = int(position)
            position += axis.span / axis.resized  # Pillow's running sum decides its ties
        if output >= axis.first:
            kept_index = output - axis.first
            offsets[axis.kept - 1 - kept_index if axis.flipped else kept_index] = (
                min(index, axis.size - 1) * stride
            )


@kernel(steps.NEAREST, reads=ANYTHING)
def nearest(pixel: Pixel) -> Body:
    carrier = f32 if pixel is np.int64 else pixel  # torchvision resizes int64 as float32

    def run(source: Frame, target: Frame, args: Resizing, work: Work) -> None:
        y_axis, x_axis = _axes(source, target, args)
        step = source.pixel_stride // source.itemsize
        ys = scratch_array(work, TEMP_A, target.height, np.int64)
        xs = scratch_array(work, TEMP_B, target.width, np.int64)
        # torch has another kernel for small outputs, which breaks a few ties the other way.
        is_small = y_axis.resized + x_axis.resized <= 128
        _nearest_offsets(y_axis, is_small, source.row_stride, ys)
        _nearest_offsets(x_axis, is_small, step, xs)
        for channel in range(source.channels):
            outs = plane(target, channel, pixel)
            for y in range(target.height):
                address = source.address + channel * source.channel_stride + ys[y]
                row, out = view(address, (source.width - 1) * step + 1, pixel), outs[y]
                if y and ys[y] == ys[y - 1]:
                    copy_values(outs[y - 1], out)
                else:
                    for x in range(target.width):
                        out[x] = carrier(row[u64(xs[x])])

    return run


@helper
def _average_columns(sums: Array, step: int, columns: int, rows: int, out: Array) -> None:
    """Writes the mean of each block of `columns` sums, which are `step` apart and of `rows` bytes each.

    Like Pillow, it divides by a reciprocal with 24 fraction bits.
    """
    count = rows * columns
    reciprocal = u32(f32(2**32) / f32(256 * count))
    for x in range(len(out)):
        total = u32(count // 2)
        for column in range(columns):
            total = u32(total + sums[u64((x * columns + column) * step)])
        out[x] = u32(total * reciprocal) >> 24


@kernel(steps.AVERAGE_BLOCKS, reads=ROWS)
def average_blocks() -> Body:
    def run(source: Frame, target: Frame, args: Factors, work: Work) -> None:
        step, whole, rest = source.pixel_stride, source.width // args.columns, source.width % args.columns
        group = source.channels if source.channel_stride == 1 and step >= source.channels else 1
        span = (source.width - 1) * step + group
        sums = scratch_array(work, TEMP_A, span, np.uint32)
        for first in range(0, source.channels, group):
            for y in range(target.height):
                top = y * args.rows
                rows = min(args.rows, source.height - top)
                for i in range(span):
                    sums[i] = 0
                for row in range(top, top + rows):
                    address = source.address + first * source.channel_stride + row * source.row_stride
                    values = view(address, span, np.uint8)
                    for i in range(span):
                        sums[i] = u32(sums[i] + values[i])
                for channel in range(group):
                    out = line(target, first + channel, y, np.uint8)
                    _average_columns(sums[channel:], step, args.columns, rows, out[:whole])
                    if rest:
                        last = sums[channel + whole * args.columns * step :]
                        _average_columns(last, step, rest, rows, out[whole:])

    return run
