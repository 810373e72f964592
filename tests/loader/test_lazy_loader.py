"""`DataLoader(lazy=True)` gives the batches of torch's loader, and leaves the same RNG states."""

import collections
import copy
import io
import pickle
import random

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
import torchvision
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils import data
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from tests.support import styles
from tests.support.inputs import as_pil, photo
from tests.support.lazy_loading import (
    TRAIN,
    Photos,
    Stream,
    assert_equal_batches,
    assert_same_epochs,
    assert_stays_lazy,
    epochs_of,
    write_photos,
)
from tests.support.loaders import WORKERS
from tests.support.oracle import random_state, seed_all

pytestmark = pytest.mark.filterwarnings("ignore:The image decoding and encoding:DeprecationWarning")
EACH_WORKERS = pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
WITH_AND_WITHOUT = pytest.mark.parametrize("num_workers", [0, 2])


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@EACH_WORKERS
def test_an_image_folder(workers, paths):
    dataset = torchvision.datasets.ImageFolder(paths[0].parents[1], TRAIN)
    batches = assert_same_epochs(dataset, 4, True, **workers)
    assert len({images.data_ptr() for images, _ in batches}) == len(batches)  # each is the user's to keep
    assert_stays_lazy(dataset, 4, **workers)


@pytest.mark.full
@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_other_start_methods(context, paths):
    assert_same_epochs(
        Photos(paths), 4, True, num_workers=1, multiprocessing_context=context, persistent_workers=True
    )


@EACH_WORKERS
@pytest.mark.parametrize("batch_size", [3, None])
def test_an_iterable_dataset(batch_size, workers, paths):
    assert_same_epochs(Stream(paths), batch_size, **workers)


def test_a_streams_images_stay_lazy_across_batches(paths, monkeypatch):
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", None)
    assert len(list(dalivision.DataLoader(Stream(paths), 2, lazy=True))) == 5


SAMPLING = {
    "unbatched": {"batch_size": None, "shuffle": True},
    "drop_last": {"batch_size": 4, "drop_last": True, "prefetch_factor": 1},
    "generator": {"batch_size": 3, "shuffle": True, "generator": lambda: torch.Generator().manual_seed(3)},
    "weighted": {"batch_size": 3, "sampler": lambda: data.WeightedRandomSampler(range(1, 11), 14)},
    "replacement": {"batch_size": 3, "sampler": lambda: data.RandomSampler(range(10), True, 40)},
    "distributed": {"batch_size": 2, "sampler": lambda: data.DistributedSampler(range(10), 3, 1)},
    "batch_sampler": {"batch_sampler": [[9], [0, 0, 4], [1, 2]]},
    "pinned": {"batch_size": 4, "pin_memory": True},
}


@WITH_AND_WITHOUT
@pytest.mark.parametrize("options", SAMPLING.values(), ids=SAMPLING)
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_torchs_arguments(options, num_workers, paths):
    options = {name: x for name, x in options.items() if num_workers or name != "prefetch_factor"}
    assert_same_epochs(Photos(paths), num_workers=num_workers, **options)


def stack(samples):
    return {"images": torch.stack([each[0] for each in samples]), "labels": [each[1] for each in samples]}


def pad(samples):
    images = [each[0] for each in samples]
    batch = images[0].new_zeros(len(images), 3, *np.max([image.shape[1:] for image in images], 0))
    for row, image in zip(batch, images, strict=True):
        row[:, : image.shape[1], : image.shape[2]].copy_(image)
    return batch


def mix(samples):
    images, labels, _ = data.default_collate(samples)
    return v2.RandomChoice([v2.MixUp(num_classes=10), v2.CutMix(num_classes=10)])(images, labels)


class Boxed:
    """A batch that is no container."""

    def __init__(self, samples):
        self.images = torch.stack([each[0] for each in samples])
        self.first = self.images[0]

    def __eq__(self, other):
        assert (
            type(self.images) is type(self.first) is type(other.images) is type(other.first) is torch.Tensor
        )
        assert self.first.data_ptr() == self.images.data_ptr()
        return torch.equal(self.images, other.images)


@WITH_AND_WITHOUT
@pytest.mark.parametrize("collate_fn", [stack, pad, styles.zip_samples, mix, Boxed, list])
def test_collate_functions(collate_fn, num_workers, paths):
    transform = (
        v1.Compose([v1.Resize(30), v1.ToTensor()]) if collate_fn in (pad, styles.zip_samples) else TRAIN
    )
    assert_same_epochs(Photos(paths, transform), 4, True, collate_fn=collate_fn, num_workers=num_workers)


