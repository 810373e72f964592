"""A batch's one trace, kept for the next batch that is like it, and the draws that are made from it."""

import copy
import dataclasses
import itertools
from array import array
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import PIL.Image
import torch

from .._backends.backend import Sources
from .._backends.render import backend_for
from .._base.errors import Declined, NotPlannable
from .._base.options import Settings, Transform
from .._base.recent import Recent
from .._base.versions import must_return_subclass
from .._io.decode import Decode, reading_of
from .._io.encoded import FILE_ERRORS, is_file
from .._io.files import open_files
from .._io.items import find_file
from .._ir.columns import Table, both, negated, require
from .._ir.picture import Picture
from .._ir.steps import Crop, Resize, Switch, takes_any
from .._ir.trail import Trail
from .._random import bulk
from .._random.rng import Rng, has_usual_defaults
from .._registry.registry import walk
from .._trace.fallback import describe
from .._trace.sample import Sample
from . import fingerprint
from .fields import Fields, fields_of, images_of
from .tracer import PlanTracer

# Values in and out. A larger image that comes alone is traced on its own, so that it can be cut into bands.
_LARGEST_ALONE = 2**21


@dataclasses.dataclass(eq=False)
class Output:
    """The sample's image, or one of its views."""

    picture: Picture
    is_untouched: bool  # which samples torchvision would return as they came


class Plan(NamedTuple):
    tracer: PlanTracer
    seen: slice  # the fields that the transforms get
    outputs: list[Output]
    result: Any  # a sample's. Its leaves are outputs, trails, and the indices of fields that stay as they are

    @property
    def field(self) -> int:
        """The index of the field that holds the images."""
        return self.seen.start + self.tracer.leaf_index


class DrawnSamples(NamedTuple):
    """A batch whose draws have been made."""

    plan: Plan
    fields: Fields
    sources: Sources
    table: Table


class Call(NamedTuple):
    """How the transforms get each sample."""

    item: Hashable = None  # the key of all that they get, if that is not the whole sample
    is_varargs: bool = False
    is_alone: bool = False  # it is a call on one sample, and no batch


_plans: Recent[Hashable, Plan | str] = Recent(64)  # a string says why there is none


def plan_for(
    transforms: Sequence[Transform], samples: Sequence[Any] | torch.Tensor, settings: Settings, call: Call
) -> tuple[Plan, Fields]:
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
    key = (fingerprint.values_of(transforms), fields.traits(), call, context)
    plan = _plans.get(key)
    if plan is None:
        plan = _plans.keep(key, _trace(transforms, fields, call, settings))
        if call.is_alone:
            raise NotPlannable("its plan is new")  # so that no list is traced for each call
    if isinstance(plan, str):
        raise NotPlannable(plan)
    return plan, fields


def _trace(transforms: Sequence[Transform], fields: Fields, call: Call, settings: Settings) -> Plan | str:
    item = fields.index_of(call.item)
    seen = slice(0, None) if item is None else slice(item, item + 1)
    firsts, indices = [column[0] for column in fields.columns[seen]], list[Any](range(len(fields.columns)))
    if call.is_varargs and len(firsts) == 1:
        return "each sample is a lone argument"
    sample = Sample(fields.sample(firsts) if item is None else firsts[0], settings.device, call.is_varargs)
    sample.open()
    tracer = PlanTracer(sample, settings)
    try:
        tracer.trace(copy.deepcopy(list(transforms)))  # the plan outlives edits to them
    except (NotPlannable, Declined) as refusal:
        return f"of {describe(tracer.transform)}: {refusal}"
    try:
        pictures, whole, first = tracer.results(), cast(Picture, tracer.picture), firsts[tracer.leaf_index]
        labels = [leaf for leaf in sample.leaves if type(leaf) not in (Picture, Trail)]
        if list(map(id, labels)) != [
            id(own) for index, own in enumerate(firsts) if index != tracer.leaf_index
        ]:
            raise NotPlannable("the sample is not one image with plain labels")
        if call.is_alone:
            _check_alone(tracer, pictures, settings)
        is_shared = bool(tracer.views and (whole.steps or tracer.decodes))

        def output(picture: Picture) -> Output:
            is_as_given = type(first) is picture.kind and getattr(first, "device", None) == picture.device
            keeps_type = not is_shared and (picture.keeps_info or (is_as_given and not tracer.decodes))
            return Output(picture, both(keeps_type, negated(takes_any(picture.steps))))

        for picture in pictures if is_shared else ():
            picture.continue_from(whole)
        for picture in (*pictures, *[whole] * is_shared):
            backend_for(picture.device, settings).prepare(picture)
        outputs = dict(zip(pictures, map(output, pictures), strict=True))
        others = (index for index in indices[seen] if index != seen.start + tracer.leaf_index)
        result = sample.value(
            [
                outputs[x] if type(x) is Picture else x if type(x) is Trail else next(others)
                for x in sample.leaves
            ]
        )
        sample.close_as(None)  # the plan must not keep the caller's data alive
        if item is not None:
            indices[item] = result
        return Plan(tracer, seen, list(outputs.values()), result if item is None else fields.sample(indices))
    except (NotPlannable, Declined) as refusal:
        return str(refusal)


def _check_alone(tracer: PlanTracer, pictures: Sequence[Picture], settings: Settings) -> None:
    require(not tracer.decodes, "a batch names a bad file by its index")
    for picture in pictures:
        require(not all(isinstance(x, Crop | Switch | Resize) for x in picture.steps), "it may give a view")
        if settings.threads > 1:
            require(picture.start.values + picture.form.values < _LARGEST_ALONE, "the image is large")


def draw(
    plan: Plan, fields: Fields, transforms: Sequence[Transform], draws: Rng, settings: Settings
) -> DrawnSamples:
    """Makes the draws of a loop over the samples. If it raises `NotPlannable`, they are still to be made."""
    tracer, generator = plan.tracer, draws.generator or torch.default_generator
    if tracer.decodes:
        decode = next(each for each in walk(transforms) if type(each) is Decode)
        sources, sizes = _files_of(fields.columns[plan.seen], tracer.leaf_index, decode, settings)
    else:
        sources, sizes = images_of(fields.columns[plan.field])
    return DrawnSamples(plan, fields, sources, bulk.run(tracer.scope.tape, len(sources), sizes, generator))


def _files_of(
    columns: list[Sequence[Any]], index: int, decode: Decode, settings: Settings
) -> tuple[Sources, array]:
    items = columns[index]
    if isinstance(items[0], torch.Tensor | np.ndarray) and not all(map(is_file, items)):
        raise NotPlannable("a sample holds no file")
    if decode.key is None:
        # Only a file that comes earlier, or the first sample's warning, needs a second look.
        count = len(items) if any(is_file(column[0]) for column in columns[:index]) else 1
        if any(find_file([column[n] for column in columns], decode) != index for n in range(count)):
            raise NotPlannable("the samples hold their files in different places")
    try:
        files = open_files(items, reading_of(decode), settings.threads)
    except (*FILE_ERRORS, ValueError):
        raise NotPlannable("a file is bad, and the samples before it draw first") from None
    sizes = (file.size[::-1] if isinstance(file, PIL.Image.Image) else file.shape[-2:] for file in files)
    return files, array("q", itertools.chain.from_iterable(sizes))
