"""Rotations, and affine and perspective maps."""

from collections.abc import Sequence
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from .. import _versions
from .._errors import require
from .._picture import Picture
from .._sample import DECLINED, Sample, Twin
from .._steps import Copy, Dialect, Flip, Step, Warp
from .checks import (
    arithmetic,
    fill_levels,
    finite,
    interpolation_name,
    require_full_precision,
    require_one_leading_dim,
)
from .draws import fires, make_params, size_of, uniform
from .registry import translates

# The kernel indexes with 32 bits, and OpenCV, inside DALI's operator, with 16.
_MAX_PIXELS, _MAX_BUILTIN_SIDE = 2**30, 2**15 - 2


def affine(
    picture: Picture,
    dialect: Dialect,
    angle: float,
    translate: Sequence[float],
    scale: float,
    shear: Sequence[float],
    interpolation: Any,
    fill: Any,
    center: Any = None,
) -> Sequence[Step]:
    require(scale > 0, "the scale is not positive")
    matrix = _inverse_matrix(picture, dialect, center, angle, translate, scale, shear)
    return _warp(picture, dialect, matrix, picture.form[1:3], interpolation, fill)


def rotate(
    picture: Picture,
    dialect: Dialect,
    angle: float,
    interpolation: Any,
    fill: Any,
    expand: bool = False,
    center: Any = None,
) -> Sequence[Step]:
    _, height, width, _ = picture.form
    if arithmetic(picture, dialect) is Dialect.V2:
        angle %= 360
        # v2 turns by right angles exactly, whatever the interpolation.
        if center is None and angle in (0, 180):
            return (Flip(True, True) if angle else Copy(),)
        if center is None and angle in (90, 270) and (expand or height == width):
            sine = 1 if angle == 90 else -1
            return _warp(
                picture, dialect, (0, -sine, 0, sine, 0, 0), (width, height), InterpolationMode.NEAREST, None
            )
    matrix = _inverse_matrix(picture, dialect, center, -angle, (0, 0), 1.0, (0.0, 0.0))
    if expand:
        expanded_size = _versions.v1_expanded_size if dialect is Dialect.V1 else _versions.v2_expanded_size
        width, height = expanded_size(matrix, width, height)
        picture.check_size(height, width)
    return _warp(picture, dialect, matrix, (height, width), interpolation, fill)


def perspective(
    picture: Picture,
    dialect: Dialect,
    startpoints: Any,
    endpoints: Any,
    interpolation: Any,
    fill: Any,
    coefficients: Any = None,
) -> Sequence[Step]:
    matrix = coefficients or _versions.perspective_coefficients(startpoints, endpoints)
    return _warp(picture, dialect, matrix, picture.form[1:3], interpolation, fill)


def _inverse_matrix(
    picture: Picture, dialect: Dialect, center: Any, angle: float, translate: Any, scale: float, shear: Any
) -> list[float]:
    pivot = [0.0, 0.0]
    if center is not None:
        require(isinstance(center, list | tuple), "the center is not a list or a tuple")
        pivot = [center[0] - picture.form.width * 0.5, center[1] - picture.form.height * 0.5]
    invert = (
        _versions.v1_inverse_affine_matrix if dialect is Dialect.V1 else _versions.v2_inverse_affine_matrix
    )
    return invert(pivot, angle, [float(shift) for shift in translate], scale, shear)


def _warp(
    picture: Picture,
    dialect: Dialect,
    matrix: Sequence[float],
    size: Sequence[int],
    interpolation: Any,
    fill: Any,
) -> Sequence[Step]:
    require(
        arithmetic(picture, dialect) is not Dialect.PIL,
        "PIL warps by rules of its own; put v2.ToImage() first",
    )
    require_one_leading_dim(picture, dialect)
    require_full_precision(picture)
    require(
        torch.get_default_dtype() is torch.float32,
        "torch's default dtype is not float32; set it back for this call",
    )
    name, (_, height, width, _) = interpolation_name(interpolation, dialect), picture.form
    require(name in ("nearest", "bilinear"), f"tensors cannot be warped with {name} interpolation")
    require((height + 4) * (width + 4) < _MAX_PIXELS and min(size) > 0, "the image is too large")
    require(not picture.builtin or max(height, width, *size) < _MAX_BUILTIN_SIDE, "the image is too large")
    levels = None if fill is None else fill_levels(fill, picture)
    return (Warp(size[0], size[1], tuple(map(finite, matrix)), name == "bilinear", levels),)


def _apply(sample: Sample, twin: Twin, **arguments: Any) -> None:
    for index in sample.targets:
        try:
            sample.leaves[index] = _warp_mask(sample.leaves[index], sample, twin, arguments)
        except DECLINED:
            sample.apply_to(index, twin, arguments)


def _warp_mask(mask: Any, sample: Sample, twin: Twin, arguments: dict[str, Any]) -> tv_tensors.Mask:
    """torchvision would take ten times as long over a mask as the kernels do over its image."""
    require(type(mask) is tv_tensors.Mask, "it is no mask")
    picture = sample.picture(mask.as_subclass(torch.Tensor)[None])
    require(not picture.obstacle and not picture.builtin, "the kernels do not take it")
    fill = _versions.fill_for_type(sample.transform._fill, tv_tensors.Mask)
    picture.extend(
        twin(picture, Dialect.V2, **{**arguments, "interpolation": InterpolationMode.NEAREST, "fill": fill})
    )
    return sample.compute([picture])[0][0].as_subclass(tv_tensors.Mask)


@translates(v1.RandomRotation, v2.RandomRotation)
def _random_rotation(t: Any, sample: Sample) -> None:
    angle = uniform(t.degrees[0], t.degrees[1])
    _apply(
        sample,
        rotate,
        fill=t.fill,
        angle=angle,
        interpolation=t.interpolation,
        expand=t.expand,
        center=t.center,
    )


@translates(v1.RandomAffine, v2.RandomAffine)
def _random_affine(t: Any, sample: Sample) -> None:
    height, width = size_of(sample)
    angle, translate, scale, shear = t.get_params(t.degrees, t.translate, t.scale, t.shear, [width, height])
    _apply(
        sample,
        affine,
        fill=t.fill,
        angle=angle,
        translate=translate,
        scale=scale,
        shear=shear,
        interpolation=t.interpolation,
        center=t.center,
    )


@translates(v1.RandomPerspective, v2.RandomPerspective)
def _random_perspective(t: Any, sample: Sample) -> None:
    if not fires(sample, t.p):
        return
    if sample.dialect is Dialect.V1:
        height, width = size_of(sample)
        start, end = t.get_params(width, height, t.distortion_scale)
        drawn = {"startpoints": start, "endpoints": end}
    else:
        drawn = {"startpoints": None, "endpoints": None, **make_params(t, sample)}
    _apply(sample, perspective, fill=t.fill, **drawn, interpolation=t.interpolation)
