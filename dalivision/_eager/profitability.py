"""Decides whether a native run beside a fallback would save more than it costs.

Such a run has to be planned, and its pixels brought from PIL's layout and back. Without this check, the lists
of `python -m bench.recipes mixed` take two to five times as long. It changes no bit: what it leaves to
torchvision are steps for which both give the same.
"""

from collections.abc import Sequence

import PIL.Image
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from .._base.options import Transform
from .._registry.registry import RULES, Api, members, registered_rule, walk

Gains = list[int | None]
_NOTHING, _LITTLE, _ENOUGH = range(3)  # what a transform gains
_FEWEST_VALUES = 75_000  # in an image on which one transform that gains little pays for its run


def _classes(names: str) -> list[type]:
    """Returns torchvision's v1 and v2 classes of these space-separated names, where they exist."""
    return [getattr(api, name) for name in names.split() for api in (v1, v2) if hasattr(api, name)]


_COPIES = """CenterCrop RandomCrop FiveCrop TenCrop Pad RandomZoomOut RandomHorizontalFlip RandomVerticalFlip
RandomErasing RandomInvert RandomPosterize RGB Identity ToImage PILToTensor ToPILImage ToPureTensor
UniformTemporalSubsample"""
_SINGLE_PASSES = """Resize RandomResizedCrop RandomResize RandomShortestSize ScaleJitter Grayscale
RandomGrayscale RandomSolarize RandomChannelPermutation ToTensor ToDtype ConvertImageDtype Normalize"""
_GAINS = dict.fromkeys(_classes(_COPIES), _NOTHING) | dict.fromkeys(_classes(_SINGLE_PASSES), _LITTLE)
_CONTAINERS = frozenset({torch.nn.Sequential, *_classes("Compose RandomApply RandomChoice RandomOrder")})


def gains_of(transforms: Sequence[Transform]) -> Gains:
    """Rates each transform's speed-up if translated, with None for a fallback. Returns [] if none is one."""
    if all(map(RULES.__contains__, map(type, transforms))):
        return []
    gains = list(map(_gain, transforms))
    return gains if None in gains else []


def unprofitable_end(transforms: Sequence[Transform], gains: Gains, start: int, value: object) -> int:
    """Returns where the translatable transforms from `start` end if torchvision is faster at them, or 0."""
    total, end = _NOTHING, start
    while end < len(gains) and (gain := gains[end]) is not None:
        total, end = total + gain, end + 1
    is_beside_fallback = end < len(gains) or (start > 0 and gains[start - 1] is None)
    if total >= _ENOUGH or not is_beside_fallback:
        return 0
    return end if total == _NOTHING or _is_small(value, transforms[start:end]) else 0


def _gain(transform: Transform) -> int | None:
    """Rates a transform's speed-up if translated, from 0 up, or returns None if it has no translator."""
    kind = type(transform)
    if kind in _GAINS:
        return _GAINS[kind]
    if kind in _CONTAINERS:
        return sum(_gain(member) or _NOTHING for member in members(transform))
    return _ENOUGH if kind in RULES or registered_rule(transform) else None


def _is_small(value: object, run: Sequence[Transform]) -> bool:
    """Returns whether the value is an image so small that torchvision is faster, and gives the same bits."""
    if isinstance(value, PIL.Image.Image):
        return 3 * value.width * value.height < _FEWEST_VALUES
    # In floats, which v1 goes through, our sums may differ from torchvision's in the last bit.
    is_small = (
        isinstance(value, torch.Tensor) and value.dtype is torch.uint8 and value.numel() < _FEWEST_VALUES
    )
    return is_small and all(getattr(registered_rule(each), "api", None) is Api.V2 for each in walk(run))
