"""Finds out whether calling a transform would run any code other than its library's own.

A class is examined by following the names that its `__call__` and `forward` use, through its methods and
into torchvision's functionals. So a patch is found even if it was made before dalivision was imported, and
one that no call reaches, such as a `__repr__`, does no harm. Later calls only compare what was found.
"""

import dis
import operator
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as module_hooks

ENTRY_POINTS = ("__call__", "_call_impl", "forward")
_DRAWS, _LOOKUPS = ("get_params", "make_params"), ("__getattr__", "__getattribute__")
_IMPORTED = sys.stdlib_module_names | {"torch"}
call = getattr(operator, "call", lambda function, value: function(value))  # Python 3.10 lacks it


class _Findings(NamedTuple):
    patch: str | None  # the name of something that has been replaced
    methods: frozenset[str]  # an instance attribute of one of these names would replace code too
    # For the class and for the globals of each module: a getter of all that is used, and what it gave.
    getters: list[Callable[[Any], object]]
    owners: list[object]
    values: list[object]
    has_own_draws: bool


_findings: dict[type, _Findings] = {}


def patch_of(transform: object, translated: type) -> str | None:
    """How a call would differ from what the class `translated` does as its library ships it, if at all."""
    cls, attributes = type(transform), transform.__dict__
    if attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks"):
        return "it has a hook"
    has_global_hooks = module_hooks._global_forward_hooks or module_hooks._global_forward_pre_hooks
    if has_global_hooks and isinstance(transform, torch.nn.Module):
        return "a global hook is registered for all modules"
    try:
        patch, methods, getters, owners, values, _ = _findings[cls]
        still_holds = list(map(call, getters, owners)) == values
    except (KeyError, AttributeError):  # it is new, or something has been deleted
        still_holds = False
    if not still_holds:
        patch, methods, *_ = _findings[cls] = _Examination(cls, translated).findings()
    if not methods.isdisjoint(attributes):
        return f"it has a replaced method, {min(methods & attributes.keys())}"
    return patch and f"it has a replaced method or function, {patch}"


def has_own_draws(cls: type) -> bool:
    """Whether a subclass overrides the method that draws. `patch_of` must just have been asked about it."""
    return _findings[cls].has_own_draws


def watched(cls: type) -> Iterator[tuple[Callable[[Any], object], object]]:
    """Getters and their arguments. What `patch_of` found of the class holds as long as those do."""
    if findings := _findings.get(cls):
        yield from zip(findings.getters, findings.owners, strict=True)


class _Examination:
    def __init__(self, cls: type, translated: type) -> None:
        self._class, self._patches = cls, list[str]()
        self._libraries = {_package(base.__module__) for base in translated.__mro__[:-1]} | {"torchvision"}
        self._names: dict[Any, set[str]] = defaultdict(set)  # those that are used, of each class and module
        self._added = [base for base in cls.__mro__ if base not in translated.__mro__]
        self._has_own_draws = False
        self._patches += (
            f"{base.__name__}.{name}" for base in self._added for name in _LOOKUPS if name in vars(base)
        )
        for name in ENTRY_POINTS:
            self._visit_method(name)

    def findings(self) -> _Findings:
        methods = self._names.pop(self._class)
        used = {module: names for module, names in self._names.items() if names}
        getters: list[Any] = [operator.attrgetter(*methods), *starmap(operator.itemgetter, used.values())]
        owners = [self._class, *map(vars, used)]
        patch, values = next(iter(self._patches), None), list(map(call, getters, owners))
        return _Findings(
            patch, frozenset({*methods, "_compiled_call_impl"}), getters, owners, values, self._has_own_draws
        )

    def _visit_method(self, name: str) -> None:
        if name in self._names[self._class]:
            return
        bases = [base for base in self._class.__mro__[:-1] if name in vars(base)]
        # A name such as `to` or `type` is that of a tensor's method, not the module's.
        if not bases or (bases[0] is torch.nn.Module and name not in ENTRY_POINTS):
            return
        base, value = bases[0], vars(bases[0])[name]
        if not (callable(value) or hasattr(value, "__get__")):
            return  # translators read plain data just as the class does
        self._names[self._class].add(name)
        function = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        is_in_place = getattr(function, "__qualname__", None) == f"{base.__qualname__}.{name}"
        if base in self._added:
            if name in _DRAWS and not _looks_at_types(function):
                self._has_own_draws = True
            else:
                self._patches.append(f"{base.__name__}.{name}")
        elif _home(function) in self._libraries and (is_in_place or base is torch.nn.Module):
            self._visit_code(function)
        else:
            self._patches.append(f"{base.__name__}.{name}")

    def _visit_code(self, function: Any) -> None:
        if _home(function) in ("torch", "dalivision") or function.__module__ == "torchvision.utils":
            return
        names, own = set[str](), sys.modules.get(function.__module__)
        for name, is_global in names_in(function.__code__):
            names.add(name)
            if is_global and self._is_library_module(own):
                self._visit_function(own, name)
        imported = list(filter(self._is_library_module, map(function.__globals__.get, names)))
        for name in sorted(names):
            self._visit_method(name)
            for module in imported:
                self._visit_function(module, name)

    def _is_library_module(self, value: object) -> bool:
        return isinstance(value, types.ModuleType) and _package(value.__name__) in self._libraries - {"torch"}

    def _visit_function(self, module: Any, name: str) -> None:
        value = vars(module).get(name)
        if not callable(value) or isinstance(value, type) or name[0].isupper() or name in self._names[module]:
            return
        self._names[module].add(name)
        home, has_its_name = _home(value), name[0] == "_" or getattr(value, "__name__", None) == name
        if home in self._libraries - {"torch"} and has_its_name:
            self._visit_code(value)
        elif not _is_import(value, name):
            self._patches.append(f"{module.__name__}.{name}")


def _looks_at_types(function: Any) -> bool:
    """Own draws are given lazy images even without the option, so their code must not be able to tell."""
    names = names_in(function.__code__) if hasattr(function, "__code__") else [("type", True)]
    return not {("type", True), ("__class__", False)}.isdisjoint(names)


def _is_import(value: object, name: str) -> bool:
    """Whether it is a function of torch's or of Python's, under its own name or as in `torch_pad`."""
    is_foreign = isinstance(value, types.BuiltinFunctionType) or _home(value) in _IMPORTED
    return is_foreign and name.endswith(getattr(value, "__name__", ""))


def _home(function: object) -> str | None:
    """The package whose code a function is. `functools.wraps` copies `__module__`, but not the globals."""
    if type(function) is not types.FunctionType:
        return None
    return _package(function.__globals__.get("__name__", "builtins"))


def _package(module: str) -> str:
    return module.partition(".")[0]


def names_in(code: types.CodeType) -> Iterator[tuple[str, bool]]:
    """Each name of an attribute or a global that the code uses, and whether it is the latter."""
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            yield instruction.argval, instruction.opname == "LOAD_GLOBAL"
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)
