"""Steps as operators, and operators as stages, each of which is one run of one graph.

Crop, resize, flip and conversion chain into one graph, in that order. Every other operator is a graph
of its own. So whatever order steps are drawn in, the graphs come from a small, fixed set.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..._ir import steps
from ..._ir.forms import form_after
from ..._ir.steps import Convert, Crop, Equalize, Flip, Form, Mix, Step, Switch
from .ops import color, convert, geometry
from .ops.operator import Operator

Chain = tuple[Operator, ...]
Stage = Chain | Mix | Equalize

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
_PLACE_IN_CHAIN = {
    geometry.build_window: 1,
    geometry.build_resize: 2,
    geometry.build_mirror: 3,
    geometry.build_flip: 3,
    convert.build_finish: 4,
}


def stages_of(fused: Sequence[Step], form: Form) -> list[Stage]:
    stages: list[Stage] = []
    for item, _ in operators_of(fused, form):
        assert not isinstance(item, Switch)
        if not isinstance(item, Operator):
            stages.append(item)
        elif stages and isinstance(last := stages[-1], tuple) and 0 < _place(last[-1]) < _place(item):
            stages[-1] = (*last, item)
        else:
            stages.append((item,))
    return stages


def is_chained(stage: Stage) -> bool:
    return isinstance(stage, tuple) and _place(stage[0]) > 0


def _place(operator: Operator) -> int:
    return _PLACE_IN_CHAIN.get(operator.build, 0)


def operators_of(
    fused: Sequence[Step], form: Form
) -> Iterator[tuple[Operator | Mix | Equalize | Switch, Form]]:
    """The operators, and the steps that are none; each with the form that it takes."""
    rest = list(fused)
    while rest:
        taken, operator = _finish(rest, form) or (1, None)
        step = rest[0]
        if operator is not None:
            yield operator, form
        elif isinstance(step, Mix | Equalize | Switch):
            yield step, form
        elif type(step) is steps.Normalize:
            yield convert.convert(Convert(form.dtype, normalize=step), form), form
        else:
            yield _OPERATORS[type(step)](step, form), form
        form, rest = form_after(form, rest[:taken]), rest[taken:]


def _finish(rest: list[Step], form: Form) -> tuple[int, Operator] | None:
    """One operator for a conversion and the crop and mirroring before it, and how many steps that is."""
    queue = iter(rest)
    crop, mirror, taken, step = None, False, 1, next(queue, None)
    if type(step) is Crop:
        crop, taken, step = step, taken + 1, next(queue, None)
    if type(step) is Flip and step.vertical is False:
        mirror, taken, step = step.horizontal, taken + 1, next(queue, None)
    if type(step) is steps.Normalize:
        step = Convert(form.dtype, normalize=step)
    if type(step) is not Convert or not convert.is_one_pass(step, form):
        return None
    return taken, convert.finish(step, form, crop, mirror)
