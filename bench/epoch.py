"""Times an epoch over a folder of 2,000 JPEGs, against the usual ImageFolder with two workers."""

import tempfile
from pathlib import Path

import torch
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import dalivision

from .timing import machine, print_row, race, restart_keeping_memory, rounds_option
from .workloads import PIL, WORKLOADS, encode, usual

FILES, BATCH = 2000, 64


def main():
    rounds = rounds_option(__doc__, 5)
    restart_keeping_memory()
    with tempfile.TemporaryDirectory() as root:
        files = [encode(image).numpy().tobytes() for image in usual()]
        for number in range(FILES):
            Path(root, str(number % 10)).mkdir(exist_ok=True)
            Path(root, str(number % 10), f"{number}.jpg").write_bytes(files[number % len(files)])

        def in_workers(transform, **options):
            dataset = ImageFolder(root, transform=transform, **options)
            return torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, num_workers=2)

        decoding = dalivision.Compose(WORKLOADS["jpeg"].recipe)
        loaders = {
            "torchvision's v1 Compose, two workers": in_workers(v1.Compose(PIL)),
            "dalivision.Compose in its place": in_workers(dalivision.Compose(PIL)),
            "with Decode, two workers": in_workers(decoding, loader=Path),
            "with Decode, in dalivision.DataLoader": dalivision.DataLoader(
                ImageFolder(root, loader=Path), BATCH, shuffle=True, transform=decoding
            ),
        }
        epochs = {name: lambda it=it: sum(len(labels) for _, labels in it) for name, it in loaders.items()}
        seconds = race(epochs, rounds)
    print(f"{machine()}.\n")
    print_row("Loader", "Seconds", "Speed-up", is_heading=True)
    for name, time in seconds.items():
        print_row(name, f"{time:.2f}", f"{next(iter(seconds.values())) / time:.1f}x")


if __name__ == "__main__":
    main()
