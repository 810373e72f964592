"""`t.batch(samples)` is `default_collate([t(s) for s in samples])`."""

import functools
import io
import random
import traceback

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from tests.support.catalogue import CASES, MEAN, STD
from tests.support.inputs import as_pil, detection_sample, noise, photo, photos
from tests.support.oracle import (
    EACH_LOWERING,
    LOWERINGS,
    accepted_by_torchvision,
    assert_batch_ends_as_the_loop,
    assert_same,
    attempt,
    seed_all,
)

NORM = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
CROP = [v2.RandomResizedCrop((32, 40)), v2.RandomHorizontalFlip()]


class Tagged(torch.Tensor):
    pass


def drawing(sample):
    torch.rand(random.randrange(1, 4))
    return sample


RECIPES = {
    "train": [*CROP, *NORM],
    "branches": [
        *CROP,
        v2.RandAugment(),
        v2.RandomApply([v2.ColorJitter(0.5, 0.5, 0.5, 0.2)]),
        *NORM,
        v2.RandomErasing(),
    ],
    "stages": [*CROP, v2.RandomApply([v2.JPEG((10, 90))]), v2.AugMix(), *NORM],
    "foreign": [
        v2.RandomCrop(60),
        drawing,
        *CROP,
        v2.RandomApply([drawing]),
        *NORM,
        v2.RandomApply([drawing]),
    ],
    "optional": [*CROP, *NORM[:2], v2.RandomApply(NORM[2:]), v2.RandomApply([v2.RandomErasing(value=MEAN)])],
    "views": [v2.ToImage(), v2.RandomCrop(20), v2.RandomInvert()],
}
SAMPLES = {
    "tensor": lambda: photos(9),
    "interleaved": lambda: photos(9).contiguous(memory_format=torch.channels_last),
    "clips": lambda: photos(12, 70, 90).view(4, 3, 3, 70, 90),
    "ragged": lambda: [photo(60 + 7 * n, 130 - 5 * n, n) for n in range(9)],
    "pil": lambda: [as_pil(photo(60 + 7 * n, 130 - 5 * n, n)) for n in range(9)],
    "labelled": lambda: [(photo(70 + n, 90, n), n) for n in range(9)],
    "tensor labels": lambda: [(photo(70 + n, 90, n), torch.tensor([n, n])) for n in range(9)],
    "dicts": lambda: [{"name": str(n), "image": tv_tensors.Image(photo(70, 90 + n, n))} for n in range(9)],
}


