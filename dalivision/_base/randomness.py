"""The states of the generators that a callable may draw from, as plain values that `torch.load` accepts."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from . import cuda

States = dict[str, Any]


def state_of(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def set_state(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def has_seed_of(generator: torch.Generator | None, state: bytes) -> bool:
    set_state(other := torch.Generator(), state)
    return generator is not None and generator.initial_seed() == other.initial_seed()


def global_states() -> States:
    """Those of torch, Python and NumPy."""
    numpy: Any = np.random.get_state(legacy=False)
    numpy["state"] = {name: np.asarray(value).tolist() for name, value in numpy["state"].items()}
    generators = (torch.default_generator, *cuda.generators_in_use())
    return {"torch": list(map(state_of, generators)), "python": random.getstate(), "numpy": numpy}


def set_global_states(states: States) -> None:
    for generator, state in zip(
        (torch.default_generator, *cuda.generators_in_use()), states["torch"], strict=False
    ):
        set_state(generator, state)
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])


@contextlib.contextmanager
def states_kept(*others: torch.Generator | None) -> Iterator[None]:
    """Puts the global generators, and these others, back as they were."""
    states, own = global_states(), {each: each.get_state() for each in others if each is not None}
    try:
        yield
    finally:
        set_global_states(states)
        for generator, state in own.items():
            generator.set_state(state)
