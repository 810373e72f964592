"""Hands a sample to a user's code as lazy images, and takes back what that returns."""

import contextlib
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torchvision import tv_tensors

from .._backends.render import render
from .._base.errors import Declined
from .._base.options import Settings, Transform
from .._ir.picture import PIL_IMAGE, Picture
from .._trace.sample import Sample
from . import pil, tensors
from .state import STATE, Call, State

_LAZY = (pil.LazyPil, tensors.LazyTensor)
_TYPED_IMAGES = frozenset({tv_tensors.Image, tv_tensors.Video, tv_tensors.Mask})
_NUMBERS = frozenset({int, float, bool})
_SCALARS = _NUMBERS | {str, type(None)}


class _PerThread(threading.local):
    calls = 0  # of users' code, that this thread is inside


_thread = _PerThread()


def is_in_use() -> bool:
    return _thread.calls > 0


def is_held_by(value: object) -> bool:
    return _mapped(value, lambda leaf: None if isinstance(leaf, _LAZY) else leaf) is not value


def _mapped(value: Any, change: Callable[[Any], Any], seen: dict[int, Any] | None = None) -> Any:
    """Unlike `tree_map`, it keeps each container in which nothing changes, since code may write to that."""
    kind = type(value)
    if not (kind in (dict, list, tuple) or (isinstance(value, tuple) and hasattr(kind, "_make"))):
        return change(value)
    items, seen = value.values() if kind is dict else value, {} if seen is None else seen
    if _SCALARS.issuperset(map(type, items)):
        return value
    if id(value) not in seen:
        seen[id(value)] = value  # in case it holds itself
        changed = [_mapped(item, change, seen) for item in items]
        if not all(map(operator.is_, changed, items)):
            make = getattr(kind, "_make", kind)
            seen[id(value)] = make(zip(value, changed, strict=True) if kind is dict else changed)
    return seen[id(value)]


def _is_list_of_numbers(value: object) -> bool:
    """Such as a polygon, which is too long to take apart at each call."""
    return type(value) is list and len(value) > 4 and _NUMBERS.issuperset(map(type, value))


def _wrap(state: State) -> Any:
    return pil.wrap(state) if state.kind is PIL_IMAGE else tensors.wrap(state)


def _may_be_made_lazy(leaf: Any, device: torch.device | None) -> bool:
    """With a `device`, any other leaf that goes there is a picture already."""
    if isinstance(leaf, _LAZY):
        return False
    if isinstance(leaf, PIL_IMAGE):  # a file that is still to be read may be told to decode in another way
        return not getattr(leaf, "tile", None)
    return type(leaf) in _TYPED_IMAGES or (type(leaf) is torch.Tensor and device is None)


def _handed_over(sample: Sample, call: Call) -> Any:
    """The sample's value, with a lazy image for each that can take steps."""
    device = call.settings.device
    made: dict[int, Any] = {}

    def lazy(leaf: Any) -> Any:
        if type(leaf) is Picture:
            picture = leaf
        elif _may_be_made_lazy(leaf, device):
            picture = Picture(leaf, device)
        else:
            return leaf
        if picture.unsupported_reason:
            return render([leaf], call.settings)[0] if picture is leaf else leaf
        if (key := id(picture if picture.original is None else picture.original)) not in made:
            made[key] = _wrap(State(call, picture.copy()))
        return made[key]

    if device is not None:
        sample.open()
    return sample.value(list(map(lazy, sample.leaves))) if sample.is_open else _mapped(sample.value(), lazy)


def call_with_lazy_images(code: Transform, sample: Sample, call: Call) -> bool:
    """Makes the result the sample. If that has no image to make lazy, it calls nothing and returns False."""
    value = _handed_over(sample, call)
    if not call.images:
        return False
    inputs = [image() for image in call.images]
    returned: list[State] = []

    def taken_back(leaf: Any) -> Any:
        if not isinstance(leaf, _LAZY):
            return leaf
        state = vars(leaf).get(STATE)
        if state is None or state.call is not call or not leaf._is_as_made():
            return _real(leaf)
        returned.append(state)
        return state

    _thread.calls += 1
    try:
        value = code(*value) if sample.is_varargs else code(value)
        value = _mapped(value, taken_back)
        _settle_the_changed(inputs)
        del inputs
        _settle_the_kept(call)
        _settle_the_shared(returned)
        value = _mapped(value, _as_leaf) if returned else value
        if call.needed_at:
            call.note_need(call.needed_at)  # again, in case the code has caught the error of `strict`
    finally:
        _thread.calls -= 1
        call.close()
    if returned:
        sample.open_as(value, _is_list_of_numbers)
    else:
        sample.close_as(value)
    return True


def _real(image: Any) -> Any:
    own = vars(image)
    if state := own.get(STATE):
        state.settle()
    real = image._with_pixels()
    if real is not image:
        vars(real).update({name: value for name, value in own.items() if name != STATE})
    return real


def _settle_the_changed(inputs: list[Any]) -> None:
    """What was set on one reaches the caller's own."""
    for image in inputs:
        if isinstance(image, _LAZY) and not image._is_as_made():
            _real(image)


def _settle_the_shared(returned: list[State]) -> None:
    """Results that share their memory have to be real to do so."""
    roots = [id(state.root) for state in returned]
    for state in returned:
        if roots.count(id(state.root)) > 1:
            state.settle()


def _settle_the_kept(call: Call) -> None:
    """An image that is still alive may reach the caller or be written to, so it becomes a real one."""
    while call.images:
        image = call.images.pop()()
        if isinstance(image, _LAZY) and (real := _real(image)) is not image and not real.requires_grad:
            tensors.turn_into(image, real)


def _as_leaf(leaf: Any) -> Any:
    if type(leaf) is not State:
        return leaf
    return leaf.compute() if leaf.is_computed else leaf.picture()


def go_on(value: Any, is_varargs: bool, settings: Settings, trace: Callable[[Sample], None]) -> Any:
    """Has a Compose that a user's code has called add its steps to the lazy images in `value`."""
    given: dict[int, tuple[Any, Picture, Picture]] = {}  # an image, its picture, and that as it was
    calls: list[Call] = []

    def opened(leaf: Any) -> Any:
        if not isinstance(leaf, _LAZY):
            return leaf
        with contextlib.suppress(Declined):
            state = vars(leaf).get(STATE)
            if state and leaf._is_as_made() and state.call.settings.builtin == settings.builtin:
                picture = state.picture_for_steps()
                before, picture.device = picture.copy(), settings.device or picture.device
                given[id(picture)] = leaf, picture, before
                calls.append(state.call)
                return picture
        return leaf._with_pixels()

    def closed(picture: Any) -> Any:
        if type(picture) is not Picture:
            return picture
        if not calls or picture.unsupported_reason:
            return render([picture], settings)[0]
        image, _, before = given.get(id(picture), (None, None, None))
        if before and all(
            getattr(picture, n) is getattr(before, n) for n in ("source", "selection", "device")
        ):
            steps, state = picture.steps[len(before.steps) :], vars(image)[STATE]
            if not steps and picture.kind is before.kind:
                return image
            if (picture.kind is PIL_IMAGE) == (
                before.kind is PIL_IMAGE
            ) and picture.keeps_info == before.keeps_info:
                return _wrap(state.after(before, steps, picture.kind))
        calls[0].steps += picture.steps[len(before.steps) if before else 0 :]
        return _wrap(State(calls[0], picture))

    sample = Sample(_mapped(value, opened), settings.device, is_varargs)
    sample.open()
    trace(sample)
    return sample.value(list(map(closed, sample.leaves)))
