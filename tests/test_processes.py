"""Workers, forks, threads, interruptions and the kernel cache."""

import os
import shutil
from pathlib import Path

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
@pytest.mark.parametrize(
    "scenario", [scenarios.loader_settings, scenarios.fork_during_a_call, scenarios.exit_in_mid_epoch]
)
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


def test_the_kernel_cache_survives_races_damage_and_age(tmp_path):
    def compilations():
        return run(scenarios.first_use_in_workers, DALIVISION_CACHE_DIR=tmp_path).count("compiling")

    assert compilations() >= 3  # two workers at once, on an empty cache
    assert compilations() == 0
    first, second, third = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    first.write_bytes(first.read_bytes()[:1000])
    second.write_bytes(third.read_bytes())  # sound, but another kernel's
    third.write_bytes(third.read_bytes()[:-2000] + bytes(2000))
    assert compilations() >= 3
    assert compilations() == 0


def test_an_edited_kernel_is_not_taken_from_the_cache(tmp_path, monkeypatch):
    from dalivision._backends.cpu.native import jit

    copy = shutil.copytree(os.path.dirname(jit.__file__), tmp_path / "kernels")
    monkeypatch.setattr(jit, "__file__", str(copy / "jit.py"))
    assert jit._fingerprint.__wrapped__() == jit._fingerprint()
    with open(copy / "kernels" / "levels.py", "a") as callee:
        callee.write("# edited\n")
    assert jit._fingerprint.__wrapped__() != jit._fingerprint()


def test_it_works_where_nothing_can_be_written():
    """Not even root can write under /proc. The install itself is never written to."""
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "DALIVISION_CACHE_DIR"), "/proc/nowhere")
    package = Path(dalivision.__file__).parent
    assert "compiling" in run(scenarios.first_use_in_workers, **nowhere)
    assert {path.suffix for path in package.rglob("*") if path.is_file()} <= {".py", ".pyc", ".typed"}
