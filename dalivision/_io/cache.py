"""Decoded pixels on disk, filed under a hash of the file's contents and of how it was decoded.

An entry is a checksum, a header, and HWC pixels. Whoever writes it writes the same bytes, and one that is
not whole fails its checksum. So writers need no lock, and one that is killed leaves nothing to clean up.
"""

import contextlib
import functools
import logging
import os
import shutil
import struct
from collections.abc import Callable

import numpy as np
import PIL
import PIL.ImageFile
import torch
import xxhash

from .encoded import FileBytes
from .frames import from_array

_FORMAT = 1
_CHECKSUM_SIZE, _HEADER = 16, struct.Struct("<24s3q")  # the dtype and the shape; 64 bytes in all
_PIXELS_AT = _CHECKSUM_SIZE + _HEADER.size
_RESERVE_SHARE, _LARGEST_RESERVE = 0.1, 10 * 2**30  # of the disk, which stays free
_LARGEST_ENTRY = 2**31
# Neither through a link that someone has put there, nor waiting on a pipe.
_PLAINLY = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


def fetch(folder: str, data: FileBytes, options: object, decode: Callable[[], torch.Tensor]) -> torch.Tensor:
    """The pixels that `decode` gives for this file, from the cache if they are there."""
    decoder = (_FORMAT, PIL.__version__, PIL.ImageFile.LOAD_TRUNCATED_IMAGES, options)
    key = xxhash.xxh3_128_hexdigest(xxhash.xxh3_128_digest(data) + repr(decoder).encode())
    path = f"{folder}/{key[:2]}/{key[2:]}"
    pixels = _read(path, key)
    if pixels is not None:
        return from_array(pixels)
    frame = decode()
    try:
        _write(path, key, frame.permute(1, 2, 0).contiguous().numpy())
    except OSError as error:
        _report(folder, error.strerror or str(error))
    return frame


def _checksum(key: str, *parts: bytes | np.ndarray) -> bytes:
    digest = xxhash.xxh3_128(key.encode())
    for part in parts:
        digest.update(part)  # type: ignore[arg-type]
    return digest.digest()


def _read(path: str, key: str) -> np.ndarray | None:
    try:
        with open(os.open(path, os.O_RDONLY | _PLAINLY), "rb", buffering=0) as file:
            entry = np.empty(min(os.fstat(file.fileno()).st_size, _LARGEST_ENTRY), np.uint8)
            file.readinto(entry)  # type: ignore[arg-type]
    except OSError:
        return None
    if entry[:_CHECKSUM_SIZE].tobytes() != _checksum(key, entry[_CHECKSUM_SIZE:]):
        return None
    dtype, *shape = _HEADER.unpack_from(entry, _CHECKSUM_SIZE)  # type: ignore[arg-type]
    return np.ndarray(shape, dtype.rstrip(b"\0").decode(), entry, _PIXELS_AT)


def _write(path: str, key: str, pixels: np.ndarray) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    disk = shutil.disk_usage(os.path.dirname(path))
    if disk.free - pixels.nbytes < min(disk.total * _RESERVE_SHARE, _LARGEST_RESERVE):
        raise OSError("its disk is nearly full")
    header = _HEADER.pack(pixels.dtype.str.encode(), *pixels.shape)
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | _PLAINLY, 0o666), "wb") as file:
            file.write(_checksum(key, header, pixels) + header)
            file.write(pixels.data)
            file.truncate()
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise


@functools.cache
def _report(folder: str, problem: str) -> None:
    logging.getLogger("dalivision").warning(
        "Decode cannot add to its cache %r (%s), so other files are decoded each time", folder, problem
    )
