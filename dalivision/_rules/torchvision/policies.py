"""Translators for AutoAugment and its kin. They have no `make_params`, so their draws are repeated here."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from ..._base import cuda
from ..._base.errors import Declined
from ..._io.frames import CPU
from ..._ir.columns import (
    as_float32,
    is_int,
    is_known,
    mapped,
    truncated,
    where,
)
from ..._ir.info import DROP_INFO, if_pil
from ..._ir.picture import PIL_IMAGE, PIXEL_DTYPES, Picture
from ..._ir.steps import Mix, Step
from ..._random import samplers
from ..._registry.registry import Api, translates
from ..._trace.fallback import Fallback
from ..._trace.tracer import Op, Tracer
from ..checks import is_dict, is_v1_fill, optional
from . import color, warps

Policy: TypeAlias = (
    v1.AugMix
    | v2.AugMix
    | v1.RandAugment
    | v2.RandAugment
    | v1.AutoAugment
    | v2.AutoAugment
    | v1.TrivialAugmentWide
    | v2.TrivialAugmentWide
)
_ENHANCEMENTS: dict[str, tuple[Op, str]] = {
    "Brightness": (color.adjust_brightness, "brightness_factor"),
    "Color": (color.adjust_saturation, "saturation_factor"),
    "Contrast": (color.adjust_contrast, "contrast_factor"),
    "Sharpness": (color.adjust_sharpness, "sharpness_factor"),
}
_WITHOUT_MAGNITUDE: dict[str, Op] = {
    "AutoContrast": color.autocontrast,
    "Equalize": color.equalize,
    "Invert": color.invert,
}


# For each operation, its magnitudes if it has any, and whether their sign is drawn.
Space = dict[str, tuple[list[float] | None, bool]]
Apply = Callable[..., None]


@functools.lru_cache(maxsize=256)
def _v1_space(tabulate: Callable[..., Any], arguments: tuple[object, ...], dtype: torch.dtype) -> Space:
    """Returns a v1 policy's table of operations, with lists for tensors. `dtype` is only a cache key."""
    return {
        name: (row.tolist() if row.ndim else None, sign) for name, (row, sign) in tabulate(*arguments).items()
    }


@functools.lru_cache(maxsize=1024)
def _v2_magnitudes(
    tabulate: Callable[..., Any], bins: int, height: int, width: int, dtype: torch.dtype
) -> list[float] | None:
    """Returns a v2 operation's magnitude for each bin, or None. `dtype` is only a cache key."""
    row = tabulate(bins, height, width)
    return None if row is None else row.tolist()


