"""What the public classes look like to other libraries, to an IDE and to pickle; and their options."""

import copy
import gc
import inspect
import pickle
import pydoc
import re
import typing
import weakref

import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import dalivision
from dalivision._plan.tracer import PlanTracer
from tests.support.inputs import noise
from tests.support.oracle import assert_batch_ends_as_the_loop, assert_parity

CLASSES = [each for name in dalivision.__all__ if isinstance(each := getattr(dalivision, name), type)]
OPTIONS = {
    "device": torch.device("cpu"),
    "num_threads": 3,
    "batch_size": 5,
    "operators": "builtin",
    "strict": True,
    "lazy": True,
    "memory_format": torch.channels_last,
    "decoder": "nvjpeg",
}
IMAGES = noise(4, 3, 12, 16)


def options_of(t):
    return {name: getattr(t, name) for name in OPTIONS}


def test_the_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+", dalivision.__version__)


def test_a_compose_is_one_of_v1_and_of_v2():
    t = dalivision.Compose([v2.Resize(4)])
    assert isinstance(t, v1.Compose) and isinstance(t, v2.Compose)


@pytest.mark.parametrize("cls", CLASSES)
def test_source_help_and_type_hints(cls):
    assert inspect.getsource(cls).startswith(f"class {cls.__name__}(")
    assert cls.__doc__.splitlines()[0] in pydoc.render_doc(cls)
    assert repr(cls) == f"<class 'dalivision.{cls.__name__}'>"
    inspect.get_annotations(cls, eval_str=True)  # its own: those of torch's DataLoader do not evaluate
    if not issubclass(cls, Exception):
        parameters = inspect.signature(cls).parameters
        hints = typing.get_type_hints(cls if issubclass(cls, tuple) else cls.__init__)
        assert parameters and set(parameters) <= set(hints)
        assert all(each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters.values())


def test_a_subclass_has_its_own_signature():
    class Sized(dalivision.Compose):
        def __init__(self, size):
            super().__init__([v2.Resize(size)])

    class Bare(dalivision.Compose):
        pass

    assert list(inspect.signature(Sized).parameters) == ["size"]
    for cls in (dalivision.Compose, dalivision.PipelineCHW, Bare):
        assert list(inspect.signature(cls).parameters) == ["transforms", *OPTIONS]


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("dumps", [pickle.dumps, pickle._dumps])
def test_pickles_hold_no_private_name(protocol, dumps):
    track = dalivision.Track([torch.nn.Identity()])
    compose = dalivision.Compose([dalivision.Decode(), dalivision.Views([track])], **OPTIONS)
    things = [
        compose,
        dalivision.PipelineCHW([], **OPTIONS),
        dalivision.DecodeVideo(4),
        dalivision.DataLoader([1], transform=compose),
        dalivision.UnsupportedTransform("why"),
        track(IMAGES[0])[1],
    ]
    data = dumps([things, CLASSES], protocol)
    assert b"dalivision." not in data
    twins, classes = pickle.loads(data)
    assert (list(map(type, twins)), classes) == (list(map(type, things)), CLASSES)
    assert options_of(twins[0]) == options_of(twins[1]) == OPTIONS


@pytest.mark.parametrize("cls", [dalivision.Compose, dalivision.PipelineCHW])
def test_options_are_kept(cls):
    given = dalivision.Compose([v2.Pad(1)], **OPTIONS)
    assert options_of(cls(given)) == options_of(copy.deepcopy(cls(given))) == OPTIONS
    assert options_of(cls(given, num_threads=2)) == OPTIONS | {"num_threads": 2}
    assigned = cls([v2.Pad(1)])
    for name, value in OPTIONS.items():
        setattr(assigned, name, value)
    assert options_of(assigned) == OPTIONS


@pytest.mark.parametrize("name", OPTIONS)
def test_a_bad_option_is_refused_when_it_is_given_or_assigned(name):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        dalivision.Compose([], **{name: "fast"})
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        setattr(dalivision.Compose([]), name, "fast")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda t: t,
        dalivision.Compose,
        lambda t: dalivision.Compose([t]),
        lambda t: dalivision.Compose([v2.Compose([t]), torch.clone]),
        lambda t: dalivision.Compose([torch.nn.Sequential(t)]),
    ],
)
def test_an_assigned_or_nested_memory_format_reaches_the_batch(wrap):
    inner = dalivision.Compose([v2.Pad(1)])
    inner.memory_format = torch.channels_last
    for result in (wrap(inner).batch(IMAGES), wrap(inner).batch(IMAGES[:2]), wrap(inner)(IMAGES)):
        assert result.is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(result, v2.Pad(1)(IMAGES)[: len(result)])


@pytest.mark.parametrize("method", ["__reduce__", "__reduce_ex__", "__deepcopy__"])
def test_a_plan_follows_an_edit_that_a_copy_would_lose(method):
    def rebuild(self, *_):
        return cls(8) if method == "__deepcopy__" else (cls, (8,))

    cls = type("Crop", (v2.CenterCrop,), {method: rebuild})
    t = dalivision.Compose([cls(8)], strict=True)
    for size in ((4, 6), (2, 2)):
        t.transforms[0].size = size
        assert torch.equal(t.batch(IMAGES), v2.CenterCrop(size)(IMAGES))


def test_nested_random_orders_take_few_traces(monkeypatch):
    order = v2.RandomHorizontalFlip()
    for _ in range(6):
        order = v2.RandomOrder([order, v2.RandomVerticalFlip(), v2.RandomInvert()])
    traced, trace_one = [], PlanTracer.trace_one
    monkeypatch.setattr(PlanTracer, "trace_one", lambda *args: (traced.append(1), trace_one(*args)))
    t = dalivision.Compose([order])
    assert_parity([order], IMAGES[0])
    assert_batch_ends_as_the_loop(t, IMAGES, 0)
    assert "RandomOrder" in str(t.explain(IMAGES[0]))
    assert 0 < len(traced) < 3000  # of the 3**6 orders of each level


@pytest.mark.parametrize("use", ["call", "batch"])
@pytest.mark.parametrize("count", [200, pytest.param(1500, marks=pytest.mark.full)])
def test_local_subclasses_are_freed(use, count):
    def define_and_use():
        class Flip(v2.RandomHorizontalFlip):
            pass

        class Own(dalivision.Compose):
            def __init__(self):
                super().__init__([Flip()])

        t = dalivision.Compose([Own()])
        t.batch(IMAGES) if use == "batch" else t(IMAGES[0])
        return weakref.ref(Flip), weakref.ref(Own)

    references = [define_and_use() for _ in range(count)]
    for _ in range(3):  # each collection drops the weak cache entries that hold the next class
        gc.collect()
    # The plan cache holds the latest lists.
    assert all(sum(each() is not None for each in own) <= 128 for own in zip(*references, strict=True))


def test_a_callable_after_a_light_transform_gets_each_argument():
    assert_parity([v2.RandomHorizontalFlip(), lambda image, label: (label, image)], IMAGES[0], 7)
