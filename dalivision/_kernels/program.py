"""Steps as programs for the interpreter."""

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import PIL
import torch

from .. import _steps as steps
from .._steps import Crop, Dialect, Form, Step, form_after
from . import blends, blur, convert, filters, hue, layout, mix, resize, tones, warp
from .interpreter import ANYTHING, CROP, PLANES, ROWS

_PIXELS = {torch.uint8: np.uint8, torch.float32: np.float32}
_PILLOW = tuple(int(part) for part in PIL.__version__.split(".")[:2])


class Instruction(NamedTuple):
    kernel: int
    args: Sequence[float]
    result: Form
    reads: int = PLANES


def encode(fused: Sequence[Step], form: Form) -> bytes:
    """The program for steps on frames of `form`. It refers to the steps' tensors by address."""
    instructions = list(_lower_all(fused, form))
    if not instructions or instructions[-1].kernel == CROP:
        instructions.append(Instruction(layout.gather(_PIXELS[form.dtype]), (), form_after(form, fused), ANYTHING))
    words = array("d")
    # Frames that a kernel has written are planar, and only a crop can spoil that.
    may_be_strided = True
    for kernel, args, result, reads in instructions:
        gather = layout.gather(_PIXELS[form.dtype]) if may_be_strided else 0
        words.extend((kernel, len(args), reads, gather, *result[:3], result.dtype.itemsize, *args))
        form, may_be_strided = result, kernel == CROP
    return words.tobytes()


def _lower_all(fused: Sequence[Step], form: Form) -> Iterator[Instruction]:
    for step in fused:
        result = form_after(form, (step,))
        if type(step) is steps.Resize:
            yield from _resize(step, form, result)
        elif type(step) is steps.Mix:
            yield from _mix(step, form)
        elif type(step) is steps.Convert:
            yield _convert(step, form)
        elif type(step) is steps.Normalize:
            yield _convert(steps.Convert(form.dtype, normalize=step), form)
        else:
            yield Instruction(*_kernel_and_args(step, form), result)
        form = result


def _kernel_and_args(step: Step, form: Form) -> tuple[int, Sequence[float]]:
    pixel = _PIXELS[form.dtype]
    match step:
        case Crop(top, left):
            return CROP, (top, left)
        case steps.Pad(top, left, _, _, mode, fill):
            return layout.pad(pixel), (top, left, layout.PADDING_MODES.index(mode), *fill)
        case steps.Flip():
            return layout.flip(pixel), step
        case steps.Channels(order):
            return layout.pick_channels(pixel), order
        case steps.Erase(window, values):
            return layout.erase(pixel), (*window, values.data_ptr(), *values.shape[1:])
        case steps.Warp(_, _, matrix, bilinear, fill):
            flags = (len(matrix) == 8, fill is not None)
            return warp.warp(pixel, bilinear), (*(*matrix, 0, 0)[:8], *flags, *(fill or [0] * form.channels))
        case steps.Gray(dialect):
            return blends.gray(pixel, dialect), ()
        case steps.Brightness():
            return blends.brightness(pixel), step
        case steps.Contrast(factor, dialect):
            return blends.contrast(pixel, dialect), (factor,)
        case steps.Saturation(factor, dialect):
            return blends.saturation(pixel, dialect), (factor,)
        case steps.Sharpness(factor, dialect):
            return blends.sharpness(pixel, dialect), (factor,)
        case steps.Hue(turn, dialect):
            return hue.pil_hue() if dialect is Dialect.PIL else hue.hue(pixel, dialect), (turn,)
        case steps.Solarize():
            return tones.solarize(pixel), step
        case steps.Invert():
            return tones.solarize(pixel), (0 if pixel is np.uint8 else -math.inf,)
        case steps.Posterize():
            return tones.posterize(pixel), step
        case steps.Autocontrast(dialect):
            return tones.autocontrast(pixel, dialect), ()
        case steps.Equalize():
            return tones.equalize(), ()
        case steps.Blur():
            return blur.blur(pixel), step
    raise NotImplementedError(f"no kernel for {step}")


def _convert(step: steps.Convert, form: Form) -> Instruction:
    divides, normalize = step.divisor != 1, step.normalize
    names = (str(dtype).removeprefix("torch.") for dtype in (form.dtype, step.dtype))
    kernel = convert.convert(*names, divides, normalize is not None)
    statistics = () if normalize is None else normalize.mean + normalize.std
    return Instruction(kernel, (step.divisor if divides else step.factor, *statistics), form_after(form, (step,)))


def _resize(step: steps.Resize, form: Form, result: Form) -> Iterator[Instruction]:
    pixel, window = _PIXELS[form.dtype], step.window
    geometry = (step.height, step.width, window.top, window.left, step.flip.vertical, step.flip.horizontal)
    if step.filter not in filters.FILTERS:
        rule = resize.NEAREST_RULES.index("pil" if step.dialect is Dialect.PIL else step.filter)
        yield Instruction(resize.nearest(pixel), (*geometry, rule, False), result, ANYTHING)
        return
    args = (*geometry, filters.FILTERS.index(step.filter), step.antialias)
    if step.dialect is Dialect.V1 and pixel is np.uint8:
        yield _convert(steps.Convert(torch.float32), form)
        yield Instruction(resize.resample(np.float32, 1), args, result._replace(dtype=torch.float32), ROWS)
        yield Instruction(convert.round_to_bytes(), (), result)
        return
    kernel = resize.resample(pixel, 2 if step.dialect is Dialect.PIL else 1)
    if step.dialect is Dialect.PIL and _pillow_resizes_height_first(form, step):
        first = (step.height, form.width, window.top, 0, False, False, *args[6:])
        yield Instruction(kernel, first, form._replace(height=window.height), ROWS)
        args = (window.height, step.width, 0, *args[3:])
    yield Instruction(kernel, args, result, ROWS)


def _pillow_resizes_height_first(form: Form, step: steps.Resize) -> bool:
    if step.height >= form.height:
        return False
    if _PILLOW >= (13, 0):
        return form.height - step.height > 2 * (form.width - step.width)
    return _PILLOW >= (12, 2) and form.height > 100 * form.width


def _mix(step: steps.Mix, form: Form) -> Iterator[Instruction]:
    frames, terms = step.weights.shape
    for term, branch in enumerate(((), *step.branches)):
        yield from _lower_all([each for each in branch if type(each) is not steps.Copy], form)
        yield Instruction(mix.mix(_PIXELS[form.dtype]), (term, terms, step.weights.data_ptr(), frames), form)
