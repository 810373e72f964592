"""dalivision.DataLoader."""

import collections
import contextlib
import gc
import inspect
import json
import multiprocessing
import resource
import threading
import time
from pathlib import Path

import PIL.Image
import pytest
import torch
from torch.utils import data
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from dalivision._driver.pending import PendingBatch
from tests.support import SUPPORT
from tests.support.files import BROKEN, JPEG
from tests.support.inputs import as_pil, detection_sample, noise, photo
from tests.support.loaders import CROP, FLATS, PHOTOS, loader
from tests.support.oracle import EACH_LOWERING, assert_same, seed_all
from tests.support.scenarios import TWO_RANKS, launch


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return iter(FLATS[worker.id :: worker.num_workers] if worker else FLATS)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@pytest.mark.parametrize(
    ("dataset", "options", "labels"),
    [
        (FLATS, {"shuffle": True}, range(23)),
        (
            FLATS,
            {"shuffle": True, "num_workers": 2, "persistent_workers": True, "pin_memory": True},
            range(23),
        ),
        (FLATS, {"drop_last": True}, range(20)),
        (FLATS, {"sampler": data.SubsetRandomSampler([3, 5, 8])}, [3, 5, 8]),
        (FLATS, {"batch_size": 1, "batch_sampler": [[1, 2], [7]]}, [1, 2, 7]),
        (Stream(), {}, range(23)),
        (Stream(), {"num_workers": 2}, range(23)),
    ],
)
def test_each_sample_arrives_once_with_its_label(dataset, options, labels, lowering):
    batches = loader(dataset, lowering=lowering, **{"batch_size": 5, **options})
    for _ in range(2):
        kept = list(iter(batches))
        assert sorted(torch.cat([targets for _, targets in kept]).tolist()) == list(labels)
        assert all((images.cpu() == targets.view(-1, 1, 1, 1)).all() for images, targets in kept)
        assert isinstance(dataset, Stream) or len(kept) == len(batches) == len(iter(batches))


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_a_seed_fixes_the_batches_even_if_the_step_draws(lowering):
    threads = set()

    def foreign(sample):
        threads.add(threading.current_thread())
        return sample[0] + torch.randint(2, (), dtype=torch.uint8), sample[1]

    def epoch(pause):
        seed_all(0)
        seen = []
        for batch in loader(PHOTOS, [foreign, *CROP], lowering, batch_size=3, shuffle=True):
            time.sleep(pause)
            seen.append((batch, torch.rand(3)))
        return seen

    assert_same(epoch(0), epoch(0.05))
    assert threads == {threading.current_thread()}


def test_batches_are_those_of_batch():
    seed_all(0)
    batches = list(loader(PHOTOS, batch_size=4, generator=torch.Generator()))
    seed_all(0)
    assert_same(batches, [dalivision.Compose(CROP).batch(PHOTOS[start : start + 4]) for start in (0, 4, 8)])


def test_the_next_batch_is_computed_while_the_model_works(monkeypatch):
    computed, compute = threading.Semaphore(0), PendingBatch.assemble
    monkeypatch.setattr(
        PendingBatch, "assemble", lambda *arguments: (compute(*arguments), computed.release())[0]
    )
    batches = iter(loader(PHOTOS, batch_size=2))
    next(batches)
    assert computed.acquire(timeout=60)
    assert computed.acquire(timeout=60)


def test_breaking_out_leaks_nothing():
    def break_out():
        for _ in loader(PHOTOS, batch_size=2, num_workers=1):
            break

    gc.collect()
    others = set(multiprocessing.active_children())
    gc.disable()  # reference counting alone has to end them
    try:
        for _ in range(5):
            break_out()
        helpers = [thread for thread in threading.enumerate() if thread.name.startswith("dalivision")]
        for thread in helpers:
            thread.join(30)
        assert not any(thread.is_alive() for thread in helpers)
        assert set(multiprocessing.active_children()) <= others
    finally:
        gc.enable()


class Failing(list):
    def __getitem__(self, index):
        if index == 2:
            raise KeyError("no luck") from OSError()
        return super().__getitem__(index)


