"""The public Track."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _lazy as lazy
from .._base.options import Options, Transform, changed_options, resolve
from .._eager.batch import Batch
from .._eager.tracer import EagerTracer
from .._random.rng import Rng
from .._registry.registry import translates
from .._trace.sample import Sample, as_one_value
from .._trace.tracer import Tracer
from .pipeline import list_of


class Track(torch.nn.Module):
    """Applies a list of transforms, and gives `(result, geometry)`. The `Geometry` says where pixels went.

    Where no matrix is true, as for an elastic warp, it raises `UnsupportedTransform`.

    Args:
        transforms: what a `Compose` takes. The list is kept as `.transforms`.

    Example:
        >>> t = dalivision.Compose([dalivision.Track([v2.Resize(50), v2.CenterCrop(40)])])
        >>> image, geometry = t(torch.rand(3, 100, 200))
        >>> geometry.matrix.tolist()
        [[0.5, 0.0, -30.0], [0.0, 0.5, -5.0], [0.0, 0.0, 1.0]]
    """

    __module__ = "dalivision"

    def __init__(self, transforms: Sequence[Transform] | Transform) -> None:
        super().__init__()
        has_options = isinstance(transforms, Options) and changed_options(transforms)
        self.transforms = list_of([transforms] if has_options else transforms)

    @torch.compiler.disable
    def forward(self, *inputs: Any) -> Any:
        value, is_varargs = as_one_value(inputs)
        settings = resolve(Options())._replace(lazy=lazy.is_in_use())  # the defaults, and the caller's `lazy`
        tracer = EagerTracer(Sample(value, None, is_varargs), Batch(settings, Rng()))
        tracer.transform = self
        tracer.trace_tracked(self.transforms)
        return tracer.finish()

    def extra_repr(self) -> str:
        return "\n".join(f"    {transform}" for transform in self.transforms)


@translates(Track, needs_picture=False)
def _track(t: Track, s: Tracer) -> None:
    s.trace_tracked(t.transforms)
