"""Runs measurements in another process, so that a crash, a hang or a broken GPU costs only one of them."""

import contextlib
import multiprocessing
import os
import signal
import time

import torch


class Runner:
    """Calls functions in a worker, which is replaced when it fails. It stops trying after `seconds`."""

    def __init__(self, seconds, seconds_per_call):
        self.failures = []
        self._deadline, self._seconds_per_call = time.monotonic() + seconds, seconds_per_call
        self._worker = self._pipe = None

    def call(self, label, function, *arguments):
        """Returns `function(*arguments)`, or None after adding the label and the reason to `failures`."""
        timeout = min(self._deadline - time.monotonic(), self._seconds_per_call)
        result, problem = (
            self._try(function, arguments, timeout) if timeout > 0 else (None, "no time was left")
        )
        if problem:
            self.failures.append(f"{label}: {problem}")
        return result

    def close(self):
        """Ends the worker, and the processes that it has started."""
        if self._worker is not None:
            with contextlib.suppress(ProcessLookupError):  # it has no group of its own yet
                os.killpg(self._worker.pid, signal.SIGKILL)
            self._worker.kill()
            self._worker.join()
            self._worker = None

    def _try(self, function, arguments, timeout):
        if self._worker is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._worker = context.Process(target=_serve, args=(theirs,))
            self._worker.start()
            theirs.close()
        try:
            self._pipe.send((function, arguments))
            late = None, f"it was stopped after {timeout:.0f} s", False
            result, problem, is_usable = self._pipe.recv() if self._pipe.poll(timeout) else late
        except (EOFError, OSError):
            result, problem, is_usable = None, "its process crashed", False
        if not is_usable:
            self.close()
        return result, problem


def describe(error):
    """Returns the error as one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _serve(pipe):
    os.setpgid(0, 0)
    multiprocessing.set_start_method(
        None, force=True
    )  # loaders start their workers as they would in a script
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((function(*arguments), None, True))
        except (Exception, SystemExit) as error:
            pipe.send((None, describe(error), _is_gpu_usable()))


def _is_gpu_usable():
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
