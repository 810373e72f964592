"""Tells from the packets' headers, without decoding, whether a stream is regular.

In a regular stream each packet is one frame, none is lost, their times give the order in which they are
shown, and each key frame gives the decoder the same settings.
"""

from collections.abc import Callable

import av
import numpy as np
from av.bitstream import BitStreamFilterContext
from av.video.stream import VideoStream

from .nal import H264Reader, Header, HevcReader, Irregular

Reader = Callable[[memoryview], Header]


class HeaderCheck:
    """Checks a stream's packets one by one, and raises `Irregular` at the first sign of irregularity."""

    def __init__(self, stream: VideoStream) -> None:
        codec = stream.codec_context
        try:
            reader_for, validator = _CODECS[codec.codec.canonical_name]
            self._read = reader_for(codec.extradata or b"")
        except LookupError:
            raise Irregular from None
        self._validator = BitStreamFilterContext(validator, stream)
        self._headers: list[Header] = []

    def add(self, packet: av.Packet) -> None:
        """Checks the next packet, which cannot be used afterwards."""
        if packet.is_corrupt or (packet.is_keyframe and packet.has_sidedata("new_extradata")):
            raise Irregular
        try:
            header = self._read(memoryview(packet))
        except IndexError:
            raise Irregular from None
        self._headers.append(header)
        if (header.settings or packet.is_keyframe) and header.settings != self._headers[0].settings:
            raise Irregular
        self._validator.filter(packet)

    def confirm_order(self, order: np.ndarray, depth: int) -> None:
        """Raises `Irregular` unless the picture order counts rise evenly with the packets in this order."""
        if self._headers[0].order_count is None:  # the codec does not reorder its packets
            if depth:
                raise Irregular
            return
        _, counts, idr_flags = zip(*self._headers, strict=True)
        restarts = np.diff(np.cumsum(idr_flags)[order])
        steps = (np.diff(np.array(counts)[order]) % 1)[restarts == 0]
        # A file that was cut without encoding lacks some B-frames among its last frames.
        uneven = np.unique(steps[: max(len(steps) - depth, 0)]).size > 1
        if uneven or (restarts < 0).any() or not ((steps > 0) & (steps <= 0.5)).all():
            raise Irregular


def _read_vp9(data: memoryview) -> Header:
    """Parses a VP9 packet. The settings are a key frame's colour space and size."""
    flags = data[0] << (data[0] >> 4 == 0b1011)  # profile 3 has one more bit before them
    is_repeat, is_inter, is_shown, is_superframe = flags & 8, flags & 4, flags & 2, data[-1] >> 5 == 0b110
    is_one_frame = is_superframe or (len(data) <= 2 if is_repeat else is_shown)
    if data[0] >> 6 != 0b10 or not is_one_frame:
        raise Irregular
    return Header(b"" if is_repeat or is_inter else bytes(data[1:9]))


def _read_av1(data: memoryview) -> Header:
    """Parses an AV1 packet. The settings are the sequence header, which may follow a temporal delimiter."""
    data = data[2:] if data[0] >> 3 == 2 else data
    if data[0] >> 3 not in (1, 3, 5, 6):  # a sequence header, a frame header, metadata or a frame
        raise Irregular
    return Header(bytes(data[: 2 + data[1]]) if data[0] >> 3 == 1 else b"")


def _read_jpeg(data: memoryview) -> Header:
    """Parses a JPEG frame. The settings are its size and which tables it has: old tables persist."""
    segments, start = {}, 2
    while data[start] == 0xFF and (marker := data[start + 1]) != 0xDA:
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4], "big")
        segments[marker], start = data[start:end], end
    if data[:2] != b"\xff\xd8" or data[start] != 0xFF or 0xC0 not in segments:
        raise Irregular
    return Header(bytes(segments[0xC0]) + bytes([0xC4 in segments, 0xDB in segments]))


def _read_prores(data: memoryview) -> Header:
    """Parses a ProRes frame. The settings are its signature, header's length and version, and the size."""
    return Header(bytes(data[4:12]) + bytes(data[16:20]))


# For each codec: what makes its reader from the file's header, and a filter that fails on a damaged packet.
_CODECS: dict[str, tuple[Callable[[bytes], Reader], str]] = {
    "h264": (H264Reader, "filter_units=discard=all"),
    "hevc": (HevcReader, "filter_units=discard=all"),
    "vp9": (lambda _: _read_vp9, "vp9_metadata"),
    "av1": (lambda _: _read_av1, "av1_frame_split"),
    "mjpeg": (lambda _: _read_jpeg, "null"),
    "prores": (lambda _: _read_prores, "null"),
}
