"""Statistics of numeric columns, in one pass and bounded memory."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from trajstore._arrays import Array, Floats, Ints, as_array
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column, Schema
from trajstore._display import progress_bar
from trajstore._read.selection import Selection, blocks, rows_per_block
from trajstore._read.step_table import is_image
from trajstore.errors import ArgumentError, TooLargeError

_LEVEL_VALUES = 1 << 22
_MIN_ROWS, _MAX_ROWS = 512, 1 << 16


class Sketch:
    def __init__(self, series: int) -> None:
        self._rows = min(max(_LEVEL_VALUES // series, _MIN_ROWS), _MAX_ROWS)
        self._levels: list[list[Array]] = []
        self._halvings = 0
        self.error = 0
        """The most by which the rank of a quantile can be off."""

    def add(self, values: Array, level: int = 0) -> None:
        """`values` are `[series, N]`."""
        if level == len(self._levels):
            self._levels.append([])
        (waiting := self._levels[level]).append(values)
        if sum(part.shape[1] for part in waiting) > self._rows:
            joined = np.concatenate(waiting, axis=1)
            joined.sort(axis=1, kind="stable" if joined.itemsize == 1 else None)
            count = int(np.count_nonzero(joined == joined, axis=1).max())  # NaNs sort last.
            even = count - count % 2 if 2 * count > self._rows else 0
            self._levels[level] = [joined[:, even:count].copy()]
            if even:
                self._halvings, self.error = self._halvings + 1, self.error + (1 << level)
                # Odd and even ones take turns without a period, so that errors mostly cancel.
                self.add(joined[:, self._halvings.bit_count() % 2 : even : 2].copy(), level + 1)

    def quantiles(self, fractions: Sequence[float], counts: Ints) -> Floats:
        """`[len(fractions), series]`, over each series' first `counts` in order: NaNs sort last."""
        parts = [(part, 1 << level) for level, some in enumerate(self._levels) for part in some]
        weights = np.concatenate([np.full(part.shape[1], weight) for part, weight in parts])
        result = np.full((len(fractions), len(counts)), np.nan)
        for series in np.flatnonzero(counts):
            values = np.concatenate([part[series] for part, _ in parts]).astype(np.float64)
            order = values.argsort()[: max(1, np.count_nonzero(values == values))]
            ranks, ends = np.multiply(fractions, counts[series] - 1), weights[order].cumsum()
            low, high = (
                values[order.take(ends.searchsorted(rank, "right"), mode="clip")]
                for rank in (np.floor(ranks), np.ceil(ranks))
            )
            is_low = (low == high) | np.isinf(low)
            result[:, series] = np.where(is_low, low, low + (high - low) * (ranks % 1))
        return result


MAX_ELEMENTS = 1 << 14

