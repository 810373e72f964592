"""Plugs the interpreter into DALI, as one operator that launches it once for each sample, in order.

A sample is a CALL. Feeding it makes the pipeline's stream wait for ours, and the run makes ours wait in turn.
"""

import torch
from nvidia.dali import fn
from nvidia.dali.data_node import DataNode
from nvidia.dali.plugin.numba import NumbaFunction
from nvidia.dali.types import DALIDataType

from ..dali import pool
from .compiling import Interpreter, interpreter_on
from .source import BLOCK_THREADS

_CAPACITY = 64
# NumbaFunction itself only adds the compiling of a Python kernel, for which it wants Numba's CUDA target.
_Launcher = NumbaFunction.__base__


def define(interpreter: Interpreter) -> DataNode:
    return _Launcher(device="gpu")(
        fn.external_source(name="calls", device="gpu"),
        run_fn=interpreter.function,
        in_types=[DALIDataType.INT64],
        out_types=[DALIDataType.INT64],
        ins_ndim=[1],
        outs_ndim=[1],
        blocks=[interpreter.blocks, 1, 1],
        threads_per_block=[BLOCK_THREADS, 1, 1],
    )


def run(calls: torch.Tensor, keep_alive: object) -> None:
    """Queues one launch of the interpreter for each row of `calls`, which is on the GPU."""
    graph = pool.Graph(define, interpreter_on(calls.device), 1, _CAPACITY, calls.device.index)
    for first in range(0, len(calls), _CAPACITY):
        pool.run(graph, {"calls": calls[first : first + _CAPACITY]}, len, keep_alive)
