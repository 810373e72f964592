"""The calls that keep a tensor lazy. `KNOWN_CALLS` is the one place to add another.

A handler takes the tensor's state, the call and its other arguments. It returns the state of the result, a
tuple of those or a real value. For what it cannot match it declines, and then the tensor is materialized.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode

from .._ir.columns import require
from .._ir.picture import PIXEL_DTYPES, Picture
from .._ir.steps import Arithmetic, Channels, Crop, Flip, Step
from .._ir.strides import contiguous_strides
from .._registry.registry import Api
from .._rules.torchvision import convert, crops, resizes
from . import arithmetic, stacks
from . import frames as layout
from .frames import CHANNEL, COLUMN, COPY, ROW, Frames
from .memory_formats import (
    dense_strides,
    format_strides,
    indexed_strides,
    is_contiguous,
)
from .session import Session
from .stacks import StridedState, View
from .state import LazyState


class Call(NamedTuple):
    """A call of one of torch's functions on a lazy tensor.

    Attributes:
        kind: the type of its result.
        is_reflected: the lazy tensor is its second argument, and not its first.
    """

    name: str
    function: Any
    kind: type
    is_reflected: bool = False


def _is_plain(state: LazyState) -> bool:
    """Returns whether a lazy tensor is a single image, no strided view, and seems to be (..., C, H, W)."""
    if type(state) is not LazyState:
        return False
    picture = state.root.described
    return (
        picture.owns_source or not picture.is_view or layout.guess_image_dims(picture.shape) is layout.UPRIGHT
    )


def _outline(state: LazyState, call: Call) -> Picture:
    """Returns a pending image of the tensor's shape to choose steps for. Declines to unwrap a Mask."""
    picture = state.outline_for_steps()
    require(call.kind is state.kind or not picture.is_mask, "a mask has no dim for its channel")
    return picture


def _with_steps(state: LazyState, frames: Frames, steps: Sequence[Step], kind: type) -> LazyState:
    """Appends steps to `frames`, and returns them as a new dense lazy tensor in `state`'s memory order."""
    stacks.append_steps(state.session, frames, steps)
    return stacks.state_for(state.session, frames, dense_strides(frames.shape, state.strides()), kind)


def _unchanged(state: LazyState, call: Call) -> LazyState:
    """Returns the lazy result of a no-op call: the same state, or an alias if a tv_tensor is unwrapped."""
    if call.kind is state.kind:
        return state
    require(state.kind is not tv_tensors.Mask, "a mask has no dim for its channel")
    return state.view((), call.kind)


def _pointwise(state: LazyState, call: Call, steps: Sequence[Step]) -> LazyState:
    """Returns the lazy result of elementwise steps, such as a cast, or the tensor itself for no steps."""
    if not steps:
        return _unchanged(state, call)
    if _is_plain(state):
        return state.after(_outline(state, call), steps, call.kind)
    return _with_steps(state, stacks.frames_of(state), steps, call.kind)


def _calculate(state: LazyState, call: Call, /, *arguments: Any, **keywords: Any) -> LazyState:
    """Records arithmetic or `clamp` on a lazy tensor as steps, in place or not, and returns the result."""
    name, function, kind, is_reflected = call
    frames, ndim = None, len(state.metadata.shape)
    channel_dim: int | None = CHANNEL
    if _is_plain(state):
        picture = _outline(state, call)
    else:
        frames = stacks.frames_of(state)
        picture = frames.pictures[0]
        channel_dim = frames.axes.index(CHANNEL) - ndim if CHANNEL in frames.axes else None
    steps = arithmetic.steps_of(picture, name, function, arguments, keywords, is_reflected, ndim, channel_dim)
    if not arithmetic.is_in_place(name):
        return (
            state.after(picture, steps, kind) if frames is None else _with_steps(state, frames, steps, kind)
        )
    if isinstance(state, StridedState):
        state.write_through(steps)
    else:
        state.apply_in_place(picture, steps)
    return _unchanged(state, call)


