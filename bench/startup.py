"""Times the first call of a process, with and without compiled kernels on disk, and long clips."""

import functools
import os
import subprocess
import sys
import tempfile

import torch

import dalivision

from .timing import parse_names, print_row, race, restart_keeping_memory
from .workloads import WORKLOADS, usual

FIRST_CALL = """
import sys, time
from bench.table import our_call
from bench.workloads import WORKLOADS
workload = WORKLOADS[sys.argv[1]]
value = workload.make_input()
start = time.perf_counter()
our_call(workload)(value)
print(time.perf_counter() - start)
"""


def first_call(name, cache):
    environment = os.environ | {"DALIVISION_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, "-c", FIRST_CALL, name], env=environment))


def print_long_clips(rounds):
    torch.set_num_threads(1)
    compose, clip = dalivision.Compose(WORKLOADS["eval"].recipe), usual(1).repeat(1000, 1, 1, 1)
    seconds = race({count: functools.partial(compose, clip[:count]) for count in (100, 300, 1000)}, rounds)
    print_row("Frames", "Microseconds per frame", is_heading=True)
    for count, time in seconds.items():
        print_row(count, f"{time * 1e6 / count:.0f}")


def main():
    args = parse_names(__doc__, ["eval", "train", "randaugment", "long-clips"], rounds=9)
    restart_keeping_memory()
    print_row("Workload", "First call ever, s", "First call of a later process, s", is_heading=True)
    for name in args.names:
        if name == "long-clips":
            print()
            print_long_clips(args.rounds)
        else:
            with tempfile.TemporaryDirectory() as cache:
                print_row(name, f"{first_call(name, cache):.1f}", f"{first_call(name, cache):.2f}")


if __name__ == "__main__":
    main()
