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

from ..dali.pool import Graph, Output, share_random_value
from .compiled.callbacks import operator_run, operator_setup


class _Operator(NumbaFunction):
    """Takes callbacks from the disk cache. DALI would spend seconds compiling its own, each time."""

    def _get_run_fn_cpu(self, *args: object) -> int:
        return operator_run()

    def _get_setup_fn_cpu(self, *args: object) -> int:
        return operator_setup()


class _Structure(NamedTuple):
    shares_draws: bool
    has_one_chunk: bool


def graph(threads: int) -> Graph:
    """Returns the graph for `threads`, counting the caller: it helps the others, or else is the executor."""
    helpers = max(threads - 1, 1)
    return Graph(define, _Structure(threads > 1, helpers == 1), helpers, helpers, is_blocking=threads == 1)


def shares_draws(graph: Graph) -> bool:
    """Returns whether the graph hands one copy of the programs to all chunks, and so needs `owners` fed."""
    return cast(_Structure, graph.structure).shares_draws


def define(structure: _Structure) -> DataNode:
    """Returns the node that runs the interpreter on each chunk, and outputs how many jobs it finished."""
    programs = fn.external_source(name="programs", no_copy=True)
    if structure.shares_draws:
        programs = share_random_value(programs, fn.external_source(name="owners"))
    # Run as a whole batch, one chunk stays on the executor's thread, which spares waking another.
    # DALI then passes the callback one more argument, which under C's convention it may ignore.
    in_types, out_types = [DALIDataType.FLOAT64, DALIDataType.INT64], [DALIDataType.INT64]
    operator = _Operator(None, out_types, in_types, [1], [1, 1], batch_processing=structure.has_one_chunk)
    return operator(programs, fn.external_source(name="chunks", no_copy=True))


def count_finished(output: Output) -> int:
    """Returns how many jobs the chunks of a run finished."""
    return sum(ctypes.c_int64.from_address(output[index].data_ptr()).value for index in range(len(output)))
