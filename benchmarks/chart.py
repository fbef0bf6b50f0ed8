"""Draws the README's chart from the first table of docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| \[(.+?)\]\(#.*?\) \| (.+?) \| ([\d.]+)x \| ([\d.]+)x to ([\d.]+)x \|", re.M)


def main():
    rows = ROW.findall((DOCS / "performance.md").read_text(encoding="utf-8"))
    figure, ax = plt.subplots(figsize=(8.5, 0.42 * len(rows) + 1), layout="constrained")
    for work, peer, *speedups in reversed(rows):
        mean, minimum, maximum = map(float, speedups)
        name, color = f"{work}\nagainst {peer.replace('`', '')}", "C0" if mean >= 1 else "C3"
        ax.barh(name, mean - 1, left=1, height=0.6, color=color, alpha=0.6)
        ax.plot([minimum, maximum], [name, name], "|-", color="0.25", linewidth=1)
        ax.annotate(f"{mean:g}x", (maximum, name), (6, 0), textcoords="offset points", va="center")
    ax.axvline(1, color="black", linewidth=1)
    ax.set_xscale("log")
    ax.set_xticks([0.5, 1, 2, 5, 10, 20, 50, 100], labels=[0.5, 1, 2, 5, 10, 20, 50, 100])
    ax.set_xlabel("times as fast on 2 cores: geometric mean and range of the cases")
    ax.margins(x=0.08)
    ax.minorticks_off()
    ax.tick_params(axis="y", labelsize=8)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
