"""Runs a launch on DALI's threads, or on the caller's if it is small."""

import struct
from array import array
from collections.abc import Callable, Sequence

import numpy as np

from ..._base.options import Settings
from ..._io.compiled.reading import row_reader
from ..._io.frames import split_evenly
from ..._jit.compiler import as_function
from ..dali import pool
from ..dali.decoder import DECODER_CAPACITY, decoder_inputs
from ..program.launch import Launch
from . import operator
from .compiled import kernels
from .compiled.interpreter import CHUNK, interpreter, strip_runner

# A pipeline run costs about 0.2 ms, in which the kernels would get through about this many values.
MIN_PIPELINE_VALUES = 1_500_000
_CHUNK_WORDS = CHUNK.itemsize // 8
_pack_chunk = struct.Struct(f"{_CHUNK_WORDS}q").pack


def is_small(size: int, is_as_fast_as_a_copy: bool, threads: int) -> bool:
    """Whether the caller's own thread would be done before a pipeline had paid for its run.

    A mere copy leaves one thread waiting on memory, and only a far larger call hides the cost of a run.
    """
    return size < MIN_PIPELINE_VALUES * (64 if is_as_fast_as_a_copy and threads == 1 else 1)


def run(launch: Launch, settings: Settings) -> None:
    running, threads = _Run(launch), settings.threads_per_run
    if launch.files:
        running.decode_files(settings)
    if len(launch.files) == running.finished < running.count:
        if is_small(launch.size, launch.is_as_fast_as_a_copy, threads):
            running.work_here()
        else:
            running.share_out(threads)
    if running.finished != running.count:
        raise RuntimeError(
            "a dalivision kernel failed, most likely for lack of memory; no result was returned"
        )


class _Run:
    """A thread marks a job as taken before it starts on it, so each is done once whoever comes by."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self.count, self.finished = launch, launch.job_count, 0
        self._taken = array("q", bytes(8 * self.count))
        constants = len(launch.constants) and launch.constants.ctypes.data
        addresses = constants, launch.address, self._taken.buffer_info()[0]
        self._shared = (
            interpreter(),
            kernels.table_with(launch.kernels),
            launch.reads_cache and row_reader(),
            launch.interleaves and strip_runner(),
            *addresses,
        )  # of each CHUNK

    def work_here(self) -> None:
        chunk = _pack_chunk(*self._shared, self.count, 0, self.count)
        self.finished += as_function(interpreter)(self._launch.programs_at, chunk, 0, 0)

    def share_out(self, threads: int) -> None:
        chunks = [(first, self.count) for first, _ in split_evenly(self.count, threads)]
        # Of several chunks the caller takes one. Were it to sleep, its core would often be left idle.
        helps = len(chunks) > 1
        self._run_in(operator.graph(threads), chunks[helps:], {}, self.work_here if helps else None)

    def decode_files(self, settings: Settings) -> None:
        """A file's job reads the decoder's output, so it is a chunk of its own."""
        indices = list(self._launch.files)
        for first in range(0, len(indices), DECODER_CAPACITY):
            part = indices[first : first + DECODER_CAPACITY]
            inputs = decoder_inputs(*zip(*map(self._launch.files.__getitem__, part), strict=True))
            self._run_in(operator.decoding_graph(settings.threads), [(index, 1) for index in part], inputs)

    def _run_in(
        self,
        graph: pool.Graph,
        chunks: Sequence[tuple[int, int]],
        inputs: dict[str, pool.Input],
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        """A chunk is the index of a job to start at, and how many to try."""
        programs = (
            self._launch.programs if len(self._launch.programs) else np.zeros(1)
        )  # DALI does not share an empty one
        inputs["chunks"] = rows = np.empty((len(chunks), _CHUNK_WORDS), np.int64)
        rows[:, :-2], rows[:, -2:] = (*self._shared, self.count), chunks
        # All inputs of a run have one batch size, so the draws are followed by empty samples.
        inputs["programs"] = [programs, *[programs[:0]] * (len(chunks) - 1)]
        if operator.shares_draws(graph):
            inputs["owners"] = np.zeros(len(chunks), np.int32)
        finished = pool.run(graph, inputs, operator.count_finished, keep_alive=self, meanwhile=meanwhile)
        self.finished += finished
