"""The loop that runs a tape for each sample of a batch."""

from collections.abc import Callable

import numpy as np

from ..._base.records import record
from ..._ir.tape import OPERATION, Opcode
from ..._jit.casts import f32, f64
from ..._jit.compiler import compiled, helper
from ..._jit.pointers import SIGNATURE, Array, call, copy_values, view
from .draws import STATE

# It has got as far as `operation` of `sample`. Each sample's first registers come from `given`.
RUN = record(
    "sample", "operation", "code", "length", "start", "width", "given", "given_width", "rows", "count"
)
FINISHED, STOPPED, HALTED = 1, 2, 3  # it stops at a CALL or a FAIL, and halts for what the STATE tells


@helper
def _result(op: int, a: float, b: float, c: float) -> float:
    """Returns the result of a tape's arithmetic operation. LLVM makes one jump table of the `if`s."""
    if op == Opcode.ADD:
        return a + b
    if op == Opcode.SUBTRACT:
        return a - b
    if op == Opcode.MULTIPLY:
        return a * b
    if op == Opcode.DIVIDE:
        return a / b
    if op == Opcode.FLOOR_DIVIDE:
        return a // b
    if op == Opcode.MODULO:
        return a % b
    if op == Opcode.AND:
        return f64((a != 0) & (b != 0))
    if op == Opcode.OR:
        return f64((a != 0) | (b != 0))
    if op == Opcode.EQUAL:
        return f64(a == b)
    if op == Opcode.UNEQUAL:
        return f64(a != b)
    if op == Opcode.LESS:
        return f64(a < b)
    if op == Opcode.AT_MOST:
        return f64(a <= b)
    if op == Opcode.MAXIMUM:
        return b if b > a else a
    if op == Opcode.MINIMUM:
        return b if b < a else a
    if op == Opcode.ROUND:
        return np.rint(a) + 0.0  # a whole number has no -0.0
    if op == Opcode.TRUNCATE:
        return np.trunc(a) + 0.0
    if op == Opcode.FLOAT32:
        return f64(f32(a))
    if op == Opcode.WHERE:
        return b if a else c
    return a


@helper
def _repeats(operation: Array, row: Array, before: Array) -> bool:
    """Copies a call's results from the previous sample if its arguments were equal, and says so."""
    is_same = before[operation.a] != 0
    for at in range(operation.b, operation.target):
        is_same &= row[at] == before[at]
    for at in range(operation.target, operation.target + operation.c * is_same):
        row[at] = before[at]
    return is_same


@compiled(SIGNATURE)
def tape_runner() -> Callable[..., int]:
    """Returns the compiled loop that draws and computes all samples' random parameters from a tape."""

    def run_tape(run_at: int, state_at: int, unused: int, also_unused: int) -> int:
        """Samples go in turn, since a rejected attempt shifts the words of all that follow."""
        run, state = view(run_at, 1, RUN)[0], view(state_at, 1, STATE)[0]
        code, width = view(run.code, run.length, OPERATION), run.width
        for sample in range(run.sample, run.count):
            row_at = run.rows + 8 * width * sample
            row = view(row_at, width, np.float64)
            if not run.operation:
                copy_values(view(run.start, width, np.float64), row)
                given = view(run.given + 8 * run.given_width * sample, run.given_width, np.int64)
                for at in range(len(given)):
                    row[at] = given[at]
            for index in range(run.operation, len(code)):
                operation = code[index]
                if operation.op < Opcode.DRAW:
                    a, b, c = row[operation.a], row[operation.b], row[operation.c]
                    row[operation.target] = _result(operation.op, a, b, c)
                elif not row[operation.a]:
                    continue
                elif operation.op == Opcode.DRAW:
                    call(operation.c, state_at, row_at + 8 * operation.b, 0, 0)
                    if state.is_refused or state.is_unsure:
                        return HALTED
                elif not (
                    operation.op == Opcode.CALL
                    and sample
                    and _repeats(operation, row, view(row_at - 8 * width, width, np.float64))
                ):
                    run.sample, run.operation = sample, index + 1
                    return STOPPED
            run.operation = 0
        return FINISHED

    return run_tape
