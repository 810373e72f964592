"""A batch's one trace, kept for the next batch that is like it, and the draws that are made from it."""

import copy
import dataclasses
import enum
import math
import threading
import types
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import PIL.Image
import torch

from .._backends.backend import Sources
from .._backends.render import backend_for
from .._base.errors import Declined, NotStaged
from .._base.forks import no_fork
from .._base.options import Settings, Transform
from .._base.versions import must_return_subclass
from .._io.decode import Decode, reading_of
from .._io.encoded import FILE_ERRORS, is_file
from .._io.files import open_files
from .._io.frames import as_rows
from .._io.items import find_file
from .._ir.columns import Table, both, negated
from .._ir.picture import Picture
from .._ir.steps import takes_any
from .._ir.trail import Trail
from . import bulk
from .draws import Draws, has_usual_defaults
from .fallback import describe, untranslated
from .registry import RULES, identity_of, members, rule_of, translated_class, walk
from .sample import Sample
from .staged import Staged
from .survey import Fields, fields_of, images_of

_MOST_PLANS, _MOST_TRIES, _LARGEST_ATTRIBUTE = 64, 3, 1024
_MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module())) - {"_parameters", "_buffers"} | {"transforms"}
_ATOMS = (
    int,
    float,
    str,
    type(None),
    enum.Enum,
    torch.dtype,
    torch.device,
    np.generic,
    type,
    types.FunctionType,
)


@dataclasses.dataclass(eq=False)
class Output:
    """The sample's image, or one of its views."""

    picture: Picture
    is_untouched: bool  # which samples torchvision would return as they came


class Plan(NamedTuple):
    tracer: Staged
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


_plans: dict[Hashable, Plan | str] = {}  # a string says why there is none; the oldest comes first
_plans_lock = threading.Lock()


