"""Pickles a value without its tensors' contents, and lays those out in buffers that keep their aliasing."""

import ctypes
import functools
import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .block import Block

# From this size on, a tensor in shared memory is worth a descriptor of its own, which saves copying it.
_LARGE_BYTES = 2**20
# A span is not sent whole if it is large and this many times the size of the tensors in it.
_MAX_SPARSENESS = 8
_HOOKS = ("__reduce_ex__", "__setstate__", "__torch_dispatch__")

StorageKey = tuple[int, int]  # its address and its size
# A buffer's index, the bytes of it that a tensor spans, and the tensor's dtype, shape and strides.
View = tuple[int, slice, torch.dtype, tuple[int, ...], tuple[int, ...]]


class Layout(NamedTuple):
    """Where the tensors of a pickled value lie.

    The buffers are numbered: first the outputs, then those in the block, and then those that travel apart.

    Attributes:
        places: those of the buffers in the block.
        views: for each tensor, its view of a buffer; or a buffer's index if that is the tensor itself.
    """

    places: list[slice]
    views: list[View | int]


def storage_key(tensor: torch.Tensor) -> StorageKey:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


def dumps(value: object, substitute: Callable[[Any], Any]) -> tuple[bytes, list[torch.Tensor]]:
    """Returns a pickle of `value` that refers to its tensors by index, and those tensors.

    Each instance of a Tensor subclass is first replaced with `substitute(instance)`.
    """
    pickler = _Pickler(file := io.BytesIO(), substitute)
    pickler.dump(value)
    return file.getvalue(), pickler.tensors


def loads(data: bytes | memoryview, views: Sequence[View | int], buffers: Sequence[torch.Tensor]) -> Any:
    """Unpickles a value from `dumps`, with its tensors as views of the buffers."""
    return _Unpickler(data, [_tensor_in(buffers, view) for view in views]).load()


def _tensor_in(buffers: Sequence[torch.Tensor], view: View | int) -> torch.Tensor:
    if isinstance(view, int):
        return buffers[view]
    index, place, dtype, shape, strides = view
    return buffers[index][place].view(dtype).as_strided(shape, strides).detach()  # so that it has no `_base`


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, substitute: Callable[[Any], Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._substitute, self.tensors = substitute, list[torch.Tensor]()

    def reducer_override(self, value: Any) -> Any:
        if not issubclass(type(value), torch.Tensor):
            return NotImplemented
        tensor = value if type(value) is torch.Tensor else self._substitute(value)
        kind = type(tensor)
        if kind is not torch.Tensor and any(getattr(kind, x) != getattr(torch.Tensor, x) for x in _HOOKS):
            return tensor.__reduce_ex__(
                pickle.HIGHEST_PROTOCOL
            )  # as for a Parameter, which holds a plain one
        self.tensors.append(tensor if kind is torch.Tensor else tensor.as_subclass(torch.Tensor))
        return _restore, (len(self.tensors) - 1, kind, vars(tensor))


def _restore(tensors: Sequence[torch.Tensor], index: int, kind: type, attributes: dict[str, Any]) -> Any:
    """Returns one of the tensors with its type and attributes. `_Unpickler` supplies `tensors`."""
    tensor = tensors[index] if kind is torch.Tensor else tensors[index].as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes | memoryview, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _restore.__name__):
            return functools.partial(_restore, self._tensors)
        return super().find_class(module, name)


def lay_out(
    tensors: Sequence[torch.Tensor], outputs: Mapping[StorageKey, int], block: Block
) -> tuple[Layout, list[torch.Tensor], list[torch.Tensor]]:
    """Assigns each tensor to a buffer, and appends the buffers to the block.

    Tensors that overlap share a buffer. `outputs` has the buffer index of each storage that is unwritten.

    Returns:
        The layout, the large buffers in shared memory, and the tensors that are not plain CPU memory.
    """
    views: list[Any] = [None] * len(tensors)
    members, others = [], []
    for number, tensor in enumerate(tensors):
        if not _is_plain(tensor):
            others.append(number)
        elif (member := _member(number, tensor.resolve_conj().resolve_neg())).storage in outputs:
            views[number] = member.view(outputs[member.storage], 0)
        else:
            members.append(member)
    spans = sorted(_spans(members), key=lambda span: span.is_shared)
    places, shared = [], []
    for index, span in enumerate(spans, len(outputs)):
        for member in span.members:
            views[member.number] = member.view(index, span.start)
        if span.is_shared:
            shared.append(span.as_tensor())
        else:  # a large one is copied only as the block is sent, which is when torch's loader copies it too
            places.append(block.append(span.as_tensor().numpy() if span.is_large else span.as_bytes()))
    for index, number in enumerate(others, len(outputs) + len(spans)):
        views[number] = index
    return Layout(places, views), shared, [tensors[number] for number in others]


def _is_plain(tensor: torch.Tensor) -> bool:
    """Returns whether it is a strided CPU tensor without gradients or quantization."""
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and not (tensor.requires_grad or tensor.is_quantized)


class _Member(NamedTuple):
    """A tensor, the bytes of its storage that it spans, and its number in the pickle."""

    storage: StorageKey
    start: int
    end: int
    number: int
    tensor: torch.Tensor

    def view(self, buffer: int, origin: int) -> View:
        """Returns it as a view of a buffer that starts at byte `origin` of its storage."""
        place, tensor = slice(self.start - origin, self.end - origin), self.tensor
        return buffer, place, tensor.dtype, tuple(tensor.shape), tensor.stride()


def _member(number: int, tensor: torch.Tensor) -> _Member:
    if not tensor.numel():
        return _Member((0, 0), 0, 0, number, tensor)
    reach = sum((count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.itemsize
    return _Member(storage_key(tensor), start, start + (reach + 1) * tensor.itemsize, number, tensor)


class _Span(NamedTuple):
    """The bytes of one storage that some overlapping tensors cover."""

    start: int
    end: int
    members: list[_Member]

    @property
    def is_large(self) -> bool:
        return self.end - self.start >= _LARGE_BYTES

    @property
    def is_shared(self) -> bool:
        """Whether it is large and already in shared memory, and so is left to torch's reducer."""
        return self.is_large and self.members[0].tensor.is_shared()

    def as_tensor(self) -> torch.Tensor:
        """Returns a flat uint8 view of it."""
        storage, size = self.members[0].tensor.untyped_storage(), self.end - self.start
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage, self.start, (size,), (1,))

    def as_bytes(self) -> bytes:
        """Returns a copy of it."""
        return ctypes.string_at(self.members[0].storage[0] + self.start, self.end - self.start)


def _spans(members: Sequence[_Member]) -> Iterator[_Span]:
    """Yields a span for each set of overlapping tensors. Thin slices of a large storage are copied out."""
    runs: list[list[_Member]] = []
    storage, end = None, 0
    for member in sorted(members):
        if member.storage != storage or member.start >= end:
            runs.append([])
            storage, end = member.storage, 0
        runs[-1].append(member)
        end = max(end, member.end)
    for run in runs:
        start = run[0].start - run[0].start % max(each.tensor.itemsize for each in run)
        span = _Span(start, max(each.end for each in run), run)
        if span.is_large and span.end - start > _MAX_SPARSENESS * sum(each.tensor.nbytes for each in run):
            yield from _spans([_member(each.number, each.tensor.clone()) for each in run])
        else:
            yield span
