"""Our kernels from end to end, on the CUDA stand-in: their pixels, their limits, and their failures."""

import contextlib
import ctypes
import functools
import io
import re
import sys
import warnings
from unittest import mock

import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from dalivision import Compose, Decode, DecodeVideo, Views
from dalivision._backends.cuda import compiling, source, teams
from dalivision._backends.dali import decoder
from dalivision._cli import check, inputs
from dalivision._cli.main import main
from tests.support import cuda_on_cpu, other_libraries
from tests.support.catalogue import CASES
from tests.support.inputs import INPUTS, as_pil, detection_sample, noise, photo, photos
from tests.support.oracle import moved
from tests.support.own_code import LISTS
from tests.support.standin.cuda_standin import (
    Launch,
    NvjpegDecode,
    TorchWork,
    control,
    happens_before,
)
from tests.support.standin.helpers import (
    CROP,
    NEEDS_STANDIN,
    NORM,
    RECIPES,
    assert_same_on_both_devices,
    drop_pipelines,
    forget_the_kernels,
    in_place_of_the_kernels,
    jpeg,
    warm_record,
)
from tests.support.standin.order import races
from tests.support.standin.process import on_standin
from tests.support.standin.torch_cuda import new_stream, record
from tests.support.videos import counting

pytestmark = NEEDS_STANDIN

ALL_CASES = [*CASES, *other_libraries.CASES]


@pytest.mark.parametrize("number", range(len(ALL_CASES)), ids=[case.name for case in ALL_CASES])
@on_standin
def test_the_catalogue_has_the_cpus_bits(number):
    def use(value, is_there, compose, device):
        there = moved(value, device)
        # Samples on two devices are traced one by one, and those on one device together.
        batches = ([value, there], [there if is_there else value] * 4)
        return [compose(there), *(compose.batch(each, collate=False) for each in batches)]

    transform = ALL_CASES[number].transform
    takes_tensors = type(transform).__module__ != "timm.data.auto_augment"
    for seed, name in enumerate(["pil photo", *["photo", "gray", "float videos"] * takes_tensors]):
        assert_same_on_both_devices([transform], functools.partial(use, INPUTS[name](), seed % 2), seed)


@pytest.mark.parametrize(
    "name", ["masks", "views", "files", "views of files", "clips", "loader", "strided", "halves", "two GPUs"]
)
@pytest.mark.parametrize("batch_size", [None, 3])
@on_standin
def test_each_way_of_use_has_the_cpus_bits(name, batch_size):
    views, files = Views([v2.Compose(RECIPES["stages"])] * 2), [jpeg(n) for n in range(5)]
    as_pil(photo()).save(webp := io.BytesIO(), "WebP")
    geometry = [v2.RandomRotation(30), v2.RandomIoUCrop(), *CROP, v2.RandomCrop(40, 9)]
    recipe, use = {
        "masks": (geometry, lambda t, device: [t(moved(detection_sample(), x)) for x in ("cpu", device)]),
        "views": ([v2.Resize(50), views], lambda t, _: t.batch(photos(5))),
        "files": ([Decode(), *RECIPES["train"]], lambda t, _: t.batch([*files, webp.getvalue(), files[0]])),
        "views of files": ([Decode(), views], lambda t, _: t.batch(files)),
        "clips": ([DecodeVideo(4), *CROP, *NORM], lambda t, _: t.batch([counting()] * 4)),
        "loader": (
            RECIPES["host stage"],
            lambda t, _: list(dalivision.DataLoader(photos(9), 4, transform=t)),
        ),
        "strided": (CROP, lambda t, device: t.batch(photos(10).to(device).mT[::2, :, 3::2, 5:])),
        "halves": ([*CROP, v2.ToDtype(torch.bfloat16, True), NORM[1]], lambda t, _: t.batch(photos(4))),
        "two GPUs": (CROP, lambda t, device: t(photo().to(device.replace("cuda", "cuda:1")))),
    }[name]
    recording = assert_same_on_both_devices(recipe, use, batch_size=batch_size, strict=True)
    assert recording.of(Launch)
    assert not recording.of(NvjpegDecode)


