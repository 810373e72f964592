"""Whether DALI can be used here. Where it cannot, everything runs in torchvision."""

import functools
import warnings


def _find_obstacle() -> str | None:
    try:
        import numba
        import nvidia.dali.plugin.numba  # noqa: F401
    except (ImportError, OSError) as error:
        return f"NVIDIA DALI is not available here ({error})"
    return "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else None


OBSTACLE = _find_obstacle()


@functools.cache
def warn_once() -> None:
    warnings.warn(
        f"{OBSTACLE}, so dalivision runs all transforms in torchvision", RuntimeWarning, stacklevel=4
    )
