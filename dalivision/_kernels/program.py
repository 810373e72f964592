"""Steps as programs for the interpreter."""

import functools
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _steps as steps
from .._plan import fuse
from .._steps import Crop, Dialect, Form, Step, form_after
from .._versions import pillow_resizes_height_first
from . import blends, blur, convert, filters, hue, layout, mix, resize, tones, warp
from .interpreter import ANYTHING, CROP, LINES, PLANES, ROWS

_PIXELS = {torch.uint8: np.uint8, torch.float32: np.float32}


class Instruction(NamedTuple):
    kernel: int
    args: Sequence[float]
    result: Form
    reads: int = PLANES


def program_for(gathered: Sequence[Step], form: Form) -> bytes:
    """The program for steps on frames of `form`. It refers to the steps' tensors by address."""
    kinds = tuple(map(type, gathered))
    if steps.Erase in kinds or steps.Mix in kinds:  # their tensors are not worth keeping
        return _program(gathered, form, kinds)
    return _recent_program(tuple(gathered), form, kinds)


def _program(gathered: Sequence[Step], form: Form, kinds: tuple[type, ...]) -> bytes:
    """`kinds` is for the cache, to which steps of two types with the same numbers would be equal."""
    fused = fuse(gathered, form, into_resize=True)
    if not fused or type(fused[-1]) is Crop:
        fused.append(steps.Copy())
    # Frames that a kernel has written are planar, and only a crop can spoil that.
    words, may_be_strided = array("d"), True
    for kernel, args, result, reads in _lower_all(fused, form):
        gather = layout.gather(_PIXELS[form.dtype]) if may_be_strided else 0
        channels, height, width, dtype = result
        words.extend((kernel, len(args), reads, gather, channels, height, width, dtype.itemsize, *args))
        form, may_be_strided = result, kernel == CROP
    return words.tobytes()


# Recipes whose draws have few outcomes, as for small images or evaluation, are mostly planned once.
_recent_program = functools.lru_cache(maxsize=1024)(_program)


def _lower_all(fused: Sequence[Step], form: Form) -> list[Instruction]:
    instructions: list[Instruction] = []
    for step in fused:
        result = form_after(form, (step,))
        if lower := _SEVERAL.get(type(step)):
            instructions += lower(step, form, result)
        else:
            instructions.append(
                Instruction(
                    *_SINGLE[type(step)](step, _PIXELS[form.dtype]),
                    result,
                    LINES if type(step) in (steps.Flip, steps.Pad) else PLANES,
                )
            )
        form = result
    return instructions


def _copy(step: steps.Copy, form: Form, result: Form) -> Iterator[Instruction]:
    yield Instruction(layout.gather(_PIXELS[form.dtype]), (), result, ANYTHING)


def _warp(step: steps.Warp, form: Form, result: Form) -> Iterator[Instruction]:
    flags = (len(step.matrix) == 8, step.fill is not None, _bmm_rounds_once())
    args = (*(*step.matrix, 0, 0)[:8], *flags, *(step.fill or [0] * form.channels))
    yield Instruction(warp.warp(_PIXELS[form.dtype], step.bilinear), args, result)


@functools.cache
def _bmm_rounds_once() -> bool:
    """Whether torchvision's grid comes from fused multiply-adds, which depends on the processor's maker.

    In a large image, the last bit of a coordinate is worth more than the bound on floats.
    """
    root = 1 + 2**-12  # its square is 2**-24 more than a float32 holds
    points = torch.tensor([1, root, 0], dtype=torch.float32, device="cpu").repeat(1, 4096, 1)
    matrix = torch.tensor([[[-1 - 2**-11, root, 0]] * 2], dtype=torch.float32, device="cpu")
    with torch.autocast("cpu", enabled=False):
        return bool(points.bmm(matrix.transpose(1, 2)).any())


def _normalize(step: steps.Normalize, form: Form, result: Form) -> Iterator[Instruction]:
    return _convert(steps.Convert(form.dtype, normalize=step), form, result)


def _convert(step: steps.Convert, form: Form, result: Form) -> Iterator[Instruction]:
    divides, normalize = step.divisor != 1, step.normalize
    kernel = convert.convert(form.dtype, step.dtype, divides, normalize is not None)
    statistics = () if normalize is None else normalize.mean + normalize.std
    yield Instruction(kernel, (step.divisor if divides else step.factor, *statistics), result)


