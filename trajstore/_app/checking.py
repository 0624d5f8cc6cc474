"""Measures episodes in the background, each once, for the flags of the table."""

import threading
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from trajstore._arrays import Array
from trajstore._format.table import Table
from trajstore._read import quality
from trajstore._read.quality import Measurer
from trajstore._read.selection import Selection
from trajstore._system import Lock
from trajstore.errors import CorruptionError, MissingEpisodeError

_UNASKED_BYTES = 4 << 30
"""A store on a disk is checked without being asked, if that decodes no more than this."""
_MAX_SAMPLES = 32
_COLUMNS = [*quality.NAMES, "damaged", "start", "stop"]


class Progress(NamedTuple):
    checked: int
    is_under_way: bool
    failure: str | None


class _Summary(NamedTuple):
    key: tuple[int, int]
    """The state's number and the checker's revision."""
    flags: pd.DataFrame
    is_waiting: Array


class Checker:
    """Thread-safe."""

    def __init__(self) -> None:
        self.revision = 0
        """It rises whenever there is news."""
        self._lock = Lock()
        self._parts: list[pd.DataFrame] = []
        self._keys: object = None
        self._summary: _Summary | None = None
        self._is_asked = False
        self._is_running = False
        self._failure: str | None = None

    def follow(self, selection: Selection, *, is_asked: bool = False) -> None:
        """Begin on the episodes that are new or have changed, unless that is under way."""
        with self._lock:
            if is_asked:
                self._is_asked, self._failure = True, None
            if self._is_running or not self._may_run(selection):
                return
            is_waiting = self._summarised(selection).is_waiting
            if is_waiting.any():
                self._is_running = True
                waiting = selection.episodes.rows(is_waiting)
                threading.Thread(target=self._run, args=(selection, waiting), daemon=True).start()

    def progress(self, selection: Selection) -> Progress:
        with self._lock:
            is_waiting = self._summarised(selection).is_waiting
            is_under_way = bool(is_waiting.any()) and self._may_run(selection)
            return Progress(int((~is_waiting).sum()), is_under_way, self._failure)

    def flags(self, selection: Selection) -> pd.DataFrame:
        """For every episode. Until one is measured, only its length can raise a flag."""
        with self._lock:
            return self._summarised(selection).flags

    def _may_run(self, selection: Selection) -> bool:
        return self._failure is None and (self._is_asked or _is_small(selection))

    def _summarised(self, selection: Selection) -> _Summary:
        key = selection.state.number, self.revision
        if self._summary is None or self._summary.key != key:
            known = self._known(selection)
            found = {name: known[name].to_numpy() for name in quality.NAMES}
            flags = quality.judged(selection.episodes, found)
            flags["damaged"] = known.damaged == 1
            flags["flagged"] |= flags.damaged
            self._summary = _Summary(key, flags, known.start.isna().to_numpy())
        return self._summary

    def _known(self, selection: Selection) -> pd.DataFrame:
        """A row for each episode, which is NaN unless it was measured as it is now."""
        if self._keys != selection.state.stored:
            self._keys, self._parts = selection.state.stored, []
        measured = pd.DataFrame(columns=_COLUMNS, dtype=float)
        if self._parts:
            measured = pd.concat(self._parts)
            measured = measured[~measured.index.duplicated(keep="last")]
            self._parts = [measured]
        episodes = selection.episodes
        known = measured.reindex(episodes.id)
        is_current = (known.start == episodes.start) & (known.stop == episodes.stop)
        return known.where(is_current, axis=0)

    def _run(self, selection: Selection, waiting: Table) -> None:
        failure = None
        try:
            measurer = _measurer(selection)
            for group in measurer.groups(waiting):
                found = _measured(measurer, group)
                with self._lock:
                    if self._keys == selection.state.stored:
                        self._parts.append(found)
                    self.revision += 1
        except Exception as error:  # The page shows it. Or each poll would begin and fail again.
            failure = str(error)
        with self._lock:
            self._is_running, self._failure = False, failure
            self.revision += 1


def _measurer(selection: Selection) -> Measurer:
    """Its sample must not fall on a damaged episode, so it may be taken from a part."""
    candidates, failure = [selection.episodes], None
    for episodes in candidates:
        try:
            return Measurer(replace(selection, kept=episodes))
        except CorruptionError as error:
            failure = failure or error
            middle = len(episodes) // 2
            if middle and len(candidates) < _MAX_SAMPLES:
                candidates += [episodes.window(0, middle), episodes.window(middle)]
    raise CorruptionError(str(failure))


def _measured(measurer: Measurer, episodes: Table) -> pd.DataFrame:
    extents = {"start": episodes.start, "stop": episodes.stop}
    try:
        found = measurer.measure(episodes) | {"damaged": np.zeros(len(episodes))}
    except (CorruptionError, MissingEpisodeError) as error:
        if middle := len(episodes) // 2:
            halves = episodes.window(0, middle), episodes.window(middle)
            return pd.concat([_measured(measurer, half) for half in halves])
        found = {"damaged": np.array([isinstance(error, CorruptionError)])}
    return pd.DataFrame(found | extents, episodes.id, _COLUMNS).astype(float)


def _is_small(selection: Selection) -> bool:
    size = 0
    for column in selection.schema.values():
        if quality.is_camera(column):
            size += column._row_bytes * quality.FRAMES * selection.num_episodes
        elif quality.holds_numbers(column):
            size += column._row_bytes * selection.num_steps
    return size <= _UNASKED_BYTES and not selection.source.storage.is_remote
