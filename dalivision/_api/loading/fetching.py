"""Fetches through torch's own loader, and keeps the position from which an epoch can be taken up again.

A position is a dict of plain values. To resume, the sampler is run again from the generators' states at
the epoch's start, and each worker gets back the states that it sent along with its last batch.
"""

import collections
import dataclasses
import os
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import data
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from ..._base import randomness
from ..._base.randomness import States

Position = dict[str, Any]


def sampler_states(loader: data.DataLoader) -> list[States]:
    """The generator and the epoch of the loader, of its sampler, and of the samplers inside that."""
    states = []
    for owner in _owners(loader):
        generator, epoch = getattr(owner, "generator", None), vars(owner).get("epoch")
        state: States = {"epoch": epoch} if type(epoch) is int else {}
        if isinstance(generator, torch.Generator):
            state["generator"] = randomness.state_of(generator)
        states.append(state)
    return states


def set_sampler_states(loader: data.DataLoader, states: list[States]) -> None:
    for owner, state in zip(_owners(loader), states, strict=False):
        if "epoch" in state:
            owner.epoch = state["epoch"]
        if "generator" in state and getattr(owner, "generator", None) is not None:
            randomness.set_state(owner.generator, state["generator"])


def _owners(owner: Any) -> Iterator[Any]:
    while hasattr(owner, "__dict__"):
        yield owner
        inner = getattr(owner, "batch_sampler", None)
        owner = getattr(owner, "sampler", None) if inner is None else inner


def has_state(dataset: object) -> bool:
    is_stream = isinstance(dataset, data.IterableDataset)
    return is_stream and hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")


class _Parcel(NamedTuple):
    batch: Any
    worker: int
    states: bytes | None  # the worker's generators and data set after this batch, pickled
    is_last: bool  # it is short, so a stream has ended, and its state may already be that of the next epoch


@dataclasses.dataclass
class _Sender:
    """The `collate_fn` of torch's loader."""

    collate: Callable[[Any], Any]
    stream: Any  # the data set, if it has a state
    batch_size: int | None

    def __call__(self, samples: Any) -> _Parcel:
        worker, batch = data.get_worker_info(), self.collate(samples)
        states = {"random": randomness.global_states()} if worker else {}
        if self.stream is not None:
            states["dataset"] = (worker.dataset if worker else self.stream).state_dict()  # type: ignore[union-attr]
        is_last = self.stream is not None and self.batch_size is not None and len(samples) < self.batch_size
        return _Parcel(batch, worker.id if worker else 0, pickle.dumps(states) if states else None, is_last)


@dataclasses.dataclass
class _Starter:
    """The `worker_init_fn` of torch's loader."""

    dataset: Any
    start: Callable[[int], None] | None
    states: dict[int, bytes]

    def __call__(self, worker: int) -> None:
        # The user's code must find its own data set there, and no wrapper of ours.
        object.__setattr__(data.get_worker_info(), "dataset", self.dataset)
        if self.start is not None:
            self.start(worker)
        if worker in self.states:
            _restore(self.dataset, self.states[worker])


def _restore(dataset: Any, pickled: bytes) -> None:
    states = pickle.loads(pickled)
    if "dataset" in states:
        dataset.load_state_dict(states["dataset"])
    if "random" in states:
        randomness.set_global_states(states["random"])


class _Indices:
    """Stands in for the sampler. It notes what that starts from, and the indices that are on their way."""

    def __init__(self, sampler: Any, owners: data.DataLoader) -> None:
        self._sampler, self._owners = sampler, owners
        self.starts: list[Any] = []  # the states when it was opened, and when it was first asked
        self.issued: collections.deque[Any] = collections.deque()
        self.resumed: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.issued = collections.deque()
        if self.resumed is None:
            self.starts = [self._states()]
        return self._noted(iter(self._sampler) if self.resumed is None else self.resumed, self.issued)

    def _noted(self, indices: Iterable[Any], issued: collections.deque[Any]) -> Iterator[Any]:
        if len(self.starts) == 1:
            self.starts = [*self.starts, self._states()]
        for each in indices:
            issued.append(each)
            yield each

    def _states(self) -> Any:
        return randomness.global_states(), sampler_states(self._owners)

    def replay(self, position: Position) -> None:
        self.starts = position["starts"]
        for step, (shared, own) in enumerate(self.starts):
            randomness.set_global_states(shared)
            set_sampler_states(self._owners, own)
            if step == 0:
                self.resumed = iter(self._sampler)
        last = None
        for _ in range(position["batches"]):
            last = next(self.resumed, None)  # type: ignore[arg-type]
        if position["digest"] not in (None, _digest(last)):
            raise RuntimeError(
                "the loader cannot resume, since its sampler does not give the indices that it gave before. "
                "A sampler's order must follow from the generators at the epoch's start, and from its .epoch."
            )


def _digest(indices: object) -> int:
    return zlib.crc32(repr(indices).encode())