def test_a_collate_fn_that_needs_pixels_gets_the_whole_batch_in_one_run(paths, runs):
    next(iter(dalivision.DataLoader(Photos(paths), 8, collate_fn=pad, lazy=True)))
    assert max(len(inputs["encoded"]) for _, inputs in runs) == 8
    assert len(runs) <= 2


@WITH_AND_WITHOUT
@pytest.mark.parametrize("style", [name for name in styles.DATASETS if name != "opaque"])
def test_datasets_of_real_projects(style, num_workers, tmp_path):
    dataset = styles.DATASETS[style](write_photos(tmp_path, 4))
    # Colour steps and blurs may be a level off, and each later step can add to that.
    tolerance = 0.04 if style == "multicrop" else 1e-6
    options = {"collate_fn": dataset.collate_fn, "num_workers": num_workers}
    assert_same_epochs(dataset, 2, True, tolerance=tolerance, count=1, **options)
    if style != "segmentation":  # whose masks end in NumPy
        assert_stays_lazy(dataset, 2, collate_fn=dataset.collate_fn)


class Arrays(data.Dataset):
    """As CIFAR is stored."""

    def __init__(self):
        self.data = np.random.default_rng(0).integers(256, size=(10, 32, 32, 3), dtype=np.uint8)
        self.transform = v1.Compose([v1.RandomCrop(32, 4), v1.RandomHorizontalFlip(), v1.ToTensor()])

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.transform(PIL.Image.fromarray(self.data[index])), index


class Refilled(Arrays):
    """It has one buffer for all its samples."""

    buffer = torch.zeros(3, 32, 32, dtype=torch.uint8)

    def __getitem__(self, index):
        self.buffer.copy_(torch.from_numpy(self.data[index]).permute(2, 0, 1))
        return v2.RandomHorizontalFlip(1)(self.buffer)


class Caching(Photos):
    """It keeps its images, opened or transformed, and writes to the latter."""

    def __init__(self, paths):
        super().__init__(paths)
        self.opened, self.tensors = {}, {}

    def __getitem__(self, index):
        image = self.opened.setdefault(index, PIL.Image.open(io.BytesIO(self.paths[index].read_bytes())))
        tensor = self.tensors.setdefault(index, TRAIN(image))
        return TRAIN(image), tensor.add_(1)


@EACH_WORKERS
def test_datasets_that_hold_their_pixels(workers, paths):
    for make in (Arrays, Refilled, lambda: Caching(paths)):
        assert_same_epochs(make, 4, True, tolerance=1e-6, **workers)
    assert_stays_lazy(Arrays(), 4)


def test_a_kept_image_is_right_after_the_loop(paths):
    list(dalivision.DataLoader(dataset := Caching(paths), 4, lazy=True))
    with PIL.Image.open(paths[3]) as expected:
        assert type(crop := dataset.opened[3].crop((1, 2, 30, 40))) is PIL.Image.Image
        assert crop == expected.crop((1, 2, 30, 40))
    assert type(dataset.tensors[3] + 1) is torch.Tensor


def save_variously(root):
    image, exif = as_pil(photo(40, 50)), PIL.Image.Exif()
    exif[0x0112] = 6
    files = {
        "grey.jpg": (image.convert("L"), {}),
        "cmyk.jpg": (image.convert("CMYK"), {}),
        "progressive.jpg": (image, {"progressive": True}),
        "turned.jpg": (image, {"exif": exif}),
        "full.jpg": (image, {"subsampling": 0}),
        "plain.png": (image, {}),
        "alpha.png": (image.convert("RGBA"), {}),
        "palette.png": (image.convert("P"), {}),
        "turned.png": (image, {"exif": exif}),
        "plain.webp": (image, {}),
        "plain.bmp": (image, {}),
    }
    for name, (each, options) in files.items():
        each.save(root / name, **options)
    return [root / name for name in files]


class Opening(Photos):
    def __init__(self, paths, opener):
        super().__init__(paths)
        self.opener = opener

    def __getitem__(self, index):
        return self.opener(self.paths[index])


def upright(path):
    with PIL.Image.open(path) as image:
        facts = image.format, image.mode, image.size, str(image.filename), sorted(image.info)
        return TRAIN(PIL.ImageOps.exif_transpose(image).convert("RGB")), str(facts)


