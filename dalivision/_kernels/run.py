"""Turns pictures into jobs, and runs them."""

from collections.abc import Iterator, Sequence

from .._decoder import DECODER_CAPACITY, decoder_inputs
from .._encoded import Encoded
from .._frames import Memory, locate, split_evenly
from .._options import Settings
from .._picture import Picture
from .._plan import fuse, is_divisible
from .._steps import Channels, Copy, Crop, Flip, Invert, Pad, Posterize
from . import operator
from .jobs import Jobs

# A pipeline run costs about 0.2 ms, in which the kernels would get through about this many values.
MIN_PIPELINE_VALUES = 1_500_000
# These leave one thread waiting on memory, and only a far larger call hides the cost of a run.
_AS_FAST_AS_A_COPY = frozenset({Copy, Crop, Pad, Flip, Channels, Invert, Posterize})

Pairs = list[tuple[Picture, int]]


def run(pictures: Sequence[Picture], outputs: Sequence[int], owner: object, settings: Settings) -> None:
    """Writes each picture to its address in `outputs`, which `owner` keeps valid."""
    pairs = list(zip(pictures, outputs, strict=True))
    decoded = [pair for pair in pairs if type(pair[0].source) is not Encoded]
    for group in _groups(decoded, settings.batch_size or len(pairs)):
        _run_decoded(group, Jobs((pairs, owner)), settings)
    if len(decoded) < len(pairs):
        encoded = [pair for pair in pairs if type(pair[0].source) is Encoded]
        for group in _groups(encoded, min(settings.batch_size or DECODER_CAPACITY, DECODER_CAPACITY)):
            _run_encoded(group, Jobs((pairs, owner)), settings)


def _groups(pairs: Pairs, size: int) -> Iterator[Pairs]:
    return (pairs[start : start + size] for start in range(0, len(pairs), size))


def _run_decoded(pairs: Pairs, jobs: Jobs, settings: Settings) -> None:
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
        chunks = [jobs.chunk(first) for first, _ in split_evenly(len(jobs), threads)]
        # Of several chunks the caller takes one. Were it to sleep, its core would often be left idle.
        helps = len(chunks) > 1
        jobs.run_in(operator.graph(threads), chunks[helps:], {}, jobs.run_here if helps else None)
    jobs.check()


def _run_encoded(pairs: Pairs, jobs: Jobs, settings: Settings) -> None:
    windows = []
    for picture, output in pairs:
        fused = fuse(picture.steps, picture.start, into_resize=False)
        window, steps = picture.source.split_window(fused)
        start = picture.start._replace(height=window.height, width=window.width)
        memory = Memory([0], (1, 3 * window.width, 3), None)  # from the start of the decoder's HWC output
        jobs.add(steps, start, memory, output, picture.form, picture.form.height)
        windows.append(window)
    # A job's pixels are its own sample's, so here no chunk may take from another.
    chunks = [jobs.lone_chunk(index) for index in range(len(pairs))]
    inputs = decoder_inputs([picture.source for picture, _ in pairs], windows)
    jobs.run_in(operator.decoding_graph(settings.threads), chunks, inputs)
    jobs.check()


def _is_worth_dividing(picture: Picture, threads: int) -> bool:
    """Whether to cut each frame into bands of rows, so that a few large ones use all threads."""
    is_large = picture.start.values + picture.form.values >= 2 * MIN_PIPELINE_VALUES
    return (
        is_large
        and picture.frame_count < threads
        and is_divisible(fuse(picture.steps, picture.start, into_resize=True))
    )
