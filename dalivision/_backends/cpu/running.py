"""Runs a launch on DALI's threads, or on the caller's if it is small."""

import functools
import itertools
import struct
from array import array
from collections.abc import Sequence

import numpy as np

from ..._base.options import Settings
from ..._base.records import address_of
from ..._io.compiled.reading import row_reader
from ..._io.frames import split_evenly
from ..._jit.compiler import as_function
from ..dali import pool
from ..dali.decoder import decoded_window, decoder_inputs
from ..program.launch import Launch, with_merged_windows
from . import operator
from .compiled import kernels
from .compiled.interpreter import CHUNK, interpreter, strip_runner

# A pipeline run costs about 0.2 ms, in which the kernels would get through about this many values.
MIN_PIPELINE_VALUES = 1_500_000
# Threads idle at the end of each run of the decoder, so a run gives each of them at least this many files.
_FILES_PER_THREAD = 8
_CHUNK_WORDS = CHUNK.itemsize // 8
_pack_chunk = struct.Struct(f"{_CHUNK_WORDS}q").pack


def is_small(size: int, is_as_fast_as_a_copy: bool, threads: int) -> bool:
    """Returns whether work of this size is faster on the calling thread than in a DALI pipeline.

    A mere copy leaves one thread waiting on memory, and only a far larger call hides the cost of a run.
    """
    return size < MIN_PIPELINE_VALUES * (64 if is_as_fast_as_a_copy and threads == 1 else 1)


def run(launch: Launch, settings: Settings) -> None:
    """Runs all the launch's jobs, decoding each of its files once. It does not modify the launch."""
    threads = settings.threads_per_run
    if not launch.files:
        return _Run(launch, launch.address, launch.job_count, None).finish(threads)
    launch = with_merged_windows(launch)
    decodings, capacity = launch.jobs_by_file(), pool.capacity_for(_FILES_PER_THREAD * settings.threads)
    graph = pool.Graph(decoded_window, "cpu", settings.threads, capacity, is_blocking=settings.threads == 1)
    for first in range(0, len(decodings), capacity):
        part = decodings[first : first + capacity]
        inputs = decoder_inputs(*zip(*(launch.files[each[0]] for each in part), strict=True))
        pool.run(graph, inputs, functools.partial(_run_on_decoded, launch, part, threads), launch)
    if len(launch.files) < launch.job_count:
        others = np.delete(launch.jobs, list(launch.files))
        _Run(launch, address_of(others), len(others), others).finish(threads)


def _run_on_decoded(launch: Launch, readers: Sequence[list[int]], threads: int, pixels: pool.Output) -> None:
    """Runs the jobs that read the decoder's output. `readers` has the job indices for each of its samples."""
    jobs = launch.jobs[list(itertools.chain(*readers))]
    addresses = [pixels[index].data_ptr() for index in range(len(readers))]
    jobs["address"] += np.repeat(addresses, list(map(len, readers)))
    _Run(launch, address_of(jobs), len(jobs), (jobs, pixels)).finish(threads)


class _Run:
    """A run of `count` of a launch's jobs, which lie at `jobs_at`.

    A thread marks a job as taken before it starts on it, so each is done once, by whichever thread is free.
    """

    def __init__(self, launch: Launch, jobs_at: int, count: int, keep_alive: object) -> None:
        self._launch, self._count, self._keep_alive, self._finished = launch, count, keep_alive, 0
        self._taken = array("q", bytes(8 * count))
        self._shared = (
            interpreter(),
            kernels.table_with(launch.kernels),
            launch.reads_cache and row_reader(),
            launch.interleaves and strip_runner(),
            len(launch.constants) and launch.constants.ctypes.data,
            jobs_at,
            self._taken.buffer_info()[0],
            count,
        )  # by all CHUNKs

    def finish(self, threads: int) -> None:
        """Runs the jobs, and raises if any failed."""
        launch = self._launch
        size = launch.size * self._count // max(launch.job_count, 1)
        if is_small(size, launch.is_as_fast_as_a_copy, threads):
            self._work_here()
        else:
            self._share_out(threads)
        if self._finished != self._count:
            raise RuntimeError(
                "a dalivision kernel failed, most likely for lack of memory; no result was returned"
            )

    def _work_here(self) -> None:
        chunk = _pack_chunk(*self._shared, 0, self._count)
        self._finished += as_function(interpreter)(self._launch.programs_at, chunk, 0, 0)

    def _share_out(self, threads: int) -> None:
        """Runs a chunk on each thread. A chunk starts at its own job, and then tries all the others."""
        starts = [first for first, _ in split_evenly(self._count, threads)]
        # Of several chunks the caller takes one. Were it to sleep, its core would often be left idle.
        helps = len(starts) > 1
        graph, starts = operator.graph(threads), starts[helps:]
        chunks = np.array([(*self._shared, first, self._count) for first in starts], np.int64)
        programs = self._launch.programs
        if not len(programs):  # DALI does not share an empty array
            programs = np.zeros(1)
        # All inputs of a run have one batch size, so the programs are followed by empty samples.
        inputs: dict[str, pool.Input] = {
            "chunks": chunks,
            "programs": [programs, *[programs[:0]] * (len(starts) - 1)],
        }
        if operator.shares_draws(graph):
            inputs["owners"] = np.zeros(len(starts), np.int32)
        meanwhile = self._work_here if helps else None
        finished = pool.run(graph, inputs, operator.count_finished, keep_alive=self, meanwhile=meanwhile)
        self._finished += finished
