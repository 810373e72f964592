"""Takes samples through a backend a portion at a time, so that decoded pixels fit in a bounded memory."""

import collections
import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard, cast

from .._base import availability
from .._base.options import Settings
from .._base.threads import map_on_threads
from .._io import images
from .._io.encoded import FILE_ERRORS, Deferred, Encoded, File, decoded_size, stacked
from .._io.frames import CPU, Pixels
from .backend import Backend, Group

if availability.UNAVAILABLE_REASON is None:
    from .dali import decoder

BYTES_PER_THREAD, _BYTES_ON_A_GPU = 2**26, 2**30
_BYTES_PER_PIECE = 2**24  # of a clip that is too long to decode whole
_LARGE_PICTURE = 2**24  # after one of these, the memory that it took is given back


def portions(
    groups: Sequence[Group], sources: Sequence[object], settings: Settings, is_for_gpu: bool = False
) -> list[Sequence[Group]]:
    """Splits groups into portions of at most `batch_size` samples, whose decoded files fit a memory budget.

    All uses of one file stay in one portion. `sources` is `sources_of(groups)`.
    """
    if not (sources or settings.batch_size):
        return [groups]
    is_for_gpu = is_for_gpu or groups[0].picture.device != CPU
    budget = max(BYTES_PER_THREAD * settings.threads, _BYTES_ON_A_GPU * is_for_gpu)
    by_count: dict[int, list[Group]] = collections.defaultdict(list)
    for group in groups:
        by_count[group.table.count].append(group)
    found: list[Sequence[Group]] = []
    for count, alike in by_count.items():
        found += (_portions_of_singles if count == 1 else _portions_of_batches)(alike, budget, settings)
    return [groups] if len(found) == len(by_count) else found


def _portions_of_singles(groups: Sequence[Group], budget: int, settings: Settings) -> list[list[Group]]:
    """Splits groups of one sample each. Those that read the same file count as one sample."""
    by_file: dict[int, list[Group]] = collections.defaultdict(list)
    for group in groups:
        by_file[id(source if isinstance(source := group.sources[0], File) else group)].append(group)
    samples = list(by_file.values())
    parts = _slices([_size_if_file(uses[0].sources[0]) for uses in samples], budget, settings)
    return [list(itertools.chain(*samples[part])) for part in parts]


def _portions_of_batches(groups: Sequence[Group], budget: int, settings: Settings) -> list[list[Group]]:
    """Splits groups with equally many samples, such as the views of one batch, all at the same samples."""
    columns = {id(each.sources[0]): each.sources for each in groups if each.picture.starts_from_files}
    sizes = [0] * groups[0].table.count
    for files in columns.values():
        sizes = list(map(operator.add, sizes, map(_size_if_file, files)))
    parts = _slices(sizes, budget, settings)
    return [[group.part(part) for group in groups] for part in parts] if len(parts) > 1 else [list(groups)]


def _size_if_file(source: object) -> int:
    return decoded_size(source) if isinstance(source, File) else 0


def _slices(sizes: Sequence[int], budget: int, settings: Settings) -> list[slice]:
    """Returns slices of the samples. Each has a file for every thread, and more while they fit the budget."""
    starts, count, total = [0], 0, 0
    for index, size in enumerate(sizes):
        if count == settings.batch_size or (size and count >= settings.threads and total + size > budget):
            starts.append(index)
            count = total = 0
        count, total = count + 1, total + size
    return list(itertools.starmap(slice, itertools.pairwise([*starts, len(sizes)])))


