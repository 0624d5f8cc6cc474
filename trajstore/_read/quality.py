"""Measures how much each episode moves, and flags those that deserve a look."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from trajstore._arrays import Array, Floats, Ints, run_lengths, run_starts
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column
from trajstore._display import progress_bar
from trajstore._format.table import Table
from trajstore._read.selection import Selection, StepBlock, read_blocks, rows_per_block
from trajstore._read.source import allocate
from trajstore._read.stats import channel_axis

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

Measures = dict[str, Floats]

_SAMPLED_EPISODES, _SAMPLED_STEPS, _SAMPLED_FRAMES = 64, 256, 16
_MOVED = 0.05  # The share of a column's spread by which it must change to count as having moved.

# Frames are compared as coarse grids, by the mean of each cell.
_FEWEST_CELLS, _MOST_CELLS = 4, 16  # Along each side of a frame.
_CELL_PIXELS = 8  # Along each side of a cell. In a smaller one, a codec's noise does not even out.
_STILL = 1.5  # A change of a cell's mean that is above a sensor's noise, and below visible motion.
_STILL_IN_FILES = 4  # Two video keyframes of the same picture can differ by this much.

_FRAME_BYTES = 64 << 20
_GROUP_STEPS, _GROUP_EPISODES = 1 << 18, 1024
_COUNTERS = ("timestamp", "time", "step", "index", "frame_index", "episode_index", "task_index")
_BOOKKEEPING = (*_COUNTERS, "reward", "terminated", "truncated")

_LEAST_EPISODES = 3  # Among fewer episodes, none counts as unusual.
_DEVIATIONS = 3.5  # How many standard deviations from the median make a length unusual.
_LEAST_DEVIATION = 0.1  # A floor for log lengths' deviation, which is 0 if most lengths are equal.
_NORMAL_MAD = 0.6745  # The median absolute deviation of a standard normal distribution.


def quality(selection: Selection) -> pd.DataFrame:
    """A row for each episode, with its measures and flags."""
    episodes = selection.episodes
    parts = [dict.fromkeys(NAMES, np.zeros(0))]
    if len(episodes):
        measurer = Measurer(selection)
        with progress_bar(selection.source.storage.url, len(episodes), "episodes") as bar:
            for group in measurer.groups(episodes):
                parts.append(measurer.measure(group))
                bar.update(len(group))
    return flag_episodes(
        episodes, {name: np.concatenate([x[name] for x in parts]) for name in NAMES}
    )


def flag_episodes(episodes: Table, measures: Mapping[str, Floats]) -> pd.DataFrame:
    """The table of `quality`, from the episodes' `measures`. A measure of NaN raises no flag."""
    index = pd.Index(episodes.id, name="episode", copy=True)
    table = pd.DataFrame({"length": episodes.stop - episodes.start, **measures}, index)
    can_compare = len(table) >= _LEAST_EPISODES
    logs = np.log(table.length)
    deviations = (logs - logs[episodes.complete].median()).abs()
    usual = max(_LEAST_DEVIATION, deviations[episodes.complete].median() / _NORMAL_MAD)
    is_slow = can_compare & (table.movement < table.movement.median() / 5)
    is_abrupt = table.largest_jump > 8 * table.action_change
    table["unusual_length"] = can_compare & episodes.complete & (deviations > _DEVIATIONS * usual)
    table["little_movement"] = is_slow | ((table.movement == 0) & (table.length > 1))
    table["action_jump"] = is_abrupt & (table.largest_jump > 3 * table.largest_jump.median())
    table["has_nan"] = table.nans > 0
    # A camera rightly shows nothing new while the robot waits.
    waiting = table.idle_steps.fillna(0) / table.length
    table["frozen_camera"] = table.frozen_share >= waiting + 0.25
    is_late = table.idle_steps >= np.maximum(10, table.length / 10)
    table["idle_beginning"] = is_late & (table.idle_steps < table.length)
    table["flagged"] = table[list(FLAGS)].any(axis=1)
    return table


