"""The public Track."""

from collections.abc import Sequence
from typing import Any

import torch

from .._base.about import PublicModule
from .._base.options import Options, Transform, changed_options
from .._registry.registry import translates
from .._trace.tracer import Tracer
from .geometry import Geometry
from .transform_list import call_list, list_of, stock_copy


class Track(torch.nn.Module):
    """Applies a list of transforms, and returns `(result, geometry)`. The `Geometry` says where pixels went.

    Where no matrix is true, as for an elastic warp, it raises `UnsupportedTransform`.

    Args:
        transforms: what a `Compose` takes. The list is kept as `.transforms`.

    Example:
        >>> t = dalivision.Compose([dalivision.Track([v2.Resize(50), v2.CenterCrop(40)])])
        >>> image, geometry = t(torch.rand(3, 100, 200))
        >>> geometry.matrix.tolist()
        [[0.5, 0.0, -30.0], [0.0, 0.5, -5.0], [0.0, 0.0, 1.0]]
    """

    __module__ = PublicModule(__name__)

    def __init__(self, transforms: Sequence[Transform] | Transform) -> None:
        super().__init__()
        has_options = isinstance(transforms, Options) and changed_options(transforms)
        self.transforms = list_of([transforms] if has_options else transforms)

    @torch.compiler.disable
    def forward(self, *inputs: Any) -> Any:
        return call_list(Options(), [stock_copy(self, Track)], inputs)

    def extra_repr(self) -> str:
        return "\n".join(f"    {transform}" for transform in self.transforms)


@translates(Track, needs_picture=False)
def _track(t: Track, s: Tracer) -> None:
    """Traces a `Track`'s transforms, and pairs their result with the `Geometry` of where pixels went."""
    s.trace_tracked(t.transforms, Geometry)
