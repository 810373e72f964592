"""The DecodeVideo transform."""

import contextlib
import functools
import importlib.util
import io
import math
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from torchvision import tv_tensors

from ..._base import machine
from ..._base.about import PublicModule
from ..._base.containers import item_of
from ..._base.forks import no_fork
from ..._base.options import parse_count
from ..._base.threads import map_on_threads
from ..decode import as_result
from ..encoded import Deferred, Name, deferred_clip, failure, is_file, name_of, read
from ..items import check_key, replace_file

HAS_EXTRA = all(importlib.util.find_spec(name) for name in ("av", "cachetools"))
Sampling = Literal["random", "center", "uniform"]
_SAMPLINGS = get_args(Sampling)
_DEFAULTS = {"stride": None, "fps": None, "sampling": "random", "key": None, "span_key": None}


class DecodeVideo(torch.nn.Module):
    """Turns a video's path, bytes or open file into a clip: a uint8 `tv_tensors.Video` (T, C, H, W).

    The frames are those of a plain decoding to RGB from start to end, turned upright. Past the end of
    the video, its last frame repeats. It needs the extra `video`.

    Args:
        frames: how many frames the clip has.
        stride: the step from one to the next, in frames. The default is 1.
        fps: step by time instead. The clip starts on a frame, and takes the frame that is shown at each
            moment, to within 1 ms or the container's clock.
        sampling: "random" draws one of the starts from which the clip fits, and "center" takes the middle
            one. "uniform" spreads the frames over the video, as `UniformTemporalSubsample` does.
        key: the dict key or tuple index of the file. The default is the sample's first file.
        span_key: the dict key or tuple index of a `(start, end)` in seconds from the first frame. The clip is
            sampled as if the video held only the frames with `start <= time < end`. An edge that
            misses a frame's time only by rounding, to a millisecond or to float32, counts as on that frame.
            A span that is reversed, not finite or without a frame raises a `ValueError` that names the file.

    Example:
        >>> t = dalivision.Compose([dalivision.DecodeVideo(16, stride=4), v2.RandomResizedCrop(112)])
        >>> t.transforms[0]
        DecodeVideo(16, stride=4)
    """

    __module__ = PublicModule(__name__)

    def __init__(
        self,
        frames: int,
        *,
        stride: int | None = None,
        fps: float | None = None,
        sampling: Sampling = "random",
        key: Hashable = None,
        span_key: Hashable = None,
    ) -> None:
        super().__init__()
        check_key(key)
        check_key(span_key, "span_key")
        if (count := parse_count("frames", frames)) is None:
            raise TypeError("frames must be a whole number, not None")
        if fps is not None and (isinstance(fps, bool) or not isinstance(fps, numbers.Real)):
            raise TypeError(f"fps must be a number or None, not {fps!r}")
        if fps is not None and not 0 < fps < math.inf:
            raise ValueError(f"fps must be positive and finite, not {fps}")
        if sampling not in _SAMPLINGS:
            raise ValueError(f"sampling must be one of {', '.join(map(repr, _SAMPLINGS))}, not {sampling!r}")
        if (stride is not None) + (fps is not None) + (sampling == "uniform") > 1:
            raise ValueError('stride, fps and sampling="uniform" each set the step; give only one of them')
        self.frames, self.stride = count, parse_count("stride", stride)
        self.sampling, self.key, self.span_key = sampling, key, span_key
        self.fps = None if fps is None else float(fps)
        _require_extra()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_DEFAULTS | state)

    def forward(self, *inputs: Any) -> Any:
        sample = inputs if len(inputs) > 1 else inputs[0]
        return with_clip(self, sample, None, lambda bound: int(torch.randint(bound, ())), as_result)

    def extra_repr(self) -> str:
        changed = [name for name, default in _DEFAULTS.items() if getattr(self, name) != default]
        return ", ".join([str(self.frames), *(f"{name}={getattr(self, name)!r}" for name in changed)])


def _require_extra() -> None:
    if not HAS_EXTRA:
        raise ImportError('DecodeVideo needs the extra "video". In the clone, run: pip install ".[video]"')


