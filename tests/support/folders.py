"""The data sets that the manual's examples read."""

import io
import json
import tarfile

import numpy as np
import PIL.Image

from tests.support.inputs import as_pil, photo
from tests.support.videos import counting


def write_all(root):
    for name in (
        "photos/cat",
        "photos/dog",
        "videos/cat",
        "videos/dog",
        "shards",
        "coco/images",
        "voc/images",
        "voc/masks",
    ):
        (root / name).mkdir(parents=True)
    for number, name in enumerate(["cat", "dog"] * 3):
        for path in (
            f"photos/{name}/{number // 2}.jpg",
            f"coco/images/{number}.jpg",
            f"voc/images/{number}.jpg",
        ):
            as_pil(photo(300, 400, number)).save(root / path)
        mask = PIL.Image.fromarray(photo(300, 400, number)[0].numpy() // 64)
        mask.putpalette(np.arange(12, dtype=np.uint8) * 20)
        mask.save(root / f"voc/masks/{number}.png")
        (root / f"videos/{name}/{number // 2}.mp4").write_bytes(counting())
        with tarfile.open(root / f"shards/train-{number % 2}.tar", "a") as shard:
            shard.add(root / f"voc/images/{number}.jpg", f"{number}.jpg")
            label = tarfile.TarInfo(f"{number}.cls")
            label.size = 1
            shard.addfile(label, io.BytesIO(b"%d" % (number % 2)))
    triangle = {"bbox": [50, 40, 300, 200], "segmentation": [[50, 40, 350, 40, 50, 240]], "category_id": 1}
    instances = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "height": 300, "width": 400} for n in range(6)],
        "annotations": [{"id": n, "image_id": n, **triangle} for n in range(6)],
    }
    (root / "coco/instances.json").write_text(json.dumps(instances))
