"""All the draws of a batch, made by one compiled loop. They leave the generator as a Python loop would."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._base.errors import NotStaged
from .._ir.columns import Column, Scope, Table, is_known
from .._jit.compiler import as_function
from . import compiled_draws as native
from . import samplers
from .draws import Draws
from .samplers import Sampler

_MOST_ARGUMENTS = 16
_UNKNOWN = "this build of torch draws in a way that dalivision does not know"


class Rounding(NamedTuple):
    """How `uniform_` makes a float from a word, which differs between builds of torch."""

    rounds_once: bool  # the multiplication and the addition are fused
    wraps: bool  # a value that rounds to the upper bound becomes the lower


class DrawProgram:
    """The draws that a trace asks for, each under the conditions of the branches around it."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._code, self._most_words = scope, list[int](), 0
        self._inputs: list[float] = []  # each register's value before the draws
        self._results: dict[Column, tuple[int, type]] = {}  # the register and the kind of each
        self._log_ranges: set[tuple[float, float]] = set()

    def add(self, sampler: Sampler, arguments: Sequence[float]) -> tuple[Column, ...]:
        tests = [word for condition in self._scope.conditions for word in self._test(condition)]
        registers = [self._register(argument) for argument in arguments]
        results = tuple(Column(self._scope, is_drawn=True) for _ in sampler.kinds)
        header = (
            native.sampler(sampler.function),
            len(tests) // 2,
            len(registers),
            len(self._inputs),
        )
        self._code += (*header, *tests, *registers)
        for result, kind in zip(results, sampler.kinds, strict=True):
            self._results[result] = (self._register(0), kind)
        self._most_words += sampler.most_words
        if sampler.is_window:
            _, _, *bounds, log_low, log_high = arguments
            if not (min(bounds) >= 0 and -80 < log_low <= log_high < 80):
                raise NotStaged("its scale or its ratio is out of order, or out of range")
            self._log_ranges.add((log_low, log_high))
        return results

    def choose(self, weights: Sequence[float]) -> Column:
        """The index that `torch.multinomial` draws."""
        if not _multinomial_is_a_race():
            raise NotStaged(_UNKNOWN)
        return self.race(weights)

    def race(self, weights: Sequence[float]) -> Column:
        leader: Sequence[Any] = (-1.0, 0)
        for index, weight in enumerate(weights):
            leader = self.add(samplers.race, (weight, index, *leader))
        return leader[1]

    def _test(self, condition: Column) -> tuple[int, int]:
        """A register, and the value that it has where the condition holds."""
        if condition.function is operator.eq:
            subject, expected = condition.arguments
            if type(subject) is Column and type(expected) is int:
                return self._register(subject), expected
        return self._register(condition), 1

    def _register(self, value: float) -> int:
        if is_known(value) and not isinstance(value, int | float):
            raise NotStaged("one of its arguments is not a plain number")
        if type(value) is Column and value in self._results:
            return self._results[value][0]
        if type(value) is Column and value.is_drawn:
            raise NotStaged("its draws depend on a size that an earlier draw decides")
        self._inputs.append(value)
        return len(self._inputs) - 1

    def run(self, table: Table, generator: torch.Generator) -> np.ndarray:
        """Puts the draws in the table, and returns the words that they took. The generator does not move."""
        if not self._code:
            return np.empty(0, np.uint32)
        if (rounding := _rounding()) is None:
            raise NotStaged(_UNKNOWN)
        return self.run_as(table, generator, rounding)

    def run_as(self, table: Table, generator: torch.Generator, rounding: Rounding) -> np.ndarray:
        start, count = generator.get_state(), self._most_words * table.count
        words = _words(start, count)
        values = [_exponentials(start, count, *bounds) for bounds in self._log_ranges]
        rows = [(*bounds, each.data_ptr()) for bounds, each in zip(self._log_ranges, values, strict=True)]
        exponentials, arguments = np.array(rows, native.EXPONENTIALS), np.empty(_MOST_ARGUMENTS)
        fields = (
            words.ctypes.data,
            count,
            0,
            False,
            *rounding,
            exponentials.ctypes.data,
            len(rows),
            arguments.ctypes.data,
        )
        state, registers = np.array(fields, native.STATE), table.matrix(self._inputs, np.float64)
        code, sizes = np.array(self._code).tobytes(), np.array([len(self._code), *registers.shape]).tobytes()
        if not as_function(native.draw_loop)(state.ctypes.data, code, registers.ctypes.data, sizes):
            raise NotStaged("a draw has bounds that torch may refuse")
        for column, (register, kind) in self._results.items():
            table.known[column] = registers[:, register].astype(kind)
        return words[: state["used"]]


def consume(generator: torch.Generator, words: np.ndarray) -> bool:
    """Advances the generator past these words, unless another thread has taken some of them first.

    torch holds the generator's lock for the one call, so the words that come out are this thread's alone.
    """
    taken = torch.empty(len(words), dtype=torch.int32).random_(generator=generator)
    return np.array_equal(taken.numpy(), words & 0x7FFFFFFF)


def _copy(state: torch.Tensor) -> torch.Generator:
    return torch.Generator().set_state(state)


def _words(state: torch.Tensor, count: int) -> np.ndarray:
    """The next words. A full-range int64 is two of them, the first in its high half."""
    pairs = torch.empty((count + 1) // 2, dtype=torch.int64).random_(-(2**63), None, generator=_copy(state))
    whole = pairs.numpy().view(np.uint64)
    return (whole << np.uint64(32) | whole >> np.uint64(32)).view(np.uint32)


def _exponentials(state: torch.Tensor, count: int, low: float, high: float) -> torch.Tensor:
    return torch.empty(count).uniform_(low, high, generator=_copy(state)).exp_()


@functools.cache
def _rounding() -> Rounding | None:
    """That of this build of torch, or None if it draws in no way that we know.

    The probe covers all that the loop assumes about the generator.
    """
    scope, count = Scope(), 64
    coarse = (2.0**23, 2.0**23 + 2)  # a quarter of the draws between these round to the upper bound
    program, wanted = (
        DrawProgram(scope),
        (
            (samplers.uniform, (0.3, 1.7)),
            (samplers.uniform, coarse),
            (samplers.below, (1000,)),
            (samplers.order, (4,)),
        ),
    )
    columns = [column for sampler, arguments in wanted for column in program.add(sampler, arguments)]
    draws = Draws(torch.Generator().manual_seed(0))
    expected = [[x for sampler, args in wanted for x in sampler.function(draws, *args)] for _ in range(count)]
    draws, start = Draws(torch.Generator().manual_seed(0)), torch.Generator().manual_seed(0).get_state()
    if [draws.log_uniform(-1, 1) for _ in range(count)] != _exponentials(start, count, -1, 1).tolist():
        return None
    for candidate in map(Rounding._make, itertools.product((True, False), repeat=2)):
        table, generator = Table(count, {}), _copy(start)
        words = program.run_as(table, generator, candidate)
        if table.matrix(columns, np.float64).tolist() == expected and consume(generator, words):
            return candidate
    return None


@functools.cache
def _multinomial_is_a_race() -> bool:
    """Some builds of torch leave its exponential draws to MKL, which has a generator of its own."""
    weights, program, table = [0.2, 0.5, 0.3], DrawProgram(Scope()), Table(64, {})
    ours, theirs = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    winner = program.race(weights)
    consume(ours, program.run(table, ours))
    expected = [
        int(torch.multinomial(torch.tensor(weights), 1, generator=theirs)) for _ in range(table.count)
    ]
    return table[winner].tolist() == expected and torch.equal(ours.get_state(), theirs.get_state())