def _resize(step: steps.Resize, form: Form, result: Form) -> Iterator[Instruction]:
    pixel, window = _PIXELS[form.dtype], step.window
    geometry = (step.height, step.width, window.top, window.left, step.flip.vertical, step.flip.horizontal)
    if step.filter not in filters.FILTERS:
        rule = resize.NEAREST_RULES.index("pil" if step.dialect is Dialect.PIL else step.filter)
        yield Instruction(resize.nearest(pixel), (*geometry, rule, False), result, ANYTHING)
        return
    args = (*geometry, filters.FILTERS.index(step.filter), step.antialias)
    if step.dialect is Dialect.V1 and pixel is np.uint8:
        yield from _convert(steps.Convert(torch.float32), form, form._replace(dtype=torch.float32))
        yield Instruction(resize.resample(np.float32, 1), args, result._replace(dtype=torch.float32), ROWS)
        yield Instruction(convert.round_to_bytes(), (), result)
        return
    kernel = resize.resample(pixel, 2 if step.dialect is Dialect.PIL else 1)
    if step.dialect is Dialect.PIL and pillow_resizes_height_first(*form[1:3], *step[:2]):
        first = (step.height, form.width, window.top, 0, False, False, *args[6:])
        yield Instruction(kernel, first, form._replace(height=window.height), ROWS)
        args = (window.height, step.width, 0, *args[3:])
    yield Instruction(kernel, args, result, ROWS)


def _mix(step: steps.Mix, form: Form, result: Form) -> Iterator[Instruction]:
    frames, terms = step.weights.shape
    for term, branch in enumerate(((), *step.branches)):
        yield from _lower_all([each for each in branch if type(each) is not steps.Copy], form)
        yield Instruction(mix.mix(_PIXELS[form.dtype]), (term, terms, step.weights.data_ptr(), frames), form)


_SEVERAL: dict[type, Callable[[Any, Form, Form], Iterator[Instruction]]] = {
    steps.Copy: _copy,
    steps.Warp: _warp,
    steps.Normalize: _normalize,
    steps.Convert: _convert,
    steps.Resize: _resize,
    steps.Mix: _mix,
}
# Steps that are one kernel: from the step and the pixel type, to that kernel and its arguments.
_SINGLE: dict[type, Callable[[Any, Any], tuple[int, Sequence[float]]]] = {
    Crop: lambda step, pixel: (CROP, (step.top, step.left)),
    steps.Pad: lambda step, pixel: (
        layout.pad(pixel),
        (step.top, step.left, layout.PADDING_MODES.index(step.mode), *step.fill),
    ),
    steps.Flip: lambda step, pixel: (layout.flip(pixel), step),
    steps.Channels: lambda step, pixel: (layout.pick_channels(pixel), step.order),
    steps.Erase: lambda step, pixel: (
        layout.erase(pixel),
        (*step.window, step.values.data_ptr(), *step.values.shape[1:]),
    ),
    steps.Gray: lambda step, pixel: (blends.gray(pixel, step.dialect), ()),
    steps.Brightness: lambda step, pixel: (blends.brightness(pixel), step),
    steps.Contrast: lambda step, pixel: (blends.contrast(pixel, step.dialect), (step.factor,)),
    steps.Saturation: lambda step, pixel: (blends.saturation(pixel, step.dialect), (step.factor,)),
    steps.Sharpness: lambda step, pixel: (blends.sharpness(pixel, step.dialect), (step.factor,)),
    steps.Hue: lambda step, pixel: (
        hue.pil_hue() if step.dialect is Dialect.PIL else hue.hue(pixel, step.dialect),
        (step.turn,),
    ),
    steps.Solarize: lambda step, pixel: (tones.solarize(pixel), step),
    steps.Invert: lambda step, pixel: (tones.solarize(pixel), (0 if pixel is np.uint8 else -math.inf,)),
    steps.Posterize: lambda step, pixel: (tones.posterize(pixel), step),
    steps.Autocontrast: lambda step, pixel: (tones.autocontrast(pixel, step.dialect), ()),
    steps.Equalize: lambda step, pixel: (tones.equalize(), ()),
    steps.Blur: lambda step, pixel: (blur.blur(pixel), step),
}
