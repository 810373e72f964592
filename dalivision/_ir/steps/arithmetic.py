"""The step for arithmetic with numbers."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .base import PIXELS, Form, Instruction, Kernel, Step

MULTIPLY, DIVIDE, ADD, AT_LEAST, AT_MOST = range(5)
_NO_CHANGE = (1.0, 1.0, -0.0, -math.inf, math.inf)  # the operand with which each of those changes no bit


class Operands(NamedTuple):
    values: Sequence[float]  # for each operation in turn, one for each channel


CALCULATE = Kernel("calculate", Operands((1.1, 2, 0.7, 3, 0.9, 7, *[-0.1] * 3, 0, 0, 1, 90, 1, 9)), PIXELS)


@dataclass(slots=True, eq=False)
class Calculate(Step):
    """Applies float32 operations in the order of their keys, each with an operand for each channel."""

    is_pointwise = holds_tensors = True  # it has none, but 0.0 and -0.0 would compare equal
    operations: dict[int, Sequence[float]]

    def form_after(self, form: Form) -> Form:
        return Form(form.channels, form.height, form.width, torch.float32)

    def encode(self, form: Form) -> Iterator[Instruction]:
        rows = (self.operations.get(n) or (idle,) * form.channels for n, idle in enumerate(_NO_CHANGE))
        yield Instruction(
            CALCULATE(form.pixel), Operands(tuple(itertools.chain(*rows))), self.form_after(form)
        )
