"""The public DataLoader, and its epochs."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch.utils import data
from torch.utils.data._utils.pin_memory import pin_memory

from ..._base import cuda, randomness
from ..._base.options import Transform
from ..._base.threads import Task
from ..._io.items import check_key
from . import resuming
from .fetching import Epoch, Fetcher, sampler_states, set_sampler_states
from .resuming import Progress
from .skipping import Forgiving, Skips
from .transforming import BatchTransform, Work
from .transport import pack, unpack


class DataLoader(data.DataLoader):
    """torch's DataLoader, with `transform` applied to each batch in the main process.

    Workers, if any, only fetch samples. The next batch's pixels are computed while the model works
    on this one. All draws are made on the caller's thread, so a seed gives the same batches.

    Args:
        dataset: a dataset that does not transform its samples. Other arguments are torch's.
        transform: a `Compose`, or anything that a Compose may hold. It gets whole samples, as in v2.
            If it holds v1 transforms, it gets the first item of a tuple or list, as in ImageFolder.
        key: the dict key or tuple index of the one item that the transform is to get.
        on_error: "skip" leaves out a sample whose file cannot be read or decoded, and names it in the
            list `.skipped`.

    Example:
        >>> dataset = [(torch.rand(3, 40, 50), label) for label in range(10)]
        >>> t = dalivision.Compose([v2.RandomResizedCrop(32)])
        >>> [len(labels) for images, labels in dalivision.DataLoader(dataset, batch_size=4, transform=t)]
        [4, 4, 2]
    """

    __module__ = "dalivision"

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        transform: Transform | None = None,
        key: Hashable = None,
        on_error: str = "raise",
        **kwargs: Any,
    ) -> None:
        super().__init__(dataset, *args, **kwargs)
        if transform is not None and not callable(transform):
            raise TypeError(
                f"transform must be a Compose or another callable, not {type(transform).__name__}"
            )
        check_key(key)
        if on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip', not {on_error!r}")
        if transform is None and (key is not None or on_error != "raise"):
            raise ValueError("key and on_error are options of the transform, so they need transform=")
        self.transform, self.key, self.on_error = transform, key, on_error
        self.skipped: list[str] = []
        self._fetcher: Fetcher | None = None
        self._progress: Progress | None = None

    def __getstate__(self) -> dict[str, object]:
        # So a pickle holds no private name.
        return {**vars(self), "collate_fn": self._own_collate_fn(), "_fetcher": None, "_progress": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"key": None, "on_error": "raise", "skipped": [], **state})
        self._fetcher = self._progress = None

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        """It transforms too, so that a loader which a framework builds from this one still does."""
        if getattr(self, "transform", None) is None:
            return vars(self)["collate_fn"]
        return self._batch_transform(self._new_skips())

    @collate_fn.setter
    def collate_fn(self, function: Callable[[Any], Any]) -> None:
        vars(self)["collate_fn"] = function

    def _new_skips(self) -> Skips | None:
        return Skips(self.skipped) if self.on_error == "skip" else None

    def _batch_transform(self, skips: Skips | None) -> BatchTransform:
        transform = cast(Transform, self.transform)
        return BatchTransform(
            transform, self._own_collate_fn(), self.key, self.batch_sampler is not None, skips
        )

    def _own_collate_fn(self) -> Callable[[Any], Any]:
        function = vars(self)["collate_fn"]
        return (
            function.collate_fn
            if type(function) is BatchTransform and self.transform is not None
            else function
        )

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands in its latest epoch. Save it along with `torch.get_rng_state()`.

        Example:
            >>> loader = dalivision.DataLoader(range(6), 2)
            >>> next(iter(loader))
            tensor([0, 1])
            >>> later = dalivision.DataLoader(range(6), 2)
            >>> later.load_state_dict(loader.state_dict())
            >>> list(later)
            [tensor([2, 3]), tensor([4, 5])]
        """
        return resuming.saved(self, self._progress, self.skipped)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop over the loader go on from there, or start the next epoch if that one was over.

        Example:
            >>> loader = dalivision.DataLoader(range(6), 2)
            >>> loader.load_state_dict(loader.state_dict())
            >>> len(list(loader))
            3
        """
        self._progress, self._fetcher = resuming.loaded(self, state), None
        set_sampler_states(self, state["samplers"])
        self.skipped[:] = state["skipped"]

    def __iter__(self) -> Any:
        if self._fetcher is None or not self.persistent_workers:
            forgives = self.on_error == "skip" and not isinstance(self.dataset, data.IterableDataset)
            dataset = Forgiving(self.dataset) if forgives else self.dataset
            is_plain = self.transform is None
            self._fetcher = Fetcher(
                self, dataset, self.collate_fn if is_plain else pack, is_plain and self.pin_memory
            )
        progress, kind = self._progress, _Fetched if self.transform is None else _Transformed
        if progress is not None and progress.is_loaded:
            with _replaying(self):
                epoch = self._fetcher.resume(progress.position)
                if not progress.is_over:
                    return kind(self, epoch, progress.ahead)
                for _ in epoch:  # nothing is left, but workers and streams are then as they were
                    pass
        return kind(self, self._fetcher.start(), None)


@contextlib.contextmanager
def _replaying(loader: DataLoader) -> Iterator[None]:
    """What is drawn in here was drawn before, so all generators end as they began."""
    states = sampler_states(loader)
    try:
        with randomness.states_kept():
            yield
    finally:
        set_sampler_states(loader, states)


class _Fetched(Iterator[Any]):
    """One epoch of a loader without a transform."""

    def __init__(self, loader: DataLoader, epoch: Epoch, ahead: randomness.States | None) -> None:
        self._loader, self._epoch = loader, epoch
        self._progress = loader._progress = Progress(epoch.position)

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        try:
            return self._fetch()
        except StopIteration:
            self._progress.is_over = True
            raise
        finally:
            self._progress.position = self._epoch.position

    def _fetch(self) -> Any:
        if self._epoch.is_orphaned:
            if problem := resuming.obstacle(self._loader):
                raise RuntimeError(f"this epoch cannot go on in a forked process: {problem}")
            with _replaying(self._loader):
                self._epoch = self._epoch.abandon().resume(self._epoch.position)
        return next(self._epoch)


class _Ahead(NamedTuple):
    work: Work
    pixels: Task[Any]
    indices: Any


class _Transformed(_Fetched):
    """One epoch. It is always one batch ahead of its consumer."""

    def __init__(self, loader: DataLoader, epoch: Epoch, ahead: randomness.States | None) -> None:
        super().__init__(loader, epoch, ahead)
        self._skips = loader._new_skips()
        # An error is taken out before it is raised, or it would hold on to the workers.
        self._ahead: list[_Ahead | Exception] = []
        if ahead is not None:
            randomness.set_global_states(ahead)
            self._prepare()

    def __next__(self) -> Any:
        while True:
            if not self._ahead:
                self._prepare()
            self._progress.position, self._progress.ahead = self._epoch.position, None
            if isinstance(self._ahead[0], StopIteration):
                self._progress.is_over = True
                if self._skips is not None:
                    self._skips.finish()
            if isinstance(self._ahead[0], Exception):
                raise self._ahead.pop()  # type: ignore[misc]
            work, pixels, indices = self._ahead.pop()  # type: ignore[misc]
            batch = self._pinned(
                self._loader._batch_transform(self._skips).finish(work, pixels.result(), indices)
            )
            if not work.is_empty:
                del work, pixels  # so that their files are gone before the next are read
                self._prepare()
                return batch

    def _prepare(self) -> None:
        """Fetches and draws here, and leaves the pixels to a helper. An error waits for its turn."""
        self._progress.ahead = randomness.global_states()
        try:
            work = self._loader._batch_transform(self._skips).draw(
                unpack(self._fetch()), self._loader, not self._loader.num_workers
            )
            self._ahead.append(_Ahead(work, Task(work.compute), self._epoch.indices))
        except StopIteration:
            self._ahead.append(StopIteration())
        except Exception as error:
            self._ahead.append(error)

    def _pinned(self, batch: Any) -> Any:
        is_on_host = getattr(self._loader.transform, "device", None) in (None, torch.device("cpu"))
        pins = self._loader.pin_memory and is_on_host and cuda.is_available()
        return pin_memory(batch) if pins else batch
