"""Fetches through torch's own loader, and keeps the position from which an epoch can be resumed.

A position is a dict of plain values. To resume, the sampler is run again from the generators' states at
the epoch's start, and each worker gets back the states that it sent along with its last batch.
"""

import dataclasses
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import data
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from .._base import randomness
from .samplers import RecordingSampler
from .streams import ResumableStream

Position = dict[str, Any]
# A worker's states: "random" for its generators, and "dataset" and "count" for its stream after a batch.
# Without workers, "start" is the stream's state before the first batch. All but "count" are pickled.
WorkerStates = dict[str, Any]


@dataclasses.dataclass
class _Sender:
    """The `collate_fn` of torch's loader. It returns the batch, the worker's number, and its states.

    The states are a str if the stream cannot give its own. They are None for the short batch that ends a
    stream, whose state may then be that of the next epoch.
    """

    collate: Callable[[Any], Any]
    stream: ResumableStream | None
    batch_size: int | None

    def __call__(self, samples: Any) -> tuple[Any, int, WorkerStates | str | None]:
        worker, batch, stream = data.get_worker_info(), self.collate(samples), self.stream
        number = worker.id if worker else 0
        states: WorkerStates = {"random": pickle.dumps(randomness.global_states())} if worker else {}
        if stream is not None:
            if isinstance(state := stream.pickled_state(), str):
                return batch, number, state
            if self.batch_size and len(samples) < self.batch_size:
                return batch, number, None
            if stream.count is not None:
                stream.count += self.batch_size or 1
            states["dataset"], states["count"] = state, stream.count
        return batch, number, states


@dataclasses.dataclass
class _Starter:
    """The `worker_init_fn` of torch's loader."""

    dataset: Any
    start: Callable[[int], None] | None
    stream: ResumableStream | None
    states: dict[int, WorkerStates]

    def __call__(self, worker: int) -> None:
        # The user's code must find its own data set there, and no wrapper of ours.
        object.__setattr__(data.get_worker_info(), "dataset", self.dataset)
        if self.start is not None:
            self.start(worker)
        _restore(self.stream, self.states.get(worker, {}))


def _restore(stream: Any, states: WorkerStates) -> None:
    if "start" in states:  # the stream may have reported the end of its previous pass
        stream.load(pickle.loads(states["start"]), 0)
        stream.unload()
    if "dataset" in states:
        stream.load(pickle.loads(states["dataset"]), states.get("count"))
    if "random" in states:
        randomness.set_global_states(pickle.loads(states["random"]))


class _Workers(_MultiProcessingDataLoaderIter):
    """Can take the seed of the workers that it replaces, and start with the one whose turn it was."""

    def __init__(self, loader: data.DataLoader, seed: int | None = None, turn: int = 0) -> None:
        self._seed, self._turn = seed, turn % loader.num_workers
        super().__init__(loader)

    def _try_put_index(self) -> None:
        for _ in range(self._turn):
            next(self._worker_queue_idx_cycle)
        self._turn = 0
        super()._try_put_index()

    def _process_data(self, *args: Any) -> Any:
        self.is_waiting = False  # a worker has sent a batch, or that batch's error
        return super()._process_data(*args)

    def are_alive(self) -> bool:
        return all(worker.is_alive() for worker in self._workers)

    def _keep_seed(self, drawn: int) -> None:
        self._seed = drawn if self._seed is None else self._seed

    _base_seed = property(lambda self: self._seed, _keep_seed)


def _copy_of(loader: data.DataLoader, **changes: object) -> data.DataLoader:
    """Torch's own loader, with these settings. It does not refer to ours, which can then be freed."""
    copy = data.DataLoader.__new__(data.DataLoader)
    vars(copy).update(vars(loader), _iterator=None, _fetcher=None, _progress=None, **changes)
    return copy


def start_after(position: Position) -> Position:
    """Where the next epoch starts: workers that persist go on drawing, while their streams start over."""
    workers = {n: {"random": each["random"]} for n, each in position["workers"].items() if "random" in each}
    fresh: Position = {"batches": 0, "digest": None, "turn": 0, "repeats": [], "problem": None}
    return {**position, **fresh, "workers": workers}


