"""Runs functions in a process where the stand-in is installed. It cannot be taken out again."""

import functools
import importlib
import multiprocessing
import platform
import shutil
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool


def missing_tool():
    """Why the stand-in cannot run here, or None."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the CUDA stand-in needs Linux on x86-64"
    missing = [tool for tool in ("g++", "nm", "c++filt") if not shutil.which(tool)]
    return f"the CUDA stand-in needs {' and '.join(missing)}" if missing else None


def _install():
    import torch

    from tests.support.standin import torch_cuda

    torch.set_num_threads(1)
    torch_cuda.install()


@functools.cache
def _pool():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _install)


def _call(module, name, arguments):
    return getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def on_standin(function):
    """Makes a module's function run in that process. If it crashes there, the next gets a new one."""

    @functools.wraps(function)
    def remote(**arguments):
        try:
            return _pool().submit(_call, function.__module__, function.__name__, arguments).result()
        except BrokenProcessPool:
            _pool.cache_clear()
            raise

    return remote
