"""torchvision's ways of drawing. Each has one body: plain Python for one sample, and compiled for a batch.

Compiled, every argument is a float.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .rng import Rng


class Sampler(NamedTuple):
    """A function of the draws and of numbers, which returns a tuple of numbers of these `kinds`."""

    function: Callable[..., tuple[float, ...]]
    kinds: tuple[type, ...]
    is_window: bool  # it takes a size, bounds of area and aspect, and last those of a `log_uniform`


def sampler(*kinds: type, is_window: bool = False) -> Callable[..., Sampler]:
    """Returns a decorator that marks a function as a random draw, whose results have these types."""
    return lambda function: Sampler(function, kinds, is_window)


@sampler(bool)
def coin(draws: Rng, chance: float) -> tuple[bool]:
    """Draws `torch.rand(1) < chance`, even when the chance is 0 or 1."""
    return (draws.is_below(chance),)


@sampler(bool)
def coin_with_tie(draws: Rng, chance: float) -> tuple[bool]:
    """Draws `torch.rand(1) <= chance`."""
    return (draws.is_at_most(chance),)


@sampler(float)
def uniform(draws: Rng, low: float, high: float) -> tuple[float]:
    return (draws.uniform(low, high),)


@sampler(bool, float)
def uniform_by_chance(draws: Rng, chance: float, low: float, high: float) -> tuple[bool, float]:
    """Draws a coin, and a uniform float only if it comes up. Returns both."""
    return (True, draws.uniform(low, high)) if draws.is_below(chance) else (False, 0.0)


@sampler(int)
def below(draws: Rng, bound: int) -> tuple[int]:
    """Draws an int in [0, bound), as `torch.randint` does."""
    return (draws.below(bound),)


@sampler(float, int)
def race(draws: Rng, weight: float, index: int, best: float, winner: int) -> tuple[float, int]:
    """One turn of `torch.multinomial`, whose winner has the greatest weight over an exponential draw."""
    score = float(np.float32(weight) / np.float32(draws.exponential()))
    return (score, index) if score > best else (best, winner)


LONGEST_ORDER = 4


@sampler(int, int, int, int)
def order(draws: Rng, count: int) -> tuple[int, ...]:
    """Draws `torch.randperm(count)`, for up to four items."""
    return draws.order(count)


@sampler(int, int)
def crop_corner(draws: Rng, spare_rows: int, spare_columns: int, draws_both: bool) -> tuple[int, int]:
    """Draws RandomCrop's top and left. v2 draws for each axis that has room, and v1 for both if one has."""
    is_forced = draws_both and spare_rows + spare_columns > 0
    top = draws.below(spare_rows + 1) if spare_rows or is_forced else 0
    return top, draws.below(spare_columns + 1) if spare_columns or is_forced else 0


@sampler(int, int, int, int, is_window=True)
def crop_window(
    draws: Rng,
    height: int,
    width: int,
    least_area: float,
    most_area: float,
    narrowest: float,
    widest: float,
    log_low: float,
    log_high: float,
) -> tuple[int, int, int, int]:
    """Draws RandomResizedCrop's top, left, height and width."""
    for _ in range(10):
        area = height * width * draws.uniform(least_area, most_area)
        aspect = draws.log_uniform(log_low, log_high)
        rows, columns = draws.rounded(math.sqrt(area / aspect)), draws.rounded(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return draws.below(height - rows + 1), draws.below(width - columns + 1), rows, columns
    # Failing that, it is the largest centred window of an allowed aspect.
    rows = round(width / narrowest) if width / height < narrowest else int(height)
    columns = round(height * widest) if width / height > widest and rows == height else int(width)
    return int(height - rows) // 2, int(width - columns) // 2, rows, columns


@sampler(bool, int, int, int, int, is_window=True)
def erased_window(
    draws: Rng,
    height: int,
    width: int,
    least_area: float,
    most_area: float,
    log_low: float,
    log_high: float,
) -> tuple[bool, int, int, int, int]:
    """Draws whether RandomErasing finds a window, and its top, left, height and width."""
    for _ in range(10):
        area = height * width * draws.uniform(least_area, most_area)
        aspect = draws.log_uniform(log_low, log_high)
        rows, columns = draws.rounded(math.sqrt(area * aspect)), draws.rounded(math.sqrt(area / aspect))
        if 0 <= rows < height and 0 <= columns < width:
            return True, draws.below(height - rows + 1), draws.below(width - columns + 1), rows, columns
    return False, 0, 0, 0, 0
