"""The explanation of a call: what runs where, what is fused, and what falls back and why."""

import contextlib
import dataclasses
import html
import random
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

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
from .._ir.steps import NO_FLIP, Convert, Copy, Resize, Step
from .._random.rng import Rng
from .._registry.registry import members
from .._trace.fallback import OWN_CODE, Fallback, describe
from .._trace.sample import Sample
from .._trace.tracer import Observer

if availability.UNAVAILABLE_REASON is None:
    from .._plan import plans

_DRAWS_OF_OWN_CODE = 8


@dataclasses.dataclass
class _Row:
    transform: str
    runs_in: str = ""
    note: str = ""
    masks: str = ""  # where they run
    inside: str = ""  # what a user's code makes of lazy images

    @property
    def notes(self) -> str:
        return " ".join(filter(None, (self.note, self.inside, self.masks)))


@dataclasses.dataclass
class Explanation:
    """Prints as text, and shows as a table in Jupyter."""

    subject: str
    rows: list[_Row]
    runs: list[str]
    batching: str
    remarks: list[str]

    def __repr__(self) -> str:
        width = max(shutil.get_terminal_size((100, 24)).columns, 60)
        lines = [f"Plan for {self.subject}, with every random branch taken:"]
        for number, row in enumerate(self.rows, 1):
            lines.append(f"{number:>3}  {row.runs_in:<12} {textwrap.shorten(row.transform, width - 19)}")
            lines += textwrap.wrap(row.notes, width, initial_indent=" " * 18, subsequent_indent=" " * 18)
        for line in self._summary():
            lines += textwrap.wrap(line, width, subsequent_indent="    ")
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
        runs = [f"Run {number}, {run}" for number, run in enumerate(self.runs, 1)]
        return [*self.remarks, *runs, self.batching]


class _Notes(Observer):
    """Collects a row for each transform that a sample is traced through."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.is_aside = settings, False
        self.rows: list[_Row] = []
        self.runs: list[str] = []
        self.problems: set[str] = set()
        self.last_materialized = 0  # the row before which pixels were last needed
        self.user_calls: list[tuple[int, int]] = []  # how many calls forced pixels in each, and its steps

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        was_aside, self.is_aside = self.is_aside, True
        try:
            yield
        finally:
            self.is_aside = was_aside

    def entered(self, transform: Transform, sample: Sample) -> None:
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

    def fell_back(self, fallback: Fallback) -> None:
        reason, row = fallback.reason, self.rows[-1]
        row.runs_in = OWN_CODE if fallback.is_foreign else fallback.runs_in
        row.note = f"{reason[:1].upper()}{reason[1:]}." + " That is by design." * fallback.by_design

    def placed_masks(self, refusal: str | None) -> None:
        row = self.rows[-1]
        if "torchvision" not in row.masks:
            row.masks = f"Masks run in torchvision: {refusal}." if refusal else "Masks run in the kernels."

    def traced_user_code(self, steps: Sequence[Step], forced: Sequence[Any], is_trial: bool) -> None:
        names = " > ".join(_describe_step(step) for step in steps if type(step) is not Copy)
        row = self.rows[-1]
        self.user_calls.append((len(forced), len(steps)))
        if names:
            row.inside = f"{'With lazy=True it would make' if is_trial else 'It makes'} steps: {names}."
        elif not forced:
            row.inside = "With lazy=True it would need no pixels." if is_trial else "It needs no pixels."

    def materialized(self, pictures: Sequence[Picture]) -> None:
        self.last_materialized = len(self.rows)
        if not self.is_aside:
            self.add_runs(pictures)

    def add_runs(self, pictures: Sequence[Picture]) -> None:
        """Describes how each picture would be computed."""
        pairs = [pair for picture in pictures for pair in schedules(picture, self.settings)]
        self.runs += [_describe_run(*pair) for pair in dict(pairs).items()]  # views share a segment


def explain(transforms: Sequence[Transform], settings: Settings, sample: object) -> Explanation:
    """Traces a copy of the sample through every random branch, and reports what would run where."""

    def trace(seed: int) -> _Notes:
        notes = _Notes(settings)
        with states_kept(Rng().generator):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            options: dict[str, Any] = {"prefetches": True, "observer": notes, "tracer": EveryBranchTracer}
            pending, _ = run(Request(transforms, settings, [copied(sample)], **options))
        notes.add_runs([group.picture for group in pending.groups()])
        return notes

    draws = [trace(0)]
    remarks = sorted(draws[0].problems)
    if draws[0].user_calls:
        remarks.append(f"Your own code took its own branches, in the busiest of {_DRAWS_OF_OWN_CODE} draws.")
        for seed in range(1, _DRAWS_OF_OWN_CODE):
            with contextlib.suppress(Exception):  # its error is for the call that draws it
                draws.append(trace(seed))
    notes = max(draws, key=lambda each: [sum(column) for column in zip(*each.user_calls, strict=True)])
    batching = _describe_batching(transforms, copied(sample), settings, notes.last_materialized)
    return Explanation(_describe_value(sample), notes.rows, notes.runs, batching, remarks)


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
    names = [_describe_step(step) for step in schedule.fused]
    if isinstance(source := segment.source, Encoded):
        window, rest = split_leading_crop(schedule.fused, segment.start)
        is_fused = len(rest) < len(names) and source.allows_window(window.width)
        names = ["decode+crop", *names[1:]] if is_fused else ["decode", *names]
    elif isinstance(source, Deferred):
        names = [f"decode by {source.library}", *names]
    return f"{'masks, in ' * segment.is_mask}{schedule.where}: {' > '.join(names) or 'copy'}"


def _describe_step(step: Step) -> str:
    name = type(step).__name__.lower()
    if type(step) is Resize:
        is_cropped = (step.window.height, step.window.width) != (step.height, step.width)
        name += "+crop" * is_cropped + "+flip" * (step.flip != NO_FLIP)
    return name + "+normalize" * (type(step) is Convert and step.normalize is not None)


def _describe_value(value: object) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{type(value).__name__} {tuple(value.shape)} {str(value.dtype).removeprefix('torch.')}"
    if isinstance(value, PIL_IMAGE):
        return f"PIL image {value.width}x{value.height} {value.mode}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe_value, value))})"
    return type(value).__name__
