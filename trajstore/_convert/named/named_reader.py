"""Episodes from named arrays or table columns: in one file, or in many files or folders."""

import io
import logging
from contextlib import closing
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from trajstore._arrays import run_starts
from trajstore._checksums import crc32c
from trajstore._convert import convention, flat
from trajstore._convert.named import file_kinds, records, resets, runs, spellings
from trajstore._convert.named.boundaries import Cuts
from trajstore._convert.named.bundle import Bundle, LazyRows
from trajstore._convert.named.division import Division
from trajstore._convert.named.layout import SourceLayout
from trajstore._convert.reader import (
    Choices,
    EmptyEpisodeError,
    OpenFiles,
    Reader,
    SourceRecord,
    files_in,
    read_errors,
)
from trajstore._storage.location import Location
from trajstore.errors import Error

_PROBED_EPISODES = 8

logger = logging.getLogger("trajstore")


class Named(Reader):
    options = ("ends", "episode_by")
    renames_itself = True
    _is_file_an_episode: ClassVar[bool] = False

    def __init__(self, location: Location, choices: Choices, table: Any = None) -> None:
        super().__init__(location, choices)
        self._layout = layout = SourceLayout(location, choices, self._is_file_an_episode, table)
        self._shifts: resets.Shifts = {}
        self._has_told_of_infos = False
        with closing(OpenFiles()) as files:
            layout.find_runs(files)
            self._division = Division(layout, files)
            self.ends = self._division.ends
            self.count = int(self._division.firsts[-1])
            first = layout.bundle(layout.runs[0], files)
            self._shifts = self._found_shifts(files)
        self.left_out |= layout.cameras.left_out() if layout.cameras else {}
        spelled = self._spelled(first)
        standard = convention.standard_names(spelled.values())
        labelled = {standard[spelled[name]]: labels for name, labels in first.names.items()}
        self.metadata = {"names": labelled} if labelled else {}

    def _found_shifts(self, files: OpenFiles) -> resets.Shifts:
        """Those on which the first episodes agree."""
        found: list[resets.Shifts] = []
        for number in range(min(self.count, _PROBED_EPISODES)):
            try:
                with read_errors(self.file(number)):
                    leaves = self.record(number, files).leaves
                    if "action" in leaves and len(leaves["action"].load()) < 2:
                        continue
                    found.append(resets.shifts(leaves))
            except Error:
                continue  # It is reported in its turn.
            if not found[-1] or found[-1] != found[0]:
                return {}
        if not found:
            return {}
        logger.warning(
            "Each episode of %s has a row without an action. Its other rows are the steps, and "
            "its last observation is the final one.",
            self.location,
        )
        return found[0]

    def file(self, number: int) -> Location:
        return self._layout.runs[self._division.run_of(number)].location

    def files_of(self, number: int) -> list[Location]:
        """A run's files count for its first episode. Other things may lie in a run's folder."""
        at = self._division.run_of(number)
        location = self._layout.runs[at].location
        if number != self._division.firsts[at]:
            return []
        if self._layout.are_shards:
            return self._layout.locations
        if location.name.lower().endswith(file_kinds.SUFFIXES):
            return [location]
        return files_in(location, *file_kinds.SUFFIXES, ".json")

    def parts(self) -> list[int]:
        """A file's episodes are read fastest in order, unless it is one that can seek."""
        if self._layout.is_hdf5:
            return list(range(self.count))
        paths = np.array([run.location.path for run in self._layout.runs], dtype=object)
        return list(self._division.firsts[run_starts(paths)].tolist())

    def record(self, number: int, files: OpenFiles) -> SourceRecord:
        at = self._division.run_of(number)
        position = number - int(self._division.firsts[at])
        run = self._layout.runs[at]
        bundle = self._layout.bundle(run, files)
        count = len(runs.anchor(bundle)) if bundle.columns else 0
        if not count:
            raise ValueError("it has no steps")
        cuts = self._division.cuts_of(at, files)
        rows = cuts.rows_of(position)

        attrs = self._origin(run.location) | bundle.attrs
        columns = self._wanted_columns(bundle, cuts)
        if cuts.labels:
            label = columns.pop(cuts.labels).read(rows[0], rows[0] + 1)
            attrs[cuts.labels.lstrip("_")] = np.ravel(label)[0]
        leaves, own_attrs = records.shares(columns, count, cuts, position)
        leaves = convention.pair_with_next(leaves, spellings.next_paths(leaves))

        spelled = self._spelled(bundle)
        left_out = bundle.columns.keys() - leaves.keys()
        origins = {spelled[name]: name for name in leaves}
        leaves = {spelled[name]: leaf for name, leaf in leaves.items()}
        if self._shifts and len(rows) < 2:
            raise EmptyEpisodeError("it has an observation, but no step")
        if self._shifts:
            leaves = resets.aligned(leaves, self._shifts)
        return SourceRecord(
            leaves, attrs | own_attrs, bool(cuts.complete[position]), origins, left_out
        )

    def _origin(self, location: Location) -> dict[str, Any]:
        """The attribute that names an episode's file or folder, where that tells something."""
        is_one_of_many = len(self._layout.locations) > 1 and not self._layout.are_shards
        if not is_one_of_many:
            return {}
        return {"folder" if location.is_folder() else "file": location.name}

    def _wanted_columns(self, bundle: Bundle, cuts: Cuts) -> dict[str, LazyRows]:
        columns = {name: rows for name, rows in bundle.columns.items() if name not in cuts.spent}
        # imitation pickles each step's `infos`, in files that are otherwise plain.
        if "indices" in cuts.spent and "infos" in columns and columns["infos"].is_pickle:
            infos = columns.pop("infos")
            if not self._has_told_of_infos:
                self._has_told_of_infos = True
                logger.warning("Leaving out %s, since a pickle can run code.", infos.label)
        return columns

    def _spelled(self, bundle: Bundle) -> dict[str, str]:
        """The store's name for each column."""
        roots = {name.partition("/")[0] for name in bundle.columns}
        renamed = {}
        for role in spellings.RENAMED:
            names = spellings.all_named(role, roots)
            if names and role not in roots:
                renamed[names[0]] = role
        return convention.apply_renames(bundle.columns, renamed, None)


class FileAnEpisode(Named):
    _is_file_an_episode = True


class InMemory(Named):
    """A DataFrame or an Arrow table."""

    has_files = False

    def __init__(self, table: Any, choices: Choices) -> None:
        # Its checksum is in its name, so that an import goes on only with the same table.
        checksum = 0
        for batch in table.to_batches(4 * flat.rows_in_block(table.nbytes / max(len(table), 1))):
            with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as stream:
                stream.write_batch(batch)
            checksum = crc32c(sink.getvalue(), checksum)
        super().__init__(Location.placeholder(f"the table {checksum:08x}"), choices, table)
