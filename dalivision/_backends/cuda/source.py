"""The text that is compiled: the files of this folder, and declarations derived from the list of kernels."""

import functools
from collections.abc import Mapping
from enum import Enum
from pathlib import Path

import numpy as np
import torch

from ..._base.records import record
from ..._ir import steps
from ..program import programs
from ..program.compiled.lowering import JOB

# What one launch of the interpreter is told. The first six are addresses. `blocks` work on each frame, and
# `pass` is the only one to run, or else ALL_PASSES.
CALL = record(
    "programs", "rounded_programs", "constants", "jobs", "scratch", "counter",
    "job_count", "teams", "blocks", "pass", "frame_size", "kept_size", "work_size",
)  # fmt: skip
ALL_PASSES, BLOCK_THREADS = -1, 1024

_FOLDER = Path(__file__).parent
_CONSTANTS = {
    "ALL_PASSES": ALL_PASSES,
    "BLOCK_THREADS": BLOCK_THREADS,
    "BOX_BITS": steps.BOX_BITS,
    "CROP": steps.CROP,
    "KERNEL_NUMBER": programs.KERNEL,
    **{name: getattr(programs, name) for name in ("ARG_COUNT", "CHANNELS", "HEIGHT", "WIDTH", "ITEMSIZE")},
    "HEADER": programs.HEADER,
}
_TYPES = {
    **dict.fromkeys([np.uint8, torch.uint8, torch.bool], "u8"),
    **dict.fromkeys([np.float32, torch.float32], "float"),
    **dict.fromkeys([np.int64, torch.int64], "i64"),
    **dict.fromkeys([np.uint16, torch.uint16], "u16"),
    torch.int16: "i16",
    torch.float64: "double",
    torch.float16: "Half",
    torch.bfloat16: "BFloat",
}
# For each type of field: its type in C++, and how it is read from the word at an index.
_FIELDS = {
    int: ("int", "int(args.exact[{0}])"),
    float: ("double", "args.exact[{0}]"),
    bool: ("bool", "args.exact[{0}] != 0"),
    steps.Constant: ("const u8*", "constants + i64(args.exact[{0}])"),
}
_SEQUENCE = ("Sequence", "Sequence{{args.exact + {0}, args.rounded + {0}}}")
_RUN_KERNEL = (
    "void run_kernel(int key, Work work, Frame source, Frame target, Sequence args, const u8* constants)"
)


@functools.cache
def text() -> str:
    arguments = dict.fromkeys(kernel.arguments for kernel, _ in steps.VARIANTS)
    variants = dict(enumerate(steps.VARIANTS))
    parts = [
        *(f"constexpr int {name} = {value};" for name, value in _CONSTANTS.items()),
        f"enum Arithmetic {{ {', '.join(each.name for each in steps.Arithmetic)} }};",
        f"enum Rounding {{ {', '.join(f'ROUND_{each.name}' for each in steps.Rounding)} }};",
        *(_included(_FOLDER / f"{name}.cuh") for name in ("platform", "work", "numbers")),
        f"struct Job {{ i64 {', '.join(JOB.names or ())}; }};",
        f"struct Call {{ i64 {', '.join(CALL.names or ())}; }};",
        *map(_struct, arguments),
        *map(_included, sorted(_FOLDER.glob("kernels/*.cuh"))),
        _switch("int passes_of(int key)", {n: kernel.passes for n, (kernel, _) in variants.items()}),
        _switch("int gather_of_size(int key)", steps.GATHER_BY_SIZE),
        _switch(_RUN_KERNEL, {n: _invocation(*variant) for n, variant in variants.items()}),
        _included(_FOLDER / "interpreter.cuh"),
    ]
    return "\n".join(parts)


def _included(path: Path) -> str:
    return f'#line 1 "{path.name}"\n{path.read_text()}\n#line 1 "generated"'


def _fields(arguments: type) -> list[tuple[str, str, str]]:
    """Returns each field's name, its C++ type, and the expression that reads it."""
    return [(name, *_FIELDS.get(kind, _SEQUENCE)) for name, kind in arguments.__annotations__.items()]


def _struct(arguments: type) -> str:
    members = " ".join(f"{kind} {name};" for name, kind, _ in _fields(arguments))
    return f"struct {arguments.__name__} {{ {members} }};"


def _invocation(kernel: steps.Kernel, variant: tuple[object, ...]) -> str:
    choices = [
        each.name if isinstance(each, Enum) else _TYPES.get(each, str(each).lower()) for each in variant
    ]
    values = [reader.format(index) for index, (_, _, reader) in enumerate(_fields(kernel.arguments))]
    name = f"{kernel.name}<{', '.join(choices)}>" if choices else kernel.name
    return f"{name}(work, source, target, {kernel.arguments.__name__}{{{', '.join(values)}}})"


def _switch(signature: str, results: Mapping[int, object]) -> str:
    cases = [f"case {key}: return {result};" for key, result in results.items()]
    return "\n".join([f"inline {signature} {{ switch (key) {{", *cases, "default: fail(); } }"])
