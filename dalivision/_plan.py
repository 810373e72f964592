"""Pure passes over steps. None of them changes a bit of the result."""

from collections.abc import Sequence

from ._steps import (
    POINTWISE,
    Convert,
    Copy,
    Crop,
    Flip,
    Form,
    Normalize,
    Pad,
    Resize,
    Step,
    form_after,
)


def fuse(steps: Sequence[Step], start: Form, *, into_resize: bool) -> list[Step]:
    """Moves crops and flips as early as they can go, and merges what then stands side by side.

    `into_resize` is for a lowering whose resize gives the same bits for a window as for the whole.
    """
    fused: list[Step] = []
    for step in steps:
        if type(step) is Crop:
            _hoist_crop(fused, step, start, into_resize)
        elif type(step) is Flip:
            _hoist_flip(fused, step, into_resize)
        elif type(step) is Normalize:
            _fold_normalize(fused, step)
        elif type(step) is not Copy:
            fused.append(step)
    return fused


def split_leading_crop(steps: Sequence[Step], start: Form) -> tuple[Crop, Sequence[Step]]:
    """The part of the source that fused steps read, and the steps to run on that part."""
    if steps and type(steps[0]) is Crop:
        return steps[0], steps[1:]
    return Crop(0, 0, start.height, start.width), steps


def is_divisible(steps: Sequence[Step]) -> bool:
    """Whether a crop after these steps saves the work for the rest of the frame."""
    geometry = [type(step) for step in steps if type(step) not in POINTWISE]
    return set(geometry) <= {Crop, Flip, Pad, Resize} and not {Pad, Resize} & set(geometry[:-1])


def _hoist_crop(steps: list[Step], crop: Crop, start: Form, into_resize: bool) -> None:
    at = len(steps)
    while at:
        before = steps[at - 1]
        if type(before) is Flip:
            form = form_after(start, steps[:at])
            crop = _mirrored(crop, before, form.height, form.width)
        elif type(before) is Crop:
            steps[at - 1] = _nested(crop, before)
            return
        elif type(before) is Pad:
            steps[at - 1] = Pad(*_nested(crop, before), before.mode, before.fill)
            return
        elif type(before) is Resize and into_resize:
            crop = _mirrored(crop, before.flip, before.window.height, before.window.width)
            steps[at - 1] = before._replace(window=_nested(crop, before.window))
            return
        elif type(before) not in POINTWISE:
            break
        at -= 1
    steps.insert(at, crop)


def _hoist_flip(steps: list[Step], flip: Flip, into_resize: bool) -> None:
    at = len(steps)
    while at and type(steps[at - 1]) in POINTWISE:
        at -= 1
    before = steps[at - 1] if at else None
    if type(before) is Flip:
        steps[at - 1] = _combined(before, flip)
    elif type(before) is Resize and into_resize:
        steps[at - 1] = Resize(*before[:6], _combined(before.flip, flip))
    else:
        steps.insert(at, flip)


def _fold_normalize(steps: list[Step], normalize: Normalize) -> None:
    before = steps[-1] if steps else None
    if type(before) is Convert and before.normalize is None:
        steps[-1] = Convert(before.dtype, before.factor, before.divisor, normalize)
    else:
        steps.append(normalize)


def _nested(inner: Crop, outer: Crop | Pad) -> Crop:
    return Crop(outer.top + inner.top, outer.left + inner.left, inner.height, inner.width)


def _mirrored(crop: Crop, flip: Flip, height: int, width: int) -> Crop:
    top = height - crop.top - crop.height if flip.vertical else crop.top
    left = width - crop.left - crop.width if flip.horizontal else crop.left
    return Crop(top, left, crop.height, crop.width)


def _combined(first: Flip, second: Flip) -> Flip:
    return Flip(first.horizontal != second.horizontal, first.vertical != second.vertical)
