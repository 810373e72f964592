"""Samples as v2 takes them: any nesting of images, videos, masks, boxes and key points."""

import collections

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import dalivision
from tests.support.catalogue import CASES, MEAN, STD
from tests.support.inputs import as_pil, detection_sample, if_present, noise, photo, photos
from tests.support.oracle import (
    EACH_LOWERING,
    ONE_LEVEL,
    Bound,
    assert_close,
    assert_parity,
    assert_refused,
    assert_same,
    attempt,
    both,
    image_pairs,
)

pytestmark = pytest.mark.usefixtures("cuda_kernels_too")

Pair = collections.namedtuple("Pair", "image label")
GEOMETRY = [
    v2.RandomZoomOut(fill={tv_tensors.Image: (1, 2, 3), "others": 0}, p=0.8),
    v2.RandomHorizontalFlip(),
    v2.RandomCrop(100, 8, fill={tv_tensors.Mask: 9, "others": 7}),
    v2.RandomVerticalFlip(),
    v2.CenterCrop(90),
]


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.name.startswith("v2")], ids=lambda case: case.name
)
def test_one_draw_moves_the_whole_sample(case):
    """The image is what it would be alone, which test_parity.py holds. All else is torchvision's."""
    for seed, image in enumerate([None, as_pil(photo()), photo() / 255, tv_tensors.Video(photos(2))]):
        image, target = detection_sample(image)
        ours, theirs = both([case.transform], image, target, seed=seed, may_refuse=True)
        image_pairs(ours, theirs)
        if case.name == "v2.ElasticTransform":  # beside boxes, the displacement is torchvision's own
            assert_close(ours, theirs, ONE_LEVEL)
        elif theirs is not None:
            assert_same(ours[0], attempt(dalivision.Compose([case.transform]), [image], seed).value)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@pytest.mark.parametrize("box_format", [box_format.name for box_format in tv_tensors.BoundingBoxFormat])
def test_boxes_of_every_format(box_format, lowering):
    recipe = [*GEOMETRY, v2.ClampBoundingBoxes(), *if_present("ClampKeyPoints"), v2.SanitizeBoundingBoxes()]
    for seed in range(3):
        sample = detection_sample(box_format=box_format)
        assert_parity(recipe, *sample, lowering=lowering, seed=seed, strict=True)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_iou_crop(lowering):
    recipe = [
        v2.RandomInvert(1),
        v2.RandomIoUCrop(),
        v2.SanitizeBoundingBoxes(),
        v2.ConvertBoundingBoxFormat("XYWH"),
    ]
    results = [
        assert_parity(recipe, *detection_sample(), lowering=lowering, seed=s, strict=True) for s in range(12)
    ]
    assert len({len(target["boxes"]) for _, target in results}) > 1
    assert_refused([v2.RandomIoUCrop()], photo(), lowering=lowering)


@pytest.mark.parametrize(
    "inputs",
    [
        (photo(), 3),
        ((photo(), 3),),
        ([photo(), torch.tensor(3)],),
        (Pair(as_pil(photo()), "cat"),),
        ({"a": [{"image": tv_tensors.Image(photo())}, None], "depth": photo(index=1)},),
        (collections.OrderedDict(left=as_pil(photo()), right=as_pil(photo(index=1))),),
        (as_pil(photo()), as_pil(photo(index=1)).convert("P")),
        (tv_tensors.Image(photo()), tv_tensors.Video(photos(2)), tv_tensors.Image(photo().short())),
        (tv_tensors.Image(photo()), tv_tensors.Image(photo(50, 60))),
        (torch.tensor(3), photo()),
        (tv_tensors.Mask(photo()[0]),),
        (noise(97, 131, 3).numpy(), np.arange(3)),
        ("no image", 1),
    ],
)
def test_structures(inputs):
    tails = (
        [],
        [v2.ToImage()],
        [v2.PILToTensor(), v2.RandomInvert(1)],
        [v2.ToPureTensor(), v2.RandomInvert(1)],
    )
    for tail in (*tails, [v2.ToPILImage()], [v2.FiveCrop(8), v2.RandomInvert(1)], [v1.CenterCrop(8)]):
        assert_parity([*GEOMETRY[1:], *tail], *inputs, may_refuse=True)
        assert_parity(tail or [v2.Identity()], *inputs, may_refuse=True)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_dtypes_by_type(lowering):
    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    image, target = assert_parity(
        [v2.ToDtype(dtypes, scale=True)], *detection_sample(), lowering=lowering, strict=True
    )
    assert (image.dtype, target["masks"].dtype) == (torch.float32, torch.int64)
    assert_refused([v2.ToDtype({tv_tensors.Mask: torch.int64})], *detection_sample(), lowering=lowering)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_output_dtypes(dtype):
    levels = torch.arange(256, dtype=torch.uint8).expand(3, 2, 256)
    scale, normalize = v2.ToDtype(dtype, scale=True), v2.Normalize(MEAN, STD)
    assert_parity([scale, normalize], levels, bound=Bound(0, 0), strict=True)
    assert_parity(
        [v2.ToDtype(torch.float32, scale=True), normalize, scale], levels, bound=Bound(0, 0), strict=True
    )
    every_half = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    awkward = torch.stack([every_half, every_half * (1 + 2**-11), every_half * 1.001]).view(3, 256, 256)
    assert_parity([v2.ToDtype(dtype), v2.ToDtype(torch.float32)], awkward, bound=Bound(0, 0), strict=True)


