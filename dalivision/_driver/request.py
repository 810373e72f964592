"""What an entry point asks of the driver."""

import contextvars
import dataclasses
import enum
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import torch

from .._base.options import Options, Settings, Transform, deferred_options, resolve
from .._eager.tracer import EagerTracer
from .._io.encoded import is_file
from .._lazy.session import Session
from .._registry.registry import members, rule_of
from .._trace.sample import sample_of
from .._trace.tracer import Observer

# The subclass of Compose whose own `forward` or `__call__` is running.
running_compose: contextvars.ContextVar[object] = contextvars.ContextVar("running_compose", default=None)


class Select(enum.Enum):
    """What the transforms get of each sample, if that is neither all of it nor the item at a key."""

    FIRST_ITEM = enum.auto()  # of a tuple or a list, as in ImageFolder; any other sample whole
    EACH_ITEM = enum.auto()  # as separate arguments


@dataclasses.dataclass(slots=True)
class Request:
    """Samples to take through a list of transforms.

    Attributes:
        returns: the result of the only sample, a list of results, or those collated.
        generator: the RNG to use in place of torch's global one.
        select: what the transforms get of each sample: all of it (None), the item at a key, or a `Select`.
        prefetches: the pixels are computed later. `run` then returns the pending batch, and a function
            that computes it on any thread. A sample that is None stays None, for a `collate_fn` to drop.
        faults: if given, samples with unreadable files are left out, and their errors put here by position.
        session: that of the lazy code which makes this call. The result's images are then lazy too.
        observer, tracer: for `explain` and `preview`.
        keeps_strides: the result goes on to other transforms, so it gets torchvision's strides.
    """

    transforms: Sequence[Transform]
    settings: Settings
    samples: Any
    returns: Literal["sample", "list", "batch"] = "sample"
    generator: torch.Generator | None = None
    select: Hashable | Select = None
    prefetches: bool = False
    faults: dict[int, Any] | None = None
    session: Session | None = None
    observer: Observer | None = None
    tracer: type[EagerTracer] = EagerTracer
    keeps_strides: bool = False


def key_for(sample: object, select: Hashable | Select) -> Hashable:
    """Returns the key of the item that the transforms get, or None if they get the whole sample."""
    if select is Select.FIRST_ITEM:
        return 0 if isinstance(sample, tuple | list) else None
    return None if select is Select.EACH_ITEM else select


def as_arguments(sample: object) -> object:
    """Returns a sample whose items the transforms get as separate arguments, for `unpack=True`."""
    if not isinstance(sample, Sequence) or is_file(sample) or not sample:
        kind = type(sample).__name__
        raise TypeError(f"unpack=True needs samples with items, such as (image, target), but one is a {kind}")
    return sample_of(tuple(sample))


def expand(transform: Any) -> tuple[Sequence[Transform], Settings]:
    """Returns the transforms that a call of `transform` runs, and the settings to run them with.

    That is a Compose's own list, unless a hook or a subclass's code would run too. Such a Compose is called
    like any other callable, and applies its `device` and `strict` itself.
    """
    if not isinstance(transform, Options):
        return [transform], settings_of(Options(), [transform])
    if running_compose.get() is transform or runs_only_its_list(transform):
        return transform.transforms, settings_of(transform, transform.transforms)
    return [transform], resolve(transform)._replace(device=None, strict=False)  # type: ignore[list-item]


def runs_only_its_list(compose: Any) -> bool:
    """Returns whether a Compose has no hook, and no method of a subclass, that a call would run."""
    return rule_of(compose) is not None or compose._is_unpatched()


def settings_of(holder: Options, transforms: Sequence[Transform]) -> Settings:
    """Returns the resolved options of a Compose or loader, plus `channels_last` if a nested Compose asks."""
    settings = resolve(holder)
    if settings.channels_last or not _has_channels_last(transforms):
        return settings
    if (deferred := deferred_options.get()) is not None:
        deferred["memory_format"] = torch.channels_last
        return settings
    return settings._replace(channels_last=True)


def _has_channels_last(transforms: Any) -> bool:
    """Returns whether a Compose at any depth of the list has `memory_format=torch.channels_last`."""
    for each in transforms:
        if "transforms" in getattr(each, "__dict__", ()) or type(each) is torch.nn.Sequential:
            is_asked = isinstance(each, Options) and each.memory_format is torch.channels_last
            if is_asked or _has_channels_last(members(each)):
                return True
    return False
