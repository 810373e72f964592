"""Image files before they are decoded, and PIL's reading of them, which is the reference."""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch

from ._jpeg import plain_jpeg_header
from ._steps import Crop, Step

_ORIENTATION = 0x0112
_NARROWEST_WINDOW = 8
_END_OF_PNG = b"IEND\xaeB`\x82"


class Encoded(NamedTuple):
    """A file that DALI decodes to the same pixels as PIL."""

    data: bytes
    name: str
    height: int
    width: int
    is_progressive: bool

    def split_window(self, fused: Sequence[Step]) -> tuple[Crop, Sequence[Step]]:
        """The part of the image to decode, and the steps to run on that part.

        libjpeg upsamples a very narrow window in another way. It also smooths a progressive file
        that lacks scans, which goes differently at a window's edges.
        """
        first = fused[0] if fused else None
        if type(first) is Crop and first.width >= _NARROWEST_WINDOW and not self.is_progressive:
            return first, fused[1:]
        return Crop(0, 0, self.height, self.width), fused


def is_encoded(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return type(item) is torch.Tensor and item.ndim == 1 and item.dtype == torch.uint8
    if isinstance(item, np.ndarray):
        return item.ndim == 1 and item.dtype == np.uint8
    return isinstance(item, bytes | bytearray | memoryview | str | os.PathLike)


def read(item: Any, index: int | None = None) -> tuple[bytes, str]:
    """The bytes of an encoded item, and what to call it in an error."""
    if isinstance(item, str | os.PathLike):
        with open(item, "rb", buffering=0) as file:
            return file.readall(), f"'{os.fsdecode(item)}'"
    data = item.cpu().numpy().tobytes() if isinstance(item, torch.Tensor) else bytes(item)
    return data, "the encoded image" if index is None else f"sample {index} of the batch"


def inspect(data: bytes, name: str, apply_exif_orientation: bool) -> Encoded | PIL.Image.Image:
    """Leaves the file encoded if DALI can be trusted with it, and otherwise decodes it."""
    header = plain_jpeg_header(data)
    if header and not apply_exif_orientation and not _is_too_large(header.height, header.width):
        return Encoded(data, name, *header)
    with _opened(data, name) as image:
        if (header or _is_plain_png(image, data)) and not (apply_exif_orientation and _is_turned(image)):
            return Encoded(data, name, image.height, image.width, bool(header and header.is_progressive))
        return _pixels(image, apply_exif_orientation)


def decode_with_pil(data: bytes, name: str, apply_exif_orientation: bool = False) -> PIL.Image.Image:
    with _opened(data, name) as image:
        return _pixels(image, apply_exif_orientation)


def _is_plain_png(image: Any, data: bytes) -> bool:
    if image.format != "PNG" or image.is_animated or not data.endswith(_END_OF_PNG):
        return False
    return image.tile[0][3] in ("RGB", "L") and "transparency" not in image.info


def _is_too_large(height: int, width: int) -> bool:
    return PIL.Image.MAX_IMAGE_PIXELS is not None and height * width > PIL.Image.MAX_IMAGE_PIXELS


def _is_turned(image: PIL.Image.Image) -> bool:
    return image.getexif().get(_ORIENTATION, 1) != 1


def _pixels(image: PIL.Image.Image, apply_exif_orientation: bool) -> PIL.Image.Image:
    if apply_exif_orientation:
        image = PIL.ImageOps.exif_transpose(image)
    image.load()
    image.info.pop("transparency", None)  # RGB has no use for it, and PIL would warn of that
    return image.convert("RGB")


@contextlib.contextmanager
def _opened(data: bytes, name: str) -> Iterator[PIL.Image.Image]:
    """Opens the header, and puts the file's name on whatever goes wrong with it."""
    try:
        with PIL.Image.open(io.BytesIO(data)) as image:
            if _is_too_large(*image.size):
                raise PIL.Image.DecompressionBombError
            yield image
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise PIL.Image.DecompressionBombError(
            f"cannot decode {name}: it claims more pixels than PIL.Image.MAX_IMAGE_PIXELS allows"
        ) from None
    except PIL.UnidentifiedImageError:
        problem = "it is not an image that PIL knows" if data else "it is empty"
        raise PIL.UnidentifiedImageError(f"cannot decode {name}: {problem}") from None
    except MemoryError:
        raise
    except Exception as error:  # PIL's plugins raise all sorts
        raise OSError(f"cannot decode {name}: {error}") from error
