"""What all exports share: a safe destination, checks, warnings, and reading in blocks."""

import logging
import math
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, run_starts
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column, Schema
from trajstore._display import format_names, python_or_shell
from trajstore._format.attributes import parse_attrs
from trajstore._format.metadata import without_plan
from trajstore._read.gaps import Fill, Gaps, Spans, rules_by_column
from trajstore._read.selection import Selection, read_blocks, read_steps, rows_per_block
from trajstore._storage.location import Location, PathLike
from trajstore._system import IS_WINDOWS
from trajstore.errors import ArgumentError, StoreExistsError, UnsupportedError, storage_errors

_CLOCKS = ("timestamp", "time")
_RATE_TOLERANCE = 0.1

logger = logging.getLogger("trajstore")


@contextmanager
def new_path(dest: PathLike) -> Iterator[Path]:
    """A temporary path that is renamed to `dest` on success, so a failed export leaves nothing."""
    if not (location := Location.of(dest)).is_local:
        raise UnsupportedError(f"cannot export to {location}: export to a disk, and upload that")
    target = Path(location.path)
    refusal = StoreExistsError(f"{location} exists already, and it is never overwritten")
    if os.path.lexists(target):
        raise refusal
    with storage_errors(f"export to {location}"):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as folder:
            yield Path(folder, target.name)
            try:
                _move_if_absent(Path(folder, target.name), target)
            except FileExistsError:
                raise refusal from None


def _move_if_absent(finished: Path, target: Path) -> None:
    """Give a file or folder the name `target`, or raise `FileExistsError`.

    A POSIX rename replaces a file or an empty folder. So the name is first claimed by a call that
    fails if anything has it, and the rename replaces only that claim.
    """
    if IS_WINDOWS:  # A rename on Windows replaces nothing.
        finished.rename(target)
        return
    if is_folder := finished.is_dir():
        target.mkdir()
    else:
        with suppress(OSError):  # Some file systems have no hard links.
            os.link(finished, target)
            return
        target.touch(exist_ok=False)
    try:
        finished.rename(target)
    except OSError:
        with suppress(OSError):  # `rmdir` spares a folder that someone has filled meanwhile.
            (target.rmdir if is_folder else target.unlink)()
        raise


class Notices:
    """Collects warnings about what a format cannot hold, to log once the export has succeeded."""

    def __init__(self) -> None:
        self._texts: list[str] = []

    def add(self, text: str) -> None:
        self._texts.append(text)

    def add_list(self, names: Collection[object], text: str) -> None:
        """Add `text` followed by `names`, unless there are none."""
        if names:
            self.add(f"{text}: {format_names(names)}.")

    def log(self) -> None:
        for text in self._texts:
            logger.warning("%s", text)


def check_exportable(
    selection: Selection, format: str, holds: Callable[[Column], bool]
) -> Selection:
    """Raise unless the format `holds` every column. Returns the selection with decoded images."""
    if not selection.num_steps:
        raise ArgumentError(f"the view has no steps, and {format} opens no empty dataset")
    selection = replace(selection, undecoded=frozenset())
    if odd := {name: column for name, column in selection.schema.items() if not holds(column)}:
        described = format_names(odd) + f" ({', '.join(dict.fromkeys(map(str, odd.values())))})"
        leave_out = python_or_shell(f"drop({format_names(odd)})", "--columns")
        raise UnsupportedError(f"{format} cannot hold {described}: leave out with {leave_out}")
    selection.source.check_readable(selection.state, selection.schema)
    return selection


def fill_gaps(
    selection: Selection, fill: Fill, *, has_finals: bool = True, has_nulls: bool = False
) -> Selection:
    """The selection with a value at every step. Raises at a gap that `fill` does not cover.

    Args:
        has_finals: Whether the format takes final values, which then must be there too.
        has_nulls: Whether the format marks absent values. Columns without a rule then keep theirs.
    """
    source, state, episodes = selection.source, selection.state, selection.episodes
    rules, filled = rules_by_column(fill, selection.schema), {}
    for name in selection.schema:
        column = state.schema[name]
        if column.optional and (name in rules or not has_nulls):
            stops = episodes.stop + (has_finals and column.final)
            spans = Spans(episodes.id, episodes.start, stops)
            filled[name] = Gaps.find(source, state, name, spans, rules.get(name, []))
    return replace(selection, filled=filled)


def note_gaps(selection: Selection, notices: Notices) -> None:
    """Name the columns that were filled, and the signals."""
    counts = [f"{name!r} ({x.num_steps:,})" for name, x in selection.filled.items() if x.num_steps]
    if counts:
        notices.add(f"Absent values were filled, and nothing marks them: {', '.join(counts)}.")
    signals = [name for name in selection.schema if selection.state.schema[name].clock]
    notices.add_list(
        signals, "These signals give one value a step, without the samples between steps"
    )


def is_plain(column: Column) -> bool:
    """Whether a column holds real numbers of one shape, or can be written as text."""
    if column._is_array:
        return kind_of(column).is_real and column._row_bytes > 0
    return kind_of(column).is_text or column.kind == "json"


