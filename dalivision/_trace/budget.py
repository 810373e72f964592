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
    """Returns how many bytes computing these pending images now would free, by dropping their sources."""
    sizes = {id(each.first_source): each.held_bytes for each in pictures if _may_be_computed(each)}
    return sum([size for size in sizes.values() if size > 0])


def compute_early(pictures: Iterable[Picture], settings: Settings) -> None:
    """Computes the pending images whose results are smaller than their sources, and drops the sources."""
    groups = [group_of(each) for each in pictures if _may_be_computed(each) and each.held_bytes > 0]

    def compute() -> list[Any]:
        ready = list(map(with_outputs, groups))
        write(ready, settings)
        return [group.outputs[0] for group in ready]

    with contextlib.suppress(*FILE_ERRORS):  # a bad file raises later, where it can be skipped
        for (picture, *_), pixels in zip(
            groups, on_their_devices(compute, groups) if groups else (), strict=True
        ):
            picture.restart_from(pixels, if_pil(picture, replace_info(info_of(picture))) or (Copy(),))


def _may_be_computed(picture: Picture) -> bool:
    """Returns whether a pending image's result is new memory, rather than its input, a view or an alias."""
    return picture.original is None and not (picture.alias or picture.is_view)
