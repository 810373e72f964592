"""Short ways to write LLVM instructions."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()


def signature(*arrays_and_counts: Any) -> Any:
    """Returns a signature of arrays, each followed by the given number of integers."""
    arrays, counts = arrays_and_counts[::2], arrays_and_counts[1::2]
    return types.void(*[t for a, n in zip(arrays, counts, strict=True) for t in (a, *[types.int64] * n)])


def rows(
    context: Any, builder: Any, array_type: Any, array: Any, at: Any, stride: Any
) -> Callable[[Any], Any]:
    data = context.make_array(array_type)(context, builder, array).data
    return lambda row: builder.gep(data, [builder.add(at, builder.mul(row, stride))])


def at(context: Any, builder: Any, array_type: Any, array: Any, at: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [at])


def load(builder: Any, address: Any, value_type: Any) -> Any:
    return builder.load(builder.bitcast(address, value_type.as_pointer()), align=1)


def store(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def shuffle(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))


def splat(builder: Any, value: Any, count: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    return shuffle(builder, single, single, [0] * count)


def interleave(builder: Any, a: Any, b: Any) -> list[Any]:
    """Interleaves two vectors' lanes within each 128-bit half, as x86's unpack and NEON's zip do."""
    count = a.type.count
    quarter = count // 4
    return [
        shuffle(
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
