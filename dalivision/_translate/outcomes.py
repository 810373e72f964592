"""What a transform has made of earlier samples of a batch that is traced in turn.

Translating takes longer than the pixels of a small image. But a translator's result depends only on the
picture's form and on its draws, and a coin or a small crop's corner has few values.
"""

from typing import NamedTuple, cast

from .._ir.steps import Form, Step
from .samplers import Sampler

Results = tuple[float, ...]
Drawn = tuple[Sampler, tuple[float, ...], Results]  # with its arguments


class Outcome(NamedTuple):
    """The steps that were added to the picture, and what it then was."""

    steps: tuple[Step, ...]
    form: Form
    kind: type


class Fork(NamedTuple):
    """A draw that the translator makes, and what has followed each of its results."""

    sampler: Sampler
    arguments: tuple[float, ...]
    following: "dict[Results, Fork | Outcome]"


def grown(root: Fork | Outcome | None, path: list[Drawn], outcome: Outcome) -> Fork | Outcome:
    """The tree, with one more way through it."""
    top: dict[Results, Fork | Outcome] = {} if root is None else {(): root}
    following, key = top, cast(Results, ())
    for sampler, arguments, results in path:
        fork = cast(Fork, following.setdefault(key, Fork(sampler, arguments, {})))
        following, key = fork.following, results
    following[key] = outcome
    return top[()]
