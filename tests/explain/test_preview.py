"""The contact sheet."""

import PIL.ImageDraw
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from dalivision._explain.annotations import colour_of
from tests.support.inputs import detection_sample, photo, photos
from tests.support.scenarios import NORM


def tiles(sheet):
    pixels = v2.functional.pil_to_tensor(sheet)
    return [pixels[:, 18:242, left : left + 224] for left in range(6, sheet.width - 224, 230)]


def test_preview_undoes_normalize():
    image = photo(224, 224)
    assert [torch.equal(tile, image) for tile in tiles(dalivision.Compose(NORM).preview(image, n=2))] == [
        True
    ] * 3


def test_preview_draws_annotations_and_strips():
    compose, (image, target) = (
        dalivision.Compose([v2.RandomHorizontalFlip(), v2.ToPureTensor()]),
        detection_sample(),
    )
    bare = compose.preview(image, n=1).tobytes()
    for name in target.keys() - {"labels", "name"}:
        assert compose.preview(image, target[name], n=1).tobytes() != bare
    assert compose.preview(tv_tensors.Video(photos(5)), n=1).width == 5 * 129 - 1 + 2 * 6
    with pytest.raises(ValueError, match="at least 1"):
        compose.preview(image, n=0)


def test_preview_copes_with_other_layouts_and_nested_strictness():
    image = photo(224, 224)
    expected = dalivision.Compose(NORM).preview(image, n=1).tobytes()
    to_hwc = dalivision.Compose([*NORM, lambda x: x.permute(1, 2, 0)], strict=True)
    assert dalivision.Compose([to_hwc]).preview(image, n=1).tobytes() == expected
    assert dalivision.Compose([v2.ToImage()]).preview(image[0].numpy(), n=1).size == (466, 248)


@pytest.mark.parametrize("min_size", [60, 120])
def test_an_object_keeps_its_colour_when_others_are_dropped(min_size):
    image, target = detection_sample(tv_tensors.Image(torch.zeros(3, 224, 224, dtype=torch.uint8)))
    target = {name: tv_tensors.wrap(target[name].flip(0), like=target[name]) for name in ("boxes", "masks")}
    recipe = [v2.SanitizeBoundingBoxes(size, labels_getter=None) for size in (50, min_size)]
    before, after = tiles(dalivision.Compose(recipe).preview(image, target, n=1))
    assert (before[:, 210, 20].any(), after[:, 210, 20].any()) == (True, False)
    assert before[:, 170, 160:220].any()
    assert torch.equal(before[:, 170, 160:220], after[:, 170, 160:220])


def test_classes_have_colours_of_their_own_and_255_is_grey():
    assert len(set(map(colour_of, range(254)))) == 254
    classes = torch.tensor([*range(27), 255]).repeat_interleave(8).expand(224, -1)
    black = tv_tensors.Image(torch.zeros(3, 224, 224, dtype=torch.uint8))
    tile, _ = tiles(dalivision.Compose([]).preview(black, tv_tensors.Mask(classes), n=1))
    assert len(tile[:, 0, :-8].unique(dim=1).T) == 27
    assert tile[..., -8:].flatten(1).unique(dim=1).T.tolist() == [[100] * 3, [180] * 3]


def test_boxes_show_their_labels_and_tiles_their_sizes(monkeypatch):
    written = []
    monkeypatch.setattr(
        PIL.ImageDraw.ImageDraw, "text", lambda pen, place, text, *_, **__: written.append(text)
    )
    image, target = detection_sample()
    dalivision.Compose([v2.Resize(30)]).preview(image, {"crowd": torch.zeros(3).long(), **target}, n=1)
    assert written == ["4", "7", "9"] * 2 + ["input: 160x120", "draw 1: 40x30"]


def test_annotations_in_a_subclass_of_dict_are_drawn():
    class Row(dict):
        pass

    image, target = detection_sample()
    compose = dalivision.Compose([])
    plain, own = (compose.preview(kind(image=image, **target), n=1).tobytes() for kind in (dict, Row))
    assert own == plain != compose.preview(image, n=1).tobytes()
