"""Transforms of colour and tone."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from .. import _steps as steps
from .._errors import require
from .._picture import Picture
from .._sample import Sample, Twin
from .._steps import Channels, Convert, Copy, Dialect, Step
from .._versions import KERNEL_REGISTRY
from .checks import arithmetic, finite, require_full_precision, require_one_leading_dim
from .draws import channels_of, fires, make_params, uniform
from .registry import translates
from .repeats import Redraw, by_chance

_GRAY_TO_RGB = Channels((0, 0, 0))


def _gray_or_rgb(picture: Picture, dialect: Dialect) -> Dialect:
    require(picture.form.channels in (1, 3), "the image has neither one channel nor three")
    return arithmetic(picture, dialect)


def _factor(factor: float) -> float:
    require(0 <= factor < 1e30, "the factor is negative or not finite")
    return float(factor)


def _unchanged(dialect: Dialect) -> Sequence[Step]:
    """Where a functional has nothing to do, it returns the same tensor but a new PIL image."""
    return (Copy(),) if dialect is Dialect.PIL else ()


def adjust_brightness(picture: Picture, dialect: Dialect, brightness_factor: float) -> Sequence[Step]:
    _gray_or_rgb(picture, dialect)
    return (steps.Brightness(_factor(brightness_factor)),)


def adjust_contrast(picture: Picture, dialect: Dialect, contrast_factor: float) -> Sequence[Step]:
    return (steps.Contrast(_factor(contrast_factor), _gray_or_rgb(picture, dialect)),)


def adjust_saturation(picture: Picture, dialect: Dialect, saturation_factor: float) -> Sequence[Step]:
    step = steps.Saturation(_factor(saturation_factor), _gray_or_rgb(picture, dialect))
    return (step,) if picture.form.channels == 3 else _unchanged(step.dialect)


def adjust_hue(picture: Picture, dialect: Dialect, hue_factor: float) -> Sequence[Step]:
    require(-0.5 <= hue_factor <= 0.5, "the hue factor is outside [-0.5, 0.5]")
    dialect = _gray_or_rgb(picture, dialect)
    if picture.form.channels == 1:
        return ()
    require(
        not (picture.builtin and dialect is Dialect.PIL),
        "DALI has no match for PIL's hue, which is in bytes; put v2.ToImage() first",
    )
    return (steps.Hue(hue_factor, dialect),)


def adjust_sharpness(picture: Picture, dialect: Dialect, sharpness_factor: float) -> Sequence[Step]:
    step = steps.Sharpness(_factor(sharpness_factor), _gray_or_rgb(picture, dialect))
    if min(picture.form[1:3]) <= 2:
        return _unchanged(step.dialect)
    require_one_leading_dim(picture, step.dialect)
    require_full_precision(picture)
    return (step,)


def _is_passed_through(picture: Picture, dialect: Dialect, function: object) -> bool:
    """v2 has no Video kernel for some functionals, and its transforms then leave a Video as it is."""
    return dialect is Dialect.V2 and picture.kind not in KERNEL_REGISTRY[function]


def rgb_to_grayscale(picture: Picture, dialect: Dialect, num_output_channels: int) -> Sequence[Step]:
    if _is_passed_through(picture, dialect, functional.rgb_to_grayscale):
        return ()
    require(num_output_channels in (1, 3), "num_output_channels is neither 1 nor 3")
    dialect = _gray_or_rgb(picture, dialect)
    first = steps.Gray(dialect) if picture.form.channels == 3 else Copy()
    if num_output_channels == 1:
        return (first,)
    if picture.form.channels == 1 and dialect is Dialect.V1:
        return (Channels((0,)),)  # v1 expands to the input's shape, not to three channels
    return (first, _GRAY_TO_RGB)


def grayscale_to_rgb(picture: Picture, dialect: Dialect) -> Sequence[Step]:
    if _is_passed_through(picture, dialect, functional.grayscale_to_rgb):
        return ()
    if picture.form.channels >= 3:
        return _unchanged(arithmetic(picture, dialect))
    _gray_or_rgb(picture, dialect)
    return (_GRAY_TO_RGB,)


def permute_channels(picture: Picture, dialect: Dialect, permutation: torch.Tensor) -> Sequence[Step]:
    arithmetic(picture, dialect)
    return (Channels(tuple(permutation.tolist())),)


def _tonal(picture: Picture, dialect: Dialect) -> Dialect:
    """v2 takes any number of channels in these, and v1 does not."""
    return _gray_or_rgb(picture, dialect) if dialect is Dialect.V1 else arithmetic(picture, dialect)


def invert(picture: Picture, dialect: Dialect) -> Sequence[Step]:
    _tonal(picture, dialect)
    return (steps.Invert(),)


def posterize(picture: Picture, dialect: Dialect, bits: int) -> Sequence[Step]:
    dialect, is_byte = _tonal(picture, dialect), picture.form.dtype is torch.uint8
    require(type(bits) is int and (dialect is Dialect.PIL) <= bits <= 8, "the number of bits is out of range")
    require(is_byte or dialect is Dialect.V2, "v1 posterizes only uint8")
    return () if is_byte and bits == 8 and dialect is Dialect.V2 else (steps.Posterize(bits),)


def solarize(picture: Picture, dialect: Dialect, threshold: float) -> Sequence[Step]:
    dialect, is_byte = _tonal(picture, dialect), picture.form.dtype is torch.uint8
    require(0 <= finite(threshold) <= (255 if is_byte else 1), "the threshold is outside the dtype's range")
    if is_byte:
        threshold = math.ceil(threshold if dialect is Dialect.PIL else np.float32(threshold))
    return (steps.Solarize(threshold),)


def autocontrast(picture: Picture, dialect: Dialect) -> Sequence[Step]:
    return (steps.Autocontrast(_gray_or_rgb(picture, dialect)),)


def equalize(picture: Picture, dialect: Dialect) -> Sequence[Step]:
    require_one_leading_dim(picture, _tonal(picture, dialect))
    require(not picture.builtin, "DALI's equalize is another formula; only the CPU's own kernels have it")
    if picture.form.dtype is torch.uint8:
        return (steps.Equalize(),)
    require(dialect is Dialect.V2, "v1 equalizes only uint8")
    return (Convert(torch.uint8, 255.999), steps.Equalize(), Convert(torch.float32, 1 / 255))


_JITTERS: tuple[tuple[Twin, str], ...] = (
    (adjust_brightness, "brightness_factor"),
    (adjust_contrast, "contrast_factor"),
    (adjust_saturation, "saturation_factor"),
    (adjust_hue, "hue_factor"),
)


def _jitter(sample: Sample, order: Sequence[int], factors: Sequence[float | None]) -> None:
    for index in order:
        if factors[index] is not None:
            twin, argument = _JITTERS[index]
            sample.apply(twin, **{argument: factors[index]})


@translates(v1.ColorJitter, v2.ColorJitter)
def _color_jitter(t: Any, sample: Sample) -> None:
    order = torch.randperm(4).tolist()
    ranges = (t.brightness, t.contrast, t.saturation, t.hue)
    _jitter(sample, order, [None if bounds is None else uniform(bounds[0], bounds[1]) for bounds in ranges])


@translates(v2.RandomPhotometricDistort)
def _photometric_distort(t: Any, sample: Sample) -> None:
    drawn = make_params(t, sample)
    _jitter(
        sample,
        (0, 1, 2, 3) if drawn["contrast_before"] else (0, 2, 3, 1),
        [drawn[name] for _, name in _JITTERS],
    )
    if drawn["channel_permutation"] is not None:
        sample.apply(permute_channels, permutation=drawn["channel_permutation"])


@translates(v2.RandomChannelPermutation)
def _channel_permutation(t: Any, sample: Sample) -> None:
    sample.apply(permute_channels, permutation=torch.randperm(channels_of(sample)))


@translates(v1.Grayscale, v2.Grayscale)
def _grayscale(t: Any, sample: Sample) -> None:
    sample.apply(rgb_to_grayscale, num_output_channels=t.num_output_channels)


@translates(v1.RandomGrayscale, v2.RandomGrayscale)
def _random_grayscale(t: Any, sample: Sample) -> None:
    if fires(sample, t.p):
        sample.apply(rgb_to_grayscale, num_output_channels=channels_of(sample))


@translates(v2.RGB)
def _rgb(t: Any, sample: Sample) -> None:
    sample.apply(grayscale_to_rgb)


def _translate_by_chance(name: str, twin: Twin, *attributes: str) -> None:
    """Registers a class that, with probability `p`, passes its attributes to one functional."""

    @translates(getattr(v1, name), getattr(v2, name))
    def translate(t: Any, sample: Sample) -> Redraw:
        if fires(sample, t.p):
            sample.apply(twin, **{attribute: getattr(t, attribute) for attribute in attributes})
        return by_chance(t.p)


_translate_by_chance("RandomInvert", invert)
_translate_by_chance("RandomPosterize", posterize, "bits")
_translate_by_chance("RandomSolarize", solarize, "threshold")
_translate_by_chance("RandomAutocontrast", autocontrast)
_translate_by_chance("RandomEqualize", equalize)
_translate_by_chance("RandomAdjustSharpness", adjust_sharpness, "sharpness_factor")
