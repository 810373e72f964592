"""Compares results and speed with torchvision's, on the user's own machine and pictures."""

import contextlib
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torchvision.io
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision.transforms import v2

from .._api.compose import Compose
from .._base import cuda
from .._io.decode import Decode
from .._io.frames import as_tensor
from .._io.video.decode import DecodeVideo
from .inputs import Inputs

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_BATCH, _FRAMES, _ROUNDS = 16, 13, 5
_ONE_LEVEL = 1.01  # and a little for float32


class Verdict(NamedTuple):
    """How far our result is from torchvision's, in uint8 levels, and whether that is within the bound."""

    largest: float
    mean: float
    share_within_one: float
    passes: bool


class Recipe(NamedTuple):
    name: str
    transforms: list[Any]
    inputs: list[Any]
    is_batched: bool
    decoder: Literal["exact", "nvjpeg"] = "exact"


class Result(NamedTuple):
    verdict: Verdict
    speed_up: float


def compare(ours: torch.Tensor, theirs: torch.Tensor, is_loose: bool) -> Verdict:
    """Judges the output of a whole recipe that ends in Normalize(MEAN, STD).

    Each step may be a level off, and later steps magnify that. So the bound is on the bulk of the values.
    It is looser for DALI's operators and for nvJPEG, which have arithmetic of their own.
    """
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return Verdict(np.inf, np.inf, 0, False)
    levels = (ours.cpu() - theirs.cpu()).abs() * torch.tensor(STD).view(3, 1, 1) * 255
    mean, share = levels.mean().item(), (levels <= _ONE_LEVEL).float().mean().item()
    passes = mean < 1 and share >= 0.9 if is_loose else share >= 0.995
    return Verdict(levels.max().item(), mean, share, passes)


def recipes(given: Inputs, device: str) -> Iterator[Recipe]:
    """Yields the recipes to check on this device."""
    pictures, files, videos = given

    def as_batch(items: Sequence[Any]) -> list[Any]:
        return [items[index % len(items)] for index in range(max(len(items), _BATCH))]

    norm = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    crop = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    jitter = [
        v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
        v2.RandomGrayscale(0.2),
        v2.RandomApply([v2.GaussianBlur(23)]),
    ]
    tensors = list(map(as_tensor, pictures))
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
    if device != "cpu":
        yield Recipe("nvjpeg", [Decode(), *crop, *norm], as_batch(files), True, "nvjpeg")
    if videos:
        yield Recipe("clip", [DecodeVideo(8, stride=2), *crop, *norm], videos, True)


def run(recipe: Recipe, device: str, operators: str) -> Result:
    """Compares a recipe's result and speed with torchvision's.

    It times one thread against one, since torchvision gains next to nothing from more within a sample.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return _run(recipe, device, operators, threads)
    finally:
        torch.set_num_threads(threads)


def _run(recipe: Recipe, device: str, operators: str, threads: int) -> Result:
    """Compares pixels with torchvision's on the CPU, and time with torchvision's on `device`."""
    inputs = [each.to(device) if torch.is_tensor(each) else each for each in recipe.inputs]

    def ours(threads: int = 1) -> torch.Tensor:
        compose = Compose(
            recipe.transforms, device=device, num_threads=threads, operators=operators, decoder=recipe.decoder
        )
        return compose.batch(inputs) if recipe.is_batched else default_collate(list(map(compose, inputs)))

    def theirs(transforms: list[Any] = recipe.transforms, inputs: list[Any] = recipe.inputs) -> torch.Tensor:
        return default_collate(list(map(v2.Compose(transforms), inputs)))

    decodes = type(recipe.transforms[0]) is Decode
    fastest = [_fastest_decoding, *recipe.transforms[1:]] if decodes else recipe.transforms
    verdicts, ratios = [], []
    for seed in range(_ROUNDS):
        # The first run has the user's threads. It also compiles and builds what the timed one needs.
        (mine, _, my_state), (other, other_time, other_state) = (
            _timed(lambda: ours(threads), seed),
            _timed(theirs, seed),
        )
        verdict = compare(mine, other, is_loose=operators == "builtin" or recipe.decoder == "nvjpeg")
        verdicts.append(verdict._replace(passes=verdict.passes and torch.equal(my_state, other_state)))
        del mine, other
        if decodes or device != "cpu":
            other_time = _timed(lambda: theirs(fastest, inputs).to(device), seed)[1]
        ratios.append(other_time / _timed(ours, seed)[1])
    largest, means, shares, passes = zip(*verdicts, strict=True)
    return Result(Verdict(max(largest), max(means), min(shares), all(passes)), statistics.median(ratios))


def _fastest_decoding(file: bytes) -> torch.Tensor:
    """Decodes with torchvision's own decoder where it can, since that is faster than PIL."""
    # It refuses all but usual JPEGs, and is due to be removed.
    with contextlib.suppress(RuntimeError, AttributeError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        data = torch.frombuffer(bytearray(file), dtype=torch.uint8)
        return torchvision.io.decode_jpeg(data, torchvision.io.ImageReadMode.RGB)
    return Decode()(file)


def _timed(function: Callable[[], torch.Tensor], seed: int) -> tuple[torch.Tensor, float, torch.Tensor]:
    """Returns the seeded call's result, its seconds, and the RNG state after it.

    On the CPU it counts this process's own time, which other programs do not lengthen.
    """
    torch.manual_seed(seed)
    start, own_start = time.perf_counter(), time.process_time()
    result = function()
    if result.is_cuda:
        cuda.synchronize(result.device)
    seconds = time.perf_counter() - start if result.is_cuda else time.process_time() - own_start
    return result, seconds, torch.get_rng_state()
