"""The one lowering: from groups of samples to programs, and to a table with a job for each frame."""

from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..._base.records import record
from ..._io.encoded import Encoded
from ..._ir.columns import Table
from ..._ir.steps import Form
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
)


class Part(NamedTuple):
    """A program, and the samples to run it on. Each number is an int, or an array with one for each sample.

    The frames that it writes are those of a contiguous `result` at `output`, or just a band of their rows.
    """

    program: Program
    table: Table
    memory: Memory
    output: Any
    result: Form


def part_of(group: Group) -> Part:
    picture, sources, table, outputs = group
    program = program_of(picture)
    memory = locate(sources, picture.selection, program.window, table)
    return Part(program, table, memory, addresses_of(outputs), picture.form)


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
        self.programs, self.jobs, self.constants = array("d"), array("q"), array("B")
        self.kernels: set[int] = set()
        self.files: dict[int, tuple[Encoded, Window]] = {}
        self.size, self.is_as_fast_as_a_copy = 0, True
        self.keep_alive: list[object] = []

    @property
    def job_count(self) -> int:
        return 8 * len(self.jobs) // JOB.itemsize


def lower(parts: Iterable[Part]) -> Launch:
    launch, offsets = Launch(), dict[bytes, int]()
    for program, table, memory, output, result in parts:
        words, first_word, length = program.filled(table)
        offset = offsets.setdefault(words, len(launch.programs))  # equal programs are stored once
        if offset == len(launch.programs):
            launch.programs.frombytes(words)
        address, channel_stride, row_stride, pixel_stride, frames, files, keep_alive = memory
        window, (channels, height, width, dtype) = program.window, program.start
        row_size = table[result.width] * result.dtype.itemsize
        plane_size = table[result.height] * row_size
        size = result.channels * table[program.result.height] * row_size
        jobs = table.packed(
            (
                address + table[window.top] * row_stride + table[window.left] * pixel_stride,
                channels, height, width, dtype.itemsize, channel_stride, row_stride, pixel_stride,
                offset + first_word, length, len(launch.constants), plane_size, size, output, 0,
            )
        )  # fmt: skip
        for index, file in files.items():
            launch.files[launch.job_count + index] = file
        launch.jobs.frombytes(jobs if frames is None else _for_each_frame(jobs, frames, result.channels))
        launch.constants.frombytes(program.constants)
        launch.kernels |= program.kernels
        launch.size += table.total(program.size) * (1 if frames is None else frames.shape[-1])
        launch.is_as_fast_as_a_copy &= program.is_as_fast_as_a_copy
        launch.keep_alive.append(keep_alive)
    return launch


def _for_each_frame(jobs: bytes, frames: np.ndarray, channels: int) -> bytes:
    """Repeats each sample's job for its frames, which lie at these offsets from its address."""
    indices = np.arange(frames.shape[-1])
    rows = np.frombuffer(jobs, JOB)[:, None].repeat(len(indices), axis=1)
    rows["address"] += frames
    rows["output"] += indices * channels * rows["output_channel_stride"]
    rows["frame_index"] = indices
    return rows.tobytes()