def test_pil_colour_steps_are_identical_for_every_colour():
    colours = torch.arange(2**24, dtype=torch.int32).view(4096, 4096, 1).view(torch.uint8)[..., :3]
    image = PIL.Image.fromarray(colours.contiguous().numpy())
    for transform in (
        v2.ColorJitter(hue=(-0.3, -0.3)),
        v2.ColorJitter(saturation=(1.7, 1.7)),
        v2.Grayscale(),
    ):
        ours, theirs = both([transform], image, strict=True)
        assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize("size", [(300, 2, 20, 5), (120, 40, 30, 38), (40, 120, 38, 30), (90, 20, 80, 60)])
@pytest.mark.parametrize("mode", [Mode.BILINEAR, Mode.BICUBIC, Mode.LANCZOS, Mode.NEAREST])
def test_pil_resize_is_identical_in_either_order_of_passes(size, mode):
    assert_parity(
        [v2.Resize(size[2:], mode), v2.RandomVerticalFlip(1)], as_pil(noise(3, *size[:2])), strict=True
    )


def test_a_pil_result_is_the_callers_own_and_keeps_its_metadata():
    for channels in (1, 3):
        image = as_pil(photo()[:channels])
        image.info["dpi"] = (72, 72)
        result = dalivision.Compose([v2.Resize(20)])(image)
        result.load()[0, 0] = 0
        assert result.info == {"dpi": (72, 72)}


@pytest.mark.parametrize("lowering", ["kernels", "builtin"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_result_shares_the_inputs_memory_only_where_torchvisions_does(case, lowering):
    for value in (photo(), photos(2) / 255, photo()[:1]):
        ours, theirs = both([case.transform], value, lowering=lowering, seed=3, may_refuse=True)
        if torch.is_tensor(theirs):
            is_view = ours.untyped_storage().data_ptr() == value.untyped_storage().data_ptr()
            assert theirs.untyped_storage().data_ptr() == value.untyped_storage().data_ptr() or not is_view
            assert is_view or ours.is_contiguous() or ours.stride() == theirs.stride()


@pytest.mark.parametrize("api", [v1, v2])
def test_in_place_transforms_change_the_input(api):
    for transform in (api.Normalize(MEAN, STD, inplace=True), api.RandomErasing(1, inplace=True)):
        ours, theirs = photo() / 255, photo() / 255
        torch.manual_seed(0)
        dalivision.Compose([api.CenterCrop(60), transform], strict=True)(ours)
        torch.manual_seed(0)
        api.Compose([api.CenterCrop(60), transform])(theirs)
        assert torch.equal(ours, theirs)
        assert not torch.equal(ours, photo() / 255)


def test_iou_crop_takes_a_video_beside_labels():
    _, target = detection_sample(photo())
    video = tv_tensors.Video(photos(3))
    assert_parity([v2.RandomIoUCrop()], video, target, strict=True)
