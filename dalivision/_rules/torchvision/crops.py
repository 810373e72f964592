"""Ops and translators for crops, pads, flips and temporal subsampling."""

import functools
from collections.abc import Sequence

import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from ..._base.versions import parse_crop_size, parse_padding
from ..._ir.columns import (
    as_float32,
    is_int,
    maximum,
    minimum,
    require,
    rounded,
    truncated,
    where,
)
from ..._ir.info import DROP_INFO, EXPAND_INFO, if_pil
from ..._ir.picture import IMAGE_DTYPES, PIL_IMAGE, Picture
from ..._ir.steps import PADDING_MODES, Arithmetic, Crop, Flip, Pad, Step
from ..._random import samplers
from ..._registry.registry import Api, acts_on, translates
from ..._trace.fallback import Fallback
from ..._trace.sample import as_meta
from ..._trace.tracer import Tracer
from ..checks import (
    are_numbers,
    arithmetic_of,
    by_torchvision,
    fill_levels,
    is_dict,
    is_pair,
    is_real,
    optional,
    require_one_leading_dim,
    require_size,
)
from .containers import translate_by_chance

_HORIZONTAL, _VERTICAL = (Flip(True, False),), (Flip(False, True),)


def hflip(picture: Picture, api: Api) -> Sequence[Step]:
    arithmetic_of(picture, api, IMAGE_DTYPES)
    return _HORIZONTAL


def vflip(picture: Picture, api: Api) -> Sequence[Step]:
    arithmetic_of(picture, api, IMAGE_DTYPES)
    return _VERTICAL


def crop(picture: Picture, api: Api, top: int, left: int, height: int, width: int) -> Sequence[Step]:
    """Returns a `Crop`, or a `Pad` with zeros if the window reaches outside the image."""
    arithmetic_of(picture, api, IMAGE_DTYPES)
    require_size(height, width)
    form = picture.form
    is_inside = (top >= 0) & (top <= form.height - height) & (left >= 0) & (left <= form.width - width)
    if is_inside is not False:
        require(is_inside, "a crop reaches outside an image")
        return (Crop(top, left, height, width),)
    picture.check_size(height, width)
    return (Pad(top, left, height, width, "constant", (0,) * form.channels),)


