"""Files on their way to a GPU, with each decoder, on the CUDA stand-in."""

import contextlib
import io
import os
import tempfile
from unittest import mock

import pytest
import torch
from torchvision.transforms import v2

import dalivision
from dalivision import Compose, Decode, Views
from dalivision._backends.cuda import running
from dalivision._backends.dali import pool
from dalivision._backends.render import render
from dalivision._base.options import Settings
from dalivision._io.encoded import Encoded
from dalivision._ir.picture import Picture
from dalivision._ir.steps import Crop
from tests.support.inputs import as_pil, photo
from tests.support.jpegs import ODD_FILES, PLAIN_JPEGS
from tests.support.standin.cuda_standin import (
    DaliRun,
    HostWait,
    Launch,
    NvjpegDecode,
    Upload,
    happens_before,
)
from tests.support.standin.helpers import (
    CROP,
    DECODERS,
    EACH_WAY,
    NEEDS_STANDIN,
    NORM,
    RECIPES,
    assert_same_on_both_devices,
    jpeg,
    warm_record,
)
from tests.support.standin.order import races
from tests.support.standin.process import on_standin
from tests.support.standin.torch_cuda import record

pytestmark = NEEDS_STANDIN


def files_given_to_nvjpeg(recording):
    return sum(call.images for call in recording.of(NvjpegDecode))


@contextlib.contextmanager
def files_decoded_on_the_cpu():
    """Yields a list that gets an item for each."""
    decoded, run = [], pool.run

    def counted(graph, inputs, *args, **kwargs):
        decoded.extend(inputs.get("encoded", ()) if graph.gpu is None else ())
        return run(graph, inputs, *args, **kwargs)

    with mock.patch.object(pool, "run", counted):
        yield decoded


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("recipe", ["none", "train", "stages", "a thin crop"])
@on_standin
def test_by_default_every_file_gives_the_cpus_bits(recipe, threads):
    files = [make() for make in (PLAIN_JPEGS | ODD_FILES).values()] * 4  # more than one run of the decoder
    steps = {"none": [], "a thin crop": [v2.RandomCrop((20, 3))], **RECIPES}[recipe]
    recording = assert_same_on_both_devices(
        [Decode(), *steps], lambda t, _: [t.batch(files), t(files[0])], num_threads=threads, strict=True
    )
    assert not files_given_to_nvjpeg(recording)


@EACH_WAY
@on_standin
def test_by_default_only_the_kept_windows_go_up_in_one_pinned_copy(operators):
    recipe, files = [Decode(), v2.CenterCrop((16, 32))], [jpeg(n) for n in range(8)]
    compose, results = Compose(recipe, device="cuda", operators=operators), []
    recording = warm_record(lambda: results.append(compose.batch(files)))
    (upload,) = recording.of(Upload)
    assert upload.is_pinned
    assert 0 <= upload.nbytes - results[-1].nbytes < 2048  # the jobs
    assert not files_given_to_nvjpeg(recording)
    assert torch.equal(results[-1].cpu(), Compose(recipe).batch(files))


@EACH_WAY
@pytest.mark.parametrize("through", ["batch", "loader"])
@on_standin
def test_the_host_decodes_the_next_batches_without_waiting_for_the_gpu(through, operators):
    compose = Compose([Decode(), *RECIPES["train"]], device="cuda", operators=operators)
    files = [jpeg(n) for n in range(8)]

    def three_batches():
        torch.ones(1, device="cuda")
        if through == "batch":
            return [compose.batch(files) for _ in range(3)]
        return list(dalivision.DataLoader(files * 3, len(files), transform=compose))

    recording = warm_record(three_batches)
    assert [len(recording.of(kind)) for kind in (DaliRun, Upload)] == [3, 3]
    assert not [wait for wait in recording.of(HostWait) if wait.blocks]
    assert not [event for event in recording.events if happens_before(recording.events[0], event)]
    assert not races(recording)


@EACH_WAY
@on_standin
def test_nvjpeg_gets_only_plain_jpegs(operators):
    compose = Compose([Decode()], device="cuda", operators=operators, decoder="nvjpeg")
    for name, make in (PLAIN_JPEGS | ODD_FILES).items():
        with record() as recording:
            result = compose(make())
        assert files_given_to_nvjpeg(recording) == (name in PLAIN_JPEGS), name
        assert name in PLAIN_JPEGS or torch.equal(result.cpu(), Decode()(make())), name


