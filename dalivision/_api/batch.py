"""Many samples, each with a draw of its own: first all the draws are made, and then all the pixels."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import default_collate

from .._backends.render import as_kind, render, render_lowered
from .._base import availability
from .._base.errors import NotStaged
from .._base.options import Settings, Transform
from .._io.encoded import is_encoded
from .._io.frames import copied
from .._ir.picture import Picture
from .._translate.batch import Batch
from .._translate.draws import Draws
from .._translate.eager import Remembering
from .._translate.sample import Sample
from .collate import as_batch, check_sizes, collate_pictures, has_custom_collation, is_stackable

if availability.UNAVAILABLE_REASON is None:
    from .._translate import plans

# Fewer samples are traced one by one sooner than their columns are evaluated.
MIN_STAGED_SAMPLES = 4
_HELD = (list, tuple, torch.Tensor)


class DrawnBatch(Protocol):
    """A batch whose draws have been made. Its pixels may be computed on another thread."""

    def each(self) -> list[Any]: ...

    def collated(self) -> Any: ...

    def leaves(self) -> list[object]:
        """Its pictures, their sources and its other leaves; or enough of them to stand for the rest."""

    def unshare_results(self) -> None:
        """Sees to it that what `each` returns shares no memory with the input."""


def draw(
    transforms: Sequence[Transform],
    samples: Any,
    settings: Settings,
    draws: Draws,
    *,
    for_loader: bool = False,
    first_item: bool = False,
) -> DrawnBatch:
    """Makes every draw and runs every foreign callable, as a loop over the samples would.

    With `first_item`, the transforms get only the first item of a tuple or a list. A loader's None is left
    as it is: data sets return it for a bad file, and a `collate_fn` drops it.
    """
    _check_samples(samples)
    if (
        isinstance(samples, _HELD)
        and len(samples) >= MIN_STAGED_SAMPLES
        and not availability.UNAVAILABLE_REASON
    ):
        with contextlib.suppress(NotStaged):
            plan, fields = plans.plan_for(transforms, samples, settings, first_item)
            return StagedBatch(plans.draw(plan, fields, draws, settings), settings)
    batch = Batch(settings, draws)
    place = 0
    for value in _rows(samples, settings) if isinstance(samples, torch.Tensor) else samples:
        is_skipped = for_loader and value is None
        batch.add(_traced(() if is_skipped else transforms, value, batch, place, first_item))
        place += not is_skipped
        if not isinstance(samples, _HELD):  # an iterator may refill a buffer
            batch.before_foreign_code()
    if for_loader and batch.has_run_foreign_code:  # the model may call it again while the batch is computed
        batch.before_foreign_code()
    return EagerBatch(batch)


def _check_samples(samples: object) -> None:
    if isinstance(samples, torch.Tensor):
        if samples.ndim < 4:
            raise ValueError(
                f"a batch as one tensor has the shape (N, ..., C, H, W), not {tuple(samples.shape)}"
            )
        return
    is_many = isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
    if isinstance(samples, dict) or is_encoded(samples) or not is_many:
        raise TypeError(f"batch() takes a sequence of samples, not a single {type(samples).__name__}")


def _rows(stacked: torch.Tensor, settings: Settings) -> Iterator[torch.Tensor | Picture]:
    """The samples of a batch. They are all alike, so only the first is examined."""
    first = None
    for row in stacked:
        if type(row) is torch.Tensor:
            first = first or Picture(row, settings.device)
        yield row if first is None else first.with_source(row)


def _traced(
    transforms: Sequence[Transform], value: Any, batch: Batch, place: int, first_item: bool
) -> Sample:
    is_split = first_item and isinstance(value, tuple | list)
    sample = Sample(value[0] if is_split else value, batch.settings.device)
    if type(value) is Picture:
        sample.open()
    Remembering(sample, batch, place).trace(transforms)
    sample.open()
    if is_split:
        sample.open_as(getattr(value, "_make", type(value))((sample.value(), *value[1:])))
    return sample


class EagerBatch:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def each(self) -> list[Any]:
        samples = self.batch.samples
        pictures = [sample.pictures() for sample in samples]
        results = iter(render(list(itertools.chain(*pictures)), self.batch.settings))
        return [
            sample.with_results([next(results) for _ in own])
            for sample, own in zip(samples, pictures, strict=True)
        ]

    def collated(self) -> Any:
        if not self.batch.samples:
            raise IndexError("an empty batch cannot be collated; collate=False gives an empty list")
        if has_custom_collation():
            return default_collate(self.each())
        return collate_pictures([sample.value() for sample in self.batch.samples], self.batch.settings)

    def leaves(self) -> list[object]:
        leaves = [leaf for sample in self.batch.samples for leaf in sample.leaves]
        return [*leaves, *(leaf.first_source for leaf in leaves if type(leaf) is Picture)]

    def unshare_results(self) -> None:
        for sample in self.batch.samples:
            sample.unshare_results()


class StagedBatch:
    def __init__(self, drawn: "plans.Drawn", settings: Settings) -> None:
        self._plan, self._fields, self._sources, self._table = drawn
        self._place, self._settings = self._plan.tracer.place, settings
        self._may_share = True

    def each(self) -> list[Any]:
        run = self._plan.lowered.run
        tensors = render_lowered(lambda sources: run(sources, self._table, self._settings), self._sources)
        results = list(map(functools.partial(as_kind, self._plan.picture), tensors, self._sources))
        columns = list(self._fields.columns)
        for index in np.flatnonzero(
            self._table.matrix([self._may_share and self._plan.is_untouched], bool)
        ).tolist():
            results[index] = columns[self._place][index]
        columns[self._place] = results
        return list(map(self._fields.sample, zip(*columns, strict=True)))

    def collated(self) -> Any:
        picture, run, container = self._plan.picture, self._plan.lowered.run_stacked, self._fields.container
        if has_custom_collation() or not is_stackable(picture):
            return default_collate(self.each())
        sizes = self._table.matrix(picture.form[1:3], int)
        if (sizes != sizes[0]).any():
            check_sizes((*picture.shape[:-2], *size) for size in sizes.tolist())
        images = render_lowered(lambda sources: run(sources, self._table, self._settings), self._sources)
        # torch gives a column of strings back as it makes it: a list in a dict, and otherwise a tuple.
        columns = [
            as_batch(images, picture)
            if place == self._place
            else default_collate(list(column) if container is dict else column)  # type: ignore[arg-type]
            for place, column in enumerate(self._fields.columns)
        ]
        return columns if container in (tuple, list) else self._fields.sample(columns)

    def leaves(self) -> list[object]:
        others = [column for place, column in enumerate(self._fields.columns) if place != self._place]
        return [self._plan.picture, self._sources[0], *itertools.chain(*others)]

    def unshare_results(self) -> None:
        columns = [
            each if place == self._place else copied(each) for place, each in enumerate(self._fields.columns)
        ]
        self._fields = self._fields._replace(columns=columns)  # type: ignore[arg-type]
        self._may_share = False
