"""Lowers groups to launches that hold offsets in place of addresses, so that another process can run them."""

import ctypes
import os
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from .._base.options import Settings
from .._io import cache
from .._io.encoded import Deferred
from .._io.frames import CPU
from .._ir.picture import Picture
from .._ir.steps import GATHER_BY_SIZE, Jpeg
from .backend import Group
from .block import ALIGNMENT, Block
from .cpu import running
from .loading import has_locator, is_long_clip, loaded, map_sources, portions, sources_of
from .program.launch import Launch, lower, part_of
from .program.sources import Window
from .render import group_of, with_outputs, write
from .waves import waves

# A job's addresses count from the start of a region. Regions from FIRST_OUTPUT on are the outputs' storages.
DECODED, BLOCK, INTERMEDIATES, FIRST_OUTPUT = range(4)
Extent = tuple[int, int]  # an address, and a size in bytes


class RecordedLaunch(NamedTuple):
    """A launch whose addresses are offsets into regions.

    Attributes:
        source_regions, output_regions: a region for each job. Locators lie in the block.
        files: for each file that DALI decodes, its place in the block and the other fields of its `Encoded`.
        file_jobs, file_numbers, windows: the jobs that read those files, which file each reads, and where.
        cached_files: a pickle of what is needed to rebuild the cache entries. It is seldom loaded.
    """

    launch: Launch
    source_regions: np.ndarray
    output_regions: np.ndarray
    files: Sequence[tuple[slice, tuple[Any, ...]]] = ()
    file_jobs: Sequence[int] = ()
    file_numbers: Sequence[int] = ()
    windows: Sequence[Window] = ()
    cached_files: bytes = b""


class Portion(NamedTuple):
    """Launches to run in order. The first reads the host's memory, and the others read intermediates."""

    launches: list[RecordedLaunch]
    intermediate_bytes: int


def record(
    groups: Sequence[Group], outputs: Sequence[Extent], block: Block, settings: Settings, threads: int
) -> list[Portion]:
    """Returns the launches that would write the groups, and appends all that they read to the block.

    Args:
        outputs: the storages of the groups' outputs, in the order of their regions.
        settings: those with which the launches will run.
        threads: how many threads may do the work that cannot be recorded.
    """
    here = settings._replace(device=None, threads=threads)
    groups = _compute_unrecordable_segments(groups, here)
    files = sources_of(groups)
    # What is decoded here has to fit in this process's budget.
    planning = here if any(type(each) is Deferred and not has_locator(each) for each in files) else settings
    parts = portions(groups, files, planning, is_for_gpu=planning.device not in (None, CPU))
    return [_record_portion(part, outputs, block, here) for part in parts]


def _compute_unrecordable_segments(groups: Sequence[Group], settings: Settings) -> list[Group]:
    """Computes all but the last segment of pictures with a long clip or a Jpeg step, and returns the rest."""
    result: list[Group] = []
    computed: dict[Picture, Group] = {}
    for group in groups:
        if is_long_clip(group.sources[0]) or _has_jpeg_step(group.picture):
            last = group.picture.split_around(Jpeg)
            if type(last.source) is not Picture:
                last.start_segment()
            earlier = cast(Picture, last.source)
            if earlier not in computed:
                computed[earlier] = with_outputs(group._replace(picture=earlier))
            group = group_of(last.with_source(computed[earlier].outputs[0]))._replace(outputs=group.outputs)
        result.append(group)
    if computed:
        write(list(computed.values()), settings)
    return result


def _has_jpeg_step(picture: Picture) -> bool:
    earlier = picture.source
    return Jpeg in map(type, picture.steps) or (type(earlier) is Picture and _has_jpeg_step(earlier))


def _record_portion(
    groups: Sequence[Group], outputs: Sequence[Extent], block: Block, settings: Settings
) -> Portion:
    intermediates: list[torch.Tensor] = []  # never touched, and kept so that their addresses stay distinct

    def allocate(group: Group) -> Group:
        intermediates.extend((group := with_outputs(group)).outputs)
        return group

    first, *later = waves(groups, allocate)
    if Deferred in map(type, sources_of(first)):
        first = map_sources(_load_unless_cached, first, settings.threads)
    first = [
        each.with_sources_on(CPU) if getattr(each.sources[0], "is_cuda", False) else each for each in first
    ]
    regions = _Regions([(each.data_ptr(), each.nbytes) for each in intermediates], outputs)
    launches = [_record_first_wave(first, regions, block, settings)]
    for wave in later:
        launch = lower(map(part_of, wave)).copy()
        source_regions = regions.make_relative(launch.jobs["address"])
        launches.append(RecordedLaunch(launch, source_regions, regions.make_relative(launch.jobs["output"])))
    return Portion(launches, regions.intermediate_bytes)


class _Regions:
    """Maps addresses in a portion's intermediates and outputs to regions. The intermediates share one."""

    def __init__(self, intermediates: Sequence[Extent], outputs: Sequence[Extent]) -> None:
        starts, sizes = np.array([*intermediates, *outputs]).T
        count, order = len(intermediates), starts.argsort()
        offsets, self.intermediate_bytes = _lay_out(sizes[:count])
        numbers = np.concatenate([np.full(count, INTERMEDIATES), FIRST_OUTPUT + np.arange(len(outputs))])
        self._starts, self._numbers = starts[order], numbers[order]
        self._origins = (starts - np.pad(offsets, (0, len(outputs))))[order]

    def make_relative(self, addresses: np.ndarray) -> np.ndarray:
        """Turns addresses into offsets, in place, and returns their regions."""
        found = self._starts.searchsorted(addresses, "right") - 1
        addresses -= self._origins[found]
        return self._numbers[found]


