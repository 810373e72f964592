"""Fetches through torch's own loader, and keeps the position from which an epoch can be resumed.

A position is a dict of plain values. To resume, the sampler is run again from the generators' states at
the epoch's start, and each worker gets back the states that it sent along with its last batch.
"""

import dataclasses
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import data
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from ..._base import randomness
from .samplers import RecordingSampler, digest
from .streams import ResumableStream

Position = dict[str, Any]
# A worker's pickled states: "random" for its generators, and "dataset" and "count" for its stream after a
# batch. Without workers, "start" is the stream's state before the first batch.
WorkerStates = dict[str, bytes]


class _Parcel(NamedTuple):
    batch: Any
    worker: int
    states: WorkerStates
    problem: str | None = None  # why the stream's state is missing
    is_last: bool = False  # it is short, so a stream has ended, and its state may be that of the next epoch


@dataclasses.dataclass
class _Sender:
    """The `collate_fn` of torch's loader."""

    collate: Callable[[Any], Any]
    stream: ResumableStream | None
    batch_size: int | None

    def __call__(self, samples: Any) -> _Parcel:
        worker, batch = data.get_worker_info(), self.collate(samples)
        states = {"random": pickle.dumps(randomness.global_states())} if worker else {}
        parcel = _Parcel(batch, worker.id if worker else 0, states)
        if self.stream is None:
            return parcel
        if isinstance(state := self.stream.pickled_state(), str):
            return parcel._replace(problem=state)
        if self.stream.count is not None:
            self.stream.count += self.batch_size or 1
        states.update(dataset=state, count=pickle.dumps(self.stream.count))
        return parcel._replace(is_last=self.batch_size is not None and len(samples) < self.batch_size)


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


def _restore(stream: Any, pickled: WorkerStates) -> None:
    states = {name: pickle.loads(each) for name, each in pickled.items()}
    if "start" in states:  # the stream may have reported the end of its previous pass
        stream.load(states["start"], 0)
        stream.unload()
    if "dataset" in states:
        stream.load(states["dataset"], states.get("count"))
    if "random" in states:
        randomness.set_global_states(states["random"])


class _Workers(_MultiProcessingDataLoaderIter):
    """Can take the seed of the workers that it replaces, and start with the one whose turn it was."""

    def __init__(self, loader: data.DataLoader, seed: int | None = None, turn: int = 0) -> None:
        self._seed, self._turn, self.has_answered = seed, turn % loader.num_workers, False
        super().__init__(loader)

    def _try_put_index(self) -> None:
        for _ in range(self._turn):
            next(self._worker_queue_idx_cycle)
        self._turn = 0
        super()._try_put_index()

    def _process_data(self, *args: Any) -> Any:
        self.has_answered = True  # with a batch, or with that batch's error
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
        if self._process == os.getpid() or not self._inner.num_workers:
            return False
        self.iterator._shutdown = True  # or it would end them
        return True

    def can_start_again(self) -> bool:
        """Ctrl-C ends the workers too, and one inside torch's iterator may have broken that."""
        return not self.is_orphaned() and not self._is_busy and self.iterator.are_alive()

    def __next__(self) -> Any:
        self._is_busy = True
        try:
            parcel = self._receive()
            while parcel.is_last and parcel.worker in self._unwanted:
                parcel = self._receive()
        except Exception as error:
            # The epoch may go on without a batch that failed. After a timeout, that batch is still to come.
            if not isinstance(error, StopIteration) and getattr(self.iterator, "has_answered", True):
                self._count(self.position["turn"])
            self._is_busy = False
            raise
        if parcel.is_last:
            self._count(parcel.worker, repeats=[*self.position["repeats"], parcel.worker])
        else:
            workers = {**self.position["workers"], parcel.worker: parcel.states}
            self._count(
                parcel.worker, workers=workers, problem=parcel.problem or self.position.get("problem")
            )
        self._is_busy = False
        return parcel.batch

    def _receive(self) -> _Parcel:
        if self._inner.num_workers:
            self.iterator.has_answered = False
        return next(self.iterator)

    def _count(self, worker: int, **changes: object) -> None:
        indices = self._sampler.issued.popleft() if self._sampler.issued else None
        changes.update(batches=self.position["batches"] + 1, turn=worker + 1, digest=digest(indices))
        self.position = {**self.position, **changes, "starts": self._sampler.starts}
