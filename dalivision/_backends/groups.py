"""Takes files through a backend a few at a time, so that their decoded pixels fit in a bounded memory."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from .._base import availability
from .._base.options import Settings
from .._base.threads import map_on_threads
from .._io import images
from .._io.encoded import FILE_ERRORS, Deferred, Encoded, File, decoded_size
from .._io.frames import CPU

if availability.UNAVAILABLE_REASON is None:
    from .dali import decoder

Result = TypeVar("Result")
BYTES_PER_THREAD, _BYTES_ON_A_GPU = 2**26, 2**30
_LARGE_PICTURE = 2**24  # after one of these, the memory that it took is given back


def groups_of(sources: Sequence[Any], device: torch.device, settings: Settings) -> list[slice]:
    """Each has a file for every thread, and more while they are small. Uses of one file stay together."""
    if isinstance(sources, torch.Tensor) or not {Encoded, Deferred} & set(map(type, sources)):
        return [slice(None)]
    budget = max(BYTES_PER_THREAD * settings.threads, 0 if device == CPU else _BYTES_ON_A_GPU)
    starts, count, total, previous = [0], 0, 0, None
    for place, source in enumerate(sources):
        if source is not previous and isinstance(source, File):
            size, previous = decoded_size(source), source
            if count >= settings.threads and total + size > budget:
                starts, count, total = [*starts, place], 0, 0
            count, total = count + 1, total + size
    return [slice(*bounds) for bounds in itertools.pairwise([*starts, len(sources)])]


def with_loaded(run: Callable[[Any], Result], sources: Sequence[Any], settings: Settings) -> Result:
    """Calls `run` with sources that a backend can read. PIL decodes the files that DALI refuses."""
    kinds = () if isinstance(sources, torch.Tensor) else set(map(type, sources))
    if Deferred in kinds:
        sources = map_on_threads(_loaded, sources, settings.threads)
    elif Encoded not in kinds:
        return run(sources)
    try:
        return run(sources)
    except decoder.DALI_ERRORS:
        refused = {n for n, each in enumerate(sources) if type(each) is Encoded and decoder.is_refused(each)}
        if not refused:
            raise
    return run([_by_pil(each) if n in refused else each for n, each in enumerate(sources)])


def give_back_memory(sources: Sequence[Any]) -> None:
    if not isinstance(sources, torch.Tensor) and any(
        isinstance(each, File) and each.shape[-1] * each.shape[-2] * 3 > _LARGE_PICTURE for each in sources
    ):
        decoder.release_memory()


def fault_of(source: object) -> Exception | None:
    """Why the source cannot be decoded, if it cannot. This takes as long as decoding it."""
    try:
        found = _loaded(source)
        if type(found) is Encoded:
            _by_pil(found)
    except FILE_ERRORS as error:
        return error.with_traceback(None)
    return None


def _loaded(source: object) -> object:
    return source.load() if type(source) is Deferred else source


def _by_pil(file: Encoded) -> object:
    return images.decode(file.data, file.name, images.Reading())
