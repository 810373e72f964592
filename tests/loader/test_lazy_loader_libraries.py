"""The lazy loader on other libraries' datasets, and in a training run."""

import io
import json
import tarfile

import pytest
import torch
import torchvision
from torch.utils import data
from torchvision.transforms import v2

import dalivision
from tests.support import styles
from tests.support.lazy_loading import TRAIN, Photos, assert_same_epochs, assert_stays_lazy, write_photos
from tests.support.oracle import seed_all

WITH_AND_WITHOUT = pytest.mark.parametrize("num_workers", [0, 2])


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), 8)


@WITH_AND_WITHOUT
@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # of pycocotools
def test_coco_detection(num_workers, paths, tmp_path):
    pytest.importorskip("pycocotools")
    images = [
        {"id": n, "file_name": str(path), "height": 60 + n % 5, "width": 80 + 3 * (n % 4)}
        for n, path in enumerate(paths)
    ]
    shape = {"bbox": [10, 8, 40, 30], "segmentation": [[10, 8, 50, 8, 30, 38]], "area": 600, "iscrowd": 0}
    annotations = [{"id": n, "image_id": n // 2, "category_id": n, **shape} for n in range(16)]
    (tmp_path / "coco.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    recipe = [
        v2.ToImage(),
        v2.RandomZoomOut(),
        v2.RandomIoUCrop(),
        v2.RandomHorizontalFlip(),
        v2.SanitizeBoundingBoxes(),
    ]
    transforms = v2.Compose([*recipe, v2.Resize((40, 48)), v2.ToDtype(torch.float32, scale=True)])
    coco = torchvision.datasets.CocoDetection("/", tmp_path / "coco.json", transforms=transforms)
    dataset = torchvision.datasets.wrap_dataset_for_transforms_v2(
        coco, target_keys=["boxes", "labels", "masks"]
    )
    assert_same_epochs(
        dataset, 4, True, tolerance=1e-6, collate_fn=styles.zip_samples, num_workers=num_workers
    )
    assert_stays_lazy(dataset, 4, collate_fn=styles.zip_samples)


@WITH_AND_WITHOUT
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_timm(num_workers, paths):
    timm_data = pytest.importorskip("timm.data")
    transform = timm_data.create_transform(
        32, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.5, re_mode="pixel"
    )
    dataset = timm_data.ImageDataset(str(paths[0].parents[1]), transform=transform)
    assert_same_epochs(dataset, 4, True, tolerance=1e-6, num_workers=num_workers)
    assert_stays_lazy(dataset, 4)


def transform_rows(rows):
    return {"pixels": [TRAIN(image.convert("RGB")) for image in rows["image"]], "label": rows["label"]}


@WITH_AND_WITHOUT
@pytest.mark.full
def test_hugging_face_datasets(num_workers, paths):
    datasets = pytest.importorskip("datasets")
    images = [{"bytes": path.read_bytes()} if n % 2 else {"path": str(path)} for n, path in enumerate(paths)]
    dataset = datasets.Dataset.from_dict(
        {"image": [{"bytes": None, "path": None, **x} for x in images], "label": range(8)}
    )
    dataset = dataset.cast_column("image", datasets.Image())
    dataset.set_transform(transform_rows)
    assert_same_epochs(dataset, 4, True, num_workers=num_workers)
    assert_stays_lazy(dataset, 4)


@WITH_AND_WITHOUT
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_webdataset(num_workers, paths, tmp_path):
    webdataset = pytest.importorskip("webdataset")
    for shard in range(2):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for n in range(shard, len(paths), 2):
                for suffix, contents in (("jpg", paths[n].read_bytes()), ("cls", b"%d" % n)):
                    (member := tarfile.TarInfo(f"{n}.{suffix}")).size = len(contents)
                    archive.addfile(member, io.BytesIO(contents))
    shards = webdataset.WebDataset([str(tmp_path / f"{n}.tar") for n in range(2)], shardshuffle=False)
    dataset = shards.decode("pil").to_tuple("jpg", "cls").map_tuple(TRAIN, int)
    assert_same_epochs(dataset, 4, num_workers=num_workers)
    assert_stays_lazy(dataset, 4)
    assert_same_epochs(dataset.compose(webdataset.batched(2)), None, num_workers=num_workers)


@WITH_AND_WITHOUT
def test_a_model_trains_to_the_same_losses(num_workers, paths):
    def losses(loader):
        seed_all(0)
        layers = [torch.nn.Conv2d(3, 4, 5, 3), torch.nn.ReLU(), torch.nn.Dropout(), torch.nn.Flatten()]
        model = torch.nn.Sequential(*layers, torch.nn.Linear(4 * 7 * 7, 8))
        optimizer, found = torch.optim.SGD(model.parameters(), 0.05), []
        for _ in range(4):
            for images, labels, _ in loader:
                (loss := torch.nn.functional.cross_entropy(model(images), labels)).backward()
                optimizer.step()
                optimizer.zero_grad()
                found.append(loss.item())
        return found

    options = {"batch_size": 4, "shuffle": True, "num_workers": num_workers}
    ours = losses(dalivision.DataLoader(Photos(paths), **options, lazy=True))
    assert ours == losses(data.DataLoader(Photos(paths), **options))
    assert len(set(ours)) == 8
