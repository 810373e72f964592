"""The explanation of a call: what runs where, what is fused, and what falls back and why."""

import contextlib
import dataclasses
import functools
import html
import random
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._backends.backend import Schedule
from .._backends.render import backend_for, kernel_problem, schedules
from .._base import availability
from .._base.containers import leaves_of
from .._base.errors import NotPlannable
from .._base.options import Settings, Transform
from .._base.randomness import states_kept
from .._driver.request import Request
from .._driver.run import MIN_PLANNED_SAMPLES, run
from .._eager.tracer import EveryBranchTracer
from .._io.encoded import Deferred, Encoded
from .._io.frames import CPU, copied
from .._ir.passes import split_leading_crop
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import NO_FLIP, Calculate, Channels, Convert, Copy, Crop, Flip, Normalize, Pad, Resize, Step
from .._lazy.forced import Forced, describe_forced
from .._random.rng import Rng
from .._registry.registry import members
from .._trace.fallback import OWN_CODE, Fallback, describe
from .._trace.sample import Sample
from .._trace.tracer import Observer

if availability.UNAVAILABLE_REASON is None:
    from .._plan import plans

_DRAWS_OF_OWN_CODE, _MOST_STEPS_SHOWN = 8, 12
# Alone before a call that needs pixels, these save less than a launch costs.
_CHEAP_STEPS = (Calculate, Channels, Convert, Copy, Crop, Flip, Normalize, Pad)


@dataclasses.dataclass
class _Row:
    """One transform's line in an explanation."""

    transform: str
    runs_in: str = ""
    note: str = ""
    masks: str = ""  # where they run
    inside: str = ""  # what a user's code makes of lazy images
    key: int = 0  # the id of the transform

    @property
    def notes(self) -> str:
        """The row's remarks on its fallback, its user code and its masks, joined into one string."""
        return " ".join(filter(None, (self.note, self.inside, self.masks)))


@dataclasses.dataclass
class Explanation:
    """What `explain` found. It prints as text, and shows as a table in Jupyter."""

    subject: str
    rows: list[_Row]
    runs: list[str]
    batching: str
    remarks: list[str]
    forced: list[str]  # a line for each call in user code that needs pixels

    def __repr__(self) -> str:
        width = max(shutil.get_terminal_size((100, 24)).columns, 60)
        wrap = functools.partial(textwrap.wrap, width=width, break_long_words=False, break_on_hyphens=False)
        lines = [f"Plan for {self.subject}, with every random branch taken:"]
        for number, row in enumerate(self.rows, 1):
            lines.append(f"{number:>3}  {row.runs_in:<12} {textwrap.shorten(row.transform, width - 19)}")
            lines += wrap(row.notes, initial_indent=" " * 18, subsequent_indent=" " * 18)
        for line in self._summary():
            lines += wrap(line, subsequent_indent="    ")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def table_row(tag: str, *cells: object) -> str:
            return "<tr>" + "".join(
                f'<{tag} style="text-align:left">{html.escape(str(c))}</{tag}>' for c in cells
            )

        rows = [table_row("th", "", "Runs in", "Transform", "Note")]
        rows += [
            table_row("td", n, row.runs_in, row.transform, row.notes) for n, row in enumerate(self.rows, 1)
        ]
        heading = f"<p>Plan for {html.escape(self.subject)}, with every random branch taken:</p>"
        summary = "<br>".join(html.escape(line) for line in self._summary())
        return f"{heading}<table>{'</tr>'.join(rows)}</tr></table><p>{summary}</p>"

    def _summary(self) -> list[str]:
        """Returns the lines that follow the table."""
        runs = [f"Run {number}, {run}" for number, run in enumerate(self.runs, 1)]
        forced = ["These calls need pixels:", *(f"- {line}" for line in self.forced)] if self.forced else []
        return [*self.remarks, *forced, *runs, self.batching]


class _UserCall(NamedTuple):
    """What one call of user code did with lazy images."""

    row: _Row
    steps: Sequence[Step]
    forced: Sequence[Forced]


