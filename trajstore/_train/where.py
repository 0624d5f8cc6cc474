"""The slices that start where a bool column is true.

The column is read once, and only its *stretches* are kept: the runs of steps at which it is true.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from trajstore._arrays import Bools, Ints, find, run_lengths, run_starts
from trajstore._checksums import crc32c
from trajstore._columns.encodings import Encodings
from trajstore._columns.schema import Column, is_under
from trajstore._display import format_names
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._read.renaming import HIDDEN
from trajstore._read.selection import Selection, read_steps, rows_per_block
from trajstore._train.slices import Slices
from trajstore.errors import ArgumentError, MissingColumnError


@dataclass(frozen=True, eq=False)
class ChosenSlices(Slices):
    """The slices that a window's `where` chooses. `spans` counts only those."""

    candidates: Slices
    """The slices that there would be without `where`."""
    key: str
    """The column's key, under which no step ever changes its value."""
    stretches: Table
    """For each stretch, in order: its episode's `id`, its first step `start`, and its `stop`."""
    runs: Table
    """For each stretch with slices: its `episode`'s position, and the columns of `spans`."""

    @classmethod
    def among(cls, candidates: Slices, selection: Selection, older: Slices | None) -> Self:
        """Choose among `candidates`. Steps that `older` slices have seen are not read again."""
        window, episodes, spans = candidates.window, candidates.episodes, candidates.spans
        name, _ = selection.find_column(str(window.where))
        key = selection.state.key_of(name)
        known = older if isinstance(older, ChosenSlices) and older.key == key else None
        stretches = _find_stretches(selection, name, known)

        # Each stretch has the candidates from the `low`-th to the `high`-th of its episode.
        at = episodes.id.searchsorted(stretches.id)
        first, count = spans.first[at], spans.end[at] - spans.begin[at]
        low = (-((first - stretches.start) // window.stride)).clip(0, count)
        high = (-((first - stretches.stop) // window.stride)).clip(0, count)
        low[stretches.start == episodes.start[at]] = 0  # Padding repeats the first step's value.
        end = (high - low).cumsum()
        runs = Table(episode=at, first=first + low * window.stride, begin=end - high + low, end=end)
        runs = runs.where(high > low)

        bounds = np.append(0, runs.end)[runs.episode.searchsorted(np.arange(len(episodes) + 1))]
        spans = spans.replace(begin=bounds[:-1], end=bounds[1:])
        return cls(window, episodes, spans, candidates, key, stretches, runs)

    @property
    def unfiltered(self) -> Slices:
        return self.candidates

    @property
    def num_runs(self) -> int:
        return len(self.runs)

    @property
    def digest(self) -> int:
        return crc32c(np.concatenate([[super().digest], *self.runs.columns.values()]).tobytes())

    def address(self, numbers: Ints) -> tuple[Ints, Ints]:
        run, starts = self._address_in(self.runs, numbers)
        return self.runs.episode[run], starts

    @cached_property
    def _run_numbers(self) -> Ints:
        """For each run, the number of its first slice among the candidates."""
        return self._candidate_numbers(self.runs.episode, self.runs.first)

    def _candidate_numbers(self, positions: Ints, starts: Ints) -> Ints:
        spans = self.candidates.spans
        nth = (starts - spans.first[positions]) // self.window.stride
        return np.asarray(spans.begin[positions] + nth)

    def has(self, positions: Ints, starts: Ints) -> Bools:
        """Which of the candidates at `starts` of the episodes at `positions` are chosen."""
        if not self.count:
            return np.zeros(len(starts), bool)
        numbers, runs = self._candidate_numbers(positions, starts), self.runs
        run = self._run_numbers.searchsorted(numbers, "right") - 1
        is_inside = numbers - self._run_numbers[run] < runs.end[run] - runs.begin[run]
        return np.asarray((run >= 0) & is_inside)


def _find_stretches(selection: Selection, name: str, known: ChosenSlices | None) -> Table:
    """The stretches of a column, from those that are `known` and from reading the other steps."""
    episodes, none = selection.episodes, np.zeros(0, np.int64)
    parts, unread = [(none, none, none)], episodes.start.copy()
    if known is not None:
        at, is_known = find(known.episodes.id, episodes.id)
        # A restore may have brought back an episode's first steps.
        is_known[is_known] = known.episodes.start[at[is_known]] <= episodes.start[is_known]
        unread[is_known] = known.episodes.stop[at[is_known]]
        unread = unread.clip(episodes.start, episodes.stop)
        at, remains = find(episodes.id, known.stretches.id)
        at, old = at[remains], known.stretches.where(remains)
        start, stop = np.maximum(old.start, episodes.start[at]), np.minimum(old.stop, unread[at])
        parts.append((old.id[start < stop], start[start < stop], stop[start < stop]))
    if not is_awaited(selection.state, name):
        schema = {name: _column(selection, name)}
        ends, size = (episodes.stop - unread).cumsum(), rows_per_block(1)
        total = int(ends.max(initial=0))
        for first in range(0, total, size):
            rows = np.arange(first, min(first + size, total))
            at = ends.searchsorted(rows, "right")
            ids, steps = episodes.id[at], rows + episodes.stop[at] - ends[at]
            is_true = read_steps(selection, schema, ids, steps).columns[name].ravel()
            parts.append(_joined(ids[is_true], steps[is_true], steps[is_true] + 1))
    ids, starts, stops = map(np.concatenate, zip(*parts, strict=True))
    order = ids.argsort(kind="stable")
    ids, starts, stops = _joined(ids[order], starts[order], stops[order])
    return Table(id=ids, start=starts, stop=stops)


def _joined(ids: Ints, starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints]:
    """Stretches, of which those that touch have become one."""
    gaps = starts - (stops - starts).cumsum() + (stops - starts)  # The steps left out so far.
    firsts = run_starts(ids, gaps)
    return ids[firsts], starts[firsts], stops[firsts + run_lengths(firsts, len(ids)) - 1]


def is_awaited(state: State, name: str) -> bool:
    """Whether the store has no columns yet, or this optional one has yet to get its first value."""
    declared = Encodings({}, {}).over(state.settings.pending_encodings)
    is_new = not any(is_under(column, name) for column in state.schema)
    return not state.schema or (is_new and declared.is_optional(name))


def _column(selection: Selection, name: str) -> Column:
    """The column that `where` names, which the view need not select."""
    schema = selection.state.schema
    flags = [x for x, column in schema.items() if column.dtype == "bool" and column._is_array]
    flags = [x for x in flags if schema[x]._row_bytes == 1]
    shown = format_names([x.lstrip(HIDDEN) for x in flags])
    if name not in schema:
        others = f"its bool columns are {shown}" if flags else "it has no bool column"
        raise MissingColumnError(
            f"where={name!r} is no column of the store: {others}. A view sees a column that was "
            "added after it only once it is refreshed"
        )
    if name not in flags:
        raise ArgumentError(
            f"where={name.lstrip(HIDDEN)!r} must have one bool a step, not {schema[name].dtype} "
            f"of shape {schema[name].shape}. Make such a column with add_columns"
        )
    return schema[name]
