"""The statistics of a LeRobot dataset.

Its policies normalise by those of all steps. Its tools for splitting, merging and recording make
new ones out of those of each episode.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trajstore._arrays import Array, Floats, Ints
from trajstore._columns.kinds import kind_of, nested_lists
from trajstore._convert.export import EpisodePart, Notices, episode_parts
from trajstore._convert.lerobot import data_export, features
from trajstore._read.gaps import Spans, read_presence
from trajstore._read.selection import Selection, read_rows, rows_per_block
from trajstore._read.stats import MAX_ELEMENTS, Summary

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_CURVE = ((np.arange(1000) + 0.5) / 1000).tolist()
"""The quantiles that stand for a distribution when it is pooled with others."""
_RENUMBERED = ("index", "episode_index", "task_index")
_SAMPLED_FRAMES = 256  # Of each camera: once for the dataset, and once spread over its episodes.
_LEAST_FRAMES_OF_EPISODE = 4
_SAMPLED_SIDE = 150
_JOINED_BYTES = 1 << 20  # Short episodes are joined, since each `Summary.add` has a fixed cost.


class Statistics:
    """Numbers count at every step. Cameras count by channel, from a sample of their pixels.

    Values that fill a gap do not count, unless a column has no others.
    """

    def __init__(
        self, selection: Selection, keys: dict[str, str], fps: float, notices: Notices
    ) -> None:
        self._selection, self._keys, self._fps = selection, keys, fps
        self._cameras = [name for name in keys if features.is_camera(selection.schema[name])]
        self._depths = data_export.depths_of(selection)
        self._numbers, too_wide = {}, []
        for name in keys:
            column = selection.schema[name]
            if name in self._cameras or not column._is_array:
                continue
            if math.prod(column.shape[-1:]) <= MAX_ELEMENTS:
                self._numbers[name] = column
            else:
                too_wide.append(name)
        notices.add_list(too_wide, f"There are no statistics of columns over {MAX_ELEMENTS:,} wide")
        episodes = selection.episodes
        spans = Spans(episodes.id, episodes.start, episodes.stop)
        self._present = {
            keys[name]: read_presence(selection.source, selection.state, name, spans)
            for name, gaps in selection.filled.items()
            if name in keys and 0 < gaps.num_steps < selection.num_steps
        }
        """For each feature that has gaps, which rows count."""
        self._with_curves = False
        self.overall: dict[str, dict[str, Any]] = {}
        """The contents of `meta/stats.json`."""
        self.episodes: list[dict[str, dict[str, Array]]] = []
        """The same for each episode, as arrays, if the scan was asked for them."""

    def scan(
        self, tasks: data_export.Tasks, bar: Any, by_episode: bool, with_curves: bool = False
    ) -> None:
        """Read the steps. `tasks` numbers their tasks meanwhile. `pooled` needs the curves."""
        selection, self._with_curves = self._selection, with_curves
        overall, episode = self._new_summaries(), self._new_summaries()
        waiting, waiting_bytes = [], 0
        with np.errstate(all="ignore"):
            for part, values in self._parts(tasks):
                waiting.append(values)
                waiting_bytes += sum(rows.nbytes for rows in values.values())
                if waiting_bytes >= _JOINED_BYTES:
                    _add(overall, waiting)
                    waiting, waiting_bytes = [], 0
                if by_episode:
                    _add(episode, [values])
                if by_episode and part.stop == part.length:
                    first = int(selection.ends[part.episode]) - part.length
                    frames = _SAMPLED_FRAMES // selection.num_episodes
                    frames = max(frames, _LEAST_FRAMES_OF_EPISODE)
                    self.episodes.append(self._results(episode, first, part.length, frames))
                    episode = self._new_summaries()
                bar.update(part.stop - part.first)
            _add(overall, waiting)
            results = self._results(overall, 0, selection.num_steps, _SAMPLED_FRAMES)
        self.overall = as_lists(results)
        # LeRobot needs every feature in each episode, and pools them weighted by their counts. A
        # NaN would spoil that, and so would a split in which all the counts are 0.
        neutral = {key: some | {"count": np.array([1])} for key, some in results.items()}
        self.episodes = [neutral | own for own in self.episodes]

    def episode_columns(self) -> dict[str, Any]:
        """The statistics of the episodes, as Arrow columns for the list of episodes."""
        columns = defaultdict(list)
        for episode in self.episodes:
            for key, results in episode.items():
                for label, value in results.items():
                    columns[f"stats/{key}/{label}"].append(value)
        return {name: nested_lists(np.stack(values)) for name, values in columns.items()}

    def _new_summaries(self) -> dict[str, Summary]:
        # LeRobot pools all axes but the last. To record onto an export, it needs the same shapes.
        shapes = {self._keys[name]: column.shape[-1:] for name, column in self._numbers.items()}
        shapes |= dict.fromkeys(features.OWN_COLUMNS, ())
        return {key: Summary(shape or (1,)) for key, shape in shapes.items()}

    def _parts(self, tasks: data_export.Tasks) -> Iterator[tuple[EpisodePart, dict[str, Array]]]:
        """The parts of the episodes, each with its numbers and counters under LeRobot's names."""
        selection = self._selection
        schema = {name: selection.schema[name] for name in [*self._numbers, tasks.column] if name}
        # Each value is widened to float64, so a block is sized by its elements.
        size = rows_per_block(sum(8 * math.prod(column.shape) for column in schema.values()))
        for part in episode_parts(selection, schema, size):
            values = {
                self._keys[name]: kind_of(column).to_numpy(part.columns[name])
                for name, column in self._numbers.items()
            }
            origin = int(selection.ends[part.episode]) - part.length
            for key in values.keys() & self._present.keys():
                values[key] = values[key][
                    self._present[key][origin + part.first : origin + part.stop]
                ]
            episodes = np.full(part.stop - part.first, part.episode)
            steps = np.arange(part.first, part.stop)
            values |= features.counters(selection.ends, episodes, steps, self._fps)
            yield part, values | {"task_index": tasks.add(part)}

    def _results(
        self, summaries: dict[str, Summary], first: int, count: int, frames: int
    ) -> dict[str, dict[str, Array]]:
        """The statistics of `count` rows from `first` on, which `summaries` have seen.

        A feature that is absent from all those rows is left out.
        """
        cameras = {self._keys[name]: name for name in self._cameras}
        found = {}
        for key in [*summaries, *cameras]:
            rows: Ints | range = range(first, first + count)
            if key in self._present:
                rows = first + np.flatnonzero(self._present[key][first : first + count])
            if not len(rows):
                continue
            if key in cameras:
                spaced = np.linspace(0, len(rows) - 1, min(len(rows), frames)).round().astype(int)
                results = self._of_camera(cameras[key], np.array([rows[at] for at in spaced]))
            else:
                results = _result(summaries[key], self._with_curves)
            found[key] = results | {"count": np.array([len(rows)])}
        return found

    def _of_camera(self, name: str, rows: Ints) -> dict[str, Array]:
        """A camera's statistics at some rows. As in LeRobot, uint8 is scaled to 0..1."""
        column = self._selection.schema[name]
        summary = Summary(([*column.shape, 1][2], 1, 1))
        stride = max(1, max(column.shape[:2]) // _SAMPLED_SIDE)
        size = rows_per_block(column._row_bytes)
        for first in range(0, len(rows), size):
            block = read_rows(self._selection, {name: column}, rows[first : first + size])
            pixels = block.columns[name][:, ::stride, ::stride]
            summary.add(self._depths[name].distances(pixels) if name in self._depths else pixels)
        scale = 255 if column.dtype == "uint8" else 1
        return {
            label: value / scale for label, value in _result(summary, self._with_curves).items()
        }


def _add(summaries: dict[str, Summary], parts: list[dict[str, Array]]) -> None:
    for key, summary in summaries.items() if parts else ():
        summary.add(np.concatenate([part[key] for part in parts]))


def _result(summary: Summary, with_curve: bool) -> dict[str, Array]:
    result = summary.result(list(_QUANTILES.values()))
    found = {label: result[label] for label in ("min", "max", "mean", "std", *_QUANTILES)}
    if with_curve:
        curve = [x for label, x in summary.result(_CURVE).items() if label.startswith("q")]
        found["curve"] = np.stack(curve)
    return found


def pooled(each: Sequence[dict[str, Any]], passes: Floats) -> dict[str, dict[str, Any]]:
    """The statistics of several datasets together, each of which counts its `passes` times.

    A feature or an element that one of them lacks is taken from the others alone.
    """
    found = {}
    for key in dict.fromkeys(key for own in each for key in own if key not in _RENUMBERED):
        parts = [own[key] for own in each if key in own]
        counts = [
            x * own[key]["count"][0] for own, x in zip(each, passes, strict=True) if key in own
        ]
        with np.errstate(all="ignore"):
            found[key] = _pooled_feature(parts, np.array(counts))
    return as_lists(found)


def _pooled_feature(parts: list[dict[str, Any]], counts: Floats) -> dict[str, Array]:
    shape = max(np.shape(part["mean"]) for part in parts)

    def stacked(label: str) -> Floats:
        """`[parts, values, elements]`, with NaN for the elements that a part lacks."""
        rows = [np.reshape(part[label], (-1, np.size(part["mean"]))) for part in parts]
        widths = [[(0, 0), (0, math.prod(shape) - own.shape[1])] for own in rows]
        return np.stack(
            [np.pad(*x, constant_values=np.nan) for x in zip(rows, widths, strict=True)]
        )

    means, curves = stacked("mean"), stacked("curve")
    weights = counts[:, None, None] * ~np.isnan(means)
    weights /= weights.sum(axis=0)
    low, high = np.fmin.reduce(stacked("min")), np.fmax.reduce(stacked("max"))
    mean = np.where(low == high, low, np.nansum(weights * means, axis=0))
    squares = np.nansum(weights * (stacked("std") ** 2 + (means - mean) ** 2), axis=0)
    found = {"min": low, "max": high, "mean": mean, "std": np.sqrt(squares)}

    values = curves.reshape(-1, curves.shape[2])
    order = values.argsort(axis=0)
    masses = np.broadcast_to(weights / len(_CURVE), curves.shape).reshape(values.shape)
    ranks, rising = np.take_along_axis(masses, order, 0).cumsum(0), np.sort(values, axis=0)
    for label, fraction in _QUANTILES.items():
        found[label] = np.take_along_axis(rising, (ranks >= fraction).argmax(0)[None], 0)
    shaped = {label: x.reshape(shape) for label, x in found.items()}
    return shaped | {"count": np.array([round(counts.sum())])}


def as_lists(results: dict[str, dict[str, Array]]) -> dict[str, dict[str, Any]]:
    """Statistics as JSON values."""
    return {key: {label: x.tolist() for label, x in some.items()} for key, some in results.items()}
