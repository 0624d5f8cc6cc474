"""Imports Minari datasets (HDF5, Arrow or Parquet), and exports them as HDF5."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._arrays import Array
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column, Schema, ancestors, is_under, nest
from trajstore._convert import arrow_tables, convention, export, flat, hdf5
from trajstore._convert.export import EpisodePart, Notices, episode_attrs, episode_parts, new_path
from trajstore._convert.json_fields import Fields
from trajstore._convert.reader import (
    Choices,
    EmptyEpisodeError,
    Leaf,
    OpenFiles,
    Reader,
    SourceRecord,
    list_names,
    read_errors,
)
from trajstore._display import format_names, progress_bar
from trajstore._format.metadata import without_plan
from trajstore._read import step_table
from trajstore._read.gaps import Fill
from trajstore._read.selection import Selection, rows_per_block
from trajstore._storage.location import Location, PathLike
from trajstore.errors import CorruptionError, MissingFileError, SchemaError, UnsupportedError

MAX_EPISODES = 1 << 24

_FORMATS = ("hdf5", "arrow", "parquet")
_FILE_METADATA = ("total_episodes", "total_steps", "data_format", "jpeg_encoding", "dataset_size")
_PADDED = ("actions", "rewards", "terminations", "truncations")
_TUPLE_MEMBER = re.compile(r"(?<=/)_index_(?=[0-9]+(/|$))")

Space = dict[str, Any]

_ROOTS = ("observation", "action")

_VERSION = "0.5.4"  # The first version that can store images other than as JPEG.
_FLAGS = {"terminated": "terminations", "truncated": "truncations"}
_OUTCOMES = {"reward": "rewards", **_FLAGS}
_REWARD_STATISTICS = ("sum", "mean", "std", "min", "max")
_CHUNK_BYTES = 256 << 10
_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")


class Minari(Reader):
    has_odd_episodes = True

    def __init__(self, location: Location, choices: Choices) -> None:
        super().__init__(location, choices)
        self._main, described = location / "main_data.hdf5", location / "metadata.json"
        is_old = not described.exists() and self._main.exists()
        metadata = Fields(str(self._main), {}) if is_old else Fields.read(described)
        self._format = metadata.text("data_format", "hdf5")
        if self._format not in _FORMATS:
            raise metadata.error("data_format", "'hdf5', 'arrow' or 'parquet'")
        self.ends = f"where their {'groups' if self._format == 'hdf5' else 'folders'} do"
        if self._format == "hdf5":
            with read_errors(self._main), hdf5.open_file(self._main) as root:
                attributes = convention.to_json(hdf5.attributes(root))
                metadata = replace(metadata, values=attributes | dict(metadata.values))
                present = _episode_numbers(list(root), "episode_")
                self._ids = self._episode_ids(metadata, present, partial(_steps_in_group, root))
        else:
            present = _episode_numbers(list_names(location), "")
            self._ids = self._episode_ids(metadata, present, self._steps_in_folder)
        self.count = len(self._ids)
        self.metadata = {k: x for k, x in metadata.values.items() if k not in _FILE_METADATA}
        self._space_shapes: dict[str, tuple[int, ...]] = {}
        for name, key in (("observations", "observation_space"), ("actions", "action_space")):
            if isinstance(text := metadata.values.get(key), str):
                self._space_shapes |= _space_shapes(
                    name, Fields.parse(f"{key!r} of {metadata.where}", text)
                )
            elif key in metadata:
                self._space_shapes |= _space_shapes(name, metadata.object(key))

    def _episode_ids(
        self, metadata: Fields, present: list[int], steps_of: Callable[[int], int]
    ) -> list[int]:
        """The ids of the episodes, with those that are declared but missing, to fail later."""
        total = metadata.count("total_episodes", len(present))
        if total > MAX_EPISODES:
            raise UnsupportedError(
                f"'total_episodes' in {metadata.where} is {total:,}; the limit is {MAX_EPISODES:,}"
            )
        steps = None
        if self.location.is_local or total > len(present):  # Else it costs a request an episode.
            with suppress(MissingFileError, CorruptionError):  # Reading the episode will report it.
                steps = sum(map(steps_of, present))
        declared = metadata.count("total_steps", -1)
        if total > len(present) and (steps != declared or not present):
            return sorted({*present, *range(total)})
        counts = {"total_episodes": (total, len(present)), "total_steps": (declared, steps)}
        for key, (stated, real) in counts.items():
            if real is not None and stated not in (-1, real):
                self.decisions.append(
                    f"{key!r} in {metadata.where} is {stated}, but the data has {real}. All of it "
                    "is taken."
                )
        return present

    def _steps_in_folder(self, episode: int) -> int:
        """An episode's length. The last row of its table only holds the final observation."""
        import pyarrow.parquet

        with read_errors(location := self._table(episode)), location.open() as file:
            if self._format == "parquet":
                return int(pyarrow.parquet.read_metadata(file).num_rows) - 1
            reader = pa.ipc.open_file(pa.memory_map(location.path) if location.is_local else file)
            return sum(len(reader.get_batch(i)) for i in range(reader.num_record_batches)) - 1

    def _table(self, episode: int) -> Location:
        return self.location / f"{episode}/part-0.{self._format}"

    def file(self, number: int) -> Location:
        return self._main if self._format == "hdf5" else self._table(self._ids[number])

    def files_of(self, number: int) -> list[Location]:
        table = self.file(number)
        return [table] if self._format == "hdf5" else [table, table.parent / "metadata.json"]

    def shared_files(self) -> list[Location]:
        return [self.location / "metadata.json"]

    def record(self, number: int, files: OpenFiles) -> SourceRecord:
        record = (
            self._from_hdf5(number, files) if self._format == "hdf5" else self._from_arrow(number)
        )
        if lacking := [name for name in _PADDED[2:] if name not in record.leaves]:
            raise CorruptionError(f"{self.file(number)} has no {lacking[0]!r} for the episode")
        for name, leaf in record.leaves.items():
            leaf = replace(leaf, load=partial(self._load_in_shape, name, leaf.load))
            # The rows of a picture's space may be JPEG files, which are padded to any size.
            is_picture = len(self._space_shapes.get(name, ())) > 1
            record.leaves[name] = replace(leaf, row_shape=None) if is_picture else leaf
        ends = (flat.any_in_row(record.leaves[name].load())[-1:] for name in _PADDED[2:])
        record.complete = bool(np.any(list(ends)))
        return record

    def _from_hdf5(self, number: int, files: OpenFiles) -> SourceRecord:
        root, name = hdf5.open_shared(files, self._main), f"episode_{self._ids[number]}"
        if name not in root:
            raise MissingFileError(f"{self._main} lacks {name!r}, which 'total_episodes' counts")
        group = hdf5.member(root, name)
        found = {_TUPLE_MEMBER.sub("", path): x for path, x in hdf5.arrays(group).items()}
        if not (length := len(hdf5.member(group, "rewards"))):
            raise EmptyEpisodeError(f"{name!r} in {self._main} has no steps")
        found = {path: x for path, x in found.items() if not path.startswith("options/")}
        steps, others = hdf5.split_steps(found, length)
        leaves = {path: hdf5.leaf(array, self.choices, length) for path, array in steps.items()}
        attrs = nest(hdf5.attributes(group)) | others
        if "options" in group:
            attrs["options"] = hdf5.read_tree(hdf5.member(group, "options"))
        return SourceRecord(leaves, attrs)

    def _from_arrow(self, number: int) -> SourceRecord:
        import pyarrow.parquet

        with self.file(number).open() as file:
            if self._format == "arrow":
                table = pa.ipc.open_file(file).read_all()
            else:
                table = pyarrow.parquet.read_table(file, page_checksum_verification=True)
        table.validate(full=True)
        attrs = dict(Fields.read(self.file(number).parent / "metadata.json").values)
        if attrs.get("total_steps") == len(table) > 0:
            raise CorruptionError(
                f"{self.file(number)} has {len(table)} rows for as many 'total_steps', so it lacks "
                "the row of the last observation"
            )
        if len(table) < 2:
            raise EmptyEpisodeError(f"{self.file(number)} has no steps")
        leaves = {}
        for top in table.schema:
            is_padded = top.name in _PADDED
            column = table[top.name].combine_chunks()[: len(table) - is_padded]
            for name, field, array in arrow_tables.leaf_fields(top.name, top, column):
                leaves[name] = Leaf(partial(_arrow_rows, name, field, array), not is_padded)
        return SourceRecord(leaves, attrs)

    def _load_in_shape(self, name: str, load: Callable[[], Any]) -> Any:
        """Load rows in the shape of their space, or as frames if they are image files."""
        rows, shape = load(), self._space_shapes.get(name)
        if shape is None or (isinstance(rows, np.ndarray) and rows.shape[1:] == shape):
            return rows
        if isinstance(rows, np.ndarray) and rows[:1].size == np.prod(shape):
            return rows.reshape(len(rows), *shape)
        is_bytes = isinstance(rows[0], bytes) or getattr(rows[0], "dtype", None) == np.uint8
        if len(shape) > 1 and is_bytes and convention.are_frames([bytes(rows[0])]):
            column = Column._validated("image", "uint8", shape, False)
            return convention.frames(name, list(map(bytes, rows)), column)
        return rows


