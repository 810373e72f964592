"""Inspects and decodes image files. PIL is the reference, and DALI gets the files on which it agrees."""

import contextlib
import functools
import io
import os
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple, NoReturn

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from PIL.PngImagePlugin import PngImageFile

from . import cache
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
from .formats import jpeg2000, stored, tiff
from .formats.raster import MissingExtraError, Raster, unknown_range_error
from .frames import Pixels, as_pil, as_tensor, can_export

CHANNELS = {"RGB": 3, "L": 1}
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)
_END_OF_PNG = b"IEND\xaeB`\x82"
_DEEP_JPEG = re.compile(rb"\xff\xd8.*?\xff[\xc1-\xc3]\0[\x0b\x11]([\x09-\x10])", re.DOTALL)  # a frame's bits
# Loading does not change the size or the mode that PIL finds in the headers of these.
_TRUE_HEADERS = frozenset({"JPEG", "MPO", "PNG", "WEBP", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "TIFF"})
_DTYPES = dict.fromkeys(["L", "P", "LA", "RGB", "RGBA", "CMYK"], torch.uint8)  # by PIL's modes
_DEFERRED_DTYPES = (torch.uint8, torch.uint16, torch.int16, torch.float32)  # which the backends read
_REREAD_FORMATS = frozenset({"JPEG", "MPO", "PNG", "TIFF", "PPM", "AVIF", "JPEG2000"})

Source = FileBytes | str  # a file's contents, or its path


class Reading(NamedTuple):
    """The options of a `Decode`. The `owner` is that transform."""

    mode: str = "RGB"
    min_size: int | None = None
    apply_exif_orientation: bool = False
    cache: str | None = None
    owner: object = None

    @property
    def keeps_values(self) -> bool:
        """Whether the result has the file's stored values, and not 8-bit RGB or grey."""
        return self.mode not in CHANNELS

    @property
    def suits_dali(self) -> bool:
        """Whether DALI's decoder can honour these options."""
        return self.mode == "RGB" and self.min_size is None and self.cache is None


class JpegHeader(NamedTuple):
    """The header of a well-formed RGB or grey JPEG. Phones append other data after its `length` bytes."""

    height: int
    width: int
    is_progressive: bool
    length: int


def inspect(source: Source, name: Name, header: JpegHeader | None, reading: Reading) -> File | Pixels:
    """Returns the undecoded file if its header gives its shape and dtype, and otherwise its pixels."""
    if header and not reading.apply_exif_orientation and not is_too_large(header.height, header.width):
        if reading.suits_dali:
            return _encoded(source, name, header)
        if reading.mode in CHANNELS:
            size = _draft_size(header.height, header.width, reading.min_size)
            return _deferred(source, name, reading, (CHANNELS[reading.mode], *size), torch.uint8)
    with _opened(source, name, reading) as image:
        if isinstance(image, Raster):
            turn, shape, library = image.orientation, image.shape, image.library
            dtype: torch.dtype | None = image.torch_dtype
        else:
            turn = _orientation(image) if reading.apply_exif_orientation or image.format == "TIFF" else 1
            if reading.suits_dali and turn == 1 and not isinstance(source, str):
                if header:
                    return _encoded(source, name, header)
                if _is_plain_png(image, source):
                    return Encoded(source, name, image.height, image.width, False)
            is_foreseen = image.format in _TRUE_HEADERS and (turn == 1 or image.format != "TIFF")
            shape = (len(image.getbands()), image.height, image.width) if is_foreseen else None
            library, dtype = "PIL", torch.uint16 if _is_16_bit(image) else _DTYPES.get(image.mode)
    dtype = dtype if reading.keeps_values else torch.uint8
    if shape is None or dtype not in _DEFERRED_DTYPES:
        return decode(source, name, reading)
    channels, height, width = shape
    size = (width, height) if turn in _QUARTER_TURNS else (height, width)
    return _deferred(source, name, reading, (CHANNELS.get(reading.mode, channels), *size), dtype, library)


