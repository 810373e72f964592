"""The checks of tests/loader/test_frameworks.py. They are apart from it, since these imports are slow."""

import functools
import gc
import multiprocessing
import os
import tempfile
import time
import warnings

import accelerate
import datasets
import lightning
import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torchvision.transforms import v2

import dalivision

# Each image is flat at the level of its label. A second pass through the transform would show.
SAMPLES = [(torch.full((3, 20 + label, 30), label, dtype=torch.uint8), label) for label in range(24)]


def loader(shuffle=True, dataset=SAMPLES, **options):
    transform = dalivision.Compose([v2.RandomResizedCrop(8), v2.Pad(1), v2.RandomInvert(1)])
    return dalivision.DataLoader(dataset, 4, shuffle, transform=transform, **options)


def labels_of(batch):
    images, labels = batch
    assert images.shape[1:] == (3, 10, 10), images.shape
    assert torch.equal(255 - images[:, 0, 5, 5], labels.byte())
    return labels.tolist()


def ranks():
    return int(os.environ.get("WORLD_SIZE", 1))


def assert_is_an_epoch(labels):
    shares = [labels] * ranks()
    if ranks() > 1:
        dist.all_gather_object(shares, labels)
    assert sorted(label for share in shares for label in share) == list(range(24)), shares


def accelerate_gives_each_sample_once(folder):
    for settings in ({}, {"dispatch_batches": True}, {"split_batches": True}):
        configuration = accelerate.DataLoaderConfiguration(**settings)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
        assert accelerator.num_processes == ranks()
        for options in (
            {},
            {"num_workers": 1},
            {"collate_fn": lambda x: torch.utils.data.default_collate(x)},
        ):
            prepared = accelerator.prepare(loader(**options))
            assert_is_an_epoch([label for batch in prepared for label in labels_of(batch)])
            rest = accelerator.skip_first_batches(prepared, 1)
            assert [labels_of(batch) for batch in rest]


class Unreadable(list):
    def __getitem__(self, index):
        if index == 5:
            raise OSError("no luck")
        return super().__getitem__(index)


def accelerate_skips_a_datasets_own_error(folder):
    for options in ({}, {"num_workers": 2}):
        ours = loader(dataset=(dataset := Unreadable(SAMPLES)), on_error="skip", **options)
        prepared = accelerate.Accelerator(cpu=True).prepare(ours)
        for _ in range(2):
            assert sorted(label for batch in prepared for label in labels_of(batch)) == [
                *range(5),
                *range(6, 24),
            ]
        assert ours.skipped == ["index 5"], ours.skipped
        assert ours.dataset is dataset
        prepared.dataset.note = "set through the copy"
        assert (len(prepared.dataset), prepared.dataset[1][1], dataset.note) == (24, 1, prepared.dataset.note)


def accelerate_pins_no_cuda_tensors(folder):
    on_gpu = dalivision.Compose([v2.Pad(1)], device="cuda")
    for transform, pins in ((on_gpu, False), (v2.Compose([on_gpu]), False), (v2.Pad(1), True), (None, True)):
        ours = dalivision.DataLoader(SAMPLES, 4, transform=transform, pin_memory=True)
        assert accelerate.Accelerator(cpu=True).prepare(ours).pin_memory is pins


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
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet["enable_checkpointing"] = "callbacks" in options
    return lightning.Trainer(accelerator="cpu", devices=ranks(), **quiet, **options)


def lightning_gives_each_sample_once(folder):
    share, first, second = 24 // ranks(), Model(), Model()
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


class Recorder(Model):
    """Notes the epoch and the labels of each step, and the epoch of each validation."""

    def training_step(self, batch, index):
        labels = batch["label"] if isinstance(batch, dict) else batch
        self.seen.append((self.current_epoch, labels.tolist()))
        return self.layer(torch.ones(1)).sum()

    def validation_step(self, batch, index):
        self.seen.append((self.current_epoch, "validation"))


