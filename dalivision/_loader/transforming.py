"""What the loader does to one batch of fetched samples: it draws, computes and collates."""

import contextlib
import contextvars
import dataclasses
import os
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch.utils import data

from .._base import cuda
from .._base.options import Options, Transform
from .._driver.pending import PendingBatch
from .._driver.request import Request, Select, expand, runs_only_its_list
from .._driver.run import run
from .._io.encoded import FILE_ERRORS, Deferred, Encoded
from .._ir.picture import Picture
from .._registry.registry import is_v1, walk
from . import usage_warnings
from .skipping import Indexed, Skips, Unfetched

_FIXED_LEAVES = (int, float, str, bytes, type(None), np.generic, Encoded, os.PathLike)
_HOST_LEAVES = (*_FIXED_LEAVES, Deferred, np.ndarray, PIL.Image.Image)
_DEVICE_LEAVES = (Picture, torch.Tensor)
_is_collating = contextvars.ContextVar("is_collating", default=False)


@dataclasses.dataclass
class StartedBatch:
    """A fetched batch that has been traced, and whose pixels are still to be computed."""

    pending: PendingBatch
    compute_pixels: Callable[[], Any]
    streams: list[cuda.Stream]
    faults: dict[int, Any] | None  # keyed by row; None if a bad file is to raise
    rows: list[int]  # the row of each traced sample, among those that were fetched
    count: int  # of the samples that were fetched
    indices: Any  # their indices in the dataset, if bad ones are skipped and it is no stream
    is_self_contained: bool  # it runs no user code, and reads nothing that the next fetch could change

    def compute(self) -> Any:
        """Computes the pixels, on any thread. Returns None if all samples have been skipped."""
        with contextlib.ExitStack() as stack:
            for stream in self.streams:
                stack.enter_context(cuda.using(stream))
            try:
                return None if self.is_empty else self.compute_pixels()
            except FILE_ERRORS:
                if self.faults is None or not (found := self.pending.drop_bad_files()):
                    raise
                self.faults.update({self.rows[n]: fault for n, fault in found.items()})
            return None if self.is_empty else self.compute_pixels()

    @property
    def is_empty(self) -> bool:
        """Whether all its samples have been skipped."""
        return bool(self.faults) and not self.pending.indices


@dataclasses.dataclass(eq=False)
class BatchTransform:
    """A loader's transform and its `collate_fn`, as one `collate_fn`.

    A framework that builds a loader of its own from ours takes that along, and so the transform too.
    """

    transform: Transform
    collate_fn: Callable[[Any], Any]
    key: Hashable
    is_batched: bool
    skips: Skips | None
    unpack: bool = False
    reports_skips: bool = False  # only if nothing but torch's worker loop gets the result

    def __call__(self, fetched: Any) -> Any:
        if _is_collating.get():  # another collate_fn wraps this one
            return self.collate_fn(fetched)
        started = self.draw(fetched, self, outlives_fetch=False)
        batch = self.finish(started, started.compute())
        if started.is_empty:
            raise OSError(
                "no file of this batch could be read, and a loader that another library has rebuilt cannot "
                f"leave a batch out. The first: {next(iter((started.faults or {}).values()))}"
            )
        if started.faults and self.skips and self.reports_skips and data.get_worker_info():
            return self.skips.report(batch, len(started.faults))
        return batch

    def draw(self, fetched: Any, owner: object, outlives_fetch: bool) -> StartedBatch:
        """Traces the fetched samples, which draws their parameters. Each `owner` is warned only once."""
        transforms, settings = expand(self.transform)
        members = list(walk(transforms))
        fetched, indices = fetched if type(fetched) is Indexed else (fetched, None)
        if self.is_batched:
            usage_warnings.check_not_collated(fetched)
        elif all(getattr(each, "key", None) is None for each in members):
            usage_warnings.warn_of_a_batch(owner, fetched)
        values = list(fetched) if self.is_batched else [fetched]
        count, rows, unfetched, faults = len(values), list(range(len(values))), {}, None
        if self.skips is not None:
            unfetched, faults = {n: x for n, x in enumerate(values) if type(x) is Unfetched}, dict[int, Any]()
            rows = [row for row in rows if row not in unfetched]
            values = [values[row] for row in rows]
        select = select_for(self.transform, self.key, self.unpack)
        collates = self.is_batched and self.collate_fn is data.default_collate
        request = Request(
            transforms, settings, values, "batch" if collates else "list", None, select, True, faults
        )
        try:
            pending, compute = run(request)
        except (AttributeError, TypeError) as error:
            if select is None:
                usage_warnings.add_hint_for_pairs(error, values, members)
            raise
        if outlives_fetch and not collates:
            pending.unshare()  # a view might be of a buffer that the next fetch refills
        usage_warnings.warn_of_changed_labels(owner, values, pending)
        if faults is not None:
            faults = unfetched | {rows[n]: fault for n, fault in faults.items()}
        leaves = pending.leaves()
        is_fixed = collates and all(map(_is_fixed, leaves))
        return StartedBatch(pending, compute, _streams(leaves), faults, rows, count, indices, is_fixed)

    def finish(self, started: StartedBatch, batch: Any) -> Any:
        """Counts the skipped samples and collates, on the consumer's thread: a `collate_fn` may draw."""
        if self.skips is not None:
            self.skips.note(started.faults or {}, started.count, started.indices)
        for stream in started.streams:
            cuda.deliver(batch, stream)
        if started.pending.collates or started.is_empty:
            return batch
        context = contextvars.copy_context()  # so that no interrupt can leave the flag set
        context.run(_is_collating.set, True)
        return context.run(self.collate_fn, batch if self.is_batched else batch[0])


def select_for(transform: Any, key: Hashable, unpack: bool) -> Hashable:
    """Returns what a loader's transform gets of each sample. v1's transforms take only the image."""
    if unpack or key is not None:
        return Select.EACH_ITEM if unpack else key
    members = walk(
        transform.transforms
        if isinstance(transform, Options) and runs_only_its_list(transform)
        else [transform]
    )
    return Select.FIRST_ITEM if any(is_v1(type(each)) for each in members) else None


def _is_fixed(leaf: object) -> bool:
    """Returns whether a leaf is safe from a later fetch, which may refill a buffer or rewrite a file."""
    return (
        leaf.is_read if type(leaf) is Deferred else type(leaf) is Picture or isinstance(leaf, _FIXED_LEAVES)
    )


def _streams(leaves: list[Any]) -> list[cuda.Stream]:
    """Returns the stream to compute on, for each GPU that the samples use.

    It is the caller's if they may hold the caller's work. Otherwise it is the side stream, so that
    the model waits for a batch only when it takes it.
    """
    kinds = set(map(type, leaves))
    located = [leaf for leaf in leaves if isinstance(leaf, _DEVICE_LEAVES)]
    devices = {leaf.device for leaf in located}
    is_known = all(issubclass(kind, _HOST_LEAVES + _DEVICE_LEAVES) for kind in kinds)
    is_on_host = is_known and all(isinstance(leaf, Picture) or leaf.is_cpu for leaf in located)
    choose = cuda.side_stream if is_on_host else cuda.current_stream
    return [choose(device) for device in devices if device.type == "cuda"]
