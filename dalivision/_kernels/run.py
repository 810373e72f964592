"""Turns pictures into jobs, and runs them."""

import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .. import _executor
from .._decoder import DECODER_CAPACITY, decoder_inputs
from .._encoded import Encoded
from .._executor import Graph
from .._frames import Memory, locate, split_evenly
from .._options import Settings
from .._picture import Picture
from .._plan import fuse, is_divisible, split_leading_crop
from .._steps import Channels, Copy, Crop, Flip, Form, Invert, Pad, Posterize, Step
from . import operator
from .interpreter import CHUNK, JOB, interpreter
from .program import program_for

# A pipeline run costs about 0.2 ms, in which the kernels would get through about this many values.
MIN_PIPELINE_VALUES = 1_500_000
# These leave one thread waiting on memory, and only a far larger call hides the cost of a run.
_AS_FAST_AS_A_COPY = frozenset({Copy, Crop, Pad, Flip, Channels, Invert, Posterize})
_pack_job, _pack_chunk = (struct.Struct(f"{record.itemsize // 8}q").pack for record in (JOB, CHUNK))

Pairs = list[tuple[Picture, int]]


class _Jobs:
    """The programs and the jobs of one run."""

    def __init__(self, owner: object, meanwhile: Callable[[], None]) -> None:
        self.meanwhile = meanwhile
        self.programs = array("d", [interpreter()])
        self.offsets: dict[bytes, int] = {}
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
        offset = self.offsets.get(program)
        if offset is None:
            offset = self.offsets[program] = len(self.programs)
            self.programs.frombytes(program)
        source_channels, source_height, source_width, source_dtype = start
        channels, height, width, dtype = result
        frames, (channel_stride, row_stride, pixel_stride), owner = memory
        plane_size, size = height * width * dtype.itemsize, channels * rows * width * dtype.itemsize
        for index, address in enumerate(frames):
            destination = output + index * channels * plane_size
            job = _pack_job(
                address, source_channels, source_height, source_width, source_dtype.itemsize,
                channel_stride, row_stride, pixel_stride,
                offset, len(program) // 8, plane_size, size, destination, index, False,
            )  # fmt: skip
            self.table.frombytes(job)
        self.borrowed.append(owner)
        self.values += len(frames) * (start.values * rows // height + size // 2)

    def run_here(self) -> None:
        chunk = _pack_chunk(self.table.buffer_info()[0], len(self), 0)
        self.finished += operator.direct_entry()(self.programs.buffer_info()[0], chunk, 0, 0)

    def run_in(
        self, graph: Graph, chunks: list[tuple[int, int, int]], inputs: dict[str, Any], helps: bool
    ) -> None:
        programs = np.frombuffer(self.programs)
        inputs["chunks"] = np.array(chunks, np.int64)
        # All inputs of a run have one batch size, so the draws are followed by empty samples.
        inputs["programs"] = [programs, *[programs[:0]] * (len(chunks) - 1)]
        if operator.shares_draws(graph):
            inputs["owners"] = np.zeros(len(chunks), np.int32)

        def meanwhile() -> None:
            self.meanwhile()
            if helps:
                self.run_here()

        finished = _executor.run(graph, inputs, operator.count_finished, borrowed=self, meanwhile=meanwhile)
        self.finished += finished

    def check(self) -> None:
        if self.finished != len(self):
            raise RuntimeError(
                "a dalivision kernel failed, most likely for lack of memory; no result was returned"
            )


def run(
    pictures: Sequence[Picture],
    outputs: Sequence[int],
    owner: object,
    settings: Settings,
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    """Writes each picture to its address in `outputs`, which `owner` keeps valid.

    `meanwhile` is called whenever DALI's threads have been set going.
    """
    pairs = list(zip(pictures, outputs, strict=True))
    decoded = [pair for pair in pairs if type(pair[0].source) is not Encoded]
    for group in _groups(decoded, settings.batch_size or len(pairs)):
        _run_decoded(group, _Jobs((pairs, owner), meanwhile), settings)
    if len(decoded) < len(pairs):
        encoded = [pair for pair in pairs if type(pair[0].source) is Encoded]
        for group in _groups(encoded, min(settings.batch_size or DECODER_CAPACITY, DECODER_CAPACITY)):
            _run_encoded(group, _Jobs((pairs, owner), meanwhile), settings)


def _groups(pairs: Pairs, size: int) -> Iterator[Pairs]:
    return (pairs[start : start + size] for start in range(0, len(pairs), size))


def _run_decoded(pairs: Pairs, jobs: _Jobs, settings: Settings) -> None:
    threads = min(settings.threads, settings.batch_size or settings.threads)
    for picture, output in pairs:
        memory, result = locate(picture.source, picture.selection), picture.form
        if len(pairs) < threads and _is_worth_dividing(picture, threads):
            for top, bottom in split_evenly(result.height, 2 * threads):
                band = (*picture.steps, Crop(top, 0, bottom - top, result.width))
                address = output + top * result.width * result.dtype.itemsize
                jobs.add(band, picture.start, memory, address, result, bottom - top)
        else:
            jobs.add(picture.steps, picture.start, memory, output, result, result.height)
    is_mere_copy = threads == 1 and all(type(step) in _AS_FAST_AS_A_COPY for step in pairs[0][0].steps)
    if jobs.values < MIN_PIPELINE_VALUES * (64 if is_mere_copy else 1):
        jobs.run_here()
    else:
        chunks = [
            (jobs.table.buffer_info()[0], len(jobs), first) for first, _ in split_evenly(len(jobs), threads)
        ]
        # Of several chunks the caller takes one. Were it to sleep, its core would often be left idle.
        helps = len(chunks) > 1
        jobs.run_in(operator.graph(threads), chunks[helps:], {}, helps)
    jobs.check()


def _run_encoded(pairs: Pairs, jobs: _Jobs, settings: Settings) -> None:
    windows = []
    for picture, output in pairs:
        fused = fuse(picture.steps, picture.start, into_resize=False)
        window, steps = split_leading_crop(fused, picture.start)
        start = picture.start._replace(height=window.height, width=window.width)
        memory = Memory([0], (1, 3 * window.width, 3), None)  # from the start of the decoder's HWC output
        jobs.add(steps, start, memory, output, picture.form, picture.form.height)
        windows.append(window)
    # A job's pixels are its own sample's, so here no chunk may take from another.
    chunks = [(jobs.table.buffer_info()[0] + index * JOB.itemsize, 1, 0) for index in range(len(pairs))]
    inputs = decoder_inputs([picture.source for picture, _ in pairs], windows)
    jobs.run_in(operator.decoding_graph(settings.threads), chunks, inputs, helps=False)
    jobs.check()


def _is_worth_dividing(picture: Picture, threads: int) -> bool:
    """Whether to cut each frame into bands of rows, so that a few large ones use all threads."""
    is_large = picture.start.values + picture.form.values >= 2 * MIN_PIPELINE_VALUES
    return (
        is_large
        and picture.frame_count < threads
        and is_divisible(fuse(picture.steps, picture.start, into_resize=True))
    )