def plan_for(
    transforms: Sequence[Transform],
    samples: Sequence[Any] | torch.Tensor,
    settings: Settings,
    item: Hashable = None,
    is_varargs: bool = False,
) -> tuple[Plan, Fields]:
    """`item` is the key of all that the transforms get, if that is not the whole sample."""
    if not has_usual_defaults():
        raise NotStaged(
            "torch's default dtype or device has been changed, or a torch.func transform is active"
        )
    recipe, fields = _values_of(transforms), fields_of(samples)
    firsts = [column[0] for column in fields.columns]
    index = fields.index_of(item)
    if is_varargs and len(firsts) == 1:
        raise NotStaged("each sample is a lone argument")
    sample = Sample(fields.sample(firsts) if index is None else firsts[index], settings.device, is_varargs)
    sample.open()
    image = sample.only and (sample.targets[0], sample.only.lead, sample.only.form[::3], sample.only.device)
    context = (
        settings,
        must_return_subclass(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
    )
    arrays = tuple((x.dtype, x.ndim, x.shape[2:]) for x in firsts if type(x) is np.ndarray)
    key = (recipe, fields[1:], index, is_varargs, image, arrays, context)
    with no_fork(), _plans_lock:
        plan = _plans.pop(key, None)
    plan = plan or _trace(transforms, sample, fields, index, settings)
    with no_fork(), _plans_lock:
        _plans[key] = plan
        if len(_plans) > _MOST_PLANS:
            del _plans[next(iter(_plans))]
    if isinstance(plan, str):
        raise NotStaged(plan)
    return plan, fields


def _trace(
    transforms: Sequence[Transform], sample: Sample, fields: Fields, item: int | None, settings: Settings
) -> Plan | str:
    seen = slice(0, None) if item is None else slice(item, item + 1)
    firsts, indices = [column[0] for column in fields.columns[seen]], list[Any](range(len(fields.columns)))
    tracer = Staged(sample, settings)
    try:
        tracer.trace(copy.deepcopy(list(transforms)))  # the plan outlives edits to them
    except (NotStaged, Declined) as refusal:
        return f"of {describe(tracer.transform)}: {refusal}"
    try:
        pictures, whole, first = tracer.results(), cast(Picture, tracer.picture), firsts[tracer.leaf_index]
        labels = [leaf for leaf in sample.leaves if type(leaf) not in (Picture, Trail)]
        if list(map(id, labels)) != [
            id(own) for index, own in enumerate(firsts) if index != tracer.leaf_index
        ]:
            raise NotStaged("the sample is not one image with plain labels")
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
    except (NotStaged, Declined) as refusal:
        return str(refusal)


def draw(
    plan: Plan, fields: Fields, transforms: Sequence[Transform], draws: Draws, settings: Settings
) -> DrawnSamples:
    """Makes the draws of a loop over the samples. If it raises `NotStaged`, they are still to be made."""
    tracer, generator = plan.tracer, draws.generator or torch.default_generator
    if tracer.decodes:
        decode = next(each for each in walk(transforms) if type(each) is Decode)
        sources, sizes = _files_of(fields.columns[plan.seen], tracer.leaf_index, decode, settings)
    else:
        sources, sizes = images_of(fields.columns[plan.field])
    for _ in range(_MOST_TRIES):
        table = Table(len(sources), {tracer.height: sizes[:, 0], tracer.width: sizes[:, 1]})
        try:
            words = tracer.program.run(table, generator)
            with np.errstate(all="ignore"):
                for call in tracer.scope.calls:
                    table[call]
            failures = table.matrix([failure for failure, _ in tracer.scope.failures], np.bool_).any(axis=0)
        except Declined as refusal:
            raise NotStaged(str(refusal)) from None
        if failures.any():
            raise NotStaged(tracer.scope.failures[failures.argmax()][1])
        if bulk.consume(generator, words):
            return DrawnSamples(plan, fields, sources, table)
    raise NotStaged("other threads keep drawing from the same generator")


def _files_of(
    columns: list[Sequence[Any]], index: int, decode: Decode, settings: Settings
) -> tuple[Sources, np.ndarray]:
    items = columns[index]
    if isinstance(items[0], torch.Tensor | np.ndarray) and not all(map(is_file, items)):
        raise NotStaged("a sample holds no file")
    if decode.key is None:
        # Only a file that comes earlier, or the first sample's warning, needs a second look.
        count = len(items) if any(is_file(column[0]) for column in columns[:index]) else 1
        if any(find_file([column[n] for column in columns], decode) != index for n in range(count)):
            raise NotStaged("the samples hold their files in different places")
    try:
        files = open_files(items, reading_of(decode), settings.threads)
    except (*FILE_ERRORS, ValueError):
        raise NotStaged("a file is bad, and the samples before it draw first") from None
    sizes = (file.size[::-1] if isinstance(file, PIL.Image.Image) else file.shape[-2:] for file in files)
    return files, as_rows(sizes, 2)


def _values_of(transforms: Iterable[Transform]) -> Hashable:
    """All that the transforms' translation depends on, so that an edit to one takes effect."""
    recipe: list[object] = []
    for transform in transforms:
        if not rule_of(transform):
            reason = untranslated(transform).reason.split("; ")[0]
            raise NotStaged(f"of {describe(transform)}: it runs in torchvision ({reason})")
        attributes = vars(transform) if type(transform) in RULES else _with_class_data(transform)
        own = [(name, _value_of(x)) for name, x in attributes.items() if name not in _MODULE_ATTRIBUTES]
        operations = tuple(getattr(type(transform), "_AUGMENTATION_SPACE", {}).items())
        recipe += (identity_of(transform), tuple(own), operations, _values_of(members(transform)))
    return tuple(recipe)


def _with_class_data(transform: Transform) -> dict[str, object]:
    """A subclass may have put on its class what torchvision sets on the object."""
    cls = type(transform)
    added = [base for base in reversed(cls.__mro__) if base not in translated_class(cls).__mro__]
    items = (item for base in added for item in vars(base).items() if not item[0].startswith("__"))
    return {name: value for name, value in items if not hasattr(value, "__get__")} | vars(transform)


def _value_of(value: Any) -> object:
    """With its type, since an op may take 2 and decline 2.0."""
    if isinstance(value, _ATOMS):
        return type(value), value
    if isinstance(value, list | tuple):
        return type(value), *map(_value_of, value)
    if isinstance(value, dict):
        return dict, *map(_value_of, value.items())
    is_array = isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and not value.requires_grad)
    if is_array and math.prod(value.shape) <= _LARGEST_ATTRIBUTE:
        return type(value), value.dtype, _value_of(value.tolist())
    raise NotStaged(f"a transform holds a {type(value).__name__}, which might change unnoticed")
