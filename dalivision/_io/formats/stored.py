"""The stored values of the formats whose header PIL parses, but whose values it may change."""

import re
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import PIL.Image

from .raster import Raster, import_extra

_DEEP_PNG_CHANNELS = {"LA;16B": 2, "RGB;16B": 3, "RGBA;16B": 4}  # by PIL's raw modes
_GREY_FACTORS = {"L;2": 85, "L;4": 17}  # by which PIL scales these raw modes
# The marker byte of an AV1 configuration box, its profile, and a byte with the flag for over 8 bits.
_DEEP_AV1 = re.compile(rb"av1C\x81.[\x40-\x7f\xc0-\xff]", re.DOTALL)
_LAYERED = ("MPO", "PSD")  # their first frame is the whole image, and the others are previews or layers


def open_raster(image: Any, file: IO[bytes]) -> Raster | None:
    """Returns a raster of the stored values of an opened, unloaded image, or None if PIL gives those.

    Raises if no reader gives them.
    """
    check_single_frame(image, "DecodeVideo reads animations")
    if image.format in _OPENERS and (raster := _OPENERS[image.format](image, file)):
        return raster
    if factor := _GREY_FACTORS.get(_raw_mode(image)):
        return Raster(lambda: np.asarray(image) // factor, _shape(image), np.dtype(np.uint8), "PIL")
    if problem := _loss(image, file):
        raise ValueError(f"PIL cannot give the stored values of this {image.format} file: {problem}")
    return None


def check_single_frame(image: Any, cure: str) -> None:
    """Raises if the image is at the first of several frames, since the others would be lost."""
    if getattr(image, "is_animated", False) and image.tell() == 0 and image.format not in _LAYERED:
        raise ValueError(f"it has several frames or pages, and only the first would be read; {cure}")


def _raw_mode(image: Any) -> str:
    """Returns PIL's name for how the file packs its pixels, or "" if it has none."""
    arguments = image.tile[0][3] if image.tile else None
    mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return mode if isinstance(mode, str) else ""


def _shape(image: PIL.Image.Image) -> tuple[int, int, int]:
    return len(image.getbands()), image.height, image.width


def _read(file: IO[bytes], offset: int = 0, size: int = -1) -> bytes:
    file.seek(offset)
    return file.read(size)


def _open_png(image: Any, file: IO[bytes]) -> Raster | None:
    """Returns a deferred reader for a PNG of 16-bit colour, or None if PIL keeps its values."""
    if not (channels := _DEEP_PNG_CHANNELS.get(_raw_mode(image))):
        return None
    codecs = import_extra("imagecodecs")

    def read() -> np.ndarray:
        return codecs.png_decode(_read(file))[..., :channels]  # it makes alpha from a transparent colour

    return Raster(read, (channels, image.height, image.width), np.dtype(np.uint16), "imagecodecs")


def _open_avif(image: Any, file: IO[bytes]) -> Raster | None:
    """Returns a deferred reader for an AVIF of more than 8 bits, or None for any other."""
    if not _DEEP_AV1.search(data := _read(file)):
        return None
    codecs = import_extra("imagecodecs")
    return Raster(lambda: codecs.avif_decode(data), None, np.dtype(np.uint16), "imagecodecs")


def _open_pnm(image: Any, file: IO[bytes]) -> Raster | None:
    """Returns a deferred reader of a PNM file's stored values, or None if PIL keeps them."""
    codec, _, offset, arguments = image.tile[0]
    if codec == "raw" or image.mode == "1":  # PIL's other codecs rescale by the header's maximum
        return None
    channels, height, width = shape = _shape(image)
    count, dtype = channels * height * width, np.dtype(">u2" if arguments[-1] > 255 else "u1")

    def read() -> np.ndarray:
        data = _read(file, offset)
        if codec == "ppm_plain":
            values = np.array(re.sub(rb"#[^\r\n]*", b"", data).split()[:count], np.int64)
        else:
            values = np.frombuffer(data, dtype, min(count, len(data) // dtype.itemsize))
        if len(values) < count:
            raise ValueError("it is truncated")
        if values.min() < 0 or values.max() > np.iinfo(dtype).max:
            raise ValueError("it has values outside the range that its header gives")
        return values.astype(dtype.name).reshape(height, width, channels)

    return Raster(read, shape, dtype, "NumPy")


_OPENERS: dict[str, Callable[[Any, IO[bytes]], Raster | None]] = {
    "PNG": _open_png,
    "AVIF": _open_avif,
    "PPM": _open_pnm,
}


def _loss(image: Any, file: IO[bytes]) -> str | None:
    """Returns what PIL would do to the file's values, or None if it keeps them."""
    tile: Any = image.tile[0] if image.tile else (None,) * 4
    codec, _, offset, arguments = tile
    raw_mode, channels = _raw_mode(image), len(image.getbands())
    has_other_depth = (
        (image.mode[0] not in "IF" and re.search(";(5|15|16)", raw_mode))  # BMP, TGA, SGI
        or codec == "SGI16"
        or (codec == "dds_rgb" and any(mask.bit_count() != 8 for mask in arguments[1]))
        or (getattr(image, "pixel_format", None) or "").startswith(("BC5S", "BC6"))  # DDS
        or image.info.get("bit_depth", 8) > 8  # the HEIF plugin's
    )
    if has_other_depth:
        return "it scales their bits to 8 for each channel"
    if image.format == "FITS":
        return "it flips the rows, and drops signs and further planes"
    if image.format == "PSD" and int.from_bytes(_read(file, 12, 2), "big") > channels:
        return "it drops the extra channels"
    if image.format in ("BMP", "DIB") and codec == "raw":
        header = _read(file, 14 if image.format == "BMP" else 0, 16)
        bits = header[10 if header[0] == 12 else 14]  # OS/2's header has 12 bytes
        if bits != {"1": 1, "L": 8}.get(raw_mode, bits):
            return f"it misreads {bits}-bit indices into this grey palette"
        if raw_mode == "BGRX" and len(set(_read(file, offset, 4 * image.width * image.height)[3::4])) > 1:
            return "it drops the fourth channel"
    return None
