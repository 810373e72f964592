"""The public DataLoader."""

import collections
import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from multiprocessing.context import BaseContext
from typing import Any, Literal, cast

import torch
from torch.utils import data

from .._base import cuda
from .._base.about import PublicModule
from .._base.options import Decoder, Device, Options, Transform, changed_options, check_flag, set_options
from .._io.decode import Decode
from .._io.items import check_key
from .._registry.registry import walk
from . import frameworks, resuming, snapshots, usage_warnings
from .epochs import Epoch, EpochIterator, Handover
from .explain import LoaderExplanation, explain
from .fetching import Fetcher, Position, WorkerInit, next_epoch_start
from .lazy_stage import LazyStage, resolve_options
from .resuming import Progress
from .skipping import SkipErrorsDataset, Skips, Tally
from .snapshots import Snapshot
from .stages import Stage, TransformStage
from .streams import ResumableStream, is_stateful_stream
from .tracing import BatchTracer
from .transforming import BatchTransform, select_for
from .transport import pack

# For the attributes that older pickles lack.
_DEFAULTS = {"key": None, "on_error": "raise", "unpack": False, "lazy": False, "device": None}
_DEFAULTS |= {"channels_last": False, "decoder": "exact", "cache": None}


class DataLoader(data.DataLoader):
    """torch's DataLoader, which computes the pixels of whole batches in the main process.

    With `lazy=True`, the dataset, its torchvision transforms and the `collate_fn` run unchanged, on lazy
    images. The batches and the RNG states are those of torch's loader with the same arguments and seed.

    With just a `transform`, workers only fetch samples, and the transform runs on the caller's thread, one
    batch ahead. A seed then gives the same batches each time, though not those of torch's loader.

    Args:
        dataset: it and the arguments up to `in_order` are torch's.
        lazy: run the dataset on lazy images, and compute those a batch at a time.
        device: with `lazy`, where the images are computed. Every tensor of the batch is moved there.
        memory_format: with `lazy`, `torch.channels_last` writes the batch's 4-D images in that format.
        decoder: with `lazy` on a GPU, "exact" decodes files on the CPU, and "nvjpeg" on the GPU.
        cache: with `lazy`, a folder that keeps decoded pixels for later epochs. It is safe to delete.
        transform: a `Compose`, or anything that one may hold, to apply after the dataset. It gets whole
            samples, as in v2. If it holds v1 or timm transforms, it gets the first item of a tuple or list.
        key: the dict key, tuple index or field name of the one item that the transform is to get.
        on_error: "skip" leaves out a sample whose file cannot be read or decoded, and names it in the
            list `.skipped`.
        unpack: pass each sample as `transform(*sample)`, for transforms that take `(image, target)`.

    Example:
        >>> from torchvision.datasets import FakeData
        >>> dataset = FakeData(10, transform=v2.Compose([v2.Resize(32), v2.ToImage()]))
        >>> [len(images) for images, labels in dalivision.DataLoader(dataset, batch_size=4, lazy=True)]
        [4, 4, 2]
    """

    __module__ = PublicModule(__name__)
    transform: Transform | None = None  # torch's constructor reads properties that need these
    on_error = "raise"
    device: torch.device | None = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Literal["fork", "forkserver", "spawn"] | BaseContext | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        lazy: bool = False,
        device: Device = None,
        memory_format: torch.memory_format = torch.contiguous_format,
        decoder: Decoder = "exact",
        cache: str | os.PathLike[str] | None = None,
        transform: Transform | None = None,
        key: Hashable = None,
        on_error: Literal["raise", "skip"] = "raise",
        unpack: bool = False,
    ) -> None:
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory,
            drop_last, timeout, worker_init_fn, multiprocessing_context, generator,
            prefetch_factor=prefetch_factor, persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device, in_order=in_order,
        )  # fmt: skip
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
        if transform is None and (key is not None or unpack):
            raise ValueError("key and unpack are options of the transform, so they need transform=")
        if not check_flag("lazy", lazy) and transform is None and on_error != "raise":
            raise ValueError("on_error needs lazy=True or a transform")
        set_options(
            holder := Options(), {"device": device, "memory_format": memory_format, "decoder": decoder}
        )
        if not lazy and (given := [*changed_options(holder), *["cache"] * (cache is not None)]):
            owner = "Decode" if given[0] == "cache" else "the Compose"
            raise ValueError(f"{given[0]} needs lazy=True. With transform=, give it to {owner}")
        self.lazy, self.device, self.memory_format, self.decoder = lazy, holder.device, memory_format, decoder
        self.cache = Decode(cache=cache).cache
        if transform is not None:
            usage_warnings.warn_if_applied_twice(dataset, transform)
        self.transform, self.key, self.on_error, self.unpack = transform, key, on_error, unpack
        self.skipped: list[str] = []
        self._forget_epochs()

    def _forget_epochs(self) -> None:
        """Sets the attributes that a pickle leaves out to those of a loader that has not been iterated."""
        self._fetcher: Fetcher | None = None  # it is kept only for its persistent workers
        self._handover: Handover | None = None  # of the latest epoch
        self._loaded: tuple[Progress | None, Snapshot | None] | None = None  # for the next epoch to take up
        self._rewind: Snapshot | None = None  # taken at the start of an `iter` that has not returned
        self._origins = snapshots.checksums(self)
        self._stream = ResumableStream(self.dataset) if is_stateful_stream(self.dataset) else None

    def __getstate__(self) -> dict[str, object]:
        # So a pickle holds no private name.
        cleared = ["_iterator", "_fetcher", "_handover", "_loaded", "_rewind", "_origins", "_stream"]
        state = {**vars(self), "collate_fn": self._own_collate_fn(), **dict.fromkeys(cleared)}
        state["channels_last"] = state.pop("memory_format") is torch.channels_last  # `torch.save` needs that
        return state

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"skipped": [], **_DEFAULTS, **state})
        self.memory_format = (
            torch.channels_last if vars(self).pop("channels_last") else torch.contiguous_format
        )
        self._forget_epochs()

    @property
    def dataset(self) -> Any:
        """The dataset. accelerate fetches from it directly, so it gets a wrapper that skips bad files."""
        wraps = frameworks.is_read_by_accelerate() and self.batch_sampler is not None
        return self._skipping_dataset() if wraps else vars(self)["dataset"]

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        vars(self)["dataset"] = dataset

    @property
    def pin_memory(self) -> bool:
        """Whether batches are pinned. It is False if the transform's results are on a GPU."""
        return vars(self)["pin_memory"] and not self._uses_gpu()

    @pin_memory.setter
    def pin_memory(self, pins: bool) -> None:
        vars(self)["pin_memory"] = pins

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        """The transform and the given `collate_fn` in one, for frameworks that build their own loader."""
        if self.transform is None and self.on_error == "raise":
            return vars(self)["collate_fn"]
        function = self._batch_transform(self._new_skips(Tally()))
        function.reports_skips = frameworks.is_read_by_accelerate()
        return function

    @collate_fn.setter
    def collate_fn(self, function: Callable[[Any], Any]) -> None:
        vars(self)["collate_fn"] = function

    def _uses_gpu(self) -> bool:
        """Returns whether the loader or its transform names a GPU."""
        devices = [getattr(each, "device", None) for each in (self, *walk([cast(Transform, self.transform)]))]
        return any(isinstance(device, torch.device) and device.type == "cuda" for device in devices)

    def _skipping_dataset(self) -> Any:
        """Returns the dataset, wrapped to catch its file errors if it is map-style and they are skipped."""
        wraps = self.on_error == "skip" and not isinstance(self.dataset, data.IterableDataset)
        return SkipErrorsDataset(self.dataset, self.batch_sampler is not None) if wraps else self.dataset

    def _new_skips(self, tally: Tally) -> Skips | None:
        """Returns an epoch's counter of skipped samples, or None if bad files raise."""
        return Skips(self.skipped, tally) if self.on_error == "skip" else None

    def _batch_transform(self, skips: Skips | None) -> BatchTransform:
        """Returns the callable that transforms and collates a batch of samples."""
        transform = torch.nn.Identity() if self.transform is None else self.transform
        is_batched = self.batch_sampler is not None
        return BatchTransform(transform, self._own_collate_fn(), self.key, is_batched, skips, self.unpack)

    def _own_collate_fn(self) -> Callable[[Any], Any]:
        """Returns the user's `collate_fn`, without the transform that the property adds."""
        function = vars(self)["collate_fn"]
        is_ours = type(function) is BatchTransform and (
            self.transform is not None or self.on_error != "raise"
        )
        return function.collate_fn if is_ours else function

    def explain(self) -> LoaderExplanation:
        """Reports what `lazy=True` does with a few samples, whether or not this loader has that option.

        It lists what stayed lazy, each call that needed pixels with its cure, and the measured speed-up. It
        leaves the loader's position and the RNG alone. Its wording may change between releases.

        Example:
            >>> from torchvision.datasets import FakeData
            >>> dataset = FakeData(4, transform=v2.ToImage())
            >>> "1 of 1 stayed lazy" in str(dalivision.DataLoader(dataset, 4, lazy=True).explain())
            True
        """
        found = explain(self, self._new_tracer(), WorkerInit(self.dataset, self.worker_init_fn, None, {}))
        found.is_lazy = self.lazy
        return found

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch received. Save it along with `torch.get_rng_state()`.

        Example:
            >>> loader = dalivision.DataLoader(range(6), 2)
            >>> next(iter(loader))
            tensor([0, 1])
            >>> later = dalivision.DataLoader(range(6), 2)
            >>> later.load_state_dict(loader.state_dict())
            >>> list(later)
            [tensor([2, 3]), tensor([4, 5])]
        """
        progress, rewind = self._loaded or (None, None)
        if self._loaded is None and self._handover is not None:
            progress = self._handover.progress
            rewind = progress.rewind
            if not progress.is_over and frameworks.lightning_epoch_length(self) == frameworks.ENDLESS:
                # Where Lightning knows no length, it holds one batch that the model has not seen yet.
                progress = self._handover.latest[0]
                rewind = progress.rewind and (None, progress.rewind[1])
        state = resuming.save(self, progress, self._rewind or rewind)
        return {**state, "origins": self._origins, "skipped": list(self.skipped)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on from a saved state, or start the next epoch if that one was over.

        Example:
            >>> loader = dalivision.DataLoader(range(6), 2)
            >>> loader.load_state_dict(loader.state_dict())
            >>> len(list(loader))
            3
        """
        self._loaded = resuming.load(self, state, self._origins, frameworks.lightning_epoch_length(self))
        self._fetcher = self._iterator = self._rewind = None
        self.skipped[:] = state["skipped"]
        # A stream ignores a state of another epoch. After an epoch's end, the next may have been set already.
        if (progress := self._loaded[0]) and self._stream:
            epochs = self._stream.compare_epochs(progress.position["workers"])
            if epochs and not (progress.is_over and epochs[0] > epochs[1]):
                self._stream.epoch_owner().set_epoch(epochs[1])

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        progress, rewind = self._loaded or (None, None)
        if rewind:
            snapshots.restore(self, rewind)
        self._rewind = snapshots.take(self)
        if progress and not progress.is_over:
            epoch = self._resume_epoch(progress._replace(rewind=rewind))
        else:
            epoch = self._epoch_after(progress) if progress else self._new_epoch()
        vars(self).update(_handover=epoch.handover, _loaded=None, _rewind=None)  # one step, for Ctrl-C
        return EpochIterator(epoch)

    def _new_epoch(self) -> Epoch:
        """Starts an epoch, on the persistent workers if there are any that can be reused."""
        fetcher = None if self._iterator is None else self._fetcher
        fetcher = fetcher if fetcher and fetcher.is_reusable() else self._new_fetcher()
        fetcher.start()
        self._keep_workers(fetcher)
        return Epoch(self, self._resume_fetcher, self._new_stage, Progress(fetcher.position), fetcher)

    def _resume_epoch(self, progress: Progress) -> Epoch:
        """Returns an epoch that goes on from `progress`."""
        return Epoch(self, self._resume_fetcher, self._new_stage, progress)

    def _epoch_after(self, ended: Progress) -> Epoch:
        """Starts the epoch after `ended`. Streams and persistent workers are first brought to that end."""
        stream = self._stream
        epochs = stream and stream.compare_epochs(ended.position["workers"])
        # `set_epoch` has started the stream over; or it would be read in full, and carries nothing over.
        is_new = stream and stream.is_replayed and stream.epoch_owner() is self.dataset
        if epochs and (epochs[0] != epochs[1] or is_new):
            start = Progress(next_epoch_start(ended.position))
            return self._resume_epoch(start) if self.persistent_workers else self._new_epoch()
        stage = self._new_stage(Tally())
        with snapshots.replaying(self, ended.position["starts"][0], keeps_all=True):
            batches = iter(self._resume_fetcher(ended.position).fetch, object())
            # Of an epoch that was cut short, only the batch that a transform prefetches had been read.
            count = int(stage is not None and stage.uses_rng and stage.prefetches)
            collections.deque(itertools.islice(batches, count if ended.is_cut_short else None), maxlen=0)
        return self._new_epoch()

    def _new_stage(self, tally: Tally) -> Stage | None:
        """Returns what turns fetched batches into results, or None if they are yielded as they are."""
        skips, uses_gpu = self._new_skips(tally), self._uses_gpu()
        if uses_gpu:
            cuda.watch_captures()  # before any helper thread starts
        if self.lazy:
            return LazyStage(self._new_tracer(), skips, self.num_workers > 0, self.pin_memory, uses_gpu)
        return (
            None if self.transform is None else TransformStage(self, self._batch_transform, skips, uses_gpu)
        )

    def _new_fetcher(self) -> Fetcher:
        """Returns a fetcher that has not been started."""
        if self.lazy:
            tracer = self._new_tracer()
            return Fetcher(self, self._stream or self.dataset, tracer, False, tracer.wrap)
        is_plain, dataset = self.transform is None, self._stream or self._skipping_dataset()
        return Fetcher(self, dataset, self.collate_fn if is_plain else pack, is_plain and self.pin_memory)

    def _new_tracer(self) -> BatchTracer:
        """Returns what fetches and lowers batches in the workers of a lazy loader."""
        settings = resolve_options(
            {name: getattr(self, name) for name in ("device", "memory_format", "decoder")}
        )
        select = select_for(self.transform, self.key, self.unpack)
        is_batched, skips = self.batch_sampler is not None, self.on_error == "skip"
        return BatchTracer(
            self._own_collate_fn(), settings, is_batched, skips, self.cache, self.transform, select
        )

    def _resume_fetcher(self, position: Position) -> Fetcher:
        """Returns a new fetcher that goes on from `position`."""
        fetcher = self._new_fetcher()
        fetcher.resume(position)
        self._keep_workers(fetcher)
        return fetcher

    def _keep_workers(self, fetcher: Fetcher) -> None:
        """Keeps the fetcher for the next epoch, if its workers persist."""
        if self.persistent_workers:  # Lightning ends the workers of `_iterator`, and sets that to None
            self._fetcher, self._iterator = fetcher, fetcher.iterator
