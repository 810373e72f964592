"""The pixels of a batch that was traced once."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from .._backends.backend import Sources
from .._backends.groups import fault_of, give_back_memory, groups_of, with_loaded
from .._backends.render import as_kind
from .._base.forks import no_fork
from .._base.options import Settings
from .._base.threads import map_on_threads
from .._io.frames import copied
from .._ir.columns import Table
from .._translate.plans import Drawn, Output
from .collate import as_batch, check_sizes, has_custom_collation, is_stackable


class StagedBatch:
    def __init__(self, drawn: Drawn, settings: Settings) -> None:
        self._plan, self._fields, self._sources, self._table = drawn
        self._place, self._outputs, self._settings = self._plan.place, self._plan.outputs, settings
        self._may_share = True

    def __len__(self) -> int:
        return self._table.count

    def drop_bad_files(self) -> dict[int, Exception]:
        found = map_on_threads(fault_of, self._sources, self._settings.threads)  # type: ignore[arg-type]
        kept = [place for place, fault in enumerate(found) if not fault]
        self._fields, self._sources = self._fields.of_samples(kept), [self._sources[place] for place in kept]
        self._table = self._table.of_samples(np.array(kept, int))
        return {place: fault for place, fault in enumerate(found) if fault}

    def each(self) -> list[Any]:
        def run(sources: Sources, table: Table, group: slice) -> list[list[torch.Tensor]]:
            return [output.lowered.run(sources, table, self._settings) for output in self._outputs]

        with no_fork():
            parts = zip(*self._compute(run, self._groups()), strict=True)
            results = [self._typed(*pair) for pair in zip(self._outputs, map(_joined, parts), strict=True)]
        columns = list(self._fields.columns)
        views = self._plan.tracer.views
        columns[self._place] = list(map(list, zip(*results, strict=True))) if views else results[0]
        return list(map(self._fields.sample, zip(*columns, strict=True)))

    def _typed(self, output: Output, tensors: list[torch.Tensor]) -> list[Any]:
        results = list(map(functools.partial(as_kind, output.picture), tensors, self._sources))
        for index in np.flatnonzero(
            self._table.matrix([self._may_share and output.is_untouched], bool)
        ).tolist():
            results[index] = self._fields.columns[self._place][index]
        return results

    def collated(self) -> Any:
        if has_custom_collation() or not all(is_stackable(output.picture) for output in self._outputs):
            return default_collate(self.each())
        with no_fork():
            stacks, container = self._stacks(), self._fields.container
        images = [
            as_batch(stack, output.picture) for stack, output in zip(stacks, self._outputs, strict=True)
        ]
        # torch gives a column of strings back as it makes it: a list in a dict, and otherwise a tuple.
        columns = [
            (images if self._plan.tracer.views else images[0])
            if place == self._place
            else default_collate(list(column) if container is dict else column)  # type: ignore[arg-type]
            for place, column in enumerate(self._fields.columns)
        ]
        return columns if container in (tuple, list) else self._fields.sample(columns)

    def _stacks(self) -> list[torch.Tensor]:
        groups, wholes = self._groups(), list[torch.Tensor]()
        for picture, *_ in self._outputs:
            sizes = self._table.matrix(picture.form[1:3], int)
            if (sizes != sizes[0]).any():
                check_sizes((*picture.shape[:-2], *size) for size in sizes.tolist())
            if len(groups) > 1:
                shape = (len(self), *picture.shape[:-2], *sizes[0].tolist())
                wholes.append(torch.empty(shape, dtype=picture.form.dtype, device=picture.device))

        def run(sources: Sources, table: Table, group: slice) -> list[torch.Tensor]:
            return [
                output.lowered.run_stacked(
                    sources, table, self._settings, wholes[n][group] if wholes else None
                )
                for n, output in enumerate(self._outputs)
            ]

        parts = self._compute(run, groups)
        return wholes or parts[0]

    def _groups(self) -> list[slice]:
        if not self._plan.tracer.decodes:
            return [slice(None)]
        return groups_of(self._sources, self._outputs[0].picture.device, self._settings)  # type: ignore[arg-type]

    def _compute(self, run: Callable[[Sources, Table, slice], Any], groups: list[slice]) -> list[Any]:
        """What `run` gives for each group, from the sources of the outputs."""
        shared = self._plan.shared

        def run_group(group: slice, sources: Sources) -> Any:
            table = self._table if len(groups) == 1 else self._table.of_samples(np.arange(len(self))[group])
            return run(shared.run(sources, table, self._settings) if shared else sources, table, group)

        if not self._plan.tracer.decodes:
            return [run_group(groups[0], self._sources)]
        files: Any = self._sources
        parts = [
            with_loaded(functools.partial(run_group, each), files[each], self._settings) for each in groups
        ]
        give_back_memory(files)
        return parts

    def leaves(self) -> list[object]:
        others = [column for place, column in enumerate(self._fields.columns) if place != self._place]
        return [self._outputs[0].picture, self._sources[0], *itertools.chain(*others)]

    def unshare_results(self) -> None:
        columns = [
            each if place == self._place else copied(each) for place, each in enumerate(self._fields.columns)
        ]
        self._fields = self._fields._replace(columns=columns)  # type: ignore[arg-type]
        self._may_share = False


def _joined(parts: Sequence[list[torch.Tensor]]) -> list[torch.Tensor]:
    return list(itertools.chain(*parts))
