"""Small image files of one size: the JPEGs that nvJPEG can be trusted with, and valid files that are odd."""

import io

from tests.support.inputs import as_pil, photo

_FRAME, _HUFFMAN_TABLES, _SCAN, _JFIF, _ADOBE = 0xC0, 0xC4, 0xDA, 0xE0, 0xEE


def saved(mode="RGB", kind="JPEG", **options):
    as_pil(photo(64, 80)).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def edited(data, marker, change):
    """Returns the JPEG with `change` applied to each segment of its header that has this marker."""
    parts, start = [data[:2]], 2
    while parts[-1][1:2] != bytes([_SCAN]):
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4], "big")
        parts.append(change(data[start:end]) if data[start + 1] == marker else data[start:end])
        start = end
    return b"".join(parts) + data[start:]


def with_luma_sampling(data, factors):
    return edited(data, _FRAME, lambda segment: segment[:11] + bytes([factors]) + segment[12:])


def with_adobe_transform(transform):
    """Adobe's segment takes the place of JFIF's, which would overrule it."""
    segment = bytes([0xFF, _ADOBE, 0, 14]) + b"Adobe\0\x64\0\0\0\0" + bytes([transform])
    return edited(saved(subsampling=0), _JFIF, lambda _: segment)


def with_components_named_rgb():
    def renamed(segment, places):
        segment = bytearray(segment)
        segment[places] = b"RGB"
        return bytes(segment)

    data = edited(saved(subsampling=0), _JFIF, lambda _: b"")
    data = edited(data, _FRAME, lambda segment: renamed(segment, slice(10, 19, 3)))
    return edited(data, _SCAN, lambda segment: renamed(segment, slice(5, 11, 2)))


PLAIN_JPEGS = {
    "4:2:0": saved,
    "4:2:2": lambda: saved(subsampling=1),
    "4:4:4": lambda: saved(subsampling=0),
    "grey": lambda: saved("L"),
    "progressive": lambda: saved(progressive=True),
    "optimized tables": lambda: saved(optimize=True),
    "YCbCr by Adobe's segment": lambda: with_adobe_transform(1),
}
ODD_FILES = {
    "RGB by Adobe's segment": lambda: with_adobe_transform(0),
    "RGB by its components' names": with_components_named_rgb,
    "4:4:0": lambda: with_luma_sampling(saved(subsampling=1), 0x12),
    "4:1:1": lambda: with_luma_sampling(saved(), 0x41),
    "grey sampled 2x2": lambda: with_luma_sampling(saved("L"), 0x22),
    "no Huffman tables": lambda: edited(saved(), _HUFFMAN_TABLES, lambda _: b""),
    "none for chroma": lambda: edited(saved(), _HUFFMAN_TABLES, lambda x: b"" if x[4] & 15 else x),
    "16-bit quantization": lambda: saved(qtables=[[8] * 20 + [300] * 44] * 2),
    "CMYK": lambda: saved("CMYK"),
    "PNG": lambda: saved(kind="PNG"),
}
