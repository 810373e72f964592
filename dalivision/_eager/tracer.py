"""The tracers that take one sample, with concrete random parameters."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torchvision import tv_tensors

from .._backends.render import backend_for, render
from .._base import availability, cuda
from .._base.containers import leaves_of
from .._base.errors import Declined, UnsupportedTransform
from .._base.forks import no_fork
from .._base.options import Settings, Transform
from .._io.decode import Decode, as_result, with_decoded
from .._io.encoded import Encoded, File
from .._io.frames import CPU, Pixels
from .._io.video.decode import DecodeVideo, with_clip
from .._ir.columns import ONE_SAMPLE
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import Step
from .._ir.strides import FunctionalCall
from .._ir.trail import Trail
from .._lazy import exchange
from .._lazy.session import Forced, Session, outside_sessions
from .._random import samplers
from .._random.rng import Rng
from .._random.samplers import Sampler
from .._registry.registry import KnownRules, is_transparent
from .._trace import tracking
from .._trace.fallback import OWN_CODE, UNPROFITABLE, Fallback, add_hint, add_hint_for_pil_code, describe
from .._trace.sample import Sample, as_meta
from .._trace.tracer import Body, Observer, Result, Tracer
from .profitability import Gains, gains_of, unprofitable_end

if availability.UNAVAILABLE_REASON is None:
    from .._io.files import open_file
    from .._random import bulk


class Context(Protocol):
    """What the tracers of one request share. See `EagerBatch`."""

    settings: Settings
    rng: Rng
    observer: Observer | None
    rules: KnownRules
    session: Session | None
    is_nested: bool
    holds_copies: bool
    lazy_calls: list[int]

    def open_session(self) -> Session:
        """Returns the session for this request's lazy images, starting it on first use."""

    def before_user_code(self) -> None:
        """Copies the input pixels that pending images have yet to read, since user code may write to them."""

    def is_pending_on(self, image: Any) -> bool:
        """Returns whether a pending sample has yet to read this real image."""


