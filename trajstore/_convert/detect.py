"""Finds the dataset at a path, and the reader for its format."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from trajstore._columns.cells import column_names, is_a
from trajstore._convert import arrow_tables, dreamer, hdf5
from trajstore._convert.bags import recordings
from trajstore._convert.bags.bag_reader import Bags
from trajstore._convert.demonstrations import Aloha, Robomimic
from trajstore._convert.lerobot.importer import LeRobot
from trajstore._convert.minari import Minari
from trajstore._convert.named import file_kinds, tables
from trajstore._convert.named.named_reader import FileAnEpisode, InMemory, Named
from trajstore._convert.reader import Choices, Reader, files_in, list_names, read_errors
from trajstore._convert.rlds import Rlds
from trajstore._convert.torchrl_memmap import Memmap
from trajstore._convert.zarr_buffer import ZarrBuffer
from trajstore._display import format_names, keyword
from trajstore._format.log import HINT, entry_file
from trajstore._storage.location import Location
from trajstore.errors import ArgumentError, MissingFileError, UnsupportedError

OPENX_ROOT = "gs://gresearch/robotics"

FORMATS: dict[str, type[Reader]] = {
    "rlds": Rlds,
    "lerobot": LeRobot,
    "minari": Minari,
    "arrays": Named,
    "d4rl": Named,
    "robomimic": Robomimic,
    "libero": Robomimic,
    "aloha": Aloha,
    "zarr": ZarrBuffer,
    "npz": Named,
    "npz-dreamer": dreamer.AlwaysLate,
    "npz-plain": FileAnEpisode,
    "memmap": Memmap,
    "bag": Bags,
}

_MARKERS = {
    "dataset_info.json": "rlds",
    "meta/info.json": "lerobot",
    "meta_data/info.json": "lerobot",
    "main_data.hdf5": "minari",
    "0/metadata.json": "minari",
    "meta/episode_ends/.zarray": "zarr",
    "meta/episode_ends/zarr.json": "zarr",
    "storage/storage_metadata.json": "memmap",
    "meta.json": "memmap",
}
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")
_NUMBER = re.compile(r"(?<![0-9])(?<![-_]v)[0-9]+")  # Not the version in "hopper-v2".
_STORE = "trajstore"
_OTHER_LAYOUTS = "see 'Any other layout' in docs/importing.md"
_MAX_DESCENT = 8
_MAX_FOLDERS = 256


def reader_for(
    source: Any, format: str | None, choices: Choices, options: Mapping[str, Any] | None
) -> Reader:
    """The reader for a path, a URL, an "openx:" name or a table in memory."""
    if format is not None and format not in FORMATS:
        raise ArgumentError(f"the format must be one of {format_names(FORMATS)}, not {format!r}")
    if column_names(source) is not None:
        _check_options(InMemory, choices, "a table")
        return InMemory(_as_arrow(source, choices), choices)
    if isinstance(source, str) and source.startswith("openx:"):
        location, found = _locate_openx(source, options), "rlds"
    else:
        root = Location.of(source, options)
        location, found = _find_dataset(root, format)
        choices = replace(choices, root=root)
    reader_class = FORMATS[format or found]
    is_divided = choices.ends is not None or choices.episode_by is not None
    if (format or found) == "npz" and not is_divided:
        files = files_in(location, ".npz")
        reader_class = (
            dreamer.Dreamer if files and dreamer.has_late_actions(files[0]) else reader_class
        )
    cameras = {}
    if issubclass(reader_class, Aloha | Robomimic | dreamer.Dreamer):
        cameras = file_kinds.cameras_of(choices.root or location, location).left_out()
    if (
        format is None
        and found == "aloha"
        and (is_divided or (cameras and _lacks_frames(location)))
    ):
        reader_class, cameras = Named, {}
    _check_options(reader_class, choices, f"{location}, which is {format or found!r}")
    with read_errors(location):
        reader = reader_class(location, choices)
    reader.left_out |= dict.fromkeys(cameras, "this format has its frames within its files")
    return reader


def _lacks_frames(location: Location) -> bool:
    """Whether files that are laid out as ALOHA's have no cameras of their own."""
    file = files_in(location, *hdf5.SUFFIXES)[0]
    with read_errors(file), hdf5.open_file(file) as root:
        return "observations/images" not in root


def format_of(reader: Reader) -> str:
    """The name of the format that a reader reads."""
    names = {reader_class: name for name, reader_class in reversed(FORMATS.items())}
    return next((names[x] for x in type(reader).__mro__ if x in names), "npz")


