"""Makes all of a batch's random draws in one compiled loop, leaving the RNG as a Python loop would.

A tape is the recorded program of one sample's draws and arithmetic. It runs on a copy of the generator's
state, and the real generator is then advanced by as many 32-bit words as that took.
"""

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

_MAX_ATTEMPTS, _OPERATION_WORDS = 3, OPERATION.itemsize // 8
_UNKNOWN_RNG = "this build of torch draws in a way that dalivision does not know"


class UniformRounding(NamedTuple):
    """How `uniform_` turns a random word into a float, which differs between builds of torch."""

    rounds_once: bool  # the multiplication and the addition are fused
    wraps: bool  # a value that rounds to the upper bound becomes the lower


class TapeResult(NamedTuple):
    """A tape's values for each sample, how many random words it used, and the last of those words."""

    table: Table
    used: int
    last: int


def add_draw(scope: Scope, sampler: Sampler, arguments: Sequence[float]) -> tuple[Column, ...]:
    """Records a call of `sampler`, to be made later for each sample, and returns its symbolic results.

    Raises `NotPlannable` for arguments that the compiled sampler cannot take.
    """
    if not all(isinstance(each, int | float | Column) for each in arguments):
        raise NotPlannable("one of its arguments is not a plain number")
    if sampler.is_window:
        _, _, *bounds, log_low, log_high = arguments
        if not (min(bounds) >= 0 and -80 < log_low <= log_high < 80):
            raise NotPlannable("its scale or its ratio is out of order, or out of range")
    scope.tape.draws = True
    return scope.call(Opcode.DRAW, arguments, sampler.kinds, compiled.sampler(sampler.function))


def add_choice(scope: Scope, weights: Sequence[float]) -> Column:
    """Records a per-sample draw like `torch.multinomial(weights, 1)`, and returns the symbolic index."""
    if not _multinomial_uses_exponential_sampling():
        raise NotPlannable(_UNKNOWN_RNG)
    return _add_exponential_race(scope, weights)


def _add_exponential_race(scope: Scope, weights: Sequence[float]) -> Column:
    """Records `argmax(weights / exponential draws)` for each sample, and returns the symbolic index."""
    leader: Sequence[Any] = (-1.0, 0)
    for index, weight in enumerate(weights):
        leader = add_draw(scope, samplers.race, (weight, index, *leader))
    return leader[1]


def run(tape: Tape, count: int, given: array, generator: torch.Generator) -> Table:
    """Runs recorded draws for `count` samples, advances the generator, and returns each sample's values.

    `given` holds each sample's input columns, such as its size. Raises `NotPlannable` if the batch has to
    be traced in Python instead.
    """
    rounding = _rounding() if tape.draws else UniformRounding(False, False)
    if rounding is None:
        raise NotPlannable(_UNKNOWN_RNG)
    for _ in range(_MAX_ATTEMPTS):
        drawn = _run_on_a_copy(tape, count, given, generator, rounding)
        if consume(generator, drawn):
            return drawn.table
    raise NotPlannable("other threads keep drawing from the same generator")


def consume(generator: torch.Generator, drawn: TapeResult) -> bool:
    """Advances the generator past the words drawn from its copy. Returns False if they were not the same.

    They differ if another thread drew after the state was copied. torch holds the generator's lock for the
    one call, so no other thread gets any of these words.
    """
    if not drawn.used:
        return True
    tensor, words = _word_buffer(drawn.used, threading.get_ident())
    tensor.random_(generator=generator)
    return words[-1] == drawn.last & 0x7FFFFFFF


@functools.lru_cache(64)
def _word_buffer(count: int, thread: int) -> tuple[torch.Tensor, memoryview]:
    """Returns a thread's cached int32 tensor of `count` elements, and a memoryview of it.

    Allocating a tensor and reading it with `item` take longer than one sample's draws.
    """
    words = np.empty(count, np.int32)
    with torch.inference_mode(False):
        return torch.from_numpy(words), words.data


