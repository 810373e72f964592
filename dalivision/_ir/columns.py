"""Numbers that stand for one value in each sample of a batch.

When a batch is traced once, its image sizes and its draws are not known yet. Each is a `Column`, and
arithmetic on columns builds an expression. A `Table` evaluates those for one batch, with NumPy.

The functions here take plain numbers and columns alike, so that an op is written once for both.
"""

import contextlib
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from .._base.errors import Declined, NotStaged

if TYPE_CHECKING:
    _AnyNumber = Any  # so that a column passes wherever an int, a float or a bool does
else:
    _AnyNumber = object
Number = TypeVar("Number", int, float, bool)
_RESULT_DTYPES = {int: np.int64, float: np.float64, bool: np.bool_}


class Scope:
    """What the columns of one trace share: the branches being traced, and what has to hold in them."""

    def __init__(self) -> None:
        self.conditions: list[Column] = []
        self.active = True  # which samples meet all the conditions
        self.failures: list[tuple[bool, str]] = []  # the samples for which a requirement fails, and why
        self.calls: list[Column] = []  # those of `mapped`, whose function may decline

    @contextlib.contextmanager
    def under(self, condition: "Column") -> Iterator[None]:
        outer = self.active
        self.conditions.append(condition)
        self.active = both(outer, condition)
        yield
        self.conditions.pop()
        self.active = outer


def _binary(function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Callable[..., "Column"]:
    def method(self: "Column", other: object) -> "Column":
        return _combined(self.scope, function, function, (other, self) if is_reflected else (self, other))

    return method


class Column(_AnyNumber):
    """`function(*arguments)` for each sample. One without a function is given to the table.

    `is_drawn` says that its values are not known until the batch has been drawn.
    """

    __slots__ = ("arguments", "function", "is_drawn", "scope")

    def __init__(
        self,
        scope: Scope,
        function: Callable[..., Any] | None = None,
        arguments: tuple[object, ...] = (),
        is_drawn: bool = False,
    ) -> None:
        self.scope, self.function, self.arguments = scope, function, arguments
        self.is_drawn: bool = is_drawn or any(type(each) is Column and each.is_drawn for each in arguments)

    def _needs_a_value(self, *others: object) -> NoReturn:
        raise NotStaged("what it does depends on a drawn value, or on the image's size")

    __bool__ = __int__ = __float__ = __index__ = __round__ = __trunc__ = __floor__ = __ceil__ = _needs_a_value
    __abs__ = __invert__ = __pow__ = __rpow__ = __rfloordiv__ = __rmod__ = __xor__ = __rxor__ = _needs_a_value
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _needs_a_value

    __hash__ = object.__hash__
    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, True)
    __floordiv__, __mod__ = _binary(operator.floordiv), _binary(operator.mod)
    __and__ = __rand__ = _binary(operator.and_)
    __or__ = __ror__ = _binary(operator.or_)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)

    def __neg__(self) -> "Column":
        return _combined(self.scope, operator.neg, operator.neg, (self,))


class Table:
    """The values of columns in one batch of `count` samples."""

    def __init__(self, count: int, given: dict[Column, np.ndarray]) -> None:
        self.count, self.known = count, given

    def __getitem__(self, value: object) -> Any:
        """A column's array. Anything else is the same for all samples, and comes back as it is."""
        if type(value) is not Column:
            return value
        known, pending = self.known, [value]
        while pending:  # an expression may be deeper than Python's stack
            column = pending.pop()
            if column in known:
                continue
            if missing := [each for each in column.arguments if type(each) is Column and each not in known]:
                pending += (column, *missing)
            else:
                assert column.function is not None
                known[column] = column.function(
                    *[known[x] if type(x) is Column else x for x in column.arguments]
                )
        return known[value]

    def values_of(self, *values: object) -> Sequence[Any]:
        return list(map(self.__getitem__, values))

    def of_samples(self, indices: np.ndarray) -> "Table":
        """The table for some of the samples, which stay in order."""
        if len(indices) == self.count:
            return self
        given = {column: array[indices] for column, array in self.known.items() if column.function is None}
        return Table(len(indices), given)

    def matrix(self, values: Sequence[float], dtype: type) -> np.ndarray:
        """A row of these values for each sample."""
        rows: np.ndarray = np.empty((self.count, len(values)), dtype)
        with np.errstate(all="ignore"):  # a sample outside a branch has arbitrary values there
            for index, value in enumerate(values):
                rows[:, index] = self[value]
        return rows

    def rows(self, values: Sequence[int]) -> list[Any]:
        return self.matrix(values, np.int64).tolist()

    def packed(self, values: Sequence[int]) -> bytes:
        """The rows as int64, end to end."""
        return self.matrix(values, np.int64).tobytes()

    def first(self, value: int) -> int:
        return value if is_known(value) else int(self[value][0])

    def total(self, value: int) -> int:
        return value * self.count if is_known(value) else int(self[value].sum())

    def is_uniform(self, *values: int) -> bool:
        return all(is_known(value) or (self[value] == self[value][0]).all() for value in values)


