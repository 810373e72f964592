"""All the draws of a batch, made by one compiled loop. They leave the generator as a Python loop would."""

import functools
import itertools
import math
import threading
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._base.errors import Declined, NotPlannable
from .._base.forks import no_fork
from .._ir.columns import Column, Scope, Table
from .._ir.tape import OPERATION, Opcode, Tape
from .._jit.compiler import as_function
from . import samplers
from .compiled import draws as compiled
from .compiled import tapes
from .rng import Rng
from .samplers import Sampler

_MOST_TRIES, _WORDS = 3, OPERATION.itemsize // 8
_UNKNOWN = "this build of torch draws in a way that dalivision does not know"


class Rounding(NamedTuple):
    """How `uniform_` makes a float from a word, which differs between builds of torch."""

    rounds_once: bool  # the multiplication and the addition are fused
    wraps: bool  # a value that rounds to the upper bound becomes the lower


class Drawn(NamedTuple):
    """A tape's results, the count of the words that they took, and the last of those."""

    table: Table
    used: int
    last: int


def add_draw(scope: Scope, sampler: Sampler, arguments: Sequence[float]) -> tuple[Column, ...]:
    if not all(isinstance(each, int | float | Column) for each in arguments):
        raise NotPlannable("one of its arguments is not a plain number")
    if sampler.is_window:
        _, _, *bounds, log_low, log_high = arguments
        if not (min(bounds) >= 0 and -80 < log_low <= log_high < 80):
            raise NotPlannable("its scale or its ratio is out of order, or out of range")
    scope.tape.draws = True
    return scope.call(Opcode.DRAW, arguments, sampler.kinds, compiled.sampler(sampler.function))


def add_choice(scope: Scope, weights: Sequence[float]) -> Column:
    """The index that `torch.multinomial` draws."""
    if not _multinomial_uses_exponential_sampling():
        raise NotPlannable(_UNKNOWN)
    return _add_race(scope, weights)


def _add_race(scope: Scope, weights: Sequence[float]) -> Column:
    leader: Sequence[Any] = (-1.0, 0)
    for index, weight in enumerate(weights):
        leader = add_draw(scope, samplers.race, (weight, index, *leader))
    return leader[1]


def run(tape: Tape, count: int, given: array, generator: torch.Generator) -> Table:
    """Advances the generator, unless it raises `NotPlannable`. `given` has each sample's given columns."""
    rounding = _rounding() if tape.draws else Rounding(False, False)
    if rounding is None:
        raise NotPlannable(_UNKNOWN)
    for _ in range(_MOST_TRIES):
        drawn = _run_on_a_copy(tape, count, given, generator, rounding)
        if consume(generator, drawn):
            return drawn.table
    raise NotPlannable("other threads keep drawing from the same generator")


def consume(generator: torch.Generator, drawn: Drawn) -> bool:
    """Advances the generator past the words that were drawn, unless another thread has taken some first.

    torch holds the generator's lock for the one call, so the words that come out are this thread's alone.
    """
    if not drawn.used:
        return True
    tensor, words = _room_for(drawn.used, threading.get_ident())
    tensor.random_(generator=generator)
    return words[-1] == drawn.last & 0x7FFFFFFF


@functools.lru_cache(64)
def _room_for(count: int, thread: int) -> tuple[torch.Tensor, memoryview]:
    """Making a tensor, and reading it with `item`, take longer than the draws of one sample."""
    words = np.empty(count, np.int32)
    with torch.inference_mode(False):
        return torch.from_numpy(words), words.data


def _run_on_a_copy(
    tape: Tape, count: int, given: array, generator: torch.Generator, rounding: Rounding
) -> Drawn:
    table, exponentials = Table(np.empty((count, len(tape.start)))), array("d", [math.nan])
    layout = (tape.code.buffer_info()[0], len(tape), *tape.start.buffer_info(), given.buffer_info()[0])
    while True:
        twister = generator.get_state()
        known = (exponentials.buffer_info()[0], len(exponentials) // 2)
        state = array("q", (0, 0, False, False, twister.data_ptr(), *rounding, *known))
        place = array("q", (0, 0, *layout, len(given) // count, table.address, count))
        addresses = place.buffer_info()[0], state.buffer_info()[0]
        while (outcome := as_function(tapes.tape_runner)(*addresses, 0, 0)) == tapes.STOPPED:
            sample, next_operation = place[:2]
            _carry_out(tape, next_operation - 1, table.registers[sample])
        used, last, is_refused = state[:3]
        if outcome == tapes.FINISHED:
            return Drawn(table, used, last)
        if is_refused or outcome != tapes.HALTED:
            raise NotPlannable("a draw has bounds that torch may refuse")
        exponentials.extend((exponentials[0], torch.tensor([exponentials[0]]).exp().item()))


def _carry_out(tape: Tape, index: int, row: np.ndarray) -> None:
    """The operations that only Python can."""
    if index in tape.reasons:
        raise NotPlannable(tape.reasons[index])
    _, target, _, first, count = tape.code[index * _WORDS : (index + 1) * _WORDS]
    try:
        row[target : target + count] = tape.calls[index](*row[first:target].tolist())
    except Declined as refusal:
        raise NotPlannable(str(refusal)) from None


def draw_alone(sampler: Sampler, arguments: Sequence[float], generator: torch.Generator) -> list[int]:
    """One draw of whole numbers, by a sampler that is too slow as plain Python."""
    scope = Scope()
    results = add_draw(scope, sampler, arguments)
    with no_fork():
        return run(scope.tape, 1, array("q"), generator).rows(results)[0]


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)


@functools.cache
def _rounding() -> Rounding | None:
    """That of this build of torch, or None if it draws in no way that we know.

    The probe covers all that the loop assumes about the generator.
    """
    coarse = (2.0**23, 2.0**23 + 2)  # a quarter of the draws between these round to the upper bound
    wanted = (
        (samplers.uniform, (0.3, 1.7)),
        (samplers.uniform, coarse),
        (samplers.below, (1000,)),
        (samplers.order, (4,)),
    )
    scope, count, draws = Scope(), 128, Rng(_seeded())  # more words than the generator makes at a time
    columns = [column for sampler, arguments in wanted for column in add_draw(scope, sampler, arguments)]
    expected = [[x for sampler, args in wanted for x in sampler.function(draws, *args)] for _ in range(count)]
    powers = torch.linspace(-3, 3, count)
    if _seeded().get_state().nbytes < compiled.TWISTER.itemsize:
        return None
    if not torch.allclose(powers.exp().double(), powers.double().exp(), rtol=compiled.EXP_ERROR / 2, atol=0):
        return None
    for candidate in map(Rounding._make, itertools.product((True, False), repeat=2)):
        drawn = _run_on_a_copy(scope.tape, count, array("q"), _seeded(), candidate)
        if drawn.table.matrix(columns, np.float64).tolist() == expected and consume(_seeded(), drawn):
            return candidate
    return None


@functools.cache
def _multinomial_uses_exponential_sampling() -> bool:
    """Some builds of torch leave its exponential draws to MKL, which has a generator of its own."""
    weights, scope, count, ours, theirs = [0.2, 0.5, 0.3], Scope(), 64, _seeded(), _seeded()
    winner = _add_race(scope, weights)
    table = run(scope.tape, count, array("q"), ours)
    expected = [[int(torch.multinomial(torch.tensor(weights), 1, generator=theirs))] for _ in range(count)]
    return table.rows([winner]) == expected and torch.equal(ours.get_state(), theirs.get_state())
