"""Measures how much each episode moves, and flags those that deserve a look."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from trajstore._arrays import Array, Bools, Floats, Ints, run_lengths, run_starts
from trajstore._columns import sparse
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import PRESENT, Column
from trajstore._columns.video import Frame
from trajstore._display import format_count, format_names, progress_bar
from trajstore._format.table import Table
from trajstore._read.episode_table import AttributeColumns
from trajstore._read.selection import Selection, read_blocks, read_steps, rows_per_block
from trajstore._read.source import allocate
from trajstore._read.stats import channel_axis
from trajstore.errors import ArgumentError

NAMES = ("movement", "idle_steps", "largest_jump", "action_change", "nans", "frozen_share")
"""The measures of an episode."""
FLAGS = (
    "unusual_length",
    "little_movement",
    "action_jump",
    "has_nan",
    "frozen_camera",
    "idle_beginning",
)
FRAMES = 16
"""How many frames of each episode are compared, to find a frozen camera."""
ACTIVE = "is_active"
"""The column that `mark_active` writes."""

Measures = dict[str, Floats]

_SAMPLED_EPISODES, _SAMPLED_STEPS, _SAMPLED_FRAMES = 64, 256, 32
_MOVED = 0.05  # The share of a column's spread by which it must change to count as having moved.
_NOISE_DEVIATIONS = 7  # A sensor's noise keeps two readings closer than this many deviations.
_NOISE_PRODUCT = -0.4  # The median product of consecutive changes of white noise of deviation 1.
_PLACEHOLDER = 0.75  # A camera that is blank in more of the episodes than this is a placeholder.

# Frames are compared as coarse grids, by the mean of each cell.
_FEWEST_CELLS, _MOST_CELLS = 4, 16  # Along each side of a frame.
_CELL_PIXELS = 8  # Along each side of a cell. In a smaller one, a codec's noise does not even out.
_STILL = 1.5  # A change of a cell's mean that is above a sensor's noise, and below visible motion.
_STILL_IN_VIDEO = 9  # Two video keyframes of the same picture can differ by this much.

_LEAST_FROZEN_FRAMES = 3

_FRAME_BYTES = 64 << 20
_GROUP_STEPS, _GROUP_EPISODES = 1 << 18, 1024
_COUNTERS = ("timestamp", "time", "step", "index", "frame_index", "episode_index", "task_index")
_BOOKKEEPING = (*_COUNTERS, "reward", "terminated", "truncated", ACTIVE)

_LEAST_IDLE_STEPS = 10  # Even an episode that moves at once takes some steps to get anywhere.
_LEAST_EPISODES = 3  # Among fewer episodes, none counts as unusual.
_DEVIATIONS = 3.5  # How many standard deviations from the median make a length unusual.
_LEAST_DEVIATION = 0.1  # A floor for log lengths' deviation, which is 0 if most lengths are equal.
_NORMAL_MAD = 0.6745  # The median absolute deviation of a standard normal distribution.


def quality(selection: Selection) -> pd.DataFrame:
    """A row for each episode, with its measures and flags. `attrs["unchecked"]` has sentences."""
    measures, unchecked = _measure_all(selection)
    table = flag_episodes(selection.episodes, measures, task_groups(selection))
    table.attrs["unchecked"] = unchecked + table.attrs["unchecked"]
    return table


def task_groups(selection: Selection, attributes: AttributeColumns | None = None) -> Ints:
    """A number for each episode, which is the same for episodes of the same task.

    An episode's task is that of its first step, or else the one in its attributes.
    """
    episodes, column = selection.episodes, selection.state.schema.get("task")
    if column and kind_of(column).is_text:
        tasks = read_steps(selection, {"task": column}, episodes.id, episodes.start).columns["task"]
    else:
        table = selection.table(attributes)
        tasks = np.asarray(table.get("task", table.get("tasks", np.zeros(len(table)))))
    return np.asarray(pd.factorize(np.array([str(task) for task in tasks], object))[0], np.int64)


def idle_steps(selection: Selection) -> dict[int, int]:
    """By id, each episode's `idle_steps`, or 0 if they are too few to be a wait. Reads no frame."""
    images = tuple(name for name, column in selection.schema.items() if kind_of(column).is_image)
    numbers = replace(selection, projections=(*selection.projections, (False, images)))
    steps = _measure_all(numbers)[0]["idle_steps"]
    if len(steps) and np.isnan(steps).all():
        raise ArgumentError("no episode has a column of numbers in which to look for movement")
    steps = np.where(steps >= _LEAST_IDLE_STEPS, steps, 0).astype(np.int64)
    return dict(zip(selection.episodes.id.tolist(), steps.tolist(), strict=True))


