"""torchvision's functionals on lazy images.

The ops expect arguments as the stock transforms give them. A user's are first brought to that form here.
"""

import contextlib
import enum
import functools
import inspect
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torchvision import transforms as v1
from torchvision.transforms import functional as v1_functional
from torchvision.transforms.v2 import functional as v2_functional

from .._backends.render import backend_for
from .._base.errors import Declined
from .._ir.columns import require
from .._ir.info import info_after
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import Step
from .._registry.patches import patch_of
from .._registry.registry import Api, rule_of
from .._rules.torchvision import color, convert, crops, effects, elastic, resizes, warps
from .._trace import masks
from .._trace.tracer import Op, v1_unwraps
from . import disguise, pil, tensors
from .exchange import LAZY_TYPES
from .hooks import Function, hook
from .session import current_session, outside_sessions
from .state import STATE, declining

Arguments = dict[str, Any]
_PLAIN = (type(None), int, float, str, enum.Enum, torch.dtype)


def _is_plain(value: object) -> bool:
    """Returns whether an argument is a number, a string or the like, or a list or tuple of those."""
    return isinstance(value, _PLAIN) or (type(value) in (list, tuple) and all(map(_is_plain, value)))  # type: ignore[call-overload]


def _window(picture: Picture, given: Arguments) -> None:
    """Converts a crop's position and size among the arguments to ints, in place. Declines tensors."""
    for name in given.keys() & {"top", "left", "height", "width", "i", "j", "h", "w"}:
        require(not torch.is_tensor(given[name]), "a side is a tensor")
        given[name] = operator.index(given[name])


def _affine(picture: Picture, given: Arguments) -> None:
    """Expands `shear` among `affine`'s arguments to two angles, and declines anything but plain numbers."""
    shear = given["shear"] if isinstance(given["shear"], list | tuple) else (given["shear"], 0.0)
    given["shear"] = list(shear) * (2 if len(shear) == 1 else 1)
    numbers = (given["angle"], given["scale"], *given["translate"], *given["shear"])
    is_usual = len(given["translate"]) == len(given["shear"]) == 2 and isinstance(
        given["translate"], list | tuple
    )
    require(is_usual and all(isinstance(each, int | float) for each in numbers), "it has odd numbers")


def _perspective(picture: Picture, given: Arguments) -> None:
    """Declines unless there are four pairs of corners, or else eight coefficients."""
    points, coefficients = (given["startpoints"], given["endpoints"]), given.get("coefficients")
    if coefficients is None:
        require(all(list(map(len, corners)) == [2] * 4 for corners in points), "it has not four corners")
    else:
        require(points == (None, None) and len(coefficients) == 8, "it has not eight coefficients alone")


def _blur(picture: Picture, given: Arguments) -> None:
    """Expands the kernel size and sigma to pairs, and declines two different sigmas."""

    def pair(value: Any) -> list[Any]:
        return [value] * 2 if isinstance(value, int | float) else list(value) * (2 if len(value) == 1 else 1)

    window = pair(given["kernel_size"])
    require(isinstance(given["kernel_size"], int) or len(given["kernel_size"]) == 2, "it has an odd window")
    sigma = [side * 0.15 + 0.35 for side in window] if given["sigma"] is None else pair(given["sigma"])
    require(len(sigma) == 2 and sigma[0] == sigma[1], "it has two sigmas")
    given.update(kernel_size=window, sigma=sigma)


def _erase(picture: Picture, given: Arguments) -> None:
    """Clones the values among `erase`'s arguments. Declines odd ones, or a window outside the image."""
    _window(picture, given)
    (channels, height, width, _), (i, j, h, w, values) = picture.form, map(given.__getitem__, "ijhwv")
    require(0 <= i <= i + h <= height and 0 <= j <= j + w <= width, "the window reaches outside")
    is_usual = type(values) is torch.Tensor and values.ndim == 3 and not values.requires_grad
    require(
        is_usual and values.shape[0] in (1, channels) and values.shape[1:] in ((1, 1), (h, w)), "odd values"
    )
    given["v"] = values.clone()


