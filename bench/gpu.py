"""Speed on a GPU, as Markdown tables: loaders, a training run, scaling over cores, and single transforms.

It ends within five minutes. A measurement that fails is listed at the end, and the others go on.
"""

import argparse
import contextlib
import functools
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from dalivision._base.machine import cores
from tests.support.inputs import photos

from . import peers
from .files import write_folder
from .gpu_loaders import LOADERS, images_per_second, seconds_per_call
from .isolation import Runner, describe
from .table import our_call, torchvision_calls, verify
from .timing import machine, print_row, restart_keeping_memory
from .workloads import WORKLOADS, encode, usual

BATCHED = ("eval", "train", "simclr", "randaugment", "cifar", "jpeg")
TRANSFORMS = (*BATCHED, "video", "one-4k")
SECTIONS = ("epoch", "training", "scaling")
PEERS = ("torchvision", "kornia", "DALI by hand", "operators='builtin'")
SCALED = ("torchvision", "lazy=True", "lazy=True, nvJPEG")
SECONDS, SECONDS_PER_ROW = 270, 90  # the first row may have to compile the kernels
FAILED = "failed"


def input_of(name, count):
    if name not in BATCHED:
        return WORKLOADS[name].make_input()
    images = photos(count, 32, 32) if name == "cifar" else usual(count)
    return list(map(encode, images)) if name == "jpeg" else images


def gpu_seconds(call):
    """Returns the GPU's own time for a call. The GPU is kept waiting until the host has queued all of it."""
    times = []
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(200_000_000)
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times)


def measure_transform(name, place, args):
    """Returns the cells of a workload's row, and a line for each peer that failed."""
    warnings.simplefilter("ignore", DeprecationWarning)  # DALI's RandAugment warns of its own operators
    workload, device, budget = WORKLOADS[name], args.device, args.seconds / 6
    workload = workload._replace(call="each") if name in BATCHED else workload
    host = input_of(name, args.batch)
    value = host.to(device) if place == "GPU" else host
    options = {"device": device, "decoder": "nvjpeg" if place == "files, nvJPEG" else "exact"}
    ours, is_loose = our_call(workload, **options), options["decoder"] == "nvjpeg"
    verify(name, ours, torchvision_calls(workload)[0], host[:16] if name in BATCHED else host, is_loose)
    theirs = torchvision_calls(WORKLOADS[name], device)[0]
    makers = {
        "torchvision": lambda: lambda: theirs(value if name == "jpeg" else value.to(device)),
        "operators='builtin'": lambda: functools.partial(
            our_call(workload, operators="builtin", **options), value
        ),
    }
    if name in BATCHED:
        makers["DALI by hand"] = lambda: peers.dali(name, value, device, min(cores(), 4))
        if place != "host":
            makers["kornia"] = lambda: peers.kornia(name, value, device)
    seconds, ratios, failures = seconds_per_call(lambda: ours(value), budget), {}, []
    scale = 1e6 / (len(host) if name == "jpeg" or host.ndim > 3 else 1)
    own = f"{gpu_seconds(lambda: ours(value)) * scale:.1f}" if place == "GPU" and device != "cpu" else ""
    for peer, make in makers.items():
        try:
            ratios[peer] = f"{seconds_per_call(make(), budget) / seconds:.1f}x"
        except Exception as error:
            ratios[peer] = FAILED
            failures.append(f"{name}, {place}, {peer}: {describe(error)}")
    return [f"{seconds * scale:.1f}", own, *(ratios.get(peer, "") for peer in PEERS)], failures


def print_transforms(runner, names, args):
    print("\nMicroseconds per image, and each peer's time over ours.\n")
    print_row("Workload", "Input", "dalivision", "The GPU's part", *PEERS, is_heading=True)
    for name in names:
        for place in ("files", "files, nvJPEG") if name == "jpeg" else ("GPU", "host"):
            result = runner.call(f"{name}, {place}", measure_transform, name, place, args)
            cells, failures = result or ([FAILED, *[""] * (1 + len(PEERS))], [])
            runner.failures += failures
            print_row(name, place, *cells)


def print_loaders(title, names, rate_of):
    print()
    print_row(title, "Images a second", "Over torchvision", is_heading=True)
    rates = {}
    for name in names:
        rates[name] = rate = rate_of(name)
        ratio = f"{rate / rates['torchvision']:.1f}x" if rate and rates["torchvision"] else ""
        print_row(name, as_cell(rate), ratio)


def as_cell(rate):
    return FAILED if rate is None else f"{rate:,.0f}"


def print_sections(runner, root, args):
    @functools.cache
    def rate_of(name, count=args.cores, trains=False):
        label = f"{name}, on {count} core(s)" + ", training" * trains
        return runner.call(label, images_per_second, name, root, count, trains, args)

    if "epoch" in args.workloads:
        names = [name for name in LOADERS if name != "no loading"]
        print_loaders(f"Loading JPEGs on {args.cores} core(s)", names, lambda name: rate_of(name, args.cores))
    if "training" in args.workloads:
        names = [*SCALED, "DALI by hand", "no loading"]
        print_loaders("Training ResNet-18", names, functools.partial(rate_of, trains=True))
    if "scaling" in args.workloads:
        print("\nImages a second.\n")
        print_row("Cores", *SCALED, is_heading=True)
        for count in (count for count in (1, 2, 4, 8, 16) if count <= args.cores):
            print_row(count, *(as_cell(rate_of(name, count)) for name in SCALED))


def machine_with(device):
    if device != "cpu" and not torch.cuda.is_available():
        raise RuntimeError("torch finds no GPU")
    return machine(device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    everything = [*SECTIONS, *TRANSFORMS]
    parser.add_argument("workloads", nargs="*", default=everything, help=f"any of {', '.join(everything)}")
    parser.add_argument(
        "--device",
        default="cuda:0",
        choices=["cuda:0", "cpu"],
        help="cpu only tries this script out. Choose another GPU with CUDA_VISIBLE_DEVICES",
    )
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--cores", type=int, default=min(cores(), 16))
    parser.add_argument("--seconds", type=float, default=1.5, help="for which each row is timed")
    args = parser.parse_args()
    if unknown := set(args.workloads) - {*SECTIONS, *WORKLOADS}:
        parser.error(f"there is no workload {min(unknown)!r}")
    restart_keeping_memory()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Runner(SECONDS, SECONDS_PER_ROW)) as runner,
    ):
        if (description := runner.call("the machine", machine_with, args.device)) is None:
            parser.error(runner.failures[0])
        print(f"{description}, at a batch of {args.batch}.")
        print_sections(runner, write_folder(Path(folder), 8 * args.batch), args)
        if names := [name for name in args.workloads if name not in SECTIONS]:
            print_transforms(runner, names, args)
    print("", *(f"- Failed: {failure}" for failure in runner.failures), sep="\n")
    return bool(runner.failures)


if __name__ == "__main__":
    sys.exit(main())
