"""Reads files without the GIL."""

from collections.abc import Callable

import numpy as np
from numba import types

from ..._base.records import record
from ..._jit.casts import u32, u64
from ..._jit.compiler import compiled, helper
from ..._jit.pointers import SIGNATURE, Array, compare_and_swap, copy_values, free, malloc, view
from ..cache import HEADER, LOCATOR, MIXER, PLAINLY

# `path` is a C string. `data` is malloc's, and stays 0 if the file is too large, or could not be read.
FILE = record("is_taken", "path", "data", "size")
_FILE_BYTES, _HEADER_BYTES, _LOCATOR_BYTES = FILE.itemsize, HEADER.size, LOCATOR.size
_READ_ONLY_CLOSE_ON_EXEC, _FROM_THE_END = 0o2000000, 2

_open = types.ExternalFunction("open", types.int32(types.int64, types.int32))
_close = types.ExternalFunction("close", types.int32(types.int32))
_seek = types.ExternalFunction("lseek", types.int64(types.int32, types.int64, types.int32))
_read_at = types.ExternalFunction("pread", types.int64(types.int32, types.int64, types.int64, types.int64))


@helper
def _read(descriptor: int, file: Array, largest: int) -> None:
    size = _seek(descriptor, 0, _FROM_THE_END)
    data = malloc(size) if 0 < size <= largest else 0
    if data and _read_at(descriptor, data, size, 0) == size:
        file.data, file.size = data, size
    else:
        free(data)


@compiled(SIGNATURE)
def file_reader() -> Callable[..., int]:
    def read(files_at: int, count: int, largest: int, unused: int) -> int:
        """Reads the files that no other thread has taken."""
        files = view(files_at, count, FILE)
        for index in range(count):
            if compare_and_swap(files_at + index * _FILE_BYTES, 0, 1) == 0:
                descriptor = _open(files[index].path, _READ_ONLY_CLOSE_ON_EXEC)
                if descriptor >= 0:
                    _read(descriptor, files[index], largest)
                    _close(descriptor)
        return count

    return read


@compiled(SIGNATURE)
def file_collector() -> Callable[..., int]:
    def collect(files_at: int, count: int, block_at: int, unused: int) -> int:
        """Frees what was read, after putting it end to end in the block, if there is one."""
        files = view(files_at, count, FILE)
        for index in range(count):
            file = files[index]
            if block_at:
                copy_values(view(file.data, file.size, np.uint8), view(block_at, file.size, np.uint8))
                block_at += file.size
            free(file.data)
            file.data = 0
        return count

    return collect


@compiled(SIGNATURE)
def row_reader() -> Callable[..., int]:
    def read(locator_at: int, rows_at: int, first: int, count: int) -> int:
        """Reads rows of an entry of the cache, and returns whether they are whole."""
        locator = view(locator_at, 2, np.int64)
        size, descriptor = locator[0], _open(locator_at + _LOCATOR_BYTES, _READ_ONLY_CLOSE_ON_EXEC | PLAINLY)
        if descriptor < 0:
            return 0
        is_whole = _read_at(descriptor, rows_at, count * size, _HEADER_BYTES + first * size) == count * size
        _close(descriptor)
        for row in range(count * is_whole):
            words, total = view(rows_at + row * size, size // 4 - 2, np.uint32), u64(locator[1] + first + row)
            spread = u32(0)
            for index in range(len(words)):
                spread = u32(spread + u32(MIXER))
                total += u64(words[index]) * u64(u32(spread ^ spread >> u32(15) | u32(1)))
            is_whole &= total == view(rows_at + (row + 1) * size - 8, 1, np.uint64)[0]
        return is_whole

    return read
