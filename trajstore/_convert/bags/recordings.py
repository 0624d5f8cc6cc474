"""Finds the files of a source, and tells which of them are parts of one recording."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from trajstore._arrays import Ints
from trajstore._convert.bags.containers import KINDS, container_at
from trajstore._convert.bags.scanning import ScannedFile, Scanner
from trajstore._convert.reader import files_in, list_names, natural_key, read_errors
from trajstore._display import progress_bar
from trajstore._storage.location import Location
from trajstore.errors import Error, needs_extra

SUFFIXES = tuple(KINDS)

_DESCRIPTION = "metadata.yaml"
_MAX_DEPTH = 8
_MAX_PAUSE_NS = 250_000_000
"""A recorder begins the next file of a split bag within this time of its last message."""
_SPLIT_NAME = re.compile(r"(.*?)(?:_?[0-9]{4}(?:-[0-9]{2}){5})?_([0-9]+)\.[a-z3.]+")
"""A prefix, the time at which ROS 1 opened the file, and its number."""


class Listed(NamedTuple):
    """A file, or the files that the description of a ROS 2 bag lists."""

    location: Location
    files: list[Location]
    lacks_description: bool = False
    """Whether it is in the folder of a ROS 2 bag whose recorder never finished."""


@dataclass
class Recording:
    """What becomes one episode."""

    location: Location
    files: list[ScannedFile]
    is_complete: bool
    steps: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    """The time of each step, once the clock is chosen."""
    error: Error | None = None


def list_files(location: Location, depth: int = 0) -> list[Listed]:
    """All the bags at or under `location`, in natural order."""
    files = files_in(location, *SUFFIXES)
    if files == [location]:
        return [Listed(location, files)]
    described = _described_files(location, files) if files else []
    listed = [Listed(location, described)] if described else []
    taken = {file.name.removesuffix(".zstd") for file in described}
    for file in (file for file in files if file.name.removesuffix(".zstd") not in taken):
        # rosbag2 names its files after their folder, and describes them when it stops.
        is_rosbag2 = re.fullmatch(rf"{re.escape(location.name)}_[0-9]+\.db3(\.zstd)?", file.name)
        listed.append(Listed(file, [file], lacks_description=bool(is_rosbag2)))
    for name in list_names(location) if depth < _MAX_DEPTH else ():
        if location / name not in files and (location / name).is_folder():
            listed += list_files(location / name, depth + 1)
    return listed


def _described_files(folder: Location, present: list[Location]) -> list[Location]:
    """The files of the ROS 2 bag that `folder` is, or none if it is no such bag."""
    if not (description := folder / _DESCRIPTION).exists():
        return []
    with needs_extra("bags"):
        from ruamel.yaml import YAML
    with read_errors(description):
        contents = YAML(typ="safe").load(description.read())
    about = contents.get("rosbag2_bagfile_information") if isinstance(contents, dict) else None
    if not isinstance(about, dict):
        return []
    names = [str(path).rpartition("/")[2] for path in about.get("relative_file_paths") or ()]
    found = {file.name.removesuffix(".zstd"): file for file in reversed(present)}
    names = [name.removesuffix(".zstd") for name in names if name.lower().endswith(SUFFIXES)]
    if found.keys().isdisjoint(names) and len(found) >= len(names):  # They were renamed.
        names = sorted(found, key=natural_key)
    return [found.get(name, folder / name) for name in names]


def scan_recordings(listed: list[Listed], scanner: Scanner, joins: bool) -> Iterator[Recording]:
    """Read the files one by one. If it `joins`, a file that continues another is joined to it."""
    unfinished = None  # A recording that the next file may continue.
    with progress_bar(listed[0].location.parent, len(listed), "bags") as bar:
        for each, following in zip_longest(listed, listed[1:]):
            files = [scanner.scan(container_at(file)) for file in each.files]
            bar.update()
            is_complete = not each.lacks_description and all(x.container.is_complete for x in files)
            recording = Recording(each.location, files, is_complete)
            if unfinished and _times_meet(unfinished.files[-1], files[0]):
                is_complete &= unfinished.is_complete
                recording = Recording(unfinished.location, unfinished.files + files, is_complete)
            elif unfinished:
                yield unfinished
            may_go_on = joins and following and _are_consecutive(each.location, following.location)
            unfinished = recording if may_go_on else None
            if not unfinished:
                yield recording


def _are_consecutive(first: Location, second: Location) -> bool:
    """Whether two files are named as a recorder names consecutive parts."""
    one, other = (_SPLIT_NAME.fullmatch(file.name) for file in (first, second))
    if not one or not other or first.parent != second.parent:
        return False
    return one[1] == other[1] and int(one[2]) + 1 == int(other[2])


def _times_meet(before: ScannedFile, after: ScannedFile) -> bool:
    """Names cannot tell `run_0` and `run_1` from two episodes, so the times must meet too."""
    if not before.span or not after.span:
        return False
    (start, end), following = before.span, after.span[0]
    return 2 * following > start + end and abs(following - end) <= _MAX_PAUSE_NS
