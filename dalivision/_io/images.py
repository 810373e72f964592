"""PIL's reading of image files, which is the reference; and which files DALI is trusted with."""

import contextlib
import functools
import io
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from PIL.PngImagePlugin import PngImageFile

from .._base.errors import warn_once
from . import cache, depth
from .encoded import (
    Deferred,
    Encoded,
    File,
    FileBytes,
    FileItem,
    Name,
    UnknownImageError,
    deferred_clip,
    failure,
    is_too_large,
    name_of,
    read,
    too_large,
)
from .frames import Pixels, as_tensor, can_export

CHANNELS = {"RGB": 3, "L": 1}
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)
_END_OF_PNG = b"IEND\xaeB`\x82"
# Loading does not change the size or the mode that PIL finds in the headers of these.
_TRUE_HEADERS = frozenset({"JPEG", "MPO", "PNG", "WEBP", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "TIFF"})
_DTYPES = dict.fromkeys(["L", "P", "LA", "RGB", "RGBA", "CMYK"], torch.uint8)  # by PIL's modes
_DTYPES |= dict.fromkeys(["I;16", "I;16L", "I;16B"], torch.uint16)

Source = FileBytes | str  # a file's contents, or its path


class Reading(NamedTuple):
    """The options of a `Decode`, which is the `owner`."""

    mode: str = "RGB"
    min_size: int | None = None
    apply_exif_orientation: bool = False
    cache: str | None = None
    owner: object = None

    @property
    def options(self) -> tuple[object, ...]:
        """Those that the pixels depend on."""
        return self.mode, self.min_size, bool(self.apply_exif_orientation)

    @property
    def suits_dali(self) -> bool:
        return self.mode == "RGB" and self.min_size is None and self.cache is None


class JpegHeader(NamedTuple):
    """Vouches that the file is a plain, sound JPEG. Phones put more behind its `length` bytes."""

    height: int
    width: int
    is_progressive: bool
    length: int


def inspect(source: Source, name: Name, header: JpegHeader | None, reading: Reading) -> File | Pixels:
    """What is known of the file without decoding it. If that is too little, it is decoded now."""
    if header and not reading.apply_exif_orientation and not is_too_large(header.height, header.width):
        if reading.suits_dali:
            return _encoded(source, name, header)
        if reading.mode in CHANNELS:
            shape = (CHANNELS[reading.mode], *_drafted(header.height, header.width, reading.min_size))
            return _deferred(source, name, reading, shape, torch.uint8)
    with _opened(source, name, reading) as image:
        _warn_of_lost_depth(image, reading)
        turn = _orientation(image) if reading.apply_exif_orientation or image.format == "TIFF" else 1
        if reading.suits_dali and turn == 1 and not isinstance(source, str):
            if header:
                return _encoded(source, name, header)
            if _is_plain_png(image, source):
                return Encoded(source, name, image.height, image.width, False)
        is_foreseen = image.format in _TRUE_HEADERS and (turn == 1 or image.format != "TIFF")
        dtype = torch.uint8 if reading.mode in CHANNELS else _DTYPES.get(image.mode)
        if reading.mode == "unchanged":
            dtype = torch.uint16 if depth.has_low_bytes(image) else depth.widened_from(image) or dtype
        if is_foreseen and dtype:
            size = image.size if turn in _QUARTER_TURNS else image.size[::-1]
            shape = (CHANNELS.get(reading.mode, len(image.getbands())), *size)
            return _deferred(source, name, reading, shape, dtype)
    return decode(source, name, reading)


