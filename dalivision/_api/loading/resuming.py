"""A loader's saved state: what it holds, and when an epoch can go on from it."""

import dataclasses
import pickle
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import data

from ..._base.randomness import States
from .fetching import Position, has_state, sampler_states

FORMAT = 1
State = dict[str, Any]


@dataclasses.dataclass
class Progress:
    """How far the consumer has come in the latest epoch."""

    position: Position
    ahead: States | None = None  # the generators' states before the next batch was drawn, if it has been
    is_over: bool = False
    is_loaded: bool = False  # it comes from a saved state, and no epoch has taken it up yet


def saved(loader: data.DataLoader, progress: Progress | None, skipped: list[str]) -> State:
    state = {"format": FORMAT, "samplers": sampler_states(loader), "skipped": list(skipped), "epoch": None}
    if progress is not None:
        if not progress.is_over and (problem := obstacle(loader)):
            warnings.warn(f"this state cannot be resumed in mid-epoch: {problem}", stacklevel=3)
        workers = {number: pickle.loads(each) for number, each in progress.position["workers"].items()}
        state["epoch"] = {
            "position": {**progress.position, "workers": workers},
            "ahead": progress.ahead,
            "is_over": progress.is_over,
            "layout": _layout(loader),
            "num_workers": loader.num_workers,
            "rank": _rank(),
        }
    return state


def loaded(loader: data.DataLoader, state: Mapping[str, Any]) -> Progress | None:
    """Where the next epoch is to start from, if not afresh."""
    if not isinstance(state, Mapping) or not {"format", "samplers", "skipped", "epoch"} <= state.keys():
        raise ValueError("this is not a state that a dalivision.DataLoader's state_dict() has returned")
    if state["format"] != FORMAT:
        raise ValueError(f"the state has format {state['format']!r}, so it needs a newer dalivision")
    if (epoch := state["epoch"]) is None:
        return None
    position, is_lightning = dict(epoch["position"]), _is_called_by_lightning()
    # Lightning counts an epoch's batches, and never asks for the one after the last.
    is_over = epoch["is_over"] or (is_lightning and position["batches"] == epoch["layout"]["batches"])
    problem = obstacle(loader) or _difference(epoch["layout"], _layout(loader))
    if problem and not (is_over or is_lightning):
        raise ValueError(f"the loader cannot resume in mid-epoch: {problem}")
    if problem and not is_over:
        warnings.warn(f"the loader starts its epoch over: {problem}", stacklevel=3)
    if problem or (is_over and not (loader.persistent_workers or has_state(loader.dataset))):
        return None
    is_own = epoch["rank"] == _rank()  # a framework may give the first rank's state to all
    if not is_own and has_state(loader.dataset) and not is_lightning:
        raise ValueError("the state of an iterable data set is another rank's; save one for each rank")
    has_workers = has_state(loader.dataset) or (is_own and epoch["num_workers"] == loader.num_workers)
    position["workers"] = {n: pickle.dumps(each) for n, each in position["workers"].items() if has_workers}
    if not is_own or is_over:
        position["digest"] = None
    return Progress(position, epoch["ahead"], is_over, is_loaded=True)


def obstacle(loader: data.DataLoader) -> str | None:
    """Why this loader cannot go on from the middle of an epoch."""
    if isinstance(loader.dataset, data.IterableDataset) and not has_state(loader.dataset):
        return f"{type(loader.dataset).__name__} is iterable, and has no state_dict() and load_state_dict()"
    if loader.num_workers and not loader.in_order:
        return "with in_order=False, its batches come in no fixed order"
    return None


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


def _is_called_by_lightning() -> bool:
    """It saves and loads the state of any loader that has one, unasked. That must not stop a run."""
    frame: Any = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").endswith(".utilities.combined_loader"):
        frame = frame.f_back
    return frame is not None