def _elastic(picture: Picture, given: Arguments) -> None:
    """Declines a displacement that is not a float32 CPU tensor of the image's size."""
    field = given["displacement"]
    is_usual = type(field) is torch.Tensor and field.is_cpu and not field.requires_grad
    require(
        is_usual and (field.shape, field.dtype) == ((1, *picture.form[1:3], 2), torch.float32), "odd field"
    )


def _permutation(picture: Picture, given: Arguments) -> None:
    """Converts the permutation to ints, and declines one that repeats a channel."""
    require(sorted(given["permutation"]) == list(range(picture.form.channels)), "it is no permutation")
    given["permutation"] = list(map(operator.index, given["permutation"]))


def _statistics(picture: Picture, given: Arguments) -> None:
    """Declines a call of `normalize` whose mean or std is a lone number."""
    require(all(hasattr(given[name], "__len__") for name in ("mean", "std")), "it has a lone number")


def _quality(picture: Picture, given: Arguments) -> None:
    """Declines a JPEG quality that is no int."""
    require(type(given["quality"]) is int, "the quality is no int")


def _as_given(picture: Picture, given: Arguments) -> None:
    """Does nothing: the argument check for functionals that need none."""


def _grayscale(picture: Picture, given: Arguments) -> None:
    """Declines a tensor, which v1's `to_grayscale` refuses."""
    require(picture.kind is PIL_IMAGE, "it takes only PIL images")


class KnownCall(NamedTuple):
    """A functional of torchvision's, v1 or v2, that needs no pixels for a lazy image.

    Attributes:
        name: its name in each API that has it.
        op: gives its steps. A call without one is a conversion, or torchvision makes it of other known calls.
        prepare: brings a user's arguments to the form that the op expects, or declines.
        condition: when it stays lazy, if there is more to that than for the stock transform that calls it.
    """

    name: str
    op: Op | None = None
    prepare: Callable[[Picture, Arguments], None] = _as_given
    condition: str = ""


_COLOURS = """adjust_brightness adjust_contrast adjust_hue adjust_saturation adjust_sharpness autocontrast
equalize grayscale_to_rgb invert posterize rgb_to_grayscale solarize"""
# The one place to add a functional. The manual's list is generated from it.
KNOWN_CALLS = (
    *(KnownCall(name, getattr(color, name)) for name in _COLOURS.split()),
    KnownCall("affine", warps.affine, _affine),
    KnownCall("center_crop", crops.center_crop),
    KnownCall("convert_image_dtype", convert.convert_image_dtype),
    KnownCall("crop", crops.crop, _window),
    KnownCall("elastic_transform", elastic.elastic, _elastic, "with a float32 displacement on the CPU"),
    KnownCall("erase", effects.erase, _erase, "with a window inside the image, and values of three dims"),
    KnownCall("five_crop"),
    KnownCall("gaussian_blur", effects.gaussian_blur, _blur, "with one sigma for both axes"),
    KnownCall("hflip", crops.hflip),
    KnownCall("horizontal_flip", crops.hflip),
    KnownCall("jpeg", effects.jpeg, _quality),
    KnownCall("normalize", convert.normalize, _statistics),
    KnownCall("pad", crops.pad),
    KnownCall("permute_channels", color.permute_channels, _permutation),
    KnownCall("perspective", warps.perspective, _perspective),
    KnownCall("pil_to_tensor"),
    KnownCall("resize", resizes.resize),
    KnownCall("resized_crop", resizes.resized_crop, _window),
    KnownCall("rotate", warps.rotate),
    KnownCall("ten_crop"),
    KnownCall("to_dtype", convert.to_dtype),
    KnownCall("to_grayscale", color.rgb_to_grayscale, _grayscale),
    KnownCall("to_image"),
    KnownCall("to_pil_image", condition="for one uint8 or float32 image, in mode RGB or L"),
    KnownCall("to_tensor"),
    KnownCall("vertical_flip", crops.vflip),
    KnownCall("vflip", crops.vflip),
)
_MAY_BE_TENSORS = frozenset({"v", "displacement", "mean", "std"})


