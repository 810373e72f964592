"""Runs a program of kernels over frames, one frame at a time, while it is in cache.

A program is a run of float64 words, which hold any size or address exactly. Each instruction is a
header followed by its kernel's arguments. Kernels are called by address, so each is compiled on its
own, and a random order of steps needs nothing compiled or built.
"""

from collections.abc import Callable

import numpy as np

from .instructions import ANYTHING, CROP, LINES
from .jit import compiled, helper
from .memory import (
    FRAME,
    PING,
    PONG,
    SIGNATURE,
    SLOTS,
    WORK,
    Array,
    Frame,
    Work,
    call,
    calloc,
    compare_and_swap,
    copy_values,
    free,
    record,
    reserve,
    view,
)

# The header. GATHER is the kernel that makes the source planar if it is not as READS demands.
KERNEL, ARG_COUNT, READS, GATHER, CHANNELS, HEIGHT, WIDTH, ITEMSIZE = range(8)
HEADER = 8

# One frame's work. The source's fields are a FRAME, whose address is relative to the chunk's base.
JOB = record(
    *FRAME.names or (),
    "program",
    "length",
    "output_channel_stride",
    "output_size",
    "output",
    "frame_index",
    "state",
)
READY, TAKEN = range(2)  # a job's states
# A thread's share of a table of jobs. It starts at `first`, and goes round taking what no other has.
CHUNK = record("jobs", "count", "first")
_STATE_AT = JOB.itemsize - 8
_FRAME_WORDS = FRAME.itemsize // 8
_FRAME_BYTES, _STATE_BYTES = FRAME.itemsize, 2 * FRAME.itemsize + WORK.itemsize
_JOB_BYTES = JOB.itemsize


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
    if not frames[1].address or not call(kernel, state, args_at, arg_count, state + 2 * _FRAME_BYTES):
        return False
    frames[0] = frames[1]
    return True


@helper
def _run_frame(job: Array, program_at: int, state: int, work: Work) -> bool:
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
        if not _is_readable(source, int(header[READS])):
            size = _describe(target, source.channels, source.height, source.width, source.itemsize)
            target.address, slot = reserve(work, slot, size), PING + PONG - slot
            if not _advance(state, int(header[GATHER]), args_at, np.int64(0)):
                return False
        size = _describe(target, int(header[CHANNELS]), height, width, int(header[ITEMSIZE]))
        if at < len(program):
            target.address, slot = reserve(work, slot, size), PING + PONG - slot
        elif size == job.output_size:
            target.address, target.channel_stride = job.output, job.output_channel_stride
        else:
            return False
        if not _advance(state, int(header[KERNEL]), args_at, int(header[ARG_COUNT])):
            return False
    return source.address == job.output


@compiled(SIGNATURE)
def interpreter() -> Callable[..., int]:
    def run(programs_at: int, chunk_at: int, base: int, unused: int) -> int:
        """Returns how many jobs it finished."""
        state = calloc(1, _STATE_BYTES)
        if not state:
            return 0
        source, work = view(state, _FRAME_WORDS, np.int64), view(state + 2 * _FRAME_BYTES, 1, WORK)[0]
        chunk, finished = view(chunk_at, 1, CHUNK)[0], 0
        for turn in range(chunk.count):
            job_at = chunk.jobs + (chunk.first + turn) % chunk.count * _JOB_BYTES
            if compare_and_swap(job_at + _STATE_AT, READY, TAKEN) == TAKEN:
                continue
            job = view(job_at, 1, JOB)[0]
            copy_values(view(job_at, _FRAME_WORDS, np.int64), source)
            source[0] += base
            work.frame_index = job.frame_index
            if not _run_frame(job, programs_at + 8 * job.program, state, work):
                break
            finished += 1
        for slot in range(SLOTS):
            free(work.blocks[slot])
        free(state)
        return finished

    return run
