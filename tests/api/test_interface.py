"""The public names, pickles, and the company that a Compose may be called in."""

import doctest
import importlib
import inspect
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import PIL.Image
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import dalivision
from dalivision._backends.cpu.compiled.interpreter import CHUNK
from dalivision._io.frames import split_evenly
from tests.support import scenarios
from tests.support.catalogue import MEAN, STD
from tests.support.inputs import as_pil, noise, photo, photos
from tests.support.oracle import EACH_LOWERING, LOWERINGS, ONE_LEVEL, assert_parity, assert_same, attempt

NORM = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
RECIPE = [v2.RandomCrop(40, 4), v2.RandomHorizontalFlip(), *NORM]
PUBLIC = [
    *(getattr(dalivision, name) for name in dalivision.__all__),
    dalivision.transforms.v2,
    dalivision.Geometry.invert,
    dalivision.PipelineCHW.run,
    dalivision.DataLoader.state_dict,
    dalivision.DataLoader.load_state_dict,
    *(getattr(dalivision.Compose, name) for name in ("forward", "batch", "explain", "preview")),
]


def test_the_public_surface():
    names = [
        "Compose",
        "DataLoader",
        "Decode",
        "DecodeVideo",
        "Geometry",
        "PipelineCHW",
        "Track",
        "UnsupportedTransform",
        "Views",
        "transforms",
    ]
    assert (
        sorted(name for name in vars(dalivision) if not name.startswith("_")) == dalivision.__all__ == names
    )
    assert (Path(dalivision.__file__).parent / "py.typed").exists()


@pytest.mark.parametrize("thing", PUBLIC, ids=lambda thing: thing.__name__)
def test_each_public_name_has_an_example_that_runs(thing):
    names = {"dalivision": dalivision, "torch": torch, "v2": v2, "io": io, "PIL": PIL}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(thing), names, thing.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed


def test_import_swaps():
    ours = dalivision.transforms
    for mirror, theirs in ((ours, v1), (ours.v2, v2), (ours.transforms, v1.transforms)):
        different = {
            name
            for name in dir(theirs)
            if name[0] != "_" and getattr(mirror, name) is not getattr(theirs, name)
        }
        assert different - {"v2", "transforms"} == {"Compose"}
        assert mirror.Compose is dalivision.Compose


@pytest.mark.parametrize(
    "statement",
    [
        "from {}.transforms import transforms as x; x = x.Compose",
        "from {}.transforms.transforms import Compose as x",
        "from {}.transforms.transforms import *; x = Compose",
        "from {}.transforms.transforms import _setup_size as x",
        "from {}.transforms.v2._container import Compose as x",
        "from {}.transforms import v2; x = v2._container.Compose",
        "from {}.transforms import v2; x = v2._utils",
        "from {}.transforms.v2._utils import query_size as x",
        "from {}.transforms import _transforms_video as x",
        "from {}.transforms._functional_video import crop as x",
        "import {}.transforms.functional as x",
        "import {}.transforms.v2.functional._geometry as x",
        "from {}.transforms.autoaugment import RandAugment as x",
    ],
)
@pytest.mark.filterwarnings("ignore:The 'torchvision.transforms._.*_video' module is deprecated")
def test_any_import_can_be_swapped(statement):
    ours, theirs = {}, {}
    exec(statement.format("dalivision"), ours)
    exec(statement.format("torchvision"), theirs)
    assert ours["x"] is (dalivision.Compose if "Compose" in statement else theirs["x"])


def test_what_torchvision_lacks_we_lack():
    assert not hasattr(dalivision.transforms.v2, "_nothing")
    with pytest.raises(ModuleNotFoundError, match=r"dalivision\.transforms\.nothing"):
        importlib.import_module("dalivision.transforms.nothing")


def test_repr_is_torchvisions():
    assert repr(dalivision.Compose(RECIPE)) == repr(v2.Compose(RECIPE))
    assert "num_threads=2, strict=True" in repr(dalivision.Compose(RECIPE, num_threads=2, strict=True))


