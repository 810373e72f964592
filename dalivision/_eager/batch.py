"""What the samples of one call share."""

from .._base.options import Settings
from .._random.rng import Rng
from .._registry.registry import KnownRules
from .._trace.sample import Sample


class Batch:
    """The settings, the generator, and the samples that have been traced but not yet computed.

    Those have still to read the caller's memory, which foreign code may change: a user's callable, a
    transform that torchvision runs, or the iterator that yields the samples.
    """

    def __init__(self, settings: Settings, draws: Rng) -> None:
        self.settings, self.draws = settings, draws
        self.samples: list[Sample] = []
        self.has_run_foreign_code = False
        self.rules: KnownRules = {}  # foreign code may edit the transforms too
        self._snapshotted = 0

    def add(self, sample: Sample) -> None:
        self.samples.append(sample)

    def before_foreign_code(self) -> None:
        """The barrier: after it, no earlier sample depends on memory that others can write to."""
        self.has_run_foreign_code = True
        self.rules.clear()
        for sample in self.samples[self._snapshotted :]:
            for picture in sample.pictures():
                picture.snapshot_input()
        self._snapshotted = len(self.samples)