class EagerTracer(Tracer):
    """Draws concrete numbers and takes one branch. It can trace any sample through any transform."""

    _forced: Sequence[Forced] = ()  # in a nested call, those that the next fallback is the reason for

    def __init__(self, sample: Sample, batch: Context, index: int | None = None) -> None:
        super().__init__(sample, batch.settings, batch.rules, batch.observer)
        self._batch, self._index = batch, index

    def trace(self, transforms: Iterable[Transform]) -> None:
        """Traces the transforms, but directly calls those beside a fallback that would gain nothing."""
        listed = list(transforms)
        gains = gains_of(listed) if self.settings.may_skip_runs and not self.is_tracking else None
        if not gains:
            return super().trace(listed)
        index = 0
        while (index := self.run_unprofitable(listed, gains, index)) < len(listed):
            self.trace_one(listed[index])
            index += 1

    def run_unprofitable(self, transforms: Sequence[Transform], gains: Gains, start: int) -> int:
        """Calls the transforms from `start` on that are not worth tracing. Returns the next index."""
        sample, batch = self.sample, self._batch
        while start < len(gains) and sample.is_materialized:
            value = as_meta(sample.value())
            # Even finding a fallback's reason costs more than a light transform does.
            is_direct = isinstance(value, Pixels) and not (
                self.observer or batch.rng.generator or batch.session
            )
            if gains[start] is None:
                end = start + is_direct
            else:
                end = unprofitable_end(transforms, gains, start, value)
            if end <= start:
                break
            for transform in transforms[start:end]:
                if is_direct:
                    batch.before_user_code()
                    sample.close_as(value := _call_with_hints(transform, value, gains[start] is None))
                else:
                    self.trace_one(transform, UNPROFITABLE)
            start = end
        return start

    def materialize_sample(self) -> Any:
        """Computes the sample's pending images, and returns its value as torchvision would have it."""
        sample = self.sample
        if self.settings.device is not None:
            sample.open()  # its images have to get there
        if sample.is_open:
            sample.close_as(sample.with_results(self.materialize_all(sample.pictures())))
        if self._batch.session is not None and not self.settings.lazy:  # a subclass's call has left some
            sample.close_as(exchange.with_real_images(sample.value()))
        return sample.value()

    def image_of(self, leaf: object) -> Any:
        """Returns a pending image as a lazy one if `lazy` is on, and else computed. Other leaves pass."""
        if not self.settings.lazy or type(leaf) is not Picture:
            return self.materialize(leaf)
        return exchange.to_lazy(self._batch.open_session(), leaf)

    def try_on_stacks(self) -> bool:
        """Calls the transform itself if the sample holds a lazy stacked tensor. Returns whether it did."""
        if self._batch.session is None or type(self.transform).__module__ == "dalivision":
            return False
        has_stack = self.settings.lazy and exchange.holds_stack(self.sample.value())
        return has_stack and self.call_lazily(self.transform, self._record_forced)

    def materialize_all(self, pictures: Sequence[Picture]) -> list[Any]:
        """Computes pending images now and returns them, for a transform that needs their pixels."""
        self._batch.holds_copies, session = True, self._batch.session
        if session is None:
            return self._render(pictures)
        count = len(session.forced)
        results = exchange.materialize(session, pictures, self._batch.is_nested, self._render)
        self._forced = session.forced[count:]
        return results

    def _render(self, pictures: Sequence[Picture]) -> list[Any]:
        """Computes and returns pending images, and tells the observer."""
        if self.observer is not None:
            self.observer.materialized(pictures)
        return render(pictures, self.settings)

    def add(self, picture: Picture, steps: Sequence[Step], call: FunctionalCall | None = None) -> None:
        """Appends steps to a pending image, and logs them in the session if lazy user code made the call."""
        super().add(picture, steps, call)
        if self._batch.is_nested:
            self.record_steps(steps)

    def record_steps(self, steps: Sequence[Step]) -> None:
        """Logs steps in the lazy session if user code made this call, so they count as that code's own."""
        if self._batch.is_nested:
            self._batch.open_session().steps += steps

    def runs_as(self, settings: Settings) -> bool:
        """Returns whether a nested Compose of these settings can be traced as part of this call."""
        return super().runs_as(settings) or (settings.strict and self.observer is not None)

    def draw(self, sampler: Sampler, *arguments: float) -> tuple[Any, ...]:
        """Draws concrete random parameters with a sampler, and returns them."""
        return sampler.function(self._batch.rng, *arguments)

    def draw_with(self, function: Callable[[], Result]) -> Result:
        """Calls `function` with torch's global RNG redirected to this call's generator, if it has one."""
        with no_fork(), self._batch.rng.as_global():
            return function()

    def draw_compiled(self, sampler: Sampler, *arguments: float) -> Sequence[int]:
        """Runs a sampler once in compiled code on this call's generator, and returns its integers."""
        return bulk.draw_alone(sampler, arguments, self._batch.rng.generator or torch.default_generator)

    def draw_or_undo(self, function: Callable[[], Result], device: torch.device) -> Result:
        """Calls code that draws, and restores the CPU's and `device`'s RNG if it raises `Declined`."""
        generators = [self._batch.rng.generator or torch.default_generator]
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
        """Calls `refuse`, which raises torchvision's own error, if `is_wrong`."""
        if is_wrong:
            self.draw_with(refuse)

    def open_file(self, t: Decode | DecodeVideo) -> None:
        """Replaces the sample's file with an image or clip, whose decoding is deferred where possible."""
        sample, opened = self.sample, []

        def unwrap(leaf: Any) -> object:
            """Decode takes the caller's own objects, and PIL images, in place of their pictures."""
            is_wrapped = type(leaf) is Picture and (leaf.original is not None or leaf.kind is PIL_IMAGE)
            return (
                self.materialize(leaf)
                if is_wrapped and leaf.original is None
                else leaf.original
                if is_wrapped
                else leaf
            )

        def wrap(found: File | Pixels, kind: type) -> object:
            opened.append(self._picture_of_file(found, kind))
            return opened[0]

        value = sample.value(list(map(unwrap, sample.leaves)))
        if isinstance(t, DecodeVideo):
            value = with_clip(t, value, self._index, self.below, wrap)
        else:
            value = with_decoded(t, value, self._index, open_file, wrap)
        sample.open_as(value)
        if not any(opened[0] is x or opened[0] is getattr(x, "original", None) for x in sample.leaves):
            sample.is_deep = True
            sample.open_as(value)

    def _picture_of_file(self, found: File | Pixels, kind: type) -> Picture | torch.Tensor:
        """Returns an opened file as a pending image, or as decoded pixels if the backend cannot read it."""
        library = "DALI" if isinstance(found, Encoded) else getattr(found, "library", "PIL")
        if "DALI" not in library:
            self.record_fallback(Fallback(f"{library} decodes this file", by_design=True, runs_in=library))
        takes_it = isinstance(found, File)
        if kind is tv_tensors.Mask and isinstance(found, File):
            backend = backend_for(self.settings.device or CPU, self.settings)
            takes_it = backend.takes_masks and found.dtype.itemsize == 1
        if not takes_it:
            self._batch.holds_copies = True
            return as_result(found, kind)
        picture = self.sample.picture(found)
        picture.become(kind)
        return picture

    def trace_one_of(self, transforms: Sequence[Transform], weights: Sequence[float]) -> None:
        """Draws one of the transforms with `torch.multinomial(weights)`, and traces it."""
        choice = self.draw_with(lambda: int(torch.multinomial(torch.tensor(weights), 1)))
        self.switch(choice, self.branches_of(transforms))

    def trace_shuffled(self, transforms: Sequence[Transform]) -> None:
        order = self.draw_with(lambda: torch.randperm(len(transforms)).tolist())
        self.trace([transforms[index] for index in order])

    def trace_views(self, index: int, views: Sequence[Transform]) -> None:
        """Traces each of `views` on the sample's leaf at `index`, and replaces it with their results."""
        leaves, results = list(self.leaves), []
        if type(image := leaves[index]) is Picture and is_transparent(views):
            results = [
                self.trace_apart(*pair).value()
                for pair in zip(image.branches(len(views)), views, strict=True)
            ]
        elif self.settings.lazy:  # a view may write to the image, which the next one then sees
            image = exchange.to_lazy(self._batch.open_session(), image)
            for view in views:
                results.append(
                    exchange.with_lazy_images(self._batch.open_session(), self.trace_apart(image, view))
                )
        else:
            image = self.materialize(image)
            for view in views:
                sample = self.trace_apart(image, view)
                results.append(sample.with_results(self.materialize_all(sample.pictures())))
        leaves[index] = results
        self.sample.open_as(self.sample.value(leaves))

    def geometry_of(self, trail: Trail) -> Sequence[torch.Tensor]:
        """Returns the input-to-output 3x3 matrix, input size and output size that `Track` recorded."""
        return [each[0] for each in tracking.geometry_of(trail, ONE_SAMPLE)]

    def refuse_tracking(self, transform: Transform, reason: str) -> NoReturn:
        """Raises `UnsupportedTransform` because `Track` has no coordinate matrix for this transform."""
        is_unfollowed = self.last_fallback and self.last_fallback.is_foreign and not self.settings.lazy
        advice = " With lazy=True, a Compose follows the calls that your code makes." if is_unfollowed else ""
        raise UnsupportedTransform(
            f"Track has no matrix for {describe(transform)}: {reason}.{advice}"
        ) from None

    def record_fallback(self, fallback: Fallback) -> None:
        """Notes a fallback and tells any observer. Without one, `strict` raises unless it is by design."""
        self.last_fallback = fallback
        for forced in self._forced:
            forced.reason = forced.reason or fallback.reason
        if self.observer is not None:
            self.observer.fell_back(fallback)
        elif self.settings.strict and not fallback.by_design:
            what = "is not native" if fallback.runs_in is OWN_CODE else "would run in torchvision"
            raise UnsupportedTransform(
                f"{describe(self.transform)} {what}: {fallback.reason}. strict=False allows that."
            )

    def fall_back_transform(self, fallback: Fallback) -> None:
        """Calls the current transform itself, on real images or, for user code under `lazy`, lazy ones."""
        transform, sample = self.transform, self.sample
        if fallback.is_foreign:
            if self.settings.lazy and self.call_lazily(transform, self._record_forced):
                return
            self.record_fallback(fallback)
        value = self.materialize_sample()
        self._batch.before_user_code()
        with self._batch.rng.as_global():
            sample.close_as(
                _call_with_hints(self.as_function(transform), value, fallback.is_foreign, transform)
            )
        if not fallback.is_foreign:
            self.record_fallback(fallback)  # afterwards, so that torchvision's own refusal comes first

    def call_with_own_parameters(self) -> None:
        """Calls a subclass that overrides `get_params` or `make_params`, keeping its pixel work lazy."""
        if self.settings.lazy:
            is_called = self.call_lazily(self.transform, lambda forced: self._record_forced(forced, True))
        else:
            session = self._batch.open_session()
            code = exchange.with_real_images_for_parameters(self.transform, self._before_parameters)
            is_called = self._call_in(session, code, lambda forced: self._record_forced(forced, True), False)
        if not is_called:
            self.fall_back_transform(Fallback("the sample holds no image that can take steps"))

    def _before_parameters(self, image: Any) -> None:
        """Protects pending samples from a subclass's `get_params`, which might write to this image."""
        if self._batch.is_pending_on(image):
            self._batch.before_user_code()

    def call_lazily(self, code: Transform, on_forced: Callable[[Forced], None]) -> bool:
        """Calls user code on lazy images. Returns False, without calling it, if the sample has no image."""
        self._batch.before_user_code()
        return self._call_in(self._batch.open_session(), code, on_forced, True)

    def _call_in(
        self,
        session: Session,
        code: Transform,
        on_forced: Callable[[Forced], None] | None,
        may_write: bool,
    ) -> bool:
        """Calls code on the sample as lazy images, and reports its steps. Returns False if it has none."""
        first_step, first_forced = len(session.steps), len(session.forced)
        if self._batch.is_nested:  # the outer call reports
            on_forced, render = session.on_forced, session.render
        else:
            render = self._render
        try:
            with self._batch.rng.as_global():
                is_called = exchange.call(
                    session, self.as_function(code), self.sample, on_forced, render, may_write
                )
        except AttributeError as error:
            add_hint_for_pil_code(error)
            raise
        if is_called:
            is_wasted = len(session.steps) == first_step and len(session.forced) > first_forced
            is_wasted = is_wasted and not any(exchange.pictures_among(leaves_of(self.sample.value(), True)))
            self._batch.lazy_calls[is_wasted] += 1
        if is_called and self.observer is not None:
            self.observer.traced_user_code(session.steps[first_step:], session.forced[first_forced:])
        return is_called

    def _record_forced(self, forced: Forced, by_design: bool = False) -> None:
        """Reports a call that materialized a lazy image as a fallback, for `explain`, `strict` or `Track`."""
        if self.observer is not None or self.settings.strict or self.is_tracking:
            cure = "" if self.observer else f". {forced.cure[:-1]}"  # `explain` lists the cures together
            reason = f"it needs pixels {forced}{cure}"
            self.record_fallback(Fallback(reason, by_design, not by_design, OWN_CODE))


def _call_with_hints(function: Transform, value: Any, is_foreign: bool, transform: Any = None) -> Any:
    """Calls a transform on real images, and adds advice to errors that are common when migrating."""
    try:
        return outside_sessions(function, value)
    except AttributeError as error:
        add_hint_for_pil_code(error)
        raise
    except (TypeError, ValueError) as error:
        if not is_foreign:
            add_hint(error, transform or function, value)
        raise


class EveryBranchTracer(EagerTracer):
    """For `explain`: it traces each branch that a draw could lead to, and goes on with one of them."""

    def by_chance(self, chance: float, body: Body, coin: Sampler = samplers.coin) -> None:
        """Always traces `body`, without drawing, so that `explain` sees the branch."""
        body()

    def switch(self, index: int, branches: Sequence[Body]) -> None:
        """Traces the other branches on throwaway copies of the sample, and then branch `index` for real."""
        assert self.observer is not None
        before = self.sample, self.transform, self.api
        for other in (*branches[:index], *branches[index + 1 :]):
            self.sample = before[0].copy()
            with (
                self.observer.aside(),
                contextlib.suppress(Exception),
            ):  # its error is for the call that draws it
                other()
            self.sample, self.transform, self.api = before
        branches[index]()
