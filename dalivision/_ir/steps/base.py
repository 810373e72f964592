"""The base class of steps, and the registry of kernels."""

import itertools
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from ..._base.errors import Declined
from ..columns import is_known


class Arithmetic(Enum):
    """The library whose rounding a step reproduces: torchvision's v1 or v2 for tensors, or Pillow."""

    V1 = 1
    V2 = 2
    PIL = 3

    __hash__ = object.__hash__  # an Enum's own is written in Python, and each call hashes several


# Kernels compute on bytes and on float32. Those that only move values also take int64, and any 16 bits.
PIXELS = (np.uint8, np.float32)
PIXELS_OR_LABELS = (*PIXELS, np.int64)
ANY_SIZE = (*PIXELS_OR_LABELS, np.uint16)
SIXTEEN_BITS = (torch.uint16, torch.int16, torch.float16, torch.bfloat16)
_PIXEL_TYPES = {torch.uint8: np.uint8, torch.float32: np.float32, torch.bool: np.uint8, torch.int64: np.int64}
_PIXEL_TYPES |= dict.fromkeys(SIXTEEN_BITS, np.uint16)

Matrix = tuple[float, ...]  # 3x3, row by row
IDENTITY: Matrix = (1, 0, 0, 0, 1, 0, 0, 0, 1)


class Form(NamedTuple):
    """The shape and dtype of one frame."""

    channels: int
    height: int
    width: int
    dtype: torch.dtype

    @property
    def values(self) -> int:
        return self.channels * self.height * self.width

    @property
    def pixel(self) -> type:
        """The NumPy scalar type that selects a kernel's variant for this dtype."""
        return _PIXEL_TYPES[self.dtype]

    def with_size(self, height: int, width: int) -> "Form":
        return tuple.__new__(Form, (self[0], height, width, self[3]))  # twice as fast as Form(...)


class NoArguments(NamedTuple):
    pass


# A field of a kernel's arguments that is given as a tensor. The kernel gets its offset among the constants.
Constant = Any
EXAMPLE_CONSTANT = torch.from_numpy(np.array([0.75, 0.5, 0.3], np.float32))


class Kernel:
    """A function from one frame to another, which each device implements under this name.

    It is compiled once for each of its variants, such as a pixel type, and each variant has a number.

    Attributes:
        example: arguments that suit a frame of 3x37x41, on which a GPU is checked at first use.
        arguments: their type, a NamedTuple of ints, floats, bools and constants, and last perhaps a sequence.
        passes: the most that it makes on a GPU. In a pass, no thread reads what another writes.
        scratch: with several passes, the bytes that it may use there beside some tables. They are counted
            for each value of a frame that has the source's height and the target's width.
    """

    def __init__(
        self,
        name: str,
        example: tuple[Any, ...],
        *choices: Iterable[Any],
        variants: Iterable[Any] = (),
        passes: int = 1,
        scratch: int = 0,
    ) -> None:
        """Registers the `variants` or, without those, every combination of the `choices`."""
        self.name, self.example, self.arguments = name, example, type(example)
        self.passes, self.scratch = passes, scratch
        self._numbers: dict[tuple[Any, ...], int] = {}
        for variant in variants or itertools.product(*choices):
            self._numbers[variant] = len(VARIANTS)
            VARIANTS.append((self, variant))

    def __call__(self, *variant: object) -> int:
        return self._numbers[variant]


VARIANTS: list[tuple[Kernel, tuple[Any, ...]]] = []  # of all kernels, by number


class Instruction(NamedTuple):
    """A kernel's number, its arguments, the frame that it writes, and whether it runs for a sample."""

    kernel: int
    args: tuple[Any, ...]
    result: Form
    is_active: bool = True


class Step:
    """An operation that is applied to each frame. In a plan, its numbers may be columns.

    Treat steps as immutable. They are not frozen only because that triples the time to make one.

    Attributes:
        is_pointwise: each output pixel depends on the input pixel at the same position, and on no other.
        passes_crops, absorbs_crops: a later crop can be moved before it, or made a part of it.
        keeps_positions: it is not pointwise, but it moves nothing in the picture.
        is_warp: it samples the frame at computed positions.
        takes_masks: it keeps labels as they are, so masks may go through it. Otherwise they fall back.
        is_as_fast_as_a_copy: its time is that of moving the bytes.
        holds_tensors: it has tensor fields, so it is compared by identity and never cached.
    """

    __slots__ = ()
    is_pointwise: ClassVar[bool] = False
    passes_crops: ClassVar[bool] = False
    absorbs_crops: ClassVar[bool] = False
    keeps_positions: ClassVar[bool] = False
    is_warp: ClassVar[bool] = False
    takes_masks: ClassVar[bool] = False
    is_as_fast_as_a_copy: ClassVar[bool] = False
    holds_tensors: ClassVar[bool] = False

    def form_after(self, form: Form) -> Form:
        return form

    def encode(self, form: Form) -> Iterator[Instruction]:
        """Yields the instructions that run this step on frames of `form`."""
        raise NotImplementedError(f"{type(self).__name__} has no kernel")

    def source_map(self, form: Form) -> Matrix:
        """Returns the matrix from the result's (x, y, 1) to the source's, with the origin at the corner."""
        if not (self.is_pointwise or self.keeps_positions):
            raise Declined("no single matrix says where its pixels go")
        return IDENTITY


def product(first: Matrix, second: Matrix) -> Matrix:
    """Returns the matrix product. Terms known to be zero are skipped, so most entries stay constants."""
    if first is IDENTITY or second is IDENTITY:
        return first if second is IDENTITY else second

    def entry(row: int, column: int) -> float:
        pairs = zip(first[row : row + 3], second[column::3], strict=True)
        return sum(a * b for a, b in pairs if not any(is_known(each) and each == 0 for each in (a, b)))

    return tuple(entry(row, column) for row in (0, 3, 6) for column in range(3))


def form_after(form: Form, steps: Iterable[Step]) -> Form:
    for step in steps:
        form = step.form_after(form)
    return form


def encode(steps: Iterable[Step], form: Form) -> Iterator[Instruction]:
    for step in steps:
        yield from step.encode(form)
        form = step.form_after(form)
