"""The package's GPU branch, on the CUDA stand-in. Our kernels give real pixels here, and DALI's garbage."""

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from bench.workloads import WORKLOADS
from dalivision import Compose, Decode
from tests.support.catalogue import CASES
from tests.support.inputs import INPUTS, as_pil, noise, photo, photos
from tests.support.oracle import attempt, moved, seed_all
from tests.support.standin.cuda_standin import (
    BadLaunch,
    Copy,
    DaliRun,
    HostWait,
    Launch,
    TorchWork,
    Upload,
    control,
    happens_before,
)
from tests.support.standin.helpers import (
    CROP,
    DECODERS,
    EACH_STREAM,
    EACH_WAY,
    NEEDS_STANDIN,
    NORM,
    RECIPES,
    drop_pipelines,
    forget_the_kernels,
    in_place_of_the_kernels,
    jpeg,
    on,
    warm_record,
)
from tests.support.standin.order import races
from tests.support.standin.process import on_standin
from tests.support.standin.torch_cuda import record

pytestmark = NEEDS_STANDIN


def stages_from(source, **options):
    """A Compose for tensors on the device `source`, or for files if that names a decoder."""
    if source in DECODERS:
        return Compose([Decode(), *RECIPES["stages"]], decoder=source, **options)
    return Compose(RECIPES["stages"], **options)


def forms(value):
    return [(type(leaf), leaf.shape, leaf.dtype) if torch.is_tensor(leaf) else leaf.size for leaf in value]


@pytest.mark.parametrize("draws", [3, pytest.param(7, marks=pytest.mark.full)])
@pytest.mark.parametrize("number", range(len(CASES)), ids=[case.name for case in CASES])
@on_standin
def test_dalis_operators_accept_the_catalogue(number, draws):
    transform, accepted = CASES[number].transform, 0
    compose = Compose([transform], device="cuda", operators="builtin")
    for seed, name in enumerate(("photo", "gray", "float photo", "float videos", "pil photo")):
        value = INPUTS[name]()
        expected = attempt(lambda x=value: tree_leaves([transform(x) for _ in range(draws)]), [], seed)
        if expected.error is None:
            with record() as recording:
                there = moved(value, "cuda")
                seed_all(seed)
                batches = filter(None, ([value, there], [there if seed % 2 else value] * (draws - 3)))
                results = tree_leaves([compose(there), *(compose.batch(x, collate=False) for x in batches)])
            assert forms(results) == forms(expected.value), name
            assert all(leaf.is_cuda for leaf in results if torch.is_tensor(leaf)), name
            assert not recording.of(BadLaunch), name
            assert not races(recording), name
            assert not [copy for copy in recording.of(Copy) if copy.direction == "D2H"], name
            accepted += 1
    assert accepted


@EACH_WAY
@EACH_STREAM
@pytest.mark.parametrize("source", ["cpu", "cuda"])
@pytest.mark.parametrize("call", ["__call__", "batch"])
@pytest.mark.parametrize("recipe", RECIPES)
@on_standin
def test_all_work_is_ordered_after_what_wrote_its_input(recipe, call, source, stream, operators):
    with on(stream):
        compose, clip = Compose(RECIPES[recipe], device="cuda", operators=operators), photos(4).to(source)
        recording = warm_record(lambda: getattr(compose, call)(clip + 1).sum())
    assert not races(recording)
    assert recording.of(Launch)
    assert all(happens_before(launch, recording.of(TorchWork)[-1]) for launch in recording.of(Launch))


@EACH_WAY
@EACH_STREAM
@pytest.mark.parametrize("source", ["cpu", "cuda", "exact", "nvjpeg"])
@pytest.mark.parametrize("options", [{}, {"collate_fn": list}])
@on_standin
def test_the_loader_orders_its_work(options, source, stream, operators):
    class Made:
        def __len__(self):
            return 10  # two batches that are traced once, and one too small for that

        def __getitem__(self, index):
            return jpeg() if source in DECODERS else photo().to(source) + 1, index

    def epoch():
        batches = iter(loader)
        for number in range(3):
            with on(stream if number else "default"):  # not the stream on which the batch was drawn
                tree_leaves(next(batches))[0].sum()

    compose = stages_from(source, device="cuda", operators=operators)
    loader = dalivision.DataLoader(Made(), 4, transform=compose, **options)
    recording = warm_record(epoch)
    assert len(recording.of(DaliRun)) >= 3
    assert not races(recording)