def _run_on_a_copy(
    tape: Tape, count: int, given: array, generator: torch.Generator, rounding: UniformRounding
) -> TapeResult:
    """Runs recorded draws for `count` samples on a copy of the RNG state, leaving the generator unchanged.

    It starts again whenever the compiled loop needs torch's exact `exp` of a value to settle a near tie.
    """
    table, exponentials = Table(np.empty((count, len(tape.start)))), array("d", [math.nan])
    layout = (tape.code.buffer_info()[0], len(tape), *tape.start.buffer_info(), given.buffer_info()[0])
    while True:
        rng_state = generator.get_state()
        known = (exponentials.buffer_info()[0], len(exponentials) // 2)
        state = array("q", (0, 0, False, False, rng_state.data_ptr(), *rounding, *known))
        place = array("q", (0, 0, *layout, len(given) // count, table.address, count))
        addresses = place.buffer_info()[0], state.buffer_info()[0]
        while (outcome := as_function(tapes.tape_runner)(*addresses, 0, 0)) == tapes.STOPPED:
            sample, next_operation = place[:2]
            _run_python_operation(tape, next_operation - 1, table.registers[sample])
        used, last, is_refused = state[:3]
        if outcome == tapes.FINISHED:
            return TapeResult(table, used, last)
        if is_refused or outcome != tapes.HALTED:
            raise NotPlannable("a draw has bounds that torch may refuse")
        exponentials.extend((exponentials[0], torch.tensor([exponentials[0]]).exp().item()))


def _run_python_operation(tape: Tape, index: int, row: np.ndarray) -> None:
    """Runs the recorded Python callback at `index` on a sample's `row`, or raises for a failed check."""
    if index in tape.reasons:
        raise NotPlannable(tape.reasons[index])
    _, target, _, first, count = tape.code[index * _OPERATION_WORDS : (index + 1) * _OPERATION_WORDS]
    try:
        row[target : target + count] = tape.calls[index](*row[first:target].tolist())
    except Declined as refusal:
        raise NotPlannable(str(refusal)) from None


def draw_alone(sampler: Sampler, arguments: Sequence[float], generator: torch.Generator) -> list[int]:
    """Runs one sampler once in compiled code, and returns its integers. For samplers too slow in Python."""
    scope = Scope()
    results = add_draw(scope, sampler, arguments)
    with no_fork():
        return run(scope.tape, 1, array("q"), generator).rows(results)[0]


def _fresh_rng() -> torch.Generator:
    """Returns a new generator with seed 0."""
    return torch.Generator().manual_seed(0)


@functools.cache
def _rounding() -> UniformRounding | None:
    """Returns how this build of torch rounds uniform draws, or None if the compiled loop cannot match it.

    It probes torch once, for all that the loop assumes about the generator.
    """
    coarse = (2.0**23, 2.0**23 + 2)  # a quarter of the draws between these round to the upper bound
    wanted = (
        (samplers.uniform, (0.3, 1.7)),
        (samplers.uniform, coarse),
        (samplers.below, (1000,)),
        (samplers.order, (4,)),
    )
    scope, draws = Scope(), Rng(_fresh_rng())
    count = 128  # it takes more words than the generator makes at a time
    columns = [column for sampler, arguments in wanted for column in add_draw(scope, sampler, arguments)]
    expected = [[x for sampler, args in wanted for x in sampler.function(draws, *args)] for _ in range(count)]
    powers = torch.linspace(-3, 3, count)
    if _fresh_rng().get_state().nbytes < compiled.TWISTER.itemsize:
        return None
    if not torch.allclose(powers.exp().double(), powers.double().exp(), rtol=compiled.EXP_ERROR / 2, atol=0):
        return None
    for candidate in map(UniformRounding._make, itertools.product((True, False), repeat=2)):
        drawn = _run_on_a_copy(scope.tape, count, array("q"), _fresh_rng(), candidate)
        if drawn.table.matrix(columns, np.float64).tolist() == expected and consume(_fresh_rng(), drawn):
            return candidate
    return None


@functools.cache
def _multinomial_uses_exponential_sampling() -> bool:
    """Returns whether `torch.multinomial` draws as `_add_exponential_race` does.

    Some builds of torch leave those draws to MKL, which has a generator of its own.
    """
    weights, scope, count = [0.2, 0.5, 0.3], Scope(), 64
    ours, theirs = _fresh_rng(), _fresh_rng()
    winner = _add_exponential_race(scope, weights)
    table = run(scope.tape, count, array("q"), ours)
    expected = [[int(torch.multinomial(torch.tensor(weights), 1, generator=theirs))] for _ in range(count)]
    return table.rows([winner]) == expected and torch.equal(ours.get_state(), theirs.get_state())
