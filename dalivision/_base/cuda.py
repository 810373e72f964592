"""Every call to `torch.cuda`, so that tests can put a stand-in behind them.

Pixels from the host are uploaded and transformed on a side stream. That stream never waits for the
caller's, so a batch does not queue behind a training step.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import cuda
from torch.utils._pytree import tree_leaves

Stream = cuda.Stream
_ALIGNMENT = 8  # of the widest dtype


def device_count() -> int:
    return cuda.device_count()


def architectures() -> list[str]:
    """Those of this machine's GPUs, as NVRTC names them."""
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
    """The generator that torch draws from on `device`."""
    cuda.init()
    return cuda.default_generators[device.index]


def generators_in_use() -> Sequence[torch.Generator]:
    return cuda.default_generators if cuda.is_initialized() else ()


def current_stream(device: torch.device | int) -> Stream:
    return cuda.current_stream(device)


@functools.cache
def side_stream(device: torch.device) -> Stream:
    with cuda.device(device):
        return cuda.Stream(device)


@contextlib.contextmanager
def using(stream: Stream) -> Iterator[None]:
    """Makes the stream and its device current. Left to itself, `cuda.stream` makes a context on GPU 0."""
    with cuda.device(stream.device), cuda.stream(stream):
        yield


def deliver(value: object, stream: Stream) -> None:
    """Lets the current stream use the tensors in `value`, which `stream` is still computing."""
    consumer = current_stream(stream.device)
    if consumer != stream:
        consumer.wait_stream(stream)
        for leaf in tree_leaves(value):
            if isinstance(leaf, torch.Tensor) and leaf.device == stream.device:
                leaf.record_stream(consumer)  # or torch may reuse its memory while the consumer reads


def upload(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Contiguous copies of host tensors on `device`, all parts of one block that was sent in one copy."""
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
    """`tensor.to(device)`, which from the host would wait for all work on the current stream."""
    is_plain = tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_nested)
    if not (tensor.is_cpu and device.type == "cuda" and is_plain):
        return tensor.to(device)
    (result,) = upload([tensor.as_subclass(torch.Tensor)], device)
    result = result.as_subclass(type(tensor))
    vars(result).update(vars(tensor))  # such as the format of boxes
    return result