@EACH_WAY
@EACH_STREAM
@pytest.mark.parametrize("through", ["batch", "loader"])
@pytest.mark.parametrize("recipe", ["train", "stages", "crop"])
@pytest.mark.parametrize("tracing", ["once", "in turn"])
@on_standin
def test_a_batch_is_one_upload_that_does_not_wait_for_the_training_step(
    tracing, recipe, through, stream, operators
):
    samples = [(photo(60 + n, 90 - n), n) for n in range(5)]
    samples += [(as_pil(photo()), 5)] * (tracing == "in turn")
    compose = Compose(
        [v2.ToImage(), *RECIPES.get(recipe, [v2.RandomCrop(30)])], device="cuda", operators=operators
    )

    def step():
        torch.ones(1, device="cuda")
        if through == "batch":
            return compose.batch(samples)
        return list(dalivision.DataLoader(samples, len(samples), transform=compose))

    with on(stream):
        recording = warm_record(step)
    training, (upload,) = recording.of(TorchWork)[0], recording.of(Upload)
    assert upload.is_pinned
    assert not [event for event in recording.events if happens_before(training, event)]
    # Between two of its own kernels, DALI may wait for a stream of its own.
    waits = {wait.on for wait in recording.of(HostWait) if wait.blocks}
    assert waits <= ({"stream"} if (recipe, operators) == ("stages", "builtin") else set())


@pytest.mark.parametrize("name", ["train", "simclr", "randaugment"])
@pytest.mark.parametrize("source", ["cpu", "cuda"])
@on_standin
def test_a_batch_is_one_launch_and_two_copies(source, name):
    compose, images = Compose(WORKLOADS[name].recipe, device="cuda"), photos(256, 40, 50).to(source)
    compose.batch(images[:1])
    with in_place_of_the_kernels(None):
        recording = warm_record(lambda: (torch.ones(1, device="cuda"), compose.batch(images)))
    assert [len(recording.of(kind)) for kind in (DaliRun, Launch, Upload, Copy)] == [1, 1, 1, 1]
    assert not [wait for wait in recording.of(HostWait) if wait.blocks]
    assert not races(recording)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "most_runs", "most_launches", "most_copies"),
    [("train", 1, 4, 6), ("simclr", 22, 319, 383), ("randaugment", 19, 171, 217), ("augmix", 29, 265, 339)],
)
@on_standin
def test_dalis_operators_stay_under_their_ceilings(name, most_runs, most_launches, most_copies):
    recipe = [*CROP, v2.AugMix(), *NORM] if name == "augmix" else WORKLOADS[name].recipe
    compose = Compose(recipe, device="cuda", operators="builtin")
    samples = [(photo(40, 50), n) for n in range(256)]
    recording = warm_record(lambda: (torch.ones(1, device="cuda"), compose.batch(samples)))
    assert len(recording.of(DaliRun)) <= most_runs
    assert len(recording.of(Launch)) <= most_launches
    assert len(recording.of(Copy)) <= most_copies
    assert len([upload for upload in recording.of(Upload) if upload.nbytes > 8 * len(samples)]) == 1
    assert not [wait for wait in recording.of(HostWait) if wait.on in ("device", "free")]
    assert not [event for event in recording.events if happens_before(recording.events[0], event)]
    assert not races(recording)


@EACH_WAY
@on_standin
def test_masks_do_not_wait_for_the_training_step(operators):
    compose = Compose([v2.RandomHorizontalFlip(1)], device="cuda", operators=operators)
    mask = tv_tensors.Mask(photo()[0])
    recording = warm_record(lambda: (torch.ones(1, device="cuda"), compose(photo(), mask)))
    assert not [wait for wait in recording.of(HostWait) if wait.blocks]
    assert not races(recording)
    assert torch.equal(compose(photo(), mask)[1].cpu(), mask.flip(-1))


