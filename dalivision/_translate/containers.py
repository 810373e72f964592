"""Transforms that hold others, and those that touch no pixels."""

import random
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from torchvision import transforms as v1
from torchvision.transforms import v2

from .._picture import Picture
from .._sample import Sample
from .._steps import Dialect
from .draws import fires, stand_in
from .registry import ANNOTATION_UTILITIES, trace, translates


def _takes_one_argument(t: Any, sample: Sample) -> bool:
    """Hands a call with several arguments over to a container that will refuse it."""
    if sample.is_spread:
        sample.hand_over(t, "it takes a single argument")
    return not sample.is_spread


@translates(v2.Compose, needs_picture=False)
def _compose(t: Any, sample: Sample) -> None:
    trace(t.transforms, sample)


@translates(v1.Compose, torch.nn.Sequential, needs_picture=False)
def _sequence(t: Any, sample: Sample) -> None:
    if _takes_one_argument(t, sample):
        trace(t if isinstance(t, torch.nn.Sequential) else t.transforms, sample)


@translates(v1.RandomApply, v2.RandomApply, needs_picture=False)
def _random_apply(t: Any, sample: Sample) -> None:
    is_v1 = sample.dialect is Dialect.V1
    if (not is_v1 or _takes_one_argument(t, sample)) and fires(sample, t.p, on_tie=is_v1):
        trace(t.transforms, sample)


@translates(v1.RandomChoice, v2.RandomChoice, needs_picture=False)
def _random_choice(t: Any, sample: Sample) -> None:
    if sample.dialect is Dialect.V1:
        (choice,) = random.choices(range(len(t.transforms)), weights=t.p)
    else:
        choice = int(torch.multinomial(torch.tensor(t.p), 1))
    sample.pass_over([option for index, option in enumerate(t.transforms) if index != choice])
    trace([t.transforms[choice]], sample)


@translates(v1.RandomOrder, v2.RandomOrder, needs_picture=False)
def _random_order(t: Any, sample: Sample) -> None:
    if sample.dialect is Dialect.V2:
        trace([t.transforms[index] for index in torch.randperm(len(t.transforms)).tolist()], sample)
    elif _takes_one_argument(t, sample):
        shuffled = list(t.transforms)
        random.shuffle(shuffled)
        trace(shuffled, sample)


@translates(v2.Identity, needs_picture=False)
def _identity(t: Any, sample: Sample) -> None:
    pass


@translates(torch.nn.Identity, needs_picture=False)
def _module_identity(t: Any, sample: Sample) -> None:
    _takes_one_argument(t, sample)


@translates(*ANNOTATION_UTILITIES, needs_picture=False)
def _annotation_utility(t: Any, sample: Sample) -> None:
    """Runs the transform with stand-ins in place of the pictures, whose steps can then wait."""
    reason = ANNOTATION_UTILITIES[type(t)]
    pictures = {
        index: leaf for index, leaf in enumerate(sample.leaves) if type(leaf) is Picture and not leaf.obstacle
    }
    if callable(getattr(t, "labels_getter", None)) or len(pictures) < len(sample.pictures()):
        sample.hand_over(t, reason, by_design=True)  # the user's function might look at the pixels
        return
    value = sample.assemble([stand_in(leaf) for leaf in sample.leaves])
    leaves, structure = tree_flatten(t(*value) if sample.is_spread else t(value))
    sample.concede(reason, by_design=True)
    sample.reopen(tree_unflatten([pictures.get(index, leaf) for index, leaf in enumerate(leaves)], structure))
