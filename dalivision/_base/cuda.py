"""Every call to `torch.cuda`, so that tests can put a stand-in behind them.

Pixels from the host are uploaded and transformed on a side stream. That stream never waits for the
caller's, so a batch does not queue behind a training step.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import cuda

from . import forks
from .containers import leaves_of

Stream = cuda.Stream
_ALIGNMENT = 8  # of the widest dtype
_LONGEST_CAPTURE = 120  # seconds
_no_capture = threading.Event()
_no_capture.set()


def device_count() -> int:
    return cuda.device_count()


def architectures() -> list[str]:
    """Returns the architectures of this machine's GPUs, such as "sm_90"."""
    return sorted({"sm_{}{}".format(*cuda.get_device_capability(index)) for index in range(device_count())})


def current_device() -> int:
    return cuda.current_device()


def is_available() -> bool:
    return cuda.is_available()


def was_initialized_before_fork() -> bool:
    return cuda._is_in_bad_fork()


def synchronize(device: torch.device | int) -> None:
    cuda.synchronize(device)


def empty_cache() -> None:
    cuda.empty_cache()


def generator(device: torch.device) -> torch.Generator:
    """Returns the generator that torch draws from on `device`."""
    cuda.init()
    return cuda.default_generators[device.index]


def generators_in_use() -> Sequence[torch.Generator]:
    return cuda.default_generators if cuda.is_initialized() else ()


def wait_out_capture() -> None:
    """Waits until no other thread is capturing a CUDA graph, and raises if this thread is.

    Our work cannot be captured: a replay would upload from pinned memory that has been freed. And by default,
    an allocation or a synchronization on any thread invalidates a capture.
    """
    refuse_capture()
    watch_captures()
    if not (_no_capture.is_set() or _no_capture.wait(_LONGEST_CAPTURE)):
        raise RuntimeError(
            f"dalivision has waited {_LONGEST_CAPTURE} s for a CUDA graph capture to end. Fetch and "
            "transform batches outside the capture."
        )


def refuse_capture() -> None:
    """Raises if the current stream is being captured into a CUDA graph."""
    if cuda.is_initialized() and cuda.is_current_stream_capturing():
        raise RuntimeError(
            "dalivision cannot use a GPU inside a CUDA graph capture, since it draws and uploads anew at "
            "each call. Transform outside the capture, and copy the result into the graph's static input."
        )


def is_capture_underway() -> bool:
    return not _no_capture.is_set()


@functools.cache
def watch_captures() -> None:
    """Wraps `CUDAGraph`'s two methods, so that a capture first waits for our threads and then holds them off.

    CUDA cannot tell one thread of another's capture, and torch's own hook runs once the capture is live.
    """
    graph: Any = cuda.CUDAGraph
    begin, end = graph.capture_begin, graph.capture_end

    @functools.wraps(begin)
    def capture_begin(*args: Any, **kwargs: Any) -> Any:
        try:
            forks._wait_for_all_threads()  # they do all their GPU work under `no_fork`
            _no_capture.clear()
        finally:
            forks._release_all_threads()
        try:
            return begin(*args, **kwargs)
        except BaseException:
            _no_capture.set()
            raise

    @functools.wraps(end)
    def capture_end(*args: Any, **kwargs: Any) -> Any:
        try:
            return end(*args, **kwargs)
        finally:
            _no_capture.set()

    graph.capture_begin, graph.capture_end = capture_begin, capture_end


def current_stream(device: torch.device | int) -> Stream:
    return cuda.current_stream(device)


@functools.cache
def side_stream(device: torch.device) -> Stream:
    """Returns our own stream on this GPU."""
    wait_out_capture()
    with cuda.device(device):
        return cuda.Stream(device)


@contextlib.contextmanager
def using(stream: Stream) -> Iterator[None]:
    """Makes the stream and its device current. Left to itself, `cuda.stream` makes a context on GPU 0."""
    wait_out_capture()
    with cuda.device(stream.device), cuda.stream(stream):
        yield


def deliver(value: object, stream: Stream) -> None:
    """Makes the current stream wait for `stream`, and marks the tensors in `value` as in use on it."""
    consumer = current_stream(stream.device)
    if consumer != stream:
        consumer.wait_stream(stream)
        for leaf in leaves_of(value, deep=True):
            if isinstance(leaf, torch.Tensor) and leaf.device == stream.device:
                leaf.record_stream(consumer)  # or torch may reuse its memory while the consumer reads


def upload(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Returns contiguous copies of host tensors on `device`, as views of a block sent in one copy."""
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    starts = [0, *itertools.accumulate(sizes)]

    def parts(block: torch.Tensor) -> list[torch.Tensor]:
        return [
            block[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for start, tensor in zip(starts, tensors, strict=False)
        ]

    pinned = pinned_block(starts[-1], device)
    for part, tensor in zip(parts(pinned), tensors, strict=True):
        part.copy_(tensor)
    return parts(send(pinned, device))


def pinned_block(size: int, device: torch.device) -> torch.Tensor:
    """Returns `size` bytes of pinned host memory, allocated in the context of `device`."""
    wait_out_capture()
    with cuda.device(device):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def send(pinned: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Starts the copy of a pinned block, for use on the current stream. The host does not wait."""
    stream = side_stream(device)
    with using(stream):
        block = pinned.to(device, non_blocking=True)
    deliver(block, stream)
    return block


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns `tensor.to(device)`, without the wait for the current stream that an upload would make."""
    is_plain = tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_nested)
    if not (tensor.is_cpu and device.type == "cuda" and is_plain):
        return tensor.to(device)
    (result,) = upload([tensor.as_subclass(torch.Tensor)], device)
    result = result.as_subclass(type(tensor))
    vars(result).update(vars(tensor))  # such as the format of boxes
    return result
