"""Keeps the steps of the ops that mostly get the same arguments again. Ops are pure, so that is safe.

Without this, the row `tiny` of `bench.table` and the row `resize` of `bench.recipes mixed` take a tenth to a
fifth longer.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import TypeVar, cast

import torch
from torchvision.transforms import InterpolationMode

from .._ir.picture import Many, Picture
from .._ir.steps import Step
from .._registry.registry import Api
from .._trace.tracer import Op

_IMMUTABLE = frozenset({int, float, bool, str, type, type(None), torch.dtype, InterpolationMode})
_MOST_RESULTS = 1024
AnyOp = TypeVar("AnyOp", bound=Op)


def reused(op: AnyOp) -> AnyOp:
    """For an op that reads no setting of torch's, and nothing of the picture but its form, lead and kind."""
    known: dict[Hashable, Sequence[Step]] = {}

    @functools.wraps(op)
    def wrapper(picture: Picture, api: Api, **arguments: object) -> Sequence[Step]:
        values: list[object] = []
        for value in arguments.values():
            values += (*value, type(value)) if type(value) is list or type(value) is tuple else (value,)
        types = tuple(map(type, values))  # an op may take 2 and decline 2.0
        if type(picture.source) is Many or not _IMMUTABLE.issuperset(types):
            return op(picture, api, **arguments)
        key = (picture.form, picture.lead, picture.kind, api is Api.V1, *arguments, *values, types)
        steps = known.get(key)
        if steps is None:
            if len(known) >= _MOST_RESULTS:
                known.clear()
            steps = known[key] = op(picture, api, **arguments)
        return steps

    return cast(AnyOp, wrapper)
