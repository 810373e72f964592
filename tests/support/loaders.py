"""Datasets, streams and loaders that several of the loader's tests use."""

import io

import pytest
import torch
from torch.utils import data
from torchvision.transforms import v2

import dalivision
from tests.support.inputs import photo
from tests.support.oracle import LOWERINGS

CROP = [v2.RandomResizedCrop(16), v2.RandomHorizontalFlip()]
# Each image is flat, at the level of its label.
FLATS = [(torch.full((3, 20 + label, 30), label, dtype=torch.uint8), label) for label in range(23)]
PHOTOS = [(photo(40, 50, label), label) for label in range(10)]
WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
READ = []


def own_share(count):
    worker = data.get_worker_info()
    return range(count)[worker.id :: worker.num_workers] if worker else range(count)


class Keeping(data.IterableDataset):
    """As with Hugging Face's, every pass starts from the state that was loaded."""

    start = position = 0

    def __iter__(self):
        self.position = self.start
        for label in own_share(12)[self.start :]:
            self.position += 1
            yield {"label": label}

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


class Counting(data.IterableDataset):
    """It counts its own epochs, and that part of a loaded state has to last."""

    epoch = position = 0

    def __iter__(self):
        while self.position < len(own_share(12)):
            self.position += 1
            yield {"label": 100 * self.epoch + own_share(12)[self.position - 1]}
        self.epoch, self.position = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


def loader(dataset, transforms=CROP, lowering="kernels", **options):
    return dalivision.DataLoader(
        dataset, transform=dalivision.Compose(transforms, **LOWERINGS[lowering]), **options
    )


def rows(shards):
    for shard in shards:
        for label in range(3 * shard, 3 * shard + 3):
            READ.append(label)
            yield {"label": label}


def hugging_face():
    datasets = pytest.importorskip("datasets")
    return datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [0, 1, 2, 3]})


def with_noise(row):
    return {**row, "noise": torch.rand(())}


def labels(batches):
    return [label for batch in batches for label in batch["label"].tolist()]


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
