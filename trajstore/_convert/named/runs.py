"""Splits a source into runs, and opens each with the user's renames applied.

A run is consecutive rows that hold one or more episodes. It is a file, an episode's folder, a group
such as `traj_3/`, or one index along an episode or environment axis. Tables that are named as
shards, such as `part-0`, are one run together.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from trajstore._columns.schema import is_under
from trajstore._convert import convention, hdf5
from trajstore._convert.named import axes, file_kinds, flags, readings, spellings, tables
from trajstore._convert.named.bundle import Bundle, LazyRows, PresentCells
from trajstore._convert.named.evidence import step_column
from trajstore._convert.named.readings import Reading, Unclear
from trajstore._convert.reader import Choices, OpenFiles, read_errors
from trajstore._storage.location import Location
from trajstore.errors import MissingFileError

_SHARD = re.compile("part-[0-9]|[0-9]-of-[0-9]")
_EPISODE = re.compile(r"(^|[^a-z])(ep|episode|traj|trajectory|demo)[-_ ]?[0-9]", re.I)
_NOT_JSON = tuple(suffix for suffix in file_kinds.SUFFIXES if suffix not in tables.JSON_SUFFIXES)
_KINDS = (hdf5.SUFFIXES, (".npz",), _NOT_JSON, tables.JSON_SUFFIXES + tables.PLAIN_JSON)
"""Of a folder's files, only those of the first kind that it has are read."""


class Run(NamedTuple):
    """The address of a run: a file, and perhaps a group or a lane in it."""

    location: Location
    group: str | None = None
    lane: tuple[int, int] | None = None
    """An axis, and a position along it."""
    window: tuple[int, int] | None = None
    """The start and stop of the rows that are not padding."""

    @property
    def axis(self) -> int | None:
        """0 if the run is a row of the arrays, and 1 if it is one environment's column of them."""
        return self.lane[0] if self.lane else None

    @property
    def unit(self) -> str:
        if self.lane:
            return "environment" if self.lane[0] else "row"
        return "group" if self.group else "file or folder"

    @property
    def is_named_an_episode(self) -> bool:
        is_numbered = re.fullmatch("((run|rollout)[-_ ]?)?[0-9]+", self.group or "")
        return not self.lane and bool(
            is_numbered or _EPISODE.search(self.group or self.location.name)
        )

    def __str__(self) -> str:
        part = self.lane[1] if self.lane else self.group
        return str(self.location) if part is None else f"{self.unit} {part!r} of {self.location}"


