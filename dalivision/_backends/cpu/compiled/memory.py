"""The memory that kernels work on: frames, and scratch slots."""

from typing import Any

import numpy as np

from ...._jit.compiler import helper, unaliased_helper, view_helper
from ...._jit.pointers import Array, free, malloc, view

# Names for annotations. Numba infers the real types.
Frame = Any
Work = Any
Pixel = Any  # a NumPy scalar type

# Scratch slots. Frames alternate between the first two; a kernel may use the rest as it likes,
# but the last four keep their contents from one step or frame to the next.
PING, PONG, TEMP_A, TEMP_B, TEMP_C, TABLES, MIX_ORIGINAL, MIX_SUM, CACHED_ROWS = range(9)
SLOTS = 9
_ALIGNMENT = 64


WORK = np.dtype(
    [
        ("frame_index", np.int64),
        ("constants", np.int64),  # the address of those of the program that is running
        ("instruction", np.int64),  # the address of the one that is running
        ("tables_for", np.int64, 3),  # an instruction, and the source's height and width
        ("blocks", np.int64, SLOTS),
        ("sizes", np.int64, SLOTS),
    ]
)


@helper
def reserve(work: Work, slot: int, size: int) -> int:
    """Returns the aligned address of `size` bytes in a scratch slot, or 0 if there is no memory."""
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
    """Returns one channel of a planar frame as a 2-D view."""
    address = frame.address + channel * frame.channel_stride
    return view(address, (frame.height, frame.width), pixel)


@view_helper
def line(frame: Frame, channel: int, y: int, pixel: Pixel) -> Array:
    """Returns a view of one row of a frame whose pixel stride is 1."""
    return view(frame.address + channel * frame.channel_stride + y * frame.row_stride, frame.width, pixel)


@view_helper
def flat(frame: Frame, channel: int, pixel: Pixel) -> Array:
    """Returns one channel of a planar frame as a 1-D view."""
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
    """Splits both arrays at `out`'s first cache line boundary, since unaligned stores slow a copy."""
    head = -np.int64(out.ctypes.data) % _ALIGNMENT // out.itemsize
    return (values[:head], out[:head]), (values[head:], out[head:])
