"""What several results of one call share is computed once, and their bits stay the same."""

import random

import pytest
import torch
from torchvision import tv_tensors

from dalivision._backends import loading
from dalivision._backends.cpu.backend import KERNELS
from dalivision._backends.dali import pool
from dalivision._backends.render import write
from dalivision._io.encoded import Deferred
from dalivision._ir.steps import Blur, Crop, Equalize, Flip, Invert, Pad
from tests.support.files import by_pil
from tests.support.inputs import noise, photo
from tests.support.lowered import (
    SETTINGS,
    TO_FLOAT,
    after_segment,
    assert_all_equal,
    groups_of,
    jpeg,
    picture_of,
    resize,
    written_one_by_one,
)

RESIZE, BLUR = resize(60, 90), Blur(3, 3, 1.0)
TILES = [Crop(top, left, 30, 30) for top in (0, 30) for left in (0, 30, 60)]
OVERLAPPING = [Crop(top, top, 50, 70) for top in range(4)]


def written(pictures, settings=SETTINGS):
    write(groups := groups_of(pictures), settings)
    return [group.outputs[0] for group in groups]


@pytest.fixture
def decoded(monkeypatch):
    """The window of each decoding by DALI."""

    def run(graph, inputs, *arguments, real=pool.run, **options):
        if "encoded" in inputs:
            pairs = zip(inputs["window_start"].tolist(), inputs["window_shape"].tolist(), strict=True)
            windows.extend((*start, *shape) for start, shape in pairs)
        return real(graph, inputs, *arguments, **options)

    windows = []
    monkeypatch.setattr(pool, "run", run)
    return windows


@pytest.fixture
def steps_run(monkeypatch):
    """The steps of all the segments that the kernels are given."""

    def write(groups, settings, real=KERNELS.write):
        steps.extend(step for group in groups for step in group.picture.steps)
        real(groups, settings)

    steps = []
    monkeypatch.setattr(KERNELS, "write", write)
    return steps


@pytest.mark.parametrize("batch_size", [None, 1])
def test_patches_of_files_decode_the_union_of_their_windows_once_in_any_order(decoded, batch_size):
    files = [jpeg(index, 300, 400) for index in range(2)]
    crops = [Crop(20 + n, 210 - n, 16, 17) for n in range(150)]
    found = written(
        [picture_of(x, crop) for crop in crops for x in files], SETTINGS._replace(batch_size=batch_size)
    )
    assert decoded == [(20, 61, 165, 166)] * 2
    pixels = [by_pil(file.data) for file in files]
    assert_all_equal(found, [x[:, c.top : c.top + 16, c.left : c.left + 17] for c in crops for x in pixels])


@pytest.mark.parametrize("is_progressive", [False, True])
def test_a_file_is_decoded_whole_where_a_window_would_give_other_bits(decoded, is_progressive):
    file = jpeg()._replace(is_decoded_whole=is_progressive)
    found = written(
        [picture_of(file, Crop(9, 40, 9, 20)), picture_of(file, Crop(3, 51, 9, 3 + 9 * is_progressive))]
    )
    assert decoded == [(0, 0, 97, 131)]
    assert torch.equal(found[1][..., :3], by_pil(file.data)[:, 3:12, 51:54])


def test_a_file_that_is_read_directly_and_through_a_segment_is_decoded_once(decoded):
    file = jpeg()
    pictures = [picture_of(file, TILES[4]), after_segment(picture_of(file, RESIZE), TILES[1])]
    found = written(pictures)
    assert len(decoded) == 1
    assert_all_equal(found, written_one_by_one(pictures))


def test_dalis_operators_decode_a_file_once(decoded):
    file = jpeg()
    found = written([picture_of(file, crop) for crop in TILES], SETTINGS._replace(builtin=True))
    assert len(decoded) == 1
    assert torch.equal(found[4], by_pil(file.data)[:, 30:60, 30:60])


def test_a_deferred_file_is_loaded_once(monkeypatch):
    monkeypatch.setattr(loading, "BYTES_PER_THREAD", 1)
    loads = []
    files = [Deferred(lambda n=n: loads.append(n) or photo(), n, (3, 97, 131), "") for n in range(5)]
    found = written([picture_of(file, crop) for crop in TILES for file in files])
    assert sorted(loads) == list(range(5))
    assert torch.equal(found[-1], photo()[:, 30:60, 60:90])


@pytest.mark.parametrize(
    ("prefix", "rests", "times"),
    [
        ([RESIZE], [[crop] for crop in OVERLAPPING], 1),
        ([RESIZE], [[crop, TO_FLOAT] for crop in TILES], 6),
        ([RESIZE], [[resize(9, 9)], *([crop] for crop in TILES)], 1),
        ([BLUR], [[crop] for crop in TILES], 1),
        ([TO_FLOAT], [[crop] for crop in OVERLAPPING], 4),
        ([Flip(True, False)], [[RESIZE], [resize(9, 9)]], 2),
    ],
)
def test_a_common_prefix_is_computed_once_where_that_saves_work(steps_run, prefix, rests, times):
    for source in (jpeg(), noise(2, 3, 97, 131)):
        pictures = [picture_of(source, *prefix, *rest) for rest in rests]
        expected = written_one_by_one(pictures)
        steps_run.clear()
        assert_all_equal(written(pictures), expected)
        assert sum(step is prefix[0] for step in steps_run) == times


def test_a_conversion_at_the_end_of_a_prefix_is_left_to_the_branches(steps_run):
    source = photo()
    written([picture_of(source, RESIZE, TO_FLOAT, crop) for crop in OVERLAPPING])
    assert (steps_run.count(RESIZE), steps_run.count(TO_FLOAT)) == (1, 4)


def test_branches_of_a_mask_share_a_prefix(steps_run):
    mask = picture_of(tv_tensors.Mask(noise(97, 131)))
    nearest = resize(60, 90)
    nearest.filter, nearest.antialias = "nearest", False
    pictures = [mask.with_steps([nearest, crop]) for crop in OVERLAPPING]
    found = written(pictures)
    assert steps_run.count(nearest) == 1
    assert_all_equal(found, written_one_by_one(pictures))


@pytest.mark.parametrize("seed", range(20))
def test_random_trees_of_pictures_give_the_bits_of_each_alone(seed):
    draw = random.Random(seed)
    pictures = [picture_of(source) for source in (jpeg(), photo(), noise(4, 3, 40, 50))]
    for _ in range(25):
        picture = draw.choice(pictures).copy()
        _, height, width, _ = picture.form
        top, left = draw.randrange(height // 3), draw.randrange(width // 3)
        steps = [
            Crop(top, left, max(height - 2 * top, 6), max(width - 2 * left, 6))
            if min(height, width) > 9
            else BLUR,
            resize(draw.randint(20, 60), draw.randint(20, 60)),
            Pad(-2, -3, height + 4, width + 5, "edge", (0, 0, 0)),
            *(BLUR, Equalize(), Invert(), Flip(True, False)),
        ]
        if draw.random() < 0.15:
            picture.start_segment()
        elif picture.lead and draw.random() < 0.3:
            picture.keep_frames(draw.choices(range(picture.lead[0]), k=3))
        picture.extend([draw.choice(steps)])
        pictures.append(picture)
    draw.shuffle(pictures)
    assert_all_equal(written(pictures), written_one_by_one(pictures))
