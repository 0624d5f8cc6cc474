"""The layout of an exported LeRobot dataset: the feature for each column, and the file paths."""

from collections import Counter
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column
from trajstore._convert import export
from trajstore._convert.lerobot import depth, language
from trajstore._display import format_names
from trajstore._read.selection import Selection, read_blocks, rows_per_block
from trajstore.errors import SchemaError

OWN_COLUMNS = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}
"""LeRobot's own index columns, with their dtypes. An export always computes them."""
TOLERANCE = 1e-4
"""The seconds by which LeRobot lets a frame miss its timestamp."""

_COUNTERS = ("frame_index", "episode_index", "index")
_OUTCOMES = ("reward", "done", "terminated", "truncated")
_MAX_AXES = 5


class Layout(NamedTuple):
    """A version of the format, and how it names its files."""

    version: str
    data_path: str
    video_path: str

    @property
    def is_v21(self) -> bool:
        """Whether each episode has its own files, and `meta/` is JSON Lines."""
        return self.version == "2.1"


V30 = Layout(
    "3.0",
    "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
)
V21 = Layout(
    "2.1",
    "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
)
LAYOUTS = {layout.version: layout for layout in (V30, V21)}

EPISODES_PATH = "meta/episodes/chunk-000/file-000.parquet"
FILES_A_CHUNK = 1000
DATA_FILE_BYTES = 100 << 20
VIDEO_FILE_BYTES = 200 << 20


def holds(column: Column) -> bool:
    """Whether LeRobot can hold a column."""
    return export.is_plain(column) and len(column.shape) <= _MAX_AXES


def is_camera(column: Column) -> bool:
    """Whether a column is exported as pictures. LeRobot's reader, Pillow, would spoil others."""
    if column._is_array and not kind_of(column).has_files:
        is_frame = len(column.shape) == 3 and column.shape[2] in (1, 3)
        return column.dtype == "uint8" and is_frame
    return (kind_of(column).has_files and column.dtype == "uint8") or depth.is_depth(column)


def is_language(key: str, column: Column, layout: Layout = V30) -> bool:
    """Whether a column is exported as LeRobot's language annotations, which v2.1 lacks."""
    return key in language.FIELDS and column.kind == "json" and not layout.is_v21


def feature_keys(
    selection: Selection, fps: float, has_tasks: bool, notices: export.Notices
) -> dict[str, str]:
    """LeRobot's name for each column, leaving out those that the export computes anew."""
    schema = selection.schema
    replaced = []
    if all(name in schema and schema[name].dtype == "int64" for name in _COUNTERS):
        replaced += [*_COUNTERS, *(["task_index"] if has_tasks and "task_index" in schema else [])]
    if "timestamp" in schema and _is_step_over_fps(selection, fps):
        replaced.append("timestamp")
    is_whole = selection.num_steps == selection.episodes.stop.sum()
    if not is_whole or not _is_counted_from_0(selection, replaced):
        notices.add_list(
            replaced, "LeRobot counts from 0 without gaps, so these were numbered anew"
        )

    found = {}
    for name in schema:
        if name in replaced or (name == "task" and kind_of(schema[name]).is_text):
            continue
        key = f"next.{name}" if name in _OUTCOMES else name.replace("/", ".")
        if name == "terminated" and not schema.keys() & {"done", "next.done"}:
            key = "next.done"  # LeRobot's learners read this. Its `names` say what it holds.
        if key in (*OWN_COLUMNS, "task") or (
            key in language.FIELDS and not is_language(key, schema[name])
        ):
            key = f"source_{key}"
            while key in schema:
                key = f"source_{key}"
            notices.add(f"LeRobot has its own {name!r}, so the store's was written as {key!r}.")
        found[name] = key
    counts = Counter(found.values())
    if twice := [name for name, key in found.items() if counts[key] > 1]:
        raise SchemaError(f"in LeRobot, the columns {format_names(twice)} would have one name")
    for name, key in found.items():
        if is_camera(schema[name]) and (not key.strip(".") or "\\" in key or "\0" in key):
            raise SchemaError(f"LeRobot names a folder after each camera, so rename {name!r}")
    return found


def _is_step_over_fps(selection: Selection, fps: float) -> bool:
    """Whether each of the store's timestamps is just its step's number divided by `fps`."""
    column = selection.schema["timestamp"]
    if column.dtype not in ("float32", "float64") or column.shape not in ((), (1,)):
        return False
    return all(
        np.allclose(columns["timestamp"].ravel(), steps / fps, rtol=2e-7, atol=TOLERANCE)
        for _, steps, columns in read_blocks(selection, {"timestamp": column}, rows_per_block(8))
    )


def _is_counted_from_0(selection: Selection, replaced: list[str]) -> bool:
    if "index" not in replaced:
        return True
    first = 0
    for block in read_blocks(selection, {"index": selection.schema["index"]}, rows_per_block(8)):
        counted = np.arange(first, first + len(block.step))
        if not np.array_equal(block.columns["index"].ravel(), counted):
            return False
        first += len(counted)
    return True


def counters(ends: Ints, episodes: Ints, steps: Ints, fps: float) -> dict[str, Array]:
    """LeRobot's index columns but `task_index`, at some steps of episodes. Both count from 0.

    `ends` says where each episode ends, if all are laid end to end.
    """
    firsts = np.where(episodes > 0, ends[episodes - 1], 0)
    return {
        "timestamp": (steps / fps).astype(np.float32),
        "frame_index": steps,
        "episode_index": episodes,
        "index": firsts + steps,
    }


def describe(
    column: Column, names: list[str] | None, video: dict[str, Any] | None
) -> dict[str, Any]:
    """A column's entry in `meta/info.json`."""
    if is_camera(column):
        shape, axes = [*column.shape, 1][:3], ["height", "width", "channels"]
        picture = {"dtype": "image", "shape": shape, "names": axes}
        return picture | {"dtype": "video", "info": video} if video else picture
    dtype = kind_of(column).numpy_dtype.name if column._is_array else "string"
    return {"dtype": dtype, "shape": list(column.shape or [1]), "names": names}


def address(number: int) -> dict[str, int]:
    """The chunk index and file index of the file with that number."""
    return {"chunk_index": number // FILES_A_CHUNK, "file_index": number % FILES_A_CHUNK}


def new_file(root: Path, template: str, number: int, camera: str = "") -> Path:
    in_v21 = {"episode_chunk": number // FILES_A_CHUNK, "episode_index": number}
    file = root / template.format(video_key=camera, **address(number), **in_v21)
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def as_number(rate: Fraction) -> float:
    """A rate as an int if it is whole, as LeRobot's own tools expect."""
    return rate.numerator if rate.denominator == 1 else float(rate)
