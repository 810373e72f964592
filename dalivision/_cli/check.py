"""Compares results and speed with torchvision's, on the user's own machine and pictures."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision.transforms import v2

from .._api.compose import Compose
from .._base import cuda
from .._io.decode import Decode
from .._io.frames import as_tensor

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_BATCH, _FRAMES, _ROUNDS = 16, 13, 5
_ONE_LEVEL = 1.01  # and a little for float32


class Verdict(NamedTuple):
    """Errors in uint8 levels."""

    largest: float
    mean: float
    share_within_one: float
    passes: bool


class Recipe(NamedTuple):
    name: str
    transforms: list[Any]
    inputs: list[Any]
    is_batched: bool


class Result(NamedTuple):
    verdict: Verdict
    speed_up: float


def compare(ours: torch.Tensor, theirs: torch.Tensor, is_builtin: bool) -> Verdict:
    """Judges the output of a whole recipe that ends in Normalize(MEAN, STD).

    Each step may be a level off, and later steps magnify that. So the bound is on the bulk of the values.
    """
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return Verdict(np.inf, np.inf, 0, False)
    levels = (ours.cpu() - theirs.cpu()).abs() * torch.tensor(STD).view(3, 1, 1) * 255
    mean, share = levels.mean().item(), (levels <= _ONE_LEVEL).float().mean().item()
    passes = mean < 1 and share >= 0.9 if is_builtin else share >= 0.995
    return Verdict(levels.max().item(), mean, share, passes)


def generated_picture() -> PIL.Image.Image:
    """Smooth colours, sharp edges and a little grain, as in a photo."""
    generator = np.random.default_rng(0)
    blobs = PIL.Image.fromarray(generator.integers(0, 256, (9, 12, 3), np.uint8))
    smooth = np.array(blobs.resize((500, 375), PIL.Image.Resampling.BICUBIC), np.float64)
    blocks = np.array(blobs.rotate(180).resize((500, 375), PIL.Image.Resampling.NEAREST), np.float64)
    pixels = 0.7 * smooth + 0.3 * blocks + generator.normal(0, 4, smooth.shape)
    return PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def recipes(pictures: Sequence[PIL.Image.Image], files: Sequence[bytes], device: str) -> Iterator[Recipe]:
    def as_batch(items: Sequence[Any]) -> list[Any]:
        return [items[index % len(items)] for index in range(max(len(items), _BATCH))]

    norm = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    crop = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    jitter = [
        v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
        v2.RandomGrayscale(0.2),
        v2.RandomApply([v2.GaussianBlur(23)]),
    ]
    tensors = [as_tensor(picture).to(device) for picture in pictures]
    clip = v2.functional.resize(tensors[0], [375, 500])
    clip = torch.stack([clip.roll(4 * frame, -1) for frame in range(_FRAMES)])
    yield Recipe("eval", [v2.Resize(256), v2.CenterCrop(224), *norm], as_batch(tensors), True)
    yield Recipe("train", [*crop, *norm], as_batch(tensors), True)
    yield Recipe("video", [*crop, *norm], [clip] * 2, False)
    classic = [v1.RandomResizedCrop(224), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)]
    yield Recipe("pil", classic, as_batch(pictures), False)
    yield Recipe("simclr", [*crop, *jitter, *norm], as_batch(tensors), True)
    yield Recipe(
        "randaugment",
        [*crop, v2.RandAugment(interpolation=v1.InterpolationMode.BILINEAR), *norm],
        as_batch(tensors),
        True,
    )
    yield Recipe("decode", [Decode(), *crop, *norm], as_batch(files), True)


def run(recipe: Recipe, device: str) -> Result:
    ours, theirs = Compose(recipe.transforms, device=device), v2.Compose(recipe.transforms)

    def run_ours() -> torch.Tensor:
        return (
            ours.batch(recipe.inputs)
            if recipe.is_batched
            else default_collate([ours(x) for x in recipe.inputs])
        )

    def run_theirs() -> torch.Tensor:
        return default_collate([theirs(x) for x in recipe.inputs]).to(device)

    verdicts, ratios = [], []
    for seed in range(_ROUNDS):
        (mine, my_time, my_state), (other, other_time, other_state) = (
            _timed(run_ours, seed),
            _timed(run_theirs, seed),
        )
        verdict = compare(mine, other, is_builtin=device != "cpu")
        verdicts.append(verdict._replace(passes=verdict.passes and torch.equal(my_state, other_state)))
        ratios.append(other_time / my_time)
    largest, means, shares, passes = zip(*verdicts, strict=True)
    # The median leaves out the rounds in which something was compiled or built.
    return Result(Verdict(max(largest), max(means), min(shares), all(passes)), statistics.median(ratios))


def _timed(function: Callable[[], torch.Tensor], seed: int) -> tuple[torch.Tensor, float, torch.Tensor]:
    torch.manual_seed(seed)
    start = time.perf_counter()
    result = function()
    if result.is_cuda:
        cuda.synchronize(result.device)
    return result, time.perf_counter() - start, torch.get_rng_state()
