"""The lazy loader's side in the workers: it runs the dataset and the `collate_fn` on lazy images."""

import dataclasses
import functools
import gc
import itertools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import data
from torch.utils.data._utils import collate as torch_collate

from .._backends.shipping import LoweredBatch
from .._base.containers import flatten, item_of, leaves_of, unflatten, with_item
from .._base.options import Settings, Transform, deferred_options
from .._driver.request import Select, as_arguments, key_for
from .._driver.run import run_lazily
from .._io.encoded import FILE_ERRORS
from .._ir.picture import Picture
from .._lazy import exchange, hooks
from .._lazy.allocation import allocate
from .._lazy.files import FileSession
from .._lazy.state import STATE, LazyState
from .._lazy.tensors import LazyTensor
from .._trace import budget
from .._trace.sample import Arguments
from .._trace.targets import with_channels_last
from .recovery import Spare, is_plain_leaf, materialize_each
from .skipping import Unfetched


class TracedBatch(NamedTuple):
    """What a worker sends for a batch.

    Attributes:
        lowered: the collated batch, or None if all its samples were skipped.
        options: those that a Compose inside the dataset has asked for: a GPU, or a decoder.
        faults, size, indices: the skipped samples by row, of `size` with these indices in the dataset.
        spare: the samples before they were collated, in case one fails to decode and is to be skipped.
        rebuild: without workers, `lowered` holds just the tensors, and this puts the batch around them.
    """

    lowered: LoweredBatch | None
    options: dict[str, Any]
    faults: dict[int, Any]
    size: int
    indices: Any
    spare: Spare | None
    rebuild: Callable[[Any], Any] | None


class Fetched(NamedTuple):
    """What a map-style dataset returned, with the indices that it was given."""

    samples: Any
    indices: Any


