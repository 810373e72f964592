"""Draws from torch's generator, and stand-ins for torchvision's own drawing functions to measure."""

import functools
import threading
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import query_chw, query_size

from .._picture import PIL_IMAGE, Picture
from .._sample import Sample

# A tensor of one value to draw into, and a way to read that value by the index 0.
Cell = tuple[torch.Tensor, Any]


class _Cells(threading.local):
    """Making a tensor for a draw, and reading it with `item`, take twice as long as the draw itself."""

    def __init__(self) -> None:
        real, whole = np.zeros(1, np.float32), np.zeros(1, np.int64)
        with torch.inference_mode(False):
            self.real = torch.from_numpy(real), real.data
            self.whole = torch.from_numpy(whole), whole.data


_cells = _Cells()


def _has_usual_defaults() -> bool:
    """Whether `torch.rand` would give a plain float32 tensor on the CPU."""
    return torch.get_default_dtype() is torch.float32 and not (
        torch._C._is_torch_function_mode_enabled() or torch._C._are_functorch_transforms_active()
    )


def real_cell() -> Cell:
    return _cells.real if _has_usual_defaults() else (fresh := torch.empty(1), fresh)


def fires(sample: Sample, p: float, on_tie: bool = False) -> bool:
    """Whether a transform of probability `p` applies. It draws even when `p` is 0 or 1."""
    return sample.flip_coin(is_below(p, on_tie))


def is_below(p: float, on_tie: bool = False) -> bool:
    cell, values = real_cell()
    cell.uniform_()
    value = float(values[0])
    if abs(value - p) > 1e-6:
        return value < p
    return bool(cell <= p if on_tie else cell < p)  # torch compares in the draw's precision


def below(bound: int) -> int:
    if not _has_usual_defaults():
        return int(torch.randint(bound, ()))
    cell, values = _cells.whole
    cell.random_(bound)
    return values[0]


def uniform(low: float, high: float) -> float:
    cell, values = real_cell()
    cell.uniform_(low, high)
    return float(values[0])


@functools.lru_cache(maxsize=256)
def _hollow(shape: tuple[int, ...], kind: type) -> torch.Tensor:
    return torch.empty(shape, device="meta").as_subclass(tv_tensors.Image if kind is PIL_IMAGE else kind)


def stand_in(leaf: Any) -> Any:
    """Something of the leaf's type and shape."""
    if type(leaf) is not Picture:
        return leaf
    return _hollow(leaf.shape, leaf.kind) if leaf.original is None else leaf.original


def stand_ins(sample: Sample) -> list[Any]:
    return [stand_in(sample.leaves[index]) for index in sample.targets]


def make_params(transform: Any, sample: Sample) -> dict[str, Any]:
    return transform.make_params(stand_ins(sample))


def size_of(sample: Sample) -> tuple[int, int]:
    """The height and width that all targets share."""
    return query_size(stand_ins(sample)) if sample.only is None else sample.only.form[1:3]


def channels_of(sample: Sample) -> int:
    return query_chw(stand_ins(sample))[0] if sample.only is None else sample.only.form.channels
