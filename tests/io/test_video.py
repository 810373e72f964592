"""DecodeVideo gives the frames of a plain decoding."""

import functools
import io
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import tv_tensors
from torchvision.datasets import DatasetFolder
from torchvision.transforms import v2

import dalivision
from dalivision import DecodeVideo
from dalivision._backends import loading
from dalivision._io.video import clips, decode, index
from tests.support import scenarios
from tests.support.files import JPEG
from tests.support.oracle import (
    EACH_LOWERING,
    LOWERINGS,
    assert_batch_ends_as_the_loop,
    assert_parity,
    assert_same,
    attempt,
    seed_all,
)
from tests.support.videos import (
    REAL,
    add_silence,
    assert_every_start_is_exact,
    clip_from,
    counting,
    forbid_decoding_from_the_start,
    numbered,
    numbers_shown,
    plainly_decoded,
    remuxed,
    write,
)


def with_count(avi, count):
    """Both of an AVI header's counts of frames, overwritten."""
    data = bytearray(avi)
    for at in (data.index(b"avih") + 24, data.index(b"strh") + 40):
        data[at : at + 4] = count.to_bytes(4, "little")
    return bytes(data)


def shifted(packets, frames):
    step = packets[0].duration * frames
    for packet in packets:
        packet.pts, packet.dts = packet.pts + step, packet.dts + step
    return packets


def in_file_order(packets):
    for number, packet in enumerate(packets):
        packet.pts = packet.dts = number * packet.duration
    return packets


CONTAINERS = {
    "h264": ("mp4", "matroska", "mov", "avi"),
    "hevc": ("mp4", "matroska", "mov"),
    "vp9": ("mp4", "matroska", "webm", "avi"),
    "av1": ("mp4", "matroska", "webm"),
    "mpeg4": ("mp4", "matroska", "mov", "avi"),
}
SOUND = {
    **{
        f"{codec} in {container}": lambda c=codec, k=container: counting(codec=c, container=k)
        for codec, containers in CONTAINERS.items()
        for container in containers
    },
    "odd size": lambda: counting(size=(65, 99), codec="vp9", container="webm"),
    "4:4:4": lambda: counting(size=(65, 99), pix_fmt="yuv444p"),
    "10 bits": lambda: counting(codec="hevc", pix_fmt="yuv420p10le"),
    "audio": lambda: counting(audio=True),
    "audio in webm": lambda: counting(codec="vp9", container="webm", audio=True),
    "late start": lambda: remuxed(counting(), "mp4", lambda packets: shifted(packets, 77)),
    "late start in matroska": lambda: remuxed(counting(), "matroska", lambda packets: shifted(packets, 77)),
    "fragmented": lambda: write(map(numbered, range(40)), muxing={"movflags": "frag_keyframe+empty_moov"}),
    "live": lambda: write(map(numbered, range(40)), "vp9", "webm", muxing={"live": "1"}),
    "count too high": lambda: with_count(counting(codec="mpeg4", container="avi"), 90),
    "count too low": lambda: with_count(counting(codec="mpeg4", container="avi"), 11),
    "count missing": lambda: with_count(counting(codec="mpeg4", container="avi"), 0),
    "times lost": lambda: remuxed(counting(), "mp4", in_file_order),
}
ODD = {
    "transport stream": lambda: counting(container="mpegts"),
    "trimmed by an edit list": lambda: remuxed(counting(), "mp4", lambda packets: shifted(packets, -3)),
    "cut at no key frame": lambda: remuxed(counting(), "matroska", lambda packets: packets[3:]),
    "cut at an open group": lambda: remuxed(counting(codec="hevc"), "matroska", lambda packets: packets[5:]),
    "gradual refresh": lambda: write(map(numbered, range(40)), options={"intra-refresh": "1", "g": "8"}),
    "real": lambda: (REAL / "carphone_distorted.mp4").read_bytes(),
}


@pytest.mark.parametrize("name", SOUND | ODD)
def test_frames_are_exact_from_every_start(name, monkeypatch):
    data = (SOUND | ODD)[name]()
    whole = plainly_decoded(data)
    if name in SOUND:
        assert numbers_shown(whole) == list(range(40))
        forbid_decoding_from_the_start(monkeypatch)
    assert_every_start_is_exact(data)
    assert torch.equal(DecodeVideo(2, sampling="uniform")(data), whole[[0, -1]])


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi"])
def test_a_tag_that_is_not_utf_8_changes_nothing(container):
    def tag(stream):
        stream.container.metadata["title"] = stream.metadata["title"] = "Caf? Z?rich"

    plain = write(map(numbered, range(9)), container=container, prepare=tag)
    latin = plain.replace(b"Caf? Z?rich", "Café Zürich".encode("latin-1"))
    assert latin != plain
    assert torch.equal(clip_from(latin, 0, 9), plainly_decoded(plain))


