"""Builds, runs and keeps DALI pipelines. They are shared by all Compose objects.

A pipeline is taken out of the pool for a run and returns only if the run succeeds. So no two
threads ever share one, and one that was interrupted cannot hand out its stale results.
"""

import contextlib
import ctypes
import math
import os
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from nvidia.dali import Pipeline, backend, fn
from nvidia.dali.data_node import DataNode
from nvidia.dali.tensors import TensorCPU, TensorGPU, TensorListCPU, TensorListGPU

from ..._base import cuda
from ..._base.forks import no_fork

# Each pipeline costs three threads or more. A recipe needs one or two, or up to twenty with DALI's operators.
MAX_IDLE_PIPELINES = 32
# DALI would keep each freed host block above 32 MB in a pool, which cannot be emptied.
os.environ.setdefault("DALI_MALLOC_POOL_THRESHOLD", "1000000M")

Result = TypeVar("Result")
Array: TypeAlias = np.ndarray | torch.Tensor
Input: TypeAlias = Array | Sequence[Array]  # a list of samples, or one array that stacks them
Inputs = Mapping[str, Input]
Output: TypeAlias = TensorListCPU | TensorListGPU


class Graph(NamedTuple):
    """All that a pipeline is built from: `define(structure)` returns its output."""

    define: Callable[[Any], DataNode]
    structure: Hashable
    threads: int
    capacity: int
    gpu: int | None = None
    is_blocking: bool = False  # the executor is the caller's thread, and the next run overwrites the output


_idle: list[tuple[Graph, Pipeline]] = []  # the least recently used comes first
_idle_lock = threading.Lock()
_all_pipelines: "weakref.WeakSet[Pipeline]" = weakref.WeakSet()


def share_random_value(value: DataNode, owners: DataNode) -> DataNode:
    """Hands sample `owners[i]` of `value` to chunk i, so that chunks of one input share one draw."""
    return fn.permute_batch(value, indices=owners)