FAILURES = {
    "dataset": (Failing(PHOTOS), CROP, KeyError),
    "transform": ([*PHOTOS[:2], (photo(4, 4), 2)], [v2.RandomCrop(16)], ValueError),
    "decoder": ([JPEG, JPEG, BROKEN["garbled PNG"]], [dalivision.Decode(), *CROP], OSError),
}


@pytest.mark.parametrize("is_persistent", [False, True])
@pytest.mark.parametrize("breaks", [True, False], ids=["prefetched", "raised"])
@pytest.mark.parametrize("name", FAILURES)
def test_an_error_keeps_no_worker_alive(name, breaks, is_persistent):
    def leave():
        batches = iter(
            loader(dataset, transforms, batch_size=2, num_workers=1, persistent_workers=is_persistent)
        )
        next(batches)
        if not breaks:
            next(batches)

    (dataset, transforms, error), others = FAILURES[name], set(multiprocessing.active_children())
    gc.disable()
    try:
        with contextlib.suppress(error):
            leave()
            assert breaks
        assert set(multiprocessing.active_children()) <= others
    finally:
        gc.enable()


def test_the_constructor_names_all_of_torchs_arguments():
    ours, theirs = (
        inspect.signature(each.__init__).parameters for each in (dalivision.DataLoader, data.DataLoader)
    )
    assert [(p.name, p.kind, p.default) for p in ours.values()][: len(theirs)] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]
    assert all(p.annotation is not p.empty for p in list(ours.values())[1:])


def test_an_error_comes_at_its_own_batch_and_the_epoch_goes_on():
    batches = iter(loader([*PHOTOS[:2], (photo(4, 4), 2), *PHOTOS[3:5]], [v2.RandomCrop(16)], batch_size=2))
    assert next(batches)[1].tolist() == [0, 1]
    with pytest.raises(ValueError, match="Required crop size"):
        next(batches)
    assert [labels.tolist() for _, labels in batches] == [[4]]


def test_collate_fn_gets_transformed_samples():
    batches = list(
        loader(
            FLATS[:3], [v2.Pad(1)], batch_size=3, collate_fn=lambda samples: [x.shape[1] for x, _ in samples]
        )
    )
    assert batches == [[22, 23, 24]]
    assert [image.shape for image, _ in loader(FLATS[:2], batch_size=None)] == [(3, 16, 16)] * 2


def test_v1_transforms_get_the_first_item():
    dataset = [(as_pil(image), label) for image, label in PHOTOS]
    recipe = [v1.Resize((8, 8)), lambda image: image.convert("L"), v1.ToTensor()]
    for transform in (dalivision.Compose(recipe), v1.Compose(recipe)):
        (batch,) = dalivision.DataLoader(dataset, 10, transform=transform)
        assert_same(
            batch, data.default_collate([(v1.Compose(recipe)(image), label) for image, label in dataset])
        )


def test_without_a_transform_it_is_torchs_loader():
    assert_same(list(dalivision.DataLoader(PHOTOS, 4)), list(data.DataLoader(PHOTOS, 4)))
    with pytest.raises(TypeError, match="transform must be"):
        dalivision.DataLoader(PHOTOS, transform=CROP)


def test_the_distributed_example(tmp_path):
    for number in range(12):
        (tmp_path / "photos" / f"{number:02}").mkdir(
            parents=True
        )  # a class each, so a label names its sample
        as_pil(photo(60, 80, number)).save(tmp_path / "photos" / f"{number:02}" / "photo.jpg")
    example = Path(__file__).parents[2] / "docs" / "train_ddp.py"
    recorder = [SUPPORT / "record_batches.py", tmp_path]
    arguments = [tmp_path / "photos", "--epochs=2", "--batch-size=4"]
    launch([*TWO_RANKS, *recorder, example, *arguments], CUDA_VISIBLE_DEVICES="")

    first, second = (
        [json.loads(line) for line in (tmp_path / f"{rank}.jsonl").read_text().splitlines()] for rank in "01"
    )
    for one, other in zip(first, second, strict=True):
        assert len(one) == len(other) == 6
        assert sorted(label for label, _ in one + other) == list(range(12))
    epochs = [dict(one + other) for one, other in zip(first, second, strict=True)]
    assert len(epochs) == 2
    assert all(epochs[0][label] != epochs[1][label] for label in range(12))


