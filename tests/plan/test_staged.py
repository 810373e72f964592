"""A batch that is traced once gives what a loop over its samples does."""

import copy
import io
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from dalivision import Compose, Decode
from dalivision._eager.tracer import EagerTracer
from dalivision._random import bulk
from dalivision._registry.registry import walk
from tests.support.catalogue import CASES, MEAN, STD
from tests.support.inputs import as_pil, noise, photo, photos
from tests.support.oracle import (
    EACH_KERNELS,
    EACH_LOWERING,
    LOWERINGS,
    assert_batch_ends_as_the_loop,
    assert_same,
    attempt,
)

pytestmark = pytest.mark.usefixtures("cuda_kernels_too")

NORM = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
CROP = [v2.RandomResizedCrop(16), v2.RandomHorizontalFlip()]
# torchvision's own code draws for these, or they need the pixels so far.
TRACED_IN_TURN = {"AugMix", "ElasticTransform", "FiveCrop", "JPEG", "TenCrop", "VideoClassification"}
# v1's containers draw from Python's `random`.
TRACED_IN_TURN |= {"v1.RandomChoice", "v1.RandomOrder"}


@pytest.fixture
def in_turn(monkeypatch):
    """The index of each sample of a batch that is traced on its own."""
    seen, start = [], EagerTracer.__init__

    def record(tracer, sample, batch, index=None):
        seen.extend([] if index is None else [index])
        start(tracer, sample, batch, index)

    monkeypatch.setattr(EagerTracer, "__init__", record)
    return seen


def has_an_unknown_draw(recipe):
    return v2.RandomChoice in map(type, walk(recipe)) and not bulk._multinomial_uses_exponential_sampling()


def ragged(count=6):
    return [photo(100 + 3 * n, 110 - 5 * n, n) for n in range(count)]


