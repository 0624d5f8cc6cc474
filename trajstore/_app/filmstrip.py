"""One episode: a strip of each camera above its actions, state and reward, on one time axis."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from trajstore._app.canvas import BLUE, GREY, canvas
from trajstore._app.picture_frames import as_rgb, cameras, value_range, values_at
from trajstore._arrays import Array, Ints
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import flatten
from trajstore._display import truncate
from trajstore.episode import Episode
from trajstore.errors import ArgumentError
from trajstore.store import View

_WIDTH, _PLOT_WIDTH, _STRIP_HEIGHT, _PANEL_HEIGHT = 11, 10.4, 1.15, 0.95
_MAX_CAMERAS, _MAX_PANELS, _MAX_NAMED = 6, 5, 24
_MAX_STEPS = 50_000
_MAX_LINES = 10
_MAX_ELEMENTS = 400
_MAX_NAMES, _NAME_LENGTH, _NAMES_A_ROW = 64, 28, 5
_NAME_POINTS, _NAME_HEIGHT, _LETTER_WIDTH = 7, 0.115, 0.055
_BOOKKEEPING = {"timestamp", "index", "frame_index", "episode_index", "task_index", "discount"}
_BOOKKEEPING |= {"is_first", "is_last", "terminated", "truncated"}
_INSTRUCTIONS = ("task", "instruction", "language_instruction", "natural_language_instruction")


def draw(view: View, episode_id: int, file: Path, are_named: bool) -> None:
    """Unless the view's columns `are_named`, the most telling ones are chosen."""
    episode, seen = view[episode_id], cameras(view)
    curves = telling_columns(view, seen, are_named)
    strips = {
        name: _strip(view, episode, name)
        for name in seen[: _MAX_NAMED if are_named else _MAX_CAMERAS]
    }
    if not strips and not curves:
        raise ArgumentError("there is no column of numbers to draw")
    heights = [_PLOT_WIDTH * x.shape[0] / x.shape[1] for x in strips.values()]
    labels = {name: _labels(view, name) for name in curves}
    heights += [_panel_height(view.schema[name].shape, labels[name]) for name in curves]
    # A heat map's names stand to its left, and must not squeeze the frames.
    at_left = [label for some in labels.values() if len(some) > _MAX_LINES for label in some]
    width = _WIDTH + _LETTER_WIDTH * max(map(len, at_left), default=0)
    start, stop = episode.start - 0.5, episode.start + episode.length - 0.5
    steps = np.arange(
        episode.start, episode.start + episode.length, -(-episode.length // _MAX_STEPS)
    )
    height = sum(heights) + 0.27 * len(heights) + 0.7
    with canvas(file, _title(view, episode), width, height) as figure:
        panels = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[
            :, 0
        ]
        for axes, name in zip(panels, [*strips, *curves], strict=True):
            axes.set_title(truncate(name, 80))
            if name in strips:
                axes.imshow(strips[name], extent=(start, stop, 0, 1), aspect="auto")
                axes.set_axis_off()
            else:
                _plot(axes, steps, values_at(view, episode_id, name, steps), (start, stop))
                _name_elements(axes, labels[name])
        panels[-1].set(xlabel="step", xlim=(start, stop))
        panels[-1].locator_params("x", integer=True)


def _title(view: View, episode: Episode) -> str:
    store = Path(view._selection.source.storage.url).name
    title = f"{store}, episode {episode.id}: {episode.length:,} steps"
    title += ", incomplete" * (not episode.complete)
    for name, column in view.schema.items():
        if kind_of(column).is_text and name.rpartition("/")[2] in _INSTRUCTIONS:
            [text] = flatten(episode.read(episode.start, episode.start + 1, name))[name]
            return f"{title}. “{truncate(text, 70)}”" if text else title
    return title


def telling_columns(view: View, seen: list[str], are_named: bool) -> list[str]:
    """Those to draw as curves, beside the cameras that are `seen`."""
    sizes = {
        name: math.prod(column.shape)
        for name, column in view.schema.items()
        if kind_of(column).is_real and column._row_bytes and name not in seen
    }
    if are_named:
        return list(sizes)[:_MAX_NAMED]
    names = [
        x for x in sizes if x not in _BOOKKEEPING and x != "reward" and sizes[x] <= _MAX_ELEMENTS
    ]
    actions = sorted((x for x in names if x.startswith("action")), key=lambda x: -sizes[x])
    others = sorted(
        (x for x in names if x not in actions),
        key=lambda x: ("state" not in x, not x.startswith("obs")),
    )
    chosen = [*actions[: max(2, _MAX_PANELS - len(others))], *others][:_MAX_PANELS]
    return chosen + ["reward"] * ("reward" in sizes)


def _labels(view: View, name: str) -> list[str]:
    """The names of a column's elements, if it has any and they can all be shown."""
    names = view._selection.names.get(name, [])
    return [truncate(label, _NAME_LENGTH) for label in names] if len(names) <= _MAX_NAMES else []


def _panel_height(shape: tuple[int, ...], labels: list[str]) -> float:
    return max(_PANEL_HEIGHT * (1 if shape else 0.6), _NAME_HEIGHT * len(labels))


def _name_elements(axes: Any, labels: list[str]) -> None:
    if len(labels) > _MAX_LINES:
        axes.set_yticks(range(len(labels)), labels, fontsize=_NAME_POINTS)
    elif labels:
        axes.legend(
            axes.lines,
            [f" {label}" for label in labels],  # A legend skips what begins with an underscore.
            loc="lower right",
            bbox_to_anchor=(1, 1),
            ncols=_NAMES_A_ROW,
            fontsize=_NAME_POINTS,
            borderaxespad=0,
            handletextpad=0.2,
        )


def _strip(view: View, episode: Episode, name: str) -> Array:
    """Frames side by side, each from the middle of the steps that it lies above."""

    def frames(steps: Ints) -> Array:
        values = values_at(view, int(episode.id or 0), name, episode.start + steps)
        return as_rgb(values, *value_range(values))

    height, width = frames(np.zeros(1, np.int64)).shape[1:3]
    count = min(max(round(_PLOT_WIDTH / _STRIP_HEIGHT * height / width), 1), 16)
    count = episode.length if count / 2 < episode.length < 1.5 * count else count
    chosen = frames(((np.arange(count) + 0.5) * episode.length / count).astype(np.int64))
    gap = max(1, width // 80)
    return np.hstack(
        list(np.pad(chosen, [(0, 0), (0, 0), (gap, gap), (0, 0)], constant_values=255))
    )


def _plot(axes: Any, steps: Ints, values: Array, span: tuple[float, float]) -> None:
    series = values.reshape(len(steps), -1).astype(np.float64)
    series[~(np.abs(series) < 1e100)] = np.nan  # No axis reaches that far.
    if series.shape[1] > _MAX_LINES:
        low, high = np.fmin.reduce(series), np.fmax.reduce(series)
        scaled = np.where(high > low, (series - low) / np.where(high > low, high - low, 1), 0.5)
        extent = (*span, series.shape[1] - 0.5, -0.5)
        axes.imshow(
            scaled.T,
            "RdBu_r",
            extent=extent,
            aspect="auto",
            vmin=-0.1,
            vmax=1.1,
            interpolation="nearest",
        )
        axes.set_title(
            "each element from its least (blue) to its greatest (red)",
            loc="right",
            fontsize=7.5,
            color=GREY,
        )
    elif series.shape[1] > 1:
        axes.plot(steps, series, marker="." if len(steps) < 30 else None)
    elif values.dtype.kind == "f":
        axes.plot(steps, series, color=BLUE, marker="." if len(steps) < 30 else None)
    else:
        axes.plot(steps, series, ".", color=BLUE, markersize=2.5 if len(steps) > 200 else 5)
    axes.locator_params(
        "y", nbins=3, integer=values.dtype.kind != "f" or series.shape[1] > _MAX_LINES
    )
