"""Opens the image files of a sample or of a batch, whichever backend goes on to decode them."""

import itertools
import os
from collections.abc import Callable, Sequence

import numpy as np

from .._base.threads import map_on_threads
from .._jit.compiler import as_function
from .compiled.jpeg import HEADER, jpeg_headers
from .compiled.reading import FILE, file_collector, file_reader
from .encoded import Deferred, File, FileItem, Name, name_of, read
from .frames import Pixels
from .images import JpegHeader, Reading, inspect

_FILES_PER_READER = 16  # fewer are read from the page cache sooner than a thread starts
# Of a larger file only the header is read at first, so that a batch does not hold all of them at once.
LARGEST_HELD_FILE = 2**19


def open_file(item: FileItem, name: Name, reading: Reading) -> File | Pixels:
    """Opens one image file. Returns it undecoded if its header gives its shape, and otherwise its pixels."""
    return _open(item, name, reading, as_function(jpeg_headers))


def scan_jpeg(data: bytes) -> JpegHeader | None:
    """Returns the header of a plain, sound JPEG, or None for any other file."""
    return _headers(data, [0, len(data)], as_function(jpeg_headers))[0]


def open_files(items: Sequence[FileItem], reading: Reading, threads: int) -> list[File | Pixels]:
    """Applies `open_file` to a batch of items of one type. Paths are read in parallel."""
    check = as_function(jpeg_headers)
    block, sizes = _read_paths(items, threads) if isinstance(items[0], str | os.PathLike) else _join(items)
    bounds, data = [0, *itertools.accumulate(sizes)], np.frombuffer(block, np.uint8).data
    headers = _headers(block, bounds, check)

    def open_one(index: int) -> File | Pixels:
        name = name_of(items[index], index)
        if not sizes[index]:
            return _open(items[index], name, reading, check)
        return inspect(data[bounds[index] : bounds[index + 1]], name, headers[index], reading)

    return map_on_threads(open_one, range(len(items)), min(threads, sizes.count(0)))


def _open(item: FileItem, name: Name, reading: Reading, check: Callable[..., int]) -> File | Pixels:
    """Opens one file. Of a large file at a path it reads only the header, and the rest on `load`."""

    def open_whole() -> File | Pixels:
        data = read(item)
        return inspect(data, name, *_headers(data, [0, len(data)], check), reading)  # type: ignore[call-arg, arg-type]

    def load() -> File | Pixels:
        found = open_whole()
        return found.load() if isinstance(found, Deferred) else found

    if not isinstance(item, str | os.PathLike) or os.stat(item).st_size <= LARGEST_HELD_FILE:
        return open_whole()
    found = inspect(os.fsdecode(item), name, None, reading)
    if isinstance(found, Deferred) and reading.suits_dali:
        return found._replace(decode=load, library="DALI or PIL")  # type: ignore[arg-type]
    return found


def _headers(
    block: bytes | np.ndarray, bounds: list[int], check: Callable[..., int]
) -> list[JpegHeader | None]:
    """Returns the header of each file in the block, or None where it is not a JPEG that DALI may decode."""
    headers = np.zeros(len(bounds) - 1, HEADER)
    data_at = block if isinstance(block, bytes) else block.ctypes.data
    check(data_at, np.array(bounds).tobytes(), len(headers), headers.ctypes.data)
    return [JpegHeader(h, w, bool(flag), length) if h else None for h, w, flag, length in headers.tolist()]


def _join(items: Sequence[FileItem]) -> tuple[bytes, list[int]]:
    """Returns the files' bytes concatenated, and their sizes. Large files are skipped, with a size of 0."""
    contents = [read(item) if len(item) <= LARGEST_HELD_FILE else b"" for item in items]  # type: ignore[arg-type]
    return b"".join(contents), list(map(len, contents))


def _read_paths(items: Sequence[FileItem], threads: int) -> tuple[bytes | np.ndarray, list[int]]:
    """Reads the paths into one block, as `_join` does. Unreadable files are skipped: `_open` raises later."""
    names = np.frombuffer(os.fsencode("\0".join(["", *map(os.fsdecode, items), ""])), np.uint8)  # type: ignore[arg-type]
    starts = np.flatnonzero(names == 0)[:-1] + 1
    if len(starts) != len(items):
        return b"", [0] * len(items)
    files, read_some, collect = (
        np.zeros(len(items), FILE),
        as_function(file_reader),
        as_function(file_collector),
    )
    files["path"] = names.ctypes.data + starts

    def work(names: np.ndarray) -> None:  # a thread keeps both arrays alive
        read_some(files.ctypes.data, len(files), LARGEST_HELD_FILE, 0)

    readers, block = min(threads, max(len(items) // _FILES_PER_READER, 1)), None
    map_on_threads(work, [names] * readers, readers)
    try:
        block = np.empty(files["size"].sum(), np.uint8)
    finally:
        collect(files.ctypes.data, len(files), 0 if block is None else block.ctypes.data, 0)
    return block, files["size"].tolist()
