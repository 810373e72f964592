"""Translators for containers, and for the transforms that change only annotations."""

import functools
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
# A container passes the sample on as it is, so a callable inside it gets the caller's own dicts and lists.
_translates_container = functools.partial(translates, needs_picture=False, opens_sample=False)


def translate_by_chance(name: str, op: Op, *attributes: str) -> None:
    """Registers the v1 and v2 classes of this name, which apply `op` with probability `p`.

    `attributes` are those of the transform that the op takes as arguments.
    """

    @translates(getattr(v1, name), getattr(v2, name), p=is_real)
    def translate(t: v2.Transform, s: Tracer) -> None:
        chance = t.p
        if s.api is Api.V1 and "Flip" not in name and torch.get_default_dtype() is torch.float32:
            # These compare their draw, a multiple of 2**-24, with p in float64. Our coin compares in float32.
            chance = math.ceil(float(chance) * 2**24) / 2**24
        s.by_chance(chance, lambda: s.apply(op, **{each: getattr(t, each) for each in attributes}))


@_translates_container(v2.Compose)
def _compose(t: v2.Compose, s: Tracer) -> None:
    s.trace(t.transforms)


@_translates_container(v1.Compose, torch.nn.Sequential)
def _sequence(t: v1.Compose | torch.nn.Sequential, s: Tracer) -> None:
    """Traces the members of a v1 `Compose` or an `nn.Sequential` in order."""
    if s.takes_one_argument():
        s.trace(members(t))


@_translates_container(v1.RandomApply, v2.RandomApply, p=is_real)
def _random_apply(t: v1.RandomApply | v2.RandomApply, s: Tracer) -> None:
    if s.api is Api.V2 or s.takes_one_argument():
        s.by_chance(
            t.p, lambda: s.trace(t.transforms), samplers.coin if s.api is Api.V2 else samplers.coin_with_tie
        )


@_translates_container(v1.RandomChoice)
def _random_choice_v1(t: v1.RandomChoice, s: Tracer) -> None:
    (choice,) = s.draw_with(lambda: random.choices(range(len(t.transforms)), weights=t.p))
    s.switch(choice, s.branches_of(t.transforms))


def _are_weights(weights: Any) -> bool:
    """Returns whether they are a list of floats that `torch.multinomial` accepts."""
    return (
        isinstance(weights, list)
        and are_reals(weights)
        and not isinstance(sum(weights), int)
        and 1e-30 < sum(weights) < 1e30
        and min(weights) >= 0
    )


@_translates_container(v2.RandomChoice, p=_are_weights)
def _random_choice(t: v2.RandomChoice, s: Tracer) -> None:
    s.trace_one_of(t.transforms, t.p)


@_translates_container(v1.RandomOrder)
def _random_order_v1(t: v1.RandomOrder, s: Tracer) -> None:
    if s.takes_one_argument():
        shuffled = list(t.transforms)
        s.draw_with(lambda: random.shuffle(shuffled))
        s.trace(shuffled)


@_translates_container(v2.RandomOrder)
def _random_order(t: v2.RandomOrder, s: Tracer) -> None:
    s.trace_shuffled(t.transforms)


@translates(v2.Identity, needs_picture=False)
def _identity(t: v2.Identity, s: Tracer) -> None:
    pass


@_translates_container(torch.nn.Identity)
def _module_identity(t: torch.nn.Identity, s: Tracer) -> None:
    """Traces `nn.Identity` as a no-op. With several arguments it falls back, so that torch raises."""
    s.takes_one_argument()


@translates(*ANNOTATION_UTILITIES, needs_picture=False, _transformed_types=_ANNOTATION_KINDS.__contains__)
def _annotation_utility(t: v2.Transform, s: Tracer) -> None:
    """Runs a transform of boxes or key points on meta tensors for the images, which stay pending."""
    fallback = Fallback(ANNOTATION_UTILITIES[translated_class(type(t))], by_design=True)
    own = [s.picture_of(leaf) if masks.is_lazy(leaf) else leaf for leaf in s.leaves]
    pictures = {index: leaf for index, leaf in enumerate(own) if type(leaf) is Picture}
    # The user's function might look at the pixels.
    if callable(getattr(t, "labels_getter", None)) or any(p.unsupported_reason for p in pictures.values()):
        s.fall_back_transform(fallback)
        return
    s.record_fallback(fallback)
    given = [masks.numbered(x) if type(x) is Picture and x.is_mask else as_meta(x) for x in own]
    leaves = s.call_with(given)
    for index, picture in pictures.items():
        is_filtered = picture.is_mask and leaves[index] is not given[index]
        leaves[index] = _filtered(picture, leaves[index], s) if is_filtered else picture
    s.replace_leaves(leaves)


def _filtered(mask: Picture, numbers: torch.Tensor, s: Tracer) -> object:
    """Returns the mask with just the layers at these indices. The others are never computed."""
    kept = numbers.flatten().tolist()
    if not kept:
        empty = torch.empty((0, *mask.shape[1:]), dtype=mask.form.dtype, device=mask.device)
        return empty.as_subclass(type(numbers))
    if len(mask.lead) == 1 and type(numbers) is mask.kind:
        mask.keep_frames(kept)
        return mask
    return s.image_of(mask)[kept].as_subclass(type(numbers))
