"""The pixels of a batch that was traced once."""

import functools
import itertools
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from .._backends.backend import Group, Tensors
from .._backends.loading import fault_of
from .._backends.render import as_kind, compute
from .._base.options import Settings
from .._base.threads import map_on_threads
from .._io.frames import copied
from .._translate.plans import DrawnSamples, Output
from .collate import as_batch, check_sizes, has_custom_collation, is_stackable


class StagedBatch:
    def __init__(self, drawn: DrawnSamples, settings: Settings) -> None:
        self._plan, self._fields, self._sources, self._table = drawn
        self._index, self._outputs, self._settings = self._plan.field, self._plan.outputs, settings
        self._may_share = True

    def __len__(self) -> int:
        return self._table.count

    def drop_bad_files(self) -> dict[int, Exception]:
        found = map_on_threads(fault_of, self._sources, self._settings.threads)  # type: ignore[arg-type]
        kept = [index for index, fault in enumerate(found) if not fault]
        self._fields, self._sources = self._fields.of_samples(kept), [self._sources[index] for index in kept]
        self._table = self._table.of_samples(np.array(kept, int))
        return {index: fault for index, fault in enumerate(found) if fault}

    def each(self) -> list[Any]:
        results = list(map(self._typed, self._outputs, self._compute(stacked=False)))
        columns = list(self._fields.columns)
        columns[self._index] = (
            list(map(list, zip(*results, strict=True))) if self._plan.tracer.views else results[0]
        )
        return list(map(self._fields.sample, zip(*columns, strict=True)))

    def _typed(self, output: Output, tensors: Tensors) -> list[Any]:
        results = list(map(functools.partial(as_kind, output.picture), tensors, self._sources))
        is_given_back = self._table.matrix([self._may_share and output.is_untouched], bool)
        for sample in np.flatnonzero(is_given_back).tolist():
            results[sample] = self._fields.columns[self._index][sample]
        return results

    def collated(self) -> Any:
        pictures, container = [output.picture for output in self._outputs], self._fields.container
        if has_custom_collation() or not all(map(is_stackable, pictures)):
            return default_collate(self.each())
        for *lead, height, width in (picture.shape for picture in pictures):
            if not self._table.is_uniform(height, width):
                check_sizes((*lead, *size) for size in self._table.rows((height, width)))
        images = list(map(as_batch, self._compute(stacked=True), pictures))  # type: ignore[arg-type]
        # torch gives a column of strings back as it makes it: a list in a dict, and otherwise a tuple.
        columns = [
            (images if self._plan.tracer.views else images[0])
            if index == self._index
            else default_collate(list(column) if container is dict else column)  # type: ignore[arg-type]
            for index, column in enumerate(self._fields.columns)
        ]
        return columns if container in (tuple, list) else self._fields.sample(columns)

    def _compute(self, stacked: bool) -> list[Tensors]:
        groups = [Group(output.picture, self._sources, self._table) for output in self._outputs]
        return compute(groups, self._settings, stacked)

    def leaves(self) -> list[object]:
        others = [column for index, column in enumerate(self._fields.columns) if index != self._index]
        return [self._outputs[0].picture, self._sources[0], *itertools.chain(*others)]

    def unshare_results(self) -> None:
        columns = [
            each if index == self._index else copied(each) for index, each in enumerate(self._fields.columns)
        ]
        self._fields = self._fields._replace(columns=columns)  # type: ignore[arg-type]
        self._may_share = False
