"""A sample on its way through a list of transforms."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torchvision import tv_tensors

from .._base import cuda
from .._base.containers import Structure, flatten, unflatten
from .._base.versions import KeyPoints
from .._io.encoded import is_file
from .._ir.picture import PIL_IMAGE, Picture
from .targets import IMAGE_KINDS, find_images

_LONE_IMAGES = frozenset({Picture, torch.Tensor, *IMAGE_KINDS})


class Arguments(tuple[Any, ...]):
    """A sample that the transforms get as several arguments: `t(image, target)`."""


def sample_of(inputs: tuple[object, ...]) -> object:
    """Returns a call's only positional argument, or an `Arguments` tuple of several. Raises for none."""
    if not inputs:
        raise TypeError("Compose needs an image, or a sample that holds one")
    return Arguments(inputs) if len(inputs) > 1 else inputs[0]


class Sample:
    """Closed, it holds a value as torchvision has it. Open, it holds leaves, with pictures for the images.

    Attributes:
        unpacks: each transform gets the value's items as its arguments.
        is_deep: transforms see inside all containers, because `Decode` found its file in one that v2 skips.
        leaves: all that the open sample holds, in order.
        targets: the indices of the leaves that a v2 transform acts on.
        only: the sole target, if that is an image or a clip that can take steps.
    """

    __slots__ = (
        "_device",
        "_value",
        "is_deep",
        "is_open",
        "leaves",
        "only",
        "structure",
        "targets",
        "unpacks",
    )

    def __init__(self, value: Any, device: torch.device | None) -> None:
        self._device, self.unpacks, self.is_deep = device, type(value) is Arguments, False
        self.close_as(tuple(value) if self.unpacks else value)

    @property
    def is_materialized(self) -> bool:
        """Whether the sample is known to hold no image with steps still to be computed."""
        return not self.is_open or (self.only is not None and self.only.original is not None)

    @property
    def is_bare(self) -> bool:
        """Whether the sample has been flattened and is a single leaf, not in any container."""
        return self.is_open and self.structure is None

    @property
    def is_tuple(self) -> bool:
        """Whether the sample is a plain tuple."""
        if not self.is_open:
            return type(self._value) is tuple
        return self.structure is not None and self.structure.kind is tuple

    def close_as(self, value: object) -> None:
        """Replaces the sample with a materialized value, and clears its flattened form."""
        self._value, self.is_open = value, False
        self.structure: Structure | None = None
        self.leaves: list[Any] = []
        self.targets: list[int] = []
        self.only: Picture | None = None

    def open(self) -> None:
        """Flattens the sample and wraps its images as pending images, unless that has been done."""
        if not self.is_open:
            self.open_as(self._value)

    def open_as(self, value: Any) -> None:
        """Replaces the sample with `value`, flattening it and wrapping its images as pending images."""
        self._value, self.is_open = None, True
        # The general way below gives the same, but costs a call on a tiny image a few percent more.
        if type(value) in _LONE_IMAGES or isinstance(value, PIL_IMAGE):
            picture = self.picture(value)
            self.leaves, self.structure, self.targets = [picture], None, [0]
            self.only = None if picture.unsupported_reason or picture.is_mask else picture
            return
        self.leaves, self.structure = flatten(value, self.is_deep)
        if self._device is not None:
            self._move_annotations(self._device)
        self._find_targets()

    def value(self, leaves: Sequence[object] | None = None) -> Any:
        """Returns the sample in its containers, with its own leaves or with these in their places."""
        if not self.is_open:
            return self._value
        return unflatten(self.leaves if leaves is None else leaves, self.structure)

    def with_results(self, results: Sequence[object]) -> Any:
        """Returns the unflattened sample, with these computed results in place of its pending images."""
        rest = iter(results)
        return self.value([next(rest) if type(leaf) is Picture else leaf for leaf in self.leaves])

    def set_leaves(self, leaves: list[Any]) -> None:
        """Replaces the sample's leaves and finds its images anew. Flattens again if a leaf is a tuple."""
        if tuple in map(type, leaves):
            self.open_as(self.value(leaves))
        else:
            self.leaves = leaves
            self._find_targets()

    def _find_targets(self) -> None:
        """Finds the leaves that v2 acts on, and wraps the images among them as pending images."""
        leaves = self.leaves
        images, annotations = find_images(leaves)
        for index in images:
            leaves[index] = self.picture(leaves[index])
        self.targets = sorted(images + annotations) if annotations else images
        is_alone = len(images) == 1 and not annotations and leaves[images[0]].unsupported_reason is None
        self.only = leaves[images[0]] if is_alone else None

    def picture(self, value: Any) -> Picture:
        """Wraps an image or a file as a pending image. A lazy image keeps its recorded steps."""
        if type(value) is Picture:
            return value
        if hasattr(type(value), "_as_picture"):
            return value._as_picture(self._device)
        return Picture(value, self._device)

    def pictures(self) -> list[Picture]:
        """Returns the sample's leaves that are pending images."""
        return [leaf for leaf in self.leaves if type(leaf) is Picture]

    def meta_targets(self) -> list[Any]:
        """Returns the leaves that v2 acts on, with meta tensors for pending images, for size queries."""
        return [as_meta(self.leaves[index]) for index in self.targets]

    def copy(self) -> "Sample":
        """Returns a flattened copy of the sample, whose pending images can take steps independently."""
        other = Sample(None, self._device)
        other.unpacks, other.is_deep = self.unpacks, self.is_deep
        other.open_as(self.value([leaf.copy() if type(leaf) is Picture else leaf for leaf in self.leaves]))
        return other

    def _move_annotations(self, device: torch.device) -> None:
        """Moves the sample's masks, boxes and key points to `device`, with the labels of the latter two."""
        annotations = (tv_tensors.Mask, tv_tensors.BoundingBoxes, KeyPoints)
        has_boxes = any(isinstance(leaf, annotations[1:]) for leaf in self.leaves)
        for index, leaf in enumerate(self.leaves):
            is_label = has_boxes and type(leaf) is torch.Tensor and leaf.ndim < 3 and not is_file(leaf)
            if type(leaf) == tv_tensors.Mask:  # noqa: E721  (a lazy one too.) Only its kept window goes up
                self.leaves[index] = self.picture(leaf)
            elif is_label or isinstance(leaf, annotations):
                self.leaves[index] = cuda.moved(leaf, device)


def exact_type(leaf: object) -> type:
    """Returns the type that torchvision would look up in a `fill` or `dtype` dict."""
    if type(leaf) is not Picture:
        return type(leaf)
    if leaf.alias and leaf.kind is PIL_IMAGE:
        return type(leaf.alias[0].image() or leaf.original or PIL_IMAGE())
    return leaf.kind if leaf.original is None else type(leaf.original)


def as_meta(leaf: object) -> Any:
    """Returns a meta tensor for a pending image (or its input, if unchanged), and any other leaf as is."""
    if type(leaf) is not Picture:
        return leaf
    return _meta_tensor(leaf.shape, leaf.kind) if leaf.original is None else leaf.original


@functools.lru_cache(maxsize=256)
def _meta_tensor(shape: tuple[int, ...], kind: type) -> torch.Tensor:
    return torch.empty(shape, device="meta").as_subclass(tv_tensors.Image if kind is PIL_IMAGE else kind)