@dataclasses.dataclass
class BatchTracer:
    """Fetches and collates samples in a session, and lowers the batch. It is the inner `collate_fn`.

    Attributes:
        settings: those with which the main process computes.
        transform, select: what is applied to each sample after the dataset, and what it gets of that.
    """

    collate_fn: Callable[[Any], Any]
    settings: Settings
    is_batched: bool
    skips_errors: bool
    cache: str | None
    transform: Transform | None
    select: Hashable

    def __post_init__(self) -> None:
        self._options: dict[str, Any] = {}
        self._held: list[Picture] = []
        self._held_bytes = 0

    @functools.cached_property
    def session(self) -> FileSession:
        """The session of all its batches, since a dataset may keep an image from one to the next."""
        in_worker = data.get_worker_info() is not None
        settings = Settings(None, 1 if in_worker else self.settings.threads, None, False, False, lazy=True)
        session = FileSession(settings, run_lazily, self.cache)
        if in_worker:  # the process runs nothing else, so the hooks may stay
            hooks.acquire(os.getpid())
            # A batch's traces live long enough to set off full collections, a tenth of a worker's time.
            gc.freeze()
        return session

    def wrap(self, dataset: Any) -> Any:
        """Returns a dataset that yields the samples of this one with lazy images."""
        if isinstance(dataset, data.IterDataPipe):  # torch seeds and shards those by their type
            return dataset.map(self.finish_sample_lazily)
        return (_LazyStream if isinstance(dataset, data.IterableDataset) else _LazyDataset)(dataset, self)

    def run(self, code: Callable[..., Any], *arguments: Any) -> Any:
        """Calls user code in the session, which is open only meanwhile."""
        session = self.session
        on_forced = session.on_forced
        try:
            try:
                deferred_options.set(self._options)
                session.is_open = True
                session.start()
                return session.run(code, *arguments)
            finally:
                session.close()
                deferred_options.set(None)
        finally:
            session.close()  # in case Ctrl-C interrupted the first try
            session.on_forced = on_forced
            deferred_options.set(None)

    def fetch_one(self, fetch: Callable[..., Any], *arguments: Any) -> Any:
        """Returns the transformed sample `fetch(*arguments)`, or `Unfetched` if its file is to be skipped."""
        suspects = self.session.suspects = []
        try:
            return self._finish_sample(fetch(*arguments))
        except FILE_ERRORS as error:
            if not self.skips_errors:
                raise
            only_suspect = suspects[0] if len(suspects) == 1 else None  # PIL's errors name no file
            return Unfetched.of(error, only_suspect)

    def finish_sample_lazily(self, sample: Any) -> Any:
        """Returns a sample that an iterable dataset has yielded, transformed in the session."""
        return self.run(self.fetch_one, lambda: sample)

    def transform_sample(self, sample: Any) -> Any:
        """Returns the sample after the loader's `transform`, if it has one."""
        if self.transform is None or sample is None:
            return sample
        if (key := key_for(sample, self.select)) is not None:
            return with_item(sample, key, self.transform(item_of(sample, key)))
        given: Any = as_arguments(sample) if self.select is Select.EACH_ITEM else sample
        return self.transform(*given) if type(given) is Arguments else self.transform(given)

    def _finish_sample(self, sample: Any) -> Any:
        """Transforms a sample, and computes pending images early if their sources take too much memory."""
        sample = self.transform_sample(sample)
        pictures = list(exchange.pictures_among(leaves_of(sample)))
        self._held += pictures
        self._held_bytes += budget.held_bytes(pictures)
        if self._held_bytes > budget.MAX_HELD_BYTES:
            budget.compute_early(self._held, self.session.settings)
            self._held, self._held_bytes = [], 0
        return sample

    def __call__(self, fetched: Any) -> TracedBatch:
        try:
            return self.run(self._trace_batch, *(fetched if type(fetched) is Fetched else (fetched, None)))
        finally:
            self._held, self._held_bytes = [], 0
            self.session.forget()

    def _trace_batch(self, samples: Any, indices: Any) -> TracedBatch:
        """Collates lazy samples, leaving out those that are to be skipped, and lowers the batch."""
        rows = samples if self.is_batched else [samples]
        if not (self.skips_errors and type(rows) is list):
            return TracedBatch(*self._lower(self.collate(samples), {}, 0, indices, None))
        faults: dict[int, Any] = {row: x for row, x in enumerate(rows) if type(x) is Unfetched}
        kept = {row: x for row, x in enumerate(rows) if row not in faults}
        spare = Spare(kept) if kept else None
        try:
            batch = self.collate_rows(kept)
        except FILE_ERRORS:  # the `collate_fn` has needed pixels
            if not (found := materialize_each(kept)):
                raise
            faults |= found
            kept, spare = {row: x for row, x in kept.items() if row not in found}, None
            batch = self.collate_rows(kept)
        if not kept:
            return TracedBatch(None, {}, faults, len(rows), indices, None, None)
        return TracedBatch(*self._lower(batch, faults, len(rows), indices, spare))

    def collate_rows(self, rows: dict[int, Any]) -> Any:
        """Collates the samples that are left of a batch, or returns None if there are none."""
        samples = list(rows.values())
        return self.collate(samples if self.is_batched else samples[0]) if samples else None

    def collate(self, samples: Any) -> Any:
        """Runs the `collate_fn`. If it needs any pixels, the batch's images are computed in one launch."""
        session, outer = self.session, self.session.on_forced

        def materialize_all(forced: Any) -> None:
            if session.render is not None:  # it is a stack, which is one launch already
                return
            session.on_forced = outer
            lazy = (leaf for leaf in leaves_of(samples, deep=True) if isinstance(leaf, LazyTensor))
            LazyState.materialize_together(filter(None, (vars(leaf).get(STATE) for leaf in lazy)))

        session.on_forced = materialize_all
        try:
            batch = self.collate_fn(samples)
        finally:
            session.on_forced = outer
        if self.settings.channels_last or "memory_format" in self._options:
            is_listed = self.is_batched and isinstance(samples, Sequence)
            first = leaves_of(samples[0] if is_listed else batch, deep=True)
            batch = with_channels_last(batch, first, 3 if is_listed and _is_stacked(first, batch) else 4)
        return batch

    def _lower(self, batch: Any, *details: Any) -> tuple[Any, ...]:
        """Returns the fields of a `TracedBatch`, of which `details` are those about skipping."""
        options, rebuild = dict(self._options), None
        if data.get_worker_info() is None:  # the batch need not be picklable
            batch, rebuild = self._take_tensors(batch, bool(self.settings.device or "device" in options))
        lowered = LoweredBatch(batch, (), self.settings, functools.partial(allocate, memo={}))
        return lowered, options, *details, rebuild

    def _take_tensors(self, batch: Any, moves_all: bool) -> tuple[Any, Callable[[Any], Any] | None]:
        """Returns the tensors to compute or to move, and a function that puts their results in the batch."""
        leaves, structure = flatten(batch, deep=True)
        if not all(map(is_plain_leaf, leaves)):  # another object may hold lazy images
            if moves_all:
                return batch, None
            images = self.session.live_images()
            LazyState.materialize_together(filter(None, (vars(image).get(STATE) for image in images)))
            for image in images:
                exchange.make_real(image)
        kind = torch.Tensor if moves_all else LazyTensor
        places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, kind)]
        for leaf in leaves:
            if not isinstance(leaf, torch.Tensor):
                exchange.make_real(leaf)

        def rebuild(tensors: Sequence[torch.Tensor]) -> Any:
            for index, tensor in zip(places, tensors, strict=True):
                leaves[index] = tensor
            return unflatten(leaves, structure) if places else batch

        return [leaves[index] for index in places], rebuild


