"""Allocates the real tensor for a lazy one, whose pixels are then computed later or in another process."""

from typing import Any

import torch

from .._backends.backend import Group
from .._io.frames import CPU
from .frames import to_contiguous
from .stacks import StridedState, contents_of, real_memory, view_of
from .state import STATE, LazyState
from .tensors import LazyTensor


def allocate(tensor: object, memo: dict[Any, Any]) -> tuple[torch.Tensor, list[Group]] | None:
    """Returns an unwritten CPU tensor to stand for a pending lazy one, and the groups that will write it.

    It has the lazy tensor's real type and attributes, and torchvision's strides if the kernels can write
    those. The lazy tensor is not changed. Tensors that alias each other and are given the same `memo` share a
    storage, and only the first gets its groups. A lazy tensor that has real memory already gives that and no
    groups. Anything that is not a lazy tensor gives None.
    """
    if not isinstance(tensor, LazyTensor):
        return None
    if (state := vars(tensor).get(STATE)) is None:
        return tensor._materialize(), []
    groups: list[Group] = []
    if state not in memo:
        if state.is_materialized:
            real = state.materialize()
        elif (real := real_memory(state)) is not None:
            original = tensor._original()
            real = real.as_subclass(state.kind) if original is None else original
        else:
            real, groups = _allocate_pending(state, memo)
        vars(real).update((name, value) for name, value in vars(tensor).items() if name != STATE)
        memo[state] = real
    return memo[state], groups


def _allocate_pending(state: LazyState, memo: dict[Any, Any]) -> tuple[torch.Tensor, list[Group]]:
    root, groups = state.root, []
    if (key := (root, "storage")) not in memo:
        frames, strides = contents_of(root), root.strides()
        frames = type(frames)([each.copy() for each in frames.pictures], frames.shape, frames.axes)
        whole, groups = frames.allocate(strides, CPU)
        memo[key] = whole, None if whole.stride() == strides else frames.form
    real, canonical_form = memo[key]
    if state is not root and canonical_form and isinstance(state, StridedState):
        shown = view_of(state).coordinates
        *strides, offset = (
            to_contiguous(n, canonical_form) for n in (*shown.stride(), shown.storage_offset())
        )
        real = real.as_strided(shown.shape, strides, offset)
    elif state is not root:
        real = state.take_from(real)
    return real if state is root and state.kind is torch.Tensor else real.as_subclass(state.kind), groups
