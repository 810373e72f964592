"""Lets a lazy loader skip a sample whose file fails only when it is decoded, after its batch was collated."""

import io
import os
import pickle
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import PIL.Image
import torch

from .._backends.backend import Group
from .._backends.block import Block
from .._backends.render import write
from .._base.options import Settings
from .._io.encoded import FILE_ERRORS
from .._ir.columns import ONE_SAMPLE
from .._lazy.allocation import allocate
from .._lazy.exchange import with_real_images
from .._lazy.tensors import LazyTensor
from .skipping import Unfetched

_PLAIN = (
    int,
    float,
    str,
    bytes,
    type(None),
    os.PathLike,
    np.generic,
    np.ndarray,
    torch.Tensor,
    PIL.Image.Image,
)
_ONE_THREAD = Settings(None, 1, None, False, False)
View = tuple[Sequence[int], Sequence[int], int]  # a size, strides and a storage offset


def is_plain_leaf(leaf: object) -> bool:
    """Returns whether a leaf is of a type that cannot hold an image inside it."""
    return isinstance(leaf, _PLAIN)


def materialize_each(samples: dict[int, Any]) -> dict[int, Unfetched]:
    """Materializes each sample on its own, and returns the faults of those whose files cannot be decoded."""
    faults = {}
    for row, sample in samples.items():
        try:
            with_real_images(sample)
        except FILE_ERRORS as error:
            faults[row] = Unfetched.of(error)
    return faults


class Spare:
    """A batch's samples, each pickled with its pending steps. They are read only if the batch fails."""

    def __init__(self, samples: dict[int, Any]) -> None:
        self._block, self._places = Block(), {}
        for row, sample in samples.items():
            _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(sample)
            self._places[row] = self._block.append(file.getbuffer())

    def compute(self) -> tuple[dict[int, Any], dict[int, Exception]]:
        """Computes the samples one by one, and returns the sound ones and the others' errors, by row."""
        samples, memory = {}, self._block.read()
        faults: dict[int, Exception] = {}
        for row, place in self._places.items():
            try:
                samples[row] = pickle.loads(memory[place])
            except FILE_ERRORS as error:
                faults[row] = error.with_traceback(None)
        return samples, faults


class _Pickler(pickle.Pickler):
    """Pickles a lazy tensor as a call that computes it."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is memoryview:
            return bytes, (bytes(value),)
        if not isinstance(value, LazyTensor):
            return NotImplemented
        tensor, groups = allocate(value, {}) or (cast(torch.Tensor, value), [])
        if not groups:
            return tensor.__reduce_ex__(2)
        writes = [(group.picture, group.sources, list(map(_view_of, group.outputs))) for group in groups]
        count = tensor.untyped_storage().nbytes() // tensor.itemsize
        return (
            _compute_tensor,
            (count, tensor.dtype, writes, _view_of(tensor), type(tensor)),
            vars(tensor) or None,
        )


def _view_of(tensor: torch.Tensor) -> View:
    """Returns a tensor's size, strides and storage offset."""
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _compute_tensor(
    count: int, dtype: torch.dtype, writes: list[Any], view: View, kind: type
) -> torch.Tensor:
    """Allocates a storage, runs the pictures into their views of it, and returns the tensor's view."""
    storage = torch.empty(count, dtype=dtype)
    groups = [
        Group(picture, sources, ONE_SAMPLE, [storage.as_strided(*each) for each in views])
        for picture, sources, views in writes
    ]
    write(groups, _ONE_THREAD)
    return storage.as_strided(*view).as_subclass(kind)
