"""Detects a video file that has lost frames at its end, which FFmpeg would take for a shorter video.

A file that is shorter than its container claims may still hold every frame: some writers overstate a size,
and a cut may remove only padding, tags or a seek index. So what counts is which element the file ends in.
"""

import enum
import os
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import av
from av.video.stream import VideoStream

from .packets import container_of

MATROSKA = b"\x1a\x45\xdf\xa3"
FIRST_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"wide", b"skip")
_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_CUES, _TAGS = b"\x1c\x53\xbb\x6b", b"\x12\x54\xc3\x67"  # what follows the last cluster


class Ending(enum.Enum):
    """What the sizes in a container say about its frames."""

    WHOLE = enum.auto()  # also if it states no size
    DOUBTFUL = enum.auto()  # `has_every_packet` can tell
    TRUNCATED = enum.auto()


class _Element(NamedTuple):
    """A chunk of AVI, a box of MP4 or an element of Matroska."""

    kind: bytes
    start: int  # the offset of its contents
    end: int


# Parses the 16 bytes at an offset. It gives None for an element that leaves its size open.
_Parser = Callable[[bytes, int], _Element | None]


def check_ending(file: BinaryIO) -> Ending:
    """Compares the sizes that an AVI, Matroska or MP4 file states with its real size."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(8)
    if head.startswith(b"RIFF"):
        return _check_avi(file, size)
    if head.startswith(MATROSKA):
        return _check_matroska(file, size)
    return _check_mp4(file, size) if head[4:] in FIRST_MP4_BOXES else Ending.WHOLE


def has_every_packet(stream: VideoStream) -> bool:
    """Reads the file, and returns whether its packets reach the frame count or duration in its header."""
    container, count, start, end = container_of(stream), 0, 0.0, 0.0
    try:
        for packet in container.demux():
            if packet.size and packet.stream_index == stream.index:
                count += not packet.is_corrupt
            if packet.pts is not None:
                start = min(start, float(packet.pts * packet.time_base))  # audio may start before 0
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
    except (av.InvalidDataError, IndexError):
        return False
    if container.format.name.startswith("matroska"):  # it states no count, and rounds times to 1 ms
        return container.duration is not None and end - start >= container.duration / av.time_base - 2e-3
    return count == stream.frames > 0


def _check_avi(file: BinaryIO, size: int) -> Ending:
    """Returns whether an AVI file is whole or may be truncated, from its chunk sizes."""
    for riff in _walk(file, _parse_chunk, 0, size):  # a file of over 1 GB has several
        if riff.kind in (b"AVI ", b"AVIX") and riff.end > size:
            chunks = _walk(file, _parse_chunk, riff.start, size)
            if not any(chunk.kind == b"movi" and chunk.end <= size for chunk in chunks):
                return Ending.DOUBTFUL
    return Ending.WHOLE


def _check_matroska(file: BinaryIO, size: int) -> Ending:
    """Returns whether a Matroska file is whole, truncated or doubtful, from its element sizes."""
    segment = next((x for x in _walk(file, _parse_ebml, 0, size) if x.kind == _SEGMENT), None)
    if segment is None or segment.end <= size:
        return Ending.WHOLE
    elements = list(_walk(file, _parse_ebml, segment.start, size))
    clusters = [each for each in elements if each.kind == _CLUSTER]  # they hold the frames
    if not clusters or clusters[-1].end > size:
        return Ending.TRUNCATED
    return Ending.WHOLE if elements[-1].kind in (_CUES, _TAGS) else Ending.DOUBTFUL


def _check_mp4(file: BinaryIO, size: int) -> Ending:
    """Returns whether an MP4 file is whole, truncated or doubtful, from its box sizes."""
    boxes = list(_walk(file, _parse_box, 0, size))
    if not any(box.kind in (b"moov", b"moof", b"mdat") and box.end > size for box in boxes):
        return Ending.WHOLE
    movies = (box for box in boxes if box.kind == b"moov")
    children = (x for movie in movies for x in _walk(file, _parse_box, movie.start, min(movie.end, size)))
    is_fragmented = any(child.kind == b"mvex" for child in children)  # then no header counts the frames
    return Ending.TRUNCATED if is_fragmented else Ending.DOUBTFUL


def _walk(file: BinaryIO, parse: _Parser, start: int, end: int) -> Iterator[_Element]:
    """Yields the consecutive elements that begin between these offsets."""
    while start < end:
        file.seek(start)
        if (element := parse(file.read(16), start)) is None:
            return
        yield element
        start = element.end


def _parse_chunk(head: bytes, offset: int) -> _Element | None:
    """Parses a RIFF chunk's header. A list takes the name of its contents, such as `movi`."""
    length = int.from_bytes(head[4:8], "little")
    if length in (0, 2**32 - 1):
        return None
    kind = head[8:12] if head[:4] in (b"RIFF", b"LIST") else head[:4]
    return _Element(kind, offset + 12, offset + 8 + length + length % 2)


def _parse_box(head: bytes, offset: int) -> _Element | None:
    """Parses an MP4 box's header. A length of 1 means that one of 64 bits follows."""
    is_long = head.startswith(b"\0\0\0\1")
    length = int.from_bytes(head[8:16] if is_long else head[:4], "big")
    return _Element(head[4:8], offset + (16 if is_long else 8), offset + length) if length >= 8 else None


def _parse_ebml(head: bytes, offset: int) -> _Element | None:
    """Parses a Matroska element's ID and length. The leading zero bits of each give its width in bytes."""
    id_width = 9 - int.from_bytes(head[:1], "big").bit_length()
    width = 9 - int.from_bytes(head[id_width : id_width + 1], "big").bit_length()
    unknown = 2 ** (7 * width) - 1
    length = int.from_bytes(head[id_width : id_width + width], "big") & unknown
    if length == unknown or width > 8:
        return None
    start = offset + id_width + width
    return _Element(head[:id_width], start, start + length)
