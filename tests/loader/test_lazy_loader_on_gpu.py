"""The lazy loader with a GPU, from end to end, on the CUDA stand-in."""

import tempfile
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils import data
from torchvision.transforms import v2

import dalivision
from dalivision._backends import replay
from dalivision._base import cuda
from tests.support import styles
from tests.support.lazy_loading import TRAIN, Photos, assert_equal_batches, write_photos
from tests.support.oracle import seed_all
from tests.support.standin.cuda_standin import BadLaunch, HostWait, Launch, Upload
from tests.support.standin.helpers import NEEDS_STANDIN, on, warm_record
from tests.support.standin.order import races
from tests.support.standin.process import on_standin

pytestmark = NEEDS_STANDIN
GPU = torch.device("cuda", 1)
WITH_AND_WITHOUT = pytest.mark.parametrize("num_workers", [0, 2])


def forked(options):
    """The stand-in's process was spawned, so its workers would be too, and would lack the stand-in."""
    return {**options, "multiprocessing_context": "fork" if options.get("num_workers") else None}


def batches_of(kind, dataset, *arguments, **options):
    seed_all(0)
    return list(kind(dataset, *arguments, **forked(options)))


def devices_of(batches):
    return {leaf.device for leaf in torch.utils._pytree.tree_leaves(batches) if torch.is_tensor(leaf)}


def forbid_cuda(worker):
    """Every call of torch.cuda goes through this name. `is_initialized` only reads a flag."""
    cuda.cuda = types.SimpleNamespace(is_initialized=lambda: False)


@WITH_AND_WITHOUT
@pytest.mark.parametrize("style", ["folder", "detection", "frames"])
@on_standin
def test_it_gives_torchs_batches_on_the_gpu_and_no_worker_calls_cuda(style, num_workers):
    with tempfile.TemporaryDirectory() as folder:
        dataset = styles.DATASETS[style](write_photos(Path(folder), 4))
        options = {
            "num_workers": num_workers,
            "collate_fn": dataset.collate_fn,
            "worker_init_fn": forbid_cuda,
        }
        ours = batches_of(
            dalivision.DataLoader, dataset, 2, True, **options, lazy=True, device=GPU, pin_memory=True
        )
        assert devices_of(ours) == {GPU}
        assert_equal_batches(ours, batches_of(data.DataLoader, dataset, 2, True, **options))


@WITH_AND_WITHOUT
@pytest.mark.parametrize("stream", ["default", "side"])
@pytest.mark.parametrize("decoder", ["exact", "nvjpeg"])
@on_standin
def test_a_batch_is_one_launch_and_is_ready_for_the_consumers_stream(decoder, stream, num_workers):
    def epoch():
        with cuda.using(cuda.current_stream(GPU)), on(stream):
            return [images.sum() + labels.sum() for images, labels, _ in loader]

    with tempfile.TemporaryDirectory() as folder:
        options = {"num_workers": num_workers, "persistent_workers": num_workers > 0, "decoder": decoder}
        loader = dalivision.DataLoader(
            Photos(write_photos(Path(folder), 12)), 4, **forked(options), lazy=True, device=GPU
        )
        recording = warm_record(epoch)
    assert not races(recording)
    assert not recording.of(BadLaunch)
    if decoder == "exact":
        assert len(recording.of(Launch)) == 3
        assert [upload.is_pinned for upload in recording.of(Upload)] == [
            True
        ] * 6  # the launch, and the labels
        assert not [wait for wait in recording.of(HostWait) if wait.blocks]


@WITH_AND_WITHOUT
@on_standin
def test_it_tries_again_when_memory_runs_out(num_workers):
    def fail_every_other_time(*arguments, run=replay.on_gpu.run):
        calls.append(1)
        if len(calls) % 2:
            raise RuntimeError("CUDA allocation failed")
        run(*arguments)

    with tempfile.TemporaryDirectory() as folder:
        calls, dataset = [], Photos(write_photos(Path(folder), 8))
        options = {"num_workers": num_workers, "lazy": True, "device": GPU}
        expected = batches_of(dalivision.DataLoader, dataset, 4, **options)
        with mock.patch.object(replay.on_gpu, "run", fail_every_other_time):
            assert_equal_batches(
                batches_of(dalivision.DataLoader, dataset, 4, **options),
                [[x.cpu() for x in each] for each in expected],
            )
    assert len(calls) == 4


@WITH_AND_WITHOUT
@on_standin
def test_a_compose_inside_the_dataset_may_name_a_gpu(num_workers):
    with tempfile.TemporaryDirectory() as folder:
        paths, inner = write_photos(Path(folder), 4), dalivision.Compose(TRAIN.transforms, device=GPU)
        for transform in (inner, v2.Compose([inner])):
            options = {"num_workers": num_workers, "worker_init_fn": forbid_cuda, "lazy": True}
            ours = batches_of(dalivision.DataLoader, Photos(paths, transform), 2, **options)
            assert devices_of(ours) == {GPU}
            assert_equal_batches(ours, batches_of(data.DataLoader, Photos(paths), 2, num_workers=num_workers))


@WITH_AND_WITHOUT
@on_standin
def test_with_pin_memory_the_batch_is_written_into_pinned_memory(num_workers):
    with tempfile.TemporaryDirectory() as folder:
        dataset = Photos(write_photos(Path(folder), 4))
        ours = batches_of(
            dalivision.DataLoader, dataset, 4, num_workers=num_workers, pin_memory=True, lazy=True
        )
        assert all(hasattr(each.untyped_storage(), "is_marked_pinned") for each in ours[0])
        assert_equal_batches(ours, batches_of(data.DataLoader, dataset, 4, num_workers=num_workers))
