"""Resizing: the width first, then the height, rounding in between as torch and Pillow do.

Both passes are one operation, a weighted sum of rows. For the width, a strip of rows is transposed
first, which also makes interleaved channels a mere matter of addressing.
"""

import numpy as np

from .filters import BITS, EXTENT, FIRST, Axis, Table, fill_fixed_table, fill_float_table, table_at, table_size
from .jit import helper
from .memory import (
    TABLES,
    TEMP_A,
    TEMP_B,
    Array,
    Body,
    Frame,
    Pixel,
    Work,
    copy_values,
    flat,
    kernel,
    plane,
    view,
    scratch,
)
from .vector import LANES, TILE_BYTES, multiply_add, transpose, weigh_bytes, weigh_floats

NEAREST_RULES = ("nearest", "nearest-exact", "pil")
_NEAREST, _NEAREST_EXACT, _PIL = range(3)


@helper
def _axes(source: Frame, target: Frame, args: Array) -> tuple[Axis, Axis]:
    kind, antialias = int(args[6]), args[7] != 0
    return (
        Axis(source.height, int(args[0]), int(args[2]), target.height, args[4] != 0, kind, antialias),
        Axis(source.width, int(args[1]), int(args[3]), target.width, args[5] != 0, kind, antialias),
    )


@helper
def _transpose_block(source: Array, stride: int, rows: int, columns: int, target: Array, target_stride: int) -> None:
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
            transpose(source, row * stride + column, stride, target, column * target_stride + row, target_stride)


@kernel
def resample(pixel: Pixel, parts: int) -> Body:
    """`parts` is 1 for torch's uint8 arithmetic and 2 for Pillow's."""
    is_float = pixel is np.float32
    weight, itemsize = (np.float32, 4) if is_float else (np.int16, 1)
    fill_table, weigh_fixed = fill_float_table if is_float else fill_fixed_table, weigh_bytes(parts)

    @helper
    def weigh(source: Array, at: int, stride: int, weights: Array, taps: int, bits: int, out: Array, to: int) -> None:
        if is_float:
            weigh_floats(source, at, stride, weights, taps, out, to)
        else:
            weigh_fixed(source, at, stride, weights, taps, bits, out, to)

    @helper
    def resample_strip(columns: Array, step: int, table: Table, out: Array) -> None:
        stride, bits = step * LANES, table.summary[BITS]
        for x in range(len(table.starts)):
            weigh(columns, table.starts[x] * stride, stride, table.weights[x], table.taps[x], bits, out, x * LANES)

    @helper
    def resample_height(rows: Array, pitch: int, table: Table, out: Array, width: int, spare: Array) -> None:
        bits = table.summary[BITS]
        for y in range(len(table.starts)):
            at, weights, taps = table.starts[y] * pitch, table.weights[y], table.taps[y]
            line = out[y * width :] if width >= LANES else spare[:]
            for left in range(0, width, LANES):
                x = max(min(left, width - LANES), 0)
                weigh(rows, at + x, pitch, weights, taps, bits, line, x)
            if width < LANES:
                copy_values(spare, out[y * width : (y + 1) * width])

    def run(source: Frame, target: Frame, args: Array, work: Work) -> None:
        y_axis, x_axis = _axes(source, target, args)
        tables_at = scratch(work, TABLES, table_size(y_axis) + table_size(x_axis))
        ys, xs = table_at(tables_at, y_axis, weight), table_at(tables_at + table_size(y_axis), x_axis, weight)
        if work.tables_owner != np.int64(args.ctypes.data):  # frames that share a draw share its tables
            work.tables_owner = args.ctypes.data
            for axis, table in ((y_axis, ys), (x_axis, xs)):
                fill_table(axis, table, parts)

        step, stride = source.pixel_stride // itemsize, source.row_stride // itemsize
        group = source.channels if source.channel_stride == itemsize and step >= source.channels else 1
        height, span = ys.summary[EXTENT], (xs.summary[EXTENT] - 1) * step + group
        pitch = (target.width + LANES - 1) // LANES * LANES
        strips = view(scratch(work, TEMP_A, (span + pitch) * LANES * itemsize), (span + pitch) * LANES, pixel)
        columns, narrowed = strips[: span * LANES], strips[span * LANES :]
        rows = view(scratch(work, TEMP_B, group * height * pitch * itemsize), (group, height * pitch), pixel)

        corner = source.address + ys.summary[FIRST] * source.row_stride + xs.summary[FIRST] * source.pixel_stride
        count, lanes = min(height, LANES), np.int64(LANES)
        for first in range(0, source.channels, group):
            values = view(corner + first * source.channel_stride, (height - 1) * stride + span, pixel)
            for top in range(0, height, LANES):
                y = min(top, height - count)
                _transpose_block(values[y * stride :], stride, count, span, columns, lanes)
                for channel in range(group):
                    resample_strip(columns[channel * LANES :], step, xs, narrowed)
                    _transpose_block(narrowed, lanes, pitch, count, rows[channel][y * pitch :], pitch)
            for channel in range(group):
                resample_height(rows[channel], pitch, ys, flat(target, first + channel, pixel), target.width, narrowed)

    return run


@helper
def _nearest_offsets(axis: Axis, is_small: bool, stride: int, offsets: Array) -> None:
    scale = np.float32(axis.size) / np.float32(axis.resized)
    position = 0.5 * (axis.size / axis.resized)
    for output in range(axis.first + axis.kept):
        if axis.size == axis.resized:
            index = output
        elif axis.filter == _NEAREST:
            index = int(np.float32(output) * scale)
        elif axis.filter == _NEAREST_EXACT and is_small:
            index = int(np.float32((output + 0.5) * scale))
        elif axis.filter == _NEAREST_EXACT:
            index = int(np.float32(multiply_add(scale, output + 0.5, -0.5) + 0.5))
        else:
            index = int(position)
            position += axis.size / axis.resized  # Pillow's running sum decides its ties
        if output >= axis.first:
            place = output - axis.first
            offsets[axis.kept - 1 - place if axis.flipped else place] = min(index, axis.size - 1) * stride


@kernel
def nearest(pixel: Pixel) -> Body:
    def run(source: Frame, target: Frame, args: Array, work: Work) -> None:
        y_axis, x_axis = _axes(source, target, args)
        step = source.pixel_stride // source.itemsize
        ys = view(scratch(work, TEMP_A, 8 * target.height), target.height, np.int64)
        xs = view(scratch(work, TEMP_B, 8 * target.width), target.width, np.int64)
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
                        out[x] = row[np.uint64(xs[x])]

    return run
