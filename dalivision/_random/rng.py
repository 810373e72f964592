"""Scalar random draws from torch's global RNG, or from a generator that the caller passed."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.forks import no_fork


class _ThreadState(threading.local):
    """Each thread's active generator, and its one-element tensors to draw into, with memoryviews of them.

    Allocating a tensor for a draw and reading it with `item` take twice as long as the draw itself.
    """

    def __init__(self) -> None:
        floats, integers = np.zeros(1, np.float32), np.zeros(1, np.int64)
        with torch.inference_mode(False):
            self.float_buffer = torch.from_numpy(floats), floats.data
            self.int_buffer = torch.from_numpy(integers), integers.data
        self.generator: torch.Generator | None = None  # the `generator=` of the enclosing call


_thread = _ThreadState()
_swap_lock = threading.RLock()


def has_usual_defaults() -> bool:
    """Returns whether `torch.rand` would give a plain float32 CPU tensor, as it does by default."""
    return torch.get_default_dtype() is torch.float32 and not (
        torch._C._is_torch_function_mode_enabled() or torch._C._are_functorch_transforms_active()
    )


class Rng:
    """Makes scalar draws that advance the generator exactly as torchvision's own draws do.

    Samplers use it when they run as plain Python. Without a `generator`, it uses that of the enclosing
    call on this thread, or else torch's global one.
    """

    def __init__(self, generator: torch.Generator | None = None) -> None:
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator or None, not {type(generator).__name__}")
        if generator is not None and generator.device.type != "cpu":
            raise ValueError("generator must be on the CPU, where torchvision draws, even for a GPU's images")
        self.generator = generator or _thread.generator

    def is_below(self, chance: float) -> bool:
        """Returns `torch.rand(1) < chance`."""
        buffer, value = self._draw_uniform(0.0, 1.0)
        # Near a tie, torch compares in the draw's precision.
        return value < chance if abs(value - chance) > 1e-6 else bool(buffer < chance)

    def is_at_most(self, chance: float) -> bool:
        """Returns `torch.rand(1) <= chance`."""
        buffer, value = self._draw_uniform(0.0, 1.0)
        return value < chance if abs(value - chance) > 1e-6 else bool(buffer <= chance)

    def uniform(self, low: float, high: float) -> float:
        """Returns a float32 draw from the uniform distribution on [low, high)."""
        return self._draw_uniform(low, high)[1]

    def log_uniform(self, low: float, high: float) -> float:
        """Returns `exp(uniform(low, high))`, computed in float32."""
        buffer, values = _float_buffer()
        with no_fork():
            buffer.uniform_(low, high, generator=self.generator).exp_()
        return float(values[0])

    def rounded(self, length: float) -> int:
        """Rounds a length that derives from the latest `log_uniform`, as a multiple, root or inverse.

        It draws nothing. It is a method because the compiled version, whose `exp` may differ from torch's
        in the last bit, has to check for a near tie.
        """
        return round(length)

    def exponential(self) -> float:
        """Returns a float32 draw from the exponential distribution with rate 1."""
        buffer, values = _float_buffer()
        with no_fork():
            buffer.exponential_(generator=self.generator)
        return float(values[0])

    def below(self, bound: int) -> int:
        """Returns a random integer in [0, bound), as `torch.randint` does."""
        with no_fork():
            if not has_usual_defaults():
                return int(torch.randint(bound, (), generator=self.generator))
            buffer, values = _thread.int_buffer
            buffer.random_(bound, generator=self.generator)
        return values[0]

    def order(self, count: int) -> tuple[int, ...]:
        """Returns `torch.randperm(count)` for a count of up to 4, padded with `range(count, 4)`."""
        with no_fork():
            return (*torch.randperm(count, generator=self.generator).tolist(), *range(count, 4))

    def _draw_uniform(self, low: float, high: float) -> tuple[torch.Tensor, float]:
        """Returns one uniform draw, both as a tensor and as a Python float."""
        buffer, values = _float_buffer()
        with no_fork():
            buffer.uniform_(low, high, generator=self.generator)
        return buffer, float(values[0])

    def as_global(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which this thread's draws from torch's global RNG use this generator."""
        is_global = self.generator is None or self.generator is torch.default_generator
        return contextlib.nullcontext() if is_global else self._redirect_global_draws()

    @contextlib.contextmanager
    def _redirect_global_draws(self) -> Iterator[None]:
        outer, _thread.generator = _thread.generator, self.generator
        try:
            with _RedirectGeneratorMode():
                yield
        finally:
            _thread.generator = outer


def _float_buffer() -> tuple[torch.Tensor, Any]:
    """Returns a one-element tensor of the default dtype to draw into, and a view that reads it."""
    return _thread.float_buffer if has_usual_defaults() else (fresh := torch.empty(1), fresh)


class _RedirectGeneratorMode(TorchDispatchMode):
    """A dispatch mode that passes the thread's generator to operators that would use the global RNG."""

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Sequence[object] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs, generator = kwargs or {}, _thread.generator
        if generator is None or not _uses_global_generator(operator, args, kwargs):
            return operator(*args, **kwargs)
        if overload := _overload_with_generator(operator):
            return overload(*args, **{**kwargs, "generator": generator})
        # A few operators take no generator, so the global one has to stand in for it.
        with no_fork(), _swap_lock, torch.random.fork_rng(devices=()):
            torch.set_rng_state(generator.get_state())
            result = operator(*args, **kwargs)
            generator.set_state(torch.get_rng_state())
        return result


def _uses_global_generator(operator: Any, args: Sequence[object], kwargs: dict[str, Any]) -> bool:
    """Returns whether this call of an ATen operator draws from the CPU's global RNG."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    values = (*args, *kwargs.values())
    device = kwargs.get("device") or next((x.device for x in values if isinstance(x, torch.Tensor)), "cpu")
    return torch.device(device).type == "cpu" and not any(isinstance(x, torch.Generator) for x in values)


@functools.cache
def _overload_with_generator(operator: Any) -> Callable[..., object] | None:
    """Returns the operator's overload that has the same arguments plus `generator`, or None."""

    def arguments(overload: Any) -> dict[str, str]:
        return {argument.name: str(argument.type) for argument in overload._schema.arguments}

    wanted, family = arguments(operator), operator.overloadpacket
    wanted["generator"] = "Optional[Generator]"
    overloads = (getattr(family, name) for name in family.overloads())
    return next((overload for overload in overloads if arguments(overload) == wanted), None)
