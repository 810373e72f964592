"""The `dalivision` command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import torchvision

from .._backends.render import kernel_problem
from .._base import availability, cuda
from .._base.about import VERSION
from .._io.encoded import FILE_ERRORS, printable
from . import check, inputs
from .progress import show

_ROW = "{:<12} {:<7} {:<8} {:>9} {:>10} {:>9} {:>9}  {}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if availability.UNAVAILABLE_REASON is not None:
        parser.exit(1, f"dalivision: {availability.UNAVAILABLE_REASON}, so nothing would run natively\n")
    try:
        if arguments.command == "compile":
            from . import compile

            return compile.run(arguments.level, arguments.gpu)
        return _report(inputs.gather(arguments.paths))
    except (*FILE_ERRORS, ImportError) as error:
        parser.exit(2, f"dalivision {arguments.command}: {printable(str(error))}\n")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dalivision", description="torchvision's Compose on NVIDIA DALI.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "compare results and speed with torchvision's, on each device of this machine"
    commands.add_parser("check", help=summary, description=summary).add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="FILE_OR_FOLDER",
        help="pictures and videos to use (default: a generated picture)",
    )
    summary = "build every kernel now, so that no later call has to"
    compiling = commands.add_parser("compile", help=summary, description=summary)
    compiling.add_argument(
        "--level", help="the feature level to build for, such as x86-64-v3 (default: this processor's)"
    )
    compiling.add_argument(
        "--gpu",
        action="append",
        metavar="ARCHITECTURE",
        help="a GPU to build for, such as sm_90; it may be given again (default: this machine's GPUs)",
    )
    return parser


def _report(given: inputs.Inputs) -> int:
    """Runs every recipe on every device, prints the table, and returns the exit status."""
    devices = ["cpu", *(f"cuda:{index}" for index in range(cuda.device_count()))]
    counts = f"{len(given.pictures)} picture(s)" + f", {len(given.videos)} video(s)" * bool(given.videos)
    print(
        f"dalivision {VERSION}, torchvision {torchvision.__version__}; {counts}; {', '.join(devices)}",
        flush=True,
    )
    problems = [problem for device in devices[1:] if (problem := kernel_problem(torch.device(device)))]
    ways = [(device, "auto") for device in devices if not kernel_problem(torch.device(device))]
    ways += [(device, "builtin") for device in devices[1:]]
    rows, failures = [], 0
    try:
        for device, operators in ways:
            way = "kernels" if operators == "auto" else operators
            recipes = list(check.recipes(given, device))
            for number, recipe in enumerate(recipes, 1):
                show(f"[{number}/{len(recipes)}] {recipe.name} on {device} ")
                (largest, mean, share, passes), speed_up = check.run(recipe, device, operators)
                figures = (f"{largest:.1f}", f"{mean:.4f}", f"{share:.2%}", f"{speed_up:.1f}x")
                rows.append(_ROW.format(recipe.name, device, way, *figures, "ok" if passes else "FAILED"))
                failures += not passes
    finally:
        show("")
        heading = _ROW.format(
            "recipe", "device", "runs in", "max error", "mean error", "within 1", "speed-up", "parity"
        )
        print("", heading, *rows, sep="\n")
    print(
        "\nErrors are in uint8 levels, against torchvision under the same seed. Both sides have one thread."
    )
    print(*problems, f"Parity FAILED for {failures} recipe(s)." if failures else "Parity holds.", sep="\n")
    return 1 if failures or problems else 0
