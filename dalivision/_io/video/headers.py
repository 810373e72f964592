"""Tells from the packets' headers, without decoding, whether a stream is regular.

In a regular stream each packet is one frame, and each key frame gives the decoder the same settings.
"""

import math
import re
from collections.abc import Callable, Iterator

import av
from av.bitstream import BitStreamFilterContext
from av.video.stream import VideoStream

_X264_VERSION = re.compile(rb"x264 - core (\d+)")
# These filters parse each frame's header, and fail on one that is damaged.
_PARSERS = {
    "h264": "filter_units=discard=all",
    "hevc": "filter_units=discard=all",
    "vp9": "vp9_metadata",
    "av1": "av1_frame_split",
}


class _Irregular(Exception):
    pass


class HeaderCheck:
    """Takes a stream's packets in turn."""

    def __init__(self, stream: VideoStream) -> None:
        self._codec = stream.codec_context.codec.canonical_name
        self._extradata = stream.codec_context.extradata or b""
        self._first_settings: bytes | None = None
        self._latest_time, self._is_shown_last = -math.inf, True
        readers: dict[str, Callable[[memoryview], bytes]] = {
            "h264": self._h264_settings,
            "hevc": self._hevc_settings,
            "vp9": _vp9_settings,
            "av1": _av1_settings,
            "mjpeg": _jpeg_settings,
            "prores": _prores_settings,
        }
        self._settings_in = readers.get(self._codec)
        try:
            parser = _PARSERS.get(self._codec, "null")
            self._parser = BitStreamFilterContext(parser, stream)
        except av.FFmpegError:
            self._settings_in = None

    def passes(self, packet: av.Packet) -> bool:
        """Whether the stream is still regular with this packet, which is used up."""
        if self._settings_in is None or packet.pts is None:
            return False
        if packet.is_corrupt or packet.has_sidedata("new_extradata"):
            return False
        self._is_shown_last = packet.pts > self._latest_time
        self._latest_time, is_key = max(self._latest_time, packet.pts), packet.is_keyframe
        try:
            settings = self._settings_in(memoryview(packet))
            self._parser.filter(packet)
        except (_Irregular, IndexError, av.FFmpegError):
            return False
        if self._first_settings is None:
            self._first_settings = settings
        return settings == self._first_settings or not (settings or is_key)

    def _h264_settings(self, data: memoryview) -> bytes:
        """The parameter sets that are not in the file's header."""
        settings, first_slices = b"", 0
        for unit in _nal_units(data, (self._extradata[4] & 3) + 1):
            kind = unit[0] & 31
            if kind in (1, 5) and unit[1] & 128:
                first_slices += 1
                is_b_frame = unit[1] >> 4 == 0b1010 or unit[1] >> 2 == 0b100111
                if is_b_frame and self._is_shown_last:  # its time is that of decoding, not of showing
                    raise _Irregular
            elif kind in (7, 8) and bytes(unit) not in self._extradata:
                settings += unit
            elif kind == 6 and self._extradata[1] == 244:
                # In 4:4:4, the decoder makes up for a fault of x264 before version 151.
                settings += b"".join(each for each in _X264_VERSION.findall(unit) if int(each) < 151)
        if not first_slices:
            raise _Irregular
        return settings

    def _hevc_settings(self, data: memoryview) -> bytes:
        """The parameter sets that are not in the file's header."""
        settings, first_slices = b"", 0
        for unit in _nal_units(data, (self._extradata[21] & 3) + 1):
            kind = unit[0] >> 1
            if kind in (16, 17, 18, 36, 37):  # these mark a splice, at which the decoder drops frames
                raise _Irregular
            if kind < 22:
                first_slices += unit[2] >> 7
            elif kind in (32, 33, 34) and bytes(unit) not in self._extradata:
                settings += unit
        if not first_slices:
            raise _Irregular
        return settings


def _nal_units(data: memoryview, length_bytes: int) -> Iterator[memoryview]:
    while data:
        end = length_bytes + int.from_bytes(data[:length_bytes], "big")
        if end > len(data):
            raise _Irregular
        yield data[length_bytes:end]
        data = data[end:]


def _vp9_settings(data: memoryview) -> bytes:
    """A key frame starts with its colour space and size."""
    flags = data[0] << (data[0] >> 4 == 0b1011)  # profile 3 has one more bit before them
    is_repeat, is_inter, is_shown, is_superframe = flags & 8, flags & 4, flags & 2, data[-1] >> 5 == 0b110
    if not (is_repeat or is_shown or is_superframe):
        raise _Irregular
    return b"" if is_repeat or is_inter else bytes(data[1:9])


def _av1_settings(data: memoryview) -> bytes:
    """The sequence header, which may follow a temporal delimiter."""
    data = data[2:] if data[0] >> 3 == 2 else data
    return bytes(data[: 2 + data[1]]) if data[0] >> 3 == 1 else b""


def _jpeg_settings(data: memoryview) -> bytes:
    """The frame's header, and which tables it has. The decoder keeps a table that a later frame leaves out."""
    segments, start = {}, 2
    while data[start] == 0xFF and (marker := data[start + 1]) != 0xDA:
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4], "big")
        segments[marker], start = data[start:end], end
    if data[:2] != b"\xff\xd8" or data[start] != 0xFF or 0xC0 not in segments:
        raise _Irregular
    return bytes(segments[0xC0]) + bytes([0xC4 in segments, 0xDB in segments])


def _prores_settings(data: memoryview) -> bytes:
    """The frame's signature, the length and version of its header, and its size."""
    return bytes(data[4:12]) + bytes(data[16:20])
