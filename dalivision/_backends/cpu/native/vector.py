"""The hand-written vector code: a few primitives, each beside its scalar version.

They take flat arrays and offsets into them. A scalar version touches exactly the elements that its
primitive does, so a run of those under Numba's bounds checks vouches for both.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .casts import f32, i32, u64
from .jit import has_avx2, helper
from .memory import Array, view

LANES = 32  # values that one weighted sum yields
TILE_BYTES = 16  # a transposed tile is this wide, and has twice as many rows as columns

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_F32 = ir.FloatType()


@helper
def whole_lanes(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` in float32, rounded once on a processor that can: as torch does it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "llvm.fmuladd.f32", _F32, *args)

    return types.float32(*[types.float32] * 3), generate


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Asks for a cache line. It is only a hint, which cannot fault."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = builder.inttoptr(args[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(2), _I32(1))

    return types.void(types.int64), generate


@helper
def portable_load_pair(words: Array, at: int) -> int:
    """Two neighbouring uint32 as a uint64, the first in its low half."""
    return u64(words[at]) | u64(words[at + 1]) << u64(32)


@intrinsic
def avx2_load_pair(typing: Any, words: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(builder, _at(context, builder, words, *args), _I64)

    return types.uint64(words, types.int64), generate


@helper
def portable_reverse(source: Array, at: int, target: Array, to: int) -> None:
    """Copies `LANES` values in reverse order."""
    for lane in range(LANES):
        target[u64(to + lane)] = source[u64(at + LANES - 1 - lane)]


@intrinsic
def avx2_reverse(typing: Any, source: Any, at: Any, target: Any, to: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        lanes = ir.VectorType(ir.IntType(source.dtype.bitwidth), LANES)
        values = _load(builder, _at(context, builder, source, *args[:2]), lanes)
        _store(
            builder,
            _shuffle(builder, values, values, range(LANES)[::-1]),
            _at(context, builder, target, *args[2:]),
        )

    return _signature(source, 1, target, 1), generate


@helper
def portable_transpose(
    source: Array, at: int, stride: int, target: Array, to: int, target_stride: int
) -> None:
    """Transposes one tile."""
    columns = TILE_BYTES // source.itemsize
    for column in range(columns):
        for row in range(2 * columns):
            target[u64(to + column * target_stride + row)] = source[u64(at + row * stride + column)]


@intrinsic
def avx2_transpose(
    typing: Any, source: Any, at: Any, stride: Any, target: Any, to: Any, target_stride: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        read, write = _rows(context, builder, source, *args[:3]), _rows(context, builder, target, *args[3:])
        size = TILE_BYTES * 8 // source.dtype.bitwidth
        half = ir.VectorType(ir.IntType(source.dtype.bitwidth), size)
        rows = [_load(builder, read(_I64(row)), half) for row in range(2 * size)]
        vectors = [_shuffle(builder, rows[i], rows[i + size], range(2 * size)) for i in range(size)]
        # log2(size) perfect shuffles transpose a square; each 128-bit half holds one.
        for _ in range(size.bit_length() - 1):
            pairs = zip(vectors[: size // 2], vectors[size // 2 :], strict=True)
            vectors = [mixed for a, b in pairs for mixed in _interleave(builder, a, b)]
        for column, vector in enumerate(vectors):
            _store(builder, vector, write(_I64(column)))

    return _signature(source, 2, target, 2), generate


@helper
def portable_weigh_floats(
    source: Array, at: int, stride: int, weights: Array, taps: int, target: Array, to: int
) -> None:
    """Writes the weighted sum of `taps` rows of `LANES` floats."""
    total = target[to:]
    for tap in range(taps):
        row, weight = source[at + tap * stride :], weights[tap]
        for lane in range(LANES):
            total[lane] = multiply_add(row[lane], weight, total[lane] if tap else f32(0))


@intrinsic
def avx2_weigh_floats(
    typing: Any, source: Any, at: Any, stride: Any, weights: Any, taps: Any, target: Any, to: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        read = _rows(context, builder, source, *args[:3])
        weight_at = _rows(context, builder, weights, args[3], _I64(0), _I64(1))
        lanes = ir.VectorType(_F32, LANES)
        total = cgutils.alloca_once_value(builder, lanes(None))
        with cgutils.for_range(builder, args[4]) as loop:
            weight = _splat(builder, builder.load(weight_at(loop.index)), LANES)
            row = _load(builder, read(loop.index), lanes)
            name = f"llvm.fmuladd.v{LANES}f32"
            builder.store(_call(builder, name, lanes, row, weight, builder.load(total)), total)
        _store(builder, builder.load(total), _at(context, builder, target, *args[5:]))

    return _signature(source, 2, weights, 1, target, 1), generate


def portable_weigh_bytes(parts: int) -> Any:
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


def avx2_weigh_bytes(parts: int) -> Any:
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
            read = _rows(context, builder, source, *args[:3])
            pair_at = _rows(context, builder, weights, args[3], _I64(0), _I64(2))
            levels = _weighted_bytes(builder, read, pair_at, args[4], builder.trunc(args[5], _I32), parts)
            _store(builder, levels, _at(context, builder, target, *args[6:]))

        return _signature(source, 2, weights, 2, target, 1), generate

    return weigh


def _weighted_bytes(builder: Any, read: Any, pair_at: Any, taps: Any, bits: Any, parts: int) -> Any:
    octets, words, sums = ir.VectorType(_I8, 32), ir.VectorType(_I16, 16), ir.VectorType(_I32, 8)
    half = _splat(builder, builder.shl(_I32(1), builder.sub(bits, _I32(1))), 8)
    # Four vectors of sums for each part; the last part starts from the rounding term.
    totals = [
        [cgutils.alloca_once_value(builder, half if part == parts - 1 else sums(None)) for _ in range(4)]
        for part in range(parts)
    ]

    def add_pair(pair: Any, first: Any, second: Any) -> None:
        rows = _interleave(builder, _load(builder, read(first), octets), _load(builder, read(second), octets))
        pixels = [builder.bitcast(v, words) for row in rows for v in _interleave(builder, row, octets(None))]
        for part in range(parts):
            index = builder.add(builder.mul(pair, _I64(parts)), _I64(part))
            weight = builder.bitcast(_splat(builder, _load(builder, pair_at(index), _I32), 8), words)
            for total, vector in zip(totals[part], pixels, strict=True):
                product = _call(builder, "llvm.x86.avx2.pmadd.wd", sums, vector, weight)
                builder.store(builder.add(builder.load(total), product), total)

    last = builder.sub(taps, _I64(1))
    with cgutils.for_range(builder, builder.lshr(builder.add(taps, _I64(1)), _I64(1))) as loop:
        first = builder.shl(loop.index, _I64(1))
        # An odd last tap is paired with itself, at a weight of zero.
        add_pair(loop.index, first, _call(builder, "llvm.smin.i64", _I64, builder.add(first, _I64(1)), last))

    results = [builder.load(total) for total in totals[0]]
    for low in totals[1:]:
        shifted = [builder.shl(high, sums([8] * 8)) for high in results]
        results = [builder.add(high, builder.load(rest)) for high, rest in zip(shifted, low, strict=True)]
    a, b, c, d = (builder.ashr(result, _splat(builder, bits, 8)) for result in results)
    packed = [_call(builder, "llvm.x86.avx2.packssdw", words, *pair) for pair in ((a, b), (c, d))]
    return _call(builder, "llvm.x86.avx2.packuswb", octets, *packed)


@intrinsic
def _stack_lanes(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, _I32, size=LANES), _I64)

    return types.int64(), generate


def _signature(*arrays_and_counts: Any) -> Any:
    """A signature of arrays, each followed by so many integers."""
    arrays, counts = arrays_and_counts[::2], arrays_and_counts[1::2]
    return types.void(*[t for a, n in zip(arrays, counts, strict=True) for t in (a, *[types.int64] * n)])


def _rows(
    context: Any, builder: Any, array_type: Any, array: Any, at: Any, stride: Any
) -> Callable[[Any], Any]:
    data = context.make_array(array_type)(context, builder, array).data
    return lambda row: builder.gep(data, [builder.add(at, builder.mul(row, stride))])


def _at(context: Any, builder: Any, array_type: Any, array: Any, at: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [at])


def _load(builder: Any, address: Any, value_type: Any) -> Any:
    return builder.load(builder.bitcast(address, value_type.as_pointer()), align=1)


def _store(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _shuffle(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(_I32, len(lanes))(list(lanes)))


def _splat(builder: Any, value: Any, count: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _I32(0))
    return _shuffle(builder, single, single, [0] * count)


def _interleave(builder: Any, a: Any, b: Any) -> list[Any]:
    """AVX2's unpack-low and unpack-high, which work within each 128-bit half."""
    count = a.type.count
    quarter = count // 4
    return [
        _shuffle(
            builder,
            a,
            b,
            [
                half + start + i + side
                for half in (0, count // 2)
                for i in range(quarter)
                for side in (0, count)
            ],
        )
        for start in (0, quarter)
    ]


if has_avx2() and not numba.config.BOUNDSCHECK:
    transpose, weigh_floats, weigh_bytes = avx2_transpose, avx2_weigh_floats, avx2_weigh_bytes
    load_pair, reverse = avx2_load_pair, avx2_reverse
else:
    transpose, weigh_floats, weigh_bytes = portable_transpose, portable_weigh_floats, portable_weigh_bytes
    load_pair, reverse = portable_load_pair, portable_reverse
