"""Draws from torch's generator, and stand-ins for torchvision's own drawing functions to measure."""

import functools
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import query_chw, query_size

from .._picture import PIL_IMAGE, Picture
from .._sample import Sample


def fires(sample: Sample, p: float, on_tie: bool = False) -> bool:
    """Whether a transform of probability `p` applies. It draws even when `p` is 0 or 1."""
    return sample.flip_coin(is_below(p, on_tie))


def is_below(p: float, on_tie: bool = False) -> bool:
    draw = torch.rand(1)
    value = draw.item()
    if abs(value - p) > 1e-6:
        return value < p
    return bool(draw <= p if on_tie else draw < p)  # torch compares in the draw's precision


def below(bound: int) -> int:
    return torch.randint(bound, ()).item()  # type: ignore[return-value]


def uniform(low: float, high: float) -> float:
    return torch.empty(1).uniform_(low, high).item()


@functools.lru_cache(maxsize=256)
def _hollow(shape: tuple[int, ...], kind: type) -> torch.Tensor:
    return torch.empty(shape, device="meta").as_subclass(tv_tensors.Image if kind is PIL_IMAGE else kind)


def stand_in(leaf: Any) -> Any:
    """Something of the leaf's type and shape."""
    if type(leaf) is not Picture:
        return leaf
    return _hollow(leaf.shape, leaf.kind) if leaf.original is None else leaf.original


def stand_ins(sample: Sample) -> list[Any]:
    return [stand_in(sample.leaves[index]) for index in sample.targets]


def make_params(transform: Any, sample: Sample) -> dict[str, Any]:
    return transform.make_params(stand_ins(sample))


def size_of(sample: Sample) -> tuple[int, int]:
    """The height and width that all targets share."""
    return query_size(stand_ins(sample)) if sample.only is None else sample.only.form[1:3]


def channels_of(sample: Sample) -> int:
    return query_chw(stand_ins(sample))[0] if sample.only is None else sample.only.form.channels
