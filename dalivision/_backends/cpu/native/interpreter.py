"""Runs a program of kernels over frames, one frame at a time, while it is in cache.

Kernels are called through a table of addresses, so each is compiled on its own, and a random order of steps
needs nothing compiled or built.
"""

from collections.abc import Callable

import numpy as np

from ...._base.records import record
from ...._ir.steps import CROP, GATHER_BY_SIZE
from ...._jit.compiler import compiled, helper
from ...._jit.pointers import SIGNATURE, Array, call, calloc, compare_and_swap, copy_values, free, view
from ...program.launch import FRAME, JOB
from ...program.programs import ARG_COUNT, CHANNELS, HEADER, HEIGHT, ITEMSIZE, KERNEL, WIDTH
from .instructions import ANYTHING, ENTRY, LINES
from .memory import PING, PONG, SLOTS, WORK, Frame, Work, reserve

# A thread's share of a launch: it starts at job `first`, goes round for `tries`, and takes what no other has.
# `kernels` is a table of ENTRYs, and `taken` has a word for each of the `count` jobs.
CHUNK = record("interpreter", "kernels", "constants", "jobs", "taken", "count", "first", "tries")
_GATHERS = tuple(GATHER_BY_SIZE.get(size, 0) for size in range(9))
_FRAME_WORDS = FRAME.itemsize // 8
_FRAME_BYTES, _STATE_BYTES = FRAME.itemsize, 2 * FRAME.itemsize + WORK.itemsize
_JOB_BYTES, _ENTRY_BYTES = JOB.itemsize, ENTRY.itemsize


@helper
def _is_readable(frame: Frame, reads: int) -> bool:
    if reads <= LINES:
        is_gapless = reads == LINES or frame.row_stride == frame.width * frame.itemsize
        return is_gapless and frame.pixel_stride == frame.itemsize
    return reads == ANYTHING or 0 < frame.pixel_stride <= max(frame.channels, 4) * frame.itemsize


@helper
def _describe(frame: Frame, channels: int, height: int, width: int, itemsize: int) -> int:
    """Makes `frame` a contiguous one, and returns its size."""
    frame.channels, frame.height, frame.width, frame.itemsize = channels, height, width, itemsize
    frame.pixel_stride, frame.row_stride = itemsize, width * itemsize
    frame.channel_stride = height * width * itemsize
    return channels * frame.channel_stride


@helper
def _advance(state: int, kernel: int, args_at: int, arg_count: int) -> bool:
    """Runs a kernel, and makes its target the source of the next."""
    frames = view(state, 2, FRAME)
    if not (kernel and frames[1].address) or not call(
        kernel, state, args_at, arg_count, state + 2 * _FRAME_BYTES
    ):
        return False
    frames[0] = frames[1]
    return True


@helper
def _entry(kernels_at: int, number: int) -> Array:
    return view(kernels_at + number * _ENTRY_BYTES, 1, ENTRY)[0]


@helper
def _run_frame(job: Array, program_at: int, kernels_at: int, state: int, work: Work) -> bool:
    frames = view(state, 2, FRAME)
    source, target = frames[0], frames[1]
    program = view(program_at, job.length, np.float64)
    at, slot = 0, np.int64(PING)
    while at < len(program):
        header, args_at = program[at:], program_at + 8 * (at + HEADER)
        at += HEADER + int(header[ARG_COUNT])
        height, width = int(header[HEIGHT]), int(header[WIDTH])
        if header[KERNEL] == CROP:
            top, left = int(header[HEADER]), int(header[HEADER + 1])
            if min(top, left) < 0 or top + height > source.height or left + width > source.width:
                return False
            source.address += top * source.row_stride + left * source.pixel_stride
            source.height, source.width = height, width
            continue
        entry = _entry(kernels_at, int(header[KERNEL]))
        if not _is_readable(source, entry.reads):
            size = _describe(target, source.channels, source.height, source.width, source.itemsize)
            target.address, slot = reserve(work, slot, size), PING + PONG - slot
            if not _gather(state, kernels_at):
                return False
        size = _describe(target, int(header[CHANNELS]), height, width, int(header[ITEMSIZE]))
        if at == len(program):
            return _aim_at_output(target, job, size) and _advance(
                state, entry.address, args_at, int(header[ARG_COUNT])
            )
        target.address, slot = reserve(work, slot, size), PING + PONG - slot
        if not _advance(state, entry.address, args_at, int(header[ARG_COUNT])):
            return False
    size = _describe(target, source.channels, source.height, source.width, source.itemsize)
    return _aim_at_output(target, job, size) and _gather(state, kernels_at)


@helper
def _aim_at_output(target: Frame, job: Array, size: int) -> bool:
    target.address, target.channel_stride = job.output, job.output_channel_stride
    return size == job.output_size


@helper
def _gather(state: int, kernels_at: int) -> bool:
    number = _GATHERS[view(state, 1, FRAME)[0].itemsize]
    return _advance(state, _entry(kernels_at, number).address, state, np.int64(0))


@compiled(SIGNATURE)
def interpreter() -> Callable[..., int]:
    def run(programs_at: int, chunk_at: int, base: int, unused: int) -> int:
        """Returns how many jobs it finished."""
        state = calloc(1, _STATE_BYTES)
        if not state:
            return 0
        source, work = view(state, _FRAME_WORDS, np.int64), view(state + 2 * _FRAME_BYTES, 1, WORK)[0]
        chunk, finished = view(chunk_at, 1, CHUNK)[0], 0
        for turn in range(chunk.tries):
            index = (chunk.first + turn) % chunk.count
            if compare_and_swap(chunk.taken + 8 * index, 0, 1):
                continue
            job_at = chunk.jobs + index * _JOB_BYTES
            job = view(job_at, 1, JOB)[0]
            copy_values(view(job_at, _FRAME_WORDS, np.int64), source)
            source[0] += base
            work.frame_index, work.constants = job.frame_index, chunk.constants + job.constants
            if not _run_frame(job, programs_at + 8 * job.program, chunk.kernels, state, work):
                break
            finished += 1
        for slot in range(SLOTS):
            free(work.blocks[slot])
        free(state)
        return finished

    return run
