"""The tracers that take one sample, with real numbers."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torchvision import tv_tensors

from .. import _lazy as lazy
from .._backends.render import backend_for, render
from .._base import availability, cuda
from .._base.errors import Declined, UnsupportedTransform
from .._base.forks import no_fork
from .._base.options import Settings, Transform
from .._io.decode import Decode, as_result, with_decoded
from .._io.encoded import Encoded, File
from .._io.frames import CPU, Pixels
from .._io.video.decode import DecodeVideo, with_clip
from .._ir.columns import ONE_SAMPLE
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.trail import Trail
from .._random import samplers
from .._random.samplers import Sampler
from .._registry.registry import is_transparent
from .._trace import noise
from .._trace.fallback import OWN_CODE, Fallback, add_hint, add_hint_for_pil_code, describe
from .._trace.geometry import Geometry, geometry_of
from .._trace.sample import Sample
from .._trace.tracer import Body, Observer, Result, Tracer
from .batch import Batch

if availability.UNAVAILABLE_REASON is None:
    from .._io.files import open_file
    from .._random import bulk


class EagerTracer(Tracer):
    """Draws real numbers and takes one branch. It serves every sample, and every transform."""

    def __init__(
        self, sample: Sample, batch: Batch, index: int | None = None, observer: Observer | None = None
    ) -> None:
        super().__init__(sample, batch.settings, observer)
        self._batch, self._index, self._rules = batch, index, batch.rules

    def finish(self, is_final: bool = False) -> Any:
        """Computes the sample, and returns its value as torchvision has it."""
        sample = self.sample
        if self.settings.device is not None:
            sample.open()  # its images have to get there
        if sample.is_open:
            sample.close_as(self._finished(sample, is_final))
        return sample.value()

    def runs_as(self, settings: Settings) -> bool:
        return settings == self.settings or (settings.strict and self.observer is not None)

    def draw(self, sampler: Sampler, *arguments: float) -> tuple[Any, ...]:
        return sampler.function(self._batch.draws, *arguments)

    def draw_with(self, function: Callable[[], Result]) -> Result:
        with no_fork(), self._batch.draws.as_global():
            return function()

    def draw_compiled(self, sampler: Sampler, *arguments: float) -> Sequence[int]:
        return bulk.draw_alone(sampler, arguments, self._batch.draws.generator or torch.default_generator)

    def draw_or_undo(self, function: Callable[[], Result], device: torch.device) -> Result:
        generators = [self._batch.draws.generator or torch.default_generator]
        generators += [cuda.generator(device)] if device.type == "cuda" else []
        states = {generator: generator.get_state() for generator in generators}
        try:
            return self.draw_with(function)
        except Declined:
            for generator, state in states.items():
                generator.set_state(state)
            raise

    def when(self, flag: bool, body: Body) -> None:
        if flag:
            body()

    def switch(self, index: int, branches: Sequence[Body]) -> None:
        branches[index]()

    def refuse_if(self, is_wrong: bool, refuse: Body) -> None:
        if is_wrong:
            self.draw_with(refuse)

    def open_file(self, t: Decode | DecodeVideo) -> None:
        if isinstance(t, DecodeVideo):
            self.sample.open_as(with_clip(t, self.unopened(), self._index, self.below, self.as_picture))
        else:
            self.sample.open_as(with_decoded(t, self.unopened(), self._index, open_file, self.as_picture))

    def unopened(self) -> Any:
        """The sample with the caller's own objects, and with PIL images, in place of their pictures."""

        def unwrap(leaf: Any) -> object:
            if type(leaf) is not Picture or (leaf.original is None and leaf.kind is not PIL_IMAGE):
                return leaf
            return self.compute([leaf])[0] if leaf.original is None else leaf.original

        return self.sample.value(list(map(unwrap, self.sample.leaves)))

    def as_picture(self, found: File | Pixels, kind: type) -> Picture | torch.Tensor:
        library = "DALI" if isinstance(found, Encoded) else getattr(found, "library", "PIL")
        if "DALI" not in library:
            self.record_fallback(Fallback(f"{library} decodes this file", by_design=True, runs_in=library))
        takes_it = (
            kind is not tv_tensors.Mask or backend_for(self.settings.device or CPU, self.settings).takes_masks
        )
        if not (takes_it and isinstance(found, File)) or (
            kind is tv_tensors.Mask and found.dtype.itemsize > 1
        ):
            return as_result(found, kind)
        picture = self.sample.picture(found)
        picture.become(kind)
        return picture

    def trace_one_of(self, transforms: Sequence[Transform], weights: Sequence[float]) -> None:
        choice = self.draw_with(lambda: int(torch.multinomial(torch.tensor(weights), 1)))
        self.switch(choice, self.branches_of(transforms))

    def trace_shuffled(self, transforms: Sequence[Transform]) -> None:
        self.trace(
            [transforms[index] for index in self.draw_with(lambda: torch.randperm(len(transforms)).tolist())]
        )

    def trace_views(self, find: Callable[[Sequence[object]], int], views: Sequence[Transform]) -> None:
        leaves, index = list(self.leaves), find(self.leaves)
        if type(image := leaves[index]) is Picture and is_transparent(views):
            pairs = zip(image.branches(len(views)), views, strict=True)
            leaves[index] = [self.trace_apart(*pair).value() for pair in pairs]
        else:  # a view may need the pixels, and may even change them for the next
            whole = self.whole(image)
            leaves[index] = [self._finished(self.trace_apart(whole, view)) for view in views]
        self.sample.open_as(self.sample.value(leaves))

    def _finished(self, sample: Sample, is_final: bool = False) -> Any:
        return (
            sample.with_results(self.compute(sample.pictures(), is_final))
            if sample.is_open
            else sample.value()
        )

    def compute(self, pictures: Sequence[Picture], is_final: bool = False) -> list[Any]:
        if self.observer is not None:
            self.observer.computed(pictures)
        return render(pictures, self.settings, is_final)

    def geometry_of(self, trail: Trail) -> Geometry:
        return Geometry._make(each[0] for each in geometry_of(trail, ONE_SAMPLE))

    def refuse_tracking(self, transform: Transform, reason: str) -> NoReturn:
        is_unfollowed = self.last_fallback and self.last_fallback.is_foreign and not self.settings.lazy
        advice = " With lazy=True, a Compose follows the calls that your code makes." if is_unfollowed else ""
        raise UnsupportedTransform(
            f"Track has no matrix for {describe(transform)}: {reason}.{advice}"
        ) from None

    def record_fallback(self, fallback: Fallback) -> None:
        self.last_fallback = fallback
        if self.observer is not None:
            self.observer.fell_back(fallback)
        elif self.settings.strict and not fallback.by_design:
            what = "is not native" if fallback.runs_in is OWN_CODE else "would run in torchvision"
            raise UnsupportedTransform(
                f"{describe(self.transform)} {what}: {fallback.reason}. strict=False allows that."
            )

    def fall_back_transform(self, fallback: Fallback) -> None:
        try:
            self._call_transform(fallback)
        except AttributeError as error:
            add_hint_for_pil_code(error)
            raise

    def _call_transform(self, fallback: Fallback) -> None:
        transform = self.transform
        if fallback.is_foreign:
            if self.settings.lazy and self._call_lazily(self._note_need):
                return
            self.record_fallback(fallback)
        value = self.finish()
        self._batch.before_foreign_code()
        try:
            with self._batch.draws.as_global():
                self.sample.close_as(transform(*value) if self.sample.is_varargs else transform(value))
        except (TypeError, ValueError) as error:
            if not fallback.is_foreign:
                add_hint(error, transform, value)
            raise
        if not fallback.is_foreign:
            self.record_fallback(fallback)  # afterwards, so that torchvision's own refusal comes first

    def call_with_own_draws(self) -> None:
        def note_need(where: str) -> None:
            self._batch.before_foreign_code()  # it may write to them
            self.record_fallback(Fallback(f"it needs pixels at {where}", by_design=True, runs_in=OWN_CODE))

        call = lazy.Call(self.settings, self.compute, note_need, only_draws=True)
        if not self._run(call, lazy.with_lazy_functionals(self.transform)):
            self.fall_back_transform(Fallback("the sample holds no image that can take steps"))

    def _note_need(self, where: str) -> None:
        self.record_fallback(Fallback(f"it needs pixels at {where}", is_foreign=True, runs_in=OWN_CODE))

    def _call_lazily(self, note_need: Callable[[str], None], is_tried: bool = False) -> bool:
        self._batch.before_foreign_code()
        return self._run(lazy.Call(self.settings, self.compute, note_need), self.transform, is_tried)

    def _run(self, call: lazy.Call, code: Transform, is_tried: bool = False) -> bool:
        """Returns whether the sample had an image to make lazy. If not, nothing has been called."""
        if (self._is_before_noise or noise.draws_noise(code)) and noise.holds_tensor(self.sample):
            return False
        with self._batch.draws.as_global():
            was_called = lazy.call_with_lazy_images(code, self.sample, call)
        if was_called and self.observer is not None:
            self.observer.looked_inside(call.steps, call.needed_at is not None, is_tried)
        return was_called


class EveryBranch(EagerTracer):
    """For `explain`: it takes each branch that a draw could lead to, and goes on with one of them."""

    is_aside = False  # whether it is in one of the others

    def by_chance(self, chance: float, body: Body, coin: Sampler = samplers.coin) -> None:
        body()

    def fall_back_transform(self, fallback: Fallback) -> None:
        """Without the option `lazy`, it finds out whether that would help. Code may tell, and then fail."""
        if fallback.is_foreign and not self.settings.lazy:
            self.record_fallback(fallback)
            value, is_aside, self.is_aside = self.finish(), self.is_aside, True
            try:
                with contextlib.suppress(Exception):
                    if self._call_lazily(lambda where: None, is_tried=True):
                        self.finish()
                        return
            finally:
                self.is_aside = is_aside
            self.sample.close_as(value)
        super().fall_back_transform(fallback)

    def switch(self, index: int, branches: Sequence[Body]) -> None:
        before = self.sample, self.transform, self.api, self.is_aside
        for other in (*branches[:index], *branches[index + 1 :]):
            self.sample, self.is_aside = before[0].copy(), True
            with contextlib.suppress(Exception):  # its error is for the call that draws it
                other()
            self.sample, self.transform, self.api, self.is_aside = before
        branches[index]()
