"""Takes samples through a backend a portion at a time, so that decoded pixels fit in a bounded memory."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard, cast

from .._base import availability
from .._base.options import Settings
from .._base.threads import map_on_threads
from .._io import images
from .._io.encoded import FILE_ERRORS, Deferred, Encoded, File, decoded_size, stacked
from .._io.frames import CPU
from .backend import Backend, Group

if availability.UNAVAILABLE_REASON is None:
    from .dali import decoder

BYTES_PER_THREAD, _BYTES_ON_A_GPU = 2**26, 2**30
_BYTES_PER_PIECE = 2**24  # of a clip that is too long to decode whole
_LARGE_PICTURE = 2**24  # after one of these, the memory that it took is given back


def portions(groups: Sequence[Group], sources: Sequence[object], settings: Settings) -> list[Sequence[Group]]:
    """Each has at most `batch_size` samples. The groups are pictures of their own, or views of one batch."""
    if not (sources or settings.batch_size):
        return [groups]
    are_views = groups[0].table.count > 1
    count = groups[0].table.count if are_views else len(groups)
    if sources:
        starts: Sequence[int] = _starts_among(sources[:count], groups[0].picture.device != CPU, settings)
    else:
        starts = range(0, count, settings.batch_size or count)
    if len(starts) == 1:
        return [groups]
    parts = itertools.starmap(slice, itertools.pairwise([*starts, count]))
    return [[group.part(part) for group in groups] if are_views else groups[part] for part in parts]


def _starts_among(sources: Sequence[object], is_on_gpu: bool, settings: Settings) -> list[int]:
    """A portion has a file for every thread, and more while they are small. Uses of a file stay together."""
    budget = max(BYTES_PER_THREAD * settings.threads, _BYTES_ON_A_GPU * is_on_gpu)
    starts, count, total, previous = [0], 0, 0, None
    for index, source in enumerate(sources):
        if source is not previous:
            size, previous = decoded_size(source) if isinstance(source, File) else 0, source
            if count == settings.batch_size or (size and count >= settings.threads and total + size > budget):
                starts, count, total = [*starts, index], 0, 0
            count, total = count + 1, total + size
    return starts


def write_loaded(backend: Backend, groups: Sequence[Group], settings: Settings) -> None:
    """Gives the backend sources that it can read. PIL decodes the files that DALI refuses."""
    sources = sources_of(groups)
    if any(map(_is_long_clip, sources)):
        _write_in_pieces(backend, [each for each in groups if _is_long_clip(each.sources[0])], settings)
        if not (groups := [each for each in groups if not _is_long_clip(each.sources[0])]):
            return None
        sources = sources_of(groups)
    if Deferred in map(type, sources):
        if backend.reads_cache and any(map(_has_locator, sources)):
            if not all(map(_has_locator, sources)):
                sources = map_on_threads(
                    lambda x: x if _has_locator(x) else _loaded(x), sources, settings.threads
                )
                groups = _with_sources(groups, sources)
            with contextlib.suppress(RuntimeError):  # an entry is missing or damaged, which loading mends
                return backend.write(groups, settings)
        sources = map_on_threads(_loaded, sources, settings.threads)
        groups = _with_sources(groups, sources)
    try:
        return backend.write(groups, settings)
    except decoder.DALI_ERRORS:
        is_refused = [type(each) is Encoded and decoder.is_refused(each) for each in sources]
        if not any(is_refused):
            raise
    sources = [_by_pil(each) if flag else each for each, flag in zip(sources, is_refused, strict=True)]
    return backend.write(_with_sources(groups, sources), settings)


def _has_locator(source: object) -> bool:
    return type(source) is Deferred and source.locator is not None


def _is_long_clip(source: object) -> TypeGuard[Deferred]:
    return type(source) is Deferred and source.frames is not None and decoded_size(source) > BYTES_PER_THREAD


def _write_in_pieces(backend: Backend, clips: Sequence[Group], settings: Settings) -> None:
    """The clips are decoded side by side, a piece of each at a time."""
    readers = list(map(_pieces, clips))
    while pieces := list(
        filter(None, map_on_threads(lambda each: next(each, None), readers, settings.threads))
    ):
        backend.write(pieces, settings)
        pieces.clear()


def _pieces(clip: Group) -> Iterator[Group]:
    picture, (file,), table, (output,) = clip
    count, length = picture.frame_count, max(_BYTES_PER_PIECE * file.shape[0] // decoded_size(file), 1)
    frames = cast(Any, file).frames(picture.selection or range(count))
    for first in range(0, count, length):
        part = slice(first, min(first + length, count))
        pixels = stacked(itertools.islice(frames, length), (part.stop - first, *file.shape[1:]))
        yield Group(picture.of_frames(part, pixels), [pixels], table, [output[part]])


def give_back_memory(sources: Sequence[object]) -> None:
    for each in sources:
        if isinstance(each, File) and each.shape[-1] * each.shape[-2] * 3 > _LARGE_PICTURE:
            return decoder.release_memory()


def fault_of(source: object) -> Exception | None:
    """Why the source cannot be decoded, if it cannot. This takes as long as decoding it."""
    try:
        if _is_long_clip(source):
            collections.deque(cast(Any, source).frames(range(source.shape[0])), 0)
        elif type(found := _loaded(source)) is Encoded:
            _by_pil(found)
    except FILE_ERRORS as error:
        return error.with_traceback(None)
    return None


def sources_of(groups: Sequence[Group]) -> list[Any]:
    """Those of all samples, or none if no group starts from files."""
    for group in groups:
        if group.picture.starts_from_files:
            return [source for group in groups for source in group.sources]
    return []


def _with_sources(groups: Sequence[Group], sources: Sequence[Any]) -> list[Group]:
    rest = iter(sources)
    return [group._replace(sources=list(itertools.islice(rest, group.table.count))) for group in groups]


def _loaded(source: object) -> object:
    return source.load() if type(source) is Deferred else source


def _by_pil(file: Encoded) -> object:
    return images.decode(file.data, file.name, images.Reading())
