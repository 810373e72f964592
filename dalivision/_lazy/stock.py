"""Hooks that send a stock transform to its translator when lazy code calls it."""

import functools
import sys
import types
from collections.abc import Sequence
from typing import Any

import torch
from torchvision.transforms import v2

from .._base import availability
from .._base.containers import leaves_of
from .._base.errors import Declined, NotPlannable
from .._ir.columns import require
from .._random.rng import Rng
from .._random.samplers import Sampler
from .._registry import registry, releases
from .._registry.patches import patch_of
from .._rules.torchvision import iou_crop
from . import hooks
from .exchange import LAZY_TYPES
from .hooks import Function, hook, unhooked
from .pil import LazyPil
from .session import current_session, outside_sessions
from .stacks import is_stack

if availability.UNAVAILABLE_REASON is None:
    from .._random import bulk

_found: set[object] = set()  # the numbers of registered classes, and the libraries' modules, seen so far


def _translated(name: str, original: Function) -> Function:
    """Returns a `forward` or `__call__` that records a stock transform on lazy images, or runs `original`."""

    def call(transform: Any, *inputs: Any, **keywords: Any) -> Any:
        session: Any = current_session()
        if inputs and not keywords and session.is_open and _suits_translators(inputs, session.adopts):
            rule = registry.rule_of(transform)
            # A caller may have picked a base class's method by hand.
            is_usual = rule is not None and unhooked(getattr(type(transform), name, None)) is original
            if is_usual and rule is not registry.OWN_PARAMETERS:
                return outside_sessions(session.apply, transform, inputs, session)
        return original(transform, *inputs, **keywords)

    return call


def _suits_translators(inputs: Sequence[object], adopts: bool) -> bool:
    """Returns whether the inputs hold a lazy image (not needed if `adopts`) and no lazy stack.

    A stack is several pictures. It stays lazy through the functionals that torchvision's own code calls.
    """
    if len(inputs) == 1 and isinstance(inputs[0], LAZY_TYPES):
        return isinstance(inputs[0], LazyPil) or not is_stack(inputs[0])
    images = [leaf for leaf in leaves_of(inputs) if isinstance(leaf, LAZY_TYPES)]
    return (adopts or bool(images)) and not any(map(is_stack, images))


def holds_lazy_image(inputs: Sequence[object]) -> bool:
    """Returns whether any of a call's arguments is a lazy image, or holds one."""
    if isinstance(inputs[0], LAZY_TYPES):
        return True
    return any(isinstance(leaf, LAZY_TYPES) for leaf in leaves_of(inputs, deep=True))


def _hook_class(cls: type) -> None:
    """Hooks the `forward` and `__call__` that a stock class has or inherits, other than torch's."""
    for name in ("forward", "__call__"):
        owner = next((base for base in cls.__mro__ if name in vars(base)), None)
        if owner is not None and owner.__module__.partition(".")[0] not in ("torch", "dalivision"):
            hook(owner, name)(functools.partial(_translated, name))


def _hook_new_classes() -> None:
    """Hooks the registered classes, and those of timm and open_clip once the user has imported them."""
    if (count := len(registry.RULES)) not in _found:
        for cls in list(registry.RULES):
            _hook_class(cls)
        _found.add(count)
    for module in releases.CHECKED:
        if module not in _found and module in sys.modules:
            for name in (name for home, name in registry.NAMED_RULES if home == module):
                if isinstance(named := getattr(sys.modules[module], name, None), type):
                    _hook_class(named)
            _found.add(module)


hooks.finders.append(_hook_new_classes)


@hook(v2.RandomIoUCrop, "make_params")
def _compiled_search(original: Function) -> Function:
    """Returns a `RandomIoUCrop.make_params` that searches in compiled code, or else calls `original`."""

    def make_params(transform: Any, flat_inputs: list[Any]) -> dict[str, Any]:
        def draw(sampler: Sampler, *arguments: float) -> Sequence[int]:
            return bulk.draw_alone(sampler, arguments, Rng().generator or torch.default_generator)

        try:
            require(not patch_of(original, types.FunctionType), "a function that it calls is patched")
            return iou_crop.compiled_params(transform, flat_inputs, v2.query_size(flat_inputs), draw)
        except (Declined, NotPlannable):
            return original(transform, flat_inputs)

    return make_params
