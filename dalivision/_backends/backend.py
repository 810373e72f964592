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
        """Returns a group of just these samples."""
        return Group(
            self.picture, self.sources[samples], self.table.of_samples(samples), self.outputs[samples]
        )

    def with_sources_on(self, device: torch.device) -> "Group":
        """Returns the group with its sources, which must be tensors, moved to `device`."""
        if self.sources[0].device == device:
            return self
        if isinstance(self.sources, torch.Tensor):
            return self._replace(sources=self.sources.to(device))
        return self._replace(sources=[source.to(device) for source in self.sources])


class Schedule(NamedTuple):
    """How a backend would compute one picture: a description of where, and the steps after fusion."""

    where: str
    fused: Sequence[Step]


class Backend(Protocol):
    """Computes groups of single segments on one kind of device."""

    name: str  # as `explain` shows it
    reads_cache: bool  # so a source may be a file with a locator
    takes_masks: bool  # for which a nearest resize or warp has to pick the same pixel as torchvision

    def check(self, steps: Sequence[Step], form: Form) -> None:
        """Raises `Declined` if it cannot run the steps on frames of `form` within the parity contract."""

    def prepare(self, picture: Picture) -> None:
        """Lowers a plan's picture once for all its batches, or raises `NotPlannable`."""

    def schedule(self, picture: Picture, settings: Settings) -> Schedule:
        """Returns how `write` would compute this picture if it were alone."""

    def write(self, groups: Sequence[Group], settings: Settings) -> None:
        """Fills the groups' outputs. Their sources are pixels, or files that DALI can decode."""


def describe_chunks(count: int, unit: str, threads: int) -> str:
    """Returns how work is split among threads, such as ", 7 frames in chunks of 3 + 4"."""
    lengths = sorted(last - first for first, last in split_evenly(count, threads))
    chunks = f" in chunks of {' + '.join(map(str, lengths))}" if len(lengths) > 1 else ""
    return f", {count} {unit}{chunks}" if count > 1 else ""
