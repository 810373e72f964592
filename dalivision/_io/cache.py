"""Decoded pixels on disk, filed under a hash of the file's contents and of how it was decoded.

An entry is a header and the picture's rows. A row holds its channels one after the other, then zeros up to a
multiple of 8 bytes, and last its own checksum. So the kernels read and check only the rows that they need.
Whoever writes an entry writes the same bytes, and what is not whole fails its checksum. So writers need no
lock, and one that is killed leaves nothing to clean up.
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

# Format 1 had one checksum over HWC pixels. Its entries have the same names, and so are written over.
_FORMAT, _NAMING = 2, 1
HEADER = struct.Struct("<q32s3q")  # the format, the dtype, and the channels, height and width
LOCATOR = struct.Struct("<qQ")  # a row's size, and the seed of the checksums. A path follows, as a C string
MIXER = 0x9E3779B1
_RESERVE_SHARE, _LARGEST_RESERVE = 0.1, 10 * 2**30  # of the disk, which stays free
_LARGEST_ENTRY = 2**31
_DTYPES = {str(each).encode(): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
# Neither through a link that someone has put there, nor waiting on a pipe.
PLAINLY = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


def locator(
    folder: str, data: FileBytes, options: object, shape: tuple[int, ...], dtype: torch.dtype
) -> bytes:
    """What compiled code needs to read rows of this file's entry, if there is one."""
    key = _key(data, options)
    seed = _seed(key, _header(shape, dtype))
    return b"%b%b\0" % (LOCATOR.pack(row_size(shape, dtype), seed), os.fsencode(_path(folder, key)))


def row_size(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return (shape[0] * shape[2] * dtype.itemsize + 7) // 8 * 8 + 8


def fetch(folder: str, data: FileBytes, options: object, decode: Callable[[], torch.Tensor]) -> torch.Tensor:
    """The pixels that `decode` gives for this file, from the cache if they are there."""
    key = _key(data, options)
    if (frame := _read(_path(folder, key), key)) is None:
        frame = decode()
        try:
            _write(_path(folder, key), key, frame)
        except OSError as error:
            _report(folder, error.strerror or str(error))
    return frame


def _key(data: FileBytes, options: object) -> str:
    decoder = _described(PIL.ImageFile.LOAD_TRUNCATED_IMAGES, options)
    return xxhash.xxh3_128_hexdigest(xxhash.xxh3_128_digest(data) + decoder)


@functools.lru_cache(64, typed=True)
def _described(loads_truncated: bool, options: object) -> bytes:
    return repr((_NAMING, PIL.__version__, loads_truncated, options)).encode()


def _path(folder: str, key: str) -> str:
    return f"{folder}/{key[:2]}/{key[2:]}"


@functools.lru_cache(1024)
def _header(shape: tuple[int, ...], dtype: torch.dtype) -> bytes:
    return HEADER.pack(_FORMAT, str(dtype).encode(), *shape)


def _seed(key: str, header: bytes) -> int:
    """It ties each row to its entry and to the header, which needs no checksum of its own."""
    return xxhash.xxh3_64_intdigest(key.encode() + header)


def _checksums(rows: np.ndarray, seed: int) -> np.ndarray:
    """A row's words of 32 bits, each times a scrambled weight; plus the seed and the row's index."""
    words = rows[:, :-8].view(np.uint32)
    spread = np.arange(1, words.shape[1] + 1, dtype=np.uint32) * np.uint32(MIXER)
    weights = (spread ^ spread >> 15 | 1).astype(np.uint64)
    return np.einsum("ij,j", words, weights) + np.arange(len(rows), dtype=np.uint64) + np.uint64(seed)


def _pixels_in(rows: np.ndarray, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    channels, _, width = shape
    values = torch.from_numpy(rows).view(dtype)[:, : channels * width]
    return values.unflatten(1, (channels, width)).transpose(0, 1)


def _read(path: str, key: str) -> torch.Tensor | None:
    try:
        with open(os.open(path, os.O_RDONLY | PLAINLY), "rb", buffering=0) as file:
            entry = np.empty(min(os.fstat(file.fileno()).st_size, _LARGEST_ENTRY), np.uint8)
            file.readinto(entry)  # type: ignore[arg-type]
        header = entry[: HEADER.size].tobytes()
        version, name, *shape = HEADER.unpack(header)
        dtype = _DTYPES[name.rstrip(b"\0")]
    except (OSError, struct.error, KeyError):
        return None
    size = row_size(tuple(shape), dtype)
    if version != _FORMAT or min(shape) < 1 or len(entry) != HEADER.size + shape[1] * size:
        return None
    rows = entry[HEADER.size :].reshape(-1, size)
    is_whole = np.array_equal(rows.view(np.uint64)[:, -1], _checksums(rows, _seed(key, header)))
    return _pixels_in(rows, tuple(shape), dtype) if is_whole else None


def _write(path: str, key: str, frame: torch.Tensor) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    disk = shutil.disk_usage(os.path.dirname(path))
    # ramfs and some network file systems report a size of zero.
    if disk.total and disk.free - frame.nbytes < min(disk.total * _RESERVE_SHARE, _LARGEST_RESERVE):
        with contextlib.suppress(OSError):
            os.unlink(path)  # what is there is damaged, or of format 1
        raise OSError("its disk is nearly full")
    header = _header(frame.shape, frame.dtype)
    rows = np.zeros((frame.shape[1], row_size(frame.shape, frame.dtype)), np.uint8)
    _pixels_in(rows, frame.shape, frame.dtype).numpy()[:] = frame.numpy()
    rows.view(np.uint64)[:, -1] = _checksums(rows, _seed(key, header))
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | PLAINLY, 0o666), "wb") as file:
            file.write(header)
            file.write(rows.data)
            file.truncate()
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise


@functools.cache
def _report(folder: str, problem: str) -> None:
    logging.getLogger("dalivision").warning(
        "dalivision cannot add to the cache %r (%s), so other files are decoded each time", folder, problem
    )
