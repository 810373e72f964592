"""Translators for timm's RandAugment, AutoAugment and AugMix, which draw from Python's and NumPy's RNGs."""

import functools
import random
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._base import randomness
from ..._base.errors import Declined
from ..._ir.columns import require
from ..._ir.picture import PIL_IMAGE, Picture
from ..._ir.steps import BoxBlur, Copy, Lift, Mix, Mixing, Posterize, Step
from ..._registry.registry import Api, rule_of, translates_named
from ..._trace.fallback import Fallback
from ..._trace.tracer import Tracer
from ..checks import within
from ..torchvision import color, pil_warps

_MODULE = "timm.data.auto_augment"


class _Call(NamedTuple):
    """A call of one of timm's image functions, with all its random arguments drawn."""

    function: Callable[..., Any]
    amounts: tuple[Any, ...]
    options: Mapping[str, Any]

    def apply(self, image: object) -> object:
        """Makes the call on a real image."""
        return self.function(image, *self.amounts, **self.options)


def _solarize(picture: Picture, api: Api, threshold: float) -> Sequence[Step]:
    return (Copy(),) if threshold == 256 else color.solarize(picture, api, threshold)


def _posterize(picture: Picture, api: Api, bits: int) -> Sequence[Step]:
    return () if bits >= 8 else (Posterize(0),) if bits < 1 else color.posterize(picture, api, bits)


def _lift(picture: Picture, api: Api, amount: int) -> Sequence[Step]:
    """Returns the step of `solarize_add`, which brightens the levels below 128."""
    require(type(amount) is int and 0 <= amount <= 128, "the amount is out of range")
    return (Lift(amount),)


def _blur(picture: Picture, api: Api, sigma: float) -> Sequence[Step]:
    """Returns the step of Pillow's Gaussian blur with this radius, or declines one outside [0, 100]."""
    return (BoxBlur(within(sigma, 0, 100, "the radius is out of range")),)


_TONES: dict[str, Callable[..., Sequence[Step]]] = {
    "auto_contrast": color.autocontrast,
    "invert": color.invert,
    "equalize": color.equalize,
    "solarize": _solarize,
    "solarize_add": _lift,
    "posterize": _posterize,
    "contrast": color.adjust_contrast,
    "color": color.adjust_saturation,
    "brightness": color.adjust_brightness,
    "sharpness": color.adjust_sharpness,
    "desaturate": lambda picture, api, share: color.adjust_saturation(
        picture, api, min(max(1.0 - share, 0), 1)
    ),
    "gaussian_blur": _blur,
    "gaussian_blur_rand": _blur,
}
# The coefficient that each of these sets in the identity matrix.
_SHIFTS = {
    "shear_x": 1,
    "shear_y": 3,
    "translate_x_abs": 2,
    "translate_y_abs": 5,
    "translate_x_rel": 2,
    "translate_y_rel": 5,
}
_KNOWN = frozenset({*_TONES, *_SHIFTS, "rotate"})


def _is_known(op: Any) -> bool:
    """Returns whether `op` is an unpatched `AugmentOp` that holds one of timm's translated functions."""
    rule, function = rule_of(op), getattr(op, "aug_fn", None)
    is_timms = getattr(function, "__globals__", None) is vars(sys.modules[_MODULE])
    return rule is not None and rule.translate is _operation and is_timms and op.aug_fn.__name__ in _KNOWN


def _drawn(op: Any) -> _Call | None:
    """Makes an `AugmentOp`'s draws with timm's own code. Returns its call, or None if the op is skipped."""
    stand_in = types.SimpleNamespace(**vars(op))
    stand_in.aug_fn = lambda image, *amounts, **options: _Call(op.aug_fn, amounts, options)
    if (call := type(op).__call__(stand_in, None)) is None:
        return None
    name = call.function.__name__
    if name == "gaussian_blur_rand":
        return _Call(sys.modules[_MODULE].gaussian_blur, (random.uniform(0.1, 2.0 * call.amounts[0]),), {})
    if name not in _TONES and isinstance(choices := call.options.get("resample"), list | tuple):
        call.options["resample"] = random.choice(choices)
    return call


