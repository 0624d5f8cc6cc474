"""What `trajstore show` draws: a store's overview, and an episode's filmstrip or video.

Sizes are in inches unless they are named otherwise. Matplotlib and PyAV are imported on first use.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from trajstore._arrays import Array, Bools, Floats, Ints
from trajstore._columns import sparse
from trajstore._columns.kinds import kind_of
from trajstore._columns.pyav import import_av
from trajstore._columns.schema import PRESENT, Schema, flatten, presence_columns
from trajstore._columns.signals import CLOCK_COLUMN, is_fresh
from trajstore._columns.values import damage_in
from trajstore._display import format_bytes, format_count, progress_bar, truncate
from trajstore._read.quality import is_camera
from trajstore._read.selection import read_steps
from trajstore._read.sizes import Size, sizes
from trajstore._read.stats import channel_axis
from trajstore._read.views import format_contents
from trajstore.episode import Episode
from trajstore.errors import ArgumentError, CorruptionError, needs_extra
from trajstore.store import Store, View

_Value = TypeVar("_Value")

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov")

_BLUE, _PALE, _GREY = "#1f6fb4", "#c6d6e6", "#5f6770"
_GAP_COLOURS = (238, 240, 243), (208, 213, 220)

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

# The grey levels of depth and masks.
_RANGE_FRAMES = 16
_DARKEST = 32  # The level of the nearest things, which sets them apart from black holes.
_MAX_MASK_LABEL = 31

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
_BOOKKEEPING |= {"time", "is_first", "is_last", "terminated", "truncated"}
_INSTRUCTIONS = ("task", "instruction", "language_instruction", "natural_language_instruction")

# The video.
_FRAMES_PER_READ = 32
_MIN_VIDEO_PIXELS = 240  # Lower frames are enlarged to at least this height.


def cameras(view: View) -> list[str]:
    return [name for name, column in sorted(view.schema.items()) if is_camera(column)]


def values_at(view: View, episode_id: int, name: str, steps: Ints) -> Array:
    """The values of one column at some `steps` of an episode."""
    column = view.schema[name]
    with damage_in(name):
        return kind_of(column).to_numpy(_read(view, episode_id, {name: column}, steps)[name])


def present_at(view: View, episode_id: int, name: str, steps: Ints) -> Bools:
    """Which of some `steps` of an episode have a value of a column."""
    found = _read(view, episode_id, presence_columns({name: view.schema[name]}), steps)
    return found.get(PRESENT + name, np.ones(len(steps), bool))


def _read(view: View, episode_id: int, schema: Schema, steps: Ints) -> dict[str, Array]:
    return read_steps(view._selection, schema, np.full(len(steps), episode_id), steps).columns


def sound_parts(
    read: Callable[[Ints], _Value], steps: Ints, least: int = 1
) -> Iterator[tuple[Ints, _Value | CorruptionError]]:
    """Runs of `steps`, each with what `read` gives for it, or else with the damage that it met.

    A run that meets damage is halved until it has no more than `least` steps.
    """
    try:
        found: _Value | CorruptionError = read(steps)
    except CorruptionError as error:
        found = error
    if isinstance(found, CorruptionError) and len(steps) > least:
        for half in np.array_split(steps, 2):
            yield from sound_parts(read, half, least)
    else:
        yield steps, found


def curve_points(
    view: View, episode_id: int, name: str, steps: Ints, most: int
) -> tuple[Array, Floats]:
    """The places `[N]` on the axis of `steps`, and the values `[N, elements]`, of a chart's points.

    A gap is NaN. A signal that is faster than consecutive `steps` gives its own samples, if those
    are no more than `most`. Its gaps are the pauses that are longer than its `max_age`.
    """
    values = values_at(view, episode_id, name, steps).reshape(len(steps), -1).astype(np.float64)
    present = present_at(view, episode_id, name, steps)
    values[~present] = np.nan
    column = view.schema[name]
    if not column.clock or steps[-1] - steps[0] != len(steps) - 1:
        return steps, values
    clock = view._selection.state.schema[CLOCK_COLUMN]
    read = _read(view, episode_id, {name: column._as_stored, CLOCK_COLUMN: clock}, steps)
    samples, step_times = sparse.pack(read[name]).samples, read[CLOCK_COLUMN]
    if samples is None or samples.times is None:
        return steps, values
    is_inside = (step_times[0] <= samples.times) & (samples.times <= step_times[-1])
    if not len(steps) < is_inside.sum() <= most:
        return steps, values
    # Times count from the first step, since float64 cannot hold an epoch's nanoseconds.
    times = samples.times[is_inside]
    places = np.interp(times - step_times[0], step_times - step_times[0], steps)
    numbers = kind_of(column).to_numpy(samples.values[is_inside]).reshape(len(places), -1)
    breaks = np.flatnonzero(~is_fresh(column, times[:-1], times[1:])) + 1
    points = np.insert(numbers.astype(np.float64), breaks, np.nan, axis=0)
    return np.insert(places, breaks, places[breaks - 1]), points


def value_range(view: View, episode_id: int, name: str) -> tuple[float, float]:
    """The values to show as darkest and as white in a whole episode, so that it does not flicker.

    They come from frames that are spread from its first step to its last, without damaged ones.
    """
    episode, column = view[episode_id], view.schema[name]
    is_grey = _is_grey(column.shape)
    if column.dtype == "uint8" and not is_grey:
        return 0, 255
    steps = episode.start + np.arange(episode.length)
    with suppress(CorruptionError):
        steps = steps[episode.present(name)]
    places = np.linspace(0, len(steps) - 1, min(len(steps), _RANGE_FRAMES)).astype(np.int64)
    ends = []
    for _, frames in sound_parts(partial(values_at, view, episode_id, name), steps[places]):
        for frame in () if isinstance(frames, CorruptionError) else frames:
            seen = frame[_is_seen(frame) if is_grey else np.isfinite(frame)].astype(np.float64)
            if seen.size:
                ends += np.quantile(seen, [0.005, 0.995], method="nearest").tolist()
    low, high = min(ends, default=0), max(ends, default=1)
    is_mask = kind_of(column).numpy_dtype.kind in "biu" and low >= 0 and high <= _MAX_MASK_LABEL
    if column.dtype == "uint8" and not is_mask:
        return 0, 255
    return (min(0, low), max(high, 1)) if is_mask or low == high else (low, high)


def _is_grey(shape: tuple[int, ...]) -> bool:
    axis = channel_axis(shape)
    return axis is None or shape[axis] == 1


def _is_seen(depth: Array) -> Bools:
    """Where a sensor saw something. Elsewhere it gives 0, 65535, NaN or infinity."""
    return np.asarray(np.isfinite(depth) & (depth != 0) & (depth.astype(np.float32) != 0xFFFF))


def as_rgb(frames: Array, low: float, high: float) -> Array:
    """Frames as uint8 `[N, height, width, 3]`, with `low` as darkest and `high` as white.

    Of depth and masks, only holes are black. Of a stack of frames, the last is taken.
    """
    axis, is_grey = channel_axis(frames.shape[1:]), _is_grey(frames.shape[1:])
    frames = frames[..., None] if axis is None else np.moveaxis(frames, axis + 1, -1)
    frames = frames.reshape(len(frames), -1, *frames.shape[-3:])[:, -1]
    if frames.shape[-1] == 4 and axis == len(frames.shape) - 2:  # RGBA.
        channels = [0, 1, 2]
    elif frames.shape[-1] % 3:  # Grey frames, stacked along the channels.
        channels = [-1, -1, -1]
    else:
        channels = [-3, -2, -1]
    if frames.dtype != np.uint8 or high != 255:
        shares = np.nan_to_num((frames.astype(np.float32) - low) / (high - low), posinf=0)
        if is_grey and low >= 0:
            frames = (_DARKEST + shares.clip(0, 1) * (255 - _DARKEST)) * _is_seen(frames)
        else:
            frames = shares.clip(0, 1) * 255
    return frames[..., channels].astype(np.uint8)


def gap_picture(height: int, width: int) -> Array:
    """What stands for an absent frame: pale diagonal stripes, which no camera is taken to show."""
    stripes = np.add.outer(np.arange(height), np.arange(width)) // max(1, width // 12) % 2
    return np.asarray(np.array(_GAP_COLOURS, np.uint8)[stripes])


def _rgb_at(
    view: View, episode_id: int, name: str, steps: Ints, limits: tuple[float, float]
) -> Array:
    """RGB frames, with a `gap_picture` at each gap. `limits` are those of `value_range`."""
    values, present = (read(view, episode_id, name, steps) for read in (values_at, present_at))
    frames = as_rgb(values, *limits)
    if not present.all():
        frames[~present] = gap_picture(*frames.shape[1:3])
    return frames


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
    title = f"{Path(store.path).name}: {format_contents(store._selection)}, {stored}"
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
            absent = episode.length - int(episode.present(name).sum())
            length = format_count(episode.length, "step")
            remark = f" (absent at {absent:,} of {length})" if absent else ""
            axes.set_title(truncate(name, 80) + remark)
            if name in strips:
                axes.imshow(strips[name], extent=(*span, 0, 1), aspect="auto")
                axes.set_axis_off()
            else:
                column = view.schema[name]
                most = _MAX_STEPS if math.prod(column.shape) <= _MAX_LINES else 0
                places, series = curve_points(view, episode_id, name, steps, most)
                _plot_column(axes, places, series, kind_of(column).numpy_dtype.kind == "f", span)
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
    title = f"{store}, episode {episode.id}: {format_count(episode.length, 'step')}"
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
    limits = value_range(view, int(episode.id or 0), name)

    def read_frames(steps: Ints) -> Array:
        return _rgb_at(view, int(episode.id or 0), name, episode.start + steps, limits)

    height, width = read_frames(np.zeros(1, np.int64)).shape[1:3]
    count = min(max(round(_PLOT_WIDTH / _STRIP_HEIGHT * height / width), 1), 16)
    if count / 2 < episode.length < 1.5 * count:  # A short episode shows every frame.
        count = episode.length
    middles = (np.arange(count) + 0.5) * episode.length / count
    frames = read_frames(middles.astype(np.int64))
    gap = max(1, width // 80)
    padded = np.pad(frames, [(0, 0), (0, 0), (gap, gap), (0, 0)], constant_values=255)
    return np.hstack(list(padded))


def _plot_column(
    axes: Any, steps: Array, series: Floats, is_float: bool, span: tuple[float, float]
) -> None:
    """Draw a line for each element, or a heat map if there are many. `span` is the x range."""
    series[~(np.abs(series) < 1e100)] = np.nan  # Larger values would overflow the axis.
    if series.shape[1] > _MAX_LINES:
        low, high = np.fmin.reduce(series), np.fmax.reduce(series)
        scaled = np.where(high > low, (series - low) / np.where(high > low, high - low, 1), 0.5)
        scaled[np.isnan(series)] = np.nan
        axes.set_facecolor(np.divide(_GAP_COLOURS[1], 255))  # White is a middling value.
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
        axes.plot(steps, series, marker=".", markevery=_needs_marker(series))
    elif is_float:
        axes.plot(steps, series, color=_BLUE, marker=".", markevery=_needs_marker(series))
    else:
        axes.plot(steps, series, ".", color=_BLUE, markersize=2.5 if len(steps) > 200 else 5)
    has_whole_ticks = not is_float or series.shape[1] > _MAX_LINES
    axes.locator_params("y", nbins=3, integer=has_whole_ticks)


def _needs_marker(series: Floats) -> Bools:
    """All points of a short curve. Of a long one, those between two gaps, which no line reaches."""
    is_drawn = np.pad(~np.isnan(series).all(axis=1), 1)
    return np.asarray((len(series) < 30) | (~is_drawn[:-2] & ~is_drawn[2:]))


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
    value_ranges = {name: value_range(view, episode_id, name) for name in cameras(view)}
    for first in range(0, len(steps), _FRAMES_PER_READ):
        block = steps[first : first + _FRAMES_PER_READ]
        parts = [
            _rgb_at(view, episode_id, name, block, limits) for name, limits in value_ranges.items()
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
