"""Files of many codecs, containers and histories give the frames of a plain decoding from every start."""

import random

import av
import pytest

from tests.support.videos import (
    assert_every_start_is_exact,
    clip_from,
    damaged,
    flat,
    joined,
    numbered,
    packets_in,
    plain_frames,
    undefined_frames,
    without_parameter_sets,
    without_vui,
    write,
)

CONTAINERS = {
    "h264": ("mp4", "matroska", "mov", "avi", "mpegts", "mpeg", "flv", "asf", "h264", "nut"),
    "hevc": ("mp4", "matroska", "mpegts", "hevc"),
    "vp9": ("mp4", "webm", "avi", "ivf"),
    "libvpx": ("webm", "ivf", "ogg"),
    "av1": ("mp4", "matroska", "ivf"),
    "mpeg4": ("mp4", "matroska", "avi", "mpegts", "asf"),
    "mpeg2video": ("mpeg", "mpegts", "matroska", "mpeg2video"),
    "wmv2": ("asf", "avi"),
    "flv": ("flv",),
    "mjpeg": ("avi", "mov", "matroska"),
    "prores": ("mov",),
}
# Files of these formats can be joined end to end, and cut anywhere.
STREAMS = ("mpegts", "mpeg", "h264", "hevc", "mpeg2video")


def settings_of(codec, rng):
    group, b_frames, quantizer = rng.choice([1, 5, 8, 12, 250]), rng.choice([0, 1, 3]), rng.randint(10, 40)
    common = f"keyint={group}:bframes={b_frames}:b-adapt={rng.randint(0, 1)}:open-gop={rng.randint(0, 1)}"
    if codec == "h264":
        extra = rng.choice(
            ["ref=1", "ref=4", "b-pyramid=none", "intra-refresh=1", "slices=2", "interlaced=1"]
        )
        return {
            "options": {
                "x264-params": f"{common}:qp={quantizer}:cabac={rng.randint(0, 1)}:threads=1:{extra}"
            },
            "pix_fmt": rng.choice(["yuv420p", "yuv420p", "yuvj420p", "yuv444p"]),
        }
    if codec == "hevc":
        extra = rng.choice(["ref=1", "temporal-layers=2", "repeat-headers=1"])
        params = f"{common}:qp={quantizer}:{extra}:log-level=none:pools=none:frame-threads=1"
        return {"options": {"x265-params": params, "preset": "veryfast"}}
    return {
        "vp9": {"options": {"g": str(group), "cpu-used": "8"}, "color_range": rng.randint(1, 2)},
        "av1": {"options": {"g": str(group), "preset": "12"}},
        "mpeg4": {"options": {"g": str(group), "bf": str(b_frames), "mpeg_quant": str(rng.randint(0, 1))}},
        "mpeg2video": {"options": {"g": str(group), "bf": str(b_frames)}},
        "mjpeg": {"pix_fmt": "yuvj420p"},
        "prores": {"pix_fmt": "yuv422p10le"},
    }.get(codec, {"options": {"g": str(group)}})


def generated(seed):
    """A file, and how it was made."""
    rng = random.Random(seed)
    codec = rng.choice([*CONTAINERS, *["h264"] * 6, "hevc"])
    container, content = rng.choice(CONTAINERS[codec]), rng.choice([flat, numbered])
    histories = ["plain", "remuxed", "joined", "joined", "overwritten"]
    if codec != "av1":  # its muxers need the first packet
        histories += ["late start"]
    if container in STREAMS:
        histories += ["end to end", "end to end", "cut"]
    # In these, only decoding would show such damage, and the frames after it are counted by their packets.
    noises = [bytes, lambda count: b"\xff" * count]
    if codec not in ("vp9", "av1", "mjpeg", "prores") or container in ("avi", "ivf"):
        histories += ["a few bytes", "packets lost"]
        noises += [rng.randbytes]
    history = rng.choice(histories)
    # In MPEG-TS, headers are among the packets, where a join keeps them.
    carrier = "mpegts" if "mpegts" in CONTAINERS[codec] else CONTAINERS[codec][0]

    def part(first, container):
        size = rng.choice([(64, 96), (64, 96), (64, 96), (80, 64)])
        frames = [content(number, *size) for number in range(first, first + rng.randint(9, 26))]
        data = write(frames, codec, container, **settings_of(codec, rng))
        return without_vui(data) if (codec, container) == ("h264", "mpegts") and rng.random() < 0.4 else data

    if history == "end to end":
        data = part(0, container) + part(30, container)
    elif history == "joined":
        parts = [part(0, carrier), part(30, carrier)]
        has_headers = (0, len(packets_in(parts[0]))) if codec == "h264" and rng.random() < 0.5 else range(99)
        data = joined(parts, container, lambda n, x: x if n in has_headers else without_parameter_sets(x))
    elif history in ("late start", "packets lost"):
        first = 0 if history == "late start" else rng.randint(1, 12)
        lost = range(first, first + rng.randint(1, 8))
        data = joined([part(0, carrier)] * 2, container, lambda number, x: None if number in lost else x)
    else:
        data = joined([part(0, carrier)], container) if history == "remuxed" else part(0, container)
    noise, share = rng.choice(noises), rng.random()

    def with_noise(packet):
        start = 0 if history == "overwritten" else int(share * len(packet))
        count = len(packet) if history == "overwritten" else min(8, len(packet) - start)
        return packet[:start] + noise(count) + packet[start + count :]

    if history in ("overwritten", "a few bytes"):
        data = damaged(data, rng.randint(1, 8) * rng.choice([1, -1]), with_noise)
    elif history == "cut":
        data = data[: int(len(data) * (1 + share) / 2)]
    return data, (codec, container, history)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(3000 if metafunc.config.getoption("--long") else 50))


def test_every_start_gives_the_frames_of_a_plain_decoding(seed):
    data, description = generated(seed)
    print(*description)
    try:
        is_video = bool(plain_frames(data, 1))
    except av.FFmpegError:
        is_video = False
    if is_video:
        is_damaged = description[-1] not in ("plain", "remuxed", "joined", "end to end")
        assert_every_start_is_exact(data, undefined=undefined_frames(data) if is_damaged else ())
    else:
        with pytest.raises(OSError, match="cannot decode"):
            clip_from(data, 0, 1)
