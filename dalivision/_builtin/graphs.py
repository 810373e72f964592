"""Operators, and the graphs that are chains of them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from nvidia.dali import fn, math
from nvidia.dali.data_node import DataNode
from nvidia.dali.types import DALIDataType

from .._decoder import decoded_window
from .._executor import share_random_value

DTYPES = {
    torch.uint8: DALIDataType.UINT8,
    torch.float16: DALIDataType.FLOAT16,
    torch.float32: DALIDataType.FLOAT,
    torch.float64: DALIDataType.FLOAT64,
}
TORCH_DTYPES = {theirs: ours for ours, theirs in DTYPES.items()}


class Operator(NamedTuple):
    """`build(frames, *fixed, **drawn)` adds it to a graph, with each drawn array as an input."""

    build: Callable[..., DataNode]
    fixed: tuple[Hashable, ...]
    drawn: dict[str, np.ndarray]
    layout: str = "FCHW"
    is_host_only: bool = False


class Structure(NamedTuple):
    """All that a graph depends on. A `dtype` of None stands for encoded files."""

    device: str
    dtype: torch.dtype | None
    layout: str
    chain: tuple[tuple[Callable[..., DataNode], tuple[Hashable, ...], tuple[str, ...]], ...]


def structure_of(operators: Sequence[Operator], device: str, dtype: torch.dtype | None) -> Structure:
    chain = tuple((each.build, each.fixed, tuple(each.drawn)) for each in operators)
    return Structure(device, dtype, operators[0].layout if operators else "FCHW", chain)


def input_name(position: int, name: str) -> str:
    return f"{name}_{position}"


def frames_input(name: str, device: str, layout: str = "FCHW") -> DataNode:
    # Memory that DALI shares on a GPU, it reads without waiting for the stream that writes it.
    return fn.external_source(name=name, device=device, layout=layout, no_copy=device == "cpu")


def define(structure: Structure) -> DataNode:
    if structure.dtype is None:
        image = fn.transpose(decoded_window(structure.device), perm=[2, 0, 1])
        frames = fn.expand_dims(image, axes=0, new_axis_names="F")
    else:
        frames = frames_input("frames", structure.device, structure.layout)
    owners = fn.external_source(name="owners")
    for position, (build, fixed, names) in enumerate(structure.chain):
        inputs = {name: fn.external_source(name=input_name(position, name)) for name in names}
        frames = build(
            frames, *fixed, **{name: share_random_value(node, owners) for name, node in inputs.items()}
        )
    return frames


def floats(*values: Any) -> np.ndarray:
    return np.array(values[0] if len(values) == 1 else values, np.float32)


def ints(*values: Any) -> np.ndarray:
    return np.array(values[0] if len(values) == 1 else values, np.int32)


def per_channel(values: Sequence[float]) -> np.ndarray:
    return np.array(values, np.float32).reshape(1, -1, 1, 1)


def as_float(frames: DataNode, dtype: torch.dtype) -> DataNode:
    return frames if dtype is torch.float32 else fn.cast(frames, dtype=DALIDataType.FLOAT)


def rounded(values: DataNode, dtype: torch.dtype) -> DataNode:
    return values if dtype is torch.float32 else fn.cast(values, dtype=DTYPES[dtype])


def clamped(values: DataNode, dtype: torch.dtype) -> DataNode:
    """Clamps to the dtype's range and truncates to a level. DALI's cast saturates, but rounds."""
    return math.clamp(values, 0.0, 1.0) if dtype is torch.float32 else rounded(math.floor(values), dtype)
