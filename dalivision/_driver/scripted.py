"""The tracer for calls with lazy code, which replays a script for stock transforms that are in steady use."""

from collections.abc import Iterable

from .._base import availability
from .._base.options import Transform
from .._eager.tracer import EagerTracer
from .._io.frames import Pixels
from .._ir.picture import Picture
from .._lazy.exchange import holds_stack

if availability.UNAVAILABLE_REASON is None:
    from .._plan.scripts import runs_of


class ScriptedTracer(EagerTracer):
    """An `EagerTracer` that replays scripts, which give the same steps and draws in less time."""

    def trace(self, transforms: Iterable[Transform]) -> None:
        """Traces the transforms, replaying a cached trace for each often used run of stock transforms."""
        settings = self.settings
        if not settings.lazy or self.is_tracking or settings.builtin or availability.UNAVAILABLE_REASON:
            return super().trace(transforms)
        listed, index = list(transforms), 0
        for run in runs_of(listed):
            for transform in listed[index : run.start]:
                self.trace_one(transform)
            picture = self._lone_picture() if run.is_due() else None
            index, count = run.start, len(picture.steps) if picture else 0
            if picture and run.replay(listed, picture, settings, self._batch.rng):
                index = run.end
                self.record_steps(picture.steps[count:])
        for transform in listed[index:]:
            self.trace_one(transform)

    def _lone_picture(self) -> Picture | None:
        """Returns the sample as a pending image if it is one supported image in no container, or None."""
        sample = self.sample
        if not sample.is_open and isinstance(value := sample.value(), Pixels) and not holds_stack(value):
            sample.open()
        return sample.only if sample.is_bare else None
