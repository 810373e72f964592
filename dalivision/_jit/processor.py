"""The processor that Numba compiles for, and the standard feature levels whose code it can run."""

import functools

from numba.core.registry import cpu_target

# Those of the x86-64 psABI, each with what it adds to the one before.
_X86_LEVELS = {
    "x86-64": "sse2",
    "x86-64-v2": "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
}


def description() -> tuple[str, str, str]:
    """LLVM's triple, its name for the processor, and the features that it is told of."""
    return cpu_target.target_context.codegen().magic_tuple()


def is_x86() -> bool:
    return description()[0].startswith("x86_64")


@functools.cache
def features() -> frozenset[str]:
    _, name, flags = description()
    names = list(_X86_LEVELS)
    implied = names[: names.index(name) + 1] if name in names else names[:1] if is_x86() else []
    found = {feature for level in implied for feature in _X86_LEVELS[level].split()}
    changes = [flag for flag in flags.split(",") if flag]
    return frozenset(
        (found | {flag[1:] for flag in changes if flag[0] == "+"})
        - {flag[1:] for flag in changes if flag[0] == "-"}
    )


def every_level() -> list[str]:
    return list(_X86_LEVELS) if is_x86() else ["generic"]


def levels() -> list[str]:
    """The highest level that this processor reaches, and then the one below if that gives the same bits."""
    reached = every_level()[:1]
    for name in every_level()[1:]:
        if not features().issuperset(_X86_LEVELS[name].split()):
            break
        reached.insert(0, name)
    return reached[: 2 if reached[0] == "x86-64-v4" else 1]
