"""Which function translates which class, and the walk over a list of transforms."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from .._picture import Picture
from .._sample import BARE, Sample
from .._steps import Dialect
from .._versions import OpticalFlow, optional_class
from .repeats import Repeats, Translate

Translator = TypeVar("Translator", bound=Translate)


class Rule(NamedTuple):
    translate: Translate
    dialect: Dialect
    needs_picture: bool


RULES: dict[type, Rule] = {}

_NOISE = "its time goes into drawing noise, which has to come from torch's generator"
_NO_PIXELS = "it touches no pixels"
_ONE_OPERATION = "it is one or two tensor operations already"
# These have little to gain. They stay in torchvision by design, and `strict` accepts them.
LEFT_TO_TORCHVISION: dict[type, str] = {
    v1.ElasticTransform: _NOISE,
    v2.ElasticTransform: _NOISE,
    v2.GaussianNoise: _NOISE,
    v1.LinearTransformation: _ONE_OPERATION,
    v2.LinearTransformation: _ONE_OPERATION,
    v2.MixUp: _ONE_OPERATION,
    v2.CutMix: _ONE_OPERATION,
    OpticalFlow: _ONE_OPERATION,
}
# These stay too, but the pictures beside their boxes and key points need not be computed for them.
ANNOTATION_UTILITIES: dict[type, str] = dict.fromkeys(
    [
        v2.ClampBoundingBoxes,
        optional_class(v2, "ClampKeyPoints"),
        v2.ConvertBoundingBoxFormat,
        v2.SanitizeBoundingBoxes,
        optional_class(v2, "SanitizeKeyPoints"),
        optional_class(v2, "SetClampingMode"),
    ],
    _NO_PIXELS,
)


def translates(*classes: type, needs_picture: bool = True) -> Callable[[Translator], Translator]:
    """Registers a translator for exactly these classes: a subclass may override anything."""

    def register(translate: Translator) -> Translator:
        for cls in classes:
            RULES[cls] = Rule(translate, Dialect.V1 if is_v1(cls) else Dialect.V2, needs_picture)
        return translate

    return register


def trace(transforms: Iterable[Any], sample: Sample) -> None:
    """Makes each transform's draws in turn, and gathers its steps in the sample's pictures."""
    memo = sample.memo
    for transform in transforms:
        known = memo and memo.get(id(transform))
        if not known:
            rule = RULES.get(type(transform))
            if rule is None or _is_altered(transform):
                _run_untranslated(transform, sample)
                continue
            known = (*rule, None if memo is None else Repeats())
            if memo is not None:
                memo[id(transform)] = known
        translate, dialect, needs_picture, repeats = known
        sample.enter(transform, dialect)
        if dialect is Dialect.V1 and sample.structure is not BARE and needs_picture:
            sample.hand_over(transform, "a v1 transform takes a single image")
        elif sample.is_spread and type(sample.value) is not tuple:
            sample.hand_over(transform, "the transform before it did not return a tuple")
        elif sample.only is not None and repeats:
            repeats.translate(translate, transform, sample, sample.only)
        elif needs_picture and sample.only is None and (obstacle := _obstacle(sample)):
            sample.hand_over(transform, *obstacle)
        else:
            translate(transform, sample)


def walk(transforms: Iterable[Any]) -> Iterator[Any]:
    """The transforms, and all that their known containers hold."""
    for transform in transforms:
        yield transform
        if type(transform) in RULES:
            yield from walk(
                transform
                if isinstance(transform, torch.nn.Sequential)
                else getattr(transform, "transforms", ())
            )


def is_harmless(transforms: Iterable[Any]) -> bool:
    """Whether they can be traced while kernels run: none is the user's own code, or writes to its input."""
    return all(
        type(each) in RULES and not _is_altered(each) and not vars(each).get("inplace")
        for each in walk(transforms)
    )


def is_v1(cls: type) -> bool:
    """Whether the class is one of torchvision's from before v2, or derives from one."""
    modules = (base.__module__ for base in cls.__mro__)
    return any(module.startswith("torchvision.transforms.") and ".v2." not in module for module in modules)


def _is_altered(transform: Any) -> bool:
    """Whether calling it would run a hook, or a method that was replaced on the instance."""
    attributes = transform.__dict__
    has_hooks = attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks")
    return (
        bool(has_hooks)
        or "forward" in attributes
        or "transform" in attributes
        or "make_params" in attributes
        or "get_params" in attributes
    )


def _obstacle(sample: Sample) -> tuple[str, bool] | None:
    """Why no target can take steps, and whether that is by design."""
    pictures = [leaf for index in sample.targets if type(leaf := sample.leaves[index]) is Picture]
    if not pictures:
        return "the sample holds no image", bool(sample.targets)
    obstacles = [picture.obstacle for picture in pictures if picture.obstacle]
    return (obstacles[0], False) if len(obstacles) == len(pictures) else None


def _run_untranslated(transform: Any, sample: Sample) -> None:
    kind = type(transform)
    if kind in LEFT_TO_TORCHVISION and not _is_altered(transform):
        sample.hand_over(transform, LEFT_TO_TORCHVISION[kind], by_design=True)
        return
    if kind in RULES or kind in LEFT_TO_TORCHVISION:
        reason = "it has a hook or a replaced method; remove that"
    elif base := next((cls for cls in kind.__mro__ if cls in RULES and cls is not torch.nn.Sequential), None):
        reason = f"it is a subclass of {base.__name__}, and may override anything; use that class itself"
    else:
        reason = (
            "it is code that dalivision cannot see into; "
            "use a torchvision transform for it, or move it to either end of the list"
        )
    sample.hand_over(transform, reason, is_foreign=True)
