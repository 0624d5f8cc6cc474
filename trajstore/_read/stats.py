"""Statistics of numeric columns, in one pass and bounded memory."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from trajstore._arrays import Array, Bools, Floats, Ints, as_array
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column, Schema
from trajstore._display import progress_bar
from trajstore._read.selection import Selection, read_blocks, rows_per_block
from trajstore.errors import ArgumentError, TooLargeError

MAX_ELEMENTS = 1 << 14
"""The most elements a step that a column may have."""

_MAX_CHANNELS = 16
_LEVEL_VALUES = 1 << 22  # What one level of a sketch holds, over all its series.
_MIN_ROWS, _MAX_ROWS = 512, 1 << 16  # Bounds on what it holds of each series.
EPS = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-23, "float64": 2**-52}

# The words that name a reward, a flag, a counter or a time. The second set has other meanings too,
# as in "index_finger", so it counts only for a column of single numbers.
_BOOKKEEPING_WORDS = re.compile(
    r"\b(reward|rew|discount|done|terminated|termination|truncated|truncation|timeout|mask|flag"
    r"|timestamp|timestep)s?\b"
)
_SCALAR_BOOKKEEPING_WORDS = re.compile(  # The last word counts, so "step height" is none.
    r"\bis [^/.]*$|\b(r|return|return to go|rtg|cont|terminal|success|valid|step|count|counter"
    r"|index|idx|id|episode|t|time|stamp)s?( [mun]?s)?$"
)


def stats(
    selection: Selection, paths: str | Iterable[str] | None, quantiles: Iterable[float]
) -> dict[str, dict[str, Any]]:
    """For each numeric column: its mean, deviation, extremes, quantiles and count of NaNs."""
    fractions = check_quantiles(quantiles)
    if not selection.num_steps:
        raise ArgumentError("there are no steps to take statistics of")
    paths = None if paths is None else [paths] if isinstance(paths, str) else list(paths)
    schema = numeric_columns(selection, paths)
    summaries = {name: Summary(summary_shape(name, column)) for name, column in schema.items()}
    absent = dict.fromkeys(schema, 0)
    # Each value is widened to float64, so a block is sized by its elements.
    size = rows_per_block(sum(8 * math.prod(column.shape) for column in schema.values()))
    with (
        progress_bar(selection.source.storage.url, selection.num_steps, "steps") as bar,
        np.errstate(all="ignore"),
    ):
        for block in read_blocks(selection, selection.with_presence(schema), size):
            for name, column in schema.items():
                rows = block.where_present(name).columns[name]
                summaries[name].add(summary_rows(column, rows))
                absent[name] += len(block.step) - len(rows)
            bar.update(len(block.step))
        found = {name: summary.result(fractions) for name, summary in summaries.items()}
    for name, column in schema.items():
        if column.optional:
            found[name]["absent"] = absent[name]
        found[name] |= about(name, column, selection.names.get(name), name in (paths or ()))
    return found


def check_quantiles(quantiles: Iterable[float]) -> list[float]:
    fractions = np.atleast_1d(as_array(quantiles))
    if fractions.dtype.kind not in "iuf" or not ((fractions >= 0) & (fractions <= 1)).all():
        raise ArgumentError(f"quantiles must be numbers from 0 to 1, not {quantiles!r}")
    return list(fractions.tolist())


def about(name: str, column: Column, labels: list[str] | None, is_named: bool) -> dict[str, Any]:
    """The keys of a column's statistics that do not depend on its values."""
    # An image's statistics are by channel, so the names of its elements do not apply.
    names = {"names": list(labels)} if labels and not kind_of(column).is_image else {}
    eps = EPS.get(column.dtype or "", 0.0)
    return {**names, "eps": eps, "normalize": _should_normalize(name, column, is_named)}


def _should_normalize(name: str, column: Column, is_named: bool) -> bool:
    """Whether `Normalize` takes a column. Rewards, flags, counters and times must be named."""
    if kind_of(column).is_image:
        return column.dtype in (*EPS, "uint8", "uint16")
    if column.dtype not in EPS:
        return False
    if is_named:
        return True
    words = re.sub("_|(?<=[a-z])(?=[A-Z])", " ", name).lower()
    if math.prod(column.shape) == 1 and _SCALAR_BOOKKEEPING_WORDS.search(words):
        return False
    return not _BOOKKEEPING_WORDS.search(words)


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """The axis of an image's channels, or of a point cloud's coordinates. None if it has none."""
    is_cloud = len(shape) == 2 and shape[0] > 4 * _MAX_CHANNELS and shape[1] <= _MAX_CHANNELS
    if is_cloud or (len(shape) > 2 and shape[-1] <= 4):
        return len(shape) - 1
    return len(shape) - 3 if len(shape) > 2 and shape[-3] <= _MAX_CHANNELS else None


def numeric_columns(selection: Selection, paths: list[str] | None) -> Schema:
    """The columns of real numbers under `paths`. Raises if a path names any other column."""
    columns = {}
    for name, column in selection.columns_for(paths).items():
        if kind_of(column).is_real and column._row_bytes:
            columns[name] = column
        elif paths and name in paths:
            raise ArgumentError(f"column {name!r} holds {column}, which has no statistics")
    return columns


