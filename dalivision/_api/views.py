"""The public Views."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._base.about import PublicModule
from .._base.options import Options, Transform
from .._registry.registry import translates
from .._trace.targets import find_images, kind_of
from .._trace.tracer import Tracer
from .transform_list import call_list, check_transforms, stock_copy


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

    __module__ = PublicModule(__name__)

    def __init__(self, views: Sequence[Transform]) -> None:
        super().__init__()
        check_transforms(views)
        if not views:
            raise ValueError("Views needs at least one view")
        self.transforms = views

    @torch.compiler.disable
    def forward(self, *inputs: Any) -> Any:
        return call_list(Options(), [stock_copy(self, Views)], inputs)

    def extra_repr(self) -> str:
        return "\n".join(f"    {view}" for view in self.transforms)


def _find_image(leaves: Sequence[object]) -> int:
    """Returns the index of the sample's one image, or raises if it has several, or annotations."""
    if len(leaves) == 1:
        return 0
    images, annotations = find_images(leaves)
    images = images or [index for index, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)][:1]
    if len(images) != 1 or annotations:
        raise TypeError(
            "Views takes one image, with plain labels if any, but the sample holds: "
            f"{', '.join(kind_of(leaf).__name__ for leaf in leaves)}. A file needs a Decode before the Views."
        )
    return images[0]


@translates(Views, needs_picture=False)
def _views(t: Views, s: Tracer) -> None:
    """Traces each of a `Views`' transforms on the sample's one image, and puts the list in its place."""
    s.trace_views(_find_image(s.leaves), t.transforms)
