"""Lists with users' own code: `batch` on 32 images, against torchvision's loop."""

import argparse
import functools

import torch
from torchvision.transforms import v2

import dalivision
from tests.support.inputs import as_pil
from tests.support.own_code import LISTS

from .files import collated
from .recipes import V1_NORM
from .table import verify
from .timing import machine, print_row, race, restart_keeping_memory
from .workloads import CROP, NORM, usual


def centred(image):
    return image - image.min()


# No step of these can wait, since each callable reads the pixels.
EAGER = [centred, CROP[0], centred, CROP[1], centred]
ROWS = LISTS | {"needs-pixels": (EAGER, False, False), "needs-pixels, lazy": (EAGER, False, True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    restart_keeping_memory()
    torch.set_num_threads(1)
    print(f"{machine()}. Microseconds per image at one thread.\n")
    print_row("Workload", "torchvision", "dalivision", "Speed-up", is_heading=True)
    for name in args.names:
        recipe, takes_pil, lazy = ROWS[name]
        recipe = [*recipe, *(V1_NORM if takes_pil else NORM)]
        images = list(map(as_pil if takes_pil else torch.clone, usual()))
        calls = functools.partial(collated, v2.Compose(recipe)), dalivision.Compose(recipe, lazy=lazy).batch
        verify(name, calls[1], calls[0], images)
        theirs, ours = race({call: functools.partial(call, images) for call in calls}, args.rounds).values()
        print_row(name, *(f"{x * 1e6 / len(images):,.0f}" for x in (theirs, ours)), f"{theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
