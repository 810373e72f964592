"""A batch that has been traced, by either tracer, and whose pixels are still to be computed."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

from .._backends import render
from .._backends.backend import Group
from .._backends.loading import fault_of
from .._base.containers import Structure, copy_containers, is_builtin, is_same_structure, leaves_of, unflatten
from .._base.options import Settings
from .._base.threads import map_on_threads
from .._base.versions import must_return_subclass
from .._io.frames import copied
from .._ir.columns import ONE_SAMPLE
from .._ir.picture import PIL_IMAGE, Picture
from .._lazy.stacks import StackState, allocate_batch
from .._trace.targets import with_channels_last
from .._trace.template import Field, Slot, Template

# The memory for the results: by slot, a tensor for each sample; and by the index of a leaf, a whole batch.
Outputs = dict[Slot | StackState | int, Any]
Column = tuple[Any, ...]  # one leaf of each template
_STOCK_COLLATION = {
    k: f for k, f in default_collate_fn_map.items() if getattr(f, "__module__", None) == collate.__module__
}


class PendingBatch:
    """The templates of a batch's results. Any thread may compute it.

    Attributes:
        collates: the results are collated, as by `default_collate`, and not listed.
        indices: the position in the request of each sample that it holds.
        has_run_user_code: whether a fallback or a user's callable ran while it was traced.
    """

    __slots__ = ("_columns", "collates", "has_run_user_code", "indices", "settings", "templates")

    def __init__(
        self,
        templates: list[Template],
        indices: Sequence[int],
        settings: Settings,
        collates: bool,
        has_run_user_code: bool = False,
    ) -> None:
        self.templates, self.indices, self.settings, self.collates = templates, indices, settings, collates
        self.has_run_user_code = has_run_user_code
        self._columns: list[Column] | None = None  # if it is being collated leaf by leaf

    def groups(self) -> list[Group]:
        """Returns all the pixel work of the batch, as groups of images that share their steps."""
        return [group for each in self.templates for group in _groups_of(each.leaves)]

    def allocate(self) -> tuple[Outputs, list[Group]]:
        """Allocates the output tensors, and returns them with the groups of images to compute into them."""
        self._columns = self._find_columns() if self.collates else None
        outputs = self._allocate_stacks(self._columns) if self._columns else {}
        groups: list[Group] = []
        rows = {n: batch.unbind() for n, batch in outputs.items()} if len(self.templates) > 1 else {}
        for index, column in enumerate(self._columns or ()):
            if type(column[0]) is StackState and (batch := allocate_batch(column)):
                outputs[index] = batch[0]
                groups += batch[1]
        start = 0
        for leaves, _, size in self.templates:
            for index, slot in enumerate(leaves):
                if type(slot) is StackState and index not in outputs:
                    outputs[slot], frames = slot.allocate()
                    groups += frames
                if type(slot) is not Slot:
                    continue
                picture, sources, table, _ = slot.group
                if index in outputs:  # each sample is written straight to its row
                    own = rows[index][start : start + size] if rows else outputs[index]
                    groups.append(Group(picture, sources, table, own))
                elif table is not ONE_SAMPLE or (view := render.view_of_input(picture)) is None:
                    groups.append(render.with_outputs(slot.group, False, self.settings.channels_last))
                    outputs[slot] = groups[-1].outputs
                else:
                    slot.originals = [view]
            start += size
        return outputs, groups

    def _allocate_stacks(self, columns: list[Column]) -> Outputs:
        """Allocates a batch tensor for each image leaf that can be stacked. Raises if its shapes differ."""
        stacks: Outputs = {}
        for index, column in enumerate(columns):
            if type(column[0]) is Slot and _can_stack(column):
                shape = (len(self.indices), *_common_shape(slot.group for slot in column))
                stacks[index] = render.empty(column[0].group.picture, shape, self.settings.channels_last)
        return stacks

    def _find_columns(self) -> list[Column] | None:
        """Transposes the results into a tuple for each leaf, or returns None if they can't be collated so."""
        if not self.indices:
            raise IndexError("an empty batch cannot be collated; collate=False gives an empty list")
        first, *others = [each.structure for each in self.templates]
        if _has_custom_collation() or not is_builtin(first):
            return None
        if others and not all(is_same_structure(first, other) for other in others):
            return None
        return list(zip(*[each.leaves for each in self.templates], strict=True))

    def assemble(self, outputs: Outputs) -> Any:
        """Returns the results, in their containers, once the outputs have been written."""
        channels_last = self.settings.channels_last
        if self._columns is not None:
            batch = _collate_columns(enumerate(self._columns), self.templates[0].structure, outputs)
        else:
            samples: list[Any] = []
            for template in self.templates:
                samples += _samples_of(template, outputs)
            if channels_last:
                samples = [with_channels_last(sample, leaves_of(sample, True), 4) for sample in samples]
            if not self.collates:
                return samples
            batch = _collate(samples)
        return with_channels_last(batch, leaves_of(next(self.samples()), True), 3) if channels_last else batch

    def fill(self, convert: Callable[[list[Picture]], list[Any]]) -> Any:
        """Returns the only sample's result, with its pending images replaced by what `convert` returns."""
        ((leaves, structure, _),) = self.templates
        leaves = [leaf.materialize(is_forced=False) if type(leaf) is StackState else leaf for leaf in leaves]
        images = iter(convert([group.picture for group in _groups_of(leaves)]))
        return unflatten([next(images) if type(leaf) is Slot else leaf for leaf in leaves], structure)

    def samples(self) -> Iterator[Any]:
        """Yields one example result for each trace, with uncomputed placeholders for its images."""
        for leaves, structure, _ in self.templates:
            yield unflatten(list(map(_stand_in, leaves)), structure)

    def leaves(self) -> list[Any]:
        """Returns all that computing the batch reads: pending images, their sources and other leaves."""
        found: list[Any] = []
        for leaf in itertools.chain.from_iterable(each.leaves for each in self.templates):
            if type(leaf) in (Slot, StackState):
                for picture, sources, *_ in _groups_of([leaf]):
                    found += (picture, *(sources if picture.starts_from_files else sources[:1]))
            elif type(leaf) is not Field:
                found += leaves_of(leaf)
            elif not isinstance(leaf.values, torch.Tensor):
                found += leaf.values
        return found

    def unshare(self) -> None:
        """Copies, now or as a pending step, each result that would otherwise alias the input."""
        for leaves, *_ in self.templates:
            for index, leaf in enumerate(leaves):
                if type(leaf) is Slot:
                    leaf.group.picture.unshare_result()
                    leaf.originals = ()
                else:
                    leaves[index] = Field(copied(leaf.values)) if type(leaf) is Field else copied(leaf)

    def drop_bad_files(self) -> dict[int, Exception]:
        """Removes the samples whose files cannot be decoded, and returns their errors by position."""
        groups = [group for group in self.groups() if group.picture.starts_from_files]
        files = {id(file): file for group in groups for file in group.sources}
        found = map_on_threads(fault_of, list(files.values()), self.settings.threads)
        errors = dict(zip(files, found, strict=True))
        faults, templates, positions = {}, [], iter(self.indices)
        for template in self.templates:
            columns, kept = [group.sources for group in _groups_of(template.leaves)], []
            for row, position in zip(range(template.size), positions, strict=False):
                if error := next(filter(None, (errors.get(id(column[row])) for column in columns)), None):
                    faults[position] = error
                else:
                    kept.append(row)
            templates += [template.select(kept)] if kept else []
        self.templates, self.indices = templates, [index for index in self.indices if index not in faults]
        return faults


