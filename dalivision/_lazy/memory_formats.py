"""torch's rules for the strides of a new tensor."""

import functools
from collections.abc import Sequence

import torch

from .._ir.columns import require
from .._ir.steps import Copy, Form
from .._ir.strides import Strides, contiguous_strides, strides_after

_DIMS_OF_FORMAT = {torch.channels_last: 4, torch.channels_last_3d: 5}


def format_strides(shape: Sequence[int], memory_format: torch.memory_format) -> Strides:
    """Returns the strides of a new tensor in a memory format, and declines if torch refuses that."""
    if memory_format is torch.contiguous_format:
        return contiguous_strides(shape)
    require(_DIMS_OF_FORMAT.get(memory_format) == len(shape), "the format is for another number of dims")
    first, *others, channel = contiguous_strides((shape[0], *shape[2:], shape[1]))
    return (first, channel, *others)


def is_contiguous(shape: Sequence[int], strides: Strides, memory_format: torch.memory_format) -> bool:
    expected = format_strides(shape, memory_format)
    return all(a == b or size == 1 for a, b, size in zip(strides, expected, shape, strict=True))


@functools.lru_cache(256)
def dense_strides(shape: tuple[int, ...], strides: Strides) -> Strides:
    """Returns strides without gaps that keep the order of the dims in memory, as `empty_like` does."""
    spare = max(3 - len(shape), 0)
    *lead, channels, height, width = padded = (1,) * spare + shape
    form, padded_strides = Form(channels, height, width, torch.uint8), (2**62,) * spare + strides
    return strides_after([padded_strides, lead, form, (Copy(),), None], padded)[spare:]


def indexed_strides(shape: tuple[int, ...], strides: Strides, dim: int) -> Strides:
    """Returns the strides of the result, of this shape, of indexing a dim of a tensor with a list.

    That dim keeps its place in memory, as an expanded one does, even if one index is left.
    """
    doubled = (*shape[:dim], 2 * shape[dim], *shape[dim + 1 :])
    dense = dense_strides(doubled, (*strides[:dim], 0, *strides[dim + 1 :]))
    return tuple(stride // 2 if stride > dense[dim] else stride for stride in dense)


def suggests_channels_last(shape: Sequence[int], strides: Strides) -> bool:
    """Returns whether torch takes a tensor of 4 or 5 dims for channels-last, although it may have gaps."""
    least = strides[1]
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if not least or strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True
