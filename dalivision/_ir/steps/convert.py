"""Steps that change the dtype and normalize."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch

from .base import Form, Instruction, Kernel, Step, encode

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_FLAGS, _NO, _SHORTS = (False, True), [False], (torch.uint16, torch.int16)


class Rounding(IntEnum):
    """How a float becomes a whole number. One that its dtype cannot hold then wraps around."""

    TRUNCATE = 0
    NEAREST = 1
    DOWN = 2


class Scaling(NamedTuple):
    scale: float
    rounding: int
    statistics: Sequence[float]  # each channel's mean, then each channel's std


# A variant is the source's dtype, the target's, whether it divides by the scale, and whether it normalizes.
CONVERT = Kernel(
    "convert",
    Scaling(1.7, Rounding.NEAREST, (0.4, 0.5, 0.6, 0.2, 0.3, 0.7)),
    variants=[
        *itertools.product([torch.uint8], FLOATS, _FLAGS, _FLAGS),
        *itertools.product(_SHORTS, [torch.float32], _FLAGS, _FLAGS),
        *itertools.product(FLOATS, FLOATS, _NO, _FLAGS),
        *itertools.product([torch.float32], FLOATS[1:], [True], _FLAGS),
        *itertools.product([torch.bool], (torch.uint8, torch.float32, torch.int64), _NO, _NO),
        *itertools.product([torch.float32], (torch.uint8, torch.int64, *_SHORTS), _NO, _NO),
        (torch.uint8, torch.int64, False, False),
        (torch.int64, torch.float32, False, False),
    ],
)


@dataclass(slots=True, unsafe_hash=True)
class Normalize(Step):
    is_pointwise = True
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def encode(self, form: Form) -> Iterator[Instruction]:
        return Convert(form.dtype, normalize=self).encode(form)


@dataclass(slots=True, unsafe_hash=True)
class Convert(Step):
    """Casts `value * factor / divisor` to `dtype`, and then applies `normalize`."""

    is_pointwise = takes_masks = True
    dtype: torch.dtype
    factor: float = 1.0
    divisor: float = 1.0
    normalize: Normalize | None = None
    rounding: Rounding = Rounding.TRUNCATE

    def form_after(self, form: Form) -> Form:
        return Form(form.channels, form.height, form.width, self.dtype)

    def encode(self, form: Form) -> Iterator[Instruction]:
        divides, normalize = self.divisor != 1, self.normalize
        statistics = () if normalize is None else normalize.mean + normalize.std
        kernel = CONVERT(form.dtype, self.dtype, divides, normalize is not None)
        args = Scaling(self.divisor if divides else self.factor, self.rounding, statistics)
        yield Instruction(kernel, args, self.form_after(form))


def through_float32(step: Step, form: Form, rounds: bool) -> Iterator[Instruction]:
    """Encodes a step for frames of 16 bits, which are computed in float32."""
    back = Convert(form.dtype, rounding=Rounding.NEAREST if rounds else Rounding.TRUNCATE)
    return encode((Convert(torch.float32), step, back), form)
