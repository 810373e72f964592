"""Fetches batches through torch's own loader, and keeps the position from which an epoch can be resumed.

To resume, the sampler is replayed from the snapshots of the epoch's start, and each worker gets back the
RNG and stream states that it sent along with its last batch.
"""

import dataclasses
import os
import pickle
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils import data
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from .._base import randomness
from .samplers import RecordingSampler, as_digest
from .streams import ResumableStream, WorkerStates

# A dict of plain values:
#   batches, turn: how many batches have been fetched, and the worker that sends the next
#   first, digest: checksums of the indices of the first batch and of the latest
#   seed, starts:  the workers' base seed, and the sampler's snapshots
#   workers:       each worker's `WorkerStates`
#   repeats:       the workers whose last, short batch has been fetched; a resumed stream yields it again
#   problem:       why a stream's state could not be saved, or None
#   replay:        set by loading a state: "strict", "lenient" or "done"; see `RecordingSampler.replay`
Position = dict[str, Any]


def fetch_samples(dataset: Any, indices: Any, is_batched: bool) -> Any:
    """Returns what torch's fetcher gives a `collate_fn` for these indices of a map-style dataset."""
    if not is_batched:
        return dataset[indices]
    fetch_all = getattr(dataset, "__getitems__", None)
    return fetch_all(indices) if fetch_all else [dataset[index] for index in indices]


class _Indices:
    """A map-style dataset that returns the indices that it is given, for `_Sender` to fetch."""

    def __getitem__(self, index: Any) -> Any:
        return index

    __getitems__ = __getitem__


@dataclasses.dataclass
class _Sender:
    """The `collate_fn` of torch's loader. Returns the batch, the worker's id, and its `WorkerStates`.

    The states are a message if the stream cannot save its own. They are None for the short batch that ends a
    stream, whose state may by then be that of the next epoch.
    """

    collate: Callable[[Any], Any]
    dataset: Any
    batch_size: int | None
    is_batched: bool
    gets_indices: bool  # then it fetches the samples, so that a failed batch's RNG states are sent too

    def __call__(self, samples: Any) -> tuple[Any, int, WorkerStates | str | None]:
        worker = data.get_worker_info()
        number = worker.id if worker else 0
        batch = self._fetch(samples, number) if self.gets_indices else self.collate(samples)
        states: WorkerStates = {"random": pickle.dumps(randomness.global_states())} if worker else {}
        if not isinstance(self.dataset, ResumableStream):
            return batch, number, states
        if isinstance(own := self.dataset.save_after(self.batch_size or 1), str):
            return batch, number, own
        return batch, number, None if self.batch_size and len(samples) < self.batch_size else states | own

    def _fetch(self, indices: Any, worker: int) -> Any:
        """Returns the collated samples at `indices`, or the error that they raised."""
        try:
            return self.collate(fetch_samples(self.dataset, indices, self.is_batched))
        except Exception:
            return ExceptionWrapper(where=f"in DataLoader worker process {worker}")


@dataclasses.dataclass
class WorkerInit:
    """The `worker_init_fn` of torch's loader. Calls the user's, and then restores the worker's states."""

    dataset: Any
    worker_init_fn: Callable[[int], None] | None
    stream: ResumableStream | None
    states: dict[int, WorkerStates]

    def __call__(self, worker: int) -> None:
        # The user's code must find its own dataset there, and no wrapper of ours.
        object.__setattr__(data.get_worker_info(), "dataset", self.dataset)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)
        self.restore(worker)

    def restore(self, worker: int) -> None:
        """Restores the stream and the global RNGs of this process from that worker's saved states."""
        states = self.states.get(worker, {})
        if self.stream is not None:
            self.stream.restore(states)
        if "random" in states:
            randomness.set_global_states(pickle.loads(states["random"]))


class _Workers(_MultiProcessingDataLoaderIter):
    """torch's multiprocessing iterator, with a given base seed, starting at the worker numbered `turn`."""

    holds_sampler = False  # while it is set, requests for more indices are only counted
    held_requests = 0

    def __init__(self, loader: data.DataLoader, seed: int | None = None, turn: int = 0) -> None:
        self._seed, self._turn = seed, turn % loader.num_workers
        super().__init__(loader)

    def _try_put_index(self) -> None:
        """Sends a worker the sampler's next indices, or with `holds_sampler` only counts the request."""
        if self.holds_sampler:
            self.held_requests += 1
            return
        for _ in range(self._turn):
            next(self._worker_queue_idx_cycle)
        self._turn = 0
        super()._try_put_index()

    def _process_data(self, *args: Any) -> Any:
        """Notes that a worker has answered, and then does as torch does."""
        self.is_waiting = False  # a worker has sent a batch, or that batch's error
        return super()._process_data(*args)

    def are_alive(self) -> bool:
        """Returns whether all worker processes are still running."""
        return all(worker.is_alive() for worker in self._workers)

    def _keep_seed(self, drawn: int) -> None:
        """Stores the base seed that torch has drawn, unless one was given."""
        self._seed = drawn if self._seed is None else self._seed

    _base_seed = property(lambda self: self._seed, _keep_seed)


def _plain_copy(loader: data.DataLoader, **changes: object) -> data.DataLoader:
    """Returns a torch DataLoader with the settings of `loader`, but no reference to it or its workers."""
    copy = data.DataLoader.__new__(data.DataLoader)
    vars(copy).update(vars(loader), _iterator=None, _fetcher=None, **changes)
    return copy


def next_epoch_start(position: Position) -> Position:
    """Returns the start of the epoch after `position`. Persistent workers keep only their RNG states."""
    workers = {n: {"random": each["random"]} for n, each in position["workers"].items() if "random" in each}
    fresh: Position = {"batches": 0, "first": None, "digest": None, "turn": 0, "repeats": [], "problem": None}
    return {**position, **fresh, "workers": workers}