def lightning_leaves_each_rank_its_own_generator(folder):
    """Its checkpoint holds only the first rank's state."""

    def fit(path=None, **options):
        generator = torch.Generator().manual_seed(dist.get_rank())
        sampler = torch.utils.data.RandomSampler(range(1000), num_samples=16, generator=generator)
        run = trainer(max_epochs=2, limit_val_batches=0, use_distributed_sampler=False, **options)
        run.fit(model := Recorder(), dalivision.DataLoader(range(1000), 4, sampler=sampler), ckpt_path=path)
        return model.seen

    unbroken = fit(callbacks=[ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)])
    assert fit(f"{folder}/step=2.ckpt") == unbroken[2:]


class Permuting(torch.utils.data.Sampler):
    def __init__(self, permutation):
        self.permutation = permutation

    def __len__(self):
        return 32

    def __iter__(self):
        permutation = getattr(self.permutation, "permutation", self.permutation)
        return iter(permutation(32).tolist())


def fit_with_sampler(sampler, path=None, kind=dalivision.DataLoader, **options):
    run = trainer(max_epochs=3, limit_val_batches=0, **options)
    run.fit(model := Recorder(), kind(range(32), 4, sampler=sampler), ckpt_path=path)
    return model.seen


def lightning_resumes_a_samplers_own_rng(folder):
    """On two ranks, the sampler is inside Lightning's DistributedSamplerWrapper."""
    samplers = [
        lambda: Permuting(np.random.default_rng(0)),
        lambda: torch.utils.data.WeightedRandomSampler(
            [1] * 32, 32, generator=torch.Generator().manual_seed(0)
        ),
    ]
    for number, sampler in enumerate(samplers):
        saving = ModelCheckpoint(f"{folder}/{number}", "{step}", every_n_train_steps=2, save_top_k=-1)
        unbroken = fit_with_sampler(sampler(), callbacks=[saving])
        for step in (8, 10):
            assert fit_with_sampler(sampler(), f"{folder}/{number}/step={step}.ckpt") == unbroken[step:]


def lightning_treats_a_hidden_rng_as_with_torchs_loader(folder):
    def sampler():
        rng = np.random.default_rng(0)
        return Permuting(lambda count: rng.permutation(count))

    fit_with_sampler(
        sampler(), callbacks=[ModelCheckpoint(folder, "saved", every_n_train_steps=10)], max_steps=10
    )
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        ours = fit_with_sampler(sampler(), f"{folder}/saved.ckpt")
    checkpoint, plain = torch.load(f"{folder}/saved.ckpt"), f"{folder}/{os.getpid()}.ckpt"
    checkpoint["loops"]["fit_loop"]["state_dict"] = {}
    torch.save(checkpoint, plain)
    theirs = fit_with_sampler(sampler(), plain, torch.utils.data.DataLoader)
    assert len(ours) == len(theirs)
    if os.environ.get("RANK", "0") == "0":  # the checkpoint has only its indices to compare with
        assert ours == theirs
        assert any("starts its epoch over" in str(each.message) for each in given)


def unbroken_and_resumed(folder, new_loader, checkpoints, **options):
    """What a whole run does, and what a run does from each of these checkpoints of it."""

    def fit(callbacks, path=None):
        run = trainer(max_epochs=3, num_sanity_val_steps=0, callbacks=callbacks, **options)
        run.fit(model := Recorder(), new_loader(), torch.utils.data.DataLoader([0]), ckpt_path=path)
        return model.seen

    folder = tempfile.mkdtemp(dir=folder)
    steps = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken = fit([steps, ModelCheckpoint(folder, "{epoch}", save_top_k=-1)])
    idle = [ModelCheckpoint(folder, save_top_k=0)]
    return unbroken, [fit(idle, f"{folder}/{name}.ckpt") for name in checkpoints]


def lightning_resumes_under_its_limits(folder):
    for options in ({"transform": abs}, {"num_workers": 1, "persistent_workers": True}):
        ours = functools.partial(dalivision.DataLoader, range(20), 2, **options)
        checkpoints = ["step=8", "epoch=0", "step=5", "step=16"]
        unbroken, resumed = unbroken_and_resumed(folder, ours, checkpoints, limit_train_batches=8)
        assert len(unbroken) == 3 * 9
        assert resumed == [unbroken[9:], unbroken[9:], unbroken[5:], unbroken[18:]], resumed


