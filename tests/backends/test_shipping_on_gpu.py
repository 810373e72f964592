"""Lowered batches that are computed on a GPU or in pinned memory, on the CUDA stand-in."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from dalivision._backends import replay, shipping
from dalivision._backends.shipping import LoweredBatch
from dalivision._base import cuda
from dalivision._base.threads import Task
from dalivision._io.encoded import BadFileError, Encoded
from dalivision._ir.steps import Crop
from tests.support.files import BROKEN, FILES, by_pil
from tests.support.inputs import noise
from tests.support.lowered import (
    SETTINGS,
    TO_FLOAT,
    assert_all_equal,
    deferred,
    groups_of,
    jpeg,
    jpeg_bytes,
    lowered,
    picture_of,
    pictures_of_every_kind,
    resize,
    sent,
    written_one_by_one,
)
from tests.support.standin.cuda_standin import BadLaunch, HostWait, Launch, Upload
from tests.support.standin.helpers import NEEDS_STANDIN, on, warm_record
from tests.support.standin.order import races
from tests.support.standin.process import on_standin
from tests.support.standin.torch_cuda import record

pytestmark = NEEDS_STANDIN
GPU = torch.device("cuda", 1)
ON_GPU = SETTINGS._replace(device=GPU)
CROP = Crop(5, 7, 60, 70)


def assert_equal_on_gpu(found, expected):
    assert {each.device for each in found} == {GPU}
    assert_all_equal([each.cpu() for each in found], expected)


def batch_with_labels():
    """Returns a lowered batch of eight images and three ordinary tensors, and its expected value."""
    pictures = [picture_of(jpeg(index), CROP, resize(32, 32), TO_FLOAT) for index in range(8)]
    groups, ordinary = groups_of(pictures), [torch.arange(8), torch.empty(0, 4), noise(3, 600, 600)]
    batch = LoweredBatch([*(group.outputs[0] for group in groups), *ordinary], groups, ON_GPU)
    return sent(batch), [*written_one_by_one(pictures), *ordinary]


@pytest.mark.parametrize("decoder", ["exact", "nvjpeg"])
@pytest.mark.parametrize("batch_size", [None, 3])
@on_standin
def test_it_gives_the_cpus_bits_and_lowering_leaves_the_gpu_alone(batch_size, decoder):
    settings, pictures = ON_GPU._replace(batch_size=batch_size, decoder=decoder), pictures_of_every_kind()
    with mock.patch.object(cuda, "cuda", None):
        batch = sent(lowered(pictures, settings))
    recording = warm_record(lambda: batch.compute(settings))
    assert not races(recording)
    assert not recording.of(BadLaunch)
    assert_equal_on_gpu(batch.compute(settings), written_one_by_one(pictures))


@on_standin
def test_a_batch_takes_one_launch_and_two_pinned_copies():
    batch, expected = batch_with_labels()
    recording = warm_record(lambda: [each.sum() for each in batch.compute(ON_GPU)])
    assert len(recording.of(Launch)) == 1
    assert [upload.is_pinned for upload in recording.of(Upload)] == [True, True]
    assert not [wait for wait in recording.of(HostWait) if wait.blocks]
    assert not races(recording)
    assert_equal_on_gpu(found := batch.compute(ON_GPU), expected)
    assert found[8].untyped_storage().nbytes() == expected[8].nbytes


@on_standin
def test_buffers_from_a_helper_thread_can_be_delivered_to_another_stream():
    def step():
        buffers = Task(lambda: batch.run(ON_GPU)).result()
        with cuda.using(cuda.current_stream(GPU)), on("side"):
            cuda.deliver(buffers, cuda.side_stream(GPU))
            return [each.sum() for each in batch.assemble(buffers)]

    batch, _ = batch_with_labels()
    assert not races(warm_record(step))


@on_standin
def test_it_is_tried_again_when_memory_runs_out():
    def fail_once(*arguments, run=replay.on_gpu.run):
        calls.append(1)
        if len(calls) == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        run(*arguments)

    calls, (batch, expected) = [], batch_with_labels()
    batch.compute(ON_GPU)
    with mock.patch.object(replay.on_gpu, "run", fail_once):
        assert_equal_on_gpu(batch.compute(ON_GPU), expected)
    assert len(calls) == 2


@on_standin
def test_the_cpu_computes_for_a_gpu_whose_kernels_are_not_trusted():
    batch, expected = batch_with_labels()
    with mock.patch.object(shipping, "problem_on", lambda device: "a wrong result"), record() as recording:
        found = batch.compute(ON_GPU)
    assert [len(recording.of(kind)) for kind in (Launch, Upload)] == [0, 1]
    assert_equal_on_gpu(found, expected)


@on_standin
def test_refused_files_and_damaged_cache_entries_are_decoded_by_pil():
    with tempfile.TemporaryDirectory() as folder:
        files = [deferred(jpeg_bytes(), cache=folder), Encoded(FILES["GIF"], "a.gif", 97, 131, False), jpeg()]
        batch = sent(lowered([picture_of(file, CROP) for file in files], ON_GPU))
        (entry,) = Path(folder).glob("*/*")
        os.truncate(entry, 100)
        expected = [by_pil(data)[:, 5:65, 7:77] for data in (jpeg_bytes(), FILES["GIF"], jpeg_bytes())]
        assert_equal_on_gpu(batch.compute(ON_GPU), expected)
    with pytest.raises(BadFileError, match=r"a\.png"):
        lowered([picture_of(Encoded(BROKEN["garbled PNG"], "a.png", 97, 131, False))]).compute(ON_GPU)


@on_standin
def test_with_pin_memory_every_tensor_is_in_pinned_memory():
    batch, expected = batch_with_labels()
    found = batch.compute(SETTINGS, pin_memory=True)
    assert all(hasattr(each.untyped_storage(), "is_marked_pinned") for each in found)
    assert_all_equal(found, expected)
