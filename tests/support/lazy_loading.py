"""Compares `DataLoader(lazy=True)` with torch's loader, and the datasets that several tests do that on."""

import io
import itertools
import os
import random

import numpy as np
import PIL.Image
import torch
from torch.utils import data
from torchvision import transforms as v1

import dalivision
from dalivision._base.containers import flatten, is_same_structure
from tests.support.inputs import as_pil, photo
from tests.support.oracle import random_state, seed_all
from tests.support.styles import MEAN, STD, open_rgb

TRAIN = v1.Compose(
    [v1.RandomResizedCrop(24), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)]
)
OUR_OPTIONS = ("device", "memory_format", "decoder", "cache")


def write_photos(root, count=10, size=(60, 80)):
    """JPEGs of several sizes, in ImageFolder's layout."""
    paths = []
    for index in range(count):
        (path := root / str(index % 2) / f"{index}.jpg").parent.mkdir(parents=True, exist_ok=True)
        as_pil(photo(size[0] + index % 5, size[1] + 3 * (index % 4), index)).save(path)
        paths.append(path)
    return paths


class Photos(data.Dataset):
    """It draws from all three global RNGs."""

    def __init__(self, paths, transform=TRAIN):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(open_rgb(self.paths[index])), index, random.random() + np.random.rand()


class Stream(data.IterableDataset):
    """Opened images wait in a shuffle buffer, so they outlive the batch in which they were opened."""

    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        worker, buffer = data.get_worker_info(), []
        for index in (
            range(len(self.paths))[worker.id :: worker.num_workers] if worker else range(len(self.paths))
        ):
            buffer.append((PIL.Image.open(io.BytesIO(self.paths[index].read_bytes())), index))
            if len(buffer) > 2:
                image, label = buffer.pop(random.randrange(3))
                yield {"image": TRAIN(image), "label": label}
        yield from ({"image": TRAIN(image), "label": label} for image, label in buffer)


def epochs_of(loader, count=2, seed=0):
    """Each batch, with the RNG states after it. The loop draws too, as a model would."""
    seed_all(seed)
    batches = itertools.chain.from_iterable(itertools.repeat(loader, count))
    return [(batch, torch.rand(1).item(), random_state()) for batch in batches], random_state()


def assert_equal_batches(ours, theirs, tolerance=0.0):
    (our_leaves, our_structure), (their_leaves, their_structure) = (
        flatten(x, deep=True) for x in (ours, theirs)
    )
    assert is_same_structure(our_structure, their_structure)
    for mine, other in zip(our_leaves, their_leaves, strict=True):
        assert type(mine) is type(other)
        if isinstance(other, torch.Tensor):
            assert vars(mine) == vars(other)
            limit = tolerance if other.ndim > 2 and other.dtype is not torch.int64 else 0
            torch.testing.assert_close(mine.cpu().data, other.data, rtol=0, atol=limit)
        else:
            np.testing.assert_equal(
                *(np.asarray(x) if isinstance(x, PIL.Image.Image) else x for x in (mine, other))
            )


def assert_same_epochs(make_dataset, *arguments, tolerance=0.0, count=2, **options):
    """Returns our batches. `make_dataset` is a dataset, or a function for one that has state."""

    def epochs(loader_class, options):
        dataset = make_dataset() if callable(make_dataset) else make_dataset
        options = {
            name: value() if name in ("generator", "sampler") else value for name, value in options.items()
        }
        return epochs_of(loader_class(dataset, *arguments, **options), count)

    ours = epochs(dalivision.DataLoader, {**options, "lazy": True})
    theirs = epochs(data.DataLoader, {name: x for name, x in options.items() if name not in OUR_OPTIONS})
    assert [each[1:] for each in ours[0]] == [each[1:] for each in theirs[0]], "the RNG is used otherwise"
    assert ours[1] == theirs[1]
    assert ours[0]
    for (mine, *_), (other, *_) in zip(ours[0], theirs[0], strict=True):
        assert_equal_batches(mine, other, tolerance)
    return [batch for batch, *_ in ours[0]]


def assert_stays_lazy(dataset, *arguments, **options):
    explanation = dalivision.DataLoader(dataset, *arguments, **options, lazy=True).explain()
    assert (explanation.forced, explanation.images[1]) == ([], 0), explanation
    assert explanation.images[0]


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))
