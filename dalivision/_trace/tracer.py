"""The tracer protocol. A translator draws parameters, branches and applies ops only through its tracer."""

import abc
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torchvision.transforms import functional as v1_functional
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as v2_functional
from torchvision.transforms.v2 import query_chw, query_size
from torchvision.tv_tensors import Mask

from .._backends.render import backend_for
from .._base.containers import call_on_plain_containers, leaves_of
from .._base.errors import Declined
from .._base.options import Settings, Transform
from .._base.versions import fill_for_type, must_return_subclass
from .._io.decode import Decode
from .._io.frames import from_array
from .._io.video.decode import DecodeVideo
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import Convert, Copy, Erase, Step, Switch
from .._ir.strides import FunctionalCall
from .._ir.trail import Trail
from .._random import samplers
from .._random.samplers import Sampler
from .._registry.registry import Api, KnownRules, Rule, rule_of
from . import masks, tracking
from .fallback import Fallback, untranslated
from .sample import Sample, as_meta, exact_type

# It takes a picture, the API, and the arguments of the torchvision functional of its name.
Op = Callable[..., Sequence[Step]]
Body = Callable[[], object]
Result = TypeVar("Result")


class Observer:
    """Callbacks for `explain` and `preview`. With an observer, `strict` reports and does not raise."""

    def entered(self, transform: Transform, sample: Sample) -> None:
        """Called before a transform is traced."""

    def fell_back(self, fallback: Fallback) -> None:
        """Called when some of the current transform's work falls back to torchvision or to user code."""

    def materialized(self, pictures: Sequence[Picture]) -> None:
        """Called when pending images are computed early, before the last transform."""

    def placed_masks(self, refusal: str | None) -> None:
        """Called when an op meets a mask, with the reason if that falls back to torchvision."""

    def traced_user_code(self, steps: Sequence[Step], forced: Sequence[Any]) -> None:
        """Called after user code ran on lazy images, with its steps and its calls that materialized one."""

    def aside(self) -> AbstractContextManager[None]:
        """Returns a context for tracing whose results are discarded, such as a branch that is not taken."""
        return nullcontext()


