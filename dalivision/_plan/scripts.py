"""Scripts: plans for one image at a time, for the stock transforms that run between calls of lazy code.

A plan leaves symbolic steps, which serve a whole batch. Lazy code needs concrete ones, since it goes on with
the image. So a script draws in a plan's compiled loop, and then replays what the translators did to the
picture with the numbers that were drawn. That saves about a quarter of the Python time of the rows
`multicrop` and `own-pil` of `bench.own`.
"""

import dataclasses
import functools
import itertools
import sys
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from .._base.errors import Declined, NotPlannable
from .._base.forks import no_fork
from .._base.options import Settings, Transform
from .._base.recent import Recent
from .._base.versions import must_return_subclass
from .._ir.columns import Column, require
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import Crop, Resize, Step, Switch
from .._ir.strides import FunctionalCall
from .._ir.tape import Tape
from .._random import bulk
from .._random.rng import Rng, has_usual_defaults
from .._registry.registry import members, walk
from .._trace.sample import Sample
from .._trace.tracer import convert_picture
from .fingerprint import PAUSE, Fingerprint
from .tracer import PlanTracer

Row = list[float]  # one sample's registers
Action = Callable[[Picture, Row], None]
# For these, a plan's steps are those of a trace with concrete numbers, but for a resize that changes nothing.
_NAMES = """CenterCrop ColorJitter Compose ConvertImageDtype GaussianBlur Grayscale Normalize PILToTensor
RandomApply RandomGrayscale RandomHorizontalFlip RandomInvert RandomResizedCrop RandomSolarize
RandomVerticalFlip Resize ToDtype ToImage ToTensor"""
_SCRIPTED = {getattr(api, name) for name in _NAMES.split() for api in (v1, v2) if hasattr(api, name)}
_SCRIPTED.add(v1.RandomCrop)
# The time of a translator, and that of running any tape, in units of a flip's.
_COSTS, _COST_OF_A_TAPE = {"ColorJitter": 3, "RandomResizedCrop": 2}, 4


class _Script(NamedTuple):
    """A tape, and the actions to replay on a picture, each after the register that says whether to."""

    tape: Tape
    actions: list[tuple[int | None, Action]]


class Run:
    """The consecutive transforms of a list from `start` to `end`, and their script for each kind of image."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end, self._pause = start, end, PAUSE
        self._cache: tuple[Fingerprint, dict[Hashable, _Script]] | None = None

    def is_due(self) -> bool:
        """Counts a call, and returns whether these transforms run often enough to be worth a cached trace."""
        self._pause -= 1
        return self._pause < 0

    def replay(self, listed: Sequence[Transform], picture: Picture, settings: Settings, rng: Rng) -> bool:
        """Draws parameters, and appends these transforms' cached steps. Returns False if it did neither."""
        try:
            tape, actions = self._script_for(listed, picture, settings)
            if len(tape):
                with no_fork():
                    generator = rng.generator or torch.default_generator
                    row = bulk.run(tape, 1, array("q", picture.form[1:3]), generator).registers[0].tolist()
            else:
                row = [*picture.form[1:3], *tape.start[2:]]
        except (NotPlannable, Declined):
            self._pause = PAUSE
            return False
        for register, action in actions:
            if register is None or row[register]:
                action(picture, row)
        return True

    def _script_for(self, listed: Sequence[Transform], picture: Picture, settings: Settings) -> _Script:
        """Returns these transforms' cached, replayable trace for this type of image, tracing on a miss."""
        require(has_usual_defaults(), "torch's defaults have been changed")
        if (cache := self._cache) is None:
            transforms = listed[self.start : self.end]
            require(all(map(_is_scripted, transforms)), "it has been edited")
            cache = self._cache = Fingerprint(transforms), {}
        elif not cache[0].is_current():
            self._cache = None
            raise NotPlannable("it has been edited")  # so that a list that is always edited is seldom traced
        (channels, _, _, dtype), device, scripts = picture.form, picture.device, cache[1]
        context = must_return_subclass(), torch.is_autocast_enabled(device.type)
        if (key := (picture.kind, picture.lead, channels, dtype, device, context)) not in scripts:
            transforms = listed[self.start : self.end]
            scripts[key] = _ScriptTracer.script_of(transforms, picture, settings)
            costs = (_COSTS.get(type(x).__name__, 1) for x in walk(transforms) if not members(x))
            if len(scripts[key].tape) and sum(costs) < _COST_OF_A_TAPE:
                self._pause = sys.maxsize
        return scripts[key]


