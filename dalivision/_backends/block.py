"""A block of bytes that crosses between processes as one anonymous file."""

import ctypes
import mmap
import os
import sys
from multiprocessing import resource_sharer
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

ALIGNMENT = 64
# Passing a descriptor takes a handshake over a socket, in which a pipe would carry about this much.
_MAX_INLINE_BYTES = 2**16
_MAX_PIECES_PER_WRITE = 1024  # Linux's IOV_MAX
_CLOSE_ON_EXEC = 1


class Block:
    """Bytes that one process appends to, and then any process reads.

    multiprocessing sends a large block as a memfd, which does not count against /dev/shm and which the kernel
    frees with its last user. Any other pickler copies the bytes.
    """

    def __init__(self, memory: Any = None) -> None:
        self._pieces: list[Any] = []
        self._memory, self._size = memory, 0 if memory is None else len(memory)

    def append(self, data: bytes | memoryview | np.ndarray) -> slice:
        """Adds flat bytes at an aligned offset, and returns where. They must not be modified afterwards."""
        if padding := -self._size % ALIGNMENT:
            self._pieces.append(bytes(padding))
        start = self._size + padding
        self._pieces.append(data)
        self._size = start + len(data)
        return slice(start, self._size)

    def read(self) -> memoryview:
        """Returns all the bytes. Nothing can be appended after that."""
        if self._memory is None:
            self._memory, self._pieces = bytearray().join(self._pieces), []
        return memoryview(self._memory)

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (bytearray(self.read()),)

    def _reduce_to_descriptor(self) -> tuple[Any, ...]:
        if self._size > _MAX_INLINE_BYTES:
            # A queue pickles on a thread of its own, where an error would lose the batch and hang its reader.
            try:
                return _attach, (_share(self._pieces or [self._memory]),)
            except OSError:
                pass
        return self.__reduce__()


def _share(pieces: list[Any]) -> resource_sharer.DupFd:
    """Writes the pieces to a new memfd, and returns a handle with which another process takes it over."""
    # `os.memfd_create` is missing from Pythons that were built for an old glibc, such as conda's.
    descriptor = ctypes.CDLL(None).memfd_create(b"dalivision", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError("memfd_create failed")
    try:
        for first in range(0, len(pieces), _MAX_PIECES_PER_WRITE):
            part = pieces[first : first + _MAX_PIECES_PER_WRITE]
            if os.writev(descriptor, part) != sum(map(len, part)):
                raise OSError("the write was cut short")
        return resource_sharer.DupFd(descriptor)
    finally:
        os.close(descriptor)


def _attach(handle: resource_sharer.DupFd) -> Block:
    descriptor = handle.detach()
    try:
        return Block(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    finally:
        os.close(descriptor)


if sys.platform == "linux":
    ForkingPickler.register(Block, Block._reduce_to_descriptor)