def _lay_out(sizes: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns aligned offsets for buffers of these sizes, end to end, and the total size."""
    padded = (sizes + ALIGNMENT - 1) & -ALIGNMENT
    return padded.cumsum() - padded, int(padded.sum())


def _load_unless_cached(source: object) -> object:
    """Returns a source that a launch can read. A cache miss is decoded here, which writes its entry."""
    if has_locator(source) and _has_entry(source):
        return source
    pixels = loaded(source)
    return source if has_locator(source) and _has_entry(source) else pixels


def _has_entry(file: Deferred) -> bool:
    """Returns whether the file's cache entry exists with the right size. Its rows are checked when read."""
    try:
        size = os.lstat(cast(bytes, file.locator)[cache.LOCATOR.size : -1]).st_size
    except OSError:
        return False
    return size == cache.HEADER.size + file.shape[1] * cache.row_size(file.shape, file.dtype)


def _record_first_wave(
    groups: Sequence[Group], regions: _Regions, block: Block, settings: Settings
) -> RecordedLaunch:
    """Lowers groups that read the original sources, and appends those to the block."""
    original = lower(map(part_of, groups))
    launch = original.copy()
    jobs = launch.jobs
    is_in_memory = jobs["locator"] == 0
    is_in_memory[list(original.files)] = False
    if is_in_memory.any():
        jobs[is_in_memory] = _append_pixels(jobs[is_in_memory], block, original, settings)
    distinct = {id(file): file for file, _ in original.files.values()}
    numbers = {key: number for number, key in enumerate(distinct)}
    return RecordedLaunch(
        launch,
        np.where(is_in_memory, BLOCK, DECODED),
        regions.make_relative(jobs["output"]),
        [(block.append(file.data), file[1:]) for file in distinct.values()],
        list(original.files),
        [numbers[id(file)] for file, _ in original.files.values()],
        [window for _, window in original.files.values()],
        _append_cached_files(groups, jobs, block) if launch.reads_cache else b"",
    )


def _append_cached_files(groups: Sequence[Group], jobs: np.ndarray, block: Block) -> bytes:
    """Appends the locators of cached files, and points the jobs at them. Returns `cached_files`.

    The files' contents go along, unread unless an entry turns out to be damaged.
    """
    sources = [each for group in groups for each in group.sources for _ in range(group.picture.frame_count)]
    readers: dict[int, list[int]] = {}
    for index in jobs["locator"].nonzero()[0].tolist():
        readers.setdefault(id(sources[index]), []).append(index)
    locators, entries = jobs["locator"], []
    for indices in readers.values():
        file = sources[indices[0]]
        contents, name, reading = file.decode.args
        place = block.append(contents)  # first, since a locator at offset 0 would mean none
        locators[indices] = block.append(file.locator).start
        entries.append((indices, place, name, reading._replace(owner=None), file.shape, file.dtype))
    return pickle.dumps(entries)


def _append_pixels(jobs: np.ndarray, block: Block, keep_alive: object, settings: Settings) -> np.ndarray:
    """Appends the windows that the jobs read, and returns the jobs with offsets into the block.

    Windows are gathered into planes, except where they overlap so much that their source is smaller.
    """
    counts, strides = ("channels", "height", "width"), ("channel_stride", "row_stride", "pixel_stride")
    reaches = sum((jobs[count] - 1) * jobs[stride] for count, stride in zip(counts, strides, strict=True))
    sizes = jobs["channels"] * jobs["height"] * jobs["width"] * jobs["itemsize"]
    order = jobs["address"].argsort()
    starts = jobs["address"][order]
    ends = np.maximum.accumulate((jobs["address"] + reaches + jobs["itemsize"])[order])
    firsts = np.flatnonzero(np.r_[True, starts[1:] >= ends[:-1]])  # of each run of overlapping windows
    lasts = np.r_[firsts[1:], len(jobs)] - 1
    is_sent_whole = ends[lasts] - starts[firsts] < np.add.reduceat(sizes[order], firsts)
    is_gathered = np.ones(len(jobs), bool)
    for first, last in zip(firsts[is_sent_whole].tolist(), lasts[is_sent_whole].tolist(), strict=True):
        start, members = int(starts[first]), order[first : last + 1]
        place = block.append(ctypes.string_at(start, int(ends[last]) - start))
        jobs["address"][members] += place.start - start
        is_gathered[members] = False
    if is_gathered.any():
        jobs[is_gathered] = _append_gathered(jobs[is_gathered], block, keep_alive, settings)
    return jobs


def _append_gathered(jobs: np.ndarray, block: Block, keep_alive: object, settings: Settings) -> np.ndarray:
    """Appends a planar copy of each job's window, and returns the jobs with offsets into the block."""
    copies, launch = jobs.copy(), Launch()
    copies["length"] = copies["is_interleaved"] = 0
    jobs["pixel_stride"] = jobs["itemsize"]
    jobs["row_stride"] = jobs["itemsize"] * jobs["width"]
    jobs["channel_stride"] = copies["output_channel_stride"] = jobs["row_stride"] * jobs["height"]
    copies["output_size"] = jobs["channel_stride"] * jobs["channels"]
    offsets, launch.size = _lay_out(copies["output_size"])
    pixels = np.empty(launch.size, np.uint8)
    copies["output"], jobs["address"] = offsets + pixels.ctypes.data, offsets + block.append(pixels).start
    launch.words, launch.address, launch.job_count = copies.view(np.float64), copies.ctypes.data, len(copies)
    launch.kernels = {GATHER_BY_SIZE[size] for size in set(jobs["itemsize"].tolist())}
    launch.keep_alive = [keep_alive, pixels]
    running.run(launch, settings)
    return jobs
