"""Many samples, each with a draw of its own: first all the draws are made, and then all the pixels."""

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.utils.data import default_collate

from .._backends.loading import fault_of
from .._backends.render import render
from .._base import availability
from .._base.errors import NotPlannable
from .._base.forks import no_fork
from .._base.options import Settings, Transform
from .._base.threads import map_on_threads
from .._base.versions import add_note
from .._eager.batch import Batch
from .._eager.tracer import EagerTracer
from .._io.encoded import FILE_ERRORS, is_file
from .._io.items import item_of, name_files, with_item
from .._io.video.decode import DecodeVideo, index_ahead
from .._ir.picture import Picture
from .._random.rng import Rng
from .._trace.sample import Sample, as_one_value
from .collate import collate_pictures, has_custom_collation
from .layout import in_memory_format

if availability.UNAVAILABLE_REASON is None:
    from .._plan import plans
    from .staged_batch import StagedBatch

# Fewer samples are traced one by one, so that a few large frames can be cut into bands.
MIN_STAGED_SAMPLES = 4
_HELD = (list, tuple, torch.Tensor)


Faults = dict[int, Exception]  # keyed by sample index
FIRST_OF_MANY = object()  # as a key: the first item of a tuple or a list, and the whole of anything else


class DrawnBatch(Protocol):
    """A batch whose draws have been made. Its pixels may be computed on another thread."""

    def __len__(self) -> int: ...

    def drop_bad_files(self) -> Faults:
        """Tries each file on its own, and leaves out the samples whose files cannot be decoded."""

    def each(self) -> list[Any]: ...

    def collated(self) -> Any: ...

    def leaves(self) -> list[object]:
        """Its pictures, their sources and its other leaves; or enough of them to stand for the rest."""

    def unshare_results(self) -> None:
        """Sees to it that what `each` returns shares no memory with the input."""


def draw(
    transforms: Sequence[Transform],
    samples: Any,
    settings: Settings,
    draws: Rng,
    *,
    for_loader: bool = False,
    key: Hashable = None,
    faults: Faults | None = None,
    unpack: bool = False,
) -> DrawnBatch:
    """Makes every draw and runs every foreign callable, as a loop over the samples would.

    With a `key`, the transforms get only that item, and with `unpack` each item as an argument. With
    `faults`, a sample whose file is found to be bad is noted there and left out. A loader's None is left as
    it is: data sets return it for a bad file, and a `collate_fn` drops it.
    """
    _check_samples(samples)
    is_held = isinstance(samples, _HELD)
    if unpack:
        samples = (None if for_loader and each is None else _as_arguments(each) for each in samples)
        samples = list(samples) if is_held else samples
    if is_held and len(samples) >= MIN_STAGED_SAMPLES and not availability.UNAVAILABLE_REASON:
        with no_fork(), contextlib.suppress(NotPlannable):
            plan, fields = plans.plan_for(
                transforms, samples, settings, plans.Call(_key_for(samples[0], key), unpack)
            )
            return StagedBatch(plans.draw(plan, fields, transforms, draws, settings), settings)
    first = next(iter(transforms), None)
    if isinstance(samples, list | tuple) and type(first) is DecodeVideo:
        index_ahead(first, samples, settings.threads)
    batch, indices, count = Batch(settings, draws), [], 0
    for index, value in enumerate(_rows(samples, settings) if isinstance(samples, torch.Tensor) else samples):
        try:
            if for_loader and value is None:
                batch.add(_traced((), value, batch, count, None))
            else:
                batch.add(_traced(transforms, value, batch, count, _key_for(value, key), unpack))
                count += 1
            indices.append(index)
        except FILE_ERRORS as error:
            if faults is None:
                raise
            faults[index] = error.with_traceback(None)
        except (TypeError, ValueError) as error:
            name_files(error, value)
            if (
                not unpack
                and isinstance(value, tuple | list)
                and "required positional argument" in str(error)
            ):
                add_note(
                    error, "To call the transforms as t(image, target), give batch or the loader unpack=True."
                )
            raise
        if not is_held:  # an iterator may refill a buffer
            batch.before_foreign_code()
    if for_loader and batch.has_run_foreign_code:  # the model may call it again while the batch is computed
        batch.before_foreign_code()
    return EagerBatch(batch, indices)


