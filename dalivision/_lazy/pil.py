"""Lazy PIL images. Pillow reaches all pixels through one attribute, and reading that materializes them."""

import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, cast

import PIL.Image

from .._base.errors import Declined
from .._io.encoded import Encoded
from .._ir.info import Info, copy_info, info_after, info_of, replace_info
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import Copy, Step
from . import pil_ops
from .disguise import lazy_class
from .pil_calls import KNOWN_CALLS
from .pil_replay import OpenedFile, materialize_now
from .session import current_session
from .state import STATE, LazyState, declining, picture_of

_BLANK = dict(vars(PIL_IMAGE()))
# Older releases of Pillow have these without the underscore.
_PIXELS, _MODE, _READONLY = (name if name in _BLANK else name[1:] for name in ("_im", "_mode", "_readonly"))
del _BLANK[_PIXELS]
# The attributes that a lazy image lacks. Decoding a PNG sets `_text`.
_WITHHELD = (_PIXELS, "_text")
_FIRST = "_dalivision_first"  # the attributes that a wrapped real image began with
_FILE = "_dalivision_file"  # keeps the `OpenedFile` of its source alive
_FILLER = "_dalivision_filler"  # in place of STATE, in an image that is not made from a picture
# What reading a file's metadata or closing it may set, with no effect on its pixels.
_FILE_STATE = frozenset({"_exif", "_exclusive_fp", "_fp", "_size", "decoderconfig", "fp", "tile"})
_FILE_STATE |= {"_text", _READONLY}
_METADATA = frozenset({"info", "_exif", _MODE, "_size"})
_COPY, _PILLOWS_GLOBALS = (Copy(),), vars(PIL.Image)


class Filler(Protocol):
    def compute(self) -> PIL.Image.Image:
        """Returns a real image, whose pixels the lazy one takes."""


def wrap(state: LazyState, info: Info | None = None) -> Any:
    """Returns a lazy PIL image for a pending state, with a copy of `info`, or else the inferred `info`.

    If the picture has an `original`, the lazy image is an alias of that, with its class and attributes. It
    may be an opened image that is not loaded yet, whose file is the picture's source.
    """
    picture = state.described
    if (original := picture.original) is None:
        channels, height, width, _ = picture.form
        info = info_of(picture) if info is None else copy_info(info)
        image = _new_lazy(pil_ops.MODES[channels], (width, height), info)
    else:
        real_class: type = type(original)
        image = cast(Any, object.__new__(lazy_class(LazyPil, real_class)))
        first = {name: value for name, value in vars(original).items() if name not in _WITHHELD}
        image.__dict__ = {**first, _FIRST: first}
    own = image.__dict__
    if type(source := picture.source) is Encoded:
        own[_FILE] = OpenedFile.of(source)
        if own[_FILE] is None and original is not None:
            own[_FILE] = OpenedFile(source, original)
            picture.steps = (replace_info(image.info), *picture.steps)  # the source has none
    own[STATE] = state
    state.register(image)
    return image


def wrap_filler(filler: Filler, mode: str, size: tuple[int, int], info: Info) -> Any:
    """Returns a lazy PIL image without steps, which calls `filler.compute()` when it needs its pixels."""
    image = _new_lazy(mode, size, info)
    image.__dict__[_FILLER] = filler
    if session := current_session():
        session.track(image)
    return image


def filler_of(image: object) -> Filler | None:
    """Returns the object that will compute the pixels of a pending image from `wrap_filler`, or None."""
    own = vars(image) if isinstance(image, LazyPil) else _BLANK
    return None if _PIXELS in own else own.get(_FILLER)


def _new_lazy(mode: str, size: tuple[int, int], info: Info) -> Any:
    """Returns a bare lazy PIL image with this mode, size and `info`, and no source of pixels yet."""
    image: Any = object.__new__(lazy_class(LazyPil, PIL_IMAGE))
    image.__dict__ = {**_BLANK, _MODE: mode, "_size": size, "info": info}
    return image


def derive(image: Any, op: Callable[..., Sequence[Step]], *arguments: Any, **keywords: Any) -> Any:
    """Returns a new lazy PIL image with `op`'s steps appended, or None if the call needs pixels."""
    if (state := state_of(image)) is None:
        return None
    try:
        picture = state.picture_for_steps()
        steps = declining(op, picture, *arguments, **keywords) or _COPY
        return wrap(state.after(picture, steps), info_after(steps, image.info))
    except Declined:
        return None


def state_of(image: Any) -> LazyState | None:
    """Returns a lazy PIL image's pending state, or None if it is real or has changed since it was made.

    `close`, `seek` and `draft` can do that. A file counts as loaded from here on, as it would in Pillow.
    """
    own = image.__dict__
    state = own.get(STATE)
    if state is None or _PIXELS in own:
        return None
    if _FIRST in own and image._real_class is not PIL_IMAGE:
        if not _changed_names(own) <= _FILE_STATE | {"info"} or own["_size"] != own[_FIRST]["_size"]:
            return None
        if own.get("tile"):
            own["tile"], own[_READONLY] = [], 0
    return state


