"""An operator and its parameters, and what the functions that build operators share."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from nvidia.dali import fn, math
from nvidia.dali.data_node import DataNode
from nvidia.dali.types import DALIDataType

DTYPES = {
    torch.uint8: DALIDataType.UINT8,
    torch.float16: DALIDataType.FLOAT16,
    torch.float32: DALIDataType.FLOAT,
    torch.float64: DALIDataType.FLOAT64,
}
TORCH_DTYPES = {theirs: ours for ours, theirs in DTYPES.items()}


class Parameter(NamedTuple):
    """One sample's array for an input of the graph. Its values are flat."""

    values: Sequence[float]
    dtype: type
    shape: tuple[int, ...] = ()
    is_operand: bool = False  # it is computed with beside the pixels, and so is needed on their device


class Operator(NamedTuple):
    """`build(frames, *fixed, **drawn)` adds it to a graph, with each drawn parameter as an input."""

    build: Callable[..., DataNode]
    fixed: tuple[Hashable, ...]
    drawn: dict[str, Parameter]


def floats(*values: float, shape: tuple[int, ...] | None = None) -> Parameter:
    """A scalar if there is one value, and else a vector, unless a shape is given."""
    return Parameter(values, np.float32, shape or (len(values),) * (len(values) > 1))


def ints(*values: int, shape: tuple[int, ...] | None = None) -> Parameter:
    return floats(*values, shape=shape)._replace(dtype=np.int32)


def scalar(value: float, dtype: type = np.float32) -> Parameter:
    return Parameter((value,), dtype, (), is_operand=True)


def per_channel(values: Sequence[float]) -> Parameter:
    return Parameter(values, np.float32, (1, len(values), 1, 1), is_operand=True)


def as_float(frames: DataNode, dtype: torch.dtype) -> DataNode:
    return frames if dtype is torch.float32 else fn.cast(frames, dtype=DALIDataType.FLOAT)


def rounded(values: DataNode, dtype: torch.dtype) -> DataNode:
    return values if dtype is torch.float32 else fn.cast(values, dtype=DTYPES[dtype])


def clamped(values: DataNode, dtype: torch.dtype) -> DataNode:
    """Clamps to the dtype's range and truncates to a level. DALI's cast saturates, but rounds."""
    return math.clamp(values, 0.0, 1.0) if dtype is torch.float32 else rounded(math.floor(values), dtype)
