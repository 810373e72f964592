"""`dalivision compile`: builds every kernel for a feature level, so that no later call has to."""

import logging
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed

from .._backends.cpu.native import draws, jit, processor, store
from .._backends.cpu.variants import Variant, every_variant
from .._base import machine
from .._translate import samplers
from .progress import show


def every_kernel() -> list[Variant]:
    functions = [each.function for each in vars(samplers).values() if isinstance(each, samplers.Sampler)]
    return [*every_variant(), *map(draws.sampler_variant, functions)]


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
    if not all(store.read(jit.name_of(kernel, *variant)) for kernel, variant in kernels):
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
    return jit.name_of(kernel, *variant)
