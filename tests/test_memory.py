"""The kernels stay inside their buffers, and nothing grows."""

import numba
import numpy as np
import pytest

from dalivision._backends.cpu.native import vector
from dalivision._backends.cpu.native.jit import has_avx2

from . import scenarios
from .oracle import EACH_LOWERING
from .scenarios import run, run_forked

NEEDS_AVX2 = pytest.mark.skipif(not has_avx2(), reason="this processor has no AVX2")


def test_against_guard_pages():
    run_forked(scenarios.guard_pages)


def test_with_bounds_checks_and_without_avx2():
    output = run(scenarios.without_avx2, NUMBA_BOUNDSCHECK=1, NUMBA_CPU_NAME="generic", timeout=550)
    assert output.split()[-1] == scenarios.digest()


def test_a_kernel_that_fails_raises():
    run_forked(scenarios.kernel_without_memory)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_memory_and_threads_level_off(lowering):
    run_forked(scenarios.growth, lowering)


def test_a_long_clip_needs_little_beyond_its_output():
    run_forked(scenarios.peak_memory)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_more_than_two_billion_values(lowering):
    run_forked(scenarios.huge_tensors, lowering)


def assert_alike(vectorized, portable, make_arguments):
    callers = [_caller(vectorized), _caller(portable)]
    for seed in range(30):
        ours, theirs = (make_arguments(np.random.default_rng(seed)) for _ in callers)
        np.testing.assert_equal(callers[0](*ours), callers[1](*theirs))
        np.testing.assert_equal(ours, theirs)


def _caller(primitive):
    return numba.njit(lambda *args: primitive(*args))


def values(generator, dtype, count=4000):
    return generator.integers(0, 256, count).astype(dtype)


@NEEDS_AVX2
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

    assert_alike(vector.avx2_transpose, vector.portable_transpose, arguments)
    assert_alike(
        vector.avx2_reverse, vector.portable_reverse, lambda g: (values(g, dtype), 7, values(g, dtype), 3)
    )


@NEEDS_AVX2
def test_load_pair_matches_its_scalar_version():
    assert_alike(
        vector.avx2_load_pair, vector.portable_load_pair, lambda g: (values(g, np.uint32), g.integers(99))
    )


@NEEDS_AVX2
@pytest.mark.parametrize("parts", [1, 2])
def test_fixed_point_sums_match_their_scalar_versions(parts):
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

    assert_alike(vector.avx2_weigh_bytes(parts), vector.portable_weigh_bytes(parts), arguments)


@NEEDS_AVX2
def test_float_sums_match_their_scalar_version():
    def arguments(g):
        weights = g.normal(size=9).astype(np.float32)
        return values(g, np.float32), 5, g.integers(99), weights, g.integers(1, 9), values(g, np.float32), 3

    assert_alike(vector.avx2_weigh_floats, vector.portable_weigh_floats, arguments)