def encoded(image, kind="JPEG", **options):
    as_pil(image).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("lowering", EACH_KERNELS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_catalogue(case, lowering, in_turn):
    """DALI's operators trace each sample in turn, as in test_batch.py."""
    compose, t = Compose([case.transform], **LOWERINGS[lowering]), case.transform
    is_staged = TRACED_IN_TURN.isdisjoint({case.name, case.name[3:]})
    is_staged &= getattr(t, "value", 0) not in (None, "random") and not has_an_unknown_draw([t])
    for seed, samples in enumerate(
        (
            ragged() * (4 if case.kind == "chain" else 1),
            photos(4, 100, 90) / 255,
            [as_pil(image) for image in ragged()],
            [tv_tensors.Video(image.expand(2, -1, -1, -1)) for image in ragged(4)],
            [(torch.tensor(n), tv_tensors.Image(image[:1]), "name") for n, image in enumerate(ragged(4))],
        )
    ):
        in_turn.clear()
        assert_batch_ends_as_the_loop(compose, samples, seed)
        if is_staged and seed < 3 and in_turn:  # only if some sample falls back, or is refused
            strict = Compose([t], strict=True, **LOWERINGS[lowering])
            errors = (attempt(strict, [x], n).error for n, x in enumerate([*samples] * 3))
            assert any(errors), strict.explain(samples[0]).batching


CONTAINERS = {
    "bare": lambda image, n: image,
    "pair": lambda image, n: (image, n),
    "list": lambda image, n: [
        image,
        np.float32(n),
        n if type(image) is np.ndarray else torch.full((2,), n),
        str(n),
    ],
    "dict": lambda image, n: {"label": n, "image": image, "name": str(n)},
}


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("kind", ["tensor", "image", "video", "pil", "array", "bytes", "path"])
def test_samples_in_each_container(kind, container, lowering, in_turn, tmp_path):
    def as_path(image):
        (path := tmp_path / f"снимок {image.shape[-1]}.jpg").write_bytes(encoded(image))
        return path

    make = {
        "tensor": torch.clone,
        "image": tv_tensors.Image,
        "video": lambda image: tv_tensors.Video(torch.stack([image, image.flip(0)])),
        "pil": as_pil,
        "array": lambda image: image.permute(1, 2, 0).numpy(),
        "bytes": encoded,
        "path": as_path,
    }[kind]
    first = Decode() if kind in ("bytes", "path") else v2.ToImage()
    recipe = [first, *CROP, v2.RandomApply([v2.ColorJitter(0.4, 0.4), v2.RandomErasing()]), *NORM]
    compose = Compose(recipe, num_threads=2, **LOWERINGS[lowering])
    samples = [CONTAINERS[container](make(image), n) for n, image in enumerate(ragged() * 6)]
    looped = attempt(lambda: default_collate([compose(sample) for sample in samples]), [], 0)
    batched = attempt(compose.batch, [samples], 0)
    assert (batched.error, batched.state, bool(in_turn)) == (None, looped.state, "builtin" in lowering)
    assert_same(batched.value, looped.value)


@pytest.mark.parametrize("operators", ["auto", "builtin"])
def test_files_of_all_kinds_in_one_batch(operators, in_turn):
    kinds = [
        ("JPEG", {}),
        ("JPEG", {"progressive": True}),
        ("PNG", {}),
        ("WebP", {}),
        ("JPEG", {}),
        ("GIF", {}),
    ]
    files = [encoded(image, kind, **options) for image, (kind, options) in zip(ragged(), kinds, strict=True)]
    for crop in (v2.RandomCrop((30, 7)), v2.RandomCrop((30, 40)), v2.Identity()):
        compose = Compose([Decode(), crop, v2.RandomEqualize()], operators=operators, batch_size=5)
        assert_batch_ends_as_the_loop(compose, files * 2, 0)
    assert bool(in_turn) == (operators == "builtin")


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@pytest.mark.parametrize(
    "recipe",
    [
        [NORM[0], v2.RandomInvert(), v2.RandomApply([v2.RandomCrop(16), v2.RandomVerticalFlip()]), NORM[1]],
        [NORM[0], v2.RandomApply([NORM[1]]), v2.RandomErasing(inplace=True)],
        [v2.RandomApply([v2.RandAugment(3)]), v2.RandomApply([v2.Pad(2), v2.RandomApply([v2.Resize(9)])])],
        [v2.RandomZoomOut(), v2.RandomResize(9, 30), v2.RandomCrop(8), v2.RandomResizedCrop(9)],
        [v2.TrivialAugmentWide(4, fill=7), v2.RandomRotation((90, 90), expand=True)],
        [v2.RandomResizedCrop((16, 16), (0.9, 1), (1, 1)), v2.RandomVerticalFlip(), v2.CenterCrop(9)],
        [
            v1.RandomCrop((17, 18), pad_if_needed=True),
            v1.RandomApply([v1.RandomCrop(17)]),
            v1.RandomGrayscale(),
        ],
        [v2.RandomChoice([v2.RandomInvert(), v2.RandomCrop(9), v2.RandomRotation(9)], p=[0.2, 0, 3])],
        [
            v2.RandomOrder(
                [v2.RandomInvert(), v2.RandomErasing(), v2.RandomChoice(CROP[1:] * 2), v2.Identity()]
            )
        ],
    ],
)
def test_branches_within_and_between(recipe, lowering, in_turn):
    assert_batch_ends_as_the_loop(Compose(recipe, **LOWERINGS[lowering]), photos(200, 16, 16), 0)
    assert bool(in_turn) == ("builtin" in lowering or has_an_unknown_draw(recipe))


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        (CROP, "traces such samples once"),
        ([*CROP, v2.AugMix()], "because of AugMix"),
        ([v2.RandomApply([v2.Grayscale()])], "changes the channels or the dtype of some samples only"),
        ([v2.RandomErasing(inplace=True)], "changes its input in place"),
    ],
)
def test_explain_says_how_a_batch_is_traced(recipe, reason, in_turn):
    assert reason in Compose(recipe).explain(photo()).batching
    Compose(recipe).batch(ragged(), collate=False)
    assert bool(in_turn) == (recipe is not CROP)


@pytest.mark.parametrize("bad", [photo(8, 8), b"", "missing.jpg", "a\0b.jpg"])
def test_an_error_leaves_the_generator_where_a_loop_does(bad, tmp_path):
    (tmp_path / "a.jpg").write_bytes(encoded(photo()))
    good = {torch.Tensor: photo(), bytes: encoded(photo()), str: str(tmp_path / "a.jpg")}[type(bad)]
    compose = Compose([v2.Identity() if torch.is_tensor(bad) else Decode(), v2.RandomCrop(50)])
    samples, ends = [good, good, good, bad, good], []
    for run in (compose.batch, lambda samples: list(map(compose, samples))):
        ends.append((type(attempt(run, [samples], 0).error), torch.rand(1)))
    assert ends[0] == ends[1]
    assert issubclass(ends[0][0], OSError | ValueError)