def _groups_of(leaves: Iterable[Any]) -> Iterator[Group]:
    """Yields the pixel work (steps, sources and parameters) of each pending image among the leaves."""
    for leaf in leaves:
        if type(leaf) is Slot:
            yield leaf.group
        elif type(leaf) is StackState:
            yield from map(render.group_of, leaf.own_pictures())


def _stand_in(leaf: Any) -> Any:
    """Returns a traced leaf's value for the first sample, with a placeholder if its pixels are pending."""
    if type(leaf) is StackState:
        return torch.empty(leaf.contents.shape, device="meta").as_subclass(leaf.kind)
    return leaf.group.picture if type(leaf) is Slot else leaf.values[0] if type(leaf) is Field else leaf


def _samples_of(template: Template, outputs: Outputs) -> Iterable[Any]:
    """Returns the final result of each sample of one trace, with its images taken from `outputs`."""
    if template.structure is None:
        return _values_of(template.leaves[0], outputs)
    rows = zip(*[_values_of(leaf, outputs) for leaf in template.leaves], strict=True)
    return (unflatten(row, template.structure) for row in (rows if template.leaves else [()]))


def _values_of(leaf: Any, outputs: Outputs) -> Sequence[Any]:
    """Returns each sample's final value for one traced leaf, taking computed images from `outputs`."""
    if type(leaf) is Field:
        return list(map(torch.clone, leaf.values)) if isinstance(leaf.values, torch.Tensor) else leaf.values
    if type(leaf) is not Slot:
        return (leaf.finish(outputs[leaf]) if type(leaf) is StackState else leaf,)
    if leaf not in outputs:
        return leaf.originals
    picture, sources, table, _ = leaf.group
    values = outputs[leaf]
    if picture.kind is not torch.Tensor:
        values = list(map(render.as_kind, itertools.repeat(picture), values, sources, table.registers))
    if leaf.originals:
        return [new if old is None else old for old, new in zip(leaf.originals, values, strict=True)]
    return values


