"""The `dalivision` command."""

import argparse
import io
import logging
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import PIL.Image
import torch
from torchvision.transforms.v2.functional import to_pil_image

from .._base import availability, cuda
from .._io.decode import Decode
from .._io.encoded import FILE_ERRORS, read
from .._io.items import image_suffixes
from . import check

_MAX_PICTURES = 32
_ROW = "{:<12} {:<7} {:>9} {:>10} {:>9} {:>9}  {}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="dalivision", description="torchvision's Compose on NVIDIA DALI.")
    parser.add_argument("--version", action="version", version=version("dalivision"))
    summary = "compare results and speed with torchvision's, on each device of this machine"
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "check", help=summary, description=summary
    )
    command.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="IMAGE_OR_FOLDER",
        help=f"pictures to use, up to {_MAX_PICTURES} of them (default: a generated one)",
    )
    paths = parser.parse_args(argv).paths
    try:
        found = _find_pictures(paths) if paths else [_generated_file()]
        pictures = [to_pil_image(Decode()(file)) for file in found]
        files = [read(file) for file in found]
    except FILE_ERRORS as error:
        command.exit(2, f"dalivision check: {error}\n")
    if availability.UNAVAILABLE_REASON is not None:
        command.exit(
            1,
            f"dalivision check: {availability.UNAVAILABLE_REASON}, so nothing would run natively\n",
        )
    return _report(pictures, files)


def _find_pictures(paths: Sequence[Path]) -> list[Path]:
    found = []
    for path in paths:
        inside = sorted(
            p for p in path.rglob("[!.]*") if p.suffix.lower() in image_suffixes() and p.is_file()
        )
        if path.is_dir() and not inside:
            raise FileNotFoundError(f"there are no pictures in {str(path)!r}")
        found += inside or [path]
    return (
        [found[index * len(found) // _MAX_PICTURES] for index in range(_MAX_PICTURES)]
        if len(found) > _MAX_PICTURES
        else found
    )


def _generated_file() -> bytes:
    file = io.BytesIO()
    check.generated_picture().save(file, "JPEG", quality=90)
    return file.getvalue()


class _Progress(logging.Handler):
    """One line on a terminal that is written over. Elsewhere it only tells of compiling, once."""

    def __init__(self) -> None:
        super().__init__()
        self.task, self.has_told = "", False

    def show(self, text: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        if not self.has_told:
            self.show("")
            print("Compiling kernels. This happens once, and takes under a minute.", file=sys.stderr)
            self.has_told = True
        self.show(f"{self.task}: {record.getMessage()}"[:79])


def _report(pictures: list[PIL.Image.Image], files: list[bytes]) -> int:
    devices = ["cpu", *(f"cuda:{index}" for index in range(cuda.device_count()))]
    versions = ", ".join(f"{name} {version(name)}" for name in ("dalivision", "torchvision"))
    print(
        f"{versions}; {len(pictures)} picture(s), {torch.get_num_threads()} thread(s), {', '.join(devices)}"
    )
    progress, log = _Progress(), logging.getLogger("dalivision")
    log.addHandler(progress)
    log.setLevel(logging.INFO)
    rows, failures = [], 0
    try:
        for device in devices:
            recipes = list(check.recipes(pictures, files, device))
            for number, recipe in enumerate(recipes, 1):
                progress.task = f"[{number}/{len(recipes)}] {recipe.name} on {device}"
                progress.show(progress.task)
                (largest, mean, share, passes), speed_up = check.run(recipe, device)
                figures = (f"{largest:.1f}", f"{mean:.4f}", f"{share:.2%}", f"{speed_up:.1f}x")
                rows.append(_ROW.format(recipe.name, device, *figures, "ok" if passes else "FAILED"))
                failures += not passes
    finally:
        log.removeHandler(progress)
        progress.show("")
        print(
            "\n"
            + _ROW.format("recipe", "device", "max error", "mean error", "within 1", "speed-up", "parity")
        )
        print("\n".join(rows))
    print("\nErrors are in uint8 levels, against torchvision under the same seed.")
    print(f"Parity FAILED for {failures} recipe(s)." if failures else "Parity holds.")
    return 1 if failures else 0