class _OneSample(Table):
    """The table of a picture that was traced on its own. It has no columns, and needs no NumPy."""

    def values_of(self, *values: object) -> Sequence[Any]:
        return values

    def total(self, value: int) -> int:
        return value

    def rows(self, values: Sequence[int]) -> list[Any]:
        return [values]

    def packed(self, values: Sequence[int]) -> bytes:
        return struct.pack(f"{len(values)}q", *values)


ONE_SAMPLE = _OneSample(1, {})


def _two_cases(arguments: Sequence[Any]) -> tuple[bool, list[Any], list[Any]] | None:
    """A flag and the arguments for its two values, if that flag alone decides all of their columns.

    A policy's magnitude with a drawn sign is such a column. What follows from it is worked out just once.
    """
    choices: list[Any] = [
        each.arguments if each.function is np.where else () for each in arguments if not is_known(each)
    ]
    if not all(
        each and each[0] is choices[0][0] and is_known(each[1]) and is_known(each[2]) for each in choices
    ):
        return None
    if_true, if_false = (
        [each if is_known(each) else each.arguments[side] for each in arguments] for side in (1, 2)
    )
    return choices[0][0], if_true, if_false


def _combined(
    scope: Scope, plain: Callable[..., Any], vectorized: Callable[..., Any], arguments: tuple[object, ...]
) -> Any:
    if not all(isinstance(each, Column | int | float | np.integer | np.bool_) for each in arguments):
        raise NotStaged("one of its arguments is not a plain number")  # and would round in its own way
    if cases := _two_cases(arguments):
        return where(cases[0], plain(*cases[1]), plain(*cases[2]))
    return Column(scope, vectorized, arguments)


def _lifted(plain: Callable[..., Any], vectorized: Callable[..., Any]) -> Callable[..., Any]:
    def function(*arguments: object) -> Any:
        for argument in arguments:
            if type(argument) is Column:
                return _combined(argument.scope, plain, vectorized, arguments)
        return plain(*arguments)

    return function


def _to_integers(rounding: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda values: rounding(values).astype(np.int64)


negated: Callable[[bool], bool] = _lifted(operator.not_, np.logical_not)
maximum: Callable[[Number, Number], Number] = _lifted(max, np.maximum)
minimum: Callable[[Number, Number], Number] = _lifted(min, np.minimum)
rounded: Callable[[float], int] = _lifted(round, _to_integers(np.rint))
truncated: Callable[[float], int] = _lifted(int, _to_integers(np.trunc))
as_float32: Callable[[float], float] = _lifted(
    lambda value: float(np.float32(value)), lambda values: values.astype(np.float32).astype(np.float64)
)


_NUMBERS = (int, float, Column, np.integer, np.floating)


def is_known(value: object) -> bool:
    return type(value) is not Column


def is_int(value: object) -> bool:
    """Whether it is a plain int. A column is made by us, and so always of the type that is due."""
    return type(value) is int or type(value) is Column


def is_number(value: object) -> bool:
    return isinstance(value, _NUMBERS)


def both(first: bool, second: bool) -> bool:
    """`first & second`, which is known if either is known to be false."""
    if is_known(first):
        return second if first else False
    return first & second if not is_known(second) else first if second else False


def where(flag: bool, chosen: Number, otherwise: Number) -> Number:
    if type(flag) is not Column:
        return chosen if flag else otherwise
    if chosen is otherwise or (is_known(chosen) and is_known(otherwise) and chosen == otherwise):
        return chosen
    return Column(flag.scope, np.where, (flag, chosen, otherwise))


def require(condition: object, reason: str) -> None:
    """Declines unless the condition holds. A column is checked later, once the batch has been drawn."""
    if condition is True:
        return
    if type(condition) is Column:
        condition.scope.failures.append((both(condition.scope.active, negated(condition)), reason))
    elif not condition:
        raise Declined(reason)


def mapped(function: Callable[..., Sequence[Any]], kinds: Sequence[type], *arguments: float) -> Sequence[Any]:
    """`function(*arguments)`, which returns numbers of these kinds, where it takes no columns.

    For a batch it is called once for each distinct set of arguments among the samples in this branch.
    """
    scope = next((each.scope for each in arguments if type(each) is Column), None)
    if scope is None:
        return function(*arguments)
    if cases := _two_cases(arguments):
        return [where(cases[0], *pair) for pair in zip(function(*cases[1]), function(*cases[2]), strict=True)]

    def evaluate(active: np.ndarray | bool, *values: np.ndarray | float) -> np.ndarray:
        count = next(len(each) for each in values if isinstance(each, np.ndarray))
        chosen = np.flatnonzero(active) if isinstance(active, np.ndarray) else np.arange(count)
        lists = [x[chosen].tolist() if isinstance(x, np.ndarray) else [x] * len(chosen) for x in values]
        keys = list(zip(*lists, strict=True))
        results = np.zeros((len(kinds), count))
        if keys:
            by_key = {key: function(*key) for key in set(keys)}
            results.T[chosen] = [by_key[key] for key in keys]
        return results

    def part(results: np.ndarray, index: int) -> np.ndarray:
        return results[index].astype(_RESULT_DTYPES[kinds[index]], copy=False)

    whole = Column(scope, evaluate, (scope.active, *arguments))
    scope.calls.append(whole)
    return [Column(scope, part, (whole, index)) for index in range(len(kinds))]