def assert_equals_the_loop(compose, samples, collate=True, seed=0):
    gather = default_collate if collate else list
    batched = attempt(lambda: compose.batch(samples, collate=collate), [], seed)
    looped = attempt(lambda: gather([compose(sample) for sample in samples]), [], seed)
    oracle = attempt(lambda: [v2.Compose(compose.transforms)(sample) for sample in samples], [], seed)
    assert (batched.error, looped.error) == (None, None)
    assert batched.state == looped.state
    assert compose.device is not None or batched.state == oracle.state
    assert_same(batched.value, looped.value)
    return batched.value


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@pytest.mark.parametrize("samples", SAMPLES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_batch_equals_the_loop(recipe, samples, lowering, always_pipeline):
    for threads, batch_size, collate in ((1, None, True), (3, None, True), (2, 4, True), (2, None, False)):
        compose = dalivision.Compose(
            RECIPES[recipe], num_threads=threads, batch_size=batch_size, **LOWERINGS[lowering]
        )
        assert_equals_the_loop(compose, SAMPLES[samples](), collate, seed=threads)


def unlike_samples():
    """Neighbours differ in one thing at a time. Sizes of one aspect get the same steps from most resizes."""
    sizes = [(80, 120), (160, 240), (100, 150), (100, 140), (110, 140), (80, 120)]
    tensors = [photo(*size, index) for index, size in enumerate(sizes)]
    first = tensors[0]
    interleaved = first.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    return [
        *tensors,
        *(interleaved, first[:1], first, first[None], first, tv_tensors.Image(first)),
        *(tensor / 255 for tensor in tensors[:3]),
        *map(as_pil, tensors[:3]),
        tv_tensors.Video(first.expand(2, -1, -1, -1)),
        (torch.tensor(0), tv_tensors.Image(first[:1]), "name"),
        (torch.tensor(0), as_pil(first), np.ones((2, 2), np.uint8)),
    ]


@functools.lru_cache(1)
def accepted_samples(transform):
    return accepted_by_torchvision([transform], unlike_samples(), (0, 3))


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_no_sample_is_affected_by_its_neighbours(case, lowering):
    compose = dalivision.Compose([case.transform, v2.RandomVerticalFlip()], **LOWERINGS[lowering])
    assert_batch_ends_as_the_loop(compose, accepted_samples(case.transform), 0)


def test_in_place_normalize_changes_just_the_inputs_that_torchvision_changes():
    recipe = [v2.RandomHorizontalFlip(), v2.Normalize(MEAN, STD, inplace=True)]
    ours, theirs = photos(9) / 255, photos(9) / 255
    attempt(dalivision.Compose(recipe).batch, [ours], 0)
    attempt(lambda: [v2.Compose(recipe)(image) for image in theirs], [], 0)
    assert_same(ours, theirs)


@pytest.mark.parametrize("index", [1, 3, 4])
def test_an_unlike_sample_in_mid_batch(index, always_pipeline):
    for unlike in (photo() / 255, photo().short(), photo().as_subclass(Tagged)):
        samples = list(photos(4))
        samples.insert(index, unlike)
        assert_equals_the_loop(dalivision.Compose(CROP, num_threads=2), samples)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("resize", [[v2.Resize((32, 40))], [v2.Resize(40), v2.CenterCrop(32)]])
def test_one_resize_serves_images_and_files_of_many_sizes(resize, threads, always_pipeline):
    images, files = unlike_samples()[:6], []
    for image in images:
        as_pil(image).save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    expected = torch.stack([v2.Compose(resize)(image) for image in images])
    assert_same(dalivision.Compose(resize, num_threads=threads).batch(images), expected)
    assert_same(
        dalivision.Compose([dalivision.Decode(), *resize], num_threads=threads).batch(files), expected
    )


def test_frames_of_a_clip_share_a_draw_and_clips_differ():
    seed_all(0)
    clips = dalivision.Compose(CROP).batch(photo().expand(4, 5, -1, -1, -1))
    assert (clips == clips[:, :1]).all()
    assert len(clips[:, 0].unique(dim=0)) == 4


def own_runs(runs, lowering):
    """Without those in which the CPU's kernels gather the pixels that a GPU is to get."""
    return [graph for graph, _ in runs if "cuda" not in lowering or graph.gpu is not None]


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_a_batch_is_one_run_and_is_not_stacked(lowering, always_pipeline, runs, monkeypatch):
    samples = SAMPLES["labelled"]()
    monkeypatch.delattr(torch, "stack")
    monkeypatch.delattr(torch, "cat")
    compose = dalivision.Compose(RECIPES["train"], **LOWERINGS[lowering])
    assert compose.batch(samples)[0].shape == (9, 3, 32, 40)
    assert len(own_runs(runs, lowering)) == 1
    monkeypatch.undo()


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_batch_size_bounds_each_run(lowering, always_pipeline, runs):
    dalivision.Compose(RECIPES["train"], batch_size=4, **LOWERINGS[lowering]).batch(photos(9))
    assert len(own_runs(runs, lowering)) == 3


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@pytest.mark.parametrize("threads", [1, 2])
def test_unequal_sizes_need_collate_false(lowering, threads, always_pipeline):
    recipe = [v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes(), v2.RandomHorizontalFlip(), *NORM]
    compose, samples = (
        dalivision.Compose(recipe, num_threads=threads, **LOWERINGS[lowering]),
        [detection_sample()] * 8,
    )
    assert len(assert_equals_the_loop(compose, samples, collate=False)) == 8
    with pytest.raises(RuntimeError, match=r"unequal size.*collate=False"):
        compose.batch(samples)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_late_bad_sample_raises_its_own_error(threads, always_pipeline):
    compose = dalivision.Compose([v2.RandomCrop(50), v2.RandomInvert(1)], num_threads=threads)
    with pytest.raises(ValueError, match="Required crop size"):
        compose.batch([*photos(9), photo(8, 8)])
    assert_equals_the_loop(compose, photos(9))


def test_a_reused_buffer_does_not_leak_between_samples():
    buffer = torch.empty(3, 8, 8, dtype=torch.uint8)
    samples = list(noise(5, 3, 8, 8))
    expected = 255 - torch.stack(samples)
    assert_same(dalivision.Compose([buffer.copy_, v2.RandomInvert(1)]).batch(samples), expected)
    nested = dalivision.Compose([buffer.copy_], batch_size=4)
    assert_same(dalivision.Compose([nested, v2.RandomInvert(1)]).batch(samples), expected)
    assert_equals_the_loop(dalivision.Compose([buffer.copy_, v2.JPEG(50)]), samples)
    assert_same(dalivision.Compose([v2.RandomInvert(1)]).batch(map(buffer.copy_, samples)), expected)


def blacken_corner(image):
    image[..., :9, :9] = 0
    return image


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("writer", [v2.RandomErasing(1, inplace=True), v2.RandomApply([blacken_corner], 0.3)])
def test_a_write_to_shared_frames_does_not_reach_earlier_samples(writer, threads, always_pipeline):
    def overlapping_clips():
        video = noise(12, 3, 40, 50)
        return [video[first : first + 4] for first in range(8)]

    recipe = [v2.RandomHorizontalFlip(), writer]
    for seed in range(4):
        ours = attempt(dalivision.Compose(recipe, num_threads=threads).batch, [overlapping_clips()], seed)
        theirs = attempt(lambda: torch.stack([v2.Compose(recipe)(x) for x in overlapping_clips()]), [], seed)
        assert torch.equal(ours.value, theirs.value)


@pytest.mark.parametrize("kind", [torch.Tensor, tv_tensors.Image])
def test_a_registered_collate_function_is_used(kind, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda column, collate_fn_map: list(column))
    samples = [tv_tensors.Image(photo())] * 3
    assert type(assert_equals_the_loop(dalivision.Compose([v2.RandomResize(20, 90)]), samples)) is list


def test_a_callable_may_edit_a_transform_in_mid_batch():
    pad = v2.Pad(0)

    def widen(image):
        pad.padding += 1
        return image

    results = dalivision.Compose([pad, widen, pad]).batch(noise(3, 1, 4, 4), collate=False)
    assert [result.shape[-1] for result in results] == [6, 10, 14]


def test_mixed_dtypes_and_several_views_collate_as_in_torch():
    assert_equals_the_loop(dalivision.Compose(CROP), [photo(), photo() / 255, photo().short()])
    assert_equals_the_loop(dalivision.Compose([v1.Resize(40), v1.TenCrop(32)]), photos(3))


def test_what_is_no_batch_is_refused():
    compose = dalivision.Compose(CROP)
    assert compose.batch([], collate=False) == []
    for samples, error in (
        ([], IndexError),
        (photo(), ValueError),
        (as_pil(photo()), TypeError),
        ("a.jpg", TypeError),
    ):
        with pytest.raises(error):
            compose.batch(samples)
    with pytest.raises(TypeError, match="default_collate"):
        compose.batch([as_pil(photo())])


def test_a_callable_gets_the_same_object_that_the_last_returned():
    def draft(image):
        image.draft("RGB", (20, 16))  # works only on a JPEG that is not loaded yet
        return image

    file = io.BytesIO()
    as_pil(photo()).save(file, "JPEG")
    compose = dalivision.Compose([io.BytesIO, PIL.Image.open, draft, v2.PILToTensor()])
    assert assert_equals_the_loop(compose, [file.getvalue()] * 2).shape == (2, 3, 25, 33)


def test_any_iterable_will_do_and_may_edit_a_transform():
    resize = v2.Resize(8)

    def growing():
        for resize.size in (8, 12):
            yield noise(1, 20, 20)

    assert [x.shape[-1] for x in dalivision.Compose([resize]).batch(growing(), collate=False)] == [8, 12]
    assert_equals_the_loop(dalivision.Compose(CROP), torch.utils.data.TensorDataset(photos(3)))


def test_the_return_type_of_tv_tensors_is_followed():
    with tv_tensors.set_return_type("TVTensor"):
        assert type(assert_equals_the_loop(dalivision.Compose([*CROP, *NORM]), photos(3))) is tv_tensors.Image


def flip_both(image, target):
    return (image.flip(-1), {**target, "flipped": True}) if torch.rand(1) < 0.5 else (image, target)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("recipe", [[v2.RandomResizedCrop(20)], [v2.RandomResizedCrop(20), flip_both]])
def test_unpack_passes_each_item_as_an_argument(recipe, lazy):
    compose = dalivision.Compose(recipe, lazy=lazy)
    samples = [[photo(index=n), {"flipped": False} if len(recipe) > 1 else n] for n in range(6)]
    expected = attempt(lambda: [compose(*sample) for sample in samples], [], 0)
    for given in (samples, iter(samples)):
        batch = attempt(lambda x=given: compose.batch(x, unpack=True, collate=False), [], 0)
        assert batch.state == expected.state
        assert_same(batch.value, expected.value)
    loader = dalivision.DataLoader(samples, 6, transform=compose, unpack=True, generator=torch.Generator())
    assert_same(attempt(list, [loader], 0).value, [default_collate(expected.value)])
    lone = dalivision.Compose(recipe[:1]).batch([sample[:1] for sample in samples], unpack=True)
    assert lone.shape == (6, 3, 20, 20)


def test_mistakes_with_unpack_are_named():
    compose = dalivision.Compose([flip_both])
    with pytest.raises(TypeError, match="missing 1 required positional") as caught:
        compose.batch([(photo(), {})])
    assert "unpack=True" in "".join(traceback.format_exception(caught.value))
    for samples in (photos(4), [{"image": photo()}], ["ab"] * 4, [()]):
        with pytest.raises(TypeError, match="unpack=True needs samples"):
            compose.batch(samples, unpack=True)
    with pytest.raises(TypeError, match="unpack must be"):
        compose.batch([], unpack="yes")
    with pytest.raises(ValueError, match="only one"):
        dalivision.DataLoader([], transform=compose, unpack=True, key=0)