class _Notes(Observer):
    """Collects a row for each transform that a sample is traced through."""

    def __init__(self, settings: Settings, seed: int) -> None:
        self.settings, self.seed, self.is_aside = settings, seed, False
        self.rows: list[_Row] = []
        self.runs: list[str] = []
        self.problems: set[str] = set()
        self.last_materialized = 0  # the row before which pixels were last needed
        self.user_calls: list[_UserCall] = []
        self.shapes: list[tuple[int, ...] | None] = []  # of the result's leaves

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Returns a context for branches not taken, whose computations are left out of the report."""
        was_aside, self.is_aside = self.is_aside, True
        try:
            yield
        finally:
            self.is_aside = was_aside

    def entered(self, transform: Transform, sample: Sample) -> None:
        """Adds a row to the report for a transform about to be traced, with the backend that it runs in."""
        if members(transform):
            self.rows.append(_Row(type(transform).__name__, "(container)"))
        elif availability.UNAVAILABLE_REASON:
            self.rows.append(_Row(describe(transform), "torchvision"))
        else:
            tensors = (x for x in leaves_of(sample.value()) if isinstance(x, Picture | torch.Tensor))
            device = self.settings.device or next((x.device for x in tensors if x.device.type == "cuda"), CPU)
            self.rows.append(_Row(describe(transform), backend_for(device, self.settings).name))
            if not self.settings.builtin and (problem := kernel_problem(device)):
                self.problems.add(problem)
        self.rows[-1].key = id(transform)

    def fell_back(self, fallback: Fallback) -> None:
        """Notes on the latest row where its transform runs instead, and why it fell back."""
        reason, row = fallback.reason, self.rows[-1]
        row.runs_in = OWN_CODE if fallback.is_foreign else fallback.runs_in
        row.note = f"{reason[:1].upper()}{reason[1:]}." + " That is by design." * fallback.by_design

    def placed_masks(self, refusal: str | None) -> None:
        """Notes on the latest row whether masks run in the kernels or, with a `refusal`, in torchvision."""
        row = self.rows[-1]
        if "torchvision" not in row.masks:
            row.masks = f"Masks run in torchvision: {refusal}." if refusal else "Masks run in the kernels."

    def traced_user_code(self, steps: Sequence[Step], forced: Sequence[Forced]) -> None:
        """Records a call of user code on lazy images, and notes its steps on the latest row."""
        self.user_calls.append(_UserCall(self.rows[-1], steps, forced))
        if names := _describe_steps(steps):
            self.rows[-1].inside = f"It makes steps: {names}."
        elif not forced:
            self.rows[-1].inside = "It needs no pixels."

    def materialized(self, pictures: Sequence[Picture]) -> None:
        """Records that pixels were needed at this row, and describes how these images are computed."""
        self.last_materialized = len(self.rows)
        if not self.is_aside:
            self.add_runs(pictures)

    def add_runs(self, pictures: Sequence[Picture]) -> None:
        """Adds report lines on where each pending image would be computed, and with which fused steps."""
        pairs = [pair for picture in pictures for pair in schedules(picture, self.settings)]
        self.runs += [_describe_run(*pair) for pair in dict(pairs).items()]  # views share a segment


def explain(transforms: Sequence[Transform], settings: Settings, sample: object) -> Explanation:
    """Traces a copy of the sample through every random branch, and reports what would run where."""

    draws = [_trace(transforms, settings, sample, 0)]
    remarks = sorted(draws[0].problems)
    has_user_code = draws[0].user_calls or any(row.runs_in == OWN_CODE for row in draws[0].rows)
    if has_user_code:
        remarks.append(f"Your own code took its own branches, in the busiest of {_DRAWS_OF_OWN_CODE} draws.")
        for seed in range(1, _DRAWS_OF_OWN_CODE):
            with contextlib.suppress(Exception):  # its error is for the call that draws it
                draws.append(_trace(transforms, settings, sample, seed))
    notes, calls = max(draws, key=_busyness), [call for each in draws for call in each.user_calls]
    if has_user_code and not settings.lazy and (trials := _try_lazily(transforms, settings, sample, draws)):
        calls = [call for each in trials for call in each.user_calls]
        if _is_gain(trials):
            _add_advice(notes, calls)
        elif any(call.forced for call in calls):
            remarks.append("Lazy images would gain nothing, since your code needs its pixels early.")
    forced = describe_forced(each for call in calls for each in call.forced)
    batching = _describe_batching(transforms, copied(sample), settings, notes.last_materialized)
    return Explanation(_describe_value(sample), notes.rows, notes.runs, batching, remarks, forced)


def _trace(transforms: Sequence[Transform], settings: Settings, sample: object, seed: int) -> _Notes:
    """Traces a copy of the sample with this seed, and returns the notes. The RNGs are left as they were."""
    notes = _Notes(settings, seed)
    with states_kept(Rng().generator):
        for set_seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
            set_seed(seed)
        options: dict[str, Any] = {"prefetches": True, "observer": notes, "tracer": EveryBranchTracer}
        pending, _ = run(Request(transforms, settings, [copied(sample)], **options))
    notes.add_runs([group.picture for group in pending.groups()])
    notes.shapes = [_shape_of(leaf) for leaf in leaves_of(next(pending.samples()), deep=True)]
    return notes


def _try_lazily(
    transforms: Sequence[Transform], settings: Settings, sample: object, draws: Sequence[_Notes]
) -> list[_Notes]:
    """Retraces each seed with `lazy=True` and returns the notes, or [] if that fails or changes shapes."""
    try:
        trials = [_trace(transforms, settings._replace(lazy=True), sample, each.seed) for each in draws]
    except Exception:  # code that tests `type(image)` can tell
        return []
    return trials if [each.shapes for each in trials] == [each.shapes for each in draws] else []


def _shape_of(leaf: Any) -> tuple[int, ...] | None:
    """Returns the shape of an image or a tensor, and None for any other leaf."""
    if isinstance(leaf, PIL_IMAGE):
        return len(leaf.getbands()), leaf.height, leaf.width
    return tuple(leaf.shape) if isinstance(leaf, Picture | torch.Tensor) else None


def _busyness(notes: _Notes) -> tuple[int, int]:
    """Returns how often user code materialized an image in one draw, and how many steps it appended."""
    return sum(len(x.forced) for x in notes.user_calls), sum(len(x.steps) for x in notes.user_calls)


def _is_gain(trials: Sequence[_Notes]) -> bool:
    """Returns whether `lazy` pays: user code makes a costly step, or lets steps fuse across it."""
    for notes in trials:
        if any(not isinstance(step, _CHEAP_STEPS) for call in notes.user_calls for step in call.steps):
            return True
    is_forced = any(call.forced for notes in trials for call in notes.user_calls)
    return not is_forced and any(notes.user_calls and notes.runs for notes in trials)


def _add_advice(notes: _Notes, trials: Sequence[_UserCall]) -> None:
    """Tells, on each row of user code, what `lazy=True` would make of it."""
    for row in notes.rows:
        own = [call for call in trials if call.row.key == row.key and not row.inside]
        if names := _describe_steps(max((call.steps for call in own), key=len, default=())):
            row.inside = f"With lazy=True it would make steps: {names}."
        elif own and not any(call.forced for call in own):
            row.inside = "With lazy=True it would need no pixels."


def _describe_batching(transforms: Sequence[Transform], sample: object, settings: Settings, last: int) -> str:
    """Returns a sentence on how `batch` traces such samples. `last` is the last row that needed pixels."""
    because = ""
    if not availability.UNAVAILABLE_REASON:
        try:
            plans.match(transforms, [sample] * MIN_PLANNED_SAMPLES, settings, None)
        except NotPlannable as refusal:
            because = f", because {refusal}"
        else:
            return "batch() traces such samples once, and draws for all of them in one compiled loop."
    computing = f"one by one up to transform {last}, and the rest together" if last else "together"
    return f"batch() traces each sample in turn{because}. It computes them {computing}."


def _describe_run(segment: Picture, schedule: Schedule) -> str:
    """Returns a report line on where a pending image is computed, and on its fused steps."""
    names = [_describe_step(step) for step in schedule.fused]
    if isinstance(source := segment.source, Encoded):
        window, rest = split_leading_crop(schedule.fused, segment.start)
        is_fused = len(rest) < len(names) and source.allows_window(window.width)
        names = ["decode+crop", *names[1:]] if is_fused else ["decode", *names]
    elif isinstance(source, Deferred):
        names = [f"decode by {source.library}", *names]
    return f"{'masks, in ' * segment.is_mask}{schedule.where}: {' > '.join(names) or 'copy'}"


def _describe_steps(steps: Sequence[Step]) -> str:
    """Returns the names of the first few steps."""
    names = [_describe_step(step) for step in steps if type(step) is not Copy]
    rest = len(names) - _MOST_STEPS_SHOWN
    return " > ".join(names[:_MOST_STEPS_SHOWN]) + f", and {rest} more" * (rest > 0)


def _describe_step(step: Step) -> str:
    """Returns a step's name, with those of the steps that are fused into it."""
    name = type(step).__name__.lower()
    if type(step) is Resize:
        is_cropped = (step.window.height, step.window.width) != (step.height, step.width)
        name += "+crop" * is_cropped + "+flip" * (step.flip != NO_FLIP)
    return name + "+normalize" * (type(step) is Convert and step.normalize is not None)


def _describe_value(value: object) -> str:
    """Returns a sample's types and shapes, for the heading."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{type(value).__name__} {tuple(value.shape)} {str(value.dtype).removeprefix('torch.')}"
    if isinstance(value, PIL_IMAGE):
        return f"PIL image {value.width}x{value.height} {value.mode}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe_value, value))})"
    return type(value).__name__