def test_edits_take_effect_however_deep():
    mean, crop = torch.zeros(3), v2.RandomCrop(8)
    inner = v2.RandomApply([v2.RandomInvert(1)], p=0)
    compose = Compose([crop, inner, NORM[0], v1.Normalize(mean, [1.0] * 3)])
    for edit in (
        lambda: None,
        lambda: setattr(crop, "size", (9, 7)),
        lambda: setattr(inner, "p", 0.5),
        lambda: inner.transforms.append(v2.RandomVerticalFlip()),
        lambda: mean.add_(1),
        lambda: crop.register_forward_hook(lambda module, inputs, output: output // 2),
    ):
        edit()
        assert_batch_ends_as_the_loop(compose, ragged(), 0)


def test_a_plan_keeps_no_sample_alive():
    samples = [(image, torch.tensor(0)) for image in ragged()]
    references = [weakref.ref(leaf) for leaf in samples[0]]
    Compose([v2.RandomCrop((11, 13))]).batch(samples)
    attempt(Compose([v2.RandomCrop((11, 13)), v2.AugMix()]).batch, [samples], 0)
    del samples
    assert [reference() for reference in references] == [None, None]


def test_another_way_of_drawing_is_noticed(in_turn, monkeypatch):
    run = bulk._run_on_a_copy

    def from_a_later_word(tape, count, given, generator, rounding):
        torch.rand(1, generator=generator)
        return run(tape, count, given, generator, rounding)

    monkeypatch.setattr(bulk, "_run_on_a_copy", from_a_later_word)
    monkeypatch.setattr(bulk, "_rounding", bulk._rounding.__wrapped__)
    assert_batch_ends_as_the_loop(Compose(CROP), ragged(), 0)
    assert in_turn


def test_another_way_of_shuffling_is_noticed(monkeypatch):
    shuffle = torch.randperm
    monkeypatch.setattr(
        torch, "randperm", lambda count, generator: shuffle(count, generator=generator).flip(0)
    )
    assert bulk._rounding.__wrapped__() is None


def test_words_that_another_thread_takes_meanwhile_are_not_used(in_turn, monkeypatch):
    compose, consume, stolen = Compose(CROP), bulk.consume, []
    expected = attempt(compose.batch, [ragged()], 0).value

    def steal_once(generator, words):
        stolen.extend([] if stolen else [torch.rand(1)])
        return consume(generator, words)

    monkeypatch.setattr(bulk, "consume", steal_once)
    assert not torch.equal(attempt(compose.batch, [ragged()], 0).value, expected)
    assert (len(stolen), in_turn) == (1, [])


def test_threads_that_share_the_generator_never_get_the_same_draws():
    compose, ones = Compose([v2.ColorJitter(brightness=(0, 1))]), torch.ones(4, 1, 1, 1)
    start = threading.Barrier(4)

    def work(_):
        start.wait()
        return [tuple(compose.batch(ones).flatten().tolist()) for _ in range(300)]

    with ThreadPoolExecutor(4) as pool:
        batches = list(itertools.chain(*pool.map(work, range(4))))
    assert len(set(batches)) == 1200


GENERATED = {
    "native": [*CROP, v2.RandAugment(), *NORM],
    "torchvision's draws": [*CROP, v2.AugMix(), v2.RandomPerspective(), v2.RandomChoice(CROP), *NORM],
    "torchvision's transforms": [*CROP, v2.ElasticTransform(5, 1), *NORM, v2.GaussianNoise()],
    "foreign": [
        lambda x: Compose(CROP).batch(x.expand(4, -1, -1, -1))[3],
        NORM[0],
        lambda x: torch.nn.functional.dropout(x) + torch.rand_like(x) + torch.poisson(x),
    ],
}


@pytest.mark.parametrize("name", GENERATED)
def test_a_generator_stands_in_for_the_global_one_on_each_thread(name):
    compose, samples = Compose(GENERATED[name]), ragged(4)

    def work(generator):
        return compose(samples[0], generator=generator), compose.batch(samples, generator=generator)

    expected = [attempt(work, [None], seed) for seed in range(8)]
    generators, state = [torch.Generator().manual_seed(seed) for seed in range(8)], torch.get_rng_state()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, generators))
    assert torch.equal(torch.get_rng_state(), state)
    for result, generator, alone in zip(results, generators, expected, strict=True):
        assert_same(result, alone.value)
        assert generator.get_state().numpy().tobytes() == alone.state[0]


