"""Steps that scale a frame."""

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

FILTERS = ("bilinear", "bicubic", "lanczos", "box", "hamming")  # the last two are only for PIL images
NEAREST_RULES = ("nearest", "nearest-exact", "pil")


class Region(NamedTuple):
    """A rectangle of a frame whose edges may lie between pixels, as the `box` of Pillow's `resize` does."""

    top: float
    left: float
    height: float
    width: float


class Resizing(NamedTuple):
    """The source's box is scaled to `height` x `width`. The target is a window of that, perhaps flipped."""

    height: int
    width: int
    top: int
    left: int
    flips_rows: bool
    flips_columns: bool
    filter: int  # an index of FILTERS, or of NEAREST_RULES
    antialias: bool
    box_top: float
    box_left: float
    box_height: float
    box_width: float


_EXAMPLE = Resizing(50, 43, 7, 1, False, True, 2, True, 0, 1.25, 37, 38.5)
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
    """Scales the frame to `height` x `width`, keeps only `window` of that, and then flips it.

    With a `box`, which needs Pillow's arithmetic, only that region is scaled. The filter still reads the
    pixels around it, so it is not the same as a crop.
    """

    absorbs_crops = takes_masks = True
    height: int
    width: int
    filter: str
    antialias: bool
    arithmetic: Arithmetic
    window: Crop
    flip: Flip = NO_FLIP
    box: Region | None = None

    def form_after(self, form: Form) -> Form:
        return form.with_size(self.window.height, self.window.width)

    def source_map(self, form: Form) -> Matrix:
        """Returns the map of a step that is not fused yet, and so has no window and no flip."""
        top, left, height, width = self.box or (0, 0, form.height, form.width)
        return width / self.width, 0, left, 0, height / self.height, top, 0, 0, 1

    def encode(self, form: Form) -> Iterator[Instruction]:
        if form.dtype in SIXTEEN_BITS:  # torchvision truncates uint16
            yield from through_float32(self, form, rounds=form.dtype is torch.int16)
            return
        pixel, window, flip, result = form.pixel, self.window, self.flip, self.form_after(form)
        geometry = (self.height, self.width, window.top, window.left, flip.vertical, flip.horizontal)
        is_pil, box = self.arithmetic is Arithmetic.PIL, self.box or (0, 0, form.height, form.width)
        if self.filter not in FILTERS:
            rule = NEAREST_RULES.index("pil" if is_pil else self.filter)
            yield Instruction(NEAREST(pixel), Resizing(*geometry, rule, False, *box), result)
            return
        args = Resizing(*geometry, FILTERS.index(self.filter), self.antialias, *box)
        kernel = RESAMPLE(pixel, self.arithmetic if pixel is np.uint8 else Arithmetic.V1)
        is_split = is_pil and pillow_resizes_height_first(form.height, form.width, self.height, self.width)
        if is_split is not False:  # the kernel takes the width first, so the height gets a pass of its own
            rows = (box[0], 0, box[2], form.width)
            first = Resizing(self.height, form.width, window.top, 0, False, False, args.filter, True, *rows)
            yield Instruction(kernel, first, form.with_size(result.height, form.width), is_split)
            args = args._replace(
                height=where(is_split, result.height, self.height),
                top=where(is_split, 0, args.top),
                box_top=where(is_split, 0, args.box_top),
                box_height=where(is_split, result.height, args.box_height),
            )
        yield Instruction(kernel, args, result)


class Factors(NamedTuple):
    rows: int
    columns: int


AVERAGE_BLOCKS = Kernel("average_blocks", Factors(3, 2))


@dataclass(slots=True, unsafe_hash=True)
class Reduce(Step):
    """Pillow's `reduce`: averages blocks of `rows` x `columns` bytes. Those at the edges may be smaller."""

    rows: int
    columns: int

    def form_after(self, form: Form) -> Form:
        return form.with_size(-(-form.height // self.rows), -(-form.width // self.columns))

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield Instruction(AVERAGE_BLOCKS(), Factors(self.rows, self.columns), self.form_after(form))

    def source_map(self, form: Form) -> Matrix:
        return self.columns, 0, 0, 0, self.rows, 0, 0, 0, 1
