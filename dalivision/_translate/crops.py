"""Crops, pads, flips and the choice of frames."""

from collections.abc import Sequence
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from .._errors import require
from .._picture import PIL_IMAGE, PIXEL_DTYPES, Picture
from .._sample import Sample
from .._steps import Copy, Crop, Dialect, Flip, Mix, Pad, Step
from .._versions import parse_crop_size, parse_padding
from .checks import arithmetic, fill_levels, require_one_leading_dim
from .draws import below, fires, make_params, size_of, stand_in
from .registry import translates
from .repeats import Redraw, by_chance, same_steps

_HORIZONTAL, _VERTICAL = (Flip(True, False),), (Flip(False, True),)
_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")


def hflip(picture: Picture, dialect: Dialect) -> Sequence[Step]:
    arithmetic(picture, dialect)
    return _HORIZONTAL


def vflip(picture: Picture, dialect: Dialect) -> Sequence[Step]:
    arithmetic(picture, dialect)
    return _VERTICAL


def crop(picture: Picture, dialect: Dialect, top: int, left: int, height: int, width: int) -> Sequence[Step]:
    arithmetic(picture, dialect)
    require(type(height) is type(width) is int and height > 0 and width > 0, "the size is not a positive int")
    form = picture.form
    if 0 <= top <= form.height - height and 0 <= left <= form.width - width:
        return (Crop(top, left, height, width),)
    picture.check_size(height, width)
    return (Pad(top, left, height, width, "constant", (0,) * form.channels),)


