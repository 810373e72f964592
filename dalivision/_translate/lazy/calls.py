"""Hands a sample to a user's code as lazy images, and takes back what that returns."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from ..._backends.render import render
from ..._base.errors import Declined
from ..._base.options import Settings, Transform
from ..._ir.picture import PIL_IMAGE, Picture
from ..sample import Sample
from . import pil, tensors
from .state import STATE, Call, State

_LAZY = (pil.LazyPil, tensors.LazyTensor)
_TYPED_IMAGES = frozenset({tv_tensors.Image, tv_tensors.Video, tv_tensors.Mask})
_HOLD_NO_IMAGE = (type(None), int, float, str, bytes, torch.Tensor, PIL_IMAGE, np.generic)


class _PerThread(threading.local):
    calls = 0  # of users' code, that this thread is inside


_thread = _PerThread()


def is_in_use() -> bool:
    return _thread.calls > 0


def is_held_by(value: object) -> bool:
    return _mapped(value, lambda leaf: None if isinstance(leaf, _LAZY) else leaf) is not value


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Unlike `tree_map`, it keeps each container in which nothing changes, since code may write to that."""
    kind = type(value)
    if kind is dict:
        items = {key: _mapped(item, change) for key, item in value.items()}
        return value if all(items[key] is item for key, item in value.items()) else items
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make")):
        changed = [_mapped(item, change) for item in value]
        return (
            value
            if all(new is old for new, old in zip(changed, value, strict=True))
            else getattr(kind, "_make", kind)(changed)
        )
    return change(value)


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
    device, made = call.settings.device, dict[int, Any]()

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
    inputs, returned, others = [image() for image in call.images], list[State](), list[object]()

    def taken_back(leaf: Any) -> Any:
        if not isinstance(leaf, _LAZY):
            others.append(leaf)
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
        for image in inputs:  # what was set on one reaches the caller's own
            if isinstance(image, _LAZY) and not image._is_as_made():
                _real(image)
        del inputs, image
        _settle_the_kept(call, may_be_returned=not all(isinstance(each, _HOLD_NO_IMAGE) for each in others))
        roots = [id(state.root) for state in returned]
        for state in returned:
            if roots.count(id(state.root)) > 1:  # they share their memory
                state.settle()
        value = _mapped(value, _as_leaf) if returned else value
        if call.needed_at:
            call.note_need(call.needed_at)  # again, in case the code has caught the error of `strict`
    finally:
        _thread.calls -= 1
        call.close()
    (sample.open_as if returned else sample.close_as)(value)
    return True


def _real(image: Any) -> Any:
    own = vars(image)
    if state := own.get(STATE):
        state.settle()
    real = image._with_pixels()
    if real is not image:
        vars(real).update({name: value for name, value in own.items() if name != STATE})
    return real


def _settle_the_kept(call: Call, may_be_returned: bool) -> None:
    """An image that is still alive may be written to later, and shares that with what was returned.

    If it may be inside an object that was returned, it is also turned into a real tensor.
    """
    while call.images:
        image = call.images.pop()()
        if isinstance(image, _LAZY) and (real := _real(image)) is not image and may_be_returned:
            with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunctionSubclass():
                twin = real.as_subclass(type(real))
                vars(twin).update(vars(real))
                if not real.requires_grad:
                    torch.utils.swap_tensors(image, twin)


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
