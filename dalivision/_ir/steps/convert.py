"""Steps that change the dtype and normalize."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .base import Form, Instruction, Kernel, Step

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_FLAGS, _NO = (False, True), [False]


class Scaling(NamedTuple):
    scale: float
    statistics: Sequence[float]  # each channel's mean, then each channel's std


# A variant is the source's dtype, the target's, whether it divides by the scale, and whether it normalizes.
CONVERT = Kernel(
    "convert",
    Scaling(1.7, (0.4, 0.5, 0.6, 0.2, 0.3, 0.7)),
    variants=[
        *itertools.product([torch.uint8], FLOATS, _FLAGS, _FLAGS),
        *itertools.product(FLOATS, FLOATS, _NO, _FLAGS),
        *itertools.product([torch.bool], (torch.uint8, torch.float32, torch.int64), _NO, _NO),
        *itertools.product([torch.float32], (torch.uint8, torch.int64), _NO, _NO),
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
    """`value * factor / divisor` as `dtype`, truncated if that is uint8, and then `normalize`."""

    is_pointwise = takes_masks = True
    dtype: torch.dtype
    factor: float = 1.0
    divisor: float = 1.0
    normalize: Normalize | None = None

    def form_after(self, form: Form) -> Form:
        return Form(form.channels, form.height, form.width, self.dtype)

    def encode(self, form: Form) -> Iterator[Instruction]:
        divides, normalize = self.divisor != 1, self.normalize
        statistics = () if normalize is None else normalize.mean + normalize.std
        kernel = CONVERT(form.dtype, self.dtype, divides, normalize is not None)
        yield Instruction(
            kernel, Scaling(self.divisor if divides else self.factor, statistics), self.form_after(form)
        )