def _to(state: LazyState, call: Call, /, *arguments: Any, copy: bool = False, **keywords: Any) -> LazyState:
    """Handles `Tensor.to` lazily as a cast or copy. Declines another device or a memory format."""
    require(not any(isinstance(each, torch.Tensor | bool) for each in arguments), "it follows a tensor")
    device, dtype, _, memory_format = torch._C._nn._parse_to(*arguments, **keywords)
    require(device in (None, state.metadata.device) and memory_format is None, "it moves the pixels")
    return _pointwise(state, call, _cast_steps(state, dtype or state.metadata.dtype) or COPY * copy)


def _cast_steps(state: LazyState, dtype: torch.dtype) -> Sequence[Step]:
    """Returns the steps that cast to a dtype, without scaling."""
    picture = state.pending_pictures()[0]
    require(dtype is picture.form.dtype or not picture.is_mask, "it converts a mask")
    return convert.to_dtype(picture, Api.V2, dtype, scale=False)


_DTYPES = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16, "double": torch.float64}
_DTYPES |= {"byte": torch.uint8}


def _cast(state: LazyState, call: Call, /) -> LazyState:
    """Handles `float()`, `half()`, `byte()` and the like lazily, as a cast without scaling."""
    return _pointwise(state, call, _cast_steps(state, _DTYPES[call.name]))


def _cpu(state: LazyState, call: Call, /) -> LazyState:
    """Handles `Tensor.cpu` as a no-op for a lazy CPU tensor, and declines for any other."""
    return _to(state, call, "cpu")


def _clone(state: LazyState, call: Call, /) -> LazyState:
    return _pointwise(state, call, COPY)


def _detach(state: LazyState, call: Call, /) -> LazyState:
    return state.view((), call.kind)


def _requires_grad(state: LazyState, call: Call, /, requires_grad: bool = True) -> LazyState:
    """Handles `requires_grad_(False)` as a no-op on a lazy tensor, and declines True."""
    require(requires_grad is False, "it needs gradients")
    return state


def _stride(state: LazyState, call: Call, /, dim: int | None = None) -> Any:
    return state.strides() if dim is None else state.strides()[_dim(state, dim)]


def _is_contiguous(state: LazyState, call: Call, /, *, memory_format: Any = torch.contiguous_format) -> bool:
    return is_contiguous(state.metadata.shape, state.strides(), memory_format)


def _contiguous(
    state: LazyState, call: Call, /, *, memory_format: Any = torch.contiguous_format
) -> LazyState:
    """Handles `Tensor.contiguous`: returns the same lazy tensor, or a lazy copy in that memory format."""
    if _is_contiguous(state, call, memory_format=memory_format):
        return _unchanged(state, call)
    strides = format_strides(state.metadata.shape, memory_format)
    return stacks.state_for(state.session, stacks.frames_of(state), strides, call.kind)


def _dim(state: LazyState, dim: int) -> int:
    """Returns a dim of the tensor as a number from 0 up."""
    count = len(state.metadata.shape)
    require(type(dim) is int and -count <= dim < count, "a dim is out of range")
    return dim % count


def _are_indices(values: Sequence[Any]) -> bool:
    """Returns whether arguments hold only ints, slices, None and `...`, and so select a view."""
    for value in values:
        if type(value) not in _INDEX_TYPES and not (isinstance(value, tuple | list) and _are_indices(value)):
            return False
    return True


_INDEX_TYPES = frozenset({int, np.int64, np.int32, slice, type(None), type(...)})


def _view(state: LazyState, call: Call, /, *arguments: Any, **keywords: Any) -> Any:
    """Handles `permute`, `transpose`, `select`, `split` and the like, returning a lazy view or a tuple."""
    require(_are_indices(arguments) and _are_indices([*keywords.values()]), "an argument is no int")
    function, session = call.function, state.session
    if (real := stacks.real_memory(state)) is not None:
        result = function(real, *arguments, **keywords)
        return tuple(_adopt(session, x) for x in result) if type(result) is tuple else _adopt(session, result)
    whole = stacks.view_of(state)
    strided, shown = (
        function(whole.strided, *arguments, **keywords),
        function(whole.coordinates, *arguments, **keywords),
    )
    if type(strided) is tuple:
        return tuple(_strided(state, View(*pair)) for pair in zip(strided, shown, strict=True))
    return _strided(state, View(strided, shown))


