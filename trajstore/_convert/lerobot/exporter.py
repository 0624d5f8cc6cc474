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
from trajstore._convert.lerobot import data_export, features, video_export
from trajstore._convert.lerobot.data_export import Tasks, as_list, subtasks_of
from trajstore._convert.lerobot.statistics import Statistics
from trajstore._display import keyword, progress_bar
from trajstore._read.selection import Selection
from trajstore._storage.location import PathLike
from trajstore.errors import ArgumentError

_MIN_FPS, _MAX_FPS = 0.001, 10_000
_MAX_DENOMINATOR = 10_000


def to_lerobot(selection: Selection, dest: PathLike, fps: float | None) -> None:
    dataset = Description(selection, fps)
    selection, keys, rate = dataset.selection, dataset.keys, dataset.rate
    schema = selection.schema
    cameras = [x for x in keys if kind_of(schema[x]).has_files and features.is_camera(schema[x])]
    total = selection.num_steps * (2 + len(cameras))
    with new_path(dest) as root:
        with progress_bar(dest, total, "rows") as bar:
            copies = (
                video_export.copy_camera(selection, x, root, keys[x], rate, dataset.notices, bar)
                for x in cameras
            )
            copied = {name: video for name, video in zip(cameras, copies, strict=True) if video}
            in_tables = {name: key for name, key in keys.items() if name not in copied}
            tasks = Tasks(selection)
            files = data_export.write_steps(selection, root, in_tables, float(rate), tasks, bar)
            dataset.scan(bar, by_episode=True)
        addresses = _addresses(files, {keys[x]: copied[x] for x in copied})
        dataset.write_meta(root, {name: video.info for name, video in copied.items()}, addresses)
    dataset.notices.log()


class Description:
    """What a selection is as a LeRobot dataset. Exports and links write it to `meta/`."""

    def __init__(self, selection: Selection, fps: float | None) -> None:
        self.selection = selection = export.check_exportable(selection, "LeRobot", features.holds)
        self.notices, self.tasks = Notices(), Tasks(selection)
        self._attrs = [episode_attrs(selection, at) for at in range(selection.num_episodes)]
        self._general = _dataset_wide_values(selection, self._attrs)
        self.rate = _check_fps(self._general.get("fps") if fps is None else fps)
        _check_clock(selection, float(self.rate))
        self._general["fps"] = features.as_number(self.rate)
        has_tasks = self.tasks.column is not None
        self.keys = features.feature_keys(selection, float(self.rate), has_tasks, self.notices)
        """LeRobot's name for each column."""
        self._statistics = Statistics(selection, self.keys, float(self.rate), self.notices)

    def scan(self, bar: Any, by_episode: bool) -> None:
        """Read the steps once, for their tasks and statistics."""
        self._statistics.scan(self.tasks, bar, by_episode)

    def write_meta(
        self,
        root: Path,
        videos: dict[str, dict[str, Any]],
        addresses: list[dict[str, Any]],
        more_info: dict[str, Any] | None = None,
    ) -> None:
        """Write `meta/`, after a `scan`.

        Args:
            videos: The `info` of each column that is video.
            addresses: For each episode, the columns that say where its files are.
            more_info: Further entries for `info.json`.
        """
        selection, notices = self.selection, self.notices
        rows = _episode_rows(selection, self.tasks, addresses)
        by_episode = self._statistics.episode_columns()
        _write_episodes(root, rows, by_episode, self._attrs, self._general, notices)
        self.tasks.write(root, notices)
        _write_json(root / "meta/stats.json", self._statistics.overall)
        described = {}
        for name, key in self.keys.items():
            video = videos.get(name)
            column = selection.schema[name]
            described[key] = features.describe(column, selection.names.get(name), video)
            if (depth := _depths(selection).get(name)) is not None:
                described[key]["info"] = (video or {}) | features.depth_details(depth, bool(video))
        robot = self._general.get("robot_type")
        info = _info(selection, described, self.rate, robot, len(self.tasks.indices))
        # Last, since nothing opens without it.
        _write_json(root / "meta/info.json", info | (more_info or {}))
        _note_losses(selection, self.keys, notices)


def _dataset_wide_values(selection: Selection, attrs: list[dict[str, Any]]) -> dict[str, Any]:
    """`fps` and `robot_type`: from the metadata, or from attributes that all episodes share."""
    metadata, found = selection.state.settings.metadata, {}
    for key in ("fps", "robot_type"):
        if key in metadata:
            found[key] = metadata[key]
        elif all(own.get(key) == attrs[0].get(key) for own in attrs):
            found[key] = attrs[0].get(key)
    return found


def _depths(selection: Selection) -> dict[str, dict[str, Any]]:
    """The settings of each depth camera, such as its range, as an import stored them."""
    found = selection.state.settings.metadata.get("depth")
    is_by_column = isinstance(found, dict) and all(isinstance(x, dict) for x in found.values())
    return dict(found or {}) if is_by_column else {}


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
            f"the export would say {fps:.4g} steps a second, but {name!r} shows "
            f"{conflict.rate:.4g} in episode {conflict.episode_id}. Give the true rate as "
            f"{keyword('fps')}, and export episodes of other rates apart. If {name!r} is not the "
            "time of the steps, give it another name with rename_columns"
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