def _drafted(height: int, width: int, min_size: int | None) -> tuple[int, int]:
    """The size at which PIL decodes a JPEG."""
    if min_size is None:
        return height, width
    scale = max(each for each in (1, 2, 4, 8) if each == 1 or each * min_size <= min(height, width))
    return -(-height // scale), -(-width // scale)


def _deferred(
    source: Source, name: Name, reading: Reading, shape: tuple[int, ...], dtype: torch.dtype
) -> Deferred:
    locator = None
    if reading.cache is not None and not isinstance(source, str):
        locator = cache.locator(reading.cache, source, reading.options, shape, dtype)
    return Deferred(
        functools.partial(decode, source, name, reading),
        name,
        shape,
        "PIL",
        None,
        dtype,
        locator,
        not isinstance(source, str),
    )


def decode(source: Source, name: Name, reading: Reading) -> Pixels:
    """A CHW tensor, or a PIL image whose memory the kernels can read."""
    if reading.cache is None:
        return _decode(source, name, reading)
    data = read(source) if isinstance(source, str) else source
    return cache.fetch(reading.cache, data, reading.options, lambda: as_tensor(_decode(data, name, reading)))


def converted(image: PIL.Image.Image, reading: Reading) -> torch.Tensor:
    """For an image that the caller has loaded."""
    _warn_of_lost_depth(image, reading)
    return as_tensor(_pixels(image.copy() if "transparency" in image.info else image, reading))


def unread_contents(image: PIL.Image.Image) -> bytes | None:
    """The file of an image that `PIL.Image.open` has returned, if nothing has been done with it since."""
    is_untouched = (
        getattr(image, "tile", None) and image.tell() == 0 and not getattr(image, "decoderconfig", ())
    )
    file = getattr(image, "fp", None)
    is_usual = is_untouched and (image.format in ("JPEG", "MPO", "PNG") or depth.has_low_bytes(image))
    return read(file) if is_usual and file else None


def open_frames(
    items: Sequence[FileItem], sample_index: int | None, reading: Reading
) -> Deferred | torch.Tensor:
    """A file for each frame of a clip."""
    names = [name_of(item, sample_index) for item in items]
    sources: list[Source] = [os.fsdecode(x) if isinstance(x, str | os.PathLike) else read(x) for x in items]

    def frames(indices: Sequence[int], shape: tuple[int, ...], dtype: torch.dtype) -> Iterator[np.ndarray]:
        for index in indices:
            frame = as_tensor(decode(sources[index], names[index], reading))
            if (frame.shape, frame.dtype) != (shape, dtype):
                raise failure(names[index], f"it is {tuple(frame.shape)}, and the first frame {shape}")
            yield frame.permute(1, 2, 0).numpy()

    first = inspect(sources[0], names[0], None, reading)
    if isinstance(first, File) and first.dtype is torch.uint8:
        as_bytes = functools.partial(frames, shape=first.shape, dtype=torch.uint8)
        return deferred_clip(as_bytes, names[0], (len(items), *first.shape), "PIL")
    like = as_tensor(decode(sources[0], names[0], reading) if isinstance(first, File) else first)
    clip = np.stack(list(frames(range(len(items)), tuple(like.shape), like.dtype)))
    return torch.from_numpy(clip).permute(0, 3, 1, 2)


def _encoded(data: Source, name: Name, header: JpegHeader) -> Encoded:
    assert not isinstance(data, str)
    return Encoded(data if len(data) == header.length else data[: header.length], name, *header[:3])


def _is_plain_png(image: PIL.Image.Image, data: FileBytes) -> bool:
    if not isinstance(image, PngImageFile) or image.is_animated or data[-len(_END_OF_PNG) :] != _END_OF_PNG:
        return False
    return bool(image.tile) and image.tile[0][3] in ("RGB", "L") and "transparency" not in image.info


def _orientation(image: PIL.Image.Image) -> int:
    return image.getexif().get(_ORIENTATION, 1)


def _warn_of_lost_depth(image: PIL.Image.Image, reading: Reading) -> None:
    if reading.mode in CHANNELS and image.mode[0] in "IF":
        warn_once(
            reading.owner,
            "an image has more than 8 bits, and Decode cuts its values off at 255, as PIL does. "
            'Decode(mode="unchanged") keeps them.',
        )
    elif (
        reading.mode == "unchanged"
        and depth.is_cut_to_bytes(image)
        and not (depth.has_low_bytes(image) or depth.is_garbled(image))
    ):
        warn_once(
            reading.owner,
            "PIL reads only 8 of the 16 bits in a TIFF that is loaded, planar or premultiplied.",
        )


def _decode(source: Source, name: Name, reading: Reading) -> Pixels:
    with _opened(source, name, reading) as image:
        if reading.mode != "unchanged":
            return _pixels(image, reading)
        if depth.is_garbled(image):
            raise ValueError("PIL cannot read 16-bit planes that are stored apart; save them interleaved")
        is_deep, stored = depth.has_low_bytes(image), depth.widened_from(image)
        pixels = _pixels(image, reading)
    if not is_deep:
        return pixels if stored is None else as_tensor(pixels).to(stored)
    with _opened(source, name, reading) as image:
        channels = depth.choose_low_bytes(image)
        low = as_tensor(_pixels(image, reading)).numpy()[channels]
    return torch.from_numpy(as_tensor(pixels).numpy().astype(np.uint16) << 8 | low)


def _pixels(image: PIL.Image.Image, reading: Reading) -> Pixels:
    if reading.apply_exif_orientation and _orientation(image) != 1:
        image = PIL.ImageOps.exif_transpose(image)
    image.load()
    image.info.pop("transparency", None)  # it changes no value, and PIL would warn of that
    mode = reading.mode if reading.mode in CHANNELS else None
    return image if image.mode == mode and can_export(image) else as_tensor(image, mode)


@contextlib.contextmanager
def _opened(source: Source, name: Name, reading: Reading) -> Iterator[PIL.Image.Image]:
    """Opens the header, and puts the file's name on whatever goes wrong with it."""
    with open(source, "rb") if isinstance(source, str) else io.BytesIO(source) as file:
        try:
            image = PIL.Image.open(file)
            if is_too_large(*image.size):
                raise PIL.Image.DecompressionBombError
            if reading.min_size is not None:
                image.draft(reading.mode if reading.mode in CHANNELS else None, (reading.min_size,) * 2)
            yield image
        except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
            raise too_large(name) from None
        except PIL.UnidentifiedImageError:
            problem = "it is not an image that PIL knows"
            if getattr(reading.owner, "key", None) is None:
                problem += ". If the image is another item, name it with key="
            raise failure(name, problem if source else "it is empty", UnknownImageError) from None
        except (MemoryError, UserWarning):
            raise
        except Exception as error:  # PIL's plugins raise all sorts
            raise failure(name, error) from error
