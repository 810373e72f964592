"""Runs work on other threads. An executor will not do: it refuses work once the main thread has ended."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from .forks import no_fork

Item = TypeVar("Item")
Result = TypeVar("Result")


class Task(Generic[Result]):
    """Calls a function on a new thread. If that thread never runs, as after a fork, `result` calls it."""

    def __init__(self, function: Callable[[], Result]) -> None:
        self._function = function
        self._outcome: list[tuple[Any, BaseException | None]] = []
        self._thread = _started(self._run)

    def _run(self) -> None:
        with no_fork():
            try:
                self._outcome.append((self._function(), None))
            except BaseException as error:
                self._outcome.append((None, error))

    def result(self) -> Result:
        """Waits for the function, and returns its result or raises its exception. Call this only once."""
        if self._thread is not None:
            self._thread.join()
        if not self._outcome:
            return self._function()
        if self._outcome[0][1] is not None:
            raise self._outcome.pop()[1]  # type: ignore[misc]
        return self._outcome.pop()[0]


def map_on_threads(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """Returns `list(map(function, items))`, computed on up to `threads` threads, including the caller's.

    Forks are blocked meanwhile, so `function` must not enter `no_fork`, as compiling a kernel does.
    """
    if min(threads, len(items)) <= 1:
        with no_fork():
            return list(map(function, items))
    results: list[Any] = [None] * len(items)
    errors: dict[int, Exception] = {}
    indices = iter(range(len(items)))

    def work() -> None:
        try:
            for index in indices:
                results[index] = function(items[index])
        except Exception as error:
            errors[index] = error
        finally:
            for _ in indices:  # whatever ended this thread's work ends that of the others
                pass

    with no_fork():
        helpers = [_started(work) for _ in range(min(threads, len(items)) - 1)]
        try:
            work()
        finally:
            for helper in filter(None, helpers):
                helper.join()
    if errors:
        results.clear()
        raise errors.pop(min(errors))
    return results


def shielded(function: Callable[[], Result]) -> Result:
    """Calls `function` where no signal handler can interrupt it. A handler's exception is raised afterwards.

    Handlers run only on the main thread, so a call from there moves to another. Forks are blocked
    meanwhile, so `function` must not enter `no_fork`.
    """
    with no_fork():
        return (
            on_a_new_thread(function) if threading.current_thread() is threading.main_thread() else function()
        )


def on_a_new_thread(function: Callable[[], Result]) -> Result:
    """Calls `function` on a new thread, or on this one if none can start, and returns its result.

    After Ctrl-C it still waits for the call to end.
    """
    outcome: Future[Result] = Future()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    if not _started(work):
        return function()
    try:
        return outcome.result()
    finally:
        outcome.exception()  # this waits too


def _started(work: Callable[[], None]) -> threading.Thread | None:
    """Starts a thread that runs `work` and returns it, or returns None if no thread can start."""
    with contextlib.suppress(RuntimeError):  # there are too many, or Python is shutting down
        thread = threading.Thread(target=work, name="dalivision")
        thread.start()
        return thread
    return None
