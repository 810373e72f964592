"""The pixels of a batch that was traced once."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from .._backends.backend import Group, Tensors
from .._backends.loading import fault_of
from .._backends.render import as_kind, compute
from .._base.options import Settings
from .._base.threads import map_on_threads
from .._io.frames import copied
from .._ir.trail import Trail
from .._plan.plans import DrawnSamples, Output
from .._trace.geometry import Geometry, geometry_of
from .collate import as_batch, check_sizes, has_custom_collation, is_stackable
from .layout import in_memory_format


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
        self._table = self._table.of_samples(kept)
        return {index: fault for index, fault in enumerate(found) if fault}

    def each(self) -> list[Any]:
        samples = self._values_of(self._plan.result, self._compute(stacked=False))
        return [in_memory_format(sample, self._settings) for sample in samples]

    def _values_of(self, part: Any, results: dict[Output, Tensors]) -> Iterable[Any]:
        """What each sample has in the place of a part of the plan's result."""
        if type(part) is int:
            return self._fields.columns[part]
        if type(part) is Output:
            return self._typed(part, results[part])
        if type(part) is Trail:
            return map(Geometry, *(map(torch.clone, field) for field in geometry_of(part, self._table)))
        if type(part) is dict:
            return (
                dict(zip(part, row, strict=True)) for row in self._values_of(list(part.values()), results)
            )
        return map(type(part), zip(*(self._values_of(item, results) for item in part), strict=True))

    def _typed(self, output: Output, tensors: Tensors) -> list[Any]:
        results = list(map(functools.partial(as_kind, output.picture), tensors, self._sources))
        if self._may_share and output.is_untouched is not False:
            for sample, (is_untouched,) in enumerate(self._table.rows([output.is_untouched])):
                if is_untouched:
                    results[sample] = self._fields.columns[self._index][sample]
        return results

    def collated(self) -> Any:
        pictures = [output.picture for output in self._outputs]
        if has_custom_collation() or not all(map(is_stackable, pictures)):
            samples = self.each()
            return in_memory_format(default_collate(samples), self._settings, samples[0])
        for *lead, height, width in (picture.shape for picture in pictures):
            if not self._table.is_uniform(height, width):
                check_sizes((*lead, *size) for size in self._table.rows((height, width)))
        batch = self._batch_of(self._plan.result, self._compute(stacked=True), tuple)
        if not self._settings.channels_last:
            return batch
        parts = tree_leaves(self._plan.result)
        first = [self._fields.columns[x][0] if type(x) is int else getattr(x, "picture", None) for x in parts]
        return in_memory_format(batch, self._settings, first)

    def _batch_of(self, part: Any, results: dict[Output, Any], column_type: type) -> Any:
        """torch gives a column of strings back as it makes it: a list in a dict, and otherwise a tuple."""
        if type(part) is int:
            return default_collate(column_type(self._fields.columns[part]))
        if type(part) is Output:
            return as_batch(results[part], part.picture)
        if type(part) is Trail:
            return geometry_of(part, self._table)
        if type(part) is dict:
            return {key: self._batch_of(item, results, list) for key, item in part.items()}
        return [self._batch_of(item, results, tuple) for item in part]

    def _compute(self, stacked: bool) -> dict[Output, Tensors]:
        groups = [Group(output.picture, self._sources, self._table) for output in self._outputs]
        return dict(zip(self._outputs, compute(groups, self._settings, stacked), strict=True))

    def leaves(self) -> list[object]:
        others = [column for index, column in enumerate(self._fields.columns) if index != self._index]
        sources = self._sources if self._plan.tracer.decodes else self._sources[:1]
        return [self._outputs[0].picture, *sources, *itertools.chain(*others)]

    def unshare_results(self) -> None:
        columns = [
            each if index == self._index else copied(each) for index, each in enumerate(self._fields.columns)
        ]
        self._fields = self._fields._replace(columns=columns)  # type: ignore[arg-type]
        self._may_share = False
