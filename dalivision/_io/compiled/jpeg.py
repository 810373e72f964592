"""Tells whether a file is a plain, sound JPEG. PIL would spend a tenth of the decoding time on that."""

from collections.abc import Callable

import numpy as np
from numba import types

from ..._base.records import record
from ..._jit.casts import i64
from ..._jit.compiler import compiled, helper
from ..._jit.pointers import SIGNATURE, Array, view

# A height of 0 says that the file is something else.
HEADER = record("height", "width", "is_progressive", "length")
_START, _END, _FIRST_RESTART, _LAST_RESTART = 0xD8, 0xD9, 0xD0, 0xD7
_BASELINE, _PROGRESSIVE, _HUFFMAN_TABLE, _SCAN = 0xC0, 0xC2, 0xC4, 0xDA
_QUANTIZATION_TABLE, _RESTART_INTERVAL, _COMMENT, _FIRST_METADATA, _LAST_METADATA = (
    0xDB,
    0xDD,
    0xFE,
    0xE0,
    0xEF,
)

_memchr = types.ExternalFunction("memchr", types.int64(types.int64, types.int32, types.int64))


@helper
def _number(data: Array, at: int) -> int:
    return i64(data[at]) << 8 | i64(data[at + 1])


@helper
def _is_skipped(marker: int) -> bool:
    is_table = marker in (_HUFFMAN_TABLE, _QUANTIZATION_TABLE, _RESTART_INTERVAL)
    return is_table or marker == _COMMENT or _FIRST_METADATA <= marker <= _LAST_METADATA


@helper
def _length(data: Array, at: int, is_progressive: bool) -> int:
    """Where the end marker ends, or 0 if the scans are cut short or hold a stray marker.

    Decoding a window would not notice the first. At the second, DALI paints the rest grey where PIL raises.
    """
    start = np.int64(data.ctypes.data)
    while at < len(data) - 1:
        found = _memchr(start + at, 0xFF, len(data) - 1 - at)
        if not found:
            return 0
        at = found - start + 1
        marker = data[at]
        if marker == _END:
            return at + 1
        is_within_a_scan = marker == 0 or _FIRST_RESTART <= marker <= _LAST_RESTART
        if not (is_within_a_scan or (is_progressive and marker in (_HUFFMAN_TABLE, _SCAN))):
            return 0
    return 0


@helper
def _read_header(data: Array, header: Array) -> bool:
    """Accepts an 8-bit grey or three-channel JPEG with nothing amiss."""
    if len(data) < 4 or _number(data, 0) != 0xFF00 | _START:
        return False
    at = 2
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker, following = data[at + 1], at + 2 + _number(data, at + 2)
        if marker == _SCAN:
            header.length = _length(data, following, header.is_progressive != 0)
            return header.length > 0
        if _BASELINE <= marker <= _PROGRESSIVE:
            if header.height or data[at + 4] != 8 or data[at + 9] not in (1, 3):
                return False
            header.height, header.width = _number(data, at + 5), _number(data, at + 7)
            header.is_progressive = marker == _PROGRESSIVE
            if not header.height * header.width:
                return False
        elif not _is_skipped(marker):
            return False
        at = following
    return False


@compiled(SIGNATURE)
def jpeg_headers() -> Callable[..., int]:
    def read(data_at: int, bounds_at: int, count: int, headers_at: int) -> int:
        """The files lie end to end. The headers come zeroed."""
        bounds, headers = view(bounds_at, count + 1, np.int64), view(headers_at, count, HEADER)
        for index in range(count):
            data = view(data_at + bounds[index], bounds[index + 1] - bounds[index], np.uint8)
            if not _read_header(data, headers[index]):
                headers[index].height = 0
        return count

    return read
