"""Transforms of colour and tone."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from ..._base.versions import KERNEL_REGISTRY
from ..._ir import steps
from ..._ir.columns import (
    as_float32,
    both,
    is_int,
    negated,
    require,
)
from ..._ir.info import DROP_INFO, INFO_TO_GRAY, INFO_TO_RGB, if_pil
from ..._ir.picture import PIL_IMAGE, Picture
from ..._ir.steps import Arithmetic, Channels, Copy, Step, when
from ..._random import samplers
from ..._registry.registry import Api, translates
from ..._trace.tracer import Op, Tracer
from ..checks import (
    arithmetic_of,
    is_pair,
    is_real,
    optional,
    require_full_precision,
    require_one_leading_dim,
    within,
)
from .containers import translate_by_chance

_GRAY_TO_RGB = Channels((0, 0, 0))


def _gray_or_rgb(picture: Picture, api: Api) -> Arithmetic:
    """Returns whose rounding to match (PIL's, v1's or v2's). Declines unless there are 1 or 3 channels."""
    require(picture.form.channels in (1, 3), "the image has neither one channel nor three")
    return arithmetic_of(picture, api)


def _factor(factor: float) -> float:
    """Returns an adjustment factor as a float, and declines one that is negative or not finite."""
    return within(factor, 0, 1e30, "the factor is negative or not finite")


def _unchanged(picture: Picture) -> Sequence[Step]:
    """Returns the steps of a no-op functional, which gives the same tensor but a new PIL image."""
    return (Copy(),) if picture.kind is PIL_IMAGE else ()


def adjust_brightness(picture: Picture, api: Api, brightness_factor: float) -> Sequence[Step]:
    _gray_or_rgb(picture, api)
    return (steps.Brightness(_factor(brightness_factor)), *if_pil(picture, DROP_INFO))


def adjust_contrast(picture: Picture, api: Api, contrast_factor: float) -> Sequence[Step]:
    return (steps.Contrast(_factor(contrast_factor), _gray_or_rgb(picture, api)), *if_pil(picture, DROP_INFO))


def adjust_saturation(picture: Picture, api: Api, saturation_factor: float) -> Sequence[Step]:
    step = steps.Saturation(_factor(saturation_factor), _gray_or_rgb(picture, api))
    if picture.form.channels != 3:
        return _unchanged(picture)
    return (step, INFO_TO_GRAY, INFO_TO_RGB) if picture.kind is PIL_IMAGE else (step,)


def adjust_hue(picture: Picture, api: Api, hue_factor: float) -> Sequence[Step]:
    turn = within(hue_factor, -0.5, 0.5, "the hue factor is outside [-0.5, 0.5]")
    step = steps.Hue(turn, _gray_or_rgb(picture, api))
    return (step, *if_pil(picture, DROP_INFO)) if picture.form.channels == 3 else ()


def adjust_sharpness(picture: Picture, api: Api, sharpness_factor: float) -> Sequence[Step]:
    step = steps.Sharpness(_factor(sharpness_factor), _gray_or_rgb(picture, api))
    has_inside = (picture.form.height > 2) & (picture.form.width > 2)
    if has_inside is False:
        return _unchanged(picture)
    require(has_inside, "an image is all border")
    require_one_leading_dim(picture, step.arithmetic)
    require_full_precision(picture)
    return (step,)


def _is_passed_through(picture: Picture, api: Api, function: object) -> bool:
    """Returns whether v2 has no kernel of `function` for this type, and so leaves the input as it is."""
    return api is Api.V2 and picture.kind not in KERNEL_REGISTRY[function]


def rgb_to_grayscale(picture: Picture, api: Api, num_output_channels: int) -> Sequence[Step]:
    if _is_passed_through(picture, api, functional.rgb_to_grayscale):
        return ()
    require(num_output_channels in (1, 3), "num_output_channels is neither 1 nor 3")
    arithmetic = _gray_or_rgb(picture, api)
    first = steps.Gray(arithmetic) if picture.form.channels == 3 else Copy()
    if num_output_channels == 1:
        return (first, *if_pil(picture, INFO_TO_GRAY)) if picture.form.channels == 3 else (first,)
    if picture.form.channels == 1 and arithmetic is Arithmetic.V1:
        return (Channels((0,)),)  # v1 expands to the input's shape, not to three channels
    return (first, _GRAY_TO_RGB, *if_pil(picture, DROP_INFO))


def grayscale_to_rgb(picture: Picture, api: Api) -> Sequence[Step]:
    if _is_passed_through(picture, api, functional.grayscale_to_rgb):
        return ()
    if picture.form.channels >= 3:
        arithmetic_of(picture, api)
        return _unchanged(picture)
    _gray_or_rgb(picture, api)
    return (_GRAY_TO_RGB, *if_pil(picture, INFO_TO_RGB))


def permute_channels(picture: Picture, api: Api, permutation: Sequence[int]) -> Sequence[Step]:
    arithmetic_of(picture, api)
    return (Channels(tuple(permutation)), *if_pil(picture, DROP_INFO))


def _tonal(picture: Picture, api: Api) -> Arithmetic:
    """Returns whose rounding a tone op must match. Under v1, it declines unless there are 1 or 3 channels."""
    return _gray_or_rgb(picture, api) if api is Api.V1 else arithmetic_of(picture, api)


def invert(picture: Picture, api: Api) -> Sequence[Step]:
    _tonal(picture, api)
    return (steps.Invert(),)


def posterize(picture: Picture, api: Api, bits: int) -> Sequence[Step]:
    arithmetic, is_byte = _tonal(picture, api), picture.form.dtype is torch.uint8
    require(is_int(bits), "the number of bits is not an int")
    within(bits, arithmetic is Arithmetic.PIL, 8, "the number of bits is out of range")
    require(is_byte or arithmetic is Arithmetic.V2, "v1 posterizes only uint8")
    return when(bits < 8 if is_byte and arithmetic is Arithmetic.V2 else True, steps.Posterize(bits))


def solarize(picture: Picture, api: Api, threshold: float) -> Sequence[Step]:
    arithmetic, is_byte = _tonal(picture, api), picture.form.dtype is torch.uint8
    threshold = within(threshold, 0, 255 if is_byte else 1, "the threshold is outside the dtype's range")
    if is_byte:
        threshold = -(-(threshold if arithmetic is Arithmetic.PIL else as_float32(threshold)) // 1)
    return (steps.Solarize(threshold),)


def autocontrast(picture: Picture, api: Api) -> Sequence[Step]:
    return (steps.Autocontrast(_gray_or_rgb(picture, api)),)


def equalize(picture: Picture, api: Api) -> Sequence[Step]:
    require_one_leading_dim(picture, _tonal(picture, api))
    require(picture.form.dtype is torch.uint8 or api is Api.V2, "v1 equalizes only uint8")
    return (steps.Equalize(),)


_JITTERS: tuple[tuple[Op, str], ...] = (
    (adjust_brightness, "brightness_factor"),
    (adjust_contrast, "contrast_factor"),
    (adjust_saturation, "saturation_factor"),
    (adjust_hue, "hue_factor"),
)


def _jitter(s: Tracer, index: int, factor: float | None) -> None:
    """Traces brightness, contrast, saturation or hue (`index` 0 to 3) by `factor`, unless that is None."""
    if factor is not None:
        op, argument = _JITTERS[index]
        s.apply(op, **{argument: factor})


_RANGES = ("brightness", "contrast", "saturation", "hue")
_ranges = operator.attrgetter(*_RANGES)
_ARE_PAIRS: dict[str, Any] = dict.fromkeys(_RANGES, is_pair)
_ARE_OPTIONAL_PAIRS: dict[str, Any] = dict.fromkeys(_RANGES, optional(is_pair))


@translates(v1.ColorJitter, v2.ColorJitter, **_ARE_OPTIONAL_PAIRS)
def _color_jitter(t: v1.ColorJitter | v2.ColorJitter, s: Tracer) -> None:
    order = s.draw(samplers.order, 4)
    factors = [None if bounds is None else s.uniform(bounds) for bounds in _ranges(t)]
    branches = [functools.partial(_jitter, s, index, factor) for index, factor in enumerate(factors)]
    for index in order:
        s.switch(index, branches)


@translates(v2.RandomPhotometricDistort, p=is_real, **_ARE_PAIRS)
def _photometric_distort(t: v2.RandomPhotometricDistort, s: Tracer) -> None:
    channels = s.channels
    drawn = [s.draw(samplers.uniform_by_chance, t.p, bounds[0], bounds[1]) for bounds in _ranges(t)]
    (is_early,) = s.draw(samplers.coin, 0.5)
    for index, is_its_turn in ((0, True), (1, is_early), (2, True), (3, True), (1, negated(is_early))):
        is_drawn, factor = drawn[index]
        s.when(both(is_its_turn, is_drawn), functools.partial(_jitter, s, index, factor))
    s.by_chance(t.p, lambda: _permute(s, channels))


@translates(v2.RandomChannelPermutation)
def _channel_permutation(t: v2.RandomChannelPermutation, s: Tracer) -> None:
    _permute(s, s.channels)


def _permute(s: Tracer, channels: int) -> None:
    """Draws a random order of the channels, and traces that permutation."""
    order = (
        s.draw(samplers.order, channels)
        if channels <= 4
        else s.draw_with(lambda: torch.randperm(channels).tolist())
    )
    s.apply(permute_channels, permutation=list(order[:channels]))


@translates(v1.Grayscale, v2.Grayscale)
def _grayscale(t: v1.Grayscale | v2.Grayscale, s: Tracer) -> None:
    s.apply(rgb_to_grayscale, num_output_channels=t.num_output_channels)


@translates(v1.RandomGrayscale, v2.RandomGrayscale, p=is_real)
def _random_grayscale(t: v1.RandomGrayscale | v2.RandomGrayscale, s: Tracer) -> None:
    s.by_chance(t.p, lambda: s.apply(rgb_to_grayscale, num_output_channels=s.channels))


@translates(v2.RGB)
def _rgb(t: v2.RGB, s: Tracer) -> None:
    s.apply(grayscale_to_rgb)


translate_by_chance("RandomInvert", invert)
translate_by_chance("RandomPosterize", posterize, "bits")
translate_by_chance("RandomSolarize", solarize, "threshold")
translate_by_chance("RandomAutocontrast", autocontrast)
translate_by_chance("RandomEqualize", equalize)
translate_by_chance("RandomAdjustSharpness", adjust_sharpness, "sharpness_factor")
