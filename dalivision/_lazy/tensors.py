"""Lazy tensors. They have no memory, and torch asks them what to do in each of its functions."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torchvision import tv_tensors

from .._base.errors import Declined
from .._base.versions import must_return_subclass
from .._ir.columns import require
from .._ir.picture import Picture
from .._ir.steps import Channels, Copy, Crop, Flip, Step
from .._registry.registry import Api
from .._rules.torchvision import convert
from . import arithmetic
from .disguise import lazy_class
from .state import STATE, LazyState, declining, is_view, picture_of

_KINDS = (torch.Tensor, tv_tensors.Image, tv_tensors.Video, tv_tensors.Mask)
_KEEP_THEIR_TYPE = frozenset({"clone", "to", "detach", "requires_grad_"})  # of a tv_tensor
_DESCRIBING = """size dim ndimension numel nelement __len__ element_size is_floating_point is_complex layout
requires_grad grad_fn is_nested is_sparse is_quantized is_meta is_mps"""


def wrap(state: LazyState) -> Any:
    picture = state.described
    tensor: Any = torch.Tensor._make_wrapper_subclass(
        lazy_class(LazyTensor, state.kind), picture.shape, dtype=picture.form.dtype, device=picture.device
    )
    if picture.original is not None:
        vars(tensor).update(vars(picture.original))
    vars(tensor)[STATE] = state
    state.register(tensor)
    return tensor


def turn_into(lazy: Any, real: torch.Tensor) -> None:
    """Another thread may be using it, so it is a sound tensor after each of these lines."""
    with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunctionSubclass():  # if C++ holds on to it
        torch._C._swap_tensor_impl(lazy, real.as_subclass(torch.Tensor))
        lazy.__class__ = type(real)
        del vars(lazy)[STATE]


def materialized(value: Any) -> Any:
    """The arguments of one of torch's functions, with real tensors for lazy ones."""
    if isinstance(value, LazyTensor):
        return value._materialize()
    if type(value) in (list, tuple):
        return type(value)(map(materialized, value))
    if isinstance(value, list | tuple) and any(isinstance(item, LazyTensor) for item in value):
        return tuple(map(materialized, value))
    return {name: materialized(item) for name, item in value.items()} if type(value) is dict else value


def _to(picture: Picture, *arguments: Any, copy: bool = False, **keywords: Any) -> Sequence[Step]:
    require(not any(isinstance(each, torch.Tensor | bool) for each in arguments), "it follows a tensor")
    device, dtype, _, memory_format = torch._C._nn._parse_to(*arguments, **keywords)
    require(device in (None, picture.device) and memory_format is None, "it moves the pixels")
    return _cast(dtype or picture.form.dtype, picture) or (Copy(),) * copy


def _cast(dtype: torch.dtype, picture: Picture) -> Sequence[Step]:
    require(dtype is picture.form.dtype or not picture.is_mask, "it converts a mask")
    return convert.to_dtype(picture, Api.V2, dtype, scale=False)


def _contiguous(picture: Picture) -> Sequence[Step]:
    """Our results are contiguous, unless they are windows."""
    require(not is_view(picture) or picture.source.is_contiguous(), "it may be a copy")  # type: ignore[union-attr]
    if not picture.steps or type(picture.steps[-1]) is not Crop:
        return ()
    whole = picture.with_steps(picture.steps[:-1]).form
    require(picture.form.width < whole.width and picture.form.height > 1, "it may be no copy")
    return (Copy(),)


def _requires_grad(picture: Picture, requires_grad: bool = True) -> Sequence[Step]:
    require(requires_grad is False, "it needs gradients")
    return ()


def _flip(picture: Picture, *given: Any, dims: Any = None) -> Sequence[Step]:
    listed = dims if dims is not None and not given else given if isinstance(given[0], int) else given[0]
    count = len(picture.shape)
    require(dims is None or not given, "it has its dims twice")
    require(all(type(dim) is int and -count <= dim < count for dim in listed), "a dim is out of range")
    axes = {dim % count - count for dim in listed}
    require(
        len(axes) == len(listed) and axes <= {-1, -2, *[-3] * (not picture.is_mask)}, "it reorders frames"
    )
    channels = [Channels(tuple(reversed(range(picture.form.channels))))] * (-3 in axes)
    return (Flip(-1 in axes, -2 in axes), *channels)


def _window(picture: Picture, index: Any) -> Sequence[Step]:
    parts, shape = list(index) if type(index) is tuple else [index], picture.shape
    require(all(part is ... or type(part) is slice for part in parts), "it is more than slices")
    at = parts.index(...) if ... in parts else len(parts)
    given = len(parts) - (at < len(parts))
    require(given <= len(shape), "it has too many indices")
    parts[at : at + 1] = [slice(None)] * (len(shape) - given)
    *others, rows, columns = (range(*part.indices(side)) for part, side in zip(parts, shape, strict=True))
    is_whole = all(own == range(side) and own.step == 1 for own, side in zip(others, shape, strict=False))
    require(is_whole and rows.step == columns.step == 1 and rows and columns, "it is no window")
    return (Crop(rows.start, columns.start, len(rows), len(columns)),)


