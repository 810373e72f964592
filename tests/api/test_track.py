"""Track's matrix against boxes and pixels that torchvision has moved, and the ways back."""

import pickle

import numpy as np
import PIL.ImageEnhance
import PIL.ImageOps
import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

import dalivision
from dalivision import Compose, Geometry, Track, UnsupportedTransform
from dalivision._base.versions import KeyPoints
from dalivision._random import bulk
from tests.support import styles
from tests.support.inputs import HAS_POINTS, as_pil, detection_sample, photo, photos
from tests.support.oracle import EACH_KERNELS, EACH_LOWERING, LOWERINGS, assert_same, attempt

CROP = [v2.RandomResizedCrop((40, 56), (0.7, 1)), v2.RandomHorizontalFlip()]
RECIPES = {
    "crop": CROP,
    "eval": [v2.Resize(64), v2.CenterCrop(60)],
    "pads": [
        v2.Pad([3, 5, 7, 1]),
        v2.RandomCrop(120, pad_if_needed=True),
        v2.Resize(50),
    ],
    "zoom": [v2.RandomZoomOut(p=0.7), v2.RandomVerticalFlip(), v2.ScaleJitter((90, 90), (0.5, 1.5))],
    "affine": [v2.RandomAffine(40, (0.1, 0.1), (0.7, 1.1), 10, Mode.BILINEAR, center=[50, 40]), *CROP],
    "rotation": [v2.RandomRotation(180, Mode.BILINEAR), v2.ColorJitter(0.1), v2.GaussianBlur(3)],
    "perspective": [v2.RandomPerspective(0.4, 0.8), *CROP],
    "choice": [
        v2.RandomChoice([v2.Resize(40), v2.Pad(9), v2.RandomRotation((90, 90), expand=True)]),
        v2.Pad(1),
    ],
}
BOX = torch.tensor([[60.0, 44, 72, 52]])


def moved(points, matrix):
    result = torch.cat([points.double(), torch.ones(len(points), 1)], 1) @ matrix.cpu().T
    return result[:, :2] / result[:, 2:]


def hull(box, matrix):
    corners = moved(box[0, [0, 1, 2, 1, 2, 3, 0, 3]].view(4, 2), matrix)
    return torch.cat([corners.amin(0), corners.amax(0)])[None].float()


def assert_follows_the_pixels(compose, seed, is_pil=False):
    """Each pixel of the input holds its own position."""
    rows, columns = torch.meshgrid(torch.arange(97), torch.arange(131), indexing="ij")
    ramp = torch.stack([columns, rows, torch.full_like(rows, 255)])
    outcome = attempt(compose, [as_pil(ramp.byte()) if is_pil else ramp.float()], seed)
    assert outcome.error is None
    result, geometry = outcome.value
    result = functional.pil_to_tensor(result) if is_pil else result
    assert (geometry.input_size.tolist(), geometry.output_size.tolist()) == ([97, 131], [*result.shape[1:]])
    y, x = torch.nonzero(result[2] > 254.99, as_tuple=True)
    sources = moved(torch.stack([x, y], 1) + 0.5, geometry.matrix.inverse()) - 0.5
    errors = (sources - result[:2, y, x].T).abs().amax(1)
    assert len(errors) > 300
    assert errors.quantile(0.7) < (1.1 if is_pil else 0.1)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@pytest.mark.parametrize("name", RECIPES)
def test_the_matrix_moves_a_box_as_torchvision_does(name, lowering):
    recipe, boxes = RECIPES[name], tv_tensors.BoundingBoxes(BOX, format="XYXY", canvas_size=(97, 131))
    for seed in range(4):
        ours = attempt(Compose([Track(recipe)], **LOWERINGS[lowering]), [photo()], seed)
        plain = attempt(Compose(recipe, **LOWERINGS[lowering]), [photo()], seed)
        assert ours.state == plain.state
        assert_same(ours.value[0], plain.value)
        _, expected = attempt(v2.Compose(recipe), [photo(), boxes], seed).value
        torch.testing.assert_close(hull(BOX, ours.value[1].matrix), expected.data, atol=0.01, rtol=0)


@pytest.mark.parametrize("is_pil", [False, True])
@pytest.mark.parametrize("api", [v1, v2])
def test_the_matrix_says_where_the_pixels_went(api, is_pil):
    for seed, transform in enumerate(
        [
            api.RandomRotation(170, Mode.BILINEAR, expand=True),
            api.RandomRotation((90, 90), Mode.BILINEAR, expand=True),
            api.RandomRotation(60, Mode.BILINEAR, center=[30, 50]),
            api.RandomAffine(40, (0.1, 0.1), (0.7, 1.1), 10, Mode.BILINEAR),
            api.RandomPerspective(0.5, 1),
            api.RandomResizedCrop((150, 120)),
        ]
    ):
        assert_follows_the_pixels(api.Compose([Track([transform, api.RandomVerticalFlip(1)])]), seed, is_pil)


