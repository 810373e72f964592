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
    """Returns an unwritten CPU tensor for a lazy one, and the pixel work that will fill it.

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
    """Returns a lazy tensor's view of its base's new memory, and the work to fill that, if not in `memo`."""
    root = state.root
    groups: list[Group] = []
    if (key := (root, "memory")) not in memo:
        memo[key], groups = contents_of(root).copy().allocate(root.strides(), CPU)
    real = memo[key]
    if state is not root and isinstance(state, StridedState) and real.stride() != root.strides():
        # The kernels cannot write torchvision's strides, so the memory is in the canonical order.
        shown, form = view_of(state).coordinates, root.own_pictures()[0].form
        strides = [to_contiguous(stride, form) for stride in shown.stride()]
        real = real.as_strided(shown.shape, strides, to_contiguous(int(shown.storage_offset()), form))
    elif state is not root:
        real = state.take_from(real)
    return real if state is root and state.kind is torch.Tensor else real.as_subclass(state.kind), groups
