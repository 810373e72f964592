"""The one lowering: from groups of samples to programs, and to a table with a job for each frame."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..._base.records import address_of
from ..._io.encoded import Encoded
from ..._ir.columns import Table
from ..._ir.steps import SCATTER_BY_SIZE
from ..._jit.compiler import as_function
from ..backend import Group
from .compiled.lowering import JOB, TOTALS, lowerer
from .programs import OUTLINE, Program, program_of
from .sources import Memory, Window, addresses_of, locate

_NO_BYTES: np.ndarray = np.empty(0, np.uint8)
_JOB_WORDS = JOB.itemsize // 8
_ROOM = [0] * ((TOTALS.itemsize + OUTLINE.itemsize) // 8)


class Part(NamedTuple):
    """A program, and the samples to run it on.

    Each sample's frames go to a dense tensor at its address in `outputs`. They are planar, unless
    `is_interleaved`. With a `height`, they have that many rows, of which the program writes only a band.
    """

    program: Program
    table: Table
    memory: Memory
    outputs: Sequence[int]
    is_interleaved: bool = False
    height: int = 0


def part_of(group: Group) -> Part:
    picture, sources, table, outputs = group
    program = program_of(picture)
    memory = locate(sources, picture.selection, program.window, table)
    is_planar = all(
        map(torch.Tensor.is_contiguous, [outputs] if isinstance(outputs, torch.Tensor) else outputs)
    )
    return Part(program, table, memory, addresses_of(outputs), not is_planar)


class Launch:
    """All the work of one run, in a form that any device can take.

    Attributes:
        words: the jobs, and then the programs. They lie at `address`.
        constants: an array of bytes.
        reads_cache, interleaves: whether any job has a locator, and whether any is interleaved.
        kernels: the numbers of those that the programs may call.
        files: by the index of a job, the window of a file to decode for it. Its address counts from there.
        size: the sum of the programs' sizes over all frames.
        keep_alive: what the jobs' addresses point into.
    """

    def __init__(self) -> None:
        self.words = self.constants = _NO_BYTES
        self.address, self.job_count, self.reads_cache, self.interleaves = 0, 0, False, False
        self.kernels: set[int] = set()
        self.files: dict[int, tuple[Encoded, Window]] = {}
        self.size, self.is_as_fast_as_a_copy = 0, True
        self.keep_alive: list[object] = []

    @property
    def jobs(self) -> np.ndarray:
        return self.words[: self.job_count * _JOB_WORDS].view(JOB)

    @property
    def programs(self) -> np.ndarray:
        return self.words[self.job_count * _JOB_WORDS :]

    @property
    def programs_at(self) -> int:
        return self.address + 8 * self.job_count * _JOB_WORDS


def lower(parts: Iterable[Part]) -> Launch:
    launch, numbers = Launch(), list(_ROOM)
    constants: list[np.ndarray] = []
    words = jobs = constants_size = 0
    for program, table, memory, outputs, is_interleaved, height in (parts := list(parts)):
        addresses, strides, unit, frames, files, keep_alive, locators = memory
        count, template = table.count, program.template.buffer_info()
        if program.has_columns:
            numbers += (count, table.address, table.registers.shape[1], *template)
        else:
            numbers += (count, *template, 0, template[1])
        numbers += (constants_size, height, is_interleaved, unit, len(frames) // count, bool(locators))
        numbers += (*addresses, *outputs, *strides, *frames, *locators)
        launch.reads_cache |= bool(locators)
        for index in files:
            launch.files[jobs + index] = files[index]
        words, jobs = words + count * template[1], jobs + (len(frames) or count)
        for piece in program.constants:
            constants.append(piece)
            constants_size += len(piece)
        launch.kernels |= program.kernels
        if is_interleaved:
            launch.interleaves = True
            launch.kernels.add(SCATTER_BY_SIZE[program.result.dtype.itemsize])
        launch.is_as_fast_as_a_copy &= program.is_as_fast_as_a_copy
        launch.keep_alive.append(keep_alive)
    if constants:
        launch.constants = constants[0] if len(constants) == 1 else np.concatenate(constants)
    packed, block = array("q", numbers), np.empty(jobs * _JOB_WORDS + words)
    launch.address, launch.job_count = address_of(block), jobs
    as_function(lowerer)(packed.buffer_info()[0], len(parts), launch.programs_at, launch.address)
    launch.words, launch.size = block[: jobs * _JOB_WORDS + packed[0]], packed[1]
    return launch
