"""Decodes chosen frames of a video, to the bits that a plain decoding from start to end would give.

A frame that follows a seek is trusted only on proof. Without proof it is decoded from the file's start.

- If the file was decoded to index it, the proof is that the frame has the checksum that it had then.
- If not, its headers have shown that every key frame gives the decoder the same settings. The proof is then
  that decoding began at the key frame's own packet, that the decoder took it for a key frame, and that the
  frames from there to the last one that this frame may refer to came out in order and without an error.
"""

import collections
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from ..encoded import Name, failure
from .container import Source, open_stream
from .index import Index, version_of
from .packets import container_of, decoded, numbered, packets_of
from .pixels import checksum_of, upright_pixels

NumberedFrames = Iterator[tuple[int, av.VideoFrame]]
# These have no table to seek by, so a search by time is slow, and fails where the clock restarts.
_SOUGHT_BY_BYTE = ("mpegts", "mpeg", "flv", "ivf", "h264", "hevc", "m4v", "mpegvideo")
_LONGEST_REORDERING = 64  # frames from a B-frame to the last one that it may refer to


class _NoProof(Exception):
    """The frames after a seek might not be those of a plain decoding."""


def read_clip(
    source: Source, name: Name, index: Index, chosen: Sequence[int], rows: Sequence[int]
) -> Iterator[np.ndarray]:
    """Yields the frames `chosen[row]` for each of the rising `rows`, scaled to the size of `chosen[0]`."""
    repeats = collections.Counter(chosen[row] for row in rows)
    for number, pixels in read_frames(source, name, index, repeats, index.size_at(chosen[0])):
        yield from itertools.repeat(pixels, repeats[number])


