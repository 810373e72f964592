"""Takes samples apart and rebuilds them, without ever writing to the caller's containers.

torchvision's v2 looks only inside the containers that torch's pytree knows. With `deep`, the functions here
also look inside any other Mapping, Sequence or dataclass.
"""

import array
import collections
import contextlib
import copyreg
import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any, NamedTuple

import PIL.Image
import torch
from torch.utils import _pytree

_IMAGES = (torch.Tensor, PIL.Image.Image)
_NUMBERS = frozenset({int, float, bool})
_SCALARS = _NUMBERS | {str, bytes, type(None)}
_NOT_CONTAINERS = (
    str,
    bytes,
    bytearray,
    memoryview,
    array.array,
    range,
    collections.UserString,
    torch.Size,
    type,
)
_BUILTINS = (collections.OrderedDict, collections.defaultdict, dict, list, tuple)
Items = tuple[Any, Sequence[Any]]  # a container's keys, if it has any, and its values


class Structure(NamedTuple):
    """A container without its leaves. The structure of a leaf is None.

    Attributes:
        kind, keys: the container's type, and its keys or field names.
        children: the structure of each item, or their count if all are leaves.
        prototype: the container itself, unless it is a plain tuple, list or dict.
    """

    kind: type
    keys: Any
    children: "tuple[Structure | None, ...] | int"
    prototype: Any = None


def flatten(value: object, deep: bool = False) -> tuple[list[Any], Structure | None]:
    """Returns the leaves of a value, in order, and the structure that `unflatten` puts them back into."""
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves, deep, None, ())


def flatten_around(value: object, is_wanted: Callable[[Any], bool]) -> tuple[list[Any], Structure | None]:
    """Like a deep `flatten`, but a container that holds no wanted leaf stays whole. No number is wanted."""
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves, True, is_wanted, ())


def leaves_of(value: object, deep: bool = False) -> list[Any]:
    """Returns the leaves of a value, in order."""
    return flatten(value, deep)[0]


def unflatten(leaves: Sequence[object], structure: Structure | None) -> Any:
    """Returns new containers of this structure that hold these leaves."""
    if structure is None:
        return leaves[0]
    if structure.kind is tuple and type(structure.children) is int:
        return tuple(leaves)
    return _unflatten(iter(leaves), structure)


def is_same_structure(first: Structure | None, second: Structure | None) -> bool:
    """Returns whether two structures have the same types, keys and lengths throughout."""
    if first is None or second is None:
        return first is second
    if isinstance(first.children, int) or isinstance(second.children, int):
        return type(first.children) is type(second.children) and first[:3] == second[:3]
    is_alike = first[:2] == second[:2] and len(first.children) == len(second.children)
    return is_alike and all(map(is_same_structure, first.children, second.children))


def is_builtin(structure: Structure | None) -> bool:
    """Returns whether all its containers are named tuples, or Python's own dicts, lists and tuples."""
    if structure is None:
        return True
    kind, _, children, _ = structure
    is_own = kind in _BUILTINS or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    return is_own and (isinstance(children, int) or all(map(is_builtin, children)))


