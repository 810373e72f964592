"""Turns pictures into jobs, and runs them."""

from array import array
from collections.abc import Iterator, Sequence

import numpy as np

from .. import _executor
from .._decoder import DECODER_CAPACITY, decoder_inputs
from .._encoded import Encoded
from .._frames import Memory, locate, split_evenly
from .._options import Settings
from .._picture import Picture
from .._plan import fuse, is_divisible, split_leading_crop
from .._steps import Crop, Form, Step
from . import operator
from .interpreter import JOB, interpreter
from .program import encode

# A pipeline run costs about 0.2 ms, in which the kernels would get through about this many values.
MIN_PIPELINE_VALUES = 1_500_000
# Pictures with different draws differ in cost. In smaller chunks, DALI's threads even that out.
_CHUNKS_PER_THREAD = 8
_JOB_WORDS = len(JOB)


class _Jobs:
    """The programs and the jobs of one run."""

    def __init__(self) -> None:
        self.programs = array("d", [interpreter()])
        self.words = array("q")
        self.borrowed: list[object] = []
        self.values = 0

    def __len__(self) -> int:
        return len(self.words) // _JOB_WORDS

    def add(self, steps: Sequence[Step], start: Form, memory: Memory, result: Form, output: int, bands: int) -> None:
        """Adds a job for each band of each frame. `output` is the address of contiguous results."""
        programs, (channels, height, width, dtype) = self.programs, result
        row_size = width * dtype.itemsize
        source = (*start[:3], start.dtype.itemsize, *memory.strides)
        for top, bottom in split_evenly(height, bands):
            banded = steps if bands == 1 else (*steps, Crop(top, 0, bottom - top, width))
            offset = len(programs)
            programs.frombytes(encode(fuse(banded, start, into_resize=True), start))
            program, size = (offset, len(programs) - offset), channels * (bottom - top) * row_size
            for index, address in enumerate(memory.frames):
                destination = output + (index * channels * height + top) * row_size
                self.words.extend((address, *source, *program, destination, height * row_size, size, index))
        self.borrowed.append(memory.owner)
        self.values += len(memory.frames) * (start.values + result.values * len(steps) // 2)


def run(pictures: Sequence[Picture], outputs: Sequence[int], owner: object, settings: Settings) -> None:
    """Writes each picture to its address in `outputs`, which `owner` keeps valid."""
    pairs = list(zip(pictures, outputs, strict=True))
    decoded = [pair for pair in pairs if type(pair[0].source) is not Encoded]
    for group in _groups(decoded, settings.batch_size or len(pairs)):
        _run_decoded(group, owner, settings)
    if len(decoded) < len(pairs):
        encoded = [pair for pair in pairs if type(pair[0].source) is Encoded]
        for group in _groups(encoded, min(settings.batch_size or DECODER_CAPACITY, DECODER_CAPACITY)):
            _run_encoded(group, owner, settings)


def _groups(pairs: list[tuple[Picture, int]], size: int) -> Iterator[list[tuple[Picture, int]]]:
    return (pairs[start : start + size] for start in range(0, len(pairs), size))


def _run_decoded(pairs: list[tuple[Picture, int]], owner: object, settings: Settings) -> None:
    jobs, threads = _Jobs(), settings.threads
    for picture, output in pairs:
        bands = _band_count(picture, threads) if len(pairs) < threads else 1
        jobs.add(picture.steps, picture.start, locate(picture.source, picture.selection), picture.form, output, bands)
    if jobs.values < MIN_PIPELINE_VALUES:
        finished = operator.direct_entry()(jobs.programs.buffer_info()[0], jobs.words.buffer_info()[0], len(jobs), 0)
        _check(finished, jobs)
        return
    capacity = threads * _CHUNKS_PER_THREAD
    wanted = threads if len(pairs) == 1 or threads == 1 else capacity
    chunks = split_evenly(len(jobs), min(wanted, settings.batch_size or wanted))
    _run_pipeline(_executor.Graph(operator.define, False, threads, capacity), jobs, chunks, {}, (pairs, owner))


def _run_encoded(pairs: list[tuple[Picture, int]], owner: object, settings: Settings) -> None:
    jobs, windows = _Jobs(), []
    for picture, output in pairs:
        window, steps = split_leading_crop(fuse(picture.steps, picture.start, into_resize=False), picture.start)
        start = picture.start._replace(height=window.height, width=window.width)
        jobs.add(steps, start, Memory([0], (1, 3 * window.width, 3), None), picture.form, output, 1)
        windows.append(window)
    graph = _executor.Graph(operator.define, True, settings.threads, DECODER_CAPACITY)
    inputs = decoder_inputs([picture.source for picture, _ in pairs], windows)
    _run_pipeline(graph, jobs, split_evenly(len(pairs), len(pairs)), inputs, (pairs, owner))


def _band_count(picture: Picture, threads: int) -> int:
    """Into how many bands of rows to cut each frame, so that a few large ones use all threads."""
    if picture.start.values + picture.form.values < 2 * MIN_PIPELINE_VALUES or picture.frame_count >= threads:
        return 1
    return threads if is_divisible(fuse(picture.steps, picture.start, into_resize=True)) else 1


def _run_pipeline(
    graph: _executor.Graph, jobs: _Jobs, chunks: Sequence[tuple[int, int]], inputs: dict[str, object], owner: object
) -> None:
    programs, table = np.frombuffer(jobs.programs), np.frombuffer(jobs.words, np.int64).reshape(-1, _JOB_WORDS)
    # All inputs of a run have one batch size, so the draws are followed by empty samples.
    inputs["programs"] = [programs, *[programs[:0]] * (len(chunks) - 1)]
    inputs["owners"] = np.zeros(len(chunks), np.int32)
    inputs["jobs"] = [table[start:stop] for start, stop in chunks]
    finished = _executor.run(graph, inputs, borrowed=(jobs, owner))
    _check(int(np.asarray(finished.as_tensor()).sum()), jobs)


def _check(finished: int, jobs: _Jobs) -> None:
    if finished != len(jobs):
        raise RuntimeError("a dalivision kernel failed, most likely for lack of memory; no result was returned")
