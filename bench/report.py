"""Measures the manual's figures again, and rewrites its tables, its chart and the README's headlines.

A table stands between `<!-- bench.NAME ARGUMENTS -->` and `<!-- end -->`, and is that command's output.
"""

import argparse
import platform
import re
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import matplotlib.pyplot as plt

from .timing import machine

ROOT = Path(__file__).parents[1]
README, PERFORMANCE = ROOT / "README.md", ROOT / "docs" / "performance.md"
PAGES = (PERFORMANCE, ROOT / "docs" / "migration.md")
PACKAGES = [
    "torch",
    "torchvision",
    "nvidia-dali-cuda120",
    "numba",
    "pillow",
    "av",
    "timm",
    "torchcodec",
    "albumentations",
]
# For each row of the README: its text, its peer, and the table and the rows that it quotes.
HEADLINES = (
    ("An epoch of an unchanged `ImageFolder`; with `cache=`", "torch's loader", "jobs", "folder cached"),
    ("Epochs of other unchanged datasets: DINO, DETR, tiles and more", "the same", "jobs", "others"),
    ("An epoch where nothing can stay lazy (albumentations)", "the same", "jobs", "opaque"),
    ("Decoded batches: ImageNet; RandAugment; SimCLR", "torchvision", "table", "train randaugment simclr"),
    ("One image a call: 500x375; 32x32", "the same", "table", "call tiny"),
    ("Decoded batches through transforms that you wrote", "the same", "own", "others"),
    ("Clips from video files", "torchcodec and v2", "clips", "others"),
)


def block(label):
    """Returns the pattern of a block with this label. Its groups are the label and the contents."""
    return re.compile(rf"<!-- ({label}) -->\n(.*?)<!-- end -->", re.DOTALL)


def write_block(page, label, lines):
    contents = "".join(f"{line}\n" for line in lines)
    text = block(re.escape(label)).sub(
        lambda _: f"<!-- {label} -->\n{contents}<!-- end -->", page.read_text()
    )
    page.write_text(text)


def measure(page, command):
    """Runs a benchmark, and puts its table in the page. Returns False, leaving the page, if that fails."""
    start = time.monotonic()
    run = subprocess.run(
        [sys.executable, "-m", *command.split()], cwd=ROOT, stdout=subprocess.PIPE, text=True
    )
    table = [line for line in run.stdout.splitlines() if line.startswith("|")]
    print(f"\n{command} ({time.monotonic() - start:.0f} s)", *table, sep="\n", flush=True)
    if has_passed := run.returncode == 0 and len(table) > 2:
        write_block(page, command, table)
    return has_passed


def speedups(name):
    """Returns the speed-up of each row in a benchmark's table, as the performance page has it."""
    table = block(rf"bench\.{name}\b[^>]*").search(PERFORMANCE.read_text())[2]
    heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return {row[0]: float(row[heading.index("Speed-up")].removesuffix("x")) for row in rows}


def as_factor(ratio):
    """Formats a speed-up, with enough digits that a small loss does not read as 1.0x."""
    return f"{ratio:.1f}x" if ratio >= 1 or ratio == round(ratio, 1) else f"{ratio:.2f}x"


def headlines():
    """Yields the README's table. "others" is the whole range of the rows that no other headline quotes."""
    yield from ("| On a CPU | Against | Speed-up |", "|---|---|--:|")
    for text, peer, name, rows in HEADLINES:
        ratios = speedups(name)
        if rows == "others":
            quoted = {row for _, _, table, own in HEADLINES if table == name for row in own.split()}
            others = [ratio for row, ratio in ratios.items() if row not in quoted]
            figures = f"{as_factor(min(others))} to {as_factor(max(others))}"
        else:
            figures = "; ".join(as_factor(ratios[row]) for row in rows.split())
        yield f"| {text} | {peer} | {figures} |"


def describe_setup():
    """Returns the lines that name the hardware and the software."""
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in PACKAGES if name in installed]
    software = [f"Python {platform.python_version()}", *versions]
    return [f"Hardware: {machine()}.", f"Software: {', '.join(software[:5])},", f"{', '.join(software[5:])}."]


def draw_chart():
    ratios = speedups("jobs")
    figure, axes = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    bars = axes.barh(list(ratios), list(ratios.values()), color="#4c8c2b", height=0.65)
    axes.bar_label(bars, list(map(as_factor, ratios.values())), padding=6)
    axes.axvline(1, color="darkgrey", linewidth=0.8, zorder=0)
    axes.set(xlabel="An epoch with lazy=True: times as fast as torch's loader")
    axes.margins(x=0.08)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "speed.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the benchmarks to run, such as jobs (default: all)")
    names = parser.parse_args().names
    failed = [
        command
        for page in PAGES
        for command, _ in block(r"bench\.[^>]*").findall(page.read_text())
        if not names or command.split()[0].removeprefix("bench.") in names
        if not measure(page, command)
    ]
    if failed:
        sys.exit(f"These failed, so run them again by name: {'; '.join(failed)}")
    write_block(PERFORMANCE, "setup", describe_setup())
    write_block(README, "headlines", list(headlines()))
    draw_chart()


if __name__ == "__main__":
    main()