def _draft_size(height: int, width: int, min_size: int | None) -> tuple[int, int]:
    """Returns the size at which PIL decodes a JPEG after `draft`."""
    if min_size is None:
        return height, width
    scale = max(each for each in (1, 2, 4, 8) if each == 1 or each * min_size <= min(height, width))
    return -(-height // scale), -(-width // scale)


def _deferred(
    source: Source,
    name: Name,
    reading: Reading,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    library: str = "PIL",
) -> Deferred:
    """Returns a handle that decodes the file later, with its place in the pixel cache if there is one."""
    locator = None
    if reading.cache is not None and not isinstance(source, str):
        locator = cache.locator(reading.cache, source, _cache_options(source, reading), shape, dtype)
    return Deferred(
        functools.partial(decode, source, name, reading),
        name,
        shape,
        library,
        None,
        dtype,
        locator,
        not isinstance(source, str),
    )


def _cache_options(data: FileBytes, reading: Reading) -> tuple[object, ...]:
    """Returns what the file's cache key depends on, besides its contents.

    Earlier releases cached wrong pixels for some files. Those get a revision, so that such entries are never
    read, while the entries of JPEGs and of converted 8-bit files stay valid.
    """
    start = bytes(data[:25])
    is_8_bit = start.startswith((b"RIFF", b"BM", b"GIF")) or (start[1:4] == b"PNG" and start[24:] != b"\x10")
    is_unrevised = start.startswith(b"\xff\xd8") or (is_8_bit and not reading.keeps_values)
    options = reading.mode, reading.min_size, bool(reading.apply_exif_orientation)
    return options if is_unrevised else (*options, 2)


def decode(source: Source, name: Name, reading: Reading) -> Pixels:
    """Decodes the file, or fetches it from the cache. Returns a CHW tensor or an exportable PIL image."""
    if reading.cache is None:
        return _decode(source, name, reading)
    data = read(source) if isinstance(source, str) else source
    options = _cache_options(data, reading)
    return cache.fetch(reading.cache, data, options, lambda: as_tensor(_decode(data, name, reading)))


def converted(image: PIL.Image.Image, reading: Reading) -> torch.Tensor:
    """Returns the caller's PIL image as a CHW tensor. Raises if PIL is known to have changed its values."""
    try:
        if reading.keeps_values:
            stored.check_single_frame(image, "pass its path or its bytes, or image.copy() for this one")
            _check_file_of(image)
        dtype = tiff.loaded_dtype(image, reading.keeps_values) if image.format == "TIFF" else None
        loses_info = "transparency" in image.info and not (reading.keeps_values or _is_16_bit(image))
        pixels = as_tensor(_pixels(image.copy() if loses_info else image, reading))
    except Exception as error:
        _raise_named(error, name_of(image), reading)
    return pixels if dtype is None else torch.from_numpy(pixels.numpy().astype(dtype))


def _check_file_of(image: Any) -> None:
    """Raises if the image comes from a file whose stored values PIL does not give."""
    if image.format in (None, "JPEG", "MPO", "TIFF"):
        return
    if getattr(image, "tile", None) and getattr(image, "fp", None):
        is_changed = stored.open_raster(image, image.fp) is not None
    elif image.tell() == 0 and os.path.isfile(getattr(image, "filename", "")):
        with open(image.filename, "rb") as file:  # loading has discarded what the header said
            is_changed = isinstance(_open(file, Reading("unchanged")), Raster)
    else:
        return
    if is_changed:
        raise ValueError("PIL does not read its values as they are stored; pass its path or its bytes")


def unread_contents(image: PIL.Image.Image) -> bytes | None:
    """Returns the file's bytes if the image is fresh from `PIL.Image.open`: not loaded, sought or reduced."""
    is_untouched = (
        image.format in _REREAD_FORMATS
        and getattr(image, "tile", None)
        and image.tell() == 0
        and not getattr(image, "decoderconfig", ())
        and not (image.format == "JPEG2000" and (isinstance(image.reduce, int) or image.layers))  # type: ignore[attr-defined]
    )
    file = getattr(image, "fp", None)
    return read(file) if is_untouched and file else None


def open_frames(
    items: Sequence[FileItem], sample_index: int | None, reading: Reading
) -> Deferred | torch.Tensor:
    """Returns a (T, C, H, W) clip from one image file for each frame. A uint8 clip is not decoded yet."""
    names = [name_of(item, sample_index) for item in items]
    sources: list[Source] = [os.fsdecode(x) if isinstance(x, str | os.PathLike) else read(x) for x in items]

    def frames(indices: Sequence[int], shape: tuple[int, ...], dtype: torch.dtype) -> Iterator[np.ndarray]:
        for index in indices:
            frame = as_tensor(decode(sources[index], names[index], reading))
            if (frame.shape, frame.dtype) != (shape, dtype):
                found = f"{tuple(frame.shape)} of {frame.dtype}"
                raise failure(names[index], f"it is {found}, and the first frame {shape} of {dtype}")
            yield frame.permute(1, 2, 0).numpy()

    first = inspect(sources[0], names[0], None, reading)
    if isinstance(first, File) and first.dtype is torch.uint8:
        as_bytes = functools.partial(frames, shape=first.shape, dtype=torch.uint8)
        return deferred_clip(as_bytes, names[0], (len(items), *first.shape), "PIL")
    like = as_tensor(decode(sources[0], names[0], reading) if isinstance(first, File) else first)
    clip = np.stack(list(frames(range(len(items)), tuple(like.shape), like.dtype)))
    return torch.from_numpy(clip).permute(0, 3, 1, 2)


def _encoded(data: Source, name: Name, header: JpegHeader) -> Encoded:
    """Wraps a JPEG's bytes for later decoding, without any data after its end."""
    assert not isinstance(data, str)
    return Encoded(data if len(data) == header.length else data[: header.length], name, *header[:3])


def _is_plain_png(image: PIL.Image.Image, data: FileBytes) -> bool:
    """Returns whether the file is a complete, still, opaque 8-bit PNG, which DALI decodes as PIL does."""
    if not isinstance(image, PngImageFile) or image.is_animated or data[-len(_END_OF_PNG) :] != _END_OF_PNG:
        return False
    return bool(image.tile) and image.tile[0][3] in ("RGB", "L") and "transparency" not in image.info


def _orientation(image: PIL.Image.Image) -> int:
    return image.getexif().get(_ORIENTATION, 1)


def _is_16_bit(image: PIL.Image.Image) -> bool:
    """Returns whether the image is grey from 0 to 65535. PIL holds some such files as int32."""
    if image.mode == "I":
        return image.format in ("PNG", "PPM")
    return image.mode.startswith("I;16") and image.format != "FITS"  # whose values are signed


def _decode(source: Source, name: Name, reading: Reading) -> Pixels:
    with _opened(source, name, reading) as image:
        if not isinstance(image, Raster):
            return _pixels(image, reading)
        pixels = image.load()
    if len(pixels) == CHANNELS.get(reading.mode, len(pixels)):
        return pixels
    return as_tensor(as_pil(pixels.contiguous(), {}), reading.mode)


def _pixels(image: PIL.Image.Image, reading: Reading) -> Pixels:
    """Loads the image, and returns it in the reading's orientation and mode."""
    is_16_bit = _is_16_bit(image)
    if image.mode[0] in "IF" and not (is_16_bit or reading.keeps_values):
        raise unknown_range_error("floats" if image.mode == "F" else "signed integers")
    # PIL turns a TIFF as it loads it.
    if reading.apply_exif_orientation and image.format != "TIFF" and _orientation(image) != 1:
        image = PIL.ImageOps.exif_transpose(image)
    image.load()
    if reading.keeps_values:
        return as_tensor(image).to(torch.uint16) if is_16_bit else as_tensor(image)
    if is_16_bit:  # PIL would clip it at 255
        image = PIL.Image.fromarray((as_tensor(image).numpy()[0] >> 8).astype(np.uint8))
    image.info.pop("transparency", None)  # it changes no value, and PIL would warn of that
    return image if image.mode == reading.mode and can_export(image) else as_tensor(image, reading.mode)


def _open(file: IO[bytes], reading: Reading) -> PIL.Image.Image | Raster:
    """Reads the header. Returns a PIL image if PIL gives the right pixels, and otherwise a raster."""
    signature = file.read(8)
    for reader in (tiff, jpeg2000):
        if signature.startswith(reader.SIGNATURES):
            file.seek(0)
            return reader.open_raster(file, reading.keeps_values) or _open_with_pil(file, reading)
    image = _open_with_pil(file, reading)
    if not reading.keeps_values or (raster := stored.open_raster(image, file)) is None:
        return image
    return raster._replace(orientation=_orientation(image)) if reading.apply_exif_orientation else raster


def _open_with_pil(file: IO[bytes], reading: Reading) -> PIL.Image.Image:
    """Opens a file with PIL, refuses one that is too large, and applies `min_size` through `draft`."""
    try:
        image = PIL.Image.open(file)
    except PIL.UnidentifiedImageError:
        file.seek(0)
        if found := _DEEP_JPEG.match(file.read(2**16)):
            raise ValueError(f"it is a JPEG of {ord(found[1])} bits, and PIL reads only those of 8") from None
        raise
    if is_too_large(*image.size):
        raise PIL.Image.DecompressionBombError
    if reading.min_size is not None:
        image.draft(None if reading.keeps_values else reading.mode, (reading.min_size,) * 2)
    return image


@contextlib.contextmanager
def _opened(source: Source, name: Name, reading: Reading) -> Iterator[PIL.Image.Image | Raster]:
    """Yields the file as `_open` returns it. Errors inside the block are raised with the file's name."""
    if not isinstance(source, str) and not source:
        raise failure(name, "it is empty", UnknownImageError)
    with open(source, "rb") if isinstance(source, str) else io.BytesIO(source) as file:
        try:
            yield _open(file, reading)
        except Exception as error:  # the decoders raise all sorts
            _raise_named(error, name, reading)


def _raise_named(error: Exception, name: Name, reading: Reading) -> NoReturn:
    """Re-raises a decoder's error with the file's name, as an OSError if the file is at fault."""
    if isinstance(error, MemoryError | UserWarning):
        raise error
    if isinstance(error, PIL.Image.DecompressionBombError | PIL.Image.DecompressionBombWarning):
        raise too_large(name) from None
    if isinstance(error, MissingExtraError):  # on_error="skip" must not skip every such file
        raise failure(name, error, ImportError) from None
    if isinstance(error, PIL.UnidentifiedImageError):
        problem = "it is not an image that PIL knows"
        if getattr(reading.owner, "key", None) is None:
            problem += ". If the image is another item, name it with key="
        raise failure(name, problem, UnknownImageError) from None
    raise failure(name, error) from error
