"""What `on_error="skip"` leaves out, and when that is too much."""

import dataclasses
import logging
import os
import weakref
from collections.abc import Sized
from typing import Any, NamedTuple

from .._io.encoded import FILE_ERRORS, printable

# A run stops once this share of an epoch, or of so many samples in a row, is bad.
_HOPELESS_SHARE, _WINDOW = 0.9, 256


@dataclasses.dataclass
class Unfetched:
    """Stands for a sample whose file the data set itself could not read."""

    problem: str
    filename: object

    def __str__(self) -> str:
        return self.problem


class Indexed(NamedTuple):
    """What was fetched, with its indices in the data set. Batches may arrive in any order."""

    fetched: Any
    indices: Any


class SkipErrorsDataset:
    """A map-style data set whose batches hold `Unfetched` where the one inside it would raise.

    accelerate's loader shows it to the user, so it passes all attributes through.
    """

    def __init__(self, dataset: Any, is_batched: bool) -> None:
        vars(self).update(_forgiven=dataset, _is_batched=is_batched)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # pickle must not find the methods of the data set inside
            raise AttributeError(name)
        return getattr(self._forgiven, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._forgiven, name, value)

    def __len__(self) -> int:
        return len(self._forgiven)

    def __getitem__(self, index: object) -> object:
        return self._forgiven[index] if self._is_batched else Indexed(self._sample(index), [index])

    def __getitems__(self, indices: Any) -> Indexed:
        indices = indices if isinstance(indices, Sized) else list(indices)
        if getattr(self._forgiven, "__getitems__", None):
            try:
                return Indexed(self._forgiven.__getitems__(indices), list(indices))
            except FILE_ERRORS:
                pass
        return Indexed([self._sample(index) for index in indices], list(indices))

    def _sample(self, index: object) -> object:
        try:
            return self._forgiven[index]
        except FILE_ERRORS as error:
            return Unfetched(str(error), getattr(error, "filename", None))


class Tally(NamedTuple):
    """Counts of an epoch's samples."""

    seen: int = 0
    bad: int = 0
    recent: tuple[int, ...] = ()  # the numbers of the bad samples within the window


class Skips:
    """Keeps count for one epoch, and adds to the loader's list of `names`."""

    def __init__(self, names: list[str], tally: Tally) -> None:
        self._names, self._known, self._key = names, set(names), id(self)
        self.tally, self._latest = tally, ""
        _skips_by_key[self._key] = self

    def note(self, faults: dict[int, Any], count: int, indices: Any) -> None:
        """For a batch of `count` samples, which have these indices in the data set, if any."""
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
            self._check(len(recent), _WINDOW)

    def add(self, names: list[str]) -> None:
        self._names += [name for name in names if name not in self._known]
        self._known.update(names)

    def finish(self) -> None:
        (seen, bad, _), self.tally = self.tally, Tally()
        self._check(bad, seen)

    def _check(self, bad: int, seen: int) -> None:
        if bad > _HOPELESS_SHARE * seen:
            raise OSError(
                f"{bad} of the last {seen} files could not be read, which is too many to skip. "
                f"Is their disk gone? The latest: {self._latest}"
            )

    def report(self, batch: Any, count: int) -> "_Report":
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
    if key in _skips_by_key:
        _skips_by_key[key].add(names)
    return batch
