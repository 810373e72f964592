"""Steps that move pixels without computing with them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from ..columns import require, where
from .base import (
    ANY_SIZE,
    EXAMPLE_CONSTANT,
    PIXELS,
    SIXTEEN_BITS,
    Constant,
    Form,
    Instruction,
    Kernel,
    Matrix,
    NoArguments,
    Step,
)

# No step is encoded as these. An interpreter uses them when a program leaves the pixels in the wrong place:
# one copies a frame of any strides to planes, and the other copies planes to interleaved channels.
GATHER, SCATTER = (Kernel(name, NoArguments(), ANY_SIZE) for name in ("gather", "scatter"))
GATHER_BY_SIZE, SCATTER_BY_SIZE = (
    {np.dtype(pixel).itemsize: kernel(pixel) for pixel in ANY_SIZE} for kernel in (GATHER, SCATTER)
)


@dataclass(slots=True, unsafe_hash=True)
class Copy(Step):
    """Changes no pixel, but keeps the result from being a view of the input.

    Attributes:
        edit_info: maps a PIL image's `info` before this step to its `info` after it. Every other step
            keeps `info`. It is left out of comparisons, since no program depends on it.
    """

    is_pointwise = takes_masks = is_as_fast_as_a_copy = True
    edit_info: Callable[[dict[Any, Any]], dict[Any, Any]] | None = field(default=None, compare=False)

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield from ()


class Corner(NamedTuple):
    top: int
    left: int


CROP = -1  # in place of a kernel's number: the interpreter narrows its view of the frame


@dataclass(slots=True, unsafe_hash=True)
class Crop(Step):
    """Crops to a window that lies inside the frame."""

    passes_crops = takes_masks = is_as_fast_as_a_copy = True
    top: int
    left: int
    height: int
    width: int

    def form_after(self, form: Form) -> Form:
        return form.with_size(self.height, self.width)

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield Instruction(CROP, Corner(self.top, self.left), self.form_after(form))

    def source_map(self, form: Form) -> Matrix:
        return 1, 0, self.left, 0, 1, self.top, 0, 0, 1


class Padding(NamedTuple):
    top: int
    left: int
    mode: int  # an index of PADDING_MODES
    fills: Sequence[float]


PAD = Kernel("pad", Padding(-3, 5, 2, (0, 0, 0)), ANY_SIZE)
PADDING_MODES = ("constant", "edge", "reflect", "symmetric")


@dataclass(slots=True, unsafe_hash=True)
class Pad(Step):
    """Crops to a window that may reach outside the frame, and pads there. `fill` has a value per channel."""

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
        fills = self.fill
        if form.dtype in SIXTEEN_BITS:  # the kernel just moves their bits
            values = torch.tensor(fills, dtype=torch.float64, device="cpu").to(form.dtype)
            fills = tuple(values.view(torch.uint16).tolist())
        args = Padding(self.top, self.left, PADDING_MODES.index(self.mode), fills)
        yield Instruction(PAD(form.pixel), args, self.form_after(form))

    def source_map(self, form: Form) -> Matrix:
        require(self.mode in ("constant", "edge"), "reflected padding shows a part of the image twice")
        return 1, 0, self.left, 0, 1, self.top, 0, 0, 1


class Axes(NamedTuple):
    horizontal: bool
    vertical: bool


FLIP = Kernel("flip", Axes(True, True), ANY_SIZE)


@dataclass(slots=True, unsafe_hash=True)
class Flip(Step):
    passes_crops = takes_masks = is_as_fast_as_a_copy = True
    horizontal: bool
    vertical: bool

    def encode(self, form: Form) -> Iterator[Instruction]:
        axes = Axes(self.horizontal, self.vertical)
        yield Instruction(FLIP(form.pixel), axes, form, is_active=self.horizontal | self.vertical)

    def source_map(self, form: Form) -> Matrix:
        x, y = self.horizontal, self.vertical
        left, top = where(x, form.width, 0), where(y, form.height, 0)
        return where(x, -1, 1), 0, left, 0, where(y, -1, 1), top, 0, 0, 1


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

    holds_tensors = keeps_positions = True
    window: Crop
    values: torch.Tensor

    def encode(self, form: Form) -> Iterator[Instruction]:
        window, is_flat = self.window, self.values.shape[1:] == (1, 1)
        args = Patch(window.top, window.left, window.height, window.width, self.values, is_flat)
        yield Instruction(ERASE(form.pixel), args, form)
