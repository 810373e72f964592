"""Converts between tensors, NumPy arrays and PIL images, and copies them."""

import copy
import ctypes
import itertools
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import PIL.Image
import torch

from .._base.containers import map_leaves
from .._base.versions import PILLOW_EXPORTS_PIXELS

CPU = torch.device("cpu")
Pixels = torch.Tensor | PIL.Image.Image
_BAND_PIXELS = 2**20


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
    """Returns the bounds of at most `parts` chunks, none empty, whose lengths differ by at most one."""
    if parts == 1:
        return [(0, count)]
    parts = min(parts, count)
    return list(itertools.pairwise(count * part // parts for part in range(parts + 1)))


def can_export(image: PIL.Image.Image) -> bool:
    """Returns whether the image is likely to be one block of unpadded rows, which Pillow can export."""
    if not PILLOW_EXPORTS_PIXELS or image.readonly or PIL.Image.core.get_alignment() != 1:
        return False  # a read-only image maps foreign memory
    return image.width * image.height * (4 if image.mode == "RGB" else 1) <= PIL.Image.core.get_block_size()


def exported_pixels(image: PIL.Image.Image) -> tuple[int, int, object] | None:
    """Returns the address of an image's pixels, the bytes per pixel and an owner to keep alive; or None."""
    if not can_export(image):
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
    return pixels.buffers[1], step, capsule


def as_tensor(source: Pixels, mode: str | None = None) -> torch.Tensor:
    """Returns a tensor as it is, or a CHW copy of a PIL image in `mode`, made in bands to save memory."""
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
    """Returns a CHW view of an HW or HWC array."""
    return torch.from_numpy(array[None] if array.ndim == 2 else array.transpose(2, 0, 1))


def as_pil(frame: torch.Tensor, info: Mapping[Any, object]) -> PIL.Image.Image:
    """Returns a PIL copy, with this `info`, of a contiguous uint8 frame of one or three channels."""
    planes = [PIL.Image.fromarray(plane) for plane in frame.cpu().numpy()]
    image = PIL.Image.merge("RGB", planes) if len(planes) == 3 else planes[0].copy()
    image.info.update(info)
    return image


def copied(value: object) -> Any:
    """Returns the sample with copies of its tensors, arrays and images."""
    return map_leaves(_copied_leaf, value)


def _copied_leaf(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return leaf.clone()
    if isinstance(leaf, PIL.Image.Image) and not type(leaf).__module__.startswith("PIL."):
        return copy.copy(leaf)  # its own copy() would lose the subclass
    return leaf.copy() if isinstance(leaf, np.ndarray | PIL.Image.Image) else leaf
