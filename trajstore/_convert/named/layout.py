"""Finds the runs of steps in a source: its files, their groups, or an axis of their arrays."""

import logging
import re
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from trajstore._arrays import run_starts
from trajstore._convert import convention, hdf5
from trajstore._convert.named import file_kinds, padding, runs, spellings, tables
from trajstore._convert.named.bundle import Bundle
from trajstore._convert.named.steps import RunSteps
from trajstore._convert.reader import Choices, OpenFiles, read_errors
from trajstore._display import format_names, keyword
from trajstore._storage.location import Location
from trajstore.errors import ArgumentError, MissingFileError

_SHARD = re.compile("part-[0-9]|[0-9]-of-[0-9]")
_NOT_JSON = tuple(suffix for suffix in file_kinds.SUFFIXES if suffix not in tables.JSON_SUFFIXES)
_KINDS = (hdf5.SUFFIXES, (".npz",), _NOT_JSON, tables.JSON_SUFFIXES + tables.PLAIN_JSON)
"""Of a folder's files, only those of the first kind that it has are read."""

logger = logging.getLogger("trajstore")


class Lane(NamedTuple):
    axis: int
    position: int


class RunLocation(NamedTuple):
    """Where a series of steps lies."""

    location: Location
    group: str | None = None
    lane: Lane | None = None

    @property
    def unit(self) -> str:
        if self.lane:
            return "environment" if self.lane.axis else "row"
        return "group" if self.group else "folder or file"


