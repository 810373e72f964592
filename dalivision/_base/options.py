"""The options of a Compose: validated when they are set, and resolved to settings at each call."""

import contextvars
import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch.utils.data import get_worker_info

from . import cuda, machine
from .about import PublicModule
from .forks import is_forked_child

Transform = Callable[..., Any]
Operators = Literal["auto", "builtin"]
Decoder = Literal["exact", "nvjpeg"]
Device = str | torch.device | None
# Far above any machine's cores, and far below where starting threads kills the process.
_MAX_THREADS = 1024


class Settings(NamedTuple):
    """The options as they apply to one call, on the caller's thread."""

    device: torch.device | None
    threads: int
    batch_size: int | None
    builtin: bool
    strict: bool
    lazy: bool = False
    channels_last: bool = False
    decoder: str = "exact"

    @property
    def may_skip_runs(self) -> bool:
        """Whether translatable transforms may be left to torchvision where that is faster."""
        return self.device is None and not (self.builtin or self.strict or self.lazy)

    @property
    def threads_per_run(self) -> int:
        """The threads that one DALI run can keep busy."""
        return min(self.threads, self.batch_size or self.threads)


def check_flag(name: str, flag: object) -> bool:
    """Returns `flag`, or raises TypeError if it is no bool."""
    if not isinstance(flag, bool):
        raise TypeError(f"{name} must be True or False, not {flag!r}")
    return flag


def parse_count(name: str, count: object, most: float = float("inf")) -> int | None:
    """Returns `count` as a positive int, or None for None. Raises for anything else."""
    if count is None:
        return None
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"{name} must be a whole number or None, not {count!r}")
    if not 1 <= int(count) <= most:
        raise ValueError(
            f"{name} must be {'at least 1' if int(count) < 1 else f'at most {most}'}, not {count}"
        )
    return int(count)


def _check_choice(choices: Any, name: str, choice: object) -> object:
    if choice not in get_args(choices):
        raise ValueError(f"{name} must be {' or '.join(map(repr, get_args(choices)))}, not {choice!r}")
    return choice


def _is_channels_last(name: str, layout: object) -> bool:
    if layout is not torch.contiguous_format and layout is not torch.channels_last:
        raise ValueError(f"{name} must be torch.contiguous_format or torch.channels_last, not {layout!r}")
    return layout is torch.channels_last


def _parse_device(name: str, device: object) -> torch.device | None:
    if device is None:
        return None
    problem = f"{name} must be 'cpu', 'cuda', 'cuda:N', 'gpu', such a torch.device, or None, not {device!r}"
    if not isinstance(device, str | torch.device):
        raise TypeError(problem)
    try:
        parsed = torch.device(str(device).replace("gpu", "cuda"))
    except RuntimeError:
        raise ValueError(problem) from None
    if parsed.type not in ("cpu", "cuda"):
        raise ValueError(problem)
    return parsed if parsed.type == "cuda" else torch.device("cpu")


class _Option(NamedTuple):
    attribute: str  # under which pickles hold it. `torch.save` cannot pickle a memory format
    default: object
    parse: Callable[[str, Any], object]


# In the order of `Settings`.
_OPTIONS = {
    "device": _Option("device", None, _parse_device),
    "num_threads": _Option("num_threads", None, functools.partial(parse_count, most=_MAX_THREADS)),
    "batch_size": _Option("batch_size", None, parse_count),
    "operators": _Option("operators", "auto", functools.partial(_check_choice, Operators)),
    "strict": _Option("strict", False, check_flag),
    "lazy": _Option("lazy", False, check_flag),
    "memory_format": _Option("channels_last", False, _is_channels_last),
    "decoder": _Option("decoder", "exact", functools.partial(_check_choice, Decoder)),
}
_ATTRIBUTES, _DEFAULTS, _ = zip(*_OPTIONS.values(), strict=True)
_ASIDE = "_option_"  # the prefix of an option whose name a subclass uses for an attribute of its own
_constructing: contextvars.ContextVar[object] = contextvars.ContextVar("constructing", default=None)
# While it holds a dict, `resolve` moves the options that a loader's main process applies into that.
deferred_options: contextvars.ContextVar[dict[str, Any] | None] = contextvars.ContextVar(
    "deferred", default=None
)


