"""The viewer's table of episodes: its background quality check, its search, and its pages."""

import math
import operator
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from trajstore._arrays import Array
from trajstore._columns.kinds import kind_of
from trajstore._display import format_names
from trajstore._format.table import Table
from trajstore._read import quality
from trajstore._read.episode_table import COMPUTED_COLUMNS, AttributeColumns
from trajstore._read.quality import Measurer
from trajstore._read.selection import Selection, digest_of
from trajstore._system import Lock
from trajstore.errors import ArgumentError, CorruptionError, MissingEpisodeError


class Flag(NamedTuple):
    label: str
    meaning: str


PAGE_ROWS = 40
FLAGS = {
    "damaged": Flag("damaged", "Some of its data cannot be read."),
    "has_nan": Flag("NaN", "A number in it is NaN or infinite."),
    "frozen_camera": Flag("frozen camera", "A camera shows one picture for a quarter of it."),
    "action_jump": Flag("jump in actions", "An action changes far more in one step than usual."),
    "little_movement": Flag("little movement", "It moves less than a fifth of what is usual."),
    "idle_beginning": Flag("idle beginning", "Nothing moves in its first tenth, or longer."),
    "unusual_length": Flag("unusual length", "It is far shorter or longer than the others."),
}

_FIRST_LABELS = ("length", "total_reward", "verdict")
_MAX_COLUMNS = 24
_COMPARED_ROWS = 1000
_BINS = 30
_MAX_SEARCH_LENGTH = 1000
_TERM = re.compile(
    r"""
    (?: ("[^"]+" | [^\s<>=!"]+) \s* (<=|>=|!=|==|<|>|=) \s* )?  # An optional label and operator,
    (?: "([^"]*)"? | (\S+) )                                    # then quoted text or a word.
    """,
    re.VERBOSE,
)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_AUTO_CHECK_BYTES = 4 << 30
"""A store on a disk is checked unasked if the check decodes no more than this."""
_MAX_SAMPLE_TRIES = 32
_MEASUREMENT_COLUMNS = [*quality.NAMES, "damaged", "start", "stop"]


class CheckProgress(NamedTuple):
    checked: int
    is_running: bool
    failure: str | None


class _CheckResults(NamedTuple):
    key: tuple[int, int]
    """The state's number and the checker's revision."""
    flags: pd.DataFrame
    is_pending: Array
    """Whether each episode has yet to be measured."""


class Checker:
    """Measures each episode once, on a background thread, to find its flags. Thread-safe."""

    def __init__(self) -> None:
        self.revision = 0
        """A counter that rises whenever the flags or the progress change."""
        self._lock = Lock()
        self._measurements: list[pd.DataFrame] = []
        self._columns: object = None
        """The stored columns that `_measurements` were measured on."""
        self._results: _CheckResults | None = None
        self._is_requested = False
        self._is_running = False
        self._failure: str | None = None

    def check(self, selection: Selection, *, is_requested: bool = False) -> None:
        """Start to measure the new and changed episodes, unless a check is running.

        A large or remote store is checked only once a call has had `is_requested`.
        """
        with self._lock:
            if is_requested:
                self._is_requested, self._failure = True, None
            if self._is_running or not self._may_run(selection):
                return
            is_pending = self._current_results(selection).is_pending
            if is_pending.any():
                self._is_running = True
                pending = selection.episodes.rows(is_pending)
                threading.Thread(target=self._run, args=(selection, pending), daemon=True).start()

    def progress(self, selection: Selection) -> CheckProgress:
        with self._lock:
            is_pending = self._current_results(selection).is_pending
            is_running = bool(is_pending.any()) and self._may_run(selection)
            return CheckProgress(int((~is_pending).sum()), is_running, self._failure)

    def flags(self, selection: Selection) -> pd.DataFrame:
        """A row of flags for each episode. Until it is measured, only its length is judged."""
        with self._lock:
            return self._current_results(selection).flags

    def _may_run(self, selection: Selection) -> bool:
        return self._failure is None and (self._is_requested or _is_cheap_to_check(selection))

    def _current_results(self, selection: Selection) -> _CheckResults:
        key = selection.state.number, self.revision
        if self._results is None or self._results.key != key:
            known = self._current_measurements(selection)
            found = {name: known[name].to_numpy() for name in quality.NAMES}
            flags = quality.flag_episodes(selection.episodes, found)
            flags["damaged"] = known.damaged == 1
            flags["flagged"] |= flags.damaged
            self._results = _CheckResults(key, flags, known.start.isna().to_numpy())
        return self._results

    def _current_measurements(self, selection: Selection) -> pd.DataFrame:
        """A row for each episode. It is NaN if the episode is unmeasured, or has changed since."""
        if self._columns != selection.state.stored:
            self._columns, self._measurements = selection.state.stored, []
        measured = pd.DataFrame(columns=_MEASUREMENT_COLUMNS, dtype=float)
        if self._measurements:
            measured = pd.concat(self._measurements)
            measured = measured[~measured.index.duplicated(keep="last")]
            self._measurements = [measured]
        episodes = selection.episodes
        known = measured.reindex(episodes.id)
        is_current = (known.start == episodes.start) & (known.stop == episodes.stop)
        return known.where(is_current, axis=0)

    def _run(self, selection: Selection, pending: Table) -> None:
        failure = None
        try:
            measurer = _make_measurer(selection)
            for group in measurer.groups(pending):
                found = _measure(measurer, group)
                with self._lock:
                    if self._columns == selection.state.stored:
                        self._measurements.append(found)
                    self.revision += 1
        except Exception as error:
            # Keep the failure for the page to show, or each poll would start and fail again.
            failure = str(error)
        with self._lock:
            self._is_running, self._failure = False, failure
            self.revision += 1