def _episode_numbers(names: list[str], prefix: str) -> list[int]:
    found = (re.fullmatch(f"{prefix}(0|[1-9][0-9]*)", name) for name in names)
    return sorted(int(match[1]) for match in found if match)


def _steps_in_group(root: Any, episode: int) -> int:
    try:
        return len(hdf5.member(hdf5.member(root, f"episode_{episode}"), "rewards"))
    except (KeyError, OSError) as error:
        raise CorruptionError(str(error)) from error


def _arrow_rows(name: str, field: Any, array: Any) -> Any:
    rows, shape = arrow_tables.to_rows(name, array), (field.metadata or {}).get(b"shape")
    if shape is None or not isinstance(rows, np.ndarray):
        return rows
    return rows.reshape(len(rows), *(int(size) for size in shape.split(b",") if size))


def _space_shapes(path: str, space: Fields) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The path and shape of each array in a Gymnasium space."""
    if isinstance(space.values.get("subspaces"), list):
        for key, member in enumerate(space.objects("subspaces")):
            yield from _space_shapes(f"{path}/{key}", member)
    elif "subspaces" in space:
        for name, member in space.object("subspaces").members().items():
            yield from _space_shapes(f"{path}/{name}", member)
    elif (kind := space.text("type")) == "Box":
        yield path, tuple(space.integers("shape"))
    elif kind == "Discrete":
        yield path, ()
    elif kind == "MultiDiscrete":
        yield path, np.shape(space.items("nvec"))
    elif kind == "MultiBinary":
        is_list = isinstance(space.values.get("n"), list)
        yield path, tuple(space.integers("n") if is_list else [space.count("n")])


class Spaces:
    """The Gymnasium spaces of a store's observations and actions, as Minari writes them.

    A space comes from the metadata if that fits the columns. Otherwise it spans their dtypes.
    """

    def __init__(self, schema: Schema, metadata: Mapping[str, Any]) -> None:
        self.paths: dict[str, str] = {}
        """The path in an episode's group of each column of observations and actions."""
        self._texts: dict[str, Space] = {}
        self._unbounded: list[str] = []
        self._unfit: list[str] = []
        self._spaces = {}
        for root in _ROOTS:
            key, tree = f"{root}_space", nest(schema)[root]
            space = _declared_space(metadata.get(key), tree)
            if space is None:
                (self._unfit if key in metadata else self._unbounded).append(key)
            self._spaces[key] = space or self._widest_space(root, tree)
            self._add_paths(root, f"{root}s", self._spaces[key])

    def _widest_space(self, name: str, tree: Any) -> Space:
        if isinstance(tree, Column) and tree._is_array:
            return _box(tree)
        if isinstance(tree, Column):
            self._texts[name] = {"type": "Text", "min_length": 0, "max_length": 0, "charset": ""}
            return self._texts[name]
        members = {key: self._widest_space(f"{name}/{key}", below) for key, below in tree.items()}
        positions = [str(position) for position in range(len(members))]
        if members.keys() == set(positions):  # As a tuple is recorded.
            return {"type": "Tuple", "subspaces": [members[position] for position in positions]}
        return {"type": "Dict", "subspaces": members}

    def _add_paths(self, name: str, path: str, space: Space) -> None:
        if "subspaces" not in space:
            self.paths[name] = path
        prefix = "_index_" if space["type"] == "Tuple" else ""
        for key, member in _subspaces(space).items():
            self._add_paths(f"{name}/{key}", f"{path}/{prefix}{key}", member)

    def widen(self, name: str, rows: Array) -> None:
        """Widen a column's `Text` space, if it has one, to hold these rows."""
        if space := self._texts.get(name):
            space["max_length"] = max(space["max_length"], *map(len, rows))
            space["charset"] = "".join(sorted(set(space["charset"]).union(*rows)))

    def to_metadata(self, notices: Notices) -> dict[str, str]:
        unbounded = "so these spaces are as wide as their dtypes"
        notices.add_list(self._unbounded, f"The metadata gives no bounds, {unbounded}")
        notices.add_list(self._unfit, f"The metadata does not describe these columns, {unbounded}")
        return {key: json.dumps(space) for key, space in self._spaces.items()}