def test_sampling():
    data = counting()
    for seed in range(5):
        seed_all(seed)
        start, state = int(torch.randint(40 - 13 + 1, ())), torch.get_rng_state()
        assert (
            numbers_shown(attempt(DecodeVideo(4, stride=4), [data], seed).value)
            == list(range(start, 40, 4))[:4]
        )
        assert torch.equal(torch.get_rng_state(), state)
    assert numbers_shown(DecodeVideo(3, sampling="center")(data)) == [18, 19, 20]
    assert numbers_shown(DecodeVideo(4, stride=17)(data)) == [0, 17, 34, 39]
    for count in (1, 7, 50):
        subsample = v2.UniformTemporalSubsample(count)
        assert torch.equal(DecodeVideo(count, sampling="uniform")(data), subsample(plainly_decoded(data)))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_fps_steps_by_time(container):
    times = [*range(0, 200, 20), *range(200, 1200, 100)]
    data = write(map(numbered, range(20)), container=container, times=times)
    assert numbers_shown(DecodeVideo(21)(data)) == [*range(20), 19]
    assert numbers_shown(DecodeVideo(30, fps=20)(data))[:11] == [0, 2, 5, 7, 10, 10, 11, 11, 12, 12, 13]
    rounded = write(
        map(numbered, range(40)), container=container, times=[round(n * 100 / 3) for n in range(40)]
    )
    for seed in range(9):
        by_time, by_count = (
            attempt(DecodeVideo(5, **x), [rounded], seed) for x in ({"fps": 7.5}, {"stride": 4})
        )
        assert numbers_shown(by_time.value) == numbers_shown(by_count.value)


@pytest.mark.parametrize(("color_range", "levels"), [(2, [16, 235]), (1, [0, 255])], ids=["full", "limited"])
def test_colour_range(color_range, levels):
    planes = np.full((48, 32), 128, np.uint8)
    planes[:16], planes[16:32] = 16, 235
    frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
    clip = DecodeVideo(1)(write([frame], options={"qp": "0"}, color_range=color_range))
    assert clip.unique().tolist() == levels


@pytest.mark.parametrize(
    ("matrix", "shape", "corner"),
    [([[0, 1], [-1, 0]], (64, 48), (0, -1)), ([[0, -1], [1, 0]], (64, 48), (-1, 0)),
     ([[-1, 0], [0, -1]], (48, 64), (-1, -1)), ([[-1, 0], [0, 1]], (48, 64), (0, -1))],
    ids=["clockwise", "anticlockwise", "upside down", "mirrored"],
)  # fmt: skip
def test_frames_are_turned_upright(matrix, shape, corner):
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[:16, :16] = 255
    data = write([pixels] * 2)
    at = data.index(b"tkhd") + 44  # the track's display matrix, which PyAV 17.0 cannot set
    rows = (np.pad(matrix, [(0, 0), (0, 1)]) << 16).astype(">i4").tobytes()
    data = data[:at] + rows + data[at + len(rows) :]
    (frame,) = assert_parity([DecodeVideo(1)], data)[:, 0]
    assert frame.shape == shape
    assert [(y, x) for y in (0, -1) for x in (0, -1) if frame[y, x] > 127] == [corner]


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_any_form_of_file_in_any_sample(lowering, tmp_path):
    (path := tmp_path / "клип: 1.m3u8").write_bytes(data := counting())
    recipe = [DecodeVideo(4, stride=3), v2.RandomCrop(40), v2.RandomHorizontalFlip()]
    compose = dalivision.Compose(recipe, num_threads=2, **LOWERINGS[lowering])
    with open(path, "rb") as file:
        for item in (
            path,
            str(path),
            data,
            io.BytesIO(data),
            file,
            torch.frombuffer(bytearray(data), dtype=torch.uint8),
        ):
            assert type(assert_parity(recipe, item, lowering=lowering, strict=True)) is tv_tensors.Video
            assert_batch_ends_as_the_loop(compose, [(item, 3)] * 5, 0)
    assert compose.batch([{"name": "k0", "mp4": data}] * 5)["mp4"].shape == (5, 4, 3, 40, 40)
    assert_parity([DecodeVideo(4, key=1), v2.UniformTemporalSubsample(2)], (JPEG, data), lowering=lowering)
    generator, state = torch.Generator().manual_seed(4), torch.get_rng_state()
    own = compose(data, generator=generator)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(own, attempt(compose, [data], 4).value)