def test_lazy_code_and_own_draws_are_followed():
    class Corner(v1.RandomCrop):
        @staticmethod
        def get_params(image, size):
            return 3, 8, *size

    def on_pil(image):
        turned = PIL.ImageOps.mirror(image.crop((5, 9, 120, 90))).transpose(PIL.Image.Transpose.ROTATE_90)
        return turned.resize((100, 90))

    def on_tensor(image):
        return Compose([v2.Pad(2)])(functional.resize(image[:, 7:, :-9].flip(-1), [120, 140]))

    assert_follows_the_pixels(Compose([Track([Corner((80, 100))])]), 0)
    assert_follows_the_pixels(Compose([Track([on_pil])], lazy=True), 0, is_pil=True)
    assert_follows_the_pixels(Compose([Track([on_tensor])], lazy=True), 0)
    assert_follows_the_pixels(Track(Compose([on_tensor], lazy=True)), 0)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("form", [lambda x, n: x, lambda x, n: (x, n), lambda x, n: {"name": str(n), "x": x}])
def test_a_batch_is_traced_once_and_equals_the_loop(name, form, monkeypatch):
    compose = Compose([Track([*RECIPES[name], v2.Resize((20, 24))]), v2.ToDtype(torch.float32)])
    samples = [form(photo(90 + n, 131 - n), n) for n in range(6)]
    loop = attempt(lambda: list(map(compose, samples)), [], 1)
    if name != "choice" or bulk._multinomial_uses_exponential_sampling():
        monkeypatch.setattr("dalivision._driver.run._trace_each", None)
    for collate, expected in ((False, loop.value), (True, default_collate(loop.value))):
        batch = attempt(lambda x=collate: compose.batch(samples, collate=x), [], 1)
        assert (batch.error, batch.state) == (None, loop.state)
        assert_same(batch.value, expected)


def test_tracked_views_of_files_in_the_loader(tmp_path):
    for n in range(5):
        as_pil(photo(60 + n, 80)).save(tmp_path / f"{n}.png")
    rows = [(tmp_path / f"{n}.png", n) for n in range(5)]
    views = dalivision.Views([Track(CROP), Track([v2.Resize((9, 9)), v2.RandomHorizontalFlip(1)])])
    for compose in (Compose([dalivision.Decode(), views]), Compose([Track([dalivision.Decode(), *CROP])])):
        expected = attempt(lambda x=compose: default_collate(list(map(x, rows))), [], 0).value
        assert_same(attempt(compose.batch, [rows], 0).value, expected)
        (batch,) = dalivision.DataLoader(rows, 5, transform=compose)
        assert [each.shape for each in tree_leaves(batch)] == [each.shape for each in tree_leaves(expected)]
    assert batch[1].input_size.tolist() == [[60 + n, 80] for n in range(5)]


def test_a_track_inside_another_and_steps_that_torchvision_runs():
    inner = Track(
        [v2.Resize((50, 60)), v2.ToDtype(torch.float64), v2.RandomInvert(1), v2.ToDtype(torch.float32)]
    )
    (_, small), whole = Compose([Track([v2.Pad(3), v2.GaussianNoise(), inner])])(photo(94, 114) / 255)
    assert small.matrix.tolist() == [[0.5, 0, 0], [0, 0.5, 0], [0, 0, 1]]
    assert whole.matrix.tolist() == [[0.5, 0, 1.5], [0, 0.5, 1.5], [0, 0, 1]]
    _, geometry = Track([v2.ToImage(), v2.CenterCrop(4)])(np.zeros((10, 8, 3), np.uint8))
    assert geometry.matrix[:2, 2].tolist() == [-2, -3]


def reads_pixels(image):
    return image.roll(3, -1)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (v2.ElasticTransform(), "ElasticTransform.*no single matrix"),
        (v2.AugMix(), "AugMix"),
        (v2.FiveCrop(9), "FiveCrop.*several images"),
        (dalivision.Views([v2.Resize(9)] * 2), "Views.*several images"),
        (v2.RandomApply([v2.Pad(2, padding_mode="reflect")], 1), r"for Pad.*reflected"),
        (v2.RandomCrop(99, 4, padding_mode="symmetric"), "RandomCrop.*reflected"),
        (reads_pixels, "reads_pixels.*lazy=True"),
        (v2.Lambda(lambda x: x), "Lambda"),
        (Compose([reads_pixels], lazy=True), "reads_pixels: it needs pixels at"),
        (v2.Compose([v2.ToDtype(torch.float64), v2.Resize(9)]), "Resize.*float64"),
    ],
)
def test_it_never_guesses(transform, message):
    for call in (Track([transform]), lambda x: Compose([Track([transform])]).batch([x] * 4)):
        with pytest.raises(UnsupportedTransform, match=message):
            call(photo())


