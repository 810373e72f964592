"""The loader's `key` and `on_error`, the mistakes that it notices, and the company that it runs in."""

import itertools
import logging
import os
import threading
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import FakeData
from torchvision.transforms import v2

import dalivision
from tests.support import scenarios
from tests.support.files import BROKEN, JPEG, encode
from tests.support.inputs import as_pil, noise
from tests.support.loaders import CROP, FLATS, PHOTOS, loader
from tests.support.oracle import assert_same, seed_all

DECODING = [dalivision.Decode(), v2.RandomResizedCrop(16)]
TRACINGS = pytest.mark.parametrize(
    "recipe", [DECODING, [*DECODING, v2.RandomOrder(CROP)]], ids=["once", "in turn"]
)


def flat_files(folder, count, broken):
    """(path, label) pairs. Each picture is flat at ten times its label."""
    for label in range(count):
        whole = encode(PIL.Image.new("L", (40, 30), 10 * label % 256), "PNG")
        (folder / f"{label}.png").write_bytes(broken.get(label, whole))
    return [(folder / f"{label}.png", label) for label in range(count)]


def test_key_gives_a_lambda_the_image_alone():
    def two_views(image):
        return [v2.CenterCrop(8)(image), v2.CenterCrop(4)(image)]

    with pytest.warns(UserWarning, match="key=0"):
        list(dalivision.DataLoader(PHOTOS, 5, transform=two_views))
    assert_same(
        list(dalivision.DataLoader(PHOTOS, 5, transform=two_views, key=0)),
        list(data.DataLoader([(two_views(image), label) for image, label in PHOTOS], 5)),
    )


@pytest.mark.parametrize("code", [lambda x: x.clamp(0, 9), lambda x: x / 2, v2.Lambda(lambda x: x.float())])
def test_a_callable_that_fails_on_the_pair_is_told_of_key(code):
    with pytest.raises((AttributeError, TypeError), match="key=0"):
        list(dalivision.DataLoader(PHOTOS, 5, transform=dalivision.Compose([v2.CenterCrop(8), code])))


def test_a_transform_that_the_data_set_has_too_is_warned_of():
    transform = dalivision.Compose([v2.ToImage()])
    with pytest.warns(UserWarning, match="applied twice"):
        dalivision.DataLoader(data.Subset(FakeData(4, transform=transform), [0]), transform=transform)


@pytest.mark.parametrize("batch_size", [2, 5])
def test_key_gives_a_v1_list_its_item_of_a_dict(batch_size):
    rows = [{"label": label, "image": as_pil(image)} for image, label in PHOTOS]
    recipe = v1.Compose([v1.Resize((8, 8)), v1.ToTensor()])
    with pytest.raises(TypeError, match='key="image"'):
        list(dalivision.DataLoader(rows, batch_size, transform=recipe))
    assert_same(
        list(dalivision.DataLoader(rows, batch_size, transform=recipe, key="image")),
        list(data.DataLoader([{**row, "image": recipe(row["image"])} for row in rows], batch_size)),
    )
    with pytest.raises(KeyError, match="'label', 'image'"):
        list(dalivision.DataLoader(rows, batch_size, transform=recipe, key="picture"))


@pytest.mark.parametrize(
    "arguments", [{"on_error": "ignore"}, {"key": []}, {"key": True}, {"transform": None, "key": 0}]
)
def test_nonsense_options_are_refused(arguments):
    with pytest.raises((TypeError, ValueError), match=r"key|on_error"):
        dalivision.DataLoader(PHOTOS, **{"transform": v2.Pad(1), **arguments})


def test_a_batch_from_upstream_is_warned_of():
    with pytest.warns(UserWarning, match="give the loader a batch_size"):
        list(loader([(noise(8, 3, 20, 20), torch.arange(8))], CROP, batch_size=None))
    with (
        pytest.warns(UserWarning, match="a batch_size"),
        pytest.raises(ValueError, match="several image files"),
    ):
        list(loader([([JPEG] * 8, list(range(8)))], DECODING, batch_size=None))


