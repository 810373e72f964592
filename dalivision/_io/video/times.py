"""When each frame is shown."""

from typing import cast

import av
import numpy as np
from av.video.stream import VideoStream

from .container import container_of

_LONGEST_STEP = 10  # seconds. The ffmpeg command takes a longer one for a jump of the clock, too.
_DEFAULT_RATE = 25  # FFmpeg's, for a stream that names none


def times_of(stream: VideoStream, table: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """Seconds from the first frame, for the frames whose packets are the rows `shown` of `table`.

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
    if np.isnan(times).any() or run_together or (layout.name == "mpeg" and not is_true.all()):
        is_true[:] = False
    durations = table["duration"][shown[:-1]]
    durations[durations <= 0] = 1 / tick / (stream.average_rate or stream.guessed_rate or _DEFAULT_RATE)
    return np.concatenate([[0], np.where(is_true, steps, durations).cumsum()]) * tick
