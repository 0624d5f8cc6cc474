"""Reads the columns of one run that show where episodes end: flags, ids, counters and lengths.

It reports only exact facts. cuts.py decides from them, and hints.py holds the heuristics.
"""

import math
from collections import Counter
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from trajstore._arrays import Array, Bools, Ints
from trajstore._columns.values import StoredValues
from trajstore._convert.named import ordering, spellings
from trajstore._convert.named.bundle import Bundle, LazyRows
from trajstore._display import format_names, keyword
from trajstore.errors import ArgumentError, CorruptionError

_SMALL_ROW_BYTES = 16 << 10


def step_column(bundle: Bundle) -> LazyRows:
    """A column that has just one row for each step, or else the first of the usual length."""
    for role in ("action", "reward"):
        if name := spellings.first_under(role, bundle.columns):
            return bundle.columns[name]
    counts = Counter(map(len, bundle.columns.values()))
    usual = max(counts, key=lambda length: (counts[length], length))
    return next(rows for rows in bundle.columns.values() if len(rows) in (usual - 1, usual))


def is_label(rows: LazyRows) -> bool:
    """Whether each row is one number or text."""
    if rows.is_scalar or rows.is_pickle or len(rows.shape) > 1 or not len(rows):
        return rows.is_scalar and not rows.is_ragged
    first = rows.read(0, 1)
    return isinstance(first, list) and isinstance(first[0], str)


def has_small_rows(rows: LazyRows) -> bool:
    """Whether it holds numbers that a plan may read: vectors, but no images."""
    row_bytes = math.prod(rows.shape[1:]) * rows.dtype.itemsize
    return rows.dtype.kind in "biuf" and 0 < row_bytes <= _SMALL_ROW_BYTES


def with_nan(rows: LazyRows) -> LazyRows:
    """A column of numbers that always reads as an array, with NaN in the rows that have none."""
    return replace(rows, between=partial(_with_nan, rows), _whole=None)


def _with_nan(rows: LazyRows, start: int, stop: int) -> Array:
    cells = rows.read(start, stop)
    cells = cells.load(rows.label) if isinstance(cells, StoredValues) else cells
    if isinstance(cells, np.ndarray) and cells.dtype != object:
        return cells
    numbers = np.full((stop - start, *rows.shape[1:]), np.nan)
    for at, cell in enumerate(cells):
        if cell is not None:  # A list of another length is there, and so must not look empty.
            fits = np.shape(np.asarray(cell, object)) == rows.shape[1:]
            numbers[at] = np.asarray(cell, float) if fits else np.inf
    return numbers


