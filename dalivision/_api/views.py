"""The public Views."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from torchvision import tv_tensors

from .._base.options import Transform
from .._ir.picture import Picture
from .._registry.registry import translates
from .._trace.tracer import Tracer
from .pipeline import check_transforms

_IMAGES = (PIL.Image.Image, tv_tensors.Image, tv_tensors.Video)


class Views(torch.nn.Module):
    """Makes several views of one image: `[view(image) for view in views]`.

    In a Compose the image is decoded once. In a sample such as `(image, label)`, the list takes its place.

    Args:
        views: transforms, each of which gets the image alone. The list is kept as `.transforms`.

    Example:
        >>> t = dalivision.Compose([dalivision.Views([v2.RandomResizedCrop(32), v2.RandomResizedCrop(16)])])
        >>> (large, small), labels = t.batch([(torch.rand(3, 48, 64), 7)] * 5)
        >>> large.shape, small.shape
        (torch.Size([5, 3, 32, 32]), torch.Size([5, 3, 16, 16]))
    """

    __module__ = "dalivision"

    def __init__(self, views: Sequence[Transform]) -> None:
        super().__init__()
        check_transforms(views)
        if not views:
            raise ValueError("Views needs at least one view")
        self.transforms = views

    def forward(self, *inputs: Any) -> Any:
        leaves, structure = tree_flatten(inputs if len(inputs) > 1 else inputs[0])
        index = _find_image(leaves)
        leaves[index] = [view(leaves[index]) for view in self.transforms]
        return tree_unflatten(leaves, structure)

    def extra_repr(self) -> str:
        return "\n".join(f"    {view}" for view in self.transforms)


def _find_image(leaves: Sequence[object]) -> int:
    """As in v2, a plain tensor is the image only if nothing else is."""
    if len(leaves) == 1:
        return 0
    kinds = [leaf.kind if type(leaf) is Picture else type(leaf) for leaf in leaves]
    typed = [n for n, kind in enumerate(kinds) if issubclass(kind, (*_IMAGES, tv_tensors.TVTensor))]
    plain = [n for n, kind in enumerate(kinds) if issubclass(kind, torch.Tensor | np.ndarray)]
    found = typed or plain[:1]
    if len(found) != 1 or (typed and not issubclass(kinds[typed[0]], _IMAGES)):
        raise TypeError(
            "Views takes one image, with plain labels if any, but the sample holds: "
            f"{', '.join(kind.__name__ for kind in kinds)}. A file needs a Decode before the Views."
        )
    return found[0]


@translates(Views, needs_picture=False)
def _views(t: Views, s: Tracer) -> None:
    s.trace_views(_find_image, t.transforms)
