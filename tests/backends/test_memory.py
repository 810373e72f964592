"""The kernels stay inside their buffers, and nothing grows."""

import pytest
from torchvision import transforms as v1

import dalivision
from tests.support import scenarios
from tests.support.inputs import noise
from tests.support.oracle import EACH_LOWERING
from tests.support.scenarios import run, run_forked


def test_against_guard_pages():
    run_forked(scenarios.guard_pages)


def test_with_bounds_checks():
    output = run(scenarios.with_scalar_versions, NUMBA_BOUNDSCHECK=1, NUMBA_CPU_NAME="generic", timeout=550)
    assert output.split()[-1] == scenarios.digest()


def test_a_kernel_that_fails_raises():
    run_forked(scenarios.kernel_without_memory)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_memory_and_threads_level_off(lowering, pytestconfig):
    run_forked(scenarios.growth, lowering, 20 if pytestconfig.getoption("--long") else 6)


def resize_in_floats():
    compose = dalivision.Compose([v1.Resize(256)], strict=True, num_threads=1)
    compose(noise(3, 300, 400))
    image = noise(3, 3750, 5000)
    with scenarios.measured_memory() as memory:
        compose(image)
    assert memory.peak < image.nbytes / 2, memory


def test_a_resize_in_floats_does_not_copy_its_source():
    run_forked(resize_in_floats)


def test_a_long_clip_needs_little_beyond_its_output():
    run_forked(scenarios.peak_memory)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_more_than_two_billion_values(lowering):
    run_forked(scenarios.huge_tensors, lowering)
