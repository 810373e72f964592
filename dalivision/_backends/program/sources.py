"""Where in memory the sources of a group lie."""

import itertools
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._io import cache
from ..._io.encoded import Deferred, Encoded
from ..._io.frames import as_tensor, exported_pixels
from ..._ir.columns import Table
from ..._ir.steps import Crop

Window = tuple[int, int, int, int]  # a top, a left, a height and a width


class Memory(NamedTuple):
    """The addresses and strides of a group's sources. Each field lists all samples' values, end to end."""

    addresses: Sequence[int]
    strides: Sequence[int]  # of channels, rows and pixels
    unit: int  # of the strides, in bytes
    frames: Sequence[int]  # with leading dims: the offsets of a sample's frames from its address
    files: Mapping[int, tuple[Encoded, Window]]  # what is yet to be decoded, keyed by sample index
    keep_alive: object
    # The address of each sample's locator, or 0. With one, its address counts from the first cached row.
    locators: Sequence[int] = ()


def addresses_of(tensors: Sequence[torch.Tensor] | torch.Tensor) -> Sequence[int]:
    """Returns the address of each tensor in a list, or of each row of one tensor."""
    if not isinstance(tensors, torch.Tensor):
        return list(map(torch.Tensor.data_ptr, tensors))
    first, count, step = tensors.data_ptr(), tensors.shape[0], tensors.stride(0) * tensors.itemsize
    return range(first, first + count * step, step) if step else [first] * count


def locate(sources: Any, selection: Sequence[int] | None, window: Crop, table: Table) -> Memory:
    """Returns where the sources lie in memory. They have one dtype and the same leading dims.

    Only `window` of each frame may be read through the result.
    """
    if isinstance(sources, torch.Tensor):
        strides, frames = (
            sources.stride()[-3:] * table.count,
            frame_offsets(sources, 1, selection) * table.count,
        )
        return Memory(addresses_of(sources), strides, sources.itemsize, frames, {}, sources)
    if set(map(type, sources)) == {torch.Tensor} and sources[0].ndim == 3:  # with no loop
        strides = tuple(itertools.chain.from_iterable(map(torch.Tensor.stride, sources)))
        return Memory(addresses_of(sources), strides, sources[0].itemsize, (), {}, sources)
    addresses, in_bytes, frames, files, kept, locators = [], [], [], {}, [], []
    windows = table.rows((window.top, window.left, window.height, window.width))
    for index, (source, area) in enumerate(zip(sources, windows, strict=True)):
        if type(source) is Encoded:
            area = area if source.allows_window(area[3]) else (0, 0, source.height, source.width)
            files[index] = source, area
        elif isinstance(source, torch.Tensor):
            frames += frame_offsets(source, 0, selection)
        address, *own, keep_alive = _locate_source(source, area)
        locator: Any = keep_alive if type(source) is Deferred else None
        addresses.append(address)
        in_bytes += own
        kept.append(keep_alive)
        locators.append(locator.buffer_info()[0] if locator else 0)
    return Memory(addresses, in_bytes, 1, frames, files, kept, locators if any(locators) else ())


def _locate_source(source: Any, window: Window) -> tuple[int, int, int, int, object]:
    """Returns the address of the source's first pixel, its strides in bytes, and what keeps those valid."""
    if isinstance(source, torch.Tensor):
        size, (*_, channel_stride, row_stride, pixel_stride) = source.itemsize, source.stride()
        return source.data_ptr(), channel_stride * size, row_stride * size, pixel_stride * size, source
    if type(source) is Deferred:
        size, row_size = source.dtype.itemsize, cache.row_size(source.shape, source.dtype)
        return 0, source.shape[2] * size, row_size, size, array("B", source.locator or b"")
    top, left, height, width = window
    if type(source) is Encoded:  # DALI decodes the window to HWC
        return -3 * (top * width + left), 1, 3 * width, 3, None
    if exported := exported_pixels(source):
        address, pixel_stride, capsule = exported
        return address, 1, source.width * pixel_stride, pixel_stride, capsule
    address, *strides, copy = _locate_source(
        as_tensor(source.crop((left, top, left + width, top + height))), window
    )
    return address - top * strides[1] - left * strides[2], strides[0], strides[1], strides[2], copy


def frame_offsets(tensor: torch.Tensor, first_dim: int, selection: Sequence[int] | None) -> list[int]:
    """Returns the selected frames' byte offsets over the dims from `first_dim`, or [] without such dims."""
    if tensor.ndim == first_dim + 3:
        return []
    offsets, size = [0], tensor.itemsize
    for count, stride in zip(tensor.shape[first_dim:-3], tensor.stride()[first_dim:], strict=False):
        offsets = [offset + index * stride * size for offset in offsets for index in range(count)]
    return offsets if selection is None else [offsets[index] for index in selection]
