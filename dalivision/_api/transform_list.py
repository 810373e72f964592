"""What `Compose` and `PipelineCHW` have in common: a checked list of transforms, and its options."""

from collections.abc import Sequence
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from .._base import availability
from .._base.options import Decoder, Device, Operators, Options, Transform, changed_options, set_options
from .._driver.request import Request, settings_of
from .._driver.run import run
from .._io.decode import Decode
from .._lazy.session import current_session, outside_sessions
from .._lazy.stock import holds_lazy_image
from .._registry.registry import RULES, rule_of
from .._trace.sample import sample_of


class TransformList(Options):
    """The base of `Compose` and `PipelineCHW`."""

    def __init__(
        self,
        transforms: Sequence[Transform] | Transform,
        *,
        device: Device = None,
        num_threads: int | None = None,
        batch_size: int | None = None,
        operators: Operators = "auto",
        strict: bool = False,
        lazy: bool = False,
        memory_format: torch.memory_format = torch.contiguous_format,
        decoder: Decoder = "exact",
    ) -> None:
        arguments = locals()
        self.transforms = list_of(transforms)
        set_options(self, arguments)
        if isinstance(transforms, Options) and self.transforms is transforms.transforms:
            set_options(self, changed_options(transforms) | changed_options(self))


def list_of(given: Any) -> Sequence[Transform]:
    """Returns the checked list of transforms. A Compose stands for its own, unless it runs other code too."""
    if isinstance(given, v1.Compose | v2.Compose):
        given = given.transforms if rule_of(given) else [given]
    check_transforms(given)
    return given


def check_transforms(transforms: object) -> None:
    """Raises unless `transforms` is a sequence of callables that can work together."""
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


def call_list(
    holder: Options,
    transforms: Sequence[Transform],
    inputs: tuple[Any, ...],
    generator: torch.Generator | None = None,
    keeps_strides: bool = False,
) -> Any:
    """Runs one call of the transforms with the holder's options. In lazy code it returns lazy images."""
    sample, session = sample_of(inputs), current_session()
    if session is None:
        settings = settings_of(holder, transforms)
        return run(Request(transforms, settings, [sample], "sample", generator, keeps_strides=keeps_strides))
    settings = session.settings_for(holder)
    if settings.builtin != session.settings.builtin or not (session.adopts or holds_lazy_image(inputs)):
        request = Request(transforms, settings, [sample], "sample", generator)
    else:
        lazy = settings._replace(lazy=settings.lazy or not settings.strict, channels_last=False)
        request = Request(transforms, lazy, [sample], "sample", generator, session=session)
    return outside_sessions(run, request)


def stock_copy(container: Any, cls: type) -> Any:
    """Returns the container as a plain `cls`, for a `forward` that a hook or a subclass has wrapped."""
    return container if rule_of(container) and type(container) is cls else cls(container.transforms)
