"""Tables of jobs, a frame to each, and the threads that work through them."""

import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..._base.options import Settings
from ..._io.encoded import Encoded
from ..._io.frames import Memory, split_evenly
from ..._ir.steps import Channels, Copy, Crop, Flip, Form, Invert, Pad, Posterize, Step
from ..dali import pool
from ..dali.decoder import DECODER_CAPACITY, decoder_inputs
from . import operator
from .native.interpreter import CHUNK, JOB, READY, interpreter
from .native.jit import as_function
from .program import program_for

# A pipeline run costs about 0.2 ms, in which the kernels would get through about this many values.
MIN_PIPELINE_VALUES = 1_500_000
# These leave one thread waiting on memory, and only a far larger call hides the cost of a run.
_AS_FAST_AS_A_COPY = frozenset({Copy, Crop, Pad, Flip, Channels, Invert, Posterize})
_pack_job, _pack_chunk = (struct.Struct(f"{record.itemsize // 8}q").pack for record in (JOB, CHUNK))


class Part(NamedTuple):
    """Steps on frames of the form `start`, which write `rows` rows of a contiguous result at `output`."""

    steps: tuple[Step, ...]
    start: Form
    memory: Memory
    output: int
    result: Form
    rows: int


class Jobs:
    """The programs and the jobs of one run. `borrowed` keeps valid the addresses in them."""

    def __init__(self, programs: array | np.ndarray, table: array | np.ndarray, borrowed: object) -> None:
        self._programs, self._table, self._borrowed = programs, table, borrowed
        self._count, self._finished = len(table) * table.itemsize // JOB.itemsize, 0

    @classmethod
    def of(cls, parts: Iterable[Part], borrowed: object) -> "Jobs":
        programs, places, table = array("d", [interpreter()]), dict[bytes, int](), array("q")
        for steps, start, (frames, strides, _), output, result, rows in parts:
            program = program_for(steps, start)
            place = places.setdefault(program, len(programs))
            if place == len(programs):
                programs.frombytes(program)
            row_size = result.width * result.dtype.itemsize
            plane_size, size = result.height * row_size, result.channels * rows * row_size
            for index, address in enumerate(frames):
                job = _pack_job(
                    address, start.channels, start.height, start.width, start.dtype.itemsize, *strides,
                    place, len(program) // 8, plane_size, size, output + index * result.channels * plane_size,
                    index, READY,
                )  # fmt: skip
                table.frombytes(job)
        return cls(programs, table, (parts, borrowed))

    def run(self, threads: int, is_small: bool) -> None:
        if is_small:
            self._run_here()
        else:
            chunks = [
                (_address(self._table), self._count, at) for at, _ in split_evenly(self._count, threads)
            ]
            # Of several chunks the caller takes one. Were it to sleep, its core would often be left idle.
            helps = len(chunks) > 1
            self._run_in(operator.graph(threads), chunks[helps:], {}, self._run_here if helps else None)
        self._check()

    def run_on_files(self, files: Sequence[Encoded], windows: ArrayLike, threads: int) -> None:
        """Each job's source is its file's decoded window, so here no chunk may take from another."""
        chunks = [(_address(self._table) + index * JOB.itemsize, 1, 0) for index in range(self._count)]
        self._run_in(operator.decoding_graph(threads), chunks, decoder_inputs(files, windows))
        self._check()

    def _run_here(self) -> None:
        chunk = _pack_chunk(_address(self._table), self._count, 0)
        self._finished += as_function(interpreter)(_address(self._programs), chunk, 0, 0)

    def _run_in(
        self,
        graph: pool.Graph,
        chunks: list[tuple[int, int, int]],
        inputs: dict[str, pool.Input],
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        programs = np.frombuffer(self._programs)
        inputs["chunks"] = np.array(chunks, np.int64)
        # All inputs of a run have one batch size, so the draws are followed by empty samples.
        inputs["programs"] = [programs, *[programs[:0]] * (len(chunks) - 1)]
        if operator.shares_draws(graph):
            inputs["owners"] = np.zeros(len(chunks), np.int32)
        finished = pool.run(graph, inputs, operator.count_finished, borrowed=self, meanwhile=meanwhile)
        self._finished += finished

    def _check(self) -> None:
        if self._finished != self._count:
            raise RuntimeError(
                "a dalivision kernel failed, most likely for lack of memory; no result was returned"
            )


def _address(words: array | np.ndarray) -> int:
    return words.buffer_info()[0] if isinstance(words, array) else words.ctypes.data


def files_per_run(settings: Settings) -> int:
    return min(settings.batch_size or DECODER_CAPACITY, DECODER_CAPACITY)


def is_small(source_values: int, result_bytes: int, steps: Sequence[Step], threads: int) -> bool:
    """Whether the caller's own thread would be done before a pipeline had paid for its run."""
    is_mere_copy = threads == 1 and _AS_FAST_AS_A_COPY.issuperset(map(type, steps))
    return source_values + result_bytes // 2 < MIN_PIPELINE_VALUES * (64 if is_mere_copy else 1)