class _ResumedWorkers(_MultiProcessingDataLoaderIter):
    """Has the seed of the workers that it replaces, and starts with the one whose turn it was."""

    _base_seed = property(lambda self: self._seed, lambda self, drawn: None)

    def __init__(self, loader: data.DataLoader, seed: int, turn: int) -> None:
        self._seed, self._turn = seed, turn
        super().__init__(loader)

    def _try_put_index(self) -> None:
        for _ in range(self._turn):
            next(self._worker_queue_idx_cycle)
        self._turn = 0
        super()._try_put_index()


def _copy_of(loader: data.DataLoader, **changes: object) -> data.DataLoader:
    """Torch's own loader, with these settings. It does not refer to ours, which can then be freed."""
    copy = data.DataLoader.__new__(data.DataLoader)
    vars(copy).update(vars(loader), _iterator=None, _fetcher=None, _progress=None, **changes)
    return copy


class Fetcher:
    """Starts epochs. `dataset` may wrap the loader's own. `collate` runs where the samples are fetched."""

    def __init__(
        self, loader: data.DataLoader, dataset: object, collate: Callable[[Any], Any], pins: bool
    ) -> None:
        self._own, self._states = _copy_of(loader), dict[int, bytes]()
        self._is_stream = isinstance(loader.dataset, data.IterableDataset)
        self._indices = _Indices(loader._index_sampler, self._own)
        self._changes = {
            "dataset": dataset,
            "collate_fn": _Sender(
                collate, loader.dataset if has_state(loader.dataset) else None, loader.batch_size
            ),
            "pin_memory": pins,
            "batch_sampler" if loader.batch_sampler is not None else "sampler": self._indices,
        }
        self._inner: data.DataLoader | None = None

    def start(self) -> "Epoch":
        if self._inner is None or not self._own.persistent_workers:
            self._inner, self._states = self._new_inner({}), {}
        self._indices.resumed = None
        # Workers that persist go on drawing where they were, while their streams start over.
        self._states = {n: _without_dataset(each) for n, each in self._states.items()}
        return Epoch(self, iter(self._inner), {"batches": 0, "digest": None, "turn": 0, "repeats": []})

    def resume(self, position: Position) -> "Epoch":
        """The caller has to put the generators back afterwards."""
        self._states = dict(position["workers"])
        self._inner = inner = self._new_inner(dict(self._states))
        inner.generator = torch.Generator()  # for a seed that is not used
        if not self._is_stream:
            self._indices.replay(position)
        if inner.num_workers:
            inner._iterator = _ResumedWorkers(inner, position["seed"], position["turn"] % inner.num_workers)
            fetched, inner._iterator = inner._iterator, inner._iterator if inner.persistent_workers else None
            return Epoch(self, fetched, position)
        if self._states:
            _restore(self._own.dataset, self._states[0])
        return Epoch(self, iter(inner), position)

    def _new_inner(self, states: dict[int, bytes]) -> data.DataLoader:
        starter = _Starter(self._own.dataset, self._own.worker_init_fn, states)
        return _copy_of(self._own, **self._changes, worker_init_fn=starter)


def _without_dataset(pickled: bytes) -> bytes:
    return pickle.dumps({"random": pickle.loads(pickled)["random"]})


class Epoch(Iterator[Any]):
    """Yields what is fetched. `indices` are those of the latest batch."""

    def __init__(self, fetcher: Fetcher, fetched: Any, position: Position) -> None:
        self._fetcher, self._fetched, self._process = fetcher, fetched, os.getpid()
        self._issued, self.indices = fetcher._indices.issued, None
        # The last, short batch of each worker in `repeats` comes again after a resumption, and is dropped.
        self._unwanted = set(position["repeats"])
        self.position = {**position, "seed": fetched._base_seed}
        self._note()

    def _note(self, **changes: object) -> None:
        """Each position is a new dict, so that whoever holds an earlier one may keep it."""
        starts, workers = self._fetcher._indices.starts, dict(self._fetcher._states)
        self.position = {**self.position, **changes, "starts": starts, "workers": workers}

    @property
    def is_orphaned(self) -> bool:
        """Whether its workers are those of the process that this one was forked from."""
        return self._process != os.getpid() and bool(self._fetcher._own.num_workers)

    def abandon(self) -> Fetcher:
        self._fetched._shutdown = True  # or it would end the parent's workers
        return self._fetcher

    def __next__(self) -> Any:
        try:
            parcel = next(self._fetched)
            while parcel.worker in self._unwanted:
                self._unwanted.remove(parcel.worker)
                parcel = next(self._fetched)
        except StopIteration:
            raise
        except Exception:  # the epoch may go on without this batch
            self._count(self.position["turn"])
            raise
        if parcel.is_last:
            self._note(repeats=[*self.position["repeats"], parcel.worker])
        elif parcel.states is not None:
            self._fetcher._states[parcel.worker] = parcel.states
        self._count(parcel.worker)
        return parcel.batch

    def _count(self, worker: int) -> None:
        self.indices = self._issued.popleft() if self._issued else None
        self._note(batches=self.position["batches"] + 1, turn=worker + 1, digest=_digest(self.indices))
