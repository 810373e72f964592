"""Steps that change colour and tone."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from .base import PIXELS, Arithmetic, Constant, Form, Instruction, Kernel, NoArguments, Step
from .convert import Convert

_OF_TENSORS = list(itertools.product(PIXELS, (Arithmetic.V1, Arithmetic.V2)))
EACH_ARITHMETIC = [*_OF_TENSORS, (np.uint8, Arithmetic.PIL)]


class Amount(NamedTuple):
    """The one number of a step, such as a factor or a threshold."""

    value: float


GRAY = Kernel("gray", NoArguments(), variants=EACH_ARITHMETIC)
BRIGHTNESS = Kernel("brightness", Amount(1.3), PIXELS)
CONTRAST = Kernel("contrast", Amount(1.3), variants=EACH_ARITHMETIC, passes=5, scratch=1)
SATURATION = Kernel("saturation", Amount(1.3), variants=EACH_ARITHMETIC)
HUE = Kernel("hue", Amount(0.3), variants=_OF_TENSORS)
PIL_HUE = Kernel("pil_hue", Amount(0.3))
SOLARIZE = Kernel("solarize", Amount(0.6), PIXELS)
LIFT = Kernel("lift", Amount(40))
POSTERIZE = Kernel("posterize", Amount(3), PIXELS)
AUTOCONTRAST = Kernel("autocontrast", NoArguments(), variants=EACH_ARITHMETIC, passes=5, scratch=1)
EQUALIZE = Kernel("equalize", NoArguments(), passes=5)


@dataclass(slots=True, unsafe_hash=True)
class Gray(Step):
    is_pointwise = True
    arithmetic: Arithmetic

    def form_after(self, form: Form) -> Form:
        return form._replace(channels=1)

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield Instruction(GRAY(form.pixel, self.arithmetic), (), self.form_after(form))


@dataclass(slots=True, unsafe_hash=True)
class Brightness(Step):
    is_pointwise = True
    factor: float

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield Instruction(BRIGHTNESS(form.pixel), Amount(self.factor), form)


@dataclass(slots=True, unsafe_hash=True)
class Contrast(Step):
    keeps_positions = True
    factor: float
    arithmetic: Arithmetic

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield Instruction(CONTRAST(form.pixel, self.arithmetic), Amount(self.factor), form)


@dataclass(slots=True, unsafe_hash=True)
class Saturation(Step):
    is_pointwise = True
    factor: float
    arithmetic: Arithmetic

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield Instruction(SATURATION(form.pixel, self.arithmetic), Amount(self.factor), form)


@dataclass(slots=True, unsafe_hash=True)
class Hue(Step):
    is_pointwise = True
    turn: float
    arithmetic: Arithmetic

    def encode(self, form: Form) -> Iterator[Instruction]:
        kernel = PIL_HUE() if self.arithmetic is Arithmetic.PIL else HUE(form.pixel, self.arithmetic)
        yield Instruction(kernel, Amount(self.turn), form)


@dataclass(slots=True, unsafe_hash=True)
class Solarize(Step):
    """Inverts the values from `threshold` up."""

    is_pointwise = True
    threshold: float

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield Instruction(SOLARIZE(form.pixel), Amount(self.threshold), form)


@dataclass(slots=True, unsafe_hash=True)
class Invert(Step):
    is_pointwise = is_as_fast_as_a_copy = True

    def encode(self, form: Form) -> Iterator[Instruction]:
        return Solarize(0 if form.dtype is torch.uint8 else -math.inf).encode(form)


@dataclass(slots=True, unsafe_hash=True)
class Lift(Step):
    """Adds `amount` to the levels below 128."""

    is_pointwise = True
    amount: int

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield Instruction(LIFT(), Amount(self.amount), form)


@dataclass(slots=True, unsafe_hash=True)
class Posterize(Step):
    is_pointwise = is_as_fast_as_a_copy = True
    bits: int

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield Instruction(POSTERIZE(form.pixel), Amount(self.bits), form)


@dataclass(slots=True, unsafe_hash=True)
class Autocontrast(Step):
    keeps_positions = True
    arithmetic: Arithmetic

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield Instruction(AUTOCONTRAST(form.pixel, self.arithmetic), (), form)


@dataclass(slots=True, unsafe_hash=True)
class Equalize(Step):
    """Flattens each channel's histogram. Floats are first cut down to 256 levels."""

    keeps_positions = True

    def encode(self, form: Form) -> Iterator[Instruction]:
        levels = form._replace(dtype=torch.uint8)
        if form.dtype is not torch.uint8:
            yield from Convert(torch.uint8, 255.999).encode(form)
        yield Instruction(EQUALIZE(), (), levels)
        if form.dtype is not torch.uint8:
            yield from Convert(form.dtype, 1 / 255).encode(levels)


class Tables(NamedTuple):
    levels: Constant  # 256 for each channel


LOOKUP = Kernel("lookup", Tables(torch.from_numpy((np.arange(768) ** 2 % 251).astype(np.uint8))))


@dataclass(slots=True, eq=False)
class Lookup(Step):
    """Replaces each level of a byte image by its entry in `levels`, which has 256 for each channel."""

    is_pointwise = holds_tensors = True
    levels: torch.Tensor

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield Instruction(LOOKUP(), Tables(self.levels), form)
