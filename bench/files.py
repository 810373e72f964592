"""Whole jobs from image files: an epoch, camera photos, and the views of self-supervised training."""

import functools
import io
import tempfile
from pathlib import Path

import PIL.Image
import torch
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import dalivision
from tests.support.inputs import photo
from tests.support.own_code import LISTS
from tests.support.scenarios import measured_memory

from .table import verify
from .timing import machine, print_row, race, restart_keeping_memory, rounds_option
from .workloads import CROP, EVAL, NORM, encode, simclr, usual
from .workloads import PIL as CLASSIC

FILES, BATCH = 2000, 64


def write_folder(root, count):
    files = [encode(image).numpy().tobytes() for image in usual()]
    for number in range(count):
        Path(root, str(number % 10)).mkdir(parents=True, exist_ok=True)
        # Bytes of its own after the end, or the cache would know it from its twins.
        Path(root, str(number % 10), f"{number}.jpg").write_bytes(files[number % len(files)] + b"%d" % number)
    return root


def our_loader(root, batch_size=BATCH, device=None, **options):
    transform = dalivision.Compose([dalivision.Decode(**options), *CROP, *NORM], device=device)
    return dalivision.DataLoader(
        ImageFolder(root, loader=Path), batch_size, shuffle=True, transform=transform
    )


def run_epoch(loader):
    return sum(len(labels) for _, labels in loader)


def in_workers(root, transform, **options):
    dataset = ImageFolder(root, transform=transform, **options)
    return torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, num_workers=2)


def epoch(folder, rounds):
    root = write_folder(folder / "photos", FILES)
    loaders = {
        "torchvision's v1 Compose, two workers": in_workers(root, v1.Compose(CLASSIC)),
        "dalivision.Compose in its place": in_workers(root, dalivision.Compose(CLASSIC)),
        "with Decode, in dalivision.DataLoader": our_loader(root),
        "the same with a cache, after the first epoch": our_loader(root, cache=folder / "cache"),
    }
    print_epochs(loaders, rounds)


def ladder(folder, rounds):
    """The steps of the page on migration, for a list with a class of the user's own."""
    root, recipe = write_folder(folder / "photos", FILES), [*LISTS["own-pil"][0], *CLASSIC[2:]]

    def from_files(**options):
        return dalivision.Compose([dalivision.Decode(**options), v2.ToPILImage(), *recipe], lazy=True)

    def in_our_loader(transform):
        return dalivision.DataLoader(ImageFolder(root, loader=Path), BATCH, shuffle=True, transform=transform)

    loaders = {
        "torchvision, two workers": in_workers(root, v1.Compose(recipe)),
        "1. dalivision.Compose": in_workers(root, dalivision.Compose(recipe)),
        "2. lazy=True": in_workers(root, dalivision.Compose(recipe, lazy=True)),
        "3. Decode": in_workers(root, from_files(), loader=Path),
        "4. dalivision.DataLoader": in_our_loader(from_files()),
        "5. cache=": in_our_loader(from_files(cache=folder / "cache")),
    }
    print_epochs(loaders, rounds)


def print_epochs(loaders, rounds):
    seconds = race({name: functools.partial(run_epoch, loader) for name, loader in loaders.items()}, rounds)
    print_row("Loader", "Seconds", "Speed-up", is_heading=True)
    for name, time in seconds.items():
        print_row(name, f"{time:.2f}", f"{next(iter(seconds.values())) / time:.1f}x")


def growth(folder, rounds):
    print_row("Files", "Seconds", "Most memory added, MB", is_heading=True)
    for count in (FILES, 10 * FILES):
        loader = our_loader(write_folder(folder / str(count), count))
        with measured_memory() as memory:
            (seconds,) = race({count: functools.partial(run_epoch, loader)}, rounds // 2 + 1).values()
        print_row(f"{count:,}", f"{seconds:.2f}", f"{memory.peak / 1e6:.0f}")


def opened(file):
    return PIL.Image.open(io.BytesIO(file)).convert("RGB")


def camera():
    """A reduced decoding gives other pixels than a full one, so it is checked against Decode in v2."""
    files = [encode(photo(3000, 4000, index)).numpy().tobytes() for index in range(4)] * 4
    recipe, theirs = (
        [dalivision.Decode(min_size=512), *EVAL],
        v1.Compose([opened, v1.Resize(256), v1.CenterCrop(224), *CLASSIC[2:]]),
    )
    ours = dalivision.Compose(recipe).batch
    verify("camera", ours, functools.partial(collated, v2.Compose(recipe)), files)
    return files, functools.partial(collated, theirs), ours


def views():
    files = [encode(image).numpy().tobytes() for image in usual(16)]
    each = [v2.Compose(simclr(224))] * 2 + [v2.Compose(simclr(96))] * 8
    ours = dalivision.Compose([dalivision.Decode(), dalivision.Views(each)]).batch
    theirs = functools.partial(collated, v2.Compose([opened, v2.ToImage(), dalivision.Views(each)]))
    for place in (0, -1):
        verify("views", *(lambda x, call=call, at=place: call(x)[at] for call in (ours, theirs)), files)
    return files, theirs, ours


def collated(compose, files):
    return default_collate(list(map(compose, files)))


def on_one_thread(folder, rounds):
    torch.set_num_threads(1)
    print_row("Workload", "PIL and torchvision, ms per file", "dalivision", "Speed-up", is_heading=True)
    for workload in (camera, views):
        files, *calls = workload()
        theirs, ours = race({call: functools.partial(call, files) for call in calls}, rounds).values()
        print_row(
            workload.__name__,
            *(f"{each * 1e3 / len(files):.1f}" for each in (theirs, ours)),
            f"{theirs / ours:.1f}x",
        )


def main():
    rounds = rounds_option(__doc__, 5)
    restart_keeping_memory()
    print(f"{machine()}.")
    with tempfile.TemporaryDirectory() as folder:
        for table in (growth, epoch, ladder, on_one_thread):
            print()
            table(Path(folder), rounds)


if __name__ == "__main__":
    main()
