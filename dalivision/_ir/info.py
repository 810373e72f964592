"""The `info` dict of PIL results.

Steps keep it, as most of Pillow does. An op that drops or changes it adds one of the `Copy` steps below.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import PIL.Image
import PIL.ImageOps

from .columns import is_known
from .picture import PIL_IMAGE, Picture
from .steps import Copy, Step, Switch

Info = dict[Any, Any]


def copy_info(info: Info) -> Info:
    """Returns a copy that shares no list with `info`, as Pillow's own copies do."""
    if list not in map(type, info.values()):
        return info.copy()
    return {key: value.copy() if type(value) is list else value for key, value in info.items()}


def info_of(picture: Picture, source: object = None, registers: Sequence[float] = ()) -> Info:
    """Returns the `info` of a picture's PIL result, as a new dict.

    For a sample of a plan, pass its `source` and its row of the table's `registers`.
    """
    if source is None:
        source = picture.first_source
    steps, segment = picture.steps, picture.source
    while type(segment) is Picture:
        steps, segment = (*segment.steps, *steps), segment.source
    return copy_info(info_after(steps, getattr(source, "info", {}) if picture.keeps_info else {}, registers))


def info_after(steps: Iterable[Step], info: Info, registers: Sequence[float] = ()) -> Info:
    """Returns what `steps` make of a PIL image's `info`. It is the same dict if none of them edits it."""
    for step in steps:
        if type(step) is Copy and step.edit_info:
            info = step.edit_info(info)
        elif type(step) is Switch:
            for flag, branch in step.branches:
                if flag if is_known(flag) else registers[flag.register]:  # type: ignore[attr-defined]
                    info = info_after(branch, info, registers)
    return info


def if_pil(picture: Picture, step: Copy) -> tuple[Step, ...]:
    """Returns this edit of `info` for a PIL image, and no steps for a tensor."""
    return (step,) if picture.kind is PIL_IMAGE else ()


def replace_info(info: Info) -> Copy:
    """Returns a step after which an image has what `info` holds now."""
    return Copy(functools.partial(_replaced, copy_info(info)))


def info_from(operation: Callable[[PIL.Image.Image], PIL.Image.Image], mode: str, info: Info) -> Info:
    """Returns the `info` that `operation` gives to an image with this `info`, by running it on one pixel."""
    pixel = PIL.Image.new(mode, (1, 1))
    pixel.info = info
    return operation(pixel).info


def _replaced(new: Info, old: Info) -> Info:
    return new


def _converted(mode: str, new_mode: str, info: Info) -> Info:
    """Returns `info` with its transparent colour converted to `new_mode`."""
    return info_from(lambda pixel: pixel.convert(new_mode), mode, info) if "transparency" in info else info


def _expanded(info: Info) -> Info:
    """Returns the `info` after `ImageOps.expand`: newer releases of Pillow keep the transparent colour."""
    return info_from(PIL.ImageOps.expand, "RGB", info) if "transparency" in info else {}


DROP_INFO, EXPAND_INFO = replace_info({}), Copy(_expanded)
INFO_TO_GRAY = Copy(functools.partial(_converted, "RGB", "L"))
INFO_TO_RGB = Copy(functools.partial(_converted, "L", "RGB"))
