"""A plan is one trace that serves a whole batch. It is cached for later batches of the same kind."""

import itertools
from array import array
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import PIL.Image
import torch

from .._backends.backend import Group, Sources
from .._backends.render import backend_for
from .._base.containers import Structure, flatten
from .._base.errors import Declined, NotPlannable
from .._base.options import Settings, Transform
from .._base.recent import Recent
from .._base.versions import must_return_subclass
from .._io.decode import Decode, reading_of
from .._io.encoded import FILE_ERRORS, is_file
from .._io.files import open_files
from .._io.items import find_file
from .._ir.columns import both, negated, require
from .._ir.picture import Picture
from .._ir.steps import Crop, Resize, Switch, takes_any
from .._ir.tape import Tape
from .._random import bulk
from .._random.rng import Rng, has_usual_defaults
from .._registry.registry import walk
from .._trace import tracking
from .._trace.fallback import describe
from .._trace.sample import Sample
from .._trace.template import Field, Slot, Template
from .fields import Fields, fields_of, images_of
from .fingerprint import fingerprint_of, frozen_copy
from .tracer import GeometryField, PlanTracer

# Values in and out. A larger image that comes alone is traced on its own, so that it can be cut into bands.
_LARGEST_ALONE = 2**21


class _Output:
    """A result image of each sample. `is_untouched` says which samples torchvision would return as is."""

    def __init__(self, picture: Picture, is_untouched: bool) -> None:
        self.picture, self.is_untouched = picture, is_untouched


class Plan(NamedTuple):
    """The tape that draws each sample's parameters, and the template of the results.

    Attributes:
        seen, field: the fields that the transforms get, and the one among all that holds the images.
        decodes: whether those are files.
        leaves: an `_Output`, a `GeometryField`, or the index of a field that stays as it is.
    """

    tape: Tape
    seen: slice
    field: int
    decodes: bool
    leaves: list[Any]
    structure: Structure | None


class Match(NamedTuple):
    """A plan, and the samples that it is to run on."""

    plan: Plan
    fields: Fields
    settings: Settings

    def open(self, transforms: Sequence[Transform]) -> tuple[Sources, array]:
        """Returns the samples' images or opened files, and their heights and widths."""
        plan, columns = self.plan, self.fields.columns
        if not plan.decodes:
            return images_of(columns[plan.field])
        decode = next(each for each in walk(transforms) if type(each) is Decode)
        return _open_files(columns[plan.seen], plan.field - plan.seen.start, decode, self.settings)

    def draw(self, inputs: tuple[Sources, array], rng: Rng) -> Template:
        """Draws all samples' parameters as a loop would, and returns their results, with pixels pending."""
        plan, columns, (sources, sizes) = self.plan, self.fields.columns, inputs
        table = bulk.run(plan.tape, len(sources), sizes, rng.generator or torch.default_generator)
        leaves: list[Any] = []
        for leaf in plan.leaves:
            if type(leaf) is _Output:
                originals: Sequence[Any] = ()
                if leaf.is_untouched is not False:
                    flags = table.rows([leaf.is_untouched])
                    originals = [columns[plan.field][n] if flag else None for n, (flag,) in enumerate(flags)]
                leaves.append(Slot(Group(leaf.picture, sources, table), originals))
            elif type(leaf) is GeometryField:
                leaves += map(Field, tracking.geometry_of(leaf.trail, table)) if leaf.is_first else ()
            else:
                leaves.append(Field(columns[leaf]))
        return Template(leaves, plan.structure, table.count)


_plans: Recent[Hashable, Plan | str] = Recent(64)  # a string says why there is none


