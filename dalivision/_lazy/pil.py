"""Lazy PIL images. All of PIL reaches pixels through one attribute, which these lack until it is read."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from PIL import ImageFilter

from .._base.errors import Declined
from .._ir.columns import require
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import BoxBlur, Copy, Flip, Lookup, Step
from .._registry.registry import Api
from .._rules.checks import within
from .._rules.torchvision import color, crops, pil_warps, resizes
from .disguise import lazy_class
from .state import STATE, State, declining

_BLANK = vars(PIL.Image.Image())
# Older releases of Pillow have these without the underscore.
_PIXELS, _MODE = (name if name in _BLANK else name[1:] for name in ("_im", "_mode"))
_FIRST = "_dalivision_first"  # the attributes that the image began with
# By the number of a transposition: the angle to turn by, and the flip that follows.
_TRANSPOSITIONS = {0: (0, True, False), 1: (0, False, True), 2: (90, False, False), 3: (0, True, True)}
_TRANSPOSITIONS |= {4: (270, False, False), 5: (90, False, True), 6: (90, True, False)}


def wrap(state: State, info: dict[Any, Any] | None = None) -> Any:
    picture, attributes = state.described, _BLANK
    if picture.original is None:
        mode, size = "RGB" if picture.form.channels == 3 else "L", picture.form[2:0:-1]
        attributes = {
            **attributes,
            _MODE: mode,
            "_size": size,
            "info": _copied(_info_of(picture) if info is None else info),
        }
    else:
        attributes = vars(picture.original)
    real: Any = PIL_IMAGE if picture.original is None else type(picture.original)
    image: Any = object.__new__(lazy_class(LazyPil, real))
    own = vars(image)
    own.update(attributes)
    del own[_PIXELS]
    own[STATE], own[_FIRST] = state, own.copy()
    state.call.images.append(weakref.ref(image))
    return image


def _info_of(picture: Picture) -> dict[Any, Any]:
    return getattr(picture.first_source, "info", {}) if picture.keeps_info else {}


def _copied(info: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value.copy() if isinstance(value, list) else value for key, value in info.items()}


def _lazily(op: Callable[..., Sequence[Step]]) -> Any:
    """Makes a method of an op that has its name and its arguments."""
    name = op.__name__.lstrip("_")

    def method(image: "LazyPil", *arguments: Any, **keywords: Any) -> Any:
        real, state = getattr(image._real_class, name), image._state()
        if state and getattr(real, "__globals__", None) is vars(PIL.Image):  # nobody has replaced it
            with contextlib.suppress(Declined):
                picture = state.picture_for_steps()
                steps = declining(op, picture, *arguments, **keywords) or (Copy(),)
                return wrap(state.after(picture, steps), image.info)
        return real(image._with_pixels(), *arguments, **keywords)

    return functools.wraps(getattr(PIL_IMAGE, name))(method)


def _crop(picture: Picture, box: Sequence[float] | None = None) -> Sequence[Step]:
    if box is None:
        return ()
    left, top, right, bottom = (int(round(side)) for side in box)  # noqa: RUF046
    require((right - left) * (bottom - top) <= (PIL.Image.MAX_IMAGE_PIXELS or 2**62), "PIL may warn")
    return crops.crop(picture, Api.V1, top, left, bottom - top, right - left)


def _resize(
    picture: Picture,
    size: Sequence[int],
    resample: int | None = None,
    box: None = None,
    reducing_gap: None = None,
) -> Sequence[Step]:
    require(box is None and reducing_gap is None, "it resizes a box, or in two steps")
    width, height = map(operator.index, size)
    code = int(operator.index(3 if resample is None else resample))
    return resizes.resize(picture, Api.V1, size=[height, width], interpolation=code, antialias=True)


def _transpose(picture: Picture, method: int) -> Sequence[Step]:
    angle, horizontal, vertical = _TRANSPOSITIONS[operator.index(method)]
    turn = pil_warps.rotate(picture, angle, "nearest", None, expand=True) if angle else ()
    return (*turn, Flip(horizontal, vertical)) if horizontal or vertical else turn


def _transform(
    picture: Picture,
    size: Sequence[int],
    method: int,
    data: Any = None,
    resample: int = 0,
    fill: int = 1,
    fillcolor: Any = None,
) -> Sequence[Step]:
    count = {PIL.Image.Transform.AFFINE: 6, PIL.Image.Transform.PERSPECTIVE: 8}[method]  # type: ignore[index]
    require(
        len(data) == count and all(isinstance(x, int | float | np.number) for x in data), "it has odd data"
    )
    levels = fillcolor if type(fillcolor) is tuple else (fillcolor,)
    is_colour = list(map(type, levels)) == [int] * picture.form.channels
    require(is_colour or fillcolor is None or fillcolor == 0, "the fill is not a level for each channel")
    width, height = map(operator.index, size)
    picture.check_size(height, width)
    return pil_warps.warp(
        picture, list(map(float, data)), (height, width), pil_warps.FILTERS[resample], fillcolor
    )


def _convert(picture: Picture, mode: str | None = None) -> Sequence[Step]:
    own = "RGB" if picture.form.channels == 3 else "L"
    require(
        mode in (None, own) or (mode in ("RGB", "L") and "transparency" not in _info_of(picture)), "its mode"
    )
    if mode in (None, own):
        return ()
    return color.rgb_to_grayscale(picture, Api.V1, 1 if mode == "L" else 3)


def _copy(picture: Picture) -> Sequence[Step]:
    return ()


def _filter(picture: Picture, filter: Any) -> Sequence[Step]:
    is_gaussian = type(filter) is ImageFilter.GaussianBlur and vars(filter).keys() == {"radius"}
    require(is_gaussian and isinstance(filter.radius, int | float), "it is no Gaussian blur of one radius")
    return (BoxBlur(within(filter.radius, 1e-3, 100, "the radius is out of range")),) if filter.radius else ()


def _point(picture: Picture, lut: Sequence[float], mode: None = None) -> Sequence[Step]:
    is_table = isinstance(lut, list | tuple | np.ndarray) and len(lut) == 256 * picture.form.channels
    require(is_table and mode is None, "it is no table of levels")
    try:
        levels = bytearray(lut if type(lut) is list else list(lut))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        require(all(abs(level) < 2**31 - 1 for level in lut), "a level is out of range")
        levels = bytearray(min(max(round(level), 0), 255) for level in lut)
    return (Lookup(torch.frombuffer(levels, dtype=torch.uint8)),)


class LazyPil:
    """It turns into a real image when its pixels are needed. `rotate` and v1 are made of these methods."""

    _real_class: Any
    info: dict[Any, Any]
    crop, resize, transpose = _lazily(_crop), _lazily(_resize), _lazily(_transpose)
    transform, convert, copy = _lazily(_transform), _lazily(_convert), _lazily(_copy)
    filter, point_by_table = _lazily(_filter), _lazily(_point)

    def point(self, lut: Any, mode: str | None = None) -> Any:
        if callable(lut) and not isinstance(lut, PIL.Image.ImagePointHandler) and self._state():
            lut = [lut(level) for level in range(256)] * len(self.mode)
        return LazyPil.point_by_table(self, lut, mode) if isinstance(self, LazyPil) else self.point(lut, mode)

    def _state(self) -> State | None:
        """None if its pixels may no longer be its picture's, as after `close`, or a `seek` in its file."""
        own = vars(self)
        if _PIXELS in own or STATE not in own:
            return None
        return own[STATE] if self._real_class is PIL_IMAGE or self._is_as_made() else None

    def _is_as_made(self) -> bool:
        """Whether its picture still says all that there is to say about it."""
        own = vars(self)
        first, expected = own[_FIRST], _info_of(own[STATE].described)
        is_same = len(own) == len(first) + 2 and all(map(operator.is_, map(own.get, first), first.values()))
        return (
            is_same
            and own["info"].keys() == expected.keys()
            and all(own["info"][key] is value for key, value in expected.items())
        )

    def _with_pixels(self) -> Any:
        own = vars(self)
        if (state := own.get(STATE)) is not None:
            real = state.compute()
            with state.call.lock:
                if own.pop(STATE, None) is None:
                    return self  # another thread has just done it
                first = own.pop(_FIRST)
                if real is state.described.original:  # whatever is done to either is done to both
                    vars(real).update(
                        item for item in own.items() if first.get(item[0], first) is not item[1]
                    )
                    self.__dict__ = vars(real)
                else:
                    own.setdefault(_PIXELS, vars(real)[_PIXELS])
        self.__class__ = getattr(type(self), "_real_class", type(self))
        return self

    def __getattr__(self, name: str) -> Any:
        if name != _PIXELS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(LazyPil._with_pixels(self), name)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PIL_IMAGE):
            return False
        return self._with_pixels() == (other._with_pixels() if isinstance(other, LazyPil) else other)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._with_pixels().__reduce_ex__(protocol)
