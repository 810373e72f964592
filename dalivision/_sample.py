"""A sample on its way through a list of transforms."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from torchvision import tv_tensors
from torchvision.transforms import functional as v1_functional
from torchvision.transforms.v2 import functional as v2_functional

from . import _cuda
from ._encoded import is_encoded
from ._errors import Declined, UnsupportedTransform
from ._frames import copied
from ._hints import add_hint
from ._options import Settings
from ._picture import PIL_IMAGE, Picture
from ._render import render
from ._steps import Convert, Copy, Dialect, Erase, Step
from ._versions import KeyPoints, fill_for_type, must_return_subclass

# A twin stands for the torchvision functional of its name, and returns that functional's steps.
Twin = Callable[..., Sequence[Step]]
# What a twin may raise on arguments that torchvision, given the chance, will explain or accept.
DECLINED = (Declined, TypeError, ValueError, LookupError, ArithmeticError)
_IMAGE_KINDS = (PIL_IMAGE, tv_tensors.Image, tv_tensors.Video)
_LONE_IMAGES = frozenset({Picture, torch.Tensor, *_IMAGE_KINDS})
_PLAIN_LEAVES = _LONE_IMAGES | frozenset({int, float, str, bytes, type(Path())})
BARE, _FLAT_TUPLE = "bare", "flat tuple"


class Sample:
    """A sample is a value as torchvision has it or, once opened, a list of leaves with lazy pictures.

    `targets` are the indices of the leaves that a v2 transform acts on, and `only` is the sole
    target if that is a picture without an obstacle.
    """

    __slots__ = (
        "dialect", "index", "is_spread", "leaves", "lenders", "memo", "only", "settings", "structure",
        "targets", "transform", "value", "was_handed_over",
    )  # fmt: skip

    def __init__(self, value: Any, settings: Settings, is_spread: bool = False) -> None:
        self.value = value
        self.settings = settings
        self.is_spread = is_spread  # the value is the arguments of a call, not one argument
        self.index: int | None = None  # its place in a batch
        self.memo: dict[int, Any] | None = None  # what a batch's earlier samples learnt of each transform
        self.lenders: list[Sample] | None = None  # earlier samples that are yet to read the caller's memory
        self.was_handed_over = False
        self.leaves: list[Any] = []
        self.structure: Any = None
        self.targets: list[int] = []
        self.only: Picture | None = None
        self.transform: Any = None
        self.dialect = Dialect.V2

    def enter(self, transform: Any, dialect: Dialect) -> None:
        """Notes the transform that is about to be translated."""
        self.transform, self.dialect = transform, dialect
        if self.structure is None:
            self.open()

    def open(self) -> None:
        value = self.value
        if type(value) in _LONE_IMAGES or isinstance(value, PIL_IMAGE):  # the short way for the usual case
            picture = self.picture(value)
            self.leaves, self.structure, self.targets = [picture], BARE, [0]
            self.only = None if picture.obstacle else picture
            return
        if type(value) in _PLAIN_LEAVES:
            self.leaves, self.structure = [value], BARE
        elif type(value) is tuple and _PLAIN_LEAVES.issuperset(map(type, value)):
            self.leaves, self.structure = list(value), _FLAT_TUPLE
        else:
            self.leaves, structure = tree_flatten(value)
            self.structure = BARE if structure.is_leaf() else structure
        if self.settings.device is not None:
            self._move_annotations(self.settings.device)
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
        self.only = first if type(first) is Picture and first.obstacle is None else None

    def picture(self, value: Any) -> Picture:
        return (
            value if type(value) is Picture else Picture(value, self.settings.device, self.settings.builtin)
        )

    def pictures(self) -> list[Picture]:
        return [leaf for leaf in self.leaves if type(leaf) is Picture]

    def own_sources(self) -> None:
        for picture in self.pictures():
            picture.own_source()

    def own_views(self) -> None:
        """Sees to it that the result shares no memory with the input."""
        for index, leaf in enumerate(self.leaves):
            if type(leaf) is not Picture:
                self.leaves[index] = copied(leaf)
            elif leaf.original is not None:
                leaf.original = copied(leaf.original)
            elif leaf.is_view:
                leaf.extend((Copy(),))

    def assemble(self, leaves: list[Any]) -> Any:
        if self.structure is BARE:
            return leaves[0]
        return tuple(leaves) if self.structure is _FLAT_TUPLE else tree_unflatten(leaves, self.structure)

    def reopen(self, value: Any) -> None:
        """Carries on with `value`, which may hold pictures."""
        self.value = value
        self.open()

    def compute(self, pictures: Sequence[Picture]) -> list[Any]:
        return render(pictures, self.settings)

    def close(self, results: Sequence[Any] | None = None) -> Any:
        """The value as torchvision has it. `results` are those of its pictures, if they are known."""
        if self.structure is None and self.settings.device is not None:
            self.open()
        if self.structure is not None:
            computed = iter(self.compute(self.pictures()) if results is None else results)
            self.value = self.assemble([next(computed) if type(x) is Picture else x for x in self.leaves])
            self.leaves, self.structure, self.only = [], None, None
        return self.value

    def runs_as(self, settings: Settings) -> bool:
        """Whether a nested Compose of these settings can be traced as part of this call."""
        return settings == self.settings

    def flip_coin(self, heads: bool) -> bool:
        """Whether to take a random branch. `explain` takes them all."""
        return heads

    def pass_over(self, transforms: Sequence[Any]) -> None:
        """Notes the alternatives that were not drawn. `explain` shows them too."""

    def concede(self, reason: str, by_design: bool = False) -> None:
        """Notes that torchvision does some of the current transform's work."""
        if self.settings.strict and not by_design:
            raise UnsupportedTransform(
                f"{describe(self.transform)} would run in torchvision: {reason}. strict=False allows that."
            )

    def hand_over(
        self, transform: Any, reason: str, by_design: bool = False, is_foreign: bool = False
    ) -> None:
        """Has the transform itself do all its work."""
        self.transform = transform
        if is_foreign:
            self.concede(reason, by_design)
        value, self.was_handed_over = self.close(), True
        if self.memo:
            self.memo.clear()  # foreign code may edit a transform
        while self.lenders:  # and it may write to memory that samples share
            self.lenders.pop().own_sources()
        try:
            self.value = transform(*value) if self.is_spread else transform(value)
        except TypeError as error:
            if not is_foreign:
                add_hint(error, transform, value)
            raise
        if not is_foreign:
            self.concede(reason, by_design)  # afterwards, so that torchvision's own refusal comes first

    def leave_if_in_place(self, transform: Any) -> bool:
        """Hands over a transform with `inplace=True` if it would write to the caller's own tensor."""
        is_in_place = transform.inplace and any(picture.is_view for picture in self.pictures())
        if is_in_place:
            self.hand_over(transform, "it changes its input in place", by_design=True)
        return is_in_place

    def apply(self, twin: Twin, **arguments: Any) -> None:
        """Applies a functional to every target. In v2, `fill` is looked up by the target's type."""
        for index in self.targets:
            self.apply_to(index, twin, arguments)

    def apply_to(self, index: int, twin: Twin, arguments: dict[str, Any]) -> None:
        leaf = self.leaves[index]
        if "fill" in arguments and self.dialect is Dialect.V2:
            arguments = {**arguments, "fill": fill_for_type(self.transform._fill, exact_type(leaf))}
        if type(leaf) is not Picture:
            self.leaves[index] = self._call_functional(twin, leaf, arguments)
            return
        try:
            if leaf.obstacle is not None:
                raise Declined(leaf.obstacle)
            steps = twin(leaf, self.dialect, **arguments)
        except DECLINED as refusal:
            reason = str(refusal)
        else:
            if steps:
                self.add(leaf, steps)
            return
        self.fall_back(index, functools.partial(self._call_functional, twin, arguments=arguments), reason)

    def _call_functional(self, twin: Twin, value: Any, arguments: dict[str, Any]) -> Any:
        if self.dialect is Dialect.V1:
            return getattr(v1_functional, twin.__name__)(value, **arguments)
        return self.transform._call_kernel(getattr(v2_functional, twin.__name__), value, **arguments)

    def add(self, picture: Picture, steps: Sequence[Step]) -> None:
        if self.dialect is Dialect.V1 and picture.kind is not torch.Tensor and _unwraps(picture, steps):
            picture.become(torch.Tensor)
        picture.extend(steps)

    def fall_back(
        self, index: int, function: Callable[[Any], Any], reason: str, by_design: bool = False
    ) -> None:
        """Has torchvision's `function` transform one leaf."""
        leaf = self.leaves[index]
        self.leaves[index] = function(self.compute([leaf])[0] if type(leaf) is Picture else leaf)
        self.concede(reason, by_design)
        self.retarget()

    def _move_annotations(self, device: torch.device) -> None:
        """Moves masks, boxes and key points, and with them the labels that they may be filtered with."""
        annotations = (tv_tensors.Mask, tv_tensors.BoundingBoxes, KeyPoints)
        has_boxes = any(isinstance(leaf, annotations[1:]) for leaf in self.leaves)
        for index, leaf in enumerate(self.leaves):
            is_label = has_boxes and type(leaf) is torch.Tensor and leaf.ndim < 3 and not is_encoded(leaf)
            if is_label or isinstance(leaf, annotations):
                self.leaves[index] = _cuda.moved(leaf, device)


def exact_type(leaf: Any) -> type:
    """The type that torchvision would look up in a `fill` or `dtype` dict."""
    if type(leaf) is not Picture:
        return type(leaf)
    return leaf.kind if leaf.original is None else type(leaf.original)


def describe(transform: Any) -> str:
    if hasattr(transform, "__qualname__"):
        return transform.__qualname__
    if type(transform).__repr__ is object.__repr__ or "\n" in repr(transform):
        return type(transform).__name__
    return repr(transform)


def _unwraps(picture: Picture, steps: Sequence[Step]) -> bool:
    """Whether v1 returns a plain tensor for an Image or a Video. Only `clone` and `to` keep the type."""
    if picture.kind is PIL_IMAGE or must_return_subclass():
        return False
    step = steps[0]
    is_cast = type(step) is Convert and step.factor == step.divisor == 1
    return not (is_cast or type(step) is Erase or type(step) is Copy)