def center_crop(picture: Picture, dialect: Dialect, output_size: Any) -> Sequence[Step]:
    height, width = parse_crop_size(output_size)
    top, left = (
        round(spare / 2) if spare >= 0 else -(-spare // 2)
        for spare in (picture.form.height - height, picture.form.width - width)
    )
    return crop(picture, dialect, top, left, height, width)


def pad(picture: Picture, dialect: Dialect, padding: Any, fill: Any, padding_mode: str) -> Sequence[Step]:
    dialect, form = arithmetic(picture, dialect), picture.form
    left, right, top, bottom = parse_padding(padding)
    require(type(left) is type(right) is type(top) is type(bottom) is int, "the padding is not made of ints")
    require(padding_mode in _PADDING_MODES, "the padding mode is unknown")
    if isinstance(fill, list | tuple) and dialect is not Dialect.PIL:
        require(dialect is Dialect.V2, "v1 pads a tensor with a single number")
        require(padding_mode == "constant" or len(fill) == 1, "only constant padding takes several fills")
    height, width = form.height + top + bottom, form.width + left + right
    if padding_mode != "constant":
        require_one_leading_dim(picture, dialect)
        require(
            min(left, right, top, bottom) >= 0,
            "only constant padding is translated with negative sides; crop in a step of its own",
        )
        reach = max(left - form.width, right - form.width, top - form.height, bottom - form.height)
        require(
            padding_mode == "edge" or reach < (padding_mode == "symmetric"), "the padding exceeds the image"
        )
    elif min(left, right, top, bottom) < 0:
        rows, columns = form.height + min(top, 0) + min(bottom, 0), form.width + min(left, 0) + min(right, 0)
        require(rows > 0 and columns > 0, "negative padding leaves nothing of the image")
    levels = fill_levels(fill, picture)
    picture.check_size(height, width)
    return (Pad(-top, -left, height, width, padding_mode, levels),)


@translates(v1.RandomHorizontalFlip, v2.RandomHorizontalFlip)
def _horizontal_flip(t: Any, sample: Sample) -> Redraw:
    if fires(sample, t.p):
        sample.apply(hflip)
    return by_chance(t.p)


@translates(v1.RandomVerticalFlip, v2.RandomVerticalFlip)
def _vertical_flip(t: Any, sample: Sample) -> Redraw:
    if fires(sample, t.p):
        sample.apply(vflip)
    return by_chance(t.p)


@translates(v1.CenterCrop, v2.CenterCrop)
def _center_crop(t: Any, sample: Sample) -> Redraw:
    sample.apply(center_crop, output_size=t.size)
    return same_steps


@translates(v1.Pad, v2.Pad)
def _pad(t: Any, sample: Sample) -> Redraw:
    sample.apply(pad, fill=t.fill, padding=t.padding, padding_mode=t.padding_mode)
    return same_steps


@translates(v2.RandomZoomOut)
def _zoom_out(t: Any, sample: Sample) -> None:
    if fires(sample, t.p):
        sample.apply(pad, fill=t.fill, **make_params(t, sample), padding_mode="constant")


@translates(v1.RandomCrop)
def _random_crop_v1(t: Any, sample: Sample) -> Redraw:
    if t.padding is not None:
        sample.apply(pad, fill=t.fill, padding=t.padding, padding_mode=t.padding_mode)
    height, width = size_of(sample)
    if t.pad_if_needed and width < t.size[1]:
        sample.apply(pad, fill=t.fill, padding=[t.size[1] - width, 0], padding_mode=t.padding_mode)
    if t.pad_if_needed and height < t.size[0]:
        sample.apply(pad, fill=t.fill, padding=[0, t.size[0] - height], padding_mode=t.padding_mode)
    rows, columns = size_of(sample)
    top, left, height, width = t.get_params(stand_in(sample.leaves[0]), t.size)
    sample.apply(crop, top=top, left=left, height=height, width=width)
    if (rows, columns) == (height, width):
        return same_steps
    return lambda steps: (
        *steps[:-1],
        Crop(below(rows - height + 1), below(columns - width + 1), height, width),
    )


@translates(v2.RandomCrop)
def _random_crop(t: Any, sample: Sample) -> Redraw:
    """Draws as `make_params` does, which alone would take longer than the pixels of a small image."""
    (height, width), (crop_height, crop_width) = size_of(sample), t.size
    left, right, top, bottom = t.padding or (0, 0, 0, 0)
    spare_rows, spare_columns = height + top + bottom - crop_height, width + left + right - crop_width
    if spare_rows < 0 or spare_columns < 0:
        if not t.pad_if_needed:
            make_params(t, sample)  # raises, in torchvision's words
        rows, columns = max(-spare_rows, 0), max(-spare_columns, 0)
        left, right, top, bottom = left + columns, right + columns, top + rows, bottom + rows
        spare_rows, spare_columns = abs(spare_rows), abs(spare_columns)

    def draw() -> Crop:
        y, x = spare_rows and below(spare_rows + 1), spare_columns and below(spare_columns + 1)
        return Crop(y, x, crop_height, crop_width)

    window = draw()
    if left or right or top or bottom:
        sample.apply(pad, fill=t.fill, padding=[left, top, right, bottom], padding_mode=t.padding_mode)
    if not (spare_rows or spare_columns):
        return same_steps
    sample.apply(crop, top=window.top, left=window.left, height=crop_height, width=crop_width)
    return lambda steps: (*steps[:-1], draw())


@translates(v2.RandomIoUCrop)
def _iou_crop(t: Any, sample: Sample) -> None:
    t.check_inputs([stand_in(leaf) for leaf in sample.leaves])
    window = make_params(t, sample)
    if window:
        is_kept = window.pop("is_within_crop_area")
        sample.apply(crop, **window)
        for leaf in sample.leaves:
            if isinstance(leaf, tv_tensors.BoundingBoxes):
                leaf[~is_kept] = 0


@translates(v1.FiveCrop, v2.FiveCrop, v1.TenCrop, v2.TenCrop)
def _five_or_ten_crops(t: Any, sample: Sample) -> None:
    pictures = [sample.leaves[index] for index in sample.targets]
    if not all(_holds_crops(picture, t.size) for picture in pictures):
        sample.hand_over(t, "the sample is not just images that the crops fit in")
        return
    leaves = list(sample.leaves)
    # Computed once here, or each crop would repeat the steps so far.
    for index, whole in zip(sample.targets, sample.compute(pictures), strict=True):
        sides = [sample.picture(whole)]
        if hasattr(t, "vertical_flip"):
            flipped = sample.picture(whole)
            sample.add(flipped, _VERTICAL if t.vertical_flip else _HORIZONTAL)
            sides.append(sample.picture(sample.compute([flipped])[0]))
        leaves[index] = tuple(part for side in sides for part in _five_crops(side, t.size, sample))
    sample.reopen(sample.assemble(leaves))


def _holds_crops(picture: Any, size: Any) -> bool:
    if type(picture) is not Picture or picture.obstacle or picture.form.dtype not in PIXEL_DTYPES:
        return False
    is_pair = isinstance(size, list | tuple) and len(size) == 2
    return is_pair and all(
        type(n) is int and 0 < n <= side for n, side in zip(size, picture.form[1:3], strict=True)
    )


def _five_crops(picture: Picture, size: Sequence[int], sample: Sample) -> list[Picture]:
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
        parts.append(picture.clone())
        sample.add(parts[-1], (Crop(top, left, height, width),))
    return parts


@translates(v2.UniformTemporalSubsample)
def _temporal_subsample(t: Any, sample: Sample) -> None:
    for index in sample.targets:
        clip = sample.leaves[index]
        if type(clip) is not Picture or issubclass(clip.kind, (PIL_IMAGE, tv_tensors.Image)):
            continue
        if clip.obstacle or not clip.lead or type(t.num_samples) is not int or t.num_samples < 1:
            sample.fall_back(
                index, lambda value: t.transform(value, {}), clip.obstacle or "there are no frames"
            )
            continue
        if any(type(step) is Mix for step in clip.steps):
            clip.start_stage()  # its weights go by the old numbers of the frames
        length, frames = clip.lead[-1], clip.selection or range(clip.frame_count)
        kept = torch.linspace(0, length - 1, t.num_samples, device="cpu").long().tolist()
        clip.selection = [frames[first + time] for first in range(0, len(frames), length) for time in kept]
        clip.lead = (*clip.lead[:-1], t.num_samples)
        clip.extend((Copy(),))
