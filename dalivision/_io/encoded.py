"""Undecoded files: their types, how their bytes are read, and the errors that name them."""

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import PIL.Image
import torch

from .frames import Pixels

FileItem = str | os.PathLike[str] | bytes | bytearray | memoryview | np.ndarray | torch.Tensor | io.IOBase
FileBytes = bytes | memoryview
Name = str | int | None  # a file's path, or else its sample's index in a batch
_NARROWEST_WINDOW = 8  # libjpeg upsamples a narrower one in another way
FILE_ERRORS = (OSError, PIL.Image.DecompressionBombError)


class Encoded(NamedTuple):
    """A file that DALI decodes to the same pixels as PIL."""

    data: FileBytes
    name: Name
    height: int
    width: int
    # True for a progressive JPEG: libjpeg smooths one that lacks scans, differently at a window's edges.
    is_decoded_whole: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return 3, self.height, self.width

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8

    def allows_window(self, width: int) -> bool:
        """Returns whether decoding only a window of this width gives the same pixels as a full decode."""
        return width >= _NARROWEST_WINDOW and not self.is_decoded_whole


class Deferred(NamedTuple):
    """Pixels of a known shape and dtype, which `library` will decode on any thread, once they are needed.

    A clip can also be read a frame at a time: `frames` yields those at some rising indices, as HWC arrays.
    With a `locator`, the kernels can read the pixels from the cache, if they are there.
    """

    decode: Callable[[], Pixels | Encoded]
    name: Name
    shape: tuple[int, ...]
    library: str
    frames: Callable[[Sequence[int]], Iterator[np.ndarray]] | None = None
    dtype: torch.dtype = torch.uint8
    locator: bytes | None = None
    is_read: bool = False  # it holds the file's contents, and not just a path

    def load(self) -> Pixels | Encoded:
        """Runs `decode`, and raises if the result lacks the promised shape or dtype."""
        found = self.decode()
        if isinstance(found, PIL.Image.Image):
            shape: tuple[int, ...] = (len(found.getbands()), found.height, found.width)
        else:
            shape = found.shape
        if shape != self.shape or getattr(found, "dtype", torch.uint8) is not self.dtype:
            raise failure(self.name, "it has changed since it was opened, or its header is wrong")
        return found


File = Encoded | Deferred


def deferred_clip(
    frames: Callable[[Sequence[int]], Iterator[np.ndarray]], name: Name, shape: tuple[int, ...], library: str
) -> Deferred:
    """Returns an undecoded uint8 clip of this (T, C, H, W), whose HWC frames come from `frames`."""
    return Deferred(lambda: stacked(frames(range(shape[0])), shape), name, shape, library, frames)


def stacked(frames: Iterable[np.ndarray], shape: Sequence[int]) -> torch.Tensor:
    """Stacks HWC frames into a uint8 clip of this (T, C, H, W), with channels-last strides."""
    clip = np.empty((shape[0], *shape[2:], shape[1]), np.uint8)
    for row, frame in zip(clip, frames, strict=True):
        row[:] = frame
    return torch.from_numpy(clip).permute(0, 3, 1, 2)


def decoded_size(file: File) -> int:
    """Returns the number of bytes that the file's pixels take."""
    return math.prod(file.shape) * file.dtype.itemsize


def is_file(item: object) -> bool:
    """Returns whether the item is a path, bytes, an open file, or a 1-D uint8 tensor or array."""
    if isinstance(item, torch.Tensor):
        return type(item) is torch.Tensor and item.ndim == 1 and item.dtype == torch.uint8
    if isinstance(item, np.ndarray):
        return item.ndim == 1 and item.dtype == np.uint8
    if isinstance(item, bytes | bytearray | memoryview | str | os.PathLike):
        return True
    return hasattr(item, "read") and hasattr(item, "seekable")


def read(item: FileItem) -> bytes:
    """Returns all of the file's bytes. An open file is read from its start."""
    if isinstance(item, str | os.PathLike):
        with open(item, "rb", buffering=0) as file:
            return file.readall()
    if isinstance(item, torch.Tensor):
        return item.cpu().numpy().tobytes()
    if not hasattr(item, "read"):
        return bytes(item)
    if isinstance(item, io.TextIOBase):
        raise TypeError("the file is open as text; open it with 'rb'")
    opened = cast(io.BufferedIOBase, item)
    if opened.seekable():
        opened.seek(0)  # as PIL does
    return opened.read()


def name_of(item: object, sample_index: int | None = None) -> Name:
    """Returns the item's path for error messages, or `sample_index` if it has none."""
    if not isinstance(item, str | os.PathLike):
        item = getattr(item, "filename", None) or getattr(item, "name", None)
    return os.fsdecode(item) if isinstance(item, str | os.PathLike) else sample_index


class BadFileError(OSError):
    def __str__(self) -> str:
        return Exception.__str__(self)  # an OSError with a filename would show an errno in place of its text


class UnknownImageError(BadFileError, PIL.UnidentifiedImageError):
    pass


def failure(name: Name, problem: object, kind: type[Exception] = BadFileError) -> Exception:
    """Returns a "cannot decode" error that names the file. Control characters in it are escaped."""
    subject = (
        "the file" if name is None else f"sample {name} of the batch" if type(name) is int else repr(name)
    )
    error = kind(f"cannot decode {subject}: {printable(str(problem))}")
    error.filename = name if isinstance(name, str) else None  # type: ignore[attr-defined]
    return error


def printable(text: str) -> str:
    """Returns the text with its unprintable characters escaped."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def is_too_large(height: int, width: int) -> bool:
    """Returns whether an image of this size exceeds PIL's MAX_IMAGE_PIXELS."""
    return PIL.Image.MAX_IMAGE_PIXELS is not None and height * width > PIL.Image.MAX_IMAGE_PIXELS


def too_large(name: Name) -> Exception:
    """Returns the DecompressionBombError for a file that exceeds MAX_IMAGE_PIXELS."""
    problem = "it claims more pixels than PIL.Image.MAX_IMAGE_PIXELS allows"
    return failure(name, problem, PIL.Image.DecompressionBombError)
