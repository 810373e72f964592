"""Work on other threads. An executor will not do: it refuses work once the main thread has ended."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from .forks import no_fork

Item = TypeVar("Item")
Result = TypeVar("Result")


class Task(Generic[Result]):
    """Calls a function on a thread of its own. Where that never happens, as after a fork, `result` does."""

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
        """Waits for it. It can be asked once."""
        if self._thread is not None:
            self._thread.join()
        if not self._outcome:
            return self._function()
        if self._outcome[0][1] is not None:
            raise self._outcome.pop()[1]  # type: ignore[misc]
        return self._outcome.pop()[0]


def map_on_threads(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """`list(map(function, items))`, with the caller as one of the threads.

    No fork happens meanwhile. So `function` must not ask for `no_fork`, as a kernel's first use does.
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

    Handlers run on the main thread alone, so from there the call moves to another. No fork happens
    meanwhile, so `function` must not ask for `no_fork`.
    """
    with no_fork():
        return (
            on_a_new_thread(function) if threading.current_thread() is threading.main_thread() else function()
        )


def on_a_new_thread(function: Callable[[], Result]) -> Result:
    """It waits for the call even if it is interrupted. If no thread can start, it makes the call itself."""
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
    with contextlib.suppress(RuntimeError):  # there are too many, or Python is shutting down
        thread = threading.Thread(target=work, name="dalivision")
        thread.start()
        return thread
    return None
