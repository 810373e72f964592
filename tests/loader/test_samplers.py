"""Resuming with samplers that have a state of their own."""

import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch.utils import data

import dalivision
from tests.support.loaders import reloaded
from tests.support.oracle import seed_all


class Custom(data.Sampler):
    """Has these attributes, and gives the indices that `order(self)` returns."""

    def __init__(self, order, **attributes):
        vars(self).update(attributes, order=order)

    def __len__(self):
        return 12

    def __iter__(self):
        return map(int, self.order(self))


class Slotted:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return iter(self.rng.sample(range(12), 12))


def permuting(rng):
    return Custom(lambda self: self.rng.permutation(12), rng=rng)


def shuffle_in_place(self):
    for part in self.parts.values():
        self.rng.shuffle(part)
    return itertools.chain(*self.parts.values())


def count_calls(self):
    self.calls += 1
    return np.random.default_rng(self.seed + self.calls).permutation(12)


def make_rng_late(self):
    self.rng = self.rng or np.random.default_rng(0)
    return self.rng.permutation(12)


def hidden():
    rng = np.random.default_rng(0)
    return Custom(lambda self: rng.permutation(12))


SAMPLERS = {
    "default_rng": lambda: permuting(np.random.default_rng(0)),
    "unseeded": lambda: permuting(np.random.default_rng()),
    "Philox": lambda: permuting(np.random.Generator(np.random.Philox(0))),
    "RandomState": lambda: permuting(np.random.RandomState(0)),
    "Random, in a slot": Slotted,
    "torch": lambda: Custom(lambda self: torch.randperm(12, generator=self.g), g=torch.Generator()),
    "for each index": lambda: Custom(
        lambda self: (self.rng.randrange(12) for _ in range(12)), rng=random.Random(0)
    ),
    "in a list": lambda: Custom(
        lambda self: self.rngs[1].permutation(12), rngs=np.random.default_rng(0).spawn(2)
    ),
    "in a helper": lambda: Custom(
        lambda self: self.helper.rng.permutation(12),
        helper=types.SimpleNamespace(rng=np.random.default_rng(0)),
    ),
    "nested": lambda: Custom(lambda self: self.inner, inner=permuting(np.random.default_rng(0))),
    "made late": lambda: Custom(make_rng_late, rng=None),
    "in place": lambda: Custom(
        shuffle_in_place, rng=np.random.default_rng(0), parts={0: list(range(6)), 1: np.arange(6, 12)}
    ),
    "counting": lambda: Custom(count_calls, calls=0, seed=random.getrandbits(30)),
}


def train(loader, epochs):
    """Yields each batch as a list, and None after each epoch."""
    for _ in range(epochs):
        yield from (batch.tolist() for batch in loader)
        yield None


def unbroken_and_resumed(sampler, stop, **options):
    """Returns the rest of a run after `stop` items of `train`, and what a new loader makes of that rest."""
    seed_all(0)
    run = train(loader := dalivision.DataLoader(range(12), 4, sampler=sampler(), **options), 4)
    seen = list(itertools.islice(run, stop))
    state, rest = reloaded(loader.state_dict()), list(run)
    seed_all(1)
    (loader := dalivision.DataLoader(range(12), 4, sampler=sampler(), **options)).load_state_dict(state)
    return rest, list(train(loader, 4 - seen.count(None)))


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_resumes_with_its_own_state(name):
    # An epoch is three batches and its end.
    stops = (0, 1, 4, 8) if name == "made late" else range(11)
    for stop, transform in itertools.product(stops, (None, abs)):
        unbroken, resumed = unbroken_and_resumed(SAMPLERS[name], stop, transform=transform)
        assert resumed == unbroken, stop


@pytest.mark.parametrize("stop", [5, 8])
@pytest.mark.parametrize("name", ["for each index", "in place"])
def test_a_sampler_resumes_with_persistent_workers(name, stop):
    unbroken, resumed = unbroken_and_resumed(SAMPLERS[name], stop, num_workers=1, persistent_workers=True)
    assert resumed == unbroken


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_hidden_rng_is_replayed_in_the_first_epoch_and_refused_later(options):
    for stop in (2, 4):
        unbroken, resumed = unbroken_and_resumed(hidden, stop, **options)
        assert resumed == unbroken
    for stop in (6, 12):
        with pytest.raises(RuntimeError, match="does not give the indices"):
            unbroken_and_resumed(hidden, stop, **options)


def test_a_sampler_keeps_the_settings_and_data_that_it_was_given():
    def new_loader(step, indices):
        sampler = Custom(lambda self: self.indices[:: self.step], step=step, indices=indices)
        return dalivision.DataLoader(range(12), 4, sampler=sampler)

    list(first := new_loader(1, [0, 1, 2, 3]))
    (second := new_loader(-1, [4, 5, 6, 7])).load_state_dict(first.state_dict())
    assert list(train(second, 1)) == [[7, 6, 5, 4], None]


def test_a_sampler_that_draws_between_the_models_draws_resumes_at_an_epochs_end():
    def new_loader():
        sampler = Custom(lambda self: (torch.randint(12, ()) for _ in range(12)))
        return dalivision.DataLoader(range(12), 4, sampler=sampler)

    for _ in (first := new_loader()):
        torch.rand(1)
    state, generator, expected = first.state_dict(), torch.get_rng_state(), list(train(first, 1))
    (second := new_loader()).load_state_dict(state)
    torch.set_rng_state(generator)
    assert list(train(second, 1)) == expected


@pytest.mark.parametrize("seed", [0, 1], ids=["shared", "its own"])
def test_a_rank_takes_another_ranks_rng_only_if_both_began_alike(seed, monkeypatch):
    first, second, twin = (
        dalivision.DataLoader(range(12), 4, sampler=permuting(np.random.default_rng(each)))
        for each in (0, seed, seed)
    )
    list(first)
    state = first.state_dict()
    monkeypatch.setattr("dalivision._loader.resuming._rank", lambda: 1)
    second.load_state_dict(state)
    assert list(train(second, 1)) == list(train(twin if seed else first, 1))
