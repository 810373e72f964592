"""torchvision's functionals on lazy images.

The ops expect arguments as the stock transforms give them. A user's are first brought to that form here.
"""

import contextlib
import enum
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import functional as v1_functional
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as v2_functional

from .._backends.render import backend_for
from .._base.errors import Declined
from .._ir.columns import require
from .._ir.info import info_after
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import Step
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
    return isinstance(value, _PLAIN) or (type(value) in (list, tuple) and all(map(_is_plain, value)))  # type: ignore[call-overload]


def _window(picture: Picture, given: Arguments) -> None:
    for name in given.keys() & {"top", "left", "height", "width", "i", "j", "h", "w"}:
        require(not torch.is_tensor(given[name]), "a side is a tensor")
        given[name] = operator.index(given[name])


def _affine(picture: Picture, given: Arguments) -> None:
    shear = given["shear"] if isinstance(given["shear"], list | tuple) else (given["shear"], 0.0)
    given["shear"] = list(shear) * (2 if len(shear) == 1 else 1)
    numbers = (given["angle"], given["scale"], *given["translate"], *given["shear"])
    is_usual = len(given["translate"]) == len(given["shear"]) == 2 and isinstance(
        given["translate"], list | tuple
    )
    require(is_usual and all(isinstance(each, int | float) for each in numbers), "it has odd numbers")


def _perspective(picture: Picture, given: Arguments) -> None:
    points, coefficients = (given["startpoints"], given["endpoints"]), given.get("coefficients")
    if coefficients is None:
        require(all(list(map(len, corners)) == [2] * 4 for corners in points), "it has not four corners")
    else:
        require(points == (None, None) and len(coefficients) == 8, "it has not eight coefficients alone")


def _blur(picture: Picture, given: Arguments) -> None:
    def pair(value: Any) -> list[Any]:
        return [value] * 2 if isinstance(value, int | float) else list(value) * (2 if len(value) == 1 else 1)

    window = pair(given["kernel_size"])
    require(isinstance(given["kernel_size"], int) or len(given["kernel_size"]) == 2, "it has an odd window")
    sigma = [side * 0.15 + 0.35 for side in window] if given["sigma"] is None else pair(given["sigma"])
    require(len(sigma) == 2 and sigma[0] == sigma[1], "it has two sigmas")
    given.update(kernel_size=window, sigma=sigma)


def _erase(picture: Picture, given: Arguments) -> None:
    _window(picture, given)
    (channels, height, width, _), (i, j, h, w, values) = picture.form, map(given.__getitem__, "ijhwv")
    require(0 <= i <= i + h <= height and 0 <= j <= j + w <= width, "the window reaches outside")
    is_usual = type(values) is torch.Tensor and values.ndim == 3 and not values.requires_grad
    require(
        is_usual and values.shape[0] in (1, channels) and values.shape[1:] in ((1, 1), (h, w)), "odd values"
    )
    given["v"] = values.clone()


def _elastic(picture: Picture, given: Arguments) -> None:
    field = given["displacement"]
    is_usual = type(field) is torch.Tensor and field.is_cpu and not field.requires_grad
    require(
        is_usual and (field.shape, field.dtype) == ((1, *picture.form[1:3], 2), torch.float32), "odd field"
    )


def _permutation(picture: Picture, given: Arguments) -> None:
    require(sorted(given["permutation"]) == list(range(picture.form.channels)), "it is no permutation")
    given["permutation"] = list(map(operator.index, given["permutation"]))


def _statistics(picture: Picture, given: Arguments) -> None:
    require(all(hasattr(given[name], "__len__") for name in ("mean", "std")), "it has a lone number")


def _quality(picture: Picture, given: Arguments) -> None:
    require(type(given["quality"]) is int, "the quality is no int")


def _as_given(picture: Picture, given: Arguments) -> None:
    pass


