"""What a tracer returns: the structure of its samples' results, with slots for the pixels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._backends.backend import Group
from .._base.containers import Structure


class Field:
    """A leaf that has a value for each sample, such as the labels. A tensor holds them as its rows."""

    __slots__ = ("values",)

    def __init__(self, values: Sequence[Any] | torch.Tensor) -> None:
        self.values = values


class Slot:
    """A leaf whose pixels are still to be computed.

    Attributes:
        group: the steps, and each sample's source and random parameters.
        originals: for each sample, the caller's own object if torchvision would return that, or else None.
    """

    __slots__ = ("group", "originals")

    def __init__(self, group: Group, originals: Sequence[Any] = ()) -> None:
        self.group, self.originals = group, originals


class Template(NamedTuple):
    """The results of `size` samples that share one trace. A leaf is a `Slot`, a `Field` or a constant."""

    leaves: list[Any]
    structure: Structure | None
    size: int = 1

    def select(self, rows: Sequence[int]) -> "Template":
        """Returns these traced results for only the samples at the indices `rows`."""

        def pick(values: Any) -> Any:
            return values[list(rows)] if torch.is_tensor(values) else values and [values[n] for n in rows]

        def selected(leaf: Any) -> Any:
            if type(leaf) is Slot:
                picture, sources, table, _ = leaf.group
                return Slot(Group(picture, pick(sources), table.of_samples(rows)), pick(leaf.originals))
            return Field(pick(leaf.values)) if type(leaf) is Field else leaf

        if len(rows) == self.size:
            return self
        return Template(list(map(selected, self.leaves)), self.structure, len(rows))