def _unsqueeze(state: LazyState, call: Call, /, dim: int) -> Any:
    return (
        state.index(None) if type(dim) is int and dim == 0 and _can_index(state) else _view(state, call, dim)
    )


def _can_index(state: LazyState) -> bool:
    """Returns whether a lazy tensor is one image, no mask or input view, so `[None]` and `[0]` are cheap."""
    if type(state) is not LazyState:
        return False
    picture = state.root.described
    return not picture.is_mask and (picture.owns_source or not picture.is_view)


def _strided(state: LazyState, view: View) -> LazyState:
    """Returns a lazy view of the same memory with `view`'s strides. Declines if it is empty or under 2-D."""
    require(view.strided.ndim > 1 and view.strided.numel(), "it is no image")
    return StridedState(state.session, state.root, view, torch.Tensor)


def _adopt(session: Session, view: torch.Tensor) -> Any:
    """Wraps a real tensor view as a lazy state that aliases it, or returns it as is if it is no image."""
    picture = Picture(view, None)
    return view if picture.unsupported_reason else LazyState(session, picture)


def _reshape(state: LazyState, call: Call, /, *arguments: Any, **keywords: Any) -> Any:
    """Handles `view`, `reshape`, `flatten` and `unflatten` lazily: a view where torch's is, else a copy."""
    require(_are_indices(arguments) and _are_indices([*keywords.values()]), "an argument is no int")
    before = stacks.real_memory(state)
    before = stacks.view_of(state).strided if before is None else before
    after = call.function(before, *arguments, **keywords)
    if after is before:
        return _unchanged(state, call)
    if not before.is_meta:
        return _adopt(state.session, after)
    if not torch._C._is_alias_of(before, after):  # type: ignore[attr-defined]
        frames = stacks.frames_of(state).select()
        state = stacks.state_for(state.session, frames, contiguous_strides(frames.shape))
        after = stacks.view_of(state).strided.view(after.shape)
    return _strided(state, View(after, stacks.view_of(state).coordinates.view(after.shape)))


def _getitem(state: LazyState, call: Call, index: Any, /) -> Any:
    """Handles indexing, which is a view unless the index holds a list."""
    shape = state.metadata.shape
    is_only_frame = type(index) is int and index == 0 and len(shape) > 3 and shape[0] == 1
    if (index is None or is_only_frame) and _can_index(state):
        return state.index(index)
    parts = list(index) if type(index) is tuple else [index]
    if all(part is ... or type(part) is slice for part in parts):
        window = (
            _window(state, parts) if type(state) is LazyState and state.kind is not tv_tensors.Mask else None
        )
        if window is not None:  # the common case, for which no strides have to be inferred
            return state.after(state.picture_for_steps(), (window,), call.kind)
    lists = [n for n, part in enumerate(parts) if type(part) not in _INDEX_TYPES]
    if not lists:
        return _view(state, call, index)
    (at,) = lists
    indices, parts[at] = parts[at], slice(None)
    view = _view(state, call, tuple(parts))
    require(isinstance(view, LazyState), "it is no image")
    view.metadata = view.describe()
    before, after = ([x for x in side if x is None or type(x) is slice] for side in (parts[:at], parts[at:]))
    dim = _dim(view, -len(after) if ... in parts[:at] else len(before))
    frames = _selected(view, dim, _positions(indices, view.metadata.shape[dim]))
    return stacks.state_for(state.session, frames, indexed_strides(frames.shape, view.strides(), dim))


def _window(state: LazyState, parts: list[Any]) -> Crop | None:
    """Returns the crop that an index of slices and `...` stands for, or None if it is more than one."""
    shape, at = state.metadata.shape, parts.index(...) if ... in parts else len(parts)
    given = len(parts) - (at < len(parts))
    require(given <= len(shape), "it has too many indices")
    parts = [*parts[:at], *[slice(None)] * (len(shape) - given), *parts[at + 1 :]]
    *others, rows, columns = (range(*part.indices(side)) for part, side in zip(parts, shape, strict=True))
    is_whole = all(own == range(side) and own.step == 1 for own, side in zip(others, shape, strict=False))
    is_window = is_whole and rows.step == columns.step == 1 and rows and columns
    return Crop(rows.start, columns.start, len(rows), len(columns)) if is_window else None


