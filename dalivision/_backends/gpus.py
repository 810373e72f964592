"""What a computation needs on a GPU: the right stream, and a second try when memory runs out."""

import contextlib
from collections.abc import Callable, Collection
from typing import TypeVar

import torch

from .._base import cuda
from .dali import pool

Result = TypeVar("Result")
# These come as RuntimeErrors: from DALI's pool, from its other CUDA calls, and from CUDA through torch.
_OUT_OF_MEMORY = ("Can't allocate", "CUDA allocation failed", "out of memory")


def on_gpus(compute: Callable[[], Result], gpus: Collection[torch.device], is_from_host: bool) -> Result:
    """Returns `compute()`, made safe to use on the caller's current streams, and retried once on OOM.

    With `is_from_host`, it runs on a side stream, and so does not queue behind the caller's work.
    """
    cuda.wait_out_capture()
    streams = [(cuda.side_stream if is_from_host else cuda.current_stream)(gpu) for gpu in gpus]
    with contextlib.ExitStack() as stack:
        for stream in streams:
            stack.enter_context(cuda.using(stream))
        result = _with_second_try(compute)
    for stream in streams:
        cuda.deliver(result, stream)
    return result


def _with_second_try(compute: Callable[[], Result]) -> Result:
    """Returns `compute()`. If that runs out of memory, it frees all idle memory and tries once more.

    DALI and torch each have a pool, and neither can use what lies idle in the other's.
    """
    for _ in range(2):
        try:
            return compute()
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
        pool.release_gpu_memory()  # only now, without the traceback, is the failed run's memory free
    raise torch.OutOfMemoryError(
        "CUDA out of memory while transforming, even after releasing all that was idle. "
        "A smaller batch, or a batch_size on the Compose, needs less."
    )


def _is_out_of_memory(error: Exception) -> bool:
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or any(text in str(error) for text in _OUT_OF_MEMORY)
