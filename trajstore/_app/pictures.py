"""What `trajstore show` draws: a store's overview, and an episode's filmstrip or video.

Sizes are in inches unless they are named otherwise. Matplotlib and PyAV are imported on first use.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns.kinds import kind_of
from trajstore._columns.pyav import import_av
from trajstore._columns.schema import flatten
from trajstore._columns.values import damage_in
from trajstore._display import format_bytes, progress_bar, truncate
from trajstore._read.quality import is_camera
from trajstore._read.sizes import Size, sizes
from trajstore._read.source import allocate
from trajstore._read.stats import channel_axis
from trajstore.episode import Episode
from trajstore.errors import ArgumentError, needs_extra
from trajstore.store import Store, View

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov")

_BLUE, _PALE, _GREY = "#1f6fb4", "#c6d6e6", "#5f6770"

_STYLE: Any = {
    "text.parse_math": False,  # A `$` in a name is a dollar sign.
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.titlepad": 4,
    "axes.edgecolor": _GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "lines.linewidth": 1.1,
    "legend.frameon": False,
}

# The overview.
_MAX_REWARD_POINTS = 5000
_MAX_SIZE_BARS = 8

# The filmstrip.
_WIDTH, _PLOT_WIDTH, _STRIP_HEIGHT, _PANEL_HEIGHT = 11, 10.4, 1.15, 0.95
_MAX_CAMERAS, _MAX_PANELS = 6, 5
_MAX_NAMED_COLUMNS = 24  # Of cameras, and of panels, when the user names the columns.
_MAX_STEPS = 50_000
_MAX_LINES = 10  # A column with more elements becomes a heat map.
_MAX_ELEMENTS = 400  # A column with more is drawn only if the user names it.
_MAX_LABELS, _MAX_LABEL_LENGTH, _LABELS_PER_ROW = 64, 28, 5
_LABEL_POINTS, _LABEL_HEIGHT, _LETTER_WIDTH = 7, 0.115, 0.055
_BOOKKEEPING = {"timestamp", "index", "frame_index", "episode_index", "task_index", "discount"}
_BOOKKEEPING |= {"is_first", "is_last", "terminated", "truncated"}
_INSTRUCTIONS = ("task", "instruction", "language_instruction", "natural_language_instruction")

# The video.
_FRAMES_PER_READ = 32
_MIN_VIDEO_PIXELS = 240  # Lower frames are enlarged to at least this height.


def cameras(view: View) -> list[str]:
    return [name for name, column in sorted(view.schema.items()) if is_camera(column)]


def values_at(view: View, episode_id: int, name: str, steps: Ints) -> Array:
    """The values of one column at some `steps` of an episode."""
    selection, column = view._selection, view.schema[name]
    out = allocate({name: column}, (1, len(steps)))
    selection.source.gather(selection.state, np.array([episode_id]), [steps[None]], [out])
    with damage_in(name):
        return kind_of(column).to_numpy(out[name][0])


def _value_range(frames: Array) -> tuple[float, float]:
    """The values to show as black and as white: 0 and 255 for uint8, and else the extremes."""
    if frames.dtype == np.uint8:
        return 0, 255
    finite = frames[np.isfinite(frames)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
    return low, high if high > low else low + 1


def as_rgb(frames: Array, low: float, high: float) -> Array:
    """Frames as uint8 `[N, height, width, 3]`, with `low` as black and `high` as white.

    If each step holds a stack of frames, the last of the stack is taken.
    """
    axis = channel_axis(frames.shape[1:])
    frames = frames[..., None] if axis is None else np.moveaxis(frames, axis + 1, -1)
    frames = frames.reshape(len(frames), -1, *frames.shape[-3:])[:, -1]
    if frames.shape[-1] == 4 and axis == len(frames.shape) - 2:  # RGBA.
        channels = [0, 1, 2]
    elif frames.shape[-1] % 3:  # Grey frames, stacked along the channels.
        channels = [-1, -1, -1]
    else:
        channels = [-3, -2, -1]
    if frames.dtype != np.uint8:
        levels = (frames.astype(np.float32) - low) * (255 / (high - low))
        frames = np.nan_to_num(levels, posinf=0).clip(0, 255)
    return frames[..., channels].astype(np.uint8)


@contextmanager
def _figure(file: Path, title: str, width: float, height: float) -> Iterator[Any]:
    """A Matplotlib figure in the shared style, which is saved to `file` when the block ends."""
    with needs_extra("plot"):
        import matplotlib
        from matplotlib.figure import Figure
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The picture shows a box for it.
        figure = Figure((width, height), dpi=120, layout="constrained")
        figure.suptitle(truncate(title, 150), x=0.008, ha="left", fontsize=11, weight="bold")
        yield figure
        figure.savefig(file)


def draw_overview(store: Store, file: Path) -> None:
    """Draw the lengths and total rewards of a store's episodes, and the sizes of its columns."""
    if not len(store):
        raise ArgumentError(f"{store.path} has no episodes to draw")
    table, by_column = store.episodes(), sizes(store._selection)
    stored = format_bytes(sum(size.stored_bytes for size in by_column.values()))
    title = f"{Path(store.path).name}: {len(store):,} episodes, {store.num_steps:,} steps, {stored}"
    has_reward = "total_reward" in table
    with _figure(file, title, 11, 3.1) as figure:
        panels = figure.subplots(1, 2 + has_reward)
        _plot_lengths(panels[0], table.length.to_numpy())
        if has_reward:
            _plot_rewards(panels[1], table.total_reward)
        _plot_sizes(panels[-1], by_column)


