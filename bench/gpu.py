"""Speed on a GPU, beside torchvision and kornia on that GPU and a pipeline written by hand in DALI."""

import argparse
import functools
import os
import statistics
import tempfile
import warnings
from pathlib import Path

import torch
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from tests.support.inputs import photos

from . import peers
from .files import our_loader, write_folder
from .table import our_call, torchvision_calls, verify
from .timing import machine, print_row, race, restart_keeping_memory
from .workloads import PIL as CLASSIC
from .workloads import WORKLOADS, encode, usual

BATCHED = ("eval", "train", "simclr", "randaugment", "cifar", "jpeg")
PEERS = ("torchvision", "kornia", "DALI by hand", "operators='builtin'")
CORES = len(os.sched_getaffinity(0))


def input_of(name, count):
    if name not in BATCHED:
        return WORKLOADS[name].make_input()
    images = photos(count, 32, 32) if name == "cifar" else usual(count)
    return list(map(encode, images)) if name == "jpeg" else images


def gpu_seconds(call, rounds):
    """The GPU's own time. It is kept waiting until the host has queued all of the call."""
    times = []
    for _ in range(rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(200_000_000)
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times)


def print_workload(name, place, args):
    workload, device = WORKLOADS[name], args.device
    workload = workload._replace(call="each") if name in BATCHED else workload
    host = input_of(name, args.batch)
    value = host.to(device) if place == "GPU" else host
    ours = functools.partial(our_call(workload, device=device), value)
    # nvJPEG does not give libjpeg's bits.
    verify(name, lambda _: ours(), torchvision_calls(workload)[0], host, is_loose=name == "jpeg")
    theirs = torchvision_calls(WORKLOADS[name], device)[0]
    calls = {
        "ours": ours,
        "torchvision": lambda: theirs(value if name == "jpeg" else value.to(device)),
        "operators='builtin'": functools.partial(
            our_call(workload, device=device, operators="builtin"), value
        ),
    }
    if name in BATCHED:
        calls["DALI by hand"] = peers.dali(name, value, device, min(CORES, 4))
        if place != "host":
            calls["kornia"] = peers.kornia(name, value, device)
    seconds = race(calls, args.rounds, repeats=4)
    images = len(host) if name == "jpeg" or host.ndim > 3 else 1
    is_there = place == "GPU" and device != "cpu"
    own = f"{gpu_seconds(ours, args.rounds) * 1e6 / images:.1f}" if is_there else ""
    ratios = [f"{seconds[peer] / seconds['ours']:.1f}x" if peer in seconds else "" for peer in PEERS]
    print_row(name, place, f"{seconds['ours'] * 1e6 / images:.1f}", own, *ratios)


def print_epoch(root, args):
    def run(loader):
        for images, _ in loader:
            images.to(args.device, non_blocking=True)

    dataset, is_gpu = ImageFolder(root, transform=v1.Compose(CLASSIC)), args.device != "cpu"
    workers = {"num_workers": CORES, "pin_memory": is_gpu, "persistent_workers": True}
    loaders = {
        f"torchvision, {CORES} workers": torch.utils.data.DataLoader(dataset, args.batch, True, **workers),
        "dalivision.DataLoader, on the CPU": our_loader(root, args.batch),
        "dalivision.DataLoader, on the GPU": our_loader(root, args.batch, args.device),
        "DALI by hand": peers.dali_loader(root, args.batch, args.device, CORES),
    }
    seconds = race({name: functools.partial(run, loader) for name, loader in loaders.items()}, 3)
    print_row("An epoch of JPEGs", "Images a second", is_heading=True)
    for name, time in seconds.items():
        print_row(name, f"{len(dataset) / time:,.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*BATCHED, "video", "one-4k", "epoch"])
    parser.add_argument("--device", default="cuda:0", help="cuda:N; or cpu, which only tries this script out")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    restart_keeping_memory()
    warnings.simplefilter("ignore", DeprecationWarning)  # DALI's RandAugment warns of its own operators
    if args.device != "cpu":
        torch.cuda.set_device(args.device)
    print(f"{machine(args.device)}. Microseconds per image, and each peer's time over ours.\n")
    print_row("Workload", "Input", "dalivision", "The GPU's part", *PEERS, is_heading=True)
    for name in filter("epoch".__ne__, args.workloads):
        for place in ["files"] if name == "jpeg" else ["GPU", "host"]:
            print_workload(name, place, args)
    if "epoch" in args.workloads:
        print()
        with tempfile.TemporaryDirectory() as folder:
            print_epoch(write_folder(Path(folder), 50 * args.batch), args)


if __name__ == "__main__":
    main()