def summary_shape(name: str, column: Column) -> tuple[int, ...]:
    """The shape of a column's statistics. An image's are by channel, and broadcast to a frame."""
    shape, axis = column.shape, channel_axis(column.shape)
    if kind_of(column).is_image:
        shape = () if axis is None else (shape[axis], *[1] * (len(shape) - axis - 1))
    check_elements(name, shape)
    return shape


def check_elements(name: str, shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise TooLargeError(
            f"column {name!r} has {math.prod(shape):,} elements, and statistics take up to "
            f"{MAX_ELEMENTS:,}: leave it out"
        )


def summary_rows(column: Column, rows: Array) -> Array:
    """A column's rows as NumPy's numbers, with an image's channels last."""
    numbers, axis = kind_of(column).to_numpy(rows), channel_axis(column.shape)
    if kind_of(column).is_image and axis is not None:
        return np.moveaxis(numbers, axis + 1, -1)
    return numbers


class Summary:
    """The running statistics of each element of some values of one shape.

    Means and squared deviations are merged block by block, so a large mean costs no digits.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, series = shape, math.prod(shape)
        self._sketch, self._total = Sketch(series), np.zeros(series, np.int64)
        self._count = np.zeros(series, np.int64)
        self._mean, self._squares = np.zeros(series), np.zeros(series)
        self._min, self._max = np.full(series, np.nan), np.full(series, np.nan)

    def add(self, rows: Array, where: Bools | None = None) -> None:
        """Add the values in `rows`, whose last axes hold the elements: all, or those `where`."""
        if not rows.size:
            return
        if where is not None:
            rows = np.where(where, rows, np.nan)
            left_out = np.broadcast_to(~where, rows.shape).reshape(-1, len(self._count))
            self._total -= left_out.sum(axis=0)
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
        self._count = self._count + count
        self._total += series.shape[1]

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
        fewest = int(self._count.min(where=self._count > 0, initial=self._total.max()))
        return shaped | {"rank_error": min(1.0, self._sketch.error / max(fewest, 1))}


class Sketch:
    """Approximate quantiles of many series of numbers, in bounded memory.

    A value at level k stands for 2**k of those that were added. When a level is full it is sorted,
    and every other value moves up to the next.
    """

    def __init__(self, series: int) -> None:
        self._rows = min(max(_LEVEL_VALUES // series, _MIN_ROWS), _MAX_ROWS)
        self._levels: list[list[Array]] = []
        self._halvings = 0
        self.error = 0
        """The most by which the rank of a quantile can be off."""

    def add(self, values: Array, level: int = 0) -> None:
        """Add `values`, `[series, N]`."""
        if level == len(self._levels):
            self._levels.append([])
        waiting = self._levels[level]
        waiting.append(values)
        if sum(part.shape[1] for part in waiting) > self._rows:
            joined = np.concatenate(waiting, axis=1)
            joined.sort(axis=1, kind="stable" if joined.itemsize == 1 else None)
            count = int(np.count_nonzero(joined == joined, axis=1).max())  # NaNs sort last.
            even = count - count % 2 if 2 * count > self._rows else 0
            self._levels[level] = [joined[:, even:count].copy()]
            if even:
                self._halvings += 1
                self.error += 1 << level
                # Keep the odd or the even positions, in no regular turn, so that errors cancel.
                self.add(joined[:, self._halvings.bit_count() % 2 : even : 2].copy(), level + 1)

    def quantiles(self, fractions: Sequence[float], counts: Ints) -> Floats:
        """The quantiles, `[len(fractions), series]`. `counts` are the sizes without NaNs."""
        if not self._levels:
            return np.full((len(fractions), len(counts)), np.nan)
        parts = [(part, 1 << level) for level, some in enumerate(self._levels) for part in some]
        weights = np.concatenate([np.full(part.shape[1], weight) for part, weight in parts])
        ranks = np.multiply.outer(fractions, counts - 1)
        if len(self._levels) == 1:  # Nothing was thinned out, so a rank is a position.
            values = np.sort(np.concatenate([part for part, _ in parts], axis=1), axis=1)
            low, high = values[np.arange(len(counts)), _neighbours(ranks)].astype(np.float64)
        else:
            low, high = neighbours = np.full((2, *ranks.shape), np.nan)
            for series in np.flatnonzero(counts):
                values = np.concatenate([part[series] for part, _ in parts])
                order = values.argsort()[: max(1, np.count_nonzero(values == values))]
                at = weights[order].cumsum().searchsorted(_neighbours(ranks[:, series]), "right")
                neighbours[:, :, series] = values[order.take(at, mode="clip")]
        between = low + (high - low) * (ranks % 1)
        result: Floats = np.where((low == high) | np.isinf(low), low, between)
        return result


def _neighbours(ranks: Floats) -> Ints:
    """The whole ranks below and above each of `ranks`, along a new first axis."""
    return np.stack([np.floor(ranks), np.ceil(ranks)]).astype(np.int64)
