"""The layout of what Python hands to compiled code."""

import numpy as np


def record(*names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names])
