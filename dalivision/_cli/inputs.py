"""The pictures and the videos that `dalivision check` runs on."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
from torchvision.transforms.v2.functional import to_pil_image

from .._io.decode import Decode
from .._io.encoded import read
from .._io.items import VIDEO_SUFFIXES, image_suffixes
from .._io.video.decode import HAS_EXTRA, DecodeVideo

_MOST_PICTURES, _MOST_VIDEOS = 32, 4


class Inputs(NamedTuple):
    pictures: list[PIL.Image.Image]
    files: list[bytes]  # of those pictures
    videos: list[Path]


def gather(paths: Sequence[Path]) -> Inputs:
    """Loads a sample of the files at `paths`. Video frames, or a generated one, replace missing images."""
    found = [file for path in paths for file in _files_in(path)]
    videos = _spread([path for path in found if path.suffix.lower() in VIDEO_SUFFIXES], _MOST_VIDEOS)
    frames = [to_pil_image(DecodeVideo(1, sampling="center")(video)[0]) for video in videos]
    images: Sequence[Path | bytes] = _spread(
        [path for path in found if path.suffix.lower() not in VIDEO_SUFFIXES], _MOST_PICTURES
    )
    images = images or list(map(_as_jpeg, frames or [_generated_picture()]))
    return Inputs([to_pil_image(Decode()(image)) for image in images], list(map(read, images)), videos)


def _files_in(path: Path) -> list[Path]:
    suffixes = image_suffixes() | VIDEO_SUFFIXES if HAS_EXTRA else image_suffixes()
    inside = sorted(
        each for each in path.rglob("[!.]*") if each.suffix.lower() in suffixes and each.is_file()
    )
    if path.is_dir() and not inside:
        videos = "or videos" if HAS_EXTRA else '(videos need the extra "video")'
        raise FileNotFoundError(f"there are no pictures {videos} in {str(path)!r}")
    return inside or [path]


def _spread(paths: list[Path], most: int) -> list[Path]:
    return [paths[index * len(paths) // most] for index in range(most)] if len(paths) > most else paths


def _as_jpeg(picture: PIL.Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90)
    return file.getvalue()


def _generated_picture() -> PIL.Image.Image:
    """Returns an image with smooth colours, sharp edges and a little grain, as in a photo."""
    generator = np.random.default_rng(0)
    blobs = PIL.Image.fromarray(generator.integers(0, 256, (9, 12, 3), np.uint8))
    smooth = np.array(blobs.resize((500, 375), PIL.Image.Resampling.BICUBIC), np.float64)
    blocks = np.array(blobs.rotate(180).resize((500, 375), PIL.Image.Resampling.NEAREST), np.float64)
    pixels = 0.7 * smooth + 0.3 * blocks + generator.normal(0, 4, smooth.shape)
    return PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