def _plot_lengths(axes: Any, lengths: Any) -> None:
    # Each bin is a whole number of steps wide, or some would cover more lengths than others.
    width = -(-(np.ptp(lengths) + 1) // 25)
    edges = np.arange(lengths.min() - 0.5, lengths.max() + width, width)
    axes.hist(lengths, edges, color=_BLUE, rwidth=0.9)
    axes.set(title="Episode lengths", xlabel="steps", ylabel="episodes")
    axes.set_xlim(edges[0] - 2 * width, edges[-1] + 2 * width)
    axes.locator_params(integer=True, nbins=6)


def _plot_rewards(axes: Any, totals: Any) -> None:
    stride = math.ceil(len(totals) / _MAX_REWARD_POINTS)
    window = len(totals) // 20
    axes.plot(totals.iloc[::stride], "o", color=_PALE if window > 1 else _BLUE, markersize=3.5)
    if window > 1:
        means = totals.rolling(window, min_periods=1, center=True).mean().iloc[::stride]
        axes.plot(means, color=_BLUE, linewidth=1.6, label=f"mean of {window:,}")
        axes.legend()
    axes.set(title="Total reward", xlabel="episode")
    axes.locator_params("x", integer=True, nbins=5)


def _plot_sizes(axes: Any, by_column: dict[str, Size]) -> None:
    names = sorted(by_column, key=lambda name: -by_column[name].stored_bytes)[:_MAX_SIZE_BARS]
    shown, rows = [by_column[name] for name in names], np.arange(len(names))
    raw = [max(size.raw_bytes or 0, size.stored_bytes, 1) for size in shown]
    labels = []
    for size in shown:
        stored = format_bytes(size.stored_bytes)
        labels.append(f"{stored} of {format_bytes(size.raw_bytes)}" if size.raw_bytes else stored)
    axes.bar_label(axes.barh(rows, raw, color=_PALE), labels, padding=3, fontsize=8)
    axes.barh(rows, [size.stored_bytes for size in shown], color=_BLUE)
    axes.set_yticks(rows, [truncate(name, 32) for name in names])
    axes.set(title="Stored and raw size, log scale", xscale="log", xlabel="bytes")
    axes.set_xlim(10, max(max(raw), 100) ** 1.75)
    axes.set_xticks([10**power for power in range(3, len(str(max(raw))), 3)], minor=False)
    axes.xaxis.set_major_formatter(lambda size, _: format_bytes(size))
    axes.set(xlabel="", ylim=(len(names) - 0.4, -0.6))
    axes.minorticks_off()


def draw_filmstrip(view: View, episode_id: int, file: Path, are_named: bool) -> None:
    """Draw a strip of frames for each camera above plots of the other columns, on one time axis.

    If `are_named`, the user has chosen the view's columns. Otherwise a few useful ones are chosen.
    """
    episode = view[episode_id]
    curves = columns_to_plot(view, are_named)
    shown_cameras = cameras(view)[: _MAX_NAMED_COLUMNS if are_named else _MAX_CAMERAS]
    strips = {name: _frame_strip(view, episode, name) for name in shown_cameras}
    if not strips and not curves:
        raise ArgumentError("there is no column of numbers to draw")

    labels = {name: _element_labels(view, name) for name in curves}
    heights = [_PLOT_WIDTH * strip.shape[0] / strip.shape[1] for strip in strips.values()]
    heights += [_panel_height(view.schema[name].shape, labels[name]) for name in curves]
    height = sum(heights) + 0.27 * len(heights) + 0.7
    # A heat map's labels stand to its left, so the picture grows to make room for them.
    at_left = [label for some in labels.values() if len(some) > _MAX_LINES for label in some]
    width = _WIDTH + _LETTER_WIDTH * max(map(len, at_left), default=0)

    end = episode.start + episode.length
    steps = np.arange(episode.start, end, math.ceil(episode.length / _MAX_STEPS))
    span = episode.start - 0.5, end - 0.5
    with _figure(file, _episode_title(view, episode), width, height) as figure:
        grid = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)
        panels = grid[:, 0]
        for axes, name in zip(panels, [*strips, *curves], strict=True):
            axes.set_title(truncate(name, 80))
            if name in strips:
                axes.imshow(strips[name], extent=(*span, 0, 1), aspect="auto")
                axes.set_axis_off()
            else:
                _plot_column(axes, steps, values_at(view, episode_id, name, steps), span)
                _label_elements(axes, labels[name])
        panels[-1].set(xlabel="step", xlim=span)
        panels[-1].locator_params("x", integer=True)


