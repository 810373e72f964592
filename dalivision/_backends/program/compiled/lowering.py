"""Fills in each sample's program, and makes a job for each of its frames."""

from collections.abc import Callable

import numpy as np

from ...._base.records import record
from ...._jit.compiler import compiled, helper
from ...._jit.pointers import SIGNATURE, Array, view
from ..programs import ARG_COUNT, HEADER, OUTLINE

# Strides and sizes are in bytes.
FRAME = record(
    "address", "channels", "height", "width", "itemsize", "channel_stride", "row_stride", "pixel_stride"
)
# A job starts with its source's FRAME. `program` and `length` count words, and `constants` bytes. With a
# `locator`, the source is an entry of the cache.
JOB = record(
    *FRAME.names or (),
    "program",
    "length",
    "constants",
    "output_channel_stride",
    "output_size",
    "output",
    "frame_index",
    "is_interleaved",
    "locator",
)
# A part's `count` samples each have a row of `width` numbers at `rows`. Its template has `length` words: the
# indices into a row that lie at `registers`, or else the row itself. A `height` is that of whole results, of
# which the program writes a band.
#
# A PART is followed by its samples' addresses, their outputs, their three strides in units of `unit`, the
# offsets of their `frames`, if they have leading dims, and their locators, if it `has_locators`.
PART = record(
    "count",
    "rows",
    "width",
    "registers",
    "length",
    "constants",
    "height",
    "is_interleaved",
    "unit",
    "frames",
    "has_locators",
)
TOTALS = record("words", "size")
_PART_WORDS, _OUTLINE_WORDS, _JOB_BYTES = PART.itemsize // 8, OUTLINE.itemsize // 8, JOB.itemsize


@helper
def _number(part: Array, row: Array, index: int) -> float:
    return row[view(part.registers, part.length, np.int64)[index] if part.registers else index]


@compiled(SIGNATURE)
def lowerer() -> Callable[..., int]:
    def lower(parts_at: int, part_count: int, programs_at: int, jobs_at: int) -> int:
        """The parts are preceded by their TOTALS, and by room for an OUTLINE."""
        totals, outline = view(parts_at, 1, TOTALS)[0], view(parts_at + 16, 1, OUTLINE)[0]
        outline_words, at = view(parts_at + 16, _OUTLINE_WORDS, np.int64), parts_at + 16 + 8 * _OUTLINE_WORDS
        start = end = 0  # of the latest program
        for _ in range(part_count):
            part = view(at, 1, PART)[0]
            count, frames = part.count, part.frames
            numbers = view(at + 8 * _PART_WORDS, count * (5 + frames + part.has_locators), np.int64)
            at += 8 * (_PART_WORDS + len(numbers))
            for sample in range(count):
                row = view(part.rows + 8 * part.width * sample, part.width, np.float64)
                words, length = view(programs_at, end + part.length, np.float64), 0
                for index in range(_OUTLINE_WORDS):
                    outline_words[index] = _number(part, row, index)
                flag_at = _OUTLINE_WORDS
                while flag_at < part.length:
                    size = HEADER + int(_number(part, row, flag_at + 1 + ARG_COUNT))
                    if _number(part, row, flag_at):
                        for index in range(size):
                            words[end + length + index] = _number(part, row, flag_at + 1 + index)
                        length += size
                    flag_at += 1 + size
                # Frames that share a program also share a resize's weights.
                bits, same = view(programs_at, end + length, np.int64), 0
                while same < length == end - start and bits[start + same] == bits[end + same]:
                    same += 1
                if not same == length == end - start:
                    start, end = end, end + length
                strides = 2 * count + 3 * sample
                row_size = outline.result_width * outline.result_itemsize
                plane_size = (part.height or outline.result_height) * row_size
                for frame in range(max(frames, 1)):
                    job = view(jobs_at, 1, JOB)[0]
                    jobs_at += _JOB_BYTES
                    job.channels, job.height, job.width = outline.channels, outline.height, outline.width
                    job.itemsize, job.channel_stride = outline.itemsize, numbers[strides] * part.unit
                    job.row_stride = numbers[strides + 1] * part.unit
                    job.pixel_stride = numbers[strides + 2] * part.unit
                    job.address = (
                        numbers[sample] + outline.top * job.row_stride + outline.left * job.pixel_stride
                    )
                    if frames:
                        job.address += numbers[5 * count + sample * frames + frame]
                    job.program, job.length, job.constants = start, length, part.constants
                    job.output_channel_stride = plane_size
                    job.output_size = outline.result_channels * outline.result_height * row_size
                    job.output = numbers[count + sample] + frame * outline.result_channels * plane_size
                    job.frame_index, job.is_interleaved = frame, part.is_interleaved
                    job.locator = numbers[count * (5 + frames) + sample] if part.has_locators else 0
                    totals.size += outline.size
        totals.words = end
        return 1

    return lower
