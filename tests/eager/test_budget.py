"""The full-size images that a batch holds at one time are bounded, however many samples it has."""

import weakref

import pytest
import torch
from torchvision.transforms import v2

import dalivision
from dalivision import Compose, Decode
from dalivision._eager.batch import EagerBatch
from dalivision._trace import budget
from tests.support.files import encode
from tests.support.inputs import as_pil, photo
from tests.support.oracle import assert_same

COUNT, SIZE = 24, 3 * 300 * 400
FILES = [encode(as_pil(photo(300, 400, index))) for index in range(4)] * (COUNT // 4)
RESIZE = v2.Resize((24, 24))


@pytest.fixture
def most_held(monkeypatch):
    """Sets a budget of three images, and returns a function for the most that were held after any sample."""
    monkeypatch.setattr(budget, "MAX_HELD_BYTES", 3 * SIZE)
    counts, keep = [0], EagerBatch._keep_within_budget

    def record(batch):
        keep(batch)
        leaves = [leaf for own, _ in batch._pending for leaf in own]
        pictures = dalivision._lazy.exchange.pictures_among(leaves)
        counts.append(sum(each.held_bytes > SIZE // 2 for each in pictures))

    monkeypatch.setattr(EagerBatch, "_keep_within_budget", record)
    return lambda: max(counts) if len(counts) > COUNT else None


CODE = {
    "passes it on": lambda x: x,
    "needs its pixels": lambda x: x - x.min(),
    "makes a PIL image": lambda x: v2.functional.to_image(v2.functional.to_pil_image(x).rotate(180)),
}


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("name", CODE)
@pytest.mark.parametrize("through", ["list", "iterator", "loader"])
def test_decoded_files_are_not_all_held(through, name, lazy, most_held):
    recipe = [Decode(), CODE[name], RESIZE]
    compose = Compose(recipe, lazy=lazy)
    if through == "loader":
        (result,) = dalivision.DataLoader(FILES, COUNT, transform=compose)
    else:
        result = compose.batch(FILES if through == "list" else iter(FILES))
    assert most_held() <= 3
    assert_same(result, torch.stack(list(map(v2.Compose(recipe), FILES))))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("code", [[], [lambda x: x]])
def test_an_iterators_images_are_freed_and_their_copies_bounded(code, lazy, most_held):
    def images():
        for index in range(COUNT):
            assert sum(each() is not None for each in made) <= 2
            made.append(weakref.ref(image := photo(300, 400, index)))
            yield image

    made = []
    result = Compose([*code, RESIZE], lazy=lazy).batch(images())
    assert most_held() <= 3
    assert_same(result[:4], torch.stack([RESIZE(photo(300, 400, index)) for index in range(4)]))
