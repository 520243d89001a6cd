"""Draw the README's chart from the manual's first table: ``python -m benchmarks.chart``."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"


def main():
    table = (DOCS / "benchmarks.md").read_text().split("## Main jobs")[1].split("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    rows = [
        row for row in rows if len(row) == 8 and re.fullmatch(r"[\d.]+x", row[5]) and row[6] != "-"
    ]
    ratios = [float(row[5][:-1]) for row in rows]
    figure, ax = plt.subplots(figsize=(8.5, 0.36 * len(rows) + 0.8), layout="constrained")
    bars = ax.barh(
        [row[0] for row in rows],
        [r - 1 for r in ratios],
        left=1,
        color=["C0" if r >= 1 else "C3" for r in ratios],
    )
    for bar, row, ratio in zip(bars, rows, ratios):
        ax.text(
            max(ratio, 1) * 1.05, bar.get_center()[1], f"{row[5]} {row[3]}", va="center", fontsize=9
        )
    ax.axvline(1, color="0.3", linewidth=0.8)
    ax.set(
        xscale="log", xlim=(0.5, 300), xlabel="speed relative to the fastest peer, at equal loss"
    )
    ax.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5x", "1x", "2x", "5x", "10x", "20x"])
    ax.minorticks_off()
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "benchmarks.png", dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()
