"""Which function translates which class, and whether it may translate a given transform."""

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
from .patches import original_of, overrides_parameters, patch_of

# It gets the transform and a `Tracer`.
Translator = TypeVar("Translator", bound=Callable[[Any, Any], None])
Check = Callable[[Any], bool]


class Api(Enum):
    """Which of torchvision's two sets of transforms a class is from."""

    V1 = 1
    V2 = 2


class Rule(NamedTuple):
    translate: Callable[[Any, Any], None]
    api: Api
    needs_picture: bool  # if the sample has none that can take steps, torchvision gets the transform
    opens_sample: bool  # which loads its PIL images
    expects: Mapping[str, Check]  # what the translator assumes about the transform's attributes


# For a subclass that overrides `get_params` or `make_params`, and nothing else that a call reaches.
OWN_DRAWS = Rule(lambda transform, tracer: tracer.call_with_own_draws(), Api.V2, False, False, {})
KnownRules = dict[int, tuple[Transform, Rule | None]]  # transforms and their rules, by the former's ids
RULES: dict[type, Rule] = {}
_CONTAINERS = tuple(
    getattr(api, name)
    for api in (v1, v2)
    for name in ("Compose", "RandomApply", "RandomChoice", "RandomOrder")
)
_NAMED_RULES: dict[tuple[str, str], Rule] = {}  # by the module and the name of a class or a function


def translates(
    *classes: type, needs_picture: bool = True, opens_sample: bool = True, **expects: Check
) -> Callable[[Translator], Translator]:
    """Registers a translator for these classes, and for subclasses of torchvision's that only add to them.

    Any other keyword is the name of an attribute, and a check that it has a value which the translator can
    handle. A transform that fails one, most likely after an edit, is left to torchvision.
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
    """For `translates`: a v2 class is expected to transform leaves of just these kinds."""
    return {"_transformed_types": functools.partial(operator.eq, kinds)}


def translates_named(*names: str, needs_picture: bool = True) -> Callable[[Translator], Translator]:
    """The same for the classes and functions of another library, which are like v1's and not imported."""

    def register(translate: Translator) -> Translator:
        for module, _, name in (each.rpartition(".") for each in names):
            _NAMED_RULES[module, name] = Rule(translate, Api.V1, needs_picture, True, {})
        return translate

    return register


def rule_of(transform: Transform) -> Rule | None:
    """The transform's translator, as long as the transform is still the thing that was translated.

    This is the one place that decides whether a transform is native.
    """
    cls = translated = type(transform)
    if (rule := RULES.get(cls)) is None:
        if (rule := registered_rule(transform)) is None:
            return None
        translated = translated_class(cls)
    if patch_of(transform, translated):
        return None
    if translated is not cls and overrides_parameters(cls, translated):
        return OWN_DRAWS
    return None if odd_attribute(transform, rule) else rule


def translated_class(cls: type) -> type:
    """The nearest class of torchvision's that it derives from and that has a translator, or else itself."""
    for base in cls.__mro__:
        if base in RULES or (base.__module__, base.__qualname__) in _NAMED_RULES:
            return base if base.__module__.startswith("torchvision.") else cls
    return cls


def registered_rule(transform: Transform) -> Rule | None:
    """The translator of its class or of a base, whatever has been done to any of them since."""
    known: Any = transform
    if type(transform) is not types.FunctionType:
        known = type(transform)
        if rule := RULES.get(translated_class(known)):
            return rule
    module, name = key = known.__module__, known.__qualname__
    if (rule := _NAMED_RULES.get(key)) is None:
        return None
    is_that = releases.is_checked(module) and original_of(getattr(sys.modules[module], name, None)) is known
    return rule if is_that else None


def odd_attribute(transform: Transform, rule: Rule) -> str | None:
    for name, check in rule.expects.items():
        if not check(getattr(transform, name, None)):
            return name
    return None


def identity_of(transform: Transform) -> Any:
    """Its class, or itself if it is a function."""
    return transform if type(transform) is types.FunctionType else type(transform)


def is_of_unchecked_release(transform: Transform) -> bool:
    known = identity_of(transform)
    return (known.__module__, known.__qualname__) in _NAMED_RULES and not releases.is_checked(
        known.__module__
    )


def members(transform: Transform) -> Iterable[Transform]:
    """What it holds, if it is a container that we know."""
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
    """The transforms, and all that their known containers hold."""
    for transform in transforms:
        yield transform
        yield from walk(members(transform))


def is_transparent(transforms: Iterable[Transform]) -> bool:
    """Whether all are torchvision's and native, and none writes to its input."""
    return all(type(t) in RULES and rule_of(t) and not vars(t).get("inplace") for t in walk(transforms))


def is_v1(cls: type) -> bool:
    """Whether the class takes a lone image: it is v1's, timm's or open_clip's, or derives from one."""
    modules = (base.__module__ for base in cls.__mro__)
    return any(
        module in releases.CHECKED or (module.startswith("torchvision.transforms.") and ".v2." not in module)
        for module in modules
    )
