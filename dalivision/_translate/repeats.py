"""Spares most samples of a batch their translation, which takes longer than the pixels of a small image.

A translator may return a `Redraw`. That vouches that it has done nothing but add steps to a lone picture,
and that for any other picture of that form it would add the same ones, but for their draws.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .._picture import Picture
from .._sample import BARE, Sample, exact_type
from .._steps import Form, Step
from .draws import is_below

# Makes the transform's draws, and from the steps of an earlier picture returns those for the next.
Redraw = Callable[[Sequence[Step]], Sequence[Step]]
Translate = Callable[[Any, Sample], Redraw | None]


def same_steps(steps: Sequence[Step]) -> Sequence[Step]:
    return steps


def by_chance(p: float) -> Redraw:
    return lambda steps: steps if is_below(p) else ()


class Repeats:
    """What one transform has made of each form of picture."""

    def __init__(self) -> None:
        self.known: dict[tuple[Any, ...], tuple[Redraw, Sequence[Step], Form, type]] = {}

    def translate(self, translate: Translate, transform: Any, sample: Sample, picture: Picture) -> None:
        key = (picture.form, picture.lead, picture.builtin, exact_type(picture), sample.structure is BARE)
        if known := self.known.get(key):
            redraw, steps, form, kind = known
            if steps := redraw(steps):
                picture.steps += steps
                picture.form, picture.original = form, None
                if kind is not picture.kind:
                    picture.become(kind)
            return
        count = len(picture.steps)
        learnt = translate(transform, sample)
        if learnt and sample.only is picture and len(picture.steps) > count:
            self.known[key] = (learnt, picture.steps[count:], picture.form, picture.kind)
