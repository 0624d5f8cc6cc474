"""Statistics of the values that a dataset's batches hold."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from trajstore._arrays import Array, Bools, Ints, integer
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import PRESENT, Column, Schema, expand
from trajstore._display import progress_bar
from trajstore._read import stats
from trajstore._read.selection import BLOCK_BYTES
from trajstore._read.source import Allocate
from trajstore._system import THREADS
from trajstore._train.batch import BatchLayout, Leaves
from trajstore._train.slices import DatasetSnapshot, Draw, Whole
from trajstore.errors import ArgumentError

_FAILURE_CHANCE = 0.01  # The chance that a sample's ranks are off by more than `rank_error`.
_MAX_PICKS = 1 << 20  # Slices that are numbered at a time.


class _MeasuredDataset(Protocol):
    """The part of a `ViewDataset` that statistics use."""

    def _layout_for(self) -> BatchLayout: ...

    def _read_leaves(
        self, draw: Draw, empty: Allocate, threads: int, only: Sequence[str]
    ) -> tuple[BatchLayout, Leaves]: ...


def dataset_stats(
    members: Sequence[_MeasuredDataset],
    snapshot: DatasetSnapshot,
    paths: str | Iterable[str] | None,
    quantiles: Iterable[float],
    per_step: bool,
    max_slices: int | None,
) -> dict[str, dict[str, Any]]:
    fractions = stats.check_quantiles(quantiles)
    snapshot.check_not_empty()
    total = snapshot.population.count
    count = total if max_slices is None else min(total, integer("max_slices", max_slices, least=1))
    if per_step and snapshot.population.episode_window:
        raise ArgumentError("per_step needs slices of one length, and these are whole episodes")
    paths = None if paths is None else [paths] if isinstance(paths, str) else list(paths)
    schemas = _columns_by_member(snapshot, paths)
    summaries = {
        name: _ColumnSummary(name, [x[name] for x in schemas if name in x], per_step)
        for schema in schemas
        for name in schema
    }
    with progress_bar("statistics", count, "slices") as bar, np.errstate(all="ignore"):
        for member, leaves in _read_slices(members, snapshot, schemas, count):
            for name, column in schemas[member].items():
                summaries[name].add(column, leaves)
            bar.update(len(leaves["_episode"]))
        found = {name: x.result(fractions, count < total) for name, x in summaries.items()}
    for name, summary in summaries.items():
        labels = [x.names.get(name) for x in snapshot.selections if name in x.schema]
        names = labels[0] if all(x == labels[0] for x in labels) else None
        found[name] |= stats.about(name, summary.column, names, is_named=name in (paths or ()))
    return found


def _columns_by_member(snapshot: DatasetSnapshot, paths: list[str] | None) -> list[Schema]:
    """The columns that `paths` name in each member. A member need not have them all."""
    if paths is None:
        return [stats.numeric_columns(x, None) for x in snapshot.selections]
    known = dict.fromkeys(name for selection in snapshot.selections for name in selection.schema)
    named = {path: set(expand(path, known)) for path in paths}
    return [
        stats.numeric_columns(x, [path for path in paths if not named[path].isdisjoint(x.schema)])
        for x in snapshot.selections
    ]


def _sample_numbers(total: int, count: int) -> Iterator[Ints]:
    """The numbers of `count` slices, rising: a random one from each of `count` equal runs."""
    generator = np.random.default_rng(0)
    for first in range(0, count, _MAX_PICKS):
        runs = np.arange(first, min(first + _MAX_PICKS, count))
        if count < total:
            runs = ((runs + generator.random(len(runs))) * (total / count)).astype(np.int64)
        yield runs.clip(max=total - 1)


def _read_slices(
    members: Sequence[_MeasuredDataset],
    snapshot: DatasetSnapshot,
    schemas: list[Schema],
    count: int,
) -> Iterator[tuple[int, Leaves]]:
    """`count` slices in batches of bounded size, each with the index of its member."""
    population = snapshot.population
    for numbers in _sample_numbers(population.count, count):
        for index, draw in snapshot.request(population.pick(numbers)).draws.items():
            member, names = members[index], list(schemas[index])
            if not names:
                continue
            sizes = np.full(len(draw.starts), member._layout_for().only(names).peak_bytes)
            if isinstance(window := population.members[index].window, Whole):
                sizes *= window.lengths(draw.starts, draw.stops)
            rows = (-sizes).argsort(kind="stable")  # Episodes are padded to a batch's longest.
            while len(rows):
                size = max(1, BLOCK_BYTES // sizes[rows[0]])
                some, rows = draw.take(rows[:size]), rows[size:]
                yield index, member._read_leaves(some, np.empty, THREADS, only=names)[1]


class _ColumnSummary:
    """The running statistics of one column, over all steps of the slices or for each.

    `columns` are those of a mixture's members. Vectors count as padded to the widest.
    """

    def __init__(self, name: str, columns: list[Column], per_step: bool) -> None:
        self._name, self._per_step = name, per_step
        widest = max(columns, key=lambda x: x.shape)
        coarsest = max(columns, key=lambda x: stats.EPS.get(x.dtype or "", 0))
        self.column = replace(widest, dtype=coarsest.dtype)
        shapes = {stats.summary_shape(name, x) for x in columns}
        is_image = kind_of(widest).is_image
        if len(shapes) > 1 and (is_image or any(len(x) != 1 for x in shapes)):
            raise ArgumentError(f"the members differ in the shape of {name!r}: {sorted(shapes)}")
        if per_step and is_image:
            raise ArgumentError(f"{name!r} holds images, which have no statistics per step")
        self._shape = max(shapes)
        self._summary: stats.Summary | None = None
        self._steps: tuple[int, ...] = ()
        self._absent: int | None = None
        self._slices: dict[int, Any] = {}
        """By the number of elements: how many slices had a value, in all or at each step."""

    def add(self, column: Column, leaves: Leaves) -> None:
        name, values = self._name, leaves[self._name]
        is_counted: Bools = leaves[f"_masks/{name}" if f"_masks/{name}" in leaves else "_mask"]
        if (present := leaves.get(PRESENT + name)) is not None:
            self._absent = (self._absent or 0) + int((is_counted & ~present).sum())
            is_counted = is_counted & present
        steps = is_counted.shape[1:] if self._per_step else ()
        if self._summary is None:
            stats.check_elements(name, (*steps, *self._shape))
            self._summary, self._steps = stats.Summary((*steps, *self._shape)), steps
        if steps != self._steps:
            raise ArgumentError(f"per_step needs as many steps of {name!r} in every member")

        if self._per_step:
            rows = stats.summary_rows(column, values.reshape(-1, *values.shape[2:]))
            rows = rows.reshape(*is_counted.shape, *rows.shape[1:])
            is_value = is_counted.reshape(is_counted.shape + (1,) * len(self._shape))
        else:
            rows, is_value = stats.summary_rows(column, values[is_counted]), np.ones((), bool)
        width = math.prod(stats.summary_shape(name, column))
        if width < math.prod(self._shape):
            rows, is_value = self._widened(rows), is_value & (np.arange(self._shape[0]) < width)
        self._summary.add(rows, None if is_value.all() else is_value)
        slices = is_counted.sum(axis=0) if self._per_step else is_counted.any(axis=1).sum()
        self._slices[width] = self._slices.get(width, 0) + slices

    def _widened(self, rows: Array) -> Array:
        return np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, self._shape[0] - rows.shape[-1])])

    def result(self, fractions: list[float], is_sample: bool) -> dict[str, Any]:
        found = (self._summary or stats.Summary(self._shape)).result(fractions)
        # The last element of the widest vectors rests on the fewest slices.
        slices = np.asarray(self._slices[max(self._slices)] if self._slices else 0)
        fewest = int(slices[slices > 0].min()) if slices.any() else 0
        if is_sample:  # Hoeffding's bound, with each slice as one observation.
            error = math.sqrt(math.log(2 / _FAILURE_CHANCE) / (2 * fewest)) if fewest else 1
            found["rank_error"] = min(1.0, found["rank_error"] + error)
            found["sampled"] = fewest
        return found if self._absent is None else found | {"absent": self._absent}
