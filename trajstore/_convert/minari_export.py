"""A Minari dataset in its HDF5 form: `data/main_data.hdf5` and `data/metadata.json`."""

import json
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from trajstore._arrays import Array
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Schema, ancestors, is_under
from trajstore._convert import losses
from trajstore._convert.destination import new_path
from trajstore._convert.episode_blocks import Run, attributes, runs
from trajstore._convert.hdf5_file import new_hdf5
from trajstore._convert.spaces import Spaces
from trajstore._display import format_names, progress_bar
from trajstore._read import step_table
from trajstore._read.selection import Selection, rows_per_block
from trajstore._storage.location import Location, PathLike
from trajstore.errors import SchemaError, UnsupportedError

_VERSION = "0.5.4"  # The first that can be told that images are not JPEG.
_FLAGS = {"terminated": "terminations", "truncated": "truncations"}
_OUTCOMES = {"reward": "rewards", **_FLAGS}
_REWARD_STATISTICS = ("sum", "mean", "std", "min", "max")
_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")


def to_minari(selection: Selection, dest: PathLike) -> None:
    selection = losses.exportable(selection, "Minari", losses.is_plain)
    schema, notices = selection.schema, losses.Notices()
    _check_transitions(schema)
    spaces = Spaces(schema, selection.state.settings.metadata)
    size = rows_per_block(step_table.row_bytes(selection, schema))
    with new_path(dest) as path, progress_bar(dest, selection.num_steps, "steps") as bar:
        (folder := path / "data").mkdir(parents=True)
        with new_hdf5(folder / "main_data.hdf5") as (root, check_written):
            episodes = _Episodes(selection, root, spaces)
            for run in runs(selection, schema, size):
                episodes.add(run)
                check_written()
                bar.update(run.stop - run.first)
        episodes.note(notices)
        metadata = _described(selection) | spaces.described(notices)
        metadata["dataset_id"] = _dataset_id(Path(Location.of(dest).path), notices)
        metadata["dataset_size"] = round((folder / "main_data.hdf5").stat().st_size / 1e6, 1)
        (folder / "metadata.json").write_text(json.dumps(metadata))
    notices.tell()


def _check_transitions(schema: Schema) -> None:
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


class _Episodes:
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

    def add(self, run: Run) -> None:
        if not run.first:
            self._begin(run)
        self._write(run.first, run.columns)
        if run.stop == run.length:
            self._end(run)

    def _begin(self, run: Run) -> None:
        import h5py

        # A group that tracks its order also takes attributes of over 64 KiB.
        self._group = group = self._root.create_group(f"episode_{run.episode}", track_order=True)
        self._arrays = {}
        for name, column in self._schema.items():
            kind, shape = kind_of(column), (run.length + (name in self._finals), *column.shape)
            dtype = kind.numpy_dtype if column._is_array else h5py.string_dtype()
            packing = {"compression": "gzip", "compression_opts": 1, "chunks": (1, *column.shape)}
            options = packing if kind.is_image else {}
            self._arrays[name] = group.create_dataset(self._paths[name], shape, dtype, **options)
        for name in _FLAGS.keys() - self._schema.keys():
            group[_FLAGS[name]] = np.zeros(run.length, bool)

    def _write(self, first: int, columns: dict[str, Array]) -> None:
        for name, rows in columns.items():
            if (column := self._schema[name])._is_array:
                rows = kind_of(column).to_numpy(rows)
            elif any("\0" in text for text in rows):
                raise UnsupportedError(f"column {name!r} has a NUL in its text, which HDF5 refuses")
            self._spaces.see(name, rows)
            self._arrays[name][first : first + len(rows)] = rows

    def _end(self, run: Run) -> None:
        selection, episodes = self._selection, self._selection.episodes
        ids, stops = episodes.id[[run.episode]], episodes.stop[[run.episode]]
        finals = selection.source.read_spans(selection.state, self._finals, ids, stops, stops + 1)
        self._write(run.length, finals)
        has_ended = any(run.columns[name][-1].any() for name in _FLAGS if name in run.columns)
        if has_ended != episodes.complete[run.episode]:
            self._misread.append(int(ids[0]))

        attrs = attributes(selection, run.episode)
        own: dict[str, Any] = {"id": run.episode, "total_steps": run.length}
        if stale := [name for name in _REWARD_STATISTICS if f"rewards_{name}" in attrs]:
            rewards = self._arrays["reward"][()].astype(np.float64)  # It may have been edited.
            own |= {f"rewards_{name}": float(getattr(rewards, name)()) for name in stale}
        if "id" in attrs and "total_steps" not in attrs:  # It is not an earlier Minari's.
            self._lost_attributes["id"] = None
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

    def note(self, notices: losses.Notices) -> None:
        schema, paths = self._schema, self._paths
        losses.note_conversions(schema, notices)
        moved = [x for x in schema if paths[x].startswith("infos/") and paths[x] != x]
        notices.about(moved, "These columns are among Minari's infos")
        frames = [name for name, column in schema.items() if column.kind == "image"]
        notices.about(frames, "Image columns were decoded, and written as arrays")
        lost = [x for x in schema if schema[x].final and x not in self._finals]
        notices.about(lost, "Minari has no place for the final values of")
        absent = [name for name in _FLAGS if name not in schema]
        notices.about(absent, "Minari needs flags that the store lacks, so these are all false")
        notices.about(
            self._misread,
            "In Minari an episode is complete if its last step is terminated or truncated. "
            "The store says otherwise of the episodes",
        )
        notices.about(self._lost_attributes, "Minari cannot hold some values of the attributes")


def _as_attribute(value: Any) -> Any:
    """A JSON value as HDF5 holds it, or None if it would come back changed."""
    import h5py

    texts = value if isinstance(value, list) else [value]
    if texts and all(isinstance(text, str) for text in texts):
        is_held = all("\0" not in x and x.encode(errors="replace").decode() == x for x in texts)
        return np.array(value, h5py.string_dtype()) if is_held else None
    try:
        array = np.array(value)
    except ValueError:  # Its lists are of several lengths.
        return None
    is_same = array.tolist() == value or json.dumps(array.tolist()) == json.dumps(value)
    return array if array.dtype.kind in "biuf" and is_same else None


def _described(selection: Selection) -> dict[str, Any]:
    """The store's metadata, in the types that Minari expects of its own keys, and the counts."""
    metadata = dict(selection.state.settings.metadata)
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


def _dataset_id(dest: Path, notices: losses.Notices) -> str:
    """Minari wants it to be the path from its folder of datasets."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari/datasets")
    root, dest = root.resolve(), dest.resolve()
    name = dest.relative_to(root).as_posix() if root in dest.parents else dest.name
    if not _ID.fullmatch(name):
        notices.add(f"Minari loads {name!r}, but lists only datasets named like 'door-v0'.")
    return name
