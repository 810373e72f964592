"""Hooks that send a stock transform to its translator when lazy code calls it."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torchvision.transforms import v2

from .._base import availability
from .._base.containers import leaves_of
from .._base.errors import Declined, NotPlannable
from .._random.rng import Rng
from .._random.samplers import Sampler
from .._registry import registry, releases
from .._rules.torchvision import iou_crop
from . import hooks
from .exchange import LAZY_TYPES
from .hooks import Function, hook
from .session import current_session, outside_sessions

if availability.UNAVAILABLE_REASON is None:
    from .._random import bulk

_found: set[object] = set()  # the numbers of registered classes, and the libraries' modules, seen so far


def _translated(original: Function) -> Function:
    """Returns the replacement for a stock class's `forward` or `__call__`."""

    def call(transform: Any, *inputs: Any, **keywords: Any) -> Any:
        session: Any = current_session()
        if inputs and not keywords and (session.adopts or holds_lazy_image(inputs)):
            rule = registry.rule_of(transform)
            if rule is not None and rule is not registry.OWN_PARAMETERS:
                return outside_sessions(session.apply, transform, inputs, session)
        return original(transform, *inputs, **keywords)

    return call


def holds_lazy_image(inputs: Sequence[object]) -> bool:
    """Returns whether any of a call's arguments is a lazy image, or holds one."""
    return isinstance(inputs[0], LAZY_TYPES) or any(isinstance(x, LAZY_TYPES) for x in leaves_of(inputs))


def _hook_class(cls: type) -> None:
    for name in ("forward", "__call__"):
        owner = next((base for base in cls.__mro__ if name in vars(base)), None)
        if owner is not None and owner.__module__.partition(".")[0] not in ("torch", "dalivision"):
            hook(owner, name)(_translated)


def _hook_new_classes() -> None:
    """Hooks the registered classes, and those of timm and open_clip once the user has imported them."""
    if len(registry.RULES) not in _found:
        _found.add(len(registry.RULES))
        for cls in list(registry.RULES):
            _hook_class(cls)
    for module in releases.CHECKED.keys() - _found:
        if module in sys.modules:
            _found.add(module)
            for name in (name for home, name in registry.NAMED_RULES if home == module):
                if isinstance(cls := getattr(sys.modules[module], name, None), type):
                    _hook_class(cls)


hooks.finders.append(_hook_new_classes)


@hook(v2.RandomIoUCrop, "make_params")
def _compiled_search(original: Function) -> Function:
    """A subclass with a `forward` of its own has no translator, but still gets the compiled search."""

    def make_params(transform: Any, flat_inputs: list[Any]) -> dict[str, Any]:
        def draw(sampler: Sampler, *arguments: float) -> Sequence[int]:
            return bulk.draw_alone(sampler, arguments, Rng().generator or torch.default_generator)

        try:
            return iou_crop.compiled_params(transform, flat_inputs, v2.query_size(flat_inputs), draw)
        except (Declined, NotPlannable):
            return original(transform, flat_inputs)

    return make_params
