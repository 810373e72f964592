"""Notes for errors of torchvision's that a user meets while moving over, where those do not name the cure."""

import os
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ._versions import add_note


def add_hint(error: TypeError, transform: Any, value: Any) -> None:
    first = next(iter(tree_leaves(value)), None)
    is_v1 = ".v2." not in type(transform).__module__
    if isinstance(first, str | bytes | os.PathLike):
        add_note(error, "If the sample holds a file, put dalivision.Decode() first in the list.")
    elif is_v1 and isinstance(value, tuple | list | dict):
        add_note(error, "v1 transforms take a lone image. For a sample such as (image, label), use v2's.")
    elif type(transform).__name__ == "ToTensor" and isinstance(value, torch.Tensor):
        add_note(error, "It is a tensor already. Use v2.ToDtype(torch.float32, scale=True) instead.")
