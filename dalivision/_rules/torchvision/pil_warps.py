"""The warps of PIL images, whose matrices count from the image's corner."""

import functools
import math
from collections.abc import Sequence

from ..._ir.columns import is_known, mapped, require
from ..._ir.picture import Picture
from ..._ir.steps import PilWarp, Step
from ..checks import are_numbers, fill_levels, require_size

FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}  # by PIL's numbers


def warp(
    picture: Picture, matrix: Sequence[float], size: Sequence[int], name: str, fill: object
) -> Sequence[Step]:
    """Returns the step of Pillow's affine or perspective warp to `size`, with the filter `name`."""
    require(
        name in ("nearest", "bilinear", "bicubic"), f"PIL images are not warped with {name} interpolation"
    )
    require(all(math.isfinite(each) for each in matrix if is_known(each)), "a parameter is not finite")
    require_size(*size)
    return (PilWarp(size[0], size[1], tuple(matrix), name, tuple(map(int, fill_levels(fill, picture)))),)


def rotate(
    picture: Picture,
    angle: float,
    name: str,
    fill: object,
    expand: bool = False,
    center: Sequence[float] | None = None,
) -> Sequence[Step]:
    """Returns the step of Pillow's `Image.rotate` by `angle` degrees, with the filter `name`."""
    require(center is None or are_numbers(center, 2), "the center is not a list or a tuple of two numbers")
    require(
        center is None or all(type(each) in (int, float) for each in center),
        "the center is not of Python's numbers",
    )
    height, width = picture.form[1:3]
    turn = functools.partial(_turn, expand, center)
    new_height, new_width, *matrix = mapped(turn, (int, int, *[float] * 6), height, width, angle)
    if expand:
        picture.check_size(new_height, new_width)
    return warp(picture, matrix, (new_height, new_width) if expand else (height, width), name, fill)


def _turn(
    expand: bool, center: Sequence[float] | None, height: int, width: int, angle: float
) -> Sequence[float]:
    """Returns a rotation's height, width and matrix. Sums are in Pillow's order: the last bit counts."""
    require(all(map(math.isfinite, (angle, *(center or ())))), "a parameter is not finite")
    angle %= 360.0
    cosine, sine = (round(function(-math.radians(angle)), 15) for function in (math.cos, math.sin))

    def turned(x: float, y: float, origin: Sequence[float]) -> tuple[float, float]:
        return cosine * x + sine * y + origin[0], -sine * x + cosine * y + origin[1]

    pivot = center or (width / 2, height / 2)
    origin, size = turned(-pivot[0], -pivot[1], pivot), [width, height]
    if expand:
        corners = [turned(x, y, origin) for x in (0, width) for y in (0, height)]
        size = [math.ceil(max(axis)) - math.floor(min(axis)) for axis in zip(*corners, strict=True)]
        if center is None and angle in (90, 270):
            size = [height, width]
        origin = turned((width - size[0]) / 2, (height - size[1]) / 2, origin)
    return size[1], size[0], cosine, sine, origin[0], -sine, cosine, origin[1]
