"""The viewer's table of episodes: its background quality check, and its pages."""

import math
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trajstore._app.viewer_search import Query, Searcher
from trajstore._arrays import Array, run_starts
from trajstore._columns.kinds import kind_of
from trajstore._format.table import Table
from trajstore._read import quality
from trajstore._read.episode_table import AttributeColumns, attribute_label
from trajstore._read.quality import Measurer
from trajstore._read.selection import Selection, digest_of, read_blocks
from trajstore._system import Lock
from trajstore.errors import ArgumentError, CorruptionError, MissingEpisodeError


class Flag(NamedTuple):
    label: str
    meaning: str


PAGE_ROWS = 40
FLAGS = {
    "damaged": Flag("damaged", "Some of its data cannot be read."),
    "has_nan": Flag("NaN", "A number in it is NaN or infinite."),
    "frozen_camera": Flag("frozen camera", "A camera is frozen or black for a quarter of it."),
    "action_jump": Flag("jump in actions", "An action changes far more in one step than usual."),
    "little_movement": Flag("little movement", "It moves less than a fifth of what is usual."),
    "idle_beginning": Flag("idle beginning", "Nothing moves in its first tenth, or longer."),
    "unusual_length": Flag("unusual length", "It is far shorter or longer than the others."),
}

_MEASURE_OF_FLAG = {
    "has_nan": "nans",
    "frozen_camera": "frozen_share",
    "action_jump": "largest_jump",
    "little_movement": "movement",
    "idle_beginning": "idle_steps",
}
_FIRST_LABELS = ("task", "length", "total_reward", "verdict")
_MAX_COLUMNS = 24
_COMPARED_ROWS = 1000
_TASK_BLOCK_STEPS = 1 << 16
_BINS = 30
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
        self.attributes = AttributeColumns()
        """The parsed attributes, which the table of episodes shares."""
        self._lock = Lock()
        self._measurements: list[pd.DataFrame] = []
        self._columns: object = None
        """The stored columns that `_measurements` were measured on."""
        self._results: _CheckResults | None = None
        self._task_groups: tuple[int, Array | None] = -1, None
        """The number of the latest state, and its `quality.task_groups`."""
        self._unchecked_notes: list[str] = []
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
            groups = self._current_task_groups(selection)
            flags = quality.flag_episodes(selection.episodes, found, groups)
            flags.attrs["unchecked"] += self._unchecked_notes
            flags["damaged"] = known.damaged == 1
            flags["flagged"] |= flags.damaged
            self._results = _CheckResults(key, flags, known.start.isna().to_numpy())
        return self._results

    def _current_task_groups(self, selection: Selection) -> Array | None:
        """The groups within which lengths are compared. None if the tasks cannot be read."""
        number, groups = self._task_groups
        if number != selection.state.number:
            try:
                groups = quality.task_groups(selection, self.attributes)
            except CorruptionError:  # The episode's page names the damage.
                groups = None
            self._task_groups = selection.state.number, groups
        return groups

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
            self._unchecked_notes = measurer.unchecked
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
        if quality.holds_numbers(column) or quality.may_hold_nan(column):
            size += column._row_bytes * selection.num_steps
        elif quality.is_camera(column):
            size += column._row_bytes * quality.FRAMES * selection.num_episodes
    return size <= _AUTO_CHECK_BYTES and not selection.source.storage.is_remote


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
    """Of the episodes that match the search, whichever flag is chosen."""
    measures: list[str]
    """The `labels` that are measures, which come last. An unmeasured episode has None there."""
    unmeasured_counts: Mapping[str, int]
    """For each flag, how many of the store's episodes have no value of the measure behind it."""
    unchecked_notes: list[str]
    """The sentences under "What is not checked", as in `quality().attrs["unchecked"]`."""
    histograms: dict[str, dict[str, list[float]]]
    search_error: str | None
    """What is wrong with the search."""


