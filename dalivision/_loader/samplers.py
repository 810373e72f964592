"""Records an epoch's sampler, and replays it from the snapshots that were taken at the epoch's start."""

import collections
import itertools
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from . import snapshots
from .snapshots import Snapshot

_NOT_REPEATABLE = (
    "its sampler does not give the indices that it gave before. The dataset must be as long as it was, "
    "and a sampler's order must follow from the global RNGs, and from the RNGs, "
    "integers and index lists in its attributes."
)


def digest(indices: object) -> int:
    """Returns a checksum of a batch's indices."""
    return zlib.crc32(repr(indices).encode())


def as_digest(recorded: list[Any] | int | None) -> int | None:
    """Returns the checksum of a recorded batch. A list is recorded as a copy, which is cheaper to make."""
    return digest(recorded) if isinstance(recorded, list) else recorded


class RecordingSampler:
    """Wraps the loader's sampler, and records what is needed to replay an epoch of it."""

    def __init__(self, loader: data.DataLoader) -> None:
        self._loader, self._sampler = loader, loader._index_sampler
        self.starts: list[Snapshot] = []  # taken before `iter(sampler)`, and before the first `next`
        self.in_flight: collections.deque[Any] = collections.deque()  # batches sampled but not yet fetched
        self.resumed: Iterator[Any] | None = None  # the rest of a replayed epoch

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.in_flight = collections.deque()
        if self.resumed is None:
            self.starts = [snapshots.take(self._loader)]
        return self._record(iter(self._sampler) if self.resumed is None else self.resumed, self.in_flight)

    def _record(self, batches: Iterator[Any], in_flight: collections.deque[Any]) -> Iterator[Any]:
        """Yields the batches of indices, and appends each to `in_flight`."""
        if len(self.starts) == 1:
            self.starts = [*self.starts, snapshots.take(self._loader, with_indices=False)]
        for indices in batches:
            in_flight.append(indices.copy() if type(indices) is list else digest(indices))
            yield indices

    def reopen(self, starts: list[Snapshot]) -> tuple[Iterator[Any], int]:
        """Starts a recorded epoch again. Returns the sampler's iterator and the workers' base seed."""
        snapshots.restore(self._loader, starts[0])
        self.starts, batches = [snapshots.take(self._loader)], iter(self._sampler)
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator))
        for start in starts[1:]:
            snapshots.restore(self._loader, start)
            self.starts.append(snapshots.take(self._loader, with_indices=False))
        return batches, seed

    def replay(self, position: dict[str, Any]) -> int:
        """Advances the sampler to `position`, and returns the workers' base seed.

        If it gives other indices than before, this raises, or under Lightning starts the epoch over.
        """
        if position.get("replay") == "done":
            self.starts, self.resumed = position["starts"], iter(())
            return position["seed"]
        self.resumed, seed = self.reopen(position["starts"])
        if isinstance(self._loader.dataset, data.IterableDataset):
            return seed
        may_restart = position.get("replay") == "lenient"
        done = collections.deque(
            itertools.islice(self.resumed, position["batches"]), None if may_restart else 1
        )
        if as_digest(position["digest"]) not in (None, digest(done[-1]) if done else None):
            if not may_restart:
                raise RuntimeError(f"the loader cannot resume, since {_NOT_REPEATABLE}")
            warnings.warn(f"the loader starts its epoch over: {_NOT_REPEATABLE}", stacklevel=2)
            self.resumed = itertools.chain(
                done, self.resumed
            )  # a second pass would put the ranks out of step
        return seed


def replay_finished_epoch(loader: data.DataLoader, position: dict[str, Any]) -> None:
    """Runs the sampler through a finished epoch, and raises if it has state that no snapshot holds.

    Other indices than before are no proof of that, since the user may have changed its weights.
    Two replays that differ from each other are.
    """
    digests = [position["first"]]
    for _ in range(2):
        with snapshots.replaying(loader, position["starts"][0]):
            batches = RecordingSampler(loader).reopen(position["starts"])[0]
            first = digest(next(batches, None))  # later draws from a global RNG alternated with the model's
            collections.deque(itertools.islice(batches, position["batches"]), maxlen=0)
        if first in digests:
            return
        digests.append(first)
    raise RuntimeError(f"the loader cannot resume, since {_NOT_REPEATABLE}")
