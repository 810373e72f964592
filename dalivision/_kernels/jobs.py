"""Tables of jobs, a frame to each, and the threads that work through them."""

import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .. import _executor
from .._executor import Graph
from .._frames import Memory, locate
from .._picture import Picture
from .._steps import Form, Step
from . import operator
from .interpreter import CHUNK, JOB, READY, TAKEN, interpreter, publisher
from .program import program_for

_pack_job, _pack_chunk = (struct.Struct(f"{record.itemsize // 8}q").pack for record in (JOB, CHUNK))

Chunk = tuple[int, int, int, bool]


class Jobs:
    """The programs and the jobs of one run. `owner` keeps valid the addresses that they write to."""

    def __init__(self, owner: object) -> None:
        self.programs = array("d", [interpreter()])
        self.places: dict[bytes, int] = {}
        self.table = array("q")
        self.borrowed = [owner]
        self.values = self.finished = 0

    def __len__(self) -> int:
        return len(self.table) * 8 // JOB.itemsize

    def add(
        self, steps: Sequence[Step], start: Form, memory: Memory, output: int, result: Form, rows: int
    ) -> None:
        """Adds a job for each frame. The steps yield `rows` rows of a contiguous result, from `output` on."""
        program = program_for(steps, start)
        place = self.places.get(program)
        if place is None:
            place = self.places[program] = self._store(program)
        source_channels, source_height, source_width, source_dtype = start
        channels, height, width, dtype = result
        frames, (channel_stride, row_stride, pixel_stride), owner = memory
        row_size = width * dtype.itemsize
        plane_size, size = height * row_size, channels * rows * row_size
        for index, address in enumerate(frames):
            destination = output + index * channels * plane_size
            job = _pack_job(
                address, source_channels, source_height, source_width, source_dtype.itemsize,
                channel_stride, row_stride, pixel_stride,
                place, len(program) // 8, plane_size, size, destination, index, READY,
            )  # fmt: skip
            self.table.frombytes(job)
        self.borrowed.append(owner)
        self.values += len(frames) * (start.values * rows // height + size // 2)

    def _store(self, program: bytes) -> int:
        """Keeps a program, and returns the word at which it starts."""
        place = len(self.programs)
        self.programs.frombytes(program)
        return place

    def chunk(self, first: int = 0) -> Chunk:
        """All the jobs, for a thread that starts at `first`."""
        return self.table.buffer_info()[0], len(self), first, False

    def lone_chunk(self, index: int) -> Chunk:
        return self.table.buffer_info()[0] + index * JOB.itemsize, 1, 0, False

    def run_here(self) -> None:
        chunk = _pack_chunk(*self.chunk())
        self.finished += operator.as_function(interpreter)(self.programs.buffer_info()[0], chunk, 0, 0)

    def run_in(
        self,
        graph: Graph,
        chunks: list[Chunk],
        inputs: dict[str, Any],
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        programs = np.frombuffer(self.programs)
        inputs["chunks"] = np.array(chunks, np.int64)
        # All inputs of a run have one batch size, so the draws are followed by empty samples.
        inputs["programs"] = [programs, *[programs[:0]] * (len(chunks) - 1)]
        if operator.shares_draws(graph):
            inputs["owners"] = np.zeros(len(chunks), np.int32)
        finished = _executor.run(graph, inputs, operator.count_finished, borrowed=self, meanwhile=meanwhile)
        self.finished += finished

    def check(self) -> None:
        if self.finished != len(self):
            raise RuntimeError(
                "a dalivision kernel failed, most likely for lack of memory; no result was returned"
            )


class Stream(Jobs):
    """Jobs that are added while the threads are already at work, in a table that does not move."""

    def __init__(self, owner: object, capacity: int) -> None:
        super().__init__(owner)
        self.shared = np.zeros(capacity, JOB)
        self.shared_at = self.shared.ctypes.data
        self.published = 0
        self.publish = operator.as_function(publisher)

    def _store(self, program: bytes) -> int:
        words = array("d", program)
        self.borrowed.append(words)
        return words.buffer_info()[0] // 8

    def chunk(self, first: int = 0) -> Chunk:
        return self.shared_at, len(self.shared), first, True

    def run(self, pairs: Iterable[tuple[Picture, int]], threads: int) -> None:
        """Writes each picture to its address. The caller joins the other threads when `pairs` ends."""

        def feed_and_help() -> None:
            try:
                for picture, output in pairs:
                    self._feed(picture, output)
            finally:
                self.shared["state"][self.published :] = TAKEN  # so that no thread waits for more
            self.run_here()

        self.run_in(operator.graph(threads), [self.chunk()] * (threads - 1), {}, feed_and_help)
        self.check()

    def _feed(self, picture: Picture, output: int) -> None:
        self.borrowed.append(picture)  # a program refers to the tensors of its steps by address
        memory = locate(picture.source, picture.selection)
        self.add(picture.steps, picture.start, memory, output, picture.form, picture.form.height)
        if len(self) > len(self.shared):
            raise IndexError("a stream got more frames than it was made for")
        offset, count = self.published * JOB.itemsize, len(self) - self.published
        self.published += self.publish(
            self.table.buffer_info()[0] + offset, self.shared_at + offset, count, 0
        )
