"""The tracer that takes a whole batch at once. It draws nothing, and records what to draw and what to do."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from .._base.errors import Declined, NotStaged
from .._base.options import Settings
from .._io.encoded import Encoded
from .._ir.columns import Column, Scope, is_known, negated, require
from .._ir.picture import PIL_IMAGE, Many, Picture
from .._ir.steps import Crop, Resize, Step, Switch
from .bulk import DrawProgram
from .fallback import Fallback
from .registry import Api
from .sample import Sample
from .samplers import Sampler
from .tracer import Body, Op, Result, Tracer

_BESIDE_THE_STEPS = operator.attrgetter("kind", "keeps_info", "lead", "selection")


class Staged(Tracer):
    """Its sample is a batch's first, with one picture that stands for the images of all.

    Attributes:
        height, width: the sizes of those images.
        picture, place: that picture, once there is one, and the index of its leaf.
        exif_option: how `Decode` is to open the files, if the images are files.
    """

    def __init__(self, sample: Sample, settings: Settings) -> None:
        super().__init__(sample, settings)
        self.scope = Scope()
        self.program, self.height, self.width = (
            DrawProgram(self.scope),
            Column(self.scope),
            Column(self.scope),
        )
        self.picture: Picture | None = None
        self.place = 0
        self.exif_option: bool | None = None
        if sample.only is not None:
            sample.replace(sample.targets[0], self._stand_for_all(sample.only, sample.targets[0]))
            sample.retarget()

    def _stand_for_all(self, example: Picture, place: int) -> Picture:
        self.picture, self.place = example.for_many(self.height, self.width), place
        return self.picture

    def only_picture(self) -> Picture:
        picture = self.picture
        if picture is None or self.sample.only is not picture or not isinstance(picture.source, Many):
            raise NotStaged("the sample is not one image with plain labels")
        return picture

    def draw(self, sampler: Sampler, *arguments: float) -> tuple[Any, ...]:
        return self.program.add(sampler, arguments)

    def draw_with(self, function: Callable[[], Result]) -> NoReturn:
        raise NotStaged("torchvision's own code makes its draws")

    def draw_or_undo(self, function: Callable[[], Result], device: torch.device) -> NoReturn:
        self.draw_with(function)

    def when(self, flag: bool, body: Body) -> None:
        if not is_known(flag):
            self._add_switch([self._branch(flag, body)])
        elif flag:
            body()

    def switch(self, index: int, branches: Sequence[Body]) -> None:
        self._add_switch([self._branch(index == place, body) for place, body in enumerate(branches)])

    def _branch(self, flag: Any, body: Body) -> tuple[bool, tuple[Step, ...]]:
        """The body's steps, which are taken off the picture again."""
        picture = self.only_picture()
        before = picture.copy()
        with self.scope.under(flag):
            try:
                body()
            except (NotStaged, Declined):
                raise
            except Exception as error:  # Eager raises it, if a sample takes this branch
                raise NotStaged(f"a branch raises {error!r}") from error
        if _BESIDE_THE_STEPS(self.only_picture()) != _BESIDE_THE_STEPS(before):
            raise NotStaged("it changes the type or the frames of some samples only")
        steps = picture.steps[len(before.steps) :]
        picture.restore(before)
        return flag, steps

    def _add_switch(self, branches: list[tuple[bool, tuple[Step, ...]]]) -> None:
        if taken := tuple((flag, steps) for flag, steps in branches if steps):
            self.only_picture().extend((Switch(taken),))

    def refuse_if(self, is_wrong: bool, refuse: Body) -> None:
        require(negated(is_wrong), "torchvision refuses some samples")

    def shares_input(self) -> bool:
        picture = self.only_picture()
        # A sample may skip a switch, and a resize to the size that it has.
        may_not_write = all(isinstance(step, Crop | Switch | Resize) for step in picture.steps)
        return picture.source == Many(are_tensors=True) and may_not_write

    def apply_to(self, index: int, op: Op, arguments: Mapping[str, object]) -> None:
        is_pil = self.only_picture().kind is PIL_IMAGE
        if is_pil and "fill" in arguments and self.api is Api.V2 and list(self.transform._fill) != ["others"]:
            raise NotStaged("its fill goes by the class of each PIL image")
        super().apply_to(index, op, arguments)

    def open_file(self, index: int, apply_exif_orientation: bool) -> Picture:
        # Whether an array is a file depends on each one's shape.
        if self.picture or any(
            isinstance(leaf, torch.Tensor | np.ndarray) for leaf in self.sample.leaves[:index]
        ):
            raise NotStaged("the sample is not one file with plain labels")
        self.exif_option = apply_exif_orientation
        return self._stand_for_all(self.sample.picture(Encoded(b"", "", 1, 1, False)), index)

    def open_array(self, index: int) -> Picture:
        example = super().open_array(index)
        if self.picture or example.unsupported_reason:
            raise NotStaged("the sample is not one image with plain labels")
        return self._stand_for_all(example, index)

    def compute(self, pictures: Sequence[Picture]) -> NoReturn:
        raise NotStaged("it needs the pixels so far")

    def record_fallback(self, fallback: Fallback) -> NoReturn:
        raise NotStaged(f"it runs in torchvision ({fallback.reason.split(';')[0]})")

    def fall_back_transform(self, fallback: Fallback) -> NoReturn:
        self.record_fallback(fallback)

    def fall_back_leaf(self, index: int, function: Callable[[Any], object], fallback: Fallback) -> NoReturn:
        self.record_fallback(fallback)
