"""Redirects functions of torchvision and PIL while lazy code runs.

A hook swaps a function's code, and rebinds no name. So it reaches every importer of the function, a user's
patch stays in place, and the function still pickles by its name. Threads outside lazy code run the real code.
"""

import collections
import contextvars
import itertools
import os
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]
Maker = Callable[[Function], Function]
# The session whose lazy code this thread is running.
current: contextvars.ContextVar[Any] = contextvars.ContextVar("lazy_session", default=None)

_SWAPPED = ("__code__", "__kwdefaults__", "__dict__")
_hooked: set[Function] = set()
# The arguments of `setattr` that install all hooks, and those that restore the originals.
_swaps: dict[bool, tuple[list[Any], list[str], list[Any]]] = {True: ([], [], []), False: ([], [], [])}
_users: dict[object, int] = {}  # each open session, and the thread that opened it
finders: list[Callable[[], None]] = []  # they add hooks for libraries that may be imported at any time


def hook(owner: Any, name: str) -> Callable[[Maker], Maker]:
    """Decorates `make(original) -> replacement`. In lazy code, the replacement runs for `owner.name`.

    A function that is missing from this release, or that a user has replaced, is left alone.
    """

    def register(make: Maker) -> Maker:
        function = getattr(owner, name, None)
        function = getattr(function, "__func__", function)
        library = getattr(owner, "__module__", None) or owner.__name__
        is_stock = type(function) is types.FunctionType and _package(
            function.__globals__["__name__"]
        ) == _package(library)
        if is_stock and function not in _hooked and len(function.__code__.co_freevars) < len(_DISPATCHERS):
            _add(function, make)
        return make

    return register


def unhooked(function: Any) -> Any:
    """Returns a function that runs this one's real code, whether or not its hook is installed."""
    return vars(function).get("_unhooked", function)


def acquire(user: object) -> None:
    """Installs the hooks, until each user has been released."""
    for find in finders:
        find()
    _users[user] = threading.get_ident()
    _update()


def release(user: object) -> None:
    """Restores the real functions if this is their last user. It may be called twice."""
    _users.pop(user, None)
    _update()


def _update() -> None:
    """Installs or removes all hooks in one C call, which neither Ctrl-C nor another thread can interrupt."""
    is_installed = None
    while is_installed is not (is_wanted := bool(_users)):
        is_installed = is_wanted
        if _state != [is_wanted]:
            functions, names, values = _swaps[is_wanted]
            swaps = map(setattr, functions, names, values)
            collections.deque(itertools.chain(swaps, map(_state.__setitem__, (0,), (is_wanted,))), 0)


_state: list[bool | None] = [False]  # whether they are installed


def _add(function: Any, make: Maker) -> None:
    real: Any = types.FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    real.__kwdefaults__, real.__qualname__ = function.__kwdefaults__, function.__qualname__
    real.__annotations__ = function.__annotations__
    vars(real).update(vars(function))
    targets = {
        "_real": real,
        "_hook": make(real),
        "_session": current.get,
        "_compiles": torch.compiler.is_compiling,
    }
    # `inspect` follows `__wrapped__`, and TorchScript asks `__prepare_scriptable__`.
    attributes = {
        **vars(function),
        "_unhooked": real,
        "__wrapped__": real,
        "__prepare_scriptable__": lambda: real,
    }
    code = _DISPATCHERS[len(function.__code__.co_freevars)].replace(co_name=function.__name__)
    for is_hook, values in (
        (False, [getattr(function, x) for x in _SWAPPED]),
        (True, (code, targets, attributes)),
    ):
        for column, items in zip(
            _swaps[is_hook], ([function] * len(_SWAPPED), _SWAPPED, values), strict=True
        ):
            column.extend(items)
    _hooked.add(function)
    if _state[0]:
        _state[0] = None


def _dispatchers() -> tuple[types.CodeType, ...]:
    """Returns the code of a hook for a function with no free variable, and with one, as `super()` needs."""
    cell = None

    def plain(*args: Any, _real: Any, _hook: Any, _session: Any, _compiles: Any, **kwargs: Any) -> Any:
        return (_real if _compiles() or _session() is None else _hook)(*args, **kwargs)

    def closure(*args: Any, _real: Any, _hook: Any, _session: Any, _compiles: Any, **kwargs: Any) -> Any:
        return (_real if _compiles() or _session() is None else _hook)(*args, **kwargs)
        return cell  # never reached: it only makes this a closure

    return plain.__code__, closure.__code__


_DISPATCHERS = _dispatchers()


def _package(module: str) -> str:
    return module.partition(".")[0]


def _release_other_threads() -> None:
    """In a forked child, the sessions of the parent's other threads will never end."""
    for user, thread in list(_users.items()):
        if thread != threading.get_ident():
            release(user)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_other_threads)
