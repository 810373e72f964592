"""Runs a program of kernels over frames, one frame at a time, while it is in cache.

Kernels are called through a table of addresses, so each is compiled on its own, and a random order of steps
needs nothing compiled or built.
"""

from collections.abc import Callable

import numpy as np

from ...._base.records import record
from ...._ir.steps import CROP, GATHER_BY_SIZE, SCATTER_BY_SIZE
from ...._jit.compiler import compiled, helper
from ...._jit.pointers import SIGNATURE, Array, call, calloc, compare_and_swap, copy_values, free, view
from ...program.compiled.lowering import FRAME, JOB
from ...program.programs import ARG_COUNT, CHANNELS, HEADER, HEIGHT, ITEMSIZE, KERNEL, WIDTH
from .instructions import ANYTHING, ENTRY, LINES
from .memory import CACHED_ROWS, PING, PONG, SLOTS, TEMP_C, WORK, Frame, Work, reserve

# A thread's share of a launch: it starts at job `first`, goes round for `tries`, and takes what no other has.
# `kernels` is a table of ENTRYs, and `taken` has a word for each of the `count` jobs. The reader and the
# runner are 0, and so not compiled, unless a job needs them.
CHUNK = record(
    "interpreter",
    "kernels",
    "row_reader",
    "strip_runner",
    "constants",
    "jobs",
    "taken",
    "count",
    "first",
    "tries",
)
_GATHERS, _SCATTERS = (
    tuple(each.get(size, 0) for size in range(9)) for each in (GATHER_BY_SIZE, SCATTER_BY_SIZE)
)
_FRAME_WORDS = FRAME.itemsize // 8
_FRAME_BYTES, _STATE_BYTES = FRAME.itemsize, 3 * FRAME.itemsize + WORK.itemsize
_STRIP_BYTES = 2**12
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
def _entry(kernels_at: int, number: int) -> Array:
    return view(kernels_at + number * _ENTRY_BYTES, 1, ENTRY)[0]


@compiled(SIGNATURE)
def strip_runner() -> Callable[..., int]:
    def run(state: int, args_at: int, kernel: int, scatter: int) -> int:
        """Runs a last kernel on a few rows at a time, and interleaves them while they are in the L1 cache."""
        frames, work_at = view(state, 3, FRAME), state + 3 * _FRAME_BYTES
        source, strip, output = frames[0], frames[1], frames[2]
        height, row_size = source.height, strip.channels * strip.row_stride
        rows, arg_count = (
            max(_STRIP_BYTES // row_size, 1),
            int(view(args_at - 8 * HEADER, HEADER, np.float64)[ARG_COUNT]),
        )
        output.address = strip.address
        strip.address = reserve(view(work_at, 1, WORK)[0], np.int64(TEMP_C), rows * row_size)
        for top in range(0, height, rows):
            source.height = strip.height = min(rows, height - top)
            strip.channel_stride = strip.height * strip.row_stride
            if not (strip.address and call(kernel, state, args_at, arg_count, work_at)):
                return 0
            call(scatter, state + _FRAME_BYTES, args_at, 0, work_at)
            source.address += rows * source.row_stride
            output.address += rows * row_size
        return 1

    return run


@helper
def _run_frame(job: Array, program_at: int, chunk: Array, state: int, work: Work) -> bool:
    """Runs a job's program, with a copy wherever a kernel needs another layout. Returns success."""
    frames = view(state, 2, FRAME)
    source, target = frames[0], frames[1]
    program = view(program_at, job.length, np.float64)
    at, slot, kernels_at = 0, np.int64(PING), chunk.kernels
    while True:
        header, args_at, arg_count, is_last = program[at:], program_at + 8 * (at + HEADER), 0, True
        channels, height, width, itemsize = source.channels, source.height, source.width, source.itemsize
        number = _SCATTERS[itemsize] if job.is_interleaved else _GATHERS[itemsize]
        in_strips = 0
        if len(header):
            number, arg_count = int(header[KERNEL]), int(header[ARG_COUNT])
        if number == CROP:
            top, left = int(header[HEADER]), int(header[HEADER + 1])
            source.height, source.width = int(header[HEIGHT]), int(header[WIDTH])
            if min(top, left) < 0 or top + source.height > height or left + source.width > width:
                return False
            source.address += top * source.row_stride + left * source.pixel_stride
            at += HEADER + arg_count
            continue
        if not _is_readable(source, _entry(kernels_at, number).reads):
            number, is_last = _GATHERS[itemsize], False
        elif len(header):
            channels, itemsize = int(header[CHANNELS]), int(header[ITEMSIZE])
            height, width = int(header[HEIGHT]), int(header[WIDTH])
            at += HEADER + arg_count
            in_strips = job.is_interleaved and _entry(kernels_at, number).is_pointwise
            is_last = at == len(program) and (in_strips != 0 or not job.is_interleaved)
        size = _describe(target, channels, height, width, itemsize)
        if is_last:
            target.address, target.channel_stride = job.output, job.output_channel_stride
        else:
            target.address, slot = reserve(work, slot, size), PING + PONG - slot
        kernel = _entry(kernels_at, number).address
        if not (kernel and target.address) or (is_last and size != job.output_size):
            return False
        if is_last and in_strips:
            return (
                call(
                    chunk.strip_runner,
                    state,
                    args_at,
                    kernel,
                    _entry(kernels_at, _SCATTERS[itemsize]).address,
                )
                != 0
            )
        is_done = call(kernel, state, args_at, arg_count, state + 3 * _FRAME_BYTES) != 0
        if is_last or not is_done:
            return is_done
        frames[0] = frames[1]


@compiled(SIGNATURE)
def interpreter() -> Callable[..., int]:
    def run(programs_at: int, chunk_at: int, base: int, unused: int) -> int:
        """Returns how many jobs it finished."""
        state = calloc(1, _STATE_BYTES)
        if not state:
            return 0
        source, work = view(state, _FRAME_WORDS, np.int64), view(state + 3 * _FRAME_BYTES, 1, WORK)[0]
        chunk, finished = view(chunk_at, 1, CHUNK)[0], 0
        for turn in range(chunk.tries):
            index = (chunk.first + turn) % chunk.count
            if compare_and_swap(chunk.taken + 8 * index, 0, 1):
                continue
            job_at = chunk.jobs + index * _JOB_BYTES
            job = view(job_at, 1, JOB)[0]
            copy_values(view(job_at, _FRAME_WORDS, np.int64), source)
            source[0] += base
            if job.locator:
                rows_at = reserve(work, np.int64(CACHED_ROWS), job.height * job.row_stride)
                first, source[0] = job.address // job.row_stride, rows_at + job.address % job.row_stride
                if not (rows_at and call(chunk.row_reader, job.locator, rows_at, first, job.height)):
                    break
            work.frame_index, work.constants = job.frame_index, chunk.constants + job.constants
            if not _run_frame(job, programs_at + 8 * job.program, chunk, state, work):
                break
            finished += 1
        for slot in range(SLOTS):
            free(work.blocks[slot])
        free(state)
        return finished

    return run
