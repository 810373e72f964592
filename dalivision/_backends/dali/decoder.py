"""DALI's image decoder, as the head of a graph in any backend."""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from nvidia.dali import fn
from nvidia.dali.data_node import DataNode

from ..._io.encoded import Encoded
from . import pool

# What a failure in an operator is raised as.
DALI_ERRORS = (RuntimeError, ValueError, IndexError)
_AS_PIL = {"adjust_orientation": False, "jpeg_fancy_upsampling": True}
_BYTES_BETWEEN_TRIMS = 2**27
_decoded_bytes = 0


def decoded_window(device: str) -> DataNode:
    """Returns a node with a window of each file, as HWC RGB. The CPU decodes only that window."""
    start, shape = fn.external_source(name="window_start"), fn.external_source(name="window_shape")
    window = {"start": start, "shape": shape, "axis_names": "HW"}
    if device == "cpu":
        return fn.decoders.image_slice(fn.external_source(name="encoded", no_copy=True), **window, **_AS_PIL)
    return fn.slice(_decoded_on_gpu(), **window)


def _decoded_on_gpu(structure: None = None) -> DataNode:
    # Asked for a window as well as fancy upsampling, DALI would pass nvJPEG over for the CPU.
    # Pinning its threads to the GPU's cores makes it complain wherever those are not ours to use.
    files = fn.external_source(name="encoded", no_copy=True)
    return fn.decoders.image(files, device="mixed", affine=False, **_AS_PIL)


def decode_on_gpu(files: Sequence[Encoded], device: torch.device, threads: int) -> torch.Tensor:
    """Decodes whole files with nvJPEG, and returns one flat tensor of their HWC RGB pixels."""

    def read(output: pool.Output) -> torch.Tensor:
        if list(map(tuple, output.shape())) != [(file.height, file.width, 3) for file in files]:
            raise RuntimeError("DALI decoded a file to another size than its header gives")
        return pool.copied_to_torch(output, torch.uint8, device)

    graph = pool.Graph(_decoded_on_gpu, None, threads, pool.capacity_for(len(files)), device.index)
    return pool.run(graph, {"encoded": [np.frombuffer(file.data, np.uint8) for file in files]}, read)


def is_refused(file: Encoded) -> bool:
    """Returns whether DALI's CPU decoder, its last resort, fails on this file."""
    inputs = decoder_inputs([file], [(0, 0, file.height, file.width)])
    try:
        pool.run(pool.Graph(decoded_window, "cpu", 1, 1), inputs, len)
    except DALI_ERRORS:
        return True
    return False


def release_memory() -> None:
    """Frees the pixels that idle decoding pipelines still hold, and has glibc return its free memory."""
    pool.release(lambda graph, pipeline: graph.gpu is None and "encoded" in pipeline.input_names)
    _trim_heap()


def count_decoded(size: int) -> None:
    """Adds to the bytes decoded so far, and now and then has glibc return its free memory.

    DALI mallocs each run's pixels anew. Small objects that live on split those holes, and the heap grows.
    """
    global _decoded_bytes
    _decoded_bytes += size
    if _decoded_bytes >= _BYTES_BETWEEN_TRIMS:
        _decoded_bytes = 0
        _trim_heap()


def _trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def decoder_inputs(files: Sequence[Encoded], windows: ArrayLike) -> dict[str, pool.Input]:
    """Returns the inputs of `decoded_window`. Each window is a top, a left, a height and a width."""
    table = np.array(windows, np.int32)
    return {
        "encoded": [np.frombuffer(file.data, np.uint8) for file in files],
        "window_start": table[:, :2].copy(),
        "window_shape": table[:, 2:].copy(),
    }
