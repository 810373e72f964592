"""The plan of a call: what runs where, what is fused, and what falls back and why."""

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

from . import _cuda
from ._encoded import Encoded
from ._frames import copied
from ._options import Settings
from ._picture import PIL_IMAGE, Picture
from ._plan import fuse
from ._sample import Sample, describe
from ._steps import NO_FLIP, Convert, Dialect, Resize, Step
from ._translate import trace
from ._translate.registry import RULES


@dataclasses.dataclass
class _Row:
    transform: str
    runs_in: str = ""
    note: str = ""


@dataclasses.dataclass
class Plan:
    """Prints as text, and shows as a table in Jupyter."""

    subject: str
    rows: list[_Row]
    runs: list[str]
    batching: str

    def __repr__(self) -> str:
        width = max(shutil.get_terminal_size((100, 24)).columns, 60)
        lines = [f"Plan for {self.subject}, with every random branch taken:"]
        for number, row in enumerate(self.rows, 1):
            lines.append(f"{number:>3}  {row.runs_in:<12} {textwrap.shorten(row.transform, width - 19)}")
            lines += textwrap.wrap(row.note, width, initial_indent=" " * 18, subsequent_indent=" " * 18)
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
            table_row("td", n, row.runs_in, row.transform, row.note) for n, row in enumerate(self.rows, 1)
        ]
        heading = f"<p>Plan for {html.escape(self.subject)}, with every random branch taken:</p>"
        summary = "<br>".join(html.escape(line) for line in self._summary())
        return f"{heading}<table>{'</tr>'.join(rows)}</tr></table><p>{summary}</p>"

    def _summary(self) -> list[str]:
        return [*(f"Run {number}, {run}" for number, run in enumerate(self.runs, 1)), self.batching]


class Rehearsal(Sample):
    """A copy of a sample, traced only to be looked at. `strict` does not stop it."""

    def __init__(self, value: Any, settings: Settings, is_spread: bool) -> None:
        super().__init__(copied(value), settings._replace(strict=False), is_spread)

    def runs_as(self, settings: Settings) -> bool:
        return settings.strict or super().runs_as(settings)


class _Explained(Rehearsal):
    """A sample that keeps notes."""

    def __init__(self, value: Any, settings: Settings, is_spread: bool) -> None:
        super().__init__(value, settings, is_spread)
        self.rows: list[_Row] = []
        self.runs: list[str] = []
        self.last_fallback = 0

    def enter(self, transform: Any, dialect: Dialect) -> None:
        super().enter(transform, dialect)
        is_container = hasattr(transform, "transforms") or isinstance(transform, torch.nn.Sequential)
        is_builtin = self.settings.builtin or any(picture.builtin for picture in self.pictures())
        place = "(container)" if is_container else "DALI ops" if is_builtin else "DALI kernels"
        self.rows.append(_Row(type(transform).__name__ if is_container else describe(transform), place))

    def hand_over(
        self, transform: Any, reason: str, by_design: bool = False, is_foreign: bool = False
    ) -> None:
        if is_foreign or type(transform) not in RULES:
            self.rows.append(_Row(describe(transform)))
        super().hand_over(transform, reason, by_design, is_foreign)

    def concede(self, reason: str, by_design: bool = False) -> None:
        self.rows[-1].runs_in = "torchvision"
        self.rows[-1].note = f"{reason[:1].upper()}{reason[1:]}." + " That is by design." * by_design

    def flip_coin(self, heads: bool) -> bool:
        return True

    def pass_over(self, transforms: Sequence[Any]) -> None:
        for transform in transforms:
            leaves = [leaf.clone() if type(leaf) is Picture else leaf for leaf in self.leaves]
            other = _Explained(self.assemble(leaves), self.settings, self.is_spread)
            with contextlib.suppress(Exception):  # its error is for the call that draws it
                trace([transform], other)
            self.rows += other.rows

    def compute(self, pictures: Sequence[Picture]) -> list[Any]:
        self.last_fallback = len(self.rows)
        for picture in pictures:
            self.runs += _describe_runs(picture, self.settings)
        return super().compute(pictures)


def explain(transforms: Sequence[Any], value: Any, is_spread: bool, settings: Settings) -> Plan:
    sample = _Explained(value, settings, is_spread)
    with random_state_kept():
        torch.default_generator.manual_seed(0)
        random.seed(0)
        trace(transforms, sample)
    for picture in sample.pictures():
        sample.runs += _describe_runs(picture, settings)
    barriers = [
        n
        for n, row in enumerate(sample.rows, 1)
        if row.runs_in == "torchvision" and n >= sample.last_fallback
    ]
    batching = "batch() computes all samples together."
    if sample.last_fallback:
        last = barriers[0] if barriers else sample.last_fallback
        batching = f"batch() goes sample by sample up to transform {last}, and computes the rest together."
    return Plan(_describe_value(value), sample.rows, sample.runs, batching)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Restores the generators of torch, Python and NumPy, any of which a callable may draw from."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    states = {each: each.get_state() for each in (torch.default_generator, *_cuda.generators_in_use())}
    try:
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _describe_runs(picture: Picture, settings: Settings) -> list[str]:
    earlier = _describe_runs(picture.source, settings) if type(picture.source) is Picture else []
    fused = fuse(picture.steps, picture.start, into_resize=not picture.builtin)
    names = [_describe_step(step) for step in fused]
    if type(picture.source) is Encoded:
        has_window = len(picture.source.split_window(fused)[1]) < len(fused)
        names = ["decode+crop", *names[1:]] if has_window else ["decode", *names]
    if not names:
        return earlier
    place = f"DALI's operators on {picture.device}" if picture.builtin else "fused on the CPU"
    if picture.frame_count > 1:
        threads = (
            1
            if picture.device.type == "cuda"
            else min(settings.threads, settings.batch_size or settings.threads)
        )
        chunks = min(threads, picture.frame_count)
        lengths = sorted(len(range(first, picture.frame_count, chunks)) for first in range(chunks))
        place += f", {picture.frame_count} frames"
        if chunks > 1:
            place += f" in chunks of {' + '.join(map(str, lengths))}"
    return [*earlier, f"{place}: {' > '.join(names)}"]


def _describe_step(step: Step) -> str:
    name = type(step).__name__.lower()
    if type(step) is Resize:
        name += "+crop" * (step.window[2:] != step[:2]) + "+flip" * (step.flip != NO_FLIP)
    return name + "+normalize" * (type(step) is Convert and step.normalize is not None)


def _describe_value(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{type(value).__name__} {tuple(value.shape)} {str(value.dtype).removeprefix('torch.')}"
    if isinstance(value, PIL_IMAGE):
        return f"PIL image {value.width}x{value.height} {value.mode}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe_value, value))})"
    return type(value).__name__
