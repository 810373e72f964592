"""A loader's `state_dict` and `load_state_dict`."""

import io
import itertools

import pytest
import torch
from torch.utils import data
from torchvision.transforms import v2

import dalivision
from tests.support import STORED, scenarios
from tests.support.files import BROKEN, JPEG
from tests.support.inputs import noise
from tests.support.oracle import assert_same, seed_all

SAMPLES = [(noise(3, 12, 14, seed=label), label) for label in range(22)]
EPOCHS = 3


class Noisy(data.Dataset):
    """It draws too, and notes what is fetched."""

    def __init__(self):
        self.fetched = []

    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        self.fetched.append(index)
        return SAMPLES[index][0], index + torch.rand(())


class Stream(data.IterableDataset):
    position = 0

    def __iter__(self):
        worker = data.get_worker_info()
        own = SAMPLES[worker.id :: worker.num_workers] if worker else SAMPLES
        while self.position < len(own):
            self.position += 1
            yield own[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def seeded():
    return torch.Generator().manual_seed(5)


OPTIONS = {
    "in order": lambda: {},
    "shuffled": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": seeded()},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1] * 22, 22, generator=seeded())},
    "distributed": lambda: {"sampler": data.DistributedSampler(SAMPLES, 2, 1), "batch_size": 2},
    "workers": lambda: {"shuffle": True, "num_workers": 2},
    "persistent": lambda: {"shuffle": True, "num_workers": 2, "persistent_workers": True},
    "no transform": lambda: {"shuffle": True, "transform": None},
    "no transform, workers": lambda: {"shuffle": True, "transform": None, "num_workers": 2},
    "stream": lambda: {"dataset": Stream()},
    "stream, workers": lambda: {"dataset": Stream(), "num_workers": 2},
}


def make(name, **changes):
    transform = dalivision.Compose([v2.RandomCrop(8), v2.RandomHorizontalFlip()])
    options = {"dataset": Noisy(), "batch_size": 4, "transform": transform, **OPTIONS[name](), **changes}
    return dalivision.DataLoader(**options)


def train(loader, first_epoch=0):
    """Yields each batch with a draw of the model's, and None after each epoch."""
    for epoch in range(first_epoch, EPOCHS):
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            yield batch, torch.rand(2)
        yield None


def checkpoints(name, stops):
    """For each stop, a checkpoint after so many items of `train`, and the rest of that unbroken run."""
    seed_all(0)
    loader, seen, saved = make(name), [], []
    run = train(loader)
    for stop in stops:
        seen += itertools.islice(run, stop - len(seen))
        state = {"loader": loader.state_dict(), "torch": torch.get_rng_state(), "epoch": seen.count(None)}
        torch.save(state, file := io.BytesIO())
        saved.append(file.getvalue())
    seen += run
    return [(checkpoint, seen[stop:]) for checkpoint, stop in zip(saved, stops, strict=True)]


def resume(name, checkpoint):
    seed_all(99)
    loader, state = make(name), torch.load(io.BytesIO(checkpoint), weights_only=True)
    loader.load_state_dict(state["loader"])
    torch.set_rng_state(state["torch"])
    return list(train(loader, state["epoch"]))


@pytest.mark.parametrize("name", OPTIONS)
def test_a_resumed_run_is_the_unbroken_one(name):
    for checkpoint, rest in checkpoints(name, (0, 3, 5, 6, 7, 8, 12)):  # an epoch is six batches and its end
        assert rest
        assert_same(resume(name, checkpoint), rest)


def resumed_as_lists(name, checkpoint):
    return repr(resume(name, checkpoint))


def test_in_a_new_process():
    [(checkpoint, rest)] = checkpoints("workers", [3])
    assert scenarios.run_forked(resumed_as_lists, "workers", checkpoint) == repr(rest)


@pytest.mark.parametrize("name", ["shuffled", "workers", "stream, workers"])
def test_a_resumed_run_can_be_resumed(name):
    [(checkpoint, rest)] = checkpoints(name, [2])
    for steps in (0, 2):
        loader, state, file = make(name), torch.load(io.BytesIO(checkpoint)), io.BytesIO()
        loader.load_state_dict(state["loader"])
        torch.set_rng_state(state["torch"])
        list(itertools.islice(train(loader), steps))
        torch.save({"loader": loader.state_dict(), "torch": torch.get_rng_state(), "epoch": 0}, file)
        assert_same(resume(name, file.getvalue()), rest[steps:])


class Failing(Noisy):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index == 5:
            raise OSError("no luck")
        return sample


def with_a_bad_file():
    return [(BROKEN["garbled PNG"] if label == 5 else JPEG, label) for label in range(22)]


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(
    ("dataset", "first"), [(Failing, v2.Identity()), (with_a_bad_file, dalivision.Decode())]
)
def test_a_run_resumes_after_an_error_that_was_caught(dataset, first, num_workers):
    def new_loader():
        transform = dalivision.Compose([first, v2.RandomCrop(8)])
        return dalivision.DataLoader(dataset(), 4, num_workers=num_workers, transform=transform)

    next(batches := iter(loader := new_loader()))
    with pytest.raises(OSError, match=r"no luck|decod"):
        next(batches)
    state, generator, rest = loader.state_dict(), torch.get_rng_state(), list(batches)
    (loader := new_loader()).load_state_dict(state)
    torch.set_rng_state(generator)
    assert len(rest) == 4
    assert_same(list(loader), rest)


def test_consumed_batches_are_not_fetched_again():
    first, second = make("shuffled"), make("shuffled")
    consumed = [int(label) for _, labels in itertools.islice(first, 3) for label in labels]
    second.load_state_dict(first.state_dict())
    list(second)
    assert sorted(consumed + second.dataset.fetched) == list(range(22))


def test_a_state_of_format_1_resumes():
    """The file was written by a release, and must never be written again."""
    stored = torch.load(STORED / "loader_state_1.pt", weights_only=True)
    for name, (checkpoint, rest) in stored.items():
        assert_same(resume(name, checkpoint), rest)
    assert list(stored) == ["persistent", "stream, workers"]


def test_a_stream_without_a_state_gets_a_clear_error():
    class Plain(data.IterableDataset):
        def __iter__(self):
            return iter(SAMPLES)

    loader = make("in order", dataset=Plain())
    next(iter(loader))
    with pytest.warns(UserWarning, match="cannot be resumed"):
        state = loader.state_dict()
    with pytest.raises(ValueError, match=r"Plain is iterable, and has no state_dict\(\)"):
        loader.load_state_dict(state)
    list(loader)
    loader.load_state_dict(loader.state_dict())  # between epochs nothing is needed of it
    assert len(list(loader)) == 6


def test_a_state_that_does_not_fit_is_refused():
    loader = make("shuffled")
    next(iter(loader))
    state = loader.state_dict()
    for other, wrong, message in (
        (make("shuffled", batch_size=5), state, "batches=6, and now has 5"),
        (loader, {**state, "format": 2}, "newer dalivision"),
        (loader, {"weight": 1}, "not a state"),
    ):
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(wrong)


def test_a_sampler_that_cannot_repeat_itself_is_refused():
    class Rotating(list):
        def __iter__(self):
            self.append(self.pop(0))
            return super().__iter__()

    loader = make("in order", sampler=Rotating(range(22)))
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="does not give the indices"):
        list(loader)


