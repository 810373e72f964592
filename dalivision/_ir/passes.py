"""Pure passes over steps. None of them changes a bit of the result."""

from collections.abc import Sequence

import torch

from .columns import both, is_known, where
from .steps import (
    Calculate,
    Convert,
    Copy,
    Crop,
    Flip,
    Form,
    Normalize,
    Pad,
    Resize,
    Step,
    Switch,
    form_after,
)


def fuse(steps: Sequence[Step], start: Form, *, into_resize: bool) -> list[Step]:
    """Moves crops and flips as early as they can go, and merges what then stands side by side.

    `into_resize` is for a backend whose resize gives the same bits for a window as for the whole.
    """
    fused: list[Step] = []
    for step in steps:
        if type(step) is Switch:
            step = _simplified(step, fused, start, into_resize)
        if type(step) is Crop:
            _hoist_crop(fused, step, start, into_resize)
        elif type(step) is Flip:
            _hoist_flip(fused, step, into_resize)
        elif type(step) is Normalize:
            _fold_normalize(fused, step)
        elif type(step) is Calculate:
            _fold_calculation(fused, step, start)
        elif type(step) is not Copy:
            fused.append(step)
    return _with_cropped_resizes(fused, start) if into_resize and Pad in map(type, fused) else fused


def split_leading_crop(fused: Sequence[Step], start: Form) -> tuple[Crop, Sequence[Step]]:
    """Returns the window of the source that fused steps read, and the steps to run on that window."""
    if fused and type(fused[0]) is Crop:
        return fused[0], fused[1:]
    return Crop(0, 0, start.height, start.width), fused


def leading_window(steps: tuple[Step, ...], start: Form) -> tuple[Crop, tuple[Step, ...]]:
    """Returns the window that the leading crops of unfused steps select, and the remaining steps."""
    window = Crop(0, 0, start.height, start.width)
    while steps and type(first := steps[0]) is Crop:
        window, steps = _nested(first, window), steps[1:]
    return window, steps


def is_divisible(steps: Sequence[Step]) -> bool:
    """Returns whether the result can be computed in bands: whether a crop after the steps saves work."""
    kept = [step for step in steps if not step.is_pointwise]
    return all(step.passes_crops or (step.absorbs_crops and step is kept[-1]) for step in kept)


def _simplified(switch: Switch, before: list[Step], start: Form, into_resize: bool) -> Step:
    """Fuses each branch. A lone optional flip or Normalize becomes one step with per-sample arguments."""
    form = form_after(start, before)
    fused = [(flag, tuple(fuse(steps, form, into_resize=into_resize))) for flag, steps in switch.branches]
    branches = tuple((flag, steps) for flag, steps in fused if steps)
    if len(branches) == 1 and len(branches[0][1]) == 1:
        ((flag, (step,)),) = branches
        if type(step) is Flip:
            return Flip(both(flag, step.horizontal), both(flag, step.vertical))
        if type(step) is Normalize and _takes_normalize(before):
            mean, std = (
                [where(flag, x, idle) for x in xs] for xs, idle in ((step.mean, 0.0), (step.std, 1.0))
            )
            return Normalize(tuple(mean), tuple(std))
    return Switch(branches) if branches else Copy()


def _hoist_crop(steps: list[Step], crop: Crop, start: Form, into_resize: bool) -> None:
    """Inserts a crop as early in `steps` as it can go, merging it into a crop, pad or resize there."""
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
            top, left = before.top + crop.top, before.left + crop.left
            steps[at - 1] = Pad(top, left, crop.height, crop.width, before.mode, before.fill)
            return
        elif type(before) is Resize and into_resize:
            crop = _mirrored(crop, before.flip, before.window.height, before.window.width)
            steps[at - 1] = _with(before, _nested(crop, before.window), before.flip)
            return
        elif not before.is_pointwise:
            break
        at -= 1
    steps.insert(at, crop)


