"""Transforms that hold others, and those that touch no pixels."""

import math
import random
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from ..._base.versions import KeyPoints
from ..._ir.picture import PIL_IMAGE, Picture
from ..._random import samplers
from ..._registry.registry import Api, members, translated_class, translates
from ..._trace import masks
from ..._trace.fallback import ANNOTATION_UTILITIES, Fallback
from ..._trace.sample import as_meta
from ..._trace.tracer import Op, Tracer
from ..checks import are_reals, is_real

_ANNOTATION_KINDS = ((torch.Tensor, PIL_IMAGE), (tv_tensors.BoundingBoxes,), (KeyPoints,))


def translate_by_chance(name: str, op: Op, *attributes: str) -> None:
    """Registers a class that, with probability `p`, passes its attributes to one functional."""

    @translates(getattr(v1, name), getattr(v2, name), p=is_real)
    def translate(t: v2.Transform, s: Tracer) -> None:
        chance = t.p
        if s.api is Api.V1 and "Flip" not in name and torch.get_default_dtype() is torch.float32:
            # These compare their draw, a multiple of 2**-24, with p in float64. Our coin compares in float32.
            chance = math.ceil(float(chance) * 2**24) / 2**24
        s.by_chance(chance, lambda: s.apply(op, **{each: getattr(t, each) for each in attributes}))


@translates(v2.Compose, needs_picture=False)
def _compose(t: v2.Compose, s: Tracer) -> None:
    s.trace(t.transforms)


@translates(v1.Compose, torch.nn.Sequential, needs_picture=False)
def _sequence(t: v1.Compose | torch.nn.Sequential, s: Tracer) -> None:
    if s.takes_one_argument():
        s.trace(members(t))


@translates(v1.RandomApply, v2.RandomApply, needs_picture=False, p=is_real)
def _random_apply(t: v1.RandomApply | v2.RandomApply, s: Tracer) -> None:
    if s.api is Api.V2 or s.takes_one_argument():
        s.by_chance(
            t.p, lambda: s.trace(t.transforms), samplers.coin if s.api is Api.V2 else samplers.coin_with_tie
        )


@translates(v1.RandomChoice, needs_picture=False)
def _random_choice_v1(t: v1.RandomChoice, s: Tracer) -> None:
    (choice,) = s.draw_with(lambda: random.choices(range(len(t.transforms)), weights=t.p))
    s.switch(choice, s.branches_of(t.transforms))


def _are_weights(weights: Any) -> bool:
    return (
        isinstance(weights, list)
        and are_reals(weights)
        and not isinstance(sum(weights), int)
        and 1e-30 < sum(weights) < 1e30
        and min(weights) >= 0
    )


@translates(v2.RandomChoice, needs_picture=False, p=_are_weights)
def _random_choice(t: v2.RandomChoice, s: Tracer) -> None:
    s.trace_one_of(t.transforms, t.p)


@translates(v1.RandomOrder, needs_picture=False)
def _random_order_v1(t: v1.RandomOrder, s: Tracer) -> None:
    if s.takes_one_argument():
        shuffled = list(t.transforms)
        s.draw_with(lambda: random.shuffle(shuffled))
        s.trace(shuffled)


@translates(v2.RandomOrder, needs_picture=False)
def _random_order(t: v2.RandomOrder, s: Tracer) -> None:
    s.trace_shuffled(t.transforms)


@translates(v2.Identity, needs_picture=False)
def _identity(t: v2.Identity, s: Tracer) -> None:
    pass


@translates(torch.nn.Identity, needs_picture=False)
def _module_identity(t: torch.nn.Identity, s: Tracer) -> None:
    s.takes_one_argument()


@translates(*ANNOTATION_UTILITIES, needs_picture=False, _transformed_types=_ANNOTATION_KINDS.__contains__)
def _annotation_utility(t: v2.Transform, s: Tracer) -> None:
    """Runs the transform with meta tensors in place of the pictures, whose steps can then wait."""
    fallback = Fallback(ANNOTATION_UTILITIES[translated_class(type(t))], by_design=True)
    pictures = {index: leaf for index, leaf in enumerate(s.leaves) if type(leaf) is Picture}
    # The user's function might look at the pixels.
    if callable(getattr(t, "labels_getter", None)) or any(p.unsupported_reason for p in pictures.values()):
        s.fall_back_transform(fallback)
        return
    s.record_fallback(fallback)
    given = [masks.numbered(x) if type(x) is Picture and x.is_mask else as_meta(x) for x in s.leaves]
    leaves = s.call_with(given)
    for index, picture in pictures.items():
        is_filtered = picture.is_mask and leaves[index] is not given[index]
        leaves[index] = _filtered(picture, leaves[index], s) if is_filtered else picture
    s.replace_leaves(leaves)


def _filtered(mask: Picture, numbers: torch.Tensor, s: Tracer) -> object:
    """The mask with just the layers of these numbers. Those that are dropped are never computed."""
    kept = numbers.flatten().tolist()
    if len(mask.lead) == 1 and kept and type(numbers) is mask.kind:
        mask.keep_frames(kept)
        return mask
    return s.materialize(mask)[kept].as_subclass(type(numbers))
