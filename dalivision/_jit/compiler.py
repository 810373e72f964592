"""Compiles a kernel when it is first needed, unless the store has it."""

import ctypes
import functools
import gc
import logging
import pickle
import re
import threading
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from .._base.threads import shielded
from . import store

# Without Numba's runtime, arrays are plain views that cost no reference counting. NumPy's error
# model lets divisions vectorize.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_log = logging.getLogger("dalivision")
_lock = threading.RLock()
_libraries: list[tuple[str, object]] = []  # by their kernels' names. Addresses are valid only while they live


class _InlinedOnly(JITCodeLibrary):
    """A helper's code. Numba would vectorize it and make machine code of it, all in vain."""

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()  # what its callers get
        for module, linkage in (
            (self._shared_module, "linkonce_odr"),
            (self._final_module, "available_externally"),
        ):
            for function in module.functions:
                if not function.is_declaration:
                    function.linkage = linkage


class _HelperCompiler(Compiler):
    def __init__(self, typing: Any, target: Any, library: None, *rest: Any) -> None:
        super().__init__(typing, target, _InlinedOnly(target.codegen(), "helper"), *rest)


# LLVM 14 makes kernels half as fast from inlined-only helpers. 22 is the first that is known not to.
_HELPERS: Any = _HelperCompiler if llvmlite.binding.llvm_version_info >= (22,) else Compiler


class _UnaliasedCompiler(_HELPERS):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.flags.noalias = True


def helper(function: Callable[..., Any], compiler: type = _HELPERS) -> Any:
    """Marks a function that kernels call."""
    unwrapped = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(forceinline=True, pipeline_class=compiler, **unwrapped, **_OPTIONS)(function)


def outlined_helper(function: Callable[..., Any]) -> Any:
    """Marks a helper that is called too often to be inlined each time."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def unaliased_helper(function: Callable[..., Any]) -> Any:
    """Marks a helper that writes only to arrays which overlap no other of its arguments."""
    return helper(function, _UnaliasedCompiler)


def view_helper(function: Callable[..., Any]) -> Any:
    """Marks a helper that returns an array, which without Numba's runtime only an inlined one can."""
    return numba.njit(inline="always", **_OPTIONS)(function)


def compiled(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., int]]:
    """Turns `specialize(*variant)`, which returns a function, into one that returns its address."""

    def decorate(specialize: Callable[..., Any]) -> Callable[..., int]:
        @functools.cache
        @functools.wraps(specialize)
        def address(*variant: Any) -> int:
            name = name_of(specialize, *variant)

            def load_or_compile() -> int:
                with _lock:
                    if found := _load(name):
                        return found
                    with store.locked(name):
                        return _load(name) or _compile(name, specialize(*variant), signature)

            # An exception from a signal handler would be swallowed by Numba, or corrupt LLVM's memory.
            return shielded(load_or_compile)

        return address

    return decorate


def name_of(*kernel_and_variant: Any) -> str:
    return "-".join(getattr(x, "__name__", None) or getattr(x, "name", str(x)) for x in kernel_and_variant)


@functools.cache
def as_function(address_of: Callable[[], int]) -> Callable[..., int]:
    """A compiled function of four integers, for Python. An argument may also be bytes to point to.

    ctypes releases the GIL.
    """
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)(address_of())


def as_callback(function: Callable[..., Any], signature: Any) -> Any:
    return numba.cfunc(signature, **_OPTIONS)(function)


def _compile(name: str, function: Callable[..., Any], signature: Any) -> int:
    announce(name)
    function.__qualname__ = re.sub(r"\W", "_", name)  # so that kernels from different processes link together
    collects = gc.isenabled()
    gc.disable()  # Numba makes so many objects that collecting them takes a tenth of its time
    try:
        callback = as_callback(function, signature)
    finally:
        if collects:
            gc.enable()
    _libraries.append((name, callback))
    store.write(name, pickle.dumps((callback.native_name, callback._library.serialize_using_object_code())))
    return callback.address


def announce(name: str) -> None:
    _announce_once()
    _log.info("compiling the kernel %s", name)


@functools.cache
def _announce_once() -> None:
    _log.warning(
        "dalivision is compiling kernels, which takes some seconds and happens once. "
        "`dalivision compile` does it ahead of time."
    )


def _load(name: str) -> int | None:
    if (payload := store.read(name)) is None:
        return None
    symbol, code = pickle.loads(payload)
    with global_compiler_lock:
        rtsys.initialize(cpu_target.target_context)  # the error path of a callback links to it
        library = cpu_target.target_context.codegen().unserialize_library(code)
        _libraries.append((name, library))
        return library.get_pointer_to_function(symbol)
