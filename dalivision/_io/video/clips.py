"""Decodes chosen frames of a video, to the bits that decoding all of it would give."""

import itertools
from collections.abc import Iterator, Sequence

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from ..encoded import Name, failure
from .container import Source, container_of, opened
from .index import Index, all_frames, packets_of, version_of

Numbered = Iterator[tuple[int, av.VideoFrame]]


class _UnsureSeek(Exception):
    """The frames after a seek might not be those of a plain decoding."""


def read_clip(source: Source, name: Name, index: Index, chosen: Sequence[int]) -> torch.Tensor:
    """(T, C, H, W), with the channels interleaved as the decoder leaves them."""
    if isinstance(source, str) and version_of(source) != index.version:
        raise failure(name, "it has changed since it was opened")
    clip, wanted = np.empty((len(chosen), *index.size, 3), np.uint8), sorted(set(chosen))

    def fill(frames: Numbered) -> int:
        # A frame's own converter has threads, which hang in a forked process.
        converter, count = VideoReformatter(), 0
        transposes, row_step, column_step = index.orientation
        for number, frame in frames:
            pixels = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            upright = (pixels.swapaxes(0, 1) if transposes else pixels)[::row_step, ::column_step]
            if upright.shape != clip.shape[1:]:
                raise failure(name, f"frame {number} is not of the first frame's size")
            clip[np.equal(chosen, number)], count = upright, count + 1
        return count

    with opened(source, name) as stream:
        try:
            found = fill(_by_seeking(stream, index, wanted))
        except (_UnsureSeek, av.FFmpegError):
            found = 0
    if found != len(wanted):
        with opened(source, name) as stream:
            frames = zip(range(wanted[-1] + 1), all_frames(stream), strict=False)
            found = fill(pair for pair in frames if pair[0] in wanted)
    if found != len(wanted):
        raise failure(name, "it is damaged, and has fewer frames than its index lists")
    return torch.from_numpy(clip).permute(0, 3, 1, 2)


def _by_seeking(stream: VideoStream, index: Index, wanted: list[int]) -> Numbered:
    """Each frame comes from the last key frame that is shown before it, which may not be the last stored."""
    keys = np.searchsorted(index.keys["frame"], wanted, side="right") - 1
    if keys[0] < 0:
        raise _UnsureSeek
    if keys[0] > 0 and _learns_from_first_packet(stream):
        yield from _from_key(stream, index, 0, [])
    for key, pairs in itertools.groupby(zip(keys.tolist(), wanted, strict=True), lambda pair: pair[0]):
        yield from _from_key(stream, index, key, [number for _, number in pairs])


def _from_key(stream: VideoStream, index: Index, key: int, wanted: list[int]) -> Numbered:
    codec, first = stream.codec_context, int(index.packets[index.keys["frame"][key]])
    numbers = dict(zip(index.packets[wanted].tolist(), wanted, strict=True))  # of frames, by their packets'
    skips, packets = _can_skip(stream), _packets_from(stream, index, key)

    def decoded() -> Iterator[av.VideoFrame]:
        for number, packet in zip(range(first, max([first, *numbers]) + 1), packets, strict=False):
            packet.pts = number
            codec.skip_frame = "NONREF" if skips and number != first and number not in numbers else "DEFAULT"
            yield from codec.decode(packet)
        yield from codec.decode(None)

    has_started, due = False, iter(wanted)
    for frame in decoded():
        has_started |= frame.pts == first and frame.key_frame
        if has_started and frame.is_corrupt:
            raise _UnsureSeek
        if frame.pts in numbers:
            if not has_started or numbers[frame.pts] != next(due, None):
                raise _UnsureSeek
            yield numbers[frame.pts], frame


def _packets_from(stream: VideoStream, index: Index, key: int) -> Iterator[av.Packet]:
    """A seek may land on an earlier key frame, or on the next, so the packet is known by its place."""
    place = index.keys["place"][key]
    for time in index.keys["time"][max(key - 3, 0) : key + 1][::-1].tolist():
        container_of(stream).seek(time, stream=stream)
        packets = itertools.dropwhile(lambda packet: (packet.pos or 0) < place, packets_of(stream))
        if (first := next(packets, None)) is not None and first.pos == place:
            return itertools.chain([first], packets)
    raise _UnsureSeek


def _can_skip(stream: VideoStream) -> bool:
    """Whether no frame refers to those that FFmpeg calls unreferenced. In HEVC, a higher layer may."""
    codec, header = stream.codec_context.name, stream.codec_context.extradata or b""
    return codec == "h264" or (codec == "hevc" and len(header) > 22 and header[0] == header[21] >> 3 & 7 == 1)


def _learns_from_first_packet(stream: VideoStream) -> bool:
    """That packet names the encoder, whose known faults these decoders make up for."""
    codec = stream.codec_context
    return codec.name == "mpeg4" or (codec.name == "h264" and "4:4:4" in (codec.profile or ""))