def by_torchvision(path):
    if path.suffix == ".bmp":
        return []
    decode, contents = torchvision.io.decode_image, torchvision.io.read_file(str(path))
    images = [
        decode(contents),
        decode(contents, torchvision.io.ImageReadMode.GRAY if "cmyk" in path.name else "RGB"),
    ]
    images += [decode(contents, apply_exif_orientation=True)]
    return [(image, str(image.stride()), v2.CenterCrop(20)(image).float()) for image in images]


@pytest.mark.parametrize("opener", [upright, by_torchvision])
def test_files_as_people_save_them(opener, tmp_path):
    dataset = Opening(save_variously(tmp_path), opener)
    assert_same_epochs(dataset, None)
    for _ in range(2):
        assert_same_epochs(dataset, None, num_workers=1, cache=tmp_path / "cache", count=1)
    assert any((tmp_path / "cache").rglob("*"))


class Untransformed(Photos):
    def __getitem__(self, index):
        return styles.open_rgb(self.paths[index]), index


@WITH_AND_WITHOUT
@pytest.mark.parametrize("compose", [v1.Compose, dalivision.Compose])
def test_a_transform_runs_in_the_workers_after_the_dataset(compose, num_workers, paths):
    options = {"batch_size": 4, "shuffle": True, "num_workers": num_workers}
    ours = dalivision.DataLoader(
        Untransformed(paths), **options, transform=compose(TRAIN.transforms), lazy=True
    )
    dataset = torchvision.datasets.ImageFolder(paths[0].parents[1], TRAIN)
    dataset.samples = [(path, index) for index, path in enumerate(paths)]
    assert_equal_batches(epochs_of(ours), epochs_of(data.DataLoader(dataset, **options)))


@WITH_AND_WITHOUT
def test_our_compose_and_decode_inside_the_dataset(num_workers, paths):
    compose = dalivision.Compose([dalivision.Decode(), v2.RandomResizedCrop(24), v2.ToDtype(torch.float32)])
    dataset = torchvision.datasets.ImageFolder(paths[0].parents[1], compose, loader=str)
    assert_same_epochs(dataset, 4, True, num_workers=num_workers)
    assert_stays_lazy(dataset, 4)


class WithMasks(Photos):
    def __getitem__(self, index):
        image = tv_tensors.Image(TRAIN(styles.open_rgb(self.paths[index])))
        return image, tv_tensors.Mask(torch.full((2, 24, 24), index)), torch.zeros(2, 3, 4)


@WITH_AND_WITHOUT
def test_channels_last(num_workers, paths):
    options = {"memory_format": torch.channels_last, "num_workers": num_workers}
    for images, masks, other in assert_same_epochs(WithMasks(paths), 4, **options):
        assert images.is_contiguous(memory_format=torch.channels_last)
        assert masks.is_contiguous() and other.is_contiguous()
    for images, *_ in assert_same_epochs(Photos(paths), 4, **options):
        assert images.is_contiguous(memory_format=torch.channels_last)
    assert_stays_lazy(Photos(paths), 4, **options)


class Nested:
    """As DETR's NestedTensor. The largest image is padded by nothing."""

    def __init__(self, samples):
        images = [sample[0] for sample in samples]
        _, height, width = map(max, zip(*(image.shape for image in images), strict=True))
        pads = [(0, width - image.shape[2], 0, height - image.shape[1]) for image in images]
        self.tensors = torch.stack(list(map(torch.nn.functional.pad, images, pads)))


@WITH_AND_WITHOUT
def test_a_padded_batch_in_a_class_of_its_own_stays_lazy(num_workers, paths):
    dataset, options = Photos(paths, v1.ToTensor()), {"num_workers": num_workers, "collate_fn": Nested}
    ours = dalivision.DataLoader(dataset, 4, **options, lazy=True)
    for mine, other in zip(ours, data.DataLoader(dataset, 4, **options), strict=True):
        assert_equal_batches(mine.tensors, other.tensors)
    assert_stays_lazy(dataset, 4, **options)


def test_explain_says_if_the_loader_lacks_lazy(paths):
    assert str(dalivision.DataLoader(Photos(paths), 4).explain()).startswith("This loader has lazy=False")


def test_resuming_with_other_workers_warns(paths):
    next(iter(loader := dalivision.DataLoader(Photos(paths), 4, num_workers=1, lazy=True)))
    with pytest.warns(UserWarning, match="saved with num_workers=1"):
        dalivision.DataLoader(Photos(paths), 4, lazy=True).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    "options",
    [{"device": "cpu"}, {"cache": "folder"}, {"decoder": "nvjpeg"}, {"memory_format": torch.channels_last}],
)
def test_options_that_need_lazy_say_so(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} needs lazy=True"):
        dalivision.DataLoader(range(4), **options)


