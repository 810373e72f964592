"""The GPU's graphs, as far as they can be checked without a GPU, and the few lines that need one."""

import io
import re

import pytest
import torch
from nvidia.dali import ops
from torchvision.transforms import v2

import dalivision
from dalivision import _executor
from dalivision._builtin import graphs, run
from dalivision._picture import Picture
from dalivision._steps import Convert, Crop

from .catalogue import CASES, MEAN, STD
from .inputs import INPUTS, as_pil, photo, photos
from .oracle import NEEDS_CUDA, assert_parity, attempt, seed_all

NORM = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
CROP = [v2.RandomResizedCrop(32), v2.RandomHorizontalFlip()]


def jpeg():
    file = io.BytesIO()
    as_pil(photo()).save(file, "JPEG", quality=90)
    return file.getvalue()


def for_gpu(graph):
    structure = graph.structure
    structure = structure._replace(device="gpu") if graph.define is graphs.define else ("gpu", *structure[1:])
    return _executor.construct(graph._replace(structure=structure))


def operators_of(pipeline):
    """Each operator's schema and device, once the graph has been serialized."""
    assert pipeline.serialize()
    return [
        (op._op.schema_name if hasattr(op._op, "schema_name") else op._op.schema.Name(), op._op.device)
        for op in pipeline._ops
    ]


def test_every_gpu_graph_is_made_of_gpu_operators(runs):
    for case in CASES:
        for name in ("photo", "gray", "float photo", "pil photo") if case.name.startswith("v2") else ():
            for tail in ([], NORM):
                attempt(dalivision.Compose([case.transform, *tail], operators="builtin"), [INPUTS[name]()], 3)
    dalivision.Compose([dalivision.Decode(), *CROP, *NORM], operators="builtin")(jpeg())
    distinct = {graph for graph, _ in runs}
    assert len(distinct) > 80
    registered = {"gpu": ops.gpu_ops(), "mixed": ops.mixed_ops(), "cpu": ops.cpu_ops()}
    for graph in distinct:
        pipeline = for_gpu(graph)
        for schema, device in operators_of(pipeline):
            assert schema in registered[device] | {"Copy"}, (schema, device)
        assert [output.device for output in pipeline._graph_outputs] == ["gpu"]
        # No pixels come back to the host on the way.
        assert not any(
            op._op.device == "cpu" and node.device == "gpu" for op in pipeline._ops for node in op.inputs
        )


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
            ["Transpose", "ExpandDims", "Resize", "CropMirrorNormalize"],
        ),
    ],
)
def test_passes_over_the_image(recipe, value, passes, runs):
    seed_all(0)
    dalivision.Compose(recipe, operators="builtin").batch(value)
    ((graph, _),) = runs
    on_gpu = [schema for schema, device in operators_of(for_gpu(graph)) if device == "gpu"]
    assert [schema for schema in on_gpu if schema != "ExternalSource"] == passes
    assert re.search(b"PermuteBatch", for_gpu(graph).serialize())


@pytest.mark.parametrize(("operators", "most"), [("auto", 1), ("builtin", 16)])
def test_random_branches_do_not_multiply_pipelines(operators, most, always_pipeline, runs, monkeypatch):
    built, construct = [], _executor.construct
    monkeypatch.setattr(_executor, "construct", lambda graph: built.append(graph) or construct(graph))
    compose, image = dalivision.Compose([*CROP, v2.RandAugment(), *NORM], operators=operators), photo(40, 50)
    seed_all(0)
    for _ in range(1000):
        compose(image)
    assert len(built) == len(set(built))
    assert len({graph for graph, _ in runs}) <= most


def test_only_the_kept_bytes_are_uploaded():
    """The meta device stands in for a GPU: it is another device than the source's."""
    picture = Picture(photos(2), torch.device("meta"), builtin=True)
    picture.extend([Convert(torch.float32), Crop(5, 6, 20, 30)])
    frames = run._start(picture).frames
    assert (frames.device.type, frames.dtype, frames.shape) == ("meta", torch.uint8, (2, 3, 20, 30))


def test_the_way_of_running_that_a_gpu_takes(monkeypatch):
    monkeypatch.setattr(
        _executor, "_run_on_cpu", lambda pipe, inputs, _: _executor.run_on_stream(pipe, inputs, None)
    )
    monkeypatch.setattr(_executor, "_idle", [])
    assert (
        assert_parity([v2.RandomCrop(40), v2.RandomInvert(1), *NORM], photos(3), lowering="builtin", scale=5)
        is not None
    )


@NEEDS_CUDA
@pytest.mark.parametrize("index", range(max(torch.cuda.device_count(), 1)))
def test_cuda_tensors_stay_on_their_device_and_stream(index):
    compose, clip = dalivision.Compose([v2.Pad(1), v2.RandomInvert(1)], strict=True), photos(16, 375, 500)
    with torch.cuda.device(index), torch.cuda.stream(torch.cuda.Stream()):
        for offset in range(20):
            late = clip.cuda()
            torch.cuda._sleep(10_000_000)  # the input is not ready when the call is made
            result = compose(late.add_(offset)).clone()
            del late
            assert result.device == torch.device("cuda", index)
            assert torch.equal(result.cpu(), 255 - v2.Pad(1)(clip + offset))


@NEEDS_CUDA
def test_nvjpeg_is_close_to_pil():
    ours = dalivision.Compose([dalivision.Decode()], device="cuda").batch([jpeg()] * 3)
    assert ours.is_cuda
    assert (ours.cpu().float() - dalivision.Decode()(jpeg())).abs().mean() < 1


@NEEDS_CUDA
def test_results_live_where_they_are_asked_to():
    recipe, image = [v2.Pad(1), v2.RandomInvert(1)], photo()
    assert torch.equal(dalivision.Compose(recipe, device="cpu")(image.cuda()), v2.Compose(recipe)(image))
    assert dalivision.Compose([*recipe, v2.ToPILImage(), v2.PILToTensor()])(image.cuda()).is_cpu
    assert dalivision.Compose([v2.ToPILImage(), *recipe, v2.PILToTensor()], device="cuda")(image).is_cuda
