"""AutoAugment and its kin. They have no `make_params`, so their draws are made here, in their order."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from .. import _cuda
from .._errors import Declined
from .._picture import PIL_IMAGE, PIXEL_DTYPES, Picture
from .._sample import Sample, Twin
from .._steps import Dialect, Mix, Step
from . import color, warps
from .draws import below, is_below
from .registry import translates

_ENHANCEMENTS: dict[str, tuple[Twin, str]] = {
    "Brightness": (color.adjust_brightness, "brightness_factor"),
    "Color": (color.adjust_saturation, "saturation_factor"),
    "Contrast": (color.adjust_contrast, "contrast_factor"),
    "Sharpness": (color.adjust_sharpness, "sharpness_factor"),
}
_WITHOUT_MAGNITUDE: dict[str, Twin] = {
    "AutoContrast": color.autocontrast,
    "Equalize": color.equalize,
    "Invert": color.invert,
}


@functools.lru_cache(maxsize=256)
def _tabulate(magnitudes: Any, bins: int, height: int, width: int, dtype: torch.dtype) -> list[float] | None:
    table = magnitudes(bins, height, width)
    return None if table is None else table.tolist()


class _Space:
    """A policy's operations and their magnitudes, which v1 and v2 tabulate and draw differently."""

    def __init__(self, t: Any, sample: Sample, picture: Picture, bins: int) -> None:
        self.is_v1, self.bins, self.size = sample.dialect is Dialect.V1, bins, picture.form[1:3]
        if not self.is_v1:
            self.table = (
                t._AUGMENTATION_SPACE if getattr(t, "all_ops", True) else t._PARTIAL_AUGMENTATION_SPACE
            )
        elif type(t) is v1.TrivialAugmentWide:
            self.table = t._augmentation_space(bins)
        else:
            self.table = t._augmentation_space(bins, self.size)

    def draw(self, level: Callable[[], int]) -> tuple[str, float]:
        """An operation and its magnitude. `level` is asked only if the operation has one."""
        name = list(self.table)[below(len(self.table))]
        return name, self.magnitude(name, level, self._is_negated)

    def magnitude(
        self, name: str, level: Callable[[], int], is_negated: Callable[[], bool] | None = None
    ) -> float:
        magnitudes, is_signed = self.table[name]
        if self.is_v1:
            magnitudes = magnitudes.tolist() if magnitudes.ndim else None
        else:
            magnitudes = _tabulate(magnitudes, self.bins, *self.size, torch.get_default_dtype())
        if magnitudes is None:
            return 0.0
        magnitude = float(magnitudes[level()])
        return -magnitude if is_signed and (is_negated or self._is_negated)() else magnitude

    def _is_negated(self) -> bool:
        return bool(below(2)) if self.is_v1 else is_below(0.5, on_tie=True)


def _operate(t: Any, sample: Sample, name: str, magnitude: float) -> None:
    if name in _WITHOUT_MAGNITUDE:
        sample.apply(_WITHOUT_MAGNITUDE[name])
    elif name in _ENHANCEMENTS:
        twin, argument = _ENHANCEMENTS[name]
        sample.apply(twin, **{argument: 1.0 + magnitude})
    elif name == "Posterize":
        sample.apply(color.posterize, bits=int(magnitude))
    elif name == "Solarize":
        is_fraction = (
            sample.dialect is Dialect.V2 and sample.leaves[sample.targets[0]].form.dtype is torch.uint8
        )
        sample.apply(color.solarize, threshold=255 * magnitude if is_fraction else magnitude)
    elif name == "Rotate":
        sample.apply(warps.rotate, fill=t.fill, angle=magnitude, interpolation=t.interpolation)
    elif name in ("ShearX", "ShearY", "TranslateX", "TranslateY"):
        shear, translate, is_shear = [0.0, 0.0], [0, 0], name.startswith("Shear")
        if is_shear:
            shear[name.endswith("Y")] = math.degrees(math.atan(magnitude))
        else:
            translate[name.endswith("Y")] = int(magnitude)
        geometry = {"translate": translate, "shear": shear, "center": [0, 0] if is_shear else None}
        sample.apply(
            warps.affine, fill=t.fill, angle=0.0, scale=1.0, interpolation=t.interpolation, **geometry
        )
    elif name != "Identity":
        raise ValueError(f"{type(t).__name__} has no operation named {name!r}")


