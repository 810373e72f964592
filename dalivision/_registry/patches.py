"""Detects whether calling a transform would run any code other than its library's own.

Each library class's call graph is walked once, and later calls only compare what it reached with a snapshot.
Users' subclasses are checked afresh at each call, so no cache keeps them alive.
"""

import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules import module as module_hooks

from .._base.versions import KERNEL_REGISTRY
from .call_graph import ENTRY_POINTS as ENTRY_POINTS
from .call_graph import CallGraph, is_code

_PARAMETER_METHODS = ("get_params", "make_params")
_LOOKUP_METHODS = ("__getattr__", "__getattribute__")
call = getattr(operator, "call", lambda function, value: function(value))  # Python 3.10 lacks it


class _Snapshot:
    """The code that a library's class or function can reach, as it was when its call graph was walked."""

    def __init__(self, root: Any) -> None:
        graph = CallGraph(root)
        self.patch = next(iter(graph.patches), None)
        self.methods = frozenset({*graph.reached[root], "_compiled_call_impl"})
        self._attributes = frozenset({*graph.attributes, *_LOOKUP_METHODS})
        self._bases = frozenset(getattr(root, "__mro__", ()))
        reached = {owner: names for owner, names in graph.reached.items() if names}
        self._owners = [owner if isinstance(owner, type) else vars(owner) for owner in reached]
        self._getters: list[Any] = [
            (operator.attrgetter if isinstance(owner, type) else operator.itemgetter)(*names)
            for owner, names in reached.items()
        ]
        self._values = list(map(call, self._getters, self._owners))
        for functional in graph.functionals:
            self._owners.append(KERNEL_REGISTRY)
            self._getters.append(operator.itemgetter(functional))
            self._values.append(dict(KERNEL_REGISTRY[functional]))  # a copy, to compare the live dict with

    def is_current(self, _: object = None) -> bool:
        """Returns whether none of the recorded methods, functions and kernels has been replaced since."""
        try:
            return list(map(call, self._getters, self._owners)) == self._values
        except (AttributeError, KeyError):  # something has been deleted
            return False

    def overrides_in(self, subclass: type) -> dict[str, type]:
        """Returns the methods and properties of a subclass that a call reaches, and the class of each."""
        overrides = {}
        for base in subclass.__mro__:
            if base not in self._bases:
                for name in self._attributes.intersection(vars(base)):
                    is_visible = next(each for each in subclass.__mro__ if name in vars(each)) is base
                    if name in _LOOKUP_METHODS or (
                        is_visible and (name in self.methods or is_code(vars(base)[name]))
                    ):
                        overrides[name] = base
        return overrides


_snapshots: dict[object, _Snapshot] = {}  # by a library's class or function


def patch_of(transform: object, translated: type) -> str | None:
    """Returns how a call of `transform` differs from the stock `translated`, or None if it does not.

    `translated` is the library's class that it is an instance of, or `FunctionType` for a library's function.
    A subclass's own `get_params` or `make_params` is no patch: see `overrides_parameters`.
    """
    cls, attributes = type(transform), transform.__dict__
    if attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks"):
        return "it has a hook"
    has_global_hooks = module_hooks._global_forward_hooks or module_hooks._global_forward_pre_hooks
    if has_global_hooks and isinstance(transform, torch.nn.Module):
        return "a global hook is registered for all modules"
    root = transform if cls is types.FunctionType else translated
    snapshot = _snapshots.get(root)
    if snapshot is None or not snapshot.is_current():
        snapshot = _snapshots[root] = _Snapshot(root)
    if not snapshot.methods.isdisjoint(attributes):
        return f"it has a replaced method, {min(snapshot.methods & attributes.keys())}"
    patch = snapshot.patch
    overrides = cls is not translated and snapshot.overrides_in(cls)
    if overrides and (names := overrides.keys() - _PARAMETER_METHODS):
        patch = f"{overrides[min(names)].__name__}.{min(names)}"
    return patch and f"it has a replaced method or function, {patch}"


def overrides_parameters(subclass: type, translated: type) -> bool:
    """Returns whether a subclass has its own `get_params` or `make_params`. Call `patch_of` first."""
    names = _snapshots[translated].methods.intersection(_PARAMETER_METHODS)
    return any(getattr(subclass, name) is not getattr(translated, name) for name in names)


def watched(identity: Any) -> Iterator[tuple[Callable[[Any], object], object]]:
    """Yields `(getter, argument)` pairs that detect later monkeypatching of a transform's class or function.

    The last verdict of `patch_of` holds while each `getter(argument)` keeps its value.
    """
    for root in getattr(identity, "__mro__", [identity]):
        if snapshot := _snapshots.get(root):
            yield snapshot.is_current, None
            if root is not identity:
                yield functools.partial(snapshot.overrides_in), identity  # a getter for this class alone
            return
