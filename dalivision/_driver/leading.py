"""Calls the transforms at the start of a list that are not worth tracing.

Setting up a tracer costs more than a few light callables do, and the rest of the list may then have a plan.
"""

from collections.abc import Sequence
from typing import Any

from .._base.options import Transform
from .._eager.profitability import gains_of, unprofitable_end
from .._io.frames import Pixels
from .._trace.fallback import add_hint, add_hint_for_pil_code


def run_leading_fallbacks(transforms: Sequence[Transform], value: Any) -> tuple[Sequence[Transform], Any]:
    """Directly calls the leading transforms not worth tracing. Returns the other transforms and the value."""
    if not (gains := gains_of(transforms)):
        return transforms, value
    listed, index = list(transforms), 0
    try:
        while index < len(gains) and isinstance(value, Pixels):
            end = index + 1 if gains[index] is None else unprofitable_end(listed, gains, index, value)
            if not end:
                break
            while index < end:
                value, index = listed[index](value), index + 1
    except AttributeError as error:
        add_hint_for_pil_code(error)
        raise
    except (TypeError, ValueError) as error:
        if gains[index] is not None:
            add_hint(error, listed[index], value)
        raise
    return listed[index:], value
