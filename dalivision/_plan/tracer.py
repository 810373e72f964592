"""The tracer that takes a whole batch at once. It draws nothing, and records the draws on a tape."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from .._base.containers import leaves_of
from .._base.errors import NotPlannable
from .._base.options import Settings, Transform
from .._io.decode import Decode
from .._io.encoded import Encoded
from .._io.images import CHANNELS
from .._io.items import replace_file
from .._io.video.decode import DecodeVideo
from .._ir.columns import Scope, is_known, negated, require
from .._ir.picture import PIL_IMAGE, Many, Picture
from .._ir.steps import Crop, Resize, Step, Switch
from .._ir.trail import Trail
from .._random import bulk, samplers
from .._random.samplers import Sampler
from .._registry.registry import Api
from .._trace.fallback import Fallback
from .._trace.sample import Sample
from .._trace.tracer import Body, Op, Result, Tracer

_BESIDE_THE_STEPS = operator.attrgetter("kind", "keeps_info", "lead", "selection")


class GeometryField:
    """A placeholder for one of the three fields of a `Geometry`, until the parameters have been drawn."""

    def __init__(self, trail: Trail, is_first: bool) -> None:
        self.trail, self.is_first = trail, is_first


class PlanTracer(Tracer):
    """Traces a batch's first sample with symbolic sizes and parameters, so that the trace serves them all.

    Attributes:
        height, width: the symbolic size of each sample's image.
        picture, leaf_index: the picture that stands for all those images, once there is one, and its index.
        decodes: whether the images are files.
        views: the pictures that have taken that one's place, if there are views.
    """

    def __init__(self, sample: Sample, settings: Settings, transform_count: int) -> None:
        super().__init__(sample, settings, {})
        # Nested RandomOrders trace their members exponentially often.
        self._traces_left = 64 + samplers.LONGEST_ORDER * 4 * transform_count
        self.scope = Scope()
        self.height, self.width = self.scope.given(), self.scope.given()
        self.picture: Picture | None = None
        self.leaf_index = 0
        self.decodes = False
        self.views: list[Picture] = []
        self._current: Picture | None = None  # the view that is being traced
        if sample.only is not None:
            self.map_targets(lambda image: self._stand_for_all(image, sample.targets[0]))

    def trace_one(self, transform: Transform, fallback: Fallback | None = None) -> None:
        """Traces one transform, and declines once nested `RandomOrder`s have used up the trace budget."""
        self._traces_left -= 1
        require(self._traces_left >= 0, "it has too many orders of its transforms")
        super().trace_one(transform, fallback)

    def _stand_for_all(self, example: Picture, index: int) -> Picture:
        """Makes and returns the symbolic image, of any size, that stands for all samples' leaf `index`."""
        self.picture, self.leaf_index = example.for_many(self.height, self.width), index
        return self.picture

    @property
    def _is_in_branch(self) -> bool:
        """Whether a random branch is being traced, which only some samples take."""
        return self.scope.active is not True

    def only_picture(self) -> Picture:
        """Returns the symbolic image that stands for all samples' images, or raises `NotPlannable`."""
        picture = self._current or self.picture
        if picture is None or self.sample.only is not picture or not isinstance(picture.source, Many):
            raise NotPlannable("the sample is not one image with plain labels")
        return picture

    def results(self) -> list[Picture]:
        """Returns the symbolic output images: one, or one for each view of a `Views` transform."""
        if self._current or not self.views:
            return [self.only_picture()]
        if self.sample.pictures() != self.views or not all(isinstance(p.source, Many) for p in self.views):
            raise NotPlannable("a view is not one image")
        return self.views

    @property
    def size(self) -> tuple[int, int]:
        """The symbolic height and width of the image so far."""
        return self.only_picture().form[1:3]

    @property
    def channels(self) -> int:
        return self.only_picture().form.channels

    def draw(self, sampler: Sampler, *arguments: float) -> tuple[Any, ...]:
        """Records a random draw to be made later for each sample, and returns its symbolic results."""
        return bulk.add_draw(self.scope, sampler, arguments)

    def draw_with(self, function: Callable[[], Result]) -> NoReturn:
        """Raises `NotPlannable`: code that uses the RNG itself cannot be traced symbolically."""
        raise NotPlannable("torchvision's own code makes its draws")

    def draw_compiled(self, sampler: Sampler, *arguments: float) -> NoReturn:
        """Raises `NotPlannable`: a draw that depends on each sample's boxes cannot be symbolic."""
        raise NotPlannable("its draws depend on each sample's boxes")

    def draw_or_undo(self, function: Callable[[], Result], device: torch.device) -> NoReturn:
        """Raises `NotPlannable`: code that uses the RNG itself cannot be traced symbolically."""
        self.draw_with(function)

    def when(self, flag: bool, body: Body) -> None:
        """Traces `body` as a per-sample branch if `flag` is symbolic, and otherwise only if it is true."""
        if not is_known(flag):
            self._add_switch([self._branch(flag, body)])
        elif flag:
            body()

    def switch(self, index: int, branches: Sequence[Body]) -> None:
        """Traces all branches into one step, in which each sample takes the branch of its drawn `index`."""
        self._add_switch([self._branch(index == own, body) for own, body in enumerate(branches)])

    def _branch(self, flag: Any, body: Body) -> tuple[bool, tuple[Step, ...]]:
        """Traces a conditional branch, and returns its flag and steps without leaving them on the image."""
        picture = self.only_picture()
        before = picture.copy()
        with self.scope.under(flag):
            body()
        if _BESIDE_THE_STEPS(self.only_picture()) != _BESIDE_THE_STEPS(before):
            raise NotPlannable("it changes the type or the frames of some samples only")
        steps = picture.steps[len(before.steps) :]
        picture.restore(before)
        return flag, steps

    def _add_switch(self, branches: list[tuple[bool, tuple[Step, ...]]]) -> None:
        """Appends a step that runs each branch's steps on the samples whose flag is true."""
        if taken := tuple((flag, steps) for flag, steps in branches if steps):
            self.only_picture().extend((Switch(taken),))

    def refuse_if(self, is_wrong: bool, refuse: Body) -> None:
        """Records a check that abandons the batch-wide trace if `is_wrong` holds for any sample."""
        require(negated(is_wrong), "torchvision refuses some samples")

    def shares_input(self) -> bool:
        """Returns whether any sample's result might still alias its input tensor or another view."""
        # A sample may skip a switch, and a resize to the size that it has.
        return any(
            (picture.source == Many(are_tensors=True, are_files=False) or bool(self.views))
            and all(isinstance(step, Crop | Switch | Resize) for step in picture.steps)
            for picture in self.results()
        )

    def applied(self, op: Op, leaf: object, arguments: Mapping[str, object]) -> object:
        """Returns a leaf after an op, but raises `NotPlannable` if a PIL image's fill goes by its class."""
        is_pil = any(picture.kind is PIL_IMAGE for picture in self.results())
        if is_pil and "fill" in arguments and self.api is Api.V2 and list(self.transform._fill) != ["others"]:
            raise NotPlannable("its fill goes by the class of each PIL image")
        return super().applied(op, leaf, arguments)

    def open_file(self, t: Decode | DecodeVideo) -> None:
        """Replaces the sample's file with a symbolic decoded image, or raises `NotPlannable`."""
        if self._is_in_branch:
            raise NotPlannable("it is inside a random branch")
        if isinstance(t, DecodeVideo):
            raise NotPlannable("each file's length decides its draw")
        if t.mode not in CHANNELS:
            raise NotPlannable("each file decides its own channels and dtype")
        example = self.sample.picture(Encoded(b"", None, 1, 1, False))
        example.start = example.form = example.form._replace(channels=CHANNELS[t.mode])
        leaves = [leaf.original if type(leaf) is Picture else leaf for leaf in self.sample.leaves]
        is_pil = self.picture is not None and self.picture.kind is PIL_IMAGE
        if is_pil or any(isinstance(leaf, PIL_IMAGE) for leaf in leaves):
            raise NotPlannable("it is given a PIL image, not a path or a file's bytes")
        if not self.picture:
            marked = leaves_of(replace_file(self.sample.value(leaves), t.key, lambda _: example))
            index = next(index for index, leaf in enumerate(marked) if leaf is example)
        # Whether an array is a file depends on each one's shape.
        if self.picture or any(isinstance(leaf, torch.Tensor | np.ndarray) for leaf in leaves[:index]):
            raise NotPlannable("the sample is not one file with plain labels")
        leaves[index], self.decodes = self._stand_for_all(example, index), True
        self.sample.open_as(self.sample.value(leaves))

    def trace_one_of(self, transforms: Sequence[Transform], weights: Sequence[float]) -> None:
        """Records a weighted random choice of one transform for each sample, and traces every option."""
        if len(weights) != len(transforms):
            raise NotPlannable("it has not one weight for each transform")
        self.switch(bulk.add_choice(self.scope, weights), self.branches_of(transforms))

    def trace_shuffled(self, transforms: Sequence[Transform]) -> None:
        """Records a random order of the transforms for each sample, and traces each at every position."""
        if not 0 < len(transforms) <= samplers.LONGEST_ORDER:
            raise NotPlannable(f"it holds more than {samplers.LONGEST_ORDER} transforms")
        for index in self.draw(samplers.order, len(transforms))[: len(transforms)]:
            self.switch(index, self.branches_of(transforms))

    def trace_views(self, index: int, views: Sequence[Transform]) -> None:
        """Traces each of `views` on the symbolic image, and replaces leaf `index` with their results."""
        if self.views or self._is_in_branch:
            raise NotPlannable("it is inside another Views, or inside a random branch")
        whole, leaves = self.only_picture(), list(self.leaves)
        self.views, results = [whole.for_many(*whole.form[1:3]) for _ in views], []
        for picture, view in zip(self.views, views, strict=True):
            self._current = picture
            result = self.trace_apart(picture, view)
            if result.pictures() != [picture]:
                raise NotPlannable("a view is not one image")
            results.append(result.value())
        leaves[index], self._current = results, None
        self.sample.open_as(self.sample.value(leaves))

    def trace_tracked(self, transforms: Sequence[Transform], geometry: Callable[..., object]) -> None:
        """Traces a `Track`'s transforms with their geometry. Raises `NotPlannable` in a random branch."""
        if self._is_in_branch:
            raise NotPlannable("it is inside a random branch")
        super().trace_tracked(transforms, geometry)

    def geometry_of(self, trail: Trail) -> list[GeometryField]:
        """Returns placeholders for `Track`'s matrix, input size and output size, filled in after drawing."""
        return [GeometryField(trail, is_first) for is_first in (True, False, False)]

    def refuse_tracking(self, transform: Transform, reason: str) -> NoReturn:
        """Raises `NotPlannable` because `Track` cannot describe this transform by a coordinate matrix."""
        raise NotPlannable(f"Track cannot follow it ({reason})")

    def open_array(self, array: np.ndarray) -> Picture:
        """Returns a symbolic image that stands for this HWC array in all samples of the batch."""
        example = super().open_array(array)
        index = list(map(id, self.leaves)).index(id(array))
        if self.picture or example.unsupported_reason:
            raise NotPlannable("the sample is not one image with plain labels")
        return self._stand_for_all(example, index)

    def materialize_all(self, pictures: Sequence[Picture]) -> NoReturn:
        """Raises `NotPlannable`: a symbolic trace has no pixels to compute."""
        raise NotPlannable("it needs the pixels so far")

    def record_fallback(self, fallback: Fallback) -> NoReturn:
        """Raises `NotPlannable`: a symbolic trace cannot fall back to torchvision."""
        raise NotPlannable(f"it runs in torchvision ({fallback.reason.split('; ')[0]})")

    def fall_back_transform(self, fallback: Fallback) -> NoReturn:
        """Raises `NotPlannable`: a symbolic trace cannot fall back to torchvision."""
        self.record_fallback(fallback)

    def call_with_own_parameters(self) -> NoReturn:
        """Raises `NotPlannable`: a subclass's own parameter sampling cannot be traced symbolically."""
        raise NotPlannable("its own code makes its draws")

    def fall_back_leaf(self, leaf: object, function: Callable[[Any], object], fallback: Fallback) -> NoReturn:
        """Raises `NotPlannable`: a symbolic trace cannot fall back to torchvision."""
        self.record_fallback(fallback)
