"""Keeps a fork from happening while another thread is inside DALI, the compiler or an operator of torch.

A child inherits the mutexes of those libraries but not the threads that would release them. torch holds
one during each draw, and one during an operator's first use. Users' callables stay outside `no_fork`, since
they may fork, or wait for a thread that does.
"""

import os
import threading
import weakref

_registry_lock = threading.RLock()
_thread_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_local = threading.local()
_held: list[threading.RLock] = []
_forked = False


def no_fork() -> threading.RLock:
    """Returns a context that blocks other threads' forks. Any number of threads may be inside theirs."""
    lock = getattr(_local, "lock", None)
    if lock is None:
        lock = threading.RLock()
        with _registry_lock:
            _thread_locks.add(lock)
        _local.lock = lock
    return lock


def is_forked_child() -> bool:
    """Returns whether this process was forked after dalivision was imported."""
    return _forked


def _wait_for_all_threads() -> None:
    """Waits until no other thread is inside `no_fork`, and keeps them all out."""
    _registry_lock.acquire()
    _held.append(_registry_lock)
    for lock in list(_thread_locks):
        lock.acquire()
        _held.append(lock)


def _release_all_threads() -> None:
    """Lets other threads enter `no_fork` again."""
    while _held:
        lock = _held.pop()
        lock.release()
        if lock is _registry_lock:
            break  # from here on, _held is the next forking thread's


def _start_child() -> None:
    global _forked
    _forked = True
    _release_all_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_all_threads, after_in_parent=_release_all_threads, after_in_child=_start_child
    )
