"""Which function translates which class."""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import torch

from .._base.options import Transform

# It gets the transform and a `Tracer`.
Translator = TypeVar("Translator", bound=Callable[[Any, Any], None])


class Api(Enum):
    """Which of torchvision's two sets of transforms a class is from."""

    V1 = 1
    V2 = 2


class Rule(NamedTuple):
    translate: Callable[[Any, Any], None]
    api: Api
    needs_picture: bool  # if the sample has none that can take steps, torchvision gets the transform
    opens_sample: bool  # which loads its PIL images


RULES: dict[type, Rule] = {}


def translates(
    *classes: type, needs_picture: bool = True, opens_sample: bool = True
) -> Callable[[Translator], Translator]:
    """Registers a translator for exactly these classes: a subclass may override anything."""

    def register(translate: Translator) -> Translator:
        for cls in classes:
            RULES[cls] = Rule(translate, Api.V1 if is_v1(cls) else Api.V2, needs_picture, opens_sample)
        return translate

    return register


def members(transform: Transform) -> Iterable[Transform]:
    """What it holds, if it is a container that we know."""
    if type(transform) is torch.nn.Sequential:
        return transform
    return getattr(transform, "transforms", ()) if type(transform) in RULES else ()


def walk(transforms: Iterable[Transform]) -> Iterator[Transform]:
    """The transforms, and all that their known containers hold."""
    for transform in transforms:
        yield transform
        yield from walk(members(transform))


def is_transparent(transforms: Iterable[Transform]) -> bool:
    """Whether all have translators, and none writes to its input."""
    return all(
        type(t) in RULES and not is_altered(t) and not vars(t).get("inplace") for t in walk(transforms)
    )


def is_v1(cls: type) -> bool:
    """Whether the class is one of torchvision's from before v2, or derives from one."""
    modules = (base.__module__ for base in cls.__mro__)
    return any(module.startswith("torchvision.transforms.") and ".v2." not in module for module in modules)


def is_altered(transform: Transform) -> bool:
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
