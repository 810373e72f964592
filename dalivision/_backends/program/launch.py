"""The one lowering: from groups of samples to programs, and to a table with a job for each frame."""

import itertools
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._base.records import record
from ..._io.encoded import Encoded
from ..._ir.columns import Table
from ..._ir.steps import SCATTER_BY_SIZE, Form
from ..backend import Group
from .programs import Program, program_of
from .sources import Memory, Window, addresses_of, locate

# Strides and sizes are in bytes.
FRAME = record(
    "address", "channels", "height", "width", "itemsize", "channel_stride", "row_stride", "pixel_stride"
)
# A job starts with its source's FRAME. `program` and `length` count words, and `constants` bytes.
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
)
_WORDS, _NO_BYTES = JOB.itemsize // 8, np.empty(0, np.uint8)
_ADDRESS, _PLANE_SIZE, _OUTPUT, _FRAME_INDEX = map(
    list(JOB.names or ()).index, ("address", "output_channel_stride", "output", "frame_index")
)


class Part(NamedTuple):
    """A program, and the samples to run it on. Each number is an int, or an array with one for each sample.

    The frames that it writes are those of a dense `result` at `output`, or just a band of their rows. They
    are planar, unless `is_interleaved`.
    """

    program: Program
    table: Table
    memory: Memory
    output: Any
    result: Form
    is_interleaved: bool = False


def part_of(group: Group) -> Part:
    picture, sources, table, outputs = group
    program = program_of(picture)
    memory = locate(sources, picture.selection, program.window, table)
    is_planar = all(
        map(torch.Tensor.is_contiguous, [outputs] if isinstance(outputs, torch.Tensor) else outputs)
    )
    return Part(program, table, memory, addresses_of(outputs), picture.form, not is_planar)


class Launch:
    """All the work of one run, in a form that any device can take.

    Attributes:
        programs, jobs, constants: arrays of words, of JOBs, and of bytes.
        kernels: the numbers of those that the programs may call.
        files: by the index of a job, the window of a file to decode for it. Its address counts from there.
        size: the sum of the programs' sizes over all frames.
        keep_alive: what the jobs' addresses point into.
    """

    __slots__ = (
        "constants",
        "files",
        "is_as_fast_as_a_copy",
        "jobs",
        "keep_alive",
        "kernels",
        "programs",
        "size",
    )

    def __init__(self) -> None:
        self.programs, self.jobs, self.constants = array("d"), array("q"), _NO_BYTES
        self.kernels: set[int] = set()
        self.files: dict[int, tuple[Encoded, Window]] = {}
        self.size, self.is_as_fast_as_a_copy = 0, True
        self.keep_alive: list[object] = []

    @property
    def job_count(self) -> int:
        return len(self.jobs) // _WORDS


def lower(parts: Iterable[Part]) -> Launch:
    launch, offsets, constants, constants_size = Launch(), dict[bytes, int](), [], 0
    for program, table, memory, output, result, is_interleaved in parts:
        words, first_word, length = program.filled(table)
        offset = offsets.setdefault(words, len(launch.programs))  # equal programs are stored once
        if offset == len(launch.programs):
            launch.programs.frombytes(words)
        address, channel_stride, row_stride, pixel_stride, frames, files, keep_alive = memory
        window, (channels, height, width, dtype) = program.window, program.start
        top, left, rows, all_rows, columns = table.values_of(
            window.top, window.left, program.result.height, result.height, result.width
        )
        row_size = columns * result.dtype.itemsize
        jobs = table.packed(
            (
                address + top * row_stride + left * pixel_stride,
                channels, height, width, dtype.itemsize, channel_stride, row_stride, pixel_stride,
                offset + first_word, length, constants_size,
                all_rows * row_size, result.channels * rows * row_size, output, 0, is_interleaved,
            )
        )  # fmt: skip
        for index in files:
            launch.files[launch.job_count + index] = files[index]
        if frames is None:
            launch.jobs.frombytes(jobs)
        else:
            _add_each_frame(launch.jobs, array("q", jobs), frames, result.channels)
        for piece in program.constants:
            constants.append(piece)
            constants_size += len(piece)
        launch.kernels |= program.kernels
        if is_interleaved:
            launch.kernels.add(SCATTER_BY_SIZE[result.dtype.itemsize])
        launch.size += table.total(program.size) * (1 if frames is None else len(frames[0]))
        launch.is_as_fast_as_a_copy &= program.is_as_fast_as_a_copy
        launch.keep_alive.append(keep_alive)
    if constants:
        launch.constants = constants[0] if len(constants) == 1 else np.concatenate(constants)
    return launch


def _add_each_frame(jobs: array, samples: array, frames: Sequence[Sequence[int]], channels: int) -> None:
    """Repeats each sample's job for its frames. For a single clip, NumPy would take several times as long."""
    for first, offsets in zip(range(0, len(samples), _WORDS), itertools.cycle(frames)):
        job, count = samples[first : first + _WORDS], len(offsets)
        rows, size = job * count, channels * job[_PLANE_SIZE]
        rows[_ADDRESS::_WORDS] = array("q", map(job[_ADDRESS].__add__, offsets))
        rows[_OUTPUT::_WORDS] = array("q", range(job[_OUTPUT], job[_OUTPUT] + count * size, size))
        rows[_FRAME_INDEX::_WORDS] = array("q", range(count))
        jobs += rows
