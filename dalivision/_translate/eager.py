"""The tracers that take one sample, with real numbers."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torchvision import tv_tensors

from .._backends.render import backend_for, render
from .._base import availability, cuda
from .._base.errors import Declined, UnsupportedTransform
from .._base.forks import no_fork
from .._base.options import Settings, Transform
from .._io.decode import Decode, as_result, with_decoded
from .._io.encoded import Encoded, File
from .._io.frames import CPU, Pixels
from .._io.video.decode import DecodeVideo, with_clip
from .._ir.picture import PIL_IMAGE, Picture
from . import samplers
from .batch import Batch
from .fallback import Fallback, add_hint, describe
from .outcomes import Drawn, Fork, Outcome, grown
from .registry import Rule, is_transparent
from .sample import Sample, exact_type
from .samplers import Sampler
from .tracer import Body, Observer, Result, Tracer

if availability.UNAVAILABLE_REASON is None:
    from .._backends.files import open_file


class Eager(Tracer):
    """Draws real numbers and takes one branch. It serves every sample, and every transform."""

    def __init__(
        self, sample: Sample, batch: Batch, place: int | None = None, observer: Observer | None = None
    ) -> None:
        super().__init__(sample, batch.settings, observer)
        self._batch, self._place = batch, place

    def finish(self) -> Any:
        """Computes the sample, and returns its value as torchvision has it."""
        sample = self.sample
        if self.settings.device is not None:
            sample.open()  # its images have to get there
        if sample.is_open:
            sample.close_as(self._finished(sample))
        return sample.value()

    def runs_as(self, settings: Settings) -> bool:
        return settings == self.settings or (settings.strict and self.observer is not None)

    def draw(self, sampler: Sampler, *arguments: float) -> tuple[Any, ...]:
        return sampler.function(self._batch.draws, *arguments)

    def draw_with(self, function: Callable[[], Result]) -> Result:
        with no_fork(), self._batch.draws.lent():
            return function()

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
            self.sample.open_as(with_clip(t, self.unopened(), self._place, self.below, self.as_picture))
        else:
            self.sample.open_as(with_decoded(t, self.unopened(), self._place, open_file, self.as_picture))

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
            self.record_fallback(Fallback(f"{library} decodes this file", by_design=True, place=library))
        takes_it = (
            kind is not tv_tensors.Mask or backend_for(self.settings.device or CPU, self.settings).takes_masks
        )
        if not (takes_it and isinstance(found, File)):
            return as_result(found, kind)
        picture = self.sample.picture(found)
        picture.become(kind)
        return picture

    def fork(self, index: int, views: Sequence[Transform]) -> None:
        leaves = list(self.sample.leaves)
        if type(image := leaves[index]) is Picture and is_transparent(views):
            pairs = zip(image.forks(len(views)), views, strict=True)
            leaves[index] = [self.trace_apart(fork, view).value() for fork, view in pairs]
        else:  # a view may need the pixels, and may even change them for the next
            whole = self.whole(image)
            leaves[index] = [self._finished(self.trace_apart(whole, view)) for view in views]
        self.sample.open_as(self.sample.value(leaves))

    def _finished(self, sample: Sample) -> Any:
        return sample.with_results(self.compute(sample.pictures())) if sample.is_open else sample.value()

    def compute(self, pictures: Sequence[Picture]) -> list[Any]:
        if self.observer is not None:
            self.observer.computed(pictures)
        return render(pictures, self.settings)

    def record_fallback(self, fallback: Fallback) -> None:
        if self.observer is not None:
            self.observer.fell_back(fallback)
        elif self.settings.strict and not fallback.by_design:
            raise UnsupportedTransform(
                f"{describe(self.transform)} would run in torchvision: {fallback.reason}. "
                "strict=False allows that."
            )

    def fall_back_transform(self, fallback: Fallback) -> None:
        transform = self.transform
        if fallback.is_foreign:
            self.record_fallback(fallback)
        value = self.finish()
        self._batch.before_foreign_code()
        try:
            with self._batch.draws.lent():
                self.sample.close_as(transform(*value) if self.sample.is_varargs else transform(value))
        except (TypeError, ValueError) as error:
            if not fallback.is_foreign:
                add_hint(error, transform, value)
            raise
        if not fallback.is_foreign:
            self.record_fallback(fallback)  # afterwards, so that torchvision's own refusal comes first

    def fall_back_leaf(self, index: int, function: Callable[[Any], object], fallback: Fallback) -> None:
        self.sample.replace(index, function(self.whole(self.sample.leaves[index])))
        self.record_fallback(fallback)
        self.sample.retarget()


class Remembering(Eager):
    """For a sample of a batch: it takes an earlier sample's steps if it draws what that one drew."""

    def __init__(self, sample: Sample, batch: Batch, place: int) -> None:
        super().__init__(sample, batch, place)
        self._path: list[Drawn] = []  # the current transform's draws
        self._replayed = 0  # how many of those its translator has been given
        self._is_plain = False  # whether it has done nothing but draw with samplers, and add steps

    def translate(self, rule: Rule, transform: Transform) -> None:
        picture, batch = self.sample.only, self._batch
        if picture is None or not rule.needs_picture or vars(transform).get("inplace"):
            self._is_plain = False
            rule.translate(transform, self)
            return
        key = (id(transform), picture.form, picture.lead, exact_type(picture), picture.device)
        node, path = batch.outcomes.get(key), []
        while type(node) is Fork:
            results = node.sampler.function(batch.draws, *node.arguments)
            path.append((node.sampler, node.arguments, results))
            node = node.following.get(results)
        if type(node) is Outcome:
            if node.steps:
                picture.extend(node.steps, node.form)
            picture.become(node.kind)
            return
        self._path, self._replayed, self._is_plain = path, 0, True
        count, lead = len(picture.steps), picture.lead
        rule.translate(transform, self)
        if self._is_plain and self.sample.only is picture and picture.lead is lead:
            outcome = Outcome(picture.steps[count:], picture.form, picture.kind)
            batch.outcomes[key] = grown(batch.outcomes.get(key), path, outcome)
        self._path, self._replayed, self._is_plain = [], 0, False

    def draw(self, sampler: Sampler, *arguments: float) -> tuple[Any, ...]:
        if self._replayed == len(self._path):
            results = sampler.function(self._batch.draws, *arguments)
            self._is_plain &= float not in sampler.kinds and not sampler.is_window  # or it will not recur
            self._path.append((sampler, arguments, results))
        self._replayed += 1
        return self._path[self._replayed - 1][2]

    def draw_with(self, function: Callable[[], Result]) -> Result:
        self._is_plain = False
        return super().draw_with(function)

    def compute(self, pictures: Sequence[Picture]) -> list[Any]:
        self._is_plain = False  # each fallback comes this way too
        return super().compute(pictures)


class EveryBranch(Eager):
    """For `explain`: it takes each branch that a draw could lead to, and goes on with one of them."""

    is_aside = False  # whether it is in one of the others

    def by_chance(self, chance: float, body: Body, coin: Sampler = samplers.coin) -> None:
        body()

    def switch(self, index: int, branches: Sequence[Body]) -> None:
        before = self.sample, self.transform, self.api, self.is_aside
        for other in (*branches[:index], *branches[index + 1 :]):
            self.sample, self.is_aside = before[0].copy(), True
            with contextlib.suppress(Exception):  # its error is for the call that draws it
                other()
            self.sample, self.transform, self.api, self.is_aside = before
        branches[index]()
