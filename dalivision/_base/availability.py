"""Whether transforms can run natively here. Where they cannot, everything runs in torchvision."""

import functools
import warnings

import torchvision

from . import versions


def _find_unavailable_reason() -> str | None:
    try:
        import numba
        import nvidia.dali.plugin.numba  # noqa: F401
    except (ImportError, OSError) as error:
        return f"NVIDIA DALI is not available here ({error})"
    if versions.MISSING:
        return f"torchvision {torchvision.__version__} no longer has {', '.join(versions.MISSING)}"
    return "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else None


UNAVAILABLE_REASON = _find_unavailable_reason()


@functools.cache
def warn_once() -> None:
    """Warns, once per process, if DALI is unavailable or torchvision is newer than any tested release."""
    if UNAVAILABLE_REASON is not None:
        problem = f"{UNAVAILABLE_REASON}, so dalivision runs all transforms in torchvision"
    elif versions.TORCHVISION > versions.NEWEST_TESTED_TORCHVISION:
        problem = (
            f"torchvision {torchvision.__version__} is newer than any that dalivision was tested with. "
            "Run `dalivision check` to see that their results still agree."
        )
    else:
        return
    warnings.warn(problem, RuntimeWarning, stacklevel=5)
