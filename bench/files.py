"""From image files: the ways to load an epoch, its memory, camera photos, and self-supervised views."""

import functools
import io
import tempfile
from pathlib import Path

import PIL.Image
import torch
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import dalivision
from tests.support.inputs import photo
from tests.support.own_code import LISTS
from tests.support.scenarios import measured_memory

from .table import verify
from .timing import machine, parse_names, print_row, race, restart_keeping_memory
from .workloads import CROP, EVAL, NORM, encode, simclr, usual
from .workloads import PIL as CLASSIC

FILES, BATCH = 1024, 32


def write_folder(root, count):
    files = [encode(image).numpy().tobytes() for image in usual()]
    for number in range(count):
        Path(root, str(number % 10)).mkdir(parents=True, exist_ok=True)
        # Bytes of its own after the end, or the cache would know it from its twins.
        Path(root, str(number % 10), f"{number}.jpg").write_bytes(files[number % len(files)] + b"%d" % number)
    return root


def our_loader(root, steps=(*CROP, *NORM), cache=None):
    """Returns a loader whose dataset yields paths, and whose `transform` decodes them."""
    transform = dalivision.Compose([dalivision.Decode(cache=cache), *steps], lazy=True)
    return dalivision.DataLoader(ImageFolder(root, loader=Path), BATCH, shuffle=True, transform=transform)


def run_epoch(loader):
    return sum(len(labels) for _, labels in loader)


def ways_to_load(root, steps, cache):
    """Returns each way to load a folder through a list for PIL images, by its name. torch's comes first."""
    dataset, from_file = ImageFolder(root, v1.Compose(steps)), [v2.ToPILImage(), *steps]
    options = {"batch_size": BATCH, "shuffle": True, "num_workers": 2, "persistent_workers": True}
    return {
        "torch's loader": DataLoader(dataset, **options),
        "`dalivision.Compose` in torch's loader": DataLoader(
            ImageFolder(root, dalivision.Compose(steps, lazy=True)), **options
        ),
        "`lazy=True`": dalivision.DataLoader(dataset, **options, lazy=True),
        "`lazy=True`, cached": dalivision.DataLoader(dataset, **options, lazy=True, cache=cache),
        "`transform=`": our_loader(root, from_file),
        "`transform=`, cached": our_loader(root, from_file, cache),
    }


def loaders(folder, rounds):
    """An epoch in each way to load, for a stock list and for one with a class of the user's own."""
    root, columns = write_folder(folder / "photos", FILES), []
    for steps in (CLASSIC, [*LISTS["own-pil"][0], *CLASSIC[2:]]):
        ways = ways_to_load(root, steps, folder / "cache")
        epochs = {name: functools.partial(run_epoch, loader) for name, loader in ways.items()}
        seconds = race(epochs, rounds, warms_each_turn=False)
        peer = seconds["torch's loader"]
        columns += [[f"{FILES / x:,.0f}" for x in seconds.values()]]
        columns += [[f"{peer / x:.1f}x" for x in seconds.values()]]
    print_row(
        "Loader", "Stock list, images/s", "Speed-up", "Own class, images/s", "Speed-up", is_heading=True
    )
    for row in zip(ways, *columns, strict=True):
        print_row(*row)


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


TABLES = {"growth": growth, "loaders": loaders, "one-thread": on_one_thread}


def main():
    args = parse_names(__doc__, TABLES, rounds=5)
    restart_keeping_memory()
    print(f"{machine()}.")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.names:
            print()
            TABLES[name](Path(folder), args.rounds)


if __name__ == "__main__":
    main()
