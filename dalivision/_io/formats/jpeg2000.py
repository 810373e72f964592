"""JPEG 2000 files. PIL reads those of 8 bits and up to four components, and imagecodecs all others."""

import struct
from typing import IO

import numpy as np

from .raster import Raster, check_size, conversion_error, import_extra, scaled_to_bytes, unknown_range_error

_CODESTREAM = b"\xff\x4f\xff\x51"
SIGNATURES = (_CODESTREAM, b"\0\0\0\x0cjP  ")
_SIZ = struct.Struct(">8x4I16xH")  # the image's far corner, its origin, and the number of components
_SIGNED = 0x80


def open_raster(file: IO[bytes], keeps_values: bool) -> Raster | None:
    """Returns a raster of the file's stored values, or else of 8-bit RGB or grey. None leaves it to PIL."""
    data = file.read()
    if (start := data.find(_CODESTREAM)) < 0:
        raise ValueError("it is truncated or damaged: its codestream is missing")
    right, bottom, left, top, channels = _SIZ.unpack_from(data, start)
    depths = set(data[start + _SIZ.size : start + _SIZ.size + 3 * channels : 3])
    bits, is_signed = (max(depths) & ~_SIGNED) + 1, max(depths) >= _SIGNED
    if not keeps_values and is_signed:
        raise unknown_range_error("signed integers")
    if not keeps_values and channels > 4:
        raise conversion_error(f"it has {channels} bands, and does not say which are colours")
    # PIL shifts other depths to 8 or 16 bits, and its rounding wraps deep colours from white to black.
    if channels <= 4 and (depths == {7} or (not keeps_values and bits <= 8)):
        return None
    if len(depths) > 1:
        raise ValueError("its components differ in their number of bits")
    shape = (channels, bottom - top, right - left)
    check_size(*shape)
    codecs = import_extra("imagecodecs")
    dtype = np.dtype(f"{'i' if is_signed else 'u'}{1 if bits <= 8 else 2 if bits <= 16 else 4}")
    raster = Raster(lambda: codecs.jpeg2k_decode(data, planar=False), shape, dtype, "imagecodecs")
    return raster if keeps_values else scaled_to_bytes(raster, bits, 3 if channels >= 3 else 1)
