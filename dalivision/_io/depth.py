"""Colour files of 16 bits, of which PIL keeps only the high bytes."""

import sys
from typing import Any

import PIL.Image

_BITS_PER_SAMPLE, _PLANAR_CONFIGURATION = 258, 284  # TIFF's tags
_OTHER_END = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
# For each of PIL's raw modes: one that picks the low bytes, and the channels in which those then are.
_LOW_BYTES = {
    f"{mode};16{end}": (f"{mode};16{other}", slice(None))
    for mode in ("RGB", "RGBA", "RGBX", "CMYK")
    for end, other in _OTHER_END.items()
} | {"LA;16B": ("RGBA", [1, 1, 1, 3])}


def _raw_mode(tile: Any) -> object:
    return tile[3][0] if isinstance(tile[3], tuple) and tile[3] else tile[3]


def has_low_bytes(image: Any) -> bool:
    """Whether `choose_low_bytes` works on this image, which has been opened but not loaded."""
    is_planar = image.format == "TIFF" and image.tag_v2.get(_PLANAR_CONFIGURATION, 1) != 1
    is_readable = image.format in ("PNG", "TIFF") and not is_planar and bool(image.tile)
    return is_readable and all(_raw_mode(tile) in _LOW_BYTES for tile in image.tile)


def is_cut_to_bytes(image: PIL.Image.Image) -> bool:
    bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, ())
    return max(bits, default=8) > 8 and image.mode[0] not in "IF"


def choose_low_bytes(image: Any) -> Any:
    """Has the image load its low bytes, and returns the index of the channels that hold them."""
    mode, channels = _LOW_BYTES[str(_raw_mode(image.tile[0]))]
    image.tile = [
        getattr(tile, "_make", tuple)(
            (*tile[:3], (mode, *tile[3][1:]) if isinstance(tile[3], tuple) else mode)
        )
        for tile in image.tile
    ]
    return channels
