"""The public PipelineCHW."""

import torch

from .._base.about import PublicModule
from .transform_list import TransformList, call_list


class PipelineCHW(TransformList):
    """A `Compose` for a plain tensor in and a plain tensor out. It takes the same arguments.

    Leading dims are flattened into frames, which share one draw. On the CPU they are cut into a chunk for
    each thread.

    Example:
        >>> pipeline = dalivision.PipelineCHW([v2.RandomResizedCrop(32)], num_threads=2)
        >>> pipeline.run(torch.zeros(2, 7, 3, 48, 64, dtype=torch.uint8)).shape
        torch.Size([2, 7, 3, 32, 32])
    """

    __module__ = PublicModule(__name__)

    @torch.compiler.disable
    def run(self, tensor: torch.Tensor) -> torch.Tensor:
        """Transforms a tensor of shape (..., C, H, W).

        Example:
            >>> dalivision.PipelineCHW([v2.Pad(1)]).run(torch.ones(3, 2, 2)).shape
            torch.Size([3, 4, 4])
        """
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(
                f"PipelineCHW takes a tensor, not {type(tensor).__name__}; Compose takes anything"
            )
        result = call_list(self, self.transforms, (tensor,))
        if not isinstance(result, torch.Tensor):
            raise TypeError(
                f"PipelineCHW returns a tensor, but these transforms give a {type(result).__name__}"
            )
        return result