def _with_cropped_resizes(fused: Sequence[Step], start: Form) -> list[Step]:
    """Returns the steps with each resize narrowed to the part that a later constant `Pad` keeps."""
    steps: list[Step] = []
    for step in fused:
        if type(step) is Pad and step.mode == "constant" and Resize in map(type, steps):
            _, height, width, _ = form_after(start, steps)
            if all(map(is_known, (height, width, step.top, step.left, step.height, step.width))):
                top, left = max(step.top, 0), max(step.left, 0)
                inside = Crop(
                    top,
                    left,
                    min(step.top + step.height, height) - top,
                    min(step.left + step.width, width) - left,
                )
                if min(inside.height, inside.width) > 0:
                    _hoist_crop(steps, inside, start, into_resize=True)
                    step = Pad(
                        step.top - top, step.left - left, step.height, step.width, step.mode, step.fill
                    )
                    if (inside.height, inside.width) == (step.height, step.width):
                        continue
        steps.append(step)
    return steps


def _hoist_flip(steps: list[Step], flip: Flip, into_resize: bool) -> None:
    """Inserts a flip before the trailing pointwise steps, merging it into a flip or resize there."""
    at = len(steps)
    while at and steps[at - 1].is_pointwise:
        at -= 1
    before = steps[at - 1] if at else None
    if type(before) is Flip:
        steps[at - 1] = _combined(before, flip)
    elif type(before) is Resize and into_resize:
        steps[at - 1] = _with(before, before.window, _combined(before.flip, flip))
    elif type(before) is Pad and into_resize and at > 1 and type(resize := steps[at - 2]) is Resize:
        window = Crop(before.top, before.left, before.height, before.width)
        window = _mirrored(window, flip, resize.window.height, resize.window.width)
        steps[at - 2] = _with(resize, resize.window, _combined(resize.flip, flip))
        steps[at - 1] = Pad(window.top, window.left, window.height, window.width, before.mode, before.fill)
    else:
        steps.insert(at, flip)


def _takes_normalize(steps: list[Step]) -> bool:
    """Returns whether the last step is a dtype conversion into which a Normalize can be fused."""
    return bool(steps) and type(last := steps[-1]) is Convert and last.normalize is None


def _fold_normalize(steps: list[Step], normalize: Normalize) -> None:
    """Appends a Normalize, fusing it into a dtype conversion just before it."""
    if _takes_normalize(steps) and type(last := steps[-1]) is Convert:
        steps[-1] = Convert(last.dtype, last.factor, last.divisor, normalize)
    else:
        steps.append(normalize)


def _fold_calculation(steps: list[Step], step: Calculate, start: Form) -> None:
    """Appends `step`, merging it with a cast from uint8 or with compatible arithmetic just before it."""
    last = steps[-1] if steps else None
    if type(last) is Calculate and max(last.operations) < min(step.operations):
        steps[-1] = Calculate(last.operations | step.operations)
    elif last == Convert(torch.float32) and form_after(start, steps[:-1]).dtype is torch.uint8:
        steps[-1] = step
    else:
        steps.append(step)


def _with(resize: Resize, window: Crop, flip: Flip) -> Resize:
    """Returns a copy of a resize with this output window and flip."""
    height, width, box = resize.height, resize.width, resize.box
    return Resize(height, width, resize.filter, resize.antialias, resize.arithmetic, window, flip, box)


def _nested(inner: Crop, outer: Crop) -> Crop:
    """Returns the one crop that equals `outer` followed by `inner`."""
    return Crop(outer.top + inner.top, outer.left + inner.left, inner.height, inner.width)


def _mirrored(crop: Crop, flip: Flip, height: int, width: int) -> Crop:
    """Returns the crop that selects before a flip what `crop` selects after it."""
    top = where(flip.vertical, height - crop.top - crop.height, crop.top)
    left = where(flip.horizontal, width - crop.left - crop.width, crop.left)
    return Crop(top, left, crop.height, crop.width)


def _combined(first: Flip, second: Flip) -> Flip:
    """Returns the one flip that equals two flips in a row."""
    return Flip(first.horizontal != second.horizontal, first.vertical != second.vertical)
