"""Lists with users' own code: `batch` on 32 images, against torchvision's loop."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torchvision.transforms import v2

import dalivision
from tests.support import styles
from tests.support.inputs import as_pil
from tests.support.own_code import LISTS, SometimesIoUCrop
from tests.support.tensor_styles import STYLES

from .detection import SSD, with_boxes
from .recipes import V1_NORM
from .table import verify
from .timing import machine, print_row, race, restart_keeping_memory
from .workloads import CROP, NORM, usual


class Row(NamedTuple):
    """A list of transforms, and a function that makes its samples. A tuple is passed as arguments."""

    recipe: list
    make_samples: Callable[[], list]
    lazy: bool = True
    collates: bool = True


def tensors():
    return list(map(torch.clone, usual()))


def pil_images():
    return list(map(as_pil, usual()))


def with_plain_boxes():
    return [(image, styles.boxes_for(image, index)) for index, image in enumerate(pil_images())]


def with_masks():
    return [(image, styles.mask_for(image.size)) for image in pil_images()]


def centred(image):
    return image - image.min()


def through_numpy(image):
    return torch.from_numpy(np.array(image)[:224, :224].copy()).permute(2, 0, 1)


ROWS = {
    name: Row([*recipe, *(V1_NORM if takes_pil else NORM)], pil_images if takes_pil else tensors, lazy)
    for name, (recipe, takes_pil, lazy) in LISTS.items()
} | {
    "multicrop": Row([styles.MultiCrop()], pil_images),
    "detection": Row([styles.detection], with_plain_boxes, collates=False),
    "segmentation": Row([styles.segmentation], with_masks),
    "tiles": Row([styles.Tiles()], pil_images),
    "own-iou-crop": Row([*SSD[:2], SometimesIoUCrop(0.8), *SSD[3:]], with_boxes, collates=False),
}
ROWS |= {name: Row(recipe, lambda make=make: make(tensors())) for name, (recipe, make) in STYLES.items()}
# No step of these can wait, since each callable reads the pixels. They are timed with `lazy` and without.
NEED_PIXELS = {
    "needs-pixels": Row([centred, CROP[0], centred, CROP[1], centred, *NORM], tensors),
    "needs-pixels-once": Row([*CROP, centred, *NORM], tensors),
    "needs-numpy": Row([through_numpy, *NORM], pil_images),
}


def in_torchvision(row, samples):
    compose = v2.Compose(row.recipe)
    results = [compose(*sample) if type(sample) is tuple else compose(sample) for sample in samples]
    return torch.utils.data.default_collate(results) if row.collates else results


def in_dalivision(row, unpack):
    return functools.partial(
        dalivision.Compose(row.recipe, lazy=row.lazy).batch, collate=row.collates, unpack=unpack
    )


def pixels_of(call, samples):
    """Returns all images of a call's result as one tensor."""
    leaves = torch.utils._pytree.tree_leaves(call(samples))
    return torch.cat(
        [x.flatten() for x in leaves if torch.is_tensor(x) and x.ndim > 2 and x.is_floating_point()]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*ROWS, *NEED_PIXELS])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy with other work")
    args = parser.parse_args()
    restart_keeping_memory()
    torch.set_num_threads(1)
    print(f"{machine()}. Microseconds per image at one thread.\n")
    print_row("Workload", "torchvision", "dalivision", "Speed-up", is_heading=True)
    for name in args.names:
        row = (ROWS | NEED_PIXELS)[name]
        samples = row.make_samples()
        rows = {name: row._replace(lazy=False), f"{name}, lazy": row} if name in NEED_PIXELS else {name: row}
        peer = functools.partial(in_torchvision, row)
        calls = {label: in_dalivision(each, type(samples[0]) is tuple) for label, each in rows.items()}
        for label, call in calls.items():
            verify(label, functools.partial(pixels_of, call), functools.partial(pixels_of, peer), samples[:8])
        contenders = {
            label: functools.partial(call, samples) for label, call in (calls | {None: peer}).items()
        }
        times = race(contenders, args.rounds, clock=time.process_time if args.cpu_time else time.perf_counter)
        for label in calls:
            figures = (f"{x * 1e6 / len(samples):,.0f}" for x in (times[None], times[label]))
            print_row(label, *figures, f"{times[None] / times[label]:.1f}x")


if __name__ == "__main__":
    main()