def _measure_all(selection: Selection) -> tuple[Measures, list[str]]:
    """The measures of all episodes, and what they leave unchecked."""
    episodes, unchecked = selection.episodes, []
    parts = [dict.fromkeys(NAMES, np.zeros(0))]
    if len(episodes):
        measurer = Measurer(selection)
        unchecked = measurer.unchecked
        with progress_bar(selection.source.storage.url, len(episodes), "episodes") as bar:
            for group in measurer.groups(episodes):
                parts.append(measurer.measure(group))
                bar.update(len(group))
    return {name: np.concatenate([x[name] for x in parts]) for name in NAMES}, unchecked


def flag_episodes(
    episodes: Table, measures: Mapping[str, Floats], tasks: Ints | None = None
) -> pd.DataFrame:
    """The table of `quality`, from the episodes' `measures`. A measure of NaN raises no flag.

    Lengths are compared among equal `tasks`. `attrs["unchecked"]` says if some could not be.
    """
    index = pd.Index(episodes.id, name="episode", copy=True)
    table = pd.DataFrame({"length": episodes.stop - episodes.start, **measures}, index)
    can_compare = len(table) >= _LEAST_EPISODES
    tasks = np.zeros(len(table), np.int64) if tasks is None else tasks
    logs = np.log(table.length).where(episodes.complete)
    has_peers = logs.groupby(tasks).transform("count") >= _LEAST_EPISODES
    deviations = (logs - logs.groupby(tasks).transform("median")).abs().where(has_peers)
    # A task's few episodes can be alike by chance, so the deviation of all tasks is a floor.
    least = max(_LEAST_DEVIATION, deviations.dropna().median() / _NORMAL_MAD)
    usual = np.maximum(least, deviations.groupby(tasks).transform("median") / _NORMAL_MAD)
    is_still = (table.movement == 0) & (table.idle_steps >= table.length) & (table.length > 1)
    is_slow = can_compare & (table.movement < table.movement.median() / 5)
    is_abrupt = table.largest_jump > 8 * table.action_change
    table["unusual_length"] = deviations > _DEVIATIONS * usual
    table["little_movement"] = is_slow | is_still
    table["action_jump"] = is_abrupt & (table.largest_jump > 3 * table.largest_jump.median())
    table["has_nan"] = table.nans > 0
    table["frozen_camera"] = table.frozen_share >= 0.25
    is_late = table.idle_steps >= np.maximum(_LEAST_IDLE_STEPS, table.length / 10)
    table["idle_beginning"] = is_late & (table.idle_steps < table.length)
    table["flagged"] = table[list(FLAGS)].any(axis=1)
    table.attrs["unchecked"] = []
    if alone := int(deviations.isna().sum()):
        table.attrs["unchecked"].append(
            f"The length of {alone:,} of {format_count(len(table), 'episode')}. Lengths are "
            f"compared only among {_LEAST_EPISODES} or more complete episodes of the same task."
        )
    return table


