"""Rotations, and affine and perspective maps."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from ..._base import versions
from ..._ir.columns import (
    both,
    mapped,
    negated,
    require,
    rounded,
    truncated,
    where,
)
from ..._ir.picture import IMAGE_DTYPES, PIL_IMAGE, Picture
from ..._ir.steps import Arithmetic, Flip, Step, Switch, Warp
from ..._registry.registry import Api, translates
from ..._trace.tracer import Tracer
from ..checks import (
    are_numbers,
    are_reals,
    arithmetic_of,
    by_torchvision,
    fill_levels,
    interpolation_name,
    is_dict,
    is_pair,
    is_real,
    is_v1_fill,
    optional,
    require_full_precision,
    require_one_leading_dim,
    require_size,
)
from . import pil_warps


def affine(
    picture: Picture,
    api: Api,
    angle: float,
    translate: Sequence[float],
    scale: float,
    shear: Sequence[float],
    interpolation: object,
    fill: object,
    center: Sequence[float] | None = None,
) -> Sequence[Step]:
    require(scale > 0, "the scale is not positive")
    matrix = _inverse_matrix(picture, api, center, angle, translate, scale, shear)
    return (_warp(picture, api, matrix, picture.form[1:3], interpolation, fill),)


def rotate(
    picture: Picture,
    api: Api,
    angle: float,
    interpolation: object,
    fill: object,
    expand: bool = False,
    center: Sequence[float] | None = None,
) -> Sequence[Step]:
    if picture.kind is PIL_IMAGE:
        return pil_warps.rotate(picture, angle, interpolation_name(interpolation, api), fill, expand, center)
    _, height, width, _ = picture.form
    is_half_turn = is_quarter_turn = False
    if arithmetic_of(picture, api, IMAGE_DTYPES) is Arithmetic.V2:
        angle %= 360
        if center is None:  # v2 turns by right angles exactly, whatever the interpolation
            is_half_turn = angle % 180 == 0
            is_quarter_turn = both(angle % 180 == 90, bool(expand) or height == width)

    def half_turn() -> Step:
        return Flip(angle != 0, angle != 0)

    def quarter_turn() -> Step:
        sine = where(angle == 90, 1, -1)
        size = (width, height) if expand else (height, width)
        return _warp(picture, api, (0, -sine, 0, sine, 0, 0), size, InterpolationMode.NEAREST, None)

    def any_turn() -> Step:
        matrix = _inverse_matrix(picture, api, center, -angle, (0, 0), 1.0, (0.0, 0.0))
        size: Sequence[int] = (height, width)
        if expand:
            size = mapped(functools.partial(_expanded_size, api), (int, int), height, width, *matrix)
            picture.check_size(*size)
        return _warp(picture, api, matrix, size, interpolation, fill)

    ways = (
        (is_half_turn, half_turn),
        (is_quarter_turn, quarter_turn),
        (negated(is_half_turn | is_quarter_turn), any_turn),
    )
    branches = tuple((flag, (make(),)) for flag, make in ways if flag is not False)
    return (Switch(branches),) if len(branches) > 1 else branches[0][1]


def perspective(
    picture: Picture,
    api: Api,
    startpoints: Any,
    endpoints: Any,
    interpolation: object,
    fill: object,
    coefficients: Sequence[float] | None = None,
) -> Sequence[Step]:
    matrix = coefficients or _coefficients(startpoints, endpoints)
    return (_warp(picture, api, _finite(matrix), picture.form[1:3], interpolation, fill),)


def _coefficients(startpoints: list[list[int]], endpoints: list[list[int]]) -> list[float]:
    """Returns the eight perspective coefficients for these two sets of four corners."""

    def solve(*numbers: int) -> Sequence[float]:
        return versions.perspective_coefficients(_points(numbers[:8]), _points(numbers[8:]))

    return list(mapped(solve, (float,) * 8, *itertools.chain(*startpoints, *endpoints)))


def _points(numbers: Sequence[int]) -> list[list[int]]:
    """Groups a flat sequence of numbers into [x, y] pairs."""
    return [list(numbers[at : at + 2]) for at in range(0, len(numbers), 2)]


def _finite(matrix: Sequence[float]) -> Sequence[float]:
    """Returns the matrix unchanged, or declines if a coefficient is not finite."""
    require(sum(each * each for each in matrix) < math.inf, "a parameter is not finite")
    return matrix


def _expanded_size(api: Api, height: int, width: int, *matrix: float) -> tuple[int, int]:
    """Returns the height and width that hold the whole image after a rotation with `expand=True`."""
    measure = versions.v1_expanded_size if api is Api.V1 else versions.v2_expanded_size
    return by_torchvision(measure, list(matrix), width, height)[::-1]


def _inverse_matrix(
    picture: Picture,
    api: Api,
    center: Sequence[float] | None,
    angle: float,
    translate: Sequence[float],
    scale: float,
    shear: Sequence[float],
) -> Sequence[float]:
    """Returns the six coefficients of torchvision's affine map from output to input coordinates."""
    invert = versions.v1_inverse_affine_matrix if api is Api.V1 else versions.v2_inverse_affine_matrix

    def compute(
        x: float, y: float, angle: float, right: float, down: float, scale: float, *shear: float
    ) -> Sequence[float]:
        return _finite(by_torchvision(invert, [x, y], angle, [float(right), float(down)], scale, shear))

    require(center is None or are_numbers(center, 2), "the center is not a list or a tuple of two numbers")
    middle = (picture.form.width * 0.5, picture.form.height * 0.5)
    if picture.kind is PIL_IMAGE:
        pivot = middle if center is None else center if api is Api.V1 else list(map(float, center))
    else:
        pivot = (0.0, 0.0) if center is None else (center[0] - middle[0], center[1] - middle[1])
    return mapped(compute, (float,) * 6, *pivot, angle, *translate, scale, *shear)


