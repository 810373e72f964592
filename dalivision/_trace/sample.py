"""A sample on its way through a list of transforms."""

import enum
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten
from torchvision import tv_tensors

from .._base import cuda
from .._base.versions import KeyPoints
from .._io.encoded import is_file
from .._io.frames import copied
from .._ir.picture import PIL_IMAGE, Picture

_IMAGE_KINDS = (PIL_IMAGE, tv_tensors.Image, tv_tensors.Video)
_LONE_IMAGES = frozenset({Picture, torch.Tensor, *_IMAGE_KINDS})
_PLAIN_LEAVES = _LONE_IMAGES | frozenset({int, float, str, bytes, type(Path())})


class _Structure(enum.Enum):
    """The structures that are too common to pay for a `TreeSpec`, and the lack of one."""

    CLOSED = enum.auto()
    BARE = enum.auto()
    FLAT_TUPLE = enum.auto()


class Sample:
    """Closed, it is a value as torchvision has it. Open, it is a list of leaves whose images are pictures.

    Attributes:
        is_varargs: the value is the several arguments of a call, not one argument.
        leaves: all that the open sample holds, in order.
        targets: the indices of the leaves that a v2 transform acts on.
        only: the sole target, if that is an image or a clip that can take steps.
    """

    __slots__ = ("_device", "_structure", "_value", "is_varargs", "leaves", "only", "targets")

    def __init__(self, value: object, device: torch.device | None, is_varargs: bool = False) -> None:
        self._device, self.is_varargs = device, is_varargs
        self.close_as(value)

    @property
    def is_open(self) -> bool:
        return self._structure is not _Structure.CLOSED

    @property
    def is_computed(self) -> bool:
        """Whether it is known to have no steps waiting."""
        return self._structure is _Structure.CLOSED or (
            self.only is not None and self.only.original is not None
        )

    @property
    def is_bare(self) -> bool:
        """Whether it is one leaf in no container."""
        return self._structure is _Structure.BARE

    @property
    def is_tuple(self) -> bool:
        return type(self._value) is tuple

    def close_as(self, value: object) -> None:
        self._value = value
        self._structure: _Structure | TreeSpec = _Structure.CLOSED
        self.leaves: list[Any] = []
        self.targets: list[int] = []
        self.only: Picture | None = None

    def open(self) -> None:
        if self._structure is _Structure.CLOSED:
            self.open_as(self._value)

    def open_as(self, value: Any, is_leaf: Callable[[Any], bool] | None = None) -> None:
        """Carries on with `value`, which may hold pictures."""
        self._value = value
        # The general way below gives the same, but costs a call on a tiny image a few percent more.
        if type(value) in _LONE_IMAGES or isinstance(value, PIL_IMAGE):
            picture = self.picture(value)
            self.leaves, self._structure, self.targets = [picture], _Structure.BARE, [0]
            self.only = None if picture.unsupported_reason or picture.is_mask else picture
            return
        if type(value) in _PLAIN_LEAVES:
            self.leaves, self._structure = [value], _Structure.BARE
        elif type(value) is tuple and _PLAIN_LEAVES.issuperset(map(type, value)):
            self.leaves, self._structure = list(value), _Structure.FLAT_TUPLE
        else:
            self.leaves, structure = tree_flatten(value, is_leaf)
            self._structure = _Structure.BARE if structure.is_leaf() else structure
        if self._device is not None:
            self._move_annotations(self._device)
        self.retarget()

    def value(self, leaves: Sequence[object] | None = None) -> Any:
        """The sample with its own leaves, or with these in their places."""
        if self._structure is _Structure.CLOSED:
            return self._value
        leaves = self.leaves if leaves is None else leaves
        if self._structure is _Structure.BARE:
            return leaves[0]
        return (
            tuple(leaves)
            if self._structure is _Structure.FLAT_TUPLE
            else tree_unflatten(leaves, self._structure)
        )

    def with_results(self, results: Sequence[object]) -> Any:
        """The value as torchvision has it, given what became of each picture."""
        computed = iter(results)
        return self.value([next(computed) if type(leaf) is Picture else leaf for leaf in self.leaves])

    def set_leaves(self, leaves: list[Any]) -> None:
        """A leaf may have become a tuple of several."""
        if tuple in map(type, leaves):
            self.open_as(self.value(leaves))
        else:
            self.leaves = leaves
            self.retarget()

    def retarget(self) -> None:
        """Finds the targets by v2's rule: only the first plain tensor counts, and only with no image."""
        leaves, targets, plain, has_image = self.leaves, [], None, False
        for index, leaf in enumerate(leaves):
            kind = leaf.kind if type(leaf) is Picture else type(leaf)
            if kind is not torch.Tensor and issubclass(kind, (PIL_IMAGE, tv_tensors.TVTensor)):
                targets.append(index)
                if issubclass(kind, _IMAGE_KINDS):
                    has_image, leaves[index] = True, self.picture(leaf)
            elif plain is None and issubclass(kind, torch.Tensor):
                plain = index
        if plain is not None and not has_image:
            leaves[plain] = self.picture(leaves[plain])
            targets = sorted([plain, *targets]) if targets else [plain]
        self.targets = targets
        first = leaves[targets[0]] if len(targets) == 1 else None
        is_image = type(first) is Picture and first.unsupported_reason is None and not first.is_mask
        self.only = first if is_image else None

    def picture(self, value: Any) -> Picture:
        """A lazy image that comes this way, as in a call of `batch` by a user's code, is computed."""
        if type(value) is Picture:
            return value
        return Picture(value._with_pixels() if hasattr(type(value), "_with_pixels") else value, self._device)

    def pictures(self) -> list[Picture]:
        return [leaf for leaf in self.leaves if type(leaf) is Picture]

    def meta_targets(self) -> list[Any]:
        """The targets, for torchvision's own drawing functions to measure."""
        return [as_meta(self.leaves[index]) for index in self.targets]

    def copy(self) -> "Sample":
        leaves = [leaf.copy() if type(leaf) is Picture else leaf for leaf in self.leaves]
        other = Sample(self.value(leaves), self._device, self.is_varargs)
        other.open()
        return other

    def unshare_results(self) -> None:
        """Sees to it that the result shares no memory with the input."""
        for index, leaf in enumerate(self.leaves):
            if type(leaf) is Picture:
                leaf.unshare_result()
            else:
                self.leaves[index] = copied(leaf)

    def _move_annotations(self, device: torch.device) -> None:
        """Moves masks, boxes and key points, and with them the labels that they may be filtered with."""
        annotations = (tv_tensors.Mask, tv_tensors.BoundingBoxes, KeyPoints)
        has_boxes = any(isinstance(leaf, annotations[1:]) for leaf in self.leaves)
        for index, leaf in enumerate(self.leaves):
            is_label = has_boxes and type(leaf) is torch.Tensor and leaf.ndim < 3 and not is_file(leaf)
            if type(leaf) is tv_tensors.Mask:  # it goes up with the images, and only its kept window does
                self.leaves[index] = self.picture(leaf)
            elif is_label or isinstance(leaf, annotations):
                self.leaves[index] = cuda.moved(leaf, device)


def as_one_value(inputs: tuple[object, ...]) -> tuple[object, bool]:
    """The arguments of a call as one value, and whether that is several of them."""
    if not inputs:
        raise TypeError("Compose needs an image, or a sample that holds one")
    return (inputs, True) if len(inputs) > 1 else (inputs[0], False)


def exact_type(leaf: object) -> type:
    """The type that torchvision would look up in a `fill` or `dtype` dict."""
    if type(leaf) is not Picture:
        return type(leaf)
    return leaf.kind if leaf.original is None else type(leaf.original)


def as_meta(leaf: object) -> Any:
    """Something of the leaf's type and shape, which for a picture needs no pixels."""
    if type(leaf) is not Picture:
        return leaf
    return _meta_tensor(leaf.shape, leaf.kind) if leaf.original is None else leaf.original


@functools.lru_cache(maxsize=256)
def _meta_tensor(shape: tuple[int, ...], kind: type) -> torch.Tensor:
    return torch.empty(shape, device="meta").as_subclass(tv_tensors.Image if kind is PIL_IMAGE else kind)
