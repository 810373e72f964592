"""Whether the kernels may be used on a GPU. They have to give known results there first."""

import functools
import threading
import warnings

import torch

from ..._base import cuda
from ..._base.forks import no_fork
from ..._base.options import Settings
from ..gpus import on_gpus
from . import examples, running
from .compiling import interpreter_on
from .teams import share_out

_lock = threading.Lock()
_problems: dict[torch.device, str | None] = {}


def problem_on(device: torch.device) -> str | None:
    """Returns why the kernels cannot be used on this GPU, or None. The first call tests them, and warns."""
    if device not in _problems:
        cuda.wait_out_capture()  # its error says nothing about the kernels
        with no_fork(), _lock:
            if device not in _problems:
                _problems[device] = problem = _find_problem(device)
                if problem:
                    warnings.warn(
                        f"dalivision cannot use its kernels on {device}: {problem}. It uses DALI's operators "
                        "there, which are slower and give slightly different pixels.",
                        RuntimeWarning,
                        stacklevel=2,
                    )
    return _problems[device]


def _find_problem(device: torch.device) -> str | None:
    try:
        wrong = on_gpus(functools.partial(_wrong_kernels, device), [device], is_from_host=True)
    except torch.OutOfMemoryError:
        raise  # which says nothing about the kernels
    except (RuntimeError, OSError, ImportError) as error:
        _raise_if_unusable(device)
        return str(error).strip().splitlines()[0].rstrip(".")
    return f"{wrong[0]} gave a wrong result" if wrong else None


def _raise_if_unusable(device: torch.device) -> None:
    """Raises if CUDA refuses all further work, as it does after a fault inside a kernel."""
    try:
        cuda.synchronize(device)
    except RuntimeError as error:
        raise RuntimeError(
            f"{device} failed while dalivision was checking its kernels there, or before that. If it does so "
            "again in a new process, give the Compose operators='builtin'."
        ) from error


def _wrong_kernels(device: torch.device) -> list[str]:
    """Returns the kernels that miss their checksums, with one block for each frame or with two."""
    wrong, blocks = [], interpreter_on(device).blocks
    for team_size in (1, min(2, blocks)):
        launch, results = examples.launch_on(device)
        sharing = share_out(launch, blocks, team_size)
        running.run(launch, 0, sharing, device, Settings(device, 1, None, False, False))
        wrong += examples.wrong_kernels(results)
    return wrong
