"""What a translator works through: it draws, branches and applies ops only by way of its tracer."""

import abc
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import numpy as np
import torch
from torchvision.transforms import functional as v1_functional
from torchvision.transforms.v2 import functional as v2_functional
from torchvision.transforms.v2 import query_chw, query_size
from torchvision.tv_tensors import Mask

from .._backends.render import backend_for
from .._base.errors import Declined
from .._base.options import Settings, Transform
from .._base.versions import fill_for_type, must_return_subclass
from .._io.decode import Decode
from .._io.frames import from_array
from .._io.video.decode import DecodeVideo
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import Convert, Copy, Erase, Step, Switch
from .._ir.trail import Trail
from .._random import samplers
from .._random.samplers import Sampler
from .._registry.registry import Api, KnownRules, Rule, rule_of
from . import masks, noise, tracking
from .fallback import UNPROFITABLE, Fallback, untranslated
from .sample import Sample, as_meta, exact_type
from .worth import gains_of, unprofitable_end

# It takes a picture, the API, and the arguments of the torchvision functional of its name.
Op = Callable[..., Sequence[Step]]
Body = Callable[[], object]
Result = TypeVar("Result")


class Observer(Protocol):
    """Is told what happens to a sample that is traced only to be looked at. `strict` does not stop that."""

    def entered(self, transform: Transform, sample: Sample) -> None: ...

    def fell_back(self, fallback: Fallback) -> None: ...

    def computed(self, pictures: Sequence[Picture]) -> None: ...

    def placed_masks(self, refusal: str | None) -> None:
        """They run in the kernels, unless there is a reason why not."""

    def looked_inside(self, steps: Sequence[Step], needs_pixels: bool, is_only_tried: bool) -> None:
        """A user's code made these steps of lazy images. Without the option `lazy`, that was only tried."""


