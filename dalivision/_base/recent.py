"""A table that forgets its oldest entries."""

import contextlib
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(dict[Key, Value]):
    """Reading it costs no more than a dict does, and it has no lock for a fork or Ctrl-C to leave held."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def keep(self, key: Key, value: Value) -> Value:
        self[key] = value
        while len(self) > self._limit:
            with contextlib.suppress(KeyError, RuntimeError):  # another thread was first
                del self[next(iter(self))]
        return value
