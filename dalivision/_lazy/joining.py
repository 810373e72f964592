"""`torch.stack` and `torch.cat` of lazy tensors, some of which may be real."""

from collections.abc import Sequence
from typing import Any

import torch

from .._ir.columns import require
from .._ir.strides import Strides, contiguous_strides
from . import frames as layout
from . import stacks
from .frames import CHANNEL, Frames
from .memory_formats import format_strides, suggests_channels_last
from .session import Session
from .state import LazyState


def join(session: Session, items: Sequence[LazyState | torch.Tensor], dim: int, is_new: bool) -> LazyState:
    """Returns the state of `torch.stack`, if the dim `is_new`, or of `torch.cat`. Some items may be real."""
    first = next(item for item in items if isinstance(item, LazyState))
    count = len(first.metadata.shape) + is_new
    require(type(dim) is int and -count <= dim < count, "the dim is out of range")
    dim %= count

    def frames_of(state: LazyState) -> Frames:
        frames = stacks.frames_of(state)
        is_in_order = is_new or min((a for a in frames.axes if a), default=0) == frames.axes[dim]
        return frames if is_in_order or frames.shape[dim] == 1 else frames.select(dim)

    model = frames_of(first)
    parts: list[Frames] = []
    for item in items:
        if isinstance(item, LazyState):
            parts.append(frames_of(item) if parts or item is not first else model)
            continue
        axes = list(model.axes)
        require(item.ndim == len(axes) and item.numel(), "they differ")
        if not is_new:
            axes[dim] = None
            axes[dim] = min(CHANNEL, *filter(None, axes), 0) - 1 if item.shape[dim] > 1 else None
        require(all((a is None) == (n == 1) for a, n in zip(axes, item.shape, strict=True)), "they differ")
        parts.append(layout.frames_of_tensor(item, tuple(axes), model.pictures[0].is_mask))
        parts[-1].pictures[0].snapshot_input()
    frames = layout.join(parts, dim, is_new)
    return stacks.state_for(session, frames, _joined_strides(items, frames.shape, dim, is_new))


def _joined_strides(items: Sequence[Any], shape: tuple[int, ...], dim: int, is_new: bool) -> Strides:
    """Returns the strides of a concatenation. torch stacks by concatenating, and then splits the dim."""
    is_split = is_new and dim < len(shape) - 1
    merged = (*shape[:dim], shape[dim] * shape[dim + 1], *shape[dim + 2 :]) if is_split else shape

    def is_last(item: Any) -> bool:
        own = (
            (item.metadata.shape, item.strides())
            if isinstance(item, LazyState)
            else (item.shape, item.stride())
        )
        return suggests_channels_last(*own)

    if len(merged) not in (4, 5) or is_new is not is_split or not all(map(is_last, items)):
        return contiguous_strides(shape)
    memory_format = torch.channels_last if len(merged) == 4 else torch.channels_last_3d
    return stacks.meta(merged, format_strides(merged, memory_format)).view(shape).stride()
