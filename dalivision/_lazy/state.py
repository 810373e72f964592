"""What is behind a lazy image.

Its picture is either the caller's own memory or a window of that, or else it reads only a copy. So no write
changes a result that was made earlier, and a lazy image that is kept stays right.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .._backends.render import backend_for
from .._base.errors import Declined
from .._ir.columns import require
from .._ir.passes import leading_window
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import Copy, Crop, Step
from .session import Session

STATE = "_dalivision_state"  # the attribute of a lazy image that holds it


class LazyState:
    """A picture or, if it has a `base`, a view of a window of that one's memory.

    Attributes:
        kind: the type that the image would have had.
        pixels: the real image, once it has been materialized. From then on, all calls go to that.
    """

    __slots__ = (
        "_frames",
        "_images",
        "_picture",
        "base",
        "has_views",
        "image",
        "kind",
        "pixels",
        "session",
        "window",
    )

    def __init__(self, session: Session, picture: Picture) -> None:
        if session.may_write and not is_view(picture):
            if picture.is_view:  # on another device
                picture.extend((Copy(),))
            picture.snapshot_input()
        self.session, self._picture, self.kind, picture.alias = session, picture, picture.kind, None
        self.base: LazyState | None = None
        self.window: Crop | None = None
        self.pixels: Any = None
        self.has_views = False
        self.image: Callable[[], Any] = _no_image
        self._images: list[Callable[[], Any]] = []

    def register(self, image: Any) -> None:
        """Records the lazy image that stands for this state. `image()` returns it while it is alive."""
        self.image = reference = weakref.ref(image)
        self.session.images.append(reference)
        (self.base or self)._images.append(reference)

    @property
    def root(self) -> "LazyState":
        """The state that owns the memory: its base, or else itself."""
        return self.base or self

    @property
    def is_materialized(self) -> bool:
        return self.root.pixels is not None

    @property
    def is_reachable(self) -> bool:
        """Whether user code still holds a lazy image that aliases its memory."""
        return any(image() is not None for image in self.root._images)

    @property
    def described(self) -> Picture:
        """A picture that has its shape, dtype and device. It must not be modified."""
        return self._picture if self.base is None else self.picture()

    def pending_pictures(self) -> list[Picture]:
        """Returns the pictures that own its memory, unless they have been materialized."""
        return [] if self.is_materialized else [self.root._picture]

    def picture(self) -> Picture:
        """Returns a new picture that computes this image."""
        picture = self.root._picture.copy()
        if self.window is not None:
            picture.extend((self.window,))
        picture.become(self.kind)
        return picture

    def picture_for_steps(self) -> Picture:
        """Returns a new picture to append steps to.

        It declines once the image has been materialized, or if its source has been reshaped in place.
        """
        require(self.session.is_open and not self.is_materialized, "it has been materialized")
        picture = self.picture()
        source, (channels, height, width, dtype) = picture.source, picture.start
        if picture.owns_source:
            return picture
        if isinstance(source, torch.Tensor):
            require(
                source.shape[-3:] == (channels, height, width) and source.dtype is dtype, "it has changed"
            )
        elif isinstance(source, PIL_IMAGE):
            require(source.size == (width, height) and len(source.mode) == channels, "it has changed")
        return picture

    def after(
        self, picture: Picture, steps: Sequence[Step], kind: type | None = None, call: Any = None
    ) -> "LazyState":
        """Returns the state of the result of these steps, which stand for the functional `call`.

        `picture` is from `picture_for_steps`, and is used up.
        """
        kind = kind or self.kind
        if kind is not PIL_IMAGE and self.kind is not PIL_IMAGE and all(type(step) is Crop for step in steps):
            self.session.steps += steps
            return self.view(steps, kind)
        self._extend(picture, steps, call)
        picture.become(kind)
        return LazyState(self.session, picture)

    def apply_in_place(self, picture: Picture, steps: Sequence[Step]) -> None:
        """Appends steps to this image itself. It declines for the caller's memory, and for a window."""
        root = self.root
        require(self.window is None and not is_view(root._picture), "it writes to real memory")
        self._extend(picture, steps, None)
        picture.become(root.kind)
        root._picture = picture

    def _extend(self, picture: Picture, steps: Sequence[Step], call: Any) -> None:
        backend_for(picture.device, self.session.settings).check(steps, picture.form)
        picture.extend(steps, call)
        self.session.steps += steps

    def view(self, crops: Sequence[Step], kind: type) -> "LazyState":
        """Returns the state of a tensor of this type that aliases a window of this one."""
        root, new = self.root, LazyState.__new__(LazyState)
        crops = (*filter(None, [self.window]), *crops)
        new.session, new.kind, new.base, new.pixels, root.has_views = self.session, kind, root, None, True
        new.window, new.image = leading_window(crops, root._picture.form)[0] if crops else None, _no_image
        return new

    def materialize(self, is_forced: bool = True) -> Any:
        """Returns the real image, computing it on first use. With `is_forced`, user code needs it."""
        with self.session.lock:
            if self.pixels is None and self.base is None:
                self._set_pixels(self.session.materialize([self._picture], is_forced)[0])
            elif self.pixels is None:
                self.root.materialize(is_forced)
                pixels, crop = self.root._frames, self.window
                if crop is not None:
                    pixels = pixels[
                        ..., crop.top : crop.top + crop.height, crop.left : crop.left + crop.width
                    ]
                self.pixels = pixels.as_subclass(self.kind)
            return self.pixels

    @staticmethod
    def materialize_together(states: Iterable["LazyState"], is_forced: bool = False) -> None:
        """Materializes the states of one session in a single launch."""
        if roots := list(dict.fromkeys(state.root for state in states if not state.is_materialized)):
            with (session := roots[0].session).lock:
                results = session.materialize([root._picture for root in roots], is_forced)
                for root, pixels in zip(roots, results, strict=True):
                    root._set_pixels(pixels)

    def _set_pixels(self, pixels: Any) -> None:
        if self.has_views:  # they keep their shape, even if this one is reshaped in place
            self._frames = pixels.as_subclass(torch.Tensor)
        self.pixels = pixels

    def expose(self) -> Any:
        """Returns the real image, but stays lazy: from now on it reads that image, writes included."""
        if self.is_materialized:
            return self.materialize()
        if not is_view(picture := self.root._picture):
            self.root._picture = Picture(self.session.materialize([picture], False)[0], picture.device)
            self.root._picture.trail = picture.trail
        return self.session.materialize([self.picture()], False)[0]


def _no_image() -> None:
    return None


def picture_of(image: Any, device: torch.device | None) -> Picture:
    """Returns a picture for a tracer to go on with, which aliases this lazy image until it gets a step."""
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
    """Calls an op with a user's arguments, and declines if it raises: the real function reports it."""
    try:
        return function(*arguments, **keywords)
    except (TypeError, ValueError, LookupError, ArithmeticError, RuntimeError, AttributeError) as error:
        raise Declined(str(error)) from None