@pytest.mark.parametrize("name", ["lazy", "device", "cache", "decoder", "memory_format"])
def test_nonsense_is_refused_at_construction(name):
    with pytest.raises((TypeError, ValueError), match=name):
        dalivision.DataLoader(range(4), **{"lazy": True, name: 7})


def test_it_pickles_with_its_options(paths):
    loader = dalivision.DataLoader(Photos(paths), 4, lazy=True, memory_format=torch.channels_last)
    expected = epochs_of(loader)
    torch.save(loader, file := io.BytesIO())
    assert b"dalivision._" not in pickle.dumps(loader)
    for other in (copy.deepcopy(loader), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert (other.lazy, other.memory_format) == (True, torch.channels_last)
        assert_equal_batches(epochs_of(other), expected)


def through_numpy(image):
    return torch.from_numpy(np.array(image)[:20, :20])


@EACH_WORKERS
def test_explain_names_what_forces_pixels_and_moves_nothing(workers, paths):
    def make():
        seed_all(0)
        transform = v1.Compose([v1.RandomResizedCrop(24), through_numpy])
        generator = torch.Generator().manual_seed(1)
        batches = iter(
            loader := dalivision.DataLoader(
                Photos(paths, transform), 3, True, generator=generator, **workers, lazy=True
            )
        )
        next(batches)
        return loader, batches

    loader, batches = make()
    before, text = random_state(), " ".join(repr(loader.explain()).split())
    assert random_state() == before
    assert f"test_lazy_loader.py:{through_numpy.__code__.co_firstlineno + 1}" in text
    assert "3 of 3 were opened without being decoded" in text and "0 of 1 stayed lazy" in text
    rest = [*batches, *loader]
    loader, batches = make()
    assert_equal_batches(rest, [*batches, *loader])


def test_explain_says_when_nothing_can_stay_lazy_and_leaves_a_stream_alone(paths):
    assert "Nothing could stay lazy" in repr(
        dalivision.DataLoader(torch.rand(4, 3, 8, 8), 2, lazy=True).explain()
    )
    assert_stays_lazy(Stream(paths), 2)
    with pytest.raises(ValueError, match="needs a sample"):
        dalivision.DataLoader([], lazy=True).explain()


Pair = collections.namedtuple("Pair", "image label")
ON_PIL = [
    v1.RandomHorizontalFlip(),
    v1.RandomResizedCrop(40),
    v2.RandomRotation(20),
    v2.RandomApply([v2.Pad(3), v2.RandomInvert()]),
    lambda image: image.crop((random.randint(0, 4), 1, 33, 35)),
    lambda image: PIL.Image.fromarray(np.asarray(image)[::-1]),
    lambda image: PIL.ImageOps.solarize(image, np.random.randint(256)),
]
TO_TENSOR = [
    v1.ToTensor(),
    v1.functional.pil_to_tensor,
    v2.ToImage(),
    lambda x: torch.tensor(np.array(x)).permute(2, 0, 1),
]
ON_TENSORS = [
    v2.RandomVerticalFlip(),
    v2.RandomErasing(1),
    lambda x: x.float() * 2 - 1,
    lambda x: x[:, 2:, :-3],
    lambda x: x.clone().add_(1),
    lambda x: x.float() + torch.randn_like(x.float()),
    lambda x: x.permute(1, 2, 0).permute(2, 0, 1),
]
CONTAINERS = [
    lambda x, n: x,
    lambda x, n: (x, n),
    Pair,
    lambda x, n: {"views": [x, x.flip(-1)], "name": str(n)},
]


@settings(max_examples=settings().max_examples // 2, phases=[Phase.generate])
@given(
    st.lists(st.sampled_from(ON_PIL), max_size=3),
    st.sampled_from(TO_TENSOR),
    st.lists(st.sampled_from(ON_TENSORS), max_size=3),
    st.sampled_from(CONTAINERS),
    st.sampled_from([None, 1, 4]),
    st.sampled_from([0, 0, 1, 2]),
    st.sampled_from([None, list]),
)
def test_random_datasets(
    paths, on_pil, to_tensor, on_tensors, container, batch_size, num_workers, collate_fn
):
    transform = v1.Compose([*on_pil, v1.CenterCrop(28), to_tensor, *on_tensors])
    dataset = Opening(paths[:6], lambda path: container(transform(styles.open_rgb(path)), len(path.name)))
    options = {"num_workers": num_workers, "collate_fn": collate_fn if batch_size else None}
    assert_same_epochs(dataset, batch_size, True, tolerance=1e-5, count=1, **options)