def _box(column: Column) -> Space:
    dtype = kind_of(column).numpy_dtype
    bounds: tuple[float, float] = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    if dtype.kind in "iu":
        bounds = np.iinfo(dtype).min, np.iinfo(dtype).max
    low, high = (np.full(column.shape, bound, dtype).tolist() for bound in bounds)
    shape = list(column.shape)
    return {"type": "Box", "dtype": dtype.name, "shape": shape, "low": low, "high": high}


def _subspaces(space: Space) -> dict[str, Space]:
    members = space.get("subspaces", {})
    return members if isinstance(members, dict) else {str(i): x for i, x in enumerate(members)}


def _declared_space(given: Any, tree: Any) -> Space | None:
    """A space from the metadata, as text or parsed. None unless it fits the columns of `tree`."""
    try:
        space: Space = json.loads(given) if isinstance(given, str) else given
        return space if _fits(space, tree) else None
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def _fits(space: Space, tree: Any) -> bool:
    """Whether a space has the keys, shapes and dtypes of a tree of columns."""
    if not isinstance(tree, Column):
        members = _subspaces(space)
        is_alike = space["type"] in ("Dict", "Tuple") and members.keys() == tree.keys()
        return is_alike and all(_fits(members[key], tree[key]) for key in tree)
    if not tree._is_array:
        return space["type"] == "Text" and {"min_length", "max_length", "charset"} <= space.keys()
    dtype = kind_of(tree).numpy_dtype
    match space["type"]:
        case "Box":
            shapes = {tuple(space["shape"]), np.shape(space["low"]), np.shape(space["high"])}
            return shapes == {tree.shape} and np.dtype(space["dtype"]).kind == dtype.kind
        case "Discrete":
            return not tree.shape and dtype.kind in "iu" and {"n", "start"} <= space.keys()
        case "MultiDiscrete":
            return np.shape(space["nvec"]) == tree.shape and {"dtype", "start"} <= space.keys()
        case "MultiBinary":
            return tuple(np.ravel(space["n"])) == tree.shape
    return False


