"""Saves and restores RNG states, as plain values that `torch.load(weights_only=True)` accepts."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from . import cuda

States = dict[str, Any]  # of the global RNGs, under "torch", "python" and "numpy"
_RNG_TYPES = (
    torch.Generator,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
)


def is_rng(value: object) -> bool:
    """Returns whether `value` is an RNG of torch, Python or NumPy whose state can be saved."""
    return isinstance(value, _RNG_TYPES) and not isinstance(value, random.SystemRandom)


def get_state(rng: Any) -> Any:
    """Returns the state of an RNG, or of the module `random` or `np.random`."""
    if isinstance(rng, torch.Generator):
        return rng.get_state().numpy().tobytes()
    if hasattr(rng, "getstate"):
        return rng.getstate()
    state = (
        rng.get_state(legacy=False) if hasattr(rng, "get_state") else getattr(rng, "bit_generator", rng).state
    )
    return _with_lists(state)


def _with_lists(state: Any) -> Any:
    """Returns a NumPy RNG's state with lists in place of its arrays."""
    if isinstance(state, dict):
        return {name: _with_lists(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def set_state(rng: Any, state: Any) -> None:
    """Restores a state that `get_state` returned."""
    if isinstance(rng, torch.Generator):
        rng.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif hasattr(rng, "setstate"):
        rng.setstate(state)
    elif hasattr(rng, "set_state"):
        rng.set_state(state)
    else:
        getattr(rng, "bit_generator", rng).state = state


def has_seed_of(generator: torch.Generator, state: bytes) -> bool:
    """Returns whether `generator` has the same initial seed as the generator that `state` was saved from."""
    set_state(other := torch.Generator(), state)
    return generator.initial_seed() == other.initial_seed()


def global_states() -> States:
    """Returns the states of the global RNGs of torch (with CUDA's, if initialized), Python and NumPy."""
    torchs = [get_state(each) for each in (torch.default_generator, *cuda.generators_in_use())]
    return {"torch": torchs, "python": get_state(random), "numpy": get_state(np.random)}


def set_global_states(states: States) -> None:
    """Restores the states that `global_states` returned."""
    generators = torch.default_generator, *cuda.generators_in_use()
    for generator, state in zip(generators, states["torch"], strict=False):
        set_state(generator, state)
    set_state(random, states["python"])
    set_state(np.random, states["numpy"])


@contextlib.contextmanager
def states_kept(*others: torch.Generator | None) -> Iterator[None]:
    """Restores the global RNGs, and the generators in `others`, when the block ends."""
    states, own = global_states(), {each: each.get_state() for each in others if each is not None}
    try:
        yield
    finally:
        set_global_states(states)
        for generator, state in own.items():
            generator.set_state(state)