class Runs:
    """Opens a source's runs. `table` is an Arrow table, for a source in memory."""

    def __init__(self, location: Location, choices: Choices, table: Any = None) -> None:
        self.location, self.choices = location, choices
        self.left_out: dict[str, str] = {}
        self.decisions: dict[str, None] = {}
        self._table, self._parsed = table, tables.Parsed()
        self._axis: int | None = None
        self.locations = [location] if table is not None else self._locations()
        self.cameras = None
        if table is None:
            self.cameras = file_kinds.cameras_of(choices.root or location, self.locations[0])
        self._are_tables = self.locations[0].name.lower().endswith(
            tables.SUFFIXES + tables.PLAIN_JSON
        ) or bool(table is None and tables.shards_in(location))
        self.shards: list[Location] = []
        name = self.locations[0].name
        if len(self.locations) > 1 and self._are_tables and _SHARD.search(name):
            self.shards, self.locations = self.locations, [location]

    def under(self, choices: Choices) -> "Runs":
        """The same source, to be read in another way. Text is not parsed again."""
        other = Runs(self.location, choices, self._table)
        other._parsed = self._parsed
        return other

    def _locations(self) -> list[Location]:
        """The files, or the folders, that each hold some of the steps."""
        location = self.location
        if tables.shards_in(location):
            return [location]
        if not (files := file_kinds.data_files(location)):
            if folders := file_kinds.episode_folders(location):
                return folders
            raise MissingFileError(f"{location} has no file of named arrays, and no table")
        # A table of scores often lies beside the files of the episodes.
        kinds = ([x for x in files if x.name.lower().endswith(kind)] for kind in _KINDS)
        taken = next(filter(None, kinds))
        are_numbered = len({re.sub("[0-9]+", "0", x.name) for x in taken}) == 1 < len(taken)
        if all(file.name.endswith(".npy") for file in taken) and not are_numbered:
            return [location]  # Each file is a column.
        others = sorted({file.name for file in files} - {file.name for file in taken})
        self.left_out |= dict.fromkeys(others, f"it is of another kind than {taken[0].name}")
        return taken

    def runs_in(self, location: Location, files: OpenFiles, is_one_run: bool) -> list[Run]:
        bundle = self._file_bundle(location, files)
        self.left_out |= bundle.left_out
        self.decisions |= dict.fromkeys(bundle.decisions)
        if bundle.groups and not (
            bundle.columns and (is_one_run or self._are_agents(bundle, location))
        ):
            return [Run(location, group) for group in bundle.groups]
        if not bundle.columns or is_one_run:
            return [Run(location)]
        whole = _renamed(bundle, self.choices, None)
        if self._axis is None or not axes.has_two_axes(whole):
            self._axis, why = axes.lane_axis(whole, self.choices, location, len(self.locations))
            if self._axis is None:
                return [Run(location)]
            what = "environments" if self._axis else "episodes"
            self.decisions[f"The {what} lie along axis {self._axis}, since {why}."] = None
        count = axes.main_column(whole).shape[self._axis]
        return [Run(location, lane=(self._axis, position)) for position in range(count)]

    def _are_agents(self, bundle: Bundle, location: Location) -> bool:
        """Whether numbered arrays are agents. Episodes may differ in length, and agents may not."""
        choices = self.choices
        members = [group() for group in bundle.groups.values()]
        lengths = {len(step_column(member)) for member in members if member.columns}
        is_counted = bool(spellings.all_named("count", bundle.attrs))
        if choices.episode_by == readings.GROUPS or len(lengths) > 1 or is_counted:
            return False
        in_all = sum(len(x) in lengths for x in bundle.columns.values())
        in_members = sum(len(x) in lengths for member in members for x in member.columns.values())
        if in_all > in_members or choices.ends is not None or choices.episode_by is not None:
            return True
        raise Unclear(
            f"the numbered arrays of {location} are equally long",
            [
                Reading({"episode_by": readings.GROUPS}, "each number is an episode"),
                readings.ends_at([], "they are the agents of one"),
            ],
        )

    def bundle(self, run: Run, files: OpenFiles) -> Bundle:
        """A run's columns, under the names that the user gives them."""
        with read_errors(run.location):
            return files.get("run", run, partial(self._open_run, run, files))

    def has_lists(self, run: Run, files: OpenFiles) -> bool:
        """Whether a lane is a list of its own length, and so has no padding."""
        bundle = self._file_bundle(run.location, files)
        return bool(axes.list_of_steps(bundle)) or step_column(bundle).is_ragged

    def _open_run(self, run: Run, files: OpenFiles) -> Bundle:
        bundle = self._file_bundle(run.location, files)
        if run.group is not None:
            bundle = bundle.groups[run.group]()
            self.decisions |= dict.fromkeys(bundle.decisions)
        if run.lane:
            # A list of steps shows its columns only in a lane, so those are renamed afterwards.
            names = set(bundle.columns)
            bundle = axes.lane(_renamed(bundle, self.choices, None), *run.lane)
            later = {
                old: new
                for old, new in self.choices.rename.items()
                if not any(f"{name}/".startswith(f"{old}/") for name in names)
            }
            bundle = _renamed(bundle, replace(self.choices, rename=later), run.location)
        else:
            bundle = _renamed(bundle, self.choices, run.location)
        bundle.columns |= flags.as_bools(bundle, run)
        if self._table is None and not self._are_tables:
            bundle.columns = dict(sorted(bundle.columns.items(), key=lambda x: _rank(x[0])))
        if run.window:
            bundle.columns = _without_padding(bundle, *run.window)
        return bundle

    def _file_bundle(self, location: Location, files: OpenFiles) -> Bundle:
        with read_errors(location):
            return files.get("bundle", location, partial(self._open_file, location))

    def _open_file(self, location: Location) -> Bundle:
        if self.cameras is None:
            return tables.of_table(str(location), self._table)
        if self.shards:
            bundle = tables.opened(self.shards, self._parsed)
        else:
            array_name = "observation" if len(self.locations) > 1 else None
            bundle = file_kinds.opened(location, self.choices, self._parsed, array_name)
        return self.cameras.add_to(bundle, location, self.choices.episode_by in readings.AXES)


def _rank(name: str) -> tuple[list[bool], str]:
    """The sort key of a column, since HDF5 keeps no order of arrays. Tables keep their own."""
    return [not spellings.first_under(role, [name]) for role in spellings.RENAMED], name


def _renamed(bundle: Bundle, choices: Choices, source: object) -> Bundle:
    asked = choices.rename.items()
    paths = {old: "action" if new == readings.LATE_ACTION else new for old, new in asked}
    for old, new in asked:
        is_optional = any(is_under(new, path) for path in choices.optional)
        if is_optional and not any(is_under(name, old) for name in bundle.columns):
            del paths[old]
    names = convention.apply_renames(bundle.columns, paths, source)
    columns = {names[name]: rows for name, rows in bundle.columns.items()}
    labels = {names.get(name, name): found for name, found in bundle.names.items()}
    return Bundle(columns, bundle.attrs, names=labels)


def _without_padding(bundle: Bundle, start: int, stop: int) -> dict[str, LazyRows]:
    """The columns without their padding: only the steps from `start` up to `stop`."""
    full = len(step_column(bundle))

    def trimmed(rows: LazyRows) -> LazyRows:
        count = stop - start + len(rows) - full

        def gaps() -> PresentCells | None:
            found = rows.gaps()
            return found and found._replace(positions=found.positions[start : start + count])

        return replace(
            rows,
            shape=(count, *rows.shape[1:]),
            between=lambda first, end: rows.read(start + first, start + end),
            gaps=gaps,
            _whole=None,
        )

    columns = bundle.columns.items()
    return {name: trimmed(x) if len(x) in (full, full + 1) else x for name, x in columns}