@on_standin
def test_one_launch_takes_files_from_both_decoders():
    """The stand-in's nvJPEG gives PIL's pixels."""
    files = [make() for pair in zip(PLAIN_JPEGS.values(), ODD_FILES.values(), strict=False) for make in pair]
    recipe = [Decode(), *RECIPES["train"]]
    recording = assert_same_on_both_devices(recipe, lambda t, _: t.batch(files), decoder="nvjpeg")
    assert files_given_to_nvjpeg(recording) == len(files) // 2
    assert [len(recording.of(kind)) for kind in (Launch, Upload)] == [1, 1]


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("name", ["4:2:0", "progressive"])
@pytest.mark.parametrize("crop", [v2.CenterCrop(50), v2.Identity()], ids=["a window", "whole"])
@on_standin
def test_views_of_a_file_share_its_decoding_and_its_upload(crop, name, decoder):
    files = [PLAIN_JPEGS[name]() for _ in range(4)]
    recipe = [Decode(), Views([v2.Compose([crop, v2.RandomInvert(0.5), *NORM])] * 5)]
    recording = assert_same_on_both_devices(recipe, lambda t, _: t.batch(files), decoder=decoder)
    with files_decoded_on_the_cpu() as decoded:
        Compose(recipe, device="cuda", decoder=decoder).batch(files)
    assert len(decoded) + files_given_to_nvjpeg(recording) == len(files)
    assert (
        sum(upload.nbytes for upload in recording.of(Upload)) < 1.5 * len(files) * Decode()(files[0]).nbytes
    )


@pytest.mark.parametrize(
    ("name", "crops", "pixels"),
    [
        ("4:2:0", [(3, 5, 40, 50)] * 3, 40 * 50),
        ("4:2:0", [(9, 2, 40, 50), (3, 20, 50, 45), (10, 10, 20, 20)], 50 * 63),
        ("progressive", [(9, 2, 40, 50), (3, 20, 50, 45), (10, 10, 20, 20)], 50 * 63),
        ("progressive", [(0, 0, 8, 8), (56, 72, 8, 8)], 2 * 8 * 8),
    ],
    ids=["equal", "overlapping", "overlapping and decoded whole", "far apart"],
)
@on_standin
def test_jobs_that_share_a_decoded_window_upload_the_fewest_pixels(name, crops, pixels):
    file, device = Encoded(PLAIN_JPEGS[name](), None, 64, 80, name == "progressive"), torch.device("cuda:0")
    settings, whole = Settings(device, 2, None, False, False), Decode()(file.data)
    pictures = [Picture(file, device).with_steps((Crop(*crop),)) for crop in crops]
    render(pictures, settings)
    with record() as recording:
        results = render(pictures, settings)
    for result, crop in zip(results, crops, strict=True):
        assert torch.equal(result.cpu(), v2.functional.crop(whole, *crop))
    assert 0 <= recording.of(Upload)[0].nbytes - 3 * pixels < 1280  # the jobs


@pytest.mark.parametrize("decoder", DECODERS)
@on_standin
def test_a_lowered_launch_can_be_run_again(decoder):
    def twice(*arguments, run=running.run):
        run(*arguments)
        run(*arguments)

    with mock.patch.object(running, "run", twice):
        files = [jpeg(n) for n in range(4)]
        assert_same_on_both_devices([Decode(), *CROP], lambda t, _: t.batch(files), decoder=decoder)


@contextlib.contextmanager
def captured_stderr():
    """What the C++ libraries write too."""
    with tempfile.TemporaryFile() as file:
        original = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield file
        finally:
            os.dup2(original, 2)
            os.close(original)


@EACH_WAY
@on_standin
def test_nvjpeg_gets_every_file_in_silence(operators):
    compose = Compose([Decode(), *CROP, *NORM], device="cuda", operators=operators, decoder="nvjpeg")
    files = [jpeg(n) for n in range(16)]
    compose.batch(files)  # its first run tells of the codecs that the stand-in lacks
    with captured_stderr() as stderr:
        recording = warm_record(lambda: compose.batch(files))
        assert stderr.tell() == 0
    assert sum(call.images for call in recording.of(NvjpegDecode)) == 16
    assert sum(upload.nbytes for upload in recording.of(Upload)) < photo().nbytes


@EACH_WAY
@pytest.mark.parametrize("decoder", DECODERS)
@on_standin
def test_only_a_files_own_fault_sends_it_to_pil(decoder, operators):
    recipe = [Decode(), v2.CenterCrop(8), v2.Resize(4)]
    compose = Compose(recipe, device="cuda", operators=operators, decoder=decoder)
    as_pil(photo()).save(file := io.BytesIO(), "PNG")
    with pytest.raises(OSError, match="sample 1 of the batch"):
        compose.batch([jpeg(), file.getvalue()[:200] + bytes(500) + file.getvalue()[700:]])

    def fail(pipeline, inputs, stream):
        raise RuntimeError("CUDA error: an illegal memory access")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "_run_on_stream", fail)
        with pytest.raises(RuntimeError, match="illegal memory access"):
            compose.batch([jpeg()] * 3)
