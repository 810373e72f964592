"""Reads a stream's packets and decodes them, passing over damage as the ffmpeg command does."""

import contextlib
from collections.abc import Iterable, Iterator

import av
import numpy as np
from av.video.stream import VideoStream

from .container import container_of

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


def packets_of(stream: VideoStream) -> Iterator[av.Packet]:
    """The stream ends where its container cannot be read further."""
    # PyAV 17 raises IndexError at the end of a file in which a new stream has appeared.
    with contextlib.suppress(av.InvalidDataError, IndexError):
        yield from (packet for packet in container_of(stream).demux(stream) if packet.size)


def row_of(packet: av.Packet) -> tuple[float, int, int, int, bool, bool]:
    """The packet as a row of `PACKET`."""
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
    """The frames as they are shown. A packet that the decoder refuses is passed over, unless `strict`."""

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