def _make_measurer(selection: Selection) -> Measurer:
    """A `Measurer`, which reads a sample. If that hits damage, halves of the store are tried."""
    candidates, failure = [selection.episodes], None
    for episodes in candidates:
        try:
            return Measurer(replace(selection, kept=episodes))
        except CorruptionError as error:
            failure = failure or error
            middle = len(episodes) // 2
            if middle and len(candidates) < _MAX_SAMPLE_TRIES:
                candidates += [episodes.window(0, middle), episodes.window(middle)]
    raise CorruptionError(str(failure))


def _measure(measurer: Measurer, episodes: Table) -> pd.DataFrame:
    """A row of measurements for each episode. Unreadable ones are found by bisection."""
    extents = {"start": episodes.start, "stop": episodes.stop}
    try:
        found = measurer.measure(episodes) | {"damaged": np.zeros(len(episodes))}
    except (CorruptionError, MissingEpisodeError) as error:
        if middle := len(episodes) // 2:
            halves = episodes.window(0, middle), episodes.window(middle)
            return pd.concat([_measure(measurer, half) for half in halves])
        found = {"damaged": np.array([isinstance(error, CorruptionError)])}
    return pd.DataFrame(found | extents, episodes.id, _MEASUREMENT_COLUMNS).astype(float)


def _is_cheap_to_check(selection: Selection) -> bool:
    size = 0
    for column in selection.schema.values():
        if quality.is_camera(column):
            size += column._row_bytes * quality.FRAMES * selection.num_episodes
        elif quality.holds_numbers(column):
            size += column._row_bytes * selection.num_steps
    return size <= _AUTO_CHECK_BYTES and not selection.source.storage.is_remote


@dataclass(frozen=True)
class Query:
    """The search, flag filter, order and page that a URL's query string asks for."""

    search: str = ""
    flag: str = ""
    sort: str | None = None
    """A column's label. None sorts by id."""
    order: str = "rising"
    page: int = 1

    @classmethod
    def parse(cls, args: Any) -> Self:
        return cls(
            search=args.get("search", "")[:_MAX_SEARCH_LENGTH],
            flag=args.get("flag", ""),
            sort=args.get("sort"),
            order=args.get("order", "rising"),
            page=max(1, args.get("page", 1, type=int)),
        )

    def args(self, **changes: Any) -> dict[str, Any]:
        """The URL parameters of this query with `changes` applied. Defaults are left out."""
        values, defaults = asdict(replace(self, **changes)), asdict(Query())
        return {name: value for name, value in values.items() if value != defaults[name]}