@pytest.mark.parametrize("source", ["cpu", "cuda"])
@pytest.mark.parametrize("name", LISTS)
@on_standin
def test_users_own_code_has_the_cpus_bits_in_one_launch(name, source):
    def use(compose, device):
        images = photos(4, 260, 300)
        return compose.batch(
            list(map(as_pil, images)) if takes_pil else images.to(source if device == "cuda" else "cpu")
        )

    recipe, takes_pil, lazy = LISTS[name]
    recording = assert_same_on_both_devices([*recipe, v2.ToImage()], use, lazy=lazy, strict=True)
    assert len(recording.of(Launch)) == 1


@pytest.mark.parametrize(
    ("shape", "recipe"),
    [
        ((31_000, 3, 4, 5), [v2.RandomRotation(30), v2.ColorJitter(0.4, 0.4)]),
        ((66_000, 2, 2), [v2.RandomRotation(30)]),
        ((1, 2_100_000, 2), [v2.RandomVerticalFlip(1)]),
        ((1, 6_200, 8_200), [v2.RandomEqualize(1), v2.Resize(300)]),
        ((3, 3, 900, 1_000), [v2.RandomAutocontrast(1), v2.GaussianBlur(3), v2.Resize(700)]),
    ],
    ids=["31,000 frames", "66,000 channels", "a tall strip", "50 megapixels", "a few large frames"],
)
@on_standin
def test_large_inputs(shape, recipe):
    image = noise(*shape)
    assert assert_same_on_both_devices(recipe, lambda compose, _: compose(image), strict=True).of(Launch)


@on_standin
def test_more_than_2_to_the_31_values():
    """The last frame lies beyond 4 GiB in the input. Only its rows are ever touched."""
    clip = torch.empty(2_100, 1, 1_024, 2_048, dtype=torch.uint8, device="cuda")
    clip[::2_099] = noise(2, 1, 1_024, 2_048).cuda()
    recipe = [v2.CenterCrop(8), v2.RandomHorizontalFlip(1)]
    assert torch.equal(Compose(recipe, strict=True)(clip)[::2_099], v2.Compose(recipe)(clip[::2_099]))
    rows_far_apart = clip.view(1, -1)[:, :: 2**32, None].expand(1, 2, 2)
    with pytest.raises(ValueError, match="less than 4 GiB apart"):
        Compose([v2.RandomInvert(1)])(rows_far_apart)
    with pytest.raises(dalivision.UnsupportedTransform, match="too large"):
        Compose([v2.RandomInvert(1)], strict=True)(clip.view(1, 2_100, -1).expand(1, -1, -1))


def sharing_of(recipe, *shapes):
    """How a batch of such samples would be shared out. Nothing is run."""
    Compose([v2.Pad(1)], device="cuda")(photo())
    with mock.patch("dalivision._backends.cuda.running.run") as run:
        samples = [torch.empty(shape, dtype=torch.uint8, device="cuda") for shape in shapes]
        Compose(recipe).batch(samples, collate=False)
    return run.call_args.args[2]


@on_standin
def test_large_frames_are_shared_by_all_blocks_and_scratch_memory_is_bounded():
    recipe = [v2.GaussianBlur(3), v2.ColorJitter(0.4, 0.4), v2.Resize((224, 224))]
    assert set(sharing_of(recipe, (3, 1_080, 1_920)).calls["blocks"]) == {132}
    for count in (9, 200):
        calls, _, scratch_size = sharing_of(recipe, (count, 3, 1_080, 1_920))
        assert (calls["teams"] * calls["blocks"] > 120).all()
        assert scratch_size <= teams.MOST_SCRATCH


@on_standin
def test_one_large_image_does_not_hold_up_the_small_ones():
    recipe = [v2.ColorJitter(0.4, 0.4), v2.Resize((24, 24))]
    small, *large = sharing_of(recipe, *[(3, 256, 256)] * 200, (3, 3_000, 4_000), (3, 256, 256)).calls
    assert (small["job_count"], small["teams"], small["pass"]) == (201, 132, source.ALL_PASSES)
    assert {(call["job_count"], call["blocks"]) for call in large} == {(1, 132)}
    images = [noise(3, side, side) for side in (30, 900, 40, 2_000, 50, 950)]
    assert_same_on_both_devices(recipe, lambda compose, _: compose.batch(images))