def _policy(*classes: type) -> Callable[[Callable[[Any, Sample, Picture], None]], None]:
    """Registers a translator for samples with a single image, which is all that these classes take."""

    def register(translate: Callable[[Any, Sample, Picture], None]) -> None:
        @translates(*classes)
        def guarded(t: Any, sample: Sample) -> None:
            if sample.only is None or sample.only.form.dtype not in PIXEL_DTYPES:
                sample.hand_over(t, "the sample is not a single uint8 or float32 image or video")
            else:
                translate(t, sample, sample.only)

    return register


@_policy(v1.RandAugment, v2.RandAugment)
def _rand_augment(t: Any, sample: Sample, picture: Picture) -> None:
    space = _Space(t, sample, picture, t.num_magnitude_bins)
    for _ in range(t.num_ops):
        _operate(t, sample, *space.draw(lambda: t.magnitude))


@_policy(v1.TrivialAugmentWide, v2.TrivialAugmentWide)
def _trivial_augment(t: Any, sample: Sample, picture: Picture) -> None:
    space = _Space(t, sample, picture, t.num_magnitude_bins)
    _operate(t, sample, *space.draw(lambda: below(t.num_magnitude_bins)))


@_policy(v2.AutoAugment)
def _auto_augment(t: Any, sample: Sample, picture: Picture) -> None:
    space = _Space(t, sample, picture, 10)
    for name, p, level in t._policies[below(len(t._policies))]:
        if is_below(p, on_tie=True):
            _operate(t, sample, name, space.magnitude(name, lambda level=level: level))  # type: ignore[misc]


@_policy(v1.AutoAugment)
def _auto_augment_v1(t: Any, sample: Sample, picture: Picture) -> None:
    space = _Space(t, sample, picture, 10)
    policy, chances, signs = t.get_params(len(t.policies))
    for turn, (name, p, level) in enumerate(t.policies[policy]):
        if chances[turn] <= p:
            magnitude = space.magnitude(name, lambda level=level: level, lambda: False)  # type: ignore[misc]
            _operate(t, sample, name, -magnitude if space.table[name][1] and not signs[turn] else magnitude)


class _Branch(Sample):
    """One chain of AugMix. It gathers steps apart from the picture, and has nowhere to fall back to."""

    def __init__(self, sample: Sample, picture: Picture) -> None:
        self.parent, self.chain = sample, picture.clone()
        self.chain.steps, self.chain.original = [], None
        if picture.kind is PIL_IMAGE:
            self.chain.kind = torch.Tensor
        super().__init__(self.chain, sample.settings)
        self.enter(sample.transform, sample.dialect)

    def fall_back(
        self, index: int, function: Callable[[Any], Any], reason: str, by_design: bool = False
    ) -> None:
        raise Declined(reason)


@_policy(v1.AugMix, v2.AugMix)
def _aug_mix(t: Any, sample: Sample, picture: Picture) -> None:
    generators = [torch.default_generator]
    if picture.device.type == "cuda":
        generators.append(_cuda.generator(picture.device))
    states = [generator.get_state() for generator in generators]
    try:
        mix = _draw_mix(t, sample, picture)
    except Declined as refusal:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        sample.hand_over(t, str(refusal))
    else:
        sample.add(picture, (mix,))


def _draw_mix(t: Any, sample: Sample, picture: Picture) -> Mix:
    # Each item of a batch has weights of its own, and a v2 Video is one item.
    is_clip = sample.dialect is Dialect.V2 and picture.kind is tv_tensors.Video
    items = picture.lead[0] if len(picture.lead) > is_clip else 1
    device = "cpu" if picture.kind is PIL_IMAGE else picture.device
    shares = t._sample_dirichlet(torch.tensor([t.alpha] * 2, device=device).expand(items, -1))
    splits = t._sample_dirichlet(torch.tensor([t.alpha] * t.mixture_width, device=device).expand(items, -1))
    weights = torch.cat([shares[:, :1], splits * shares[:, 1:]], dim=1).to("cpu", torch.float32)

    space, branches = _Space(t, sample, picture, t._PARAMETER_MAX), list[tuple[Step, ...]]()
    for _ in range(t.mixture_width):
        branch = _Branch(sample, picture)
        for _ in range(t.chain_depth if t.chain_depth > 0 else 1 + below(3)):
            _operate(t, branch, *space.draw(lambda: below(t.severity)))
        branches.append(tuple(branch.chain.steps))
    return Mix(tuple(branches), weights.repeat_interleave(picture.frame_count // items, dim=0))
