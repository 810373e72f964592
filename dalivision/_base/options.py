"""The options of a Compose: checked when it is made, and resolved at each call."""

import dis
import functools
import inspect
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from . import cuda, machine
from .forks import is_forked_child

Transform = Callable[..., Any]


class Options:
    """What `Compose` and `PipelineCHW` are made with. These attributes are all that their pickles hold."""

    transforms: Sequence[Transform]
    device: torch.device | None
    num_threads: int | None
    batch_size: int | None
    operators: str
    strict: bool
    # Earlier pickles lack these.
    lazy: bool = False
    channels_last: bool = False  # `torch.save` cannot pickle a memory format


class Settings(NamedTuple):
    """The options as they stand for one call, on the caller's thread."""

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
        """Whether torchvision may be given native transforms that it is faster at."""
        return self.device is None and not (self.builtin or self.strict or self.lazy)

    @property
    def threads_per_run(self) -> int:
        return min(self.threads, self.batch_size or self.threads)


DEFAULTS = {
    "device": None,
    "num_threads": None,
    "batch_size": None,
    "operators": "auto",
    "strict": False,
    "lazy": False,
    "channels_last": False,
}
# Far above any machine's cores, and far below where starting threads kills the process.
_MAX_THREADS = 1024


def set_options(
    holder: Options,
    device: object,
    num_threads: object,
    batch_size: object,
    operators: str,
    strict: object,
    lazy: object,
    memory_format: object,
) -> None:
    if memory_format is not torch.contiguous_format and memory_format is not torch.channels_last:
        raise ValueError(
            f"memory_format must be torch.contiguous_format or torch.channels_last, not {memory_format!r}"
        )
    if operators not in ("auto", "builtin"):
        raise ValueError(f"operators must be 'auto' or 'builtin', not {operators!r}")
    check_flag("strict", strict)
    check_flag("lazy", lazy)
    threads, batch_limit = parse_count("num_threads", num_threads), parse_count("batch_size", batch_size)
    if (threads or 0) > _MAX_THREADS:
        raise ValueError(f"num_threads must be at most {_MAX_THREADS}, not {num_threads}")
    values = (
        _parse_device(device),
        threads,
        batch_limit,
        operators,
        strict,
        lazy,
        memory_format is torch.channels_last,
    )
    vars(holder).update(zip(_attribute_names(type(holder)), values, strict=True))


def changed_options(holder: Options) -> dict[str, object]:
    pairs = zip(DEFAULTS.items(), _values(holder), strict=True)
    changed = {name: value for (name, default), value in pairs if value != default}
    if changed.pop("channels_last", False):
        changed["memory_format"] = torch.channels_last
    return changed


def resolve(holder: Options) -> Settings:
    device, threads, batch_size, operators, strict, lazy, channels_last = _values(holder)
    present = None if device is None else _present(torch.device(device))
    flags = (operators == "builtin", strict, lazy, channels_last)
    return Settings(present, threads or _default_threads(), batch_size, *flags)


def _default_threads() -> int:
    if (threads := torch.get_num_threads()) > 1:
        return min(threads, machine.cores())  # torch knows nothing of a container's quota
    return machine.cores_of_rank() if get_worker_info() is None else 1


def _values(holder: Options) -> Iterator[Any]:
    """A subclass that never calls our `__init__` has the defaults."""
    return map(vars(holder).get, _attribute_names(type(holder)), DEFAULTS.values())


def _find_attribute_names(cls: type) -> list[str]:
    """Where the options are kept. A subclass that was written for torchvision may have its own `device`."""
    bases = [base for base in cls.__mro__ if base.__module__.split(".")[0] not in ("dalivision", "torch")]
    members = [pair for base in bases for pair in vars(base).items()]
    functions = [inspect.unwrap(value) for _, value in members if inspect.isfunction(value)]
    code = [
        each for function in filter(inspect.isfunction, functions) for each in dis.get_instructions(function)
    ]
    taken = {name for name, _ in members} | {each.argval for each in code if each.opname == "STORE_ATTR"}
    return [f"_option_{name}" if name in taken else name for name in DEFAULTS]


_attribute_names: Callable[[type], list[str]] = functools.cache(_find_attribute_names)


def check_flag(name: str, flag: object) -> None:
    if not isinstance(flag, bool):
        raise TypeError(f"{name} must be True or False, not {flag!r}")


def parse_count(name: str, count: object) -> int | None:
    if count is None:
        return None
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"{name} must be a whole number or None, not {count!r}")
    if int(count) < 1:
        raise ValueError(f"{name} must be at least 1, not {count}")
    return int(count)


def _parse_device(device: object) -> torch.device | None:
    if device is None:
        return None
    problem = f"device must be 'cpu', 'cuda', 'cuda:N', 'gpu', such a torch.device, or None, not {device!r}"
    if not isinstance(device, str | torch.device):
        raise TypeError(problem)
    try:
        parsed = torch.device(str(device).replace("gpu", "cuda"))
    except RuntimeError:
        raise ValueError(problem) from None
    if parsed.type not in ("cpu", "cuda"):
        raise ValueError(problem)
    return parsed if parsed.type == "cuda" else torch.device("cpu")


def _present(device: torch.device) -> torch.device:
    """`device` with its index, if this process can use it."""
    if device.type == "cpu":
        return device
    if is_forked_child() and (get_worker_info() is not None or cuda.was_initialized_before_fork()):
        raise RuntimeError(
            f"device='{device}' cannot be used in a forked worker process. Give the transform to "
            "dalivision.DataLoader(dataset, transform=...), which runs it in the main process. "
            "If accelerate has prepared that loader, give it num_workers=0."
        )
    count = cuda.device_count()
    if (device.index or 0) >= count:
        raise RuntimeError(
            f"device='{device}' was asked for, but torch finds {count or 'no'} CUDA device(s) here"
        )
    return torch.device("cuda", cuda.current_device() if device.index is None else device.index)