def capacity_for(samples: int) -> int:
    """Returns the batch size to build a pipeline with: 64 times a power of four, so that few are built."""
    return 64 if samples <= 64 else 4 * capacity_for(-(-samples // 4))


def copied_to_torch(output: TensorListGPU, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Copies a GPU output into one flat torch tensor. Freeing a view of it would synchronize the device."""
    flat = torch.empty(sum(map(math.prod, output.shape())), dtype=dtype, device=device)
    stream = ctypes.c_void_p(cuda.current_stream(device).cuda_stream)
    output.copy_to_external(ctypes.c_void_p(flat.data_ptr()), stream, non_blocking=True)
    return flat


def construct(graph: Graph) -> Pipeline:
    # The dynamic executor is the only one whose outputs outlive the next run.
    pipeline = Pipeline(
        batch_size=graph.capacity,
        num_threads=graph.threads,
        device_id=graph.gpu,
        seed=0,
        prefetch_queue_depth=1,
        exec_dynamic=not graph.is_blocking,
        exec_async=not graph.is_blocking,
        exec_pipelined=not graph.is_blocking,
    )
    _all_pipelines.add(pipeline)
    with pipeline:
        pipeline.set_outputs(graph.define(graph.structure))
    return pipeline


def run(
    graph: Graph,
    inputs: Inputs,
    read: Callable[[Output], Result],
    keep_alive: object = None,
    meanwhile: Callable[[], None] | None = None,
) -> Result:
    """Runs `graph` once, and reads its output.

    `keep_alive` is whatever the run reads or writes by address. The pipeline holds on to it, so that
    it outlives a run which an exception has left going. On the CPU, `meanwhile` is called during the run.
    """
    with no_fork():
        pipeline = _take(graph) or construct(graph)
        try:
            pipeline.keep_alive, pipeline.input_names = (inputs, keep_alive), tuple(inputs)
            if graph.gpu is None:
                result = read(*_run_on_cpu(pipeline, inputs, meanwhile))
            else:
                # A default stream has the same handle on every GPU. DALI takes it for the current one's.
                with cuda.using(stream := cuda.current_stream(graph.gpu)):
                    result = read(*_run_on_stream(pipeline, inputs, stream))
        except BaseException as error:
            pipeline._shutdown()
            if graph.gpu is not None:  # no stream waits for this run, so torch would reuse its memory at once
                with contextlib.suppress(RuntimeError):
                    cuda.synchronize(graph.gpu)
            # Its frames hold the native pipeline, which a forked child would crash on collecting.
            traceback.clear_frames(error.__traceback__)
            raise
        pipeline.keep_alive = None
        _put_back(graph, pipeline)
    return result


def _run_on_stream(pipeline: Pipeline, inputs: Inputs, stream: cuda.Stream) -> Sequence[Output]:
    """Feeds and runs a GPU pipeline. It waits for `stream` before it reads, and `stream` for its output."""
    pipeline.build()
    for name, batch in inputs.items():
        first = batch[0] if type(batch) is list else batch
        if isinstance(first, np.ndarray):
            _feed_from_host(pipeline, name, batch)
        else:
            fed = [_as_dali(x, TensorGPU) for x in batch] if type(batch) is list else _as_dali(batch)
            # The copy kernel spares a copy for each sample, but aborts on a second GPU's default stream.
            use_kernel = type(batch) is list and len(batch) > 1 and stream.cuda_stream != 0
            pipeline.feed_input(name, fed, cuda_stream=stream, use_copy_kernel=use_kernel)
    return pipeline.run(stream)


def _as_dali(tensor: Any, kind: type = TensorListGPU) -> Any:
    """Wraps a CUDA tensor for DALI, which would swallow a Ctrl-C if it read the array interface itself."""
    plain = types.SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__)
    return kind(plain, "", tensor.get_device())


def _run_on_cpu(pipeline: Pipeline, inputs: Inputs, meanwhile: Callable[[], None] | None) -> Sequence[Output]:
    """Feeds and runs a CPU pipeline, bypassing DALI's Python layer, which takes as long as three images."""
    pipeline.build()
    native = pipeline._pipe
    for name, batch in inputs.items():
        _feed_from_host(pipeline, name, batch)
    if not pipeline.exec_async:
        native.ReleaseOutputs()
    native.Run()
    if meanwhile is not None:
        meanwhile()
    return native.Outputs(None)


def _feed_from_host(pipeline: Pipeline, name: str, batch: Input) -> None:
    if type(batch) is list:
        pipeline._pipe.SetExternalTensorInput(name, [TensorCPU(sample, "") for sample in batch], None, False)
    else:
        pipeline._pipe.SetExternalTLInput(name, TensorListCPU(batch, ""), None, False)


# From Python 3.12 on, Ctrl-C in a loop that is written inside a `with` can leave its lock held.
# So the loops under these locks are generators, which have frames of their own.
def _take(graph: Graph) -> Pipeline | None:
    with _idle_lock:
        index = next((index for index in reversed(range(len(_idle))) if _idle[index][0] == graph), None)
        return None if index is None else _idle.pop(index)[1]


def _put_back(graph: Graph, pipeline: Pipeline) -> None:
    with _idle_lock:
        _idle.append((graph, pipeline))
        # Ending a GPU's pipeline makes CUDA calls, which a graph capture would not survive.
        excess = 0 if cuda.is_capture_underway() else max(len(_idle) - MAX_IDLE_PIPELINES, 0)
        evicted = _idle[:excess]
        del _idle[:excess]
    for _, each in evicted:
        each._shutdown()


def release(is_chosen: Callable[[Graph, Pipeline], bool]) -> None:
    """Shuts down the idle pipelines that `is_chosen` selects."""
    with no_fork():
        with _idle_lock:
            released = tuple(entry[1] for entry in _idle if is_chosen(*entry))
            _idle[:] = (entry for entry in _idle if entry[1] not in released)
        for pipeline in released:
            pipeline._shutdown()


def release_gpu_memory() -> None:
    """Gives back to CUDA what idle pipelines hold, and what DALI's pool and torch's keep for later."""
    with no_fork():
        release(lambda graph, _: graph.gpu is not None)
        backend.ReleaseUnusedMemory()
    cuda.empty_cache()


def _abandon_inherited_pipelines() -> None:
    """Leaks the parent's pipelines in a forked child, where running or even destroying one would hang."""
    for pipeline in _all_pipelines:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline._pipe))
        pipeline._pipe = None
    _idle.clear()


os.register_at_fork(after_in_child=_abandon_inherited_pipelines)
