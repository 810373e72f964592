"""How everything here is timed: side by side, in turns, on the same seeds."""

import argparse
import os
import platform
import random
import statistics
import sys
import time

import numpy as np
import torch

# glibc would otherwise return each freed batch to the system, and the page faults would be timed.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "1073741824", "MALLOC_TRIM_THRESHOLD_": "4294967296"}


def restart_keeping_memory(**settings):
    settings |= KEEP_MEMORY
    if any(os.environ.get(name) != value for name, value in settings.items()):
        os.execve(sys.executable, sys.orig_argv, os.environ | settings)


def rounds_option(description, default):
    """For a benchmark that has no other option."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=default)
    return parser.parse_args().rounds


def parse_names(description, names, rounds):
    """Parses a command line of `--rounds` and some of `names`, which default to all."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", default=list(names), help=", ".join(names))
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser.parse_args()


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def race(contenders, rounds, repeats=1, clock=time.perf_counter, warms_each_turn=True):
    """The median seconds that a call of each contender takes. Round n runs them all on seed n."""
    times = {name: [] for name in contenders}
    for seed in range(rounds):
        for name, contender in contenders.items():
            if warms_each_turn or seed == 0:
                contender()  # so that none starts from the caches that another left
            seed_all(seed)
            _synchronize()
            start = clock()
            for _ in range(repeats):
                contender()
            _synchronize()
            times[name].append((clock() - start) / repeats)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def _synchronize():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def machine(device="cpu"):
    with open("/proc/cpuinfo") as info:
        name = next(
            (line.split(":")[1].strip() for line in info if line.startswith("model name")), platform.machine()
        )
    gpu = f", {torch.cuda.get_device_name(device)}" if device != "cpu" else ""
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {os.cpu_count()} cores{gpu}"


def print_row(*cells, is_heading=False):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if is_heading:
        print("|---" + "|--:" * (len(cells) - 1) + "|")