def _steps(known: KnownCall, api: Api, picture: Picture, given: Arguments) -> Sequence[Step]:
    """Checks a torchvision functional's arguments, and returns its steps for this image, or declines."""
    assert known.op is not None
    known.prepare(picture, given)
    for name, value in given.items():
        if not (isinstance(value, _PLAIN) or name in _MAY_BE_TENSORS or _is_plain(value)):
            raise Declined("an argument is no plain value")
    if not picture.is_mask:
        return known.op(picture, api, **given)
    require(api is Api.V2 and known.op is not convert.to_dtype, "masks have no such op")
    return masks.steps_of(known.op, picture, given)


def _lazy_functional(known: KnownCall, api: Api, functional: Any, real: Function) -> Function:
    """Returns a replacement for a functional, which appends steps to a lazy image and else calls `real`."""
    parameters = list(inspect.signature(functional).parameters.values())
    names = [each.name for each in parameters[1:]]
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    def call(image: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(image, LAZY_TYPES) and len(arguments) <= len(names):
            given = dict(zip(names, arguments, strict=False))
            if given.keys().isdisjoint(keywords) and not patch_of(functional, types.FunctionType):
                with contextlib.suppress(Declined):
                    return _derive(image, known, api, functional, defaults | given | keywords)
        return real(image, *arguments, **keywords)

    return call


def _derive(image: Any, known: KnownCall, api: Api, functional: Any, given: Arguments) -> Any:
    """Records a functional's steps on a lazy image, and returns the lazy result, or raises `Declined`."""
    is_pil = isinstance(image, pil.LazyPil)
    state: Any = pil.state_of(image) if is_pil else vars(image).get(STATE)
    require(state is not None, "it has no pending picture")
    picture = state.outline_for_steps()
    if picture.is_mask:
        require(backend_for(picture.device, state.session.settings).takes_masks, "the backend takes no masks")
    if not (steps := declining(_steps, known, api, picture, given)):
        return image
    is_unwrapped = api is Api.V1 and not is_pil and v1_unwraps(picture, steps)
    if given.get("inplace"):
        require(not is_pil and picture.kind is torch.Tensor, "it may return another object")
        state.apply_in_place(picture, steps)
        return image
    result = state.after(picture, steps, torch.Tensor if is_unwrapped else None, (functional, given))
    return pil.wrap(result, info_after(steps, image.info)) if is_pil else tensors.wrap(result)


def _v2_kernel(functional: Function, _: Function) -> Function | None:
    """Returns the kernel that a v2 functional has for lazy images, or None if it is no known call."""

    def on_pixels(image: Any, *arguments: Any, **keywords: Any) -> Any:
        """Dispatches again, since the user may have registered another kernel for the real class."""
        arguments, keywords = tensors.materialized(arguments), tensors.materialized(keywords)
        return functional(image._materialize(), *arguments, **keywords)

    known = _V2_CALLS.get(functional)
    return known and _lazy_functional(known, Api.V2, functional, on_pixels)


def _as_transform(make: Callable[..., Any], original: Function) -> Function:
    """Returns a replacement for a conversion, which runs the stock transform that does the same."""

    def convert(image: Any, *mode: Any) -> Any:
        session: Any = current_session()
        is_usual = isinstance(image, LAZY_TYPES) and all(each is None or type(each) is str for each in mode)
        if is_usual and rule_of(transform := make(*mode)):
            return outside_sessions(session.apply, transform, (image,), session)
        return original(image, *mode)

    return convert


# v2 dispatches by type, so it needs no hook. Where it has an alias, the first row counts.
_V2_CALLS = {getattr(v2_functional, x.name, None): x for x in reversed(KNOWN_CALLS) if x.op}
disguise.kernel_makers.append(_v2_kernel)
for _known in KNOWN_CALLS:
    if _known.op and (_functional := getattr(v1_functional, _known.name, None)):
        hook(v1_functional, _known.name)(functools.partial(_lazy_functional, _known, Api.V1, _functional))
# v2's conversions are these, or call them.
_CONVERSIONS = {"to_tensor": v1.ToTensor, "pil_to_tensor": v1.PILToTensor, "to_pil_image": v1.ToPILImage}
for _name, _cls in _CONVERSIONS.items():
    hook(v1_functional, _name)(functools.partial(_as_transform, functools.lru_cache(8)(_cls)))
