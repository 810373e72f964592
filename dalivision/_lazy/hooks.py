"""Redirects functions of torchvision and PIL while lazy code runs.

A hook swaps a function's code, and rebinds no name. So it reaches every importer of the function, a user's
patch stays in place, and the function still pickles by its name. Threads outside lazy code run the real code.
"""

import collections
import contextvars
import functools
import inspect
import itertools
import operator
import os
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.compiler import is_compiling

Function = Callable[..., Any]
Maker = Callable[[Function], Function]
# The session whose lazy code this thread is running.
current: contextvars.ContextVar[Any] = contextvars.ContextVar("lazy_session", default=None)
finders: list[Callable[[], None]] = []  # they add hooks for libraries that may be imported at any time


class _Hook(NamedTuple):
    """One function's hook: a clone of the function that keeps its real code, and the code to swap in."""

    real: Any
    code: types.CodeType


_hooks: dict[Function, _Hook] = {}
_targets: dict[int, tuple[Function, Function]] = {}  # by the number in a hook's code: real, and replacement
_numbers = itertools.count()
_undo: list[tuple[Function, str, types.CodeType]] = []  # the calls of `setattr` that remove what is installed
_users: dict[object, int] = {}  # each open session, and the thread that opened it
_CODE = operator.attrgetter("__code__")


def hook(owner: Any, name: str) -> Callable[[Maker], Maker]:
    """Decorates `make(original) -> replacement`. In lazy code, the replacement runs for `owner.name`.

    It gets every argument, defaults included, and by position unless it is keyword-only. A function that is
    missing from this release, or that a user has replaced, is left alone.
    """

    def register(make: Maker) -> Maker:
        function: Any = getattr(owner, name, None)
        function = getattr(function, "__func__", function)
        library = _package(getattr(owner, "__module__", None) or owner.__name__)
        is_new = type(function) is types.FunctionType and function not in _hooks
        if is_new and _package(function.__globals__["__name__"]) == library:
            real, number = _clone(function), next(_numbers)
            _targets[number] = real, make(real)
            made = _Hook(real, _dispatching_code(real, number))
            _hooks.setdefault(function, made)  # another thread may have been first
        return make

    return register


def unhooked(function: Any) -> Any:
    """Returns a function that runs this one's real code, whether or not its hook is installed."""
    return _hooks[function].real if function in _hooks else function


def target_of(number: int) -> Function:
    """Returns what a hook is to call on this thread: the real function, or in lazy code its replacement."""
    real, replacement = _targets[number]
    return real if is_compiling() or current.get() is None else replacement


def acquire(user: object) -> None:
    """Installs the hooks on library functions, and keeps them until `user` and all others are released."""
    for find in finders:
        find()
    _users[user] = threading.get_ident()
    _update()


def release(user: object) -> None:
    """Restores the real functions if this is their last user. It may be called twice."""
    _users.pop(user, None)
    _update()


def _update() -> None:
    """Installs all hooks if they have a user, and else removes them.

    Each is done in one C call, which neither Ctrl-C nor another thread can interrupt.
    """
    is_wanted = None
    while is_wanted is not (is_wanted := bool(_users)):  # another thread may come or go meanwhile
        if not is_wanted:
            calls = itertools.starmap(setattr, _undo), map(list.clear, [_undo])
        elif len(_undo) < len(_hooks):
            functions, real_codes, installs, undos = _swaps(len(_hooks))
            # This leaves out each function that is hooked already, or whose code a user has replaced.
            is_due = list(map(operator.is_, map(_CODE, functions), real_codes))
            installs, undos = itertools.compress(installs, is_due), itertools.compress(undos, is_due)
            calls = itertools.starmap(setattr, installs), map(_undo.extend, [undos])
        else:
            continue
        collections.deque(itertools.chain(*calls), 0)


@functools.lru_cache(1)
def _swaps(count: int) -> list[Any]:
    """Returns the first `count` hooked functions, their real code, and the `setattr`s to hook and undo."""
    rows = [
        (function, real.__code__, (function, "__code__", code), (function, "__code__", real.__code__))
        for function, (real, code) in _hooks.copy().items()
    ]
    return list(zip(*rows[:count], strict=True))


def _clone(function: Any) -> Any:
    """Returns a new function with the same code, globals, defaults and closure."""
    clone = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    clone.__kwdefaults__, clone.__qualname__ = function.__kwdefaults__, function.__qualname__
    return clone


def _dispatching_code(real: Any, number: int) -> types.CodeType:
    """Returns code that can take the place of a function's, and passes its arguments to `target_of(number)`.

    It has the same parameters, since torch.compile caches those by function. It has the same file and line,
    so `inspect` and TorchScript find the real source. Its last constant is the real code, which the search
    for patches reads as it does a nested function's.
    """
    code, empty = real.__code__, inspect.Parameter.empty
    parameters = [x.replace(default=empty) for x in inspect.signature(real).parameters.values()]
    arguments = (f"{each}={each}" if each.kind is each.KEYWORD_ONLY else str(each) for each in parameters)
    cells = ", ".join(code.co_freevars)  # never read, but the function's closure has to fit
    source = (
        f"def outer({cells}):\n"
        f"    def inner{inspect.Signature(parameters)}: from {__name__} import target_of; "
        f"return target_of({number})({', '.join(arguments)}); [{cells}]"
    )
    made = compile(source, code.co_filename, "exec")
    for _ in ("outer", "inner"):
        made = next(each for each in made.co_consts if isinstance(each, types.CodeType))
    return made.replace(
        co_name=code.co_name, co_firstlineno=code.co_firstlineno, co_consts=(*made.co_consts, code)
    )


def _package(module: str) -> str:
    """Returns the top-level package of a module's name."""
    return module.partition(".")[0]


def _release_other_threads() -> None:
    """Releases, in a forked child, the sessions of the parent's other threads, which will never end."""
    for user, thread in list(_users.items()):
        if thread != threading.get_ident():
            release(user)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_other_threads)
