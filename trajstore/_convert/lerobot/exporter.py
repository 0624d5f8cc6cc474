"""Exports a LeRobot dataset: writes its videos and steps, then describes them in `meta/`."""

import io
import json
from fractions import Fraction
from numbers import Real
from pathlib import Path
from typing import Any

import pyarrow as pa

from trajstore._columns.kinds import kind_of
from trajstore._convert import export
from trajstore._convert.export import Notices, episode_attrs, new_path
from trajstore._convert.lerobot import data_export, depth, features, meta_v21, video_export
from trajstore._convert.lerobot.data_export import Tasks, subtasks_of
from trajstore._convert.lerobot.features import LAYOUTS, V30, Layout
from trajstore._convert.lerobot.statistics import Statistics
from trajstore._display import format_names, keyword, progress_bar
from trajstore._read.gaps import Fill
from trajstore._read.selection import Selection
from trajstore._storage.location import PathLike
from trajstore.errors import ArgumentError

_MIN_FPS, _MAX_FPS = 0.001, 10_000
_MAX_DENOMINATOR = 10_000


def to_lerobot(
    selection: Selection, dest: PathLike, fps: float | None, version: str, fill: Fill
) -> None:
    if not isinstance(version, str) or (layout := LAYOUTS.get(version.removeprefix("v"))) is None:
        raise ArgumentError(f"version must be one of {format_names(LAYOUTS)}, not {version!r}")
    dataset = Description(selection, fps, fill, layout)
    selection, keys, rate = dataset.selection, dataset.keys, dataset.rate
    schema = selection.schema
    cameras = [x for x in keys if kind_of(schema[x]).has_files and features.is_camera(schema[x])]
    total = selection.num_steps * (2 + len(cameras))
    with new_path(dest) as root:
        with progress_bar(dest, total, "rows") as bar:
            copies = (
                video_export.copy_camera(
                    selection, x, root, layout, keys[x], rate, dataset.notices, bar
                )
                for x in cameras
            )
            copied = {name: video for name, video in zip(cameras, copies, strict=True) if video}
            in_tables = {name: key for name, key in keys.items() if name not in copied}
            files = data_export.write_steps(selection, root, layout, in_tables, float(rate), bar)
            dataset.statistics.scan(dataset.tasks, bar, by_episode=True)
        addresses = _addresses(files, {keys[x]: copied[x] for x in copied})
        dataset.write_meta(root, {name: video.info for name, video in copied.items()}, addresses)
    dataset.notices.log()


