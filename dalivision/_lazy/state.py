"""The state of a lazy image: its pending picture, its aliases, and its pixels once it is materialized.

A pending picture either is a view of the caller's memory, or reads only a snapshot. So a later write to the
input never changes an earlier result, and a lazy image that user code keeps stays right.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .._backends.render import backend_for
from .._base.errors import Declined
from .._ir.columns import require
from .._ir.passes import leading_window
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import Channels, Copy, Crop, Gray, Step
from .._ir.strides import Strides
from .frames import regroup
from .session import Session

STATE = "_dalivision_state"  # the attribute of a lazy image that holds it
_MAY_EXPAND = frozenset({Channels, Gray})  # torchvision may give their channels a stride of 0


class Metadata(NamedTuple):
    """What a lazy tensor can tell without its pixels. `original` is the caller's tensor, if it is that."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    original: Any


class LazyState:
    """The pending pixels of a lazy image: a picture or, with a `base`, a view of that state.

    Attributes:
        kind: the type that the real image would have had.
        pixels: the real image, once it has been materialized. From then on, all calls go to that.
        window, indices: a view shows this window, indexed with each in turn. None adds a leading dim of 1,
            and 0 drops one. Other views are `StridedState`s, which cost more to make.
        keeps_layout: it has a view that depends on its picture's leading dims or strides.
        image: returns the lazy image, or None once that has been freed.
        metadata: that of a lazy tensor, which its `wrap` sets.
        strided_view: a cache for `stacks.view_of`.
    """

    __slots__ = (
        "_images", "_memory", "_picture", "base", "has_views", "image", "indices", "keeps_layout", "kind",
        "metadata", "pixels", "session", "strided_view", "window",
    )  # fmt: skip
    metadata: Metadata

    def __init__(self, session: Session, picture: Picture) -> None:
        if session.may_write and not picture.owns_source and not is_view(picture):
            if picture.is_view:  # on another device
                picture.extend((Copy(),))
            picture.snapshot_input()
        self._picture, picture.alias = picture, None
        self._initialize(session, None, picture.kind)

    def _initialize(self, session: Session, base: "LazyState | None", kind: type) -> None:
        """Sets the attributes of a new state, and marks `base`, if any, as having views."""
        self.session, self.base, self.kind = session, base, kind
        self.has_views = self.keeps_layout = False
        self.indices: tuple[int | None, ...] = ()
        self.window: Crop | None = None
        self.pixels: Any = None
        self.strided_view: Any = None
        self.image: Callable[[], Any] = _no_image
        self._images: list[Callable[[], Any]] = []
        if base is not None and not base.has_views:
            base.has_views = True
            if base.pixels is not None:
                base._set_pixels(base.pixels)

    def register(self, image: Any) -> None:
        """Records a weak reference to the lazy image of this state, here, in its base and in the session."""
        self.image = reference = weakref.ref(image)
        self.session.images.append(reference)
        (self.base or self)._images.append(reference)

    @property
    def root(self) -> "LazyState":
        """The state that owns the memory: the base of a view, or else itself."""
        return self.base or self

    @property
    def is_materialized(self) -> bool:
        return (self.base or self).pixels is not None

    @property
    def is_reachable(self) -> bool:
        """Whether user code still holds a lazy image that aliases its memory."""
        return any(image() is not None for image in self.root._images)

    @property
    def described(self) -> Picture:
        """A pending image with its shape, dtype and device, for reading only."""
        return self._picture if self.base is None else self.picture()

    def describe(self) -> Metadata:
        """Returns the lazy tensor's shape, dtype, device and original, without computing pixels."""
        picture, window = (self.base or self)._picture, self.window
        shape, original = picture.shape, picture.original
        if self.base is not None:
            shape = shape if window is None else (*shape[:-2], window.height, window.width)
            for index in self.indices:
                shape = shape[1:] if index == 0 else (1, *shape)
            original = original if window is None and self.kind is picture.kind else None
        return Metadata(torch.Size(shape), picture.form.dtype, picture.device, original)

    def strides(self) -> Strides:
        """Returns the strides that the real tensor would have had."""
        return self.described.torchvision_strides()

    def own_pictures(self) -> list[Picture]:
        """Returns the pending images whose pixels make up this tensor, which must not be a view."""
        return [self._picture]

    def pending_pictures(self) -> list[Picture]:
        """Returns the pending images behind this tensor or its base, or [] once it is materialized."""
        return [] if self.is_materialized else self.root.own_pictures()

    def picture(self) -> Picture:
        """Returns a copy of its pending image (source and steps), with any view's crop and indexing."""
        if self.base is None:
            return self._picture.copy()
        picture = self.base._picture.copy()
        if self.window is not None:
            picture.extend((self.window,))
        for index in self.indices:
            regroup(picture, picture.lead[1:] if index == 0 else (1, *picture.lead))
        picture.become(self.kind)
        return picture

    def require_pending(self) -> None:
        """Declines if no step may be appended: the image has been materialized, or its session has ended."""
        require(self.session.is_open and (self.base or self).pixels is None, "it has been materialized")
        require(not is_in_custom_function(), "autograd records the results of a custom Function")

    def picture_for_steps(self) -> Picture:
        """Returns a copy of its pending image (source and steps), to append more steps to.

        It declines once the image has been materialized, or if its source has been reshaped in place.
        """
        self.require_pending()
        picture = self.picture()
        if picture.owns_source:
            return picture
        source, (channels, height, width, dtype) = picture.source, picture.start
        if isinstance(source, torch.Tensor):
            require(
                source.shape[-3:] == (channels, height, width) and source.dtype is dtype, "it has changed"
            )
        elif isinstance(source, PIL_IMAGE):
            require(source.size == (width, height) and len(source.mode) == channels, "it has changed")
        return picture

    def outline_for_steps(self) -> Picture:
        """Returns a pending image of its shape and dtype, to choose steps for and then pass to `after`.

        Unlike `picture_for_steps` it also works for a stack, whose outline cannot be computed.
        """
        return self.picture_for_steps()

    def as_result(self) -> Any:
        """Returns the pending image or stack to compute when user code returns this one, or declines."""
        return self.picture_for_steps()

    def after(
        self, picture: Picture, steps: Sequence[Step], kind: type | None = None, call: Any = None
    ) -> "LazyState":
        """Returns the state of a new lazy image: this one after the steps of the functional `call`.

        `picture` is from `outline_for_steps`, and is used up.
        """
        kind = kind or self.kind
        if kind is not PIL_IMAGE and self.kind is not PIL_IMAGE and all(type(step) is Crop for step in steps):
            self.session.steps += steps
            return self.view(steps, kind)
        record_steps(self.session, picture, steps)
        picture.extend(steps, call)
        picture.become(kind)
        return LazyState(self.session, picture)

    def apply_in_place(self, picture: Picture, steps: Sequence[Step]) -> None:
        """Records steps as an in-place op, which its aliases see too. Declines for a cropped view."""
        require(self.window is None, "it writes to a part")
        self.root.extend_in_place(steps)

    def extend_in_place(self, steps: Sequence[Step]) -> None:
        """Appends steps in place, keeping its strides. Declines if it aliases the caller's memory."""
        picture = self._picture.copy()
        require(not is_view(picture), "it writes to real memory")
        if picture.kind is not PIL_IMAGE and not _MAY_EXPAND.isdisjoint(map(type, picture.steps)):
            require(0 not in picture.torchvision_strides(), "torch refuses to write to an expanded tensor")
        record_steps(self.session, picture, steps)
        picture.extend(steps)
        if picture.kind is not PIL_IMAGE:
            picture.history = self._picture.history
        self._picture = picture

    def index(self, index: int | None) -> "LazyState":
        """Returns the state of `tensor[None]`, or of `tensor[0]` for a leading dim of 1."""
        new = self.view((), torch.Tensor)
        new.indices, new.root.keeps_layout = (*self.indices, index), True
        return new

    def view(self, crops: Sequence[Step], kind: type) -> "LazyState":
        """Returns the state of a tensor of this type that aliases a window of this one."""
        root, new = self.root, LazyState.__new__(LazyState)
        new._initialize(self.session, root, kind)
        new.window, new.indices = self.window, self.indices
        if crops:
            new.window = leading_window((*filter(None, [self.window]), *crops), root._picture.form)[0]
        return new

    def take_from(self, pixels: torch.Tensor) -> torch.Tensor:
        """Returns this view of `pixels`, the materialized tensor of its base."""
        for index in self.indices:
            pixels = pixels[index]
        return pixels if self.window is None else crop_tensor(pixels, self.window)

    def materialize(self, is_forced: bool = True) -> Any:
        """Returns the real image, computing it on first use. With `is_forced`, user code needs it."""
        with self.session.lock:
            if self.pixels is None and self.base is None:
                self._set_pixels(self.compute([self], is_forced)[0])
            elif self.pixels is None:
                self.root.materialize(is_forced)
                with torch.enable_grad():  # torch forbids some writes to a view that is made without
                    self.pixels = self.take_from(self.root._memory).as_subclass(self.kind)
            return self.pixels

    @classmethod
    def compute(cls, roots: Sequence[Any], is_forced: bool) -> list[Any]:
        """Computes several lazy images, none of them a view, in one launch, and returns the real ones."""
        return roots[0].session.materialize([root._picture for root in roots], is_forced)

    @staticmethod
    def materialize_together(states: Iterable["LazyState"], is_forced: bool = False) -> None:
        """Materializes lazy images of one session, in one launch for plain ones and one for stacks."""
        pending = dict.fromkeys(state.root for state in states if not state.is_materialized)
        for cls in dict.fromkeys(map(type, pending)):
            roots = [root for root in pending if type(root) is cls]
            with roots[0].session.lock:
                for root, pixels in zip(roots, roots[0].compute(roots, is_forced), strict=True):
                    root._set_pixels(pixels)

    def _set_pixels(self, pixels: Any) -> None:
        """Stores the materialized image, and an alias of it from which its views are taken."""
        if self.has_views:  # they keep their shape, even if this one is reshaped in place
            with torch.enable_grad():
                self._memory = pixels.as_subclass(torch.Tensor)
        self.pixels = pixels

    def expose(self) -> Any:
        """Returns the real image, but stays lazy: from now on it reads that image, writes included."""
        if self.is_materialized or self.root.keeps_layout:
            return self.materialize(is_forced=False)
        if not is_view(picture := self.root._picture):
            self.root._picture = Picture(self.session.materialize([picture], False)[0], picture.device)
            self.root._picture.trail = picture.trail
        return self.session.materialize([self.picture()], False)[0]