def _changed_names(own: dict[str, Any]) -> set[str]:
    """Returns the names of the attributes that were set since the image was made."""
    first = own.get(_FIRST, _BLANK)
    changed = {name for name, value in own.items() if first.get(name, first) is not value}
    return changed - {STATE, _FIRST, _FILE}


def materialize(image: Any) -> Any:
    """Turns a lazy image into a real one in place, and returns it. A real one is returned as it is."""
    own = image.__dict__
    if (filler := own.get(_FILLER)) is not None:
        real = filler.compute()
        if own.pop(_FILLER, None) is not None:
            own.setdefault(_PIXELS, vars(real)[_PIXELS])
    elif (state := own.get(STATE)) is not None:
        with state.session.lock:
            if STATE in own:  # another thread may have been first
                _take_pixels(image, state)
    image.__class__ = getattr(type(image), "_real_class", type(image))
    return image


def _take_pixels(image: Any, state: LazyState) -> None:
    """Computes a lazy PIL image's pixels and stores them in it, or makes it an alias of its original."""
    own, original = image.__dict__, state.described.original
    if original is None:
        if _PIXELS not in own:
            own[_PIXELS] = vars(materialize_now(state))[_PIXELS]
        del own[STATE]
        own.pop(_FIRST, None)
        own.pop(_FILE, None)
        return
    state.materialize()
    if file := own.get(_FILE):
        file.release_image()
    if not own.get("tile") and _PIXELS not in own:
        original.load()  # type: ignore[attr-defined]
    # They are aliases: whatever is done to either is done to both.
    vars(original).update({name: own[name] for name in _changed_names(own)})
    image.__dict__ = vars(original)


def assign_pixels(image: Any, result: Any) -> None:
    """Replaces `image`'s size and pixels with `result`'s, in place, and lazily where possible."""
    old, new = state_of(image), state_of(result)
    is_callers = old is not None and old.described.original is old.described.source
    if new is None or is_callers or (old is None and filler_of(image) is None):
        materialize(image).im = result.im
    else:
        own = vars(image)
        own.pop(_FILLER, None)
        if png := own.get("png"):
            own["_text"] = png.im_text
        own[STATE], own[_FILE] = new, vars(result).get(_FILE)
        own.get(_FIRST, {})["_size"] = result.size
        new.register(image)
    image._size = result.size


