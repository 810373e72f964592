"""Steps that sample a frame at computed positions."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .base import PIXELS, SIXTEEN_BITS, Arithmetic, Constant, Form, Instruction, Kernel, Matrix, Step
from .convert import through_float32


class Mapping(NamedTuple):
    """An output pixel (x, y) comes from (ax + by + c, dx + ey + f), over (gx + hy + 1) in perspective."""

    a: float
    b: float
    c: float
    d: float
    e: float
    f: float
    g: float
    h: float
    is_perspective: bool
    is_filled: bool
    is_fused: bool  # whether torchvision's grid comes from fused multiply-adds
    is_v1: bool  # which blends in the fill in another way
    has_grid: bool  # which is then used in place of the coefficients
    grid: Constant
    fills: Sequence[float]


_MATRIX, _FILLS = (0.9, 0.3, 1.5, -0.2, 1.1, 2.5, 0.002, 0.001), (1, 0, 1)
_EXAMPLE = Mapping(*_MATRIX, True, True, True, False, False, 0, _FILLS)
WARP = Kernel("warp", _EXAMPLE, PIXELS, (False, True))  # the flag says whether it is bilinear


@dataclass(slots=True, unsafe_hash=True)
class Warp(Step):
    """Samples the frame where `matrix` sends each output pixel.

    Six coefficients are an affine map between coordinates about the frames' centres. Eight are
    a perspective map between coordinates from their corners.
    """

    is_warp = takes_masks = True
    height: int
    width: int
    matrix: tuple[float, ...]
    bilinear: bool
    fill: tuple[float, ...] | None
    arithmetic: Arithmetic

    def form_after(self, form: Form) -> Form:
        return form.with_size(self.height, self.width)

    def encode(self, form: Form) -> Iterator[Instruction]:
        return _warping(self, form, self.matrix, None)

    def source_map(self, form: Form) -> Matrix:
        if len(self.matrix) == 8:
            return (*self.matrix, 1)
        (a, b, c, d, e, f), x, y = self.matrix, self.width / 2, self.height / 2
        return a, b, c - a * x - b * y + form.width / 2, d, e, f - d * x - e * y + form.height / 2, 0, 0, 1


@dataclass(slots=True, eq=False)
class Displace(Step):
    """Samples the frame at `grid`, which is (2, height, width): an x and a y from -1 to 1 for each pixel."""

    is_warp = takes_masks = holds_tensors = True
    grid: torch.Tensor
    bilinear: bool
    fill: tuple[float, ...] | None
    arithmetic: Arithmetic

    def encode(self, form: Form) -> Iterator[Instruction]:
        return _warping(self, form, (0,) * 6, self.grid)


def _warping(
    step: Warp | Displace, form: Form, matrix: Sequence[float], grid: torch.Tensor | None
) -> Iterator[Instruction]:
    if form.dtype in SIXTEEN_BITS:  # v1 truncates uint16
        rounds = form.dtype is torch.int16 or step.arithmetic is Arithmetic.V2
        yield from through_float32(step, form, rounds)
        return
    a, b, c, d, e, f, g, h = (*matrix, 0, 0)[:8]
    flags = (len(matrix) == 8, step.fill is not None, _bmm_rounds_once(), step.arithmetic is Arithmetic.V1)
    fills = step.fill or (0,) * form.channels
    args = Mapping(a, b, c, d, e, f, g, h, *flags, grid is not None, 0 if grid is None else grid, fills)
    yield Instruction(WARP(form.pixel, step.bilinear), args, step.form_after(form))


@functools.cache
def _bmm_rounds_once() -> bool:
    """Returns whether torch's `bmm` uses fused multiply-adds, which depends on the CPU's vendor.

    In a large image, the last bit of a coordinate is worth more than the bound on floats.
    """
    root = 1 + 2**-12  # its square is 2**-24 more than a float32 holds
    points = torch.tensor([1, root, 0], dtype=torch.float32, device="cpu").repeat(1, 4096, 1)
    matrix = torch.tensor([[[-1 - 2**-11, root, 0]] * 2], dtype=torch.float32, device="cpu")
    with torch.autocast("cpu", enabled=False):
        return bool(points.bmm(matrix.transpose(1, 2)).any())


class CornerMapping(NamedTuple):
    """The point (x, y) comes from (ax + by + c, dx + ey + f), over (gx + hy + 1) in perspective."""

    a: float
    b: float
    c: float
    d: float
    e: float
    f: float
    g: float
    h: float
    is_perspective: bool
    fills: Sequence[float]


_TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}  # along each axis
PIL_WARP = Kernel("pil_warp", CornerMapping(*_MATRIX, False, _FILLS), _TAPS.values())


@dataclass(slots=True, unsafe_hash=True)
class PilWarp(Step):
    """A warp by Pillow's rules. Its six or eight coefficients both count from the frames' corners."""

    is_warp = True
    height: int
    width: int
    matrix: tuple[float, ...]
    filter: str
    fill: tuple[float, ...]

    def form_after(self, form: Form) -> Form:
        return form.with_size(self.height, self.width)

    def encode(self, form: Form) -> Iterator[Instruction]:
        a, b, c, d, e, f, g, h = (*self.matrix, 0, 0)[:8]
        args = CornerMapping(a, b, c, d, e, f, g, h, len(self.matrix) == 8, self.fill)
        yield Instruction(PIL_WARP(_TAPS[self.filter]), args, self.form_after(form))

    def source_map(self, form: Form) -> Matrix:
        return (*(*self.matrix, 0, 0)[:8], 1)
