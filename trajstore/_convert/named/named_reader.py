"""The `Reader` for plain arrays and tables. It loads the episodes that division.py found."""

import io
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from trajstore._arrays import Ints, run_starts
from trajstore._checksums import crc32c
from trajstore._columns.schema import Column, ancestors
from trajstore._columns.values import StoredValues
from trajstore._convert import convention, flat
from trajstore._convert.named import file_kinds, readings, shares, spare_rows, spellings
from trajstore._convert.named.bundle import LazyRows
from trajstore._convert.named.division import CutRun, Division
from trajstore._convert.named.evidence import step_column
from trajstore._convert.named.runs import Runs
from trajstore._convert.named.shares import Share
from trajstore._convert.named.tables import bytes_per_row
from trajstore._convert.reader import (
    HDF5_SUFFIXES,
    Choices,
    Leaf,
    OpenFiles,
    Reader,
    SourceRecord,
    files_in,
)
from trajstore._convert.video_files import Clip
from trajstore._storage.location import Location
from trajstore.errors import UnsupportedError

_Pieces = list[tuple[CutRun, int]]


class Named(Reader):
    options = ("ends", "episode_by")
    renames_itself = True
    _is_file_an_episode: ClassVar[bool] = False

    def __init__(self, location: Location, choices: Choices, table: Any = None) -> None:
        super().__init__(location, choices)
        self._runs = Runs(location, choices, table)

        def divide(runs: Runs) -> Division:
            return Division(runs, self._is_file_an_episode)

        try:
            self._division = division = divide(self._runs)
        except readings.Unclear as unclear:
            raise readings.refusal(
                unclear, choices, lambda other: divide(self._runs.under(other)).lengths
            ) from None
        self.count, self.ends = len(division.heads), division.ends
        self.decisions, self.left_out = division.decisions, division.left_out
        with closing(OpenFiles()) as files:
            first = self._runs.bundle(division.runs[0].run, files)
        unread = {}
        # imitation pickles each step's `infos`, in files that are otherwise plain.
        if "indices" in first.columns and getattr(first.columns.get("infos"), "is_pickle", False):
            unread["infos"] = "it is a pickle, which can run code"
        # In a store, either all episodes have final values or none has.
        self._pairs_next = division.lacks_final.all() or not division.lacks_final.any()
        if not self._pairs_next:
            self.decisions.append("Only some ends have a next observation, so those stay a column.")
        elif division.ends_in_resets:
            self._pairs_next = False
            self.decisions.append(
                "The next observation at each end is the first of the next episode, "
                "so there are no final values, and the next observations stay a column."
            )
        self._unread = set(unread)
        self.left_out |= unread | (self._runs.cameras.left_out() if self._runs.cameras else {})
        self.has_odd_episodes = bool(self._runs.cameras and self._runs.cameras.has_taken_any)
        spelled = shares.store_names(list(first.columns))
        standard = convention.standard_names(spelled.values())
        labelled = {
            standard[spelled[name]]: x for name, x in first.names.items() if name in spelled
        }
        self.metadata = {"names": labelled} if labelled else {}

    def file(self, number: int) -> Location:
        return self._division.pieces_of(number)[0][0].run.location

    def files_of(self, number: int) -> list[Location]:
        """A run's files count for its first episode. Other things may lie in a run's folder."""
        found: list[Location] = []
        for piece, position in self._division.pieces_of(number):
            if position == 0:
                found += self._runs.shards or _files_at(piece.run.location)
        return found

    def parts(self) -> list[int]:
        """A file's episodes are read fastest in order, unless it is one that can seek."""
        division = self._division
        if self._runs.locations[0].name.endswith(HDF5_SUFFIXES):
            return list(range(self.count))
        paths = np.array([x.run.location.path for x in division.runs], dtype=object)
        runs = division.first_pieces.searchsorted(division.heads, "right") - 1
        return list(run_starts(paths[runs]).tolist())

    def record(self, number: int, files: OpenFiles) -> SourceRecord:
        pieces = self._division.pieces_of(number)
        piece, position = pieces[0]
        cuts, bundle = piece.cuts, self._runs.bundle(piece.run, files)
        count = len(step_column(bundle))
        attrs = self._origin(piece.run.location) | bundle.attrs
        has_reset_row = cuts.final_rows is not None and cuts.final_rows[position] >= 0
        uncopied = _observations_without_copy(list(bundle.columns)) if has_reset_row else []
        optional, _ = shares.optional_among(bundle.columns, self.choices)
        leaves = {}
        for name, rows in bundle.columns.items():
            if name in cuts.redundant or self._is_left_out(name):
                continue
            if name == cuts.labels:
                row = int(cuts.rows_of(position)[0])
                attrs[name.lstrip("_")] = np.ravel(rows.read(row, row + 1))[0]
            elif name in self._division.columns.attributes:
                is_for_each = len(rows) == len(cuts.stops) > 1
                attrs[name] = rows.read(position, position + 1)[0] if is_for_each else rows.whole()
            else:
                has_final = (
                    name in uncopied or shares.share_of(name, rows, count, cuts) is Share.WITH_FINAL
                )
                column = pieces, name, name in optional, files
                load = partial(self._load, *column, has_final)
                check = partial(self._check, *column) if rows.check else None
                leaves[name] = Leaf(load, has_final, check=check)
        if self._pairs_next:
            leaves = convention.pair_with_next(leaves, spellings.next_paths(leaves))
        for name in optional & leaves.keys():
            leaf = leaves[name]
            if not self._has_values(pieces, name, files):
                del leaves[name]
            elif leaf.next_name and self._has_values(pieces, leaf.next_name, files):
                load = partial(self._load, pieces, leaf.next_name, True, files, False)
                leaves[name] = replace(leaf, load_next=load)

        spelled = shares.store_names(list(bundle.columns))
        if self._division.done_flag:
            spelled[self._division.done_flag] = "done"
        left_out = bundle.columns.keys() - leaves.keys()
        origins = {spelled[name]: name for name in leaves}
        leaves = {spelled[name]: leaf for name, leaf in leaves.items()}
        if self._division.shifts:
            leaves = spare_rows.shifted(leaves, self._division.shifts)
        last, last_position = pieces[-1]
        complete = bool(last.cuts.complete[last_position])
        return SourceRecord(leaves, attrs, complete, origins, left_out)

    def _is_left_out(self, name: str) -> bool:
        return not self._unread.isdisjoint([name, *ancestors(name)])

    def _has_values(self, pieces: _Pieces, name: str, files: OpenFiles) -> bool:
        """Whether a column has a cell that is not missing, in any run of an episode."""
        found = (self._runs.bundle(x.run, files).columns[name].gaps() for x, _ in pieces)
        return any(gaps is None or gaps.present for gaps in found)

    def _check(self, pieces: _Pieces, name: str, is_optional: bool, files: OpenFiles) -> None:
        """Raise if the files of a camera are missing, or do not fit an episode's rows."""
        for piece, position in pieces:
            column = self._runs.bundle(piece.run, files).columns[name]
            present, rows = _present(column, piece.cuts.rows_of(position), is_optional)
            if column.check and present and (rows >= 0).any():
                column.check(present.cells(rows[rows >= 0]))

    def _load(
        self, pieces: _Pieces, name: str, is_optional: bool, files: OpenFiles, has_final: bool
    ) -> Any:
        parts, presence, is_ragged = [], [], False
        for piece, position in pieces:
            cuts, rows = piece.cuts, piece.cuts.rows_of(position)
            if has_final and cuts.final_rows is not None:
                rows = np.append(rows, cuts.final_rows[position])
            elif has_final:  # Each earlier episode of the run has a row more too.
                is_last = piece is pieces[-1][0]
                rows = np.arange(rows[0], rows[-1] + 1 + is_last) + position
            column = self._runs.bundle(piece.run, files).columns[name]
            present, rows = _present(column, rows, is_optional)
            presence.append(np.ones(len(rows), bool) if present is column else rows >= 0)
            if present is not None:
                typed, is_ragged = present, is_optional and present.is_ragged
                parts += [present.take(rows[presence[-1]])] if presence[-1].any() else []
        # If all the cells are missing, one of another episode shows the column's type.
        parts = parts or [typed.take(np.zeros(1, int))]
        values = _joined(parts, self._division.columns.dtypes.get(name))
        if is_ragged and isinstance(values, np.ndarray) and values.ndim == 2:
            values = convention.as_column(name, Column("list", values.dtype.name), list(values))
        is_present = np.concatenate(presence)
        return values if is_present.all() else convention.with_gaps(name, values, is_present)

    def _origin(self, location: Location) -> dict[str, Any]:
        """The attribute that names an episode's file or folder, where that tells something."""
        if len(self._runs.locations) == 1:
            return {}
        return {"folder" if location.is_folder() else "file": location.name}