def _episode_rows(
    selection: Selection, tasks: Tasks, addresses: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    rows, first = [], 0
    for number, end in enumerate(selection.ends.tolist()):
        row = {"episode_index": number, "tasks": list(tasks.of_episodes[number])}
        row |= {"length": end - first, "dataset_from_index": first, "dataset_to_index": end}
        rows.append(row | addresses[number])
        first = end
    return rows


def _write_episodes(
    root: Path,
    rows: list[dict[str, Any]],
    statistics: dict[str, Any],
    attrs: list[dict[str, Any]],
    general: dict[str, Any],
    notices: export.Notices,
) -> None:
    """Write the list of episodes. Attributes become further columns, which LeRobot ignores."""
    import pyarrow.parquet

    table, taken, mixed = pa.Table.from_pylist(rows), [], []
    for key, column in statistics.items():
        table = table.append_column(key, column)
    for key in dict.fromkeys(key for own in attrs for key in own):
        values = [own.get(key) for own in attrs]
        is_general = key in general and all(value in (None, general[key]) for value in values)
        is_renewed = key == "tasks" and all(map(_are_tasks_of, values, rows))
        is_numbering = key == "episode_index" and values == list(range(len(rows)))
        if is_general or is_renewed or is_numbering:
            continue
        if key in rows[0] or key == "fps" or "/" in key:
            taken.append(key)
        elif (column := _as_column(values)) is None:
            mixed.append(key)
        else:
            table = table.append_column(key, column)
    notices.add_list(
        taken, "These attributes were left out, since LeRobot keeps such names for itself"
    )
    notices.add_list(
        mixed, "These attributes were left out, since their values are not of one type"
    )
    file = features.new_file(root, features.EPISODES_PATH, 0)
    pyarrow.parquet.write_table(table, file, write_page_checksum=True)


def _are_tasks_of(listed: Any, row: dict[str, Any]) -> bool:
    """Whether an attribute is LeRobot's own list, from which a trim may have taken some."""
    return listed is None or all(task in as_list(listed) for task in row["tasks"])


def _as_column(values: list[Any]) -> Any:
    """JSON values as a column that Parquet gives back unchanged, or None."""
    import pyarrow.parquet

    is_unsigned = all(type(x) is int and x >= 0 for x in values) and max(values) >= 2**63
    try:
        column = pa.array(values, pa.uint64() if is_unsigned else None)  # As seeds are.
        pyarrow.parquet.write_table(pa.table({"trial": column}), io.BytesIO())
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    back = column.to_pylist()
    return column if back == values or json.dumps(back) == json.dumps(values) else None


def _info(
    selection: Selection, described: dict[str, Any], rate: Fraction, robot: Any, tasks: int
) -> dict[str, Any]:
    own = {
        key: {"dtype": x, "shape": [1], "names": None} for key, x in features.OWN_COLUMNS.items()
    }
    has_videos = any(feature["dtype"] == "video" for feature in described.values())
    return {
        "codebase_version": "v3.0",
        "robot_type": robot,
        "total_episodes": selection.num_episodes,
        "total_frames": selection.num_steps,
        "total_tasks": tasks,
        "chunks_size": features.FILES_A_CHUNK,
        "data_files_size_in_mb": features.DATA_FILE_BYTES >> 20,
        "video_files_size_in_mb": features.VIDEO_FILE_BYTES >> 20,
        "fps": features.as_number(rate),
        "splits": {"train": f"0:{selection.num_episodes}"},
        "data_path": features.DATA_PATH,
        "video_path": features.VIDEO_PATH if has_videos else None,
        "features": described | own,
    }


def _write_json(file: Path, value: Any) -> None:
    file.write_text(json.dumps(value, indent=4))


def _note_losses(selection: Selection, keys: dict[str, str], notices: export.Notices) -> None:
    schema = selection.schema
    export.note_conversions(schema, notices)
    finals = [name for name, column in schema.items() if column.final]
    notices.add_list(finals, "LeRobot has no place for the final values of")
    single = [name for name in keys if schema[name].shape == (1,)]
    notices.add_list(single, "Columns of the shape [1] are scalars in LeRobot")
    pictures = [name for name in keys if features.is_camera(schema[name])]
    deep = [name for name in pictures if schema[name].dtype == "uint16"]
    notices.add_list(
        deep, "LeRobot 0.4 reads 16-bit PNG as int16, so view as uint16 what it gives for"
    )
    arrays = [name for name in keys if kind_of(schema[name]).has_files and name not in pictures]
    notices.add_list(arrays, "LeRobot's pictures cannot hold these, so they were written as arrays")
    held = {"fps", "robot_type", "names"}
    held |= {"subtasks"} if subtasks_of(selection) else set()
    held |= {"depth"} if _depths(selection) else set()
    export.note_descriptions(selection, "LeRobot", notices, held)
