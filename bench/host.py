"""The host's time for each sample, which no number of cores and no GPU can shorten.

The images are so small that their pixels cost next to nothing.
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import default_collate
from torchvision.io import decode_jpeg, read_file
from torchvision.transforms import v2

import dalivision
from tests.support.inputs import photos

from .table import verify
from .timing import machine, print_row, race, restart_keeping_memory
from .workloads import NORM, crop, encode, randaugment, simclr

SAMPLES, FEW = 256, 16
RECIPES = {"train": [*crop(8), *NORM], "simclr": simclr(8, 3), "randaugment": randaugment(8)}


def pairs(images):
    return [(image.clone() if torch.is_tensor(image) else image, n) for n, image in enumerate(images)]


def loop(compose, load, samples):
    return default_collate([compose(load(image), label) for image, label in samples])


def on_the_cpu(folder, rounds):
    paths = [Path(folder, f"{number}.jpg") for number in range(SAMPLES)]
    for path, image in zip(paths, photos(SAMPLES, 24, 32), strict=True):
        path.write_bytes(encode(image).numpy().tobytes())
    tensors = pairs(photos(SAMPLES, 12, 16))
    rows = {name: (recipe, recipe, lambda image: image, tensors) for name, recipe in RECIPES.items()}
    few = {f"few-{name}": (*row[:3], tensors[:FEW]) for name, row in rows.items()}
    train = RECIPES["train"]
    rows["jpeg"] = (
        [dalivision.Decode(), *train],
        train,
        lambda path: decode_jpeg(read_file(path)),
        pairs(paths),
    )
    rows = {f"host-{name}": row for name, row in rows.items()} | few
    print_row("Workload", "torchvision", "dalivision", "Speed-up", is_heading=True)
    for name, (our_recipe, their_recipe, load, samples) in rows.items():
        calls = (
            functools.partial(loop, v2.Compose(their_recipe), load),
            dalivision.Compose(our_recipe).batch,
        )
        verify(name, *(lambda x, call=call: call(x)[0] for call in reversed(calls)), samples)
        contenders = {call: functools.partial(call, samples) for call in calls}
        theirs, ours = race(contenders, rounds, SAMPLES // len(samples)).values()
        print_row(
            name,
            f"{theirs * 1e6 / len(samples):,.0f}",
            f"{ours * 1e6 / len(samples):.1f}",
            f"{theirs / ours:.1f}x",
        )


def on_the_standin(rounds):
    """The process's CPU time on all its threads, without the driver's cost. No kernel is executed."""
    from tests.support.standin import torch_cuda
    from tests.support.standin.cuda_standin import Copy, Launch, Upload

    samples = pairs(photos(SAMPLES, 12, 16))
    torch_cuda.install(only_where_cuda_is_current=True)
    dalivision.Compose(RECIPES["train"], device="cuda").batch(samples)  # the check at first use needs them
    torch_cuda.execute(None)
    print_row("Workload", "CPU path", "GPU path", "Ratio", "Launches", "Copies", is_heading=True)
    for name, recipe in RECIPES.items():
        calls = {
            x: functools.partial(dalivision.Compose(recipe, device=x).batch, samples) for x in ("cpu", "cuda")
        }
        cpu, gpu = race(calls, rounds, 4, time.process_time).values()
        with torch_cuda.record() as recording:
            calls["cuda"]()
        counts = len(recording.of(Launch)), len(recording.of(Copy)) + len(recording.of(Upload))
        print_row(
            f"gpu-{name}", *(f"{x * 1e6 / SAMPLES:.1f}" for x in (cpu, gpu)), f"{gpu / cpu:.1f}", *counts
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--standin", action="store_true", help="time the GPU branch, on the CUDA stand-in")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    restart_keeping_memory()
    torch.set_num_threads(1)
    print(f"{machine()}. Microseconds per sample at one thread.\n")
    if args.standin:
        on_the_standin(args.rounds)
    else:
        with tempfile.TemporaryDirectory() as folder:
            on_the_cpu(folder, args.rounds)


if __name__ == "__main__":
    main()
