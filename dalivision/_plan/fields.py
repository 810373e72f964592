"""Transposes a batch into fields, and checks that its samples are alike enough to share one trace."""

import itertools
import operator
import os
from array import array
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision import tv_tensors

from .._backends.backend import Sources
from .._base.containers import item_of
from .._base.errors import NotPlannable
from .._io.frames import from_array
from .._ir.picture import PIL_IMAGE
from .._trace.sample import Arguments

_LABELS = (int, float, str, bytes, bytearray, memoryview, type(None), np.generic, os.PathLike)
_ARRAYS = (torch.Tensor, tv_tensors.Image, tv_tensors.Video, np.ndarray)
_TRAITS = operator.attrgetter("dtype", "device", "layout", "ndim", "requires_grad", "is_nested")
_SHAPE, _SIZE, _REST = (
    operator.attrgetter("shape"),
    operator.itemgetter(-2, -1),
    operator.itemgetter(slice(-2)),
)
_UNLIKE = "the samples differ in more than their heights and widths"


class Fields(NamedTuple):
    """A batch stored as one list for each field, such as its images and its labels."""

    columns: list[Sequence[Any]]
    container: type | None  # None if each sample is a lone leaf
    keys: tuple[Hashable, ...]
    kinds: tuple[type, ...]

    def sample(self, leaves: Sequence[object]) -> object:
        """Returns one sample, in the batch's container type, that holds these leaves."""
        if self.container is dict:
            return dict(zip(self.keys, leaves, strict=True))
        return leaves[0] if self.container is None else self.container(leaves)

    def index_of(self, key: Hashable) -> int | None:
        """Returns the position of the field that a dict key or tuple index names, or None for None."""
        if key is not None and self.container is None:
            raise NotPlannable("the samples have no items")
        return None if key is None else item_of(self.sample(range(len(self.columns))), key)

    def traits(self) -> Hashable:
        """Returns a cache key of all that a trace may depend on: types, dtypes and leading dims."""
        return *self[1:], *map(type, self.keys), *[_traits_of(column[0]) for column in self.columns]


def _traits_of(leaf: Any) -> Hashable:
    """Returns what a trace may depend on of one leaf, other than its type, height and width."""
    if isinstance(leaf, torch.Tensor):
        if leaf.is_nested:
            raise NotPlannable("a tensor is nested")
        with torch._C.DisableTorchFunctionSubclass():
            shape = leaf.shape
            return (
                _TRAITS(leaf),
                shape[:-2],
                0 in shape,
                leaf.is_neg(),
                leaf.requires_grad and torch.is_grad_enabled(),
            )
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.ndim, leaf.shape[2:], leaf.size == 0, min(leaf.strides, default=0) < 0
    return (leaf.mode, 0 in leaf.size) if isinstance(leaf, PIL_IMAGE) else None


def fields_of(samples: Sequence[Any] | torch.Tensor) -> Fields:
    """Returns the samples as one list for each field. Raises `NotPlannable` if their structures differ."""
    if isinstance(samples, torch.Tensor):
        if type(samples[0]) is not torch.Tensor:
            raise NotPlannable("the rows of the batch are not plain tensors")
        return Fields([samples.as_subclass(torch.Tensor)], None, (), (torch.Tensor,))  # type: ignore[list-item]
    container = type(samples[0])
    if samples[0] is None:
        raise NotPlannable("a sample is None")
    if container not in (tuple, list, dict, Arguments):
        return Fields([samples], None, (), (_kind_of(samples),))
    if len(set(map(type, samples))) > 1 or len(set(map(tuple if container is dict else len, samples))) > 1:
        raise NotPlannable(_UNLIKE)
    keys = tuple(samples[0]) if container is dict else ()
    columns: list[Sequence[Any]] = list(zip(*(map(dict.values, samples) if keys else samples), strict=True))
    return Fields(columns, container, keys, tuple(map(_kind_of, columns)))


def _kind_of(column: Sequence[object]) -> type:
    """Returns the one type of a field's values. Raises `NotPlannable` if a plan cannot take them."""
    kinds = set(map(type, column))
    if kinds.isdisjoint(_ARRAYS) and all(
        issubclass(kind, PIL_IMAGE) and kind.__module__.startswith("PIL.") for kind in kinds
    ):
        # An error in decoding has to come at its own sample, and PIL raises some only once.
        if any(getattr(image, "tile", None) for image in column):
            raise NotPlannable("PIL has yet to decode the images")
        return PIL_IMAGE
    kind = kinds.pop()
    if kinds:
        raise NotPlannable(_UNLIKE)
    if not (kind in _ARRAYS or issubclass(kind, _LABELS)):
        raise NotPlannable("the sample is not one image with plain labels")
    return kind


def images_of(column: Sequence[Any]) -> tuple[Sources, array]:
    """Returns a field's images as plain tensors or PIL images, and their heights and widths."""
    if isinstance(column, torch.Tensor):
        return column, array("q", column.shape[-2:]) * len(column)
    if isinstance(column[0], PIL_IMAGE):
        sizes = array("q", [side for image in column for side in image.size[::-1]])
        is_alike = len(set(map(operator.attrgetter("mode"), column))) == 1
    else:
        if isinstance(column[0], np.ndarray):
            column = _from_arrays(column)
        elif type(column[0]) is not torch.Tensor:
            column = [image.as_subclass(torch.Tensor) for image in column]
        if len(column) > 1 and (len(set(map(_TRAITS, column))) > 1 or any(map(torch.Tensor.is_neg, column))):
            raise NotPlannable(_UNLIKE)
        shapes = list(map(tuple, map(_SHAPE, column)))
        sizes, is_alike = array("q", itertools.chain(*map(_SIZE, shapes))), len(set(map(_REST, shapes))) == 1
    if not is_alike or 0 in sizes:
        raise NotPlannable(_UNLIKE)
    return column, sizes


def _from_arrays(arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
    """Returns CHW views of HWC arrays. Raises `NotPlannable` if they differ or a stride is negative."""
    is_alike = len(set(map(operator.attrgetter("dtype", "ndim"), arrays))) == 1
    if not is_alike or min(map(min, map(operator.attrgetter("strides"), arrays))) < 0:
        raise NotPlannable(_UNLIKE)
    return list(map(from_array, arrays))
