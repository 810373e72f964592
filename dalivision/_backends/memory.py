"""Allocates results in host memory."""

import ctypes
import mmap
import threading
import weakref

import numpy as np
import torch

_HUGE_PAGE = 2**21
_SMALLEST_MAPPING = 2**17


def new_bytes(size: int) -> torch.Tensor:
    """Returns an unwritten, flat uint8 tensor on the CPU."""
    return with_huge_pages(torch.empty(size, dtype=torch.uint8, device="cpu"))


def with_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Asks Linux to back a large, dense, unwritten CPU tensor with huge pages, as NumPy does. Returns it.

    malloc maps such a tensor afresh each time, and a fault for every 4 KB can take longer than the kernels.
    """
    if tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        size = tensor.data_ptr() + tensor.nbytes - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


class MemoryPool:
    """Allocates a loader's batches, and reuses the pages of those that the user has dropped.

    With malloc, the heap grows without bound if small tensors such as labels are kept: each splits the hole
    that a batch has left. Reused pages also take no page faults.
    """

    def __init__(self) -> None:
        self._free: list[mmap.mmap] = []
        self._returned: list[mmap.mmap] = []  # by finalizers, which may run on any thread at any time
        self._allocated, self._lock = 0, threading.Lock()

    def new_bytes(self, size: int) -> torch.Tensor:
        """Returns an unwritten, flat uint8 tensor on the CPU."""
        if size < _SMALLEST_MAPPING:
            return new_bytes(size)
        with self._lock:
            self._collect()
            self._allocated += size
            if fitting := [each for each in self._free if size <= len(each) <= 1.5 * size]:
                self._free.remove(mapping := min(fitting, key=len))
            else:
                mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
                with_huge_pages(torch.frombuffer(mapping, dtype=torch.uint8))
        array = np.frombuffer(mapping, np.uint8, size)
        weakref.finalize(array, _give_back, weakref.ref(self), mapping).atexit = False
        return torch.from_numpy(array)

    def trim(self) -> None:
        """Unmaps the oldest free pages, down to twice what has been allocated since the last call."""
        with self._lock:
            self._collect()
            while sum(map(len, self._free)) > 2 * self._allocated:
                del self._free[0]
            self._allocated = 0

    def _collect(self) -> None:
        while self._returned:
            self._free.append(self._returned.pop(0))


def _give_back(reference: "weakref.ref[MemoryPool]", mapping: mmap.mmap) -> None:
    if pool := reference():
        pool._returned.append(mapping)
