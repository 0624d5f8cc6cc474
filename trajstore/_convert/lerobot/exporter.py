"""Puts the parts of a LeRobot dataset together, and describes them in `meta/`."""

import io
import json
from fractions import Fraction
from numbers import Real
from pathlib import Path
from typing import Any

import pyarrow as pa

from trajstore._convert import losses
from trajstore._convert.destination import new_path
from trajstore._convert.episode_blocks import attributes
from trajstore._convert.lerobot import features, paths, step_export, videos
from trajstore._convert.lerobot.statistics import statistics
from trajstore._convert.lerobot.tasks import Tasks, as_list, subtasks_of
from trajstore._display import keyword, progress_bar
from trajstore._read.selection import Selection
from trajstore._storage.location import PathLike
from trajstore.errors import ArgumentError

_MIN_FPS, _MAX_FPS = 0.001, 10_000
_MAX_DENOMINATOR = 10_000


def to_lerobot(selection: Selection, dest: PathLike, fps: float | None) -> None:
    selection = losses.exportable(selection, "LeRobot", features.holds)
    schema, notices, tasks = selection.schema, losses.Notices(), Tasks(selection)
    attrs = [attributes(selection, position) for position in range(selection.num_episodes)]
    general = _general(selection, attrs)
    rate = _rate(general.get("fps") if fps is None else fps)
    keys = features.keys(selection, float(rate), tasks.column is not None, notices)
    cameras = [x for x in keys if schema[x].kind == "image" and features.is_camera(schema[x])]
    total = selection.num_steps * (1 + len(cameras))
    with new_path(dest) as root:
        with progress_bar(dest, total, "rows") as bar:
            copies = (videos.copy(selection, x, root, keys[x], rate, notices, bar) for x in cameras)
            copied = {name: video for name, video in zip(cameras, copies, strict=True) if video}
            in_tables = {name: key for name, key in keys.items() if name not in copied}
            files = step_export.write(selection, root, in_tables, float(rate), tasks, bar)

        rows = _episode_rows(selection, tasks, files, {keys[x]: copied[x] for x in copied})
        _write_episodes(root, rows, attrs, general, notices)
        tasks.write(root, notices)
        _write_json(root / "meta/stats.json", statistics(selection, keys, notices))
        described = {}
        for name, key in keys.items():
            video = copied[name].info if name in copied else None
            described[key] = features.described(schema[name], selection.names.get(name), video)
            if (depth := _depths(selection).get(name)) is not None:
                described[key]["info"] = (video or {}) | features.depth_details(depth, bool(video))
        info = _info(selection, described, rate, general.get("robot_type"), len(tasks.indices))
        _write_json(root / "meta/info.json", info)  # Last, since nothing opens without it.
    _note_losses(selection, keys, notices)
    notices.tell()


def _general(selection: Selection, attrs: list[dict[str, Any]]) -> dict[str, Any]:
    """`fps` and `robot_type`: from the metadata, or from attributes that all episodes share."""
    metadata, found = selection.state.settings.metadata, {}
    for key in ("fps", "robot_type"):
        if key in metadata:
            found[key] = metadata[key]
        elif all(own.get(key) == attrs[0].get(key) for own in attrs):
            found[key] = attrs[0].get(key)
    return found


def _depths(selection: Selection) -> dict[str, dict[str, Any]]:
    """What an import keeps of each depth camera, such as its range."""
    found = selection.state.settings.metadata.get("depth")
    is_by_column = isinstance(found, dict) and all(isinstance(x, dict) for x in found.values())
    return dict(found or {}) if is_by_column else {}


def _rate(fps: Any) -> Fraction:
    if fps is None:
        raise ArgumentError(
            f"LeRobot needs the steps a second, and the metadata lacks it: give {keyword('fps')}"
        )
    if isinstance(fps, bool) or not isinstance(fps, Real) or not _MIN_FPS <= float(fps) <= _MAX_FPS:
        raise ArgumentError(f"fps must be a number from {_MIN_FPS} to {_MAX_FPS:,}, not {fps!r}")
    return Fraction(float(fps)).limit_denominator(_MAX_DENOMINATOR)


