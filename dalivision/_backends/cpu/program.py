"""Steps as programs for the interpreter."""

import functools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._ir import steps
from ..._ir.columns import Table, both, is_known, where
from ..._ir.forms import form_after
from ..._ir.passes import fuse
from ..._ir.steps import Form, Step
from .native.instructions import CROP, WORDS, Instruction
from .native.kernels import blends, blur, box_blur, convert, hue, layout, mix, pil_warp, resize, tones, warp

_WITH_TENSORS = frozenset({steps.Erase, steps.Mix, steps.Displace})


def program_for(gathered: tuple[Step, ...], form: Form) -> bytes:
    """The program for steps on frames of `form`. It refers to the steps' tensors by address."""
    if not _WITH_TENSORS.isdisjoint(map(type, gathered)):  # those are not worth keeping
        return _program(gathered, form)
    return _recent_program(gathered, form)


def _program(gathered: tuple[Step, ...], form: Form) -> bytes:
    program = array("d")
    for is_active, words in _assemble(fuse(gathered, form, into_resize=True), form):
        if is_active:
            program.extend(words)
    return program.tobytes()


# Recipes whose draws have few outcomes, as for small images or evaluation, are mostly encoded once.
_recent_program = functools.lru_cache(maxsize=1024)(_program)


class Template:
    """The programs of a whole batch: every instruction that any sample may need, with gaps for columns."""

    def __init__(self, fused: Sequence[Step], form: Form) -> None:
        self._steps = fused  # the words refer to their tensors by address
        self._flags, instructions = zip(*_assemble(fused, form), strict=True)
        self._lengths = np.array([len(words) for words in instructions])
        words = [word for words in instructions for word in words]
        self._known = np.array([word if is_known(word) else 0 for word in words], np.float64)
        self._gaps = np.array([place for place, word in enumerate(words) if not is_known(word)], np.intp)
        self._columns = [word for word in words if not is_known(word)]

    def fill(self, table: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The samples' programs end to end, the word at which each starts, and each one's length."""
        is_active, drawn = table.matrix(self._flags, np.bool_), table.matrix(self._columns, np.float64)
        lengths = is_active @ self._lengths
        # Frames that share a program also share a resize's tables.
        is_shared = (drawn == drawn[0]).all() and (is_active == is_active[0]).all()
        count = 1 if is_shared else table.count
        words = np.tile(self._known, (count, 1))
        words[:, self._gaps] = drawn[:count]
        starts = np.zeros_like(lengths) if is_shared else lengths.cumsum() - lengths
        return words[is_active[:count].repeat(self._lengths, axis=1)], starts, lengths


def _assemble(fused: Sequence[Step], form: Form) -> Iterator[tuple[bool, tuple[float, ...]]]:
    """Each instruction as words, and whether it runs."""
    # Frames that a kernel has written are planar, and only a crop can spoil that.
    is_unwritten, dtype = True, form.dtype
    for instruction in _encode(fused, form):
        gathers = is_unwritten is not False
        yield (
            instruction.is_active,
            _words(instruction, layout.gather(WORDS[dtype.itemsize]) if gathers else 0),
        )
        is_unwritten = where(instruction.is_active, instruction.kernel == CROP, is_unwritten)
        dtype = instruction.result.dtype
    if is_unwritten is not False:
        (copy,) = layout.encode_copy(steps.Copy(), form_after(form, fused))
        yield is_unwritten, _words(copy, 0)


def _words(instruction: Instruction, gather: int) -> tuple[float, ...]:
    kernel, args, (channels, height, width, dtype), reads, _ = instruction
    if args and type(args[-1]) is tuple:
        args = (*args[:-1], *args[-1])
    return (kernel, len(args), reads, gather, channels, height, width, dtype.itemsize, *args)


def _encode(fused: Sequence[Step], form: Form) -> Iterator[Instruction]:
    for step in fused:
        yield from _ENCODERS[type(step)](step, form)
        form = form_after(form, (step,))


def _encode_mix(step: steps.Mix, form: Form) -> Iterator[Instruction]:
    for term, branch in enumerate(((), *step.branches)):
        yield from _encode([each for each in branch if type(each) is not steps.Copy], form)
        yield mix.encode_term(step, form, term)


def _encode_switch(step: steps.Switch, form: Form) -> Iterator[Instruction]:
    for flag, branch in step.branches:
        for instruction in _encode(branch, form):
            yield instruction._replace(is_active=both(flag, instruction.is_active))


_ENCODERS: dict[type, Callable[[Any, Form], Iterator[Instruction]]] = {
    steps.Autocontrast: tones.encode_autocontrast,
    steps.Blur: blur.encode_blur,
    steps.BoxBlur: box_blur.encode_box_blur,
    steps.Brightness: blends.encode_brightness,
    steps.Channels: layout.encode_channels,
    steps.Contrast: blends.encode_contrast,
    steps.Convert: convert.encode_convert,
    steps.Crop: layout.encode_crop,
    steps.Displace: warp.encode_displace,
    steps.Equalize: tones.encode_equalize,
    steps.Erase: layout.encode_erase,
    steps.Flip: layout.encode_flip,
    steps.Gray: blends.encode_gray,
    steps.Hue: hue.encode_hue,
    steps.Invert: tones.encode_invert,
    steps.Lift: tones.encode_lift,
    steps.Mix: _encode_mix,
    steps.Normalize: convert.encode_normalize,
    steps.Pad: layout.encode_pad,
    steps.PilWarp: pil_warp.encode_pil_warp,
    steps.Posterize: tones.encode_posterize,
    steps.Resize: resize.encode_resize,
    steps.Saturation: blends.encode_saturation,
    steps.Sharpness: blends.encode_sharpness,
    steps.Solarize: tones.encode_solarize,
    steps.Switch: _encode_switch,
    steps.Warp: warp.encode_warp,
}
