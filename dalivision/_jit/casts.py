"""Casts to machine numbers. Numba widens integers to 64 bits unless cast back, which halves the lanes.

They are typed loosely, so that annotations may call their results `int` and `float`.
"""

from typing import Any

import numpy as np

u8: Any = np.uint8
u16: Any = np.uint16
u32: Any = np.uint32
u64: Any = np.uint64
i32: Any = np.int32
i64: Any = np.int64
f32: Any = np.float32
f64: Any = np.float64
