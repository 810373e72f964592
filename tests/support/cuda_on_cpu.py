"""The CUDA kernels' own text, built by g++ and run on the host. As a program, it rewrites their checksums."""

import ctypes
import functools
import hashlib
import itertools
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from dalivision._backends.backend import Group
from dalivision._backends.cuda import examples, source
from dalivision._backends.cuda.teams import COUNTER, share_out
from dalivision._backends.program.launch import lower, part_of
from dalivision._io.encoded import File
from dalivision._io.frames import CPU
from dalivision._jit import processor, store
from tests.support import cuda_replay

_FLAGS = ["-std=c++17", "-O1", "-march=native", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror"]
_team_sizes = itertools.cycle([1, 1, 3])


def why_not_comparable():
    """Returns why this machine cannot compare the CUDA kernels' bits with the CPU's, or None if it can."""
    if not shutil.which("g++"):
        return "there is no g++"
    if processor.is_x86() and "fma" not in processor.features():
        return "the processor has no fused multiply-add, so it rounds differently"
    return None


def shared_library(text, *flags):
    """The machine code. It is kept among the kernels, since each of the tests' processes wants it."""
    name = f"test-{hashlib.sha256(repr((text, flags)).encode()).hexdigest()[:16]}"
    with store.locked(name), tempfile.NamedTemporaryFile() as built:
        if (code := store.read(name)) is None:
            command = ["g++", *flags, "-shared", "-fPIC", "-x", "c++", "-", "-o", built.name]
            subprocess.run(command, input=text, text=True, check=True)
            store.write(name, code := Path(built.name).read_bytes())
    return code


def loaded(code):
    # The loader knows a library by its path, so a later one must not get the same.
    with tempfile.NamedTemporaryFile(prefix=hashlib.sha256(code).hexdigest()) as file:
        file.write(code)
        file.flush()
        return ctypes.CDLL(file.name)


def built(*flags, text=None):
    return shared_library(text or source.text(), *_FLAGS, *flags)


@functools.cache
def library():
    return loaded(built())


def plan(launch, team_size):
    """What `cuda_replay.run` takes. There are three teams, so that each has several jobs."""
    calls, order, scratch_size = share_out(launch, 3 * team_size, team_size)
    blocks = {name: np.array(getattr(launch, name)) for name in ("programs", "constants")}
    blocks |= {"jobs": launch.jobs[order], "counter": COUNTER.copy()}
    return {"buffers": blocks, "calls": calls, "scratch_size": scratch_size, "blocks": 3 * team_size}


def run(launch, team_size=1):
    cuda_replay.run(library(), **plan(launch, team_size))


def assert_same_as_the_cpu(groups):
    """Computes again what the CPU's kernels have just written. Every third time, blocks share a frame."""
    groups = [group for group in groups if not any(isinstance(each, File) for each in group.sources)]
    twins = [Group(*group[:3], [each.clone() for each in group.outputs]) for group in groups]
    for twin in twins:
        for output in twin.outputs:
            output.as_strided([output.numel()], [1]).view(torch.uint8).bitwise_xor_(1)
    if twins:
        run(lower(map(part_of, twins)), next(_team_sizes))
    for group, twin in zip(groups, twins, strict=True):
        for expected, found in zip(group.outputs, twin.outputs, strict=True):
            if not torch.equal(found, expected):
                steps = group.picture.steps
                torch.testing.assert_close(
                    found,
                    expected,
                    rtol=0,
                    atol=0,
                    equal_nan=True,
                    msg=lambda text, x=steps: f"CUDA, {x}: {text}",
                )


if __name__ == "__main__":
    launch, results = examples.launch_on(CPU)
    run(launch)
    examples.CHECKSUMS.write_text(json.dumps(examples.checksums_of(results), indent=0) + "\n")
