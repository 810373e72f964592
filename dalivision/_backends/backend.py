"""What the rest of the package may ask of a backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from .._base.options import Settings
from .._io.frames import split_evenly
from .._ir.columns import Table
from .._ir.picture import Picture
from .._ir.steps import Form, Step

# Something for each sample: as a list, or as the rows of one tensor.
Sources = Sequence[Any] | torch.Tensor  # tensors, PIL images or files
Tensors = Sequence[torch.Tensor] | torch.Tensor


class Group(NamedTuple):
    """Samples that go through the same steps. A picture that was traced on its own is a group of one.

    Attributes:
        table: the samples' values for the columns in the steps.
        outputs: tensors to write the results to. They may be any views that `can_write_into` accepts.
    """

    picture: Picture
    sources: Sources
    table: Table
    outputs: Tensors = ()

    def part(self, samples: slice) -> "Group":
        return Group(
            self.picture, self.sources[samples], self.table.of_samples(samples), self.outputs[samples]
        )

    def with_sources_on(self, device: torch.device) -> "Group":
        """For sources that are tensors."""
        if self.sources[0].device == device:
            return self
        if isinstance(self.sources, torch.Tensor):
            return self._replace(sources=self.sources.to(device))
        return self._replace(sources=[source.to(device) for source in self.sources])


class Schedule(NamedTuple):
    """How a backend would compute one picture: where, in words, and the steps that it would really run."""

    where: str
    fused: Sequence[Step]


class Backend(Protocol):
    name: str  # as `explain` shows it
    reads_cache: bool  # so a source may be a file with a locator
    takes_masks: bool  # for which a nearest resize or warp has to pick the same pixel as torchvision

    def check(self, steps: Sequence[Step], form: Form) -> None:
        """Declines steps, on frames of `form`, that it cannot compute within the parity contract."""

    def prepare(self, picture: Picture) -> None:
        """Makes a picture whose steps hold columns ready for many batches. It may raise `NotPlannable`."""

    def schedule(self, picture: Picture, settings: Settings) -> Schedule:
        """What `write` would do for this picture alone."""

    def write(self, groups: Sequence[Group], settings: Settings) -> None:
        """Fills the groups' outputs. Their sources are pixels, or files that DALI can decode."""


def describe_chunks(count: int, unit: str, threads: int) -> str:
    """The end of a schedule's `where`."""
    lengths = sorted(last - first for first, last in split_evenly(count, threads))
    chunks = f" in chunks of {' + '.join(map(str, lengths))}" if len(lengths) > 1 else ""
    return f", {count} {unit}{chunks}" if count > 1 else ""
