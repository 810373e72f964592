"""A loader's saved state: what it holds, and when an epoch can go on from it."""

import pickle
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils import data

from .._base.randomness import States
from . import frameworks, samplers
from .fetching import Position
from .skipping import Tally
from .streams import ResumableStream, has_state

FORMAT = 1  # keys that were added since its first release are read with a default
State = dict[str, Any]


class Progress(NamedTuple):
    """How far the consumer has come in an epoch."""

    position: Position
    ahead: States | None = None  # the generators' states before the next batch was drawn, if it has been
    tally: Tally = Tally()
    received: int = 0  # it is below the position's count if a whole batch was skipped
    is_over: bool = False
    is_cut_short: bool = False  # it is over because Lightning's limit was reached


def saved(loader: data.DataLoader, progress: Progress | None, skipped: list[str]) -> State:
    state = {"format": FORMAT, "samplers": samplers.sampler_states(loader), "skipped": list(skipped)}
    if progress is None:
        return {**state, "rank": _rank(), "epoch": None}
    if not progress.is_over and (problem := obstacle(loader, progress.position)):
        warnings.warn(f"this state cannot be resumed in mid-epoch: {problem}", stacklevel=3)
    position = _with_states(progress.position, pickle.loads)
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


def load(loader: data.DataLoader, state: Mapping[str, Any]) -> Progress | None:
    """Restores the samplers, and returns where the next epoch is to start from, if not afresh."""
    if not isinstance(state, Mapping) or not {"format", "samplers", "skipped", "epoch"} <= state.keys():
        raise ValueError("this is not a state that a dalivision.DataLoader's state_dict() has returned")
    if state["format"] != FORMAT:
        raise ValueError(f"the state has format {state['format']!r}, so it needs a newer dalivision")
    # A framework may give the first rank's state to all.
    is_own = (state["epoch"] or state).get("rank", 0) == _rank()
    progress = state["epoch"] and _progress(loader, state["epoch"], is_own)
    snapshot = None, state["samplers"]
    samplers.restore(loader, snapshot if is_own else samplers.shared_part(loader, snapshot))
    return progress


def _progress(loader: data.DataLoader, epoch: Mapping[str, Any], is_own: bool) -> Progress | None:
    position, ahead, is_over = _with_states(epoch["position"], pickle.dumps), epoch["ahead"], epoch["is_over"]
    received, is_cut_short = epoch.get("received", position["batches"]), epoch.get("is_cut_short", False)
    # Lightning loads unasked, so nothing here may stop its run.
    length = frameworks.lightning_epoch_length(loader)
    if length is not None and not is_over:
        is_over = position["batches"] == epoch["layout"]["batches"]
        is_cut_short = not is_over and received >= length
        is_over |= is_cut_short
    problem = obstacle(loader, position) or _difference(epoch["layout"], _layout(loader))
    if problem and not is_over:
        if length is None:
            raise ValueError(f"the loader cannot resume in mid-epoch: {problem}")
        warnings.warn(f"the loader starts its epoch over: {problem}", stacklevel=4)
    is_stream = has_state(loader.dataset)
    outlasts_epoch = loader.persistent_workers or (is_stream and not loader.num_workers)
    if problem or (is_over and not outlasts_epoch):
        return None
    if not is_own and is_stream and length is None:
        raise ValueError("the state of an iterable data set is another rank's; save one for each rank")
    if not is_own:
        position["starts"] = [samplers.shared_part(loader, each) for each in position["starts"]]
        ahead = samplers.shared_part(loader, (ahead, []))[0]
        del position["seed"]
    if not is_own or epoch["num_workers"] != loader.num_workers:
        workers = position["workers"].items()
        position["workers"] = {n: {k: x for k, x in each.items() if k != "random"} for n, each in workers}
    if not is_own or is_over:
        position["digest"] = None
    tally = Tally(*epoch.get("tally", [position["batches"] * (loader.batch_size or 1)]))
    return Progress(position, ahead, tally, received, is_over, is_cut_short)


def _with_states(position: Position, convert: Callable[[Any], Any]) -> Position:
    pairs = position["workers"].items()
    workers = {n: {k: x if k == "count" else convert(x) for k, x in each.items()} for n, each in pairs}
    return {**position, "workers": workers}


def stream_epochs(stream: ResumableStream | None, position: Position) -> tuple[int, int] | None:
    """The stream's epoch now and at that position, if it has `set_epoch` and its states name their epoch."""
    owner = stream and stream.epoch_owner()
    states = (pickle.loads(each["dataset"]) for each in position["workers"].values() if "dataset" in each)
    state = next(states, None)
    is_known = owner is not None and isinstance(state, Mapping) and type(state.get("epoch")) is int
    return (owner.epoch, state["epoch"]) if is_known else None  # type: ignore[union-attr, index]


def obstacle(loader: data.DataLoader, position: Position) -> str | None:
    """Why this loader cannot go on from the middle of an epoch."""
    if isinstance(loader.dataset, data.IterableDataset) and not has_state(loader.dataset):
        return f"{type(loader.dataset).__name__} is iterable, and has no state_dict() and load_state_dict()"
    if loader.num_workers and not loader.in_order:
        return "with in_order=False, its batches come in no fixed order"
    return position.get("problem")


def _layout(loader: data.DataLoader) -> dict[str, int | None]:
    is_stream = isinstance(loader.dataset, data.IterableDataset)
    try:
        batches = len(loader)
    except (TypeError, NotImplementedError):
        batches = None
    return {"batches": batches, "batch_size": loader.batch_size, "workers": loader.num_workers * is_stream}


def _difference(then: dict[str, object], now: dict[str, Any]) -> str | None:
    changed = [f"{name}={then[name]}, and now has {now[name]}" for name in now if then[name] != now[name]]
    return f"it had {changed[0]}" if changed else None


def _rank() -> int:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if is_distributed else 0
