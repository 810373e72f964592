"""The memory that compiled code works on: frames, scratch slots, and views of addresses."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .jit import helper, unaliased_helper, view_helper

# Names for annotations. Numba infers the real types.
Array = Any
Frame = Any
Work = Any
Pixel = Any  # a NumPy scalar type

# Scratch slots. Frames alternate between the first two; a kernel may use the rest as it likes,
# but the last three keep their contents from one step or frame to the next.
PING, PONG, TEMP_A, TEMP_B, TEMP_C, TABLES, MIX_ORIGINAL, MIX_SUM = range(8)
SLOTS = 8
_ALIGNMENT = 64


def record(*names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names])


# Strides are in bytes.
FRAME = record(
    "address", "channels", "height", "width", "itemsize", "channel_stride", "row_stride", "pixel_stride"
)
WORK = np.dtype(
    [
        ("frame_index", np.int64),
        ("instruction", np.int64),  # the address of the one that is running
        ("tables_for", np.int64, 3),  # an instruction, and the source's height and width
        ("blocks", np.int64, SLOTS),
        ("sizes", np.int64, SLOTS),
    ]
)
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


@helper
def reserve(work: Work, slot: int, size: int) -> int:
    """The aligned address of `size` bytes in a scratch slot, or 0 if there is no memory."""
    if size >= work.sizes[slot]:
        free(work.blocks[slot])
        work.blocks[slot] = malloc(size + _ALIGNMENT)
        work.sizes[slot] = size + 1 if work.blocks[slot] else 0
    return (work.blocks[slot] + _ALIGNMENT - 1) & -_ALIGNMENT


@helper
def scratch(work: Work, slot: int, size: int) -> int:
    address = reserve(work, np.int64(slot), size)
    if not address:
        raise MemoryError
    return address


@view_helper
def scratch_array(work: Work, slot: int, count: int, dtype: Pixel) -> Array:
    return view(scratch(work, np.int64(slot), count * view(0, 0, dtype).itemsize), count, dtype)


@view_helper
def plane(frame: Frame, channel: int, pixel: Pixel) -> Array:
    """One channel of a planar frame, as rows."""
    address = frame.address + channel * frame.channel_stride
    return view(address, (frame.height, frame.width), pixel)


@view_helper
def line(frame: Frame, channel: int, y: int, pixel: Pixel) -> Array:
    """One row of a frame whose pixels lie side by side."""
    return view(frame.address + channel * frame.channel_stride + y * frame.row_stride, frame.width, pixel)


@view_helper
def flat(frame: Frame, channel: int, pixel: Pixel) -> Array:
    """One channel of a planar frame, as a single run of values."""
    address = frame.address + channel * frame.channel_stride
    return view(address, frame.height * frame.width, pixel)


@helper
def rgb(frame: Frame, pixel: Pixel) -> tuple[Array, Array, Array]:
    return flat(frame, 0, pixel), flat(frame, 1, pixel), flat(frame, 2, pixel)


def for_each_colour(change: Any) -> Any:
    """Makes a loop over two frames' `rgb` from the helper `change(red, green, blue, setting)`."""

    @unaliased_helper  # LLVM 14 does not vectorize if it has to check six arrays for overlap
    def loop(source: tuple[Array, ...], target: tuple[Array, ...], setting: float) -> None:
        (reds, greens, blues), (out_red, out_green, out_blue) = source, target
        for i in range(len(reds)):
            out_red[i], out_green[i], out_blue[i] = change(reds[i], greens[i], blues[i], setting)

    return loop


@helper
def aligned_parts(values: Array, out: Array) -> tuple[tuple[Array, Array], ...]:
    """Both arrays cut where `out` reaches a cache line. Stores that straddle lines slow down a bare copy."""
    head = -np.int64(out.ctypes.data) % _ALIGNMENT // out.itemsize
    return (values[:head], out[:head]), (values[head:], out[head:])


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
