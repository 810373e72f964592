"""Workers, forks, threads, interruptions and the kernel cache."""

import pytest
import torch
from torchvision.transforms import v2

import dalivision
from dalivision._backends.dali import pool

from . import scenarios
from .inputs import photos
from .oracle import EACH_LOWERING, LOWERINGS
from .scenarios import run, run_forked

CPU_LOWERINGS = pytest.mark.parametrize("lowering", ["kernels", "builtin"])


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_worker_batches_are_torchvisions(start_method):
    run(scenarios.workers, start_method)


@CPU_LOWERINGS
def test_loader_settings_change_no_bit(lowering):
    run_forked(scenarios.loader_settings, lowering)


@CPU_LOWERINGS
@pytest.mark.parametrize("scenario", [scenarios.fork_during_a_call, scenarios.exit_in_mid_epoch])
def test_forks_and_exits(scenario, lowering):
    run(scenario, lowering)


def test_a_gpu_transform_in_a_forked_worker_points_to_our_loader():
    run_forked(scenarios.gpu_in_a_worker)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_no_result_is_swapped_between_threads(lowering):
    run_forked(scenarios.threads, lowering)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_no_result_is_stale_after_an_interruption(lowering):
    run(scenarios.interruptions, lowering)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_the_call_after_a_failure_inside_dali_is_right(lowering, always_pipeline, monkeypatch):
    compose = dalivision.Compose([v2.RandomInvert(1), v2.Pad(1)], num_threads=2, **LOWERINGS[lowering])
    first, second, real_run = photos(4), photos(4).flip(0), pool.run
    compose(first)
    with monkeypatch.context() as patch:
        # The last input has the wrong dtype, so those before it have been fed when DALI fails.
        patch.setattr(
            pool,
            "run",
            lambda graph, inputs, *a, **k: real_run(
                graph, {**inputs, "owners": inputs["owners"] + 0.5}, *a, **k
            ),
        )
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            compose(first)
    assert torch.equal(compose(second).cpu(), v2.Pad(1)(255 - second))