@EACH_WAY
@on_standin
def test_only_the_kept_bytes_are_uploaded_and_they_arrive(operators):
    images = [photo(41, 50), photo(index=1) / 255, photo(45, 33).flip(0).mT]
    with record() as recording:
        results = Compose([v2.CenterCrop((21, 31))], device="cuda", operators=operators).batch(
            images, collate=False
        )
        Compose([NORM[0], v2.CenterCrop((40, 60))], device="cuda", operators=operators)(photos(2))
    for result, image in zip(results, images, strict=True):
        assert torch.equal(result.cpu(), v2.CenterCrop((21, 31))(image))
    assert (
        0 <= recording.of(Upload)[1].nbytes - 2 * 3 * 40 * 60 <= (1280 if operators == "auto" else 0)
    )  # the jobs


@EACH_WAY
@on_standin
def test_jpeg_artefacts_are_torchvisions(operators):
    """The step runs on the host, so its pixels are real."""
    transform, images = v2.JPEG((5, 95)), photos(3)
    ours = attempt(
        Compose([transform], device="cuda", operators=operators, strict=True).batch, [images.cuda()], 0
    ).value
    assert ours.is_cuda
    assert torch.equal(ours.cpu(), attempt(lambda: torch.stack(list(map(transform, images))), [], 0).value)


@pytest.mark.parametrize("source", ["cpu", "cuda:1", "exact", "nvjpeg"])
@EACH_WAY
@on_standin
def test_a_loader_on_gpu_1_leaves_gpu_0_alone(source, operators):
    dataset = [jpeg() if source in DECODERS else photo().to(source)] * 6
    options = {} if source == "cuda:1" else {"device": "cuda:1"}
    compose = stages_from(source, operators=operators, **options)
    drop_pipelines()  # so that building the pipelines counts too, and the first use of the kernels
    forget_the_kernels()
    control().control_take_contexts_used()
    batches = list(dalivision.DataLoader(dataset, 4, transform=compose))
    assert control().control_take_contexts_used() == 1 << 1
    assert [batch.device for batch in batches] == [torch.device("cuda:1")] * 2


@pytest.mark.parametrize(
    ("transform", "shape", "call"),
    [
        (v2.RandomHorizontalFlip(1), (21_846, 3, 2, 2), "__call__"),
        (v2.RandomRotation(30), (21_846, 3, 2, 2), "__call__"),
        (v2.RandomRotation(30), (3, 8_000, 3, 2, 2), "batch"),
        (v2.RandomRotation(30), (4, 6_000, 3, 2, 2), "batch"),
        (v2.RandomRotation(30), (66_000, 2, 2), "__call__"),
        (v2.RandomVerticalFlip(1), (1, 2_100_000, 2), "__call__"),
        *((v2.GaussianBlur((window, 1)), (3, 2, 600), "__call__") for window in (509, 1025)),
        *((v2.GaussianBlur((1, window)), (3, 600, 2), "__call__") for window in (509, 1025)),
    ],
)
@on_standin
def test_no_launch_of_dalis_is_past_cudas_limits(transform, shape, call):
    compose = Compose([transform], device="cuda", operators="builtin")
    with record() as recording:
        assert getattr(compose, call)(noise(*shape)).shape == shape
    assert not recording.of(BadLaunch)
    assert not races(recording)


@on_standin
def test_out_of_memory_releases_what_is_idle_and_tries_again():
    def enlarge(side, filter):
        return Compose([v2.Resize((side, side), filter)], device="cuda", operators="builtin")(noise(1, 8, 8))

    drop_pipelines()
    plenty = control().control_exchange_free_memory(2**30)
    try:
        # Each filter has a pipeline of its own, which keeps its buffers.
        for filter in (0, 2, 3, 0, 2, 3):
            assert enlarge(18_000, filter).shape == (1, 18_000, 18_000)
        with pytest.raises(torch.OutOfMemoryError, match="batch_size"):
            enlarge(40_000, 0)
        assert control().control_exchange_free_memory(2**30) >= 2**30
        assert enlarge(16, 0).shape == (1, 16, 16)
    finally:
        control().control_exchange_free_memory(plenty)


@on_standin
def test_the_stand_in_sees_a_race():
    with record() as recording:
        written = torch.ones(1, device="cuda")
        with on("side"):
            written + 1
    waiting, reusing = races(recording)
    assert "does not wait" in waiting
    assert "may reuse" in reusing
