"""What the rest of the package may ask of a backend."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from .._base.options import Settings
from .._io.encoded import Encoded
from .._io.frames import Pixels, split_evenly
from .._ir.columns import Table
from .._ir.picture import Picture
from .._ir.steps import Form, Step

# The sources of a batch that was traced once: a list of them, or the rows of one tensor.
Sources = Sequence[Pixels | Encoded] | torch.Tensor
Out = torch.Tensor | None  # where to put a stacked result, if not in a new tensor


class Schedule(NamedTuple):
    """How a backend would compute one picture: where, in words, and the steps that it would really run."""

    place: str
    fused: Sequence[Step]


class Lowered(Protocol):
    """The steps of a batch that was traced once, made ready for any batch of such sources."""

    def run(self, sources: Sources, table: Table, settings: Settings) -> list[torch.Tensor]:
        """A tensor for each sample. The table has the samples' sizes and draws."""

    def run_stacked(
        self, sources: Sources, table: Table, settings: Settings, out: Out = None
    ) -> torch.Tensor:
        """The same as one tensor, if all results are of one size."""


class Backend(Protocol):
    name: str  # as `explain` shows it
    takes_masks: bool  # for which a nearest resize or warp has to pick torchvision's very pixel

    def check(self, steps: Sequence[Step], form: Form) -> None:
        """Declines steps, on frames of `form`, that it cannot compute within the parity contract."""

    def schedule(self, picture: Picture, settings: Settings) -> Schedule:
        """What `run` would do for this picture alone."""

    def run(self, pictures: Sequence[Picture], settings: Settings) -> list[torch.Tensor]:
        """A new tensor for each picture. Their earlier segments have been computed."""

    def run_stacked(self, pictures: Sequence[Picture], settings: Settings, out: Out = None) -> torch.Tensor:
        """The same as one tensor, for pictures of one shape, dtype and device."""

    def lower(self, picture: Picture) -> Lowered:
        """Takes a picture whose steps hold columns. It may raise `NotStaged`."""


def split_sources(sources: Sources) -> list[tuple[slice | list[int], Sources]]:
    """The files that are still encoded, apart from those that PIL has decoded; and the places of each."""
    if isinstance(sources, torch.Tensor) or len(set(map(type, sources))) == 1:
        return [(slice(None), sources)]
    groups = [
        [n for n, each in enumerate(sources) if (type(each) is Encoded) == flag] for flag in (True, False)
    ]
    return [(places, [sources[place] for place in places]) for places in groups if places]


def describe_chunks(count: int, unit: str, threads: int) -> str:
    """The end of a schedule's place."""
    lengths = sorted(last - first for first, last in split_evenly(count, threads))
    chunks = f" in chunks of {' + '.join(map(str, lengths))}" if len(lengths) > 1 else ""
    return f", {count} {unit}{chunks}" if count > 1 else ""
