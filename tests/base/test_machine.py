"""The cores and the memory that a process may use."""

import functools
import os

import pytest
import torch
from torchvision.transforms import v2

import dalivision
from dalivision._base import machine, options
from tests.support.inputs import photo


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Sets up the files of our cgroups, and the number of cores that we and our launcher are bound to."""

    def set_up(own="", files=None, cores=64, launchers_cores=64):
        for name, text in {"own": own, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(machine, "CGROUPS", tmp_path)
        monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launchers_cores if pid else cores))
        for name in ("memory", "_quotas", "_share_of_launcher"):
            monkeypatch.setattr(machine, name, functools.cache(getattr(machine, name).__wrapped__))

    return set_up


def threads(chosen=None):
    return options.resolve(dalivision.Compose([], num_threads=chosen)).threads


@pytest.mark.parametrize(
    ("ranks", "cores", "launchers_cores", "quota", "expected"),
    [
        (4, 17, 17, 99, 4),
        (1, 17, 17, 99, 1),
        (8, 8, 64, 99, 8),
        (8, 32, 64, 99, 8),
        (8, 2, 64, 99, 2),
        (2, 64, 64, 6, 3),
    ],
)
def test_a_rank_uses_its_share_of_the_cores(
    ranks, cores, launchers_cores, quota, expected, container, monkeypatch
):
    container("0::/", {"cpu.max": f"{quota}000 1000"}, cores, launchers_cores)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert (threads(), threads(3)) == (expected, 3)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/job/task",
            {"job/memory.max": "1000000\n", "job/task/memory.max": "max\n", "cpu.max": "50000 100000\n"},
        ),
        (
            "4:memory:/job\n2:cpu,cpuacct:/",
            {
                "memory/job/memory.limit_in_bytes": "1000000\n",
                "cpu/cpu.cfs_quota_us": "5\n",
                "cpu/cpu.cfs_period_us": "9\n",
            },
        ),
    ],
)
def test_a_containers_limits_count(own, files, container, monkeypatch):
    container(own, files)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert (threads(), threads(3)) == (1, 3)
    with pytest.raises(RuntimeError, match="more than this process may use"):
        dalivision.Compose([v2.Resize((601, 601))])(photo())


def test_threads_follow_a_later_binding(container, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    for cores, expected in ((64, 32), (4, 4)):
        container(cores=cores)
        assert threads() == expected
