"""Iterable data sets with a state of their own: Hugging Face's, litdata's, and classes that are like them."""

import functools
import itertools

import pytest
import torch
from torch.utils import data

import dalivision
from tests.support.loaders import READ, WORKERS, Counting, Keeping, hugging_face, labels, reloaded, with_noise
from tests.support.oracle import assert_same, seed_all


class Wrapping(data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


def make(stream, workers="no workers", batch_size=4, transform=with_noise):
    return dalivision.DataLoader(stream, batch_size, transform=transform, **WORKERS[workers])


def new_loader(stream, *arguments):
    return make(stream(), *arguments)


def train(loader, first_epoch, sets_epoch):
    """Yields each batch, and None after each epoch."""
    for epoch in range(first_epoch, 3):
        if sets_epoch:
            loader.dataset.set_epoch(epoch)
        yield from loader
        yield None


def assert_resumes(build, stops, sets_epoch=False):
    """Each of `stops` is counted from the one before it, so a resumed run is resumed again."""
    seed_all(0)
    expected = list(train(build(), 0, sets_epoch))
    seed_all(0)
    loader, seen = build(), []
    for stop in stops:
        seen += itertools.islice(train(loader, seen.count(None), sets_epoch), stop)
        state, generator = reloaded(loader.state_dict()), torch.get_rng_state()
        loader = build()
        loader.load_state_dict(state)
        torch.set_rng_state(generator)
    assert_same([*seen, *train(loader, seen.count(None), sets_epoch)], expected)


@pytest.mark.parametrize("transform", [with_noise, None])
@pytest.mark.parametrize("stream", [hugging_face, Keeping, Counting, lambda: Wrapping(hugging_face())])
def test_a_loaded_state_serves_for_one_epoch(stream, transform):
    for batch_size, stops in itertools.product((4, 5), ([2], [3], [4], [1, 4, 1])):  # an epoch is 3 batches
        assert_resumes(functools.partial(new_loader, stream, "no workers", batch_size, transform), stops)


@pytest.mark.parametrize(
    ("stream", "workers", "stops"),
    [(hugging_face, "persistent", [3, 6]), (hugging_face, "workers", [3]), (Counting, "persistent", [5])],
)
def test_a_loaded_state_serves_for_one_epoch_of_a_worker(stream, workers, stops):
    assert_resumes(functools.partial(new_loader, stream, workers), stops)  # an epoch is 4 batches


@pytest.mark.parametrize(
    ("workers", "stops"), [("no workers", [2, 2, 2]), ("no workers", [3, 5]), ("persistent", [5, 1])]
)
def test_a_stream_is_resumed_in_the_epoch_that_was_set(workers, stops):
    assert_resumes(functools.partial(new_loader, hugging_face, workers), stops, sets_epoch=True)


def table():
    return pytest.importorskip("datasets").Dataset.from_dict({"label": range(40)}).to_iterable_dataset(4)


def shuffled(seed=1):
    return table().shuffle(seed=seed, buffer_size=10)


def with_datasets(function, *streams, **options):
    return getattr(pytest.importorskip("datasets"), function)(list(streams), **options)


HUGGING_FACE = {
    "shuffled": shuffled,
    "shuffled generator": lambda: hugging_face().shuffle(seed=1, buffer_size=5),
    "shuffled, mapped": lambda: (
        shuffled().map(dict).filter(lambda row: row["label"] % 7).with_format("torch")
    ),
    "shuffled, wrapped": lambda: Wrapping(shuffled()),
    "shuffled, interleaved": lambda: with_datasets("interleave_datasets", table(), shuffled()),
    "mapped in batches": lambda: table().map(dict, batched=True, batch_size=7),
    "filtered": lambda: table().filter(lambda row: row["label"] % 3),
    "skipped and taken": lambda: table().skip(3).take(30),
    "repeated": lambda: hugging_face().repeat(3),
    "concatenated": lambda: with_datasets("concatenate_datasets", table(), table()),
    "interleaved": lambda: with_datasets(
        "interleave_datasets", table(), table(), probabilities=[0.3, 0.7], seed=1
    ),
}


@pytest.mark.parametrize("name", HUGGING_FACE)
def test_a_hugging_face_stream_resumes_with_each_row_once(name):
    for stops in ([1], [2, 1], [5], [11]):
        assert_resumes(functools.partial(new_loader, HUGGING_FACE[name]), stops)


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("workers", WORKERS)
def test_a_shuffled_stream_resumes_in_any_epoch(workers, sets_epoch):
    assert_resumes(functools.partial(new_loader, shuffled, workers), [3, 8, 4], sets_epoch)


def test_replaying_a_stream_is_logged(caplog):
    first, second = make(shuffled()), make(shuffled())
    list(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert len(labels(second)) == 32
    assert "its first 8 samples are read again" in caplog.text


def test_a_stream_that_is_shuffled_by_another_seed_is_refused():
    next(iter(first := make(shuffled(seed=None))))
    with pytest.raises(ValueError, match=r"Give shuffle\(\) the same seed"):
        make(shuffled(seed=None)).load_state_dict(first.state_dict())


def test_the_rest_of_an_epoch_needs_no_call_of_set_epoch():
    """Lightning calls no hook at the start of an epoch that it resumes."""
    first, second = make(hugging_face()), make(hugging_face())
    first.dataset.set_epoch(2)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert labels(second) == labels(batches)


def test_nothing_is_read_twice_after_set_epoch():
    first, second = make(hugging_face()), make(hugging_face())
    list(first)
    second.load_state_dict(first.state_dict())
    second.dataset.set_epoch(1)
    READ.clear()
    assert labels(second) == READ


@pytest.mark.parametrize("stop", [1, None])
def test_a_stream_is_whole_again_for_another_loader(stop):
    loader = make(stream := hugging_face())
    list(itertools.islice(loader, 1))
    loader.load_state_dict(loader.state_dict())
    assert labels(itertools.islice(loader, stop))[0] == 4
    assert labels(make(stream)) == list(range(12))


def test_a_state_of_format_1_resumes_a_hugging_face_stream():
    """It has only the keys that the first release wrote."""
    stream, fresh = hugging_face(), make(hugging_face())
    iter(fresh)
    list(itertools.islice(stream, 8))
    position = {"batches": 2, "digest": 0, "turn": 1, "repeats": [], "seed": 0}
    position["starts"] = fresh.state_dict()["epoch"]["position"]["starts"]
    position["workers"] = {0: {"dataset": stream.state_dict()}}
    epoch = {"position": position, "ahead": None, "is_over": False, "num_workers": 0, "rank": 0}
    epoch["layout"] = {"batches": None, "batch_size": 4, "workers": 0}
    fresh.load_state_dict({"format": 1, "samplers": [{}, {}, {}], "skipped": [], "epoch": epoch})
    assert [labels(fresh) for _ in range(2)] == [[8, 9, 10, 11], list(range(12))]


class WithArguments(Keeping):
    """As MosaicML's and litdata's are."""

    def state_dict(self, num_samples, from_beginning):
        return {"position": num_samples}


class Unpicklable(Keeping):
    def state_dict(self):
        return {"rest": (label for label in range(12))}


def assert_only_resuming_is_refused(loader):
    assert sorted(labels(loader)) == list(range(12))
    loader.load_state_dict(reloaded(loader.state_dict()))
    assert sorted(labels(loader)) == list(range(12))
    next(iter(loader))
    with pytest.warns(UserWarning, match="cannot be resumed"):
        state = reloaded(loader.state_dict())
    with pytest.raises(ValueError, match=rf"{type(loader.dataset).__name__}\.state_dict\(\).*TypeError"):
        loader.load_state_dict(state)


@pytest.mark.parametrize(
    ("stream", "workers"),
    [(WithArguments, "no workers"), (WithArguments, "persistent"), (Unpicklable, "no workers")],
)
def test_a_state_that_cannot_be_had_stops_only_resuming(stream, workers):
    assert_only_resuming_is_refused(make(stream(), workers))


def test_litdata_is_read_but_not_resumed(tmp_path, monkeypatch):
    monkeypatch.setenv("LITDATA_DISABLE_VERSION_CHECK", "1")  # or some releases ask PyPI
    litdata = pytest.importorskip("litdata")
    cache = litdata.streaming.Cache(str(tmp_path), chunk_size=3)
    for label in range(12):
        cache[label] = {"label": label}
    cache.done()
    cache.merge()
    assert_only_resuming_is_refused(make(litdata.StreamingDataset(str(tmp_path))))
