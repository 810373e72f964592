"""Saves and restores all that decides a sampler's order: the global RNGs, and the sampler's own state.

Samplers have no common interface for their state, so it is found in their attributes: RNGs under any name,
integers such as an epoch, and lists of indices that they may shuffle in place.
"""

import contextlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.utils import data

from .._base import randomness

# One dict for each object of `sampler_chain`. Its keys are attribute paths, such as "generator".
SamplerStates = list[dict[str, Any]]
# The states of the global RNGs and of the samplers. Whatever is left out is not restored.
Snapshot = tuple[randomness.States | None, SamplerStates]
_MAX_ITEMS = 1000  # a longer list or dict is taken for data, and is not searched


class _Field(NamedTuple):
    """An attribute that holds part of a sampler's state."""

    owner: Any
    name: Any
    value: Any

    def current_value(self) -> Any:
        """Returns the attribute's value now. An item of a container is taken to be the same object."""
        is_item = isinstance(self.owner, list | tuple | dict) and type(self.value) is not int
        now = None if is_item else getattr(self.owner, self.name, None)
        return now if type(now) is type(self.value) else self.value


Fields = list[dict[str, _Field]]


def sampler_chain(loader: data.DataLoader) -> list[Any]:
    """Returns the loader, its batch sampler, that one's sampler, and so on."""
    chain, owner = [], cast(Any, loader)
    while owner is not None:
        chain.append(owner)
        inner = getattr(owner, "batch_sampler", None)
        owner = getattr(owner, "sampler", None) if inner is None else inner
    return chain


def is_custom(sampler: object) -> bool:
    """Returns whether `sampler` is an iterable of a class that is neither torch's nor Python's."""
    package = type(sampler).__module__.partition(".")[0]
    is_sampler = isinstance(sampler, Iterable) and not isinstance(sampler, data.Dataset | data.DataLoader)
    return is_sampler and package not in ("torch", "builtins", "numpy")


def find_fields(loader: data.DataLoader, with_indices: bool) -> Fields:
    """Returns the fields of each object of `sampler_chain`, by attribute path."""
    chain = sampler_chain(loader)
    seen = {id(loader.dataset), *map(id, chain)}
    return [dict(_fields_of(owner, "", seen, with_indices, is_custom(owner))) for owner in chain]


def _fields_of(
    owner: Any, prefix: str, seen: set[int], with_indices: bool, in_custom: bool
) -> Iterator[tuple[str, _Field]]:
    """Yields the paths and fields in `owner`, and in the containers, samplers and datasets that it holds."""
    is_helper = not isinstance(owner, Iterable | data.Dataset)  # it could lead anywhere, as to a trainer
    attributes = _attributes(owner)
    for name, value in (*attributes.items(), *_items(owner, with_indices and in_custom)):
        if type(value) is int:
            is_state = name in attributes and (in_custom or (name == "epoch" and not is_helper))
        else:
            is_state = randomness.is_rng(value) or (with_indices and in_custom and _is_index_list(value))
        if is_state:
            yield f"{prefix}{name}", _Field(owner, name, value)
        elif not (is_helper or id(value) in seen or _is_opaque(value)):
            seen.add(id(value))
            is_sampler = isinstance(value, data.Sampler) or "sampler" in str(name)
            is_inside = (
                in_custom if isinstance(value, list | tuple | dict) else is_sampler and is_custom(value)
            )
            yield from _fields_of(value, f"{prefix}{name}.", seen, with_indices, is_inside)


def _is_opaque(value: object) -> bool:
    """Returns whether `value` is not worth searching for a sampler's state."""
    leaves = int, float, str, bytes, type(None), np.ndarray, np.generic, torch.Tensor, data.DataLoader
    return isinstance(value, leaves) or callable(value)


def _items(owner: Any, with_indices: bool) -> Iterable[tuple[Any, Any]]:
    """Returns the keys and items of a list, tuple or dict that may hold state. Of anything else, none."""
    if not isinstance(owner, list | tuple | dict) or len(owner) > _MAX_ITEMS:
        return ()
    items = owner if isinstance(owner, dict) else dict(enumerate(owner))
    first = next(iter(items.values()), None)
    return items.items() if with_indices or not (_is_opaque(first) or _is_index_list(first)) else ()


def _attributes(owner: Any) -> dict[str, Any]:
    """Returns an object's attributes. Of a loader, only "epoch" and "generator"."""
    is_loader = isinstance(owner, data.DataLoader)
    declared = ["generator"] if hasattr(type(owner), "generator") else []  # as a property
    names = ["epoch", "generator"] if is_loader else [*getattr(type(owner), "__slots__", ()), *declared]
    own = {} if is_loader else getattr(owner, "__dict__", {})
    return {**own, **{name: getattr(owner, name, None) for name in names if name[:2] != "__"}}


