"""The vector primitives equal their scalar versions, and are vectors on other processors too."""

import re

import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from dalivision._backends.cpu.compiled import interpolation, vector
from dalivision._backends.cpu.compiled.kernels import resize
from dalivision._ir.steps import Arithmetic
from dalivision._jit import compiler, processor
from dalivision._jit.pointers import SIGNATURE
from tests.support import scenarios
from tests.support.inputs import noise
from tests.support.oracle import ONE_LEVEL, assert_parity


def assert_alike(vectorized, scalar, make_arguments):
    callers = [_caller(vectorized), _caller(scalar)]
    for seed in range(30):
        ours, theirs = (make_arguments(np.random.default_rng(seed)) for _ in callers)
        np.testing.assert_equal(callers[0](*ours), callers[1](*theirs))
        np.testing.assert_equal(ours, theirs)


def _caller(primitive):
    return numba.njit(lambda *args: primitive(*args))


def values(generator, dtype, count=4000):
    return generator.integers(0, 256, count).astype(dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_shuffles_match_their_scalar_versions(dtype):
    def arguments(g):
        return (
            values(g, dtype),
            g.integers(99),
            g.integers(99),
            values(g, dtype),
            g.integers(99),
            g.integers(32, 99),
        )

    assert_alike(vector.vector_transpose, vector.scalar_transpose, arguments)
    assert_alike(
        vector.vector_reverse, vector.scalar_reverse, lambda g: (values(g, dtype), 7, values(g, dtype), 3)
    )


def test_load_pair_matches_its_scalar_version():
    assert_alike(
        vector.vector_load_pair, vector.scalar_load_pair, lambda g: (values(g, np.uint32), g.integers(99))
    )


@pytest.mark.parametrize("taps", [2, 4])
def test_interpolation_matches_its_scalar_version(taps):
    def arguments(g):
        return g.integers(2**32, size=500, dtype=np.uint32), g.integers(99), g.integers(99), *g.random(2)

    assert_alike(interpolation.vector_interpolate(taps), interpolation.scalar_interpolate(taps), arguments)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("form", ["this processor's", "any processor's", "SSE2"])
def test_fixed_point_sums_match_their_scalar_versions(parts, form, monkeypatch):
    if form == "SSE2":
        monkeypatch.setattr(processor, "features", frozenset)
    elif form == "any processor's":
        monkeypatch.setattr(processor, "is_x86", lambda: False)

    def arguments(g):
        taps = g.integers(1, 9)
        weights = g.integers(-2000, 5000, (5, parts, 2)).astype(np.int16)
        weights[:, 1:] &= 255
        weights[taps // 2, :, 1] *= taps % 2 == 0  # the mate of an odd last tap
        return (
            values(g, np.uint8),
            5,
            g.integers(99),
            weights.ravel(),
            taps,
            6 + 7 * parts,
            values(g, np.uint8),
            3,
        )

    assert_alike(vector.vector_weigh_bytes(parts), vector.scalar_weigh_bytes(parts), arguments)


@pytest.mark.parametrize(
    ("source", "target"), [(np.float32, np.float32), (np.uint8, np.float32), (np.float32, np.uint8)]
)
def test_float_sums_match_their_scalar_version(source, target):
    def arguments(g):
        weights = g.normal(size=9).astype(np.float32)
        return values(g, source), 5, g.integers(99), weights, g.integers(1, 9), values(g, target), 3

    assert_alike(vector.vector_weigh_floats, vector.scalar_weigh_floats, arguments)


def test_the_resize_is_neon_on_aarch64(monkeypatch):
    monkeypatch.setattr(processor, "is_x86", lambda: False)
    entry = resize.resample.__wrapped__.__wrapped__(np.uint8, Arithmetic.V2)
    code = re.sub(
        r'"target-(cpu|features)"="[^"]*"', "", compiler.as_callback(entry, SIGNATURE).inspect_llvm()
    )
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine, module = (
        llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine(),
        llvm.parse_assembly(code),
    )
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    assembly = machine.emit_assembly(module)
    sums, transpositions = r"(?:mla|smlal2?)\s+v\d+\.4s", r"zip[12]\s+v\d+\.16b"
    for instruction in (sums, transpositions):
        assert len(re.findall(instruction, assembly)) >= 8, instruction


def with_torch_without_avx2():
    assert torch.backends.cpu.get_cpu_capability() in ("DEFAULT", "NO AVX")
    for size in ((40, 50), (150, 160)):
        for antialias in (True, False):
            assert_parity(
                [v2.Resize(size, antialias=antialias)], noise(3, 83, 71), bound=ONE_LEVEL, strict=True
            )
            assert_parity([v2.Resize(size, 3, antialias=antialias)], noise(3, 83, 71), strict=True)


def test_the_stated_bounds_hold_where_torch_has_no_avx2():
    scenarios.run(with_torch_without_avx2, ATEN_CPU_CAPABILITY="default")