class Steps:
    """A run's columns that have one row for each step. `source` names the run in errors."""

    def __init__(self, run: Bundle, source: object) -> None:
        self.run, self.source = run, source
        self.count = len(step_column(run))
        self.columns = {name: x for name, x in run.columns.items() if len(x) == self.count}
        self._named: dict[tuple[str, ...], list[str]] = {}
        # A start flag that is saved after each step has one row more, for the step to come.
        for name in spellings.all_named("first", run.columns):
            self.trim_extra_row(name)

    def trim_extra_row(self, name: str) -> None:
        """Counts a flag that has one row too many among the columns, without its last row."""
        rows = self.run.columns[name]
        if len(rows) == self.count + 1 and rows.is_scalar:
            self.columns[name] = replace(rows, shape=(self.count, *rows.shape[1:]), _whole=None)

    def named(self, *roles: str) -> list[str]:
        """The columns with these roles. Those in a group such as `info` count if no other does."""
        if roles not in self._named:
            found = spellings.all_of(roles, self.columns)
            self._named[roles] = found or [
                self._nested[key] for key in spellings.all_of(roles, self._nested)
            ]
        return self._named[roles]

    @cached_property
    def _nested(self) -> dict[str, str]:
        """By their last keys, the columns in groups other than observations and actions."""
        following = tuple(spellings.next_paths(self.columns).values())
        return {
            name.rpartition("/")[2]: name
            for name in reversed(self.columns)
            if "/" in name
            and not name.startswith(following)
            and not spellings.all_of(("observation", "action"), name.split("/")[:1])
        }

    def asked_for(self, argument: str, name: str) -> str:
        """The column that a keyword names, by its name in the source or in a store."""
        columns = self.run.columns
        roles = [name] if name in (*spellings.RENAMED, "done") else []
        if found := [name] if name in columns else spellings.all_of(roles, columns):
            return found[0]
        advice = ". A number cuts at the environment's step limit" if argument == "ends" else ""
        raise ArgumentError(
            f"{keyword(argument)} names {name!r}, but {self.source} has only "
            f"{format_names(columns)}{advice}"
        )

    def values(self, name: str) -> Array:
        """The values of a column that has one number or text in each row."""
        cells = self.columns.get(name, self.run.columns[name]).whole()
        return np.ravel(cells.load(name) if isinstance(cells, StoredValues) else cells)

    def values_without_gaps(self, name: str) -> Array:
        """The `values` of a label or a counter, which every row must have."""
        if (values := self.values(name)).dtype == object:  # With a gap, numbers are read as JSON.
            raise CorruptionError(f"{name!r} in {self.source} is empty in some row")
        is_empty = values == "" if values.dtype.kind == "U" else values != values
        if is_empty.any() and not is_empty.all():
            raise ArgumentError(
                f"{name!r} in {self.source} is empty in row {is_empty.argmax():,}, so that step "
                "belongs nowhere. Give every row its label"
            )
        return values

    def is_flag(self, name: str) -> bool:
        rows = self.columns[name]
        if rows.dtype.kind not in "biuf":
            words = {*spellings.TRUE_WORDS, *spellings.FALSE_WORDS}
            return is_label(rows) and all(str(x).lower() in words for x in rows.whole())
        allowed = (0, 1, 2) if name.endswith("step_type") else (0, 1)
        return bool(np.isin(np.nan_to_num(self._numbers(name).whole()), allowed).all())

    def _numbers(self, name: str) -> LazyRows:
        rows = self.columns[name]
        is_plain = rows.dtype.kind not in "biuf" or isinstance(rows.whole(), np.ndarray)
        return rows if is_plain else with_nan(rows)

    def flags(self, *roles: str) -> list[str]:
        return [name for name in self.named(*roles) if self.is_flag(name)]

    def any_set(self, names: list[str]) -> Bools:
        is_set = np.zeros(self.count, bool)
        for name in names:
            is_set |= self._numbers(name).flags(name)
        return is_set

    @cached_property
    def end_flags(self) -> list[str]:
        names = self.flags(*spellings.END_FLAGS)
        if self.is_compact:
            return ["valids"]
        # d3rlpy's own rule: its `terminals` may mark a lost life, and only this flag cuts.
        return ["episode_terminals"] if "episode_terminals" in names else names

    @cached_property
    def is_compact(self) -> bool:
        """As OGBench: `valids` is 0 on each last row, and `terminals` is 1 there and one before."""
        if not all(name in self.columns and self.is_flag(name) for name in ("valids", "terminals")):
            return False
        is_last = self.any_set(["valids"])
        last_two = is_last | np.roll(is_last, -1)
        return bool(is_last[-1]) and np.array_equal(self.any_set(["terminals"]), last_two)

    @cached_property
    def is_flagged(self) -> Bools:
        return self.any_set(self.end_flags)

    def label(self, role: str) -> str | None:
        return next((name for name in self.named(role) if is_label(self.columns[name])), None)

    @cached_property
    def counter(self) -> str | None:
        """A column of whole numbers that is named as a step's number is."""
        names = [name for name in self.named("counter") if self.columns[name].is_scalar]
        return next(
            (name for name in names if (self.values_without_gaps(name) % 1 == 0).all()), None
        )

    def restarts(self, order: Ints) -> dict[str, Bools]:
        """For each counter or clock that otherwise rises: after which rows it begins again."""
        found = {}
        for name in filter(None, [self.counter, *self.named("clock")]):
            if math.prod(self.columns[name].shape[1:]) != 1:
                continue
            if (values := self.values(name)[order]).dtype.kind not in "iufmM":
                continue
            rises = values[1:] > values[:-1]
            is_back = ~rises if name == self.counter else ~rises & (values[1:] == values[0])
            if (rises | is_back).all() and rises.sum() >= is_back.sum():
                found[name] = np.append(is_back, True)
        return found

    def listed_stops(self, name: str, role: str) -> Ints | None:
        """From the episodes' lengths, or the rows between them, if those fit the steps."""
        rows = self.run.columns[name]
        if not rows.is_scalar or len(rows) >= self.count > 1 or rows.dtype.kind == "b":
            return None
        if ((values := self.values(name)) % 1 != 0).any():
            return None
        numbers = values.astype(np.int64)
        stops = numbers.cumsum() if role == "lengths" else numbers[numbers > 0]
        if role == "splits" and "end" in name and self.count - 1 in stops[-1:]:
            stops = numbers + 1  # They are the last rows, and not those after.
        elif role == "splits" and self.count not in stops[-1:]:
            stops = np.append(stops, self.count)
        fits = self.count in stops[-1:] and (np.diff(stops, prepend=0) > 0).all()
        return stops if fits else None

    def stops_among_finals(self, name: str) -> Ints | None:
        """From a start flag that has a row for each observation, the final ones too."""
        rows = self.run.columns[name]
        if len(rows) <= self.count + 1 or not rows.is_scalar:
            return None
        starts = np.flatnonzero(rows.flags(name))
        lengths = np.diff(starts, append=len(rows)) - 1
        fits = lengths.sum() == self.count and (lengths > 0).all() and starts[0] == 0
        return lengths.cumsum() if fits else None

    @cached_property
    def extra_observations(self) -> int:
        """How many rows the observations have beyond the steps."""
        name = spellings.first_under("observation", self.run.columns)
        return len(self.run.columns[name]) - self.count if name else 0

    @cached_property
    def obs_and_next(self) -> ordering.Pair | None:
        """Observations and the source's copy of them a step later. Images are a last resort."""
        small = {name: rows for name, rows in self.columns.items() if has_small_rows(rows)}
        pair = ordering.observation_pair(small)
        if pair is None and not self.named("episode", "first", "counter", *spellings.END_FLAGS):
            pair = ordering.observation_pair(self.columns)
        return pair and (with_nan(pair[0]), with_nan(pair[1]))

    def next_differs(self, order: Ints, is_stated: Bools) -> Bools | None:
        """After which rows the next observation does not follow. None if it seldom does.

        The rows after which `is_stated` ends an episode have no say in that.
        """
        if self.obs_and_next is None:
            return None
        differs = np.append(~ordering.follows(self.obs_and_next, order), True)
        return differs if 2 * differs[~is_stated].sum() <= (~is_stated).sum() else None
