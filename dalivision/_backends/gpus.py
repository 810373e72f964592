"""What a computation needs on a GPU: the right stream, and a second try when memory runs out."""

import contextlib
from collections.abc import Callable, Collection
from typing import TypeVar

import torch

from .._base import cuda
from .dali import pool

Result = TypeVar("Result")
# From inside an operator, DALI raises this as a RuntimeError.
_OUT_OF_MEMORY = "Can't allocate"


def on_gpus(compute: Callable[[], Result], gpus: Collection[torch.device], is_from_host: bool) -> Result:
    """Calls `compute`, whose result the caller's streams may then use.

    What starts from the host's memory needs nothing of the caller's stream, and runs beside it.
    """
    streams = [(cuda.side_stream if is_from_host else cuda.current_stream)(gpu) for gpu in gpus]
    with contextlib.ExitStack() as stack:
        for stream in streams:
            stack.enter_context(cuda.using(stream))
        result = _with_second_try(compute)
    for stream in streams:
        cuda.deliver(result, stream)
    return result


def _with_second_try(compute: Callable[[], Result]) -> Result:
    """DALI and torch each have a pool, and neither can use what lies idle in the other's."""
    for _ in range(2):
        try:
            return compute()
        except (MemoryError, RuntimeError) as error:
            if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY in str(error)):
                raise
        pool.release_gpu_memory()  # only now, without the traceback, is the failed run's memory free
    raise torch.OutOfMemoryError(
        "CUDA out of memory while transforming, even after releasing all that was idle. "
        "A smaller batch, or a batch_size on the Compose, needs less."
    )
