"""The DataLoader that transforms whole batches in the main process."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch.utils import data
from torch.utils.data._utils.pin_memory import pin_memory

from .._base import cuda
from .._base.options import Transform, resolve
from .._io.encoded import Encoded
from .._ir.picture import Picture
from .._translate.draws import Draws
from .._translate.registry import is_v1, walk
from .batch import DrawnBatch, EagerBatch, draw
from .compose import Compose
from .transport import pack, unpack

_HOST_LEAVES = (int, float, str, bytes, type(None), np.ndarray, np.generic, PIL.Image.Image, Encoded)
_PLACED_LEAVES = (Picture, torch.Tensor)


class DataLoader(data.DataLoader):
    """torch's DataLoader, with `transform` applied to each batch in the main process.

    Workers, if any, only fetch samples. The next batch's pixels are computed while the model works
    on this one. All draws are made on the caller's thread, so a seed gives the same batches.

    Args:
        dataset: a dataset that does not transform its samples. Other arguments are torch's.
        transform: a `Compose`, or anything that a Compose may hold. It gets whole samples, as in v2.
            If it holds v1 transforms, it gets the first item of a tuple or list, as in ImageFolder.

    Example:
        >>> dataset = [(torch.rand(3, 40, 50), label) for label in range(10)]
        >>> t = dalivision.Compose([v2.RandomResizedCrop(32)])
        >>> [len(labels) for images, labels in dalivision.DataLoader(dataset, batch_size=4, transform=t)]
        [4, 4, 2]
    """

    __module__ = "dalivision"

    def __init__(self, dataset: Any, *args: Any, transform: Transform | None = None, **kwargs: Any) -> None:
        super().__init__(dataset, *args, **kwargs)
        if transform is not None and not callable(transform):
            raise TypeError(
                f"transform must be a Compose or another callable, not {type(transform).__name__}"
            )
        self.transform = transform
        self._fetcher: data.DataLoader | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_fetcher": None}  # so that a pickle holds no private name

    def __iter__(self) -> Any:
        if self.transform is None:
            return super().__iter__()
        if self._fetcher is None or not self.persistent_workers:
            # torch's own loader, with all of this one's settings but the last two steps.
            self._fetcher = data.DataLoader.__new__(data.DataLoader)
            vars(self._fetcher).update(vars(self), collate_fn=pack, pin_memory=False, _fetcher=None)
        return _Batches(self, iter(self._fetcher))


class _Batches(Iterator[Any]):
    """One epoch. It is always one batch ahead of its consumer."""

    def __init__(self, loader: DataLoader, fetched: Iterator[Any]) -> None:
        self._loader, self._fetched = loader, fetched
        self._helper = ThreadPoolExecutor(1, "dalivision-loader")  # its thread ends when this is dropped
        self._ahead: Future[Any] | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        current, self._ahead = self._ahead or self._prepare(), None
        try:
            batch = self._finish(*current.result())
            self._ahead = self._prepare()
            return batch
        except StopIteration:
            self._helper.shutdown()
            raise
        finally:
            del current  # or its exception's traceback would hold this frame, and so the workers

    def _prepare(self) -> Future[Any]:
        """Fetches and draws here, and leaves the pixels to the helper. An error waits for its turn."""
        transform: Any = self._loader.transform
        compose = transform if type(transform) is Compose else Compose([transform])
        try:
            fetched, settings = unpack(next(self._fetched)), resolve(compose)
            values = list(fetched) if self._loader.batch_sampler is not None else [fetched]
            has_v1 = any(is_v1(type(each)) for each in walk(compose.transforms))
            drawn = draw(compose.transforms, values, settings, Draws(), for_loader=True, first_item=has_v1)
            if not self._collates and not self._loader.num_workers:
                drawn.unshare_results()  # a view might be of a buffer that the next fetch refills
            _warn_of_changed_labels(values, drawn)
            return self._helper.submit(self._compute, drawn, self._collates, _streams(drawn))
        except Exception as error:
            failed: Future[Any] = Future()
            failed.set_exception(error.with_traceback(None) if isinstance(error, StopIteration) else error)
            return failed

    @property
    def _collates(self) -> bool:
        return self._loader.batch_sampler is not None and self._loader.collate_fn is data.default_collate

    @staticmethod
    def _compute(
        drawn: DrawnBatch, collates: bool, streams: list[cuda.Stream]
    ) -> tuple[Any, list[cuda.Stream]]:
        with contextlib.ExitStack() as stack:
            for stream in streams:
                stack.enter_context(cuda.using(stream))
            return drawn.collated() if collates else drawn.each(), streams

    def _finish(self, batch: Any, streams: list[cuda.Stream]) -> Any:
        for stream in streams:
            cuda.deliver(batch, stream)
        if not self._collates:  # the user's collate_fn may draw, so it runs on the caller's thread
            batch = self._loader.collate_fn(batch if self._loader.batch_sampler is not None else batch[0])
        is_on_host = getattr(self._loader.transform, "device", None) in (None, torch.device("cpu"))
        pins = self._loader.pin_memory and is_on_host and cuda.is_available()
        return pin_memory(batch) if pins else batch


def _warn_of_changed_labels(values: Sequence[object], drawn: DrawnBatch) -> None:
    """A lambda that was written for the image alone now gets the label too."""
    if not (isinstance(drawn, EagerBatch) and drawn.batch.has_run_foreign_code):
        return
    for value, sample in zip(values, drawn.batch.samples, strict=True):
        if type(value) is tuple and len(value) == 2 and type(value[1]) is int:
            result = sample.value()
            is_pair = isinstance(result, tuple | list) and len(result) == 2
            is_changed = (
                type(result[1]) is int and result[1] != value[1] if is_pair else type(result) is tuple
            )
            if is_changed:
                warnings.warn(
                    "the transform changed a sample's label: in dalivision.DataLoader a callable gets the "
                    "whole (image, label). For the image alone, use v2.Lambda(function, torch.Tensor).",
                    stacklevel=4,
                )
                return


def _streams(drawn: DrawnBatch) -> list[cuda.Stream]:
    """The helper's stream on each GPU that the samples use.

    It is the caller's if they may hold the caller's work. Otherwise it is the side stream, so that
    the model waits for a batch only when it takes it.
    """
    leaves = drawn.leaves()
    kinds = set(map(type, leaves))
    placed = [leaf for leaf in leaves if isinstance(leaf, _PLACED_LEAVES)]
    devices = {leaf.device for leaf in placed}
    is_known = all(issubclass(kind, _HOST_LEAVES + _PLACED_LEAVES) for kind in kinds)
    is_on_host = is_known and all(isinstance(leaf, Picture) or leaf.is_cpu for leaf in placed)
    choose = cuda.side_stream if is_on_host else cuda.current_stream
    return [choose(device) for device in devices if device.type == "cuda"]
