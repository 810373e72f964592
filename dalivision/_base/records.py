"""The layout of what Python hands to compiled code."""

import ctypes
from typing import Any

import numpy as np

_NO_BYTES = ctypes.c_char * 0


def record(*names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names])


def address_of(values: Any) -> int:
    """That of a writable, contiguous array of plain numbers, in a third of the time of `ctypes.data`."""
    return ctypes.addressof(_NO_BYTES.from_buffer(values))