def match(
    transforms: Sequence[Transform], samples: Any, settings: Settings, key: Hashable, is_single: bool = False
) -> Match:
    """Returns the cached batch-wide trace for these samples, tracing on a miss, or raises `NotPlannable`.

    With a `key`, the transforms get only that item of each sample.
    """
    if not has_usual_defaults():
        raise NotPlannable(
            "torch's default dtype or device has been changed, or a torch.func transform is active"
        )
    fields = fields_of(samples)
    context = (
        settings,
        must_return_subclass(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        torch._C._is_tracing() or torch.autograd.forward_ad._current_level >= 0,
    )
    cache_key = (fingerprint_of(transforms), fields.traits(), key, is_single, context)
    plan = _plans.get(cache_key)
    if plan is None:
        plan = _plans.keep(cache_key, _trace(transforms, fields, key, is_single, settings))
        if is_single:
            raise NotPlannable("its plan is new")  # so that a list that is always edited is seldom traced
    if isinstance(plan, str):
        raise NotPlannable(plan)
    return Match(plan, fields, settings)


def _trace(
    transforms: Sequence[Transform], fields: Fields, key: Hashable, is_single: bool, settings: Settings
) -> Plan | str:
    """Traces the first sample with symbolic parameters. Returns the plan, or why there is none."""
    item = fields.index_of(key)
    seen = slice(0, None) if item is None else slice(item, item + 1)
    firsts, indices = [column[0] for column in fields.columns[seen]], list[Any](range(len(fields.columns)))
    sample = Sample(fields.sample(firsts) if item is None else firsts[0], settings.device)
    sample.open()
    tracer = PlanTracer(sample, settings, len(list(walk(transforms))))
    try:
        tracer.trace(list(map(frozen_copy, transforms)))  # the plan outlives edits to them
    except FileNotFoundError:  # it says nothing about later batches
        raise NotPlannable("a file is missing") from None
    except (NotPlannable, Declined) as refusal:
        return f"of {describe(tracer.transform)}: {refusal}"
    try:
        pictures, whole, first = tracer.results(), cast(Picture, tracer.picture), firsts[tracer.leaf_index]
        labels = [leaf for leaf in sample.leaves if type(leaf) not in (Picture, GeometryField)]
        if list(map(id, labels)) != [
            id(own) for index, own in enumerate(firsts) if index != tracer.leaf_index
        ]:
            raise NotPlannable("the sample is not one image with plain labels")
        if is_single:
            _check_single(tracer, pictures, settings)
        is_shared = bool(tracer.views and (whole.steps or tracer.decodes))

        def output(picture: Picture) -> _Output:
            is_as_given = type(first) is picture.kind and getattr(first, "device", None) == picture.device
            keeps_type = not is_shared and (picture.keeps_info or (is_as_given and not tracer.decodes))
            return _Output(picture, both(keeps_type, negated(takes_any(picture.steps))))

        for picture in pictures if is_shared else ():
            picture.continue_from(whole)
        for picture in (*pictures, *[whole] * is_shared):
            backend_for(picture.device, settings).prepare(picture)
    except (NotPlannable, Declined) as refusal:
        return str(refusal)
    field = seen.start + tracer.leaf_index
    others = (index for index in indices[seen] if index != field)
    result = sample.value(
        [
            output(x) if type(x) is Picture else x if type(x) is GeometryField else next(others)
            for x in sample.leaves
        ]
    )
    sample.close_as(None)  # the plan must not keep the caller's data alive
    if item is not None:
        indices[item] = result
        result = fields.sample(indices)
    return Plan(tracer.scope.tape, seen, field, tracer.decodes, *flatten(result))


def _check_single(tracer: PlanTracer, pictures: Sequence[Picture], settings: Settings) -> None:
    """Raises `Declined` if a one-sample call must not use this trace: a decode, a view or a large image."""
    require(not tracer.decodes, "a batch names a bad file by its index")
    for picture in pictures:
        require(not all(isinstance(x, Crop | Switch | Resize) for x in picture.steps), "it may give a view")
        if settings.threads > 1:
            require(picture.start.values + picture.form.values < _LARGEST_ALONE, "the image is large")


def _open_files(
    columns: list[Sequence[Any]], index: int, decode: Decode, settings: Settings
) -> tuple[Sources, array]:
    """Opens the files of one column, and returns them with their heights and widths."""
    items = columns[index]
    if isinstance(items[0], torch.Tensor | np.ndarray) and not all(map(is_file, items)):
        raise NotPlannable("a sample holds no file")
    may_differ = decode.key is None and sum(is_file(column[0]) for column in columns) > 1
    try:
        if may_differ and any(find_file(row) != index for row in zip(*columns, strict=True)):
            raise NotPlannable("the samples hold their files in different places")
        files = open_files(items, reading_of(decode), settings.threads)
    except (*FILE_ERRORS, ValueError):
        raise NotPlannable("a file is bad, and the samples before it draw first") from None
    sizes = (file.size[::-1] if isinstance(file, PIL.Image.Image) else file.shape[-2:] for file in files)
    return files, array("q", itertools.chain.from_iterable(sizes))