def with_clip(
    t: DecodeVideo,
    sample: Any,
    sample_index: int | None,
    draw_below: Callable[[int], int],
    finish: Callable[[Deferred, type], object],
) -> Any:
    """Returns the sample with its video file replaced by `finish(clip, tv_tensors.Video)`.

    The clip's frames are chosen, with `draw_below(n)` as the RNG, but not yet decoded.
    """
    _require_extra()
    from . import clips, index, times

    def choose(item: Any) -> object:
        name = name_of(item, sample_index)
        source = _source_of(item, name)
        with no_fork():
            known = index.index_of(source, name)
        largest = (t.frames, 3, *known.largest_size())
        if math.prod(largest) > machine.memory():
            raise RuntimeError(f"a clip of {largest} needs more memory than this process may use")
        span = slice(0, None)
        if t.span_key is not None:
            edges = _parse_span(item_of(sample, t.span_key, "span_key"), name)
            span = times.frames_in_span(known.times, known.clock_error, *edges)
            if span.start >= span.stop:
                extent = f"the frames' times go from 0 to {known.times[-1]:g} s"
                raise failure(name, f"its span {edges} holds no frame; {extent}", ValueError)
        chosen = [span.start + n for n in _sample_frames(t, known.times[span], known.clock_error, draw_below)]
        shape = (t.frames, 3, *known.size_at(chosen[0]))
        frames = functools.partial(clips.read_clip, source, name, known, chosen)
        with no_fork():
            return finish(deferred_clip(frames, name, shape, "PyAV"), tv_tensors.Video)

    return replace_file(sample, t.key, choose)


def index_ahead(t: DecodeVideo, samples: Sequence[Any], threads: int) -> None:
    """Indexes the samples' videos in parallel, so that the serial sampling of their clips hits the cache."""
    _require_extra()
    from . import index

    def build(item: object) -> None:
        if isinstance(item, str | os.PathLike | bytes):
            index.index_of(_source_of(item, None), None)

    def look_at(sample: object) -> None:
        with contextlib.suppress(Exception):  # it is raised again at this sample's turn
            replace_file(sample, t.key, build)

    map_on_threads(look_at, samples, threads)


def _source_of(item: Any, name: Name) -> str | bytes:
    """Returns the video's path if it has one, or else its contents."""
    if not is_file(item):
        raise TypeError(f"DecodeVideo takes one video file, not a {type(item).__name__}")
    if isinstance(item, str | os.PathLike):
        path = os.fsdecode(item)
        if re.match(r"[a-zA-Z][\w+.-]+:/", path) and not os.path.exists(path):
            raise failure(name, "it is a URL, and only files are read. Download it, and pass its bytes")
        return path
    # An open file is read again by its path where it has one, since a clip needs little of it.
    is_plain = isinstance(item, io.BufferedReader | io.FileIO) and isinstance(name, str)
    if is_plain and os.path.isfile(path := str(name)) and os.path.samefile(item.fileno(), path):
        return path
    return read(item)


def _parse_span(span: Any, name: Name) -> tuple[float, float]:
    """Returns a sample's span as `(start, end)`, and raises if it is not a finite, rising pair of numbers."""
    bounds = span.tolist() if isinstance(span, torch.Tensor | np.ndarray) else span
    is_pair = isinstance(bounds, list | tuple) and len(bounds) == 2
    if not (is_pair and all(hasattr(each, "__float__") and not np.ndim(each) for each in bounds)):
        raise failure(
            name, f"span_key must name a (start, end) in seconds, not {reprlib.repr(span)}", TypeError
        )
    start, end = map(float, bounds)
    if not -math.inf < start < end < math.inf:
        raise failure(
            name, f"its span ({start}, {end}) is not finite, or does not end after it starts", ValueError
        )
    return start, end


def _sample_frames(
    t: DecodeVideo, times: np.ndarray, clock_error: float, draw_below: Callable[[int], int]
) -> list[int]:
    """Returns the indices into `times` of the clip's frames. Random sampling calls `draw_below` once."""
    from .times import frames_shown_at

    count = len(times)
    if t.sampling == "uniform":
        return torch.linspace(0, count - 1, t.frames, device="cpu").long().tolist()

    def start(choices: int) -> int:
        return draw_below(max(choices, 1)) if t.sampling == "random" else max(choices - 1, 0) // 2

    if t.fps is None:
        stride = t.stride or 1
        first = start(count - (t.frames - 1) * stride)
        return [min(first + step * stride, count - 1) for step in range(t.frames)]
    offsets = np.arange(t.frames) / t.fps
    (last_start,) = frames_shown_at(times, clock_error, times[-1:] - offsets[-1]).tolist()
    return frames_shown_at(times, clock_error, times[start(last_start + 1)] + offsets).tolist()
