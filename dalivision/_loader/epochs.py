"""An epoch's iterator. Wherever Ctrl-C lands, its progress is what the consumer has received."""

import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch.utils import data

from .._base import cuda, randomness
from .._base.threads import Task
from .._base.versions import add_note
from . import resuming, snapshots
from .fetching import Fetcher, Position
from .resuming import Progress
from .skipping import Tally
from .stages import Pending, Stage


class Handover:
    """Holds the progress before and after the latest batch, and a box from which the consumer takes it."""

    def __init__(self, progress: Progress) -> None:
        self.latest: tuple[Progress, Progress, list[Any]] = (progress, progress, [])

    @property
    def progress(self) -> Progress:
        """The consumer's progress, which counts the latest batch once the box is empty."""
        before, after, box = self.latest
        return before if box else after


class EpochIterator(map):
    """What `iter(loader)` returns.

    Ctrl-C can land between any two bytecodes, such as those that count a batch and return it. So both are
    one step here: `map`, `next` and `list.pop` take the batch from its box without running Python code.
    """

    _loader: data.DataLoader

    def __new__(cls, epoch: "Epoch") -> "EpochIterator":
        self = super().__new__(cls, next, epoch)
        self._loader = epoch.loader
        return self

    def __len__(self) -> int:
        return len(self._loader)