def test_an_empty_compose_is_the_identity():
    image = photo()
    assert dalivision.Compose([])(image) is image


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_pipeline_chw(lowering):
    pipeline, clip = dalivision.PipelineCHW(RECIPE, **LOWERINGS[lowering]), photos(6).view(2, 3, 3, 97, 131)
    assert_same(attempt(pipeline.run, [clip], 0).value, assert_parity(RECIPE, clip, lowering=lowering))
    with pytest.raises(TypeError, match="takes a tensor"):
        pipeline.run(as_pil(photo()))


@pytest.mark.parametrize("frames", [7, 11, 13])
@pytest.mark.parametrize("threads", [2, 4, 7])
def test_frames_are_spread_over_every_thread_and_share_one_draw(frames, threads, always_pipeline, runs):
    lengths = [stop - start for start, stop in split_evenly(frames, threads)]
    assert (sum(lengths), len(lengths)) == (frames, threads)
    assert max(lengths) - min(lengths) <= 1
    for lowering in ("kernels", "builtin"):
        assert_parity(RECIPE, photos(frames), lowering=lowering, scale=5, num_threads=threads)
    (_, kernels), (_, builtin) = runs
    assert len(kernels["chunks"]) == threads - 1  # the caller takes the first
    assert [len(chunk) for chunk in builtin["frames"]] == lengths
    assert not kernels["owners"].any()
    assert not builtin["owners"].any()


def test_one_large_image_is_cut_into_bands(runs):
    recipe = [v2.RandomResizedCrop((500, 700), scale=(0.8, 1)), v2.RandomVerticalFlip(1), *NORM]
    assert_parity(recipe, noise(3, 1200, 1600), num_threads=3, strict=True)
    ((_, inputs),) = runs
    assert inputs["chunks"].view(CHUNK)[["count", "first"]].tolist() == [[(6, 2)], [(6, 4)]]


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.autocast])
def test_autograd_and_autocast_contexts(context, lowering):
    device = LOWERINGS[lowering].get("device", "cpu")
    if context is torch.autocast and device == "cuda" and not torch.cuda.is_available():
        pytest.skip("the stand-in has no autocast")
    image = (photo() / 255).to(device)
    with context(device) if context is torch.autocast else context():
        assert_parity(RECIPE, photos(2), lowering=lowering, scale=5, strict=True)
        for transform in (
            v2.GaussianBlur(3),
            v2.RandomRotation(9, Mode.BILINEAR),
            v2.RandomAdjustSharpness(2, 1),
        ):
            assert_parity([transform], image, bound=ONE_LEVEL, lowering=lowering)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_inside_a_compiled_model(lowering):
    scenarios.run_forked(scenarios.compiled_model, lowering)


@pytest.mark.filterwarnings("ignore")
def test_tracing_and_vmap_see_torchvisions_operations():
    compose, first, second = (
        dalivision.Compose([v2.RandomInvert(1)]),
        photos(2) / 255,
        photos(2).flip(0) / 255,
    )
    assert torch.equal(torch.jit.trace(dalivision.Compose(NORM), first)(second), v2.Compose(NORM)(second))
    assert torch.equal(torch.vmap(compose, randomness="same")(second), 1 - second)
    assert torch.equal(torch.func.jvp(compose, (first,), (second,))[1], -second)
    assert compose(first.to("meta")).is_meta


def test_draws_work_in_each_context_whichever_came_first():
    recipe, image = [v2.RandomResizedCrop(20), v2.RandomCrop(10), v2.RandomVerticalFlip()], photo() / 255

    def draw_in_each():
        for context in (torch.inference_mode, torch.enable_grad, lambda: torch.device("cpu")):
            with context():
                assert_parity(recipe, image, bound=ONE_LEVEL, strict=True)
        maybe_invert = dalivision.Compose([v2.RandomApply([v2.RandomInvert(1)], p=1)])
        assert torch.func.grad(lambda x: maybe_invert(x).sum())(image).unique().tolist() == [-1]

    with ThreadPoolExecutor(1) as new_thread:
        new_thread.submit(draw_in_each).result()


def test_another_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        recipe = [
            v2.RandomResizedCrop(40),
            v2.RandomCrop(30),
            v2.RandomErasing(),
            v1.ToTensor(),
        ]
        for seed in range(5):
            assert assert_parity(recipe, as_pil(photo()), seed=seed).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
