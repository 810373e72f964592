"""Image files before they are decoded, and PIL's reading of them, which is the reference."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from PIL.PngImagePlugin import PngImageFile

EncodedItem = str | os.PathLike[str] | bytes | bytearray | memoryview | np.ndarray | torch.Tensor
FileBytes = bytes | memoryview

_ORIENTATION = 0x0112
_END_OF_PNG = b"IEND\xaeB`\x82"


class JpegHeader(NamedTuple):
    height: int
    width: int
    is_progressive: bool


class Encoded(NamedTuple):
    """A file that DALI decodes to the same pixels as PIL. `name` is what errors call it."""

    data: FileBytes
    name: str
    height: int
    width: int
    is_progressive: bool


def is_encoded(item: object) -> bool:
    if isinstance(item, torch.Tensor):
        return type(item) is torch.Tensor and item.ndim == 1 and item.dtype == torch.uint8
    if isinstance(item, np.ndarray):
        return item.ndim == 1 and item.dtype == np.uint8
    return isinstance(item, bytes | bytearray | memoryview | str | os.PathLike)


def read(item: EncodedItem) -> bytes:
    if isinstance(item, str | os.PathLike):
        with open(item, "rb", buffering=0) as file:
            return file.readall()
    return item.cpu().numpy().tobytes() if isinstance(item, torch.Tensor) else bytes(item)


def name_of(item: EncodedItem, index: int | None = None) -> str:
    """What to call an encoded item in an error. `index` is its place in a batch."""
    if isinstance(item, str | os.PathLike):
        return f"'{os.fsdecode(item)}'"
    return "the encoded image" if index is None else f"sample {index} of the batch"


def inspect(
    data: FileBytes, name: str, header: JpegHeader | None, apply_exif_orientation: bool
) -> Encoded | PIL.Image.Image:
    """Leaves the file encoded if DALI can be trusted with it, and otherwise decodes it.

    A `header` vouches that the file is a plain, sound JPEG.
    """
    if header and not apply_exif_orientation and not _is_too_large(header.height, header.width):
        return Encoded(data, name, *header)
    with _opened(data, name) as image:
        if (header or _is_plain_png(image, data)) and not (apply_exif_orientation and _is_turned(image)):
            return Encoded(data, name, image.height, image.width, bool(header and header.is_progressive))
        return _pixels(image, apply_exif_orientation)


def decode_with_pil(data: FileBytes, name: str, apply_exif_orientation: bool = False) -> PIL.Image.Image:
    with _opened(data, name) as image:
        return _pixels(image, apply_exif_orientation)


def _is_plain_png(image: PIL.Image.Image, data: FileBytes) -> bool:
    if not isinstance(image, PngImageFile) or image.is_animated or data[-len(_END_OF_PNG) :] != _END_OF_PNG:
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
def _opened(data: FileBytes, name: str) -> Iterator[PIL.Image.Image]:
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
