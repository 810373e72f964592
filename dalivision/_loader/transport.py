"""Sends a worker's batch of samples to the main process as one block of memory.

Left to itself, torch would share each tensor's whole storage, through a file descriptor each.
"""

import dataclasses
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import get_worker_info
from torchvision import tv_tensors

_ALIGNMENT = 64


@dataclasses.dataclass
class _Slot:
    """Where a tensor lies in the block, and what else there is to it."""

    start: int
    size: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    kind: type
    attributes: dict[str, Any]

    def view(self, block: torch.Tensor) -> torch.Tensor:
        return block[self.start : self.start + self.size].view(self.dtype).view(self.shape)


@dataclasses.dataclass
class _Packed:
    samples: Any
    block: torch.Tensor


def pack(samples: Any) -> Any:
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
        slot = _Slot(end, tensor.nbytes, tuple(tensor.shape), tensor.dtype, type(tensor), vars(tensor))
        slots.append((slot, tensor))
        end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        return slot

    skeleton = tree_map_only(torch.Tensor, reserve, samples)
    if not slots:
        return samples
    block = torch.empty(end, dtype=torch.uint8).share_memory_()
    for slot, tensor in slots:
        slot.view(block).copy_(tensor)
    return _Packed(skeleton, block)


def unpack(fetched: Any) -> Any:
    if not isinstance(fetched, _Packed):
        return fetched

    def restore(slot: _Slot) -> torch.Tensor:
        tensor = slot.view(fetched.block)
        # A label that the user keeps must not keep the block, and its file descriptor, with it.
        tensor = (tensor if tensor.ndim > 2 else tensor.clone()).as_subclass(slot.kind)
        tensor.__dict__.update(slot.attributes)
        return tensor

    return tree_map_only(_Slot, restore, fetched.samples)
