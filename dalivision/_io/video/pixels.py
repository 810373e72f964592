"""From a decoded frame to its upright RGB pixels, and to its checksum."""

from typing import NamedTuple, cast

import av
import av.filter
import numpy as np
import xxhash
from av.sidedata.sidedata import Type as SideDataType
from av.video.reformatter import VideoReformatter

_UNSPECIFIED = 2  # as a transfer function and as primaries


class Orientation(NamedTuple):
    """What makes a frame upright: first the transposition, and then the steps along its rows and columns."""

    transposes: bool = False
    row_step: int = 1
    column_step: int = 1


def orientation_of(frame: av.VideoFrame) -> Orientation:
    """Returns the orientation in the frame's display matrix, which maps (x, y) to (ax + cy, bx + dy)."""
    try:
        matrix = frame.side_data.get("DISPLAYMATRIX")
    except ValueError:
        matrix = _without_unknown_side_data(frame).side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transposes = abs(b) > abs(a)
    down, right = (b, c) if transposes else (d, a)
    return Orientation(transposes, -1 if down < 0 else 1, -1 if right < 0 else 1)


def _without_unknown_side_data(frame: av.VideoFrame) -> av.VideoFrame:
    """Strips the side data that PyAV has no name for, such as EXIF. Before 18.1, it hides all other kinds."""
    graph, newest = av.filter.Graph(), max(cast(int, kind.value) for kind in SideDataType)
    size = f"video_size={frame.width}x{frame.height}"
    source = graph.add("buffer", f"{size}:pix_fmt={frame.format.name}:time_base=1")
    deletions = [graph.add("sidedata", f"mode=delete:type={newest + step}") for step in range(1, 9)]
    graph.link_nodes(source, *deletions, graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()


def upright_pixels(
    frame: av.VideoFrame, size: tuple[int, int], orientation: Orientation, converter: VideoReformatter
) -> np.ndarray:
    """Returns the frame as upright RGB of shape (*size, 3). A frame of another size is scaled."""
    transposes, row_step, column_step = orientation
    height, width = size[::-1] if transposes else size
    pixels = _rgb(frame, height, width, converter)
    return (pixels.swapaxes(0, 1) if transposes else pixels)[::row_step, ::column_step]


def _rgb(frame: av.VideoFrame, height: int, width: int, converter: VideoReformatter) -> np.ndarray:
    # The conversion uses neither of these tags, but PyAV 17.0 refuses some of their values.
    frame.color_trc = frame.color_primaries = _UNSPECIFIED
    # A frame's own converter has threads, which hang in a forked process.
    return converter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()


def checksum_of(frame: av.VideoFrame, converter: VideoReformatter) -> int:
    """Returns a hash of all that decides the frame's RGB pixels. Planar frames are hashed unconverted."""
    layout = frame.format
    tags = layout.name, frame.width, frame.colorspace, frame.color_range, frame.interlaced_frame
    checksum = xxhash.xxh3_64(repr(tags).encode())
    if layout.is_planar:
        sample_bytes = (layout.components[0].bits + 7) // 8
        for plane in frame.planes:
            rows = np.frombuffer(cast(bytes, plane), np.uint8).reshape(plane.height, -1)
            checksum.update(np.ascontiguousarray(rows[:, : plane.width * sample_bytes]).data)
    else:
        checksum.update(_rgb(frame, frame.height, frame.width, converter).tobytes())
    return checksum.intdigest()
