"""Lazy tensors: Tensor subclasses without memory, which get each of torch's calls in `__torch_function__`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torchvision import tv_tensors

from .._base.errors import Declined
from .._base.versions import must_return_subclass
from .._ir.columns import require
from . import arithmetic, joining
from .disguise import lazy_class
from .hooks import Function, hook
from .state import STATE, LazyState, Metadata, is_in_custom_function, picture_of
from .tensor_calls import KNOWN_CALLS, Call

_KINDS = (torch.Tensor, tv_tensors.Image, tv_tensors.Video, tv_tensors.Mask)
_KEEP_THEIR_TYPE = frozenset({"clone", "to", "detach", "requires_grad_"})  # of a tv_tensor
_DESCRIBING = """element_size is_floating_point is_complex layout requires_grad grad_fn is_nested is_sparse
is_quantized is_meta is_mps"""
_NO_MEMORY = (
    "this tensor is a lazy image of dalivision's, or shares the data of one, so it has no memory to access. "
    "Pass `image.data` in place of `image`, which computes the pixels."
)
# What a handler raises for arguments that it cannot match. The real function then runs, or reports them.
_REFUSALS = (Declined, TypeError, ValueError, LookupError, ArithmeticError, RuntimeError, AttributeError)


def wrap(state: LazyState) -> Any:
    """Returns a new storage-less tensor subclass that stands for this state's uncomputed pixels."""
    shape, dtype, device, original = state.metadata = state.describe()
    # With this policy, C++ code asks `__torch_dispatch__` for the real sizes, strides and offset.
    tensor: Any = torch.Tensor._make_wrapper_subclass(
        lazy_class(LazyTensor, state.kind),
        shape,
        dtype=dtype,
        device=device,
        dispatch_sizes_strides_policy="sizes",
    )
    torch._C._set_storage_access_error_msg(tensor, _NO_MEMORY)  # or C++ code would follow a null pointer
    if original is not None:
        vars(tensor).update(vars(original))
    vars(tensor)[STATE] = state
    state.register(tensor)
    return tensor


def _share_memory(lazy: Any, real: torch.Tensor) -> bool:
    """Swaps a lazy tensor's TensorImpl for an alias of the real one. Returns False if torch refuses."""
    with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunctionSubclass():
        lazy._fix_weakref()  # if only C++ held it, Python must own it again before the swap
        with torch.set_grad_enabled(real.requires_grad):
            other = real.as_subclass(torch.Tensor)
        torch._C._swap_tensor_impl(lazy, other)
        # `other` now is the old wrapper, which a graph may have saved.
        other.__class__, vars(other)[STATE] = type(lazy), vars(lazy).get(STATE)
        return True
    return False


def turn_into(lazy: Any, real: torch.Tensor) -> None:
    """Makes a lazy tensor an alias of a real one, with its class, unless C++ code still holds it.

    Another thread may be using it, so it is a valid tensor after each statement.
    """
    if _share_memory(lazy, real):
        lazy.__class__ = type(real)
        del vars(lazy)[STATE]


def materialized(value: Any) -> Any:
    """Returns the arguments of one of torch's functions, with real tensors in place of lazy ones."""
    if isinstance(value, LazyTensor):
        return value._materialize()
    if type(value) in (list, tuple):
        return type(value)(map(materialized, value))
    if isinstance(value, list | tuple) and any(isinstance(item, LazyTensor) for item in value):
        return tuple(map(materialized, value))
    return {name: materialized(item) for name, item in value.items()} if type(value) is dict else value


def _functions_named(names: str) -> dict[Any, str]:
    """Returns the functions that torch passes to `__torch_function__` for these names, with their names."""
    owners = (torch, torch.Tensor, torch.nn.functional)
    found = [(getattr(owner, name, None), name) for name in names.split() for owner in owners]
    pairs = [(x if callable(x) else getattr(x, "__get__", None), name) for x, name in found]
    return {function: name for function, name in pairs if function and not isinstance(function, type)}


_HANDLERS = {f: (name, x.handler) for x in KNOWN_CALLS for f, name in _functions_named(x.names).items()}
_DESCRIBERS = _functions_named(_DESCRIBING)


