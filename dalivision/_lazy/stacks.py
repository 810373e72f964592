"""The states of lazy tensors that are more than one picture: stacks, and views with any order of dims."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .._backends.backend import Group
from .._backends.render import empty, group_of, on_their_devices, view_of_input, write
from .._base.errors import Declined
from .._ir.columns import require
from .._ir.picture import Picture
from .._ir.steps import Convert, Copy, Crop, Flip, Form, Pad, Resize, Step
from .._ir.strides import Strides
from . import frames as layout
from .frames import CHANNEL, COLUMN, COPY, ROW, Frames
from .memory_formats import dense_strides
from .session import Session
from .state import STATE, LazyState, Metadata, crop_tensor, is_view, record_steps


class View(NamedTuple):
    """Two meta tensors of one shape, on which torch itself works out what a view shows.

    Attributes:
        strided: has the strides and the offset that the real tensor would have.
        coordinates: has those in the made-up storage of `frames.py`.
    """

    strided: torch.Tensor
    coordinates: torch.Tensor

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "View":
        """Applies a view operation to both tensors."""
        return View(function(self.strided), function(self.coordinates))


class StridedState(LazyState):
    """A view of another state's memory, in which dims may be reordered, added, dropped or sliced."""

    __slots__ = ()

    def __init__(self, session: Session, base: LazyState | None, view: View | None, kind: type) -> None:
        self._initialize(session, base, kind)
        self.strided_view = view

    def frames(self) -> Frames:
        """Returns a pending tensor of just the frames, channels and crop that this lazy view selects."""
        self.require_pending()
        shown = self.strided_view.coordinates
        return layout.select(self.pending_pictures(), shown.shape, shown.stride(), shown.storage_offset())

    def strides(self) -> Strides:
        return self.strided_view.strided.stride()

    def describe(self) -> Metadata:
        """Returns the lazy view's shape, dtype and device, without computing pixels."""
        picture = self.root.own_pictures()[0]
        return Metadata(self.strided_view.strided.shape, picture.form.dtype, picture.device, None)

    def picture(self) -> Picture:
        """Returns this lazy view as one pending image, and declines if it spans several or is permuted."""
        if (picture := _as_picture(self.frames(), self.strides(), self.kind)) is None:
            raise Declined("it is a stack")
        return picture

    def picture_for_steps(self) -> Picture:
        """Returns this lazy view as a new pending image to append steps to, or declines."""
        return self.picture()

    def as_result(self) -> "Picture | StackState":
        """Returns a dense pending copy of this view to compute as a result: one image, or else a stack."""
        frames = self.frames()
        strides = dense_strides(frames.shape, self.strides())
        return _as_picture(frames, strides, self.kind) or StackState(self.session, frames, strides, self.kind)

    def outline_for_steps(self) -> Picture:
        """Returns a placeholder image of this view's shape and dtype, only to choose steps for."""
        self.require_pending()
        shape, outline = self.metadata.shape, self.pending_pictures()[0].copy()
        require(len(shape) >= 3 and not outline.is_mask, "it is no image")
        outline.lead, outline.form = tuple(shape[:-3]), Form._make((*shape[-3:], outline.form.dtype))
        outline.kind, outline.history, outline.trail = self.kind, self.strides(), None
        return outline

    def after(
        self, picture: Picture, steps: Sequence[Step], kind: type | None = None, call: Any = None
    ) -> LazyState:
        """Returns the state of a new lazy tensor: this one after these steps. Crops alone give a view."""
        if all(type(step) is Crop for step in steps):
            self.session.steps += steps
            return self.view(steps, kind or self.kind)
        frames = self.frames()
        append_steps(self.session, frames, _fit(steps, frames))
        picture.extend(steps, call)
        return state_for(self.session, frames, picture.torchvision_strides(), kind or self.kind)

    def apply_in_place(self, picture: Picture, steps: Sequence[Step]) -> None:
        """Records steps as an in-place op on this view's base, or declines if it covers only a part."""
        self.write_through(_fit(steps, self.frames()))

    def write_through(self, steps: Sequence[Step]) -> None:
        """Appends steps in place to this view's base tensor. Declines unless the view covers all of it."""
        root = self.root
        require(self.metadata.shape.numel() == root.describe().shape.numel(), "it writes to a part")
        require(all(step.is_pointwise for step in steps) or self.frames().is_upright, "it is permuted")
        root.extend_in_place(steps)

    def view(self, crops: Sequence[Any], kind: type) -> LazyState:
        """Returns the state of a lazy view of this tensor with these crops, whose class is `kind`."""
        view = view_of(self)
        for crop in crops:
            view = view.map(functools.partial(crop_tensor, crop=crop))
        return StridedState(self.session, self.root, view, kind)

    def take_from(self, pixels: torch.Tensor) -> torch.Tensor:
        """Returns this view of `pixels`, the materialized tensor of its base."""
        strided = self.strided_view.strided
        offset = pixels.storage_offset() + strided.storage_offset()
        return pixels.as_strided(strided.shape, strided.stride(), offset)

    def expose(self) -> Any:
        """Materializes the tensor and returns it, without reporting that user code needed its pixels."""
        return self.materialize(is_forced=False)