_MAX_CHANNELS = 16


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Of a picture, or of a cloud of points. None if it is grey."""
    is_cloud = len(shape) == 2 and shape[0] > 4 * _MAX_CHANNELS and shape[1] <= _MAX_CHANNELS
    if is_cloud or (len(shape) > 2 and shape[-1] <= 4):
        return len(shape) - 1
    return len(shape) - 3 if len(shape) > 2 and shape[-3] <= _MAX_CHANNELS else None


def stats(
    selection: Selection, paths: str | Iterable[str] | None, quantiles: Iterable[float]
) -> dict[str, dict[str, Any]]:
    fractions = np.atleast_1d(as_array(quantiles))
    if fractions.dtype.kind not in "iuf" or not ((fractions >= 0) & (fractions <= 1)).all():
        raise ArgumentError(f"quantiles must be numbers from 0 to 1, not {quantiles!r}")
    if not selection.num_steps:
        raise ArgumentError("there are no steps to take statistics of")
    schema = _chosen(selection, paths)
    summaries = {name: _Moments(name, column) for name, column in schema.items()}
    # Each value is widened to float64, so a block is sized by its elements.
    size = rows_per_block(sum(8 * math.prod(column.shape) for column in schema.values()))
    with (
        progress_bar(selection.source.storage.url, selection.num_steps, "steps") as bar,
        np.errstate(all="ignore"),
    ):
        for block in blocks(selection, schema, size):
            for name, rows in block.columns.items():
                summaries[name].add(kind_of(schema[name]).to_numpy(rows))
            bar.update(len(block.step))
        found = {name: summary.result(fractions.tolist()) for name, summary in summaries.items()}
    for name, column in schema.items():
        if name in selection.names and not is_image(column):  # An image's are by channel.
            found[name]["names"] = list(selection.names[name])
    return found


def _chosen(selection: Selection, paths: str | Iterable[str] | None) -> Schema:
    paths = None if paths is None else [paths] if isinstance(paths, str) else list(paths)
    chosen = {}
    for name, column in selection.chosen(paths, is_image).items():
        if kind_of(column).is_real and column._row_bytes:
            chosen[name] = column
        elif paths and name in paths:
            raise ArgumentError(f"column {name!r} holds {column}, which has no statistics")
    return chosen


class _Moments:
    """Means and squared deviations are merged block by block, so a large mean costs no digits."""

    def __init__(self, name: str, column: Column) -> None:
        self._shape, self._is_image = column.shape, is_image(column)
        self._axis = axis = channel_axis(column.shape)
        if self._is_image:  # One value a channel, in a shape that broadcasts to a frame.
            self._shape = (
                () if axis is None else (column.shape[axis], *[1] * (len(column.shape) - axis - 1))
            )
        if (series := math.prod(self._shape)) > MAX_ELEMENTS:
            raise TooLargeError(
                f"column {name!r} has {series:,} elements, and statistics take up to "
                f"{MAX_ELEMENTS:,}: leave it out"
            )
        self._sketch, self._total = Sketch(series), 0
        self._count = np.zeros(series, np.int64)
        self._mean, self._squares = np.zeros(series), np.zeros(series)
        self._min, self._max = np.full(series, np.nan), np.full(series, np.nan)

    def add(self, rows: Array) -> None:
        if self._is_image and self._axis is not None:
            rows = np.moveaxis(rows, self._axis + 1, -1)
        series = np.ascontiguousarray(rows.reshape(-1, len(self._count)).T)
        self._sketch.add(series)
        self._min = np.fmin(self._min, np.fmin.reduce(series, axis=1))
        self._max = np.fmax(self._max, np.fmax.reduce(series, axis=1))

        values, is_nan = series.astype(np.float64), series != series
        values[is_nan] = 0
        count = series.shape[1] - np.count_nonzero(is_nan, axis=1)
        mean = values.sum(axis=1) / np.maximum(count, 1)
        values -= mean[:, None]
        values[is_nan] = 0
        share, shift = count / np.maximum(self._count + count, 1), mean - self._mean
        self._squares += np.einsum("ij,ij->i", values, values) + shift**2 * self._count * share
        self._mean = np.where(np.isfinite(shift), self._mean + shift * share, self._mean + mean)
        self._count, self._total = self._count + count, self._total + series.shape[1]

    def result(self, fractions: list[float]) -> dict[str, Any]:
        is_constant = self._min == self._max  # Rounding must not make up a deviation.
        found = {
            "mean": np.where(is_constant | (self._count == 0), self._min, self._mean),
            "std": np.where(is_constant, 0, np.sqrt(self._squares / self._count)),
            "min": self._min,
            "max": self._max,
        }
        for fraction, values in zip(
            fractions, self._sketch.quantiles(fractions, self._count), strict=True
        ):
            exact = {0.0: self._min, 1.0: self._max}.get(fraction)
            found[f"q{100 * fraction:02g}"] = values if exact is None else exact
        found["nans"] = self._total - self._count
        shaped: dict[str, Any] = {key: x.reshape(self._shape)[()] for key, x in found.items()}
        fewest = int(self._count.min(where=self._count > 0, initial=self._total))
        return shaped | {"rank_error": min(1.0, self._sketch.error / fewest)}
