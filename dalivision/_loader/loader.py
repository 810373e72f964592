"""The public DataLoader."""

import collections
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, cast

import torch
from torch.utils import data

from .._base.options import Transform, check_flag
from .._io.items import check_key
from .._registry.registry import walk
from . import frameworks, resuming, samplers, usage_warnings
from .epochs import Epoch, EpochIterator, Handover
from .fetching import Fetcher, Position, start_after
from .resuming import Progress
from .skipping import SkipErrorsDataset, Skips, Tally
from .streams import ResumableStream, has_state
from .transforming import BatchTransform
from .transport import pack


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
        unpack: pass each sample as `transform(*sample)`, for transforms that take `(image, target)`.

    Example:
        >>> dataset = [(torch.rand(3, 40, 50), label) for label in range(10)]
        >>> t = dalivision.Compose([v2.RandomResizedCrop(32)])
        >>> [len(labels) for images, labels in dalivision.DataLoader(dataset, batch_size=4, transform=t)]
        [4, 4, 2]
    """

    __module__ = "dalivision"
    transform: Transform | None = None  # torch's constructor reads properties that need it

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        transform: Transform | None = None,
        key: Hashable = None,
        on_error: str = "raise",
        unpack: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(dataset, *args, **kwargs)
        if transform is not None and not callable(transform):
            raise TypeError(
                f"transform must be a Compose or another callable, not {type(transform).__name__}"
            )
        check_key(key)
        check_flag("unpack", unpack)
        if unpack and key is not None:
            raise ValueError(
                "key passes one item of a sample, and unpack all of them; give only one of the two"
            )
        if on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip', not {on_error!r}")
        if transform is None and (key is not None or on_error != "raise" or unpack):
            raise ValueError("key, on_error and unpack are options of the transform, so they need transform=")
        if transform is not None:
            usage_warnings.warn_if_applied_twice(dataset, transform)
        self.transform, self.key, self.on_error, self.unpack = transform, key, on_error, unpack
        self.skipped: list[str] = []
        self._forget_epochs()

    def _forget_epochs(self) -> None:
        self._fetcher: Fetcher | None = None
        self._progress: Handover | None = None
        self._stream = ResumableStream(self.dataset) if has_state(self.dataset) else None

    def __getstate__(self) -> dict[str, object]:
        # So a pickle holds no private name.
        cleared = dict.fromkeys(["_iterator", "_fetcher", "_progress", "_stream"])
        return {**vars(self), "collate_fn": self._own_collate_fn(), **cleared}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"key": None, "on_error": "raise", "unpack": False, "skipped": [], **state})
        self._forget_epochs()

    @property
    def dataset(self) -> Any:
        """accelerate's loader fetches from this directly, so accelerate gets one that skips bad files."""
        forgives = frameworks.is_read_by_accelerate() and self.batch_sampler is not None
        return self._forgiving_dataset() if forgives else vars(self)["dataset"]

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        vars(self)["dataset"] = dataset

    @property
    def pin_memory(self) -> bool:
        """Results on a GPU cannot be pinned, by us or by a loader that a framework builds from this one."""
        if not vars(self)["pin_memory"]:
            return False
        devices = [getattr(each, "device", None) for each in walk([cast(Transform, self.transform)])]
        return not any(isinstance(device, torch.device) and device.type == "cuda" for device in devices)

    @pin_memory.setter
    def pin_memory(self, pins: bool) -> None:
        vars(self)["pin_memory"] = pins

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        """It transforms too, so that a loader which a framework builds from this one still does."""
        if self.transform is None:
            return vars(self)["collate_fn"]
        function = self._batch_transform(self._new_skips(Tally()))
        function.reports_skips = frameworks.is_read_by_accelerate()
        return function

    @collate_fn.setter
    def collate_fn(self, function: Callable[[Any], Any]) -> None:
        vars(self)["collate_fn"] = function

    def _forgiving_dataset(self) -> Any:
        forgives = self.on_error == "skip" and not isinstance(self.dataset, data.IterableDataset)
        return SkipErrorsDataset(self.dataset, self.batch_sampler is not None) if forgives else self.dataset

    def _new_skips(self, tally: Tally) -> Skips | None:
        return Skips(self.skipped, tally) if self.on_error == "skip" else None

    def _batch_transform(self, skips: Skips | None) -> BatchTransform:
        transform, is_batched = cast(Transform, self.transform), self.batch_sampler is not None
        return BatchTransform(transform, self._own_collate_fn(), self.key, is_batched, skips, self.unpack)

    def _own_collate_fn(self) -> Callable[[Any], Any]:
        function = vars(self)["collate_fn"]
        is_ours = type(function) is BatchTransform and self.transform is not None
        return function.collate_fn if is_ours else function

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
        if self._progress is None:
            return resuming.saved(self, None, self.skipped)
        progress = self._progress.progress
        if not progress.is_over and frameworks.lightning_epoch_length(self) == frameworks.ENDLESS:
            # Where Lightning knows no length, it holds one batch that the model has not seen yet.
            progress = self._progress.latest[0]
        return resuming.saved(self, progress, self.skipped)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop over the loader go on from there, or start the next epoch if that one was over.

        Example:
            >>> loader = dalivision.DataLoader(range(6), 2)
            >>> loader.load_state_dict(loader.state_dict())
            >>> len(list(loader))
            3
        """
        progress = resuming.load(self, state)
        self._progress = None if progress is None else Handover(progress, is_loaded=True)
        self._fetcher = self._iterator = None
        self.skipped[:] = state["skipped"]
        # A stream ignores a state of another epoch. After an epoch's end, the next may have been set already.
        epochs = progress and resuming.stream_epochs(self._stream, progress.position)
        if progress and epochs and not (progress.is_over and epochs[0] > epochs[1]):
            cast(ResumableStream, self._stream).epoch_owner().set_epoch(epochs[1])

    def __iter__(self) -> Any:
        loaded = self._progress.progress if self._progress and self._progress.is_loaded else None
        if loaded is None:
            epoch = self._new_epoch(self._kept_or_new_fetcher())
        else:
            epoch = self._epoch_after(loaded) if loaded.is_over else Epoch.resumed(self, loaded)
        self._progress = epoch.handover
        return EpochIterator(epoch)

    def _new_epoch(self, fetcher: Fetcher) -> Epoch:
        fetcher.start()
        self._keep(fetcher)
        return Epoch(self, fetcher, Progress(fetcher.position))

    def _epoch_after(self, ended: Progress) -> Epoch:
        """Streams and persistent workers carry states into the next epoch, so the last is ended again."""
        epochs = resuming.stream_epochs(self._stream, ended.position)
        if epochs and epochs[0] != epochs[1]:  # `set_epoch` has started the stream over
            if self.persistent_workers:
                return Epoch.resumed(self, Progress(start_after(ended.position)))
            return self._new_epoch(self._new_fetcher())
        with samplers.replaying(self, ended.position["starts"][0]):
            fetcher = self._new_fetcher(ended.position)
            # Of an epoch that was cut short, only the batch that a transform looks ahead to had been read.
            count = int(self.transform is not None) if ended.is_cut_short else None
            collections.deque(itertools.islice(fetcher, count), maxlen=0)
        return self._new_epoch(self._kept_or_new_fetcher())

    def _new_fetcher(self, position: Position | None = None) -> Fetcher:
        is_plain, dataset = self.transform is None, self._stream or self._forgiving_dataset()
        fetcher = Fetcher(self, dataset, self.collate_fn if is_plain else pack, is_plain and self.pin_memory)
        if position is not None:
            fetcher.resume(position)
            self._keep(fetcher)
        return fetcher

    def _keep(self, fetcher: Fetcher) -> None:
        if self.persistent_workers:  # Lightning ends the workers of `_iterator`, and sets that to None
            self._fetcher, self._iterator = fetcher, fetcher.iterator

    def _kept_or_new_fetcher(self) -> Fetcher:
        fetcher = None if self._iterator is None else self._fetcher
        return fetcher if fetcher and fetcher.can_start_again() else self._new_fetcher()
