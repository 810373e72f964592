"""Materializes a lazy PIL image with Pillow's own calls, where that is faster than the kernels.

The kernels work on planes, and bringing a result back to Pillow's layout costs several copies. Code that
crops or flips and then calls `np.asarray` took two to four times as long that way. The bits are the same.
"""

import io
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import PIL.Image
from PIL.Image import Transform, Transpose

from .._backends.render import render
from .._io.encoded import Encoded
from .._ir import steps
from .._ir.info import info_of
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import Arithmetic, Form, Step
from .pil_ops import FILTERS
from .state import LazyState

_FILTER_NUMBERS = {name: number for number, (name, _) in FILTERS.items()} | {"nearest-exact": 0}
_FLIPS = {
    (True, False): Transpose.FLIP_LEFT_RIGHT,
    (False, True): Transpose.FLIP_TOP_BOTTOM,
    (True, True): Transpose.ROTATE_180,
}
_FEWEST_VALUES = 75_000  # in an image that the kernels filter faster than Pillow, launch included
_OPENED: "weakref.WeakValueDictionary[int, OpenedFile]" = weakref.WeakValueDictionary()  # by the file's id


class OpenedFile:
    """Decodes a file at most once for all the lazy images that are derived from it, which keep it alive."""

    def __init__(self, file: Encoded, image: Any) -> None:
        self._file, self._image, self._open, self._lock = file, image, type(image), threading.Lock()
        _OPENED[id(file)] = self

    @staticmethod
    def of(source: object) -> "OpenedFile | None":
        """Returns the live `OpenedFile` that shares this encoded file's decode, or None."""
        return _OPENED.get(id(source)) if type(source) is Encoded else None

    def decode(self) -> PIL.Image.Image:
        """Returns the file's pixels, which must not be written to."""
        with self._lock:
            image = self._image = self._image or self._open(io.BytesIO(self._file.data))
            image.load()
            if image.mode != "RGB":  # which DALI decodes to
                image = self._image = image.convert("RGB")
            return image

    def release_image(self) -> None:
        """Drops its reference to the PIL image, which user code may now change. `decode` will reopen it."""
        self._image = None


def materialize_now(state: LazyState) -> Any:
    """Computes a lazy PIL image at once and returns it, with Pillow's own calls where those are faster.

    Pillow decodes an opened file: for one file DALI is no faster, and would decode it again for each crop.
    """
    session = state.session

    def compute(pictures: Sequence[Picture]) -> list[Any]:
        (picture,) = pictures
        if file := OpenedFile.of(picture.source):
            picture = picture.with_source(file.decode())
        if (image := _replay(picture)) is not None:
            return [image]
        return usual([picture]) if usual else render([picture], session.settings)

    with session.lock:
        usual, session.render = session.render, compute
        try:
            return state.materialize()
        finally:
            session.render = usual


def _replay(picture: Picture) -> PIL.Image.Image | None:
    """Runs a pending image's steps with Pillow and returns the result, or None if the kernels should."""
    source, form = picture.source, picture.start
    if not isinstance(source, PIL_IMAGE):
        return None
    for step in picture.steps:
        if not _suits_pillow(step, form, form := step.form_after(form)):
            return None
    image = source
    for step in picture.steps:
        image = _CALLS[type(step)](image, step)
    image = image.copy() if image is source else image
    image.info = info_of(picture)
    return image


def _suits_pillow(step: Any, before: Form, after: Form) -> bool:
    """Returns whether Pillow can run this step with the same result, and faster than the kernels."""
    kind = type(step)
    if kind not in _CALLS or getattr(step, "arithmetic", Arithmetic.PIL) is not Arithmetic.PIL:
        return False
    if kind is steps.Resize and step.box:
        return False
    if kind is steps.Resize or kind is steps.PilWarp:
        return step.filter.startswith("nearest") or before.values + after.values < _FEWEST_VALUES
    if kind is steps.Pad:
        return step.mode == "constant"
    return kind is not steps.Channels or (before.channels, after.channels) == (1, 3)


def _crop(image: Any, step: steps.Crop) -> Any:
    """Crops without `crop`, which would take a large window for a decompression bomb."""
    return image._new(image.im.crop((step.left, step.top, step.left + step.width, step.top + step.height)))


def _pad(image: Any, step: steps.Pad) -> Any:
    canvas = image._new(
        PIL.Image.core.fill(image.mode, (step.width, step.height), tuple(map(int, step.fill)))
    )
    canvas.paste(image, (-step.left, -step.top))
    return canvas


def _flip(image: Any, step: steps.Flip) -> Any:
    method = _FLIPS.get((step.horizontal, step.vertical))
    return image if method is None else image.transpose(method)


def _warp(image: Any, step: steps.PilWarp) -> Any:
    (width, height), size = image.size, (step.width, step.height)
    turns = {(0, -1, width, 1, 0, 0): Transpose.ROTATE_90, (0, 1, 0, -1, 0, height): Transpose.ROTATE_270}
    for matrix, turn in turns.items():
        if step.matrix == matrix and size == (height, width):
            return image.transpose(turn)
    method = Transform.AFFINE if len(step.matrix) == 6 else Transform.PERSPECTIVE
    return image.transform(size, method, step.matrix, _FILTER_NUMBERS[step.filter], fillcolor=step.fill)


_CALLS: dict[type[Step], Callable[[Any, Any], Any]] = {
    steps.Copy: lambda image, step: image,
    steps.Crop: _crop,
    steps.Pad: _pad,
    steps.Flip: _flip,
    steps.PilWarp: _warp,
    steps.Resize: lambda image, step: image.resize((step.width, step.height), _FILTER_NUMBERS[step.filter]),
    steps.Reduce: lambda image, step: image.reduce((step.columns, step.rows)),
    steps.Gray: lambda image, step: image._new(image.im.convert("L")),
    steps.Channels: lambda image, step: image._new(image.im.convert("RGB")),
    steps.Lookup: lambda image, step: image._new(image.im.point(step.levels.tolist(), None)),
}
