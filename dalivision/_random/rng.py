"""Draws from torch's generator, one at a time: the global one, or one that the caller gave."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.forks import no_fork


class _PerThread(threading.local):
    """Making a tensor for a draw, and reading it with `item`, take twice as long as the draw itself.

    So each thread keeps a tensor of one value to draw into, and a view that reads it.
    """

    def __init__(self) -> None:
        real, whole = np.zeros(1, np.float32), np.zeros(1, np.int64)
        with torch.inference_mode(False):
            self.real = torch.from_numpy(real), real.data
            self.whole = torch.from_numpy(whole), whole.data
        self.generator: torch.Generator | None = None  # that of the call which this thread is inside


_thread = _PerThread()
_swap_lock = threading.RLock()


def has_usual_defaults() -> bool:
    """Whether `torch.rand` would give a plain float32 tensor on the CPU."""
    return torch.get_default_dtype() is torch.float32 and not (
        torch._C._is_torch_function_mode_enabled() or torch._C._are_functorch_transforms_active()
    )


class Rng:
    """What a sampler draws from when it runs as plain Python. Each method is one of torchvision's draws."""

    def __init__(self, generator: torch.Generator | None = None) -> None:
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator or None, not {type(generator).__name__}")
        if generator is not None and generator.device.type != "cpu":
            raise ValueError("generator must be on the CPU, where torchvision draws, even for a GPU's images")
        self.generator = generator or _thread.generator

    def is_below(self, chance: float) -> bool:
        cell, value = self._uniform(0.0, 1.0)
        # Near a tie, torch compares in the draw's precision.
        return value < chance if abs(value - chance) > 1e-6 else bool(cell < chance)

    def is_at_most(self, chance: float) -> bool:
        cell, value = self._uniform(0.0, 1.0)
        return value < chance if abs(value - chance) > 1e-6 else bool(cell <= chance)

    def uniform(self, low: float, high: float) -> float:
        return self._uniform(low, high)[1]

    def log_uniform(self, low: float, high: float) -> float:
        cell, values = _real_cell()
        with no_fork():
            cell.uniform_(low, high, generator=self.generator).exp_()
        return float(values[0])

    def rounded(self, length: float) -> int:
        """For a length that is proportional to the latest `log_uniform`, or to its root or its inverse."""
        return round(length)

    def exponential(self) -> float:
        cell, values = _real_cell()
        with no_fork():
            cell.exponential_(generator=self.generator)
        return float(values[0])

    def below(self, bound: int) -> int:
        with no_fork():
            if not has_usual_defaults():
                return int(torch.randint(bound, (), generator=self.generator))
            cell, values = _thread.whole
            cell.random_(bound, generator=self.generator)
        return values[0]

    def order(self, count: int) -> tuple[int, ...]:
        """A permutation of up to four indices, padded to four with the rest in order."""
        with no_fork():
            return (*torch.randperm(count, generator=self.generator).tolist(), *range(count, 4))

    def _uniform(self, low: float, high: float) -> tuple[torch.Tensor, float]:
        cell, values = _real_cell()
        with no_fork():
            cell.uniform_(low, high, generator=self.generator)
        return cell, float(values[0])

    def as_global(self) -> contextlib.AbstractContextManager[None]:
        """A context in which other code, on this thread alone, draws from this generator too."""
        is_global = self.generator is None or self.generator is torch.default_generator
        return contextlib.nullcontext() if is_global else self._installed()

    @contextlib.contextmanager
    def _installed(self) -> Iterator[None]:
        outer, _thread.generator = _thread.generator, self.generator
        try:
            with _UsingOwnGenerator():
                yield
        finally:
            _thread.generator = outer


def _real_cell() -> tuple[torch.Tensor, Any]:
    return _thread.real if has_usual_defaults() else (fresh := torch.empty(1), fresh)


class _UsingOwnGenerator(TorchDispatchMode):
    """Gives the thread's generator to each of torch's operators that would draw from the global one."""

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Sequence[object] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs, generator = kwargs or {}, _thread.generator
        if generator is None or not _draws_from_global(operator, args, kwargs):
            return operator(*args, **kwargs)
        if overload := _with_generator(operator):
            return overload(*args, **{**kwargs, "generator": generator})
        # A few operators take no generator, so the global one has to stand in for it.
        with no_fork(), _swap_lock, torch.random.fork_rng(devices=()):
            torch.set_rng_state(generator.get_state())
            result = operator(*args, **kwargs)
            generator.set_state(torch.get_rng_state())
        return result


def _draws_from_global(operator: Any, args: Sequence[object], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    values = (*args, *kwargs.values())
    device = kwargs.get("device") or next((x.device for x in values if isinstance(x, torch.Tensor)), "cpu")
    return torch.device(device).type == "cpu" and not any(isinstance(x, torch.Generator) for x in values)


@functools.cache
def _with_generator(operator: Any) -> Callable[..., object] | None:
    """The overload that takes the same arguments, and a generator."""

    def arguments(overload: Any) -> dict[str, str]:
        return {argument.name: str(argument.type) for argument in overload._schema.arguments}

    wanted, family = arguments(operator), operator.overloadpacket
    wanted["generator"] = "Optional[Generator]"
    overloads = (getattr(family, name) for name in family.overloads())
    return next((overload for overload in overloads if arguments(overload) == wanted), None)