class Listing:
    """Makes the pages of the table, and caches the table of the latest state. Thread-safe."""

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._latest: tuple[int, Searcher] | None = None
        self._task_texts: tuple[tuple[str, int], Array] | None = None
        """The last result of `_first_tasks`, after the column's key and the episodes' digest."""
        self._task_lists: dict[tuple[str, int, int, int], list[str]] = {}
        """The tasks that `_all_tasks` last gave, by the column's key, id, start and stop."""
        self._lock = Lock()

    def _searcher(self, selection: Selection) -> Searcher:
        number = selection.state.number
        with self._lock:
            if self._latest is None or self._latest[0] != number:
                table = selection.table(self._checker.attributes)
                column = selection.schema.get("task")
                has_tasks = column is not None and kind_of(column).is_text
                taken = ["episode", *quality.NAMES, *["task"] * has_tasks]
                table.columns = [attribute_label(label, table.columns, taken) for label in table]
                if has_tasks:
                    with suppress(CorruptionError):  # The episode's page names the damage.
                        table = table.assign(task=self._first_tasks(selection))
                read_tasks = partial(self._all_tasks, selection) if has_tasks else None
                self._latest = number, Searcher(table, read_tasks)
            return self._latest[1]

    def _first_tasks(self, selection: Selection) -> Array:
        """The task of each episode's first step. An edit of attributes does not read them again."""
        state, ids, starts = selection.state, selection.episodes.id, selection.episodes.start
        version = state.key_of("task"), digest_of(selection.episodes)
        if self._task_texts is None or self._task_texts[0] != version:
            schema = {"task": state.schema["task"]}
            rows = selection.source.read_spans(state, schema, ids, starts, starts + 1)
            self._task_texts = version, rows["task"]
        return self._task_texts[1]

    def _all_tasks(self, selection: Selection) -> pd.Series:
        """Each episode's task, or a list if it has several. It reads only changed episodes."""
        episodes, key, known = selection.episodes, selection.state.key_of("task"), self._task_lists
        extents = np.stack([episodes.id, episodes.start, episodes.stop], axis=1).tolist()
        keys = [(key, episode, start, stop) for episode, start, stop in extents]
        found = _read_tasks(
            selection, episodes.rows(np.array([x not in known for x in keys], bool))
        )
        lists = self._task_lists = {x: known[x] if x in known else found[x[1]] for x in keys}
        cells = [tasks[0] if len(tasks) == 1 else tasks for tasks in lists.values()]
        return pd.Series(cells, episodes.id, object)

    def page(self, selection: Selection, query: Query) -> Page:
        searcher = self._searcher(selection)
        flags = self._checker.flags(selection)
        try:
            matches, search_error = searcher.search(query, flags), None
            searched = searcher.search(replace(query, flag=""), flags) if query.flag else matches
        except ArgumentError as error:
            matches, search_error = searcher.table[:0], str(error)
            searched = matches
        counts = flags.loc[searched.index, ["flagged", *FLAGS]].sum()
        unmeasured = {flag: int(flags[x].isna().sum()) for flag, x in _MEASURE_OF_FLAG.items()}
        pages = max(1, math.ceil(len(matches) / PAGE_ROWS))
        number = min(query.page, pages)
        shown = matches.iloc[(number - 1) * PAGE_ROWS : number * PAGE_ROWS]
        measures = [name for name in quality.NAMES if name in shown and flags[name].notna().any()]
        labels = [*_labels_to_show(searcher.table), *measures]
        histogram_labels = matches.select_dtypes("number").filter(["length", "total_reward"])
        return Page(
            labels=labels,
            rows=_rows(selection, shown[labels], flags),
            number=number,
            pages=pages,
            matches=len(matches),
            flag_counts=counts.to_dict(),
            measures=measures,
            unmeasured_counts={flag: count for flag, count in unmeasured.items() if count},
            unchecked_notes=flags.attrs["unchecked"],
            histograms={label: _histogram(matches[label]) for label in histogram_labels},
            search_error=search_error,
        )

    def matching_ids(self, selection: Selection, query: Query) -> list[int]:
        matches = self._searcher(selection).search(query, self._checker.flags(selection))
        return list(matches.index.tolist())

    def flags_of(self, selection: Selection, episode: int) -> list[str]:
        return _raised_flags(self._checker.flags(selection), episode)

    def neighbours(self, selection: Selection, query: Query, episode: int) -> dict[str, int]:
        """The ids of the "previous" and "next" episode in the table, where there is one.

        If an edit has taken `episode` out of the search's results, its neighbours are found by id.
        """
        ids = selection.episodes.id
        if query.args(page=1):
            with suppress(ArgumentError):  # An edit may have removed the searched attribute.
                matches = self._searcher(selection).search(query, self._checker.flags(selection))
                ids = matches.index.to_numpy()
        if episode not in ids:
            ids = np.union1d(ids, [episode])
        at = int((ids == episode).argmax())
        positions = {"previous": at - 1, "next": at + 1}
        return {side: int(ids[row]) for side, row in positions.items() if 0 <= row < len(ids)}


def _read_tasks(selection: Selection, episodes: Table) -> dict[int, list[str]]:
    """By id, the different tasks of each of `episodes`, in the order of its steps."""
    found: dict[int, dict[str, None]] = {episode: {} for episode in episodes.id.tolist()}
    schema = {"task": selection.schema["task"]}
    chosen = replace(selection, kept=episodes, filters=(quality.keep_all,))
    for block in read_blocks(chosen, schema, _TASK_BLOCK_STEPS):
        tasks = block.columns["task"]
        starts = run_starts(block.episode, tasks)
        for episode, task in zip(block.episode[starts].tolist(), tasks[starts], strict=True):
            found[episode][task] = None
    return {episode: list(filter(None, tasks)) for episode, tasks in found.items()}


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


def _histogram(column: pd.Series) -> dict[str, list[float]]:
    """Bins for a chart. Integers get a whole width, so that all bins cover equally many."""
    values = column.to_numpy(np.float64, na_value=np.nan)
    values = values[np.abs(values) < 1e300]
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    if (values % 1 == 0).all() and high - low < 2**52:
        low, width = low - 0.5, math.ceil((high - low + 1) / _BINS)
    else:
        width = (high - low) / (_BINS - 1) or 1
    counts = np.bincount(((values - low) // width).astype(np.int64))
    middles = low + width * (np.arange(len(counts)) + 0.5)
    return {"middles": middles.tolist(), "counts": counts.tolist(), "width": [float(width)]}