def test_workers_send_a_batch_as_one_block():
    """One descriptor for each tensor would run out, and a view would share its whole data set."""
    dataset = data.TensorDataset(noise(4000, 3, 8, 8), torch.arange(4000))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, hard))
    try:
        batches = list(loader(dataset, [v2.RandomInvert(1)], batch_size=1000, num_workers=1, timeout=120))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert_same(
        [torch.cat(column) for column in zip(*batches, strict=True)], [255 - dataset[:][0], dataset[:][1]]
    )


def test_typed_samples_come_through_workers_whole():
    samples = [
        detection_sample(),
        detection_sample(box_format=list(tv_tensors.BoundingBoxFormat)[-1].name),
        (photo()[:, ::2], torch.zeros(0, 4)),
    ]
    recipe = [v2.RandomHorizontalFlip(1)]
    (batch,) = loader(samples, recipe, batch_size=3, num_workers=1, collate_fn=list)
    assert_same(batch, [v2.Compose(recipe)(sample) for sample in samples])


def test_looking_ahead_does_not_overwrite_a_lone_sample():
    class Refilled(data.IterableDataset):
        def __iter__(self):
            return map(torch.empty(3, 4, 4).fill_, range(3))

    assert [image.max() for image in loader(Refilled(), [v2.CenterCrop(2)], batch_size=None)] == [0, 1, 2]


def test_a_collate_fn_draws_right_after_its_batch():
    def collate(samples):
        return data.default_collate(samples)[0] + torch.rand(1)

    seed_all(0)
    batches = list(loader(PHOTOS, batch_size=5, collate_fn=collate, generator=torch.Generator()))
    seed_all(0)
    assert_same(batches, [collate([v2.Compose(CROP)(s) for s in PHOTOS[at : at + 5]]) for at in (0, 5)])


def test_any_v1_transform_gets_the_first_item():
    pair = collections.namedtuple("pair", "image label")
    (batch,) = loader([pair(*FLATS[3])], [v1.Lambda(lambda image: image * 2)])
    assert (batch.image.unique().tolist(), batch.label.tolist()) == ([6], [3])


@pytest.mark.parametrize("doubling", [v2.Lambda(lambda x: x * 2), lambda x: x * 2, lambda x: x[:1]])
def test_a_callable_that_changes_labels_is_warned_of(doubling):
    with pytest.warns(UserWarning, match="changed a sample's label"):
        list(loader(FLATS[3:4], [doubling]))
    ((images, labels),) = loader(FLATS[3:4], [v2.Lambda(lambda x: x * 2, torch.Tensor)])
    assert (images.max(), labels.tolist()) == (6, [3])


@pytest.mark.parametrize("transform", [v2.RandomHorizontalFlip(0), v2.CenterCrop(4)])
def test_uncollated_views_outlive_the_data_sets_buffer(transform):
    image, label = torch.zeros(3, 8, 8), torch.zeros(())

    class Refilling:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return image.fill_(index), label.fill_(index)

    batches = list(dalivision.DataLoader(Refilling(), 1, collate_fn=list, transform=transform))
    assert [(x.mean().item(), y.item()) for ((x, y),) in batches] == [(n, n) for n in range(4)]


@pytest.mark.parametrize("api", [v1, v2])
def test_none_reaches_the_collate_function(api):
    dataset = [None, (photo(), 1), None, (photo(), 3)]
    (batch,) = dalivision.DataLoader(dataset, 4, collate_fn=list, transform=api.RandomResizedCrop(8))
    assert [sample and (sample[0].shape[-1], sample[1]) for sample in batch] == [None, (8, 1), None, (8, 3)]


def test_a_large_file_is_read_before_the_next_fetch_may_replace_it(tmp_path):
    class Downloads:
        def __len__(self):
            return 24

        def __getitem__(self, index):
            side = 600 if index % 4 else 9
            PIL.Image.new("RGB", (side, side), (index, 0, 0)).save(path := tmp_path / f"{index % 4}.bmp")
            return path

    compose = dalivision.Compose([dalivision.Decode(), v2.Resize(8)], num_threads=1)
    batches = dalivision.DataLoader(Downloads(), 4, transform=compose)
    assert torch.cat(list(batches))[:, 0, 0, 0].tolist() == list(range(24))
