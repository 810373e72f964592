"""Iterable data sets that have a state of their own."""

import itertools
import logging
import pickle
from collections.abc import Iterator
from typing import Any

from torch.utils import data


def has_state(dataset: object) -> bool:
    is_stream = isinstance(dataset, data.IterableDataset)
    return is_stream and hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")


class ResumableStream(data.IterableDataset):
    """Wraps a stream, so that a loaded state moves the start of the next pass only.

    Hugging Face's streams put a loaded state aside and start every later pass from it, and no method takes it
    back. So after one pass we reset the attributes that loading set, unless `state_dict()` reports them.
    """

    def __init__(self, stream: Any) -> None:
        self.stream, self._is_loaded, self._is_put_aside = stream, False, False
        self.count: int | None = 0  # the samples of this pass that are in batches; older states lack it
        self._changes: list[tuple[Any, str, object, object]] = []  # owner, attribute, old value, new value

    def __iter__(self) -> Iterator[Any]:
        is_loaded, self._is_loaded = self._is_loaded, False
        if is_loaded:
            return self._rest_of_pass()
        self.unload()
        self.count = 0
        return iter(self.stream)

    def _rest_of_pass(self) -> Iterator[Any]:
        changes = self._changes
        try:
            yield from self._opened()
        finally:
            if changes is self._changes:  # an abandoned pass may be closed after the next state was loaded
                self.unload()

    def _opened(self) -> Iterator[Any]:
        try:
            samples = iter(self.stream)
            return itertools.chain(list(itertools.islice(samples, 1)), samples)
        except IndexError as error:  # datasets 5 cannot load a worker's own state of a shuffled stream
            if not self._is_put_aside or self.count is None:
                raise
            message = "the stream cannot take its state (%r), so its first %d samples are read again"
            logging.getLogger("dalivision").warning(message, error, self.count)
            self.unload()
            return itertools.islice(self.stream, self.count, None)

    def load(self, state: Any, count: int | None) -> None:
        self.unload()
        reported = self.pickled_state()
        before = [(part, {**vars(type(part)), **vars(part)}) for part in self._parts()]
        self.stream.load_state_dict(state)
        self._changes = [
            (part, name, old.get(name), new)
            for part, old in before
            for name, new in vars(part).items()
            if isinstance(new, int | dict) and new is not old.get(name)
        ]
        self._is_loaded, self._is_put_aside, self.count = True, self.pickled_state() == reported, count

    def unload(self) -> None:
        for part, name, old, new in self._changes:
            if vars(part).get(name) is new:
                reported = self.pickled_state()
                vars(part)[name] = old
                if self.pickled_state() != reported:
                    vars(part)[name] = new
        self._changes, self._is_loaded = [], False

    def pickled_state(self) -> bytes | str:
        """The stream's state, or why it cannot be had. MosaicML's and litdata's methods need arguments."""
        try:
            return pickle.dumps(self.stream.state_dict())
        except Exception as error:
            return f"{type(self.stream).__name__}.state_dict() gave no state that can be saved: {error!r}"

    def epoch_owner(self) -> Any:
        """The stream, or the one inside it, that is told its epoch by `set_epoch`."""
        owners = (part for part in self._parts() if hasattr(part, "set_epoch") and hasattr(part, "epoch"))
        return next(owners, None)

    def _parts(self) -> list[Any]:
        """The stream, and those that it holds as attributes."""
        parts = [self.stream]
        for part in parts:
            parts += [x for x in vars(part).values() if has_state(x) and id(x) not in map(id, parts)]
        return parts
