"""The lazy loader with broken files, dying workers, interrupts and long runs."""

import gc
import io
import itertools
import os
import resource
import signal
import threading

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils import data
from torchvision import transforms as v1

import dalivision
from dalivision._base import randomness
from dalivision._lazy import hooks
from dalivision._trace import budget
from tests.support import styles
from tests.support.lazy_loading import (
    TRAIN,
    Photos,
    assert_equal_batches,
    assert_same_epochs,
    epochs_of,
    open_descriptors,
    write_photos,
)
from tests.support.loaders import WORKERS
from tests.support.oracle import seed_all

WITH_AND_WITHOUT = pytest.mark.parametrize("num_workers", [0, 2])


def with_bad_tables(contents):
    """Its markers are sound, but its first Huffman table is not."""
    start = contents.index(b"\xff\xc4") + 5
    return contents[:start] + b"\xff" * 16 + contents[start + 16 :]


class Retrying(Photos):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index)
        except OSError:
            return self[(index + 1) % len(self)]


@WITH_AND_WITHOUT
def test_a_broken_file_raises_inside_the_datasets_own_try(num_workers, tmp_path):
    paths = write_photos(tmp_path)
    paths[1].write_bytes(paths[1].read_bytes()[:-300])
    paths[3].write_bytes(b"")
    paths[4].unlink()
    paths[6].write_text("<html>")
    with PIL.Image.open(paths[0]) as image:
        image.save(png := io.BytesIO(), "PNG")
    paths[8].write_bytes(png.getvalue()[:200] + bytes(50) + png.getvalue()[250:])
    labels = [batch[1].tolist() for batch in assert_same_epochs(Retrying(paths), 10, num_workers=num_workers)]
    assert labels == [[0, 2, 2, 5, 5, 5, 7, 7, 9, 9]] * 2


@WITH_AND_WITHOUT
def test_a_file_that_fails_only_when_decoded_raises_in_the_loop_with_its_name(num_workers, tmp_path):
    paths = write_photos(tmp_path)
    paths[5].write_bytes(with_bad_tables(paths[5].read_bytes()))
    batches = iter(dalivision.DataLoader(Photos(paths), 4, num_workers=num_workers, lazy=True))
    assert next(batches)[1].tolist() == [0, 1, 2, 3]
    with pytest.raises(OSError, match=r"5\.jpg"):
        next(batches)
    assert next(batches)[1].tolist() == [8, 9]


def needs_pixels(samples):
    images, labels, _ = data.default_collate(samples)
    return images.cumsum(-1).diff(prepend=torch.zeros_like(images[..., :1])), labels


@WITH_AND_WITHOUT
@pytest.mark.parametrize("collate_fn", [None, styles.zip_samples, needs_pixels])
def test_skipping_leaves_out_bad_files_with_their_labels(collate_fn, num_workers, tmp_path):
    paths, transform = write_photos(tmp_path), v1.Compose([v1.CenterCrop(30), v1.ToTensor()])
    paths[0].write_bytes(paths[0].read_bytes()[:-300])
    for index in (2, 3, 4, 5, 7):
        paths[index].write_bytes(with_bad_tables(paths[index].read_bytes()))
    options = {"num_workers": num_workers, "collate_fn": collate_fn}
    loader = dalivision.DataLoader(Photos(paths, transform), 3, **options, lazy=True, on_error="skip")
    expected = data.DataLoader(Photos(paths, transform), batch_sampler=[[1], [6, 8], [9]], **options)
    assert_equal_batches([batch[:2] for batch in loader], [batch[:2] for batch in expected])
    assert loader.skipped == [str(paths[index]) for index in (0, 2, 3, 4, 5, 7)]
    assert "Of 1 samples" in str(loader.explain())


class Shredding(Photos):
    def __getitem__(self, index):
        copy = self.paths[index].with_suffix(f".{os.getpid()}.jpg")
        copy.write_bytes(self.paths[index].read_bytes())
        with PIL.Image.open(copy) as opened:
            image = opened.convert("RGB")
        copy.write_bytes(self.paths[0].read_bytes()) if index % 2 else copy.unlink()
        return TRAIN(image)


@WITH_AND_WITHOUT
def test_a_file_that_is_deleted_or_rewritten_after_it_was_opened_gives_its_old_pixels(num_workers, tmp_path):
    assert_same_epochs(Shredding(write_photos(tmp_path)), 4, num_workers=num_workers)


class Dying(Photos):
    def __getitem__(self, index):
        if index == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


@pytest.mark.full
def test_a_worker_that_dies_raises(tmp_path):
    with pytest.raises((RuntimeError, OSError, EOFError)):
        list(dalivision.DataLoader(Dying(write_photos(tmp_path)), 2, num_workers=2, lazy=True))


class Failing(Photos):
    error = None

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index == 5 and self.error:
            error, self.error = self.error, None
            raise error
        return sample


