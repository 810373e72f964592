"""Resumes streams: iterable datasets that have `state_dict` and `load_state_dict`."""

import itertools
import logging
import pickle
import zlib
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from .._base import randomness

# What a worker needs to go on after a batch. All but "count" are pickled, and each may be missing.
#   random:         the global RNGs' states
#   start, dataset: the stream's state before the pass, and after the batch
#   count:          how many samples the pass has yielded
WorkerStates = dict[str, Any]


def is_stateful_stream(dataset: object) -> bool:
    """Returns whether `dataset` is iterable and has `state_dict` and `load_state_dict`."""
    is_stream = isinstance(dataset, data.IterableDataset)
    return is_stream and hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")


def _nested_streams(stream: Any) -> list[Any]:
    """Returns the stream, and those that it holds as attributes, directly or in a list, tuple or dict."""
    parts = [stream]
    for part in parts:
        for value in vars(part).values():
            items = (
                value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            )
            parts += [
                x for x in itertools.takewhile(is_stateful_stream, items) if id(x) not in map(id, parts)
            ]
    return parts


def shuffle_checksum(dataset: object) -> int | None:
    """Returns a checksum of the seeds of the dataset's Hugging Face shuffle buffers, or None without any."""
    parts = _nested_streams(dataset) if is_stateful_stream(dataset) else []
    steps, seeds = [getattr(part, "_ex_iterable", None) for part in parts], []
    for step in filter(None, steps):
        steps += [getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", ())]
        if type(step).__name__ == "BufferShuffledExamplesIterable":
            seeds.append(randomness.get_state(step.generator))
    return zlib.crc32(repr(seeds).encode()) if seeds else None


class ResumableStream(data.IterableDataset):
    """Wraps a stream, so that a loaded state moves the start of the next pass only, and loses no sample.

    Hugging Face's streams start every later pass from a loaded state, and have no method that undoes it. So
    after one pass, the attributes that loading set are reset, unless `state_dict()` reports them.
    Their state also leaves out a shuffle buffer's rows, so such a stream is replayed from its start.
    """

    def __init__(self, stream: Any) -> None:
        self.stream, self.is_replayed = stream, shuffle_checksum(stream) is not None
        self._start: WorkerStates = {}  # holds "start" if the stream is replayed
        self._count: int | None = 0  # the first release's states lack it
        self._is_restored = False
        self._changes: list[tuple[Any, str, object, object]] = []  # owner, attribute, old value, new value

    def __iter__(self) -> Iterator[Any]:
        is_restored, self._is_restored = self._is_restored, False
        if is_restored:
            return self._rest_of_pass()
        self._unload()
        self._count, self._start = 0, {"start": self.pickled_state()} if self.is_replayed else {}
        return iter(self.stream)

    def _rest_of_pass(self) -> Iterator[Any]:
        """Yields the samples after the restored position, and then undoes the loading."""
        changes, samples = self._changes, iter(self.stream)
        try:
            if self.is_replayed and self._count:
                message = "a shuffled stream cannot save its buffer, so its first %d samples are read again"
                logging.getLogger("dalivision").warning(message, self._count)
                with randomness.states_kept():
                    next(itertools.islice(samples, self._count, self._count), None)
            yield from samples
        finally:
            if changes is self._changes:  # an abandoned pass may be closed after the next state was loaded
                self._unload()

    def save_after(self, count: int) -> WorkerStates | str:
        """Counts a batch of `count` samples. Returns the stream's states, or why they cannot be saved."""
        self._count = None if self._count is None else self._count + count
        state = self.pickled_state()
        return state if isinstance(state, str) else {**self._start, "dataset": state, "count": self._count}

    def restore(self, states: WorkerStates) -> None:
        """Makes the next pass go on from `states`."""
        self._unload()
        self._start = {"start": states["start"]} if "start" in states else {}
        self._is_restored, self._count = "dataset" in states, states.get("count")
        if "start" in states:  # the stream may have reported the end of its previous pass
            self._load(states["start"])
            self._unload()
        if self._is_restored and not (self.is_replayed and self._count):
            self._load(states["dataset"])

    def _load(self, state: bytes) -> None:
        """Loads a pickled state into the stream, and records the attributes that this sets."""
        before = [(part, {**vars(type(part)), **vars(part)}) for part in _nested_streams(self.stream)]
        self.stream.load_state_dict(pickle.loads(state))
        self._changes = [
            (part, name, old.get(name), new)
            for part, old in before
            for name, new in vars(part).items()
            if isinstance(new, int | dict) and new is not old.get(name)
        ]

    def _unload(self) -> None:
        """Resets the attributes that `_load` set, except those that `state_dict()` reports."""
        for part, name, old, new in self._changes:
            if vars(part).get(name) is new:
                reported = self.pickled_state()
                vars(part)[name] = old
                if self.pickled_state() != reported:
                    vars(part)[name] = new
        self._changes = []

    def pickled_state(self) -> bytes | str:
        """Returns the stream's pickled `state_dict()`, or why that fails, as when it needs arguments."""
        try:
            return pickle.dumps(self.stream.state_dict())
        except Exception as error:
            return f"{type(self.stream).__name__}.state_dict() gave no state that can be saved: {error!r}"

    def epoch_owner(self) -> Any:
        """Returns the stream, or the first one inside it, that has `set_epoch` and `epoch`; or None."""
        parts = _nested_streams(self.stream)
        return next((part for part in parts if hasattr(part, "set_epoch") and hasattr(part, "epoch")), None)

    def compare_epochs(self, workers: dict[int, WorkerStates]) -> tuple[int, int] | None:
        """Returns the stream's epoch now and in these saved states, or None if either is unknown."""
        state = next((pickle.loads(each["dataset"]) for each in workers.values() if "dataset" in each), None)
        owner, saved = self.epoch_owner(), state.get("epoch") if isinstance(state, dict) else None
        return (owner.epoch, saved) if owner is not None and type(saved) is int else None
