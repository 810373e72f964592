"""What a run of steps does to a frame's form, and to which samples."""

from collections.abc import Iterable, Iterator

from .._base.errors import NotStaged
from .columns import both, is_known, where
from .steps import (
    Brightness,
    Channels,
    Convert,
    Crop,
    Form,
    Gray,
    Hue,
    Invert,
    Lift,
    Normalize,
    Pad,
    PilWarp,
    Posterize,
    Resize,
    Saturation,
    Solarize,
    Step,
    Switch,
    Warp,
)

_POINTWISE = frozenset(
    {Convert, Normalize, Channels, Gray, Brightness, Saturation, Hue, Solarize, Lift, Invert, Posterize}
)
_RESHAPING = frozenset({Crop, Pad, Warp, PilWarp, Resize, Convert, Channels, Gray, Switch})


def is_pointwise(step: Step) -> bool:
    """Whether each output pixel depends on the input pixel at its place, and on nothing else."""
    if type(step) is Switch:
        return all(is_pointwise(each) for _, branch in step.branches for each in branch)
    return type(step) in _POINTWISE


def when(flag: bool, *steps: Step) -> tuple[Step, ...]:
    """These steps, for the samples whose flag is true."""
    if is_known(flag):
        return steps if flag else ()
    return (Switch(((flag, steps),)),)


def takes_any(steps: Iterable[Step], ignored: tuple[type, ...] = ()) -> bool:
    """Which samples go through any of these steps, other than those of the ignored kinds."""
    flag = False
    for step in steps:
        if type(step) is Switch:
            for own, branch in step.branches:
                flag = flag | both(own, takes_any(branch, ignored))
        elif type(step) not in ignored:
            return True
    return flag


def form_after(form: Form, steps: Iterable[Step]) -> Form:
    for step in steps:
        if type(step) not in _RESHAPING:
            continue
        channels, height, width, dtype = form
        if type(step) is Resize:
            height, width = step.window.height, step.window.width
        elif type(step) is Crop or type(step) is Pad or type(step) is Warp or type(step) is PilWarp:
            height, width = step.height, step.width
        elif type(step) is Convert:
            dtype = step.dtype
        elif type(step) is Switch:
            height, width = _size_after_switch(form, step)
        else:
            channels = len(step.order) if type(step) is Channels else 1
        form = tuple.__new__(Form, (channels, height, width, dtype))  # twice as fast as Form(...)
    return form


def with_forms(steps: Iterable[Step], form: Form) -> Iterator[tuple[Step, Form]]:
    """Each step, those in branches too, and the form that it takes."""
    for step in steps:
        if type(step) is Switch:
            for _, branch in step.branches:
                yield from with_forms(branch, form)
        else:
            yield step, form
        form = form_after(form, (step,))


def _size_after_switch(form: Form, switch: Switch) -> tuple[int, int]:
    height, width = form.height, form.width
    for flag, branch in switch.branches:
        after = form_after(form, branch)
        if (after.channels, after.dtype) != (form.channels, form.dtype):
            raise NotStaged("it changes the channels or the dtype of some samples only")
        height = height if after.height is form.height else where(flag, after.height, height)
        width = width if after.width is form.width else where(flag, after.width, width)
    return height, width
