"""The fingerprint of a list of transforms: all that its plan depends on, so that an edit takes effect."""

import copy
import enum
import itertools
import math
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as module_hooks

from .._base.errors import NotPlannable
from .._base.options import Transform
from .._base.recent import Recent
from .._registry import patches
from .._registry.registry import RULES, identity_of, members, rule_of, translated_class
from .._trace.fallback import describe, untranslated

# How many single calls go without a plan. Tracing one takes as long as many calls do.
PAUSE = 32
_LARGEST_ATTRIBUTE = 1024
_MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module())) - {"_parameters", "_buffers"} | {"transforms"}
_CLASS_DATA = ("_transformed_types", "_AUGMENTATION_SPACE")
_WATCHED_DICTS = ("_forward_hooks", "_forward_pre_hooks", "_modules")
_ATOMS = (
    int,
    float,
    str,
    type(None),
    enum.Enum,
    torch.dtype,
    torch.device,
    np.generic,
    type,
    types.FunctionType,
)


class Fingerprint:
    """A list's attribute values, with a check for edits that is far quicker than reading them again."""

    def __init__(self, transforms: Sequence[Transform]) -> None:
        hooks = (module_hooks._global_forward_hooks, module_hooks._global_forward_pre_hooks)
        self._containers: list[Iterable[object]] = [each.values() for each in hooks]  # all are live views
        self._getters: list[Callable[[Any], object]] = []
        self._owners: list[object] = []
        self.values = frozenset([self._values_of(tuple(transforms))])  # a frozenset keeps its hash
        self._items, self._found = self._contents()

    def _contents(self) -> tuple[list[object], list[object]]:
        """Returns the current items of the watched containers, and the current values of the getters."""
        items = list(itertools.chain.from_iterable(self._containers))
        return items, list(map(patches.call, self._getters, self._owners))

    def is_current(self) -> bool:
        """Returns whether every attribute, member and method is still the object that it was."""
        try:
            items, found = self._contents()
        except (AttributeError, KeyError, RuntimeError):  # something has been deleted, or is being edited
            return False
        return (
            len(items) == len(self._items)
            and all(map(operator.is_, items, self._items))
            and found == self._found
        )

    def _watch(self, getter: Callable[[Any], object], owner: object) -> None:
        """Registers `getter(owner)` as a value whose change invalidates the fingerprint."""
        self._getters.append(getter)
        self._owners.append(owner)

    def _values_of(self, transforms: Iterable[Transform]) -> Hashable:
        """Returns the transforms' classes and attributes as a cache key, and watches them for edits."""
        self._containers.append(transforms)
        found: list[object] = []
        for transform in transforms:
            if not rule_of(transform):
                fallback = untranslated(transform)
                reason = fallback.reason.split("; ")[0]
                why = reason if fallback.is_foreign else f"it runs in torchvision ({reason})"
                raise NotPlannable(f"of {describe(transform)}: {why}")
            cls, own = type(transform), vars(transform)
            self._containers += (
                own.values(),
                *(own[name].values() for name in _WATCHED_DICTS if name in own),
            )
            self._watch(type, transform)
            self._watch_class(cls, identity_of(transform))
            attributes = own if cls in RULES else _with_class_data(transform)
            values = [
                (name, self._value_of(x)) for name, x in attributes.items() if name not in _MODULE_ATTRIBUTES
            ]
            operations = getattr(cls, "_AUGMENTATION_SPACE", {})
            self._containers.append(operations.values())
            found += (
                identity_of(transform),
                *values,
                *operations.items(),
                self._values_of(members(transform)),
            )
        return tuple(found)

    def _watch_class(self, cls: type, identity: object) -> None:
        """Watches a transform class's methods and data, so that a patch invalidates the fingerprint."""
        for getter, owner in patches.watched(identity):
            if getter not in self._getters:
                self._watch(getter, owner)
        if cls not in RULES and cls is not types.FunctionType:
            self._containers += (vars(base).values() for base in _added_bases(cls))
        if names := [name for name in _CLASS_DATA if hasattr(cls, name)]:
            self._watch(operator.attrgetter(*names), cls)

    def _value_of(self, value: Any) -> object:
        """Returns an attribute as a hashable value, with its type, since an op may take 2 and decline 2.0."""
        if isinstance(value, _ATOMS):
            return type(value), value
        if isinstance(value, list | tuple):
            self._containers += [value] * isinstance(value, list)
            return type(value), *map(self._value_of, value)
        if isinstance(value, dict):
            self._containers += (value.keys(), value.values())
            return dict, *map(self._value_of, value.items())
        is_array = isinstance(value, np.ndarray) or (
            isinstance(value, torch.Tensor) and not value.requires_grad
        )
        if is_array and math.prod(value.shape) <= _LARGEST_ATTRIBUTE:
            self._watch(_array_contents, value)
            return type(value), self._value_of(_array_contents(value))
        raise NotPlannable(f"a transform holds a {type(value).__name__}, which might change unnoticed")


