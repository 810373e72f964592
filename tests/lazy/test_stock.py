"""Stock transforms and functionals that user code calls stay lazy, with the bits that they have in a list."""

import collections
import dataclasses

import pytest
import timm.data
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.functional import resize, to_tensor
from torchvision.transforms.v2.functional import horizontal_flip

from dalivision import Compose
from dalivision._lazy.functionals import KNOWN_CALLS
from tests.support.catalogue import CASES, MEAN, STD
from tests.support.inputs import as_pil, detection_sample, noise, photo, photos
from tests.support.oracle import (
    EACH_KERNELS,
    LOWERINGS,
    ONE_LEVEL,
    assert_parity,
    assert_same,
    attempt,
    both,
    moved,
)

FLIP, NATIVE = v2.RandomHorizontalFlip(1), {"lazy": True, "strict": True}


def calling(transform):
    """User code that calls the transform."""
    return lambda *inputs: transform(*inputs)


@pytest.mark.parametrize("lowering", EACH_KERNELS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_stock_transform_is_as_native_in_user_code_as_in_the_list(case, lowering):
    t, options = case.transform, LOWERINGS[lowering]
    values = photo(), tv_tensors.Image(photo() / 255), as_pil(photo()), tv_tensors.Video(photos(4, 70, 90))
    for seed, value in enumerate(values):
        listed = Compose([FLIP, t], strict=True, **options)
        is_native = (expected := attempt(listed, [value], seed)).error is None
        if not is_native:
            expected = attempt(Compose([FLIP, t], **options), [value], seed)
        own = attempt(Compose([FLIP, calling(t)], lazy=True, strict=is_native, **options), [value], seed)
        assert (type(own.error), own.state) == (type(expected.error), expected.state), own.error
        assert_same(moved(own.value, "cpu"), moved(expected.value, "cpu"))


@pytest.mark.parametrize("lowering", EACH_KERNELS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_training": True, "auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.8, "re_mode": "const"},
        {"is_training": True, "auto_augment": "augmix-m5-w4-d2", "train_crop_mode": "rkrc"},
    ],
    ids=str,
)
def test_timms_transforms_whole_and_one_by_one(options, lowering):
    def one_by_one(image):
        for transform in whole.transforms:
            image = transform(image)
        return image

    whole = timm.data.create_transform(64, **options)
    for seed in range(4):
        for code in (calling(whole), one_by_one):
            assert_parity([code], as_pil(photo()), seed=seed, lowering=lowering, **NATIVE)


def test_v2_transforms_on_an_image_and_its_target():
    whole = v2.Compose([v2.RandomZoomOut(), v2.RandomIoUCrop(), FLIP, v2.SanitizeBoundingBoxes()])
    for seed in range(4):
        assert_parity([calling(whole)], *detection_sample(), seed=seed, **NATIVE)


CORNERS = [[0, 0], [130, 0], [130, 96], [0, 96]]
ARGUMENTS = {
    "adjust_brightness": {"brightness_factor": 1.3},
    "adjust_contrast": {"contrast_factor": 0.6},
    "adjust_hue": {"hue_factor": 0.2},
    "adjust_saturation": {"saturation_factor": 1.5},
    "adjust_sharpness": {"sharpness_factor": 2},
    "affine": {"angle": 90, "translate": [3, 4], "scale": 1, "shear": [0.0, 0.0]},
    "center_crop": {"output_size": [30, 41]},
    "convert_image_dtype": {"dtype": torch.float32},
    "crop": {"top": 1, "left": 2, "height": 30, "width": 40},
    "elastic_transform": {"displacement": noise(1, 97, 131, 2, dtype=torch.float32) / 20},
    "erase": {"i": 1, "j": 2, "h": 9, "w": 8, "v": torch.ones(3, 1, 1)},
    "five_crop": {"size": [20, 30]},
    "gaussian_blur": {"kernel_size": [5, 5]},
    "jpeg": {"quality": 50},
    "normalize": {"mean": MEAN, "std": STD},
    "pad": {"padding": [1, 2]},
    "permute_channels": {"permutation": [2, 0, 1]},
    "perspective": {"startpoints": CORNERS, "endpoints": [[5, 3], *CORNERS[1:]]},
    "posterize": {"bits": 3},
    "resize": {"size": [40, 50]},
    "resized_crop": {"top": 1, "left": 2, "height": 30, "width": 40, "size": [20, 20]},
    "rotate": {"angle": 30.0, "interpolation": InterpolationMode.BILINEAR},
    "solarize": {"threshold": 0.5},
    "ten_crop": {"size": [20, 30]},
    "to_dtype": {"dtype": torch.float32, "scale": True},
    "to_grayscale": {"num_output_channels": 3},
}
FUNCTIONALS = {
    f"{api.__name__.rpartition('.')[2]}.{known.name}": getattr(api.functional, known.name)
    for known in KNOWN_CALLS
    for api in (v1, v2)
    if hasattr(api.functional, known.name)
}