@WITH_AND_WITHOUT
def test_a_datasets_error_comes_at_its_batch_and_leaves_no_hook(num_workers, tmp_path):
    (dataset := Failing(write_photos(tmp_path))).error = KeyError("of the dataset")
    batches = iter(dalivision.DataLoader(dataset, 4, num_workers=num_workers, lazy=True))
    next(batches)
    with pytest.raises(KeyError, match="of the dataset"):
        next(batches)
    assert hooks.unhooked(PIL.Image.open).__code__ is PIL.Image.open.__code__
    assert next(batches)[1].tolist() == [8, 9]


def saved(loader):
    torch.save({"loader": loader.state_dict(), "rng": randomness.global_states()}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed(loader, state):
    seed_all(99)
    loader.load_state_dict(state["loader"])
    randomness.set_global_states(state["rng"])
    return loader


@pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
@pytest.mark.parametrize("taken", [1, 3, 4])
def test_it_resumes_exactly(taken, workers, tmp_path):
    dataset = Photos(write_photos(tmp_path))
    seed_all(0)
    expected = [*(plain := data.DataLoader(dataset, 3, True, **workers)), *plain]
    seed_all(0)
    loader = dalivision.DataLoader(dataset, 3, True, **workers, lazy=True)
    before = list(itertools.islice(loader, taken))
    later = resumed(dalivision.DataLoader(dataset, 3, True, **workers, lazy=True), saved(loader))
    assert_equal_batches([*before, *later, *later], expected)


def test_it_resumes_exactly_after_ctrl_c(tmp_path):
    dataset, before = Failing(write_photos(tmp_path)), []
    seed_all(0)
    expected = list(data.DataLoader(dataset, 2))
    seed_all(0)
    dataset.error, loader = KeyboardInterrupt(), dalivision.DataLoader(dataset, 2, lazy=True)
    with pytest.raises(KeyboardInterrupt):
        before.extend(loader)
    assert hooks.unhooked(PIL.Image.open).__code__ is PIL.Image.open.__code__
    later = resumed(dalivision.DataLoader(dataset, 2, lazy=True), saved(loader))
    assert_equal_batches([*before, *later], expected)


@WITH_AND_WITHOUT
def test_large_sources_are_computed_early_to_the_same_batches(num_workers, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "MAX_HELD_BYTES", 20_000)
    transform = v1.Compose(
        [lambda image: PIL.Image.fromarray(np.array(image)), v1.Resize((8, 8)), v1.ToTensor()]
    )
    assert_same_epochs(Photos(write_photos(tmp_path), transform), 10, num_workers=num_workers)


def usage(workers):
    """The resident memory of all processes, and the main one's descriptors, threads and shared mappings."""
    gc.collect()
    pids = ["self", *(worker.pid for worker in workers)]
    pages = sum(int(open(f"/proc/{pid}/statm").read().split()[1]) for pid in pids)  # noqa: SIM115
    with open("/proc/self/maps") as maps:
        shared = sum("memfd:" in line or "/dev/shm/torch" in line for line in maps)
    descriptors = open_descriptors() + sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids[1:])
    return pages * resource.getpagesize() / 2**20, descriptors, len(os.listdir("/proc/self/task")), shared


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning")
@pytest.mark.parametrize(
    ("count", "batch_size", "size", "persists"),
    [
        (96, 16, (375, 500), True),
        (96, 16, (375, 500), False),
        (320, 320, (375, 500), True),
        (16, 8, (1190, 1580), True),
    ],
    ids=["usual", "new workers", "large batches", "large images"],
)
def test_resources_level_off(count, batch_size, size, persists, tmp_path):
    dataset = Photos(write_photos(tmp_path, 16, size) * (count // 16), styles.train_list())
    loader = dalivision.DataLoader(
        dataset, batch_size, True, num_workers=2, persistent_workers=persists, lazy=True
    )
    history, labels = [], []
    for _ in range(20):
        labels += [batch[1] for batch in loader]  # kept labels must not keep their batches' blocks
        history.append(usage(loader._iterator._workers if persists else []))
    early, late = (list(map(max, zip(*part, strict=True))) for part in (history[3:10], history[13:]))
    assert late[0] < early[0] + 40, history
    assert all(after <= before + 2 for before, after in zip(early[1:], late[1:], strict=True)), history
    assert threading.active_count() < 10


def test_it_takes_nothing_from_dev_shm(tmp_path, monkeypatch):
    """So it works in a container's 64 MB, whatever the size of the files."""

    def refuse(*arguments, **keywords):
        raise RuntimeError("No space left on device")

    for name in ("_new_using_fd_cpu", "_share_fd_cpu_", "_new_using_filename_cpu", "_share_filename_cpu_"):
        monkeypatch.setattr(torch.UntypedStorage, name, refuse)
    dataset = Photos(write_photos(tmp_path))
    with pytest.raises(RuntimeError, match="No space left"):
        list(data.DataLoader(dataset, 4, num_workers=1))
    assert len(epochs_of(dalivision.DataLoader(dataset, 4, num_workers=1, timeout=60, lazy=True))[0]) == 6
