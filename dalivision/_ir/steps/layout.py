"""Steps that move pixels without computing with them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from .base import (
    EXAMPLE_CONSTANT,
    PIXELS,
    PIXELS_OR_LABELS,
    Constant,
    Form,
    Instruction,
    Kernel,
    NoArguments,
    Step,
)

# No step is encoded as this. An interpreter uses it when a program leaves the pixels in the wrong place.
GATHER = Kernel("gather", NoArguments(), (np.uint8, np.uint16, np.float32, np.int64))
GATHER_BY_SIZE = {1: GATHER(np.uint8), 2: GATHER(np.uint16), 4: GATHER(np.float32), 8: GATHER(np.int64)}


@dataclass(slots=True, unsafe_hash=True)
class Copy(Step):
    """Changes no pixel, but keeps the result from being a view of the input."""

    is_pointwise = takes_masks = is_as_fast_as_a_copy = True

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield from ()


class Corner(NamedTuple):
    top: int
    left: int


CROP = -1  # in place of a kernel's number: the interpreter narrows its view of the frame


@dataclass(slots=True, unsafe_hash=True)
class Crop(Step):
    """A window that lies inside the frame."""

    passes_crops = takes_masks = is_as_fast_as_a_copy = True
    top: int
    left: int
    height: int
    width: int

    def form_after(self, form: Form) -> Form:
        return form.with_size(self.height, self.width)

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield Instruction(CROP, Corner(self.top, self.left), self.form_after(form))


class Padding(NamedTuple):
    top: int
    left: int
    mode: int  # an index of PADDING_MODES
    fills: Sequence[float]


PAD = Kernel("pad", Padding(-3, 5, 2, (0, 0, 0)), PIXELS_OR_LABELS)
PADDING_MODES = ("constant", "edge", "reflect", "symmetric")


@dataclass(slots=True, unsafe_hash=True)
class Pad(Step):
    """A window that may reach outside the frame. `fill` has one value for each channel."""

    absorbs_crops = takes_masks = is_as_fast_as_a_copy = True
    top: int
    left: int
    height: int
    width: int
    mode: str
    fill: tuple[float, ...]

    def form_after(self, form: Form) -> Form:
        return form.with_size(self.height, self.width)

    def encode(self, form: Form) -> Iterator[Instruction]:
        args = Padding(self.top, self.left, PADDING_MODES.index(self.mode), self.fill)
        yield Instruction(PAD(form.pixel), args, self.form_after(form))


class Axes(NamedTuple):
    horizontal: bool
    vertical: bool


FLIP = Kernel("flip", Axes(True, True), PIXELS_OR_LABELS)


@dataclass(slots=True, unsafe_hash=True)
class Flip(Step):
    passes_crops = takes_masks = is_as_fast_as_a_copy = True
    horizontal: bool
    vertical: bool

    def encode(self, form: Form) -> Iterator[Instruction]:
        axes = Axes(self.horizontal, self.vertical)
        yield Instruction(FLIP(form.pixel), axes, form, is_active=self.horizontal | self.vertical)


NO_FLIP = Flip(False, False)


class Picks(NamedTuple):
    order: Sequence[float]


PICK_CHANNELS = Kernel("pick_channels", Picks((2, 0, 0)), PIXELS)


@dataclass(slots=True, unsafe_hash=True)
class Channels(Step):
    """Output channel i is input channel `order[i]`."""

    is_pointwise = is_as_fast_as_a_copy = True
    order: tuple[int, ...]

    def form_after(self, form: Form) -> Form:
        return form._replace(channels=len(self.order))

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield Instruction(PICK_CHANNELS(form.pixel), Picks(self.order), self.form_after(form))


class Patch(NamedTuple):
    top: int
    left: int
    height: int
    width: int
    values: Constant
    is_flat: bool  # there is one value for each channel


ERASE = Kernel("erase", Patch(3, 5, 20, 9, EXAMPLE_CONSTANT, True), PIXELS)


@dataclass(slots=True, eq=False)
class Erase(Step):
    """Overwrites a window with `values`, of shape (channels, 1, 1) or (channels, height, width)."""

    holds_tensors = True
    window: Crop
    values: torch.Tensor

    def encode(self, form: Form) -> Iterator[Instruction]:
        window, is_flat = self.window, self.values.shape[1:] == (1, 1)
        args = Patch(window.top, window.left, window.height, window.width, self.values, is_flat)
        yield Instruction(ERASE(form.pixel), args, form)
