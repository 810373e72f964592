"""Which files `decoder="nvjpeg"` gives to nvJPEG. The CPU decodes the rest.

libjpeg infers a file's colour space and supplies missing Huffman tables. nvJPEG promises neither, so an
unusual file could come out as a wrong picture, without an error.
"""

from collections.abc import Iterator

from ..._base.options import Settings
from ..._io.encoded import Encoded, FileBytes

_BASELINE, _PROGRESSIVE, _HUFFMAN_TABLES, _SCAN, _ADOBE = 0xC0, 0xC2, 0xC4, 0xDA, 0xEE
# Each component's sampling factors: grey, 4:4:4, 4:2:2 and 4:2:0.
_PLAIN_SAMPLINGS = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")
_ADOBE_YCBCR = b"\x01"  # the colour transform in Adobe's segment
_DC, _AC = 0x00, 0x10  # a Huffman table's class, to which its number is added


def goes_to_nvjpeg(file: Encoded, settings: Settings) -> bool:
    """Returns whether a file that is bound for a GPU is decoded there."""
    return settings.decoder == "nvjpeg" and _is_plain_jpeg(file.data)


def _is_plain_jpeg(data: FileBytes) -> bool:
    """Returns whether this is a grey or YCbCr JPEG with usual sampling factors and its own Huffman tables."""
    components, is_progressive, says_rgb, tables = b"", False, False, set[int]()
    for marker, body in _segments(data):
        if marker in (_BASELINE, _PROGRESSIVE):
            components, is_progressive = bytes(body[6:]), marker == _PROGRESSIVE
        elif marker == _ADOBE and body[:5] == b"Adobe":
            says_rgb = body[11:12] != _ADOBE_YCBCR
        elif marker == _HUFFMAN_TABLES:
            while body:
                tables.add(body[0])
                body = body[17 + sum(body[1:17]) :]
        elif marker == _SCAN:
            names, samplings, selectors = components[::3], components[1::3], body[2:-3:2]
            is_rgb = len(names) == 3 and (says_rgb or names.upper() == b"RGB")
            needed = {_DC + (each >> 4) for each in selectors}
            if not is_progressive:  # whose first scan has only DC coefficients
                needed |= {_AC + (each & 15) for each in selectors}
            return samplings in _PLAIN_SAMPLINGS and not is_rgb and needed <= tables
    return False


def _segments(data: FileBytes) -> Iterator[tuple[int, memoryview]]:
    """Yields the marker and the contents of each segment of a JPEG's header, and nothing for other files."""
    view = memoryview(data)
    start = 2 if view[:2] == b"\xff\xd8" else len(view)
    while start + 4 <= len(view) and view[start] == 0xFF:
        end = start + 2 + (view[start + 2] << 8 | view[start + 3])
        yield view[start + 1], view[start + 4 : end]
        start = end
