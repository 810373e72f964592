"""What compiled code does with addresses: view, copy, call, allocate."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compiler import helper

Array = Any  # for annotations. Numba infers the real type.
# Every compiled function takes four integers, most of them addresses, and returns one.
SIGNATURE = types.int64(types.int64, types.int64, types.int64, types.int64)

calloc = types.ExternalFunction("calloc", types.int64(types.int64, types.int64))
malloc = types.ExternalFunction("malloc", types.int64(types.int64))
free = types.ExternalFunction("free", types.void(types.int64))


@intrinsic
def view(typing: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """The contiguous array at an address. `numba.carray` would need Numba's runtime."""
    is_flat = isinstance(shape, types.Integer)
    array_type = types.Array(dtype.dtype, 1 if is_flat else len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sizes = [args[1]] if is_flat else cgutils.unpack_tuple(builder, args[1])
        strides = [
            context.get_constant(types.intp, context.get_abi_sizeof(context.get_data_type(dtype.dtype)))
        ]
        for size in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        array = context.make_array(array_type)(context, builder)
        data = builder.inttoptr(args[0], array.data.type)
        context.populate_array(
            array, data=data, shape=sizes, strides=strides, itemsize=strides[-1], meminfo=None
        )
        return array._getvalue()

    return array_type(
        types.int64, types.int64 if is_flat else types.UniTuple(types.int64, len(shape)), dtype
    ), generate


@intrinsic
def call(typing: Any, address: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Calls the function of `SIGNATURE` at `address`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        function = builder.inttoptr(args[0], ir.FunctionType(word, [word] * 4).as_pointer())
        return builder.call(function, args[1:])

    return types.int64(*[types.int64] * 5), generate


@intrinsic
def compare_and_swap(typing: Any, address: Any, expected: Any, value: Any) -> Any:
    """Returns the int64 at `address` and, if that is `expected`, stores `value` there: all atomically."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = builder.inttoptr(args[0], args[1].type.as_pointer())
        return builder.extract_value(builder.cmpxchg(word, args[1], args[2], "acq_rel", "acquire"), 0)

    return types.int64(*[types.int64] * 3), generate


@intrinsic
def _memcpy(typing: Any, source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start, end = (
            context.make_array(t)(context, builder, a) for t, a in zip(signature.args, args, strict=True)
        )
        cgutils.raw_memcpy(builder, end.data, start.data, end.nitems, end.itemsize)

    return (types.void(source, target), generate) if source.dtype == target.dtype else None


@helper
def copy_values(source: Array, target: Array) -> None:
    """Fills the contiguous `target` from the start of the contiguous `source`."""
    if len(source) < len(target):
        raise IndexError
    _memcpy(source, target)
