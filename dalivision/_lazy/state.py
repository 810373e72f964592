"""What is behind a lazy image.

Its picture is either the caller's own memory or a window of that, or else it reads only a copy. So no write
changes a result that was made earlier, and a lazy image that is kept stays right.
"""

import functools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._backends.render import backend_for, render
from .._base.errors import Declined
from .._base.options import Settings
from .._io.encoded import printable
from .._ir.columns import require
from .._ir.passes import leading_window
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import Copy, Crop, Step

STATE = "_dalivision_state"  # the attribute of a lazy image that holds it
_LIBRARIES = frozenset({"torch", "torchvision", "PIL", "numpy", "copy"})


class Call:
    """One call of a user's code. After it, its images make no more steps.

    Attributes:
        images: all that have been made for it, as weak references.
        steps: all that it has made, for `explain`.
        needed_at: the file and the line at which it first needed pixels.
        only_draws: the code makes no results of its own, so nothing is copied unless it needs pixels.
    """

    def __init__(
        self,
        settings: Settings,
        compute: Callable[[list[Picture]], list[Any]],
        note_need: Callable[[str], None],
        only_draws: bool = False,
    ) -> None:
        self.only_draws = only_draws
        self.settings, self._compute, self.note_need = settings, compute, note_need
        self.images: list[weakref.ref[Any]] = []
        self.steps: list[Step] = []
        self.needed_at: str | None = None
        self._is_inference = torch.is_inference_mode_enabled()
        self.is_open, self.is_watched, self.lock = True, True, threading.RLock()

    def close(self) -> None:
        """It lets go of the tracer, which an image that is kept must not keep alive."""
        self.is_open = self.is_watched = False
        self._compute, self.note_need = functools.partial(render, settings=self.settings), _ignore

    def compute(self, picture: Picture) -> Any:
        if self.only_draws:  # from here on it might write
            self.only_draws = False
            for image in [each() for each in self.images]:
                if state := getattr(image, "__dict__", {}).get(STATE):
                    state.root._picture.snapshot_input()
        if self.is_watched and self.needed_at is None:
            self.needed_at = _users_line()
            self.note_need(self.needed_at)
        if torch.is_inference_mode_enabled() == self._is_inference:
            return self._compute([picture])[0]
        with torch.inference_mode(self._is_inference):  # or the result could not be written to later
            return self._compute([picture])[0]


def _ignore(where: str) -> None:
    pass


def _users_line() -> str:
    """The innermost line of the user's code. If that is just a library's function, it is a line of that."""
    found = "its end, since it keeps an image or returns one inside an object"
    for frame, line in traceback.walk_stack(sys._getframe()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if frame.f_code.co_name == "call_with_lazy_images":
            break
        if package != "dalivision":
            found = f"{printable(frame.f_code.co_filename)}:{line}"
            if package not in _LIBRARIES:
                break
    return found


class State:
    """A picture or, if it has a `base`, a window of that one's memory.

    Attributes:
        kind: the type that the image would have had.
        pixels: the real image, once it has been needed. From then on, all calls go to that.
    """

    __slots__ = ("_frames", "_picture", "base", "call", "has_views", "kind", "pixels", "window")

    def __init__(self, call: Call, picture: Picture) -> None:
        if not (call.only_draws or is_view(picture)):
            if picture.is_view:  # on another device
                picture.extend((Copy(),))
            picture.snapshot_input()
        self.call, self._picture, self.kind = call, picture, picture.kind
        self.base: State | None = None
        self.window: Crop | None = None
        self.pixels: Any = None
        self.has_views = False

    @property
    def root(self) -> "State":
        return self.base or self

    @property
    def is_computed(self) -> bool:
        return self.root.pixels is not None

    @property
    def described(self) -> Picture:
        """A picture that has its shape, dtype and device. It is not to be changed."""
        return self._picture if self.base is None else self.picture()

    def picture(self) -> Picture:
        """A new one, which gives this image."""
        picture = self.root._picture.copy()
        if self.window is not None:
            picture.extend((self.window,))
        picture.become(self.kind)
        return picture

    def picture_for_steps(self) -> Picture:
        """It declines if the image has been computed, or if its source has changed its shape."""
        require(self.call.is_open and not self.is_computed, "it has been computed")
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

    def after(self, picture: Picture, steps: Sequence[Step], kind: type | None = None) -> "State":
        """The result of these steps. `picture` is from `picture_for_steps`, and is used up."""
        kind = kind or self.kind
        if kind is not PIL_IMAGE and self.kind is not PIL_IMAGE and all(type(step) is Crop for step in steps):
            self.call.steps += steps
            return self.view(steps, kind)
        self._extend(picture, steps)
        picture.become(kind)
        return State(self.call, picture)

    def change(self, picture: Picture, steps: Sequence[Step]) -> None:
        """Runs the steps in place. It declines if that would write to the caller's memory, or to a window."""
        root = self.root
        require(self.window is None and not is_view(root._picture), "it writes to real memory")
        self._extend(picture, steps)
        picture.become(root.kind)
        root._picture = picture

    def _extend(self, picture: Picture, steps: Sequence[Step]) -> None:
        backend_for(picture.device, self.call.settings).check(steps, picture.form)
        picture.extend(steps)
        self.call.steps += steps

    def view(self, crops: Sequence[Step], kind: type) -> "State":
        root, new = self.root, State.__new__(State)
        crops = (*filter(None, [self.window]), *crops)
        new.call, new.kind, new.base, new.pixels, root.has_views = self.call, kind, root, None, True
        new.window = leading_window(crops, root._picture.form)[0] if crops else None
        return new

    def compute(self) -> Any:
        with self.call.lock:
            if self.pixels is not None:
                return self.pixels
            if self.base is None:
                pixels = self.call.compute(self._picture)
                if self.has_views:  # they keep their shape, even if this one is reshaped in place
                    self._frames = pixels.as_subclass(torch.Tensor)
            else:
                self.base.compute()
                pixels, crop = self.base._frames, self.window
                if crop is not None:
                    pixels = pixels[
                        ..., crop.top : crop.top + crop.height, crop.left : crop.left + crop.width
                    ]
                pixels = pixels.as_subclass(self.kind)
            self.pixels = pixels
            return pixels

    def settle(self) -> None:
        """Computes it, which counts as a need for pixels only if it takes work."""
        with self.call.lock:
            was_watched = self.call.is_watched
            self.call.is_watched &= not is_view(self.root._picture)
            self.compute()
            self.call.is_watched = was_watched


def is_view(picture: Picture) -> bool:
    """Whether the image is the caller's own, or shares its memory."""
    if isinstance(source := picture.source, torch.Tensor):
        return picture.is_view and source.device == picture.device
    return picture.original is not None


def declining(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Calls an op with a user's arguments. What it cannot take, the real function is left to explain."""
    try:
        return function(*arguments, **keywords)
    except (TypeError, ValueError, LookupError, ArithmeticError, RuntimeError, AttributeError) as error:
        raise Declined(str(error)) from None
