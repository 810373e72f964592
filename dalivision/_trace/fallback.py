"""The reasons why a transform falls back to torchvision, and hints for common errors."""

import contextlib
import json
import os
from typing import NamedTuple

import PIL.Image
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from .._base.containers import leaves_of
from .._base.options import Transform
from .._base.versions import OpticalFlow, add_note, optional_class
from .._registry.patches import patch_of
from .._registry.registry import (
    identity_of,
    is_of_unchecked_release,
    odd_attribute,
    registered_rule,
    translated_class,
)


class Fallback(NamedTuple):
    """Why a transform is not native. Users read the reason. After a semicolon comes any advice."""

    reason: str
    by_design: bool = False  # there is nothing to gain, so `strict` accepts it
    is_foreign: bool = False  # it is not torchvision's code, so `strict` stops it before it runs
    runs_in: str = "torchvision"


OWN_CODE = "its own code"
UNPROFITABLE = Fallback("beside a fallback, a native run would cost more than it saves", by_design=True)
_OPAQUE = Fallback("it is no transform that dalivision knows", is_foreign=True)
_FOR_PIL = "For a list that takes PIL images, put v2.ToPILImage() after Decode."
_NOISE = "its time goes into drawing noise, which has to come from torch's generator"
_NO_PIXELS = "it touches no pixels"
_ONE_OPERATION = "it is one or two tensor operations already"
# These have little to gain. They stay in torchvision by design, and `strict` accepts them.
LEFT_TO_TORCHVISION: dict[type, str] = {
    v2.GaussianNoise: _NOISE,
    v1.LinearTransformation: _ONE_OPERATION,
    v2.LinearTransformation: _ONE_OPERATION,
    v2.MixUp: _ONE_OPERATION,
    v2.CutMix: _ONE_OPERATION,
    OpticalFlow: _ONE_OPERATION,
}
# These stay too, but the pictures beside their boxes and key points need not be computed for them.
ANNOTATION_UTILITIES: dict[type, str] = dict.fromkeys(
    [
        v2.ClampBoundingBoxes,
        optional_class(v2, "ClampKeyPoints"),
        v2.ConvertBoundingBoxFormat,
        v2.SanitizeBoundingBoxes,
        optional_class(v2, "SanitizeKeyPoints"),
        optional_class(v2, "SetClampingMode"),
    ],
    _NO_PIXELS,
)


def untranslated(transform: Transform) -> Fallback:
    """Returns why a transform falls back: it is unknown, patched, oddly configured or not worth it."""
    kind, rule = type(transform), registered_rule(transform)
    if rule or kind in LEFT_TO_TORCHVISION:
        base = translated_class(kind)
        if patch := patch_of(transform, base):
            return Fallback(
                f"it is a subclass of {base.__name__}, and {patch}" if base is not kind else patch,
                is_foreign=True,
            )
        if rule is None:
            return Fallback(LEFT_TO_TORCHVISION[kind], by_design=True)
        return Fallback(f"its attribute {odd_attribute(transform, rule)} has an unusual value")
    if not is_of_unchecked_release(transform):
        return _OPAQUE
    library = identity_of(transform).__module__.split(".")[0]
    reason = f"dalivision has not checked the code of this {library}; use a release that its manual lists"
    return Fallback(reason, is_foreign=True)


def describe(transform: object) -> str:
    """Returns a transform's name or one-line repr, for messages."""
    if hasattr(transform, "__qualname__"):
        return transform.__qualname__
    with contextlib.suppress(Exception):  # torchvision never calls a `repr`, so a broken one must do no harm
        if type(transform).__repr__ is not object.__repr__ and "\n" not in (text := repr(transform)):
            return text
    return type(transform).__name__


def add_hint(error: TypeError | ValueError, transform: Transform, value: object) -> None:
    """Adds a note with the cure to an error of torchvision's that users meet while migrating."""
    first, name = next(iter(leaves_of(value)), None), type(transform).__name__
    is_v1 = ".v2." not in type(transform).__module__
    if type(transform) in (v2.MixUp, v2.CutMix):
        add_note(
            error,
            f"{name} takes a whole batch, not one sample. Take it out of the list, and call it on what "
            f"the loader yields: images, labels = {name.lower()}(images, labels).",
        )
    elif not isinstance(error, TypeError):
        return
    elif is_v1 and isinstance(value, dict):
        key = next((key for key, item in value.items() if isinstance(item, PIL.Image.Image)), "image")
        shown = json.dumps(key) if isinstance(key, str) else repr(key)
        add_note(
            error, f"v1 transforms take a lone image. Use v2's, or dalivision.DataLoader with key={shown}."
        )
    elif isinstance(first, str | bytes | os.PathLike):
        add_note(error, "If the sample holds a file, put dalivision.Decode() first in the list.")
    elif is_v1 and isinstance(value, tuple) and any(type(item).__name__ == "Geometry" for item in value):
        add_note(error, "v1 transforms take a lone image, and Track gives a pair. Move this into the Track.")
    elif is_v1 and isinstance(value, tuple | list):
        add_note(error, "v1 transforms take a lone image. For a sample such as (image, label), use v2's.")
    elif name == "ToTensor" and isinstance(value, torch.Tensor):
        instead = "It is a tensor already. Use v2.ToDtype(torch.float32, scale=True) instead."
        add_note(error, f"{instead} {_FOR_PIL}" if isinstance(value, tv_tensors.Image) else instead)


def add_hint_for_pil_code(error: AttributeError) -> None:
    """Adds a note if PIL code was given torchvision's `Image`, whose error reads as if PIL were broken."""
    if isinstance(error.obj, tv_tensors.Image) and hasattr(PIL.Image.Image, error.name or ""):
        add_note(error, f"This Image is torchvision's tensor. {_FOR_PIL}")
