"""Hooks that return lazy images from `PIL.Image.open` and torchvision's decoders, in a lazy loader.

The file's bytes are read at once. It stays undecoded only if a scan finds nothing amiss, so a broken file
still raises where it would have: inside the dataset.
"""

import functools
import io
import os
import struct
import zlib
from typing import Any

import numpy as np
import PIL.Image
import torch
from torchvision.io import ImageReadMode
from torchvision.io import image as torchvision_io

from .._base import availability
from .._base.options import Settings
from .._io.encoded import FILE_ERRORS, File, Name, name_of
from .._io.images import Reading, inspect
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.strides import INTERLEAVED
from . import pil, tensors
from .hooks import Function, hook
from .session import ApplyTransform, Session, current_session, outside_sessions
from .state import LazyState

if availability.UNAVAILABLE_REASON is None:
    from .._io.files import scan_jpeg

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_PNG_CHUNK = struct.Struct(">I4s")  # its length and its name


class FileSession(Session):
    """A session in which images are lazy from the moment that they are opened.

    Attributes:
        reading: how its files are decoded, which may be through a cache.
        opened: how many files it has left undecoded, and how many it has left to their own library.
        suspects: the names of the latest sample's JPEGs and PNGs in which the scan has found something amiss.
    """

    def __init__(self, settings: Settings, apply: ApplyTransform, cache: str | None) -> None:
        super().__init__(settings, apply, adopts=True)
        self.reading, self.opened = Reading(cache=cache), [0, 0]
        self.suspects: list[Name] = []

    def forget(self) -> None:
        """Drops its records of images, steps and calls, which would grow with each batch."""
        self.images, self.steps, self.forced = [], [], []


@hook(PIL.Image, "open")
def _open_lazily(original: Function) -> Function:
    """Returns a `PIL.Image.open` that gives an undecoded lazy image for an intact RGB JPEG or PNG."""

    def open_image(fp: Any, *arguments: Any, **keywords: Any) -> Any:
        session = current_session()
        if not isinstance(session, FileSession):
            return original(fp, *arguments, **keywords)
        data = _read(fp)
        if file := data and _undecoded(data, name_of(fp), session):
            image = original(io.BytesIO(data), *arguments, **keywords)
            if image.mode == "RGB" and image.format in ("JPEG", "PNG"):
                image.filename = os.fspath(fp) if isinstance(fp, str | bytes | os.PathLike) else ""
                picture = Picture(file, None)
                picture.kind, picture.original = PIL_IMAGE, image
                session.opened[0] += 1
                return pil.wrap(LazyState(session, picture))
        session.opened[1] += 1
        return original(fp, *arguments, **keywords)

    return open_image


def _decode_lazily(signatures: tuple[bytes, ...], original: Function) -> Function:
    """Returns the replacement for a decoder of torchvision's that takes files with these signatures."""

    def decode(input: Any, mode: Any = ImageReadMode.UNCHANGED, *arguments: Any, **keywords: Any) -> Any:
        session = current_session()
        if not isinstance(session, FileSession):
            return original(input, mode, *arguments, **keywords)
        is_bytes = (
            type(input) is torch.Tensor and input.is_cpu and (input.ndim, input.dtype) == (1, torch.uint8)
        )
        is_path = len(signatures) > 1 and isinstance(input, str | os.PathLike)
        data = input.numpy().tobytes() if is_bytes else _read(input) if is_path else b""
        name = mode.upper() if isinstance(mode, str) else getattr(mode, "name", None)
        is_plain = all(each in (False, "cpu") for each in (*arguments, *keywords.values()))
        if data.startswith(signatures) and is_plain and name in ("RGB", "UNCHANGED") and _decodes_as_pil():
            file = _undecoded(data, name_of(input), session)
            if file and (name == "RGB" or outside_sessions(PIL.Image.open, io.BytesIO(data)).mode == "RGB"):
                picture = Picture(file, None)
                picture.kind, picture.history = torch.Tensor, INTERLEAVED
                session.opened[0] += 1
                return tensors.wrap(LazyState(session, picture))
        session.opened[1] += 1
        return original(input, mode, *arguments, **keywords)

    return decode


for _name, _signatures in ("decode_image", (_JPEG, _PNG)), ("decode_jpeg", (_JPEG,)), ("decode_png", (_PNG,)):
    hook(torchvision_io, _name)(functools.partial(_decode_lazily, _signatures))


def _read(source: Any) -> bytes:
    """Returns the contents of a JPEG or PNG, and b"" for anything else, or for what cannot be read twice."""
    try:
        if isinstance(source, str | bytes | os.PathLike):
            if not os.path.isfile(source):
                return b""
            with open(source, "rb", buffering=0) as file:
                return _read(file)
        source.seek(0)
        if not source.read(len(_PNG)).startswith((_JPEG, _PNG)):
            return b""
        source.seek(0)
        return bytes(source.read())
    except (OSError, AttributeError, TypeError, ValueError):  # the real function reports it
        return b""


def _undecoded(data: bytes, name: Name, session: FileSession) -> File | None:
    """Returns the file to decode later, or None if it is unusual or may be broken."""
    if availability.UNAVAILABLE_REASON:
        return None
    header = scan_jpeg(data) if data.startswith(_JPEG) else None
    if not (header or _is_intact_png(data)):
        session.suspects.append(name)
        return None
    try:
        file = outside_sessions(inspect, data, name, header, session.reading)
    except FILE_ERRORS:
        return None
    return file if isinstance(file, File) else None


def _is_intact_png(data: bytes) -> bool:
    """Returns whether it is a still, opaque 8-bit RGB PNG with right checksums and no trailing metadata."""
    if not data.startswith(_PNG) or data[24:26] != b"\x08\x02":
        return False
    start, names, view = len(_PNG), [], memoryview(data)
    while start + _PNG_CHUNK.size < len(data):
        length, name = _PNG_CHUNK.unpack_from(data, start)
        end = start + _PNG_CHUNK.size + length
        if zlib.crc32(view[start + 4 : end]).to_bytes(4, "big") != data[end : end + 4]:
            return False
        names.append(name)
        start = end + 4
    is_plain = b"IDAT" in names and {b"tRNS", b"acTL"}.isdisjoint(names)
    return is_plain and names[-1] == b"IEND" and set(names[names.index(b"IDAT") : -1]) == {b"IDAT"}


@functools.cache
def _decodes_as_pil() -> bool:
    """Returns whether torchvision's JPEG library gives Pillow's pixels, as all builds of libjpeg-turbo do."""
    noise = np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8)
    PIL.Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
    theirs = torch.ops.image.decode_jpeg(torch.frombuffer(file.getbuffer(), dtype=torch.uint8), 0, False)
    return np.array_equal(theirs.permute(1, 2, 0), outside_sessions(PIL.Image.open, file))
