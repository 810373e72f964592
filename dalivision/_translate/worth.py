"""Whether a native run beside a fallback would save more than it costs.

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
from .registry import RULES, Api, members, registered_rule, rule_of, walk

_NOTHING, _LITTLE, _ENOUGH = range(3)  # what a transform gains
_FEWEST_VALUES = 75_000  # in an image on which one transform that gains little pays for its run


def _classes(names: str) -> list[type]:
    return [getattr(api, name) for name in names.split() for api in (v1, v2) if hasattr(api, name)]


_COPIES = """CenterCrop RandomCrop FiveCrop TenCrop Pad RandomZoomOut RandomHorizontalFlip RandomVerticalFlip
RandomErasing RandomInvert RandomPosterize RGB Identity ToImage PILToTensor ToPILImage ToPureTensor
UniformTemporalSubsample"""
_SINGLE_PASSES = """Resize RandomResizedCrop RandomResize RandomShortestSize ScaleJitter Grayscale
RandomGrayscale RandomSolarize RandomChannelPermutation ToTensor ToDtype ConvertImageDtype Normalize"""
_GAINS = dict.fromkeys(_classes(_COPIES), _NOTHING) | dict.fromkeys(_classes(_SINGLE_PASSES), _LITTLE)
_CONTAINERS = frozenset({torch.nn.Sequential, *_classes("Compose RandomApply RandomChoice RandomOrder")})


def has_fallback(transforms: Sequence[Transform]) -> bool:
    if all(map(RULES.__contains__, map(type, transforms))):
        return False
    return not all(rule_of(each) for each in transforms if type(each) not in RULES)


def gains_nothing(transforms: Sequence[Transform]) -> bool:
    """Whether the list has a fallback, and no run that is worth making. Even tracing it is then a loss."""
    has_foreign = False
    for transform in transforms:
        if _GAINS.get(type(transform)) != _NOTHING:
            if registered_rule(transform):
                return False
            has_foreign = True
    return has_foreign


def unprofitable_end(transforms: Sequence[Transform], start: int, value: object) -> int:
    """The end of the native transforms from `start` on, if they are better left to torchvision; or else 0."""
    total, end = _NOTHING, start
    while end < len(transforms) and (gain := _gain(transforms[end])) is not None:
        total, end = total + gain, end + 1
        if total >= _ENOUGH:
            return 0
    is_beside_fallback = end < len(transforms) or (start > 0 and _gain(transforms[start - 1]) is None)
    return end if is_beside_fallback and (total == _NOTHING or _is_small(value, transforms[start:end])) else 0


def _gain(transform: Transform) -> int | None:
    """None if it is not native at all."""
    kind = type(transform)
    if kind in _CONTAINERS:
        return sum(_gain(member) or _NOTHING for member in members(transform))
    return _GAINS[kind] if kind in _GAINS else _ENOUGH if rule_of(transform) else None


def _is_small(value: object, run: Sequence[Transform]) -> bool:
    if isinstance(value, PIL.Image.Image):
        return 3 * value.width * value.height < _FEWEST_VALUES
    # In floats, which v1 goes through, our sums may differ from torchvision's in the last bit.
    is_small = (
        isinstance(value, torch.Tensor) and value.dtype is torch.uint8 and value.numel() < _FEWEST_VALUES
    )
    return is_small and all(getattr(registered_rule(each), "api", None) is Api.V2 for each in walk(run))