_OPS: dict[str, Callable[..., Sequence[Step]]] = {
    "to": _to,
    "float": functools.partial(_cast, torch.float32),
    "half": functools.partial(_cast, torch.float16),
    "bfloat16": functools.partial(_cast, torch.bfloat16),
    "double": functools.partial(_cast, torch.float64),
    "byte": functools.partial(_cast, torch.uint8),
    "cpu": lambda picture: _to(picture, "cpu"),
    "clone": lambda picture: (Copy(),),
    "detach": lambda picture: (),
    "contiguous": _contiguous,
    "requires_grad_": _requires_grad,
    "flip": _flip,
    "__getitem__": _window,
}


def _functions(names: Sequence[str]) -> dict[Any, str]:
    """As torch names them when it asks."""
    found = [(getattr(owner, name, None), name) for name in names for owner in (torch, torch.Tensor)]
    pairs = [(x if callable(x) else getattr(x, "__get__", None), name) for x, name in found]
    return {function: name for function, name in pairs if function and not isinstance(function, type)}


_NAMES, _DESCRIBERS = _functions([*_OPS, *arithmetic.NAMES]), _functions(_DESCRIBING.split())


def _lazily(name: str, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    first, *rest = arguments
    if is_reflected := not isinstance(first, LazyTensor):
        first, rest[0] = rest[0], first
    state: Any = isinstance(first, LazyTensor) and vars(first).get(STATE)
    require(state, "it is no lazy image")
    require(
        not any(isinstance(each, LazyTensor) for each in (*rest, *keywords.values())), "it has two images"
    )
    require(state.kind is torch.Tensor or not must_return_subclass(), "tv_tensors keep their type")
    picture, kind = state.picture_for_steps(), state.kind if name in _KEEP_THEIR_TYPE else torch.Tensor
    require(kind is state.kind or not picture.is_mask, "a mask has no dim for its channel")
    if name in _OPS:
        require(not is_reflected, "it is the second argument")
        steps = declining(_OPS[name], picture, *rest, **keywords)
    else:
        steps = declining(arithmetic.steps_of, picture, name, function, rest, keywords, is_reflected)
        if arithmetic.is_in_place(name):
            state.apply_in_place(picture, steps)
            steps = ()
    is_same = not steps and kind is state.kind and name != "detach"
    return first if is_same else wrap(state.after(picture, steps, kind))


def _described(name: str, describe: Callable[[Picture], object]) -> Any:
    """A property that is asked too often to go through `__torch_function__`."""

    def get(tensor: "LazyTensor") -> object:
        state = vars(tensor).get(STATE)
        if state is None or state.is_materialized:
            return getattr(tensor._materialize(), name)
        return describe(state.described)

    return property(get)


class LazyTensor:
    """Once its pixels have been needed, it passes everything on to them."""

    _real_class: Any
    _as_picture = picture_of
    shape = _described("shape", lambda picture: torch.Size(picture.shape))
    ndim = _described("ndim", lambda picture: len(picture.shape))
    dtype = _described("dtype", operator.attrgetter("form.dtype"))
    device = _described("device", operator.attrgetter("device"))
    is_cpu = _described("is_cpu", lambda picture: picture.device.type == "cpu")
    is_cuda = _described("is_cuda", lambda picture: picture.device.type == "cuda")

    def _materialize(self) -> Any:
        if (state := vars(self).get(STATE)) is not None:
            return state.materialize()
        # It is a real tensor that was given the class of a lazy one, as by `tv_tensors.wrap`.
        with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
            return torch.Tensor.as_subclass(self, self._real_class)  # type: ignore[arg-type]

    def _is_unmodified(self) -> bool:
        own = vars(self)
        original = own[STATE].described.original
        return len(own) == 1 + (0 if original is None else len(vars(original)))

    def as_subclass(self, cls: Any) -> Any:
        cls, state = getattr(cls, "_real_class", cls), vars(self).get(STATE)
        is_lazy = state and state.session.is_open and not state.is_materialized and cls in _KINDS
        if state and is_lazy and (cls is tv_tensors.Mask) == (state.kind is tv_tensors.Mask):
            return wrap(state.view((), cls))
        return self._materialize().as_subclass(cls)

    @classmethod
    def wrap(cls, tensor: torch.Tensor, like: object) -> torch.Tensor:
        """`tv_tensors.wrap` asks this, in releases that have the hook."""
        return tensor.as_subclass(cls._real_class)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._materialize().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self._materialize())

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if name := _NAMES.get(function):
            with contextlib.suppress(Declined, ValueError, IndexError):
                return _lazily(name, function, args, kwargs)
        elif (
            function in _DESCRIBERS
            and args
            and (state := vars(args[0]).get(STATE))
            and not state.is_materialized
        ):
            with torch._C.DisableTorchFunction():
                return function(*args, **kwargs)
        return function(*materialized(args), **materialized(kwargs))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For what goes past `__torch_function__`, such as TorchScript."""
        return function(*materialized(args), **materialized(kwargs or {}))
