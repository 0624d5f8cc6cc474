"""Exports a LeRobot dataset: writes its videos and steps, then describes them in `meta/`."""

import io
import json
import math
from fractions import Fraction
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._columns.kinds import kind_of
from trajstore._convert import export
from trajstore._convert.export import Notices, episode_attrs, new_path
from trajstore._convert.lerobot import data_export, features, video_export
from trajstore._convert.lerobot.data_export import Tasks, as_list, subtasks_of
from trajstore._display import keyword, progress_bar
from trajstore._read.selection import Selection, read_block
from trajstore._read.stats import MAX_ELEMENTS, stats
from trajstore._storage.location import PathLike
from trajstore.errors import ArgumentError

_MIN_FPS, _MAX_FPS = 0.001, 10_000
_MAX_DENOMINATOR = 10_000

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLED_FRAMES = 256
_SAMPLED_SIDE = 150


def to_lerobot(selection: Selection, dest: PathLike, fps: float | None) -> None:
    selection = export.check_exportable(selection, "LeRobot", features.holds)
    schema, notices, tasks = selection.schema, export.Notices(), Tasks(selection)
    attrs = [episode_attrs(selection, position) for position in range(selection.num_episodes)]
    general = _dataset_wide_values(selection, attrs)
    rate = _check_fps(general.get("fps") if fps is None else fps)
    _check_clock(selection, float(rate))
    general["fps"] = features.as_number(rate)
    keys = features.feature_keys(selection, float(rate), tasks.column is not None, notices)
    cameras = [x for x in keys if kind_of(schema[x]).has_files and features.is_camera(schema[x])]
    total = selection.num_steps * (1 + len(cameras))
    with new_path(dest) as root:
        with progress_bar(dest, total, "rows") as bar:
            copies = (
                video_export.copy_camera(selection, x, root, keys[x], rate, notices, bar)
                for x in cameras
            )
            copied = {name: video for name, video in zip(cameras, copies, strict=True) if video}
            in_tables = {name: key for name, key in keys.items() if name not in copied}
            files = data_export.write_steps(selection, root, in_tables, float(rate), tasks, bar)

        rows = _episode_rows(selection, tasks, files, {keys[x]: copied[x] for x in copied})
        _write_episodes(root, rows, attrs, general, notices)
        tasks.write(root, notices)
        _write_json(root / "meta/stats.json", _statistics(selection, keys, notices))
        described = {}
        for name, key in keys.items():
            video = copied[name].info if name in copied else None
            described[key] = features.describe(schema[name], selection.names.get(name), video)
            if (depth := _depths(selection).get(name)) is not None:
                described[key]["info"] = (video or {}) | features.depth_details(depth, bool(video))
        info = _info(selection, described, rate, general.get("robot_type"), len(tasks.indices))
        _write_json(root / "meta/info.json", info)  # Last, since nothing opens without it.
    _note_losses(selection, keys, notices)
    notices.log()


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


def _episode_rows(
    selection: Selection,
    tasks: Tasks,
    files: list[int],
    copied: dict[str, video_export.CopiedVideo],
) -> list[dict[str, Any]]:
    rows, first = [], 0
    for number, end in enumerate(selection.ends.tolist()):
        row = {"episode_index": number, "tasks": list(tasks.of_episodes[number])}
        row |= {"length": end - first, "dataset_from_index": first, "dataset_to_index": end}
        addresses: dict[str, Any] = {"data": features.address(files[number])}
        addresses |= {f"videos/{key}": video.addresses[number] for key, video in copied.items()}
        addresses |= {"meta/episodes": features.address(0)}
        rows.append(
            row | {f"{at}/{key}": x for at in addresses for key, x in addresses[at].items()}
        )
        first = end
    return rows


def _write_episodes(
    root: Path,
    rows: list[dict[str, Any]],
    attrs: list[dict[str, Any]],
    general: dict[str, Any],
    notices: export.Notices,
) -> None:
    """Write the list of episodes. Attributes become further columns, which LeRobot ignores."""
    import pyarrow.parquet

    table, taken, mixed = pa.Table.from_pylist(rows), [], []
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


def _statistics(selection: Selection, keys: dict[str, str], notices: Notices) -> dict[str, Any]:
    """The contents of `meta/stats.json`, by which LeRobot's policies normalise."""
    found = {}
    numeric: list[str] = []
    too_wide: list[str] = []
    for name, key in keys.items():
        column = selection.schema[name]
        if features.is_camera(column):
            found[key] = _camera_statistics(selection, name)
        elif column._is_array:
            fits = kind_of(column).is_image or math.prod(column.shape) <= MAX_ELEMENTS
            (numeric if fits else too_wide).append(name)
    notices.add_list(too_wide, f"There are no statistics of columns over {MAX_ELEMENTS:,} wide")
    summaries = stats(selection, numeric, list(_QUANTILES.values())) if numeric else {}
    for name, summary in summaries.items():
        wanted = ("min", "max", "mean", "std", *_QUANTILES)
        found[keys[name]] = {x: np.atleast_1d(summary[x]).tolist() for x in wanted}
        found[keys[name]]["count"] = [selection.num_steps]
    return found


def _camera_statistics(selection: Selection, name: str) -> dict[str, Any]:
    """Statistics by channel from a sample of pixels, with uint8 scaled to 0..1 as in LeRobot."""
    column = selection.schema[name]
    levels, channels = np.iinfo(column._array_dtype).max + 1, [*column.shape, 1][2]
    stride = max(1, max(column.shape[:2]) // _SAMPLED_SIDE)
    frames = min(selection.num_steps, _SAMPLED_FRAMES)
    counts = np.zeros((channels, levels), np.int64)
    for row in np.linspace(0, selection.num_steps - 1, frames).round():
        [frame] = read_block(selection, {name: column}, int(row), 1).columns[name]
        for channel, pixels in enumerate(frame[::stride, ::stride].reshape(-1, channels).T):
            counts[channel] += np.bincount(pixels, minlength=levels)

    values = np.arange(levels) / (255 if column.dtype == "uint8" else 1)
    total, ranks = counts[0].sum(), counts.cumsum(axis=1)
    mean = counts @ values / total
    variance = (counts * (values - mean[:, None]) ** 2).sum(axis=1) / total
    found = {"mean": mean, "std": np.sqrt(variance)}
    for label, fraction in {"min": 0, "max": 1, **_QUANTILES}.items():
        found[label] = values[(ranks > fraction * (total - 1)).argmax(axis=1)]
    return {label: x.reshape(-1, 1, 1).tolist() for label, x in found.items()} | {"count": [frames]}
