"""How a kernel is implemented for the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...._base.records import record
from ...._ir.steps import Constant, Kernel
from ...._jit.compiler import compiled, helper
from ...._jit.pointers import SIGNATURE, view
from ...program.compiled.lowering import FRAME
from .memory import WORK, Frame, Work

# What a kernel can read: contiguous planes, contiguous rows, rows without wide gaps, or any strides.
PLANES, LINES, ROWS, ANYTHING = range(4)
ENTRY = record("address", "reads", "is_pointwise")  # of a kernel, in the interpreter's table
# For each kernel: a function from a variant to the address of its machine code, and the rest of its ENTRY.
IMPLEMENTATIONS: dict[Kernel, tuple[Callable[..., int], int, bool]] = {}
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean, Constant: types.int64}

Body = Callable[[Frame, Frame, Any, Work], None]


def kernel(
    declared: Kernel, reads: int = PLANES, is_pointwise: bool = False
) -> Callable[[Callable[..., Body]], Callable[..., int]]:
    """Registers `specialize(*variant)`, which returns the body of that variant of the kernel.

    The body reads the source frame and writes all of the target, which is planar and lies apart. It gets
    its arguments as the kernel's NamedTuple. Numba swallows an exception in a callback and returns 0, so
    success is 1. A kernel that `is_pointwise` may be given a strip of the frame, and uses no scratch memory.
    """

    def decorate(specialize: Callable[..., Body]) -> Callable[..., int]:
        @compiled(SIGNATURE)
        @functools.wraps(specialize)
        def address_of(*variant: object) -> Callable[..., int]:
            body, (read, scalars) = helper(specialize(*variant)), _reader(declared.arguments)

            def entry(frames_at: int, args_at: int, arg_count: int, work_at: int) -> int:
                frames, work = view(frames_at, 2, FRAME), view(work_at, 1, WORK)[0]
                work.instruction = args_at
                rest = view(args_at + 8 * scalars, arg_count - scalars, np.float64)
                body(frames[0], frames[1], read(view(args_at, scalars, np.float64), rest), work)
                return 1

            return entry

        IMPLEMENTATIONS[declared] = address_of, reads, is_pointwise
        return address_of

    return decorate


def _reader(arguments: type) -> tuple[Any, int]:
    """Returns a compiled function that reads `arguments` from words, and its number of scalar fields."""
    fields = list(arguments.__annotations__.values())
    scalars = [_SCALARS[field] for field in fields if field in _SCALARS]
    has_sequence = len(scalars) < len(fields)

    @intrinsic
    def read(typing: Any, words: Any, rest: Any) -> Any:
        record = types.BaseTuple.from_types(scalars + [rest] * has_sequence, arguments if fields else None)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            data = context.make_array(words)(context, builder, args[0]).data
            values = [
                context.cast(builder, builder.load(cgutils.gep(builder, data, index)), types.float64, kind)
                for index, kind in enumerate(scalars)
            ]
            return context.make_tuple(builder, record, values + [args[1]] * has_sequence)

        return record(words, rest), generate

    return read, len(scalars)
