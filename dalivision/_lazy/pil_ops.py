"""The methods of PIL images as ops. Each takes a picture and the method's arguments, and returns steps.

An op must not consume an argument, since Pillow gets the same ones if it declines. Nor may a step keep
one, since the caller may change it later.
"""

import math
import operator
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from PIL import ImageFilter

from .._ir.columns import require
from .._ir.info import INFO_TO_GRAY, INFO_TO_RGB
from .._ir.picture import Picture
from .._ir.steps import (
    Arithmetic,
    BoxBlur,
    Channels,
    Crop,
    Flip,
    Gray,
    Lookup,
    Pad,
    Reduce,
    Region,
    Resize,
    Step,
)
from .._rules.checks import within
from .._rules.torchvision import pil_warps

MODES = {1: "L", 3: "RGB"}  # by the number of channels
_SEQUENCES = (tuple, list, np.ndarray)
_NUMBERS = (int, float, np.number)
# By Pillow's number for a filter: its name, and how far it reaches.
FILTERS = {0: ("nearest", 0.0), 1: ("lanczos", 3.0), 2: ("bilinear", 1.0), 3: ("bicubic", 2.0)}
FILTERS |= {4: ("box", 0.5), 5: ("hamming", 1.0)}
# By Pillow's number for a transposition: the angle to turn by, and the flip that follows.
_TRANSPOSITIONS = {0: (0, True, False), 1: (0, False, True), 2: (90, False, False), 3: (0, True, True)}
_TRANSPOSITIONS |= {4: (270, False, False), 5: (90, False, True), 6: (90, True, False)}
_CONVERSIONS = {"L": (Gray(Arithmetic.PIL), INFO_TO_GRAY), "RGB": (Channels((0, 0, 0)), INFO_TO_RGB)}
_LARGEST_BLOCK = 2**16  # pixels that `reduce` averages into one
_LARGEST_COORDINATE = 2**30  # Pillow's are C ints


def items(values: Any, convert: Callable[[Any], Any] = operator.index) -> list[Any]:
    """Returns the converted items of a sequence. It declines an iterator, which that would consume."""
    require(isinstance(values, _SEQUENCES), "an argument is no tuple, list or array")
    return list(map(convert, values))


def _real(value: Any) -> float:
    """Returns a Python or NumPy number as a float, and declines anything else."""
    require(isinstance(value, _NUMBERS), "an argument is no number")
    return float(value)


def colour_levels(colour: Any, channels: int) -> tuple[int, ...]:
    """Returns a colour's level for each channel. It declines those that Pillow would clip or refuse."""
    if type(colour) is int and channels == 3 and 0 <= colour < 2**24:
        return colour & 255, colour >> 8 & 255, colour >> 16
    levels = colour if type(colour) is tuple else (colour,)
    is_plain = len(levels) == channels and all(type(level) is int and 0 <= level < 256 for level in levels)
    require(is_plain, "the colour is not a level for each channel")
    return levels


def window(picture: Picture, top: int, left: int, height: int, width: int, fill: tuple[int, ...]) -> Step:
    """Returns the step that crops to a window, and fills what lies outside the picture."""
    require(height > 0 and width > 0, "the result is empty")
    form = picture.form
    if 0 <= top <= form.height - height and 0 <= left <= form.width - width:
        return Crop(top, left, height, width)
    require(max(abs(top), abs(left), height, width) < _LARGEST_COORDINATE, "a coordinate is too large")
    picture.check_size(height, width)
    return Pad(top, left, height, width, "constant", fill)


def crop(picture: Picture, box: Sequence[float] | None = None) -> Sequence[Step]:
    """Returns the steps of `Image.crop`: a crop, or a pad with zeros if the box reaches outside."""
    if box is None:
        return ()
    left, top, right, bottom = map(int, items(box, round))
    require((right - left) * (bottom - top) <= (PIL.Image.MAX_IMAGE_PIXELS or math.inf), "Pillow may warn")
    return (window(picture, top, left, bottom - top, right - left, (0,) * picture.form.channels),)


