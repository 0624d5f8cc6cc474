"""The table of episodes with their flags, cut into pages."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trajstore._app.checking import Checker
from trajstore._app.searching import Query, Searcher
from trajstore._read.episode_table import AttributeColumns
from trajstore._read.selection import Selection
from trajstore._system import Lock
from trajstore.errors import ArgumentError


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


class Row(NamedTuple):
    id: int
    extent: str
    cells: list[Any]
    flags: list[str]
    is_complete: bool


class Page(NamedTuple):
    labels: list[str]
    rows: list[Row]
    number: int
    pages: int
    matches: int
    flag_counts: Mapping[str, int]
    histograms: dict[str, dict[str, list[float]]]
    mistake: str | None
    """What is wrong with the search."""


class Listing:
    """Thread-safe. It keeps the table of the latest state."""

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._attributes = AttributeColumns()
        self._latest: tuple[int, Searcher] | None = None
        self._lock = Lock()

    def _searcher(self, selection: Selection) -> Searcher:
        number = selection.state.number
        with self._lock:
            if self._latest is None or self._latest[0] != number:
                self._latest = number, Searcher(selection.table(self._attributes))
            return self._latest[1]

    def page(self, selection: Selection, query: Query) -> Page:
        searcher = self._searcher(selection)
        flags = self._checker.flags(selection)
        try:
            chosen, mistake = searcher.chosen(query, flags), None
        except ArgumentError as error:
            chosen, mistake = searcher.table[:0], str(error)
        pages = max(1, math.ceil(len(chosen) / PAGE_ROWS))
        number = min(query.page, pages)
        shown = chosen.iloc[(number - 1) * PAGE_ROWS : number * PAGE_ROWS]
        labels = _telling_labels(searcher.table)
        drawn = [label for label in ("length", "total_reward") if label in chosen]
        return Page(
            labels=labels,
            rows=_rows(selection, shown[labels], flags),
            number=number,
            pages=pages,
            matches=len(chosen),
            flag_counts={name: int(flags[name].sum()) for name in ("flagged", *FLAGS)},
            histograms={label: _histogram(chosen[label].to_numpy()) for label in drawn},
            mistake=mistake,
        )

    def flags_of(self, selection: Selection, episode: int) -> list[str]:
        return _raised(self._checker.flags(selection), episode)

    def neighbours(self, selection: Selection, query: Query, episode: int) -> dict[str, int]:
        """Those before and after it in the table. If an edit took it out of that, those by id."""
        ids = selection.episodes.id
        if query.args(page=1):
            chosen = self._searcher(selection).chosen(query, self._checker.flags(selection))
            ids = chosen.index.to_numpy()
        if episode not in ids:
            ids = np.union1d(ids, [episode])
        at = int((ids == episode).argmax())
        places = {"previous": at - 1, "next": at + 1}
        return {side: int(ids[place]) for side, place in places.items() if 0 <= place < len(ids)}


def _telling_labels(table: pd.DataFrame) -> list[str]:
    """The columns worth showing: among many, those that tell episodes apart."""
    some = table.iloc[:: 1 + len(table) // _COMPARED_ROWS].drop(columns="complete")

    def rank(label: str) -> tuple[bool, bool]:
        is_constant = len(set(map(repr, some[label]))) == 1
        return label not in _FIRST_LABELS, label not in _FIRST_LABELS and is_constant

    return sorted(some, key=rank)[:_MAX_COLUMNS]


def _rows(selection: Selection, shown: pd.DataFrame, flags: pd.DataFrame) -> list[Row]:
    episodes = selection.episodes.rows(selection.positions(shown.index.to_numpy()))
    cells = shown.astype(object).where(shown.notna(), None)
    rows = []
    for at, (episode, *values) in enumerate(cells.itertuples(name=None)):
        extent = f"{episodes.start[at]}-{episodes.stop[at]}-{selection.state.edited}"
        is_complete = bool(episodes.complete[at])
        rows.append(Row(episode, extent, values, _raised(flags, episode), is_complete))
    return rows


def _raised(flags: pd.DataFrame, episode: int) -> list[str]:
    return [name for name in FLAGS if flags.at[episode, name]]


def _histogram(values: Any) -> dict[str, list[float]]:
    """Whole numbers get bins of a whole width, or some would hold one more than others."""
    values = values[np.abs(values) < 1e300].astype(np.float64)
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    if (values % 1 == 0).all() and high - low < 2**52:
        low, width = low - 0.5, math.ceil((high - low + 1) / _BINS)
    else:
        width = (high - low) / (_BINS - 1) or 1
    counts = np.bincount(((values - low) // width).astype(np.int64))
    middles = low + width * (np.arange(len(counts)) + 0.5)
    return {"middles": middles.tolist(), "counts": counts.tolist(), "width": [float(width)]}
