"""What the readers have in common: their result, the scaling to 8 bits, and the optional libraries."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch

from ..encoded import is_too_large

_CHANNELS_PER_IMAGE = 4  # PIL's limit on pixels is meant for images with at most these


class Raster(NamedTuple):
    """An image file whose header has been read, and a function that decodes it to an HW or HWC array.

    `shape` is (C, H, W) before `orientation`, an EXIF value, is applied. It is None if only decoding tells.
    """

    read: Callable[[], np.ndarray]
    shape: tuple[int, int, int] | None
    dtype: np.dtype
    library: str
    orientation: int = 1

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype.name)

    def load(self) -> torch.Tensor:
        """Decodes the file to a CHW tensor, and applies the orientation."""
        array = np.atleast_3d(self.read())
        if self.orientation in (5, 6, 7, 8):
            array = array.swapaxes(0, 1)
        if self.orientation in (2, 3, 6, 7):
            array = array[:, ::-1].copy()
        if self.orientation in (3, 4, 7, 8):
            array = array[::-1].copy()
        native = np.require(array, array.dtype.name, ["ALIGNED", "WRITEABLE"])
        return torch.from_numpy(native.view(array.dtype.name)).permute(2, 0, 1)


def scaled_to_bytes(raster: Raster, bits: int, channels: int, inverts: bool = False) -> Raster:
    """Returns a raster of the first `channels`, with unsigned values of `bits` bits scaled to uint8."""
    assert raster.shape is not None

    def read() -> np.ndarray:
        values = np.atleast_3d(raster.read())[..., :channels]
        scaled = values >> (bits - 8) if bits >= 8 else values.astype(np.uint16) * 255 // (2**bits - 1)
        return ~scaled.astype(np.uint8) if inverts else scaled.astype(np.uint8)

    return raster._replace(read=read, shape=(channels, *raster.shape[1:]), dtype=np.dtype(np.uint8))


def check_size(channels: int, height: int, width: int) -> None:
    """Raises if a header claims more than MAX_IMAGE_PIXELS. Every four channels count as one image."""
    if is_too_large(height * -(-channels // _CHANNELS_PER_IMAGE), width):
        raise PIL.Image.DecompressionBombError


def conversion_error(problem: str) -> ValueError:
    """Returns the error for a file that has no right conversion to 8-bit RGB or grey."""
    return ValueError(f'{problem}. Decode(mode="unchanged") gives the stored values')


def unknown_range_error(values: str) -> ValueError:
    """Returns the error for values, such as "floats", that do not say which of them is white."""
    return conversion_error(f"it holds {values}, whose range is unknown, so they cannot be scaled to 8 bits")


class MissingExtraError(ImportError):
    """The extra "formats" is not installed."""


def import_extra(name: str) -> Any:
    """Imports tifffile or imagecodecs, or raises an error that names the extra which installs them."""
    try:
        importlib.import_module("imagecodecs")  # tifffile needs it for most compressions
        return importlib.import_module(name)
    except ImportError as error:
        raise MissingExtraError(
            f'PIL cannot read its values, and {error.name or name} is missing. It needs the extra "formats". '
            'In the clone, run: pip install ".[formats]"'
        ) from None
