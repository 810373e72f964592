"""Samples in any kind of container: the right pixels, in the same containers, with the input untouched."""

import array
import collections
import dataclasses
import random
import time
import types
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence

import pytest
import torch
from torch.utils.data import default_collate
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from tests.support.files import encode
from tests.support.inputs import as_pil, noise


class Row(dict):
    def __init__(self, items, source):
        super().__init__(items)
        self.source = source


class AttributeDict(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


class MirroringDict(dict):
    """Holds each item as an attribute too, as EasyDict does."""

    def __init__(self, items):
        for key, item in items.items():
            self[key] = item

    def __setitem__(self, key, item):
        super().__setitem__(key, item)
        setattr(self, key, item)


class ReadOnly(Mapping):
    __slots__ = ("_inner", "version")

    def __init__(self, inner):
        self._inner, self.version = inner, 1

    def __getitem__(self, key):
        return self._inner[key]

    def __iter__(self):
        return iter(self._inner)

    def __len__(self):
        return len(self._inner)


class Wrapper(ReadOnly, MutableMapping):
    """A shallow copy of it writes to the original's dict."""

    def __setitem__(self, key, item):
        self._inner[key] = item

    def __delitem__(self, key):
        del self._inner[key]


class ListWrapper(MutableSequence):
    __getitem__, __len__ = ReadOnly.__getitem__, ReadOnly.__len__
    __setitem__, __delitem__ = Wrapper.__setitem__, Wrapper.__delitem__

    def __init__(self, inner):
        self._inner = inner

    def insert(self, index, item):
        self._inner.insert(index, item)


class Items(list):
    pass


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


Named = collections.namedtuple("Named", "image label")
Plain = dataclasses.make_dataclass("Plain", ["image", "label"])
Frozen = dataclasses.make_dataclass("Frozen", ["image", "label"], frozen=True, slots=True)


def batch_feature(items):
    return pytest.importorskip("transformers.feature_extraction_utils").BatchFeature(items)


def lazy_row(items):
    formatting = pytest.importorskip("datasets.formatting.formatting")
    table = pytest.importorskip("pyarrow").table({key: [0] for key in items})
    row = formatting.LazyRow(table, formatting.PythonFormatter())
    row.update(items)
    return row


def mapping(make):
    return lambda image, label: make({"image": image, "label": label}), "image"


def sequence(make):
    return lambda image, label: make([image, label]), 0


# How to put an image and a label into each kind of container, and the image's key.
KINDS = {
    "dict": mapping(dict),
    "OrderedDict": mapping(collections.OrderedDict),
    "defaultdict": mapping(lambda items: collections.defaultdict(list, items)),
    "dict subclass": mapping(lambda items: Row(items, "a.csv")),
    "attribute dict": mapping(AttributeDict),
    "mirroring dict": mapping(MirroringDict),
    "UserDict": mapping(collections.UserDict),
    "ChainMap": mapping(collections.ChainMap),
    "mapping proxy": mapping(types.MappingProxyType),
    "read-only": mapping(ReadOnly),
    "wrapper": mapping(Wrapper),
    "tuple": sequence(tuple),
    "list": sequence(list),
    "deque": sequence(collections.deque),
    "list subclass": sequence(Items),
    "UserList": sequence(collections.UserList),
    "list wrapper": sequence(ListWrapper),
    "tuple subclass": (Pair, 0),
    "named tuple": (Named, "image"),
    "dataclass": (Plain, "image"),
    "frozen dataclass": (Frozen, "image"),
}
HUGGING_FACE = {"BatchFeature": mapping(batch_feature), "LazyRow": mapping(lazy_row)}
EACH_KIND = pytest.mark.parametrize(
    ("make", "key"),
    [pytest.param(*kind, id=name) for name, kind in KINDS.items()]
    + [pytest.param(*kind, id=name, marks=pytest.mark.full) for name, kind in HUGGING_FACE.items()],
)
PIXELS = [noise(3, 12, 16, seed=seed) for seed in range(5)]
FILES = [encode(as_pil(pixels), "PNG") for pixels in PIXELS]
FLIP, CLONE = v2.RandomHorizontalFlip(p=1), v2.Lambda(torch.Tensor.clone, torch.Tensor)


def items_of(value):
    """Returns a container's items by key, or None for a leaf."""
    if dataclasses.is_dataclass(value):
        return {"image": value.image, "label": value.label}
    if isinstance(value, Mapping):
        return dict(value.items())
    return (
        dict(enumerate(value)) if isinstance(value, Sequence) and not isinstance(value, str | bytes) else None
    )


def described(value):
    """Returns a snapshot of all types, keys and values, which can be compared."""
    if (items := items_of(value)) is None:
        return type(value), value.tolist() if torch.is_tensor(value) else value
    if isinstance(value, Row | AttributeDict | MirroringDict):
        items |= {f".{name}": item for name, item in vars(value).items()}
    return type(value), {key: described(item) for key, item in items.items()}


def image(index):
    return tv_tensors.Image(PIXELS[index])


def flipped(index):
    return FLIP(image(index))


def assert_gives(function, given, expected):
    before = described(given)
    assert described(function(given)) == described(expected)
    assert described(given) == before


def nesting(rng, depth):
    """Returns a function that puts an image into random containers, beside labels in other ones."""
    if depth == 0:
        return lambda image, label: image
    (outer, _), (beside, _) = rng.choices(list(KINDS.values()), k=2)
    inner, is_boxed = nesting(rng, depth - 1), rng.random() < 0.5
    return lambda image, label: outer(inner(image, label), beside(label, 0.5) if is_boxed else label)


def collated(samples):
    """Returns torch's batch, or None if torch cannot collate such samples."""
    try:
        return default_collate(samples)
    except (TypeError, RuntimeError):
        return None


@pytest.mark.parametrize("seed", range(120))
def test_random_nestings_around_a_file(seed):
    rng = random.Random(seed)
    make = nesting(rng, rng.randint(1, 3))
    middle = rng.choice([[], [lambda sample: sample], [CLONE]])
    t = dalivision.Compose([dalivision.Decode(), *middle, FLIP], lazy=rng.random() < 0.3)
    samples = [make(file, n) for n, file in enumerate(FILES)]
    expected = [make(flipped(n), n) for n in range(5)]
    assert_gives(dalivision.Decode(), samples[0], make(image(0), 0))
    assert_gives(t, samples[1], expected[1])
    assert_gives(lambda samples: t.batch(samples, collate=False), samples, expected)
    if (batch := collated(expected)) is not None:
        assert_gives(t.batch, samples, batch)


@pytest.mark.parametrize("seed", range(120))
def test_random_nestings_around_an_image_are_as_in_torchvision(seed):
    rng = random.Random(seed)
    make = nesting(rng, rng.randint(1, 3))
    t, theirs = dalivision.Compose([FLIP], lazy=rng.random() < 0.3), v2.Compose([FLIP])
    samples, twins = ([(image(4 - n), make(image(n), n)) for n in range(5)] for _ in range(2))
    assert_gives(t, samples[0], theirs(twins[0]))
    assert_gives(lambda samples: t.batch(samples, collate=False), samples, list(map(theirs, twins)))
    if (batch := collated(list(map(theirs, twins)))) is not None:
        assert_gives(t.batch, samples, batch)


@EACH_KIND
def test_decode_by_key_before_views_and_inside_track(make, key):
    decode, sample = dalivision.Decode(key=key), make(FILES[0], 7)
    assert_gives(decode, sample, make(image(0), 7))
    views = dalivision.Views([FLIP, v2.Identity()])
    assert_gives(dalivision.Compose([decode, views]), sample, make([flipped(0), image(0)], 7))
    for listed in ([decode, dalivision.Track([FLIP])], [dalivision.Track([decode, FLIP])]):
        assert_gives(lambda x, t=dalivision.Compose(listed): t(x)[0], sample, make(flipped(0), 7))  # noqa: B008


@EACH_KIND
def test_a_callable_that_reuses_a_buffer(make, key):
    buffer = tv_tensors.Image(torch.empty_like(PIXELS[0]))

    def into_buffer(sample):
        buffer.copy_(next(iter(items_of(sample).values())))
        return make(buffer, 7)

    t = dalivision.Compose([dalivision.Decode(key=key), into_buffer, FLIP])
    samples = [make(file, 7) for file in FILES]
    assert_gives(lambda x: t.batch(x, collate=False), samples, [make(flipped(n), 7) for n in range(5)])


@EACH_KIND
@pytest.mark.parametrize("collate_fn", [None, list])
def test_the_loader_with_a_key_skips_bad_files(make, key, collate_fn):
    dataset = [make(file, n) for n, file in enumerate([*FILES[:3], b"no image", FILES[4][:-40]])]
    expected = (collate_fn or collated)([make(flipped(n), n) for n in range(3)])
    t = dalivision.Compose([dalivision.Decode(), FLIP])
    loader = dalivision.DataLoader(dataset, 5, transform=t, key=key, on_error="skip", collate_fn=collate_fn)
    if expected is None:
        with pytest.raises(TypeError, match="default_collate"):
            list(loader)
    else:
        assert_gives(lambda _: list(loader), dataset, [expected])


@pytest.mark.parametrize("options", [{}, {"memory_format": torch.channels_last}, {"lazy": True}])
@pytest.mark.parametrize(
    "label",
    [time.gmtime(0), array.array("i", [1, 2]), ReadOnly({}), Wrapper({"id": 1}), range(3)],
)
def test_a_container_that_holds_no_image_is_passed_through(label, options):
    t = dalivision.Compose([dalivision.Decode(), FLIP, CLONE], **options)
    for make in (dict, collections.UserDict):
        result = t(make(image=FILES[0], label=label))["label"]
        assert (type(result), list(result)) == (type(label), list(label))


def test_a_shape_among_the_labels_comes_back_as_from_torchvision():
    sample = {"image": image(0), "size": PIXELS[0].shape}
    assert_gives(dalivision.Compose([FLIP]), sample, FLIP(sample))
