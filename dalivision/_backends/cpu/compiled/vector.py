"""The hand-written vector code: a few primitives, each beside its scalar version.

The vectors are LLVM's own, which it maps to whatever the processor has: AVX, SSE or NEON.

They take flat arrays and offsets into them. A scalar version touches exactly the elements that its
primitive does, so a run of those under Numba's bounds checks vouches for both.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...._jit.casts import f32, i32, u64
from ...._jit.compiler import helper
from ...._jit.pointers import Array, view
from . import byte_sums, emit
from .emit import F32, I8, I32, I64

LANES = 32  # values that one weighted sum yields
TILE_BYTES = 16  # a transposed tile is this wide, and has twice as many rows as columns


@helper
def whole_lanes(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` in float32, rounded once on a processor that can: as torch does it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit.call(builder, "llvm.fmuladd.f32", F32, *args)

    return types.float32(*[types.float32] * 3), generate


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Asks for a cache line. It is only a hint, which cannot fault."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = builder.inttoptr(args[0], cgutils.voidptr_t)
        emit.call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))

    return types.void(types.int64), generate


@helper
def scalar_load_pair(words: Array, at: int) -> int:
    """Two neighbouring uint32 as a uint64, the first in its low half."""
    return u64(words[at]) | u64(words[at + 1]) << u64(32)


@intrinsic
def vector_load_pair(typing: Any, words: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit.load(builder, emit.at(context, builder, words, *args), I64)

    return types.uint64(words, types.int64), generate


@helper
def scalar_reverse(source: Array, at: int, target: Array, to: int) -> None:
    """Copies `LANES` values in reverse order."""
    for lane in range(LANES):
        target[u64(to + lane)] = source[u64(at + LANES - 1 - lane)]


@intrinsic
def vector_reverse(typing: Any, source: Any, at: Any, target: Any, to: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        lanes = ir.VectorType(ir.IntType(source.dtype.bitwidth), LANES)
        values = emit.load(builder, emit.at(context, builder, source, *args[:2]), lanes)
        emit.store(
            builder,
            emit.shuffle(builder, values, values, range(LANES)[::-1]),
            emit.at(context, builder, target, *args[2:]),
        )

    return emit.signature(source, 1, target, 1), generate


@helper
def scalar_transpose(source: Array, at: int, stride: int, target: Array, to: int, target_stride: int) -> None:
    """Transposes one tile."""
    columns = TILE_BYTES // source.itemsize
    for column in range(columns):
        for row in range(2 * columns):
            target[u64(to + column * target_stride + row)] = source[u64(at + row * stride + column)]


@intrinsic
def vector_transpose(
    typing: Any, source: Any, at: Any, stride: Any, target: Any, to: Any, target_stride: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        read, write = (
            emit.rows(context, builder, source, *args[:3]),
            emit.rows(context, builder, target, *args[3:]),
        )
        size = TILE_BYTES * 8 // source.dtype.bitwidth
        half = ir.VectorType(ir.IntType(source.dtype.bitwidth), size)
        rows = [emit.load(builder, read(I64(row)), half) for row in range(2 * size)]
        vectors = [emit.shuffle(builder, rows[i], rows[i + size], range(2 * size)) for i in range(size)]
        # log2(size) perfect shuffles transpose a square; each 128-bit half holds one.
        for _ in range(size.bit_length() - 1):
            pairs = zip(vectors[: size // 2], vectors[size // 2 :], strict=True)
            vectors = [mixed for a, b in pairs for mixed in emit.interleave(builder, a, b)]
        for column, vector in enumerate(vectors):
            emit.store(builder, vector, write(I64(column)))

    return emit.signature(source, 2, target, 2), generate


@helper
def scalar_weigh_floats(
    source: Array, at: int, stride: int, weights: Array, taps: int, target: Array, to: int
) -> None:
    """Writes the weighted sum, in float32, of `taps` rows of `LANES` floats or bytes.

    For a target of bytes it is clamped and rounded.
    """
    total = view(_stack_lanes(), LANES, np.float32)
    for tap in range(taps):
        row, weight = source[at + tap * stride :], weights[tap]
        for lane in range(LANES):
            total[lane] = multiply_add(f32(row[lane]), weight, total[lane] if tap else f32(0))
    out = target[to:]
    for lane in range(LANES):
        out[lane] = np.rint(min(max(total[lane], f32(0)), f32(255))) if out.itemsize == 1 else total[lane]


@intrinsic
def vector_weigh_floats(
    typing: Any, source: Any, at: Any, stride: Any, weights: Any, taps: Any, target: Any, to: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        read = emit.rows(context, builder, source, *args[:3])
        weight_at = emit.rows(context, builder, weights, args[3], I64(0), I64(1))
        lanes = ir.VectorType(F32, LANES)
        total = cgutils.alloca_once_value(builder, lanes(None))
        with cgutils.for_range(builder, args[4]) as loop:
            weight = emit.splat(builder, builder.load(weight_at(loop.index)), LANES)
            if source.dtype == types.uint8:
                row = builder.uitofp(emit.load(builder, read(loop.index), ir.VectorType(I8, LANES)), lanes)
            else:
                row = emit.load(builder, read(loop.index), lanes)
            name = f"llvm.fmuladd.v{LANES}f32"
            builder.store(emit.call(builder, name, lanes, row, weight, builder.load(total)), total)
        sums = builder.load(total)
        result = _nearest_bytes(builder, sums) if target.dtype == types.uint8 else sums
        emit.store(builder, result, emit.at(context, builder, target, *args[5:]))

    return emit.signature(source, 2, weights, 1, target, 1), generate


def _nearest_bytes(builder: Any, values: Any) -> Any:
    for comparison, level in ((">", 0.0), ("<", 255.0)):
        limit = values.type([level] * LANES)
        values = builder.select(builder.fcmp_ordered(comparison, values, limit), values, limit)
    whole = emit.call(builder, f"llvm.rint.v{LANES}f32", values.type, values)
    return builder.trunc(builder.fptosi(whole, ir.VectorType(I32, LANES)), ir.VectorType(I8, LANES))


def scalar_weigh_bytes(parts: int) -> Any:
    """Makes a function that writes the weighted sum of `taps` rows of `LANES` bytes.

    Weights have `bits` fraction bits and come as int16 pairs, for two taps at a time. With two
    `parts`, each pair of high parts is followed by the pair's low bytes.
    """

    @helper
    def weigh(
        source: Array, at: int, stride: int, weights: Array, taps: int, bits: int, target: Array, to: int
    ) -> None:
        total = view(_stack_lanes(), LANES, np.int32)
        for lane in range(LANES):
            total[lane] = 1 << (bits - 1)
        for tap in range(taps):
            index = tap // 2 * 2 * parts + tap % 2
            weight = i32(weights[index] if parts == 1 else weights[index] * 256 + weights[index + 2])
            row = source[at + tap * stride :]
            for lane in range(LANES):
                total[lane] += weight * row[lane]
        levels = target[to:]
        for lane in range(LANES):
            levels[lane] = min(max(i32(total[lane] >> bits), i32(0)), i32(255))

    return weigh


def vector_weigh_bytes(parts: int) -> Any:
    @intrinsic
    def weigh(
        typing: Any,
        source: Any,
        at: Any,
        stride: Any,
        weights: Any,
        taps: Any,
        bits: Any,
        target: Any,
        to: Any,
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            read = emit.rows(context, builder, source, *args[:3])
            pair_at = emit.rows(context, builder, weights, args[3], I64(0), I64(2))
            levels = byte_sums.for_this_processor()(
                builder, read, pair_at, args[4], builder.trunc(args[5], I32), parts
            )
            emit.store(builder, levels, emit.at(context, builder, target, *args[6:]))

        return emit.signature(source, 2, weights, 2, target, 1), generate

    return weigh


@intrinsic
def _stack_lanes(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, I32, size=LANES), I64)

    return types.int64(), generate


if numba.config.BOUNDSCHECK:
    transpose, weigh_floats, weigh_bytes = scalar_transpose, scalar_weigh_floats, scalar_weigh_bytes
    load_pair, reverse = scalar_load_pair, scalar_reverse
else:
    transpose, weigh_floats, weigh_bytes = vector_transpose, vector_weigh_floats, vector_weigh_bytes
    load_pair, reverse = vector_load_pair, vector_reverse
