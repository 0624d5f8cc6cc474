"""Reads a LeRobot dataset's `meta/`: `info.json`, and the lists of episodes and tasks."""

import io
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from trajstore._convert.json_fields import Fields
from trajstore._convert.reader import files_in, list_names, read_errors
from trajstore._format.metadata import MAX_BYTES
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, UnsupportedError

_FIELD = re.compile(r"\{(\w+)(?::(0?[0-9]{0,2}d))?\}")
_NUMBERS = ("episode_index", "episode_chunk", "chunk_index", "file_index")

_FIRST_FILE = "chunk-000/file-000.parquet"
_PANDAS_INDEX = "__index_level_0__"

_DEPTH_NUMBERS = ("depth_min", "depth_max", "shift")
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


class Info:
    """What `info.json` declares: the version, the features, and how files are named.

    `decisions` and `left_out` collect what is done where the dataset contradicts itself, as in a
    `Reader`.
    """

    def __init__(self, location: Location) -> None:
        self.decisions: list[str] = []
        self.left_out: dict[str, str] = {}
        self.location, self.file = location, location / "meta/info.json"
        is_old = not self.file.exists() and (location / "meta_data/info.json").exists()
        if is_old:
            self.file = location / "meta_data/info.json"
        self.fields = fields = Fields.read(self.file)
        _check_storage_format(location, fields)
        self.version = 1 if is_old else _major_version(fields)
        self.fps = fields.number("fps")
        if self.fps <= 0:
            raise fields.error("fps", "above 0")
        self.features = {} if is_old else fields.object("features").members()
        self.shapes = {key: tuple(x.integers("shape", [])) for key, x in self.features.items()}
        self.cameras = [key for key, x in self.features.items() if x.text("dtype") == "video"]
        self._chunk_size = fields.count("chunks_size", 1000)
        if not self._chunk_size:
            raise fields.error("chunks_size", "above 0")

    def details(self, key: str) -> Fields:
        """A camera's settings. Versions nest them differently, and some prefix "video." to keys."""
        if (feature := self.features.get(key)) is None:
            return Fields(str(self.file), {})
        parts = feature, feature.object("info", {}), feature.object("video_info", {})
        values = {k.removeprefix("video."): x for part in parts for k, x in part.values.items()}
        return Fields(feature.where, values, feature.prefix)

    def is_depth(self, key: str) -> bool:
        return self.details(key).flag("is_depth_map")

    def declared_file(self, episode: int, row: Fields, camera: str = "") -> Location:
        """The file of an episode's steps, or of one of its cameras, according to the metadata."""
        prefix, chunk = f"videos/{camera}" if camera else "data", episode // self._chunk_size
        values: dict[str, int | str] = {
            "episode_index": episode,
            "episode_chunk": chunk,
            "chunk_index": row.count(f"{prefix}/chunk_index", chunk),
            "file_index": row.count(f"{prefix}/file_index", episode),
            "video_key": camera,
        }
        # `str.format` would let a template reach into objects.
        return self.location / _FIELD.sub(
            lambda field: format(values[field[1]], field[2] or ""), self._template(camera)
        )

    def present_files(self, camera: str = "") -> dict[Location, Mapping[str, int]]:
        """The existing files that fit the template, in order, with the numbers in each path."""
        template = self._template(camera).replace("{video_key}", camera)
        found: dict[Location, Mapping[str, int]] = {self.location: {}}
        for part in template.split("/"):
            keys = [field[1] for field in _FIELD.finditer(part)]
            pattern = "([0-9]+)".join(map(re.escape, _FIELD.split(part)[::3]))
            found = {
                folder / name: {**numbers, **dict(zip(keys, map(int, match.groups()), strict=True))}
                for folder, numbers in found.items()
                for name in (list_names(folder) if keys else [part])
                if (match := re.fullmatch(pattern, name))
            }
        return found

    def _template(self, camera: str) -> str:
        key = "video_path" if camera else "data_path"
        template = self.fields.text(key).replace("\\", "/")
        for name, spec in _FIELD.findall(template):
            if name not in _NUMBERS and (name, spec) != ("video_key", ""):
                raise CorruptionError(f"{key!r} in {self.file} has the unknown field {{{name}}}")
        return template


def _check_storage_format(location: Location, fields: Fields) -> None:
    """Raise unless the steps are in LeRobot's own layout. Other layouts have the same `meta/`."""
    layout = fields.text("storage_format", "") or "lerobot"
    if layout == "trajstore":
        raise UnsupportedError(
            f"{location} is a link to a store, and holds no steps itself: open that store instead"
        )
    if layout != "lerobot":
        raise UnsupportedError(
            f"{location} is a LeRobot dataset whose 'storage_format' is {layout!r}. Only the "
            "layout of Parquet and mp4 files is read: import the dataset that it was converted from"
        )


def _major_version(fields: Fields) -> int:
    key = "codebase_version"
    version = str(fields.values[key]) if key in fields else fields.text(key)
    if not (match := re.fullmatch(r"[vV]?([23])(\.\d+)*", version.strip())):
        raise UnsupportedError(
            f"{key!r} in {fields.where} is {version!r}. Versions 2 and 3 are read, and version 1 "
            "where its info.json lies in meta_data/"
        )
    return int(match[1])


def episodes_location(info: Info) -> Location:
    return info.location / ("meta/episodes" if info.version == 3 else "meta/episodes.jsonl")


