"""The one lowering: from groups of samples to programs, and to a table with a job for each frame."""

import copy
import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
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
from .sources import Memory, Window, addresses_of, frame_offsets, locate

_NO_BYTES: np.ndarray = np.empty(0, np.uint8)
_JOB_WORDS = JOB.itemsize // 8
_ROOM = [0] * ((TOTALS.itemsize + OUTLINE.itemsize) // 8)


class Placement(NamedTuple):
    """Where a sample's frames go in an output that is a strided view. Offsets and strides are in bytes."""

    frame_offsets: Sequence[int]
    channel_stride: int
    is_interleaved: bool


class Part(NamedTuple):
    """A program, and the samples to run it on.

    Each sample's frames go to its address in `outputs`. They lie end to end and are planar, unless
    `is_interleaved` or the sample's entry in `placements` says otherwise. With a `height`, they have that
    many rows, of which the program writes only a band.
    """

    program: Program
    table: Table
    memory: Memory
    outputs: Sequence[int]
    is_interleaved: bool = False
    height: int = 0
    placements: Sequence[Placement] = ()


def can_write_into(tensor: torch.Tensor, is_mask: bool = False) -> bool:
    """Returns whether the kernels can write a (..., C, H, W) result, or a (..., H, W) mask, into this view.

    Each frame must be planar with dense rows, or dense with its channels last. The strides between planes and
    between frames are free, unless they are 0.
    """
    frames = tensor.unsqueeze(-3) if is_mask else tensor
    if frames.ndim < 3 or any(
        n > 1 and not step for n, step in zip(frames.shape, frames.stride(), strict=True)
    ):
        return False
    return _is_planar(frames) or _is_interleaved(frames)


def _is_planar(frames: torch.Tensor) -> bool:
    (height, width), (row_stride, pixel_stride) = frames.shape[-2:], frames.stride()[-2:]
    return (width == 1 or pixel_stride == 1) and (height == 1 or row_stride == width)


def _is_interleaved(frames: torch.Tensor) -> bool:
    (channels, height, width), (channel_stride, row_stride, pixel_stride) = (
        frames.shape[-3:],
        frames.stride()[-3:],
    )
    has_dense_rows = channel_stride == 1 and (width == 1 or pixel_stride == channels)
    return has_dense_rows and (height == 1 or row_stride == width * channels)


def part_of(group: Group) -> Part:
    """Returns the group's program with the addresses of its sources and outputs."""
    picture, sources, table, outputs = group
    program = program_of(picture)
    memory = locate(sources, picture.selection, program.window, table)
    if all(map(torch.Tensor.is_contiguous, [outputs] if isinstance(outputs, torch.Tensor) else outputs)):
        return Part(program, table, memory, addresses_of(outputs))
    if isinstance(outputs, torch.Tensor):
        placements = [_placement_in(outputs[0], picture.is_mask)] * table.count
    else:
        placements = [_placement_in(output, picture.is_mask) for output in outputs]
    kinds = {each.is_interleaved for each in placements}
    is_dense = kinds == {True} and not picture.lead  # so the compiled lowering needs no correction
    return Part(
        program, table, memory, addresses_of(outputs), True in kinds, 0, () if is_dense else placements
    )


def _placement_in(output: torch.Tensor, is_mask: bool) -> Placement:
    frames = output.unsqueeze(-3) if is_mask else output
    is_planar = _is_planar(frames)
    if not (is_planar or _is_interleaved(frames)):
        raise ValueError(f"the kernels cannot write to an output with strides {output.stride()}")
    return Placement(
        frame_offsets(frames, 0, None) or (0,), frames.stride(-3) * frames.itemsize, not is_planar
    )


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

    def jobs_by_file(self) -> list[list[int]]:
        """Returns the indices of the jobs that read each distinct file."""
        readers: dict[int, list[int]] = {}
        for index, (file, _) in self.files.items():
            readers.setdefault(id(file), []).append(index)
        return list(readers.values())

    def copy(self) -> "Launch":
        """Returns a launch with its own jobs and programs, and without the files and `keep_alive`."""
        new = copy.copy(self)
        new.words, new.files, new.keep_alive = self.words.copy(), {}, []
        new.address = new.words.ctypes.data
        return new


def lower(parts: Iterable[Part]) -> Launch:
    """Returns one launch with a job for each frame of each part, in order."""
    launch, numbers = Launch(), list(_ROOM)
    constants: list[np.ndarray] = []
    words = jobs = constants_size = 0
    placed: list[tuple[int, int, int, bool]] = []
    for program, table, memory, outputs, is_interleaved, height, placements in (parts := list(parts)):
        addresses, strides, unit, frames, files, keep_alive, locators = memory
        count, template = table.count, program.template.buffer_info()
        if program.has_columns:
            numbers += (count, table.address, table.registers.shape[1], *template)
        else:  # each sample's row is a copy of the template
            rows = program.template if count == 1 else program.template * count
            numbers += (count, rows.buffer_info()[0], template[1], 0, template[1])
            launch.keep_alive.append(rows)
        numbers += (constants_size, height, is_interleaved, unit, len(frames) // count, bool(locators))
        numbers += (*addresses, *outputs, *strides, *frames, *locators)
        launch.reads_cache |= bool(locators)
        for index in files:
            launch.files[jobs + index] = files[index]
        if placements:
            placed += _placed_jobs(jobs, outputs, placements)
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
    if placed:
        indices, *columns = np.array(placed).T
        for name, column in zip(("output", "output_channel_stride", "is_interleaved"), columns, strict=True):
            launch.jobs[name][indices] = column
    return launch


def with_merged_windows(launch: Launch) -> Launch:
    """Returns a launch whose jobs on one file all have the same window: the smallest that holds their own."""
    files = [file for file, _ in launch.files.values()]
    if len(distinct := dict(zip(map(id, files), files, strict=True))) == len(files):
        return launch
    original, launch = launch, launch.copy()
    launch.keep_alive.append(original)
    windows = [window for _, window in original.files.values()]
    numbers = dict(zip(distinct, itertools.count()))
    owners, own = np.array([numbers[id(file)] for file in files]), np.array(windows)
    starts, ends = np.full((len(distinct), 2), own.max()), np.zeros((len(distinct), 2), np.int64)
    np.minimum.at(starts, owners, own[:, :2])
    np.maximum.at(ends, owners, own[:, :2] + own[:, 2:])
    indices, jobs = list(original.files), launch.jobs
    rows, bytes_into_row = np.divmod(jobs["address"][indices], jobs["row_stride"][indices])
    down, right = (own[:, :2] - starts[owners]).T
    jobs["row_stride"][indices] = row_strides = 3 * (ends - starts)[owners, 1]
    jobs["address"][indices] = (rows + down) * row_strides + 3 * right + bytes_into_row
    merged = list(
        zip(distinct.values(), map(tuple, np.hstack([starts, ends - starts]).tolist()), strict=True)
    )
    launch.files.update(zip(indices, map(merged.__getitem__, owners.tolist()), strict=True))
    return launch


def _placed_jobs(
    first_job: int, outputs: Sequence[int], placements: Sequence[Placement]
) -> Iterator[tuple[int, int, int, bool]]:
    """Yields each frame's job index, output address, channel stride and whether it is interleaved."""
    indices = itertools.count(first_job)
    for address, (offsets, channel_stride, is_interleaved) in zip(outputs, placements, strict=True):
        for offset in offsets:
            yield next(indices), address + offset, channel_stride, is_interleaved
