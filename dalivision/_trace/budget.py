"""Bounds the memory that pending pictures hold, by computing them early."""

import contextlib
from collections.abc import Iterable
from typing import Any

from .._backends.render import group_of, on_their_devices, with_outputs, write
from .._base.options import Settings
from .._io.encoded import FILE_ERRORS
from .._ir.info import if_pil, info_of, replace_info
from .._ir.picture import Picture
from .._ir.steps import Copy

# How much more than their results the sources of one batch's pending pictures may take.
MAX_HELD_BYTES = 2**27


def held_bytes(pictures: Iterable[Picture]) -> int:
    """Returns how much memory `compute_early` would free."""
    return sum({id(each.first_source): each.held_bytes for each in _oversized(pictures)}.values())


def compute_early(pictures: Iterable[Picture], settings: Settings) -> None:
    """Replaces the source of each picture with its result, where that is smaller."""
    groups = list(map(group_of, _oversized(pictures)))

    def compute() -> list[Any]:
        ready = list(map(with_outputs, groups))
        write(ready, settings)
        return [group.outputs[0] for group in ready]

    with contextlib.suppress(*FILE_ERRORS):  # a bad file raises later, where it can be skipped
        for (picture, *_), pixels in zip(
            groups, on_their_devices(compute, groups) if groups else (), strict=True
        ):
            picture.restart_from(pixels, if_pil(picture, replace_info(info_of(picture))) or (Copy(),))


def _oversized(pictures: Iterable[Picture]) -> list[Picture]:
    """Returns those whose source is larger than their result, but for views, which must alias it."""
    return [p for p in pictures if p.original is None and not (p.is_view or p.alias) and p.held_bytes > 0]
