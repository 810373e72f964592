"""Blur, erasing and JPEG artefacts."""

import functools
from collections.abc import Sequence

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from ..._ir.columns import (
    is_int,
    is_number,
    negated,
    require,
)
from ..._ir.info import DROP_INFO, Info, if_pil, info_from
from ..._ir.picture import PIL_IMAGE, Picture
from ..._ir.steps import Blur, Channels, Copy, Crop, Erase, Jpeg, Step, when
from ..._random import samplers
from ..._registry.registry import Api, translates
from ..._trace.fallback import Fallback
from ..._trace.sample import as_meta
from ..._trace.tracer import Tracer
from ..checks import (
    are_numbers,
    arithmetic_of,
    is_pair,
    is_real,
    is_tensor_pair,
    optional,
    require_full_precision,
    require_one_leading_dim,
    within,
)
from .convert import leaves_input_alone
from .resizes import logarithms

_MAX_JPEG_SIDE = 65500


def gaussian_blur(
    picture: Picture, api: Api, kernel_size: Sequence[int] | int, sigma: list[float]
) -> Sequence[Step]:
    require_one_leading_dim(picture, arithmetic_of(picture, api))
    require_full_precision(picture)
    window = (kernel_size, kernel_size) if isinstance(kernel_size, int) else kernel_size
    problem = "the kernel does not fit the image"
    require(are_numbers(window, 2), problem)
    for size, side in zip(window, (picture.form.width, picture.form.height), strict=True):
        require(is_int(size) and size > 0 and size % 2 and size // 2 < side, problem)
    blur = Blur(window[1], window[0], within(sigma[0], 1e-15, 1e15, "sigma is out of range"))
    return (blur, *if_pil(picture, DROP_INFO))


def erase(
    picture: Picture, api: Api, i: int, j: int, h: int, w: int, v: torch.Tensor, inplace: bool
) -> Sequence[Step]:
    arithmetic_of(picture, api)
    values = v.to("cpu", picture.form.dtype).expand(picture.form.channels, -1, -1).contiguous()
    return (*when(h * w > 0, Erase(Crop(i, j, h, w), values)), *if_pil(picture, DROP_INFO)) or (Copy(),)


def jpeg(picture: Picture, api: Api, quality: int) -> Sequence[Step]:
    channels, height, width, dtype = picture.form
    require(dtype is torch.uint8 and channels in (1, 3), "JPEG takes uint8 images of one channel or three")
    require(
        max(height, width) <= _MAX_JPEG_SIDE and 1 <= quality <= 100, "JPEG takes no such size or quality"
    )
    last = Copy(_info_after_jpeg if picture.kind is PIL_IMAGE else None)
    if channels == 3:
        return Jpeg(quality), last
    # DALI's operator wants colour, and grey comes through it as it would on its own.
    return Channels((0, 0, 0)), Jpeg(quality), Channels((0,)), last


def _info_after_jpeg(info: Info) -> Info:
    """Returns the `info` of an image that was saved as a JPEG and opened again."""
    return info_from(functools.partial(v2.functional.jpeg, quality=75), "L", info)


@translates(v1.GaussianBlur, v2.GaussianBlur, sigma=is_pair)
def _gaussian_blur(t: v1.GaussianBlur | v2.GaussianBlur, s: Tracer) -> None:
    sigma = s.uniform(t.sigma)
    s.apply(gaussian_blur, kernel_size=t.kernel_size, sigma=[sigma, sigma])


@translates(v2.JPEG)
def _jpeg(t: v2.JPEG, s: Tracer) -> None:
    s.apply(jpeg, **s.make_params())


def _are_values(values: object) -> bool:
    """Returns whether it is a list or a tuple of numbers, which need not be finite."""
    return isinstance(values, list | tuple) and all(map(is_number, values))


def _is_v1_value(value: object) -> bool:
    """Returns whether v1's `RandomErasing` takes this `value`: a number, a string or a list of numbers."""
    return isinstance(value, int | float | str) or _are_values(value)


@translates(
    v2.RandomErasing, p=is_real, scale=is_pair, _log_ratio=is_tensor_pair, value=optional(_are_values)
)
def _random_erasing(t: v2.RandomErasing, s: Tracer) -> None:
    def erase_somewhere() -> None:
        if t.value is not None and s.image and len(t.value) in (1, s.channels):
            _erase_with(t.value, t._log_ratio.tolist(), t, s)
        elif (drawn := s.make_params())["v"] is not None:
            s.apply(erase, **drawn, inplace=t.inplace)

    if leaves_input_alone(t, s):
        s.by_chance(t.p, erase_somewhere)


@translates(v1.RandomErasing, p=is_real, scale=is_pair, ratio=is_pair, value=_is_v1_value)
def _random_erasing_v1(t: v1.RandomErasing, s: Tracer) -> None:
    picture, value = s.argument, [t.value] if isinstance(t.value, int | float) else t.value

    def erase_somewhere() -> None:
        if not isinstance(value, str):
            is_found = _erase_with([float(x) for x in value], logarithms(t.ratio), t, s)
        else:
            i, j, h, w, v = s.draw_with(lambda: t.get_params(as_meta(picture), t.scale, t.ratio, None))
            if is_found := v is not as_meta(picture):
                s.apply(erase, i=i, j=j, h=h, w=w, v=v, inplace=t.inplace)
        s.when(negated(is_found), lambda: s.add(picture, (Copy(),)))

    is_usual = isinstance(value, str) or len(value) in (1, picture.form.channels)
    if picture.kind is PIL_IMAGE or not is_usual:
        s.fall_back_transform(Fallback("v1 erases tensors, with one value or one for each channel"))
    elif leaves_input_alone(t, s):
        s.by_chance(t.p, erase_somewhere)


def _erase_with(
    value: Sequence[float], log_ratio: Sequence[float], t: v1.RandomErasing | v2.RandomErasing, s: Tracer
) -> bool:
    """Draws a window and fills it with `value`. Returns whether a window was found."""
    is_found, i, j, h, w = s.draw(samplers.erased_window, *s.size, t.scale[0], t.scale[1], *log_ratio)
    s.when(
        is_found,
        lambda: s.apply(erase, i=i, j=j, h=h, w=w, v=torch.tensor(value)[:, None, None], inplace=t.inplace),
    )
    return is_found
