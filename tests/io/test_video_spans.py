"""Times in seconds, as `span_key` and `fps` use them, mean the same frames in every container."""

import io
import itertools
import math
from fractions import Fraction

import av
import numpy as np
import pytest
import torch

import dalivision
from dalivision import DecodeVideo
from dalivision._io.video import index, times
from tests.support.oracle import attempt
from tests.support.videos import clip_from, counting, flat, numbered, numbers_shown, remuxed, write

NTSC, FILM = Fraction(30000, 1001), Fraction(24000, 1001)


def late(packets):
    for packet in packets:
        packet.pts, packet.dts = (time + 5 * packets[0].duration for time in (packet.pts, packet.dts))
    return packets


def with_timescale(rate, ticks):
    return write(map(numbered, range(40)), rate=rate, muxing={"video_track_timescale": str(ticks)})


CLOCKS = {
    **{
        container: lambda rate, container=container: counting(container=container, rate=rate)
        for container in ("mp4", "matroska", "flv", "asf", "avi", "mpegts", "mpeg", "h264")
    },
    "600 ticks a second": lambda rate: with_timescale(rate, 600),
    "matroska with a late start": lambda rate: remuxed(counting(rate=rate), "matroska", late),
    "mp4 from matroska": lambda rate: remuxed(counting(container="matroska", rate=rate), "mp4"),
    "gif": lambda rate: counting(codec="gif", container="gif", pix_fmt="rgb8", rate=rate),
}
FILES = [
    *itertools.product(CLOCKS, (30, FILM)),
    *itertools.product(("mp4", "matroska", "600 ticks a second"), (25, NTSC, 2 * NTSC, 4 * NTSC)),
    *itertools.product(("mp4", "matroska"), [240]),
]
ENCODINGS = {
    "float64": float,
    "float32": np.float32,
    "nearest ms": lambda time: round(float(time), 3),
    "ms below": lambda time: math.floor(time * 1000) / 1000,
    "ms above": lambda time: math.ceil(time * 1000) / 1000,
}


def frames_in(data, start, end):
    known = index.index_of(data, None)
    return range(len(known.times))[times.frames_in_span(known.times, known.clock_error, start, end)]


@pytest.mark.parametrize(("clock", "rate"), FILES, ids=str)
def test_an_edge_on_a_frame_or_between_two(clock, rate):
    data, period = CLOCKS[clock](rate), 1 / Fraction(rate)
    for first, last in ((4, 10), (5, 6)):
        sample = data, (float(first * period), float(last * period))
        clip, _ = DecodeVideo(last - first, sampling="uniform", span_key=1)(sample)
        assert numbers_shown(clip) == list(range(first, last))
    for (name, encode), number in itertools.product(ENCODINGS.items(), range(40)):
        edges = (float(encode(each * period)) for each in (number, number + 1))
        assert list(frames_in(data, *edges)) == [number], name
    for number in range(39):
        assert list(frames_in(data, (number + 0.5) * period, (number + 1.5) * period)) == [number + 1]


@pytest.mark.parametrize(("clock", "rate"), FILES, ids=str)
def test_fps_at_the_videos_own_rate_takes_every_frame(clock, rate):
    for start in range(3):
        clip = clip_from(CLOCKS[clock](rate), start, 37, fps=float(rate))
        assert numbers_shown(clip) == list(range(start, start + 37))


def test_float32_edges_hours_into_a_video():
    moments = [0, *(36_000_000 + round(n * 100 / 3) for n in range(39))]
    data = write(map(numbered, range(40)), container="matroska", times=moments)
    edges = (36_000 + torch.arange(39, dtype=torch.float64) / 30).float().tolist()
    assert [list(frames_in(data, *span)) for span in itertools.pairwise(edges)] == [[n] for n in range(1, 39)]


@pytest.mark.parametrize(
    ("codec", "container", "pixels"), [("h264", "mpeg", "yuv420p"), ("apng", "apng", "rgb24")]
)
def test_rounded_durations_do_not_add_up(codec, container, pixels):
    rate = FILM if container == "mpeg" else 30
    data = write([flat(n, 16, 16) for n in range(600)], codec, container, rate=rate, pix_fmt=pixels)
    assert frames_in(data, float(590 / rate), float(595 / rate)) == range(590, 595)


def test_adjacent_spans_share_no_frame_and_lose_none():
    generator = np.random.default_rng(0)
    moments = np.cumsum([0, *generator.choice([1, 2, 17, 33, 34, 200], 39)])
    data = write(map(flat, range(40)), container="matroska", times=moments.tolist())
    for number, moment in enumerate(moments / 1000):
        assert frames_in(data, moment, 99)[0] == number
    for _ in range(50):
        edges = np.sort(generator.choice(moments, 30) + generator.uniform(-3, 3, 30)) / 1000
        spans = itertools.pairwise([-1, *edges, 99])
        assert [number for span in spans for number in frames_in(data, *span)] == list(range(40))


def test_a_span_of_a_video_with_one_frame():
    assert numbers_shown(DecodeVideo(2, fps=30, span_key=1)(counting(1), (0, 0.04))[0]) == [0, 0]


@pytest.mark.parametrize(
    "options", [{}, {"stride": 3}, {"fps": 7}, {"sampling": "uniform"}, {"sampling": "center"}]
)
def test_a_span_is_sampled_as_if_it_were_the_whole_video(options):
    whole, rate = (
        write(map(numbered, range(40))),
        float(av.open(io.BytesIO(counting())).streams[0].average_rate),
    )
    for first, last in ((0, 40), (3, 4), (12, 30), (29, 40)):
        part, span = write(map(numbered, range(first, last))), (first / rate, last / rate + (last == 40))
        for seed, given in enumerate((span, list(span), torch.tensor(span), np.array(span))):
            compose = dalivision.Compose([DecodeVideo(5, span_key="span", **options)])
            ours = attempt(compose.batch, [[{"span": given, "file": whole}]], seed)
            expected = attempt(DecodeVideo(5, **options), [part], seed)
            assert numbers_shown(ours.value["file"][0]) == numbers_shown(expected.value)
            assert ours.state == expected.state


@pytest.mark.parametrize(
    ("span", "error", "message"),
    [
        ((0.5, 0.2), ValueError, "does not end after"),
        ((0, float("inf")), ValueError, "not finite"),
        ((float("nan"), 1), ValueError, "not finite"),
        ((50, 60), ValueError, "holds no frame"),
        ((-2, 0), ValueError, "holds no frame"),
        ((0.001, 0.002), ValueError, "holds no frame"),
        ((np.zeros(2), 3), TypeError, "span_key"),
        (3, TypeError, "span_key"),
        (("0", "1"), TypeError, "span_key"),
    ],
)
def test_a_bad_span_names_its_file(span, error, message, tmp_path):
    (tmp_path / "long.mp4").write_bytes(counting())
    with pytest.raises(error, match=f"long.mp4.*{message}"):
        dalivision.Compose([DecodeVideo(2, span_key=1)]).batch([(tmp_path / "long.mp4", span)])
    with pytest.raises(IndexError, match="span_key=2"):
        DecodeVideo(2, span_key=2)(tmp_path / "long.mp4", span)