class Fetcher:
    """Fetches an epoch's batches with the settings of `loader`.

    `dataset` may wrap the loader's own. It and `collate` run in the workers, if there are any.
    So does `wrap(dataset)`, from which the samples are fetched. `position` is a new dict after each batch,
    so whoever holds an earlier one may keep it.
    """

    def __init__(
        self,
        loader: data.DataLoader,
        dataset: Any,
        collate: Callable[[Any], Any],
        pins: bool,
        wrap: Callable[[Any], Any] = lambda dataset: dataset,
    ) -> None:
        is_batched = loader.batch_sampler is not None
        self._has_map_workers = loader.num_workers > 0 and not isinstance(dataset, data.IterableDataset)
        self._stream = dataset if isinstance(dataset, ResumableStream) else None
        self._sampler = RecordingSampler(_plain_copy(loader))
        self._init = WorkerInit(loader.dataset, loader.worker_init_fn, self._stream, {})
        dataset = wrap(dataset)
        self._inner = _plain_copy(
            loader,
            dataset=_Indices() if self._has_map_workers else dataset,
            collate_fn=_Sender(
                collate, self._stream or dataset, loader.batch_size, is_batched, self._has_map_workers
            ),
            worker_init_fn=self._init,
            pin_memory=pins,
            **{"batch_sampler" if is_batched else "sampler": self._sampler},
        )
        self._process, self._repeats = os.getpid(), set[int]()
        self.iterator: Any = None
        self.position: Position = {"workers": {}}
        self._is_busy = False  # it stays set after an interrupt

    def start(self) -> None:
        """Starts a new epoch, on the same workers if they persist."""
        self._is_busy, self._sampler.resumed = True, None
        position, is_new = next_epoch_start(self.position), self.iterator is None
        if self._stream and not self._inner.num_workers:
            state = self._stream.pickled_state()
            position["workers"] = {0: {"start": state}} if isinstance(state, bytes) else {}
        self._inner._iterator = self.iterator  # torch starts persistent workers over
        self.iterator = _Workers(self._inner) if self._inner.num_workers and is_new else iter(self._inner)
        self._begin(position)

    def resume(self, position: Position) -> None:
        """Brings a new fetcher to `position`. Call it inside `snapshots.replaying`."""
        self._is_busy, self._init.states = True, position["workers"]
        seed = self._sampler.replay(position)
        self._inner.generator = torch.Generator()  # for a base seed that is not used
        if self._inner.num_workers:
            self.iterator = _Workers(self._inner, position.get("seed", seed), position["turn"])
        else:
            self._init.restore(0)
            self.iterator = iter(self._inner)
        self._begin(position)

    def _begin(self, position: Position) -> None:
        """Sets the position of the iterator that has just been made or reset."""
        self._repeats, self.iterator.held_requests = set(position["repeats"]), 0
        own = {"seed": self.iterator._base_seed, "starts": self._sampler.starts, "replay": "strict"}
        self.position, self._is_busy = position | own, False

    def is_orphaned(self) -> bool:
        """Returns whether the workers belong to the parent of this forked process. If so, detaches them."""
        if not self._inner.num_workers or self._process == os.getpid():
            return False
        self.iterator._shutdown = True  # or it would end them
        return True

    def is_reusable(self) -> bool:
        """Returns whether the workers can serve another epoch. Ctrl-C may have ended or confused them."""
        return not self.is_orphaned() and not self._is_busy and self.iterator.are_alive()

    def fetch(self, holds_sampler: bool = False) -> Any:
        """Returns the next batch, or raises its error or StopIteration.

        For each batch that it returns, torch sends its workers the sampler's next indices. With
        `holds_sampler`, that waits for `advance_sampler`, so that fetching early uses no RNG early.
        """
        iterator, position = self.iterator, self.position.copy()
        self._is_busy, iterator.is_waiting = True, self._inner.num_workers > 0
        iterator.holds_sampler = holds_sampler and self._has_map_workers
        try:
            batch, worker, states = next(iterator)
            if states is None and worker in self._repeats:
                return self.fetch()
            self._advance(position, worker, states)
            if type(batch) is ExceptionWrapper:
                batch.reraise()
        except Exception as error:
            if self._inner.num_workers:  # `reraise` leaves a reference cycle, which holds the workers
                traceback.clear_frames(error.__traceback__)
            # The epoch may go on without a batch that failed. After a timeout, that batch is still to come.
            if self._is_busy and not isinstance(error, StopIteration) and not iterator.is_waiting:
                self._advance(position, position["turn"], {})
            self._is_busy = False
            raise
        finally:
            iterator.holds_sampler = False
        return batch

    def advance_sampler(self) -> None:
        """Sends the workers the indices that `fetch(holds_sampler=True)` held back."""
        while self.iterator.held_requests:
            self.iterator.held_requests -= 1
            self.iterator._try_put_index()

    def _advance(self, position: Position, worker: int, states: WorkerStates | str | None) -> None:
        """Counts a batch, and stores the states that `_Sender` sent with it."""
        if states is None:
            position["repeats"] = [*position["repeats"], worker]
        elif isinstance(states, str):
            position["problem"] = states
        elif states:
            position["workers"] = {**position["workers"], worker: states}
        position["digest"] = self._sampler.in_flight.popleft() if self._sampler.in_flight else None
        if not position["batches"]:
            position["first"] = as_digest(position["digest"])
        position.update(batches=position["batches"] + 1, turn=worker + 1, starts=self._sampler.starts)
        self.position, self._is_busy = position, False
