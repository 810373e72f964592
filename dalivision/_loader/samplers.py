"""Runs a sampler again, from the states that the generators had at the start of an epoch."""

import collections
import contextlib
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from .._base import randomness
from .._base.randomness import States

# The states of the global generators, and those of `sampler_states`. Whatever is left out is not restored.
Snapshot = tuple[States | None, list[States]]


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


def _owners(owner: Any) -> Iterator[Any]:
    while hasattr(owner, "__dict__"):
        yield owner
        inner = getattr(owner, "batch_sampler", None)
        owner = getattr(owner, "sampler", None) if inner is None else inner


def restore(loader: data.DataLoader, snapshot: Snapshot) -> None:
    if snapshot[0] is not None:
        randomness.set_global_states(snapshot[0])
    for owner, state in zip(_owners(loader), snapshot[1], strict=False):
        if "epoch" in state:
            owner.epoch = state["epoch"]
        if "generator" in state and getattr(owner, "generator", None) is not None:
            randomness.set_state(owner.generator, state["generator"])


def shared_part(loader: data.DataLoader, snapshot: Snapshot) -> Snapshot:
    """What this rank may take from another rank's snapshot: epochs, and generators with the same seed."""
    global_states, states = snapshot[0], [dict(each) for each in snapshot[1]]
    for owner, state in zip(_owners(loader), states, strict=False):
        if "generator" in state and not randomness.has_seed_of(owner.generator, state["generator"]):
            del state["generator"]
    is_shared = global_states and randomness.has_seed_of(torch.default_generator, global_states["torch"][0])
    return global_states if is_shared else None, states


@contextlib.contextmanager
def replaying(loader: data.DataLoader, start: Snapshot) -> Iterator[None]:
    """The generators in `start` only repeat their earlier draws in this block, so they end as they began."""
    pairs = zip(sampler_states(loader), start[1], strict=False)
    kept = [{name: now[name] for name in now if name in then} for now, then in pairs]
    snapshot = start[0] and randomness.global_states(), kept
    try:
        yield
    finally:
        restore(loader, snapshot)


def digest(indices: object) -> int:
    return zlib.crc32(repr(indices).encode())


def as_digest(noted: list[Any] | int | None) -> int | None:
    """A list of indices is noted as a copy, which costs less for each batch than its digest."""
    return digest(noted) if isinstance(noted, list) else noted


class RecordingSampler:
    """Stands in for the loader's sampler, and notes what is needed to run that again."""

    def __init__(self, loader: data.DataLoader) -> None:
        self._loader, self._sampler = loader, loader._index_sampler
        self.starts: list[Snapshot] = []  # taken when it was opened, and when it was first asked
        self.issued: collections.deque[Any] = collections.deque()  # the batches on their way, for `as_digest`
        self.resumed: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.issued = collections.deque()
        if self.resumed is None:
            self.starts = [self._snapshot()]
        return self._noted(iter(self._sampler) if self.resumed is None else self.resumed, self.issued)

    def _noted(self, indices: Iterator[Any], issued: collections.deque[Any]) -> Iterator[Any]:
        if len(self.starts) == 1:
            self.starts = [*self.starts, self._snapshot()]
        for each in indices:
            issued.append(each.copy() if type(each) is list else digest(each))
            yield each

    def _snapshot(self) -> Snapshot:
        return randomness.global_states(), sampler_states(self._loader)

    def replay(self, starts: list[Snapshot], batches: int, noted: Any) -> int:
        """Takes torch's steps up to that batch again. Returns the seed that torch draws for its workers."""
        restore(self._loader, starts[0])
        self.starts, self.resumed = [self._snapshot()], iter(self._sampler)
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator))
        for start in starts[1:]:
            restore(self._loader, start)
            self.starts.append(self._snapshot())
        if isinstance(self._loader.dataset, data.IterableDataset):
            return seed
        last = collections.deque(itertools.islice(self.resumed, batches), maxlen=1)
        if as_digest(noted) not in (None, *map(digest, last)):
            raise RuntimeError(
                "the loader cannot resume, since its sampler does not give the indices that it gave before. "
                "A sampler's order must follow from the generators at the epoch's start, and from its .epoch."
            )
        return seed
