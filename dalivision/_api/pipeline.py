"""The driver, and PipelineCHW, its face for plain tensors."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from .. import _lazy as lazy
from .._base import availability
from .._base.options import Options, Settings, Transform, resolve, set_options
from .._driver.layout import in_memory_format
from .._eager.batch import Batch
from .._eager.tracer import EagerTracer
from .._io.decode import Decode
from .._random.rng import Rng
from .._registry.registry import RULES, is_transparent, rule_of
from .._trace.sample import Sample
from .._trace.worth import run_unprofitable_start

if availability.UNAVAILABLE_REASON is None:
    from .._driver.alone import drawn_alone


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
    if lazy.is_in_use() and lazy.is_held_by(value):
        refuses_own_code = settings.strict and not settings.lazy
        if not refuses_own_code or is_transparent(options.transforms):
            return _run_on_lazy_images(options.transforms, settings, value, is_varargs, Rng(generator))
    transforms = list(options.transforms)
    if generator is None and settings.may_skip_runs:
        transforms, value = run_unprofitable_start(transforms, value)
        if not transforms:
            return in_memory_format(value, settings)
    draws = Rng(generator)
    if not availability.UNAVAILABLE_REASON and (
        drawn := drawn_alone(transforms, value, is_varargs, settings, draws)
    ):
        return drawn.each()[0]
    return run_eagerly(transforms, settings, value, is_varargs, draws)


def run_eagerly(
    transforms: Sequence[Transform], settings: Settings, value: object, is_varargs: bool, draws: Rng
) -> Any:
    tracer = EagerTracer(Sample(value, settings.device, is_varargs), Batch(settings, draws))
    tracer.trace(transforms)  # draw, and translate into steps
    return in_memory_format(tracer.finish(is_final=True), settings)  # fuse, lower and run


def for_own_code(settings: Settings) -> Settings:
    """The code of a Compose's subclass applies that Compose's `device` and `strict` itself."""
    return settings._replace(device=None, strict=False)


@torch.compiler.disable
def run_own_code(options: Options, call: Transform, value: object, is_varargs: bool) -> Any:
    return run_eagerly([call], for_own_code(resolve(options)), value, is_varargs, Rng())


def _run_on_lazy_images(
    transforms: Sequence[Transform], settings: Settings, value: Any, is_varargs: bool, draws: Rng
) -> Any:
    """A user's code has called this Compose. What is not native goes on being given lazy images."""

    def trace(sample: Sample, run: Sequence[Transform]) -> None:
        EagerTracer(sample, Batch(settings, draws)).trace(run)

    for is_native, run in itertools.groupby(transforms, lambda each: is_transparent([each])):
        if is_native:
            value = lazy.go_on(value, is_varargs, settings, functools.partial(trace, run=list(run)))
            continue
        with draws.as_global():
            for transform in run:
                value = transform(*value) if is_varargs else transform(value)
    return value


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
        lazy: bool = False,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        self.transforms = list_of(transforms)
        set_options(self, device, num_threads, batch_size, operators, strict, lazy, memory_format)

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