class Description:
    """What a selection is as a LeRobot dataset. Exports and links write it to `meta/`."""

    def __init__(
        self, selection: Selection, fps: float | None, fill: Fill, layout: Layout = V30
    ) -> None:
        self._layout = layout
        selection = export.check_exportable(selection, "LeRobot", features.holds)
        self.selection = selection = export.fill_gaps(selection, fill, has_finals=False)
        self.notices, self.tasks = Notices(), Tasks(selection)
        self._attrs = [episode_attrs(selection, at) for at in range(selection.num_episodes)]
        self._dataset_wide = _dataset_wide_values(selection, self._attrs)
        self.rate = _check_fps(self._dataset_wide.get("fps") if fps is None else fps)
        _check_clock(selection, float(self.rate))
        self._dataset_wide["fps"] = features.as_number(self.rate)
        has_tasks = self.tasks.column is not None
        self.keys = features.feature_keys(selection, float(self.rate), has_tasks, self.notices)
        """LeRobot's name for each column."""
        self.depths = data_export.depths_of(selection)
        self.statistics = Statistics(selection, self.keys, float(self.rate), self.notices)

    def write_meta(
        self,
        root: Path,
        videos: dict[str, dict[str, Any]],
        addresses: list[dict[str, Any]],
        more_info: dict[str, Any] | None = None,
    ) -> None:
        """Write `meta/`, after a scan by `statistics`.

        Args:
            videos: The `info` of each column that is video.
            addresses: For each episode, the columns that say where its files are.
            more_info: Further entries for `info.json`.
        """
        selection, layout = self.selection, self._layout
        self._write_episodes(root, addresses)
        write_list = meta_v21.write_texts if layout.is_v21 else write_texts
        write_list(root, "task", list(self.tasks.indices))
        if subtasks := subtasks_of(selection):
            write_list(root, "subtask", subtasks)
        write_json(root / "meta/stats.json", self.statistics.overall)
        info = self.info(videos)
        if layout.is_v21:
            described = {key: info["features"][key] for key in self.keys.values()}
            write_json(root / "meta/modality.json", meta_v21.modality(described))
        # Last, since nothing opens without it.
        write_json(root / "meta/info.json", info | (more_info or {}))
        self.note_losses()

    def note_losses(self) -> None:
        self.notices.add_list(
            self.tasks.missing,
            "No selected text column and no attribute is named 'task', so the task is empty in the "
            "episodes",
        )
        _note_losses(self.selection, self.keys, self._layout, self.notices)

    def episode_rows(self, addresses: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """LeRobot's own fields in the list of episodes, and the `addresses`."""
        rows, first = [], 0
        for number, end in enumerate(self.selection.ends.tolist()):
            row = {"episode_index": number, "tasks": list(self.tasks.of_episodes[number])}
            row |= {"length": end - first, "dataset_from_index": first, "dataset_to_index": end}
            rows.append(row | addresses[number])
            first = end
        return rows

    def _write_episodes(self, root: Path, addresses: list[dict[str, Any]]) -> None:
        """Write the list of episodes. Attributes become further fields, which LeRobot ignores."""
        rows = self.episode_rows(addresses)
        attrs = _further_attributes(rows, self._attrs, self._dataset_wide, self.notices)
        if not self._layout.is_v21:
            write_episode_table(root, rows, self.statistics.episode_columns(), attrs, self.notices)
            return
        lines = [
            {key: row[key] for key in ("episode_index", "tasks", "length")}
            | {key: values[at] for key, values in attrs.items() if values[at] is not None}
            for at, row in enumerate(rows)
        ]
        meta_v21.write_episodes(root, lines, self.statistics.episodes)

    def _describe(self, name: str, video: dict[str, Any] | None) -> dict[str, Any]:
        """A column's entry in `meta/info.json`."""
        column = self.selection.schema[name]
        entry = features.describe(column, self.selection.names.get(name), video)
        if (name, self.keys[name]) == ("terminated", "next.done") and not entry.get("names"):
            return entry | {"names": ["terminated"]}  # Or an import would take it for `done`.
        if features.is_language(self.keys[name], column, self._layout):
            return entry | {"dtype": "language"}
        return entry | {"info": self.depths[name].info} if name in self.depths else entry

    def info(self, video_infos: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """The contents of `meta/info.json`, given the `info` of each column that is video."""
        selection, layout = self.selection, self._layout
        described = {key: self._describe(x, video_infos.get(x)) for x, key in self.keys.items()}
        own = {
            key: {"dtype": dtype, "shape": [1], "names": None}
            for key, dtype in features.OWN_COLUMNS.items()
        }
        videos = sum(feature["dtype"] == "video" for feature in described.values())
        info = {
            "codebase_version": f"v{layout.version}",
            "robot_type": self._dataset_wide.get("robot_type"),
            "total_episodes": selection.num_episodes,
            "total_frames": selection.num_steps,
            "total_tasks": len(self.tasks.indices),
            "chunks_size": features.FILES_A_CHUNK,
            "fps": features.as_number(self.rate),
            "splits": {"train": f"0:{selection.num_episodes}"},
            "data_path": layout.data_path,
            "video_path": layout.video_path if videos else None,
        }
        if layout.is_v21:
            info["total_videos"] = videos * selection.num_episodes
            info["total_chunks"] = -(-selection.num_episodes // features.FILES_A_CHUNK)
        else:
            info["data_files_size_in_mb"] = features.DATA_FILE_BYTES >> 20
            info["video_files_size_in_mb"] = features.VIDEO_FILE_BYTES >> 20
        if tools := _tools(selection):
            info["tools"] = tools
        return info | {"features": described | own}


def _dataset_wide_values(selection: Selection, attrs: list[dict[str, Any]]) -> dict[str, Any]:
    """`fps` and `robot_type`: from the metadata, or from attributes that all episodes share."""
    metadata, found = selection.state.settings.metadata, {}
    for key in ("fps", "robot_type"):
        if key in metadata:
            found[key] = metadata[key]
        elif all(own.get(key) == attrs[0].get(key) for own in attrs):
            found[key] = attrs[0].get(key)
    return found


def _check_fps(fps: Any) -> Fraction:
    if fps is None:
        raise ArgumentError(
            f"LeRobot needs the steps a second, and the metadata lacks it: give {keyword('fps')}"
        )
    if isinstance(fps, bool) or not isinstance(fps, Real) or not _MIN_FPS <= float(fps) <= _MAX_FPS:
        raise ArgumentError(f"fps must be a number from {_MIN_FPS} to {_MAX_FPS:,}, not {fps!r}")
    return Fraction(float(fps)).limit_denominator(_MAX_DENOMINATOR)


def _check_clock(selection: Selection, fps: float) -> None:
    if conflict := export.rate_conflict(selection, fps):
        name = conflict.column
        raise ArgumentError(
            f"the dataset would say {fps:.4g} steps a second, but {name!r} shows "
            f"{conflict.rate:.4g} in episode {conflict.episode_id}. Give the true rate as "
            f"{keyword('fps')}, and take episodes of other rates apart. If {name!r} is not the "
            "time of the steps, give it another name with renamed or rename_columns"
        )


def _addresses(
    files: list[int], copied: dict[str, video_export.CopiedVideo]
) -> list[dict[str, Any]]:
    """For each episode, the columns that say where its steps and videos lie."""
    rows = []
    for number, file in enumerate(files):
        addresses: dict[str, Any] = {"data": features.address(file)}
        addresses |= {f"videos/{key}": video.addresses[number] for key, video in copied.items()}
        addresses |= {"meta/episodes": features.address(0)}
        rows.append({f"{at}/{key}": x for at in addresses for key, x in addresses[at].items()})
    return rows


def _further_attributes(
    rows: list[dict[str, Any]],
    attrs: list[dict[str, Any]],
    general: dict[str, Any],
    notices: Notices,
) -> dict[str, list[Any]]:
    """Each episode's value of the attributes that LeRobot's own fields do not hold already."""
    found: dict[str, list[Any]] = {}
    taken = []
    for key in dict.fromkeys(key for own in attrs for key in own):
        values = [own.get(key) for own in attrs]
        is_general = key in general and all(value in (None, general[key]) for value in values)
        is_task = key in ("task", "tasks")
        is_numbering = key == "episode_index" and values == list(range(len(rows)))
        if is_general or is_numbering or (is_task and all(map(_are_tasks_of, values, rows))):
            continue
        if is_task:
            found.setdefault(f"source_{key}", values)
            notices.add(
                f"The attribute {key!r} is not the steps' task, so it was written as "
                f"'source_{key}'. To correct a task, use set_values on the column 'task'."
            )
        elif key in rows[0] or key == "fps" or "/" in key:
            taken.append(key)
        else:
            found[key] = values
    notices.add_list(
        taken, "These attributes were left out, since LeRobot keeps such names for itself"
    )
    return found


def _are_tasks_of(value: Any, row: dict[str, Any]) -> bool:
    """Whether an attribute has all of an episode's tasks. A trim may have left it with more."""
    listed = value if isinstance(value, list) else [value]
    return value is None or all(task in listed for task in row["tasks"])


def write_episode_table(
    root: Path,
    rows: list[dict[str, Any]],
    statistics: dict[str, Any],
    attrs: dict[str, list[Any]],
    notices: Notices,
) -> None:
    import pyarrow.parquet

    columns = statistics | {key: _as_column(values) for key, values in attrs.items()}
    mixed = [key for key, column in columns.items() if column is None]
    notices.add_list(
        mixed, "These attributes were left out, since their values are not of one type"
    )
    table = pa.Table.from_pylist(rows)
    for key, column in columns.items():
        if column is not None:
            table = table.append_column(key, column)
    file = features.new_file(root, features.EPISODES_PATH, 0)
    pyarrow.parquet.write_table(table, file, write_page_checksum=True)


def _as_column(values: list[Any]) -> Any:
    """JSON values as a column that Parquet gives back unchanged, or None."""
    import pyarrow.parquet

    is_unsigned = all(type(x) is int and x >= 0 for x in values) and max(values) >= 2**63
    try:
        column = pa.array(values, pa.uint64() if is_unsigned else None)  # Seeds need all 64 bits.
        pyarrow.parquet.write_table(pa.table({"trial": column}), io.BytesIO())
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    back = column.to_pylist()
    return column if back == values or json.dumps(back) == json.dumps(values) else None


def write_texts(root: Path, noun: str, texts: list[Any]) -> None:
    """Write the tasks or subtasks. LeRobot takes each text from pandas' index, by position."""
    import pandas as pd

    table = pd.DataFrame({f"{noun}_index": range(len(texts))}, pd.Index(texts, dtype=object))
    table.to_parquet(root / f"meta/{noun}s.parquet", write_page_checksum=True)


def _tools(selection: Selection) -> list[dict[str, Any]]:
    """The schemas of the tools that annotations may call, as an import keeps them."""
    tools = selection.state.settings.metadata.get("tools")
    return tools if isinstance(tools, list) and all(isinstance(x, dict) for x in tools) else []


def write_json(file: Path, value: Any) -> None:
    file.write_text(json.dumps(value, indent=4))


def _note_losses(
    selection: Selection, keys: dict[str, str], layout: Layout, notices: Notices
) -> None:
    schema = selection.schema
    kept = [name for name in keys if features.is_language(keys[name], schema[name], layout)]
    export.note_conversions({name: schema[name] for name in schema if name not in kept}, notices)
    export.note_gaps(selection, notices)
    finals = [name for name, column in schema.items() if column.final]
    notices.add_list(finals, "LeRobot has no place for the final values of")
    single = [name for name in keys if schema[name].shape == (1,)]
    notices.add_list(single, "Columns of the shape [1] are scalars in LeRobot")
    pictures = [name for name in keys if features.is_camera(schema[name])]
    arrays = [name for name in keys if kind_of(schema[name]).has_files and name not in pictures]
    notices.add_list(arrays, "LeRobot's pictures cannot hold these, so they were written as arrays")
    indices = [x for x in keys if keys[x].startswith("annotation.") and schema[x].dtype == "int64"]
    notices.add_list(
        indices,
        "GR00T looks these columns up in the list of tasks, which was numbered anew, so use "
        "'task_index' in place of",
    )
    held = {"fps", "robot_type", "names"}
    held |= {"subtasks"} if subtasks_of(selection) else set()
    held |= {"depth"} if depth.settings_by_column(selection.state.settings.metadata) else set()
    held |= {"tools"} if _tools(selection) else set()
    export.note_descriptions(selection, "LeRobot", notices, held)
