"""torch's random numbers, made from its generator's 32-bit words in one loop over a batch.

Each sample has a row of float64 registers. A program is a run of int64 words, with one instruction for
each draw: a header, pairs of a register and the value that it must have, and the arguments' registers.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload_method, register_model
from numba.np.unsafe.ndarray import to_fixed_tuple

from .._base.records import record
from .._jit.casts import f32, f64, i64
from .._jit.compiler import compiled, helper
from .._jit.pointers import SIGNATURE, Array, call, view

SAMPLER, CONDITION_COUNT, ARGUMENT_COUNT, FIRST_RESULT = range(4)
HEADER = 4
# `used` words of `count` are gone. A draw whose bounds torch may refuse sets `is_refused`: an exception in a
# callback would be printed.
STATE = record(
    "words",
    "count",
    "used",
    "is_refused",
    "rounds_once",
    "wraps",
    "exponentials",
    "exponential_count",
    "arguments",
)
# Each word as a draw from (low, high) that went through torch's `exp`, which is not libm's.
EXPONENTIALS = np.dtype([("low", np.float64), ("high", np.float64), ("values", np.int64)])
_TWO_WORDS = 2**28  # torch takes two words for a bound from here on


class _WordsType(types.Type):
    """What a compiled sampler draws from: the address of a STATE, with the methods of `Draws`."""


@register_model(_WordsType)
class _WordsModel(models.PrimitiveModel):
    def __init__(self, manager: object, kind: _WordsType) -> None:
        super().__init__(manager, kind, ir.IntType(64))


Words = Any  # for annotations
_WORDS = _WordsType("dalivision.Words")


@intrinsic
def _as_words(typing: Any, address: Any) -> Any:
    return _WORDS(types.int64), lambda context, builder, signature, args: args[0]


@intrinsic
def _as_address(typing: Any, words: Any) -> Any:
    return types.int64(_WORDS), lambda context, builder, signature, args: args[0]


@helper
def _state(words: Words) -> Array:
    return view(_as_address(words), 1, STATE)[0]


def _method(function: Callable[..., object]) -> None:
    @overload_method(_WordsType, function.__name__, jit_options={"_nrt": False})
    @functools.wraps(function)
    def find(*kinds: object) -> Callable[..., object]:
        return function


@intrinsic
def _fused_multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(args[0].type, [args[0].type] * 3)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.fma.f32"), args)

    return types.float32(*[types.float32] * 3), generate


@intrinsic
def _store(typing: Any, address: Any, values: Any) -> Any:
    """Writes a tuple of any numbers as float64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = builder.inttoptr(args[0], ir.DoubleType().as_pointer())
        for index, (value, kind) in enumerate(
            zip(cgutils.unpack_tuple(builder, args[1]), values, strict=True)
        ):
            builder.store(
                context.cast(builder, value, kind, types.float64), cgutils.gep(builder, start, index)
            )

    return types.void(types.int64, values), generate


@helper
def _take(state: Array) -> int:
    """The index of the next word."""
    if state.used >= state.count:
        raise IndexError
    state.used += 1
    return state.used - 1


@helper
def _word(state: Array) -> int:
    return i64(view(state.words, state.count, np.uint32)[_take(state)])


@helper
def _fraction(state: Array) -> float:
    return f32(_word(state) & 0xFFFFFF) * f32(2.0**-24)


@_method
def is_below(words: Words, chance: float) -> bool:
    return _fraction(_state(words)) < f32(chance)


@_method
def is_at_most(words: Words, chance: float) -> bool:
    return _fraction(_state(words)) <= f32(chance)


@_method
def uniform(words: Words, low: float, high: float) -> float:
    if not -1e30 < low <= high < 1e30:
        _state(words).is_refused = True
    fraction, span = _fraction(_state(words)), f32(high) - f32(low)
    value = (
        _fused_multiply_add(fraction, span, f32(low))
        if _state(words).rounds_once
        else fraction * span + f32(low)
    )
    return f64(f32(low) if _state(words).wraps and value == f32(high) else value)


@_method
def log_uniform(words: Words, low: float, high: float) -> float:
    state = _state(words)
    tables = view(state.exponentials, state.exponential_count, EXPONENTIALS)
    for index in range(len(tables)):
        if tables[index].low == low and tables[index].high == high:
            return f64(view(tables[index].values, state.count, np.float32)[_take(state)])
    raise ValueError


@_method
def exponential(words: Words) -> float:
    high, low = _word(_state(words)), _word(_state(words))
    return f64(f32(-math.log1p(-(((high & 0x1FFFFF) << 32 | low) * 2.0**-53))))


@_method
def below(words: Words, bound: int) -> int:
    if not 1 <= bound < _TWO_WORDS:
        _state(words).is_refused = True
        return 0
    return _word(_state(words)) % int(bound)


@_method
def order(words: Words, count: int) -> tuple[int, int, int, int]:
    indices = 0x3210  # four bits each, so that no array is needed
    for first in range(int(count) - 1):
        other = first + _word(_state(words)) % (int(count) - first)
        change = (indices >> 4 * first ^ indices >> 4 * other) & 15
        indices ^= change << 4 * first ^ change << 4 * other
    return indices & 15, indices >> 4 & 15, indices >> 8 & 15, indices >> 12


@compiled(SIGNATURE)
def sampler(function: Callable[..., tuple[float, ...]]) -> Callable[..., int]:
    body, arity = helper(function), function.__code__.co_argcount - 1

    def entry(state_at: int, results_at: int, unused: int, also_unused: int) -> int:
        state = view(state_at, 1, STATE)[0]
        _store(
            results_at,
            body(_as_words(state_at), *to_fixed_tuple(view(state.arguments, arity, np.float64), arity)),
        )
        return 1

    return entry


@compiled(SIGNATURE)
def draw_loop() -> Callable[..., int]:
    def run(state_at: int, program_at: int, registers_at: int, sizes_at: int) -> int:
        """Samples go in turn, since a rejected attempt shifts the words of all that follow."""
        sizes, state = view(sizes_at, 3, np.int64), view(state_at, 1, STATE)[0]
        program, samples, width = view(program_at, sizes[0], np.int64), sizes[1], sizes[2]
        for sample in range(samples):
            row_at, at = registers_at + 8 * width * sample, 0
            row = view(row_at, width, np.float64)
            while at < len(program):
                header, is_due = program[at:], True
                at += HEADER
                for _ in range(header[CONDITION_COUNT]):
                    is_due &= row[program[at]] == program[at + 1]
                    at += 2
                arguments = view(state.arguments, header[ARGUMENT_COUNT], np.float64)
                for index in range(len(arguments)):
                    arguments[index] = row[program[at + index]]
                at += len(arguments)
                if is_due and not call(header[SAMPLER], state_at, row_at + 8 * header[FIRST_RESULT], 0, 0):
                    return 0
        return not state.is_refused

    return run