class Epoch(Iterator[Iterator[Any]]):
    """Yields, for each batch, an iterator that takes it from its box.

    Args:
        loader: only its settings and samplers are used.
        resume_fetcher: returns a new fetcher that goes on from a position.
        new_stage: returns the stage for these counts of skipped samples; None yields batches as fetched.
        progress: where the epoch starts.
        fetcher: one that has started this epoch. Without it, the epoch is resumed from `progress`.
    """

    def __init__(
        self,
        loader: data.DataLoader,
        resume_fetcher: Callable[[Position], Fetcher],
        new_stage: Callable[[Tally], Stage | None],
        progress: Progress,
        fetcher: Fetcher | None = None,
    ) -> None:
        self.loader, self._resume_fetcher, self._new_stage = loader, resume_fetcher, new_stage
        self.handover = Handover(progress)
        self._fields: snapshots.Fields = []  # kept, since finding them for each batch would be slow
        if fetcher is None:
            self._resume(progress)
        else:
            self._begin(fetcher, progress)
        self._expected: Progress | None = progress  # any other progress means that `__next__` was interrupted

    def _resume(self, progress: Progress) -> None:
        """Brings a new fetcher to `progress`, and leaves the RNGs as they were."""
        with snapshots.replaying(self.loader, progress.position["starts"][0]):
            self._begin(self._resume_fetcher(progress.position), progress)

    def _begin(self, fetcher: Fetcher, progress: Progress) -> None:
        """Takes over a fetcher that is at `progress`, and starts the batch that had been prefetched there."""
        self._fetcher, self._stage = fetcher, self._new_stage(progress.tally)
        self._position = progress.position  # the fetcher is a batch further while one is prefetched
        self._ahead: list[Pending | Exception] = []  # the prefetched batch or its error, if any
        self._ahead_states: randomness.States | None = None  # of the global RNGs, before it was started
        self._task: Task[Any] | None = None  # computes it
        if progress.ahead is not None and self._stage is not None and self._stage.uses_rng:
            randomness.set_global_states(progress.ahead)
            self._prefetch(self._stage)

    def __next__(self) -> Iterator[Any]:
        before = self.handover.progress
        if before.is_over:
            raise StopIteration
        if self._stage and self._stage.uses_gpu:
            cuda.refuse_capture()  # or it would wait for its own helper, which waits for the capture
        is_interrupted, self._expected = self._expected is not before, None
        if before.rewind is None:
            if before.received < 2 or not self._fields:  # a sampler may make its RNG for its first batch
                self._fields = snapshots.find_fields(self.loader, with_indices=False)
            before = before._replace(rewind=snapshots.take_fields(self._fields))
            self.handover.latest = before, before, []
        else:
            snapshots.restore(self.loader, before.rewind)
        if self._fetcher.is_orphaned() or is_interrupted:
            self._recover(before)
        try:
            batch = self._next_batch()
        except StopIteration:
            return self._end(before)
        except Exception:
            self._hand_over(before, [], before.received)
            raise
        return self._hand_over(before, [batch], before.received + 1)

    def _end(self, before: Progress) -> Iterator[Any]:
        """Marks the epoch as over, and returns an empty iterator. Raises if too many files were bad."""
        try:
            if self._stage and self._stage.skips:
                self._stage.skips.finish()
        except OSError:
            self._hand_over(before, [], before.received, is_over=True)
            raise
        box = self._hand_over(before, [None], before.received, is_over=True)
        return filter(None, box)  # it empties the box, and stops

    def _hand_over(
        self, before: Progress, box: list[Any], received: int, is_over: bool = False
    ) -> Iterator[Any]:
        """Publishes the new progress, and returns an iterator that makes it count by emptying `box`."""
        position = self._position if self._ahead else self._fetcher.position
        tally = self._stage.skips.tally if self._stage and self._stage.skips else before.tally
        after = Progress(position, self._ahead_states, tally, received, is_over)
        self.handover.latest, self._expected = (before, after, box), after
        return map(list.pop, [box])

    def _recover(self, progress: Progress) -> None:
        """Resumes the epoch after an interrupt or a fork, as if from a saved state."""
        if not (problem := resuming.find_obstacle(self.loader, progress.position)):
            self._resume(progress)
        elif self._fetcher.is_orphaned():
            raise RuntimeError(f"this epoch cannot go on in a forked process: {problem}")
        else:
            warnings.warn(
                f"this epoch may have lost samples when it was interrupted: {problem}", stacklevel=3
            )

    def _next_batch(self) -> Any:
        """Returns the next batch that has any samples left, and prefetches the one after it."""
        if (stage := self._stage) is None:
            return self._fetcher.fetch()
        while True:
            if stage.prefetches:
                pending, result = self._take_prefetched(stage)
            else:
                pending = stage.start(self._fetcher.fetch())
                result = pending.compute()
            batch = stage.finish(pending, result)
            if not pending.is_empty:
                del pending, result  # so that no more than two batches' files are held
                if stage.prefetches:
                    self._prefetch(stage)
                return batch

    def _take_prefetched(self, stage: Stage) -> tuple[Pending, Any]:
        """Returns the prefetched batch and the result of its `compute`, or raises its error."""
        self._prefetch(stage)
        self._fetcher.advance_sampler()
        self._position, self._ahead_states = self._fetcher.position, None
        if isinstance(self._ahead[0], Exception):
            raise cast(Exception, self._ahead.pop())  # a local variable would make a reference cycle
        pending, task, self._task = cast(Pending, self._ahead.pop()), cast(Task[Any], self._task), None
        if pending.is_self_contained:
            self._start_next(stage)
        return pending, task.result()

    def _prefetch(self, stage: Stage) -> None:
        """Starts the next batch and its helper thread, unless that has been done."""
        if not self._ahead:
            self._start_next(stage)
        if self._task is None and not isinstance(self._ahead[0], Exception):
            self._task = Task(self._ahead[0].compute)

    def _start_next(self, stage: Stage) -> None:
        """Fetches and starts the next batch on this thread. An error is kept until that batch is due."""
        self._ahead_states = randomness.global_states() if stage.uses_rng else None
        try:
            self._ahead.append(stage.start(self._fetcher.fetch(holds_sampler=not stage.uses_rng)))
        except StopIteration:
            self._ahead.append(StopIteration())
        except Exception as error:
            if self.loader.num_workers:
                _detach_tracebacks(error)
            self._ahead.append(error)


def _detach_tracebacks(error: BaseException | None) -> None:
    """Replaces the tracebacks of `error` and its causes by notes that hold their text.

    Their frames refer to the epoch that keeps the error. That cycle would keep the workers alive.
    """
    if error is not None and error.__traceback__ is not None:
        add_note(error, "Raised while prefetching, at:\n" + "".join(traceback.format_tb(error.__traceback__)))
        error.__traceback__ = None
        _detach_tracebacks(error.__cause__)
        _detach_tracebacks(error.__context__)