class StackState(StridedState):
    """Owns the memory of a tensor that is several pictures, or one with its dims in another order."""

    __slots__ = ("_strides", "contents")

    def __init__(self, session: Session, contents: Frames, strides: Strides, kind: type) -> None:
        super().__init__(session, None, None, kind)
        self.contents, self._strides = contents, strides
        for picture in contents.pictures:
            picture.history = None
            if not picture.is_mask:
                picture.become(torch.Tensor)
            if session.may_write:
                picture.snapshot_input()

    def frames(self) -> Frames:
        """Returns a copy of the stack's pending contents, to which steps can be appended."""
        self.require_pending()
        return self.contents.copy()

    def strides(self) -> Strides:
        return self._strides

    def describe(self) -> Metadata:
        """Returns the lazy stack's shape, dtype and device, without computing pixels."""
        picture = self.contents.pictures[0]
        return Metadata(torch.Size(self.contents.shape), picture.form.dtype, picture.device, None)

    def own_pictures(self) -> list[Picture]:
        """Returns the pending images that the stack is made of."""
        return self.contents.pictures

    def picture(self) -> Picture:
        """Returns the stack as one pending image, and declines if it has several or is permuted."""
        require(len(self.contents.pictures) == 1, "it is a stack")
        return super().picture()

    def extend_in_place(self, steps: Sequence[Step]) -> None:
        """Appends steps to all the stack's images in place. Declines for an expanded tensor."""
        require(0 not in self._strides, "torch refuses to write to an expanded tensor")
        append_steps(self.session, self.contents, steps)

    def allocate(self) -> tuple[torch.Tensor, list[Group]]:
        """Returns an unwritten tensor for the stack, and the pixel work to fill it. Then call `finish`."""
        return self.contents.allocate(self._strides, self.contents.pictures[0].device)

    def finish(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the computed tensor with the stack's type and strides, copying it if those differ."""
        if tensor.stride() != (strides := self._strides):
            stored = tensor[tuple(slice(None if stride else 1) for stride in strides)]
            copy = torch.empty_strided(stored.shape, strides, dtype=tensor.dtype, device=tensor.device)
            tensor = copy.copy_(stored).as_strided(tensor.shape, strides)
        return tensor if self.kind is torch.Tensor else tensor.as_subclass(self.kind)

    @classmethod
    def compute(cls, roots: Sequence[Any], is_forced: bool) -> list[Any]:
        """Computes several lazy stacks in one launch, and returns their real tensors."""
        session = roots[0].session

        def launch() -> list[torch.Tensor]:
            made = [root.allocate() for root in roots]
            write([group for _, groups in made for group in groups], session.settings)
            return [tensor for tensor, _ in made]

        def render(pictures: Sequence[Picture]) -> list[Any]:
            return list(map(cls.finish, roots, on_their_devices(launch, list(map(group_of, pictures)))))

        previous = session.render
        try:
            session.render = render
            return session.materialize([each for root in roots for each in root.own_pictures()], is_forced)
        finally:
            session.render = previous


def allocate_batch(stacks: Sequence[Any]) -> tuple[torch.Tensor, list[Group]] | None:
    """Returns an unwritten batch tensor for these lazy stacks, and the pixel work that fills its rows.

    Returns None unless all are stacks of one shape, dtype and device, whose rows the kernels can write.
    """
    if any(type(each) is not StackState for each in stacks) or len({x.describe() for x in stacks}) > 1:
        return None
    first = stacks[0].contents
    batch = empty(first.pictures[0], (len(stacks), *first.shape))
    groups = [each.contents.groups_into(row) for each, row in zip(stacks, batch, strict=True)]
    return None if None in groups else (batch, [group for own in groups for group in own])


def is_stack(value: object) -> bool:
    """Returns whether a value is a pending lazy tensor that spans several images or has permuted dims."""
    state = getattr(value, STATE, None)
    if not isinstance(state, StridedState) or state.is_materialized:
        return False
    try:
        state.picture()
    except Declined:
        return True
    return False


def real_memory(state: LazyState) -> torch.Tensor | None:
    """Returns the plain real tensor that a pending state aliases, or None if it has steps to compute."""
    if type(state) is not LazyState or not is_view(state.root.own_pictures()[0]):
        return None
    real: Any = view_of_input(state.picture_for_steps())
    return real if type(real) is torch.Tensor else real.as_subclass(torch.Tensor)


def frames_of(state: LazyState) -> Frames:
    """Returns a pending copy of a lazy tensor, with the image axis of each dim, to derive another from."""
    if isinstance(state, StridedState):
        return state.frames()
    picture = state.picture_for_steps()
    if picture.is_view or picture.original is not None:
        dims = layout.UPRIGHT if picture.is_mask else layout.guess_image_dims(picture.shape)
        if dims is not layout.UPRIGHT and (real := real_memory(state)) is not None:
            return layout.frames_of_tensor(real, layout.numbered(real.shape, dims))
        picture.extend(COPY)
    return layout.frames_of_picture(picture)


def view_of(state: LazyState) -> View:
    """Returns cached meta tensors with a lazy tensor's shape and strides, to run view operations on."""
    if state.strided_view is None:
        if state.base is not None:
            state.strided_view = view_of(state.base).map(state.take_from)
        else:
            frames = contents_of(state)
            require(type(state) is not LazyState or not frames.pictures[0].is_view, "it is only uploaded")
            state.keeps_layout = True
            state.strided_view = View(
                meta(frames.shape, state.strides()), meta(frames.shape, frames.coordinates())
            )
    return state.strided_view


def contents_of(root: LazyState) -> Frames:
    """Returns the pending images and dim layout of a lazy tensor that is no view, for reading only."""
    return root.contents if isinstance(root, StackState) else layout.frames_of_picture(root.described)


def meta(shape: Sequence[int], strides: Strides) -> torch.Tensor:
    """Returns a meta tensor of this shape and these strides."""
    return torch.empty_strided(shape, strides, dtype=torch.uint8, device="meta")


def state_for(session: Session, frames: Frames, strides: Strides, kind: type = torch.Tensor) -> LazyState:
    """Returns the lazy state of a new tensor with these contents: a single image if possible, or a stack."""
    picture = _as_picture(frames, strides, kind)
    return StackState(session, frames, strides, kind) if picture is None else LazyState(session, picture)


def _as_picture(frames: Frames, strides: Strides, kind: type) -> Picture | None:
    """Returns a pending tensor as one pending image, or None if it has several, a mask or permuted dims."""
    picture = frames.pictures[0]
    if len(frames.pictures) > 1 or picture.is_mask or not frames.is_upright:
        return None
    if picture.lead != frames.shape[:-3]:
        layout.regroup(picture, frames.shape[:-3])
    picture.history = strides
    picture.become(kind)
    return picture


def append_steps(session: Session, frames: Frames, steps: Sequence[Step]) -> None:
    """Appends steps to all frames, and declines if the backend cannot run them."""
    require(not frames.pictures[0].is_mask, "it holds masks")
    record_steps(session, frames.pictures[0], steps)
    frames.extend(steps)


def _fit(steps: Sequence[Step], frames: Frames) -> Sequence[Step]:
    """Adapts steps chosen for (C, H, W) dims to a pending tensor that may be permuted, or declines."""
    has_planes = frames.has_axis_at(ROW, -2) and frames.has_axis_at(COLUMN, -1)
    if frames.has_axis_at(CHANNEL, -3) and (has_planes or all(step.is_pointwise for step in steps)):
        return steps
    fitted = []
    for step in steps:
        if type(step) is Pad and has_planes and len(set(step.fill)) == 1:
            step = replace(step, fill=step.fill[:1] * frames.form.channels)
        elif type(step) is not Copy and not (type(step) is Convert and step.normalize is None):
            require(has_planes and type(step) in (Crop, Flip, Resize), "its dims are in another order")
        fitted.append(step)
    return fitted
