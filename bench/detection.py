"""A detection recipe, results with their channels last, and the cost of Track."""

import functools

import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision

from .files import collated
from .recipes import over
from .table import verify
from .timing import machine, print_row, race, restart_keeping_memory, rounds_option
from .workloads import CROP, NORM, usual

SSD = [
    v2.RandomPhotometricDistort(),
    v2.RandomZoomOut(fill=117),
    v2.RandomIoUCrop(),
    v2.RandomHorizontalFlip(),
    v2.Resize((300, 300)),
    v2.SanitizeBoundingBoxes(),
    *NORM,
]


def with_boxes():
    """From one to seven for each image, whose sides are a tenth to a half of the image's."""
    generator, samples = torch.Generator().manual_seed(0), []
    for number, image in enumerate(usual()):
        corners, sides = torch.rand(2, number % 7 + 1, 2, generator=generator) * torch.tensor([250, 187])
        boxes = torch.cat([corners, corners + sides.clamp(min=40)], 1)
        boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(375, 500))
        samples.append((tv_tensors.Image(image), {"boxes": boxes, "labels": torch.arange(len(boxes))}))
    return samples


def print_race(name, calls, samples, rounds):
    """The peer's call comes first."""
    other, own = race({call: functools.partial(call, samples) for call in calls}, rounds).values()
    print_row(name, *(f"{each * 1e6 / len(samples):,.0f}" for each in (other, own)), f"{other / own:.2f}x")


def ssd(rounds):
    theirs = functools.partial(over, v2.Compose(SSD))
    ours, samples = functools.partial(dalivision.Compose(SSD, strict=True).batch, collate=False), with_boxes()
    verify(
        "ssd",
        *(lambda x, call=call: torch.stack([y for y, _ in call(x)]) for call in (ours, theirs)),
        samples,
    )
    print_race("ssd, against torchvision", (theirs, ours), samples, rounds)


def formats(rounds):
    def theirs(images):
        return collated(v2.Compose(CROP + NORM), images).contiguous(memory_format=torch.channels_last)

    plain, images = dalivision.Compose(CROP + NORM).batch, usual()
    last = dalivision.Compose(CROP + NORM, memory_format=torch.channels_last).batch
    tracked = dalivision.Compose([dalivision.Track(CROP + NORM)]).batch
    verify("last", last, theirs, images)
    verify("tracked", lambda x: tracked(x)[0], theirs, images)
    print_race("last, against torchvision", (theirs, last), images, rounds)
    print_race("last, against our contiguous batch", (plain, last), images, 3 * rounds)
    print_race("tracked, against our plain batch", (plain, tracked), images, 3 * rounds)


def main():
    rounds = rounds_option(__doc__, 15)
    restart_keeping_memory()
    torch.set_num_threads(1)
    print(f"{machine()}. Microseconds per image at one thread.\n")
    print_row("Workload", "The other", "dalivision", "Speed-up", is_heading=True)
    ssd(rounds)
    formats(rounds)


if __name__ == "__main__":
    main()
