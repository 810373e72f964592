"""Files of 16 bits. PIL keeps only the high bytes of those in colour, and widens some grey ones."""

import sys
from typing import Any

import PIL.Image
import torch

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


def _is_planar(image: Any) -> bool:
    return image.format == "TIFF" and image.tag_v2.get(_PLANAR_CONFIGURATION, 1) != 1


def has_low_bytes(image: Any) -> bool:
    """Whether `choose_low_bytes` works on this image, which has been opened but not loaded."""
    is_readable = image.format in ("PNG", "TIFF") and not _is_planar(image) and bool(image.tile)
    return is_readable and all(_raw_mode(tile) in _LOW_BYTES for tile in image.tile)


def is_cut_to_bytes(image: PIL.Image.Image) -> bool:
    bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, ())
    return max(bits, default=8) > 8 and image.mode[0] not in "IF"


def is_garbled(image: Any) -> bool:
    """PIL takes the planes of an uncompressed TIFF for bytes."""
    return is_cut_to_bytes(image) and _is_planar(image) and bool(image.tile) and image.tile[0][0] == "raw"


def widened_from(image: Any) -> torch.dtype | None:
    """The stored dtype, if PIL gives 32 bits in place of 16. The image has been opened but not loaded."""
    mode = (
        _raw_mode(image.tile[0])
        if image.mode == "I" and image.format in ("PNG", "TIFF") and image.tile
        else None
    )
    if mode == "I;16BS" and image.tile[0][0] == "libtiff":  # which has swapped the bytes already
        _set_raw_mode(image, "I;16NS")
    return (
        (torch.int16 if str(mode).endswith("S") else torch.uint16) if str(mode).startswith("I;16") else None
    )


def choose_low_bytes(image: Any) -> Any:
    """Has the image load its low bytes, and returns the index of the channels that hold them."""
    mode, channels = _LOW_BYTES[str(_raw_mode(image.tile[0]))]
    _set_raw_mode(image, mode)
    return channels


def _set_raw_mode(image: Any, mode: str) -> None:
    image.tile = [
        getattr(tile, "_make", tuple)(
            (*tile[:3], (mode, *tile[3][1:]) if isinstance(tile[3], tuple) else mode)
        )
        for tile in image.tile
    ]