class Measurer:
    """Measures episodes. Changes are relative to each column's spread in a sample of episodes."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        schema = selection.schema
        self._cameras = [name for name, column in schema.items() if is_camera(column)]
        self._placeholders = [name for name in self._cameras if self._is_placeholder(name)]
        if self._placeholders == self._cameras:  # No rig lacks every camera.
            self._placeholders = []
        self._tolerances = {name: self._tolerance(name) for name in self._cameras}
        self._floats = {name: column for name, column in schema.items() if may_hold_nan(column)}
        self._numbers = {name: column for name, column in schema.items() if holds_numbers(column)}
        named = [name for name in self._numbers if name.startswith(("action", "obs", "state"))]
        others = [name for name in self._numbers if name not in _BOOKKEEPING]
        series = {name: self._sample(name) for name in named or others}
        self._noises = _noises(series)
        sample = {name: x.reshape(x.shape[0] * x.shape[1], -1) for name, x in series.items()}
        self._spreads = {
            name: _spread(values[:, np.isfinite(self._noises[name])])
            for name, values in sample.items()
        }
        self._continuous = {
            name: _has_many_values(values)
            for name, values in sample.items()
            if name.startswith("action") and kind_of(schema[name]).numpy_dtype.kind == "f"
        }
        """For each action column, which elements are continuous, unlike a gripper's switch."""

    @property
    def unchecked(self) -> list[str]:
        """A sentence for each thing that the measures leave out."""
        clocks = [name for name, noise in self._noises.items() if np.isinf(noise).any()]
        sentences = {
            "Movement and idle beginnings: no column of numbers shows them.": not self._spreads,
            "Jumps in actions: there is no continuous action.": not any(
                elements.any() for elements in self._continuous.values()
            ),
            "Frozen cameras: there is no camera.": not self._cameras,
            f"Episodes in which {format_names(self._placeholders)} is all zeros: that is so in "
            "most, and is taken for an absent camera.": bool(self._placeholders),
            f"Movement of what rises steadily in {format_names(clocks)}: it is taken for a "
            "clock.": bool(clocks),
        }
        return [sentence for sentence, applies in sentences.items() if applies]

    def _sample(self, name: str) -> Floats:
        """A column as `[episodes, steps, elements]`. Gaps, and steps past an end, are NaN."""
        some = self._sample_episodes(_SAMPLED_EPISODES)
        consecutive = some.start[:, None] + np.arange(_SAMPLED_STEPS)
        steps = np.maximum(consecutive, _spaced_steps(some.start, some.stop, _SAMPLED_STEPS))
        stops = some.stop[:, None]
        values, present = self._read(name, some.id, np.minimum(steps, stops - 1))
        values = values.reshape(*steps.shape, -1).astype(np.float64)
        is_known = (present & (steps < stops))[..., None] & np.isfinite(values)
        return np.where(is_known, values, np.nan)

    def _is_placeholder(self, camera: str) -> bool:
        """Whether a camera is mostly zeros, as datasets of several rigs fill one that is absent."""
        some = self._sample_episodes(_SAMPLED_FRAMES)
        frames, present = self._read(camera, some.id, some.start[:, None])
        blank = sum(not frame.any() for frame in frames[present])
        return bool(blank > present.sum() * _PLACEHOLDER)

    def _tolerance(self, camera: str) -> float:
        """By how much the cells of two frames of one picture can differ."""
        column = self._selection.state.schema[camera]
        if kind_of(column).has_files:
            some = self._sample_episodes(_SAMPLED_FRAMES)
            stored = read_steps(self._selection, {camera: column._as_stored}, some.id, some.start)
            cells: Iterable[object] = stored.columns[camera]
            if column.optional:
                samples = sparse.pack(stored.columns[camera]).samples
                cells = [] if samples is None else samples.values
            if any(isinstance(cell, Frame) for cell in cells):
                return _STILL_IN_VIDEO
        return _STILL if column.dtype == "uint8" else 0

    def _sample_episodes(self, most: int) -> Table:
        episodes = self._selection.episodes
        stride = math.ceil(len(episodes) / most)
        return episodes.rows(np.arange(0, len(episodes), stride))

    def _read(self, name: str, ids: Ints, steps: Ints) -> tuple[Array, Bools]:
        """A column at `steps` `[B, T]`, and which of those have it."""
        selection, column = self._selection, self._selection.schema[name]
        out = allocate(selection.with_presence({name: column}), steps.shape)
        selection.gather(ids, steps, out)
        present = out.get(PRESENT + name, np.ones(steps.shape, bool))
        return kind_of(column).to_numpy(out[name]), present

    def groups(self, episodes: Table) -> Iterator[Table]:
        """Split `episodes` into runs that each take a moment to measure."""
        most = _GROUP_EPISODES // (FRAMES * 4 if self._cameras else 1)
        steps = (episodes.stop - episodes.start).cumsum()
        starts = run_starts(np.arange(len(episodes)) // most, steps // _GROUP_STEPS).tolist()
        return map(episodes.window, starts, [*starts[1:], len(episodes)])

    def measure(self, episodes: Table) -> Measures:
        """Each of the `NAMES` for each episode. It is NaN if the episode has no values for it."""
        lengths, nans = episodes.stop - episodes.start, self._final_nans(episodes)
        motions = {
            name: _Motion(episodes, spread, self._noises[name], self._continuous.get(name))
            for name, spread in self._spreads.items()
        }
        chosen = replace(self._selection, kept=episodes, filters=(keep_all,))
        schema = self._numbers | self._floats
        size = rows_per_block(8 * sum(math.prod(x.shape) for x in schema.values()))
        with np.errstate(all="ignore"):
            for block in read_blocks(chosen, chosen.with_presence(schema), size):
                for name, column in schema.items():
                    ids, steps, columns = block.where_present(name)
                    at = episodes.id.searchsorted(ids)
                    values = _as_vectors(kind_of(column).to_numpy(columns[name]))
                    np.add.at(nans, at, (~np.isfinite(values)).sum(axis=1))
                    if name in motions and len(values):
                        motions[name].add(at, steps - episodes.start[at], values)

            def by_column(arrays: Iterable[Floats]) -> pd.DataFrame:
                return pd.DataFrame(dict(enumerate(arrays)), range(len(episodes)), dtype=float)

            moving, actions = motions.values(), [motions[name] for name in self._continuous]
            begins = by_column(x.first for x in moving).min(axis=1)
            idle = by_column(x.moves_at for x in moving).min(axis=1) - begins
            movement = by_column(x.distance / x.span for x in moving).mean(axis=1)
            jumps = by_column(np.where(x.span > 0, x.largest_jump, np.nan) for x in actions)
            # A camera rightly shows nothing new while the robot waits. A few steps are no wait.
            waits = np.minimum(idle.fillna(0).to_numpy(), lengths - 1).astype(np.int64)
            waits[waits <= np.minimum(_LEAST_IDLE_STEPS, lengths / 10)] = 0
            frozen = by_column(self._frozen_steps(x, episodes, waits) for x in self._cameras)
            measures = {
                "movement": movement,
                "idle_steps": np.minimum(idle, lengths).where(movement.notna()),
                "largest_jump": jumps.max(axis=1),
                "action_change": by_column(x.jumps / x.span for x in actions).mean(axis=1),
                "nans": nans,
                "frozen_share": frozen.max(axis=1) / lengths,
            }
        return {name: np.array(measures[name], np.float64) for name in NAMES}

    def _final_nans(self, episodes: Table) -> Floats:
        nans = np.zeros(len(episodes))
        for name, column in self._floats.items():
            count = rows_per_block(column._row_bytes)
            for first in range(0, len(episodes) if column.final else 0, count):
                some = slice(first, first + count)
                values, present = self._read(name, episodes.id[some], episodes.stop[some, None])
                nans[some] += (~np.isfinite(_as_vectors(values))).sum(axis=1) * present[:, 0]
        return nans

    def _frozen_steps(self, camera: str, episodes: Table, waits: Ints) -> Floats:
        """For each episode, the most steps after its wait in which a camera shows one picture."""
        steps = _spaced_steps(episodes.start + waits, episodes.stop, FRAMES)
        count = max(1, _FRAME_BYTES // (FRAMES * self._selection.schema[camera]._row_bytes))
        parts = [slice(first, first + count) for first in range(0, len(episodes), count)]
        return np.concatenate([self._longest_runs(camera, episodes.id[x], steps[x]) for x in parts])

    def _longest_runs(self, camera: str, ids: Ints, steps: Ints) -> Floats:
        """The longest run of one picture is found among `steps`, and then its ends between them.

        Black stretches count as one run. Their ends are not looked for, so their sum is too low.
        """
        column, rows = self._selection.schema[camera], np.arange(len(ids))
        tolerance = self._tolerances[camera]
        frames, present = self._read(camera, ids, steps)
        cells = _cell_means(frames, column)
        # Each frame is compared with all later ones, so that a slow motion adds up.
        lasts = np.empty_like(steps)
        for at in range(FRAMES):
            is_same = np.abs(cells[:, at:] - cells[:, at, None]).max(axis=2) <= tolerance
            run = np.logical_and.accumulate(is_same & present[:, at:], axis=1)
            lasts[:, at] = at + run[:, 1:].sum(axis=1)
        first = (np.take_along_axis(steps, lasts, axis=1) - steps).argmax(axis=1)
        last = lasts[rows, first]
        is_checked = present.any(axis=1)
        if camera in self._placeholders:
            is_checked &= cells.any(axis=(1, 2))
        is_run = is_checked & (last - first + 1 >= _LEAST_FROZEN_FRAMES)

        def end_of_run(end: Ints, direction: int) -> Ints:
            """Bisect between the frame at the position `end` and the next one in `direction`."""
            inside, outside = steps[rows, end], steps[rows, (end + direction).clip(0, FRAMES - 1)]
            while len(at := np.flatnonzero(is_run & (np.abs(outside - inside) > 1))):
                middle = (inside[at] + outside[at]) // 2
                frame, is_there = self._read(camera, ids[at], middle[:, None])
                change = np.abs(_cell_means(frame, column)[:, 0] - cells[at, first[at]]).max(axis=1)
                is_same = is_there[:, 0] & (change <= tolerance)
                inside[at[is_same]], outside[at[~is_same]] = middle[is_same], middle[~is_same]
            return np.asarray(inside)

        runs = end_of_run(last, 1) - end_of_run(first, -1) + 1
        is_black = present & (np.abs(cells).max(axis=2) <= tolerance)
        black_steps = (np.diff(steps) * (is_black[:, 1:] & is_black[:, :-1])).sum(axis=1)
        runs = np.maximum(runs, black_steps)
        return np.where(is_checked, runs * (runs >= _LEAST_FROZEN_FRAMES), np.nan)


class _Motion:
    """How one column moves in each of some episodes, from the steps that have it.

    Steps count from an episode's start, and distances are in units of the column's `spread`.
    """

    def __init__(
        self, episodes: Table, spread: float, noise: Floats, continuous: Bools | None
    ) -> None:
        self._spread, self._noise, self._continuous = spread, noise, continuous
        self._lengths = episodes.stop - episodes.start
        self.distance, self.jumps, self.largest_jump = np.zeros((3, len(episodes)))
        self.first, self._last = np.full((2, len(episodes)), np.nan)
        """The first and the last step that have a value."""
        self.moves_at = np.full(len(episodes), np.inf)
        """The step after the last that is known to be near the first value."""
        self._carried: tuple[Floats, Floats] | None = None
        """The last value so far, and the first of its episode, for the next block."""

    @property
    def span(self) -> Floats:
        """The steps over which changes were seen, or NaN. An episode of one step counts as 1."""
        span = self._last - self.first + (self._lengths == 1)
        return np.where(span > 0, span, np.nan)

    def add(self, at: Ints, steps: Ints, values: Floats) -> None:
        """Add the next `values`, `[N, elements]`, of the episodes at the positions `at`."""
        starts = run_starts(at)
        last, first = self._carried or (values[0], values[0])
        steps_before = np.append(np.nan, steps[:-1])
        steps_before[starts] = self._last[at[starts]]
        is_first = np.isnan(steps_before)
        firsts = values[starts]
        firsts[0] = firsts[0] if is_first[0] else first
        self._carried = values[-1], firsts[-1]
        counts = run_lengths(starts, len(values))
        self.first[at[is_first]] = steps[is_first]
        self._last[at[starts]] = steps[starts + counts - 1]

        changes = np.diff(values, axis=0, prepend=last[None])
        changes[is_first] = 0  # The row before is another episode's.
        np.add.at(self.distance, at, self._beyond_noise(changes) / self._spread)
        has_moved = (
            self._beyond_noise(values - firsts.repeat(counts, axis=0)) > _MOVED * self._spread
        )
        np.minimum.at(self.moves_at, at[has_moved], steps_before[has_moved] + 1)
        if self._continuous is not None:
            jumps = _norms(changes[:, self._continuous]) / self._spread
            np.add.at(self.jumps, at, jumps)
            # A change across a gap is shared among its steps.
            np.fmax.at(self.largest_jump, at, jumps / (steps - steps_before))

    def _beyond_noise(self, changes: Floats) -> Floats:
        """The length of each change, without the elements that noise or a clock can explain."""
        return _norms(np.where(np.abs(changes) > self._noise, changes, 0))


def _noises(series: Mapping[str, Floats]) -> dict[str, Floats]:
    """For each element of each sampled column, the largest change that is no movement.

    It is infinite for a clock. It is 0 for actions, and if clocks and noise are all that changes.
    """
    zeros = {name: np.zeros(values.shape[2]) for name, values in series.items()}
    noises, anything_moves = dict(zeros), False
    for name, values in series.items():
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # All may be NaN.
            if not name.startswith("action"):
                noises[name] = _noise(values)
            ranges = np.nanmax(values, axis=1) - np.nanmin(values, axis=1)
        anything_moves |= bool((ranges > 1.5 * noises[name]).any())
    return noises if anything_moves else zeros


def _noise(values: Floats) -> Floats:
    """One column's part of `_noises`, from `[episodes, steps, elements]`."""
    changes = np.diff(values, axis=1)
    # Noise takes back each change at the next step, while a motion goes on.
    products = np.nanmedian(changes[:, 1:] * changes[:, :-1], axis=(0, 1))
    deviation = np.sqrt(np.fmax(products / _NOISE_PRODUCT, 0))
    is_noisy = deviation > np.nanstd(values, axis=(0, 1)) * _MOVED / _NOISE_DEVIATIONS
    slowest, usual = np.nanmin(changes, axis=1), np.nanmedian(changes, axis=1)
    is_clock = np.nanmin(np.where(usual <= 0, 0, slowest / usual), axis=0) > 0.25
    return np.where(is_clock, np.inf, np.where(is_noisy, _NOISE_DEVIATIONS * deviation, 0))


def may_hold_nan(column: Column) -> bool:
    """Whether a column holds floats, such as depth. Every step of those is read."""
    kind = kind_of(column)
    return kind.is_real and column._row_bytes > 0 and kind.numpy_dtype.kind == "f"


def holds_numbers(column: Column) -> bool:
    """Whether a column can be drawn as curves."""
    kind = kind_of(column)
    return kind.is_real and column._row_bytes > 0 and not kind.is_image


def is_camera(column: Column) -> bool:
    """Whether a column holds images, and neither point clouds nor strips a few pixels wide."""
    kind = kind_of(column)
    if not kind.is_image or not kind.is_real:
        return False
    is_cloud = len(column.shape) == 2 and channel_axis(column.shape) is not None
    return not is_cloud and sorted(column.shape)[-2] >= 4


def keep_all(episodes: Table, _: object) -> Array:
    return np.ones(len(episodes), bool)


def _spaced_steps(starts: Ints, stops: Ints, count: int) -> Ints:
    """Evenly spaced steps from each start to the last before its stop: `[episodes, count]`."""
    spans = (stops - starts - 1)[:, None]
    return np.asarray(starts[:, None] + spans * np.arange(count) // (count - 1))


def _as_vectors(values: Array) -> Floats:
    """`values` as `[rows, elements]`."""
    return values.reshape(len(values), math.prod(values.shape[1:])).astype(np.float64)


def _norms(vectors: Floats) -> Floats:
    """The length of each vector, counting NaNs and infinities as 0."""
    finite = np.nan_to_num(vectors, posinf=0, neginf=0)
    return np.asarray(np.linalg.norm(finite, axis=1))


def _spread(values: Floats) -> float:
    """The deviation of the whole vector. One for each joint would magnify a resting one's noise."""
    finite = values[np.isfinite(values).all(axis=1)]
    spread = float(np.linalg.norm(finite.std(axis=0))) if len(finite) else 0
    return spread or 1


def _has_many_values(values: Floats) -> Array:
    """For each element, whether it takes more than three values."""
    rising = np.sort(values, axis=0)
    return np.asarray((rising[1:] > rising[:-1]).sum(axis=0) > 2)


def _cell_means(frames: Array, column: Column) -> Floats:
    """Each frame as a coarse grid of means: `[episodes, frames, cells]`."""
    channels = channel_axis(column.shape)
    sides = [axis for axis in range(len(column.shape)) if axis != channels][-2:]
    for axis in sides:
        cells = min(max(column.shape[axis] // _CELL_PIXELS, _FEWEST_CELLS), _MOST_CELLS)
        edges = np.unique(np.arange(cells) * column.shape[axis] // cells)
        widths = run_lengths(edges, column.shape[axis])
        later_axes = [1] * (len(column.shape) - axis - 1)
        sums = np.add.reduceat(frames, edges, axis=axis + 2, dtype=np.float32)
        frames = sums / widths.reshape(-1, *later_axes)
    return np.nan_to_num(frames.reshape(*frames.shape[:2], -1))
