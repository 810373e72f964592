"""`dalivision compile`: builds every kernel ahead of time, so that no later call has to."""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

from .._backends.cpu.compiled import callbacks, interpreter
from .._backends.cpu.compiled.instructions import IMPLEMENTATIONS
from .._backends.cuda import compiling
from .._backends.cuda.compiled import needs
from .._backends.program.compiled import lowering
from .._base import cuda, machine
from .._io.compiled import jpeg, reading
from .._ir.steps import VARIANTS
from .._jit import compiler, processor, store
from .._random import samplers
from .._random.compiled import draws, iou, tapes
from .progress import show


def every_kernel() -> list[tuple[Callable[..., int], tuple[Any, ...]]]:
    """Returns every CPU kernel, as the function that compiles it and the arguments of its variant."""
    others = [
        interpreter.interpreter,
        interpreter.strip_runner,
        callbacks.operator_setup,
        callbacks.operator_run,
        needs.measure,
    ]
    others += [
        jpeg.jpeg_headers,
        reading.file_reader,
        reading.file_collector,
        reading.row_reader,
        tapes.tape_runner,
        lowering.lowerer,
    ]
    functions = [each.function for each in vars(samplers).values() if isinstance(each, samplers.Sampler)]
    return [
        *((IMPLEMENTATIONS[kernel][0], variant) for kernel, variant in reversed(VARIANTS)),
        *((each, ()) for each in others),
        *((draws.sampler, (function,)) for function in (*functions, iou.iou_window.function)),
    ]


def run(level: str | None, gpus: Sequence[str] | None) -> int:
    """Builds for a CPU feature level and these GPUs, by default the machine's. Returns the exit status."""
    level, known = level or processor.levels()[0], processor.every_level()
    if level not in known:
        print(f"dalivision compile: the levels are {', '.join(known)}, and not {level!r}", file=sys.stderr)
        return 2
    are_named, gpus = gpus is not None, cuda.architectures() if gpus is None else gpus
    try:
        unknown = [gpu for gpu in gpus if compiling.target_for(gpu) is None]
    except (RuntimeError, ImportError) as error:
        print(f"dalivision compile: {error}", file=sys.stderr)
        return 1
    if unknown:
        targets = ", ".join(compiling.architectures())
        print(f"dalivision compile: the GPUs are {targets}, and not {min(unknown)!r}", file=sys.stderr)
        if are_named:
            return 2
        gpus = [gpu for gpu in gpus if gpu not in unknown]  # DALI's operators will be used there
    if processor.description()[1:] != (level, ""):  # Numba chooses its target when it is imported
        target = {"NUMBA_CPU_NAME": level, "NUMBA_CPU_FEATURES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
        options = [f"--level={level}", *(f"--gpu={gpu}" for gpu in gpus)]
        os.execve(
            sys.executable, [sys.executable, "-m", "dalivision", "compile", *options], os.environ | target
        )
    try:
        store.writable_folder()
    except OSError as error:
        return _fail(error)
    kernels = every_kernel()
    if not all(map(store.read, _build_all([*gpus, *range(len(kernels))]))):
        return _fail(OSError("some are missing afterwards, perhaps because its disk is full"))
    for_gpus = f", and those for {' and '.join(gpus)}," if gpus else ""
    print(f"{len(kernels)} kernels for {level}{for_gpus} are in {str(store.root())!r}.")
    return 0


def _fail(error: OSError) -> int:
    print(f"dalivision {store.problem_with(error)}", file=sys.stderr)
    return 1


def _build_all(tasks: Sequence[int | str]) -> list[str]:
    """Runs `_build` on each task in a process pool, and returns the names of their entries in the store."""
    names, count, context = [], len(tasks), multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(min(machine.cores(), count), context, _start_worker)
    try:
        for done, future in enumerate(as_completed([pool.submit(_build, task) for task in tasks]), 1):
            names.append(future.result())
            show(f"[{done}/{count}] {names[-1]}", is_milestone=done % max(count // 10, 1) == 0)
    finally:
        show("")
        pool.shutdown(cancel_futures=True)
    return names


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends them, once their kernels are done
    logging.getLogger("dalivision").disabled = True


def _build(task: int | str) -> str:
    """Compiles for a GPU architecture, or the kernel at an index of `every_kernel`. Returns its name."""
    if isinstance(task, str):
        compiling.cubin(task)
        return compiling.entry_name(task)
    kernel, variant = every_kernel()[task]
    kernel(*variant)
    return compiler.name_of(kernel, *variant)