def read_episodes(info: Info) -> dict[int, Fields]:
    """The rows of the list of episodes, sorted by number. Empty if the list is missing."""
    location, listed = episodes_location(info), dict[int, Fields]()
    if info.version == 3:
        files = [
            x for chunk in list_names(location) for x in files_in(location / chunk, ".parquet")
        ]
        if not files and (location / _FIRST_FILE).exists():  # A web server may list nothing.
            files = [location / _FIRST_FILE]
        rows = [row for file in files for row in _read_rows(file)]
    else:
        rows = Fields.read_lines(location) if location.exists() else []
    for row in rows:
        earlier = listed.setdefault(number := row.count("episode_index"), row)
        if _without_meta_keys(earlier) != _without_meta_keys(row):
            raise CorruptionError(
                f"episode {number} is described differently by {earlier.where} and by "
                f"{row.where}: remove the one that is out of date"
            )
    return dict(sorted(listed.items()))


def _without_meta_keys(row: Fields) -> dict[str, Any]:
    return {key: x for key, x in row.values.items() if not key.startswith("meta/")}


def read_texts(info: Info, noun: str) -> tuple[Location, dict[int, Any]]:
    """The file that lists each "task" or "subtask", and their texts by number."""
    suffixes = ("parquet", "jsonl") if info.version == 3 else ("jsonl", "parquet")
    files = [info.location / f"meta/{noun}s.{suffix}" for suffix in suffixes]
    if (file := next(filter(Location.exists, files), None)) is None:
        return files[0], {}
    found: dict[int, Any] = {}
    for row in Fields.read_lines(file) if file.name.endswith(".jsonl") else _read_rows(file):
        key = _PANDAS_INDEX if noun not in row and _PANDAS_INDEX in row else noun
        text, number = row.values[key] if key in row else row.text(key), row.count(f"{noun}_index")
        if found.setdefault(number, text) != text:
            raise CorruptionError(f"{row.where} gives {noun} {number} a second, different text")
    return file, found


def _read_rows(file: Location) -> list[Fields]:
    import pyarrow.parquet

    with read_errors(file):
        parquet = pyarrow.parquet.ParquetFile(
            io.BytesIO(file.read()), page_checksum_verification=True
        )
        keys = [key for key in parquet.schema_arrow.names if not key.startswith("stats/")]
        rows = parquet.read(keys, use_threads=False).to_pylist()
    return [Fields(f"row {number} of {file}", row) for number, row in enumerate(rows)]


def store_metadata(info: Info, columns: Mapping[str, str]) -> dict[str, Any]:
    """The metadata for the store. `columns` gives the store's name for each feature."""
    found = {
        "fps": info.fps,
        "robot_type": info.fields.values.get("robot_type"),
        "names": {columns[key]: x for key in info.features if (x := _element_names(info, key))},
        "depth": {columns[key]: _depth(info, key) for key in info.features if info.is_depth(key)},
        "subtasks": _subtasks(info),
        "tools": info.fields.items("tools", []),
    }
    return {key: value for key, value in found.items() if value}


def unread_files(info: Info) -> dict[str, str]:
    """The files that other tools have put beside the steps, and why each is left out."""
    unread = [f"scores/{name}" for name in list_names(info.location / "scores")]
    if (info.location / "meta/modality.json").exists():
        unread.append("meta/modality.json")
    return dict.fromkeys(unread, "it is no part of LeRobot's steps")


def is_done_terminal(info: Info) -> bool:
    """Whether the dataset says that `next.done` marks terminal states, as an export does."""
    done = info.features.get("next.done")
    return done is not None and done.values.get("names") == ["terminated"]


def _element_names(info: Info, key: str) -> list[str]:
    """The names of a feature's elements. Empty if its `names` are those of its axes."""
    feature, shape = info.features[key], info.shapes[key]
    given = feature.values.get("names")
    names = _flatten_names(given)
    is_image = feature.text("dtype") in ("video", "image")
    if key == "next.done" and is_done_terminal(info):
        return []
    if is_image or not names or (shape and len(names) != math.prod(shape)):
        return []
    if len(set(names)) < len(names) and isinstance(given, dict):  # As for two arms.
        names = [
            f"{group}.{name}" for group, each in given.items() for name in _flatten_names(each)
        ]
    if len(set(names)) < len(names):
        info.decisions.append(f"The names of {key!r} repeat, so each gets its position.")
        names = [f"{name}.{position}" for position, name in enumerate(names)]
    return names


def _flatten_names(names: Any) -> list[str]:
    """The names in a list, in nested lists, in `{"motors": [...]}` or in `{name: position}`."""
    if isinstance(names, dict):
        if all(type(position) is int for position in names.values()):
            return sorted(names, key=names.__getitem__)
        names = list(names.values())
    if isinstance(names, list):
        return [name for item in names for name in _flatten_names(item)]
    return [] if names is None else [str(names)]


def _depth(info: Info, key: str) -> dict[str, Any]:
    """A depth camera's unit and, if it holds codes and not distances, what those stand for."""
    is_video = key in info.cameras
    # An image holds distances, whatever its "video." keys say.
    details = info.details(key) if is_video else info.features[key].object("info", {})
    has_codes = details.values.get("pix_fmt") == "gray12le"
    found: dict[str, Any] = dict(_DEPTH_DEFAULTS) if has_codes else {}
    found |= {x: details.number(x) for x in _DEPTH_NUMBERS if x in details}
    if "use_log" in details:
        found["use_log"] = details.flag("use_log")
    if "depth_unit" in details:
        found["depth_unit"] = details.text("depth_unit")
    return found


def _subtasks(info: Info) -> list[Any]:
    """The text of each `subtask_index`."""
    file, texts = read_texts(info, "subtask")
    count = max(texts, default=-1) + 1
    listed = [texts.get(number) for number in range(min(count, MAX_BYTES))]
    if len(json.dumps(listed)) > MAX_BYTES // 2:
        info.left_out[f"meta/{file.name}"] = "it is too large for a store's metadata"
        return []
    return listed