class Options:
    """Holds a list of transforms and the options to run it with, as plain attributes.

    A subclass that was written for torchvision may have a `device` or a `strict` of its own. A name that it
    defines, or assigns in its `__init__`, is its own. Assigning to any other sets the option.
    """

    transforms: Sequence[Transform]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if (init := cls.__init__).__module__.partition(".")[0] != "dalivision" and inspect.isfunction(init):
            cls.__init__ = marking(_constructing, init)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _OPTIONS and name not in _ATTRIBUTES:
            return super().__setattr__(name, value)
        if _constructing.get() is self or _is_own(self, name):
            _set_aside(self, name)
            return super().__setattr__(name, value)
        set_options(self, {name: value}) if name in _OPTIONS else super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in _OPTIONS:  # `memory_format`, or one that an older pickle lacks
            return options_of(self)[name]
        return getattr(super(), "__getattr__", self.__getattribute__)(name)


def marking(current: contextvars.ContextVar[Any], method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a method so that `current` holds `self` while it runs."""

    @functools.wraps(method)
    def wrapper(self: object, /, *arguments: Any, **keywords: Any) -> Any:
        previous = current.get()
        try:
            current.set(self)
            return method(self, *arguments, **keywords)
        finally:
            current.set(previous)

    return wrapper


def _is_own(holder: Options, name: str) -> bool:
    """Returns whether a subclass uses this option's name for something else."""
    cls = type(holder)
    return (
        _ASIDE + name in vars(holder)
        or hasattr(cls, name)
        or name in getattr(cls, "__dataclass_fields__", ())
    )


def _set_aside(holder: Options, name: str) -> None:
    """Moves an option to its prefixed attribute, which frees its name for a subclass's use."""
    attributes = vars(holder)
    if _ASIDE + name not in attributes:
        default = dict(zip(_ATTRIBUTES, _DEFAULTS, strict=True)).get(name)
        attributes[_ASIDE + name] = attributes.pop(name, default)


def set_options(holder: Options, values: dict[str, Any]) -> None:
    """Validates and stores each entry of `values` that names an option."""
    for name, (attribute, _, parse) in _OPTIONS.items():
        if name in values:
            vars(holder)[_ASIDE * _is_own(holder, attribute) + attribute] = parse(name, values[name])


def _stored(holder: Options) -> list[Any]:
    """Returns each option's stored value, in the order of `Settings`."""
    attributes = vars(holder)
    values = map(attributes.get, _ATTRIBUTES, _DEFAULTS)
    if type(type(holder).__module__) is PublicModule:  # no user's subclass
        return list(values)
    return [attributes.get(_ASIDE + name, value) for name, value in zip(_ATTRIBUTES, values, strict=True)]


def options_of(holder: Options) -> dict[str, Any]:
    """Returns all options, as the constructor takes them."""
    options = dict(zip(_OPTIONS, _stored(holder), strict=True))
    options["memory_format"] = torch.channels_last if options["memory_format"] else torch.contiguous_format
    return options


def changed_options(holder: Options) -> dict[str, Any]:
    """Returns the options that differ from their defaults."""
    triples = zip(options_of(holder).items(), _stored(holder), _DEFAULTS, strict=True)
    return {name: value for (name, value), stored, default in triples if stored != default}


def resolve(holder: Options) -> Settings:
    """Returns the settings for a call on this thread. Raises if the device cannot be used here."""
    device, threads, batch_size, operators, strict, lazy, channels_last, decoder = _stored(holder)
    device = None if device is None else torch.device(device)
    if (deferred := deferred_options.get()) is not None:
        if device is not None and device.type == "cuda":
            deferred["device"], device = device, None
        if channels_last:
            deferred["memory_format"], channels_last = torch.channels_last, False
        if decoder != "exact":
            deferred["decoder"] = decoder
    device, threads = device and _usable(device), threads or _default_threads()
    return Settings(device, threads, batch_size, operators == "builtin", strict, lazy, channels_last, decoder)


def _default_threads() -> int:
    """Returns the thread count that `num_threads=None` stands for."""
    if (threads := torch.get_num_threads()) > 1:
        return min(threads, machine.cores())  # torch knows nothing of a container's quota
    return machine.cores_of_rank() if get_worker_info() is None else 1


def _usable(device: torch.device) -> torch.device:
    """Returns `device` with its index, or raises if this process cannot use it."""
    if device.type == "cpu":
        return device
    if is_forked_child() and (get_worker_info() is not None or cuda.was_initialized_before_fork()):
        raise RuntimeError(
            f"device='{device}' cannot be used in a forked worker process. Load the dataset with "
            "dalivision.DataLoader(dataset, lazy=True), which computes pixels in the main process. "
            "If accelerate has prepared that loader, give it num_workers=0."
        )
    count = cuda.device_count()
    if (device.index or 0) >= count:
        raise RuntimeError(
            f"device='{device}' was asked for, but torch finds {count or 'no'} CUDA device(s) here"
        )
    return torch.device("cuda", cuda.current_device() if device.index is None else device.index)
