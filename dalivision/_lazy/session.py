"""The span during which images stay lazy: one request, or one batch of a lazy loader."""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._backends.render import render
from .._base.options import Options, Settings, Transform, resolve
from .._ir.picture import Picture
from .._ir.steps import Step
from . import hooks
from .forced import Forced as Forced
from .forced import find_caller

# Runs a stock transform on inputs that may hold lazy images, and returns lazy images. It is the driver.
ApplyTransform = Callable[[Transform, tuple[Any, ...], "Session"], Any]
Render = Callable[[Sequence[Picture]], list[Any]]
current_session: Callable[[], "Session | None"] = hooks.current.get


class Session:
    """Owns lazy images. While it is open, known calls append steps to them; after that they materialize.

    Attributes:
        apply: runs a stock transform that lazy code calls.
        adopts: a stock transform that is called on a real image returns a lazy one.
        may_write: the running code may write to real images, so a lazy image reads only a copy of one.
        images: weak references to its lazy images.
        steps, forced: all steps that were appended, and all calls that materialized an image.
        on_forced, render: what the running call does when an image is materialized, and how it computes one.
    """

    def __init__(self, settings: Settings, apply: ApplyTransform, adopts: bool = False) -> None:
        self.settings, self.apply, self.adopts = settings, apply, adopts
        self.nested_settings = settings._replace(device=None, strict=False, lazy=True, channels_last=False)
        self.is_open = self.may_write = True
        self.lock, self._is_inference = threading.RLock(), torch.is_inference_mode_enabled()
        self.images: list[weakref.ref[Any]] = []
        self.steps: list[Step] = []
        self.forced: list[Forced] = []
        self.on_forced: Callable[[Forced], None] | None = None
        self.render: Render | None = None

    def start(self) -> None:
        """Installs the hooks that keep library calls lazy. Call `close` in any case."""
        hooks.acquire(self)

    def close(self) -> None:
        """Removes the hooks. It may be called twice."""
        self.is_open, self.on_forced, self.render = False, None, None
        hooks.release(self)

    def settings_for(self, holder: Options) -> Settings:
        """Returns the settings of a Compose that lazy code calls."""
        return resolve(holder)

    def run(self, code: Callable[..., Any], *arguments: Any) -> Any:
        """Calls user code with the hooks active on this thread."""
        return _call_in(self, code, arguments)

    def track(self, image: Any) -> None:
        """Records a new lazy image, which is materialized at the session's end if it is still alive."""
        self.images.append(weakref.ref(image))

    def live_images(self) -> list[Any]:
        """Returns the images that are still referenced, and forgets the others."""
        images = [image for reference in self.images if (image := reference()) is not None]
        self.images = list(map(weakref.ref, images))
        return images

    def materialize(self, pictures: Sequence[Picture], is_forced: bool = True) -> list[Any]:
        """Computes and returns pending images. With `is_forced`, reports the user's call that needs them."""
        if not is_forced or self.on_forced is None:
            return self._compute(pictures)
        self.forced.append(forced := find_caller(Session.run.__code__))
        self.on_forced(forced)
        start, results = time.perf_counter(), self._compute(pictures)
        forced.seconds = time.perf_counter() - start
        return results

    def _compute(self, pictures: Sequence[Picture]) -> list[Any]:
        """Computes pending images with the hooks inactive, in the inference mode the session began in."""
        compute = self.render or (lambda pictures: render(pictures, self.settings))
        if torch.is_inference_mode_enabled() == self._is_inference:
            return outside_sessions(compute, pictures)
        with torch.inference_mode(self._is_inference):  # or the result could not be written to later
            return outside_sessions(compute, pictures)


def outside_sessions(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function with the lazy hooks inactive on this thread, so that libraries run their own code."""
    return function(*arguments) if current_session() is None else _call_in(None, function, arguments)


def _call_in(session: Session | None, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Calls a function with this session, or none, as the thread's current one."""
    previous = current_session()
    try:
        try:
            hooks.current.set(session)
            return function(*arguments)
        finally:
            hooks.current.set(previous)
    finally:
        hooks.current.set(previous)  # in case Ctrl-C interrupted the first try
