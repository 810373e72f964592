"""Tells whether a file is a plain, sound JPEG. PIL would spend a tenth of the decoding time on that."""

import struct
from typing import NamedTuple

import numpy as np

_START, _END = b"\xff\xd8", b"\xff\xd9"
_BASELINE, _EXTENDED, _PROGRESSIVE, _HUFFMAN_TABLE, _SCAN = 0xC0, 0xC1, 0xC2, 0xC4, 0xDA
# Segments to skip: Huffman and quantization tables, the restart interval, comments and metadata.
_SKIPPED = frozenset({_HUFFMAN_TABLE, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)})
# What may follow an 0xFF byte in a scan: stuffing, and restart markers.
_WITHIN_A_SCAN = bytes([0, *range(0xD0, 0xD8)])


class Header(NamedTuple):
    height: int
    width: int
    is_progressive: bool


def plain_jpeg_header(data: bytes) -> Header | None:
    """The header of an 8-bit grey or three-channel JPEG with nothing amiss, or else None."""
    if not (data.startswith(_START) and data.endswith(_END)):
        return None  # decoding a window would not notice that the file is cut short below it
    at, header, expected = len(_START), None, _WITHIN_A_SCAN
    while at + 10 <= len(data):
        prefix, marker, length = struct.unpack_from(">BBH", data, at)
        if prefix != 0xFF:
            return None
        if marker == _SCAN:
            return header if _has_only_markers(data, at + 2 + length, expected) else None
        if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
            bits, height, width, channels = struct.unpack_from(">BHHB", data, at + 4)
            if header or bits != 8 or channels not in (1, 3) or not height * width:
                return None
            header = Header(height, width, marker == _PROGRESSIVE)
            if marker == _PROGRESSIVE:
                expected += bytes([_HUFFMAN_TABLE, _SCAN])
        elif marker not in _SKIPPED:
            return None
        at += 2 + length
    return None


def _has_only_markers(data: bytes, start: int, expected: bytes) -> bool:
    """At a stray marker, DALI paints the rest grey where PIL raises."""
    scans = np.frombuffer(data, np.uint8)[start:]
    codes = scans[1:][scans[:-1] == 0xFF].tobytes()
    return codes.translate(None, expected) == _END[1:]