def to_minari(selection: Selection, dest: PathLike, fill: Fill) -> None:
    selection = export.check_exportable(selection, "Minari", export.is_plain)
    _check_transitions(selection.schema)
    selection = export.fill_gaps(selection, fill)
    schema, notices = selection.schema, export.Notices()
    export.note_gaps(selection, notices)
    spaces = Spaces(schema, selection.state.settings.metadata)
    size = rows_per_block(step_table.row_bytes(selection, schema))
    with new_path(dest) as path, progress_bar(dest, selection.num_steps, "steps") as bar:
        (folder := path / "data").mkdir(parents=True)
        with hdf5.create_file(folder / "main_data.hdf5") as (root, check_written):
            episodes = _EpisodeWriter(selection, root, spaces)
            for part in episode_parts(selection, schema, size):
                episodes.add(part)
                check_written()
                bar.update(part.stop - part.first)
        metadata = _dataset_metadata(selection) | spaces.to_metadata(notices)
        metadata = episodes.without_wrong_rate(metadata)
        episodes.note(notices)
        metadata["dataset_id"] = _dataset_id(Path(Location.of(dest).path), notices)
        metadata["dataset_size"] = round((folder / "main_data.hdf5").stat().st_size / 1e6, 1)
        (folder / "metadata.json").write_text(json.dumps(metadata))
    notices.log()


def _check_transitions(schema: Schema) -> None:
    """Raise unless the columns have the observations, actions and rewards that Minari needs."""
    needed = ("observation", "action", "reward")
    if absent := [path for path in needed if not any(is_under(name, path) for name in schema)]:
        raise UnsupportedError(
            f"Minari needs {format_names(absent)}, and the columns are {format_names(schema)}: "
            "rename_columns or add_columns can supply that"
        )
    observed = [name for name in schema if is_under(name, "observation")]
    if unfinished := [name for name in observed if not schema[name].final]:
        raise UnsupportedError(
            f"Minari needs the observation after each episode's last step, and there is no final "
            f"value of {format_names(unfinished)}. A map can give up the last step to make one, as "
            "docs/exporting.md shows"
        )
    for name in schema:
        is_number = name in _OUTCOMES and schema[name]._is_array
        if name.partition("/")[0] in _OUTCOMES and not is_number:
            raise UnsupportedError(f"Minari takes one column of numbers in place of {name!r}")