def _check_options(reader_class: type[Reader], choices: Choices, source: str) -> None:
    """Raise if the user gave an option that the format does not use."""
    for name in ("split", "ends", "episode_by", "clock", "signals"):
        if getattr(choices, name) is not None and name not in reader_class.options:
            raise ArgumentError(f"{keyword(name)} means nothing in {source}")


def _as_arrow(table: Any, choices: Choices) -> Any:
    try:
        return (
            arrow_tables.from_pandas(table, may_have_gaps=bool(choices.optional))
            if is_a(table, "pandas", "DataFrame")
            else pa.table(table)
        )
    except UnsupportedError:
        raise
    except (pa.ArrowException, ValueError) as error:
        raise UnsupportedError(f"the table has a column that Arrow cannot hold: {error}") from None


def _locate_openx(source: str, options: Mapping[str, Any] | None) -> Location:
    """The folder of a dataset of Open X-Embodiment, by default of its newest version."""
    if not (parts := re.fullmatch(rf"openx:(\w[\w.-]*)(?:[:/@]({_VERSION.pattern}))?", source)):
        raise ArgumentError(f"expected 'openx:name' or 'openx:name:0.1.0', not {source!r}")
    name, version = parts.groups()
    mirror = os.environ.get("TRAJSTORE_OPENX_ROOT")
    root = Location.of(mirror or OPENX_ROOT, options, defaults={} if mirror else {"token": "anon"})
    if version and (root / name / version / "dataset_info.json").exists():
        return root / name / version
    versions = list(filter(_VERSION.fullmatch, list_names(root / name)))
    if versions and not version:
        return root / name / versions[-1]
    if versions:
        raise MissingFileError(
            f"{root / name} has no version {version}, only {format_names(versions)}"
        )
    known = list_names(root)
    close = [x for x in known if name in x] or difflib.get_close_matches(name, known)
    advice = f"Its datasets are {format_names(known, 100)}"
    if close or not known:
        unlisted = f"If it cannot be listed, give the version, as in 'openx:{name}:0.1.0'"
        advice = f"Did you mean {format_names(close)}?" if close else unlisted
    raise MissingFileError(f"{root} has no dataset {name!r}. {advice}")


def _find_dataset(start: Location, format: str | None) -> tuple[Location, str]:
    """The location and format of the dataset at `start`, or of the only one under it."""
    if format == "bag":
        return start, format
    level, found = [start], list[tuple[Location, str]]()
    for _ in range(_MAX_DESCENT):
        known = {location: _recognise(location, format) for location in level}
        if known.get(start) == (start, _STORE):
            raise ArgumentError(f"{start} is a store already: open it, or copy it")
        found += [pair for pair in known.values() if pair and pair[1] != _STORE]
        parents = [location for location in level if not known[location]]
        episodes = [location for location in parents if _has_episode_folders(location, format)]
        found += [(location, "arrays") for location in episodes]
        level = [
            folder
            for location in parents
            if location not in episodes
            for folder in _subfolders(location)
        ]
        if len(found) > 1 or not 0 < len(level) <= (_MAX_FOLDERS if start.is_local else 8):
            break
    if not found and format is None and any(files_in(x, *recordings.SUFFIXES) for x in level[:8]):
        return start, "bag"  # It has too many folders to be searched, as one for each recording.
    if len(found) > 1:  # A folder of logs or scores often lies beside a dataset.
        found = [pair for pair in found if not _has_only_text(pair[0])] or found
    if found and all(kind == "bag" for _, kind in found):  # Each recording is an episode.
        return start, "bag"
    if len(found) > 1:
        raise _several_error(start, [location for location, _ in found])
    if found:
        return found[0]
    if not start.is_web and not start.exists():
        raise MissingFileError(f"{start} does not exist")
    if start.is_web and format is None and not start.exists():
        raise MissingFileError(
            f"the server has no dataset at {start}: give the folder that has its metadata"
        )
    if format is not None:
        return start, format  # The reader will say which file is missing.
    if start.name.endswith((".pkl", ".pickle")):
        raise UnsupportedError(
            f"{start} is a pickle, which can run code. If you trust it, load it yourself and "
            "give its episodes to store.extend(): " + _OTHER_LAYOUTS
        )
    raise UnsupportedError(
        f"{start} holds no dataset of a known format; those are {format_names(FORMATS)}. If a "
        f"download is unfinished, finish it; {keyword('format')} tells what it lacks. For any "
        f"other layout, give its episodes to store.extend(): {_OTHER_LAYOUTS}"
    )


