"""How much of the machine this process may use."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@functools.cache
def memory() -> float:
    """Returns the bytes of RAM that this process may use: the machine's, or its cgroup's limit."""
    if not hasattr(os, "sysconf"):
        return math.inf
    limits = [*_settings("", "memory.max"), *_settings("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(each[0] for each in limits)])


def cores(process: int = 0) -> int:
    """Returns how many cores a process (0 for this one) may use now, by its affinity and our CPU quota."""
    count = len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([count, *_quotas()])


def cores_of_rank() -> int:
    """Returns this rank's share of the cores if torchrun has set OMP_NUM_THREADS to 1, and otherwise 1."""
    share = _share_of_launcher()
    return min(share, cores()) if share > 1 else 1


@functools.cache
def _share_of_launcher() -> int:
    """Returns the cores per local rank. It counts the launcher's, since a rank may be bound to its share."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks == 1 or os.environ.get("OMP_NUM_THREADS") != "1":
        return 1
    return max(cores(os.getppid()), cores()) // ranks


@functools.cache
def _quotas() -> list[int]:
    """Returns the CPU quota, in cores, of each cgroup that limits this process."""
    quotas = [*_settings("", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return [math.ceil(quota / period) for quota, period in quotas]


def _settings(controller: str, *names: str) -> Iterator[list[int]]:
    """Yields the numbers in these files for our cgroup and each limited parent. v2's controller is ''."""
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
