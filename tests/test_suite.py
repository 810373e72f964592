"""The test suite's own rules: its sampling loses no case, and no check is dropped in silence."""

import ast
import itertools
from types import SimpleNamespace

import pytest
from torchvision.transforms import v2

import dalivision
from tests.support import SUPPORT, cuda_on_cpu, oracle, sampling
from tests.support.inputs import photos


@pytest.mark.full
def test_this_machine_compares_the_cuda_kernels_with_the_cpus():
    assert cuda_on_cpu.why_not_comparable() is None


def test_no_test_file_is_imported_by_another_file():
    imports = []
    for path in SUPPORT.parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
                imports += [f"{path.name}: {name}" for name in names if ".test_" in f".{name}"]
    assert not imports


@pytest.mark.parametrize("operators", ["auto", "builtin"])
@pytest.mark.parametrize("transform", [v2.Resize(40), v2.RandomApply([v2.RandomRotation(9)], 1), v2.Pad(1)])
def test_the_oracle_of_batches_notices_one_wrong_row(transform, operators, monkeypatch):
    def spoil(image):
        image = image.clone()
        image[:, 20] += 4
        return image

    compose = dalivision.Compose([transform], operators=operators)
    oracle.assert_batch_ends_as_the_loop(compose, photos(2, 50, 60), 0)
    monkeypatch.setattr(oracle, "in_torchvision", lambda transforms, _: v2.Compose([*transforms, spoil]))
    with pytest.raises(AssertionError):
        oracle.assert_batch_ends_as_the_loop(compose, photos(2, 50, 60), 0)


class Item:
    """As much of pytest's item as the sampling reads."""

    parent, originalname = SimpleNamespace(nodeid="test_file.py"), "test_sweep"

    def __init__(self, *marks, **params):
        self.marks, self.callspec, self.nodeid = marks, SimpleNamespace(params=params), str(params)

    def iter_markers(self, name):
        return (mark for mark in self.marks if mark.name == name)

    def get_closest_marker(self, name):
        return next(self.iter_markers(name), None)


def test_the_sample_is_small_and_stable_and_runs_each_value_of_a_short_parameter():
    skip = pytest.mark.skipif(True, reason="there is no GPU")
    items = [
        Item(*[skip] * (device == "cuda"), device=device, mode=mode, size=size)
        for device, mode, size in itertools.product(["cpu", "cuda"], range(30), range(4))
    ]
    kept = sampling.plain_run(items)
    ran = [item.callspec.params for item in kept if not item.marks]
    assert len(ran) < len(items) / 4
    assert {params["mode"] for params in ran} == set(range(30))
    assert kept == sampling.plain_run(items[::-1])


def test_a_plain_run_keeps_a_short_table_whole_but_for_what_is_marked_full():
    items = [Item(row=row) for row in range(sampling.MAX_COVERED_VALUES)]
    assert sampling.plain_run([*items, Item(pytest.mark.full, row=-1)]) == set(items)