def lightning_resumes_a_stream(folder):
    """Without a limit, Lightning holds a batch that the model has not seen, since it knows no length."""

    def ours():
        rows = datasets.Dataset.from_dict({"label": range(12)}).to_iterable_dataset()
        return dalivision.DataLoader(rows, 4, transform=dict)

    unbroken, resumed = unbroken_and_resumed(folder, ours, ["step=1", "step=2", "epoch=0"])
    assert resumed == [unbroken[1:], unbroken[2:], unbroken[4:]], resumed
    unbroken, resumed = unbroken_and_resumed(folder, ours, ["step=1", "epoch=0"], limit_train_batches=2)
    assert resumed == [unbroken[1:], unbroken[3:]], resumed


def lightning_starts_over_where_it_cannot_resume(folder):
    class Plain(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(12))

    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        unbroken, (resumed,) = unbroken_and_resumed(
            folder, lambda: dalivision.DataLoader(Plain(), 4), ["step=1"]
        )
    assert resumed == unbroken, resumed
    assert any("starts its epoch over" in str(each.message) for each in given)


def lightning_ends_persistent_workers(folder):
    ours = loader(num_workers=2, persistent_workers=True)
    for _ in range(2):
        trainer(max_epochs=2).fit(model := Model(), ours)
        assert_is_an_epoch(model.seen[24:])
        assert not multiprocessing.active_children()


class Flipped(list):
    """A dataset with a transform of its own. Each label says whether its image was lazy."""

    def __getitem__(self, index):
        image, label = SAMPLES[index]
        image = v2.Compose([v2.RandomInvert(1), v2.RandomCrop(10)])(image)
        return image, label, type(image) is not torch.Tensor


def lazy_loader(**options):
    return dalivision.DataLoader(Flipped(SAMPLES), 4, True, num_workers=1, lazy=True, **options)


def lightning_keeps_the_loader_lazy(folder):
    class Checking(Model):
        def training_step(self, batch, index):
            assert batch[2].all() and batch[0].is_contiguous(memory_format=torch.channels_last)
            return super().training_step(batch[:2], index)

    trainer(max_epochs=1).fit(model := Checking(), lazy_loader(memory_format=torch.channels_last))
    assert_is_an_epoch(model.seen)


def accelerate_gives_a_lazy_loaders_samples_once(folder):
    accelerator = accelerate.Accelerator(cpu=True)
    for options in ({}, {"on_error": "skip"}):
        prepared = accelerator.prepare(lazy_loader(**options))
        assert_is_an_epoch([label for batch in prepared for label in labels_of(batch[:2])])
    # As the manual says to keep the gain.
    sampler = torch.utils.data.DistributedSampler(
        SAMPLES, accelerator.num_processes, accelerator.process_index
    )
    kept = dalivision.DataLoader(Flipped(SAMPLES), 4, sampler=sampler, lazy=True, device=accelerator.device)
    assert all(batch[2].all() for batch in kept)
    assert_is_an_epoch([label for batch in kept for label in labels_of(batch[:2])])


def run_rank(rank, count, check, folder):
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    if count > 1:
        os.environ.update({name: str(number) for name, number in numbers.items()})
        os.environ.update(GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")  # the rest of what torchrun sets
        os.environ.update(GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
    check(folder)


def run(name, count, folder, timeout=300):
    """Runs the check of that name on `count` ranks, which are forks of this process."""
    gc.freeze()  # or Lightning's collections walk all that the imports made
    torch.set_num_threads(1)
    arguments, deadline = (count, globals()[name], folder), time.monotonic() + timeout
    context = torch.multiprocessing.start_processes(
        run_rank, arguments, count, join=False, start_method="fork"
    )
    try:
        while not context.join(1):
            assert time.monotonic() < deadline, "it hangs"
    finally:
        for process in context.processes:
            process.kill()