def _paths(schema: Schema, spaces: Spaces) -> dict[str, str]:
    """Where in an episode's group each column goes."""
    paths = {}
    for name in schema:
        root, _, below = name.partition("/")
        info = below if root in ("info", "infos") and below else name
        paths[name] = spaces.paths.get(name) or _OUTCOMES.get(name) or f"infos/{info}"
    counts = Counter(paths.values())
    groups = {group for path in counts for group in ancestors(path)}
    for name, path in paths.items():
        if counts[path] > 1 or path in groups or "." in path.split("/") or "\0" in path:
            raise SchemaError(f"in Minari, column {name!r} has no place of its own: rename it")
    return paths


class _EpisodeWriter:
    """Writes a group for each episode, and remembers what did not fit."""

    def __init__(self, selection: Selection, root: Any, spaces: Spaces) -> None:
        self._selection, self._root, self._spaces = selection, root, spaces
        self._schema = schema = selection.schema
        self._paths = _paths(schema, spaces)
        self._finals = {
            name: schema[name]
            for name, path in self._paths.items()
            if schema[name].final and path.startswith(("observations", "infos"))
        }
        self._lost_attributes: dict[str, None] = {}
        self._misread: list[int] = []
        self._rate_conflict = cache(partial(export.rate_conflict, selection))
        self._wrong_rates: dict[float, None] = {}

    def without_wrong_rate(self, described: dict[str, Any]) -> dict[str, Any]:
        """Metadata or attributes, without an `fps` that the steps' own clock contradicts."""
        fps = described.get("fps")
        if not isinstance(fps, int | float) or not 0 < fps < math.inf:
            return described
        if not self._rate_conflict(fps):
            return described
        self._wrong_rates[fps] = None
        return {key: value for key, value in described.items() if key != "fps"}

    def add(self, part: EpisodePart) -> None:
        if not part.first:
            self._begin(part)
        self._write(part.first, part.columns)
        if part.stop == part.length:
            self._end(part)

    def _begin(self, part: EpisodePart) -> None:
        import h5py

        # A group that tracks its order also takes attributes of over 64 KiB.
        self._group = group = self._root.create_group(f"episode_{part.episode}", track_order=True)
        self._arrays = {}
        for name, column in self._schema.items():
            kind, shape = kind_of(column), (part.length + (name in self._finals), *column.shape)
            if column._is_array:
                options = _chunk_options(shape[0], column)
                dtype = kind.numpy_dtype
            else:  # HDF5 has no checksum for text of varying length.
                options, dtype = {}, h5py.string_dtype()
            self._arrays[name] = group.create_dataset(self._paths[name], shape, dtype, **options)
        for name in _FLAGS.keys() - self._schema.keys():
            options = _chunk_options(part.length, Column("tensor", "bool"))
            group.create_dataset(_FLAGS[name], data=np.zeros(part.length, bool), **options)

    def _write(self, first: int, columns: dict[str, Array]) -> None:
        for name, rows in columns.items():
            if (column := self._schema[name])._is_array:
                rows = kind_of(column).to_numpy(rows)
            elif any("\0" in text for text in rows):
                raise UnsupportedError(f"column {name!r} has a NUL in its text, which HDF5 refuses")
            self._spaces.widen(name, rows)
            self._arrays[name][first : first + len(rows)] = rows

    def _end(self, part: EpisodePart) -> None:
        selection, episodes = self._selection, self._selection.episodes
        self._write(part.length, export.read_finals(selection, self._finals, [part.episode]))
        has_ended = any(part.columns[name][-1].any() for name in _FLAGS if name in part.columns)
        if has_ended != episodes.complete[part.episode]:
            self._misread.append(int(episodes.id[part.episode]))

        attrs = self.without_wrong_rate(episode_attrs(selection, part.episode))
        own: dict[str, Any] = {"id": part.episode, "total_steps": part.length}
        if stale := [name for name in _REWARD_STATISTICS if f"rewards_{name}" in attrs]:
            rewards = self._arrays["reward"][()].astype(np.float64)  # They may have been edited.
            own |= {f"rewards_{name}": float(getattr(rewards, name)()) for name in stale}
        if "id" in attrs and "total_steps" not in attrs:  # The user's own, not one from Minari.
            self._lost_attributes["id"] = None
        if "total_steps" in attrs and "id" not in attrs and attrs["total_steps"] != part.length:
            self._lost_attributes["total_steps"] = None
        self._set_attributes(attrs | own, "")

    def _set_attributes(self, attrs: dict[str, Any], prefix: str) -> None:
        for key, value in attrs.items():
            path, is_name = prefix + key, key and "/" not in key and "\0" not in key
            is_odd_seed = path == "seed" and type(value) is not int  # Minari would fail on it.
            if not is_name or is_odd_seed:
                self._lost_attributes[path] = None
            elif isinstance(value, dict) and value:
                self._set_attributes(value, f"{path}/")
            elif (held := _as_attribute(value)) is not None:
                self._group.attrs[path] = held
            else:
                self._lost_attributes[path] = None

    def note(self, notices: export.Notices) -> None:
        schema, paths = self._schema, self._paths
        export.note_conversions(schema, notices)
        moved = [x for x in schema if paths[x].startswith("infos/") and paths[x] != x]
        notices.add_list(moved, "These columns are among Minari's infos")
        frames = [name for name, column in schema.items() if kind_of(column).has_files]
        notices.add_list(frames, "Image columns were decoded, and written as arrays")
        lost = [x for x in schema if schema[x].final and x not in self._finals]
        notices.add_list(lost, "Minari has no place for the final values of")
        absent = [name for name in _FLAGS if name not in schema]
        notices.add_list(absent, "Minari needs flags that the store lacks, so these are all false")
        notices.add_list(
            self._misread,
            "In Minari an episode is complete if its last step is terminated or truncated. "
            "The store says otherwise of the episodes",
        )
        notices.add_list(self._lost_attributes, "Minari cannot hold some values of the attributes")
        export.note_lost_beginnings(self._selection, "Minari", notices)
        notices.add_list(
            self._wrong_rates, "An 'fps' that the steps' times contradict was left out"
        )


