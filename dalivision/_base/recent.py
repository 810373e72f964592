"""A bounded cache that evicts its oldest entries."""

import contextlib
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(dict[Key, Value]):
    """A dict of at most `limit` entries, evicted first in, first out. It has no lock for a fork to copy."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def keep(self, key: Key, value: Value) -> Value:
        """Stores and returns `value`, and evicts the oldest entries over the limit."""
        self[key] = value
        while len(self) > self._limit:
            with contextlib.suppress(KeyError, RuntimeError):  # another thread was first
                del self[next(iter(self))]
        return value