class Tracer(abc.ABC):
    """Takes a sample through transforms. Subclasses differ in whether drawn numbers are concrete or symbolic.

    Attributes:
        transform, api: the transform that is being translated, and where its class is from.
        is_tracking, last_fallback: whether it is inside a `Track`, and what may have broken the trail there.
    """

    def __init__(
        self, sample: Sample, settings: Settings, rules: KnownRules, observer: Observer | None = None
    ) -> None:
        self.sample, self.settings, self._rules, self.observer = sample, settings, rules, observer
        self.transform: Any = None
        self.api = Api.V2
        self.is_tracking = False
        self.last_fallback: Fallback | None = None

    @abc.abstractmethod
    def draw(self, sampler: Sampler, *arguments: float) -> tuple[Any, ...]:
        """Draws random parameters with a sampler, and returns them."""

    @abc.abstractmethod
    def draw_with(self, function: Callable[[], Result]) -> Result:
        """Calls code that uses the RNG itself, such as `make_params`, and returns its result."""

    @abc.abstractmethod
    def draw_compiled(self, sampler: Sampler, *arguments: float) -> Sequence[int]:
        """Draws with a compiled-only sampler. If it raises `NotPlannable`, the RNG is untouched."""

    @abc.abstractmethod
    def draw_or_undo(self, function: Callable[[], Result], device: torch.device) -> Result:
        """Like `draw_with`, but restores the RNG of the CPU and of `device` if the function declines."""

    @abc.abstractmethod
    def when(self, flag: bool, body: Body) -> None:
        """Traces `body` for the samples whose flag is true."""

    @abc.abstractmethod
    def switch(self, index: int, branches: Sequence[Body]) -> None:
        """Traces the branch that a drawn index selects."""

    @abc.abstractmethod
    def refuse_if(self, is_wrong: bool, refuse: Body) -> None:
        """Calls `refuse`, which raises torchvision's own error, if the condition holds."""

    @abc.abstractmethod
    def open_file(self, t: Decode | DecodeVideo) -> None:
        """Replaces the sample's path or encoded bytes with a pending image that `t` is to decode."""

    def open_array(self, array: np.ndarray) -> Picture:
        """Wraps an HWC NumPy array from the sample as a pending CHW image with no steps yet."""
        return self.picture_of(from_array(array))

    @abc.abstractmethod
    def trace_views(self, index: int, views: Sequence[Transform]) -> None:
        """Traces each of `views` on the sample's leaf at `index`, and replaces it with their results."""

    @abc.abstractmethod
    def trace_one_of(self, transforms: Sequence[Transform], weights: Sequence[float]) -> None:
        """Traces one of the transforms, chosen as by `torch.multinomial`."""

    @abc.abstractmethod
    def trace_shuffled(self, transforms: Sequence[Transform]) -> None:
        """Traces the transforms in an order that is drawn as by `torch.randperm`."""

    def trace_apart(self, value: object, transform: Transform) -> Sample:
        """Traces a transform on `value` as a separate sample, and returns that sample."""
        outer, self.sample = self.sample, Sample(value, self.settings.device)
        if type(value) is Picture:
            self.sample.open()
        was_tracking, self.is_tracking = self.is_tracking, False
        self.trace([transform])
        inner, self.sample, self.is_tracking = self.sample, outer, was_tracking
        return inner

    def trace_tracked(self, transforms: Sequence[Transform], geometry: Callable[..., object]) -> None:
        """Traces the transforms, and pairs the result with `geometry(matrix, input size, output size)`."""
        track, was_tracking = self.transform, self.is_tracking
        outer = tracking.trail_of(self.sample) if was_tracking else None
        try:
            tracking.start(self.sample)
        except Declined as refusal:
            self.refuse_tracking(track, str(refusal))
        self.is_tracking = True
        self.trace(transforms)
        self.is_tracking, trail = was_tracking, tracking.trail_of(self.sample)
        if trail is None:
            self.refuse_tracking(track, "the sample holds no image")
        for image in tracking.images_of(self.sample):
            image.trail = trail.continuing(outer) if was_tracking else None
        self.sample.open_as((self.sample.value(), geometry(*self.geometry_of(trail))))

    @abc.abstractmethod
    def geometry_of(self, trail: Trail) -> Sequence[object]:
        """Returns the input-to-output coordinate matrix and both image sizes that `Track` recorded."""

    @abc.abstractmethod
    def refuse_tracking(self, transform: Transform, reason: str) -> NoReturn:
        """Raises because `Track` cannot describe this transform by a coordinate matrix."""

    @abc.abstractmethod
    def materialize_all(self, pictures: Sequence[Picture]) -> list[Any]:
        """Computes pending images now and returns them, for a transform that needs their pixels."""

    @abc.abstractmethod
    def record_fallback(self, fallback: Fallback) -> None:
        """Records that the current transform falls back, wholly or in part. Raises under `strict`."""

    @abc.abstractmethod
    def fall_back_transform(self, fallback: Fallback) -> None:
        """Calls the current transform itself on the sample, in place of translating it."""

    @abc.abstractmethod
    def call_with_own_parameters(self) -> None:
        """Traces a subclass that overrides `get_params` or `make_params`, by running that override."""

    def fall_back_leaf(self, leaf: object, function: Callable[[Any], object], fallback: Fallback) -> object:
        """Materializes one leaf, and returns what torchvision's `function` gives for it."""
        result = function(self.materialize(leaf))
        self.record_fallback(fallback)
        return result

    def trace(self, transforms: Iterable[Transform]) -> None:
        """Draws each transform's random parameters, and appends its steps to the sample's pending images."""
        for transform in list(transforms):
            self._trace_in_track(transform) if self.is_tracking else self.trace_one(transform)

    def _rule_of(self, transform: Transform) -> Rule | None:
        """Returns the transform's translation rule, cached by its id, or None if it must fall back."""
        if (known := self._rules.get(id(transform))) is None:
            known = self._rules[id(transform)] = transform, rule_of(transform)
        return known[1]

    def trace_one(self, transform: Transform, fallback: Fallback | None = None) -> None:
        """Translates a transform, or falls back if it cannot be translated or a `fallback` is given."""
        rule, sample, self.transform = self._rule_of(transform), self.sample, transform
        if self.observer is not None:
            self.observer.entered(transform, sample)
        if rule is None or fallback:
            self.fall_back_transform(fallback if rule and fallback else untranslated(transform))
            return
        self.api = rule.api
        if rule.opens_sample and not sample.is_open:
            if self.try_on_stacks():
                return
            sample.open()
        if rule.api is Api.V1 and rule.needs_picture and not sample.is_bare:
            self.fall_back_transform(Fallback("a v1 transform takes a single image"))
        elif sample.unpacks and not sample.is_tuple:
            self.fall_back_transform(Fallback("the transform before it did not return a tuple"))
        elif rule.needs_picture and sample.only is None and (fallback := _lack_of_picture(sample)):
            self.fall_back_transform(fallback)
        else:
            rule.translate(transform, self)

    def try_on_stacks(self) -> bool:
        """Hook: calls the transform itself on a lazy `torch.stack` result. Returns whether it did."""
        return False

    def _trace_in_track(self, transform: Transform) -> None:
        """Traces a transform inside `Track`, and raises if no coordinate matrix describes its effect."""
        before, self.last_fallback = tracking.trail_of(self.sample), None
        count = len(tracking.images_of(self.sample))
        self.trace_one(transform)
        try:
            if self._rule_of(transform) is None and untranslated(transform).is_foreign:
                tracking.check_unambiguous(self.sample)
            tracking.check_trail(self.sample, transform, before, count, self.last_fallback)
        except Declined as refusal:
            self.refuse_tracking(transform, str(refusal))

    def can_trace_with(self, settings: Settings) -> bool:
        """Returns whether a nested Compose's device and operators allow tracing it inline in this call."""
        return settings.device in (None, self.settings.device) and settings.builtin <= self.settings.builtin

    def trace_with(self, transforms: Sequence[Transform], settings: Settings) -> None:
        """Traces a nested Compose's list with its `lazy` and `strict` added to this call's."""
        outer = self.settings
        self.settings = outer._replace(
            lazy=outer.lazy or settings.lazy, strict=outer.strict or settings.strict
        )
        self.trace(transforms)
        self.settings = outer

    def runs_as(self, settings: Settings) -> bool:
        """Returns whether these settings equal this call's, ignoring `channels_last`."""
        return settings._replace(channels_last=self.settings.channels_last) == self.settings

    def branches_of(self, transforms: Iterable[Transform]) -> list[Body]:
        """Returns a function for each transform that traces it, for `switch`."""
        return [functools.partial(self.trace, [transform]) for transform in transforms]

    def by_chance(self, chance: float, body: Body, coin: Sampler = samplers.coin) -> None:
        """Traces `body` with this probability."""
        self.when(self.draw(coin, chance)[0], body)

    def uniform(self, bounds: Sequence[float]) -> float:
        """Draws a float between two bounds."""
        return self.draw(samplers.uniform, bounds[0], bounds[1])[0]

    def below(self, bound: int) -> int:
        """Draws an int from 0 to `bound - 1`."""
        return self.draw(samplers.below, bound)[0]

    def make_params(self) -> dict[str, Any]:
        """Calls the current v2 transform's own `make_params`, and returns its parameters."""
        return self.draw_with(lambda: self.transform.make_params(self.sample.meta_targets()))

    @property
    def leaves(self) -> Sequence[Any]:
        """The flattened sample, with pending images (`Picture`s) in place of its images."""
        return self.sample.leaves

    @property
    def targets(self) -> list[Any]:
        """The sample's leaves that a v2 transform acts on: images, masks, boxes and key points."""
        return [self.sample.leaves[index] for index in self.sample.targets]

    @property
    def image(self) -> Picture | None:
        """The sample's pending image or clip, or None if it is unsupported or not all that v2 acts on."""
        return self.sample.only

    @property
    def argument(self) -> Any:
        """What a v1 transform takes: the one leaf of a sample that is in no container, or else None."""
        return self.sample.leaves[0] if self.sample.is_bare else None

    def takes_one_argument(self) -> bool:
        """Returns whether the call has one argument. If not, it falls back, so that the transform raises."""
        if self.sample.unpacks:
            self.fall_back_transform(Fallback("it takes a single argument"))
        return not self.sample.unpacks

    def call_with(self, leaves: Sequence[object]) -> list[Any]:
        """Calls the current transform on the sample with these leaves, and returns the flattened result."""
        result = self.as_function(self.transform)(self.sample.value(leaves))
        return leaves_of(result, self.sample.is_deep)

    def as_function(self, code: Transform) -> Callable[[Any], Any]:
        """Returns a function that calls `code` on the sample's value, as the list's Compose would."""
        function = (lambda value: code(*value)) if self.sample.unpacks else code
        if self.sample.is_deep and isinstance(self.transform, v2.Transform):
            return functools.partial(call_on_plain_containers, function)
        return function

    def replace_leaves(self, leaves: Sequence[object]) -> None:
        """Replaces the sample's leaves, and keeps its containers."""
        self.sample.open_as(self.sample.value(leaves))

    def replace_sample(self, value: object) -> None:
        """Replaces the sample with `value`, flattening it and wrapping its images as pending images."""
        self.sample.open_as(value)

    def close_sample(self, value: object) -> None:
        """Replaces the sample with a materialized value, without flattening it or wrapping its images."""
        self.sample.close_as(value)

    def picture_of(self, value: object) -> Picture:
        """Wraps an image or a file as a pending image, to which steps can be appended."""
        return self.sample.picture(value)

    def map_targets(self, change: Callable[[Any], object], with_arrays: bool = False) -> None:
        """Replaces each leaf that v2 acts on, and each ndarray if `with_arrays`, with `change(leaf)`."""
        sample, leaves = self.sample, list(self.sample.leaves)
        for index, leaf in enumerate(leaves):
            if index in sample.targets or (with_arrays and isinstance(leaf, np.ndarray)):
                leaves[index] = change(leaf)
        sample.set_leaves(leaves)

    @property
    def size(self) -> tuple[int, int]:
        """The height and width shared by the sample's images and annotations, as in `query_size`."""
        only = self.sample.only
        return query_size(self.sample.meta_targets()) if only is None else only.form[1:3]

    @property
    def channels(self) -> int:
        """The number of channels shared by the sample's images, as in `query_chw`."""
        only = self.sample.only
        return query_chw(self.sample.meta_targets())[0] if only is None else only.form.channels

    def shares_input(self) -> bool:
        """Returns whether an in-place write to the sample could reach a tensor that user code holds."""
        return any(
            not x.is_mask and (x.is_view or (x.alias and x.alias[0].is_reachable))
            for x in self.sample.pictures()
        )

    def apply(self, op: Op, **arguments: object) -> None:
        """Applies a functional's op to each image and annotation. In v2, `fill` goes by the leaf's type."""
        image = self.sample.only
        if image is None:
            self.map_targets(lambda leaf: self.applied(op, leaf, arguments))
        elif (result := self.applied(op, image, arguments)) is not image:
            self.map_targets(lambda _: result)

    def applied(self, op: Op, leaf: object, arguments: Mapping[str, object]) -> object:
        """Returns a leaf after an op: recorded as steps on a pending image, or else run in torchvision."""
        if "fill" in arguments:
            arguments = self.with_own_fill(leaf, arguments)
        if (leaf.kind if type(leaf) is Picture else type(leaf)) == Mask:  # a lazy one too
            return self._applied_to_mask(op, leaf, arguments)
        if type(leaf) is not Picture:
            return self._call_functional(op, leaf, arguments)
        try:
            self.add(leaf, self.steps_of(op, leaf, arguments), (self._functional(op), arguments))
            return leaf
        except Declined as refusal:
            fallback = Fallback(str(refusal))
        return self.fall_back_leaf(
            leaf, functools.partial(self._call_functional, op, arguments=arguments), fallback
        )

    def _applied_to_mask(self, op: Op, leaf: object, arguments: Mapping[str, object]) -> object:
        """Returns a mask after an op: with steps if the kernels take it, and else from torchvision."""
        if not masks.is_changed_by(getattr(v2_functional, op.__name__)):
            self._call_functional(op, as_meta(leaf), arguments)  # which may warn
            return leaf
        mask, reason = self.picture_of(leaf), None
        try:
            if mask.unsupported_reason or not backend_for(mask.device, self.settings).takes_masks:
                raise Declined(mask.unsupported_reason or "DALI's operators would break ties in another way")
            self.check(mask, steps := masks.steps_of(op, mask, arguments))
            mask.extend(steps)
        except Declined as refusal:
            reason = str(refusal)
        if self.observer is not None:
            self.observer.placed_masks(reason)
        return mask if reason is None else self._call_functional(op, self.materialize(leaf), arguments)

    def materialize(self, leaf: object) -> Any:
        """Returns the computed pixels of a pending image, and any other leaf unchanged."""
        return self.materialize_all([leaf])[0] if type(leaf) is Picture else leaf

    def image_of(self, leaf: object) -> Any:
        """Returns a pending image as one that user code can take: lazy in a lazy call, else computed."""
        return self.materialize(leaf)

    def steps_of(self, op: Op, picture: Picture, arguments: Mapping[str, object]) -> Sequence[Step]:
        """Returns the op's steps for a picture. Raises `Declined` if the op or the backend cannot take it."""
        if picture.unsupported_reason is not None:
            raise Declined(picture.unsupported_reason)
        steps = op(picture, self.api, **arguments)
        backend_for(picture.device, self.settings).check(steps, picture.form)
        return steps

    def check(self, picture: Picture, steps: Sequence[Step]) -> None:
        """Raises `Declined` unless the picture's backend can run these steps."""
        backend_for(picture.device, self.settings).check(steps, picture.form)

    def add(self, picture: Picture, steps: Sequence[Step], call: FunctionalCall | None = None) -> None:
        """Appends steps to a picture. `call` is the functional that they stand for, with its arguments."""
        if not steps:
            return
        if self.api is Api.V1 and picture.kind is not torch.Tensor and v1_unwraps(picture, steps):
            picture.become(torch.Tensor)
        picture.extend(steps, call)

    def convert(self, picture: Picture, kind: type, steps: Sequence[Step] = ()) -> None:
        """Sets a pending image's result type, such as PIL or Tensor, and appends the conversion's steps."""
        convert_picture(picture, kind, steps)

    def with_own_fill(self, leaf: object, arguments: Mapping[str, object]) -> Mapping[str, object]:
        """Returns the arguments with the `fill` that the current v2 transform has for this leaf's type."""
        if "fill" in arguments and self.api is Api.V2:
            return {**arguments, "fill": fill_for_type(self.transform._fill, exact_type(leaf))}
        return arguments

    def _functional(self, op: Op) -> Any:
        """Returns the real functional that an op stands for, in the current API."""
        name = "elastic_transform" if op.__name__ == "elastic" else op.__name__
        return getattr(v1_functional if self.api is Api.V1 else v2_functional, name)

    def _call_functional(self, op: Op, value: object, arguments: Mapping[str, object]) -> object:
        """Calls the real functional of an op on a real value."""
        if self.api is Api.V1:
            return self._functional(op)(value, **arguments)
        return self.transform._call_kernel(self._functional(op), value, **arguments)