def test_samples_that_have_no_one_matrix(tmp_path):
    as_pil(photo()).save(tmp_path / "a.jpg")
    for recipe, sample, message in (
        ([dalivision.Decode(min_size=9)], tmp_path / "a.jpg", "min_size"),
        ([v2.Resize(9)], (as_pil(photo()), as_pil(photo(9, 9))), "differ in size"),
        ([], "a word", "no image"),
    ):
        with pytest.raises(UnsupportedTransform, match=message):
            Track(recipe)(sample)


@pytest.mark.parametrize("layout", ["XYXY", "XYWH", "CXCYWH", *["CXCYWHR", "XYXYXYXY"] * HAS_POINTS])
def test_annotations_come_back(layout):
    image, target = detection_sample(box_format=layout)
    recipe = [v2.Pad(30), v2.Resize((360, 440)), v2.RandomHorizontalFlip(1)]
    (_, result), geometry = Compose([Track(recipe)])(image, target)
    boxes, masks = geometry.invert(result["boxes"]), geometry.invert(result["masks"])
    assert (type(boxes), boxes.format, boxes.canvas_size) == (
        type(target["boxes"]),
        target["boxes"].format,
        (120, 160),
    )
    torch.testing.assert_close(boxes.data, target["boxes"].data, atol=1e-3, rtol=0)
    assert_same(masks, target["masks"])


def test_points_plain_boxes_and_whole_numbers():
    _, geometry = Track([v2.Resize((50, 50)), v2.Pad(5)])(photo(100, 200))
    assert geometry.invert(torch.tensor([[5, 5, 55, 55]])).tolist() == [[0, 0, 200, 100]]
    assert geometry.invert(torch.tensor([[30.0, 30]])).tolist() == [[100, 50]]
    assert geometry.invert(torch.empty(0, 4)).shape == (0, 4)
    if HAS_POINTS:
        points = geometry.invert(KeyPoints([[[30.0, 30], [6, 6]]], canvas_size=(60, 60)))
        assert (type(points), points.canvas_size, points.tolist()) == (
            KeyPoints,
            (100, 200),
            [[[100, 50], [4, 2]]],
        )


def test_maps_come_back_bilinearly_and_are_zero_where_the_result_was_not():
    _, geometry = Track([v2.CenterCrop((40, 64)), v2.RandomHorizontalFlip(1)])(photo(50, 80))
    logits = torch.randn(2, 5, 10, 16, generator=torch.Generator().manual_seed(0), requires_grad=True)
    enlarged = torch.nn.functional.interpolate(logits, (40, 64), mode="bilinear").flip(-1)
    back = geometry.invert(logits)
    torch.testing.assert_close(back, torch.nn.functional.pad(enlarged, (8, 8, 5, 5)), atol=1e-4, rtol=0)
    assert back.requires_grad
    assert geometry.invert(logits.bfloat16()).dtype is torch.bfloat16
    labels = logits[0].argmax(0) + 2**40
    expected = labels.repeat_interleave(4, 0).repeat_interleave(4, 1).flip(-1)
    assert torch.equal(geometry.invert(labels), torch.nn.functional.pad(expected, (8, 8, 5, 5)))


def test_a_collated_geometry_takes_a_batch_or_a_list():
    compose = Compose([Track([v2.Resize((20, 20))])])
    _, alike = compose.batch(photos(4, 40, 60))
    _, unlike = pickle.loads(pickle.dumps(compose.batch([photo(40, 60), photo(20, 20)])))
    assert type(unlike) is Geometry
    assert alike.invert(torch.ones(4, 20, 20, dtype=torch.int64)).shape == (4, 40, 60)
    assert alike.invert(torch.ones(4, 1, 4)).tolist() == [[[3, 2, 3, 2]]] * 4
    assert [each.shape for each in unlike.invert(torch.ones(2, 7, 5, 5))] == [(7, 40, 60), (7, 20, 20)]
    assert [each.tolist() for each in unlike.invert([torch.ones(1, 4), torch.ones(0, 4)])] == [
        [[3, 2, 3, 2]],
        [],
    ]
    boxes = tv_tensors.BoundingBoxes(torch.ones(4, 4), format="XYXY", canvas_size=(40, 60))
    for prediction, error, message in (
        (torch.ones(3, 7, 5, 5), ValueError, r"batch of 4.*\(3, 7, 5, 5\)"),
        ([torch.ones(1, 4)] * 5, ValueError, "batch of 4.*5 items"),
        (torch.ones(4, 4), ValueError, "batch of 4"),
        (boxes, ValueError, "a list"),
        ([boxes] * 4, ValueError, "canvas"),
        (torch.ones(4, 1, 3, 4), ValueError, "no map"),
        (torch.ones(4, 3, 17, 2), ValueError, "no map"),
        (torch.ones(4, 5, 5), ValueError, "no map"),  # five boxes with their scores
        ({"boxes": boxes}, TypeError, "dict"),
    ):
        with pytest.raises(error, match=message):
            alike.invert(prediction)