def map_leaves(change: Callable[[Any], Any], value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Returns the value with `change` applied to each leaf at any depth, other than numbers and strings.

    Only containers in which something changes are copied. `copies` maps their ids to `(container, copy)`, and
    a container that it lists already is replaced without being searched.
    """
    if type(value) in _SCALARS:
        return value
    if (items := _items_of(value, True)) is None:
        return change(value)
    copies, (keys, values) = {} if copies is None else copies, items
    if id(value) not in copies:
        if _SCALARS.issuperset(map(type, values)):
            return value
        copies[id(value)] = value, value  # in case it holds itself
        changed = [map_leaves(change, item, copies) for item in values]
        if any(map(operator.is_not, changed, values)):
            copies[id(value)] = value, _rebuilt(value, keys, changed)
    return copies[id(value)][1]


def copy_containers(value: Any) -> Any:
    """Returns the value's own leaves in new containers, at every depth."""
    items = _items_of(value, True)
    return value if items is None else _rebuilt(value, items[0], list(map(copy_containers, items[1])))


def item_of(sample: Any, key: Hashable, name: str = "key") -> Any:
    """Returns the item at a mapping's key, a sequence's index or a field's name. Errors cite `name`."""
    if isinstance(sample, Mapping):
        if key not in sample:
            raise KeyError(f"{name}={key!r} is not among the sample's keys, {list(sample)}")
        return sample[key]
    index, (_, values) = _locate(sample, key, name)
    return values[index]


def with_item(sample: Any, key: Hashable, item: object) -> Any:
    """Returns a copy of the sample that has `item` at the key."""
    if type(sample) is dict:
        return {**sample, key: item}
    index, (keys, values) = _locate(sample, key, "key")
    values = list(values)
    values[index] = item
    return _rebuilt(sample, keys, values)


def call_on_plain_containers(function: Callable[[Any], Any], value: Any) -> Any:
    """Calls `function` on the value as plain dicts and lists, and gives its result the value's types."""

    def plain(item: Any) -> Any:
        if (items := _items_of(item, True)) is None:
            return item
        keys, values = items[0], list(map(plain, items[1]))
        if _items_of(item, False):
            return _rebuilt(item, keys, values)
        return values if keys is None else dict(zip(keys, values, strict=True))

    def retyped(item: Any, result: Any) -> Any:
        old, new = _items_of(item, True), _items_of(result, True)
        if old is None or new is None or old[0] != new[0] or len(old[1]) != len(new[1]):
            return result
        return _rebuilt(item, old[0], list(map(retyped, old[1], new[1])))

    return retyped(value, function(plain(value)))


def contents_of(container: Any) -> dict[Any, Any]:
    """Returns a snapshot of a container's items, by key, index or field name."""
    keys, values = _items_of(container, True) or (None, ())
    return dict(enumerate(values) if keys is None else zip(keys, values, strict=True))


def write_back(copy: Any, before: dict[Any, Any], original: Any, restore: Callable[[Any], Any]) -> None:
    """Repeats on `original` the writes that user code has made to its copy, whose contents were `before`.

    Each item that is written goes through `restore`.
    """
    after = contents_of(copy)
    changed = {key: item for key, item in after.items() if before.get(key, before) is not item}
    if isinstance(original, MutableSequence):
        if changed or len(after) != len(before):
            items = list(map(restore, after.values()))
            original.clear()
            original.extend(items)
    elif isinstance(original, MutableMapping):
        for key in before.keys() - after.keys():
            del original[key]
        for key, item in changed.items():
            original[key] = restore(item)
    else:
        added = {name: x for name, x in getattr(copy, "__dict__", {}).items() if not hasattr(original, name)}
        for name, item in (changed | added).items():
            object.__setattr__(original, name, restore(item))


def _items_of(value: Any, deep: bool) -> Items | None:
    """Returns a container's keys and values, or None for a leaf."""
    kind = type(value)
    if kind is tuple or kind is list:
        return None, value
    if kind is dict:
        return tuple(value), tuple(value.values())
    if isinstance(value, _IMAGES) or kind in _SCALARS:
        return None
    is_known = kind in _pytree.SUPPORTED_NODES or (isinstance(value, tuple) and hasattr(kind, "_fields"))
    if not is_known and (not deep or isinstance(value, _NOT_CONTAINERS)):
        return None
    if isinstance(value, Mapping):
        return tuple(value), tuple(value.values())
    if isinstance(value, Sequence):
        return None, tuple(value)
    if hasattr(kind, "__dataclass_fields__"):
        names = tuple(field.name for field in dataclasses.fields(value) if hasattr(value, field.name))
        return names, [getattr(value, name) for name in names]
    return (None, _pytree.SUPPORTED_NODES[kind].flatten_fn(value)[0]) if is_known else None


def _locate(sample: Any, key: Hashable, name: str) -> tuple[int, Items]:
    """Returns the position of a key among a container's items, and those items."""
    keys, values = items = _items_of(sample, True) or ((), ())
    if key in (names := keys or getattr(sample, "_fields", ())):
        return names.index(key), items
    if keys is not None or not isinstance(key, int):
        raise TypeError(f"{name}={key!r} names no item of a sample that is a {type(sample).__name__}")
    if not -len(values) <= key < len(values):
        raise IndexError(f"{name}={key} is outside a sample of {len(values)} items")
    return key, items


def _flatten(
    value: Any,
    leaves: list[Any],
    deep: bool,
    is_wanted: Callable[[Any], bool] | None,
    parents: tuple[int, ...],
) -> Structure | None:
    """Appends a value's leaves to `leaves`, and returns its structure. `parents` guards against cycles."""
    start, items = len(leaves), _items_of(value, deep)
    if items is not None and id(value) not in parents:
        keys, values = items
        children: Any = len(values)
        if not _SCALARS.issuperset(map(type, values)):
            parents = (*parents, id(value))
            nested = tuple([_flatten(item, leaves, deep, is_wanted, parents) for item in values])
            children = nested if any(nested) else children
        elif is_wanted is None or not _NUMBERS.issuperset(map(type, values)):
            leaves += values
        if is_wanted is None or any(map(is_wanted, leaves[start:])):
            return Structure(type(value), keys, children, None if type(value) in _BUILTINS[2:] else value)
    leaves[start:] = (value,)
    return None


def _unflatten(leaves: Iterator[Any], structure: Structure) -> Any:
    kind, keys, children, prototype = structure
    if isinstance(children, int):
        values = [next(leaves) for _ in range(children)]
    else:
        values = [next(leaves) if child is None else _unflatten(leaves, child) for child in children]
    if prototype is not None:
        return _rebuilt(prototype, keys, values)
    return dict(zip(keys, values, strict=True)) if kind is dict else kind(values)


def _rebuilt(old: Any, keys: Any, values: Sequence[Any]) -> Any:
    """Returns a new container like `old` that holds these values.

    A subclass's constructor and `__setitem__` are avoided: one may take other arguments, and the other may
    write to memory that a shallow copy shares with `old`.
    """
    kind = type(old)
    plain: Any = list(values) if keys is None else dict(zip(keys, values, strict=True))
    if kind in (dict, list, tuple) or hasattr(kind, "n_fields"):  # the latter are C's named tuples
        return kind(plain)
    if kind in _pytree.SUPPORTED_NODES and not isinstance(old, Mapping) and keys is None:
        node = _pytree.SUPPORTED_NODES[kind]
        return node.unflatten_fn(plain, node.flatten_fn(old)[1])
    if isinstance(old, tuple) and not kind.__dictoffset__:
        return tuple.__new__(kind, plain)
    previous, attributes = contents_of(old), _attributes_of(old)
    # Dataclasses, and dicts with attribute access, hold items as attributes.
    for name in attributes.keys() & previous.keys():
        if attributes[name] is previous[name]:
            attributes[name] = plain[name]
    if base := next((base for base in _BUILTINS if isinstance(old, base)), None):
        return _with_attributes(_new_builtin(old, base, plain), attributes, old)
    if not isinstance(old, Mapping | Sequence):
        return _with_attributes(object.__new__(kind), attributes, old)
    for name, inner in attributes.items():  # a wrapper, such as UserDict
        if previous and inner is not old and _is_same(contents_of(inner), previous):
            attributes[name] = _rebuilt(inner, keys, values)
    for build in (lambda: _with_attributes(object.__new__(kind), attributes, old), lambda: kind(plain)):
        with contextlib.suppress(Exception):
            if _is_same(contents_of(new := build()), contents_of(plain)):
                return new
    return plain  # as `default_collate` does for a type that it cannot construct


def _is_same(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    """Returns whether two dicts hold the same objects under the same keys."""
    return first.keys() == second.keys() and all(item is second[key] for key, item in first.items())


def _new_builtin(old: Any, base: Any, items: Any) -> Any:
    """Returns an instance of a builtin container's subclass, filled without running the subclass's code."""
    if base is tuple:
        return tuple.__new__(type(old), items)
    new = base.__new__(type(old))
    if base is list:
        list.extend(new, items)
        return new
    for key, item in items.items():
        base.__setitem__(new, key, item)
    if base is collections.defaultdict:
        object.__setattr__(new, "default_factory", old.default_factory)
    return new


def _attributes_of(value: object) -> dict[str, Any]:
    """Returns an object's instance attributes and slots, without going through its `__getattr__`."""
    attributes: dict[str, Any] = {}
    for name in ("__dict__", *copyreg._slotnames(type(value))):  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):
            found = object.__getattribute__(value, name)
            attributes.update(found if name == "__dict__" else {name: found})
    return attributes


def _with_attributes(new: Any, attributes: dict[str, Any], old: Any) -> Any:
    """Sets the attributes on `new`, and returns it. If `old` is its own `__dict__`, so is `new`."""
    if attributes and type(old).__dictoffset__ and object.__getattribute__(old, "__dict__") is old:
        object.__setattr__(new, "__dict__", new)
        return new
    for name, value in attributes.items():
        object.__setattr__(new, name, value)
    return new