class _Operations:
    """Draws and applies a policy's operations for one picture, in v1's way or in v2's."""

    def __init__(self, t: Policy, s: Tracer, picture: Picture, bins: int) -> None:
        self.t, self.s, self.picture, self.bins, self.is_v1 = t, s, picture, bins, s.api is Api.V1
        self.table: dict[str, tuple[Any, bool]]
        if self.is_v1:
            self.table = self._v1_table(1, 1)
        else:
            is_partial = isinstance(t, v2.AugMix) and not t.all_ops
            self.table = t._PARTIAL_AUGMENTATION_SPACE if is_partial else t._AUGMENTATION_SPACE

    def _v1_table(self, height: int, width: int) -> Space:
        """Returns the v1 policy's table of operations for an image of this size."""
        arguments = (
            (self.bins,) if isinstance(self.t, v1.TrivialAugmentWide) else (self.bins, (height, width))
        )
        return _v1_space(self.t._augmentation_space, arguments, torch.get_default_dtype())

    def _magnitudes(self, name: str, height: int, width: int) -> Any:
        """Returns an operation's magnitude for each bin, or None if it takes none."""
        if self.is_v1:
            return self._v1_table(height, width)[name][0]
        return _v2_magnitudes(self.table[name][0], self.bins, height, width, torch.get_default_dtype())

    def magnitude(self, name: str, level: Callable[[], int], is_negated: bool | None = None) -> float:
        """Returns an operation's signed magnitude for the bin that `level()` gives, or 0 if it takes none.

        `level` is called only if there are magnitudes. The sign is drawn unless `is_negated` is given.
        """
        if self._magnitudes(name, 1, 1) is None:
            return 0.0
        index = level()
        if is_known(index):
            self.s.refuse_if(
                type(index) is not int or not -self.bins <= index < self.bins,
                lambda: torch.empty(self.bins)[index],
            )
        size = self.picture.form[1:3]
        (magnitude,) = mapped(
            lambda at, *size: (float(self._magnitudes(name, *size)[at]),), (float,), index, *size
        )
        if not self.table[name][1]:
            return magnitude
        if is_negated is None:
            is_negated = self.s.below(2) == 1 if self.is_v1 else self.s.draw(samplers.coin_with_tie, 0.5)[0]
        return where(is_negated, -magnitude, magnitude)

    def apply_any(self, level: Callable[[], int]) -> None:
        """Draws one of the operations and its magnitude, and applies it."""

        def branch(name: str) -> None:
            self.apply(name, self.magnitude(name, level), self.s.apply)

        self.s.switch(self.s.below(len(self.table)), [functools.partial(branch, name) for name in self.table])

    def apply(self, name: str, magnitude: float, apply: Apply) -> None:
        """Passes the op of this name, and its arguments for this magnitude, to `apply`."""
        warping = {"fill": self.t.fill, "interpolation": self.t.interpolation}
        if name in _WITHOUT_MAGNITUDE:
            apply(_WITHOUT_MAGNITUDE[name])
        elif name in _ENHANCEMENTS:
            op, argument = _ENHANCEMENTS[name]
            apply(op, **{argument: 1.0 + magnitude})
        elif name == "Posterize":
            apply(color.posterize, bits=truncated(magnitude))
        elif name == "Solarize":
            is_fraction = not self.is_v1 and self.picture.form.dtype is torch.uint8
            apply(color.solarize, threshold=255 * magnitude if is_fraction else magnitude)
        elif name == "Rotate":
            apply(warps.rotate, angle=magnitude, **warping)
        elif name in ("ShearX", "ShearY", "TranslateX", "TranslateY"):
            shear, translate, is_shear = [0.0, 0.0], [0, 0], name.startswith("Shear")
            if is_shear:
                (shear[name.endswith("Y")],) = mapped(_shear_angle, (float,), magnitude)
            else:
                translate[name.endswith("Y")] = truncated(magnitude)
            geometry = {"translate": translate, "shear": shear, "center": [0, 0] if is_shear else None}
            apply(warps.affine, angle=0.0, scale=1.0, **geometry, **warping)
        else:
            self.s.refuse_if(name != "Identity", functools.partial(self._refuse, name))

    def _refuse(self, name: str) -> None:
        """Raises a `ValueError` for an operation name that the policy does not have."""
        raise ValueError(f"{type(self.t).__name__} has no operation named {name!r}")


def _shear_angle(slope: float) -> tuple[float]:
    """Returns the angle in degrees of a shear with this slope, as a 1-tuple."""
    return (math.degrees(math.atan(slope)),)


def _has_stock_functions(table: Any) -> bool:
    """Returns whether all of a table's magnitudes come from torchvision's functions, and so can be cached."""
    modules = {getattr(entry[0], "__module__", None) for entry in table.values()}
    return modules <= {v2.AutoAugment.__module__}


_TABLES: dict[str, Any] = dict.fromkeys(
    ("_AUGMENTATION_SPACE", "_PARTIAL_AUGMENTATION_SPACE"), optional(_has_stock_functions)
)


def _policy(
    old: type, new: type, **expects: Any
) -> Callable[[Callable[[Policy, Tracer, Picture], None]], None]:
    """Returns a decorator that registers a policy's v1 and v2 classes, for samples with a single image."""

    def register(translate: Callable[[Policy, Tracer, Picture], None]) -> None:
        @translates(old, **expects, fill=optional(is_v1_fill))
        @translates(new, **expects, _fill=is_dict, **_TABLES)
        def guarded(t: Policy, s: Tracer) -> None:
            picture = s.image
            if picture is None or picture.form.dtype not in PIXEL_DTYPES:
                s.fall_back_transform(Fallback("the sample is not a single uint8 or float32 image or video"))
            else:
                translate(t, s, picture)

    return register


def _are_bins(count: object) -> bool:
    """Returns whether the value is a valid number of magnitude bins: an int above 1."""
    return type(count) is int and count > 1


