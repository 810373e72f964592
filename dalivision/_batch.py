"""Many samples, each with a draw of its own, computed together."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from ._encoded import is_encoded
from ._options import Settings
from ._picture import PIL_IMAGE, Picture
from ._render import render, render_stacked
from ._sample import Sample
from ._translate import trace


def draw(transforms: Sequence[Any], values: Iterable[Any], settings: Settings, first_item: bool = False) -> list[Sample]:
    """Makes every draw and runs every foreign callable, sample after sample, as torchvision would.

    With `first_item`, the transforms get only the first item of a tuple or a list.
    """
    if isinstance(values, torch.Tensor):
        if values.ndim < 4:
            raise ValueError(f"a batch as one tensor has the shape (N, ..., C, H, W), not {tuple(values.shape)}")
        values = _rows(values, settings)
    elif isinstance(values, dict | PIL_IMAGE) or is_encoded(values) or not isinstance(values, Iterable):
        raise TypeError(f"batch() takes a sequence of samples, not a single {type(values).__name__}")
    samples, memo = [], dict[Any, Any]()
    for index, value in enumerate(values):
        is_split = first_item and type(value) in (tuple, list)
        sample = Sample(value[0] if is_split else value, settings)
        sample.index, sample.memo = index, memo
        if type(value) is Picture:
            sample.open()
        trace(transforms, sample)
        if sample.structure is None:
            sample.open()
        if is_split:
            sample.reopen(type(value)((sample.assemble(sample.leaves), *value[1:])))
        samples.append(sample)
    return samples


def _rows(batch: torch.Tensor, settings: Settings) -> Iterator[Any]:
    """The samples of a batch. They are all alike, so only the first is examined."""
    first = None
    for row in batch:
        first = first or Picture(row, settings.device, settings.builtin)
        if type(row) is torch.Tensor:
            picture = first.clone()
            picture.original = picture.source = row
            yield picture
        else:
            yield row


def compute_each(samples: Sequence[Sample], settings: Settings) -> list[Any]:
    pictures = [sample.pictures() for sample in samples]
    results = iter(render(list(itertools.chain(*pictures)), settings))
    return [sample.close([next(results) for _ in own]) for sample, own in zip(samples, pictures, strict=True)]


def compute_collated(samples: Sequence[Sample], settings: Settings) -> Any:
    if not samples:
        raise IndexError("an empty batch cannot be collated; collate=False gives an empty list")

    def stack(column: list[Any], *, collate_fn_map: object) -> Any:
        if all(type(item) is Picture and item.kind is not PIL_IMAGE and not item.obstacle for item in column):
            if len({(picture.lead, picture.form) for picture in column}) > 1:
                _check_sizes([picture.shape for picture in column])
            return render_stacked(column, settings)
        results = iter(render([item for item in column if type(item) is Picture], settings))
        values = [next(results) if type(item) is Picture else item for item in column]
        _check_sizes([tuple(value.shape) for value in values if isinstance(value, torch.Tensor)])
        return default_collate(values)

    functions: dict[Any, Callable[..., Any]] = {**default_collate_fn_map, Picture: stack, torch.Tensor: stack}
    return collate([sample.assemble(sample.leaves) for sample in samples], collate_fn_map=functions)


def _check_sizes(shapes: list[tuple[int, ...]]) -> None:
    for index, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise RuntimeError(
                f"outputs of unequal size cannot be stacked: sample 0 gives {shapes[0]} and sample {index} "
                f"gives {shape}. Crop or resize them to one size, or get a list with batch(..., collate=False), "
                "or with a collate_fn in a DataLoader."
            )
