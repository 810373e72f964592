"""From an H.264 file to a training clip, beside torchcodec, which needs FFmpeg's libraries."""

import functools
import itertools
import tempfile
import tracemalloc
from pathlib import Path

import torch
from torchcodec.decoders import VideoDecoder
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from tests.support import videos

from .table import verify
from .timing import machine, parse_names, print_row, race, restart_keeping_memory
from .workloads import CROP, NORM

FRAMES, STRIDE, CLIPS = 16, 4, 8
SHAPES = {"clip": (256, 454, 300), "clip-long": (256, 454, 3000), "clip-720p": (720, 1280, 300)}
ENCODING = {"g": "30", "sc_threshold": "0"}


def write(path, height, width, count):
    """Footage of a street, played over and over."""
    footage = videos.plainly_decoded((videos.REAL / "bikes.mp4").read_bytes())
    frames = v2.functional.resize(footage, [height, width]).permute(0, 2, 3, 1).contiguous().numpy()
    path.write_bytes(videos.write(itertools.islice(itertools.cycle(frames), count), options=ENCODING))
    return path


def by_torchcodec(path, seek_mode):
    decoder, span = VideoDecoder(path, seek_mode=seek_mode, num_ffmpeg_threads=1), (FRAMES - 1) * STRIDE + 1
    start = int(torch.randint(len(decoder) - span + 1, ()))
    return tv_tensors.Video(decoder[start : start + span : STRIDE])


def clips_of(transform, path):
    return torch.stack([transform(path) for _ in range(CLIPS)])


def main():
    args = parse_names(__doc__, SHAPES, rounds=7)
    restart_keeping_memory()
    torch.set_num_threads(1)
    ours = dalivision.Compose([dalivision.DecodeVideo(FRAMES, stride=STRIDE), *CROP, *NORM], strict=True)
    peers = [
        v2.Compose([functools.partial(by_torchcodec, seek_mode=mode), *CROP, *NORM])
        for mode in ("exact", "approximate")
    ]
    print(f"{machine()}. Milliseconds per clip at one thread. torchcodec's faster way of seeking counts.\n")
    print_row("Workload", "torchcodec and v2", "dalivision", "Speed-up", "Our memory, MB", is_heading=True)
    ours(videos.counting())  # so that the kernels are not counted as memory
    with tempfile.TemporaryDirectory() as folder:
        for name in args.names:
            path, calls = (
                write(Path(folder, f"{name}.mp4"), *SHAPES[name]),
                [functools.partial(clips_of, t) for t in (ours, *peers)],
            )
            tracemalloc.start()  # it sees the index and the decoded clip, and not FFmpeg's or torch's memory
            ours(path)
            memory = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            verify(name, calls[0], calls[1], path)
            own, *others = (
                each * 1e3 / CLIPS
                for each in race({c: functools.partial(c, path) for c in calls}, args.rounds).values()
            )
            print_row(
                name, f"{min(others):.1f}", f"{own:.1f}", f"{min(others) / own:.2f}x", f"{memory / 1e6:.1f}"
            )


if __name__ == "__main__":
    main()