def _present(column: LazyRows, rows: Ints, is_optional: bool) -> tuple[LazyRows | None, Ints]:
    """A column's present cells, and the position there of each of `rows`, or -1 if it is absent."""
    if not is_optional or (gaps := column.gaps()) is None:
        return column, rows
    if gaps.present is not None:
        gaps.present.fetch = column.fetch
    return gaps.present, gaps.positions[rows]


def _files_at(location: Location) -> list[Location]:
    if location.name.lower().endswith(file_kinds.SUFFIXES):
        return [location]
    return files_in(location, *file_kinds.SUFFIXES, ".json")


def _observations_without_copy(names: list[str]) -> list[str]:
    """A copy of the next observations gives the final ones by itself."""
    roots = {name.partition("/")[0] for name in names}
    uncopied = set(spellings.all_named("observation", roots)) - spellings.next_paths(names).keys()
    return [name for name in names if name.partition("/")[0] in uncopied]


def _joined(parts: list[Any], dtype: np.dtype[Any] | None) -> Any:
    """The rows of an episode's pieces. Numbers are widened to `dtype`, where none changes."""
    rows = parts[0]
    if len(parts) > 1 and isinstance(rows, Clip):
        raise UnsupportedError(f"the episode goes on from {rows.video.location} in another video")
    if len(parts) > 1 and isinstance(rows, StoredValues):
        rows = replace(rows, rows=np.concatenate([part.rows for part in parts]))
    elif len(parts) > 1:
        are_arrays = all(isinstance(part, np.ndarray) for part in parts)
        rows = np.concatenate(parts) if are_arrays else [row for part in parts for row in part]
    if (
        isinstance(rows, np.ndarray)
        and dtype is not None
        and dtype.kind in "iuf"
        and rows.dtype != dtype
    ):
        widened = rows.astype(dtype)
        return widened if np.array_equal(widened.astype(rows.dtype), rows, True) else rows
    return rows


class FileAnEpisode(Named):
    _is_file_an_episode = True


class InMemory(Named):
    """A DataFrame or an Arrow table."""

    has_files = False

    def __init__(self, table: Any, choices: Choices) -> None:
        # Its checksum is in its name, so that an import goes on only with the same table.
        checksum = 0
        for batch in table.to_batches(4 * flat.rows_in_block(bytes_per_row(table))):
            with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as stream:
                stream.write_batch(batch)
            checksum = crc32c(sink.getvalue(), checksum)
        super().__init__(Location.placeholder(f"the table {checksum:08x}"), choices, table)
