"""Compiles a kernel when it is first needed, and keeps its machine code on disk.

Numba's own cache will not do: it misses edits to a function's callees, loads a damaged file, and
raises where no folder is writable.
"""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from ...._base.forks import no_fork

# Without Numba's runtime, arrays are plain views that cost no reference counting. NumPy's error
# model lets divisions vectorize.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_DIGEST_SIZE = hashlib.sha256().digest_size

_log = logging.getLogger("dalivision")
_lock = threading.RLock()
_libraries: list[object] = []  # addresses are valid only while these live


def helper(function: Callable[..., Any]) -> Any:
    """Marks a function that kernels call."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def view_helper(function: Callable[..., Any]) -> Any:
    """Marks a helper that returns an array, which without Numba's runtime only an inlined one can."""
    return numba.njit(inline="always", **_OPTIONS)(function)


def compiled(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., int]]:
    """Turns `specialize(*variant)`, which returns a function, into one that returns its address."""

    def decorate(specialize: Callable[..., Any]) -> Callable[..., int]:
        @functools.cache
        @functools.wraps(specialize)
        def address(*variant: Any) -> int:
            name = "-".join([specialize.__name__, *map(_label, variant)])
            with no_fork(), _lock:
                return _load(name) or _compile(name, specialize(*variant), signature)

        return address

    return decorate


@functools.cache
def as_function(address_of: Callable[[], int]) -> Callable[..., int]:
    """A compiled function of four integers, for Python. An argument may also be bytes to point to.

    ctypes releases the GIL.
    """
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)(address_of())


def _label(value: Any) -> str:
    return getattr(value, "__name__", None) or getattr(value, "name", str(value))


def _compile(name: str, function: Callable[..., Any], signature: Any) -> int:
    _log.info("compiling the kernel %s", name)
    callback = numba.cfunc(signature, **_OPTIONS)(function)
    _libraries.append(callback)
    _store(name, pickle.dumps((callback.native_name, callback._library.serialize_using_object_code())))
    return callback.address


def _load(name: str) -> int | None:
    try:
        stored = _cache_file(name).read_bytes()
    except OSError:
        return None
    digest, payload = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
    if digest != _digest(name, payload):
        return None
    symbol, code = pickle.loads(payload)
    with global_compiler_lock:
        rtsys.initialize(cpu_target.target_context)  # the error path of a callback links to it
        library = cpu_target.target_context.codegen().unserialize_library(code)
        _libraries.append(library)
        return library.get_pointer_to_function(symbol)


def _store(name: str, payload: bytes) -> None:
    path = _cache_file(name)
    # Without a writable folder, each process compiles for itself.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, name)
            draft.write_bytes(_digest(name, payload) + payload)
            draft.replace(path)


def _digest(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(f"{_fingerprint()}/{name}".encode() + payload).digest()


def _cache_file(name: str) -> Path:
    return _cache_root() / _fingerprint() / name


def _cache_root() -> Path:
    if chosen := os.environ.get("DALIVISION_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dalivision")


@functools.cache
def _fingerprint() -> str:
    """Changes with anything that changes the machine code."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    processor = cpu_target.target_context.codegen().magic_tuple()
    toolchain = (sys.version_info[:2], numba.__version__, numba.config.BOUNDSCHECK, int(numba.config.OPT))
    return hashlib.sha256(repr((sources, processor, toolchain)).encode()).hexdigest()[:16]
