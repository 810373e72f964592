"""Which frames a video has, and which packets hold them. A header's count of frames is never believed."""

import os
import threading
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import av
import cachetools
import numpy as np
import xxhash
from av.video.stream import VideoStream

from ..encoded import Name, failure, is_too_large, too_large
from .container import Source, container_of, opened

_KEPT_BYTES, _BYTES_PER_ENTRY = 2**28, 1500
# In these, each packet is one frame, with the time at which it is shown.
_TIMED_FORMATS, _PLAIN_CODECS = ("mov", "matroska"), ("h264", "hevc", "vp9", "av1", "mjpeg", "prores")
_PACKET = np.dtype([("time", "i8"), ("place", "i8"), ("is_key", "?"), ("is_hidden", "?"), ("is_timed", "?")])
_KEY = np.dtype([("frame", "i4"), ("time", "i8"), ("place", "i8")])


class Orientation(NamedTuple):
    """What makes a frame upright: first the transposition, and then the steps along its rows and columns."""

    transposes: bool = False
    row_step: int = 1
    column_step: int = 1


class Index(NamedTuple):
    version: Hashable  # of the file
    packets: np.ndarray  # for each frame as shown, the number of its packet in the file
    times: np.ndarray  # in seconds from the first frame
    keys: np.ndarray  # the frames from which decoding can start, with their packets' times and places
    size: tuple[int, int]  # upright
    orientation: Orientation


def _bytes_of(index: Index) -> int:
    return _BYTES_PER_ENTRY + index.packets.nbytes + index.times.nbytes + index.keys.nbytes


_kept: "cachetools.LRUCache[Hashable, Index]" = cachetools.LRUCache(_KEPT_BYTES, _bytes_of)
_lock = threading.Lock()


def version_of(source: Source) -> Hashable:
    if isinstance(source, bytes):
        return xxhash.xxh3_128_digest(source)
    status = os.stat(source)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def index_of(source: Source, name: Name) -> Index:
    version = version_of(source)
    with _lock:
        index = _kept.get(version)
    if index is None:
        index = _build(source, name, version)
        with _lock:
            if _bytes_of(index) <= _KEPT_BYTES:
                _kept[version] = index
    if is_too_large(*index.size):
        raise too_large(name)
    return index


def packets_of(stream: VideoStream) -> Iterator[av.Packet]:
    return (packet for packet in container_of(stream).demux(stream) if packet.size)


def all_frames(stream: VideoStream) -> Iterator[av.VideoFrame]:
    """A plain decoding from start to end. Each frame's `pts` is the number of its packet."""
    for number, packet in enumerate(packets_of(stream)):
        packet.pts = number
        yield from stream.codec_context.decode(packet)
    yield from stream.codec_context.decode(None)


def _build(source: Source, name: Name, version: Hashable) -> Index:
    with opened(source, name) as stream:
        table = np.fromiter(map(_described, packets_of(stream)), _PACKET)
    with opened(source, name) as stream:
        frames, tick = all_frames(stream), float(stream.time_base or 0)
        if (first := next(frames, None)) is None:
            raise failure(name, "it has no frames")
        shown = np.flatnonzero(~table["is_hidden"])
        shown = shown[table["time"][shown].argsort()]
        if not (_are_times_true(stream, table) and len(shown) and shown[0] == first.pts):
            shown = np.array([first.pts or 0, *(frame.pts or 0 for frame in frames)])
        orientation = _orientation_of(first)
        size = (first.width, first.height) if orientation.transposes else (first.height, first.width)
    own, is_traceable = table[shown], len(np.unique(shown)) == len(shown)
    starts = np.flatnonzero(own["is_key"] & (own["place"] >= 0) & is_traceable)
    keys = np.array(list(zip(starts, own["time"][starts], own["place"][starts], strict=True)), _KEY)
    times = np.sort(own["time"])
    return Index(version, shown.astype(np.int32), (times - times[0]) * tick, keys, size, orientation)


def _described(packet: av.Packet) -> tuple[int, int, bool, bool, bool]:
    time = packet.pts if packet.pts is not None else packet.dts or 0
    place = -1 if packet.pos is None else packet.pos
    return time, place, packet.is_keyframe, packet.is_discard, packet.pts is not None


def _are_times_true(stream: VideoStream, table: np.ndarray) -> bool:
    """Whether the packets' times tell the frames and their order. If not, only decoding all of them does."""
    codec, times = stream.codec_context, table["time"]
    # A stream that has lost its times on the way into this container has them in the order of its packets.
    is_in_file_order = bool((np.diff(times) > 0).all())
    return (
        container_of(stream).format.name.startswith(_TIMED_FORMATS)
        and codec.codec.canonical_name in _PLAIN_CODECS
        and bool(table["is_timed"].all() and table["is_key"][0])
        and len(np.unique(times)) == len(times)
        and not (codec.has_b_frames and is_in_file_order)
    )


def _orientation_of(frame: av.VideoFrame) -> Orientation:
    """The display matrix sends the point (x, y) to (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transposes = abs(b) > abs(a)
    down, right = (b, c) if transposes else (d, a)
    return Orientation(transposes, -1 if down < 0 else 1, -1 if right < 0 else 1)
