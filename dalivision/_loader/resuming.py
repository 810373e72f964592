"""Builds and loads a loader's `state_dict`, and decides whether an epoch can go on from it."""

import itertools
import pickle
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils import data

from .._base.randomness import States
from . import samplers, snapshots
from .fetching import Position
from .skipping import Tally
from .snapshots import Snapshot
from .streams import is_stateful_stream, shuffle_checksum

FORMAT = 1  # keys that were added since its first release are read with a default


class Progress(NamedTuple):
    """How far the consumer has come in an epoch."""

    position: Position
    ahead: States | None = None  # the global RNGs' states before the next batch was prefetched, if it was
    tally: Tally = Tally()
    received: int = 0  # it is below the position's count if a whole batch was skipped or failed
    is_over: bool = False
    is_cut_short: bool = False  # it is over because Lightning's limit was reached
    rewind: Snapshot | None = None  # taken at the start of a `next` that has not delivered its batch


def save(loader: data.DataLoader, progress: Progress | None, rewind: Snapshot | None) -> dict[str, Any]:
    """Returns the state of the samplers and the epoch. `rewind` is from before an interrupted call."""
    state: dict[str, Any] = {"format": FORMAT, "rank": _rank(), "rewind": rewind and rewind[0], "epoch": None}
    state["samplers"] = (rewind and rewind[1]) or snapshots.take(loader)[1]
    if progress is None:
        return state
    if not progress.is_over and (problem := find_obstacle(loader, progress.position)):
        warnings.warn(f"this state cannot be resumed in mid-epoch: {problem}", stacklevel=3)
    position = _map_worker_states(progress.position, pickle.loads)
    epoch = {
        "position": {**position, "digest": samplers.as_digest(position["digest"])},
        "ahead": progress.ahead,
        "received": progress.received,
        "is_over": progress.is_over,
        "is_cut_short": progress.is_cut_short,
        "tally": tuple(progress.tally),
        "layout": _layout(loader),
        "num_workers": loader.num_workers,
        "rank": _rank(),
    }
    return {**state, "epoch": epoch}


def load(
    loader: data.DataLoader, state: Mapping[str, Any], origins: list[dict[str, int]], length: int | None
) -> tuple[Progress | None, Snapshot | None]:
    """Restores the samplers. Returns the progress to go on from, and the snapshot to rewind to, if any.

    Args:
        origins: the checksums of the samplers' fields when the loader was made.
        length: Lightning's epoch length, if it is the caller. It loads unasked, so nothing may stop its run.
    """
    if not isinstance(state, Mapping) or not {"format", "samplers", "skipped", "epoch"} <= state.keys():
        raise ValueError("this is not a state that a dalivision.DataLoader's state_dict() has returned")
    if state["format"] != FORMAT:
        raise ValueError(f"the state has format {state['format']!r}, so it needs a newer dalivision")
    # A framework may give the first rank's state to all.
    is_own = (state["epoch"] or state).get("rank", 0) == _rank()
    pairs = itertools.zip_longest(origins, state.get("origins", []), fillvalue=dict[str, int]())
    alike = [{path for path, _ in ours.items() & theirs.items()} for ours, theirs in pairs]

    def usable(snapshot: Snapshot) -> Snapshot:
        return snapshots.usable_part(loader, snapshot, alike, is_own)

    progress = state["epoch"] and _load_epoch(loader, state["epoch"], is_own, length, usable)
    rewind, sampler_states = usable((state.get("rewind"), state["samplers"]))
    snapshots.restore(loader, (None, sampler_states))
    return progress, (rewind, []) if rewind else None