def _is_stacked(sample: Sequence[Any], batch: Any) -> bool:
    """Returns whether the batch's tensors have more dims than those among one sample's leaves."""

    def most_dims(leaves: Sequence[Any]) -> int:
        return max((leaf.ndim for leaf in leaves if isinstance(leaf, torch.Tensor)), default=0)

    return most_dims(leaves_of(batch, deep=True)) > most_dims(sample)


@dataclasses.dataclass
class _LazyDataset:
    """A map-style dataset whose samples are fetched in the tracer's session."""

    dataset: Any
    tracer: BatchTracer

    def __getitem__(self, index: Any) -> Fetched:
        return Fetched(self.tracer.run(self.tracer.fetch_one, self.dataset.__getitem__, index), [index])

    def __getitems__(self, indices: Any) -> Fetched:
        return self.tracer.run(self._fetch_all, indices)

    def _fetch_all(self, indices: Any) -> Fetched:
        """Fetches and transforms the samples at `indices`, through the dataset's `__getitems__` if any."""
        dataset, tracer = self.dataset, self.tracer
        indices = indices if isinstance(indices, Sequence) else list(indices)
        # Subset has the method even if the dataset inside it has not, and memory is checked for each sample.
        inner = dataset
        while getattr(type(inner), "__getitems__", None) is data.Subset.__getitems__:
            inner = inner.dataset
        if getattr(inner, "__getitems__", None):
            try:
                samples = dataset.__getitems__(indices)
                if type(samples) is list:
                    samples = [tracer.fetch_one(samples.__getitem__, row) for row in range(len(samples))]
                return Fetched(samples, indices)
            except FILE_ERRORS:
                if not tracer.skips_errors:
                    raise
        return Fetched([tracer.fetch_one(dataset.__getitem__, index) for index in indices], indices)


class _LazyStream(data.IterableDataset):
    """An iterable dataset whose samples are fetched in the tracer's session."""

    def __init__(self, stream: Any, tracer: BatchTracer) -> None:
        self.stream, self.tracer = stream, tracer

    def __iter__(self) -> Iterator[Any]:
        tracer, samples = self.tracer, self.tracer.run(iter, self.stream)

        def fetch() -> Any:
            sample = next(samples)  # an error ends a generator, so it cannot be skipped
            return tracer.fetch_one(lambda: sample)

        return map(tracer.run, itertools.repeat(fetch))


@hooks.hook(torch_collate, "collate_tensor_fn")
def _stack_lazily(original: hooks.Function) -> hooks.Function:
    """In a worker, torch stacks into shared memory with `out=`, which would need the pixels."""

    def collate_tensors(batch: Sequence[Any], **keywords: Any) -> Any:
        is_lazy = any(isinstance(each, LazyTensor) for each in batch)
        if not is_lazy or data.get_worker_info() is None:
            return original(batch, **keywords)
        return torch.stack(list(batch)).contiguous()

    return collate_tensors