def note_conversions(schema: Schema, notices: Notices, *, keeps_json: bool = False) -> None:
    widened = [name for name, column in schema.items() if column.dtype == "bfloat16"]
    notices.add_list(widened, "Columns of bfloat16 were written as float32")
    texts = [name for name, column in schema.items() if column.kind == "json" and not keeps_json]
    notices.add_list(texts, "Columns of JSON were written as text")


def note_lost_beginnings(selection: Selection, format: str, notices: Notices) -> None:
    episodes = selection.episodes
    cut = episodes.id[episodes.is_cut].tolist()
    notices.add_list(cut, f"{format} cannot mark the lost beginnings of the episodes")


def note_descriptions(
    selection: Selection, format: str, notices: Notices, held_metadata: Collection[str] = ()
) -> None:
    """Name the metadata and the marks on episodes, for a format that has no place for them."""
    episodes = selection.episodes
    incomplete = episodes.id[~episodes.complete].tolist()
    notices.add_list(incomplete, f"{format} cannot mark as incomplete the episodes")
    note_lost_beginnings(selection, format, notices)
    lost = [
        key for key in without_plan(selection.state.settings.metadata) if key not in held_metadata
    ]
    notices.add_list(lost, f"{format} has no place for the metadata")


def note_attributes(
    selection: Selection, format: str, notices: Notices, held: Collection[str] = ()
) -> None:
    """Name the episodes' attributes but those `held`, for a format that has no place for them."""
    keys: dict[str, None] = {}
    for position in range(selection.num_episodes):
        keys |= dict.fromkeys(episode_attrs(selection, position))
    lost = [key for key in keys if key not in held]
    notices.add_list(lost, f"{format} has no place for the attributes, which episodes() gives")


class RateConflict(NamedTuple):
    """An episode whose clock column shows another rate than the one that is claimed."""

    episode_id: int
    column: str
    rate: float


def rate_conflict(selection: Selection, fps: float) -> RateConflict | None:
    """The first episode whose `timestamp` or `time` contradicts `fps`, if any does."""
    for name in _CLOCKS:
        column = selection.schema.get(name)
        if column is None or not kind_of(column).is_real or math.prod(column.shape) != 1:
            continue
        for part in episode_parts(selection, {name: column}, rows_per_block(8)):
            if rate := _other_rate(kind_of(column).to_numpy(part.columns[name]).ravel(), fps):
                return RateConflict(int(selection.episodes.id[part.episode]), name, rate)
    return None


def _other_rate(times: Array, fps: float) -> float | None:
    """The steps a second that `times` show, or None if they fit `fps` or show no rate.

    A clock's jitter moves the median interval, and a pause moves the sum. Another rate moves both.
    """
    periods = np.diff(times[np.isfinite(times)].astype(np.float64)) * fps
    usual = float(np.median(periods)) if len(periods) else 0
    is_counter = times.dtype.kind != "f" and usual < 100  # Whole seconds would be too coarse.
    if usual <= 0 or is_counter:
        return None
    unit = 1000 ** min(max(round(math.log(usual, 1000)), 0), 3)  # From seconds to nanoseconds.
    drift = abs(periods.sum() / unit - len(periods))
    is_drifting = drift > max(1.5, _RATE_TOLERANCE * len(periods))
    return fps * unit / usual if is_drifting and abs(usual / unit - 1) > _RATE_TOLERANCE else None


class EpisodePart(NamedTuple):
    """Consecutive steps of one episode."""

    episode: int
    """The episode's position in the selection, which is its number in an export."""
    length: int
    """The number of steps in the whole episode."""
    first: int
    stop: int
    """`first` and `stop` count from the episode's first step, even if it was trimmed."""
    columns: dict[str, Array]


def episode_parts(selection: Selection, schema: Schema, size: int) -> Iterator[EpisodePart]:
    """All steps in order, read `size` at a time, so long episodes come in several parts."""
    episodes = selection.episodes
    for ids, steps, columns in read_blocks(selection, schema, size):
        starts = run_starts(ids)
        positions = selection.positions(ids[starts]).tolist()
        for position, (a, b) in zip(positions, pairwise([*starts, len(ids)]), strict=True):
            start, stop = int(episodes.start[position]), int(episodes.stop[position])
            first = int(steps[a]) - start
            rows = {name: column[a:b] for name, column in columns.items()}
            yield EpisodePart(position, stop - start, first, first + int(b - a), rows)


def episode_attrs(selection: Selection, position: int) -> dict[str, Any]:
    """The attributes of the episode at a position in the selection."""
    episode_id = int(selection.episodes.id[position])
    return parse_attrs(episode_id, selection.state.attrs.text(episode_id))


def read_finals(selection: Selection, schema: Schema, positions: Any) -> dict[str, Array]:
    """The final values of the episodes at some positions in the selection."""
    ids, stops = selection.episodes.id[positions], selection.episodes.stop[positions]
    return read_steps(selection, schema, ids, stops).columns
