"""The step that scales a frame."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..._base.versions import pillow_resizes_height_first
from ..columns import where
from .base import PIXELS_OR_LABELS, SIXTEEN_BITS, Arithmetic, Form, Instruction, Kernel, Matrix, Step
from .convert import through_float32
from .layout import NO_FLIP, Crop, Flip

FILTERS = ("bilinear", "bicubic", "lanczos")
NEAREST_RULES = ("nearest", "nearest-exact", "pil")


class Resizing(NamedTuple):
    """The target is a window of the frame at this `height` and `width`, flipped."""

    height: int
    width: int
    top: int
    left: int
    flips_rows: bool
    flips_columns: bool
    filter: int  # an index of FILTERS, or of NEAREST_RULES
    antialias: bool


_EXAMPLE = Resizing(50, 43, 7, 1, False, True, 2, True)
RESAMPLE = Kernel(
    "resample",
    _EXAMPLE,
    variants=[*itertools.product([np.uint8], Arithmetic), (np.float32, Arithmetic.V1)],
    passes=5,
    scratch=4,
)
NEAREST = Kernel("nearest", _EXAMPLE, PIXELS_OR_LABELS, passes=2)


@dataclass(slots=True, unsafe_hash=True)
class Resize(Step):
    """Scales to `height` x `width`, keeps only `window` of that, and then flips it."""

    absorbs_crops = takes_masks = True
    height: int
    width: int
    filter: str
    antialias: bool
    arithmetic: Arithmetic
    window: Crop
    flip: Flip = NO_FLIP

    def form_after(self, form: Form) -> Form:
        return form.with_size(self.window.height, self.window.width)

    def source_map(self, form: Form) -> Matrix:
        """For a step that is not fused yet, and so has no window and no flip."""
        return form.width / self.width, 0, 0, 0, form.height / self.height, 0, 0, 0, 1

    def encode(self, form: Form) -> Iterator[Instruction]:
        if form.dtype in SIXTEEN_BITS:  # torchvision truncates uint16
            yield from through_float32(self, form, rounds=form.dtype is torch.int16)
            return
        pixel, window, flip, result = form.pixel, self.window, self.flip, self.form_after(form)
        geometry = (self.height, self.width, window.top, window.left, flip.vertical, flip.horizontal)
        is_pil = self.arithmetic is Arithmetic.PIL
        if self.filter not in FILTERS:
            rule = NEAREST_RULES.index("pil" if is_pil else self.filter)
            yield Instruction(NEAREST(pixel), Resizing(*geometry, rule, False), result)
            return
        args = Resizing(*geometry, FILTERS.index(self.filter), self.antialias)
        kernel = RESAMPLE(pixel, self.arithmetic if pixel is np.uint8 else Arithmetic.V1)
        is_split = is_pil and pillow_resizes_height_first(form.height, form.width, self.height, self.width)
        if is_split is not False:  # the kernel takes the width first, so the height gets a pass of its own
            first = Resizing(
                self.height, form.width, window.top, 0, False, False, args.filter, args.antialias
            )
            yield Instruction(kernel, first, form.with_size(result.height, form.width), is_split)
            args = args._replace(
                height=where(is_split, result.height, self.height), top=where(is_split, 0, args.top)
            )
        yield Instruction(kernel, args, result)
