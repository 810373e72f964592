"""The two cases in which the loader has to know who is calling it. Neither framework has a hook for them."""

import copy
import sys
from typing import Any

ENDLESS = sys.maxsize


def lightning_epoch_length(loader: object) -> int | None:
    """How many batches Lightning takes in an epoch, if it is Lightning that saves or loads this loader.

    No one rule serves every caller. Given a state from after an epoch's last step, a plain loop needs an
    empty rest of that epoch, while Lightning needs a whole new one, and both make the same calls. Only the
    public interface of Lightning's `CombinedLoader` is used, so its modules and private names may change.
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
    """Whether accelerate is reading the property that calls this, to build a loader of its own from ours."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith("accelerate.")
