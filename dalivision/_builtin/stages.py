"""Steps as stages, each of which is one run of one graph.

Crop, resize, flip and conversion chain into one graph, in that order. Every other operator is a graph
of its own. So whatever order steps are drawn in, the graphs come from a small, fixed set.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .. import _steps as steps
from .._steps import Convert, Crop, Flip, Form, Mix, Step, form_after
from . import color, convert, geometry
from .graphs import Operator

Stage = list[Operator] | Mix

_OPERATORS: dict[type, Callable[[Any, Form], Operator]] = {
    Crop: geometry.window,
    steps.Pad: geometry.window,
    Flip: geometry.flip,
    steps.Resize: geometry.resize,
    steps.Warp: geometry.warp,
    steps.Erase: geometry.erase,
    Convert: convert.convert,
    steps.Channels: color.channels,
    steps.Gray: color.gray,
    steps.Brightness: color.brightness,
    steps.Contrast: color.contrast,
    steps.Saturation: color.saturation,
    steps.Hue: color.hue,
    steps.Sharpness: color.sharpness,
    steps.Solarize: color.solarize,
    steps.Invert: color.invert,
    steps.Posterize: color.posterize,
    steps.Autocontrast: color.autocontrast,
    steps.Blur: color.blur,
    steps.Jpeg: color.jpeg,
}
_CHAIN = (geometry.build_window, geometry.build_resize, geometry.build_flip, convert.build_finish)


def lower(fused: Sequence[Step], form: Form) -> list[Stage]:
    stages: list[Stage] = []
    for item in _operators(fused, form):
        if isinstance(item, Mix):
            stages.append(item)
        elif stages and isinstance(last := stages[-1], list) and _follows(item, last[-1]):
            last.append(item)
        else:
            stages.append([item])
    return stages


def is_chained(stage: Stage) -> bool:
    return isinstance(stage, list) and stage[0].build in _CHAIN


def _follows(operator: Operator, before: Operator) -> bool:
    return operator.build in _CHAIN and before.build in _CHAIN[: _CHAIN.index(operator.build)]


def _operators(fused: Sequence[Step], form: Form) -> Iterator[Operator | Mix]:
    rest = list(fused)
    while rest:
        taken, operator = _finish(rest, form) or (1, None)
        step = rest[0]
        if operator is not None:
            yield operator
        elif type(step) is Mix:
            yield step
        elif type(step) is steps.Normalize:
            yield convert.convert(Convert(form.dtype, normalize=step), form)
        else:
            yield _OPERATORS[type(step)](step, form)
        form, rest = form_after(form, rest[:taken]), rest[taken:]


def _finish(rest: list[Step], form: Form) -> tuple[int, Operator] | None:
    """One operator for a conversion and the crop and mirroring before it, and how many steps that is."""
    queue = iter(rest)
    crop, mirror, taken, step = None, False, 1, next(queue, None)
    if type(step) is Crop:
        crop, taken, step = step, taken + 1, next(queue, None)
    if type(step) is Flip and not step.vertical:
        mirror, taken, step = step.horizontal, taken + 1, next(queue, None)
    if type(step) is steps.Normalize:
        step = Convert(form.dtype, normalize=step)
    if type(step) is not Convert or not convert.is_one_pass(step, form):
        return None
    return taken, convert.finish(step, form, crop, mirror)
