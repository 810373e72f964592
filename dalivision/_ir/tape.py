"""A list of operations on numbers, which one compiled loop runs for each sample of a batch.

A sample has a row of float64 registers, which hold any size or flag exactly. Each is written once.
"""

import math
from array import array
from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum

from .._base.records import record

# `target = op(a, b, c)`, where all four are registers.
OPERATION = record("op", "target", "a", "b", "c")


class Opcode(IntEnum):
    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3
    FLOOR_DIVIDE = 4
    MODULO = 5
    AND = 6
    OR = 7
    EQUAL = 8
    UNEQUAL = 9
    LESS = 10
    AT_MOST = 11
    MAXIMUM = 12
    MINIMUM = 13
    ROUND = 14
    TRUNCATE = 15
    FLOAT32 = 16
    WHERE = 17
    COPY = 18
    # The rest act only if `a` is true. The arguments of a draw or a call lie from `b` up to `target`,
    # and its results from there on.
    DRAW = 19  # `c` is the address of a sampler
    CALL = 20  # of Python; `c` counts the results
    FAIL = 21


class Tape:
    """What a trace has asked to be drawn, computed and checked, in that trace's order.

    Attributes:
        code: the OPERATIONs, as words.
        start: each register's value before the first of them.
        calls, reasons: the function of each CALL, and why each FAIL does, by the operation's index.
        draws: whether there is a DRAW.
    """

    def __init__(self) -> None:
        self.code, self.start = array("q"), array("d")
        self.calls: dict[int, Callable[..., Sequence[float]]] = {}
        self.reasons: dict[int, str] = {}
        self.draws = False
        self._known: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self.code) * self.code.itemsize // OPERATION.itemsize

    def register(self, value: float = 0.0) -> int:
        self.start.append(value)
        return len(self.start) - 1

    def constant(self, value: float) -> int:
        key = (float(value), math.copysign(1, value))
        if key not in self._known:
            self._known[key] = self.register(value)
        return self._known[key]

    def computed(self, op: Opcode, *operands: int) -> int:
        """The register of the result. What has been asked for before is not computed again."""
        key = (op, *operands, 0, 0, 0)[:4]
        if key not in self._known:
            self._known[key] = self.register()
            self.add(op, self._known[key], *key[1:])
        return self._known[key]

    def add(self, op: Opcode, target: int, a: int, b: int = 0, c: int = 0) -> None:
        self.code.extend((op, target, a, b, c))
