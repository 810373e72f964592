"""How much of the machine this process may use."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@functools.cache
def memory() -> float:
    """In bytes."""
    if not hasattr(os, "sysconf"):
        return math.inf
    limits = [*_settings("", "memory.max"), *_settings("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(each[0] for each in limits)])


def cores(process: int = 0) -> int:
    """Those that this process, or another in its container, may use. Its affinity may change at any time."""
    count = len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([count, *_quotas()])


def cores_of_rank() -> int:
    """This rank's share where torchrun has set OMP_NUM_THREADS to 1, and otherwise 1."""
    share = _share_of_launcher()
    return min(share, cores()) if share > 1 else 1


@functools.cache
def _share_of_launcher() -> int:
    """The launcher's cores count, since a rank may have been bound to its share of them already."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks == 1 or os.environ.get("OMP_NUM_THREADS") != "1":
        return 1
    return max(cores(os.getppid()), cores()) // ranks


@functools.cache
def _quotas() -> list[int]:
    quotas = [*_settings("", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return [math.ceil(quota / period) for quota, period in quotas]


def _settings(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for our cgroup and each above it that sets a limit. Version 2's is ''."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controller not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            files = [CGROUPS / controller / folder / name for name in names]
            if all(os.access(file, os.R_OK) for file in files):
                words = [word for file in files for word in file.read_text().split()]
                if all(map(str.isdigit, words)):  # no limit is "max", or -1
                    yield list(map(int, words))