_COLOURS = """adjust_brightness adjust_contrast adjust_saturation adjust_hue adjust_sharpness rgb_to_grayscale
grayscale_to_rgb invert posterize solarize autocontrast equalize"""
_USUAL: list[Op] = [
    crops.hflip,
    crops.vflip,
    crops.center_crop,
    crops.pad,
    resizes.resize,
    warps.rotate,
    convert.to_dtype,
    convert.convert_image_dtype,
]
_PREPARED: dict[Op, Callable[[Picture, Arguments], None]] = {
    **dict.fromkeys([*_USUAL, *(getattr(color, name) for name in _COLOURS.split())], _as_given),
    crops.crop: _window,
    resizes.resized_crop: _window,
    warps.affine: _affine,
    warps.perspective: _perspective,
    elastic.elastic: _elastic,
    effects.gaussian_blur: _blur,
    effects.erase: _erase,
    effects.jpeg: _quality,
    color.permute_channels: _permutation,
    convert.normalize: _statistics,
}
_MAY_BE_TENSORS = frozenset({"v", "displacement", "mean", "std"})
_OPS = {op.__name__: op for op in _PREPARED}
_V2_OPS = {getattr(v2_functional, name): op for name, op in _OPS.items() if name != "convert_image_dtype"}


def _steps(op: Op, api: Api, picture: Picture, given: Arguments) -> Sequence[Step]:
    _PREPARED[op](picture, given)
    require(all(_is_plain(given[name]) for name in given.keys() - _MAY_BE_TENSORS), "an argument is odd")
    require(not given.get("inplace"), "it writes in place")
    if not picture.is_mask:
        return op(picture, api, **given)
    require(api is Api.V2 and op is not convert.to_dtype, "masks have no such op")
    return masks.steps_of(op, picture, given)


def _lazy_functional(op: Op, api: Api, functional: Any, real: Function) -> Function:
    """Returns a replacement for `real` that appends the op's steps to a lazy image."""
    parameters = list(inspect.signature(functional).parameters.values())
    first, *names = [each.name for each in parameters]
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    def call(*arguments: Any, **keywords: Any) -> Any:
        image = arguments[0] if arguments else keywords.get(first)
        is_pil = isinstance(image, pil.LazyPil)
        if not (is_pil or isinstance(image, tensors.LazyTensor)):
            return real(*arguments, **keywords)
        state = pil.state_of(image) if is_pil else vars(image).get(STATE)
        if state and state.session.is_unpatched(functional):
            with contextlib.suppress(Declined):
                picture, given = state.picture_for_steps(), dict(zip(names, arguments[1:], strict=False))
                require(
                    len(arguments) <= len(parameters) and given.keys().isdisjoint(keywords), "odd arguments"
                )
                require(
                    not picture.is_mask or backend_for(picture.device, state.session.settings).takes_masks, ""
                )
                given = defaults | given | keywords
                given.pop(first, None)
                if not (steps := declining(_steps, op, api, picture, given)):
                    return image
                is_unwrapped = api is Api.V1 and picture.kind is not PIL_IMAGE and v1_unwraps(picture, steps)
                result = state.after(
                    picture, steps, torch.Tensor if is_unwrapped else None, (functional, given)
                )
                return pil.wrap(result, info_after(steps, image.info)) if is_pil else tensors.wrap(result)
        if api is Api.V1:  # it is built on methods, some of which may stay lazy
            return real(*arguments, **keywords)
        return real(
            image._materialize(), *tensors.materialized(arguments[1:]), **tensors.materialized(keywords)
        )

    return call


def _v2_kernel(functional: Function, real: Function) -> Function | None:
    return _lazy_functional(op, Api.V2, functional, real) if (op := _V2_OPS.get(functional)) else None


disguise.kernel_makers.append(_v2_kernel)
for _name, _op in (_OPS | {"elastic_transform": elastic.elastic}).items():
    if _functional := getattr(v1_functional, _name, None):
        hook(v1_functional, _name)(functools.partial(_lazy_functional, _op, Api.V1, _functional))


def _as_transform(make: Callable[..., Any], original: Function) -> Function:
    """Returns a replacement for a conversion, which runs the stock transform that does the same."""
    signature = inspect.signature(original)

    def convert(*arguments: Any, **keywords: Any) -> Any:
        if keywords or not arguments:
            arguments = signature.bind(*arguments, **keywords).args
        session: Any = current_session()
        if isinstance(arguments[0], LAZY_TYPES) and rule_of(transform := make(*arguments[1:])):
            return outside_sessions(session.apply, transform, arguments[:1], session)
        return original(*arguments)

    return convert


for _owner, _name, _cls in (
    (v1_functional, "to_tensor", v1.ToTensor),
    (v1_functional, "pil_to_tensor", v1.PILToTensor),
    (v1_functional, "to_pil_image", v1.ToPILImage),
    (v2_functional, "to_image", v2.ToImage),
):
    hook(_owner, _name)(functools.partial(_as_transform, functools.lru_cache(8)(_cls)))
