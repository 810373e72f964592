"""What a kernel is, and the instruction that calls one."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...._ir.steps import Form
from .jit import compiled, helper
from .memory import FRAME, SIGNATURE, WORK, Frame, Work, view

PIXELS = {torch.uint8: np.uint8, torch.float32: np.float32, torch.bool: np.uint8, torch.int64: np.int64}
WORDS = {
    1: np.uint8,
    2: np.uint16,
    4: np.float32,
    8: np.int64,
}  # by their size, for a kernel that only copies
# In place of a kernel: narrow the view of the frame to (top, left).
CROP = 0
# What a kernel can read: contiguous planes, contiguous rows, rows without wide gaps, or any strides.
PLANES, LINES, ROWS, ANYTHING = range(4)
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}

Body = Callable[[Frame, Frame, Any, Work], None]


class Instruction(NamedTuple):
    """A kernel's address, its record of arguments, and the frame that it writes."""

    kernel: int
    args: tuple[Any, ...]
    result: Form
    reads: int = PLANES
    is_active: bool = True


class NoArguments(NamedTuple):
    pass


def kernel(arguments: type) -> Callable[[Callable[..., Body]], Callable[..., int]]:
    """Turns `specialize(*variant)`, which returns a kernel's body, into one that returns its address.

    The body reads the source frame and writes all of the target, which is planar and lies apart. It gets
    its `arguments` as that NamedTuple: ints, floats and bools, and last perhaps a sequence of floats.
    Numba swallows an exception in a callback and returns 0, so success is 1.
    """

    def decorate(specialize: Callable[..., Body]) -> Callable[..., int]:
        @compiled(SIGNATURE)
        @functools.wraps(specialize)
        def wrap(*variant: object) -> Callable[..., int]:
            body, (read, scalars) = helper(specialize(*variant)), _reader(arguments)

            def entry(frames_at: int, args_at: int, arg_count: int, work_at: int) -> int:
                frames, work = view(frames_at, 2, FRAME), view(work_at, 1, WORK)[0]
                work.instruction = args_at
                rest = view(args_at + 8 * scalars, arg_count - scalars, np.float64)
                body(frames[0], frames[1], read(view(args_at, scalars, np.float64), rest), work)
                return 1

            return entry

        return wrap

    return decorate


def _reader(arguments: type) -> tuple[Any, int]:
    """A compiled function that makes the record from words, and how many of its fields are one word."""
    fields = list(arguments.__annotations__.values())
    scalars = [_SCALARS[field] for field in fields if field in _SCALARS]
    has_sequence = len(scalars) < len(fields)

    @intrinsic
    def read(typing: Any, words: Any, rest: Any) -> Any:
        record = types.BaseTuple.from_types(scalars + [rest] * has_sequence, arguments if fields else None)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            data = context.make_array(words)(context, builder, args[0]).data
            values = [
                context.cast(builder, builder.load(cgutils.gep(builder, data, place)), types.float64, kind)
                for place, kind in enumerate(scalars)
            ]
            return context.make_tuple(builder, record, values + [args[1]] * has_sequence)

        return record(words, rest), generate

    return read, len(scalars)