def _steps(picture: Picture, api: Api, call: _Call) -> Sequence[Step]:
    """Returns the steps of one timm augmentation whose random arguments are already drawn, or declines."""
    name, (channels, height, width, _) = call.function.__name__, picture.form
    require(len(call.amounts) <= 1, "the operation has more arguments than timm gives it")
    if name in _TONES:
        return _TONES[name](picture, api, *call.amounts)
    fill, filter_name = call.options.get("fillcolor"), pil_warps.FILTERS.get(call.options.get("resample", 3))
    require(call.options.keys() <= {"fillcolor", "resample"} and filter_name, "PIL refuses or adds an option")
    is_colour = type(fill) is tuple and list(map(type, fill)) == [int] * channels
    require(is_colour, "the fill is not a level for each channel")
    if name == "rotate":
        return pil_warps.rotate(picture, call.amounts[0], str(filter_name), fill)
    matrix, unit = [1, 0, 0, 0, 1, 0], {"translate_x_rel": width, "translate_y_rel": height}.get(name, 1)
    matrix[_SHIFTS[name]] = call.amounts[0] * unit
    return pil_warps.warp(picture, matrix, (height, width), str(filter_name), fill)


def _has_pil_image(s: Tracer) -> bool:
    """Returns whether the sample is one PIL image that can take steps."""
    return s.image is not None and s.image.kind is PIL_IMAGE


@translates_named(f"{_MODULE}.AugmentOp")
def _operation(t: Any, s: Tracer) -> None:
    """Traces one timm `AugmentOp` on a PIL image: draws its arguments and adds its steps, or falls back."""
    if not (_has_pil_image(s) and _is_known(t)):
        reason = "it is not one of timm's own operations on a PIL image"
        s.fall_back_transform(Fallback(reason, runs_in="timm"))
    elif call := s.draw_with(lambda: _drawn(t)):
        picture = s.argument
        try:
            s.add(picture, s.steps_of(_steps, picture, {"call": call}))
        except Declined as refusal:
            s.replace_sample(s.fall_back_leaf(picture, call.apply, Fallback(str(refusal), runs_in="timm")))


def _operate(s: Tracer, *ops: Any) -> None:
    """Traces a policy's ops in turn. `explain` gets a row only for those that are not timm's own."""
    for op in ops:
        if _has_pil_image(s) and _is_known(op):
            _operation(op, s)
        else:
            s.trace([op])


@translates_named(f"{_MODULE}.RandAugment")
def _rand_augment(t: Any, s: Tracer) -> None:
    weights = t.choice_weights
    chosen = s.draw_with(lambda: np.random.choice(len(t.ops), t.num_layers, weights is None, weights))
    for index in chosen.tolist():
        s.switch(index, [functools.partial(_operate, s, op) for op in t.ops])


@translates_named(f"{_MODULE}.AutoAugment")
def _auto_augment(t: Any, s: Tracer) -> None:
    chosen = s.draw_with(lambda: random.choice(range(len(t.policy))))
    s.switch(chosen, [functools.partial(_operate, s, *ops) for ops in t.policy])


@translates_named(f"{_MODULE}.AugMixAugment")
def _aug_mix(t: Any, s: Tracer) -> None:
    picture, states = s.argument, s.draw_with(randomness.global_states)
    try:
        require(
            _has_pil_image(s) and all(map(_is_known, t.ops)), "it is not timm's own operations on a PIL image"
        )
        mix = _draw_mix(t, s, picture)
        s.check(picture, (mix,))
    except Declined as refusal:
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])
        s.fall_back_transform(Fallback(str(refusal), runs_in="timm"))
    else:
        s.add(picture, (mix,))


def _draw_mix(t: Any, s: Tracer, picture: Picture) -> Mix:
    """Makes AugMix's draws in timm's order, and returns the step that mixes the chains."""
    splits = np.random.dirichlet([t.alpha] * t.width).astype(np.float32)
    share, branches = np.float32(np.random.beta(t.alpha, t.alpha)), []
    for _ in splits:
        depth = t.depth if t.depth > 0 else np.random.randint(1, 4)
        calls = filter(None, (_drawn(t.ops[index]) for index in np.random.choice(len(t.ops), depth)))
        branches.append(tuple(step for call in calls for step in s.steps_of(_steps, picture, {"call": call})))
    weights = t._calc_blended_weights(splits, share) if t.blended else splits
    row = torch.from_numpy(np.array([[share, *weights]], np.float32))
    return Mix(tuple(branches), row, Mixing.FADES if t.blended else Mixing.SUM_THEN_FADE)
