"""A run of steps, and which of its columns are flags, labels and counters."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from trajstore._arrays import Array, Bools, Ints
from trajstore._convert.named import ordering, runs, spellings
from trajstore._convert.named.bundle import Bundle, LazyRows
from trajstore._display import format_names, keyword
from trajstore.errors import ArgumentError, CorruptionError


class RunSteps:
    """A run, and what its columns tell of its episodes."""

    def __init__(self, run: Bundle, source: object) -> None:
        self.run, self.source = run, source
        self.count = len(runs.anchor(run))
        self.columns = {name: x for name, x in run.columns.items() if len(x) == self.count}
        self.pair = ordering.observation_pair(self.columns)
        # A loop that notes whether the next step will be a first one notes that once too often.
        for name in spellings.all_named("first", run.columns):
            self.admit(name)

    def admit(self, name: str) -> None:
        """Counts a flag that has one row too many among the columns, without its last row."""
        rows = self.run.columns[name]
        if len(rows) == self.count + 1 and rows.is_scalar:
            self.columns[name] = replace(rows, shape=(self.count, *rows.shape[1:]), _whole=None)

    def values(self, name: str) -> Array:
        return np.ravel(self.columns.get(name, self.run.columns[name]).whole())

    def without_gaps(self, name: str) -> Array:
        """The `values` of a label or a counter. With a gap, whole numbers are read as JSON."""
        if (values := self.values(name)).dtype == object:
            raise CorruptionError(f"{name!r} in {self.source} is empty in some row")
        return values

    def flags(self, *roles: str) -> list[str]:
        return [name for name in spellings.all_of(roles, self.columns) if self.is_flag(name)]

    def is_flag(self, name: str) -> bool:
        rows = self.columns[name]
        if rows.dtype.kind not in "biuf":
            return is_label(rows) and {str(x).lower() for x in rows.whole()} <= {"true", "false"}
        allowed = (0, 1, 2) if name == "step_type" else (0, 1)
        return bool(np.isin(np.nan_to_num(rows.whole()), allowed).all())

    def any_set(self, names: list[str]) -> Bools:
        is_set = np.zeros(self.count, bool)
        for name in names:
            is_set |= self.columns[name].flags(name)
        return is_set

    def label_column(self, role: str) -> str | None:
        named = spellings.all_named(role, self.columns)
        return next((name for name in named if is_label(self.columns[name])), None)

    @cached_property
    def counter(self) -> str | None:
        """A column of whole numbers that is named as a step's number is."""
        for name in spellings.all_named("counter", self.columns):
            if self.columns[name].is_scalar and (self.without_gaps(name) % 1 == 0).all():
                return name
        return None

    def listed_stops(self, name: str, role: str) -> Ints | None:
        """From the episodes' lengths, or the rows between them, if those fit the steps."""
        rows = self.run.columns[name]
        if not rows.is_scalar or rows.dtype.kind == "b" or len(rows) >= self.count > 1:
            return None
        numbers = self.values(name).astype(np.int64)
        stops = numbers.cumsum() if role == "lengths" else numbers[numbers > 0]
        if role == "splits" and "end" in name and self.count - 1 in stops[-1:]:
            stops = numbers + 1  # They are the last rows, and not those after.
        elif role == "splits" and self.count not in stops[-1:]:
            stops = np.append(stops, self.count)
        fits = self.count in stops[-1:] and (np.diff(stops, prepend=0) > 0).all()
        return stops if fits else None


def is_label(rows: LazyRows) -> bool:
    if rows.is_scalar or rows.is_pickle or len(rows.shape) > 1:
        return rows.is_scalar
    first = rows.read(0, 1)
    return isinstance(first, list) and isinstance(first[0], str)


def named_column(steps: RunSteps, argument: str, name: str) -> str:
    """A column by its name in the source, or by the one that it gets in a store."""
    columns = steps.run.columns
    synonyms = spellings.all_named(name, columns) if name in spellings.RENAMED else []
    found = [name] if name in columns else synonyms
    if not found:
        advice = ". A number cuts at the environment's step limit" if argument == "ends" else ""
        raise ArgumentError(
            f"{keyword(argument)} names {name!r}, but {steps.source} has only "
            f"{format_names(columns)}{advice}"
        )
    if argument == "episode_by" and not (found[0] in steps.columns and is_label(columns[found[0]])):
        raise ArgumentError(
            f"{keyword(argument)} needs one number or text a step; {name!r} has not"
        )
    return found[0]
