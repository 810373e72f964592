"""What an epoch does to each fetched batch: start it, compute it on any thread, and finish it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from torch.utils import data
from torch.utils.data._utils.pin_memory import pin_memory

from .._base import cuda
from .skipping import Skips
from .transforming import BatchTransform
from .transport import unpack


class Pending(Protocol):
    """A batch that has been started, and whose pixels are still to be computed."""

    @property
    def is_self_contained(self) -> bool:
        """Whether the next batch may be fetched and started while this one is computed."""

    @property
    def is_empty(self) -> bool:
        """Whether all its samples were skipped. It is read after `compute`."""

    def compute(self) -> Any:
        """Computes the pixels. Any thread may call it, so it must not use a global RNG."""


class Stage(Protocol):
    """Turns an epoch's fetched batches into its results. Both methods run on the consumer's thread."""

    prefetches: bool  # whether the next batch is started, and computed on a helper thread, before it is due
    # Whether `start` may use the global RNGs. If so, their states are saved for each prefetched batch.
    # If not, prefetching leaves the sampler, and so every RNG, where torch's own loader would have it.
    uses_rng: bool
    uses_gpu: bool
    skips: Skips | None

    def start(self, fetched: Any) -> Pending:
        """Returns the pending batch for what the fetcher's `collate` returned."""

    def finish(self, pending: Any, result: Any) -> Any:
        """Returns the consumer's batch, given the result of `pending.compute()`."""


@dataclasses.dataclass
class TransformStage:
    """The stage of a loader with `transform=`: it draws the parameters of a batch when it starts it."""

    loader: data.DataLoader
    get_transform: Callable[[Skips | None], BatchTransform]  # called for each batch, to see reassignments
    skips: Skips | None
    uses_gpu: bool
    prefetches: bool = True
    uses_rng: bool = True

    def start(self, fetched: Any) -> Pending:
        """Makes the transform's random draws for fetched samples, and returns their uncomputed batch."""
        return self.get_transform(self.skips).draw(unpack(fetched), self.loader, not self.loader.num_workers)

    def finish(self, pending: Any, result: Any) -> Any:
        """Returns the batch that the consumer gets, given its computed result, and pinned if asked."""
        batch = self.get_transform(self.skips).finish(pending, result)
        return pin_memory(batch) if self.loader.pin_memory and cuda.is_available() else batch
