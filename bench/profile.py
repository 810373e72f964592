"""Splits each workload's time into its phases, and sets the kernels beside the cost of moving their bytes."""

import argparse
import collections
import contextlib
import functools
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

import dalivision
from dalivision._backends.cpu import running
from dalivision._backends.cpu.backend import Kernels
from dalivision._driver import run as driver
from dalivision._plan.plans import Match

from .files import write_folder
from .table import our_call
from .timing import print_row, race, restart_keeping_memory
from .workloads import CROP, NORM, WORKLOADS, usual

LARGE = 256
PHASES = ("drawing", "planning", "running", "wrapping")


def split(call, value, is_batch, rounds):
    """Median seconds in each phase. Running covers the kernels, the decoder and feeding DALI."""
    spent, history = collections.Counter(), collections.defaultdict(list)

    def timed(phase, function):
        def wrapper(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent[phase] += time.perf_counter() - start
            return result

        return wrapper

    with contextlib.ExitStack() as stack:
        for phase, owner, name in (
            ("drawing", driver, "try_cached_plan"),
            ("drawing", Match, "open"),
            ("drawing", Match, "draw"),
            ("drawing", driver, "_trace_each"),
            ("lowering", Kernels, "write"),
            ("running", running, "run"),
        ):
            stack.enter_context(mock.patch.object(owner, name, timed(phase, getattr(owner, name))))
        for seed in range(rounds):
            torch.manual_seed(seed)
            spent.clear()
            timed("total", call)(value)
            spent["planning"] = spent["lowering"] - spent["running"]
            spent["wrapping"] = spent["total"] - spent["lowering"] - spent["drawing"]
            for phase in PHASES:
                history[phase].append(spent[phase])
    return [statistics.median(history[phase]) for phase in PHASES]


def large_batches(folder):
    """A call and its input, for batches of 256."""
    paths = sorted(write_folder(Path(folder, "photos"), LARGE).glob("*/*"))
    decoders = {"jpeg": dalivision.Decode(), "cached": dalivision.Decode(cache=Path(folder, "cache"))}
    yield f"train, {LARGE}", our_call(WORKLOADS["train"]), usual(LARGE), True
    for name, decode in decoders.items():
        yield f"{name}, {LARGE} paths", dalivision.Compose([decode, *CROP, *NORM]).batch, paths, True


def print_phases(name, call, value, is_batch):
    for _ in range(1 if is_batch else 100):  # until its list has a plan
        output = call(value)
    images = len(output) if output.ndim > 3 else 1
    floor = race({"fill": functools.partial(output.fill_, 1)}, 31)["fill"]
    phases = split(call, value, is_batch, 41)
    serial = sum(phases) - phases[PHASES.index("running")]
    times = (f"{seconds * 1e6 / images:,.1f}" for seconds in (*phases, floor, serial))
    print_row(name, *times, f"{sum(phases) / serial:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS, "large"])
    names = parser.parse_args().workloads
    restart_keeping_memory()
    torch.set_num_threads(1)
    print("Microseconds per image at one thread. The floor is the time to fill the output.\n")
    print_row("Workload", *map(str.capitalize, PHASES), "Floor", "Serial", "Cores fed", is_heading=True)
    for name in names:
        if name == "large":
            with tempfile.TemporaryDirectory() as folder:
                for row in large_batches(folder):
                    print_phases(*row)
        else:
            workload = WORKLOADS[name]
            print_phases(name, our_call(workload), workload.make_input(), workload.call == "each")


if __name__ == "__main__":
    main()
