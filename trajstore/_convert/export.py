"""What all exports share: a safe destination, checks, warnings, and reading in blocks."""

import logging
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from trajstore._arrays import Array, run_starts
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column, Schema
from trajstore._display import format_names, python_or_shell
from trajstore._format.attributes import parse_attrs
from trajstore._read.selection import Selection, read_blocks
from trajstore._storage.location import Location, PathLike
from trajstore.errors import ArgumentError, StoreExistsError, UnsupportedError, storage_errors

logger = logging.getLogger("trajstore")


@contextmanager
def new_path(dest: PathLike) -> Iterator[Path]:
    """A temporary path that is renamed to `dest` on success, so a failed export leaves nothing."""
    if not (location := Location.of(dest)).is_local:
        raise UnsupportedError(f"cannot export to {location}: export to a disk, and upload that")
    if location.exists():
        raise StoreExistsError(f"{location} exists already, and it is never overwritten")
    with storage_errors(f"export to {location}"):
        target = Path(location.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as folder:
            yield Path(folder, target.name)
            Path(folder, target.name).rename(target)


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
        raise ArgumentError(f"there are no steps to export, and {format} opens no empty dataset")
    selection = replace(selection, undecoded=frozenset())
    if odd := {name: column for name, column in selection.schema.items() if not holds(column)}:
        described = format_names(odd) + f" ({', '.join(dict.fromkeys(map(str, odd.values())))})"
        leave_out = python_or_shell(f"drop({format_names(odd)})", "--columns")
        raise UnsupportedError(f"{format} cannot hold {described}: leave out with {leave_out}")
    selection.source.check_readable(selection.state, selection.schema)
    return selection


def is_plain(column: Column) -> bool:
    """Whether a column holds real numbers of one shape, or can be written as text."""
    if column._is_array:
        return kind_of(column).is_real and column._row_bytes > 0
    return kind_of(column).is_text or column.kind == "json"


def note_conversions(schema: Schema, notices: Notices) -> None:
    widened = [name for name, column in schema.items() if column.dtype == "bfloat16"]
    notices.add_list(widened, "Columns of bfloat16 were written as float32")
    texts = [name for name, column in schema.items() if column.kind == "json"]
    notices.add_list(texts, "Columns of JSON were written as text")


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