class InPlace:
    """A proxy for a lazy image in Pillow's functions that write to its `im`: `thumbnail`, for example.

    It is its own `im`, so they assign one proxy to another, and never read pixels.
    """

    def __init__(self, image: Any) -> None:
        vars(self)["image"] = image

    def __getattr__(self, name: str) -> Any:
        if name in ("resize", "transpose"):
            return lambda *arguments, **keywords: InPlace(getattr(self.image, name)(*arguments, **keywords))
        return self if name == "im" else getattr(self.image, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "im":
            assign_pixels(self.image, value.image)
        else:
            setattr(self.image, name, value)


class _PixelAccess:
    """What `load` returns: it materializes the image when a pixel is first read or written.

    Its two methods are slots. They then hold those of Pillow's own object, so a loop runs no Python of ours.
    """

    __slots__ = ("__getitem__", "__setitem__", "__weakref__")

    def __init__(self, image: Any) -> None:
        this = weakref.ref(self)  # a cycle would keep the image alive, which materializes it

        def first_access(name: str, *arguments: Any) -> Any:
            access = materialize(image).load()
            if (proxy := this()) is not None:
                proxy.__getitem__, proxy.__setitem__ = access.__getitem__, access.__setitem__
            return getattr(access, name)(*arguments)

        self.__getitem__: Any = functools.partial(first_access, "__getitem__")
        self.__setitem__: Any = functools.partial(first_access, "__setitem__")


def _stock_method(image: Any, name: str) -> Any:
    """Returns a method of a lazy image's real class, or None if it is real or the method was patched."""
    method = getattr(getattr(image, "_real_class", None), name, None)
    return method if getattr(method, "__globals__", None) is _PILLOWS_GLOBALS else None


def _lazy_method(op: Callable[..., Sequence[Step]]) -> Any:
    """Returns a method that runs `op` in place of Pillow's method of the same name and arguments."""
    name = op.__name__

    @functools.wraps(getattr(PIL_IMAGE, name))
    def method(image: Any, *arguments: Any, **keywords: Any) -> Any:
        result = _stock_method(image, name) and derive(image, op, *arguments, **keywords)
        return getattr(materialize(image), name)(*arguments, **keywords) if result is None else result

    return method


_METHODS = {call.op.__name__: _lazy_method(call.op) for call in KNOWN_CALLS if call.op}
_resize, _point = _METHODS.pop("resize"), _METHODS.pop("point")  # LazyPil prepares their arguments


class Canvas:
    """The filler of an image of one colour, which `make` would return."""

    def __init__(self, make: Callable[[], PIL.Image.Image], levels: tuple[int, ...]) -> None:
        self.compute, self.levels = make, levels


def _paste_onto(picture: Picture, canvas: Any, box: Sequence[int]) -> Sequence[Step]:
    """Returns the pad or crop step that equals pasting the image at `box` on a canvas of one colour."""
    left, top, *far_corner = pil_ops.items(box)
    if far_corner not in ([], [left + picture.form.width, top + picture.form.height]):
        raise Declined("the box has another size than the image")
    return (pil_ops.window(picture, -top, -left, canvas.height, canvas.width, vars(canvas)[_FILLER].levels),)


class LazyPil:
    """The mixin of lazy PIL images. Beside the methods here, it has one for each op in `KNOWN_CALLS`.

    A bound method may outlive `materialize`, so each also has to work on a real image.
    """

    _real_class: Any
    info: Info
    mode: str
    _state, _materialize, _as_picture = state_of, materialize, picture_of

    def resize(self, size: Any, *arguments: Any, **keywords: Any) -> Any:
        """Resizes as Pillow does, but lazily where possible."""
        is_iterator = type(size) is not tuple and isinstance(size, Iterator)
        return _resize(self, tuple(size) if is_iterator else size, *arguments, **keywords)

    def point(self, lut: Any, mode: str | None = None) -> Any:
        """Maps levels as Pillow does, but lazily where possible. A function is first turned into a table."""
        is_function = callable(lut) and not isinstance(lut, PIL.Image.ImagePointHandler)
        if is_function and _stock_method(self, "point") and state_of(self):
            lut = [lut(level) for level in range(256)] * len(self.mode)
        return _point(self, lut, mode)

    def thumbnail(self, *arguments: Any, **keywords: Any) -> None:
        """Shrinks the image in place as Pillow does, but lazily where possible."""
        if method := _stock_method(self, "thumbnail"):
            return method(InPlace(self), *arguments, **keywords)
        return materialize(self).thumbnail(*arguments, **keywords)

    def paste(self, im: Any, box: Any = None, mask: Any = None) -> None:
        """Pastes in place. It stays lazy only for a lazy image onto a fresh canvas, without a mask."""
        is_usual = isinstance(im, LazyPil) and mask is None and (box is None or type(box) is tuple)
        if type(filler_of(self)) is Canvas and is_usual and _stock_method(self, "paste"):
            source = im if im.mode == self.mode else im.convert(self.mode)
            if (result := derive(source, _paste_onto, self, (0, 0) if box is None else box)) is not None:
                return assign_pixels(self, result)
        return materialize(self).paste(im, box, mask)

    def load(self) -> Any:
        """Returns a pixel access object, which materializes the image only when a pixel is accessed."""
        return _PixelAccess(self) if state_of(self) else materialize(self).load()

    def tobytes(self, *arguments: Any, **keywords: Any) -> bytes:
        """Materializes the image and returns its bytes, skipping the lazy `load`. `np.asarray` calls it."""
        return materialize(self).tobytes(*arguments, **keywords)

    def __exit__(self, *exception: object) -> None:
        own = vars(self)
        if own.get(_FIRST, _BLANK).get("tile"):
            own["fp"] = None  # but the file stays open, since it may yet have to be decoded
        else:
            getattr(type(self), "_real_class", type(self)).__exit__(self, *exception)

    def _is_unmodified(self) -> bool:
        """Returns whether its steps alone still reproduce it, first recording an edited `info` as a step."""
        own = vars(self)
        picture, changed = own[STATE].described, _changed_names(own)
        if picture.original is picture.source:
            return not changed
        if picture.original is not None:  # a file
            own[_FILE].release_image()
            is_unedited = changed <= _FILE_STATE and not ("_exif" in changed and _has_edited_exif(self))
            return is_unedited and state_of(self) is not None and self._has_info_of(picture)
        if _FIRST in own or not changed <= _METADATA or _has_edited_exif(self):
            return False
        if not self._has_info_of(picture):
            picture.extend((replace_info(self.info),))
        return True

    def _has_info_of(self, picture: Picture) -> bool:
        """Returns whether its `info` dict is exactly the one that the pending image would produce."""
        info, expected = self.info, info_of(picture)
        return list(info) == list(expected) and all(map(operator.is_, info.values(), expected.values()))

    def __getattr__(self, name: str) -> Any:
        if name not in _WITHHELD:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(materialize(self), name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PIL_IMAGE) and materialize(self) == materialize(other)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return materialize(self).__reduce_ex__(protocol)


for _name, _method in _METHODS.items():
    setattr(LazyPil, _name, _method)


def _has_edited_exif(image: Any) -> bool:
    """Returns whether the object that `getexif` returned now differs from what `info` holds."""
    if image._exif is None:
        return False
    fresh = PIL_IMAGE()
    fresh.info = image.info
    return dict(image._exif) != dict(fresh.getexif())
