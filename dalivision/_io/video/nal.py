"""Reads the headers of H.264 and HEVC, as MP4 and Matroska store them. The names are the standards'."""

import re
from typing import NamedTuple

_X264_VERSION = re.compile(rb"x264 - core (\d+)")
_SLICE_HEADER_BYTES = 16  # enough to reach the picture order count


class Header(NamedTuple):
    """What a packet says of its frame."""

    settings: bytes = b""  # what it gives the decoder for later frames too, beyond the file's own header
    order_count: float | None = None  # the picture order count, as a share of the value at which it wraps
    is_idr: bool = False  # whether the counts start again here


class Irregular(Exception):
    """The packet is damaged, or is not exactly one frame."""


class _Bits:
    def __init__(self, unit: bytes | memoryview) -> None:
        data = bytes(unit).replace(b"\0\0\3", b"\0\0")
        self._rest, self._width = int.from_bytes(data, "big"), 8 * len(data)

    def take(self, width: int) -> int:
        """Reads the next `width` bits as an unsigned int."""
        self._width -= width
        if self._width < 0:
            raise Irregular
        value = self._rest >> self._width
        self._rest ^= value << self._width
        return value

    def golomb(self, times: int = 1) -> int:
        """Reads `times` Exp-Golomb numbers, and returns the last."""
        rest, width = self._rest, self._width
        for _ in range(times):
            width = 2 * rest.bit_length() - width - 1
            if width < 0:
                raise Irregular
            value = rest >> width
            rest ^= value << width
        self._rest, self._width = rest, width
        return value - 1


def _first_unit(data: memoryview, length_bytes: int) -> memoryview:
    end = length_bytes + int.from_bytes(data[:length_bytes], "big")
    if end > len(data):
        raise Irregular
    return data[length_bytes:end]


def _units(data: memoryview, length_bytes: int) -> list[memoryview]:
    """Splits a packet into its length-prefixed NAL units."""
    units = []
    while data:
        units.append(unit := _first_unit(data, length_bytes))
        data = data[length_bytes + len(unit) :]
    return units


class H264Reader:
    def __init__(self, extradata: bytes) -> None:
        self._extradata = extradata
        if extradata[0] != 1 or not extradata[5] & 31:
            raise Irregular
        self._read_sps(_first_unit(memoryview(extradata)[6:], 2))

    def __call__(self, data: memoryview) -> Header:
        settings, pictures = b"", []
        for unit in _units(data, (self._extradata[4] & 3) + 1):
            kind = unit[0] & 31
            if kind in (1, 5) and unit[1] & 128:  # a picture's first slice
                pictures.append(unit)
            elif kind in (7, 8) and bytes(unit) not in self._extradata:
                settings += unit
                if kind == 7:
                    self._read_sps(unit)
            elif kind == 6 and self._is_444:  # the decoder makes up for a fault of x264 before version 151
                settings += b"".join(each for each in _X264_VERSION.findall(unit) if int(each) < 151)
        is_idr, is_reference = pictures[0][0] & 31 == 5, pictures[0][0] >> 5 > 0
        bits = _Bits(pictures[0][1:_SLICE_HEADER_BYTES])
        bits.golomb(3)
        frame_num = bits.take(self._frame_num_bits)
        is_field = self._may_have_fields and bits.take(1)
        if len(pictures) != 1 + is_field:
            raise Irregular
        if not self._count_bits:
            return Header(settings, (frame_num - (not is_reference) / 2) / 2**self._frame_num_bits, is_idr)
        if is_field:
            bits.take(1)
        if is_idr:
            bits.golomb()
        return Header(settings, bits.take(self._count_bits) / 2**self._count_bits, is_idr)

    def _read_sps(self, unit: memoryview) -> None:
        bits, self._is_444 = _Bits(unit[4:]), False
        bits.golomb()
        if unit[1] not in (66, 77, 88):  # the high profiles
            self._is_444 = bits.golomb() == 3
            if self._is_444 and bits.take(1):
                raise Irregular
            bits.golomb(2)
            if bits.take(2) & 1:
                for matrix in range(12 if self._is_444 else 8):
                    _skip_scaling_list(bits, 16 if matrix < 6 else 64)
        self._frame_num_bits, count_type = bits.golomb() + 4, bits.golomb()
        if count_type == 1:
            raise Irregular
        self._count_bits = bits.golomb() + 4 if count_type == 0 else 0
        bits.golomb()
        bits.take(1)
        bits.golomb(2)
        self._may_have_fields = not bits.take(1)


def _skip_scaling_list(bits: _Bits, length: int) -> None:
    scale = 8
    for _ in range(length * bits.take(1)):
        code = bits.golomb()
        scale = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256
        if not scale:
            return


class HevcReader:
    def __init__(self, extradata: bytes) -> None:
        self._extradata = extradata
        self._count_bits = self._extra_bits = self._has_output_flag = 0
        if extradata[0] != 1:
            raise Irregular
        rest = memoryview(extradata)[23:]
        for _ in range(extradata[22]):
            count, rest = int.from_bytes(rest[1:3], "big"), rest[3:]
            for _ in range(count):
                self._read_parameters(unit := _first_unit(rest, 2))
                rest = rest[2 + len(unit) :]

    def __call__(self, data: memoryview) -> Header:
        settings, pictures = b"", []
        for unit in _units(data, (self._extradata[21] & 3) + 1):
            kind = _base_layer_kind(unit)
            if kind in (16, 17, 18, 36, 37):  # these mark a splice, at which the decoder drops frames
                raise Irregular
            if kind < 22 and unit[2] & 128:  # a picture's first slice
                pictures.append(unit)
            elif kind in (32, 33, 34) and bytes(unit) not in self._extradata:
                settings += unit
                self._read_parameters(unit)
        kind, bits = pictures[0][0] >> 1, _Bits(pictures[0][2:_SLICE_HEADER_BYTES])
        drops_earlier_frames = bits.take(2 if kind >= 16 else 1) == 0b11
        bits.golomb()
        bits.take(self._extra_bits)
        bits.golomb()
        if len(pictures) > 1 or drops_earlier_frames or (self._has_output_flag and not bits.take(1)):
            raise Irregular
        is_idr = kind in (19, 20)
        return Header(settings, 0 if is_idr else bits.take(self._count_bits) / 2**self._count_bits, is_idr)

    def _read_parameters(self, unit: memoryview) -> None:
        kind, bits = _base_layer_kind(unit), _Bits(unit[2:])
        if kind == 34:
            bits.golomb(2)
            self._has_output_flag, self._extra_bits = bits.take(2) & 1, bits.take(3)
        elif kind == 33:
            sublayers = bits.take(8) >> 1 & 7
            bits.take(96)
            present = [bits.take(2) for _ in range(8 if sublayers else 0)]
            bits.take(sum(88 * (flags >> 1) + 8 * (flags & 1) for flags in present))
            if bits.golomb(2) == 3 and bits.take(1):
                raise Irregular
            bits.golomb(2)
            self._count_bits = bits.golomb(7 if bits.take(1) else 3) + 4


def _base_layer_kind(unit: memoryview) -> int:
    """Returns an HEVC unit's type, or 64 if it belongs to a higher layer, which is not decoded."""
    return 64 if unit[0] & 1 or unit[1] >> 3 else unit[0] >> 1