class Fetcher(Iterator[Any]):
    """Yields an epoch's batches. `dataset` may wrap the loader's own. `collate` runs where they are fetched.

    `position` is a new dict after each batch, so that whoever holds an earlier one may keep it.
    """

    def __init__(self, loader: data.DataLoader, dataset: Any, collate: Callable[[Any], Any], pins: bool):
        self._stream = dataset if isinstance(dataset, ResumableStream) else None
        self._sampler = RecordingSampler(_copy_of(loader))
        self._starter = _Starter(loader.dataset, loader.worker_init_fn, self._stream, {})
        self._inner = _copy_of(
            loader,
            dataset=dataset,
            collate_fn=_Sender(collate, self._stream, loader.batch_size),
            worker_init_fn=self._starter,
            pin_memory=pins,
            **{"batch_sampler" if loader.batch_sampler is not None else "sampler": self._sampler},
        )
        self._process, self._unwanted = os.getpid(), set[int]()
        self.iterator: Any = None
        self.position: Position = {"workers": {}}
        self._is_busy = False  # it stays set after an interrupt

    def start(self) -> None:
        self._is_busy, self._sampler.resumed = True, None
        position, is_new = start_after(self.position), self.iterator is None
        if self._stream and not self._inner.num_workers:
            state = self._stream.pickled_state()
            position["workers"] = {0: {"start": state}} if isinstance(state, bytes) else {}
        self._inner._iterator = self.iterator  # torch starts persistent workers over
        self.iterator = _Workers(self._inner) if self._inner.num_workers and is_new else iter(self._inner)
        self._begin(position)

    def resume(self, position: Position) -> None:
        """Only for a new fetcher, and inside `samplers.replaying`."""
        self._is_busy, self._starter.states = True, position["workers"]
        seed = self._sampler.replay(position["starts"], position["batches"], position["digest"])
        self._inner.generator = torch.Generator()  # for a seed that is not used
        if self._inner.num_workers:
            self.iterator = _Workers(self._inner, position.get("seed", seed), position["turn"])
        else:
            _restore(self._stream, position["workers"].get(0, {}))
            self.iterator = iter(self._inner)
        self._begin(position)

    def _begin(self, position: Position) -> None:
        # The last, short batch of each worker in `repeats` comes again after a resumption, and is dropped.
        self._unwanted = set(position["repeats"])
        self.position = {**position, "seed": self.iterator._base_seed, "starts": self._sampler.starts}
        self._is_busy = False

    def is_orphaned(self) -> bool:
        """Whether its workers belong to the process that this one was forked from. If so, it lets them go."""
        if not self._inner.num_workers or self._process == os.getpid():
            return False
        self.iterator._shutdown = True  # or it would end them
        return True

    def can_start_again(self) -> bool:
        """Ctrl-C ends the workers too, and one inside torch's iterator may have broken that."""
        return not self.is_orphaned() and not self._is_busy and self.iterator.are_alive()

    def __next__(self) -> Any:
        iterator, position = self.iterator, self.position.copy()
        self._is_busy, iterator.is_waiting = True, self._inner.num_workers > 0
        try:
            batch, worker, states = next(iterator)
        except Exception as error:
            # The epoch may go on without a batch that failed. After a timeout, that batch is still to come.
            if not isinstance(error, StopIteration) and not iterator.is_waiting:
                self._advance(position, position["turn"])
            self._is_busy = False
            raise
        if states is None:
            if worker in self._unwanted:
                return next(self)
            position["repeats"] = [*position["repeats"], worker]
        elif type(states) is str:
            position["problem"] = states
        elif states:
            position["workers"] = {**position["workers"], worker: states}
        self._advance(position, worker)
        return batch

    def _advance(self, position: Position, worker: int) -> None:
        issued = self._sampler.issued
        position["batches"] += 1
        position["turn"], position["starts"] = worker + 1, self._sampler.starts
        position["digest"] = issued.popleft() if issued else None
        self.position, self._is_busy = position, False