@pytest.mark.parametrize("operators", ["auto", "builtin"])
@on_standin
def test_one_call_on_two_gpus_waits_for_the_right_streams(operators):
    compose, images = Compose(CROP, operators=operators), [photo().to(f"cuda:{n}") for n in range(2)]
    recording = warm_record(lambda: [x + 1 for x in compose(*(tv_tensors.Image(x + 1) for x in images))])
    assert len(recording.of(Launch)) >= 2
    assert not races(recording)


@pytest.mark.parametrize("operators", ["auto", "builtin"])
@on_standin
def test_an_interrupted_run_ends_before_its_memory_is_reused(operators):
    def interrupt(pipeline, *arguments):
        pipeline._pipe.Outputs(ctypes.c_void_p(new_stream().cuda_stream))  # the launches are queued by now
        raise KeyboardInterrupt

    compose = Compose(CROP, device="cuda", operators=operators)
    warm_record(lambda: compose(photo()))
    with record() as recording:
        with mock.patch("nvidia.dali.Pipeline.outputs", interrupt), pytest.raises(KeyboardInterrupt):
            compose(photo())
        torch.ones(1, device="cuda")
    assert happens_before(recording.of(Launch)[-1], recording.of(TorchWork)[-1])


def with_a_fault(old, new):
    assert source.text().count(old) == 1
    return cuda_on_cpu.loaded(cuda_on_cpu.built("-O0", text=source.text().replace(old, new)))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("a wrong kernel", "gray-uint8-V1 gave a wrong result"),
        ("kernels that write nothing", "gave a wrong result"),
        ("no NVRTC", "NVRTC .* is missing, which `pip install"),
        ("no bindings", "cuda.bindings"),
        ("code that the driver refuses", "cuModuleLoadData failed with CUDA_ERROR_INVALID_IMAGE"),
    ],
)
@on_standin
def test_kernels_that_cannot_be_trusted_give_way_to_dalis_operators(fault, reason):
    from cuda.bindings import nvrtc

    def fail():
        raise RuntimeError('Failure finding "libnvrtc.so"')

    compose = Compose([v2.Grayscale(), v2.Resize(8)], device="cuda")
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        if fault == "a wrong kernel":
            stack.enter_context(in_place_of_the_kernels(with_a_fault("green * 0.587f", "green * 0.588f")))
        elif fault == "kernels that write nothing":
            stack.enter_context(in_place_of_the_kernels(None))
        elif fault == "no NVRTC":
            patch.setattr(compiling, "cubin", compiling.build)
            patch.setattr(nvrtc, "nvrtcVersion", fail)
        elif fault == "no bindings":
            patch.setitem(sys.modules, "cuda.bindings", None)
        else:
            patch.setattr(compiling, "cubin", lambda architecture: b"no code")
        forget_the_kernels()
        stack.callback(forget_the_kernels)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            compose(photo())
            with record() as recording:
                assert compose.batch(photos(4)).shape[:3] == (4, 1, 8)
        (warning,) = said
        assert re.search(f"kernels on cuda:0: .*{reason}.* DALI's operators", str(warning.message))
        assert "interpret" not in {launch.kernel for launch in recording.of(Launch)} != set()
        explained = " ".join(repr(compose.explain(photo())).split())
        assert re.search(f"DALI ops .* cannot be used on cuda:0: .*{reason}", explained)
    assert "GPU kernels" in repr(compose.explain(photo()))


@on_standin
def test_a_failed_launch_raises():
    compose, image = Compose([v2.RandomInvert(1), v2.Pad(1)], device="cuda"), photo()
    compose(image)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(teams, "aligned", lambda size: 0)  # the kernels find no room for a frame
        with pytest.raises(RuntimeError, match="CUDA"):
            compose(image)


