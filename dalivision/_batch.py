"""Many samples, each with a draw of its own, computed together."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from ._encoded import is_encoded
from ._options import Settings
from ._overlap import overlap
from ._picture import PIL_IMAGE, Picture
from ._render import render, render_stacked
from ._sample import Sample
from ._translate import trace
from ._translate.registry import is_harmless
from ._versions import must_return_subclass

_HELD = (list, tuple, torch.Tensor)


def run(transforms: Sequence[Any], values: Iterable[Any], settings: Settings, collates: bool) -> Any:
    drawn = draw(transforms, values, settings)
    if not collates:
        return compute_each(list(drawn), settings)
    if settings.threads > 1 and isinstance(values, _HELD) and is_harmless(transforms):
        return compute_collated(*overlap(drawn, len(values), settings), settings=settings)
    return compute_collated(list(drawn), settings=settings)


def draw(
    transforms: Sequence[Any], values: Any, settings: Settings, first_item: bool = False
) -> Iterator[Sample]:
    """Makes every draw and runs every foreign callable, sample after sample, as torchvision would.

    With `first_item`, the transforms get only the first item of a tuple or a list.
    """
    # An iterator is foreign code too: between samples it may edit a transform, or refill a buffer.
    memo: dict[int, Any] | None = {} if isinstance(values, _HELD) else None
    lenders: list[Sample] = []
    for index, value in enumerate(_samples_of(values, settings)):
        is_split = first_item and isinstance(value, tuple | list)
        sample = Sample(value[0] if is_split else value, settings)
        sample.index, sample.memo, sample.lenders = index, memo, lenders
        if type(value) is Picture:
            sample.open()
        trace(transforms, sample)
        if sample.structure is None:
            sample.open()
        sample.lenders = None  # or the samples would hold each other until the next garbage collection
        if memo is None or sample.was_handed_over:
            sample.own_sources()
        else:
            lenders.append(sample)
        if is_split:
            rebuild = getattr(value, "_make", type(value))
            sample.reopen(rebuild((sample.assemble(sample.leaves), *value[1:])))
        yield sample


def _samples_of(values: Any, settings: Settings) -> Iterable[Any]:
    if isinstance(values, torch.Tensor):
        if values.ndim < 4:
            raise ValueError(
                f"a batch as one tensor has the shape (N, ..., C, H, W), not {tuple(values.shape)}"
            )
        return _rows(values, settings)
    is_many = isinstance(values, Iterable) or hasattr(values, "__getitem__")
    if isinstance(values, dict) or is_encoded(values) or not is_many:
        raise TypeError(f"batch() takes a sequence of samples, not a single {type(values).__name__}")
    return values


def _rows(batch: torch.Tensor, settings: Settings) -> Iterator[Any]:
    """The samples of a batch. They are all alike, so only the first is examined."""
    first = None
    for row in batch:
        if type(row) is not torch.Tensor:
            yield row
            continue
        first = first or Picture(row, settings.device, settings.builtin)
        picture = first.clone()
        picture.original = picture.source = row
        yield picture


def compute_each(samples: Sequence[Sample], settings: Settings) -> list[Any]:
    pictures = [sample.pictures() for sample in samples]
    results = iter(render(list(itertools.chain(*pictures)), settings))
    return [sample.close([next(results) for _ in own]) for sample, own in zip(samples, pictures, strict=True)]


def compute_collated(
    samples: Sequence[Sample], images: torch.Tensor | None = None, *, settings: Settings
) -> Any:
    """`images` is the batch of the samples' only targets, if that has been computed already."""
    if not samples:
        raise IndexError("an empty batch cannot be collated; collate=False gives an empty list")
    if _has_custom_collation():
        return default_collate(compute_each(samples, settings))

    def stack(column: list[Any], *, collate_fn_map: object) -> Any:
        if all(type(item) is Picture and item.kind is not PIL_IMAGE and not item.obstacle for item in column):
            if len({(picture.lead, picture.form) for picture in column}) > 1:
                _check_sizes([picture.shape for picture in column])
            is_done = images is not None and all(
                p is sample.only for p, sample in zip(column, samples, strict=True)
            )
            batch: Any = images if is_done else render_stacked(column, settings)
            return batch.as_subclass(column[0].kind) if must_return_subclass() else batch
        results = iter(render([item for item in column if type(item) is Picture], settings))
        values = [next(results) if type(item) is Picture else item for item in column]
        _check_sizes([tuple(value.shape) for value in values if isinstance(value, torch.Tensor)])
        return default_collate(values)

    functions: dict[Any, Any] = default_collate_fn_map | dict.fromkeys(
        [Picture, torch.Tensor, np.ndarray], stack
    )
    return collate([sample.assemble(sample.leaves) for sample in samples], collate_fn_map=functions)


def _has_custom_collation() -> bool:
    """Whether the user has told `default_collate` what to do with some kind of tensor or array."""
    return any(
        getattr(function, "__module__", None) != collate.__module__
        and isinstance(kind, type)
        and issubclass(kind, torch.Tensor | np.ndarray)
        for kind, function in default_collate_fn_map.items()
    )


def _check_sizes(shapes: list[tuple[int, ...]]) -> None:
    for index, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise RuntimeError(
                f"outputs of unequal size cannot be stacked: sample 0 gives {shapes[0]} and sample {index} "
                f"gives {shape}. Crop or resize them to one size, or get a list with "
                "batch(..., collate=False), or with a collate_fn in a DataLoader."
            )