def write_loaded(backend: Backend, groups: Sequence[Group], settings: Settings) -> None:
    """Calls `backend.write` with sources that it can read. PIL decodes the files that DALI refuses."""
    sources = sources_of(groups)
    if any(map(is_long_clip, sources)):
        _write_in_pieces(backend, [each for each in groups if is_long_clip(each.sources[0])], settings)
        if not (groups := [each for each in groups if not is_long_clip(each.sources[0])]):
            return None
        sources = sources_of(groups)
    if Deferred in map(type, sources):
        if backend.reads_cache and any(map(has_locator, sources)):
            if not all(map(has_locator, sources)):
                groups = map_sources(lambda x: x if has_locator(x) else loaded(x), groups, settings.threads)
            with contextlib.suppress(RuntimeError):  # an entry is missing or damaged, which loading mends
                return backend.write(groups, settings)
        groups = map_sources(loaded, groups, settings.threads)
    try:
        return backend.write(groups, settings)
    except decoder.DALI_ERRORS:
        files = {id(each): each for each in sources_of(groups) if type(each) is Encoded}
        if not (refused := {key for key, file in files.items() if decoder.is_refused(file)}):
            raise
    groups = map_sources(lambda each: decoded_by_pil(each) if id(each) in refused else each, groups, 1)
    return backend.write(groups, settings)


def has_locator(source: object) -> TypeGuard[Deferred]:
    """Returns whether the source is a file whose pixels may be in the cache."""
    return type(source) is Deferred and source.locator is not None


def is_long_clip(source: object) -> TypeGuard[Deferred]:
    """Returns whether the source is a clip that is too large to decode all at once."""
    return type(source) is Deferred and source.frames is not None and decoded_size(source) > BYTES_PER_THREAD


def _write_in_pieces(backend: Backend, clips: Sequence[Group], settings: Settings) -> None:
    """Writes long clips a few frames at a time, decoding a piece of each in parallel."""
    readers = list(map(_pieces, clips))
    while pieces := list(
        filter(None, map_on_threads(lambda each: next(each, None), readers, settings.threads))
    ):
        backend.write(pieces, settings)
        pieces.clear()


def _pieces(clip: Group) -> Iterator[Group]:
    """Decodes a clip piece by piece, and yields a group for each piece."""
    picture, (file,), table, (output,) = clip
    count, length = picture.frame_count, max(_BYTES_PER_PIECE * file.shape[0] // decoded_size(file), 1)
    frames = cast(Any, file).frames(picture.selection or range(count))
    for first in range(0, count, length):
        part = slice(first, min(first + length, count))
        pixels = stacked(itertools.islice(frames, length), (part.stop - first, *file.shape[1:]))
        yield Group(picture.of_frames(part, pixels), [pixels], table, [output[part]])


def give_back_memory(sources: Iterable[object]) -> None:
    """Returns the memory that decoding has left idle: at once after a very large file, and else at times."""
    if sizes := [each.shape[-1] * each.shape[-2] * 3 for each in sources if isinstance(each, File)]:
        if max(sizes) > _LARGE_PICTURE:
            decoder.release_memory()
        else:
            decoder.count_decoded(sum(sizes))


def fault_of(source: object) -> Exception | None:
    """Decodes the source, and returns the error that this raises, or None."""
    try:
        if is_long_clip(source):
            collections.deque(cast(Any, source).frames(range(source.shape[0])), 0)
        elif type(found := loaded(source)) is Encoded:
            decoded_by_pil(found)
    except FILE_ERRORS as error:
        return error.with_traceback(None)
    return None


def sources_of(groups: Sequence[Group]) -> list[Any]:
    """Returns the sources of all samples, or [] if no group starts from files."""
    for group in groups:
        if group.picture.starts_from_files:
            return [source for group in groups for source in group.sources]
    return []


def map_sources(function: Callable[[Any], Any], groups: Sequence[Group], threads: int) -> list[Group]:
    """Returns the groups with each file replaced by `function(file)`, which is called once for each."""
    files = {id(each): each for each in sources_of(groups) if isinstance(each, File)}
    results = dict(zip(files, map_on_threads(function, list(files.values()), threads), strict=True))
    return [
        group._replace(sources=[results.get(id(each), each) for each in group.sources])
        if group.picture.starts_from_files
        else group
        for group in groups
    ]


def loaded(source: object) -> object:
    """Returns the pixels or the encoded file of a deferred source, and any other source unchanged."""
    return source.load() if type(source) is Deferred else source


def decoded_by_pil(file: Encoded) -> Pixels:
    return images.decode(file.data, file.name, images.Reading())
