"""Plugs the interpreter into DALI, as one operator that runs a chunk of jobs for each sample.

Jobs name their pixels by address. So any strides are read where they lie, the output is written
once into a tensor of torch's, and one graph serves every recipe, dtype and shape.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numba import types
from nvidia.dali import fn
from nvidia.dali.data_node import DataNode
from nvidia.dali.plugin.numba import NumbaFunction
from nvidia.dali.types import DALIDataType

from .._decoder import DECODER_CAPACITY, decoded_window
from .._executor import Graph, share_random_value
from .jit import compiled, view_helper
from .memory import Array, call, view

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
        entry = int(view(inputs[0], 1, np.float64)[0])
        base = inputs[2] if ins > 2 else 0
        view(_words(out_data, outs)[0], 1, np.int64)[0] = call(entry, inputs[0], inputs[1], base, 0)

    return run


class _Operator(NumbaFunction):
    """Takes callbacks from the disk cache. DALI would spend seconds compiling its own, each time."""

    def _get_run_fn_cpu(self, *args: Any) -> int:
        return operator_run()

    def _get_setup_fn_cpu(self, *args: Any) -> int:
        return operator_setup()


class _Structure(NamedTuple):
    decodes: bool
    shares_draws: bool
    has_one_chunk: bool


def graph(threads: int) -> Graph:
    """The caller is one of the `threads`: a helper if there are others, and else the executor."""
    helpers = max(threads - 1, 1)
    return Graph(
        define, _Structure(False, threads > 1, helpers == 1), helpers, helpers, is_blocking=threads == 1
    )


def decoding_graph(threads: int) -> Graph:
    return Graph(define, _Structure(True, True, False), threads, DECODER_CAPACITY, is_blocking=threads == 1)


def shares_draws(graph: Graph) -> bool:
    return cast(_Structure, graph.structure).shares_draws


def define(structure: _Structure) -> DataNode:
    programs = fn.external_source(name="programs", no_copy=True)
    if structure.shares_draws:
        programs = share_random_value(programs, fn.external_source(name="owners"))
    inputs = [programs, fn.external_source(name="chunks", no_copy=True)]
    if structure.decodes:
        inputs.append(decoded_window("cpu"))
    in_types, in_dims = [DALIDataType.FLOAT64, DALIDataType.INT64, DALIDataType.UINT8], [1, 1, 3]
    # Run as a whole batch, one chunk stays on the executor's thread, which spares waking another.
    # DALI then passes the callback one more argument, which under C's convention it may ignore.
    operator = _Operator(
        None,
        [DALIDataType.INT64],
        in_types[: len(inputs)],
        [1],
        in_dims[: len(inputs)],
        batch_processing=structure.has_one_chunk,
    )
    return operator(*inputs)


def count_finished(output: Any) -> int:
    return sum(ctypes.c_int64.from_address(output[index].data_ptr()).value for index in range(len(output)))


@functools.cache
def as_function(address_of: Callable[[], int]) -> Callable[..., int]:
    """A compiled function, for the calling thread. An argument is an integer, or bytes to point to.

    ctypes releases the GIL.
    """
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)(address_of())