def _positions(indices: Any, size: int) -> list[int]:
    """Returns a list or a 1-D tensor of indices as ints from 0 up."""
    if type(indices) is torch.Tensor and indices.dtype in (torch.int64, torch.int32):
        indices = indices.tolist()
    require(type(indices) is list and indices, "the indices are no list")
    require(
        all(type(n) in (int, np.int64) and -size <= n < size for n in indices), "an index is out of range"
    )
    return [int(n) % size for n in indices]


def _selected(state: LazyState, dim: int, positions: list[int]) -> Frames:
    """Returns a pending tensor of these positions along `dim`. Of real memory, it copies just those."""
    if (real := stacks.real_memory(state)) is None:
        return stacks.frames_of(state).select(dim, positions)
    order = sorted(range(real.ndim), key=real.stride, reverse=True)  # so that it copies whole rows
    copy = real.permute(order).index_select(order.index(dim), torch.tensor(positions, device=real.device))
    copy = copy.movedim(tuple(range(real.ndim)), order)
    axes = layout.numbered(copy.shape, layout.guess_image_dims(real.shape))
    return layout.frames_of_tensor(copy, axes, owns=True)


def _index_select(state: LazyState, call: Call, /, dim: int, index: torch.Tensor) -> LazyState:
    dim = _dim(state, dim)
    positions = _positions(index, state.metadata.shape[dim])
    require(type(index) is torch.Tensor and positions == index.tolist(), "an index is negative")
    frames = _selected(state, dim, positions)
    return stacks.state_for(state.session, frames, contiguous_strides(frames.shape))


def _flip(state: LazyState, call: Call, /, *given: Any, dims: Any = None) -> LazyState:
    require(dims is None or not given, "it has its dims twice")
    listed = dims if not given else given if isinstance(given[0], int) else given[0]
    flipped, count = {_dim(state, dim) for dim in listed}, len(state.metadata.shape)
    require(len(flipped) == len(listed), "a dim is repeated")
    if _is_plain(state) and flipped <= {count - 1, count - 2, count - 3}:
        picture = _outline(state, call)
        channels = [Channels(tuple(reversed(range(picture.form.channels))))] * (count - 3 in flipped)
        require(not channels or picture.form.dtype in PIXEL_DTYPES, "its channels cannot be picked")
        return state.after(picture, (Flip(count - 1 in flipped, count - 2 in flipped), *channels), call.kind)
    frames = stacks.frames_of(state)
    axes = {frames.axes[dim] for dim in flipped}
    for dim in flipped:
        if frames.axes[dim] not in (None, ROW, COLUMN):
            frames = frames.select(dim, range(frames.shape[dim])[::-1])
    return _with_steps(state, frames, (Flip(COLUMN in axes, ROW in axes),), call.kind)


def _rot90(state: LazyState, call: Call, /, k: int = 1, dims: Sequence[int] = (0, 1)) -> Any:
    first, second = (_dim(state, dim) for dim in dims)
    require(type(k) is int and first != second, "its arguments are odd")
    if k % 4 == 0:
        frames = stacks.frames_of(state)
        return stacks.state_for(state.session, frames, contiguous_strides(frames.shape))
    flipped = _flip(state, call, [(), (second,), (first, second), (first,)][k % 4])
    return _view(flipped, Call("transpose", torch.transpose, call.kind), first, second) if k % 2 else flipped


_PADDING_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