_runs: Recent[tuple[int, ...], list[Run]] = Recent(256)  # by the ids of a list's transforms


def runs_of(listed: Sequence[Transform]) -> list[Run]:
    """Returns the spans of consecutive stock transforms whose traces can be cached and replayed."""
    ids = tuple(map(id, listed))
    if (runs := _runs.get(ids)) is None:
        runs, start = [], 0
        for is_scripted, group in itertools.groupby(listed, _is_scripted):
            end = start + len(list(group))
            runs += [Run(start, end)] * is_scripted
            start = end
        _runs.keep(ids, runs)
    return runs


def _is_scripted(transform: Transform) -> bool:
    """Returns whether a transform and its children are of classes whose traces can be cached and replayed."""
    is_known = type(transform) in _SCRIPTED and not vars(transform).get("inplace")
    return is_known and all(map(_is_scripted, members(transform)))


class _ScriptTracer(PlanTracer):
    """Traces with symbolic parameters, and records each change to the picture as an action."""

    actions: list[tuple[int | None, Action]]

    @classmethod
    def script_of(cls, transforms: Sequence[Transform], picture: Picture, settings: Settings) -> _Script:
        """Returns a replayable trace for images like this one, of any size, or raises `NotPlannable`."""
        example = picture.copy()
        example.alias = example.trail = example.history = None
        sample = Sample(example, None)
        sample.open()
        tracer = cls(sample, settings, len(list(walk(transforms))))
        tracer.actions = []
        with no_fork():
            tracer.trace(transforms)
        return _Script(tracer.scope.tape, tracer.actions)

    def add(self, picture: Picture, steps: Sequence[Step], call: FunctionalCall | None = None) -> None:
        """Appends steps to the symbolic image, and records an action that appends them on replay."""
        super().add(picture, steps, call)
        if steps:
            require(Switch not in map(type, steps), "an op has branches of its own")
            call = None if picture.kind is PIL_IMAGE else call  # which is only for strides
            self._record(functools.partial(_extend, _builder(tuple(steps)), _builder(call), picture.kind))

    def convert(self, picture: Picture, kind: type, steps: Sequence[Step] = ()) -> None:
        """Changes the symbolic image's type, and records an action that does so on replay."""
        super().convert(picture, kind, steps)
        self._record(lambda own, row: convert_picture(own, kind, steps))

    def _record(self, action: Action) -> None:
        """Records an action to replay, with the flag of the random branch that it is in, if any."""
        active = self.scope.active
        self.actions.append((None if active is True else self.scope.register_of(active), action))


def _extend(steps_for: Any, call_for: Any, kind: type, picture: Picture, row: Row) -> None:
    """Appends an op's steps to an image, built from one sample's drawn numbers. Drops a no-op resize."""
    steps = steps_for(row)
    if type(last := steps[-1]) is Resize:
        before = steps[-2] if len(steps) > 1 and type(steps[-2]) is Crop else picture.form
        if last.height == before.height and last.width == before.width:
            steps = steps[:-1]
    if steps:
        picture.become(kind)
        picture.extend(steps, call_for(row))


def _builder(value: Any) -> Callable[[Row], Any]:
    """Returns a function that rebuilds `value` with one sample's drawn numbers for its symbolic ones."""
    return _varying(value) or (lambda row: value)


def _varying(value: Any) -> Callable[[Row], Any] | None:
    """Returns a function that fills `value`'s symbolic numbers from a row, or None if it has none."""
    kind: Any = type(value)
    if kind is Column:
        number, register = value.kind, value.register
        return lambda row: number(row[register])
    if isinstance(value, Step):
        items = [getattr(value, field.name) for field in dataclasses.fields(kind)]
    else:
        items = list(value.values() if kind is dict else value if isinstance(value, tuple | list) else ())
    if not (varying := [(n, build) for n, build in enumerate(map(_varying, items)) if build]):
        return None
    keys, takes_iterable = list(value) if kind is dict else None, kind in (tuple, list)

    def rebuild(row: Row) -> Any:
        own = items.copy()
        for index, build in varying:
            own[index] = build(row)
        return dict(zip(keys, own, strict=True)) if keys else kind(own) if takes_iterable else kind(*own)

    return rebuild
