"""Reads a stream's packets and decodes them, passing over damage as the ffmpeg command does."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import cast

import av
import numpy as np
from av.video.stream import VideoStream

# A time is NaN where the packet has none, and a position -1.
PACKET = np.dtype(
    [
        ("time", "f8"),
        ("duration", "f8"),
        ("position", "i8"),
        ("size", "i4"),
        ("is_key", "?"),
        ("is_hidden", "?"),
    ]
)


def container_of(stream: VideoStream) -> av.container.InputContainer:
    return cast(av.container.InputContainer, stream.container)


def packets_of(*streams: VideoStream) -> Iterator[av.Packet]:
    """Yields the streams' non-empty packets, until their container ends or cannot be read further."""
    # PyAV 17 raises IndexError at the end of a file in which a new stream has appeared.
    with contextlib.suppress(av.InvalidDataError, IndexError):
        yield from (packet for packet in container_of(streams[0]).demux(*streams) if packet.size)


def row_of(packet: av.Packet) -> tuple[float, int, int, int, bool, bool]:
    """Returns the packet as a row of `PACKET`."""
    time = packet.dts if packet.pts is None else packet.pts
    return (
        np.nan if time is None else time,
        packet.duration or 0,
        -1 if packet.pos is None else packet.pos,
        packet.size,
        packet.is_keyframe,
        packet.is_discard,
    )


def numbered(packets: Iterable[av.Packet], first: int = 0) -> Iterator[av.Packet]:
    """Puts each packet's number in its `pts`, which the decoder passes on to the packet's frame."""
    for number, packet in enumerate(packets, first):
        packet.pts = number
        yield packet


def decoded(
    stream: VideoStream, packets: Iterable[av.Packet], strict: bool = False
) -> Iterator[av.VideoFrame]:
    """Yields the frames in display order. A packet that the decoder refuses is skipped, unless `strict`."""

    def frames_of(packet: av.Packet | None) -> list[av.VideoFrame]:
        try:
            return stream.codec_context.decode(packet)
        except av.FFmpegError as error:
            if strict or isinstance(error, MemoryError) or not stream.codec_context.is_open:
                raise
            return []

    for packet in packets:
        yield from frames_of(packet)
    yield from frames_of(None)