def test_a_generator_is_checked():
    with pytest.raises(TypeError, match=r"generator must be a torch\.Generator"):
        dalivision.Compose(CROP)(photo(), generator=0)


@pytest.mark.parametrize("holder", [torch.nn.Buffer, lambda x: torch.nn.Parameter(x, requires_grad=False)])
def test_a_modules_own_tensors_tell_plans_apart(holder):
    for level in (0.5, 0.1):
        normalize = v1.Normalize(*(holder(torch.full((3,), level)) for _ in range(2)))
        assert_batch_ends_as_the_loop(Compose([normalize]), photos(4) / 255, 0)


def test_an_edit_does_not_reach_the_plan_that_was_made_before_it():
    resize = v2.Resize(19)
    Compose([resize]).batch(photos(4))
    resize.size[0] = 6
    assert Compose([v2.Resize(19)]).batch(photos(4)).shape[-2] == 19


def edited(transform, name, value):
    setattr(transform := copy.deepcopy(transform), name, value)
    return transform


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomRotation(30, center=[float("nan"), 0.0]),
        v2.RandomApply([v2.Resize((8, 8)), v2.Pad(10**6)], p=0),
        v1.RandomErasing(p=0, value=[None]),
        v2.RandAugment(num_ops=60),
        v2.RandomResizedCrop(8, scale=(-9.0, 1.0)),
        v2.RandomErasing(1, ratio=(0.0, 1.0)),
        *(
            v2.RandomApply([edited(transform, name, value)], p=0)
            for transform, name in (
                (v2.ColorJitter(1), "hue"),
                (v1.GaussianBlur(3), "sigma"),
                (v2.RandAugment(), "num_ops"),
                (v1.TrivialAugmentWide(), "num_magnitude_bins"),
                (v2.RandomErasing(), "value"),
                (v2.RandomAffine(9), "shear"),
                (v2.Pad(1), "_fill"),
            )
            for value in (0.5, (1,), [None])
        ),
    ],
)
def test_odd_arguments_end_as_in_a_loop(transform):
    assert_batch_ends_as_the_loop(Compose([transform]), photos(4, 12, 14), 0)


def test_a_loaders_batch_of_nothing_but_none():
    assert list(dalivision.DataLoader([None] * 4, 4, collate_fn=list, transform=Decode())) == [[None] * 4]


@pytest.mark.parametrize("make", [torch.clone, tv_tensors.Image, as_pil])
def test_a_sample_that_no_step_touches_comes_back_as_it_is(make, in_turn):
    compose, samples = Compose([v2.RandomHorizontalFlip()]), [make(image) for image in ragged()]
    batched = attempt(lambda: compose.batch(samples, collate=False), [], 0).value
    looped = attempt(lambda: list(map(compose, samples)), [], 0).value
    kept = [result is sample for result, sample in zip(batched, samples, strict=True)]
    assert kept == [result is sample for result, sample in zip(looped, samples, strict=True)]
    assert (set(kept), in_turn) == ({False, True}, [])


def test_pil_metadata_is_each_samples_own_and_goes_where_torchvisions_does():
    samples = [as_pil(image) for image in ragged()]
    for number, image in enumerate(samples):
        image.info["number"] = number
    round_trip = v2.RandomApply([v2.PILToTensor(), v2.ToPILImage()], p=1)
    assert [image.info["number"] for image in Compose(CROP).batch(samples, collate=False)] == list(range(6))
    assert not any(image.info for image in Compose([round_trip]).batch(samples, collate=False))


def test_explain_leaves_a_private_generator_alone():
    generator = torch.Generator()
    state = generator.get_state()
    Compose([Compose(CROP).explain])(photo(), generator=generator)
    assert torch.equal(generator.get_state(), state)


@pytest.mark.parametrize("convert", [v1.ToTensor(), v2.ToImage(), v2.ToPILImage()])
def test_arrays_of_each_kind_and_an_odd_one_among_them(convert):
    compose, rgb = Compose([convert, v2.RandomVerticalFlip()]), noise(5, 6, 3).numpy()
    kinds = [rgb, rgb[..., 0], rgb[..., :1], rgb / np.float32(255), rgb[::-1], rgb.astype(np.int32), rgb[:0]]
    for usual, odd in itertools.product(kinds, kinds):
        assert_batch_ends_as_the_loop(compose, [usual, usual, odd, usual], 0)
