"""Streams that are joined, damaged, cut or oddly stored, and the work that a clip from them takes."""

import collections.abc
import io
import tracemalloc

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch

from dalivision import DecodeVideo
from dalivision._io.encoded import stacked
from dalivision._io.video import clips, index, packets
from tests.support.videos import (
    REAL,
    assert_every_start_is_exact,
    clip_from,
    counting,
    damaged,
    flat,
    forbid_decoding_from_the_start,
    joined,
    numbered,
    numbers_shown,
    packets_in,
    plain_frames,
    plainly_decoded,
    remuxed,
    without_parameter_sets,
    without_vui,
    write,
)


def part(numbers, container="mpegts", size=(64, 96), codec="h264", **settings):
    return write([numbered(number, *size) for number in numbers], codec, container, **settings)


def x264(params):
    return {"x264-params": params}


def test_packets_that_share_a_position():
    data = write(map(flat, range(75)), "wmv2", "asf", options={"g": "12"})
    assert len({packet.pos for packet in packets_in(data) if packet.is_keyframe}) < 7
    assert_every_start_is_exact(data, [(1, 1)])


@pytest.mark.parametrize("container", ["matroska", "mpegts", "mp4"])
def test_an_unknown_reorder_depth(container, monkeypatch):
    data = joined([without_vui(part(range(30), options=x264("keyint=12:bframes=3:b-adapt=0")))], container)
    assert numbers_shown(plainly_decoded(data)) == list(range(30))
    forbid_decoding_from_the_start(monkeypatch)
    assert_every_start_is_exact(data, [(1, 1)])


def test_a_reorder_depth_that_grows_late():
    parts = [part(range(25), options=x264(f"keyint=12:bframes={count}:b-adapt=0")) for count in (0, 3)]
    assert_every_start_is_exact(joined(map(without_vui, parts), "matroska"), [(1, 1)])


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_headers_that_are_sent_once_in_mid_stream(container):
    parts = [part(range(16), options=x264(f"keyint=4:cabac=0:qp={quantizer}")) for quantizer in (20, 30)]
    data = joined(parts, container, lambda number, x: without_parameter_sets(x) if number % 16 else x)
    assert_every_start_is_exact(data, [(1, 1)])


def test_4_4_4_from_an_old_x264():
    data = counting(16, pix_fmt="yuv444p")
    at = data.index(b"x264 - core ") + 12
    assert_every_start_is_exact(data[:at] + b"150" + data[at + 3 :], [(1, 1)])


@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize("lost", [range(9, 10), range(5, 21)], ids=["one", "two groups"])
def test_lost_packets(codec, lost):
    whole = counting(codec=codec, container="mpegts")
    assert_every_start_is_exact(joined([whole], "mp4", lambda n, x: None if n in lost else x), [(1, 1)])


@pytest.mark.parametrize(
    ("codec", "container"), [("h264", "mpegts"), ("mpeg2video", "mpegts"), ("h264", "mpeg"), ("hevc", "hevc")]
)
def test_a_clock_that_restarts(codec, container):
    data = part(range(25), container, codec=codec) + part(range(25, 50), container, codec=codec)
    assert numbers_shown(DecodeVideo(50, fps=25)(data)) == list(range(50))


def test_a_clock_that_jumps_ahead_and_a_pause():
    times = [40 * number + 200 * (number >= 3) + 3_600_000 * (number >= 6) for number in range(9)]
    data = part(range(9), times=times)
    assert numbers_shown(DecodeVideo(14, fps=25)(data)) == [0, 1, *[2] * 6, *range(3, 9)]


@pytest.mark.parametrize("container", ["mpeg", "h264", "asf"])
@pytest.mark.parametrize(("content", "rate"), [(flat, 25), (numbered, 25), (numbered, 50)])
def test_missing_times(container, content, rate):
    data = write(map(content, range(40)), container=container, rate=rate)
    whole = plainly_decoded(data)
    assert torch.equal(DecodeVideo(40, fps=rate)(data), whole)
    assert torch.equal(clip_from(data, 7, 12, fps=rate / 2), whole[7:31:2])