class Tracer(abc.ABC):
    """Takes a sample through transforms. Its forms differ in what a drawn number is, and so in how to branch.

    Attributes:
        transform, api: the transform that is being translated, and where its class is from.
        is_tracking, last_fallback: whether it is inside a `Track`, and what may have broken the trail there.
    """

    def __init__(self, sample: Sample, settings: Settings, observer: Observer | None = None) -> None:
        self.sample, self.settings, self.observer = sample, settings, observer
        self.transform: Any = None
        self.api = Api.V2
        self._is_before_noise = False
        self._rules: KnownRules = {}
        self.is_tracking = False
        self.last_fallback: Fallback | None = None

    @abc.abstractmethod
    def draw(self, sampler: Sampler, *arguments: float) -> tuple[Any, ...]: ...

    @abc.abstractmethod
    def draw_with(self, function: Callable[[], Result]) -> Result:
        """Calls code that draws in its own way, such as a transform's `make_params`."""

    @abc.abstractmethod
    def draw_compiled(self, sampler: Sampler, *arguments: float) -> Sequence[int]:
        """For a sampler that has no plain form. If this raises `NotPlannable`, it has drawn nothing."""

    @abc.abstractmethod
    def draw_or_undo(self, function: Callable[[], Result], device: torch.device) -> Result:
        """`draw_with` for code that may draw on `device` too. If it declines, its draws are taken back."""

    @abc.abstractmethod
    def when(self, flag: bool, body: Body) -> None: ...

    @abc.abstractmethod
    def switch(self, index: int, branches: Sequence[Body]) -> None:
        """Takes the branch of a drawn index."""

    @abc.abstractmethod
    def refuse_if(self, is_wrong: bool, refuse: Body) -> None:
        """`refuse` raises what torchvision would."""

    @abc.abstractmethod
    def open_file(self, t: Decode | DecodeVideo) -> None:
        """Puts a picture in the place of the sample's file."""

    def open_array(self, array: np.ndarray) -> Picture:
        """The picture in an HWC array, which is a leaf of the sample."""
        return self.picture_of(from_array(array))

    @abc.abstractmethod
    def trace_views(self, find: Callable[[Sequence[object]], int], views: Sequence[Transform]) -> None:
        """Replaces the leaf whose index `find` returns with a list of what each view makes of it."""

    @abc.abstractmethod
    def trace_one_of(self, transforms: Sequence[Transform], weights: Sequence[float]) -> None:
        """Draws one of the transforms as `torch.multinomial` does."""

    @abc.abstractmethod
    def trace_shuffled(self, transforms: Sequence[Transform]) -> None:
        """Draws their order as `torch.randperm` does."""

    def trace_apart(self, value: object, transform: Transform) -> Sample:
        """Takes a sample of its own through the transform."""
        outer, self.sample = self.sample, Sample(value, self.settings.device)
        if type(value) is Picture:
            self.sample.open()
        was_tracking, self.is_tracking = self.is_tracking, False
        self.trace([transform])
        inner, self.sample, self.is_tracking = self.sample, outer, was_tracking
        return inner

    def trace_tracked(self, transforms: Sequence[Transform]) -> None:
        """Makes the sample a pair of what the transforms give, and of its geometry."""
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
        self.sample.open_as((self.sample.value(), self.geometry_of(trail)))

    @abc.abstractmethod
    def geometry_of(self, trail: Trail) -> object: ...

    @abc.abstractmethod
    def refuse_tracking(self, transform: Transform, reason: str) -> NoReturn: ...

    @abc.abstractmethod
    def compute(self, pictures: Sequence[Picture]) -> list[Any]:
        """The pixels, for a transform that cannot wait for them."""

    @abc.abstractmethod
    def record_fallback(self, fallback: Fallback) -> None:
        """Notes that torchvision does some of the current transform's work."""

    @abc.abstractmethod
    def fall_back_transform(self, fallback: Fallback) -> None:
        """Has the current transform do all its work itself."""

    @abc.abstractmethod
    def call_with_own_draws(self) -> None:
        """For a subclass whose own code makes its draws. The rest of its work becomes steps."""

    def fall_back_leaf(self, leaf: object, function: Callable[[Any], object], fallback: Fallback) -> object:
        """What torchvision's `function` makes of one leaf."""
        result = function(self.whole(leaf))
        self.record_fallback(fallback)
        return result

    def trace(self, transforms: Iterable[Transform]) -> None:
        """Makes each transform's draws in turn, and gathers its steps in the sample's pictures."""
        listed, left_until = list(transforms), 0
        gains = gains_of(listed)
        may_skip = gains and self.settings.may_skip_runs and not self.is_tracking
        is_before_noise, noise_at = self._is_before_noise, noise.last_noise(listed)
        for index, transform in enumerate(listed):
            self._is_before_noise = is_before_noise or index < noise_at
            if may_skip and index >= left_until and self.sample.is_computed and self._rule_of(transform):
                left_until = unprofitable_end(listed, gains, index, as_meta(self.sample.value()))
            if self.is_tracking:
                self._follow(transform)
            else:
                self._take(transform, index < left_until)
        self._is_before_noise = is_before_noise

    def _rule_of(self, transform: Transform) -> Rule | None:
        if (known := self._rules.get(id(transform))) is None:
            known = self._rules[id(transform)] = transform, rule_of(transform)
        return known[1]

    def _take(self, transform: Transform, is_unprofitable: bool = False) -> None:
        rule, sample, self.transform = self._rule_of(transform), self.sample, transform
        if self.observer is not None:
            self.observer.entered(transform, sample)
        if rule is None or is_unprofitable:
            self.fall_back_transform(UNPROFITABLE if rule else untranslated(transform))
            return
        self.api = rule.api
        if rule.opens_sample and not sample.leaves:
            sample.open()
        if self._is_before_noise and self.settings.device is None and noise.has_own_layout(transform, sample):
            self.fall_back_transform(noise.KEEPS_LAYOUT)
        elif rule.api is Api.V1 and rule.needs_picture and not sample.is_bare:
            self.fall_back_transform(Fallback("a v1 transform takes a single image"))
        elif sample.is_varargs and not sample.is_tuple:
            self.fall_back_transform(Fallback("the transform before it did not return a tuple"))
        elif rule.needs_picture and sample.only is None and (fallback := _lack_of_picture(sample)):
            self.fall_back_transform(fallback)
        else:
            rule.translate(transform, self)

    def _follow(self, transform: Transform) -> None:
        before, self.last_fallback = tracking.trail_of(self.sample), None
        count = len(tracking.images_of(self.sample))
        self._take(transform)
        try:
            if self._rule_of(transform) is None and untranslated(transform).is_foreign:
                tracking.check_unambiguous(self.sample)
            tracking.carry_on(self.sample, transform, before, count, self.last_fallback)
        except Declined as refusal:
            self.refuse_tracking(transform, str(refusal))

    def can_take_on(self, settings: Settings) -> bool:
        """Whether `trace_with` gives what a nested Compose of these settings would."""
        return settings.device in (None, self.settings.device) and settings.builtin <= self.settings.builtin

    def trace_with(self, transforms: Sequence[Transform], settings: Settings) -> None:
        outer = self.settings
        self.settings = outer._replace(
            lazy=outer.lazy or settings.lazy, strict=outer.strict or settings.strict
        )
        self.trace(transforms)
        self.settings = outer

    def runs_as(self, settings: Settings) -> bool:
        """Whether a nested Compose of these settings can be traced as part of this call."""
        return settings == self.settings

    def branches_of(self, transforms: Iterable[Transform]) -> list[Body]:
        return [functools.partial(self.trace, [transform]) for transform in transforms]

    def by_chance(self, chance: float, body: Body, coin: Sampler = samplers.coin) -> None:
        self.when(self.draw(coin, chance)[0], body)

    def uniform(self, bounds: Sequence[float]) -> float:
        return self.draw(samplers.uniform, bounds[0], bounds[1])[0]

    def below(self, bound: int) -> int:
        return self.draw(samplers.below, bound)[0]

    def make_params(self) -> dict[str, Any]:
        """The current v2 transform's own draws."""
        return self.draw_with(lambda: self.transform.make_params(self.sample.meta_targets()))

    @property
    def leaves(self) -> Sequence[Any]:
        """All that the sample holds, with pictures in place of its images."""
        return self.sample.leaves

    @property
    def targets(self) -> list[Any]:
        """The leaves that a v2 transform acts on."""
        return [self.sample.leaves[index] for index in self.sample.targets]

    @property
    def image(self) -> Picture | None:
        """The only target, if that is an image or a clip that can take steps."""
        return self.sample.only

    @property
    def argument(self) -> Any:
        """What a v1 transform takes: the one leaf of a sample that is in no container, or else None."""
        return self.sample.leaves[0] if self.sample.is_bare else None

    def takes_one_argument(self) -> bool:
        """If the call has several, the current transform is left to refuse them itself."""
        if self.sample.is_varargs:
            self.fall_back_transform(Fallback("it takes a single argument"))
        return not self.sample.is_varargs

    def call_with(self, leaves: Sequence[object]) -> Any:
        """Calls the current transform on a sample that has these leaves in place of its own."""
        value = self.sample.value(leaves)
        return self.transform(*value) if self.sample.is_varargs else self.transform(value)

    def go_on_with(self, value: object) -> None:
        """Makes this the sample. It may hold pictures."""
        self.sample.open_as(value)

    def picture_of(self, value: object) -> Picture:
        return self.sample.picture(value)

    def map_targets(self, change: Callable[[Any], object], with_arrays: bool = False) -> None:
        """Replaces each target, and perhaps each NumPy array, with what `change` returns for it."""
        sample, leaves = self.sample, list(self.sample.leaves)
        for index, leaf in enumerate(leaves):
            if index in sample.targets or (with_arrays and isinstance(leaf, np.ndarray)):
                leaves[index] = change(leaf)
        sample.set_leaves(leaves)

    @property
    def size(self) -> tuple[int, int]:
        """The height and width that all targets share."""
        only = self.sample.only
        return query_size(self.sample.meta_targets()) if only is None else only.form[1:3]

    @property
    def channels(self) -> int:
        only = self.sample.only
        return query_chw(self.sample.meta_targets())[0] if only is None else only.form.channels

    def shares_input(self) -> bool:
        """Whether a write to the sample may reach the caller's own tensor."""
        return any(picture.is_view and not picture.is_mask for picture in self.sample.pictures())

    def apply(self, op: Op, **arguments: object) -> None:
        """Applies a functional to every target. In v2, `fill` is looked up by the target's type."""
        image = self.sample.only
        if image is None:
            self.map_targets(lambda leaf: self.applied(op, leaf, arguments))
        elif (result := self.applied(op, image, arguments)) is not image:
            self.map_targets(lambda _: result)

    def applied(self, op: Op, leaf: object, arguments: Mapping[str, object]) -> object:
        """What becomes of one leaf. A picture takes the op's steps, unless the op declines."""
        if "fill" in arguments:
            arguments = self.with_own_fill(leaf, arguments)
        if (leaf.kind if type(leaf) is Picture else type(leaf)) is Mask:
            return self._applied_to_mask(op, leaf, arguments)
        if type(leaf) is not Picture:
            return self._call_functional(op, leaf, arguments)
        try:
            self.add(leaf, self.steps_of(op, leaf, arguments))
            return leaf
        except Declined as refusal:
            fallback = Fallback(str(refusal))
        return self.fall_back_leaf(
            leaf, functools.partial(self._call_functional, op, arguments=arguments), fallback
        )

    def _applied_to_mask(self, op: Op, leaf: object, arguments: Mapping[str, object]) -> object:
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
        return mask if reason is None else self._call_functional(op, self.whole(leaf), arguments)

    def whole(self, leaf: object) -> Any:
        """The leaf as torchvision has it."""
        return self.compute([leaf])[0] if type(leaf) is Picture else leaf

    def steps_of(self, op: Op, picture: Picture, arguments: Mapping[str, object]) -> Sequence[Step]:
        """The op's steps, unless it or the picture's backend declines."""
        if picture.unsupported_reason is not None:
            raise Declined(picture.unsupported_reason)
        steps = op(picture, self.api, **arguments)
        backend_for(picture.device, self.settings).check(steps, picture.form)
        return steps

    def check(self, picture: Picture, steps: Sequence[Step]) -> None:
        backend_for(picture.device, self.settings).check(steps, picture.form)

    def add(self, picture: Picture, steps: Sequence[Step]) -> None:
        if not steps:
            return
        if self.api is Api.V1 and picture.kind is not torch.Tensor and v1_unwraps(picture, steps):
            picture.become(torch.Tensor)
        picture.extend(steps)

    def with_own_fill(self, leaf: object, arguments: Mapping[str, object]) -> Mapping[str, object]:
        if "fill" in arguments and self.api is Api.V2:
            return {**arguments, "fill": fill_for_type(self.transform._fill, exact_type(leaf))}
        return arguments

    def _call_functional(self, op: Op, value: object, arguments: Mapping[str, object]) -> object:
        if self.api is Api.V1:
            return getattr(v1_functional, op.__name__)(value, **arguments)
        return self.transform._call_kernel(getattr(v2_functional, op.__name__), value, **arguments)


def _lack_of_picture(sample: Sample) -> Fallback | None:
    """Why no target can take steps."""
    leaves = (sample.leaves[index] for index in sample.targets)
    pictures = [leaf for leaf in leaves if type(leaf) is Picture and not leaf.is_mask]
    if not pictures:
        return Fallback("the sample holds no image", by_design=bool(sample.targets))
    reasons = [picture.unsupported_reason for picture in pictures if picture.unsupported_reason]
    return Fallback(reasons[0]) if len(reasons) == len(pictures) else None


def v1_unwraps(picture: Picture, steps: Sequence[Step]) -> bool:
    """Whether v1 returns a plain tensor for an Image or a Video. Only `clone` and `to` keep the type."""
    if picture.kind is PIL_IMAGE or must_return_subclass():
        return False
    return not all(map(_is_clone_or_cast, steps))


def _is_clone_or_cast(step: Step) -> bool:
    while type(step) is Switch:  # the branches of one op are alike in this
        step = step.branches[0][1][0]
    return step.factor == step.divisor == 1 if type(step) is Convert else type(step) in (Erase, Copy)
