"""An epoch's iterator. Whenever it is interrupted, its progress is what its consumer has received."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from torch.utils.data._utils.pin_memory import pin_memory

from .._base import cuda, randomness
from .._base.threads import Task
from . import resuming, samplers
from .fetching import Fetcher
from .resuming import Progress
from .transforming import PendingBatch
from .transport import unpack

if TYPE_CHECKING:
    from .loader import DataLoader


class Handover:
    """The progress before and after the latest batch. The consumer has that batch once the box is empty."""

    def __init__(self, progress: Progress, is_loaded: bool = False) -> None:
        self.latest: tuple[Progress, Progress, list[Any]] = (progress, progress, [])
        self.is_loaded = is_loaded  # it comes from a saved state, and no epoch has taken it up yet

    @property
    def progress(self) -> Progress:
        before, after, box = self.latest
        return before if box else after


class EpochIterator(map):
    """What `iter(loader)` returns.

    Ctrl-C can land between any two steps of Python code, such as counting a batch and returning it. So those
    are one step here: `map`, `next` and `list.pop` take the batch from its box, and run no Python code.
    """

    _loader: "DataLoader"

    def __new__(cls, epoch: "Epoch") -> "EpochIterator":
        self = super().__new__(cls, next, epoch)
        self._loader = epoch.loader
        return self

    def __len__(self) -> int:
        return len(self._loader)


class Epoch(Iterator[Iterator[Any]]):
    """Yields, for each batch, an iterator that takes it from its box. A transform runs one batch ahead."""

    def __init__(self, loader: "DataLoader", fetcher: Fetcher, progress: Progress) -> None:
        self.loader, self.handover = loader, Handover(progress)
        self._transforms = loader.transform is not None
        self._begin(fetcher, progress)

    @classmethod
    def resumed(cls, loader: "DataLoader", progress: Progress) -> "Epoch":
        with samplers.replaying(loader, progress.position["starts"][0]):
            return cls(loader, loader._new_fetcher(progress.position), progress)

    def _begin(self, fetcher: Fetcher, progress: Progress) -> None:
        self._fetcher, self._skips = fetcher, self.loader._new_skips(progress.tally)
        self._position = progress.position  # with a transform, the fetcher is one batch further
        self._ahead_states: randomness.States | None = None
        # An error is taken out before it is raised, or it would hold on to the workers.
        self._ahead: list[PendingBatch | Exception] = []
        self._pixels: Task[Any] | None = None  # of the batch that is ahead, once they have been started
        if progress.ahead is not None and self._transforms:
            randomness.set_global_states(progress.ahead)
            self._start_next()
        self._expected: Progress | None = progress  # it is None while `__next__` is at work

    def __next__(self) -> Iterator[Any]:
        before = self.handover.progress
        if before.is_over:
            raise StopIteration
        is_interrupted, self._expected = self._expected is not before, None
        if self._fetcher.is_orphaned() or is_interrupted:
            self._recover(before)
        try:
            batch = self._next_transformed() if self._transforms else next(self._fetcher)
        except StopIteration:
            return self._end(before)
        except Exception:
            self._hand_over(before, [], before.received)
            raise
        return self._hand_over(before, [batch], before.received + 1)

    def _end(self, before: Progress) -> Iterator[Any]:
        try:
            if self._skips is not None:
                self._skips.finish()
        except OSError:
            self._hand_over(before, [], before.received, is_over=True)
            raise
        box = self._hand_over(before, [None], before.received, is_over=True)
        return filter(None, box)  # it empties the box, and stops

    def _hand_over(
        self, before: Progress, box: list[Any], received: int, is_over: bool = False
    ) -> Iterator[Any]:
        position = self._position if self._transforms else self._fetcher.position
        tally = before.tally if self._skips is None else self._skips.tally
        after = Progress(position, self._ahead_states, tally, received, is_over)
        self.handover.latest, self._expected = (before, after, box), after
        return map(list.pop, [box])

    def _recover(self, progress: Progress) -> None:
        """After an interrupt or a fork, the epoch is resumed as if from a saved state."""
        if not (problem := resuming.obstacle(self.loader, progress.position)):
            with samplers.replaying(self.loader, progress.position["starts"][0]):
                self._begin(self.loader._new_fetcher(progress.position), progress)
                self._expected = None
        elif self._fetcher.is_orphaned():
            raise RuntimeError(f"this epoch cannot go on in a forked process: {problem}")
        else:
            warnings.warn(
                f"this epoch may have lost samples when it was interrupted: {problem}", stacklevel=3
            )

    def _next_transformed(self) -> Any:
        while True:
            self._start_next()
            self._position, self._ahead_states = self._fetcher.position, None
            if isinstance(self._ahead[0], Exception):
                raise self._ahead.pop()  # type: ignore[misc]
            pending, pixels = cast(PendingBatch, self._ahead.pop()), cast(Task[Any], self._pixels)
            self._pixels = None
            if pending.is_self_contained:  # so the next batch can be read and drawn while its kernels run
                self._draw_next()
            batch = self.loader._batch_transform(self._skips).finish(pending, pixels.result())
            if not pending.is_empty:
                del pending, pixels  # so that no more than two batches' files are held
                batch = pin_memory(batch) if self.loader.pin_memory and cuda.is_available() else batch
                self._start_next()
                return batch

    def _start_next(self) -> None:
        """Leaves the pixels to a helper."""
        if not self._ahead:
            self._draw_next()
        if self._pixels is None and isinstance(self._ahead[0], PendingBatch):
            self._pixels = Task(self._ahead[0].compute)

    def _draw_next(self) -> None:
        """Fetches and draws on this thread. An error waits for its turn."""
        self._ahead_states = randomness.global_states()
        try:
            transform = self.loader._batch_transform(self._skips)
            self._ahead.append(
                transform.draw(unpack(next(self._fetcher)), self.loader, not self.loader.num_workers)
            )
        except StopIteration:
            self._ahead.append(StopIteration())
        except Exception as error:
            self._ahead.append(error)