def audio_only():
    with av.open(file := io.BytesIO(), "w", "mp4") as output:
        add_silence(output, "aac")
    return file.getvalue()


def cut_short(data):
    return data[: len(data) * 3 // 4]


BAD = {
    "empty": lambda: b"",
    "text": lambda: b"<html>Not Found</html>",
    "image": lambda: JPEG,
    "audio": audio_only,
    "truncated": lambda: cut_short(counting()),
    "truncated after its index": lambda: cut_short(SOUND["fragmented"]()),
    "truncated matroska": lambda: cut_short(counting(container="matroska")),
    "truncated avi": lambda: cut_short(counting(codec="mpeg4", container="avi")),
    "playlist": lambda: b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\ngood.mp4\n#EXT-X-ENDLIST\n",
    "concatenation": lambda: b"ffconcat version 1.0\nfile good.mp4\n",
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_or_skipped_and_leaks_nothing(name, tmp_path):
    (good := tmp_path / "good.mp4").write_bytes(counting())
    (bad := tmp_path / "bad.m3u8").write_bytes(BAD[name]())
    compose = dalivision.Compose([DecodeVideo(2)], num_threads=2)
    compose.batch([good] * 4)
    descriptors = len(os.listdir("/proc/self/fd"))
    for call in (DecodeVideo(2), compose, lambda item: compose.batch([good, item, good, good])):
        with pytest.raises(OSError, match=r"cannot decode .*bad\.m3u8"):
            call(bad)
    loader = dalivision.DataLoader([(good, 0), (bad, 1), (good, 2)], 3, transform=compose, on_error="skip")
    assert [labels.tolist() for _, labels in loader] == [[0, 2]]
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.parametrize("name", ["h264 in mp4", "hevc in matroska", "mpeg4 in avi"])
def test_damage_gives_a_clip_or_an_os_error(name):
    generator, outcomes = np.random.default_rng(0), set()
    for _ in range(150):
        data = bytearray(SOUND[name]())
        at = generator.integers(len(data)) if generator.random() < 0.5 else generator.integers(-900, 900)
        data[at] = generator.integers(256)
        error = attempt(DecodeVideo(3, stride=7), [data], 0).error
        assert error is None or isinstance(error, OSError | PIL.Image.DecompressionBombError), error
        outcomes.add(error is None)
    assert outcomes == {True, False}


def test_a_url_and_a_huge_frame_are_refused(monkeypatch):
    with pytest.raises(OSError, match="it is a URL"):
        DecodeVideo(2)("https://videos.invalid/clip.mp4")
    DecodeVideo(2)(counting())
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 64 * 96 - 1)
    for data in (counting(), counting(3)):
        with pytest.raises(PIL.Image.DecompressionBombError, match="MAX_IMAGE_PIXELS"):
            DecodeVideo(2)(data)


@pytest.mark.parametrize(
    "options",
    [{"frames": 0}, {"frames": 2.0}, {"frames": None}, {"stride": 0}, {"fps": 0}, {"fps": float("nan")},
     {"fps": "8"}, {"sampling": "first"}, {"stride": 2, "fps": 8}, {"fps": 8, "sampling": "uniform"},
     {"key": []}],
)  # fmt: skip
def test_nonsense_options_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        DecodeVideo(**{"frames": 4, **options})


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(decode, "HAS_EXTRA", False)
    with pytest.raises(ImportError, match=r"pip install .*\[video\]"):
        DecodeVideo(4)


def test_the_work_follows_the_clip_and_an_index_is_kept_until_its_file_changes(tmp_path, monkeypatch):
    packets, packets_of, counts = [], index.packets_of, []
    for module in (index, clips):
        monkeypatch.setattr(module, "packets_of", lambda x: (packets.append(1) or p for p in packets_of(x)))
    for count in (24, 240):
        (path := tmp_path / "video.mp4").write_bytes(counting(count))
        clip_from(path, 0, 1)
        packets.clear()
        assert numbers_shown(clip_from(path, count - 15, 2, stride=4)) == [count - 15, count - 11]
        counts.append(len(packets))
    assert counts[0] == counts[1] < 20


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@pytest.mark.parametrize(
    "recipe",
    [
        [],
        [v2.RandomResizedCrop(20), v2.UniformTemporalSubsample(7)],
        [v2.ToPureTensor(), v2.AugMix(all_ops=False)],  # which has weights for each frame
        [v2.RandomCrop(16), v2.JPEG(50)],
    ],
)
def test_a_clip_that_is_decoded_in_pieces_has_the_same_bits(recipe, lowering, monkeypatch):
    videos = [counting(), counting(size=(16, 16)), counting(12)]
    for first, samples in ((DecodeVideo(23), videos), (dalivision.Decode(key=0), [([JPEG] * 9, 1)])):
        compose = dalivision.Compose([first, *recipe], num_threads=2, **LOWERINGS[lowering])
        batch = functools.partial(compose.batch, samples, collate=False)
        whole = attempt(batch, [], 0)
        with monkeypatch.context() as patch:
            patch.setattr(loading, "BYTES_PER_THREAD", 50_000)
            patch.setattr(loading, "_BYTES_PER_PIECE", 100_000)
            pieces = attempt(batch, [], 0)
        assert (pieces.error, whole.error, pieces.state) == (None, None, whole.state)
        assert_same(pieces.value, whole.value)


def crop_a_long_clip():
    data = counting(8, size=(720, 1280))
    compose = dalivision.Compose([DecodeVideo(320, sampling="uniform"), v2.RandomCrop(112)], num_threads=1)
    dalivision.Compose([DecodeVideo(2), v2.RandomCrop(112)])(data)
    with scenarios.measured_memory() as memory:
        result = compose(data)
    assert memory.peak < result.nbytes + 80e6, memory  # the whole clip has 885 MB
    return memory.peak


def test_a_long_clip_needs_its_result_and_a_few_frames():
    scenarios.run_forked(crop_a_long_clip)


def in_workers_and_threads():
    compose, data = dalivision.Compose([DecodeVideo(4, sampling="center"), v2.Pad(1)]), counting()
    expected = compose(data)
    for method in ("fork", "spawn"):
        workers = {"num_workers": 1, "multiprocessing_context": method, "timeout": 120}
        (clip,) = torch.utils.data.DataLoader([data], None, collate_fn=compose, **workers)
        assert torch.equal(clip, expected)
    with ThreadPoolExecutor(4) as pool:
        assert all(
            torch.equal(x, expected) for x in pool.map(pickle.loads(pickle.dumps(compose)), [data] * 40)
        )


def test_fork_spawn_threads_and_pickle():
    scenarios.run_forked(in_workers_and_threads)


def test_explain_and_preview():
    compose = dalivision.Compose([DecodeVideo(4), v2.RandomResizedCrop(32)])
    plan = compose.explain(counting())
    assert [row.runs_in for row in plan.rows] == ["PyAV", "kernels"]
    assert "decode by PyAV > crop > resize" in plan.runs[0]
    assert compose.preview(counting(), n=1).width > 8 * 128


def test_a_folder_of_real_videos_trains_a_model(tmp_path):
    for name in ("bikes", "carphone_distorted", "carphone_pristine"):
        (tmp_path / name[:3]).mkdir(exist_ok=True)
        shutil.copy(REAL / f"{name}.mp4", tmp_path / name[:3])
    recipe = [
        DecodeVideo(4, stride=2),
        v2.RandomResizedCrop(32, (0.6, 1)),
        v2.ToDtype(torch.float32, scale=True),
    ]
    transform = dalivision.Compose([*recipe, v2.Normalize([0.4], [0.25])], strict=True, num_threads=2)
    videos = DatasetFolder(tmp_path, Path, (".mp4",))
    loader = dalivision.DataLoader(videos, 6, sampler=[0, 0, 0, 1, 2, 2] * 40, transform=transform)
    seed_all(0)
    nn, losses = torch.nn, []
    model = nn.Sequential(
        nn.Conv3d(3, 16, 3, 2),
        nn.BatchNorm3d(16),
        nn.ReLU(),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Linear(16, 2),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for batch, labels in loader:
        losses.append(nn.functional.cross_entropy(model(batch.transpose(1, 2)), labels))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert sum(losses[-10:]) < sum(losses[:10]) / 2
