"""Iterable data sets with a state of their own: Hugging Face's, litdata's, and classes that are like them."""

import functools
import io
import itertools

import pytest
import torch
from torch.utils import data

import dalivision
from tests.support.oracle import assert_same, seed_all

WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
EACH_WORKERS = pytest.mark.parametrize("workers", ["no workers", "persistent"])
READ = []


def own_share(count):
    worker = data.get_worker_info()
    return range(count)[worker.id :: worker.num_workers] if worker else range(count)


class Keeping(data.IterableDataset):
    """As with Hugging Face's, every pass starts from the state that was loaded."""

    start = position = 0

    def __iter__(self):
        self.position = self.start
        for label in own_share(12)[self.start :]:
            self.position += 1
            yield {"label": label}

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


class Counting(data.IterableDataset):
    """It counts its own epochs, and that part of a loaded state has to last."""

    epoch = position = 0

    def __iter__(self):
        while self.position < len(own_share(12)):
            self.position += 1
            yield {"label": 100 * self.epoch + own_share(12)[self.position - 1]}
        self.epoch, self.position = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


class Wrapping(data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


def rows(shards):
    for shard in shards:
        for label in range(3 * shard, 3 * shard + 3):
            READ.append(label)
            yield {"label": label}


def hugging_face():
    datasets = pytest.importorskip("datasets")
    return datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [0, 1, 2, 3]})


def with_noise(row):
    return {**row, "noise": torch.rand(())}


def make(stream, workers="no workers", batch_size=4, transform=with_noise):
    return dalivision.DataLoader(stream, batch_size, transform=transform, **WORKERS[workers])


def new_loader(stream, *arguments):
    return make(stream(), *arguments)


def labels(batches):
    return [label for batch in batches for label in batch["label"].tolist()]


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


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


@EACH_WORKERS
def test_a_shuffled_stream_has_its_later_epochs_whole(workers):
    """Hugging Face saves no shuffle buffer, so the rest of a resumed epoch may lack rows."""

    def shuffled():
        return make(hugging_face().shuffle(seed=1, buffer_size=2), workers, transform=None)

    def epoch(loader, number):
        loader.dataset.set_epoch(number)
        return labels(loader)

    first, second = shuffled(), shuffled()
    seen = labels(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    rest = epoch(second, 0)
    assert rest
    assert not set(seen) & set(rest)
    expected = [epoch(first, 1), epoch(first, 0)]
    assert [epoch(second, 1), epoch(second, 0)] == expected
    assert expected[0] != expected[1]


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