def columns_to_plot(view: View, are_named: bool) -> list[str]:
    """The numeric columns to draw as curves: all if `are_named`, else actions, state and reward."""
    camera_names = cameras(view)
    elements = {
        name: math.prod(column.shape)
        for name, column in view.schema.items()
        if kind_of(column).is_real and column._row_bytes and name not in camera_names
    }
    if are_named:
        return list(elements)[:_MAX_NAMED_COLUMNS]
    names = [
        name
        for name, count in elements.items()
        if name not in _BOOKKEEPING and name != "reward" and count <= _MAX_ELEMENTS
    ]
    actions = [name for name in names if name.startswith("action")]
    actions.sort(key=lambda name: -elements[name])
    others = [name for name in names if name not in actions]
    others.sort(key=lambda name: ("state" not in name, not name.startswith("obs")))
    most_actions = max(2, _MAX_PANELS - len(others))
    chosen = [*actions[:most_actions], *others][:_MAX_PANELS]
    return [*chosen, "reward"] if "reward" in elements else chosen


def _episode_title(view: View, episode: Episode) -> str:
    store = Path(view._selection.source.storage.url).name
    title = f"{store}, episode {episode.id}: {episode.length:,} steps"
    if not episode.complete:
        title += ", incomplete"
    for name, column in view.schema.items():
        if kind_of(column).is_text and name.rpartition("/")[2] in _INSTRUCTIONS:
            [text] = flatten(episode.read(episode.start, episode.start + 1, name))[name]
            return f"{title}. “{truncate(text, 70)}”" if text else title
    return title


def _element_labels(view: View, name: str) -> list[str]:
    """The names of a column's elements, if it has any and they can all be shown."""
    names = view._selection.names.get(name, [])
    return (
        [truncate(label, _MAX_LABEL_LENGTH) for label in names] if len(names) <= _MAX_LABELS else []
    )


def _panel_height(shape: tuple[int, ...], labels: list[str]) -> float:
    return max(_PANEL_HEIGHT * (1 if shape else 0.6), _LABEL_HEIGHT * len(labels))


def _label_elements(axes: Any, labels: list[str]) -> None:
    if len(labels) > _MAX_LINES:
        axes.set_yticks(range(len(labels)), labels, fontsize=_LABEL_POINTS)
    elif labels:
        axes.legend(
            axes.lines,
            [f" {label}" for label in labels],  # The space keeps a label like `_y` visible.
            loc="lower right",
            bbox_to_anchor=(1, 1),
            ncols=_LABELS_PER_ROW,
            fontsize=_LABEL_POINTS,
            borderaxespad=0,
            handletextpad=0.2,
        )


