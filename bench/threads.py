"""How much a second thread gains, beside what the machine itself has to give at the time."""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch

from .table import our_call
from .timing import machine, print_row, race, restart_keeping_memory, rounds_option
from .workloads import WORKLOADS


def main():
    rounds = rounds_option(__doc__, 31)
    # glibc unmaps another thread's empty heap whatever it is told, and the control allocates there.
    restart_keeping_memory(MALLOC_ARENA_MAX="1")
    torch.set_num_threads(1)
    # Two unrelated calls at once, with next to no Python in them, show the most that two cores give.
    alone, batches = our_call(WORKLOADS["eval"]), [WORKLOADS["eval"].make_input() for _ in range(2)]
    print(f"{machine()}.\n")
    print_row("Workload", "One thread, ms", "Two threads, ms", "Gain", "The machine's gain", is_heading=True)
    with ThreadPoolExecutor(2) as pool:
        controls = {
            "in turn": lambda: [alone(batch) for batch in batches],
            "at once": lambda: list(pool.map(alone, batches)),
        }
        for name in ("eval", "video", "train", "simclr", "jpeg", "one-4k"):
            workload = WORKLOADS[name]
            value = workload.make_input()
            calls = {n: functools.partial(our_call(workload, num_threads=n), value) for n in (1, 2)}
            one, two, in_turn, at_once = race(calls | controls, rounds, repeats=6).values()
            print_row(
                name, f"{one * 1e3:.2f}", f"{two * 1e3:.2f}", f"{one / two:.2f}x", f"{in_turn / at_once:.2f}x"
            )


if __name__ == "__main__":
    main()
