"""Steps that hold other steps."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch

from ..._base.errors import NotPlannable
from ..columns import both, is_known, where
from .base import (
    EXAMPLE_CONSTANT,
    IDENTITY,
    PIXELS,
    Constant,
    Form,
    Instruction,
    Kernel,
    Matrix,
    Step,
    encode,
    form_after,
    product,
)


class Mixing(Enum):
    """How a `Mix` combines its branches. A fade is Pillow's `blend`: a lerp that truncates to uint8."""

    SUM = 0
    FADES = 1  # from the frame to each branch in turn
    SUM_THEN_FADE = 2  # from the frame, by its weight, to the branches' sum


class Term(NamedTuple):
    term: int
    terms: int
    weights: Constant  # a row for each frame
    mixing: int


# It stands before, between and after the branches, and adds its source to a sum that it keeps. Its target
# gets the original frame or, after the last term, the sum.
MIX = Kernel("mix", Term(0, 1, EXAMPLE_CONSTANT, 0), PIXELS)


@dataclass(slots=True, eq=False)
class Mix(Step):
    """A weighted sum of the frame and of what each branch makes of it.

    `weights` has a row for each frame: the frame's own weight, then one for each branch.
    """

    holds_tensors = True
    branches: tuple[tuple[Step, ...], ...]
    weights: torch.Tensor
    mixing: Mixing = Mixing.SUM

    def encode(self, form: Form) -> Iterator[Instruction]:
        for term, branch in enumerate(((), *self.branches)):
            yield from encode(branch, form)
            args = Term(term, len(self.branches) + 1, self.weights, self.mixing.value)
            yield Instruction(MIX(form.pixel), args, form)


@dataclass(slots=True, eq=False)
class Switch(Step):
    """Each sample of a batch goes through the branch whose flag is true for it, if any. At most one is."""

    branches: tuple[tuple[bool, tuple[Step, ...]], ...]

    @property
    def is_pointwise(self) -> bool:  # type: ignore[override]
        return all(step.is_pointwise for _, branch in self.branches for step in branch)

    @property
    def is_warp(self) -> bool:  # type: ignore[override]
        return any(step.is_warp for _, branch in self.branches for step in branch)

    def form_after(self, form: Form) -> Form:
        height, width = form.height, form.width
        for flag, branch in self.branches:
            after = form_after(form, branch)
            if (after.channels, after.dtype) != (form.channels, form.dtype):
                raise NotPlannable("it changes the channels or the dtype of some samples only")
            height = height if after.height is form.height else where(flag, after.height, height)
            width = width if after.width is form.width else where(flag, after.width, width)
        return form.with_size(height, width)

    def encode(self, form: Form) -> Iterator[Instruction]:
        for flag, branch in self.branches:
            for instruction in encode(branch, form):
                yield instruction._replace(is_active=both(flag, instruction.is_active))

    def source_map(self, form: Form) -> Matrix:
        chosen = IDENTITY
        for flag, branch in self.branches:
            matrix, before = IDENTITY, form
            for step in branch:
                matrix, before = product(matrix, step.source_map(before)), step.form_after(before)
            if matrix is not IDENTITY:
                chosen = tuple(where(flag, *pair) for pair in zip(matrix, chosen, strict=True))
        return chosen


def when(flag: bool, *steps: Step) -> tuple[Step, ...]:
    """Returns steps that run `steps` only for the samples whose flag is true."""
    if is_known(flag):
        return steps if flag else ()
    return (Switch(((flag, steps),)),)


def takes_any(steps: Iterable[Step]) -> bool:
    """Returns whether a sample goes through any of these steps. In a plan, that may be a column."""
    flag = False
    for step in steps:
        if type(step) is not Switch:
            return True
        for own, branch in step.branches:
            flag = flag | both(own, takes_any(branch))
    return flag


def with_forms(steps: Iterable[Step], form: Form) -> Iterator[tuple[Step, Form]]:
    """Yields each step with the form of its input. A `Switch` is replaced by its branches' steps."""
    for step in steps:
        if type(step) is Switch:
            for _, branch in step.branches:
                yield from with_forms(branch, form)
        else:
            yield step, form
        form = step.form_after(form)