def test_each_row_of_the_table_is_a_functional():
    assert {name.rpartition(".")[2] for name in FUNCTIONALS} == {known.name for known in KNOWN_CALLS}


@pytest.mark.parametrize("lowering", EACH_KERNELS)
@pytest.mark.parametrize("name", FUNCTIONALS)
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_each_known_functional_stays_lazy_by_position_and_by_keyword(name, lowering):
    function, arguments = FUNCTIONALS[name], ARGUMENTS.get(name.rpartition(".")[2], {})
    first, tested = function.__code__.co_varnames[0], 0
    by_position = lambda x: function(x, *arguments.values())  # noqa: E731
    for value in (photo(), photo() / 255, tv_tensors.Image(photo()), as_pil(photo())):
        if attempt(by_position, [value], 0).error is None and not (name == "v2.jpeg" and lowering == "cuda"):
            for code in (by_position, lambda x: function(**{first: x}, **arguments)):
                assert_parity([FLIP, code], value, bound=ONE_LEVEL, lowering=lowering, **NATIVE)
        tested += attempt(by_position, [value], 0).error is None
    assert tested


def test_names_that_were_imported_earlier_stay_lazy():
    assert_parity([lambda x: horizontal_flip(to_tensor(resize(x, 40)))], as_pil(photo()), **NATIVE)


def test_a_functional_in_place_writes_to_its_lazy_image():
    def code(image):
        image = image / 255
        return v1.functional.normalize(image, MEAN, STD, inplace=True) is image, image

    assert assert_parity([code], photo(), **NATIVE)[0]


@pytest.mark.parametrize("lowering", EACH_KERNELS)
def test_stock_transforms_take_a_lazy_stack_in_user_code_and_after_it(lowering):
    def frames(image):
        return torch.stack([image[..., :50, :60], image[..., 9:59, 5:65].flip(-1)])

    tail = [v2.RandomCrop(40), v2.ToDtype(torch.float32, scale=True), v1.Normalize(MEAN, STD)]
    for recipe in ([FLIP, frames, *tail], [FLIP, frames, calling(v1.Compose(tail))]):
        assert_parity(recipe, photo(), bound=ONE_LEVEL, lowering=lowering, **NATIVE)


def test_ten_crops_are_stacked_lazily():
    crops = v1.Compose([v1.Resize(40), v1.TenCrop(32)])
    stack = v1.Lambda(lambda parts: torch.stack([v1.ToTensor()(part) for part in parts]))
    for recipe in ([crops, stack], [calling(v1.Compose([crops, stack]))]):
        assert_parity(recipe, as_pil(photo()), **NATIVE)


@dataclasses.dataclass
class Record:
    image: object
    label: int = 3


class Row(dict):
    pass


@pytest.mark.parametrize("lowering", EACH_KERNELS)
@pytest.mark.parametrize("kind", [Record, Row, collections.UserDict])
def test_images_in_any_container_are_lazy(kind, lowering, always_pipeline, runs):
    def image_of(sample):
        return sample.image if kind is Record else sample["image"]

    def code(sample):
        return kind(image=to_tensor(resize(image_of(sample), [20, 20])), label=4)

    sample, inner = kind(image=as_pil(photo()), label=3), Compose([code])
    for recipe in ([code], [calling(inner)]):
        compose = Compose(recipe, **NATIVE, **LOWERINGS[lowering])
        compose(sample)
        runs.clear()
        results = compose.batch([sample] * 3, collate=False)
        assert len([graph for graph, _ in runs if (graph.gpu is not None) == (lowering == "cuda")]) == 1
        assert [type(each) for each in results] == [kind] * 3
        assert_same(image_of(results[2]).cpu(), image_of(code(sample)))


def test_a_stock_transform_that_is_called_by_keyword_stays_lazy():
    whole = v1.Compose([v1.RandomResizedCrop(20), v1.ToTensor()])
    assert_parity([lambda x: v1.Normalize(MEAN, STD)(tensor=whole(img=x))], as_pil(photo()), **NATIVE)


def test_a_subclass_of_compose_gets_lazy_images_by_keyword(always_pipeline, runs):
    class ByName(Compose):
        def __call__(self, *, image, mask):
            return {"image": to_tensor(resize(image, 40)), "mask": horizontal_flip(mask)}

    inputs = {"image": as_pil(photo()), "mask": tv_tensors.Mask(photo()[0])}
    assert_same(ByName([], lazy=True)(**inputs), ByName([])(**inputs))
    assert len(runs) == 1


def test_a_base_classes_forward_is_not_taken_for_the_usual_one():
    never = v2.RandomInvert(0)
    assert_parity([lambda x: v2.Transform.forward(never, x)], photo(), **NATIVE)


@pytest.mark.parametrize("lazy", [False, True])
def test_an_elastic_warp_takes_a_mask(lazy):
    warp, mask = v2.ElasticTransform(9.0), tv_tensors.Mask(photo()[0] // 64)
    ours, theirs = both([calling(warp) if lazy else warp], tv_tensors.Image(photo()), mask, lazy=lazy)
    assert_same(ours[1], theirs[1])
