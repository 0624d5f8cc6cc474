"""A whole store: its episodes' lengths and rewards, and the size of its columns."""

from pathlib import Path
from typing import Any

import numpy as np

from trajstore._app.canvas import BLUE, PALE, canvas
from trajstore._display import format_bytes, truncate
from trajstore._read.sizes import Size, sizes
from trajstore.errors import ArgumentError
from trajstore.store import Store

_MAX_POINTS = 5000
_MAX_COLUMNS = 8


def draw(store: Store, file: Path) -> None:
    if not len(store):
        raise ArgumentError(f"{store.path} has no episodes to draw")
    table, by_column = store.episodes(), sizes(store._selection)
    stored = format_bytes(sum(size.stored_bytes for size in by_column.values()))
    title = f"{Path(store.path).name}: {len(store):,} episodes, {store.num_steps:,} steps, {stored}"
    has_reward = "total_reward" in table
    with canvas(file, title, 11, 3.1) as figure:
        panels = figure.subplots(1, 2 + has_reward)
        _lengths(panels[0], table.length.to_numpy())
        if has_reward:
            _rewards(panels[1], table.total_reward)
        _sizes(panels[-1], by_column)


def _lengths(axes: Any, lengths: Any) -> None:
    width = -(-(np.ptp(lengths) + 1) // 25)  # Whole numbers of steps, or the bars would ripple.
    edges = np.arange(lengths.min() - 0.5, lengths.max() + width, width)
    axes.hist(lengths, edges, color=BLUE, rwidth=0.9)
    axes.set(title="Episode lengths", xlabel="steps", ylabel="episodes")
    axes.set_xlim(edges[0] - 2 * width, edges[-1] + 2 * width)
    axes.locator_params(integer=True, nbins=6)


def _rewards(axes: Any, totals: Any) -> None:
    stride, window = -(-len(totals) // _MAX_POINTS), len(totals) // 20
    axes.plot(totals.iloc[::stride], "o", color=PALE if window > 1 else BLUE, markersize=3.5)
    if window > 1:
        means = totals.rolling(window, min_periods=1, center=True).mean().iloc[::stride]
        axes.plot(means, color=BLUE, linewidth=1.6, label=f"mean of {window:,}")
        axes.legend()
    axes.set(title="Total reward", xlabel="episode")
    axes.locator_params("x", integer=True, nbins=5)


def _sizes(axes: Any, by_column: dict[str, Size]) -> None:
    names = sorted(by_column, key=lambda name: -by_column[name].stored_bytes)[:_MAX_COLUMNS]
    shown, rows = [by_column[name] for name in names], np.arange(len(names))
    raw = [max(size.raw_bytes or 0, size.stored_bytes, 1) for size in shown]
    labels = [
        format_bytes(x.stored_bytes) + f" of {format_bytes(x.raw_bytes)}" * bool(x.raw_bytes)
        for x in shown
    ]
    axes.bar_label(axes.barh(rows, raw, color=PALE), labels, padding=3, fontsize=8)
    axes.barh(rows, [size.stored_bytes for size in shown], color=BLUE)
    axes.set_yticks(rows, [truncate(name, 32) for name in names])
    axes.set(title="Stored and raw size, log scale", xscale="log", xlabel="bytes")
    axes.set_xlim(10, max(max(raw), 100) ** 1.75)
    axes.set_xticks([10**power for power in range(3, len(str(max(raw))), 3)], minor=False)
    axes.xaxis.set_major_formatter(lambda size, _: format_bytes(size))
    axes.set(xlabel="", ylim=(len(names) - 0.4, -0.6))
    axes.minorticks_off()