def _is_index_list(value: Any) -> bool:
    """Returns whether `value` is a list, array or CPU tensor of integers."""
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.dtype in (torch.int32, torch.int64)
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "iu"
    return type(value) is list and bool(value) and isinstance(value[0], int | np.integer)


def _get(value: Any) -> Any:
    """Returns the state of a field's value, as plain values."""
    if type(value) is int:
        return value
    if randomness.is_rng(value):
        return randomness.get_state(value)
    try:
        return np.asarray(value).astype(np.int64).tobytes()
    except (TypeError, ValueError, OverflowError):  # only its first item was an index
        return b""


def _set(field: _Field, state: Any) -> None:
    """Restores a field. An index list is only ever reordered, so that a user's change to it is kept."""
    value = field.value
    if randomness.is_rng(value):
        randomness.set_state(value, state)
    elif (now := _get(value)) == state or type(now) is not type(state):
        return
    elif type(value) is int:
        setattr(field.owner, field.name, state)
    elif np.array_equal(
        np.sort(order := np.frombuffer(state, np.int64)), np.sort(np.frombuffer(now, np.int64))
    ):
        if type(value) is list:
            value[:] = order.tolist()
        else:
            np.asarray(value).flat[:] = order


def take(loader: data.DataLoader, with_indices: bool = True) -> Snapshot:
    """Returns a snapshot of the global RNGs and the loader's samplers. Index lists may be slow to copy."""
    return take_fields(find_fields(loader, with_indices))


def take_fields(fields: Fields) -> Snapshot:
    """Returns a snapshot of the global RNGs and of fields that were found earlier, as they are now."""
    states = [{path: _get(field.current_value()) for path, field in each.items()} for each in fields]
    return randomness.global_states(), states


def restore(loader: data.DataLoader, snapshot: Snapshot) -> None:
    """Restores the global RNGs and the loader's samplers from a snapshot."""
    if snapshot[0] is not None:
        randomness.set_global_states(snapshot[0])
    for fields, states in zip(find_fields(loader, True), snapshot[1], strict=False):
        for path in fields.keys() & states.keys():
            _set(fields[path], states[path])


@contextlib.contextmanager
def replaying(loader: data.DataLoader, start: Snapshot, keeps_all: bool = False) -> Iterator[None]:
    """Restores the RNGs and epochs that `start` holds when the block ends, since it only repeats old draws.

    The samplers' other fields are left as the replay set them, unless `keeps_all` is true.
    """
    states = [
        {
            path: _get(field.value)
            for path, field in fields.items()
            if path in then and (keeps_all or field.name == "epoch" or randomness.is_rng(field.value))
        }
        for fields, then in zip(find_fields(loader, keeps_all), start[1], strict=False)
    ]
    kept = start[0] and randomness.global_states(), states
    try:
        yield
    finally:
        restore(loader, kept)


def checksums(loader: data.DataLoader) -> list[dict[str, int]]:
    """Returns a checksum of each field of the loader's samplers."""
    states = take(loader)[1]
    return [
        {k: zlib.crc32(x if type(x) is bytes else repr(x).encode()) for k, x in y.items()} for y in states
    ]


def usable_part(loader: data.DataLoader, snapshot: Snapshot, alike: list[set[str]], is_own: bool) -> Snapshot:
    """Returns what the loader may restore from a snapshot that another loader has taken.

    `alike` has the paths whose values were the same when the two loaders were made. Any other integer is a
    setting, such as a batch size. Unless `is_own`, it is another rank's, and RNGs must be alike too.
    """

    def is_usable(field: _Field, state: Any, is_alike: bool) -> bool:
        if isinstance(field.value, torch.Generator):
            return is_own or randomness.has_seed_of(field.value, state)
        is_setting = type(field.value) is int and "seed" not in field.name
        return is_alike or field.name == "epoch" or (is_own and not is_setting)

    states = [
        {
            path: x
            for path, x in then.items()
            if path not in fields or is_usable(fields[path], x, path in paths)
        }
        for fields, then, paths in zip(find_fields(loader, True), snapshot[1], alike, strict=False)
    ]
    if snapshot[0] and not (
        is_own or randomness.has_seed_of(torch.default_generator, snapshot[0]["torch"][0])
    ):
        return None, states
    return snapshot[0], states
