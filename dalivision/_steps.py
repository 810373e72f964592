"""The vocabulary that transforms are translated into: small records with concrete parameters.

A step acts on each frame on its own. It says what to compute, never where.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import torch


class Dialect(IntEnum):
    """Whose arithmetic a step follows. torchvision has three, and they round differently."""

    V1 = 1
    V2 = 2
    PIL = 3


class Form(NamedTuple):
    """The shape and type of one frame."""

    channels: int
    height: int
    width: int
    dtype: torch.dtype

    @property
    def values(self) -> int:
        return self.channels * self.height * self.width


class Copy(NamedTuple):
    """Changes no pixel, but keeps the result from being a view of the input."""


class Crop(NamedTuple):
    """A window that lies inside the frame."""

    top: int
    left: int
    height: int
    width: int


class Pad(NamedTuple):
    """A window that may reach outside the frame. `fill` has one value for each channel."""

    top: int
    left: int
    height: int
    width: int
    mode: str
    fill: tuple[float, ...]


class Flip(NamedTuple):
    horizontal: bool
    vertical: bool


NO_FLIP = Flip(False, False)


class Resize(NamedTuple):
    """Scales to `height` x `width`, keeps only `window` of that, and then flips it."""

    height: int
    width: int
    filter: str
    antialias: bool
    dialect: Dialect
    window: Crop
    flip: Flip = NO_FLIP


class Warp(NamedTuple):
    """Samples the frame where `matrix` sends each output pixel.

    Six coefficients are an affine map between coordinates about the frames' centres. Eight are
    a perspective map between coordinates from their corners.
    """

    height: int
    width: int
    matrix: tuple[float, ...]
    bilinear: bool
    fill: tuple[float, ...] | None


class Erase(NamedTuple):
    """Overwrites a window with `values`, of shape (channels, 1, 1) or (channels, height, width)."""

    window: Crop
    values: torch.Tensor


class Convert(NamedTuple):
    """`value * factor / divisor` as `dtype`, truncated if that is uint8, and then `normalize`."""

    dtype: torch.dtype
    factor: float = 1.0
    divisor: float = 1.0
    normalize: "Normalize | None" = None


class Normalize(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]


class Channels(NamedTuple):
    """Output channel i is input channel `order[i]`."""

    order: tuple[int, ...]


class Gray(NamedTuple):
    dialect: Dialect


class Brightness(NamedTuple):
    factor: float


class Contrast(NamedTuple):
    factor: float
    dialect: Dialect


class Saturation(NamedTuple):
    factor: float
    dialect: Dialect


class Hue(NamedTuple):
    turn: float
    dialect: Dialect


class Sharpness(NamedTuple):
    factor: float
    dialect: Dialect


class Solarize(NamedTuple):
    """Inverts the values from `threshold` up."""

    threshold: float


class Invert(NamedTuple):
    pass


class Posterize(NamedTuple):
    bits: int


class Autocontrast(NamedTuple):
    dialect: Dialect


class Equalize(NamedTuple):
    pass


class Blur(NamedTuple):
    """A Gaussian blur over a window of odd sides, with reflected borders."""

    height: int
    width: int
    sigma: float


class Jpeg(NamedTuple):
    quality: int


class Mix(NamedTuple):
    """A weighted sum of the frame and of what each branch makes of it.

    `weights` has a row for each frame: the frame's own weight, then one for each branch.
    """

    branches: "tuple[tuple[Step, ...], ...]"
    weights: torch.Tensor


Step = (
    Copy | Crop | Pad | Flip | Resize | Warp | Erase | Convert | Normalize | Channels | Gray
    | Brightness | Contrast | Saturation | Hue | Sharpness | Solarize | Invert | Posterize
    | Autocontrast | Equalize | Blur | Jpeg | Mix
)  # fmt: skip

# Each output pixel depends on the input pixel at its place and on nothing else.
POINTWISE = frozenset(
    {Convert, Normalize, Channels, Gray, Brightness, Saturation, Hue, Solarize, Invert, Posterize}
)
_RESHAPING = frozenset({Crop, Pad, Warp, Resize, Convert, Channels, Gray})


def form_after(form: Form, steps: Iterable[Step]) -> Form:
    for step in steps:
        if type(step) not in _RESHAPING:
            continue
        channels, height, width, dtype = form
        if type(step) is Resize:
            _, _, height, width = step.window
        elif type(step) is Crop or type(step) is Pad or type(step) is Warp:
            height, width = step.height, step.width
        elif type(step) is Convert:
            dtype = step.dtype
        else:
            channels = len(step.order) if type(step) is Channels else 1
        form = tuple.__new__(Form, (channels, height, width, dtype))  # twice as fast as Form(...)
    return form
