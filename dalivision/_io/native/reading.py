"""Reads files without the GIL."""

from collections.abc import Callable

import numpy as np
from numba import types

from ..._base.records import record
from ..._jit.compiler import compiled, helper
from ..._jit.pointers import SIGNATURE, Array, compare_and_swap, copy_values, free, malloc, view

# `path` is a C string. `data` is malloc's, and stays 0 if the file is too large, or could not be read.
FILE = record("is_taken", "path", "data", "size")
_FILE_BYTES = FILE.itemsize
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
