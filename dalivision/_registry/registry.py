"""Maps transform classes to their translators, and decides whether a given transform may be translated."""

import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import PIL.Image
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from .._base.options import Transform
from . import releases
from .patches import overrides_parameters, patch_of

# A translator takes a transform and a `Tracer`, and records the transform's steps on the tracer.
Translator = TypeVar("Translator", bound=Callable[[Any, Any], None])
Check = Callable[[Any], bool]


class Api(Enum):
    """Whether a transform has v1's semantics (one image) or v2's (a whole sample)."""

    V1 = 1
    V2 = 2


class Rule(NamedTuple):
    """A translator, and the conditions under which it applies."""

    translate: Callable[[Any, Any], None]
    api: Api
    needs_picture: bool  # a sample without a supported image makes it fall back to torchvision
    opens_sample: bool  # the sample is flattened, and its PIL images loaded, before the translator runs
    expects: Mapping[str, Check]  # what the translator assumes about the transform's attributes


# For a subclass that overrides `get_params` or `make_params`, and nothing else that a call reaches.
OWN_PARAMETERS = Rule(lambda transform, tracer: tracer.call_with_own_parameters(), Api.V2, False, False, {})
KnownRules = dict[int, tuple[Transform, Rule | None]]  # a cache of `rule_of`, by the transform's id
RULES: dict[type, Rule] = {}
_CONTAINERS = tuple(
    getattr(api, name)
    for api in (v1, v2)
    for name in ("Compose", "RandomApply", "RandomChoice", "RandomOrder")
)
NAMED_RULES: dict[tuple[str, str], Rule] = {}  # by the module and the name of a class or a function


def translates(
    *classes: type, needs_picture: bool = True, opens_sample: bool = True, **expects: Check
) -> Callable[[Translator], Translator]:
    """Returns a decorator that registers a translator for these classes.

    It also serves subclasses of torchvision's that override nothing which a call reaches. Any other keyword
    is the name of an attribute, with a predicate for the values that the translator can handle. A transform
    that fails one, most likely after an edit, falls back to torchvision.
    """

    def register(translate: Translator) -> Translator:
        for cls in classes:
            checks = acts_on(torch.Tensor, PIL.Image.Image) | expects
            if not issubclass(cls, v2.Transform):
                del checks["_transformed_types"]
            RULES[cls] = Rule(
                translate, Api.V1 if is_v1(cls) else Api.V2, needs_picture, opens_sample, checks
            )
        return translate

    return register


def acts_on(*kinds: object) -> dict[str, Any]:
    """Returns a keyword for `translates`, which requires a v2 class's `_transformed_types` to be `kinds`."""
    return {"_transformed_types": functools.partial(operator.eq, kinds)}


def translates_named(*names: str, needs_picture: bool = True) -> Callable[[Translator], Translator]:
    """Returns a decorator that registers a translator for classes or functions, by their dotted names.

    It is for libraries that we never import, such as timm. Their transforms have v1's semantics.
    """

    def register(translate: Translator) -> Translator:
        for module, _, name in (each.rpartition(".") for each in names):
            NAMED_RULES[module, name] = Rule(translate, Api.V1, needs_picture, True, {})
        return translate

    return register


def rule_of(transform: Transform) -> Rule | None:
    """Returns a transform's translation rule, or None if it has none, is patched or has an odd attribute.

    This is the one place that decides whether a transform is translated.
    """
    cls = translated = type(transform)
    if (rule := RULES.get(cls)) is None:
        if (rule := registered_rule(transform)) is None:
            return None
        translated = translated_class(cls)
    if patch_of(transform, translated):
        return None
    if translated is not cls and overrides_parameters(cls, translated):
        return OWN_PARAMETERS
    return None if odd_attribute(transform, rule) else rule


def translated_class(cls: type) -> type:
    """Returns the nearest torchvision class in the MRO that has a translator, or else `cls` itself."""
    for base in cls.__mro__:
        if base in RULES or (base.__module__, base.__qualname__) in NAMED_RULES:
            return base if base.__module__.startswith("torchvision.") else cls
    return cls


def registered_rule(transform: Transform) -> Rule | None:
    """Returns the rule that is registered for the transform's class or base, without checking for patches."""
    known: Any = transform
    if type(transform) is not types.FunctionType:
        known = type(transform)
        if rule := RULES.get(translated_class(known)):
            return rule
    module, name = key = known.__module__, known.__qualname__
    if (rule := NAMED_RULES.get(key)) is None:
        return None
    is_that = releases.is_checked(module) and getattr(sys.modules[module], name, None) is known
    return rule if is_that else None


def odd_attribute(transform: Transform, rule: Rule) -> str | None:
    """Returns the name of the first attribute whose value the translator cannot handle, or None."""
    for name, check in rule.expects.items():
        if not check(getattr(transform, name, None)):
            return name
    return None


def identity_of(transform: Transform) -> Any:
    """Returns the transform's class, or the transform itself if it is a function."""
    return transform if type(transform) is types.FunctionType else type(transform)


def is_of_unchecked_release(transform: Transform) -> bool:
    """Returns whether we translate this transform, but not in the installed release of its library."""
    known = identity_of(transform)
    return (known.__module__, known.__qualname__) in NAMED_RULES and not releases.is_checked(known.__module__)


def members(transform: Transform) -> Iterable[Transform]:
    """Returns the child transforms of a known container, such as Compose, and nothing for any other."""
    if rule := RULES.get(type(transform)):
        if rule.needs_picture:
            return ()
        return transform if type(transform) is torch.nn.Sequential else getattr(transform, "transforms", ())
    return (
        getattr(transform, "transforms", ())
        if isinstance(transform, _CONTAINERS) and rule_of(transform)
        else ()
    )


def walk(transforms: Iterable[Transform]) -> Iterator[Transform]:
    """Yields each transform, followed by all that it contains, depth first."""
    for transform in transforms:
        yield transform
        yield from walk(members(transform))


def is_transparent(transforms: Iterable[Transform]) -> bool:
    """Returns whether all the transforms and their children are stock, translated and not in place."""
    return all(type(t) in RULES and rule_of(t) and not vars(t).get("inplace") for t in walk(transforms))


def is_v1(cls: type) -> bool:
    """Returns whether the class takes one image: it is v1's, timm's or open_clip's, or derives from one."""
    modules = (base.__module__ for base in cls.__mro__)
    return not issubclass(cls, v2.Transform) and any(
        module in releases.CHECKED or (module.startswith("torchvision.transforms.") and ".v2." not in module)
        for module in modules
    )
