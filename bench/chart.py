"""Draws docs/speed.png from the table in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

from .workloads import WORKLOADS

DOCS = Path(__file__).parents[1] / "docs"


def main():
    page = (DOCS / "performance.md").read_text()
    rows = re.findall(r"^\| ([\w-]+) \| [\d,]+ \| [\d,]+ \| ([\d.]+)x", page, re.MULTILINE)
    names, ratios = [name for name, _ in rows], [float(ratio) for _, ratio in rows]
    figure, axes = plt.subplots(figsize=(7.5, 4.4), layout="constrained")
    axes.barh(names, ratios, color="#4c8c2b", height=0.65)
    targets = [WORKLOADS[name].target for name in names]
    axes.scatter(targets, names, marker="|", s=220, color="black", label="target")
    for name, ratio, target in zip(names, ratios, targets, strict=True):
        axes.annotate(
            f"{ratio}x",
            (max(ratio, target) if target < ratio + 1 else ratio, name),
            (6, 0),
            textcoords="offset points",
            va="center",
        )
    axes.set(xlabel="Times as fast as torchvision, at one CPU thread", xlim=(0, max(ratios) * 1.12))
    axes.invert_yaxis()
    axes.legend(loc="upper right", markerscale=0.7)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
