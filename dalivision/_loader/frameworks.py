"""Detects Lightning and accelerate among the loader's callers. Neither tells a loader that it is there."""

import copy
import sys
from typing import Any

ENDLESS = sys.maxsize


def lightning_epoch_length(loader: object) -> int | None:
    """Returns how many batches Lightning takes in an epoch if it is saving or loading `loader`, or else None.

    No one rule can serve: given a state saved after batch 8 of 10, a plain loop needs the last two, while
    Lightning with `limit_train_batches=8` needs a whole new epoch, and both make the same calls.
    So we look for its `CombinedLoader` among the callers, by that class's public interface alone.
    """
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        is_lightning = "lightning" in frame.f_globals.get("__name__", "")
        caller: Any = frame.f_locals.get("self") if is_lightning else None
        if hasattr(type(caller), "flattened") and any(each is loader for each in caller.flattened):
            # It tells its length only once it is iterated, which must not start the real loaders.
            twin: Any = copy.copy(caller)
            twin.flattened = [range(ENDLESS)] * len(twin.flattened)
            return len(iter(twin))
    return None


def is_read_by_accelerate() -> bool:
    """Returns whether accelerate is reading the property that calls this, to build its own loader from ours.

    No one rule can serve: users must find their own object in `loader.dataset`, while accelerate, which
    keeps nothing else of ours that could catch a dataset's errors, needs a wrapper there.
    """
    return sys._getframe(2).f_globals.get("__name__", "").startswith("accelerate.")