def convert_picture(picture: Picture, kind: type, steps: Sequence[Step]) -> None:
    """Sets a pending image's result type, and appends the conversion's steps, whose output is contiguous."""
    picture.become(kind)
    if steps:
        picture.extend(steps)
        picture.mark_contiguous()


def _lack_of_picture(sample: Sample) -> Fallback | None:
    """Returns the reason to fall back if the sample has no supported image, or else None."""
    leaves = (sample.leaves[index] for index in sample.targets)
    pictures = [leaf for leaf in leaves if type(leaf) is Picture and not leaf.is_mask]
    if not pictures:
        return Fallback("the sample holds no image", by_design=bool(sample.targets))
    reasons = [picture.unsupported_reason for picture in pictures if picture.unsupported_reason]
    return Fallback(reasons[0]) if len(reasons) == len(pictures) else None


def v1_unwraps(picture: Picture, steps: Sequence[Step]) -> bool:
    """Returns whether v1 gives a plain tensor for an Image or a Video. `clone` and `to` keep the type."""
    if picture.kind is PIL_IMAGE or must_return_subclass():
        return False
    return not all(map(_is_clone_or_cast, steps))


def _is_clone_or_cast(step: Step) -> bool:
    """Returns whether torchvision does this step by `clone` or `to`: a copy, an erase or an unscaled cast."""
    while type(step) is Switch:  # the branches of one op are alike in this
        step = step.branches[0][1][0]
    return step.factor == step.divisor == 1 if type(step) is Convert else type(step) in (Erase, Copy)
