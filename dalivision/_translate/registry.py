"""Which function translates which class."""

import sys
import types
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import torch

from .._base.options import Transform
from . import releases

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
_NAMED_RULES: dict[tuple[str, str], Rule] = {}  # by the module and the name of a class or a function


def translates(
    *classes: type, needs_picture: bool = True, opens_sample: bool = True
) -> Callable[[Translator], Translator]:
    """Registers a translator for exactly these classes: a subclass may override anything."""

    def register(translate: Translator) -> Translator:
        for cls in classes:
            RULES[cls] = Rule(translate, Api.V1 if is_v1(cls) else Api.V2, needs_picture, opens_sample)
        return translate

    return register


def translates_named(*names: str, needs_picture: bool = True) -> Callable[[Translator], Translator]:
    """The same for the classes and functions of another library, which are like v1's and not imported."""

    def register(translate: Translator) -> Translator:
        for module, _, name in (each.rpartition(".") for each in names):
            _NAMED_RULES[module, name] = Rule(translate, Api.V1, needs_picture, opens_sample=True)
        return translate

    return register


def identity_of(transform: Transform) -> Any:
    """Its class, or itself if it is a function."""
    return transform if type(transform) is types.FunctionType else type(transform)


def rule_of(transform: Transform) -> Rule | None:
    if rule := RULES.get(type(transform)):
        return rule
    known = identity_of(transform)
    module, name = known.__module__, known.__qualname__
    rule = _NAMED_RULES.get((module, name))
    return (
        rule
        if rule and releases.is_checked(module) and getattr(sys.modules[module], name, None) is known
        else None
    )


def is_of_unchecked_release(transform: Transform) -> bool:
    known = identity_of(transform)
    return (known.__module__, known.__qualname__) in _NAMED_RULES and not releases.is_checked(
        known.__module__
    )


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
    """Whether the class takes a lone image: it is v1's, timm's or open_clip's, or derives from one."""
    modules = (base.__module__ for base in cls.__mro__)
    return any(
        module in releases.CHECKED or (module.startswith("torchvision.transforms.") and ".v2." not in module)
        for module in modules
    )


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
