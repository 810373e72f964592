"""An epoch whose stage uses no RNG leaves every RNG where torch's own loader does."""

import itertools
import threading
import types

import pytest
import torch
from torch.utils import data

import dalivision
from tests.support.oracle import assert_same, seed_all


class Doubling:
    uses_rng, uses_gpu, skips = False, False, None

    def __init__(self, prefetches):
        self.prefetches = prefetches

    def start(self, fetched):
        def compute():
            assert (threading.current_thread().name == "dalivision") == self.prefetches
            return fetched * 2

        return types.SimpleNamespace(compute=compute, is_empty=False, is_self_contained=self.prefetches)

    def finish(self, pending, result):
        return result


class DoublingLoader(dalivision.DataLoader):
    def _new_stage(self, tally):
        return Doubling(prefetches=self.num_workers > 0)


class Noisy(list):
    def __getitem__(self, index):
        return index + torch.rand(())


class DrawingForEachIndex:
    def __iter__(self):
        return (int(torch.randint(20, ())) for _ in range(20))


WORKERS = [{}, {"num_workers": 1, "prefetch_factor": 1}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.parametrize("options", WORKERS)
def test_the_batches_and_rng_states_are_torchs(options):
    def run(kind, factor):
        seed_all(0)
        loader = kind(Noisy(), 2, sampler=DrawingForEachIndex(), **options)
        return [
            (batch * factor, torch.rand(())) for stop in (None, 3) for batch in itertools.islice(loader, stop)
        ]

    assert_same(run(DoublingLoader, 1), run(data.DataLoader, 2))


@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("stop", [2, 9])
def test_it_resumes(stop, options):
    first, second = (
        DoublingLoader(Noisy(range(20)), 2, True, generator=torch.Generator(), **options) for _ in range(2)
    )
    list(itertools.islice(batches := iter(first), stop))
    state, generator, expected = first.state_dict(), torch.get_rng_state(), [*batches, *first]
    second.load_state_dict(state)
    torch.set_rng_state(generator)
    assert_same([*second, *second], expected)
