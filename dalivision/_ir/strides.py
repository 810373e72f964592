"""Infers the strides that torchvision's result would have had, for a picture that user code is about to get.

torch draws noise in memory order, so `randn_like` or `Dropout` gives other values for other strides.
Which strides a functional returns differs between releases and is documented nowhere. So each kind of call
is run once on zeros, and the layout of its result is cached.
"""

import enum
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._base.forks import no_fork
from .._base.recent import Recent
from .steps import Crop, Form, Step, form_after

Strides = tuple[int, ...]
# The real functional that some steps stand for, and its keyword arguments.
FunctionalCall = tuple[Callable[..., torch.Tensor], Mapping[str, Any]]
# A picture's history is a linked list. It starts as the strides of the source, INTERLEAVED, or None for
# contiguous. Each link is a list of: the earlier history, the leading dims, the form, the steps, the call.
History = Any
INTERLEAVED = "interleaved"
_CHOICES = (str, bool, enum.Enum, torch.dtype)


class _Layout(NamedTuple):
    """Strides, apart from the sizes."""

    order: tuple[int, ...]  # the dims, from the largest stride to the smallest
    expanded: tuple[int, ...]  # the dims with a stride of 0
    is_dense: bool


_probed: Recent[Hashable, _Layout | None] = Recent(1024)


@functools.lru_cache(maxsize=1024)
def _strides_of(layout: _Layout, shape: tuple[int, ...]) -> Strides:
    """Returns the strides of a tensor of this layout and shape."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(layout.order):
        if dim not in layout.expanded:
            strides[dim], step = step, step * shape[dim] + (step == 1 and not layout.is_dense)
    return tuple(strides)


def contiguous_strides(shape: Sequence[int]) -> Strides:
    """Returns the strides of a contiguous tensor of this shape."""
    return _strides_of(_Layout(tuple(range(len(shape))), (), True), tuple(shape))


def interleaved_strides(shape: Sequence[int]) -> Strides:
    """Returns the strides of a (..., C, H, W) view of HWC memory."""
    *lead, channels, height, width = range(len(shape))
    return _strides_of(_Layout((*lead, height, width, channels), (), True), tuple(shape))


def strides_after(history: History, shape: Sequence[int]) -> Strides:
    """Returns the strides of torchvision's result, which has this shape."""
    links = []
    while type(history) is list:
        history, *link = history
        links.append(link)
    for lead, form, steps, call in reversed(links):
        before, after = (*lead, *form[:3]), (*lead, *form_after(form, steps)[:3])
        history = _explicit(history, before)
        if not {Crop}.issuperset(map(type, steps)):
            layout = _layout_of(before, history)
            probed = call and _probe(call, steps, form, before, history, layout)
            history = _strides_of(probed or _Layout(layout.order, (), True), after)
    return _explicit(history, shape)


def _explicit(history: History, shape: Sequence[int]) -> Strides:
    """Returns the strides that the start of a history stands for, which may differ by a leading dim of 1."""
    if history is None:
        return contiguous_strides(shape)
    if history is INTERLEAVED:
        return interleaved_strides(shape)
    return (shape[1] * history[0], *history) if len(shape) > len(history) else history[-len(shape) :]


@functools.lru_cache(maxsize=1024)
def _layout_of(shape: tuple[int, ...], strides: Strides) -> _Layout:
    """Returns the layout of a tensor of this shape and these strides."""
    expanded = tuple(dim for dim, stride in enumerate(strides) if stride == 0 and shape[dim] > 1)
    # As in `empty_like`, an expanded dim keeps its place.
    ranked = iter(sorted(set(range(len(shape))) - set(expanded), key=lambda x: (-strides[x], shape[x] == 1)))
    order = tuple(dim if dim in expanded else next(ranked) for dim in range(len(shape)))
    dense = _strides_of(_Layout(order, expanded, True), shape)
    return _Layout(
        order, expanded, all(a == b or n == 1 for a, b, n in zip(dense, strides, shape, strict=True))
    )


def _probe(
    call: FunctionalCall, steps: Sequence[Step], form: Form, shape: Strides, strides: Strides, layout: _Layout
) -> _Layout | None:
    """Returns the layout of the call's result for an input like this one, or None if it cannot be run."""
    functional, arguments = call
    options = tuple(map(_kind_of_argument, arguments, arguments.values()))
    ones = tuple([size == 1 for size in shape])
    key = (functional, options, tuple(map(type, steps)), form.dtype, form.channels, ones, layout)
    if key not in _probed:
        try:
            with no_fork():
                span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
                zeros = torch.zeros(span, dtype=form.dtype, device="cpu").as_strided(shape, strides)
                result = functional(zeros, **arguments)
        except RuntimeError:  # an argument is on a GPU
            return _probed.keep(key, None)
        return _probed.keep(key, _layout_of(result.shape, result.stride()))
    return _probed.get(key)


def _kind_of_argument(name: str, value: object) -> Hashable:
    """Returns as much of an argument as may select a code path."""
    if isinstance(value, _CHOICES):
        return value
    if name == "angle":
        return value % 360 if value % 90 == 0 else None  # type: ignore[operator]
    if isinstance(value, (int, float)):
        return value if value in (0, 1) else float
    return len(value) if isinstance(value, (list, tuple)) else type(value).__name__
