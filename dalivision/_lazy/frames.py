"""Maps the dims of a tensor to the frames, channels, rows and columns of the pictures that hold its pixels.

The *canonical* order of those axes is (*lead, C, H, W), and an axis is named by its negative index in that.
A view's dims are traced back to them through *coordinates*: strides and an offset in a made-up storage, whose
rows and planes are spaced so widely that each stride tells which axis it steps along.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchvision import tv_tensors

from .._backends.backend import Group
from .._backends.memory import with_huge_pages
from .._base import availability
from .._io.encoded import File
from .._ir.columns import ONE_SAMPLE, require
from .._ir.picture import PIXEL_DTYPES, Picture
from .._ir.steps import Channels, Copy, Crop, Form, Mix, Step
from .._ir.strides import Strides, contiguous_strides

if availability.UNAVAILABLE_REASON is None:
    from .._backends.program.launch import can_write_into

CHANNEL, ROW, COLUMN = -3, -2, -1
Axes = tuple[int | None, ...]  # the axis of each dim, or None for a dim of size 1
COPY = (Copy(),)


@dataclass(slots=True)
class Frames:
    """A tensor whose pixels are the frames of several pictures, which all have the same form.

    The pictures' frames, end to end, fill the leading axes in row-major order.
    """

    pictures: list[Picture]
    shape: tuple[int, ...]
    axes: Axes

    @property
    def form(self) -> Form:
        return self.pictures[0].form

    def copy(self) -> "Frames":
        """Returns a copy of this pending tensor, to which steps can be appended independently."""
        return Frames([each.copy() for each in self.pictures], self.shape, self.axes)

    def has_axis_at(self, axis: int, dim: int) -> bool:
        """Returns whether `dim` is the image's CHANNEL, ROW or COLUMN `axis`, or both have size 1."""
        if not -len(self.shape) <= dim < len(self.shape):
            return False
        return self.axes[dim] == axis or self.shape[dim] == self.form[axis + 3] == 1

    @property
    def is_upright(self) -> bool:
        """Whether its dims are in the order (..., C, H, W), with the leading ones unpermuted."""
        lead = [axis for axis in self.axes[:-3] if axis is not None]
        return lead == sorted(lead) and all(self.has_axis_at(axis, axis) for axis in (CHANNEL, ROW, COLUMN))

    def extend(self, steps: Sequence[Step]) -> None:
        """Appends steps to all frames and updates the shape. A resized axis must not be permuted."""
        before = self.form
        for picture in self.pictures:
            picture.extend(steps)
        if (after := self.form)[:3] != before[:3]:
            shape, axes = list(self.shape), list(self.axes)
            for axis, old, new in zip((CHANNEL, ROW, COLUMN), before[:3], after[:3], strict=True):
                if old != new:
                    shape[axis], axes[axis] = new, axis if new > 1 else None
            self.shape, self.axes = tuple(shape), tuple(axes)

    def coordinates(self) -> Strides:
        """Returns its strides in a virtual storage, padded so that each stride identifies an image axis."""
        channels, height, width, _ = self.form
        return self.strides_in(contiguous_strides((*self.lead(), channels, 2 * height, 2 * width)))

    def lead(self) -> list[int]:
        """Returns the sizes of its batch or time axes, from the outermost in."""
        found = sorted((a, n) for a, n in zip(self.axes, self.shape, strict=True) if a and a < CHANNEL)
        return [size for _, size in found]

    def strides_in(self, canonical: Strides) -> Strides:
        """Returns the strides of its dims, given the strides of the axes in (..., C, H, W) order."""
        return tuple(1 if axis is None else canonical[axis] for axis in self.axes)

    def select(self, outer: int | None = None, indices: Sequence[int] | None = None) -> "Frames":
        """Returns a pending copy with only `indices` along the dim `outer`, whose frames are outermost."""
        return select(self.pictures, self.shape, self.coordinates(), 0, outer, indices)

    def groups_into(self, tensor: torch.Tensor) -> list[Group] | None:
        """Returns the pixel work that computes it into `tensor`, or None for unwritable strides."""
        whole = as_canonical(tensor, self.axes)
        if not can_write_into(whole):
            return None
        sizes, strides, groups, first = whole.shape[-3:], whole.stride(), [], 0
        offsets = _offsets(int(whole.storage_offset()), whole.shape[:-3], strides)
        for picture in self.pictures:
            lead, count = picture.lead, picture.frame_count
            own, first = offsets[first : first + count], first + count
            steps = [own[n % count] - own[0] or 1 for n in contiguous_strides(lead)] if lead else []
            if count > 1 and (min(steps) < 0 or _offsets(own[0], lead, steps) != own):
                return None
            output = whole.as_strided((*lead, *sizes), (*steps, *strides[-3:]), own[0])
            output = output.squeeze(-3) if picture.is_mask else output
            groups.append(Group(picture, [picture.first_source], ONE_SAMPLE, [output]))
        return groups

    def allocate(self, strides: Strides, device: torch.device) -> tuple[torch.Tensor, list[Group]]:
        """Returns an unwritten tensor of its shape, and the pixel work that will fill it.

        It has these strides if the kernels can write those, and else is contiguous in the canonical order.
        """
        tensor = torch.empty_strided(self.shape, strides, dtype=self.form.dtype, device=device)
        if (groups := self.groups_into(tensor)) is not None:
            return with_huge_pages(tensor), groups
        strides = self.strides_in(contiguous_strides((*self.lead(), *self.form[:3])))
        return self.allocate(strides, device)