@_policy(v1.RandAugment, v2.RandAugment, magnitude=is_int, num_ops=is_int, num_magnitude_bins=_are_bins)
def _rand_augment(t: Policy, s: Tracer, picture: Picture) -> None:
    operations = _Operations(t, s, picture, t.num_magnitude_bins)
    for _ in range(t.num_ops):
        operations.apply_any(lambda: t.magnitude)


@_policy(v1.TrivialAugmentWide, v2.TrivialAugmentWide, num_magnitude_bins=_are_bins)
def _trivial_augment(t: Policy, s: Tracer, picture: Picture) -> None:
    _Operations(t, s, picture, t.num_magnitude_bins).apply_any(lambda: s.below(t.num_magnitude_bins))


def _are_policies(policies: object) -> bool:
    """Returns whether the value is a non-empty list or tuple of lists or tuples."""
    return isinstance(policies, list | tuple) and set(map(type, policies)) in ({tuple}, {list}, {tuple, list})


@_policy(v1.AutoAugment, v2.AutoAugment, policies=optional(_are_policies), _policies=optional(_are_policies))
def _auto_augment(t: Policy, s: Tracer, picture: Picture) -> None:
    operations, policies = _Operations(t, s, picture, 10), t.policies if s.api is Api.V1 else t._policies
    chosen = s.below(len(policies))
    if s.api is Api.V1:  # it draws both turns' chances and signs beforehand
        chances, signs = [s.uniform((0, 1)) for _ in range(2)], [s.below(2) for _ in range(2)]

    def take_turn(turn: int, name: str, chance: float, level: int) -> None:
        def operate(is_negated: bool | None = None) -> None:
            operations.apply(name, operations.magnitude(name, lambda: level, is_negated), s.apply)

        if s.api is Api.V1:
            limit = as_float32(chance) if torch.get_default_dtype() is torch.float32 else chance
            s.when(chances[turn] <= limit, lambda: operate(signs[turn] == 0))
        else:
            s.by_chance(chance, operate, samplers.coin_with_tie)

    def follow(policy: Sequence[tuple[str, float, int]]) -> None:
        for turn, operation in enumerate(policy):
            take_turn(turn, *operation)

    s.switch(chosen, [functools.partial(follow, policy) for policy in policies])


@_policy(v1.AugMix, v2.AugMix)
def _aug_mix(t: Policy, s: Tracer, picture: Picture) -> None:
    try:
        mix = s.draw_or_undo(lambda: _draw_mix(t, s, picture), picture.device)
    except Declined as refusal:
        s.fall_back_transform(Fallback(str(refusal)))
    else:
        s.add(picture, (mix, *if_pil(picture, DROP_INFO)))


def _draw_mix(t: Policy, s: Tracer, picture: Picture) -> Mix:
    """Makes AugMix's draws in torchvision's order, and returns the step that mixes the chains."""
    # Each item of a batch has weights of its own, and a v2 Video is one item.
    is_clip = s.api is Api.V2 and picture.kind is tv_tensors.Video
    items = picture.lead[0] if len(picture.lead) > is_clip else 1
    device = CPU if picture.kind is PIL_IMAGE else picture.device
    # torchvision draws these on the image's device. Fetching them must not wait for the training step.
    with contextlib.nullcontext() if device == CPU else cuda.using(cuda.side_stream(device)):
        shares, splits = (
            t._sample_dirichlet(torch.tensor([t.alpha] * count, device=device).expand(items, -1))
            for count in (2, t.mixture_width)
        )
        weights = torch.cat([shares[:, :1], splits * shares[:, 1:]], dim=1).to(CPU, torch.float32)

    # No operation changes the form, and a PIL image is mixed as a tensor.
    term, chain, branches = picture.copy(), list[Step](), []
    term.extend(())
    term.become(torch.Tensor if picture.kind is PIL_IMAGE else picture.kind)
    operations = _Operations(t, s, picture, t._PARAMETER_MAX)
    for _ in range(t.mixture_width):
        for _ in range(t.chain_depth if t.chain_depth > 0 else 1 + s.below(3)):
            name = list(operations.table)[s.below(len(operations.table))]
            magnitude = operations.magnitude(name, lambda: s.below(t.severity))
            operations.apply(
                name,
                magnitude,
                lambda op, **arguments: chain.extend(s.steps_of(op, term, s.with_own_fill(term, arguments))),
            )
        branches.append(tuple(chain))
        chain.clear()
    return Mix(tuple(branches), weights.repeat_interleave(picture.frame_count // items, dim=0))
