"""Allocates results in host memory."""

import ctypes
import mmap

import torch

_HUGE_PAGE = 2**21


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
