"""A call on one sample is a batch of one, once its list has proved to be in steady use."""

from collections.abc import Sequence
from typing import Any

from .._base.errors import NotPlannable
from .._base.forks import no_fork
from .._base.options import Settings, Transform
from .._base.recent import Recent
from .._plan import plans
from .._random.rng import Rng
from .staged_batch import StagedBatch

# Making a plan takes as long as many calls, and finding that there is none a part of one. So a list waits for
# these many calls before either is tried.
PAUSE = 32
_pauses: Recent[tuple[int, ...], int] = Recent(256)  # by the transforms' ids. A stale entry only costs time


def drawn_alone(
    transforms: Sequence[Transform], value: Any, is_varargs: bool, settings: Settings, draws: Rng
) -> StagedBatch | None:
    """If it is None, nothing has been drawn."""
    ids = tuple(map(id, transforms))
    if pause := _pauses.get(ids, PAUSE):
        _pauses.keep(ids, pause - 1)
        return None
    try:
        with no_fork():
            plan, fields = plans.plan_for(transforms, [value], settings, plans.Call(None, is_varargs, True))
            return StagedBatch(plans.draw(plan, fields, transforms, draws, settings), settings)
    except NotPlannable:
        _pauses.keep(ids, PAUSE)
        return None
