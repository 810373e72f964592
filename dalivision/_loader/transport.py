"""Sends a worker's batch of samples to the main process as one block of memory.

Left to itself, torch would share each tensor's whole storage, through a file descriptor each.
"""

import dataclasses
from typing import Any

import torch
from torch.utils.data import get_worker_info
from torchvision import tv_tensors

from .._base.containers import map_leaves

_ALIGNMENT = 64


class _Slot:
    """Where a tensor lies in the block, and what else there is to it."""

    def __init__(self, start: int, tensor: torch.Tensor) -> None:
        self.start, self.size, self.shape, self.dtype = (
            start,
            tensor.nbytes,
            tuple(tensor.shape),
            tensor.dtype,
        )
        self.kind, self.attributes = type(tensor), vars(tensor)

    def view(self, block: torch.Tensor) -> torch.Tensor:
        """Returns this tensor as a view of the flat bytes that a worker has sent."""
        return block[self.start : self.start + self.size].view(self.dtype).view(self.shape)


@dataclasses.dataclass
class _Packed:
    samples: Any
    block: torch.Tensor


def pack(samples: Any) -> Any:
    """In a worker, returns the samples with their tensors copied into one block of shared memory."""
    if get_worker_info() is None:
        return samples
    slots: list[tuple[_Slot, torch.Tensor]] = []
    end = 0

    def reserve(tensor: torch.Tensor) -> Any:
        nonlocal end
        is_known = type(tensor) is torch.Tensor or type(tensor).__module__.startswith(tv_tensors.__name__)
        is_dense = (
            tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        )
        if not (is_known and is_dense) or tensor.requires_grad:
            return tensor
        slot = _Slot(end, tensor)
        slots.append((slot, tensor))
        end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        return slot

    skeleton = map_leaves(lambda leaf: reserve(leaf) if isinstance(leaf, torch.Tensor) else leaf, samples)
    if not slots:
        return samples
    block = torch.empty(end, dtype=torch.uint8).share_memory_()
    for slot, tensor in slots:
        slot.view(block).copy_(tensor)
    return _Packed(skeleton, block)


def unpack(fetched: Any) -> Any:
    """Returns the samples that `pack` was given. Their images are views of the block."""
    if not isinstance(fetched, _Packed):
        return fetched

    def restore(slot: _Slot) -> torch.Tensor:
        tensor = slot.view(fetched.block)
        # A label that the user keeps must not keep the block, and its file descriptor, with it.
        tensor = (tensor if tensor.ndim > 2 else tensor.clone()).as_subclass(slot.kind)
        tensor.__dict__.update(slot.attributes)
        return tensor

    return map_leaves(lambda leaf: restore(leaf) if type(leaf) is _Slot else leaf, fetched.samples)
