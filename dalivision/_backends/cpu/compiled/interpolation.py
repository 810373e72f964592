"""Pillow's interpolation of one pixel, whose bytes lie in a 32-bit word. Each byte is a lane of float64.

Lanes across pixels would have to be shuffled together from each pixel's own place, which takes twice as long.
"""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...._jit.casts import f64, i32, u32
from ...._jit.compiler import helper
from ...._jit.pointers import Array
from . import emit
from .emit import I8, I32, I64

_BYTES, _WHOLES, _REALS = (ir.VectorType(each, 4) for each in (I8, I32, ir.DoubleType()))


def _linear(a: Any, b: Any, c: Any, d: Any, at: Any) -> Any:
    return a + (b - a) * at


def _cubic(a: Any, b: Any, c: Any, d: Any, at: Any) -> Any:
    """Returns the cubic through four values at `at`, with its float sums in Pillow's order."""
    return b + at * ((c - a) + at * (((a - b) + (a - b) + c - d) + at * (b - a - c + d)))


def scalar_interpolate(taps: int) -> Any:
    """Makes a function that gives the word at (`across`, `down`) among `taps` squared words from `at` on."""
    between, last = helper(_linear if taps == 2 else _cubic), taps - 1

    @helper
    def along(words: Array, at: int, shift: int, across: float) -> float:
        a, b = f64(words[at] >> shift & 255), f64(words[at + 1] >> shift & 255)
        c, d = f64(words[at + last - 1] >> shift & 255), f64(words[at + last] >> shift & 255)
        return between(a, b, c, d, across)

    @helper
    def interpolate(words: Array, at: int, pitch: int, across: float, down: float) -> int:
        word = 0
        for shift in range(0, 32, 8):
            a, b = along(words, at, shift, across), along(words, at + pitch, shift, across)
            c = along(words, at + (last - 1) * pitch, shift, across)
            d = along(words, at + last * pitch, shift, across)
            word |= min(max(i32(between(a, b, c, d, down)), 0), 255) << shift
        return u32(word)

    return interpolate


class _Lanes:
    """An LLVM vector whose Python operators emit instructions."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: "_Lanes") -> "_Lanes":
        return _Lanes(self.builder, self.builder.fadd(self.value, other.value))

    def __sub__(self, other: "_Lanes") -> "_Lanes":
        return _Lanes(self.builder, self.builder.fsub(self.value, other.value))

    def __mul__(self, other: "_Lanes") -> "_Lanes":
        return _Lanes(self.builder, self.builder.fmul(self.value, other.value))


def vector_interpolate(taps: int) -> Any:
    between, picks = (_linear, (0, 1, 0, 1)) if taps == 2 else (_cubic, (0, 1, 2, 3))

    @intrinsic
    def interpolate(typing: Any, words: Any, at: Any, pitch: Any, across: Any, down: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            row_at = emit.rows(context, builder, words, *args[:3])
            x, y = (_Lanes(builder, emit.splat(builder, each, 4)) for each in args[3:])

            def levels(row: int, column: int) -> _Lanes:
                word = emit.load(builder, builder.gep(row_at(I64(row)), [I64(column)]), _BYTES)
                return _Lanes(builder, builder.sitofp(builder.zext(word, _WHOLES), _REALS))

            a, b, c, d = (between(*[levels(row, column) for column in picks], at=x) for row in picks)  # type: ignore[misc]
            result = builder.fptosi(between(a, b, c, d, y).value, _WHOLES)
            for comparison, level in ((">", 0), ("<", 255)):
                limit = _WHOLES([level] * 4)
                result = builder.select(builder.icmp_signed(comparison, result, limit), result, limit)
            return builder.bitcast(builder.trunc(result, _BYTES), I32)

        return types.uint32(words, types.int64, types.int64, types.float64, types.float64), generate

    return interpolate


interpolator = scalar_interpolate if numba.config.BOUNDSCHECK else vector_interpolate
