"""Which frames a video has, and which packets hold them. A header's count of frames is never believed."""

import collections
import contextlib
import itertools
import os
import threading
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import av
import cachetools
import numpy as np
import xxhash
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from ..encoded import Name, failure, is_too_large, too_large
from .container import Source, is_mp4_or_matroska, open_stream
from .headers import HeaderCheck
from .nal import Irregular
from .packets import PACKET, decoded, numbered, packets_of, row_of
from .pixels import Orientation, checksum_of, orientation_of
from .times import clock_error_of, times_of

_KEPT_BYTES, _BYTES_PER_ENTRY = 2**28, 1500
_FRAME = np.dtype([("packet", "i4"), ("height", "i4"), ("width", "i4"), ("checksum", "u8")])
_KEY = np.dtype([("frame", "i4"), ("packet", "i4"), ("time", "f8"), ("position", "i8"), ("size", "i4")])


class Index(NamedTuple):
    """What is needed to choose a video's frames and to seek to them."""

    version: Hashable  # of the file
    stream: int  # which of the file's streams is the video
    packets: np.ndarray  # for each frame as shown, the number of its packet in the file
    times: np.ndarray  # in seconds from the first frame
    clock_error: float  # by how many seconds the container may have rounded them
    checksums: np.ndarray | None  # of the frames, unless the stream is regular and was not decoded
    keys: np.ndarray  # where decoding can start: first the file's start, and then the later key frames
    sizes: np.ndarray  # rows of (frame, upright height, upright width): the first, and each change
    orientation: Orientation
    reorder_depth: int  # how many frames the decoder must hold back

    def size_at(self, frame: int) -> tuple[int, int]:
        _, height, width = self.sizes[np.searchsorted(self.sizes[:, 0], frame, side="right") - 1].tolist()
        return height, width

    def largest_size(self) -> tuple[int, int]:
        _, height, width = max(self.sizes.tolist(), key=lambda row: row[1] * row[2])
        return height, width


def _bytes_of(index: Index) -> int:
    return _BYTES_PER_ENTRY + sum(field.nbytes for field in index if isinstance(field, np.ndarray))


_kept: "cachetools.LRUCache[Hashable, Index]" = cachetools.LRUCache(_KEPT_BYTES, _bytes_of)
_lock = threading.Lock()


def version_of(source: Source) -> Hashable:
    """Returns a cache key that changes whenever the file does."""
    if isinstance(source, bytes):
        return xxhash.xxh3_128_digest(source)
    status = os.stat(source)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def index_of(source: Source, name: Name) -> Index:
    """Returns the video's index, from an LRU cache if it was built before."""
    version = version_of(source)
    with _lock:
        index = _kept.get(version)
    if index is None:
        index = _from_headers(source, name, version) or _from_decoding(source, name, version)
        with _lock:
            if _bytes_of(index) <= _KEPT_BYTES:
                _kept[version] = index
    if is_too_large(*index.largest_size()):
        raise too_large(name)
    return index


def _from_headers(source: Source, name: Name, version: Hashable) -> Index | None:
    """Indexes a regular stream from its packets' headers and its first frame. Returns None for any other."""
    with open_stream(source, name, probes=False) as stream, contextlib.suppress(Irregular, av.FFmpegError):
        if not is_mp4_or_matroska(stream):
            return None
        check, rows = HeaderCheck(stream), []

        def checked() -> Iterator[av.Packet]:
            for packet in packets_of(stream):
                rows.append(row_of(packet))
                yield packet
                check.add(packet)

        packets = checked()
        if (first := next(decoded(stream, packets, strict=True), None)) is None:
            return None
        collections.deque(packets, 0)
        table = np.array(rows, PACKET)
        order = table["time"].argsort()
        shown = order[~table["is_hidden"][order]]
        are_distinct = (np.diff(table["time"][order]) > 0).all() and np.diff(np.sort(table["position"])).all()
        if not (are_distinct and table["is_key"][0] and table["time"][shown[:1]].tolist() == [first.pts]):
            return None
        depth, expected_depth = int((order - np.arange(len(order))).max()), stream.codec_context.reorder_depth
        check.confirm_order(order, depth)
        # A plain decoding drops frames that are reordered further than it expects.
        if depth > expected_depth and depth > _probed_depth(source, name, stream.index):
            return None
        frames = np.zeros(len(shown), _FRAME)
        frames["packet"], frames["height"], frames["width"] = shown, first.height, first.width
        index = _assemble(version, stream, table, frames, orientation_of(first))
        return index._replace(checksums=None, reorder_depth=max(depth, expected_depth))
    return None


def _probed_depth(source: Source, name: Name, stream_index: int) -> int:
    """Returns the reorder depth that a plain decoding starts with."""
    with open_stream(source, name, stream_index, probes=True) as stream:
        return stream.codec_context.reorder_depth


def _from_decoding(source: Source, name: Name, version: Hashable) -> Index:
    """Indexes any stream by decoding all of it, and records each frame's checksum."""
    with open_stream(source, name, probes=True) as stream:
        rows, converter = [], VideoReformatter()

        def recorded() -> Iterator[av.Packet]:
            for packet in packets_of(stream):
                rows.append(row_of(packet))
                yield packet

        plain = decoded(stream, numbered(recorded()))
        if (first := next(plain, None)) is None:
            raise failure(name, "it has no frames that can be decoded")
        orientation = orientation_of(first)
        described = (
            (len(rows) - 1 if x.pts is None else x.pts, x.height, x.width, checksum_of(x, converter))
            for x in itertools.chain([first], plain)
        )
        frames = np.fromiter(described, _FRAME)
        return _assemble(version, stream, np.array(rows, PACKET), frames, orientation)


def _assemble(
    version: Hashable, stream: VideoStream, table: np.ndarray, frames: np.ndarray, orientation: Orientation
) -> Index:
    """Builds the index from a `PACKET` row for each packet and a `_FRAME` row for each displayed frame."""
    shown = frames["packet"].clip(0, len(table) - 1)
    # A packet that starts within another's block of bytes has no position, and is reached from that one's.
    is_placed = table["position"] >= 0
    table["position"] = table["position"][np.maximum.accumulate(np.arange(len(table)) * is_placed)]
    is_start = (table["is_key"] & (table["position"] >= 0))[shown]
    is_start[0] = True
    keys = np.zeros(is_start.sum(), _KEY)
    keys["frame"], keys["packet"][1:] = np.flatnonzero(is_start), shown[is_start][1:]
    for field in ("time", "position", "size"):
        keys[field] = table[field][keys["packet"]]
    sides = [frames["height"], frames["width"]][:: -1 if orientation.transposes else 1]
    sizes = np.column_stack([np.arange(len(frames)), *sides])
    sizes = sizes[np.diff(sizes[:, 1:], axis=0, prepend=0).any(axis=1)]
    times, depth = times_of(stream, table, shown), stream.codec_context.reorder_depth
    error, checksums = clock_error_of(stream, times), frames["checksum"].copy()
    return Index(version, stream.index, shown, times, error, checksums, keys, sizes, orientation, depth)
