"""Copies and pickles. The stored ones were written by a release, and must never be written again."""

import copy
import io
import pickle
import pickletools

import pytest
import torch
from torchvision.transforms import v2

import dalivision
from tests.support import STORED
from tests.support.inputs import as_pil, photo, photos
from tests.support.oracle import EACH_LOWERING, LOWERINGS, assert_same, attempt

RECIPE = [v2.RandomCrop(40, 4), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]


def saved_by_torch(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_by_torch, lambda thing: pickle.loads(pickle.dumps(thing))]
)
def test_copies_work_before_and_after_use(duplicate, lowering, always_pipeline):
    compose = dalivision.Compose(RECIPE, num_threads=2, **LOWERINGS[lowering])
    before, state = duplicate(compose), set(vars(compose))
    expected = attempt(compose, [photos(3)], 0).value
    assert set(vars(compose)) == state
    for twin in (before, duplicate(compose)):
        assert repr(twin) == repr(compose)
        assert_same(attempt(twin, [photos(3)], 0).value, expected)


def test_a_pickle_holds_only_public_names_transforms_and_options():
    compose = dalivision.Compose([dalivision.Decode()])
    words = [word for _, word, _ in pickletools.genops(pickle.dumps([compose, dalivision.PipelineCHW([])]))]
    assert {word for word in words if "dalivision" in str(word)} == {"dalivision"}
    own = set(vars(compose)) - set(vars(torch.nn.Module()))
    assert own == {
        "transforms",
        "decoder",
        "device",
        "num_threads",
        "batch_size",
        "operators",
        "strict",
        "lazy",
        "channels_last",
    }


def test_pickles_of_format_1_open():
    compose, pipeline, for_gpu = pickle.loads((STORED / "format_1.pickle").read_bytes())
    assert (compose.num_threads, compose.batch_size, compose.operators, compose.strict) == (
        2,
        8,
        "builtin",
        True,
    )
    assert compose.lazy is pipeline.lazy is False
    assert compose.transforms[0].apply_exif_orientation
    file = io.BytesIO()
    as_pil(photo()).save(file, "PNG")
    assert torch.equal(compose(file.getvalue()), v2.CenterCrop(32)(photo()))
    assert torch.equal(pipeline.run(photo()), v2.Pad(2)(photo()))
    assert for_gpu.device == torch.device("cuda:1")


def test_every_public_class_of_format_1_opens_and_a_loader_gives_the_same_epoch():
    stored = pickle.loads((STORED / "format_1_loader.pickle").read_bytes())
    for name in ("Compose", "DataLoader", "Decode", "PipelineCHW", "UnsupportedTransform"):
        assert type(stored[name]) is getattr(dalivision, name)
    assert stored["Decode"].apply_exif_orientation
    assert stored["UnsupportedTransform"].args == ("a reason",)
    assert torch.equal(stored["PipelineCHW"].run(photo()), v2.Pad(2)(photo()))
    for loader in (stored["DataLoader"], stored["new DataLoader"]):
        torch.manual_seed(11)
        epoch = [(images.numpy().tobytes(), labels.tolist()) for images, labels in loader]
        assert epoch == stored["epoch of seed 11"]
