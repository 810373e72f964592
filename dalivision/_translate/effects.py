"""Blur, erasing and JPEG artefacts."""

from collections.abc import Sequence
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from .._errors import require
from .._picture import PIL_IMAGE, Picture
from .._sample import Sample
from .._steps import Blur, Channels, Copy, Crop, Dialect, Erase, Jpeg, Step
from .checks import arithmetic, require_full_precision, require_one_leading_dim
from .draws import fires, make_params, stand_in, uniform
from .registry import translates

_MAX_JPEG_SIDE = 65500
_MAX_BUILTIN_BLUR = 509


def gaussian_blur(picture: Picture, dialect: Dialect, kernel_size: Any, sigma: list[float]) -> Sequence[Step]:
    require_one_leading_dim(picture, arithmetic(picture, dialect))
    require_full_precision(picture)
    width, height = (kernel_size, kernel_size) if isinstance(kernel_size, int) else kernel_size
    for size, side in ((height, picture.form.height), (width, picture.form.width)):
        require(type(size) is int and size % 2 and 0 <= size // 2 < side, "the kernel does not fit the image")
    require(
        not picture.builtin or max(height, width) <= _MAX_BUILTIN_BLUR,
        f"DALI blurs with a window of at most {_MAX_BUILTIN_BLUR}; use a smaller one",
    )
    require(1e-15 < sigma[0] < 1e15, "sigma is out of range")
    return (Blur(height, width, sigma[0]),)


def erase(
    picture: Picture, dialect: Dialect, i: int, j: int, h: int, w: int, v: torch.Tensor, inplace: bool
) -> Sequence[Step]:
    arithmetic(picture, dialect)
    if not h * w:
        return (Copy(),)
    values = v.to("cpu", picture.form.dtype).expand(picture.form.channels, -1, -1).contiguous()
    return (Erase(Crop(i, j, h, w), values),)


def jpeg(picture: Picture, dialect: Dialect, quality: int) -> Sequence[Step]:
    channels, height, width, dtype = picture.form
    require(dtype is torch.uint8 and channels in (1, 3), "JPEG takes uint8 images of one channel or three")
    require(
        max(height, width) <= _MAX_JPEG_SIDE and 1 <= quality <= 100, "JPEG takes no such size or quality"
    )
    # DALI's operator wants colour, and grey comes through it as it would on its own.
    steps = (Jpeg(quality),) if channels == 3 else (Channels((0, 0, 0)), Jpeg(quality), Channels((0,)))
    picture.extend_as_builtin(steps)
    return (Copy(),)


@translates(v1.GaussianBlur, v2.GaussianBlur)
def _gaussian_blur(t: Any, sample: Sample) -> None:
    sigma = uniform(t.sigma[0], t.sigma[1])
    sample.apply(gaussian_blur, kernel_size=t.kernel_size, sigma=[sigma, sigma])


@translates(v2.JPEG)
def _jpeg(t: Any, sample: Sample) -> None:
    sample.apply(jpeg, **make_params(t, sample))


@translates(v2.RandomErasing)
def _random_erasing(t: Any, sample: Sample) -> None:
    if not sample.leave_if_in_place(t) and fires(sample, t.p):
        drawn = make_params(t, sample)
        if drawn["v"] is not None:
            sample.apply(erase, **drawn, inplace=t.inplace)


@translates(v1.RandomErasing)
def _random_erasing_v1(t: Any, sample: Sample) -> None:
    picture, value = sample.leaves[0], [t.value] if isinstance(t.value, int | float) else t.value
    is_random = isinstance(value, str)
    is_usual = is_random or (isinstance(value, list | tuple) and len(value) in (1, picture.form.channels))
    if picture.kind is PIL_IMAGE or not is_usual:
        sample.hand_over(t, "v1 erases tensors, with one value or one for each channel")
    elif not sample.leave_if_in_place(t) and fires(sample, t.p):
        image = stand_in(picture)
        i, j, h, w, v = t.get_params(
            image, t.scale, t.ratio, None if is_random else [float(x) for x in value]
        )
        if v is image:  # no window was found
            sample.add(picture, (Copy(),))
        else:
            sample.apply(erase, i=i, j=j, h=h, w=w, v=v, inplace=t.inplace)
