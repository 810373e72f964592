"""The weighted sum of rows of 32 bytes, as LLVM code. `vector.scalar_weigh_bytes` says what it computes.

Each form gets the address of a row, and that of a pair of weights, as functions of their numbers.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ...._jit import processor
from . import emit
from .emit import I8, I16, I32, I64

_BYTES = ir.VectorType(I8, 32)


def for_this_processor() -> Callable[..., Any]:
    return on_x86 if processor.is_x86() else on_any


def on_any(builder: Any, read: Any, pair_at: Any, taps: Any, bits: Any, parts: int) -> Any:
    """Emits portable code: a multiply-add of 32-bit lanes for each tap, and a clamp."""
    sums = ir.VectorType(I32, 32)
    total = cgutils.alloca_once_value(builder, emit.splat(builder, _half(builder, bits), 32))
    with cgutils.for_range(builder, taps) as loop:
        pair = pair_at(builder.mul(builder.lshr(loop.index, I64(1)), I64(parts)))
        address = builder.gep(pair, [builder.and_(loop.index, I64(1))])
        weight = builder.sext(builder.load(address), I32)
        if parts == 2:
            low = builder.sext(builder.load(builder.gep(address, [I64(2)])), I32)
            weight = builder.add(builder.shl(weight, I32(8)), low)
        row = builder.zext(emit.load(builder, read(loop.index), _BYTES), sums)
        builder.store(
            builder.add(builder.load(total), builder.mul(row, emit.splat(builder, weight, 32))), total
        )
    levels = builder.ashr(builder.load(total), emit.splat(builder, bits, 32))
    levels = emit.call(builder, "llvm.smax.v32i32", sums, levels, sums(None))
    return builder.trunc(emit.call(builder, "llvm.smin.v32i32", sums, levels, sums([255] * 32)), _BYTES)


def on_x86(builder: Any, read: Any, pair_at: Any, taps: Any, bits: Any, parts: int) -> Any:
    """Emits x86's multiply-add of two taps at once, which LLVM does not derive from `on_any`."""
    words, sums = ir.VectorType(I16, 16), ir.VectorType(I32, 8)
    half = emit.splat(builder, _half(builder, bits), 8)
    # Four vectors of sums for each part; the last part starts from the rounding term.
    totals = [
        [cgutils.alloca_once_value(builder, half if part == parts - 1 else sums(None)) for _ in range(4)]
        for part in range(parts)
    ]

    def add_pair(pair: Any, *tap_numbers: Any) -> None:
        rows = emit.interleave(builder, *(emit.load(builder, read(tap), _BYTES) for tap in tap_numbers))
        pixels = [
            builder.bitcast(v, words) for row in rows for v in emit.interleave(builder, row, _BYTES(None))
        ]
        for part in range(parts):
            index = builder.add(builder.mul(pair, I64(parts)), I64(part))
            weight = builder.bitcast(emit.splat(builder, emit.load(builder, pair_at(index), I32), 8), words)
            for total, vector in zip(totals[part], pixels, strict=True):
                product = _x86(builder, "pmadd.wd", sums, vector, weight)
                builder.store(builder.add(builder.load(total), product), total)

    last = builder.sub(taps, I64(1))
    with cgutils.for_range(builder, builder.lshr(builder.add(taps, I64(1)), I64(1))) as loop:
        first = builder.shl(loop.index, I64(1))
        # An odd last tap is paired with itself, at a weight of zero.
        add_pair(
            loop.index, first, emit.call(builder, "llvm.smin.i64", I64, builder.add(first, I64(1)), last)
        )
    results = [builder.load(total) for total in totals[0]]
    for low in totals[1:]:
        shifted = [builder.shl(high, sums([8] * 8)) for high in results]
        results = [builder.add(high, builder.load(rest)) for high, rest in zip(shifted, low, strict=True)]
    a, b, c, d = (builder.ashr(result, emit.splat(builder, bits, 8)) for result in results)
    return _x86(
        builder, "packuswb", _BYTES, *(_x86(builder, "packssdw", words, *pair) for pair in ((a, b), (c, d)))
    )


def _half(builder: Any, bits: Any) -> Any:
    return builder.shl(I32(1), builder.sub(bits, I32(1)))


def _x86(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """Emits the AVX2 instruction of this name, or else the SSE2 one on each half."""
    if "avx2" in processor.features():
        return emit.call(builder, f"llvm.x86.avx2.{name}", result, *operands)
    count, narrow = operands[0].type.count // 2, ir.VectorType(result.element, result.count // 2)
    symbol = f"llvm.x86.sse2.{name}" + ".128" * name.startswith("pack")
    low, high = (
        emit.call(
            builder, symbol, narrow, *(emit.shuffle(builder, x, x, range(at, at + count)) for x in operands)
        )
        for at in (0, count)
    )
    return emit.shuffle(builder, low, high, range(result.count))
