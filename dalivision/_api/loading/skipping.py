"""What `on_error="skip"` leaves out, and when that is too much."""

import collections
import dataclasses
import logging
import os
from typing import Any

from ..._io.encoded import FILE_ERRORS, printable

# A run stops once this share of an epoch, or of so many samples in a row, is bad.
_HOPELESS_SHARE, _WINDOW = 0.9, 256


@dataclasses.dataclass
class Unfetched:
    """In place of a sample whose file the data set itself could not read."""

    problem: str
    filename: object

    def __str__(self) -> str:
        return self.problem


@dataclasses.dataclass
class Forgiving:
    """A map-style data set that gives `Unfetched` where the one inside it would raise."""

    dataset: Any

    def __getitem__(self, index: object) -> object:
        try:
            return self.dataset[index]
        except FILE_ERRORS as error:
            return Unfetched(str(error), getattr(error, "filename", None))

    def __getitems__(self, indices: list[object]) -> Any:
        if getattr(self.dataset, "__getitems__", None):
            try:
                return self.dataset.__getitems__(indices)
            except FILE_ERRORS:
                pass
        return [self[index] for index in indices]


class Skips:
    """Keeps count for one epoch, and adds to the loader's list of `names`."""

    def __init__(self, names: list[str]) -> None:
        self._names, self._known = names, set(names)
        self._recent: collections.deque[bool] = collections.deque(maxlen=_WINDOW)
        self._seen = self._bad = 0
        self._latest = ""

    def note(self, faults: dict[int, Any], count: int, indices: Any) -> None:
        """For a batch of `count` samples, which have these indices in the data set, if any."""
        for place, fault in sorted(faults.items()):
            filename, index = getattr(fault, "filename", None), indices[place] if indices else None
            name = f"sample {self._seen + place} of an epoch" if index is None else f"index {index}"
            name = os.fsdecode(filename) if isinstance(filename, str | bytes | os.PathLike) else name
            self._latest = printable(str(fault))
            if name not in self._known:
                self._known.add(name)
                self._names.append(name)
                problem = self._latest if repr(name) in self._latest else f"{name!r}: {self._latest}"
                logging.getLogger("dalivision").warning("skipping a sample: %s", problem)
        self._seen, self._bad = self._seen + count, self._bad + len(faults)
        self._recent.extend(place in faults for place in range(count))
        if faults and len(self._recent) == _WINDOW:
            self._check(sum(self._recent), _WINDOW)

    def finish(self) -> None:
        bad, self._bad = self._bad, 0
        self._check(bad, self._seen)

    def _check(self, bad: int, seen: int) -> None:
        if bad > _HOPELESS_SHARE * seen:
            raise OSError(
                f"{bad} of the last {seen} files could not be read, which is too many to skip. "
                f"Is their disk gone? The latest: {self._latest}"
            )