@pytest.mark.parametrize(
    ("codec", "container"),
    [("h264", "mpegts"), ("h264", "mp4"), ("hevc", "matroska"), ("vp9", "webm"), ("mjpeg", "mov")],
)
def test_a_size_that_changes(codec, container):
    carrier = "mpegts" if codec in ("h264", "hevc") else container
    settings = {"codec": codec, "pix_fmt": "yuvj420p" if codec == "mjpeg" else "yuv420p"}
    parts = [part(range(8), carrier, **settings), part(range(8, 48), carrier, (48, 64), **settings)]
    data = joined(parts, container)
    assert torch.equal(DecodeVideo(4, sampling="center")(data), torch.stack(plain_frames(data)[22:26]))
    across = clip_from(data, 6, 4)
    assert across.shape == (4, 3, 64, 96)
    assert numbers_shown(across) == [6, 7, 8, 9]


@pytest.mark.parametrize(
    ("codec", "container"),
    [("h264", "avi"), ("mpeg4", "avi"), ("flv", "flv"), ("h264", "flv"), ("h264", "mp4"), ("vp9", "webm")],
)
@pytest.mark.parametrize("number", [1, 10, 43])
def test_one_bad_packet(codec, container, number):
    data = damaged(counting(48, codec=codec, container=container), number)
    whole = plainly_decoded(data)
    assert len(whole) < 48
    assert torch.equal(DecodeVideo(4, sampling="center")(data), whole[(len(whole) - 4) // 2 :][:4])
    assert torch.equal(DecodeVideo(len(whole), sampling="uniform")(data), whole)


def test_damage_that_only_decoding_shows_counts_frames_by_their_packets():
    sound = counting(codec="vp9", container="webm")
    data = damaged(sound, 15, lambda packet: packet[:10].ljust(len(packet), b"\xff"))
    assert len(plain_frames(data)) == 39
    for start in (3, 30):
        assert torch.equal(clip_from(data, start, 4), plainly_decoded(sound)[start : start + 4])
    assert torch.equal(clip_from(data, 13, 4), plainly_decoded(data)[13:17])
    with pytest.raises(OSError, match="it is damaged"):
        DecodeVideo(40)(data)


@pytest.mark.parametrize(
    "options",
    [{"container": "mpegts"}, {"container": "flv"}, {"container": "matroska", "muxing": {"live": "1"}}],
)
def test_a_cut_file_that_does_not_state_its_length_is_a_shorter_video(options):
    data = part(range(40), **options)
    half = data[: len(data) // 2]
    assert 5 < len(plain_frames(half)) < 30
    assert_every_start_is_exact(half, [(1, 1)])


@pytest.mark.parametrize("orientation", [1, 2, 5, 6])
def test_mjpeg_with_exif(orientation):
    exif, image = PIL.Image.Exif(), PIL.Image.fromarray(numbered(1))
    exif[0x0112], exif[0x010F] = orientation, "a camera"
    image.save(jpeg := io.BytesIO(), "JPEG", exif=exif, subsampling=0)
    data = joined(
        [part(range(2), "avi", codec="mjpeg", pix_fmt="yuvj444p")], "avi", lambda *_: jpeg.getvalue()
    )
    expected = np.array(PIL.ImageOps.exif_transpose(PIL.Image.open(jpeg)), int)
    assert np.abs(DecodeVideo(1)(data)[0].permute(1, 2, 0).numpy() - expected).max() <= 3


@pytest.mark.parametrize("tags", [{"color_trc": 9}, {"color_trc": 3}, {"color_primaries": 3}])
def test_a_rare_colour_tag_changes_nothing(tags):
    assert torch.equal(DecodeVideo(9)(counting(9, **tags)), plainly_decoded(counting(9)))


@pytest.mark.parametrize(
    ("codec", "container", "pixels"),
    [("h264", "h264", "yuv420p"), ("hevc", "hevc", "yuv420p"), ("mpeg4", "m4v", "yuv420p"),
     ("av1", "obu", "yuv420p"), ("gif", "gif", "rgb8"), ("apng", "apng", "rgb24"),
     ("rawvideo", "yuv4mpegpipe", "yuv420p"), ("ffv1", "nut", "yuv420p"), ("mpeg2video", "mxf", "yuv420p")],
)  # fmt: skip
def test_other_formats(codec, container, pixels):
    data = counting(14, codec=codec, container=container, pix_fmt=pixels)
    assert numbers_shown(DecodeVideo(14, fps=25)(data)) == list(range(14))
    assert_every_start_is_exact(data, [(1, 1)])


def test_a_format_that_is_not_read_is_named():
    PIL.Image.new("RGB", (8, 8)).save(webp := io.BytesIO(), "WEBP")
    for data, message in [
        (webp.getvalue(), "its format is WEBP"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\na.ts\n", "it is a playlist"),
        (part(range(2), "filmstrip", codec="rawvideo", pix_fmt="rgba"), "not a video file"),
        (part(range(2), "smjpeg", codec="mjpeg", pix_fmt="yuvj420p"), "none of those that are read: mov, "),
    ]:
        with pytest.raises(OSError, match=message):
            DecodeVideo(2)(data)


@pytest.fixture
def packets_read(monkeypatch):
    read = []
    monkeypatch.setattr(clips, "packets_of", lambda x: (read.append(1) or p for p in packets.packets_of(x)))
    return read


def test_the_work_grows_with_the_clips_length():
    class Chosen(collections.abc.Sequence):
        reads = 0

        def __len__(self):
            return 200

        def __getitem__(self, row):
            self.reads += 1
            return range(200)[row] // 5

    data, chosen = counting(), Chosen()
    frames = clips.read_clip(data, None, index.index_of(data, None), chosen, range(200))
    clip = stacked(frames, (200, 3, 64, 96))
    assert numbers_shown(clip) == [row // 5 for row in range(200)]
    assert chosen.reads < 5 * 200


@pytest.mark.parametrize("container", ["mpegts", "mpeg", "flv", "h264"])
def test_a_seek_in_a_stream_reads_only_its_group(container, packets_read, monkeypatch):
    data = joined([part(range(24), options=x264("keyint=8:scenecut=0:qp=5"))] * 25, container)
    data *= 1 + (container == "mpegts")  # the clock restarts
    forbid_decoding_from_the_start(monkeypatch)
    assert numbers_shown(clip_from(data, 121, 4, stride=149)) == [1, 6, 11, 16]
    assert len(packets_read) < (80 if container == "mpeg" else 32)


def test_frames_come_one_at_a_time():
    data = counting(size=(240, 320))
    known = index.index_of(data, None)
    tracemalloc.start()
    frames = clips.read_frames(data, None, known, [39, *range(40)], (240, 320))
    shown = [(n, *numbers_shown(torch.tensor(pixels).permute(2, 0, 1)[None])) for n, pixels in frames]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shown == [(number, number) for number in range(40)]
    assert peak < 3 * 240 * 320 * 3


ORDINARY = {
    **{path.name: path.read_bytes for path in sorted(REAL.glob("*.mp4"))},
    "a real one in matroska": lambda: remuxed((REAL / "bikes.mp4").read_bytes(), "matroska"),
    "from MPEG-TS": lambda: joined([counting(container="mpegts")], "mp4"),
    "cut without encoding": lambda: remuxed(counting(), "mp4", lambda packets: packets[:-5]),
    "no VUI": lambda: joined([without_vui(counting(container="mpegts"))], "matroska"),
    "interlaced": lambda: part(range(20), "mp4", options=x264("interlaced=1:cqm=jvt")),
    "no B-frames": lambda: part(range(40), "mp4", options={"profile": "baseline"}),
    "hevc": lambda: counting(codec="hevc", container="matroska"),
    "vp9": lambda: counting(codec="vp9", container="webm"),
    "av1": lambda: counting(codec="av1"),
    "mjpeg": lambda: counting(9, codec="mjpeg", container="mov", pix_fmt="yuvj420p"),
    "prores": lambda: counting(9, codec="prores", container="mov", pix_fmt="yuv422p10le"),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_file_is_indexed_without_decoding_it(name, monkeypatch):
    data = ORDINARY[name]()
    monkeypatch.setattr(index, "_from_decoding", None)
    index._kept.clear()
    forbid_decoding_from_the_start(monkeypatch)
    assert torch.equal(clip_from(data, 5, 2, stride=3), torch.stack(plain_frames(data, 9)[5::3]))
