"""Whether transforms can run natively here. Where they cannot, everything runs in torchvision."""

import functools
import warnings

import torchvision

from . import _versions


def _find_obstacle() -> str | None:
    try:
        import numba
        import nvidia.dali.plugin.numba  # noqa: F401
    except (ImportError, OSError) as error:
        return f"NVIDIA DALI is not available here ({error})"
    if _versions.MISSING:
        return f"torchvision {torchvision.__version__} no longer has {', '.join(_versions.MISSING)}"
    return "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else None


OBSTACLE = _find_obstacle()


@functools.cache
def warn_once() -> None:
    if OBSTACLE is not None:
        problem = f"{OBSTACLE}, so dalivision runs all transforms in torchvision"
    elif _versions.TORCHVISION > _versions.NEWEST_TESTED_TORCHVISION:
        problem = (
            f"torchvision {torchvision.__version__} is newer than any that dalivision was tested with. "
            "Run `dalivision check` to see that their results still agree."
        )
    else:
        return
    warnings.warn(problem, RuntimeWarning, stacklevel=4)