class SourceLayout:
    def __init__(
        self, location: Location, choices: Choices, is_file_an_episode: bool, table: Any = None
    ) -> None:
        """`table` is an Arrow table, for a source in memory that is only named by `location`."""
        self.location, self.choices = location, choices
        self.is_file_an_episode = is_file_an_episode
        self._table = table
        self._parsed = tables.Parsed()
        self.locations = _locations_in(location) if table is None else [location]
        self.cameras = None
        if table is None:
            self.cameras = file_kinds.cameras_of(choices.root or location, self.locations[0])
        self.are_shards = False
        self.runs: list[RunLocation] = []

    @property
    def is_hdf5(self) -> bool:
        return self.locations[0].name.endswith(hdf5.SUFFIXES)

    @property
    def _is_table(self) -> bool:
        return self.locations[0].name.lower().endswith(tables.SUFFIXES + tables.PLAIN_JSON)

    def find_runs(self, files: OpenFiles) -> None:
        first = self.bundle(RunLocation(self.locations[0]), files)
        if first.groups:
            for location in self.locations:
                self.runs += [
                    RunLocation(location, group) for group in self._held(location, files).groups
                ]
            return
        if not first.columns or not len(runs.anchor(first)):
            raise ArgumentError(f"{self.locations[0]} has no steps")
        with read_errors(self.locations[0]):
            axis = self._lane_axis(first)
        if axis is not None:
            for location in self.locations:
                count = runs.anchor(self.bundle(RunLocation(location), files)).shape[axis]
                self.runs += [RunLocation(location, lane=Lane(axis, at)) for at in range(count)]
        elif self._is_table and len(self.locations) > 1 and self._go_on_in_each_other():
            self.are_shards = True
            self.runs = [RunLocation(self.location)]
        else:
            self.runs = [RunLocation(location) for location in self.locations]

    def bundle(self, run: RunLocation, files: OpenFiles) -> Bundle:
        """Under the names that the user gives its columns."""
        with read_errors(run.location):
            return files.get("run", run, partial(self._made, run, files))

    def steps(self, run: RunLocation, files: OpenFiles) -> RunSteps:
        return RunSteps(self.bundle(run, files), run.location)

    def _made(self, run: RunLocation, files: OpenFiles) -> Bundle:
        bundle = self._held(run.location, files)
        if run.group is not None:
            bundle = bundle.groups[run.group]()
        if not bundle.groups:
            names = convention.apply_renames(bundle.columns, self.choices.rename, run.location)
            columns = {names[name]: rows for name, rows in bundle.columns.items()}
            labels = {names[name]: found for name, found in bundle.names.items()}
            bundle = Bundle(columns, bundle.attrs, names=labels)
        if run.lane:
            bundle = runs.lane(bundle, run.lane.axis, run.lane.position)
        elif self._may_be_buffer(bundle, run):
            bundle = padding.without_unused_room(bundle, len(runs.anchor(bundle)))
        return replace(bundle, close=lambda: None)

    def _held(self, location: Location, files: OpenFiles) -> Bundle:
        return files.get("bundle", location, partial(self._opened, location))

    def _opened(self, location: Location) -> Bundle:
        if self.cameras is None:
            return tables.of_table(str(location), self._table)
        if self.are_shards:
            return self.cameras.add_to(tables.opened(self.locations, self._parsed), location)
        has_several = len(self.locations) > 1
        array_name = "observation" if has_several else None
        bundle = file_kinds.opened(location, self.choices, self._parsed, array_name)
        if self.is_file_an_episode:
            bundle.groups = {}
        return self.cameras.add_to(bundle, location)

    def _may_be_buffer(self, bundle: Bundle, run: RunLocation) -> bool:
        is_alone = len(self.locations) == 1 and run.group is None and not bundle.groups
        if not is_alone or self.is_file_an_episode or not bundle.columns:
            return False
        return runs.anchor(bundle).inner is None

    def _lane_axis(self, first: Bundle) -> int | None:
        asked, source = self.choices.episode_by, self.locations[0]
        axis = runs.AXES.get(str(asked))
        if axis is not None and len(runs.anchor(first).shape) < 2:
            raise ArgumentError(f"{keyword('episode_by', str(asked))} needs arrays of two axes")
        if asked is not None or self.is_file_an_episode:
            return axis
        if self.choices.ends == () and runs.anchor(first).inner is None:
            return None
        if len(self.locations) > 1 and not self._is_table:
            return runs.sure_lane_axis(first)
        return runs.lane_axis(first, source)

    def _go_on_in_each_other(self) -> bool:
        """Whether the tables are parts of one, and not logs that each number their own episodes."""
        are_named_so = bool(_SHARD.search(self.locations[0].name))
        asked = self.choices.episode_by
        labels = []
        for location in self.locations[:2]:
            with read_errors(location), closing(OpenFiles()) as files:
                steps = self.steps(RunLocation(location), files)
                name = str(asked) if asked in steps.columns else steps.label_column("episode")
                if name is None:
                    return are_named_so and bool(steps.flags(*spellings.END_FLAGS))
                labels.append(steps.values(name))
        first, second = labels
        if len(run_starts(first)) == 1:
            return len(run_starts(second)) > 1 and first[0] == second[0]
        return are_named_so or first[0] != second[0]


def _locations_in(location: Location) -> list[Location]:
    """The files, or the folders, that each hold some of the steps."""
    files = _of_one_kind(file_kinds.data_files(location))
    are_columns = files and all(file.name.endswith(".npy") for file in files)
    if tables.shards_in(location) or (are_columns and not _are_numbered(files)):
        return [location]
    if files:
        return files
    folders = file_kinds.episode_folders(location)
    if not folders:
        raise MissingFileError(f"{location} has no file of named arrays, and no table")
    return folders


def _of_one_kind(files: list[Location]) -> list[Location]:
    """A table of scores often lies beside the files of the episodes."""
    for suffixes in _KINDS:
        taken = [file for file in files if file.name.lower().endswith(suffixes)]
        if taken:
            break
    if len(taken) < len(files):
        others = [file.name for file in files if not file.name.lower().endswith(suffixes)]
        logger.warning("Leaving out %s, of another kind than %s.", format_names(others), taken[0])
    return taken


def _are_numbered(files: list[Location]) -> bool:
    """Whether there are several, and their names differ only in a number."""
    return len(files) > 1 and len({re.sub("[0-9]+", "0", file.name) for file in files}) == 1
