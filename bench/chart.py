"""Draws docs/speed.png from the table in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"


def main():
    page = (DOCS / "performance.md").read_text()
    page = page[page.index("## Workloads") : page.index("## Host time")]
    rows = re.findall(r"^\| ([\w-]+) \| [\d,]+ \| [\d,]+ \| ([\d.]+)x", page, re.MULTILINE)
    names, ratios = [name for name, _ in rows], [float(ratio) for _, ratio in rows]
    figure, axes = plt.subplots(figsize=(7.5, 5), layout="constrained")
    bars = axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color="#4c8c2b", height=0.65)
    axes.bar_label(bars, [f"{ratio}x" for ratio in ratios], padding=6)
    axes.set(xlabel="Times as fast as torchvision, at one CPU thread", xscale="log")
    axes.set_xlim(min(1, *ratios), max(ratios) * 1.5)
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