class Searcher:
    """Filters and sorts a table that has a row for each episode, indexed by id."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table

    def search(self, query: Query, flags: pd.DataFrame) -> pd.DataFrame:
        is_kept = np.ones(len(self.table), bool)
        if query.flag in flags:
            is_kept &= flags[query.flag].to_numpy(bool)
        for label, sign, quoted, word in _TERM.findall(query.search):
            text = (quoted or word).lower()
            if label:
                matches = self._compare(label.strip('"'), sign, text)
            else:
                matches = self._texts.str.contains(text, regex=False)
            is_kept &= matches.to_numpy(bool)
        table, is_rising = self.table[is_kept], query.order == "rising"
        if query.sort in table:
            return table.sort_values(query.sort, ascending=is_rising, kind="stable", key=_sort_key)
        return table if is_rising else table[::-1]

    @cached_property
    def _texts(self) -> pd.Series:
        """Each episode's id and attributes, in lower case."""
        texts = self.table.index.to_series().astype(str)
        for label in self.table.columns.difference(list(COMPUTED_COLUMNS)):
            texts += "\n" + _lower(self.table[label])
        return texts

    def _compare(self, label: str, sign: str, text: str) -> pd.Series:
        if label in self.table:
            column = self.table[label]
        elif label in ("episode", "id"):
            column = self.table.index.to_series()
        elif label == "verdict" or not text:  # An attribute that no episode has yet.
            column = pd.Series(None, self.table.index, dtype=object)
        else:
            raise ArgumentError(
                f"There is no {label!r}. There are {format_names(['id', *self.table])}."
            )
        number = pd.to_numeric(text, errors="coerce")
        if sign in _ORDERINGS:
            if pd.isna(number):
                raise ArgumentError(f"{sign} needs a number, not {text!r}.")
            numbers = pd.to_numeric(column, errors="coerce")
            return _ORDERINGS[sign](numbers, number).fillna(False)
        is_equal = _lower(column) == text
        if column.dtype.kind in "iuf":
            is_equal |= (column == number).fillna(False)
        return ~is_equal if sign == "!=" else is_equal


def _lower(column: pd.Series) -> pd.Series:
    """Each value as text in lower case. A missing value becomes empty text."""
    texts = [str(value).lower() for value in column.tolist()]
    return pd.Series(texts, column.index, dtype=str).where(column.notna(), "")


def _sort_key(column: pd.Series) -> pd.Series:
    """The sort key of a column. Values of mixed types are sorted by their text."""
    return _lower(column).where(column.notna()) if column.dtype.kind == "O" else column


class EpisodeRow(NamedTuple):
    id: int
    extent: str
    """Text that changes when the episode's steps do, for the URL of its thumbnail."""
    cells: list[Any]
    flags: list[str]
    is_complete: bool


class Page(NamedTuple):
    labels: list[str]
    rows: list[EpisodeRow]
    number: int
    pages: int
    matches: int
    flag_counts: Mapping[str, int]
    histograms: dict[str, dict[str, list[float]]]
    search_error: str | None
    """What is wrong with the search."""


