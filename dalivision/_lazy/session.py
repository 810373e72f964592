"""The span during which images stay lazy: one request, or one batch of a lazy loader."""

import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._backends.render import render
from .._base.options import Options, Settings, Transform, resolve
from .._io.encoded import printable
from .._ir.picture import Picture
from .._ir.steps import Step
from .._registry.patches import patch_of
from . import hooks

# Runs a stock transform on inputs that may hold lazy images, and returns lazy images. It is the driver.
ApplyTransform = Callable[[Transform, tuple[Any, ...], "Session"], Any]
Render = Callable[[Sequence[Picture]], list[Any]]
current_session: Callable[[], "Session | None"] = hooks.current.get
_LIBRARIES = frozenset({"torch", "torchvision", "PIL", "numpy", "copy", "dalivision"})


class Forced(NamedTuple):
    """A call in user code that materialized a lazy image."""

    operation: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"at {self.file}:{self.line}, for {self.operation}"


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
        self._verdicts: dict[object, bool] = {}

    def start(self) -> None:
        """Installs the hooks. Call `close` in any case."""
        hooks.acquire(self)

    def close(self) -> None:
        """Removes the hooks. It may be called twice."""
        self.is_open, self.on_forced, self.render = False, None, None
        hooks.release(self)

    def is_unpatched(self, functional: Any) -> bool:
        """Returns whether a library's function still runs only the library's code. It is checked once."""
        if (verdict := self._verdicts.get(functional)) is None:
            verdict = self._verdicts[functional] = not patch_of(functional, types.FunctionType)
        return verdict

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
        """Computes pictures. With `is_forced`, it records the call in user code that needs them."""
        if is_forced and self.on_forced is not None:
            self.forced.append(forced := _find_caller())
            self.on_forced(forced)
        compute = self.render or (lambda pictures: render(pictures, self.settings))
        if torch.is_inference_mode_enabled() == self._is_inference:
            return outside_sessions(compute, pictures)
        with torch.inference_mode(self._is_inference):  # or the result could not be written to later
            return outside_sessions(compute, pictures)


def outside_sessions(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function with the hooks inactive on this thread."""
    return function(*arguments) if current_session() is None else _call_in(None, function, arguments)


def _call_in(session: Session | None, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    previous = current_session()
    try:
        try:
            hooks.current.set(session)
            return function(*arguments)
        finally:
            hooks.current.set(previous)
    finally:
        hooks.current.set(previous)  # in case Ctrl-C interrupted the first try


def _find_caller() -> Forced:
    """Returns the innermost line of user code on the stack, and the library function that it has called."""
    operation, place = "an operation", None
    for frame, line in traceback.walk_stack(sys._getframe()):
        code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
        if code is Session.run.__code__:
            break
        if package != "dalivision":
            place = printable(code.co_filename), line
        if package not in _LIBRARIES:
            break
        if code.co_name in ("__torch_function__", "__torch_dispatch__"):
            operation = getattr(frame.f_locals.get("function"), "__name__", operation)
        elif code.co_name in ("forward", "__call__") and code.co_varnames[0] == "self":
            operation = type(frame.f_locals["self"]).__name__
        elif "_hook" not in code.co_varnames and (package != "dalivision" or code.co_name == "method"):
            name = frame.f_locals["name"] if package == "dalivision" else code.co_name
            operation = operation if name.startswith("_") and not name.endswith("__") else name
    return Forced(operation, *(place or ("a library", 0)))
