"""Tensors and PIL images as runs of frames in memory, and back."""

import copy
import ctypes
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard, cast

import numpy as np
import PIL.Image
import torch
from torch.utils._pytree import tree_map

from .._base.versions import PILLOW_LENDS_PIXELS

CPU = torch.device("cpu")
Pixels = torch.Tensor | PIL.Image.Image
_BAND_PIXELS = 2**20


class Memory(NamedTuple):
    """Each frame's address, the byte strides of (channel, row, pixel), and what keeps them valid."""

    frames: Sequence[int]
    strides: tuple[int, ...]
    owner: object


class _ArrowArray(ctypes.Structure):
    """The leading fields of the Arrow C data interface's array."""

    _fields_ = (
        ("length", ctypes.c_int64),
        ("null_count", ctypes.c_int64),
        ("offset", ctypes.c_int64),
        ("n_buffers", ctypes.c_int64),
        ("n_children", ctypes.c_int64),
        ("buffers", ctypes.POINTER(ctypes.c_void_p)),
        ("children", ctypes.POINTER(ctypes.c_void_p)),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def split_evenly(count: int, parts: int) -> list[tuple[int, int]]:
    """The bounds of at most `parts` chunks, none empty, whose lengths differ by at most one."""
    if parts == 1:
        return [(0, count)]
    parts = min(parts, count)
    return list(itertools.pairwise(count * part // parts for part in range(parts + 1)))


def locate(source: Pixels, selection: Sequence[int] | None = None) -> Memory:
    """Where on the host the frames of `source` lie, or just those that `selection` lists."""
    if not isinstance(source, torch.Tensor):
        return _borrow_pixels(source) or locate(as_tensor(source))
    if not source.is_cpu:
        source = source.cpu()
    size, strides, frames = source.itemsize, source.stride(), [source.data_ptr()]
    if len(strides) > 3:
        for count, stride in zip(source.shape[:-3], strides, strict=False):
            frames = [address + index * stride * size for address in frames for index in range(count)]
    if selection is not None:
        frames = [frames[index] for index in selection]
    return Memory(frames, (strides[-3] * size, strides[-2] * size, strides[-1] * size), source)


def is_copied_to_be_read(source: object) -> TypeGuard[PIL.Image.Image]:
    return isinstance(source, PIL.Image.Image) and not can_lend(source)


def locate_window(image: PIL.Image.Image, top: int, left: int, height: int, width: int) -> Memory:
    """Copies only this window. The frame's address is such that the window is in its place; read no more."""
    (address,), strides, owner = locate(image.crop((left, top, left + width, top + height)))
    return Memory([address - top * strides[1] - left * strides[2]], strides, owner)


class Memories(NamedTuple):
    """A `Memory` for each of many sources: a row of frame addresses, and a row of strides."""

    frames: np.ndarray
    strides: np.ndarray
    owner: object


def locate_all(
    sources: Sequence[Pixels] | torch.Tensor, selection: Sequence[int] | None, windows: np.ndarray
) -> Memories:
    """`locate` for sources of one type and dtype, with the same leading dims. Only their windows are read."""
    first = sources[0]
    if isinstance(sources, torch.Tensor):
        sources = sources.cpu()
        one, starts = locate(sources[0], selection), np.arange(len(sources)) * sources.stride(0)
        frames = np.add.outer(starts * sources.itemsize, one.frames)
        return Memories(frames, np.broadcast_to(one.strides, (len(sources), 3)), sources)
    is_usual = isinstance(first, torch.Tensor) and first.is_cpu and first.ndim == 3
    if is_usual and len(set(map(type, sources))) == 1:  # no loop is needed
        tensors = cast(Sequence[torch.Tensor], sources)
        frames = np.fromiter(map(torch.Tensor.data_ptr, tensors), np.int64, len(tensors))[:, None]
        return Memories(frames, as_rows(map(torch.Tensor.stride, tensors), 3) * tensors[0].itemsize, tensors)
    memories = [
        locate_window(source, *window) if is_copied_to_be_read(source) else locate(source, selection)
        for source, window in zip(sources, windows.tolist(), strict=True)
    ]
    frames = as_rows((memory.frames for memory in memories), len(memories[0].frames))
    return Memories(frames, as_rows((memory.strides for memory in memories), 3), memories)


def as_rows(rows: Iterable[Sequence[int]], length: int) -> np.ndarray:
    """`np.array(list(rows))`, in a third of the time."""
    return np.fromiter(itertools.chain.from_iterable(rows), np.int64).reshape(-1, length)


def can_lend(image: PIL.Image.Image) -> bool:
    """Whether its memory is likely to be one block of unpadded rows, which Pillow can export."""
    if not PILLOW_LENDS_PIXELS or image.readonly or PIL.Image.core.get_alignment() != 1:
        return False  # a read-only image maps foreign memory
    return image.width * image.height * (4 if image.mode == "RGB" else 1) <= PIL.Image.core.get_block_size()


def _borrow_pixels(image: PIL.Image.Image) -> Memory | None:
    """Pillow's own memory, four bytes to an RGB pixel."""
    if not can_lend(image):
        return None
    try:
        _, capsule = image.__arrow_c_array__()
    except ValueError:
        return None
    pixels = _ArrowArray.from_address(_capsule_pointer(capsule, b"arrow_array"))
    if pixels.n_children:
        pixels = _ArrowArray.from_address(pixels.children[0])
    step = 4 if image.mode == "RGB" else 1
    if pixels.offset or pixels.length != image.width * image.height * step:
        return None
    return Memory([pixels.buffers[1]], (1, image.width * step, step), capsule)


def as_tensor(source: Pixels, mode: str | None = None) -> torch.Tensor:
    """A PIL image is converted to `mode` and copied in bands, since whole it would be held three times."""
    if isinstance(source, torch.Tensor):
        return source
    (width, height), pixels = source.size, None
    rows = max(_BAND_PIXELS // max(width, 1), 1)
    for top in range(0, max(height, 1), rows):
        band = source if rows >= height else source.crop((0, top, width, min(top + rows, height)))
        values = np.asarray(band if mode in (None, band.mode) else band.convert(mode))
        if pixels is None:
            pixels = np.empty((height, *values.shape[1:]), values.dtype.newbyteorder("="))
        # As bytes, PIL's True is 255.
        pixels[top : top + rows] = values.view(np.uint8) if values.dtype == bool else values
    return from_array(cast(np.ndarray, pixels))


def from_array(array: np.ndarray) -> torch.Tensor:
    """A CHW view of an HW or HWC array."""
    return torch.from_numpy(array[None] if array.ndim == 2 else array.transpose(2, 0, 1))


def as_pil(frame: torch.Tensor, info: Mapping[Any, object]) -> PIL.Image.Image:
    """A contiguous uint8 frame of one or three channels, as an image with pixels of its own."""
    planes = [PIL.Image.fromarray(plane) for plane in frame.cpu().numpy()]
    image = PIL.Image.merge("RGB", planes) if len(planes) == 3 else planes[0].copy()
    image.info.update(info)
    return image


def copied(value: object) -> object:
    """A sample with copies of its tensors, arrays and images."""
    return tree_map(_copied_leaf, value)


def _copied_leaf(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return leaf.clone()
    if isinstance(leaf, PIL.Image.Image) and not type(leaf).__module__.startswith("PIL."):
        return copy.copy(leaf)  # its own copy() would lose the subclass
    return leaf.copy() if isinstance(leaf, np.ndarray | PIL.Image.Image) else leaf
