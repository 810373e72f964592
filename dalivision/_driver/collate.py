"""torch's `default_collate`, with each picture written straight to its place in the batch."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from .._backends.render import render, render_stacked
from .._base.options import Settings
from .._base.versions import must_return_subclass
from .._ir.picture import PIL_IMAGE, Picture


def collate_pictures(samples: Sequence[object], settings: Settings) -> Any:
    """Collates samples that hold pictures in place of images."""

    def stack(column: list[Any], *, collate_fn_map: object) -> object:
        pictures = [item for item in column if type(item) is Picture]
        if len(pictures) == len(column) and all(map(is_stackable, pictures)):
            if len({(picture.lead, picture.form, picture.device) for picture in pictures}) == 1:
                return as_batch(render_stacked(pictures, settings), pictures[0])
            check_sizes(picture.shape for picture in pictures)
        results = iter(render(pictures, settings))
        values = [next(results) if type(item) is Picture else item for item in column]
        check_sizes(tuple(value.shape) for value in values if isinstance(value, torch.Tensor))
        return default_collate(values)

    functions = default_collate_fn_map | dict.fromkeys([Picture, torch.Tensor, np.ndarray], stack)
    return collate(samples, collate_fn_map=functions)


def is_stackable(picture: Picture) -> bool:
    return picture.kind is not PIL_IMAGE and not picture.unsupported_reason


def as_batch(stacked: torch.Tensor, first: Picture) -> torch.Tensor:
    return stacked.as_subclass(first.kind) if must_return_subclass() else stacked


def has_custom_collation() -> bool:
    """Whether the user has told `default_collate` what to do with some kind of tensor or array."""
    return any(
        getattr(function, "__module__", None) != collate.__module__
        and isinstance(kind, type)
        and issubclass(kind, torch.Tensor | np.ndarray)
        for kind, function in default_collate_fn_map.items()
    )


def check_sizes(shapes: Iterable[tuple[int, ...]]) -> None:
    first = None
    for index, shape in enumerate(shapes):
        first = first or shape
        if shape != first:
            raise RuntimeError(
                f"outputs of unequal size cannot be stacked: sample 0 gives {first} and sample {index} "
                f"gives {shape}. Crop or resize them to one size, or get a list with "
                "batch(..., collate=False), or with a collate_fn in a DataLoader."
            )