@pytest.mark.parametrize(
    "collate", [data.default_collate, lambda x: dict(enumerate(data.default_collate(x)))]
)
def test_a_collated_batch_from_upstream_is_refused(collate):
    class Collating(list):
        def __getitems__(self, indices):
            return collate([self[index] for index in indices])

    with pytest.raises(TypeError, match="returned a collated batch"):
        list(loader(Collating(PHOTOS), batch_size=5))


def test_mixup_in_the_list_is_told_where_it_belongs():
    with pytest.raises((TypeError, ValueError), match=r"images, labels = mixup\(images, labels\)"):
        list(loader(PHOTOS, [*CROP, v2.MixUp(num_classes=10)], batch_size=5))


@TRACINGS
@pytest.mark.parametrize("num_workers", [0, 1])
def test_skipping_leaves_out_only_the_bad_samples(recipe, num_workers, tmp_path, caplog):
    broken = {1: BROKEN["truncated"], 6: BROKEN["garbled PNG"], 12: b"", 13: b"", 14: b"", 15: b"text"}
    dataset = flat_files(tmp_path, 20, broken)
    dataset[17][0].unlink()
    batches = loader(dataset, recipe, batch_size=4, on_error="skip", num_workers=num_workers)
    for _ in range(2):
        epoch = list(batches)
        assert [labels.tolist() for _, labels in epoch] == [
            [0, 2, 3],
            [4, 5, 7],
            [8, 9, 10, 11],
            [16, 18, 19],
        ]
        assert all((images == 10 * labels.view(-1, 1, 1, 1)).all() for images, labels in epoch)
    assert batches.skipped == [str(dataset[label][0]) for label in (*broken, 17)]
    logged = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    logged = [line for line in logged if line.startswith("skipping")]  # kernels may be compiled meanwhile
    assert [name in line for name, line in zip(batches.skipped, logged, strict=True)] == [True] * 7


def test_skipping_covers_a_data_set_that_opens_its_own_files(tmp_path):
    class Opening(list):
        def __getitem__(self, index):
            path, label = super().__getitem__(index)
            return v2.functional.to_image(PIL.Image.open(path)), label

    batches = loader(Opening(flat_files(tmp_path, 6, {2: b"text"})), batch_size=6, on_error="skip")
    assert [labels.tolist() for _, labels in batches] == [[0, 1, 3, 4, 5]]
    assert batches.skipped == ["index 2"]


@TRACINGS
@pytest.mark.parametrize("count", [20, 2000])
def test_skipping_stops_when_the_disk_is_gone(recipe, count, tmp_path):
    batches = loader(
        [(tmp_path / f"{n}.jpg", n) for n in range(count)], recipe, batch_size=8, on_error="skip"
    )
    with pytest.raises(OSError, match="too many to skip"):
        list(batches)
    assert len(batches.skipped) == min(count, 256)


