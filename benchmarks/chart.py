"""The chart of the manual."""

import math
import sys
from pathlib import Path

from matplotlib.figure import Figure

SHOWN = ("Ant 256x32", "Atari 16x64", "Atari 256x5")
FLOORS = ("np.take", "bare decoding")


def draw(speeds: dict[str, dict[str, float]], file: Path) -> None:
    figure = Figure((10, 3.8), dpi=110, layout="constrained")
    names = [name for name in speeds[SHOWN[1]] if name not in FLOORS]
    for axes, title in zip(figure.subplots(1, len(SHOWN), sharey=True), SHOWN, strict=True):
        rates = [1 / speeds[title].get(name, math.inf) for name in names]
        colours = ["#1f6fb4" if "trajstore" in name else "#b3b9c0" for name in names]
        labels = [f"{rate:,.0f}" if rate >= 10 else f"{rate:.1f}" for rate in rates]
        labels = [label if rate else "" for label, rate in zip(labels, rates, strict=True)]
        axes.bar_label(axes.barh(names, rates, color=colours), labels, padding=3)
        axes.set(title=title, xlabel="batches a second", xticks=[], xlim=(0, 1.2 * max(rates)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(file)
    print(f"The chart is in {file}.", file=sys.stderr)