def _has_only_text(location: Location) -> bool:
    """Whether a location has only CSV or JSON Lines files."""
    files = file_kinds.data_files(location)
    is_text = [x.name.lower().endswith(tables.TEXT_SUFFIXES + tables.PLAIN_JSON) for x in files]
    return bool(files) and all(is_text) and _recognise(location, None) == (location, "arrays")


def _has_episode_folders(location: Location, format: str | None) -> bool:
    """Whether the subfolders are episodes of named arrays: numbered, or said to be by `format`.

    Where their names differ in more than numbers, as `success_0` and `failure_1` do, their files
    must have the same names.
    """
    names = [name for name in list_names(location) if "." not in name]
    names = [x for x in names if re.search("[0-9]", x) or file_kinds.data_files(location / x)]
    if len(names) < 2 or not (format == "arrays" or all(map(_NUMBER.search, names))):
        return False
    examples = {_NUMBER.sub("0", name): location / name for name in reversed(names)}
    contents = set()
    for folder in list(examples.values())[:_MAX_FOLDERS]:
        found = _recognise(folder, None)
        if found is None or FORMATS.get(found[1]) not in (Named, Aloha):
            return False
        files = file_kinds.data_files(folder)
        names_within = (_NUMBER.sub("0", file.name.replace(folder.name, "")) for file in files)
        contents.add(frozenset(names_within))
    return len(contents) == 1


def _subfolders(location: Location) -> list[Location]:
    """The folders and zips to search next. Of versions such as 0.1.0, only the newest."""
    names = list_names(location)[: _MAX_FOLDERS + 1]
    if versions := list(filter(_VERSION.fullmatch, names)):
        return [location / versions[-1]]
    return [
        location / name for name in names if name.endswith(".zip") or (location / name).is_folder()
    ]


def _recognise(location: Location, format: str | None) -> tuple[Location, str] | None:
    """The location and format of a dataset, if `location` itself is one."""
    if location.name.endswith(".zip"):
        return location, "zarr"
    if location.is_local and any((location / name).exists() for name in (HINT, entry_file(0))):
        return location, _STORE
    if not location.name.lower().endswith(file_kinds.SUFFIXES):
        if tables.shards_in(location):
            return location, "arrays"
        markers = {m: x for m, x in _MARKERS.items() if not format or FORMATS[x] is FORMATS[format]}
        for marker, found in markers.items():
            if (location / marker).exists() and (
                marker != "meta.json" or Memmap.has_tensordict_meta(location)
            ):
                return location, found
    if files := files_in(location, *hdf5.SUFFIXES):
        found = format or _hdf5_format(files[0])
        if FORMATS[found] is Minari:
            return files[0].parent, found
        if found == "arrays" and not format and not _are_numbered(files) and _is_d4rl(files[0]):
            raise _several_error(location, files)
        return files[0] if len(files) == 1 else location, found
    if files_in(location, ".npz"):
        return location, "npz"
    if format is None and files_in(location, *recordings.SUFFIXES):
        return location, "bag"
    # A table or a checkpoint may well lie beside the folder of a dataset.
    files = file_kinds.data_files(location)
    is_alone = files and not any(map(partial(_recognise, format=format), _subfolders(location)[:8]))
    return (location, "arrays") if is_alone else None


def _hdf5_format(file: Location) -> str:
    with read_errors(file), hdf5.open_file(file) as root:
        if "data" in root and any(
            key.startswith("demo") for key in getattr(root["data"], "keys", list)()
        ):
            return "robomimic"
        if "episode_0/terminations" in root or file.name == "main_data.hdf5":
            return "minari"
        if hasattr(root.get("action"), "shape") and hasattr(root.get("observations"), "keys"):
            return "arrays" if _has_d4rl_flags(root) else "aloha"
        return "arrays"


def _are_numbered(files: list[Location]) -> bool:
    """Whether the files' names differ only in their numbers."""
    return len({_NUMBER.sub("0", file.name) for file in files}) == 1


def _is_d4rl(file: Location) -> bool:
    """Whether a file is laid out as D4RL's, each of which is a dataset of its own."""
    with read_errors(file), hdf5.open_file(file) as root:
        return _has_d4rl_flags(root)


def _has_d4rl_flags(root: Any) -> bool:
    return "terminals" in root or "timeouts" in root


def _several_error(start: Location, locations: list[Location]) -> ArgumentError:
    names = [location.path.removeprefix(f"{start.path}/") for location in locations]
    return ArgumentError(
        f"{start} holds several datasets, so name one: {format_names(names)}. If they are parts "
        f"of one, with the same named arrays, {keyword('format', 'arrays')} takes them all"
    )
