"""Plugs the interpreter into DALI, as one operator that runs a chunk of jobs for each sample.

Jobs name their pixels by address. So any strides are read where they lie, the output is written
once into a tensor of torch's, and one graph serves every recipe, dtype and shape.
"""

import ctypes
from typing import NamedTuple, cast

from nvidia.dali import fn
from nvidia.dali.data_node import DataNode
from nvidia.dali.plugin.numba import NumbaFunction
from nvidia.dali.types import DALIDataType

from ..dali.decoder import DECODER_CAPACITY, decoded_window
from ..dali.pool import Graph, Output, share_random_value
from .compiled.callbacks import operator_run, operator_setup


class _Operator(NumbaFunction):
    """Takes callbacks from the disk cache. DALI would spend seconds compiling its own, each time."""

    def _get_run_fn_cpu(self, *args: object) -> int:
        return operator_run()

    def _get_setup_fn_cpu(self, *args: object) -> int:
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


def count_finished(output: Output) -> int:
    return sum(ctypes.c_int64.from_address(output[index].data_ptr()).value for index in range(len(output)))