def _frame_strip(view: View, episode: Episode, name: str) -> Array:
    """Frames side by side, each from the middle of the steps that it lies above."""

    def read_frames(steps: Ints) -> Array:
        values = values_at(view, int(episode.id or 0), name, episode.start + steps)
        return as_rgb(values, *_value_range(values))

    height, width = read_frames(np.zeros(1, np.int64)).shape[1:3]
    count = min(max(round(_PLOT_WIDTH / _STRIP_HEIGHT * height / width), 1), 16)
    if count / 2 < episode.length < 1.5 * count:  # A short episode shows every frame.
        count = episode.length
    middles = (np.arange(count) + 0.5) * episode.length / count
    frames = read_frames(middles.astype(np.int64))
    gap = max(1, width // 80)
    padded = np.pad(frames, [(0, 0), (0, 0), (gap, gap), (0, 0)], constant_values=255)
    return np.hstack(list(padded))


def _plot_column(axes: Any, steps: Ints, values: Array, span: tuple[float, float]) -> None:
    """Draw a line for each element, or a heat map if there are many. `span` is the x range."""
    series = values.reshape(len(steps), -1).astype(np.float64)
    series[~(np.abs(series) < 1e100)] = np.nan  # Larger values would overflow the axis.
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
            color=_GREY,
        )
    elif series.shape[1] > 1:
        axes.plot(steps, series, marker="." if len(steps) < 30 else None)
    elif values.dtype.kind == "f":
        axes.plot(steps, series, color=_BLUE, marker="." if len(steps) < 30 else None)
    else:
        axes.plot(steps, series, ".", color=_BLUE, markersize=2.5 if len(steps) > 200 else 5)
    has_whole_ticks = values.dtype.kind != "f" or series.shape[1] > _MAX_LINES
    axes.locator_params("y", nbins=3, integer=has_whole_ticks)


def write_video(view: View, episode_id: int, file: Path, fps: float | None) -> None:
    """Write an episode's cameras, side by side, as H.264."""
    av = import_av("plot")
    if not cameras(view):
        raise ArgumentError("there is no camera to make a video of: ask for a .png")
    episode = view[episode_id]
    rate = episode.attrs.get("fps", view.metadata.get("fps", 30)) if fps is None else fps
    if not isinstance(rate, int | float) or not 0.1 <= rate <= 1000:
        raise ArgumentError(f"fps must be from 0.1 to 1,000, not {rate!r}")
    steps = np.arange(episode.start, episode.start + episode.length)
    with (
        file.open("wb") as output,  # FFmpeg would take some names for URLs.
        av.open(output, "w") as container,
        progress_bar(file, len(steps), "frames") as bar,
    ):
        frames = _video_frames(view, episode_id, steps)
        first = next(frames)
        size: dict[str, Any] = {"height": first.shape[0], "width": first.shape[1]}
        stream = container.add_stream(
            "h264", Fraction(rate).limit_denominator(1001), pix_fmt="yuv420p", **size
        )
        for pixels in chain([first], frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            bar.update()
        container.mux(stream.encode())


def _video_frames(view: View, episode_id: int, steps: Array) -> Iterator[Array]:
    """An RGB frame for each step, with the cameras side by side at one height."""
    sample = steps[:: math.ceil(len(steps) / _FRAMES_PER_READ)]
    value_ranges = {
        name: _value_range(values_at(view, episode_id, name, sample)) for name in cameras(view)
    }
    for first in range(0, len(steps), _FRAMES_PER_READ):
        block = steps[first : first + _FRAMES_PER_READ]
        parts = [
            as_rgb(values_at(view, episode_id, name, block), low, high)
            for name, (low, high) in value_ranges.items()
        ]
        height = max(part.shape[1] for part in parts)
        height *= math.ceil(_MIN_VIDEO_PIXELS / height)
        yield from np.concatenate([_resize(part, height + height % 2) for part in parts], axis=2)


def _resize(frames: Array, height: int) -> Array:
    """Nearest-neighbour resize to `height`, and to an even width, as the codec needs."""
    width = 2 * max(1, round(frames.shape[2] * height / frames.shape[1] / 2))
    for axis, size in ((1, height), (2, width)):
        frames = frames.take(np.arange(size) * frames.shape[axis] // size, axis)
    return frames
