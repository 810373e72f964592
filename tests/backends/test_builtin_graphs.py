"""The shape of the GPU's graphs."""

import re

import pytest
import torch
from torchvision.transforms import v2

import dalivision
from dalivision._backends.builtin import graphs
from dalivision._backends.dali import pool
from tests.support.inputs import photo, photos
from tests.support.oracle import attempt, seed_all
from tests.support.standin.helpers import CROP, NORM, jpeg


def for_gpu(graph):
    return pool.construct(graph._replace(structure=graph.structure._replace(device="gpu")))


def operators_of(pipeline):
    """Each operator's schema and device, once the graph has been serialized."""
    assert pipeline.serialize()
    return [
        (op._op.schema_name if hasattr(op._op, "schema_name") else op._op.schema.Name(), op._op.device)
        for op in pipeline._ops
    ]


@pytest.mark.parametrize(
    ("recipe", "value", "passes"),
    [
        ([*CROP, *NORM], photos(8), ["Slice", "Resize", "CropMirrorNormalize"]),
        ([v2.Resize(64), v2.CenterCrop(56), *NORM], photos(8), ["Resize", "CropMirrorNormalize"]),
        (
            [v2.RandomCrop(32, 4), v2.RandomHorizontalFlip(), *NORM],
            photos(8),
            ["Slice", "CropMirrorNormalize"],
        ),
        (
            [dalivision.Decode(), *CROP, *NORM],
            [jpeg()] * 8,
            ["Slice", "Transpose", "ExpandDims", "Resize", "CropMirrorNormalize"],
        ),
    ],
)
def test_passes_over_the_image(recipe, value, passes, runs):
    seed_all(0)
    dalivision.Compose(recipe, operators="builtin").batch(value)
    ((graph, _),) = runs
    on_gpu = [schema for schema, device in operators_of(for_gpu(graph)) if device == "gpu"]
    assert [schema for schema in on_gpu if schema != "ExternalSource"] == passes


def test_the_chunks_of_a_clip_share_their_draw(runs):
    dalivision.Compose([*CROP, *NORM], operators="builtin", num_threads=2)(photos(3))
    ((graph, _),) = runs
    assert re.search(b"PermuteBatch", for_gpu(graph).serialize())


@pytest.mark.parametrize(("operators", "most"), [("auto", 1), ("builtin", 16)])
def test_random_branches_do_not_multiply_pipelines(operators, most, always_pipeline, runs, monkeypatch):
    built, construct = [], pool.construct
    monkeypatch.setattr(pool, "construct", lambda graph: built.append(graph) or construct(graph))
    compose, image = dalivision.Compose([*CROP, v2.RandAugment(), *NORM], operators=operators), photo(40, 50)
    seed_all(0)
    for _ in range(1000):
        compose(image)
    assert len(built) == len(set(built))
    assert len({graph for graph, _ in runs}) <= most


@pytest.mark.parametrize("transform", [v2.RandomHorizontalFlip(1), v2.RandomRotation(30), v2.AugMix()])
def test_more_frames_than_one_run_takes(transform, runs, monkeypatch):
    compose, clips = (
        dalivision.Compose([transform], operators="builtin"),
        photos(14, 20, 30).view(2, 7, 3, 20, 30),
    )
    expected, count = attempt(compose.batch, [clips], 1).value, len(runs)
    monkeypatch.setattr(graphs, "MAX_PLANES", 7)
    assert torch.equal(attempt(compose.batch, [clips], 1).value, expected)
    assert len(runs) > 4 * count