def _offsets(first: int, sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Returns the offset of each index of these dims, in row-major order."""
    offsets = [first]
    for size, stride in zip(sizes, strides, strict=False):
        offsets = [offset + index * stride for offset in offsets for index in range(size)]
    return offsets


def numbered(shape: Sequence[int], image_dims: dict[int, int]) -> Axes:
    """Returns each dim's index in (..., C, H, W) order, given the C, H and W dims. Size-1 dims get None."""
    axes, lead = [], itertools.count(CHANNEL - 1, -1)
    for dim in range(-1, -1 - len(shape), -1):
        axes.append(None if shape[dim] == 1 else image_dims.get(dim) or next(lead))
    return tuple(reversed(axes))


UPRIGHT, _MASK = {CHANNEL: CHANNEL, ROW: ROW, COLUMN: COLUMN}, {ROW: ROW, COLUMN: COLUMN}
_CHANNELS_LAST, _CHANNELS_FIRST = {-1: CHANNEL, -3: ROW, -2: COLUMN}, {-4: CHANNEL, **_MASK}


def guess_image_dims(shape: Sequence[int]) -> dict[int, int]:
    """Returns the dims of a real tensor that look like CHANNEL, ROW and COLUMN. A miss only costs time."""
    if len(shape) < 3 or shape[-3] == 3:
        return UPRIGHT
    if shape[-1] == 3 or shape[-1] <= 4 < shape[-3]:
        return _CHANNELS_LAST
    return _CHANNELS_FIRST if len(shape) > 3 and shape[-4] == 3 and shape[-3] > 1 else UPRIGHT


def frames_of_picture(picture: Picture) -> Frames:
    """Describes one pending image as a pending tensor, with its shape and the image axis of each dim."""
    return Frames([picture], shape := picture.shape, numbered(shape, _MASK if picture.is_mask else UPRIGHT))


def frames_of_tensor(tensor: torch.Tensor, axes: Axes, is_mask: bool = False, owns: bool = False) -> Frames:
    """Describes a real tensor as a pending copy of it. `owns` says that nothing else can write to it."""
    whole = as_canonical(tensor, axes)
    require(not is_mask or whole.shape[-3] == 1, "a mask has no channels")
    picture = Picture(whole.squeeze(-3).as_subclass(tv_tensors.Mask) if is_mask else whole, None)
    require(picture.unsupported_reason is None, "the kernels cannot read it")
    picture.extend(COPY)
    picture.owns_source = owns
    return Frames([picture], tuple(tensor.shape), axes)


def as_canonical(tensor: torch.Tensor, axes: Axes) -> torch.Tensor:
    """Returns a view of a tensor with its dims in the order (..., C, H, W)."""
    count = -min(CHANNEL, *filter(None, axes), 0)
    sizes, strides = [1] * count, [1] * count
    for axis, size, stride in zip(axes, tensor.shape, tensor.stride(), strict=True):
        if axis is not None:
            sizes[axis], strides[axis] = size, stride
    return tensor.as_strided(sizes, strides)


def to_contiguous(coordinate: int, form: Form) -> int:
    """Converts a stride or offset from the padded virtual storage to a contiguous (..., C, H, W) tensor."""
    plane, rest = divmod(coordinate, 4 * form.height * form.width)
    row, column = divmod(rest, 2 * form.width)
    return (plane * form.height + row) * form.width + column


def select(
    pictures: list[Picture],
    shape: Sequence[int],
    coordinates: Strides,
    offset: int,
    outer: int | None = None,
    indices: Sequence[int] | None = None,
) -> Frames:
    """Returns a pending tensor of just the frames, channels and crop that a strided view selects.

    The dim `outer` comes first among those, and keeps only `indices`. It declines for a view that skips,
    splits or merges rows, columns or channels.
    """
    channels, height, width, dtype = pictures[0].form
    row, plane = 2 * width, 4 * height * width
    first, rest = divmod(offset, plane)
    (top, left), (frame, channel) = divmod(rest, row), divmod(first, channels)
    window, picks, frames, lead = Crop(top, left, 1, 1), [channel], [frame], []
    sizes = list(shape)
    axes: list[int | None] = [None] * len(shape)
    dims = range(len(shape)) if outer is None else sorted(range(len(shape)), key=outer.__ne__)
    for dim in dims:
        is_picked = dim == outer and indices is not None
        kept = indices if is_picked and indices else range(shape[dim])
        stride = coordinates[dim] * (shape[dim] > 1)
        sizes[dim], axis = len(kept), None
        if stride % (channels * plane) == 0:
            frames = [each + index * stride // (channels * plane) for each in frames for index in kept]
            lead += [dim] * (len(kept) > 1)
        elif stride % plane == 0:
            require(len(picks) == 1, "it splits the channels")
            picks, axis = [picks[0] + index * stride // plane for index in kept], CHANNEL
        elif stride == row and not is_picked:
            window.height, axis = len(kept), ROW
        else:
            require(stride == 1 and not is_picked, "it skips rows or columns")
            window.width, axis = len(kept), COLUMN
        axes[dim] = axis if len(kept) > 1 else None
    for axis, dim in enumerate(lead, CHANNEL - len(lead)):
        axes[dim] = axis
    steps: list[Step] = [window] * ((window.height, window.width) != (height, width))
    if picks != list(range(channels)):
        require(max(picks) < channels and dtype in PIXEL_DTYPES, "its channels cannot be picked")
        steps.append(Channels(tuple(picks)))
    selected = _pictures_at(pictures, frames)
    for picture in selected if steps else ():
        picture.extend(steps)
    return Frames(selected, tuple(sizes), tuple(axes))


def _pictures_at(pictures: list[Picture], frames: list[int]) -> list[Picture]:
    """Returns pending images for just these frame indices. Neighbours from one image stay together."""
    starts = list(itertools.accumulate([each.frame_count for each in pictures], initial=0))
    if frames == list(range(starts[-1])):
        return [each.copy() for each in pictures]
    selected = []
    for end, run in itertools.groupby(frames, lambda frame: bisect.bisect(starts, frame)):
        whole, own = pictures[end - 1], [frame - starts[end - 1] for frame in run]
        if starts[end] - starts[end - 1] == 1:
            selected += [whole.copy() for _ in own]
            continue
        selected.append(picture := whole.copy())
        # The weights of Mix go by the old numbers of the frames, and a video is only decoded forwards.
        if Mix in map(type, whole.steps) or (isinstance(whole.source, File) and own != sorted(own)):
            picture.start_segment()
        picture.selection = own if picture.selection is None else [picture.selection[n] for n in own]
        picture.lead, picture.history = (len(own),), None
    return selected


def regroup(picture: Picture, lead: tuple[int, ...]) -> None:
    """Reshapes a pending image's leading dims, in place. Strides stay right if only a dim of 1 differs."""
    source = picture.source
    if isinstance(source, File) and len(source.shape) > 3 and len(lead) != 1:
        picture.start_segment()  # a long video is written in pieces along its one leading dim
    picture.extend(())  # which records the old dims in its history
    picture.lead = lead


def join(parts: Sequence[Frames], dim: int, is_new: bool) -> Frames:
    """Stacks pending tensors along a new dim, or concatenates them along their outermost leading dim."""
    first = parts[0]

    def others(values: tuple[Any, ...]) -> tuple[Any, ...]:
        return values if is_new else values[:dim] + values[dim + 1 :]

    shape, axes = others(first.shape), others(first.axes)
    expected = (first.form, first.pictures[0].device, first.pictures[0].is_mask, shape, axes)
    for part in parts:
        picture = part.pictures[0]
        own = (picture.form, picture.device, picture.is_mask, others(part.shape), others(part.axes))
        require(own == expected and (is_new or (part.axes[dim] or -math.inf) < CHANNEL), "they differ")
    size = len(parts) if is_new else sum(part.shape[dim] for part in parts)
    axis = min(CHANNEL, *filter(None, axes), 0) - 1 if size > 1 else None
    pictures = [picture for part in parts for picture in part.pictures]
    return Frames(pictures, (*shape[:dim], size, *shape[dim:]), (*axes[:dim], axis, *axes[dim:]))
