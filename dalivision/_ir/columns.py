"""Numbers that stand for one value in each sample of a batch.

When a batch is traced once, its image sizes and its draws are not known yet. Each is a `Column`, and
arithmetic on columns is noted on a tape. Running that for a batch gives a `Table` of their values.

The functions here take plain numbers and columns alike, so that an op is written once for both.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from .._base.errors import Declined, NotPlannable
from .._base.records import address_of
from .tape import Opcode, Tape

if TYPE_CHECKING:
    _AnyNumber = Any  # so that a column passes wherever an int, a float or a bool does
else:
    _AnyNumber = object
Number = TypeVar("Number", int, float, bool)
_MOST_RESULTS = 512  # that are kept of each mapped function


class Scope:
    """What the columns of one trace share: their tape, and the branch that is being traced."""

    def __init__(self) -> None:
        self.tape = Tape()
        self.active = True  # which samples are in that branch

    @contextlib.contextmanager
    def under(self, condition: "Column") -> Iterator[None]:
        """Returns a context in which tracing applies only to the samples that meet `condition`."""
        outer, self.active = self.active, both(self.active, condition)
        yield
        self.active = outer

    def given(self) -> "Column":
        """Returns a new symbolic int that each sample supplies. Call it before making any other column."""
        return Column(self, self.tape.register(), int)

    def register_of(self, value: float) -> int:
        """Returns the index of the register that holds a symbolic number or a constant."""
        return value.register if type(value) is Column else self.tape.constant(value)

    def call(
        self, op: Opcode, arguments: Sequence[float], kinds: Sequence[type], detail: int
    ) -> tuple["Column", ...]:
        """Records a draw or a callback, and returns its symbolic results, which are 0 outside this branch."""
        tape, active = self.tape, self.register_of(self.active)
        first = len(tape.start)
        for argument in arguments:
            if type(argument) is Column:
                tape.add(Opcode.COPY, tape.register(), argument.register)
            else:
                tape.register(argument)
        tape.add(op, len(tape.start), active, first, detail)
        return tuple(Column(self, tape.register(), kind) for kind in kinds)


def _lifted(plain: Callable[..., Any], op: Opcode, kind: type | None = None) -> Callable[..., Any]:
    """Extends `plain` to symbolic numbers. Without a `kind`, the result is a float if any argument is."""

    def function(*arguments: Any) -> Any:
        if Column not in map(type, arguments):
            return plain(*arguments)
        if not all(isinstance(each, Column | int | float | np.integer | np.bool_) for each in arguments):
            raise NotPlannable("one of its arguments is not a plain number")  # and would round in its own way
        if cases := _two_cases(arguments):
            return where(cases[0], plain(*cases[1]), plain(*cases[2]))
        return _computed(op, arguments, kind or _widest(arguments))

    return function


def _computed(op: Opcode, arguments: Sequence[Any], kind: type) -> "Column":
    """Records an operation on the tape, and returns its symbolic result."""
    scope = next(each.scope for each in arguments if type(each) is Column)
    return Column(scope, scope.tape.computed(op, *map(scope.register_of, arguments)), kind)


def _kind_of(value: object) -> type:
    return value.kind if type(value) is Column else float if isinstance(value, float | np.floating) else int


def _widest(values: Sequence[object]) -> type:
    return float if float in map(_kind_of, values) else int


def _both_ways(plain: Callable[..., Any], op: Opcode, kind: type | None = None) -> tuple[Any, Any]:
    """Returns an operator and its reflected form, both extended to symbolic numbers."""
    function = _lifted(plain, op, kind)
    return function, lambda self, other: function(other, self)


class Column(_AnyNumber):
    """A register of its scope's tape.

    Attributes:
        kind: int, float or bool.
        cases: a flag, and the plain numbers that the column has where that is true and false, if it is such.
    """

    __slots__ = ("cases", "kind", "register", "scope")

    def __init__(self, scope: Scope, register: int, kind: type) -> None:
        self.scope, self.register, self.kind = scope, register, kind
        self.cases: tuple[Any, Any, Any] | None = None

    def _needs_a_value(self, *others: object) -> NoReturn:
        raise NotPlannable("what it does depends on a drawn value, or on the image's size")

    __bool__ = __int__ = __float__ = __index__ = __round__ = __trunc__ = __floor__ = __ceil__ = _needs_a_value
    __abs__ = __invert__ = __pow__ = __rpow__ = __rfloordiv__ = __rmod__ = __xor__ = __rxor__ = _needs_a_value
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _needs_a_value

    __hash__ = object.__hash__
    __add__, __radd__ = _both_ways(operator.add, Opcode.ADD)
    __sub__, __rsub__ = _both_ways(operator.sub, Opcode.SUBTRACT)
    __mul__, __rmul__ = _both_ways(operator.mul, Opcode.MULTIPLY)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv, Opcode.DIVIDE, float)
    __floordiv__, __mod__ = (
        _lifted(operator.floordiv, Opcode.FLOOR_DIVIDE),
        _lifted(operator.mod, Opcode.MODULO),
    )
    __and__, __rand__ = _both_ways(operator.and_, Opcode.AND, bool)
    __or__, __ror__ = _both_ways(operator.or_, Opcode.OR, bool)
    __eq__, __ne__ = _lifted(operator.eq, Opcode.EQUAL, bool), _lifted(operator.ne, Opcode.UNEQUAL, bool)
    __lt__, __gt__ = _both_ways(operator.lt, Opcode.LESS, bool)
    __le__, __ge__ = _both_ways(operator.le, Opcode.AT_MOST, bool)

    def __neg__(self) -> "Column":
        return self * -1


class Table:
    """The values of the columns in one batch: a row of `registers` for each sample."""

    __slots__ = ("address", "count", "registers")

    def __init__(self, registers: np.ndarray) -> None:
        self.registers, self.count, self.address = registers, len(registers), address_of(registers)

    def of_samples(self, indices: slice | Sequence[int]) -> "Table":
        return Table(self.registers[indices])

    def matrix(self, values: Sequence[float], dtype: type) -> np.ndarray:
        """Evaluates symbolic or plain numbers, and returns an array with a row for each sample."""
        rows: np.ndarray = np.empty((self.count, len(values)), dtype)
        for index, value in enumerate(values):
            rows[:, index] = self.registers[:, value.register] if type(value) is Column else value
        return rows

    def rows(self, values: Sequence[int]) -> list[Any]:
        """Evaluates symbolic or plain ints, and returns a row of them for each sample."""
        if Column not in map(type, values):
            return [values] * self.count
        if self.count == 1:
            return [list(map(self.first, values))]
        return self.matrix(values, np.int64).tolist()

    def first(self, value: int) -> int:
        """Returns the value of a symbolic or plain int for the first sample."""
        return int(self.registers.item(value.register)) if type(value) is Column else value

    def is_uniform(self, *values: int) -> bool:
        """Returns whether each of these ints has the same value in all samples."""
        return Column not in map(type, values) or bool(((rows := self.matrix(values, int)) == rows[0]).all())


ONE_SAMPLE = Table(np.empty((1, 1)))  # for a picture that was traced on its own, and so has no columns


def _two_cases(arguments: Sequence[Any]) -> tuple[bool, list[Any], list[Any]] | None:
    """A flag and the arguments for its two values, if that flag alone decides all of their columns.

    A policy's magnitude with a drawn sign is such a column. What follows from it is worked out just once.
    """
    choices = [each.cases for each in arguments if not is_known(each)]
    if not all(each and each[0] is choices[0][0] for each in choices):
        return None
    if_true, if_false = (
        [each if is_known(each) else each.cases[side] for each in arguments] for side in (1, 2)
    )
    return choices[0][0], if_true, if_false


maximum: Callable[[Number, Number], Number] = _lifted(max, Opcode.MAXIMUM)
minimum: Callable[[Number, Number], Number] = _lifted(min, Opcode.MINIMUM)
rounded: Callable[[float], int] = _lifted(round, Opcode.ROUND, int)
truncated: Callable[[float], int] = _lifted(int, Opcode.TRUNCATE, int)
as_float32: Callable[[float], float] = _lifted(lambda value: float(np.float32(value)), Opcode.FLOAT32, float)
_NUMBERS = (int, float, Column, np.integer, np.floating)


def is_known(value: object) -> bool:
    """Returns whether a value is concrete, rather than symbolic."""
    return type(value) is not Column


def is_int(value: object) -> bool:
    """Whether it is a plain int. A column is made by us, and so always of the type that is due."""
    return type(value) is int or type(value) is Column


def is_number(value: object) -> bool:
    return isinstance(value, _NUMBERS)


def negated(flag: bool) -> bool:
    return flag == 0 if type(flag) is Column else not flag


def both(first: bool, second: bool) -> bool:
    """`first & second`, which is known if either is known to be false."""
    if is_known(first):
        return second if first else False
    return first & second if not is_known(second) else first if second else False


def where(flag: bool, chosen: Number, otherwise: Number) -> Number:
    """Returns `chosen if flag else otherwise`, for symbolic or plain values."""
    if type(flag) is not Column:
        return chosen if flag else otherwise
    are_known = is_known(chosen) and is_known(otherwise)
    if chosen is otherwise or (are_known and chosen == otherwise):
        return chosen
    column = _computed(Opcode.WHERE, (flag, chosen, otherwise), _widest((chosen, otherwise)))
    column.cases = (flag, chosen, otherwise) if are_known else None
    return column


def require(condition: object, reason: str) -> None:
    """Raises `Declined` unless the condition holds. A symbolic one is checked when the batch is drawn."""
    if condition is True:
        return
    if type(condition) is Column:
        scope = condition.scope
        fails = scope.register_of(both(scope.active, negated(condition)))
        scope.tape.reasons[len(scope.tape)] = reason
        scope.tape.add(Opcode.FAIL, 0, fails)
    elif not condition:
        raise Declined(reason)


def mapped(function: Callable[..., Sequence[Any]], kinds: Sequence[type], *arguments: float) -> Sequence[Any]:
    """`function(*arguments)`, which returns numbers of these kinds, where it takes no columns.

    For a batch it is called for each sample in this branch, unless it has lately had the same arguments.
    """
    columns: list[Any] = [each for each in arguments if type(each) is Column]
    if not columns:
        return function(*arguments)
    if cases := _two_cases(arguments):
        return [where(cases[0], *pair) for pair in zip(function(*cases[1]), function(*cases[2]), strict=True)]

    @functools.lru_cache(_MOST_RESULTS)
    def evaluate(*values: float) -> Sequence[Any]:
        rest = iter(values)
        return function(*[each.kind(next(rest)) if type(each) is Column else each for each in arguments])

    scope = columns[0].scope
    results = scope.call(Opcode.CALL, columns, kinds, len(kinds))
    scope.tape.calls[len(scope.tape) - 1] = evaluate
    return results
