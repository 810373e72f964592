"""Trains through accelerate and Lightning, as one rank or under torchrun, and checks what the model gets."""

import os
import sys

import accelerate
import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torchvision.transforms import v2

import dalivision

RANKS = int(os.environ.get("WORLD_SIZE", 1))
# Each image is flat at the level of its label. A second pass through the transform would show.
SAMPLES = [(torch.full((3, 20 + label, 30), label, dtype=torch.uint8), label) for label in range(24)]


def loader(shuffle=True, **options):
    transform = dalivision.Compose([v2.RandomResizedCrop(8), v2.Pad(1), v2.RandomInvert(1)])
    return dalivision.DataLoader(SAMPLES, 4, shuffle, transform=transform, **options)


def labels_of(batch):
    images, labels = batch
    assert images.shape[1:] == (3, 10, 10), images.shape
    assert torch.equal(255 - images[:, 0, 5, 5], labels.byte())
    return labels.tolist()


def assert_is_an_epoch(labels):
    shares = [labels] * RANKS
    if RANKS > 1:
        dist.all_gather_object(shares, labels)
    assert sorted(label for share in shares for label in share) == list(range(24)), shares


def with_accelerate():
    for settings in ({}, {"dispatch_batches": True}, {"split_batches": True}):
        configuration = accelerate.DataLoaderConfiguration(**settings)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
        assert accelerator.num_processes == RANKS
        for options in (
            {},
            {"num_workers": 1},
            {"collate_fn": lambda x: torch.utils.data.default_collate(x)},
        ):
            prepared = accelerator.prepare(loader(**options))
            assert_is_an_epoch([label for batch in prepared for label in labels_of(batch)])
            rest = accelerator.skip_first_batches(prepared, 1)
            assert [labels_of(batch) for batch in rest]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def training_step(self, batch, index):
        self.seen += labels_of(batch)
        return self.layer(torch.ones(1)).sum()

    def predict_step(self, batch, index):
        return labels_of(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": "callbacks" in options}
    return lightning.Trainer(accelerator="cpu", devices=RANKS, **quiet, **options)


def with_lightning(folder):
    share, first, second = 24 // RANKS, Model(), Model()
    steps = share // 4 + 2  # into the second epoch
    saving = ModelCheckpoint(folder, "stopped", every_n_train_steps=steps)
    trainer(max_steps=steps, callbacks=[saving]).fit(first, loader())
    trainer(max_epochs=3).fit(second, loader(), ckpt_path=f"{folder}/stopped.ckpt")
    seen = first.seen + second.seen
    assert_is_an_epoch(seen[:share])
    assert_is_an_epoch(seen[share : 2 * share])
    assert_is_an_epoch(seen[2 * share :])
    assert_is_an_epoch(
        [label for labels in trainer().predict(first, loader(False, key=0)) for label in labels]
    )


if __name__ == "__main__":
    with_accelerate()
    with_lightning(sys.argv[1])
