"""The vocabulary that transforms are translated into: small records that say what to compute, never where.

A step acts on each frame on its own. When a batch is traced once, a step's numbers may be columns.
No step is ever changed. They are not frozen only because that triples the time to make one.
"""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch


class Arithmetic(Enum):
    """Whose way of rounding a step follows: torchvision's for tensors, old or new, or Pillow's."""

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


@dataclass(slots=True, unsafe_hash=True)
class Copy:
    """Changes no pixel, but keeps the result from being a view of the input."""


@dataclass(slots=True, unsafe_hash=True)
class Crop:
    """A window that lies inside the frame."""

    top: int
    left: int
    height: int
    width: int


@dataclass(slots=True, unsafe_hash=True)
class Pad:
    """A window that may reach outside the frame. `fill` has one value for each channel."""

    top: int
    left: int
    height: int
    width: int
    mode: str
    fill: tuple[float, ...]


@dataclass(slots=True, unsafe_hash=True)
class Flip:
    horizontal: bool
    vertical: bool


NO_FLIP = Flip(False, False)


@dataclass(slots=True, unsafe_hash=True)
class Resize:
    """Scales to `height` x `width`, keeps only `window` of that, and then flips it."""

    height: int
    width: int
    filter: str
    antialias: bool
    arithmetic: Arithmetic
    window: Crop
    flip: Flip = NO_FLIP


@dataclass(slots=True, unsafe_hash=True)
class Warp:
    """Samples the frame where `matrix` sends each output pixel.

    Six coefficients are an affine map between coordinates about the frames' centres. Eight are
    a perspective map between coordinates from their corners.
    """

    height: int
    width: int
    matrix: tuple[float, ...]
    bilinear: bool
    fill: tuple[float, ...] | None
    arithmetic: Arithmetic


@dataclass(slots=True, unsafe_hash=True)
class PilWarp:
    """A warp by Pillow's rules. Its six or eight coefficients both count from the frames' corners."""

    height: int
    width: int
    matrix: tuple[float, ...]
    filter: str
    fill: tuple[float, ...]


@dataclass(slots=True, eq=False)
class Displace:
    """Samples the frame at `grid`, which is (2, height, width): an x and a y from -1 to 1 for each pixel."""

    grid: torch.Tensor
    bilinear: bool
    fill: tuple[float, ...] | None
    arithmetic: Arithmetic


@dataclass(slots=True, eq=False)
class Erase:
    """Overwrites a window with `values`, of shape (channels, 1, 1) or (channels, height, width)."""

    window: Crop
    values: torch.Tensor


@dataclass(slots=True, unsafe_hash=True)
class Convert:
    """`value * factor / divisor` as `dtype`, truncated if that is uint8, and then `normalize`."""

    dtype: torch.dtype
    factor: float = 1.0
    divisor: float = 1.0
    normalize: "Normalize | None" = None


@dataclass(slots=True, unsafe_hash=True)
class Normalize:
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(slots=True, unsafe_hash=True)
class Channels:
    """Output channel i is input channel `order[i]`."""

    order: tuple[int, ...]


@dataclass(slots=True, unsafe_hash=True)
class Gray:
    arithmetic: Arithmetic


@dataclass(slots=True, unsafe_hash=True)
class Brightness:
    factor: float


@dataclass(slots=True, unsafe_hash=True)
class Contrast:
    factor: float
    arithmetic: Arithmetic


@dataclass(slots=True, unsafe_hash=True)
class Saturation:
    factor: float
    arithmetic: Arithmetic


@dataclass(slots=True, unsafe_hash=True)
class Hue:
    turn: float
    arithmetic: Arithmetic


@dataclass(slots=True, unsafe_hash=True)
class Sharpness:
    factor: float
    arithmetic: Arithmetic


@dataclass(slots=True, unsafe_hash=True)
class Solarize:
    """Inverts the values from `threshold` up."""

    threshold: float


@dataclass(slots=True, unsafe_hash=True)
class Lift:
    """Adds `amount` to the levels below 128."""

    amount: int


@dataclass(slots=True, unsafe_hash=True)
class Invert:
    pass


@dataclass(slots=True, unsafe_hash=True)
class Posterize:
    bits: int


@dataclass(slots=True, unsafe_hash=True)
class Autocontrast:
    arithmetic: Arithmetic


@dataclass(slots=True, unsafe_hash=True)
class Equalize:
    """Flattens each channel's histogram. Floats are first cut down to 256 levels."""


@dataclass(slots=True, unsafe_hash=True)
class Blur:
    """A Gaussian blur over a window of odd sides, with reflected borders."""

    height: int
    width: int
    sigma: float


@dataclass(slots=True, unsafe_hash=True)
class BoxBlur:
    """Pillow's likeness of a Gaussian blur."""

    sigma: float


@dataclass(slots=True, unsafe_hash=True)
class Jpeg:
    quality: int


class Mixing(Enum):
    """A fade goes a weight's share of the way from one image to another, and truncates to a level."""

    SUM = 0
    FADES = 1  # from the frame to each branch in turn
    SUM_THEN_FADE = 2  # from the frame, by its weight, to the branches' sum


@dataclass(slots=True, eq=False)
class Mix:
    """A weighted sum of the frame and of what each branch makes of it.

    `weights` has a row for each frame: the frame's own weight, then one for each branch.
    """

    branches: "tuple[tuple[Step, ...], ...]"
    weights: torch.Tensor
    mixing: Mixing = Mixing.SUM


@dataclass(slots=True, eq=False)
class Switch:
    """Each sample of a batch goes through the branch whose flag is true for it, if any. At most one is."""

    branches: "tuple[tuple[bool, tuple[Step, ...]], ...]"


Step = (
    Copy | Crop | Pad | Flip | Resize | Warp | Erase | Convert | Normalize | Channels | Gray
    | Brightness | Contrast | Saturation | Hue | Sharpness | Solarize | Invert | Posterize
    | Autocontrast | Equalize | Blur | Jpeg | Mix | Switch | PilWarp | Displace | Lift | BoxBlur
)  # fmt: skip