def _chunk_options(rows: int, column: Column) -> dict[str, Any]:
    """How HDF5 is to store an array of numbers. Only chunks can have checksums."""
    if kind_of(column).is_image:
        options: dict[str, Any] = {"compression": "gzip", "compression_opts": 1}
        return options | {"chunks": (1, *column.shape), "fletcher32": True}
    # Chunks of even size, since the last takes as much room as a full one.
    chunks = math.ceil(rows * column._row_bytes / _CHUNK_BYTES)
    return {"chunks": (math.ceil(rows / chunks), *column.shape), "fletcher32": True}


def _as_attribute(value: Any) -> Any:
    """A JSON value as HDF5 holds it, or None if it would come back changed."""
    import h5py

    texts = value if isinstance(value, list) else [value]
    if texts and all(isinstance(text, str) for text in texts):
        is_held = all("\0" not in x and x.encode(errors="replace").decode() == x for x in texts)
        return np.array(value, h5py.string_dtype()) if is_held else None
    try:
        array = np.array(value)
    except ValueError:  # The nested lists differ in length.
        return None
    is_same = array.tolist() == value or json.dumps(array.tolist()) == json.dumps(value)
    return array if array.dtype.kind in "biuf" and is_same else None


def _dataset_metadata(selection: Selection) -> dict[str, Any]:
    """The store's metadata, in the types that Minari expects of its own keys, and the counts."""
    metadata = without_plan(selection.state.settings.metadata)
    for key in ("env_spec", "eval_env_spec"):
        if isinstance(metadata.get(key), dict):
            metadata[key] = json.dumps(metadata[key])
    for key in ("author", "author_email"):
        if isinstance(metadata.get(key), str):
            metadata[key] = [metadata[key]]
    return metadata | {
        "total_episodes": selection.num_episodes,
        "total_steps": selection.num_steps,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "minari_version": _VERSION,
    }


def _dataset_id(dest: Path, notices: export.Notices) -> str:
    """The id that Minari expects: the path of `dest` within its folder of datasets."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari/datasets")
    root, dest = root.resolve(), dest.resolve()
    name = dest.relative_to(root).as_posix() if root in dest.parents else dest.name
    if not _ID.fullmatch(name):
        notices.add(f"Minari loads {name!r}, but lists only datasets named like 'door-v0'.")
    return name
