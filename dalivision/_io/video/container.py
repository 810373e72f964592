"""Opens a video file with PyAV, which is let read nothing else."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

import av
import PIL.Image
from av.video.stream import VideoStream

from ..._base.versions import release_of
from ..encoded import Name, failure, is_too_large, too_large

Source = str | bytes  # a file's path, or its contents
# Playlists and lists of images are formats too, and would name other files.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,ivf,mxf,nut,rm,dv,swf,wtv,gif,apng,yuv4mpegpipe,"
    "h261,h263,h264,hevc,vvc,m4v,mpegvideo,vc1,obu,av1,dirac,dnxhd,mjpeg,mpjpeg"
)
_PLAYLISTS = (b"#EXTM3U", b"ffconcat", b"<MPD")
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"wide", b"skip")
_MATROSKA = b"\x1a\x45\xdf\xa3"
# An older PyAV refuses a file whose tags are not UTF-8. From 19 on, it takes them and has no such argument.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if release_of(av.__version__) < (19,) else {}
# PyAV 17.0 crashes if it has options for the codecs and finds a stream that the file's header did not list.
_CRASHES_ON_LATE_STREAMS = release_of(av.__version__) < (17, 1)


@contextlib.contextmanager
def opened(source: Source, name: Name, *, probes: bool) -> Iterator[VideoStream]:
    """The first video stream. Whatever goes wrong with it gets the file's name.

    With `probes`, FFmpeg first decodes a few frames to learn about the stream, as for a plain decoding.
    Without, the file opens sooner, but the decoder may not know how far frames are reordered.
    """
    with open(source, "rb") if isinstance(source, str) else io.BytesIO(source) as file:
        size = file.seek(0, os.SEEK_END)
        if not size or _claimed_size(file, size) > size:
            raise failure(name, "it is truncated" if size else "it is empty")
        file.seek(0)
        head = file.read(512)
        file.seek(0)
        lists_streams = head.startswith(_MATROSKA) or head[4:8] in _MP4_BOXES
        options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        if lists_streams and not probes:
            options["probesize"] = "32"
        for_codecs = _pixel_limit() | ({} if probes else {"skip_frame": "all"})
        if _CRASHES_ON_LATE_STREAMS and not lists_streams:
            for_codecs = {}
        try:
            container = av.open(
                _Nameless(file), "r", options=for_codecs, container_options=options, **_ANY_TAGS
            )
        except av.FFmpegError as error:
            raise failure(name, _why_refused(file, head, error)) from None
        with container:
            try:
                yield _prepared(container, name)
            except av.FFmpegError as error:
                raise failure(name, error.strerror) from None


def _prepared(container: av.container.InputContainer, name: Name) -> VideoStream:
    cover = av.stream.Disposition.attached_pic
    stream = next((each for each in container.streams.video if cover not in each.disposition), None)
    if stream is None or stream.codec_context is None:
        raise failure(name, "it holds no video" if stream is None else "PyAV has no decoder for its codec")
    if is_too_large(stream.codec_context.height, stream.codec_context.width):
        raise too_large(name)
    if stream.codec_context.name in ("h264", "hevc"):  # FFmpeg would make up wrong times for showing these
        container.flags &= ~cast(int, av.container.Flags.gen_pts.value)
    # The threads go to the clips of a batch. FFmpeg's own would not survive a fork, either.
    stream.codec_context.thread_count = 1
    stream.codec_context.options = _pixel_limit()
    return stream


def _pixel_limit() -> dict[str, str]:
    return {"max_pixels": str(min(2 * (PIL.Image.MAX_IMAGE_PIXELS or 2**30), 2**31 - 1))}


def _why_refused(file: BinaryIO, head: bytes, error: av.FFmpegError) -> str:
    if any(mark in head for mark in _PLAYLISTS):
        return "it is a playlist, and only the given file is read"
    with contextlib.suppress(Exception), PIL.Image.open(file) as image:
        return f"its format is {image.format}, which is read as an image and not as a video"
    if error.errno == errno.EINVAL:  # FFmpeg knows the format, and it is not on the list
        return f"its format is none of those that are read: {_FORMATS.replace(',', ', ')}"
    return "it is not a video file, or its header is damaged"


def container_of(stream: VideoStream) -> av.container.InputContainer:
    return cast(av.container.InputContainer, stream.container)


def is_mp4_or_matroska(stream: VideoStream) -> bool:
    return container_of(stream).format.name.startswith(("mov", "matroska"))


class _Nameless:
    """FFmpeg would guess the format from a file's name, and resolve other names against it."""

    def __init__(self, file: BinaryIO) -> None:
        self.read, self.tell, self._file = file.read, file.tell, file

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError):  # a damaged index leads anywhere
            return -1


def _claimed_size(file: BinaryIO, size: int) -> int:
    """How long the container says that it is. FFmpeg would take a cut file for a short video."""
    file.seek(0)
    head = file.read(512)
    if head.startswith(b"RIFF"):
        length = int.from_bytes(head[4:8], "little")
        return 0 if length == 2**32 - 1 else 8 + length
    if head.startswith(_MATROSKA):
        return _element_end(head, _element_end(head, 0))  # the header, and then the segment
    end = 0
    while end < size and head[4:8] in _MP4_BOXES:
        length = int.from_bytes(head[8:16] if head.startswith(b"\0\0\0\1") else head[:4], "big")
        if length < 8:  # it goes on to the file's end
            return 0
        end += length
        file.seek(min(end, size))
        head = file.read(16)
    return end


def _element_end(head: bytes, start: int) -> int:
    """For an element of Matroska with a name of four bytes. A live recording leaves its length open: 0."""
    width = 9 - int.from_bytes(head[start + 4 : start + 5], "big").bit_length()
    unknown = 2 ** (7 * width) - 1
    length = int.from_bytes(head[start + 4 : start + 4 + width], "big") & unknown
    return 0 if length == unknown or width > 8 else start + 4 + width + length