def _load_epoch(
    loader: data.DataLoader,
    epoch: Mapping[str, Any],
    is_own: bool,
    length: int | None,
    usable: Callable[[Snapshot], Snapshot],
) -> Progress | None:
    """Returns the saved progress, or None if the next epoch starts afresh."""
    position, is_over = _map_worker_states(epoch["position"], pickle.dumps), epoch["is_over"]
    received, is_cut_short = epoch.get("received", position["batches"]), epoch.get("is_cut_short", False)
    if length is not None and not is_over:
        is_over = position["batches"] == epoch["layout"]["batches"]
        is_cut_short = not is_over and received >= length
        is_over |= is_cut_short
    problem = find_obstacle(loader, position) or _find_difference(epoch["layout"], _layout(loader))
    if problem and not is_over:
        if length is None:
            raise ValueError(f"the loader cannot resume in mid-epoch: {problem}")
        warnings.warn(f"the loader starts its epoch over: {problem}", stacklevel=4)
    if problem:
        return None
    position["starts"] = list(map(usable, position["starts"]))
    position["replay"] = "strict" if length is None else "lenient"
    if is_over and is_own and length is None and "first" in position and _may_hide_state(loader):
        samplers.replay_finished_epoch(loader, position)
        position["replay"] = "done"
    is_stream = is_stateful_stream(loader.dataset)
    if is_over and not (loader.persistent_workers or (is_stream and not loader.num_workers)):
        return None  # nothing outlasts the epoch
    if not is_own and is_stream and length is None:
        raise ValueError("the state of an iterable dataset is another rank's; save one for each rank")
    if not is_own:
        position.pop("seed", None)
    if (then := epoch["num_workers"]) != loader.num_workers and getattr(loader, "lazy", False):
        warnings.warn(
            f"the state was saved with num_workers={then}, so the same samples will get other random draws",
            stacklevel=4,
        )
    if not is_own or then != loader.num_workers:
        workers = position["workers"].items()
        position["workers"] = {n: {k: x for k, x in each.items() if k != "random"} for n, each in workers}
    if not is_own or is_over:
        position["digest"] = None
    tally = Tally(*epoch.get("tally", [position["batches"] * (loader.batch_size or 1)]))
    return Progress(position, usable((epoch["ahead"], []))[0], tally, received, is_over, is_cut_short)


def _may_hide_state(loader: data.DataLoader) -> bool:
    """Returns whether the loader has a custom sampler, and no sampler with its own `load_state_dict`."""
    chain = snapshots.sampler_chain(loader)[1:]
    return any(map(snapshots.is_custom, chain)) and not any(hasattr(x, "load_state_dict") for x in chain)


def _map_worker_states(position: Position, convert: Callable[[Any], Any]) -> Position:
    """Returns a copy of `position` with its workers' states pickled or unpickled by `convert`."""
    pairs = position["workers"].items()
    workers = {n: {k: x if k == "count" else convert(x) for k, x in each.items()} for n, each in pairs}
    return {**position, "workers": workers}


def find_obstacle(loader: data.DataLoader, position: Position) -> str | None:
    """Returns why this loader cannot resume in mid-epoch, or None if it can."""
    if isinstance(loader.dataset, data.IterableDataset) and not is_stateful_stream(loader.dataset):
        return f"{type(loader.dataset).__name__} is iterable, and has no state_dict() and load_state_dict()"
    if loader.num_workers and not loader.in_order:
        return "with in_order=False, its batches come in no fixed order"
    return position.get("problem")


def _layout(loader: data.DataLoader) -> dict[str, int | None]:
    """Returns the settings that must be the same for an epoch to be resumed."""
    workers = loader.num_workers * isinstance(loader.dataset, data.IterableDataset)
    try:
        batches = len(loader)
    except (TypeError, NotImplementedError):
        batches = None
    shuffle = shuffle_checksum(loader.dataset)
    return {"batches": batches, "batch_size": loader.batch_size, "workers": workers, "shuffle": shuffle}


def _find_difference(then: dict[str, object], now: dict[str, Any]) -> str | None:
    """Returns a message about the first setting that differs between two layouts, or None."""
    name = next((name for name in then if then[name] != now[name]), None)
    if name == "shuffle":
        return "its stream is shuffled in another order than before. Give shuffle() the same seed in each run"
    cause = ". Has the dataset or `batch_size` changed?" * (name == "batches")
    return name and f"it had {name}={then[name]}, and now has {now[name]}{cause}"


def _rank() -> int:
    """Returns this process's distributed rank, or 0."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if is_distributed else 0