class Measurer:
    """Measures episodes. Changes are relative to each column's spread in a sample of episodes."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        schema = selection.schema
        cameras = [name for name, column in schema.items() if is_camera(column)]
        self._cameras = [name for name in cameras if not self._is_placeholder(name)]
        self._numbers = {name: column for name, column in schema.items() if holds_numbers(column)}
        named = [name for name in self._numbers if name.startswith(("action", "obs", "state"))]
        others = [name for name in self._numbers if name not in _BOOKKEEPING]
        sample = self._sample(named or others)
        self._spreads = {name: _spread(values) for name, values in sample.items()}
        self._continuous = {
            name: _has_many_values(values)
            for name, values in sample.items()
            if name.startswith("action") and kind_of(schema[name]).numpy_dtype.kind == "f"
        }
        """For each action column, which elements are continuous, unlike a gripper's switch."""

    def _sample(self, names: list[str]) -> dict[str, Floats]:
        some = self._sample_episodes(_SAMPLED_EPISODES)
        steps = _spaced_steps(some, _SAMPLED_STEPS)
        return {name: _as_vectors(self._read(name, some.id, steps), 2) for name in names}

    def _is_placeholder(self, camera: str) -> bool:
        """Whether a camera is mostly zeros, as datasets of several rigs fill one that is absent."""
        some = self._sample_episodes(_SAMPLED_FRAMES)
        middles = (some.start + some.stop) // 2
        frames = self._read(camera, some.id, middles[:, None])
        blank = sum(not frame.any() for frame in frames)
        return blank > len(some) / 2

    def _sample_episodes(self, most: int) -> Table:
        episodes = self._selection.episodes
        stride = math.ceil(len(episodes) / most)
        return episodes.rows(np.arange(0, len(episodes), stride))

    def _read(self, name: str, ids: Ints, steps: Ints) -> Array:
        selection, column = self._selection, self._selection.schema[name]
        out = allocate({name: column}, steps.shape)
        selection.source.gather(selection.state, ids, [steps], [out])
        return kind_of(column).to_numpy(out[name])

    def groups(self, episodes: Table) -> Iterator[Table]:
        """Split `episodes` into runs that each take a moment to measure."""
        most = _GROUP_EPISODES // (FRAMES * 4 if self._cameras else 1)
        steps = (episodes.stop - episodes.start).cumsum()
        starts = run_starts(np.arange(len(episodes)) // most, steps // _GROUP_STEPS).tolist()
        return map(episodes.window, starts, [*starts[1:], len(episodes)])

    def measure(self, episodes: Table) -> Measures:
        """Each of the `NAMES` for each episode. It is NaN if the view has no column for it."""
        lengths = episodes.stop - episodes.start
        measures = {name: np.zeros(len(episodes)) for name in NAMES}
        measures["idle_steps"] = lengths.astype(np.float64)
        chosen = replace(self._selection, kept=episodes, filters=(_keep_all,))
        size = rows_per_block(8 * sum(math.prod(x.shape) for x in self._numbers.values()))
        previous_rows: dict[str, tuple[Floats, Floats]] = {}
        for block in read_blocks(chosen, self._numbers, size):
            with np.errstate(all="ignore"):
                self._add_block(measures, episodes, block, previous_rows)
        for name in ("movement", "action_change"):
            measures[name] /= np.maximum(lengths - 1, 1)
        for camera in self._cameras:
            shares = self._frozen_shares(camera, episodes)
            measures["frozen_share"] = np.maximum(measures["frozen_share"], shares)
        if not self._spreads:
            measures["movement"][:] = measures["idle_steps"][:] = np.nan
        if not self._continuous:
            measures["largest_jump"][:] = measures["action_change"][:] = np.nan
        if not self._cameras:
            measures["frozen_share"][:] = np.nan
        return measures

    def _add_block(
        self,
        measures: Measures,
        episodes: Table,
        block: StepBlock,
        previous_rows: dict[str, tuple[Floats, Floats]],
    ) -> None:
        """Add a block of steps to the `measures`.

        An episode may go on from the block before. So `previous_rows` keeps, for each column, the
        last row of that block and the first row of its last episode.
        """
        at = episodes.id.searchsorted(block.episode)
        starts = run_starts(block.episode)
        elapsed = block.step - episodes.start[at]
        for name, column in self._numbers.items():
            values = _as_vectors(kind_of(column).to_numpy(block.columns[name]), 1)
            np.add.at(measures["nans"], at, (~np.isfinite(values)).sum(axis=1))
            if name not in self._spreads:
                continue
            last, first = previous_rows.get(name, (values[0], values[0]))
            firsts = values[starts]
            firsts[0] = first if elapsed[0] else firsts[0]
            previous_rows[name] = values[-1], firsts[-1]
            changes = np.diff(values, axis=0, prepend=last[None])
            changes[elapsed == 0] = 0  # The row before is another episode's.
            spread = self._spreads[name]
            np.add.at(measures["movement"], at, _norms(changes) / spread / len(self._spreads))
            from_first = values - firsts.repeat(run_lengths(starts, len(values)), axis=0)
            has_moved = _norms(from_first) > _MOVED * spread
            np.minimum.at(measures["idle_steps"], at[has_moved], elapsed[has_moved])
            if name in self._continuous:
                jumps = _norms(changes[:, self._continuous[name]]) / spread
                np.maximum.at(measures["largest_jump"], at, jumps)
                np.add.at(measures["action_change"], at, jumps / len(self._continuous))

    def _frozen_shares(self, camera: str, episodes: Table) -> Floats:
        """The share of each episode that the longest run of unchanging frames takes."""
        column, steps = self._selection.schema[camera], _spaced_steps(episodes, FRAMES)
        count = max(1, _FRAME_BYTES // (FRAMES * column._row_bytes))
        tolerance = _STILL if column.dtype == "uint8" else 0
        if tolerance and kind_of(column).has_files:
            tolerance = _STILL_IN_FILES
        runs = []
        for first in range(0, len(episodes), count):
            some = slice(first, first + count)
            cells = _cell_means(self._read(camera, episodes.id[some], steps[some]), column)
            is_still = np.abs(np.diff(cells, axis=1)).max(axis=2) <= tolerance
            run, longest = np.zeros((2, len(cells)))
            for still, gap in zip(is_still.T, np.diff(steps[some]).T, strict=True):
                run = (run + gap) * still
                longest = np.maximum(longest, run)
            runs.append(longest)
        changes = np.maximum(episodes.stop - episodes.start - 1, 1)
        return np.asarray(np.concatenate(runs) / changes)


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


def _keep_all(episodes: Table, _: object) -> Array:
    return np.ones(len(episodes), bool)


def _spaced_steps(episodes: Table, count: int) -> Ints:
    """Evenly spaced steps from each episode's first to its last: `[episodes, count]`."""
    spans = (episodes.stop - episodes.start - 1)[:, None]
    return np.asarray(episodes.start[:, None] + spans * np.arange(count) // (count - 1))


def _as_vectors(values: Array, axes: int) -> Floats:
    """`values` as `[rows, elements]`, where the first `axes` axes make the rows."""
    rows = math.prod(values.shape[:axes])
    return values.reshape(rows, math.prod(values.shape[axes:])).astype(np.float64)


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