def center_crop(picture: Picture, api: Api, output_size: object) -> Sequence[Step]:
    size = by_torchvision(parse_crop_size, output_size)
    require(are_numbers(size, 2), "the size is not one or two ints")
    require_size(*size)
    top, left = (
        where(spare >= 0, rounded(spare / 2), -(-spare // 2))
        for spare in (picture.form.height - size[0], picture.form.width - size[1])
    )
    steps = crop(picture, api, top, left, *size)
    return (*steps, *if_pil(picture, EXPAND_INFO)) if type(steps[0]) is Pad else steps


def pad(picture: Picture, api: Api, padding: object, fill: object, padding_mode: str) -> Sequence[Step]:
    arithmetic, form = arithmetic_of(picture, api, IMAGE_DTYPES), picture.form
    left, right, top, bottom = sides = by_torchvision(parse_padding, padding)
    require(all(map(is_int, sides)), "the padding is not made of ints")
    require(padding_mode in PADDING_MODES, "the padding mode is unknown")
    if isinstance(fill, list | tuple) and arithmetic is not Arithmetic.PIL:
        require(api is Api.V2, "v1 pads a tensor with a single number")
        require(padding_mode == "constant" or len(fill) == 1, "only constant padding takes several fills")
    height, width = form.height + top + bottom, form.width + left + right
    if padding_mode == "constant":
        is_left = (form.height + top > 0) & (form.height + bottom > 0) & (height > 0)
        is_left &= (form.width + left > 0) & (form.width + right > 0) & (width > 0)
        require(is_left, "negative padding leaves nothing of the image")
    else:
        require_one_leading_dim(picture, arithmetic)
        require(
            functools.reduce(minimum, sides) >= 0,
            "only constant padding is translated with negative sides",
        )
        reach = maximum(maximum(left, right) - form.width, maximum(top, bottom) - form.height)
        require(
            padding_mode == "edge" or reach < (padding_mode == "symmetric"), "the padding exceeds the image"
        )
    levels = fill_levels(fill, picture)
    picture.check_size(height, width)
    info = if_pil(picture, EXPAND_INFO if padding_mode == "constant" else DROP_INFO)
    return (Pad(-top, -left, height, width, padding_mode, levels), *info)


translate_by_chance("RandomHorizontalFlip", hflip)
translate_by_chance("RandomVerticalFlip", vflip)


@translates(v1.CenterCrop, v2.CenterCrop)
def _center_crop(t: v1.CenterCrop | v2.CenterCrop, s: Tracer) -> None:
    s.apply(center_crop, output_size=t.size)


@translates(v1.Pad)
@translates(v2.Pad, _fill=is_dict)
def _pad(t: v1.Pad | v2.Pad, s: Tracer) -> None:
    s.apply(pad, fill=t.fill, padding=t.padding, padding_mode=t.padding_mode)


@translates(v2.RandomZoomOut, p=is_real, side_range=is_pair, _fill=is_dict)
def _zoom_out(t: v2.RandomZoomOut, s: Tracer) -> None:
    def padding(height: int, width: int, growth: float, across: float, down: float) -> list[int]:
        """Returns the padding of the four sides, rounding each term as torchvision's tensors do."""
        (least, most), dtype = t.side_range, torch.get_default_dtype()
        real = as_float32 if dtype is torch.float32 else lambda value: torch.tensor(value, dtype=dtype).item()
        factor = real(real(least) + real(growth * real(most - least)))
        columns, rows = truncated(real(width * factor)) - width, truncated(real(height * factor)) - height
        left, top = truncated(real(columns * across)), truncated(real(rows * down))
        return [left, top, columns - left, rows - top]

    def zoom_out() -> None:
        sides = padding(*s.size, *[s.uniform((0, 1)) for _ in range(3)])
        s.apply(pad, fill=t.fill, padding=sides, padding_mode="constant")

    s.by_chance(t.p, zoom_out)


def _is_plain_size(size: object) -> bool:
    """Returns whether the size is two Python ints. NumPy's may overflow, so they fall back."""
    return isinstance(size, list | tuple) and len(size) == 2 and all(map(is_int, size))


@translates(v1.RandomCrop, size=_is_plain_size)
def _random_crop_v1(t: v1.RandomCrop, s: Tracer) -> None:
    def pad_by(padding: object) -> None:
        s.apply(pad, fill=t.fill, padding=padding, padding_mode=t.padding_mode)

    height, width = t.size
    if t.padding is not None:
        pad_by(t.padding)
    if t.pad_if_needed:
        rows, columns = s.size
        s.when(columns < width, lambda: pad_by([width - columns, 0]))
        s.when(rows < height, lambda: pad_by([0, height - rows]))
    rows, columns = s.size
    s.refuse_if((rows < height) | (columns < width), lambda: t.get_params(as_meta(s.argument), t.size))
    top, left = s.draw(samplers.crop_corner, rows - height, columns - width, True)
    s.apply(crop, top=top, left=left, height=height, width=width)


@translates(v2.RandomCrop, size=_is_plain_size, padding=optional(lambda sides: are_numbers(sides, 4)))
def _random_crop(t: v2.RandomCrop, s: Tracer) -> None:
    (rows, columns), (height, width) = s.size, t.size
    left, right, top, bottom = t.padding or (0, 0, 0, 0)
    spare_rows, spare_columns = rows + (top + bottom - height), columns + (left + right - width)
    if t.pad_if_needed:  # what is lacking goes on both sides
        lacking_rows, lacking_columns = maximum(-spare_rows, 0), maximum(-spare_columns, 0)
        left, right, top, bottom = (
            left + lacking_columns,
            right + lacking_columns,
            top + lacking_rows,
            bottom + lacking_rows,
        )
        spare_rows, spare_columns = spare_rows + 2 * lacking_rows, spare_columns + 2 * lacking_columns
    s.refuse_if((spare_rows < 0) | (spare_columns < 0), s.make_params)
    y, x = s.draw(samplers.crop_corner, spare_rows, spare_columns, False)
    s.when(
        (left != 0) | (right != 0) | (top != 0) | (bottom != 0),
        lambda: s.apply(pad, fill=t.fill, padding=[left, top, right, bottom], padding_mode=t.padding_mode),
    )
    # With no room, torchvision returns its input. In a batch, a crop of the whole does as well.
    if ((spare_rows > 0) | (spare_columns > 0)) is not False:
        s.apply(crop, top=y, left=x, height=height, width=width)


@translates(v1.FiveCrop, v2.FiveCrop, v1.TenCrop, v2.TenCrop)
def _five_or_ten_crops(t: v1.FiveCrop | v2.FiveCrop | v1.TenCrop | v2.TenCrop, s: Tracer) -> None:
    def crops_of(picture: Picture) -> tuple[Picture, ...]:
        sides = [s.picture_of(s.image_of(picture))]  # the crops of a tensor are views of one result
        if isinstance(t, v1.TenCrop | v2.TenCrop):
            flipped = s.applied(vflip if t.vertical_flip else hflip, sides[0].copy(), {})
            sides.append(s.picture_of(s.image_of(flipped)))
        return tuple(part for side in sides for part in _five_crops(side, t.size, s))

    if all(_holds_crops(picture, t.size) for picture in s.targets):
        s.map_targets(crops_of)
    else:
        s.fall_back_transform(Fallback("the sample is not just images that the crops fit in"))


def _holds_crops(picture: object, size: object) -> bool:
    """Returns whether a leaf is an image that can take steps, and in which a crop of this size fits."""
    if type(picture) is not Picture or picture.unsupported_reason or picture.is_mask:
        return False
    if picture.form.dtype not in IMAGE_DTYPES or not (isinstance(size, list | tuple) and len(size) == 2):
        return False
    return all(type(n) is int and 0 < n <= side for n, side in zip(size, picture.form[1:3], strict=True))


def _five_crops(picture: Picture, size: Sequence[int], s: Tracer) -> list[Picture]:
    """Returns five pending crops of an image: its four corners and its centre."""
    height, width = size
    bottom, right = picture.form.height - height, picture.form.width - width
    parts = []
    for top, left in (
        (0, 0),
        (0, right),
        (bottom, 0),
        (bottom, right),
        (round(bottom / 2), round(right / 2)),
    ):
        parts.append(picture.copy())
        s.add(parts[-1], (Crop(top, left, height, width),))
    return parts


@translates(v2.UniformTemporalSubsample, **acts_on(torch.Tensor))
def _temporal_subsample(t: v2.UniformTemporalSubsample, s: Tracer) -> None:
    def subsampled(clip: object) -> object:
        if type(clip) is not Picture or issubclass(clip.kind, (PIL_IMAGE, tv_tensors.Image, tv_tensors.Mask)):
            return clip
        if clip.unsupported_reason or not clip.lead or type(t.num_samples) is not int or t.num_samples < 1:
            fallback = Fallback(clip.unsupported_reason or "there are no frames")
            return s.fall_back_leaf(clip, lambda value: t.transform(value, {}), fallback)
        clip.keep_frames(torch.linspace(0, clip.lead[-1] - 1, t.num_samples, device="cpu").long().tolist())
        return clip

    s.map_targets(subsampled)