def _pad(
    state: LazyState, call: Call, /, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> LazyState:
    """Handles `torch.nn.functional.pad` of a lazy tensor's last two dims as a step, or declines."""
    picture, ndim = _outline(state, call), len(state.metadata.shape)
    require(all(type(n) is int for n in pad) and len(pad) % 2 == 0 and not any(pad[4:]), "it pads other dims")
    if mode == "constant":
        require(
            2 <= len(pad) <= 2 * ndim and type(value := value or 0) in (int, float), "its arguments are odd"
        )
        require(picture.form.dtype is torch.float32 or value in range(256), "the value does not fit")
        if not any(pad):  # as for the largest image of a padded batch
            return _clone(state, call)
    else:
        require(len(pad) == 4 and ndim <= 4 and value is None, "torch refuses it")
    require(picture.form.dtype in PIXEL_DTYPES and max(pad) > 0, "it has no kernel")
    left, right, top, bottom = (*pad, 0, 0)[:4]
    steps = crops.pad(picture, Api.V2, [left, top, right, bottom], value, _PADDING_MODES[mode])
    arguments = {"pad": tuple(pad), "mode": mode, "value": value}
    return state.after(picture, steps, call.kind, (call.function, arguments))


def _interpolate(
    state: LazyState,
    call: Call,
    /,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> LazyState:
    """Handles `torch.nn.functional.interpolate` of a 4-D lazy tensor as a resize step, or declines."""
    picture, is_nearest = _outline(state, call), mode in ("nearest", "nearest-exact")
    require(len(picture.lead) == 1 and picture.form.dtype in PIXEL_DTYPES, "it is no 4-D image")
    require(align_corners is None or (align_corners is False and not is_nearest), "it aligns corners")
    require(not (is_nearest and antialias) and (size is None) != (scale_factor is None), "torch refuses it")
    old, given = picture.form[1:3], scale_factor if size is None else size
    new = list(given) if isinstance(given, list | tuple) else [given] * 2
    if size is None:
        require(all(type(factor) in (int, float) for factor in new), "a factor is no number")
        factors, new = new, [math.floor(side * factor) for side, factor in zip(old, new, strict=True)]
        # Unless it is recomputed, torch samples at the given factor, and the kernels at the ratio of sizes.
        is_exact = all(1 / factor == a / b for factor, a, b in zip(factors, old, new, strict=True))
        require(is_exact or recompute_scale_factor, "the factor is not the ratio of the sizes")
    else:
        require(not recompute_scale_factor and len(new) == 2, "torch refuses it")
        require(all(type(side) is int for side in new), "a side is no int")
    steps: Any = resizes.resize(picture, Api.V2, new, InterpolationMode(mode), antialias)
    is_widened = steps and picture.form.dtype is torch.uint8 and steps[0].arithmetic is not Arithmetic.V2
    require(not is_widened, "on this CPU, the kernel follows torchvision through floats")
    arguments = {"size": tuple(new), "mode": mode, "antialias": antialias}
    return state.after(picture, steps or COPY, call.kind, (call.function, arguments))


class KnownCalls(NamedTuple):
    """Names of methods of Tensor, or of functions of `torch` or `torch.nn.functional`, that stay lazy.

    Attributes:
        names: separated by spaces.
        handler: None for the calls that take a list of tensors, which are in `joining.py`.
        condition: when they stay lazy, for the manual. It is empty if they always do.
    """

    names: str
    handler: Callable[..., Any] | None
    condition: str = ""


_VIEWS = """permute transpose swapaxes swapdims movedim moveaxis t mT squeeze select narrow unbind
split chunk"""
KNOWN_CALLS = (
    KnownCalls(" ".join(arithmetic.NAMES), _calculate, "with a number, or with one value for each channel"),
    KnownCalls("to", _to, "to another dtype"),
    KnownCalls(" ".join(_DTYPES), _cast),
    KnownCalls("cpu", _cpu, "on the CPU"),
    KnownCalls("clone", _clone),
    KnownCalls("detach", _detach),
    KnownCalls("requires_grad_", _requires_grad, "with False"),
    KnownCalls("stride", _stride),
    KnownCalls("is_contiguous", _is_contiguous),
    KnownCalls("contiguous", _contiguous),
    KnownCalls(_VIEWS, _view),
    KnownCalls("unsqueeze", _unsqueeze),
    KnownCalls("view reshape flatten unflatten", _reshape, "if rows and columns stay dims of their own"),
    KnownCalls("__getitem__", _getitem, "with ints, slices, None, `...` and one list of frames or channels"),
    KnownCalls("index_select", _index_select, "of frames or channels"),
    KnownCalls("flip", _flip),
    KnownCalls("rot90", _rot90),
    KnownCalls("pad", _pad, "for rows and columns, in any mode but circular"),
    KnownCalls("interpolate", _interpolate, "of a 4-D tensor, without `align_corners`, in any mode but area"),
    KnownCalls("stack", None),
    KnownCalls("cat concat concatenate", None, "along a leading dim"),
)