class Listing:
    """Makes the pages of the table, and caches the table of the latest state. Thread-safe."""

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._attributes = AttributeColumns()
        self._latest: tuple[int, Searcher] | None = None
        self._tasks: tuple[tuple[str, int], Array] | None = None
        self._lock = Lock()

    def _searcher(self, selection: Selection) -> Searcher:
        number = selection.state.number
        with self._lock:
            if self._latest is None or self._latest[0] != number:
                table = selection.table(self._attributes)
                column = selection.schema.get("task")
                if column and kind_of(column).is_text and "task" not in table:
                    with suppress(CorruptionError):  # The episode's page names the damage.
                        table = table.assign(task=self._first_tasks(selection))
                self._latest = number, Searcher(table)
            return self._latest[1]

    def _first_tasks(self, selection: Selection) -> Array:
        """The task of each episode's first step. An edit of attributes does not read them again."""
        state, ids, starts = selection.state, selection.episodes.id, selection.episodes.start
        version = state.key_of("task"), digest_of(selection.episodes)
        if self._tasks is None or self._tasks[0] != version:
            schema = {"task": state.schema["task"]}
            rows = selection.source.read_spans(state, schema, ids, starts, starts + 1)
            self._tasks = version, rows["task"]
        return self._tasks[1]

    def page(self, selection: Selection, query: Query) -> Page:
        searcher = self._searcher(selection)
        flags = self._checker.flags(selection)
        try:
            matches, search_error = searcher.search(query, flags), None
        except ArgumentError as error:
            matches, search_error = searcher.table[:0], str(error)
        pages = max(1, math.ceil(len(matches) / PAGE_ROWS))
        number = min(query.page, pages)
        shown = matches.iloc[(number - 1) * PAGE_ROWS : number * PAGE_ROWS]
        labels = _labels_to_show(searcher.table)
        histogram_labels = [label for label in ("length", "total_reward") if label in matches]
        return Page(
            labels=labels,
            rows=_rows(selection, shown[labels], flags),
            number=number,
            pages=pages,
            matches=len(matches),
            flag_counts={name: int(flags[name].sum()) for name in ("flagged", *FLAGS)},
            histograms={label: _histogram(matches[label].to_numpy()) for label in histogram_labels},
            search_error=search_error,
        )

    def flags_of(self, selection: Selection, episode: int) -> list[str]:
        return _raised_flags(self._checker.flags(selection), episode)

    def neighbours(self, selection: Selection, query: Query, episode: int) -> dict[str, int]:
        """The ids of the "previous" and "next" episode in the table, where there is one.

        If an edit has taken `episode` out of the search's results, its neighbours are found by id.
        """
        ids = selection.episodes.id
        if query.args(page=1):
            matches = self._searcher(selection).search(query, self._checker.flags(selection))
            ids = matches.index.to_numpy()
        if episode not in ids:
            ids = np.union1d(ids, [episode])
        at = int((ids == episode).argmax())
        positions = {"previous": at - 1, "next": at + 1}
        return {side: int(ids[row]) for side, row in positions.items() if 0 <= row < len(ids)}


def _labels_to_show(table: pd.DataFrame) -> list[str]:
    """The table's columns to show. Those that differ between episodes come before constant ones."""
    sample = table.iloc[:: 1 + len(table) // _COMPARED_ROWS].drop(columns="complete")

    def rank(label: str) -> tuple[bool, bool]:
        is_constant = len(set(map(repr, sample[label]))) == 1
        return label not in _FIRST_LABELS, label not in _FIRST_LABELS and is_constant

    return sorted(sample, key=rank)[:_MAX_COLUMNS]


def _rows(selection: Selection, shown: pd.DataFrame, flags: pd.DataFrame) -> list[EpisodeRow]:
    episodes = selection.episodes.rows(selection.positions(shown.index.to_numpy()))
    cells = shown.astype(object).where(shown.notna(), None)
    rows = []
    for at, (episode, *values) in enumerate(cells.itertuples(name=None)):
        extent = f"{episodes.start[at]}-{episodes.stop[at]}-{selection.state.last_edit}"
        is_complete = bool(episodes.complete[at])
        rows.append(EpisodeRow(episode, extent, values, _raised_flags(flags, episode), is_complete))
    return rows


def _raised_flags(flags: pd.DataFrame, episode: int) -> list[str]:
    return [name for name in FLAGS if flags.at[episode, name]]


def _histogram(values: Any) -> dict[str, list[float]]:
    """Bins for a chart. Integers get a whole width, so that all bins cover equally many."""
    values = values[np.abs(values) < 1e300].astype(np.float64)
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    if (values % 1 == 0).all() and high - low < 2**52:
        low, width = low - 0.5, math.ceil((high - low + 1) / _BINS)
    else:
        width = (high - low) / (_BINS - 1) or 1
    counts = np.bincount(((values - low) // width).astype(np.int64))
    middles = low + width * (np.arange(len(counts)) + 0.5)
    return {"middles": middles.tolist(), "counts": counts.tolist(), "width": [float(width)]}
