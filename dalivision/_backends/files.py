"""Opens the files of a sample or of a batch, whichever backend goes on to decode them."""

import itertools
import os
import threading
from collections.abc import Sequence

import numpy as np
import PIL.Image

from .._io.encoded import Encoded, EncodedItem, JpegHeader, inspect, name_of, read
from .cpu.native.jit import as_function
from .cpu.native.jpeg import HEADER, jpeg_headers
from .cpu.native.reading import FILE, file_collector, file_reader

_FILES_PER_READER = 16  # fewer are read from the page cache sooner than a thread starts


def open_file(
    item: EncodedItem, index: int | None, apply_exif_orientation: bool
) -> Encoded | PIL.Image.Image:
    """The file, left for DALI to decode if it can be trusted with it. `index` is its place in a batch."""
    data = read(item)
    (header,) = _headers(data, [0, len(data)])
    return inspect(data, name_of(item, index), header, apply_exif_orientation)


def open_files(
    items: Sequence[EncodedItem], apply_exif_orientation: bool, threads: int
) -> list[Encoded | PIL.Image.Image]:
    """`open_file` for a batch of items of one type. Paths are read side by side."""
    block, sizes = _read_paths(items, threads) or _read_in_turn(items)
    bounds, data = [0, *itertools.accumulate(sizes)], np.frombuffer(block, np.uint8).data
    headers = _headers(block, bounds)
    return [
        inspect(data[bounds[index] : bounds[index + 1]], name_of(item, index), header, apply_exif_orientation)
        for index, (item, header) in enumerate(zip(items, headers, strict=True))
    ]


def _headers(block: bytes | np.ndarray, bounds: list[int]) -> list[JpegHeader | None]:
    headers = np.zeros(len(bounds) - 1, HEADER)
    data_at = block if isinstance(block, bytes) else block.ctypes.data
    as_function(jpeg_headers)(data_at, np.array(bounds).tobytes(), len(headers), headers.ctypes.data)
    return [
        JpegHeader(height, width, bool(flag)) if height else None for height, width, flag in headers.tolist()
    ]


def _read_in_turn(items: Sequence[EncodedItem]) -> tuple[bytes, list[int]]:
    contents = [read(item) for item in items]
    return b"".join(contents), list(map(len, contents))


def _read_paths(items: Sequence[EncodedItem], threads: int) -> tuple[np.ndarray, list[int]] | None:
    """The files end to end, and their sizes. Anything amiss is left for Python to meet and to name."""
    if not isinstance(items[0], str | os.PathLike):
        return None
    names = np.frombuffer(os.fsencode("\0".join(["", *map(os.fsdecode, items), ""])), np.uint8)  # type: ignore[arg-type]
    starts = np.flatnonzero(names == 0)[:-1] + 1
    if len(starts) != len(items):
        return None
    files, collect = np.zeros(len(items), FILE), as_function(file_collector)
    files["path"] = names.ctypes.data + starts
    read_some = as_function(file_reader)

    def work(names: np.ndarray = names) -> None:  # a thread keeps both arrays alive
        read_some(files.ctypes.data, len(files), 0, 0)

    helpers = [
        threading.Thread(target=work) for _ in range(min(threads, len(items) // _FILES_PER_READER) - 1)
    ]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    block = None
    try:
        if files["data"].all():
            block = np.empty(files["size"].sum(), np.uint8)
    finally:
        collect(files.ctypes.data, len(files), 0 if block is None else block.ctypes.data, 0)
    return None if block is None else (block, files["size"].tolist())
