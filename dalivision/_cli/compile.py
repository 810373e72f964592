"""`dalivision compile`: builds every kernel for a feature level, so that no later call has to."""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

from .._backends.cpu.native import callbacks, interpreter
from .._backends.cpu.native.instructions import IMPLEMENTATIONS
from .._base import machine
from .._io.native import jpeg, reading
from .._ir.steps import VARIANTS
from .._jit import compiler, processor, store
from .._translate import compiled_draws, samplers
from .progress import show


def every_kernel() -> list[tuple[Callable[..., int], tuple[Any, ...]]]:
    """All that is ever compiled: a function that returns its address, and what that is specialized for."""
    others = [interpreter.interpreter, callbacks.operator_setup, callbacks.operator_run]
    others += [jpeg.jpeg_headers, reading.file_reader, reading.file_collector, compiled_draws.draw_loop]
    functions = [each.function for each in vars(samplers).values() if isinstance(each, samplers.Sampler)]
    return [
        *((IMPLEMENTATIONS[kernel][0], variant) for kernel, variant in reversed(VARIANTS)),
        *((each, ()) for each in others),
        *((compiled_draws.sampler, (function,)) for function in functions),
    ]


def run(level: str | None) -> int:
    level, known = level or processor.levels()[0], processor.every_level()
    if level not in known:
        print(f"dalivision compile: the levels are {', '.join(known)}, and not {level!r}", file=sys.stderr)
        return 2
    if processor.description()[1:] != (level, ""):  # Numba chooses its target when it is imported
        target = {"NUMBA_CPU_NAME": level, "NUMBA_CPU_FEATURES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
        os.execve(
            sys.executable,
            [sys.executable, "-m", "dalivision", "compile", "--level", level],
            os.environ | target,
        )
    try:
        store.writable_folder()
    except OSError as error:
        return _fail(error)
    kernels = every_kernel()
    _build_all(len(kernels))
    if not all(store.read(compiler.name_of(kernel, *variant)) for kernel, variant in kernels):
        return _fail(OSError("some are missing afterwards, perhaps because its disk is full"))
    print(f"{len(kernels)} kernels for {level} are in {str(store.root())!r}.")
    return 0


def _fail(error: OSError) -> int:
    print(f"dalivision {store.problem_with(error)}", file=sys.stderr)
    return 1


def _build_all(count: int) -> None:
    pool = ProcessPoolExecutor(
        min(machine.cores(), count), multiprocessing.get_context("fork"), _start_worker
    )
    try:
        for done, future in enumerate(
            as_completed([pool.submit(_build, number) for number in range(count)]), 1
        ):
            show(f"[{done}/{count}] {future.result()}", is_milestone=done % max(count // 10, 1) == 0)
    finally:
        show("")
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends them, once their kernels are done
    logging.getLogger("dalivision").disabled = True


def _build(number: int) -> str:
    kernel, variant = every_kernel()[number]
    kernel(*variant)
    return compiler.name_of(kernel, *variant)