def _episode_rows(
    selection: Selection, tasks: Tasks, files: list[int], copied: dict[str, videos.Copied]
) -> list[dict[str, Any]]:
    rows, first = [], 0
    for number, end in enumerate(selection.ends.tolist()):
        row = {"episode_index": number, "tasks": list(tasks.of_episodes[number])}
        row |= {"length": end - first, "dataset_from_index": first, "dataset_to_index": end}
        places: dict[str, Any] = {"data": paths.address(files[number])}
        places |= {f"videos/{key}": video.places[number] for key, video in copied.items()}
        places |= {"meta/episodes": paths.address(0)}
        rows.append(row | {f"{at}/{key}": x for at in places for key, x in places[at].items()})
        first = end
    return rows


def _write_episodes(
    root: Path,
    rows: list[dict[str, Any]],
    attrs: list[dict[str, Any]],
    general: dict[str, Any],
    notices: losses.Notices,
) -> None:
    """Attributes are further columns of this table, which LeRobot reads and leaves alone."""
    import pyarrow.parquet

    table, taken, mixed = pa.Table.from_pylist(rows), [], []
    for key in dict.fromkeys(key for own in attrs for key in own):
        values = [own.get(key) for own in attrs]
        is_general = key in general and all(value == general[key] for value in values)
        is_renewed = key == "tasks" and all(map(_are_tasks_of, values, rows))
        if is_general or is_renewed or key == "episode_index":
            continue
        if key in rows[0] or "/" in key:
            taken.append(key)
        elif (column := _as_column(values)) is None:
            mixed.append(key)
        else:
            table = table.append_column(key, column)
    notices.about(
        taken, "These attributes were left out, since LeRobot keeps such names for itself"
    )
    notices.about(mixed, "These attributes were left out, since their values are not of one type")
    pyarrow.parquet.write_table(table, paths.new_file(root, paths.EPISODES_PATH, 0))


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
    own = {key: {"dtype": x, "shape": [1], "names": None} for key, x in features.OWN.items()}
    has_videos = any(feature["dtype"] == "video" for feature in described.values())
    return {
        "codebase_version": "v3.0",
        "robot_type": robot,
        "total_episodes": selection.num_episodes,
        "total_frames": selection.num_steps,
        "total_tasks": tasks,
        "chunks_size": paths.FILES_A_CHUNK,
        "data_files_size_in_mb": paths.DATA_FILE_BYTES >> 20,
        "video_files_size_in_mb": paths.VIDEO_FILE_BYTES >> 20,
        "fps": paths.as_number(rate),
        "splits": {"train": f"0:{selection.num_episodes}"},
        "data_path": paths.DATA_PATH,
        "video_path": paths.VIDEO_PATH if has_videos else None,
        "features": described | own,
    }


def _write_json(file: Path, value: Any) -> None:
    file.write_text(json.dumps(value, indent=4))


def _note_losses(selection: Selection, keys: dict[str, str], notices: losses.Notices) -> None:
    schema, episodes = selection.schema, selection.episodes
    losses.note_conversions(schema, notices)
    finals = [name for name, column in schema.items() if column.final]
    notices.about(finals, "LeRobot has no place for the final values of")
    incomplete = episodes.id[~episodes.complete].tolist()
    notices.about(incomplete, "LeRobot cannot mark as incomplete the episodes")
    single = [name for name in keys if schema[name].shape == (1,)]
    notices.about(single, "Columns of the shape [1] are scalars in LeRobot")
    pictures = [name for name in keys if features.is_camera(schema[name])]
    deep = [name for name in pictures if schema[name].dtype == "uint16"]
    notices.about(
        deep, "LeRobot 0.4 reads 16-bit PNG as int16, so view as uint16 what it gives for"
    )
    arrays = [name for name in keys if schema[name].kind == "image" and name not in pictures]
    notices.about(arrays, "LeRobot's pictures cannot hold these, so they were written as arrays")
    held = {"fps", "robot_type", "names"}
    held |= {"subtasks"} if subtasks_of(selection) else set()
    held |= {"depth"} if _depths(selection) else set()
    others = [key for key in selection.state.settings.metadata if key not in held]
    notices.about(others, "LeRobot has no place for the metadata")
