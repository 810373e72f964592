"""The two functions that DALI's Numba operator calls."""

from collections.abc import Callable

import numpy as np
from numba import types

from ...._jit.compiler import compiled, view_helper
from ...._jit.pointers import Array, call, view

_ADDRESS, _COUNT = types.uint64, types.int32


@view_helper
def _words(address: int, count: int) -> Array:
    return view(address, count, np.int64)


@compiled(types.void(_ADDRESS, _ADDRESS, _COUNT, _ADDRESS, _ADDRESS, _COUNT, _COUNT))
def operator_setup() -> Callable[..., None]:
    def setup(
        out_shapes: int, out_ndims: int, outs: int, in_shapes: int, in_ndims: int, ins: int, samples: int
    ) -> None:
        for shape_at in _words(out_shapes, samples):
            view(shape_at, 1, np.int64)[0] = 1

    return setup


@compiled(types.void(_ADDRESS, _ADDRESS, _ADDRESS, _COUNT, _ADDRESS, _ADDRESS, _ADDRESS, _COUNT))
def operator_run() -> Callable[..., None]:
    def run(
        out_data: int,
        out_shapes: int,
        out_ndims: int,
        outs: int,
        in_data: int,
        in_shapes: int,
        in_ndims: int,
        ins: int,
    ) -> None:
        """The inputs are programs, a chunk and perhaps decoded pixels. The output counts finished jobs."""
        inputs = _words(in_data, ins)
        entry = view(inputs[1], 1, np.int64)[0]  # a chunk starts with the interpreter's address
        base = inputs[2] if ins > 2 else 0
        view(_words(out_data, outs)[0], 1, np.int64)[0] = call(entry, inputs[0], inputs[1], base, 0)

    return run