def is_in_custom_function() -> bool:
    """Returns whether the `forward` of an autograd Function is running, which turns forward-mode AD off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def record_steps(session: Session, picture: Picture, steps: Sequence[Step]) -> None:
    """Logs steps in the session, or raises `Declined` if the image's backend cannot run them."""
    backend_for(picture.device, session.settings).check(steps, picture.form)
    session.steps += steps


def crop_tensor(tensor: torch.Tensor, crop: Crop) -> torch.Tensor:
    """Returns the view of a window of a tensor's last two dims."""
    return tensor[..., crop.top : crop.top + crop.height, crop.left : crop.left + crop.width]


def _no_image() -> None:
    """Returns None, as a dead weak reference does."""
    return None


def picture_of(image: Any, device: torch.device | None) -> Picture:
    """Unwraps a lazy image as a pending image with its steps, or materializes it first if it must."""
    state = vars(image).get(STATE)
    try:
        require(state is not None and image._is_unmodified(), "it has been modified")
        picture = state.picture_for_steps()
    except Declined:
        return Picture(image._materialize(), device)
    if device is None or device == picture.device:
        picture.alias = state, len(picture.steps)
    picture.device = device or picture.device
    if type(picture.original) is not type(picture.source) and picture.starts_from_files:
        picture.original = None  # an opened file, whose pixels are still to be decoded
    return picture


def is_view(picture: Picture) -> bool:
    """Returns whether the image is the caller's own, or shares its memory."""
    if isinstance(source := picture.source, torch.Tensor):
        return picture.is_view and source.device == picture.device
    return picture.original is not None


def declining(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Returns the result of a call, or raises `Declined` for its error, so that the real function can run."""
    try:
        return function(*arguments, **keywords)
    except (TypeError, ValueError, LookupError, ArithmeticError, RuntimeError, AttributeError) as error:
        raise Declined(str(error)) from None