def on_rank(rank, monkeypatch, seeding, **options):
    """A loader of 100 numbers, whose sampler draws from the generator that `seeding` names."""
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    seed_all(rank)
    generator = torch.Generator().manual_seed(10 if seeding == "shared" else 10 + rank)
    if seeding in ("sampler", "shared"):
        options["sampler"] = data.WeightedRandomSampler([1] * 100, 12, generator=generator)
    else:
        options.update(shuffle=True, generator=generator if seeding == "loader" else None)
    return dalivision.DataLoader(range(100), 4, transform=lambda number: number, **options)


@pytest.mark.parametrize("stop", [0, 2])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("seeding", ["sampler", "loader", "global"])
def test_a_rank_keeps_its_own_generators_under_another_ranks_state(seeding, options, stop, monkeypatch):
    first = on_rank(0, monkeypatch, seeding, **options)
    list(itertools.islice(first, stop) if stop else [])
    state = first.state_dict()
    unbroken = on_rank(1, monkeypatch, seeding, **options)
    expected = [*unbroken, *unbroken][stop:]
    second = on_rank(1, monkeypatch, seeding, **options)
    second.load_state_dict(state)
    assert_same([*second, *second], expected)


def test_a_generator_that_ranks_share_is_loaded_on_all(monkeypatch):
    first = on_rank(0, monkeypatch, "shared")
    list(first)
    next(batches := iter(first))
    state, expected = first.state_dict(), [*batches, *first]
    second = on_rank(1, monkeypatch, "shared")
    second.load_state_dict(state)
    assert_same([*second, *second], expected)


def test_workers_draw_apart_under_another_ranks_state(monkeypatch):
    def draws(rank, state):
        loader = on_rank(rank, monkeypatch, "shared", num_workers=1, collate_fn=lambda _: torch.rand(()))
        loader.transform = None
        loader.load_state_dict(state)
        return torch.stack(list(loader))

    first = on_rank(0, monkeypatch, "shared", num_workers=1)
    next(iter(first))
    state = first.state_dict()
    assert not torch.isin(draws(0, state), draws(1, state)).any()
