"""The tracers that take one sample, with real numbers."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from .._backends.render import render
from .._base import availability, cuda
from .._base.errors import Declined, UnsupportedTransform
from .._base.options import Settings, Transform
from .._ir.picture import Picture
from . import samplers
from .batch import Batch
from .fallback import Fallback, add_hint, describe
from .sample import Sample
from .samplers import Sampler
from .tracer import Body, Result, Tracer

if availability.UNAVAILABLE_REASON is None:
    from .._backends.files import open_file


class Observer(Protocol):
    """Is told what happens to a sample that is traced only to be looked at. `strict` does not stop that."""

    def entered(self, transform: Transform, sample: Sample) -> None: ...

    def fell_back(self, fallback: Fallback) -> None: ...

    def computed(self, pictures: Sequence[Picture]) -> None: ...


class Eager(Tracer):
    """Draws real numbers and takes one branch. It serves every sample, and every transform."""

    def __init__(
        self, sample: Sample, batch: Batch, place: int | None = None, observer: Observer | None = None
    ) -> None:
        super().__init__(sample, batch.settings)
        self._batch, self._place, self._observer = batch, place, observer

    def finish(self) -> Any:
        """Computes the sample, and returns its value as torchvision has it."""
        sample = self.sample
        if self.settings.device is not None:
            sample.open()  # its images have to get there
        if sample.is_open:
            sample.close_as(sample.with_results(self.compute(sample.pictures())))
        return sample.value()

    def enter(self, transform: Transform) -> None:
        self.transform = transform
        if self._observer is not None:
            self._observer.entered(transform, self.sample)

    def runs_as(self, settings: Settings) -> bool:
        return settings == self.settings or (settings.strict and self._observer is not None)

    def draw(self, sampler: Sampler, *arguments: float) -> tuple[Any, ...]:
        return sampler.function(self._batch.draws, *arguments)

    def draw_with(self, function: Callable[[], Result]) -> Result:
        with self._batch.draws.lent():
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

    def open_file(self, index: int, apply_exif_orientation: bool) -> Picture:
        return self.sample.picture(open_file(self.sample.leaves[index], self._place, apply_exif_orientation))

    def compute(self, pictures: Sequence[Picture]) -> list[Any]:
        if self._observer is not None:
            self._observer.computed(pictures)
        return render(pictures, self.settings)

    def record_fallback(self, fallback: Fallback) -> None:
        if self._observer is not None:
            self._observer.fell_back(fallback)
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
        except TypeError as error:
            if not fallback.is_foreign:
                add_hint(error, transform, value)
            raise
        if not fallback.is_foreign:
            self.record_fallback(fallback)  # afterwards, so that torchvision's own refusal comes first

    def fall_back_leaf(self, index: int, function: Callable[[Any], object], fallback: Fallback) -> None:
        leaf = self.sample.leaves[index]
        self.sample.replace(index, function(self.compute([leaf])[0] if type(leaf) is Picture else leaf))
        self.record_fallback(fallback)
        self.sample.retarget()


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
