"""Where in memory the sources of a group lie."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._io.encoded import Encoded
from ..._io.frames import as_rows, as_tensor, exported_pixels
from ..._ir.columns import Table
from ..._ir.steps import Crop

Window = tuple[int, int, int, int]  # a top, a left, a height and a width


class Memory(NamedTuple):
    """Each number is an int, or an array with one for each sample. Strides are in bytes."""

    address: Any
    channel_stride: Any
    row_stride: Any
    pixel_stride: Any
    frames: Any  # with leading dims: for each sample, or once for all, its frames' offsets from its address
    files: Mapping[int, tuple[Encoded, Window]]  # what is yet to be decoded, keyed by sample index
    keep_alive: object


def addresses_of(tensors: Sequence[torch.Tensor] | torch.Tensor) -> int | np.ndarray:
    if isinstance(tensors, torch.Tensor):
        return tensors.data_ptr() + np.arange(len(tensors)) * (tensors.stride(0) * tensors.itemsize)
    if len(tensors) == 1:
        return tensors[0].data_ptr()
    return np.fromiter(map(torch.Tensor.data_ptr, tensors), np.int64)


def locate(sources: Any, selection: Sequence[int] | None, window: Crop, table: Table) -> Memory:
    """For sources of one dtype and with the same leading dims. Only `window` of each frame may be read."""
    if isinstance(sources, torch.Tensor):
        return _of_tensor(sources[0], selection)._replace(address=addresses_of(sources))
    if table.count == 1:
        (area,) = table.rows((window.top, window.left, window.height, window.width))
        return _of_source(sources[0], area, selection)
    if set(map(type, sources)) == {torch.Tensor} and sources[0].ndim == 3:  # with no loop
        strides = as_rows(map(torch.Tensor.stride, sources), 3).T * sources[0].itemsize
        return Memory._make((addresses_of(sources), *strides, None, {}, sources))
    windows = table.rows((window.top, window.left, window.height, window.width))
    each = list(map(_of_source, sources, windows, itertools.repeat(selection)))
    frames = None if each[0].frames is None else [memory.frames[0] for memory in each]
    files = {index: memory.files[0] for index, memory in enumerate(each) if memory.files}
    return Memory._make((*as_rows((memory[:4] for memory in each), 4).T, frames, files, each))


def _of_source(source: Any, window: Window, selection: Sequence[int] | None) -> Memory:
    if isinstance(source, torch.Tensor):
        return _of_tensor(source, selection)
    top, left, height, width = window
    if type(source) is Encoded:  # DALI decodes it to HWC
        if not source.allows_window(width):
            top, left, height, width = window = (0, 0, source.height, source.width)
        return Memory(-3 * (top * width + left), 1, 3 * width, 3, None, {0: (source, window)}, None)
    if exported := exported_pixels(source):
        address, pixel_stride, capsule = exported
        return Memory(address, 1, source.width * pixel_stride, pixel_stride, None, {}, capsule)
    copy = _of_tensor(as_tensor(source.crop((left, top, left + width, top + height))), None)
    return copy._replace(address=copy.address - top * copy.row_stride - left * copy.pixel_stride)


def _of_tensor(tensor: torch.Tensor, selection: Sequence[int] | None) -> Memory:
    size, strides, frames = tensor.itemsize, tensor.stride(), None
    if len(strides) > 3:
        offsets = [0]
        for count, stride in zip(tensor.shape[:-3], strides, strict=False):
            offsets = [offset + index * stride * size for offset in offsets for index in range(count)]
        frames = [offsets if selection is None else [offsets[index] for index in selection]]
    return Memory(
        tensor.data_ptr(), strides[-3] * size, strides[-2] * size, strides[-1] * size, frames, {}, tensor
    )
