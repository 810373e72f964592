"""When each frame is shown, and which frame a time in seconds means."""

from typing import cast

import av
import numpy as np
from av.video.stream import VideoStream

from .packets import container_of

_LONGEST_STEP = 10  # seconds. The ffmpeg command takes a longer one for a jump of the clock, too.
_DEFAULT_RATE = 25  # FFmpeg's, for a stream that names none
_MILLISECOND = 1e-3
_FLOAT32_ROUNDING = 2.0**-24  # relative


def times_of(stream: VideoStream, table: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """Returns each frame's time in seconds from the first. The frames' packets are `table[shown]`.

    Where the clock jumps, as between joined files, a frame lasts as long as the stream's rate says.
    So does every frame if times are missing or run together, since the others are then misplaced too.
    MPEG-PS puts times on blocks of bytes and not on frames, so there any jump is a sign of that.
    """
    tick = float(stream.time_base or 1)
    # Some files give times in the order of decoding. So they are sorted among the frames that were reordered.
    earliest_packet = np.minimum.accumulate(shown[::-1])[::-1]
    times = table["time"][shown]
    steps = np.diff(times[np.lexsort((times, earliest_packet))])
    layout = container_of(stream).format
    can_jump = bool(layout.flags & cast(int, av.format.Flags.ts_discont.value))
    is_true = (steps >= 0) & (steps * tick <= (_LONGEST_STEP if can_jump else np.inf))
    run_together = not (steps.all() if can_jump else steps.any())
    drifts = layout.name == "apng"  # its demuxer adds up rounded durations
    if np.isnan(times).any() or run_together or drifts or (layout.name == "mpeg" and not is_true.all()):
        is_true[:] = False
    durations = table["duration"][shown[:-1]]
    durations[durations <= 0] = 1 / tick / (stream.average_rate or stream.guessed_rate or _DEFAULT_RATE)
    # A duration is a whole number of ticks, and the rounding must not add up.
    for rate in filter(None, (stream.guessed_rate, stream.average_rate)):
        period = 1 / tick / rate
        durations[abs(durations - period) < 1] = period
    return np.concatenate([[0], np.where(is_true, steps, durations).cumsum()]) * tick


def clock_error_of(stream: VideoStream, times: np.ndarray) -> float:
    """Returns by how many seconds the container's clock may have rounded these frame times."""
    tick, steps = float(stream.time_base or 1), np.diff(times)
    if not steps.size or np.median(steps) < 1.25 * tick:  # the clock counts frames, as in AVI
        return 0.0
    # Rounding makes the steps uneven, except in a very short video. A file that was remuxed from
    # Matroska or FLV keeps their whole milliseconds under a finer clock.
    return max(tick, _MILLISECOND) if np.ptp(steps) > tick / 2 else min(tick, _MILLISECOND)


def frames_in_span(times: np.ndarray, clock_error: float, start: float, end: float) -> slice:
    """Returns the frames with `start <= time < end`, where an edge within rounding of a frame is on it.

    An edge may have been rounded to milliseconds or to float32. Its frame depends on its value alone, so
    adjacent spans share no frame and lose none.
    """
    edges = np.array([start, end])
    tolerance = max(clock_error + _MILLISECOND / 2, 0.99 * _MILLISECOND) + abs(edges) * _FLOAT32_ROUNDING
    return slice(*np.searchsorted(times, _snap_to_frames(edges, times, tolerance)).tolist())


def frames_shown_at(times: np.ndarray, clock_error: float, moments: np.ndarray) -> np.ndarray:
    """Returns the index of the frame that is on screen at each moment, or -1 before the first."""
    snapped = _snap_to_frames(moments, times, max(clock_error, _MILLISECOND))
    return np.searchsorted(times, snapped, side="right") - 1


def _snap_to_frames(moments: np.ndarray, times: np.ndarray, tolerance: float | np.ndarray) -> np.ndarray:
    """Moves each moment to a frame's time if it is within `tolerance`, and clearly nearest to that frame."""
    following = np.searchsorted(times, moments).clip(1, len(times) - 1)
    before, after = times[following - 1], times[following]
    nearest = np.where(moments - before < after - moments, before, after)
    if len(times) > 1:
        tolerance = np.minimum(tolerance, 0.4 * (after - before))
    return np.where(abs(moments - nearest) <= tolerance, nearest, moments)