def _as_arguments(sample: object) -> tuple[object, ...]:
    if not isinstance(sample, Sequence) or is_file(sample) or not sample:
        kind = type(sample).__name__
        raise TypeError(f"unpack=True needs samples with items, such as (image, target), but one is a {kind}")
    return tuple(sample)


def _key_for(sample: object, key: Hashable) -> Hashable:
    if key is FIRST_OF_MANY:
        return 0 if isinstance(sample, tuple | list) else None
    return key


def _check_samples(samples: object) -> None:
    if isinstance(samples, torch.Tensor):
        if samples.ndim < 4:
            raise ValueError(
                f"a batch as one tensor has the shape (N, ..., C, H, W), not {tuple(samples.shape)}"
            )
        return
    is_many = isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
    if isinstance(samples, dict) or is_file(samples) or not is_many:
        raise TypeError(f"batch() takes a sequence of samples, not a single {type(samples).__name__}")


def _rows(stacked: torch.Tensor, settings: Settings) -> Iterator[torch.Tensor | Picture]:
    """The samples of a batch. They are all alike, so only the first is examined."""
    first = None
    for row in stacked:
        if type(row) is torch.Tensor:
            first = first or Picture(row, settings.device)
        yield row if first is None else first.with_source(row)


def _traced(
    transforms: Sequence[Transform], value: Any, batch: Batch, index: int, key: Hashable, unpack: bool = False
) -> Sample:
    given, is_varargs = (
        as_one_value(value) if unpack else (value if key is None else item_of(value, key), False)
    )
    sample = Sample(given, batch.settings.device, is_varargs)
    if type(value) is Picture:
        sample.open()
    EagerTracer(sample, batch, index).trace(transforms)
    sample.open()
    if key is not None:
        sample.open_as(with_item(value, key, sample.value()))
    return sample


class EagerBatch:
    """A batch that was traced sample by sample. `indices` says which of the given samples it still holds."""

    def __init__(self, batch: Batch, indices: list[int]) -> None:
        self.batch, self.indices = batch, indices

    def __len__(self) -> int:
        return len(self.indices)

    def drop_bad_files(self) -> Faults:
        def first_fault(sample: Sample) -> Exception | None:
            sources = {id(picture.first_source): picture.first_source for picture in sample.pictures()}
            return next(filter(None, map(fault_of, sources.values())), None)

        found = map_on_threads(first_fault, self.batch.samples, self.batch.settings.threads)
        faults = {index: fault for index, fault in zip(self.indices, found, strict=True) if fault}
        self.batch.samples = [x for x, fault in zip(self.batch.samples, found, strict=True) if not fault]
        self.indices = [index for index in self.indices if index not in faults]
        return faults

    def each(self) -> list[Any]:
        samples = self.batch.samples
        pictures = [sample.pictures() for sample in samples]
        results = iter(render(list(itertools.chain(*pictures)), self.batch.settings, is_final=True))
        return [
            in_memory_format(sample.with_results([next(results) for _ in own]), self.batch.settings)
            for sample, own in zip(samples, pictures, strict=True)
        ]

    def collated(self) -> Any:
        if not self.batch.samples:
            raise IndexError("an empty batch cannot be collated; collate=False gives an empty list")
        earlier = [p.source for p in self.batch.samples[0].pictures() if type(p.source) is Picture]
        # Collating goes column by column, which would compute what views share once for each.
        if has_custom_collation() or len(set(earlier)) < len(earlier):
            result = default_collate(self.each())
        else:
            result = collate_pictures([sample.value() for sample in self.batch.samples], self.batch.settings)
        return in_memory_format(result, self.batch.settings, self.batch.samples[0].leaves)

    def leaves(self) -> list[object]:
        leaves = [leaf for sample in self.batch.samples for leaf in sample.leaves]
        return [*leaves, *(leaf.first_source for leaf in leaves if type(leaf) is Picture)]

    def unshare_results(self) -> None:
        for sample in self.batch.samples:
            sample.unshare_results()
