"""Opens a video file with PyAV, and keeps FFmpeg from reading any other file or URL."""

import collections
import contextlib
import errno
import io
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

import av
import PIL.Image
from av.container import InputContainer
from av.video.stream import VideoStream

from ..._base.versions import release_of
from ..encoded import Name, failure, is_too_large, too_large
from .packets import container_of, packets_of
from .truncation import FIRST_MP4_BOXES, MATROSKA, Ending, check_ending, has_every_packet

Source = str | bytes  # a file's path, or its contents
# Playlists and lists of images are formats too, and would name other files.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,ivf,mxf,nut,rm,dv,swf,wtv,gif,apng,yuv4mpegpipe,"
    "h261,h263,h264,hevc,vvc,m4v,mpegvideo,vc1,obu,av1,dirac,dnxhd,mjpeg,mpjpeg"
)
_PLAYLISTS = (b"#EXTM3U", b"ffconcat", b"<MPD")
# An older PyAV refuses a file whose tags are not UTF-8. From 19 on, it takes them and has no such argument.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if release_of(av.__version__) < (19,) else {}
# PyAV 17.0 crashes if it has options for the codecs and finds a stream that the file's header did not list.
_CRASHES_ON_LATE_STREAMS = release_of(av.__version__) < (17, 1)


@contextlib.contextmanager
def open_stream(
    source: Source, name: Name, stream_index: int | None = None, *, probes: bool
) -> Iterator[VideoStream]:
    """Opens a video stream for decoding. FFmpeg's errors become OSErrors that name the file.

    Without a `stream_index`, the file is new to us: it is checked for truncation, and a stream is chosen.
    With `probes`, FFmpeg first decodes a few frames to learn about the stream, as for a plain decoding.
    Without, the file opens sooner, but the decoder may not know how far frames are reordered.
    """
    with open(source, "rb") if isinstance(source, str) else io.BytesIO(source) as file:
        if stream_index is None:
            _refuse_truncated(file, name)
        try:
            with _open_container(file, name, probes) as container:
                if stream_index is not None or len(_video_streams(container, name)) == 1:
                    yield _configure(container, name, stream_index)
                    return
                stream_index = _first_moving_stream(container, name).index
            with _open_container(file, name, probes) as container:  # not every format can be rewound
                yield _configure(container, name, stream_index)
        except av.FFmpegError as error:
            raise failure(name, error.strerror) from None


def _refuse_truncated(file: BinaryIO, name: Name) -> None:
    """Raises if the file is empty, or has lost frames at its end."""
    if not file.seek(0, os.SEEK_END):
        raise failure(name, "it is empty")
    if (ending := check_ending(file)) is Ending.WHOLE:
        return
    if ending is Ending.DOUBTFUL:
        with contextlib.suppress(OSError, av.FFmpegError), _open_container(file, name, True) as container:
            if has_every_packet(max(_video_streams(container, name), key=lambda stream: stream.frames)):
                return
    raise failure(name, "it is truncated")


def _open_container(file: BinaryIO, name: Name, probes: bool) -> InputContainer:
    """Opens a video with PyAV, in allowed formats only. Unless `probes`, FFmpeg probes little of it."""
    file.seek(0)
    head = file.read(512)
    file.seek(0)
    lists_streams = head.startswith(MATROSKA) or head[4:8] in FIRST_MP4_BOXES
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    if lists_streams and not probes:
        options["probesize"] = "32"
    for_codecs = _pixel_limit() | ({} if probes else {"skip_frame": "all"})
    if _CRASHES_ON_LATE_STREAMS and not lists_streams:
        for_codecs = {}
    try:
        return av.open(_Nameless(file), "r", options=for_codecs, container_options=options, **_ANY_TAGS)
    except av.FFmpegError as error:
        raise failure(name, _why_refused(file, head, error)) from None


def _video_streams(container: InputContainer, name: Name) -> list[VideoStream]:
    """Returns the video streams other than cover art, and raises if there is none."""
    cover = av.stream.Disposition.attached_pic
    if streams := [each for each in container.streams.video if cover not in each.disposition]:
        return streams
    raise failure(name, "it holds no video")


def _first_moving_stream(container: InputContainer, name: Name) -> VideoStream:
    """Returns the first video stream with several frames, or else the first with any. It reads packets.

    A still may come before the video, as in an animated AVIF, and not every format counts its frames.
    """
    streams = _video_streams(container, name)
    counts: collections.Counter[int] = collections.Counter()
    for packet in packets_of(*streams):
        counts[packet.stream_index] += 1
        if counts[streams[0].index] > 1:
            break
    return max(streams, key=lambda stream: min(counts[stream.index], 2))


def _configure(container: InputContainer, name: Name, stream_index: int | None) -> VideoStream:
    """Returns the video stream with this index, or the first, with its decoder's options set."""
    stream = next((x for x in _video_streams(container, name) if stream_index in (None, x.index)), None)
    if stream is None:
        raise failure(name, "its list of streams is damaged")
    if stream.codec_context is None:
        raise failure(name, "PyAV has no decoder for its codec")
    if is_too_large(stream.codec_context.height, stream.codec_context.width):
        raise too_large(name)
    if stream.codec_context.name in ("h264", "hevc"):  # FFmpeg would make up wrong times for showing these
        container.flags &= ~cast(int, av.container.Flags.gen_pts.value)
    # The threads go to the clips of a batch. FFmpeg's own would not survive a fork, either.
    stream.codec_context.thread_count = 1
    stream.codec_context.options = _pixel_limit()
    return stream


def _pixel_limit() -> dict[str, str]:
    """Returns the decoder option that refuses decompression bombs, at the size at which PIL does."""
    return {"max_pixels": str(min(2 * (PIL.Image.MAX_IMAGE_PIXELS or 2**30), 2**31 - 1))}


def _why_refused(file: BinaryIO, head: bytes, error: av.FFmpegError) -> str:
    """Returns the reason to give the user for a file that FFmpeg could not open."""
    if any(mark in head for mark in _PLAYLISTS):
        return "it is a playlist, and only the given file is read"
    with contextlib.suppress(Exception), PIL.Image.open(file) as image:
        return f"its format is {image.format}, which is read as an image and not as a video"
    if error.errno == errno.EINVAL:  # FFmpeg knows the format, and it is not on the list
        return f"its format is none of those that are read: {_FORMATS.replace(',', ', ')}"
    return "it is not a video file, or its header is damaged"


def is_mp4_or_matroska(stream: VideoStream) -> bool:
    return container_of(stream).format.name.startswith(("mov", "matroska"))


class _Nameless:
    """Wraps a file to hide its name, from which FFmpeg would guess the format and resolve other paths."""

    def __init__(self, file: BinaryIO) -> None:
        self.read, self.tell, self._file = file.read, file.tell, file

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError):  # a damaged index leads anywhere
            return -1
