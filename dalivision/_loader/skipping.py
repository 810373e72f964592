"""Implements `on_error="skip"`: catches file errors, names the skipped samples, and limits their share."""

import dataclasses
import logging
import os
import weakref
from collections.abc import Sized
from typing import Any, NamedTuple

from .._io.encoded import FILE_ERRORS, printable

# A run stops once this share of an epoch, or of so many samples in a row, is bad.
_MAX_BAD_SHARE, _WINDOW = 0.9, 256


@dataclasses.dataclass
class Unfetched:
    """A placeholder for a sample whose `__getitem__` raised a file error."""

    problem: str
    filename: object

    @classmethod
    def of(cls, error: Exception, filename: object = None) -> "Unfetched":
        """Returns the placeholder for an error. `filename` serves if the error names no file."""
        return cls(str(error), getattr(error, "filename", None) or filename)

    def __str__(self) -> str:
        return self.problem


class Indexed(NamedTuple):
    """Fetched samples with their dataset indices. Batches may arrive in any order."""

    fetched: Any
    indices: Any


class SkipErrorsDataset:
    """Wraps a map-style dataset, and returns `Unfetched` for each sample that raises a file error.

    accelerate's loader shows it to the user, so it passes all attributes through.
    """

    def __init__(self, dataset: Any, is_batched: bool) -> None:
        vars(self).update(_wrapped=dataset, _is_batched=is_batched)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # pickle must not find the methods of the dataset inside
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._wrapped, name, value)

    def __len__(self) -> int:
        return len(self._wrapped)

    def __getitem__(self, index: object) -> object:
        return self._wrapped[index] if self._is_batched else Indexed(self._sample(index), [index])

    def __getitems__(self, indices: Any) -> Indexed:
        indices = indices if isinstance(indices, Sized) else list(indices)
        if getattr(self._wrapped, "__getitems__", None):
            try:
                return Indexed(self._wrapped.__getitems__(indices), list(indices))
            except FILE_ERRORS:
                pass
        return Indexed([self._sample(index) for index in indices], list(indices))

    def _sample(self, index: object) -> object:
        """Returns the sample at `index`, or `Unfetched` if its file cannot be read."""
        try:
            return self._wrapped[index]
        except FILE_ERRORS as error:
            return Unfetched.of(error)


class Tally(NamedTuple):
    """Counts of an epoch's samples."""

    seen: int = 0
    bad: int = 0
    recent: tuple[int, ...] = ()  # the numbers of the bad samples within the window


class Skips:
    """Counts one epoch's skipped samples, and appends their names to the loader's list `names`."""

    def __init__(self, names: list[str], tally: Tally) -> None:
        self._names, self._known, self._key = names, set(names), id(self)
        self.tally, self._latest = tally, ""
        _skips_by_key[self._key] = self

    def note(self, faults: dict[int, Any], count: int, indices: Any) -> None:
        """Counts a batch of `count` samples, and logs its `faults`, keyed by row. Raises if too many are bad.

        `indices` are the samples' dataset indices, or None for an iterable dataset.
        """
        start, bad, recent = self.tally
        for row, fault in sorted(faults.items()):
            filename = getattr(fault, "filename", None)
            name = f"sample {start + row} of an epoch" if indices is None else f"index {indices[row]}"
            name = os.fsdecode(filename) if isinstance(filename, str | bytes | os.PathLike) else name
            self._latest = printable(str(fault))
            if name not in self._known:
                self.add([name])
                problem = self._latest if repr(name) in self._latest else f"{name!r}: {self._latest}"
                logging.getLogger("dalivision").warning("skipping a sample: %s", problem)
        seen = start + count
        recent = tuple(n for n in (*recent, *(start + row for row in faults)) if n >= seen - _WINDOW)
        self.tally = Tally(seen, bad + len(faults), recent)
        if faults and seen >= _WINDOW:
            self._raise_if_too_many(len(recent), _WINDOW)

    def add(self, names: list[str]) -> None:
        """Appends the names that are new to the loader's list."""
        self._names += [name for name in names if name not in self._known]
        self._known.update(names)

    def finish(self) -> None:
        """Resets the counts at the end of an epoch. Raises if too many of its samples were bad."""
        (seen, bad, _), self.tally = self.tally, Tally()
        self._raise_if_too_many(bad, seen)

    def _raise_if_too_many(self, bad: int, seen: int) -> None:
        if bad > _MAX_BAD_SHARE * seen:
            raise OSError(
                f"{bad} of the last {seen} files could not be read, which is too many to skip. "
                f"Is their disk gone? The latest: {self._latest}"
            )

    def report(self, batch: Any, count: int) -> "_Report":
        """Wraps a worker's batch, so that the last `count` names reach the main process with it."""
        return _Report(batch, self._key, self._names[-count:])


_skips_by_key: "weakref.WeakValueDictionary[int, Skips]" = weakref.WeakValueDictionary()


@dataclasses.dataclass
class _Report:
    """A worker's batch and its latest names. Unpickling it adds those to the main process's list."""

    batch: Any
    key: int
    names: list[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self.batch, self.key, self.names)


def _receive(batch: Any, key: int, names: list[str]) -> Any:
    """Adds a worker's names to the `Skips` with that key, and returns the batch."""
    if key in _skips_by_key:
        _skips_by_key[key].add(names)
    return batch
