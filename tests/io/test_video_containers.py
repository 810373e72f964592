"""Which of a file's streams is the video, and which files count as truncated."""

import io

import av
import PIL.features
import PIL.Image
import pytest
import torch

from dalivision import DecodeVideo
from tests.support.videos import (
    clip_from,
    counting,
    numbered,
    numbers_shown,
    packets_in,
    plainly_decoded,
    with_streams,
    write,
)


@pytest.mark.skipif("avif" not in PIL.features.get_supported_modules(), reason="this Pillow writes no AVIF")
@pytest.mark.parametrize("has_alpha", [False, True])
def test_an_animated_avif_gives_its_animation(has_alpha):
    images = [PIL.Image.fromarray(numbered(number)) for number in range(6)]
    for image in images * has_alpha:
        image.putalpha(100)
    images[0].save(file := io.BytesIO(), "AVIF", save_all=True, append_images=images[1:], duration=40)
    assert numbers_shown(DecodeVideo(6)(file)) == list(range(6))
    assert numbers_shown(clip_from(file, 3, 2)) == [3, 4]


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts", "nut"])
def test_the_video_is_the_first_stream_that_is_not_a_still(container):
    still, other = write([numbered(99, 128, 128)]), write(map(numbered, range(50, 99)))
    for parts in ([still, counting()], [still, still, counting(), other], [counting(), other, still]):
        data = with_streams(parts, container)
        assert torch.equal(DecodeVideo(40, sampling="uniform")(data), plainly_decoded(counting()))
        assert numbers_shown(clip_from(data, 21, 2)) == [21, 22]
    assert numbers_shown(DecodeVideo(2)(with_streams([still, counting(1)], container))) == [99, 99]


def avi():
    return counting(codec="mpeg4", container="avi")


def mkv(**options):
    return counting(container="matroska", **options)


def fragmented(flags="frag_keyframe+empty_moov"):
    return write(map(numbered, range(40)), muxing={"movflags": flags})


def box(kind, length):
    return length.to_bytes(4, "big") + kind + bytes(length - 8)


def increased(data, mark, offset, amount, order="big"):
    """Adds to the 32-bit number at `offset` from the first `mark`."""
    at = data.index(mark) + offset
    return data[:at] + (int.from_bytes(data[at : at + 4], order) + amount).to_bytes(4, order) + data[at + 4 :]


def before_last(data, mark):
    return data[: data.rindex(mark)]


@pytest.fixture(scope="module")
def faststart(tmp_path_factory):
    """An MP4 whose index comes before its frames."""
    path = tmp_path_factory.mktemp("video") / "faststart.mp4"
    with (
        av.open(io.BytesIO(counting())) as source,
        av.open(path, "w", options={"movflags": "faststart"}) as output,
    ):
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in list(source.demux())[:-1]:
            packet.stream = stream
            output.mux(packet)
    return path.read_bytes()


SEGMENT, CLUSTER, CUES = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75", b"\x1c\x53\xbb\x6b"
WHOLE = {
    "a RIFF size that counts its header": lambda _: increased(avi(), b"RIFF", 4, 8, "little"),
    "that and a wrong frame count": lambda _: increased(
        increased(avi(), b"RIFF", 4, 8, "little"), b"strh", 40, 1, "little"
    ),
    "an AVI cut in its index": lambda _: avi()[:-100],
    "an AVI without its index": lambda _: before_last(avi(), b"idx1"),
    "a movi size that counts its header": lambda _: increased(
        before_last(avi(), b"idx1"), b"movi", -4, 8, "little"
    ),
    "a cut free box": lambda _: counting() + box(b"free", 100)[:50],
    "a cut skip box": lambda mp4: mp4 + box(b"skip", 100)[:8],
    "a cut box header": lambda mp4: mp4 + box(b"free", 100)[:6],
    "an MP4 cut in its tags": lambda _: counting()[:-5],
    "an mdat size that counts too much": lambda mp4: increased(mp4, b"mdat", -4, 8),
    "fragments with a cut index": lambda _: fragmented()[:-20],
    "an MKV cut in its cues": lambda _: mkv()[:-20],
    "that with longer audio": lambda _: mkv(audio=True)[:-20],
    "an MKV without its cues": lambda _: before_last(mkv(), CUES),
    "that at 30 fps": lambda _: before_last(mkv(rate=30), CUES),
    "that with audio": lambda _: before_last(mkv(audio=True), CUES),
    "a segment size that counts its header": lambda _: increased(mkv(), SEGMENT, 8, 12),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_file_that_is_shorter_than_it_claims_but_has_every_frame(name, faststart):
    data = WHOLE[name](faststart)
    assert numbers_shown(clip := DecodeVideo(40)(data)) == list(range(40))
    assert torch.equal(clip, plainly_decoded(data))
    assert numbers_shown(clip_from(data, 30, 3)) == [30, 31, 32]


def in_last_packet(data):
    last = packets_in(data)[-1]
    return data[: data.rindex(bytes(last)) + last.size - 2]


TRUNCATED = {
    "an AVI in its last frame": lambda _: in_last_packet(avi()),
    "an AVI between frames": lambda _: avi()[: packets_in(avi())[-1].pos - 8],
    "an AVI in its header": lambda _: avi()[:200],
    "an AVI in its second RIFF": lambda _: (
        increased(avi(), b"strh", 40, 9, "little") + b"RIFF\0\0\1\0AVIXLIST\0\xff\0\0movi00dc\0\1\0\0\0\0"
    ),
    "an MP4 in its last frame": in_last_packet,
    "an MP4 between frames": lambda mp4: mp4[: packets_in(mp4)[-1].pos],
    "an MP4 with a box of a camera's own": lambda mp4: mp4.replace(b"\0\0\0\x08free", b"\0\0\0\x08cmra")[
        :-900
    ],
    "an MP4 in its sample table": lambda _: before_last(counting(), b"stco")[:-20],
    "an MP4 in its second fragment's header": lambda _: fragmented("frag_keyframe").partition(b"mfhd")[0],
    "an MKV in its last frame": lambda _: in_last_packet(mkv()),
    "an MKV between clusters": lambda _: before_last(
        write(map(numbered, range(40)), container="matroska", muxing={"cluster_time_limit": "300"}), CLUSTER
    ),
}


@pytest.mark.parametrize("name", TRUNCATED)
def test_a_file_that_has_lost_frames_is_truncated(name, faststart):
    with pytest.raises(OSError, match="it is truncated"):
        DecodeVideo(1)(TRUNCATED[name](faststart))
