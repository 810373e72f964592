"""Steps that compute each pixel from its neighbours."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .base import PIXELS, Arithmetic, Form, Instruction, Kernel, Step
from .color import EACH_ARITHMETIC, Amount

SHARPNESS = Kernel("sharpness", Amount(1.7), variants=EACH_ARITHMETIC)


@dataclass(slots=True, unsafe_hash=True)
class Sharpness(Step):
    keeps_positions = True
    factor: float
    arithmetic: Arithmetic

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield Instruction(SHARPNESS(form.pixel, self.arithmetic), Amount(self.factor), form)


class Window(NamedTuple):
    height: int
    width: int
    sigma: float


BLUR = Kernel("blur", Window(5, 23, 1.3), PIXELS, passes=4, scratch=4)


@dataclass(slots=True, unsafe_hash=True)
class Blur(Step):
    """A Gaussian blur over a window of odd sides, with reflected borders."""

    keeps_positions = True
    height: int
    width: int
    sigma: float

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield Instruction(BLUR(form.pixel), Window(self.height, self.width, self.sigma), form)


class Box(NamedTuple):
    """Values within `radius` have the `inner` weight, and the next to either side the `outer`."""

    radius: int
    inner: int
    outer: int
    is_vertical: bool


BOX_BLUR = Kernel("box_blur", Box(1, 2**22, 2**21, True))
BOX_BITS, _PASSES = 24, 3  # a box's weights add up to 2**BOX_BITS


@dataclass(slots=True, unsafe_hash=True)
class BoxBlur(Step):
    """Pillow's approximation of a Gaussian blur: three box blurs along each axis."""

    keeps_positions = True
    sigma: float

    def encode(self, form: Form) -> Iterator[Instruction]:
        """Yields six box blurs with the Gaussian's variance (Gwosdek et al., 2011), in Pillow's float32."""
        f32 = np.float32
        variance, one = f32(self.sigma) * f32(self.sigma) / f32(_PASSES), f32(1)
        whole = f32((float(f32((12 * float(variance) + 1) ** 0.5)) - 1) // 2)
        part = (whole + whole + one) * (whole * (whole + one) - f32(3) * variance)
        radius = whole + part / (f32(6) * (variance - (whole + one) * (whole + one)))
        inner = int(f32(1 << BOX_BITS) / (radius + radius + one))
        outer = ((1 << BOX_BITS) - (2 * int(radius) + 1) * inner) // 2
        for is_vertical in (False,) * _PASSES + (True,) * _PASSES:
            yield Instruction(BOX_BLUR(), Box(int(radius), inner, outer, is_vertical), form)


@dataclass(slots=True, unsafe_hash=True)
class Jpeg(Step):
    """Adds the artefacts of JPEG. It has no kernel: DALI's operator runs it, in a segment of its own."""

    keeps_positions = True
    quality: int
