"""The layout of what Python hands to compiled code."""

import ctypes
from typing import Any

import numpy as np

_NO_BYTES = ctypes.c_char * 0


def record(*names: str) -> np.dtype:
    """Returns a structured dtype with an int64 field for each name."""
    return np.dtype([(name, np.int64) for name in names])


def address_of(values: Any) -> int:
    """Returns the address of a writable, contiguous buffer, in a third of the time of `ctypes.data`."""
    return ctypes.addressof(_NO_BYTES.from_buffer(values))