class _Entry:
    """What is known of one list: its fingerprint, and how many single calls are to pass before a plan."""

    def __init__(self) -> None:
        self.fingerprint: Fingerprint | None = None
        self.pause = PAUSE


_entries: Recent[tuple[int, ...], _Entry] = Recent(128)  # by the transforms' ids


def _entry(transforms: Sequence[Transform]) -> _Entry:
    """Returns a transform list's cached fingerprint and call countdown, creating the entry on a miss."""
    ids = tuple(map(id, transforms))
    return _entries.get(ids) or _entries.keep(ids, _Entry())


def fingerprint_of(transforms: Sequence[Transform]) -> Hashable:
    """Returns a cache key of the transforms' classes and attributes. Raises `NotPlannable` for a fallback."""
    entry = _entry(transforms)
    if (fingerprint := entry.fingerprint) is None or not fingerprint.is_current():
        fingerprint = entry.fingerprint = Fingerprint(transforms)
    return fingerprint.values


def is_in_steady_use(transforms: Sequence[Transform]) -> bool:
    """Counts a one-sample call, and returns whether the list is called enough to be worth a cached trace."""
    entry = _entry(transforms)
    entry.pause -= 1
    return entry.pause < 0


def pause(transforms: Sequence[Transform]) -> None:
    """Resets the list's countdown, so that its next `PAUSE` one-sample calls use no cached trace."""
    _entry(transforms).pause = PAUSE


def frozen_copy(transform: Any) -> Any:
    """Returns a deep copy of a translated transform, so that later edits to the original do not affect it.

    `deepcopy` will not do: a subclass's `__reduce__` or `__getstate__` may rebuild it with other values.
    """
    if type(transform) is types.FunctionType:
        return transform
    held = {id(member): frozen_copy(member) for member in members(transform)}
    new = object.__new__(type(transform))
    vars(new).update(copy.deepcopy(_with_class_data(transform), held))
    return new


def _array_contents(array: Any) -> object:
    """Returns a tensor's or array's dtype, values and `requires_grad`, as a snapshot to compare."""
    return (
        str(array.dtype) if type(array) is np.ndarray else array.dtype,
        array.tolist(),
        getattr(array, "requires_grad", False),
    )


def _added_bases(cls: type) -> list[type]:
    """Returns the classes that a subclass adds to the MRO of its translated base, most basic first."""
    return [base for base in reversed(cls.__mro__) if base not in translated_class(cls).__mro__]


def _with_class_data(transform: Transform) -> dict[str, object]:
    """Returns a transform's attributes, with those that a subclass defines on its class."""
    added = _added_bases(type(transform))
    items = (item for base in added for item in vars(base).items() if not item[0].startswith("__"))
    return {name: value for name, value in items if not hasattr(value, "__get__")} | vars(transform)