def _call_lazily(name: str, handler: Any, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Runs a torch call on a lazy tensor through its handler, without pixels, or raises to fall back."""
    first, *rest = arguments
    if is_reflected := not isinstance(first, LazyTensor):
        require(name in arithmetic.NAMES, "it is not the first argument")
        first, rest[0] = rest[0], first
    state = vars(first)[STATE]
    state.require_pending()
    for each in (*rest, *keywords.values()):
        require(not isinstance(each, LazyTensor), "it has two images")
    kind = state.kind
    if kind is not torch.Tensor:
        require(not must_return_subclass(), "tv_tensors keep their type")
        kind = kind if name in _KEEP_THEIR_TYPE else torch.Tensor
    result = handler(state, Call(name, function, kind, is_reflected), *rest, **keywords)
    if type(result) is tuple:
        return tuple(wrap(each) if isinstance(each, LazyState) else each for each in result)
    return first if result is state else wrap(result) if isinstance(result, LazyState) else result


def _join_lazily(is_new: bool, /, tensors: Sequence[Any], dim: int = 0, *, out: None = None) -> Any:
    """Returns the lazy result of `torch.stack`, if the dim `is_new`, or of `torch.cat`, or declines."""
    require(out is None and not must_return_subclass(), "it has options")
    items, session = [], None
    for tensor in tensors:
        state = vars(tensor).get(STATE) if isinstance(tensor, LazyTensor) else None
        if state is not None and not state.is_materialized:
            require(session in (None, state.session), "they are of two sessions")
            items.append(state)
            session = state.session
        else:
            require(type(real := materialized(tensor)) in _KINDS, "it is another subclass")
            items.append(real.as_subclass(torch.Tensor))
    require(session is not None, "none is pending")
    return wrap(joining.join(session, items, dim, is_new))  # type: ignore[arg-type]


def _call_on_real(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Calls a function on materialized arguments. An in-place or `out=` call returns the lazy target."""
    result = function(*materialized(arguments), **materialized(keywords))
    target = keywords.get("out", arguments[0] if arguments else None)
    if isinstance(target, LazyTensor) and (state := vars(target).get(STATE)):
        real = state.pixels
        if result is real or result is None:  # it may have changed the shape, the storage or the graph
            if not is_in_custom_function():
                _share_memory(target, real)
            return None if result is None else target
    return result


def _metadata_property(name: str, describe: Callable[[Metadata], object]) -> Any:
    """Returns a property, such as `shape`, that answers without pixels or `__torch_function__`."""

    def get(tensor: "LazyTensor") -> object:
        state = vars(tensor).get(STATE)
        if state is None or (state.base or state).pixels is not None:
            return getattr(tensor._materialize(), name)
        return describe(state.metadata)

    return property(get)


class LazyTensor:
    """The mixin of lazy tensors. Once one has been materialized, it forwards all calls to the real tensor."""

    _real_class: Any
    _as_picture = picture_of
    shape = _metadata_property("shape", lambda known: known.shape)
    ndim = _metadata_property("ndim", lambda known: len(known.shape))
    dtype = _metadata_property("dtype", lambda known: known.dtype)
    device = _metadata_property("device", lambda known: known.device)
    is_cpu = _metadata_property("is_cpu", lambda known: known.device.type == "cpu")
    is_cuda = _metadata_property("is_cuda", lambda known: known.device.type == "cuda")

    def _materialize(self) -> Any:
        """Returns the real tensor, computing its pixels on first use."""
        lazy: Any = self
        if (state := vars(self).get(STATE)) is None:
            # It is a real tensor that was given the class of a lazy one, as by `tv_tensors.wrap`.
            with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
                return torch.Tensor.as_subclass(lazy, self._real_class)
        real = state.materialize()
        with torch._C.DisableTorchFunction():
            # C++ code that writes to it in place records that in the graph of the wrapper alone.
            if lazy.grad_fn is not None and not real.requires_grad and torch.is_grad_enabled():
                real.copy_(lazy)
        return real

    def _original(self) -> Any:
        """Returns the caller's input tensor if this is an untransformed alias of it, and else None."""
        return vars(self)[STATE].metadata.original

    def _is_unmodified(self) -> bool:
        """Returns whether user code has added no attribute."""
        original = self._original()
        return len(vars(self)) == 1 + (0 if original is None else len(vars(original)))

    def as_subclass(self, cls: Any) -> Any:
        """Returns a lazy alias of type `cls` where possible, and otherwise materializes first."""
        cls, state = getattr(cls, "_real_class", cls), vars(self).get(STATE)
        is_lazy = state and state.session.is_open and not state.is_materialized and cls in _KINDS
        if state and is_lazy and (cls is tv_tensors.Mask) == (state.kind is tv_tensors.Mask):
            return wrap(state.view((), cls))
        return self._materialize().as_subclass(cls)

    @classmethod
    def wrap(cls, tensor: torch.Tensor, like: object) -> torch.Tensor:
        """Gives a tensor the real class. `tv_tensors.wrap` calls it, in releases that have this hook."""
        return tensor.as_subclass(cls._real_class)

    def size(self, dim: Any = None) -> Any:
        shape = self.shape
        return shape if dim is None else shape[dim] if type(dim) is int else self._materialize().size(dim)

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self.shape.numel()

    ndimension, nelement = dim, numel

    def __len__(self) -> int:
        return shape[0] if (shape := self.shape) else len(self._materialize())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._materialize().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self._materialize())

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if known := _HANDLERS.get(function):
            name, handler = known
            try:
                if handler is None:
                    return _join_lazily(name == "stack", *args, **kwargs)
                return _call_lazily(name, handler, function, args, kwargs)
            except _REFUSALS:
                pass
        elif (
            function in _DESCRIBERS
            and args
            and (state := vars(args[0]).get(STATE))
            and not state.is_materialized
        ):
            with torch._C.DisableTorchFunction():
                return function(*args, **kwargs)
        return _call_on_real(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Materializes the arguments of a call that bypasses `__torch_function__`, as TorchScript does."""
        if function is torch.ops.aten.dim.default:  # torch's argument parser asks, to tell a scalar
            return args[0].ndim
        with torch.no_grad():
            args, kwargs = materialized(args), materialized(kwargs or {})
        return function(*args, **kwargs)


def _with_real_arguments(original: Function) -> Function:
    """Returns a wrapper of `original` that first materializes any lazy tensors among its arguments."""
    return lambda *arguments, **keywords: original(*materialized(arguments), **materialized(keywords))


# These do not ask `__torch_function__`, or take a lazy tensor's class for that of an earlier argument.
hook(torch.nn.Parameter, "__new__")(_with_real_arguments)
hook(torch.jit, "trace")(_with_real_arguments)
hook(torch.jit, "trace_module")(_with_real_arguments)
hook(torch.autograd, "grad")(_with_real_arguments)
hook(torch.autograd, "backward")(_with_real_arguments)