@pytest.mark.parametrize("fault", ["no memory", "a dead GPU"])
@on_standin
def test_a_fault_of_the_gpu_at_first_use_raises_and_is_not_held_against_the_kernels(fault):
    from cuda.bindings import driver

    def load(code):
        return getattr(driver.CUresult, f"CUDA_ERROR_{status}"), None

    status = "OUT_OF_MEMORY" if fault == "no memory" else "ILLEGAL_ADDRESS"
    dead = RuntimeError("CUDA error") if fault == "a dead GPU" else None
    compose = Compose([v2.Pad(1)], device="cuda")
    forget_the_kernels()
    with (
        mock.patch.object(driver, "cuModuleLoadData", load),
        mock.patch("dalivision._base.cuda.synchronize", side_effect=dead),
        pytest.raises(RuntimeError, match="operators='builtin'" if dead else "out of memory"),
    ):
        compose(photo())
    assert "GPU kernels" in repr(compose.explain(photo()))


@on_standin
def test_out_of_memory_takes_back_what_dali_holds_and_tries_again():
    def enlarge(side, **options):
        return Compose([v2.Resize((side, side), 0)], device="cuda", **options)(noise(1, 8, 8))

    enlarge(16)
    drop_pipelines()
    plenty = control().control_exchange_free_memory(2**30)
    try:
        with in_place_of_the_kernels(None):
            enlarge(18_000, operators="builtin")
            assert enlarge(30_000).shape == (1, 30_000, 30_000)
            with pytest.raises(torch.OutOfMemoryError, match="batch_size"):
                enlarge(40_000)
        assert torch.equal(enlarge(16).cpu(), v2.Resize((16, 16), 0)(noise(1, 8, 8)))
    finally:
        control().control_exchange_free_memory(plenty)


@on_standin
def test_the_stand_in_sees_a_launch_that_reads_the_hosts_memory():
    compose = Compose([v2.Pad(1)], device="cuda")
    compose(photo())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dalivision._backends.cuda.running._point_at", lambda *arguments: None)
        with pytest.raises(AssertionError, match="outside cuda:0"):
            compose(photo())


def rows_of_the_check(patch):
    """Runs `dalivision check` on its two recipes with files, and returns each GPU row's verdict."""
    recipes = check.recipes
    patch.setattr(check, "recipes", lambda *x: [r for r in recipes(*x) if r.name in ("decode", "nvjpeg")])
    patch.setattr(check, "_BATCH", 2)
    patch.setattr(check, "_FRAMES", 2)
    patch.setattr(check, "_ROUNDS", 1)
    patch.setattr("dalivision._base.cuda.device_count", lambda: 1)
    with contextlib.redirect_stdout(io.StringIO()) as said:
        assert main(["check"]) == 1
    rows = re.findall(r"^(\w+) +cuda:0 +(kernels|builtin) .* (ok|FAILED)$", said.getvalue(), re.MULTILINE)
    return {(recipe, way): verdict for recipe, way, verdict in rows}


@pytest.mark.parametrize("is_default_exact", [True, False])
@on_standin
def test_the_check_command_holds_the_default_decoder_to_the_strict_bound(is_default_exact):
    """DALI's operators write nothing here, so their rows have to fail."""

    def slightly_off(*arguments, decode=decoder.decode_on_gpu):
        pixels = decode(*arguments)
        pixels.view(-1, 500, 3)[:, ::40].bitwise_xor_(8)
        return pixels

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder, "decode_on_gpu", slightly_off)
        if not is_default_exact:
            patch.setattr("dalivision._backends.cuda.running.goes_to_nvjpeg", lambda *arguments: True)
        assert rows_of_the_check(patch) == {
            ("decode", "kernels"): "ok" if is_default_exact else "FAILED",
            ("nvjpeg", "kernels"): "ok",
            ("decode", "builtin"): "FAILED",
            ("nvjpeg", "builtin"): "FAILED",
        }


@pytest.mark.full
@on_standin
def test_the_check_command_passes_every_recipe_on_the_kernels():
    recipes = check.recipes(inputs.gather([]), "cuda:0")
    with mock.patch.multiple(check, _BATCH=2, _FRAMES=2, _ROUNDS=1):
        assert {check.run(recipe, "cuda:0", "auto").verdict.passes for recipe in recipes} == {True}
