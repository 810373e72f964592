"""The vocabulary that transforms are translated into: small records that say what to compute, never where.

A step acts on each frame on its own. When a batch is traced once, a step's numbers may be columns.
No step is ever changed. They are not frozen only because that triples the time to make one.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch

from .._base.errors import NotStaged
from .columns import both, is_known, where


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
class Jpeg:
    quality: int


@dataclass(slots=True, eq=False)
class Mix:
    """A weighted sum of the frame and of what each branch makes of it.

    `weights` has a row for each frame: the frame's own weight, then one for each branch.
    """

    branches: "tuple[tuple[Step, ...], ...]"
    weights: torch.Tensor


@dataclass(slots=True, eq=False)
class Switch:
    """Each sample of a batch goes through the branch whose flag is true for it, if any. At most one is."""

    branches: "tuple[tuple[bool, tuple[Step, ...]], ...]"


Step = (
    Copy | Crop | Pad | Flip | Resize | Warp | Erase | Convert | Normalize | Channels | Gray
    | Brightness | Contrast | Saturation | Hue | Sharpness | Solarize | Invert | Posterize
    | Autocontrast | Equalize | Blur | Jpeg | Mix | Switch
)  # fmt: skip

_POINTWISE = frozenset(
    {Convert, Normalize, Channels, Gray, Brightness, Saturation, Hue, Solarize, Invert, Posterize}
)
_RESHAPING = frozenset({Crop, Pad, Warp, Resize, Convert, Channels, Gray, Switch})


def is_pointwise(step: Step) -> bool:
    """Whether each output pixel depends on the input pixel at its place, and on nothing else."""
    if type(step) is Switch:
        return all(is_pointwise(each) for _, branch in step.branches for each in branch)
    return type(step) in _POINTWISE


def when(flag: bool, *steps: Step) -> tuple[Step, ...]:
    """These steps, for the samples whose flag is true."""
    if is_known(flag):
        return steps if flag else ()
    return (Switch(((flag, steps),)),)


def takes_any(steps: Iterable[Step], ignored: tuple[type, ...] = ()) -> bool:
    """Which samples go through any of these steps, other than those of the ignored kinds."""
    flag = False
    for step in steps:
        if type(step) is Switch:
            for own, branch in step.branches:
                flag = flag | both(own, takes_any(branch, ignored))
        elif type(step) not in ignored:
            return True
    return flag


def form_after(form: Form, steps: Iterable[Step]) -> Form:
    for step in steps:
        if type(step) not in _RESHAPING:
            continue
        channels, height, width, dtype = form
        if type(step) is Resize:
            height, width = step.window.height, step.window.width
        elif type(step) is Crop or type(step) is Pad or type(step) is Warp:
            height, width = step.height, step.width
        elif type(step) is Convert:
            dtype = step.dtype
        elif type(step) is Switch:
            height, width = _size_after_switch(form, step)
        else:
            channels = len(step.order) if type(step) is Channels else 1
        form = tuple.__new__(Form, (channels, height, width, dtype))  # twice as fast as Form(...)
    return form


def with_forms(steps: Iterable[Step], form: Form) -> Iterator[tuple[Step, Form]]:
    """Each step, those in branches too, and the form that it takes."""
    for step in steps:
        if type(step) is Switch:
            for _, branch in step.branches:
                yield from with_forms(branch, form)
        else:
            yield step, form
        form = form_after(form, (step,))


def _size_after_switch(form: Form, switch: Switch) -> tuple[int, int]:
    height, width = form.height, form.width
    for flag, branch in switch.branches:
        after = form_after(form, branch)
        if (after.channels, after.dtype) != (form.channels, form.dtype):
            raise NotStaged("it changes the channels or the dtype of some samples only")
        height = height if after.height is form.height else where(flag, after.height, height)
        width = width if after.width is form.width else where(flag, after.width, width)
    return height, width