def read_frames(
    source: Source, name: Name, index: Index, chosen: Iterable[int], size: tuple[int, int]
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields (frame number, upright uint8 pixels as (H, W, 3)), and holds only a few frames at a time.

    Each chosen number comes once, in rising order, and its pixels are final. An array may have any strides,
    and must not be written to. The file is open until the generator ends or is closed.
    """
    if isinstance(source, str) and version_of(source) != index.version:
        raise failure(name, "it has changed since it was opened")
    wanted = sorted(set(chosen))
    converter, done = VideoReformatter(), 0
    with (
        open_stream(source, name, index.stream, probes=False) as stream,
        contextlib.suppress(_NoProof, av.FFmpegError),
    ):
        for number, frame in _by_seeking(stream, index, wanted):
            yield number, upright_pixels(frame, size, index.orientation, converter)
            done += 1
    if done == len(wanted):
        return
    with open_stream(source, name, index.stream, probes=True) as stream:
        for number, frame in _from_the_start(stream, wanted[done:]):
            yield number, upright_pixels(frame, size, index.orientation, converter)
            done += 1
    if done < len(wanted):
        raise failure(name, "it is damaged, and has fewer frames than its index lists")


def _from_the_start(stream: VideoStream, wanted: list[int]) -> NumberedFrames:
    """Yields the wanted frames by decoding the stream from its start."""
    frames, numbers = itertools.islice(decoded(stream, packets_of(stream)), wanted[-1] + 1), set(wanted)
    return (pair for pair in enumerate(frames) if pair[0] in numbers)


def _by_seeking(stream: VideoStream, index: Index, wanted: list[int]) -> NumberedFrames:
    """Yields the wanted frames by seeking, and raises `_NoProof` at the first that cannot be verified."""
    is_regular = index.checksums is None
    runs = _runs(index, wanted)
    if runs[0][0] > 0 and not is_regular and _learns_from_first_packet(stream):
        collections.deque(decoded(stream, itertools.islice(packets_of(stream), 1)), 0)
    for key, numbers in runs:
        packets = _packets_from(stream, index, key)
        stream.codec_context.reorder_depth = index.reorder_depth
        first, needed = int(index.keys["packet"][key]), set(index.packets[numbers].tolist())
        frames = decoded(stream, _up_to_last_needed(stream, packets, first, needed), strict=is_regular)
        due = collections.deque(numbers)
        if index.checksums is None:
            yield from _proven_by_order(frames, index, key, due)
        else:
            yield from _proven_by_checksum((x for x in frames if x.pts in needed), index.checksums, due)
        if due:
            raise _NoProof


def _runs(index: Index, wanted: list[int]) -> list[tuple[int, list[int]]]:
    """Groups the wanted frames by the key frame to seek to. A seek that would skip nothing is left out.

    A frame comes from the last key frame that is shown before it, which may not be the last stored.
    """
    keys = np.searchsorted(index.keys["frame"], wanted, side="right") - 1
    starts, packets = index.keys["packet"][keys].tolist(), index.packets[wanted].tolist()
    runs: list[tuple[int, list[int]]] = []
    reached = -math.inf
    for number, key, start, packet in zip(wanted, keys.tolist(), starts, packets, strict=True):
        if start > reached + 1:
            runs.append((key, []))
        runs[-1][1].append(number)
        reached = max(reached, start, packet)
    return runs


def _packets_from(stream: VideoStream, index: Index, key: int) -> Iterator[av.Packet]:
    """Seeks to a key frame, and returns the packets from there on.

    A seek may land on an earlier key frame, or on the next, so its packet is identified by position and size.
    """
    if key == 0:  # which only the first run can have, so nothing has been read yet
        return packets_of(stream)
    container = container_of(stream)
    position, size = index.keys[["position", "size"]][key].item()
    by_byte = container.format.name in _SOUGHT_BY_BYTE
    targets = index.keys["position" if by_byte else "time"][max(key - 3, 0) : key + 1][::-1]
    for target in targets[~np.isnan(targets)].tolist():
        container.seek(int(target), stream=stream, unsupported_byte_offset=by_byte)
        packets = packets_of(stream)
        for packet in packets:
            if packet.pos in (position, None) and packet.size == size and packet.is_keyframe:
                return itertools.chain([packet], packets)
            if (packet.pos or 0) > position:
                break
    raise _NoProof


def _up_to_last_needed(
    stream: VideoStream, packets: Iterator[av.Packet], first: int, needed: set[int]
) -> Iterator[av.Packet]:
    """Yields numbered packets up to the last needed one, and has the decoder skip unreferenced frames."""
    skips = _can_skip(stream)
    for packet in itertools.islice(numbered(packets, first), max(max(needed) - first, 0) + 1):
        is_optional = skips and packet.pts != first and packet.pts not in needed
        stream.codec_context.skip_frame = "NONREF" if is_optional else "DEFAULT"
        yield packet


def _proven_by_checksum(
    frames: Iterator[av.VideoFrame], checksums: np.ndarray, due: collections.deque[int]
) -> NumberedFrames:
    """Yields each frame that matches the checksum of the next number in `due`, and pops that number."""
    converter = VideoReformatter()
    for frame in frames:
        if due and checksum_of(frame, converter) == int(checksums[due[0]]):
            yield due.popleft(), frame


def _proven_by_order(
    frames: Iterator[av.VideoFrame], index: Index, key: int, due: collections.deque[int]
) -> NumberedFrames:
    """Yields the frames whose numbers are in `due`, popping each, and raises `_NoProof` if one is misplaced.

    A B-frame is held back until the frames that it refers to have been decoded without an error.
    """
    start = int(index.keys["frame"][key])
    packets = index.packets[start : due[-1] + _LONGEST_REORDERING].tolist()
    numbers: dict[int | None, int] = {packet: number for number, packet in enumerate(packets, start)}
    waiting: collections.deque[tuple[int, int, av.VideoFrame]] = collections.deque()
    previous = None
    for frame in frames:
        if (number := numbers.get(frame.pts)) is None:  # it is shown before the key frame
            continue
        is_next = (
            number > previous if previous is not None else number == start and (frame.key_frame or not key)
        )
        if not is_next or frame.is_corrupt:
            raise _NoProof
        previous = number
        if due and number == due[0]:
            later = packets[number - start : number - start + _LONGEST_REORDERING]
            last_reference = max(each for each, packet in enumerate(later, number) if packet <= later[0])
            waiting.append((last_reference, due.popleft(), frame))
        while waiting and waiting[0][0] <= number:
            yield waiting.popleft()[1:]
    yield from (each[1:] for each in waiting)


def _can_skip(stream: VideoStream) -> bool:
    """Returns whether FFmpeg's non-reference frames can be skipped. In HEVC, a higher layer may use them."""
    codec, header = stream.codec_context.name, stream.codec_context.extradata or b""
    return codec == "h264" or (codec == "hevc" and len(header) > 22 and header[0] == header[21] >> 3 & 7 == 1)


def _learns_from_first_packet(stream: VideoStream) -> bool:
    """Returns whether the decoder needs the first packet, which names an encoder whose bugs it corrects."""
    codec = stream.codec_context
    return codec.name == "mpeg4" or (codec.name == "h264" and "4:4:4" in (codec.profile or ""))
