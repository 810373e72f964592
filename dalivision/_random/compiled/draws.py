"""torch's random numbers, made in compiled code from a copy of its generator's state."""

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

from ..._base.records import record
from ..._jit.casts import f32, f64
from ..._jit.compiler import compiled, helper, outlined_helper
from ..._jit.pointers import SIGNATURE, Array, view

# The start of what `Generator.get_state` gives: that of a Mersenne Twister.
_SIZE, _MIDDLE = 624, 397
TWISTER = np.dtype(
    [("seed", "i8"), ("left", "i4"), ("is_seeded", "i4"), ("next", "i8"), ("words", "i8", _SIZE)]
)
# `used` counts the words that were drawn, of which `last` is the latest. A draw whose bounds torch may refuse
# sets `is_refused`: an exception in a callback would be printed.
#
# torch's `exp` may differ from libm's in the last bit. `exponentials` holds the latest argument that libm's
# was used for, and then `exponential_count` pairs of an argument and torch's result. Where that bit would
# change a size, `is_unsure` is set.
STATE = record(
    "used", "last", "is_refused", "is_unsure", "twister", "rounds_once", "wraps", "exponentials",
    "exponential_count",
)  # fmt: skip
EXP_ERROR = 2.5e-7  # relative; two units in the last place
_WORDS_AT = TWISTER.itemsize - 8 * _SIZE
_TWO_WORDS = 2**28  # torch takes two words for a bound from here on


class _WordsType(types.Type):
    """What a compiled sampler draws from: the address of a STATE, with the methods of `Rng`."""


@register_model(_WordsType)
class _WordsModel(models.PrimitiveModel):
    def __init__(self, manager: object, kind: _WordsType) -> None:
        super().__init__(manager, kind, ir.IntType(64))


Words = Any  # for annotations
_WORDS = _WordsType("dalivision.Words")


@intrinsic
def _as_words(typing: Any, address: Any) -> Any:
    """Casts the address of an RNG state to the Numba type that has the draw methods."""
    return _WORDS(types.int64), lambda context, builder, signature, args: args[0]


@intrinsic
def _as_address(typing: Any, words: Any) -> Any:
    """Casts the Numba type that has the draw methods back to its RNG state's address."""
    return types.int64(_WORDS), lambda context, builder, signature, args: args[0]


@helper
def _state(words: Words) -> Array:
    """Returns the record of the RNG state that `words` points to."""
    return view(_as_address(words), 1, STATE)[0]


def _method(function: Callable[..., object]) -> None:
    """Registers a function as a method of the RNG's Numba type."""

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


@outlined_helper
def _word(state: Array) -> int:
    """Returns the next 32 bits of torch's Mersenne Twister."""
    twister = view(state.twister, 1, TWISTER)[0]
    words = view(state.twister + _WORDS_AT, _SIZE, np.int64)
    twister.left -= 1
    if twister.left <= 0 or not 0 <= twister.next < _SIZE:
        for index in range(_SIZE):
            mixed = words[index] & 0x80000000 | words[(index + 1) % _SIZE] & 0x7FFFFFFF
            words[index] = words[(index + _MIDDLE) % _SIZE] ^ mixed >> 1 ^ (mixed & 1) * 0x9908B0DF
        twister.left, twister.next = _SIZE, 0
    word = words[twister.next]
    word ^= word >> 11
    word ^= word << 7 & 0x9D2C5680
    word ^= word << 15 & 0xEFC60000
    twister.next += 1
    state.used += 1
    state.last = word ^ word >> 18
    return state.last


@helper
def _fraction(state: Array) -> float:
    """Draws a float32 in [0, 1), as `torch.rand` does."""
    return f32(_word(state) & 0xFFFFFF) * f32(2.0**-24)


@_method
def is_below(words: Words, chance: float) -> bool:
    """Draws `torch.rand(1) < chance`."""
    return _fraction(_state(words)) < f32(chance)


@_method
def is_at_most(words: Words, chance: float) -> bool:
    """Draws `torch.rand(1) <= chance`."""
    return _fraction(_state(words)) <= f32(chance)


@_method
def uniform(words: Words, low: float, high: float) -> float:
    """Draws a float32 in [low, high), with the rounding of torch's `uniform_`."""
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
    """Draws `exp(uniform(low, high))`, with torch's own value of the exponential if that is known."""
    state, power = _state(words), words.uniform(low, high)
    known = view(state.exponentials, 1 + 2 * state.exponential_count, np.float64)
    for at in range(1, len(known), 2):
        if known[at] == power:
            known[0] = known[0] if state.is_unsure else math.nan
            return known[at + 1]
    known[0] = known[0] if state.is_unsure else power
    return f64(f32(math.exp(power)))


@_method
def rounded(words: Words, length: float) -> int:
    """Rounds a length, and flags the draw as unsure if an error in `exp` could change the result."""
    state = _state(words)
    is_guessed = not math.isnan(view(state.exponentials, 1, np.float64)[0])
    if is_guessed and abs(length - math.floor(length) - 0.5) <= length * EXP_ERROR:
        state.is_unsure = True
    return round(length)


@_method
def exponential(words: Words) -> float:
    """Draws from the unit exponential distribution, as torch's `exponential_` does."""
    high, low = _word(_state(words)), _word(_state(words))
    return f64(f32(-math.log1p(-(((high & 0x1FFFFF) << 32 | low) * 2.0**-53))))


@_method
def below(words: Words, bound: int) -> int:
    """Draws an int in [0, bound), as `torch.randint` does."""
    if not 1 <= bound < _TWO_WORDS:
        _state(words).is_refused = True
        return 0
    return _word(_state(words)) % int(bound)


@_method
def give_up(words: Words) -> None:
    """Flags the compiled draws as invalid, so that the caller makes them again in Python."""
    _state(words).is_refused = True


@_method
def order(words: Words, count: int) -> tuple[int, int, int, int]:
    """Draws `torch.randperm(count)`, for up to four items."""
    indices = 0x3210  # four bits each, so that no array is needed
    for first in range(int(count) - 1):
        other = first + _word(_state(words)) % (int(count) - first)
        change = (indices >> 4 * first ^ indices >> 4 * other) & 15
        indices ^= change << 4 * first ^ change << 4 * other
    return indices & 15, indices >> 4 & 15, indices >> 8 & 15, indices >> 12


@compiled(SIGNATURE)
def sampler(function: Callable[..., tuple[float, ...]]) -> Callable[..., int]:
    """Compiles a draw function into an entry point that reads its arguments and writes its results."""
    body, arity = helper(function), function.__code__.co_argcount - 1

    def entry(state_at: int, arguments_at: int, unused: int, also_unused: int) -> int:
        """The results follow the arguments."""
        arguments = to_fixed_tuple(view(arguments_at, arity, np.float64), arity)
        _store(arguments_at + 8 * arity, body(_as_words(state_at), *arguments))
        return 1

    return entry
