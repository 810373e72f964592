"""Steps as operators, and operators as stages, each of which is one run of one graph.

Crop, resize, flip and conversion chain into one graph, in that order. Every other operator is a graph
of its own. So whatever order steps are drawn in, the graphs come from a small, fixed set.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..._ir import steps
from ..._ir.steps import Convert, Crop, Equalize, Flip, Form, Mix, Step, form_after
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
_ORDER_IN_CHAIN = {
    geometry.build_window: 1,
    geometry.build_resize: 2,
    geometry.build_mirror: 3,
    geometry.build_flip: 3,
    convert.build_finish: 4,
}


def stages_of(fused: Sequence[Step], form: Form) -> list[Stage]:
    stages: list[Stage] = []
    for item in _operators_of(fused, form):
        if not isinstance(item, Operator):
            stages.append(item)
        elif stages and isinstance(last := stages[-1], tuple) and 0 < _order(last[-1]) < _order(item):
            stages[-1] = (*last, item)
        else:
            stages.append((item,))
    return stages


def has_operator(step: Step) -> bool:
    return type(step) in _OPERATORS or isinstance(
        step, steps.Copy | steps.Normalize | Mix | Equalize | steps.Switch
    )


def is_chained(stage: Stage) -> bool:
    """Returns whether it is a crop, resize, flip or conversion, which can share the decoder's graph."""
    return isinstance(stage, tuple) and _order(stage[0]) > 0


def _order(operator: Operator) -> int:
    return _ORDER_IN_CHAIN.get(operator.build, 0)


def _operators_of(fused: Sequence[Step], form: Form) -> Iterator[Operator | Mix | Equalize]:
    """Yields the steps' operators. Mix and Equalize, which have none, are yielded unchanged."""
    rest = list(fused)
    while rest:
        taken, operator = _finish(rest, form) or (1, None)
        step = rest[0]
        if operator is not None:
            yield operator
        elif isinstance(step, Mix | Equalize):
            yield step
        elif type(step) is steps.Normalize:
            yield convert.convert(Convert(form.dtype, normalize=step), form)
        else:
            yield _OPERATORS[type(step)](step, form)
        form, rest = form_after(form, rest[:taken]), rest[taken:]


def _finish(rest: list[Step], form: Form) -> tuple[int, Operator] | None:
    """Fuses a leading crop, mirroring and conversion. Returns their count and the operator, or None."""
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
