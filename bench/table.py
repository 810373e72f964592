"""Prints each workload's speed-up over torchvision at its best, with other libraries beside it."""

import argparse
import collections
import functools

import torch
from torch.utils.data import default_collate
from torchvision.io import decode_jpeg
from torchvision.transforms import v2

import dalivision
from dalivision._cli.check import compare

from . import peers
from .timing import machine, print_row, race, restart_keeping_memory, seed_all
from .workloads import WORKLOADS


def layouts(value):
    """The input as it is and, if it is a tensor of pixels, with its channels interleaved."""
    if not torch.is_tensor(value):
        return [value]
    return [value, value.movedim(-3, -1).contiguous().movedim(-1, -3)]


def torchvision_calls(workload, device="cpu"):
    """The ways to get the workload's result from torchvision. The first is the oracle."""
    is_encoded = isinstance(workload.recipe[0], dalivision.Decode)
    compose = v2.Compose(workload.recipe[is_encoded:])

    def loop(samples):
        if is_encoded:
            samples = decode_jpeg(samples, device=device)
        return default_collate([compose(sample) for sample in samples])

    return {"shared": [compose], "each": [loop], "fixed": [compose, loop]}[workload.call]


def our_call(workload, **options):
    compose = dalivision.Compose(workload.recipe, **options)
    return compose.batch if workload.call == "each" else compose


def verify(name, ours, oracle, value, is_loose=False):
    seed_all(0)
    mine, state = ours(value), torch.get_rng_state()
    seed_all(0)
    verdict = compare(mine, oracle(value), is_loose)
    if not (verdict.passes and torch.equal(state, torch.get_rng_state())):
        raise SystemExit(f"{name}: the result is not torchvision's ({verdict}), so it is not timed")


def measure(name, args):
    """Microseconds per image. Of several forms, a peer's fastest counts, and our slowest."""
    workload = WORKLOADS[name]
    values, theirs = layouts(workload.make_input()), torchvision_calls(workload)
    groups = {"torchvision": theirs, "ours": [our_call(workload)]}
    for value in values:
        verify(name, groups["ours"][0], theirs[0], value)
    if not args.quick:
        groups["builtin"] = [our_call(workload, operators="builtin")]
    contenders = {
        (group, way, layout): functools.partial(call, value)
        for group, calls in groups.items()
        for way, call in enumerate(calls)
        for layout, value in enumerate(values)
    }
    others = {"albumentations": peers.albumentations(name, values[0], 1)}
    others["kornia"] = None if args.quick else peers.kornia(name, values[0], "cpu")
    contenders |= {(group,): call for group, call in others.items() if call}

    images = len(values[0]) if workload.call == "each" or getattr(values[0], "ndim", 0) > 3 else 1
    repeats = 1 if workload.call != "shared" or name == "one-4k" else 100 if images == 1 else 8
    seconds = race(contenders, args.rounds, repeats)
    forms = collections.defaultdict(list)
    for (group, *_), time in seconds.items():
        forms[group].append(time * 1e6 / images)
    return {group: (max if group == "ours" else min)(times) for group, times in forms.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--quick", action="store_true", help="leave out kornia and DALI's built-in operators")
    args = parser.parse_args()
    restart_keeping_memory()
    torch.set_num_threads(1)

    print(f"{machine()}. Microseconds per image at one thread, and their time over ours.\n")
    shown = {"torchvision": "Speed-up", "albumentations": "Over albumentations"}
    shown |= {} if args.quick else {"kornia": "Over kornia", "builtin": "Over DALI's operators"}
    print_row("Workload", "torchvision", "dalivision", *shown.values(), is_heading=True)
    for name in args.workloads:
        times = measure(name, args)
        ratios = [f"{times[peer] / times['ours']:.1f}x" if peer in times else "" for peer in shown]
        print_row(name, f"{times['torchvision']:,.0f}", f"{times['ours']:,.0f}", *ratios)


if __name__ == "__main__":
    main()