class Files(data.IterableDataset):
    def __init__(self, samples):
        self.samples, self.position = samples, 0

    def __iter__(self):
        while self.position < len(self.samples):
            self.position += 1
            yield self.samples[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("is_old", [False, True], ids=["state of today", "state without counts"])
@pytest.mark.parametrize(("kind", "name"), [(list, "index 100"), (Files, "sample 100 of an epoch")])
def test_skipping_counts_on_after_a_resume(kind, name, is_old):
    samples = [(JPEG, label) for label in range(100)] + [(b"text", 100)]
    first, second = (loader(kind(samples), DECODING, batch_size=10, on_error="skip") for _ in range(2))
    list(itertools.islice(first, 10))
    state = first.state_dict()
    if is_old:
        state["epoch"].pop("tally", None)
    second.load_state_dict(state)
    assert (list(second), second.skipped) == ([], [name])


def test_bad_files_before_a_resume_count_towards_the_limit():
    samples = [(b"text" if label % 20 else JPEG, label) for label in range(400)]
    first, second = (loader(samples, DECODING, batch_size=20, on_error="skip") for _ in range(2))
    list(itertools.islice(first, 12))
    second.load_state_dict(first.state_dict())
    with pytest.raises(OSError, match="of the last 256 files"):
        next(iter(second))


class Unreadable(list):
    """Sample 5 cannot be read, and sample 7 cannot be decoded. Sample 0 waits until 8 has been asked for."""

    def __init__(self, waits=False):
        super().__init__((b"text" if label == 7 else JPEG, label) for label in range(12))
        self.is_late = torch.multiprocessing.Event() if waits else None

    def __getitem__(self, index):
        if self.is_late and index in (0, 8):
            self.is_late.set() if index else self.is_late.wait(30)
        if index == 5:
            raise OSError("no luck")
        return super().__getitem__(index)


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_sampler": np.arange(12).reshape(3, 4)},
        {"batch_sampler": torch.arange(12).view(3, 4), "num_workers": 1},
        {"batch_sampler": np.arange(12).reshape(12, 1)},
        {"batch_size": None},
        {
            "batch_sampler": [[0, 1, 2, 3], [4, 5, 6, 7], [9], [8, 10, 11]],
            "num_workers": 2,
            "in_order": False,
        },
    ],
)
def test_a_skipped_sample_is_named_by_its_own_index(arguments):
    batches = loader(Unreadable(waits="in_order" in arguments), DECODING, on_error="skip", **arguments)
    labels = torch.cat([torch.as_tensor(labels).view(-1) for _, labels in batches])
    assert sorted(labels.tolist()) == [0, 1, 2, 3, 4, 6, 8, 9, 10, 11]
    assert batches.skipped == ["index 5", "index 7"]


def test_skipping_hides_no_other_error():
    with pytest.raises(ValueError, match="Required crop size"):
        list(loader([(JPEG, 0)], [dalivision.Decode(), v2.RandomCrop(999)], on_error="skip"))


def test_a_refused_sample_is_named_by_its_files(tmp_path):
    pairs = [(path, path, "a caption") for path, _ in flat_files(tmp_path, 3, {})]
    PIL.Image.new("L", (9, 9)).save(small := tmp_path / "small.png")
    pairs[1] = (pairs[1][0], str(small), "a caption")
    recipe = [dalivision.Decode(key=0), dalivision.Decode(key=1, mode="mask"), v2.RandomCrop(8)]
    with pytest.raises(ValueError, match=r"(?s)multiple HxW.*holds '[^']*/1.png', '[^']*/small.png'\.$"):
        list(loader(pairs, recipe, batch_size=3))


def after_the_main_thread():
    def consume():
        threading.main_thread().join()
        print([len(labels) for _, labels in loader([(JPEG, 0)] * 10, DECODING, batch_size=4)])

    threading.Thread(target=consume).start()


def test_a_thread_that_outlives_the_main_one_gets_all_batches():
    assert "[4, 4, 2]" in scenarios.run(after_the_main_thread)


def fork_in_mid_epoch():
    for num_workers in (0, 2):
        workers = {"num_workers": num_workers, "multiprocessing_context": "fork" if num_workers else None}
        seed_all(0)
        expected = list(loader(FLATS, batch_size=4, shuffle=True, **workers))[1:]
        seed_all(0)
        batches = iter(loader(FLATS, batch_size=4, shuffle=True, **workers))
        next(batches)
        if (child := os.fork()) == 0:
            try:
                assert_same(list(batches), expected)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert_same(list(batches), expected)


def test_an_epoch_goes_on_in_a_forked_child():
    scenarios.run_forked(fork_in_mid_epoch)


def epochs_of_many_files(folder):
    path = Path(folder, "photo.jpg")
    path.write_bytes(JPEG)
    peaks = []
    for count in (2000, 2000, 20_000):
        with scenarios.measured_memory() as memory:
            assert (
                sum(len(labels) for _, labels in loader([(path, 0)] * count, DECODING, batch_size=64))
                == count
            )
        peaks.append(memory.peak)
    assert peaks[2] < peaks[1] + 10e6, peaks


def test_ten_times_the_files_take_no_more_memory(tmp_path):
    scenarios.run_forked(epochs_of_many_files, tmp_path)
