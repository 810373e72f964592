"""Walks through a launch's programs, to find the scratch memory and the passes that each job needs."""

from collections.abc import Callable

import numpy as np

from ...._base.records import record
from ...._ir.steps import CROP, MIX, VARIANTS
from ...._jit.compiler import compiled
from ...._jit.pointers import SIGNATURE, view
from ...program.compiled.lowering import JOB
from ...program.programs import ARG_COUNT, CHANNELS, HEADER, HEIGHT, ITEMSIZE, KERNEL, WIDTH

# The sizes are in bytes: of a frame between two instructions, of what a mix keeps, and of a kernel's own.
# `size` is a measure of the job's time.
NEEDS = record("frame_size", "kept_size", "work_size", "passes", "longest_stride", "size")
_SCRATCH = np.array([kernel.scratch for kernel, _ in VARIANTS])
_PASSES = np.array([kernel.passes for kernel, _ in VARIANTS])
_IS_MIX = np.array([kernel is MIX for kernel, _ in VARIANTS])
_TABLE_BYTES_PER_LINE, _TABLE_BYTES_PER_CHANNEL = 64, 10_240


@compiled(SIGNATURE)
def measure() -> Callable[..., int]:
    def run(programs_at: int, jobs_at: int, count: int, needs_at: int) -> int:
        jobs, all_needs = view(jobs_at, count, JOB), view(needs_at, count, NEEDS)
        for index in range(count):
            job, needs = jobs[index], all_needs[index]
            program = view(programs_at + 8 * job.program, job.length, np.float64)
            strides = job.row_stride * (job.height > 1), job.pixel_stride * (job.width > 1)
            needs.longest_stride = max(strides)
            rows, columns, at, passes, kernel = job.height, job.width, 0, 0, CROP
            while at < len(program):
                header = program[at:]
                at += HEADER + int(header[ARG_COUNT])
                kernel, channels = int(header[KERNEL]), int(header[CHANNELS])
                height, width, itemsize = int(header[HEIGHT]), int(header[WIDTH]), int(header[ITEMSIZE])
                if kernel != CROP:
                    values, passes = channels * height * width, passes + _PASSES[kernel]
                    if at < len(program):
                        needs.frame_size = max(needs.frame_size, values * itemsize)
                    if _IS_MIX[kernel]:
                        needs.kept_size = max(needs.kept_size, values * (itemsize + 4) + 32)
                    if _PASSES[kernel] > 1:
                        tables = _TABLE_BYTES_PER_LINE * (rows + columns + height + width)
                        size = (
                            channels * (_SCRATCH[kernel] * rows * width + _TABLE_BYTES_PER_CHANNEL) + tables
                        )
                        needs.work_size = max(needs.work_size, size)
                rows, columns = height, width
            needs.passes = passes + (kernel == CROP)  # a last crop is followed by a copy
            moved = job.channels * job.height * job.width + job.output_size // 2
            needs.size = max(moved, needs.frame_size + (needs.kept_size + needs.work_size) // 2)
        return 1

    return run