def _can_stack(column: Sequence[Any]) -> bool:
    """Returns whether these leaves are all tensors to be computed, of one dtype and on one device."""
    pictures = [leaf.group.picture for leaf in column if type(leaf) is Slot]
    traits = {
        (p.form.dtype, p.device) if p.kind is not PIL_IMAGE and not p.unsupported_reason else None
        for p in pictures
    }
    return len(pictures) == len(column) and len(traits) == 1 and None not in traits


def _collate_columns(
    columns: Iterator[tuple[int, Column]], structure: Structure | None, outputs: Outputs, holder: type = list
) -> Any:
    """Collates the next leaves of `columns` into the containers that `default_collate` makes of `structure`.

    torch returns strings in the `holder` that it has gathered them in: a list for a dict, or else a tuple.
    """
    if structure is not None:
        kind, keys, children, prototype = structure
        children, holder = (
            (None,) * children if isinstance(children, int) else children,
            list if keys else tuple,
        )
        items = [_collate_columns(columns, child, outputs, holder) for child in children]
        return items if kind is tuple else unflatten(items, Structure(kind, keys, len(items), prototype))
    index, column = next(columns)
    if index in outputs:
        return (
            outputs[index].as_subclass(column[0].group.picture.kind)
            if must_return_subclass() and type(column[0]) is Slot
            else outputs[index]
        )
    if type(column[0]) is Field and isinstance(column[0].values, torch.Tensor):
        return column[0].values
    return _collate(holder(itertools.chain.from_iterable([_values_of(leaf, outputs) for leaf in column])))


def _collate(samples: Any) -> Any:
    """Returns `default_collate(samples)`, but names the cure if sizes differ, and modifies no sample."""
    # torch writes to shallow copies of the first sample's containers, which may share the originals' storage.
    if (first := copy_containers(samples[0])) is not samples[0]:
        samples = type(samples)([first, *samples[1:]])
    is_stock = default_collate_fn_map.get(torch.Tensor) is collate_tensor_fn
    checked: dict[Any, Any] = {torch.Tensor: _stack} if is_stock else {}
    return collate(samples, collate_fn_map=default_collate_fn_map | checked)


def _stack(tensors: Any, collate_fn_map: object) -> Any:
    """Stacks tensors with `default_collate`, but raises an error with advice if their shapes differ."""
    _check_shapes([tuple(each.shape) for each in tensors if isinstance(each, torch.Tensor)])
    return default_collate(tensors)


def _common_shape(groups: Iterable[Group]) -> Sequence[int]:
    """Returns the output shape that all these pending images share, or raises if they differ."""
    shapes: list[Any] = []
    for picture, _, table, _ in groups:
        shape = picture.shape
        if table is ONE_SAMPLE:
            shapes.append(shape)
        else:
            shapes += [map(table.first, shape)] if table.is_uniform(*shape[-2:]) else table.rows(shape)
    return _check_shapes(list(map(tuple, shapes)))


def _check_shapes(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Returns the first shape, or raises if another differs."""
    for index, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise RuntimeError(
                f"outputs of unequal size cannot be stacked: sample 0 gives {shapes[0]} and sample {index} "
                f"gives {shape}. Crop or resize them to one size, or get a list with "
                "batch(..., collate=False), or with a collate_fn in a DataLoader."
            )
    return shapes[0]


def _has_custom_collation() -> bool:
    """Returns whether the user has told `default_collate` what to do with a tensor, array or container."""
    added = default_collate_fn_map.keys() - _STOCK_COLLATION.keys()
    return not _STOCK_COLLATION.items() <= default_collate_fn_map.items() or any(
        isinstance(kind, type) and issubclass(kind, (torch.Tensor, np.ndarray, tuple, list, dict))
        for kind in added
    )