def _warp(
    picture: Picture,
    api: Api,
    matrix: Sequence[float],
    size: Sequence[int],
    interpolation: object,
    fill: object,
) -> Step:
    """Returns the step that warps a PIL image or tensor by an affine or perspective matrix, or declines."""
    arithmetic = arithmetic_of(picture, api, IMAGE_DTYPES)
    if arithmetic is Arithmetic.PIL:
        return pil_warps.warp(picture, matrix, size, interpolation_name(interpolation, api), fill)[0]
    require_one_leading_dim(picture, arithmetic)
    require_full_precision(picture)
    require(
        torch.get_default_dtype() is torch.float32,
        "torch's default dtype is not float32",
    )
    name = interpolation_name(interpolation, api)
    require(name in ("nearest", "bilinear"), f"tensors cannot be warped with {name} interpolation")
    require_size(*size)
    levels = None if fill is None else fill_levels(fill, picture)
    return Warp(size[0], size[1], tuple(matrix), name == "bilinear", levels, arithmetic)


@translates(v1.RandomRotation, degrees=is_pair, fill=is_v1_fill)
@translates(v2.RandomRotation, degrees=is_pair, _fill=is_dict)
def _random_rotation(t: v1.RandomRotation | v2.RandomRotation, s: Tracer) -> None:
    options = {"interpolation": t.interpolation, "expand": t.expand, "center": t.center}
    s.apply(rotate, fill=t.fill, angle=s.uniform(t.degrees), **options)


_RANGES: dict[str, Any] = {
    "degrees": is_pair,
    "translate": optional(is_pair),
    "scale": optional(is_pair),
    "shear": optional(lambda angles: are_reals(angles) and len(angles) in (2, 4)),
}


@translates(v1.RandomAffine, **_RANGES, fill=is_v1_fill)
@translates(v2.RandomAffine, **_RANGES, _fill=is_dict)
def _random_affine(t: v1.RandomAffine | v2.RandomAffine, s: Tracer) -> None:
    (height, width), angle = s.size, s.uniform(t.degrees)
    translate, shear = [0, 0], [0.0, 0.0]
    if t.translate is not None:
        reaches = (t.translate[0] * width, t.translate[1] * height)
        translate = [rounded(s.uniform((-reach, reach))) for reach in reaches]
    scale = 1.0 if t.scale is None else s.uniform(t.scale)
    if t.shear is not None:
        shear = [s.uniform(t.shear), s.uniform(t.shear[2:]) if len(t.shear) == 4 else 0.0]
    drawn = {"angle": angle, "translate": translate, "scale": scale, "shear": shear}
    s.apply(affine, fill=t.fill, **drawn, interpolation=t.interpolation, center=t.center)


@translates(v1.RandomPerspective, p=is_real, distortion_scale=is_real, fill=is_v1_fill)
@translates(v2.RandomPerspective, p=is_real, distortion_scale=is_real, _fill=is_dict)
def _random_perspective(t: v1.RandomPerspective | v2.RandomPerspective, s: Tracer) -> None:
    def distort() -> None:
        (height, width), corners = s.size, []
        for is_right, is_bottom in ((False, False), (True, False), (True, True), (False, True)):
            for side, is_far in ((width, is_right), (height, is_bottom)):
                reach = truncated(t.distortion_scale * (side // 2)) + 1
                corners.append(s.below(reach) + (side - reach if is_far else 0))
        start = [[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]]
        drawn: dict[str, Any] = {"startpoints": start, "endpoints": _points(corners)}
        if s.api is Api.V2:  # it solves for them once, and not for each target
            drawn = {**dict.fromkeys(drawn), "coefficients": _coefficients(**drawn)}
        s.apply(perspective, fill=t.fill, **drawn, interpolation=t.interpolation)

    s.by_chance(t.p, distort)