def test_explain_and_preview_take_a_track():
    compose = Compose([Track(CROP)])
    assert "traces such samples once" in str(compose.explain(photo()))
    assert compose.preview(photo(), n=2).mode == "RGB"


@pytest.mark.parametrize("label", [torch.eye(3), torch.ones(2, 17, 3)])
def test_a_tensor_beside_the_image_is_not_taken_for_it(label, tmp_path):
    def flip(image, target):
        return v1.functional.hflip(image), {"points": target["points"].roll(1)}

    as_pil(photo()).save(tmp_path / "a.png")
    _, geometry = Track([Track([dalivision.Decode()])])(tmp_path / "a.png", label)
    assert geometry.input_size.tolist() == geometry.output_size.tolist() == [97, 131]
    _, geometry = Compose([Track([flip])], lazy=True)(as_pil(photo()), {"points": label})
    assert geometry.matrix[0].tolist() == [-1, 0, 131]


def test_an_untouched_image_does_not_vouch_for_another(tmp_path):
    def by_numpy(image, other):
        return torch.from_numpy(np.array(image)[:, ::-1].copy()), other

    as_pil(photo()).save(tmp_path / "a.png")
    for recipe, inputs in (
        ([by_numpy], [as_pil(photo()), as_pil(photo())]),
        ([lambda depth, image: (depth, image.roll(5, -1))], [photo()[:1], photo()]),
        ([lambda depth, image: (depth, image.flip(-1))], [photo()[:1], photo()]),
        (
            [v2.RandomHorizontalFlip(1), dalivision.Decode(key=1)],
            [tv_tensors.Image(photo()), tmp_path / "a.png"],
        ),
    ):
        with pytest.raises(UnsupportedTransform):
            Compose([Track(recipe)], lazy=True)(*inputs)


def test_a_degenerate_warp_is_refused():
    errors = {type(attempt(Track([v2.RandomPerspective(1, 1)]), [photo(3, 3)], n).error) for n in range(40)}
    assert errors - {torch.linalg.LinAlgError} == {type(None), UnsupportedTransform}


class Jitter:
    def __call__(self, image, target):
        image = PIL.ImageEnhance.Color(v1.ColorJitter(0.2, 0.2, 0.2, 0.1)(image)).enhance(1.2)
        return v1.functional.adjust_sharpness(image.convert("RGB"), 1.5), target


def round_trip(image, target):
    image = functional.to_image(v1.functional.to_pil_image(v1.functional.pil_to_tensor(image)))
    return functional.to_pil_image(v1.functional.convert_image_dtype(image)), target


def crop_both(image, target):
    top, left, height, width = v1.RandomCrop.get_params(image, (60, 80))
    moved = {**target, "boxes": target["boxes"] - torch.tensor([left, top] * 2)}
    return v1.functional.crop(image, top, left, height, width), moved


@pytest.mark.parametrize("lowering", EACH_KERNELS)
def test_own_code_is_followed_through_conversions_and_colour_steps(lowering):
    recipe = [Jitter(), crop_both, round_trip, styles.detection, lambda x, y: (x * 2 - 1, y)]
    compose = Compose([Track(recipe)], lazy=True, strict=True, **LOWERINGS[lowering])
    samples = [(image, styles.boxes_for(image, 4)) for image in map(as_pil, photos(4))]
    results = attempt(lambda: compose.batch(samples, collate=False, unpack=True), [], 0).value
    expected = attempt(lambda: [v2.Compose(recipe)(*sample) for sample in samples], [], 0).value
    for ((image, target), geometry), (_, given), theirs in zip(results, samples, expected, strict=True):
        assert_same((image.cpu(), target), theirs)
        # The code scales the boxes by a factor that it has not rounded, as it has the size.
        torch.testing.assert_close(geometry.invert(target["boxes"]), given["boxes"], atol=0.2, rtol=0)