def resize(
    picture: Picture,
    size: Sequence[int],
    resample: int | None = None,
    box: Sequence[float] | None = None,
    reducing_gap: float | None = None,
) -> Sequence[Step]:
    """Returns the steps of `Image.resize`, or declines."""
    (width, height), (_, rows, columns, _) = items(size), picture.form
    name, reach = FILTERS[3 if resample is None else operator.index(resample)]
    require(width > 0 and height > 0, "the result is empty")
    picture.check_size(height, width)
    whole = Crop(0, 0, height, width)
    if box is None and reducing_gap is None:
        is_same = height == rows and width == columns
        return () if is_same else (Resize(height, width, name, True, Arithmetic.PIL, whole),)

    edges = [0, 0, columns, rows] if box is None else items(box, _real)
    require(0 <= edges[0] < edges[2] <= columns and 0 <= edges[1] < edges[3] <= rows, "the box is outside")
    steps: Sequence[Step] = ()
    if reducing_gap is not None:
        # Arithmetic on NumPy's narrower floats would round in another way.
        is_plain = all(isinstance(x, int | float) for x in (reducing_gap, *(() if box is None else box)))
        require(is_plain and reducing_gap >= 1, "the gap is too small, or a number is not Python's")
        if name != "nearest":
            across, left, right = _reduce_axis(edges[0], edges[2], columns, width, reach, reducing_gap)
            down, top, bottom = _reduce_axis(edges[1], edges[3], rows, height, reach, reducing_gap)
            if across * down > 1:
                steps = reduce(picture, (across, down), (left, top, right, bottom))
                offsets, factors = (left, top) * 2, (across, down) * 2
                edges = [
                    (edge - offset) / factor
                    for edge, offset, factor in zip(edges, offsets, factors, strict=True)
                ]

    x, y, far_x, far_y = array("f", edges)  # Pillow's C code takes float32, and subtracts in float32
    region = Region(y, x, *array("f", (far_y - y, far_x - x)))
    require(region.height > 0 and region.width > 0, "the box is empty")
    if region == (int(y), int(x), height, width):
        return (*steps, Crop(int(y), int(x), height, width))
    is_whole = not steps and region == (0, 0, rows, columns)
    return (
        *steps,
        Resize(height, width, name, True, Arithmetic.PIL, whole, box=None if is_whole else region),
    )


def _reduce_axis(
    start: float, end: float, size: int, resized: int, reach: float, gap: float
) -> tuple[int, int, int]:
    """Returns the factor by which a `reducing_gap` first shrinks an axis, and the range that it reads."""
    scale = (end - start) / resized
    margin = (reach - 0.5) * scale
    return int(scale / gap) or 1, max(int(start - margin), 0), min(math.ceil(end + margin), size)


def reduce(picture: Picture, factor: Any, box: Sequence[int] | None = None) -> Sequence[Step]:
    """Returns the steps of `Image.reduce`, which averages blocks of pixels, or declines."""
    across, down = items(factor) if isinstance(factor, list | tuple) else [operator.index(factor)] * 2
    require(min(across, down) > 0 and across * down <= _LARGEST_BLOCK, "the factor is out of range")
    _, rows, columns, _ = picture.form
    left, top, right, bottom = (0, 0, columns, rows) if box is None else items(box)
    require(0 <= left < right <= columns and 0 <= top < bottom <= rows, "the box is outside")
    inside = Crop(top, left, bottom - top, right - left)
    return (inside,) if across == down == 1 else (inside, Reduce(down, across))


def transpose(picture: Picture, method: int) -> Sequence[Step]:
    """Returns the steps of `Image.transpose`: a quarter turn, a flip or both."""
    angle, horizontal, vertical = _TRANSPOSITIONS[operator.index(method)]
    turn = pil_warps.rotate(picture, angle, "nearest", None, expand=True) if angle else ()
    return (*turn, Flip(horizontal, vertical)) if horizontal or vertical else turn


def transform(
    picture: Picture,
    size: Sequence[int],
    method: int,
    data: Any = None,
    resample: int = 0,
    fill: int = 1,
    fillcolor: Any = None,
) -> Sequence[Step]:
    """Returns the step of an affine or perspective `Image.transform`. Raises for any other method."""
    count = {PIL.Image.Transform.AFFINE: 6, PIL.Image.Transform.PERSPECTIVE: 8}[method]  # type: ignore[index]
    matrix, (width, height) = items(data, _real), items(size)
    require(len(matrix) == count, "it has another number of coefficients")
    levels = None if fillcolor is None else colour_levels(fillcolor, picture.form.channels)
    picture.check_size(height, width)
    return pil_warps.warp(picture, matrix, (height, width), pil_warps.FILTERS[resample], levels)


def convert(picture: Picture, mode: str | None = None) -> Sequence[Step]:
    """Returns the steps of `Image.convert` between RGB and L. Raises for any other mode."""
    return () if mode is None or mode == MODES[picture.form.channels] else _CONVERSIONS[mode]


def copy(picture: Picture) -> Sequence[Step]:
    """Returns the steps of `Image.copy`, which are none."""
    return ()


def filter(picture: Picture, filter: Any) -> Sequence[Step]:
    """Returns the step of `Image.filter` for a GaussianBlur of one radius, and declines other filters."""
    is_gaussian = type(filter) is ImageFilter.GaussianBlur and vars(filter).keys() == {"radius"}
    require(is_gaussian and isinstance(filter.radius, int | float), "it is no Gaussian blur of one radius")
    return (BoxBlur(within(filter.radius, 1e-3, 100, "the radius is out of range")),) if filter.radius else ()


def point(picture: Picture, lut: Sequence[float], mode: None = None) -> Sequence[Step]:
    """Returns the lookup-table step of `Image.point`, or declines."""
    is_table = isinstance(lut, _SEQUENCES) and len(lut) == 256 * picture.form.channels
    require(is_table and mode is None, "it is no table of levels")
    try:
        levels = bytearray(lut if type(lut) is list else list(lut))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        require(all(abs(level) < 2**31 - 1 for level in lut), "a level is out of range")
        levels = bytearray(min(max(round(level), 0), 255) for level in lut)
    return (Lookup(torch.frombuffer(levels, dtype=torch.uint8)),)
