"""The driver, and PipelineCHW, its face for plain tensors."""

from collections.abc import Sequence
from typing import Any

import PIL.Image
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from .._base import availability
from .._base.options import Options, Transform, resolve, set_options
from .._io.decode import Decode
from .._translate.batch import Batch
from .._translate.draws import Draws
from .._translate.eager import Eager
from .._translate.registry import RULES, rule_of
from .._translate.sample import Sample
from .._translate.worth import gains_nothing

_IMAGES = (PIL.Image.Image, torch.Tensor)


def list_of(given: Any) -> Sequence[Transform]:
    """The checked list. A Compose stands for its own, unless it may do more than run that."""
    if isinstance(given, v1.Compose | v2.Compose | Options) and callable(given):
        given = given.transforms if rule_of(given) else [given]
    check_transforms(given)
    return given


def check_transforms(transforms: object) -> None:
    if not isinstance(transforms, Sequence | torch.nn.ModuleList | torch.nn.Sequential):
        raise TypeError(f"transforms must be a list of callables, not {type(transforms).__name__}")
    for index, transform in enumerate(transforms):
        if not callable(transform):
            raise TypeError(f"transforms[{index}] is not callable: {transform!r}")
        if isinstance(transform, type) and transform in RULES:
            raise TypeError(f"transforms[{index}] is a class; did you mean {transform.__name__}()?")
    decoders = [transform for transform in transforms if type(transform) is Decode]
    if any(each.min_size for each in decoders) and any(each.mode == "mask" for each in decoders):
        raise ValueError("min_size would shrink the image, but not its mask; leave it out")
    availability.warn_once()


def run_sample(
    options: Options, value: object, is_varargs: bool = False, generator: torch.Generator | None = None
) -> Any:
    settings = resolve(options)
    if (
        generator is None
        and settings.may_skip_runs
        and isinstance(value, _IMAGES)
        and gains_nothing(options.transforms)
    ):
        for transform in options.transforms:
            value = transform(value)
        return value
    tracer = Eager(Sample(value, settings.device, is_varargs), Batch(settings, Draws(generator)))
    tracer.trace(options.transforms)  # draw, and translate into steps
    return tracer.finish()  # fuse, lower and run


class PipelineCHW(Options):
    """The tensor-only layer of `Compose`, with the same arguments.

    Leading dims are flattened into frames, which share one draw. On the CPU they are cut into a chunk for
    each thread.

    Example:
        >>> pipeline = dalivision.PipelineCHW([v2.RandomResizedCrop(32)], num_threads=2)
        >>> pipeline.run(torch.zeros(2, 7, 3, 48, 64, dtype=torch.uint8)).shape
        torch.Size([2, 7, 3, 32, 32])
    """

    __module__ = "dalivision"

    def __init__(
        self,
        transforms: Sequence[Transform] | Transform,
        *,
        device: str | torch.device | None = None,
        num_threads: int | None = None,
        batch_size: int | None = None,
        operators: str = "auto",
        strict: bool = False,
    ) -> None:
        self.transforms = list_of(transforms)
        set_options(self, device, num_threads, batch_size, operators, strict)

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
        result = run_sample(self, tensor)
        if not isinstance(result, torch.Tensor):
            raise TypeError(
                f"PipelineCHW returns a tensor, but these transforms give a {type(result).__name__}"
            )
        return result
