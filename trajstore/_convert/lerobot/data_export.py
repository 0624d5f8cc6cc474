"""Writes a LeRobot dataset's steps under `data/`, with their tasks and any still images."""

import io
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._arrays import Array, Ints
from trajstore._columns import images, values
from trajstore._columns.kinds import kind_of, nested_lists
from trajstore._columns.schema import Column
from trajstore._convert.export import EpisodePart, Notices, episode_attrs, episode_parts
from trajstore._convert.lerobot import features
from trajstore._read import step_table
from trajstore._read.selection import Selection, rows_per_block
from trajstore.errors import needs_extra

_NAMES = ("task", "language_instruction", "observation/natural_language_instruction")

_GROUP_BYTES = 16 << 20
_GROUP_PARTS = 1024
_PICTURE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_ORIENTATION = 0x0112


class Tasks:
    """Numbers the task, a sentence, that LeRobot needs for every step.

    A task comes from the first text column with one of the usual names, or else from such an
    attribute.
    """

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        texts = [name for name, column in selection.schema.items() if kind_of(column).is_text]
        self.column = next((name for name in _NAMES if name in texts), None)
        self.indices: dict[str, int] = {}
        """The `task_index` of each task, in the order of first use."""
        self.of_episodes: list[dict[str, None]] = []
        self._without: dict[int, None] = {}

    def add(self, part: EpisodePart) -> Ints:
        """Note the tasks of some steps, and return the `task_index` of each."""
        if self.column:
            texts = part.columns[self.column].tolist()
        else:
            texts = [self._attribute(part.episode)] * (part.stop - part.first)
        if not part.first:
            self.of_episodes.append({})
        self.of_episodes[-1] |= dict.fromkeys(texts)
        return np.array([self.indices.setdefault(x, len(self.indices)) for x in texts], np.int64)

    def _attribute(self, position: int) -> str:
        attrs = episode_attrs(self._selection, position)
        listed = attrs.get("tasks")
        only = listed if isinstance(listed, list) and len(listed) == 1 else []
        for value in [*map(attrs.get, _NAMES), *only]:
            if isinstance(value, str):
                return value
        self._without[int(self._selection.episodes.id[position])] = None
        return ""

    def write(self, root: Path, notices: Notices) -> None:
        _write_texts(root, "task", list(self.indices))
        if subtasks := subtasks_of(self._selection):
            _write_texts(root, "subtask", subtasks)
        notices.add_list(
            self._without,
            "No text column or attribute is named 'task', so the task is empty in the episodes",
        )
        notices.add_list(
            self._overruled(),
            f"The tasks are those of the column {self.column!r}, which add_columns(replace=True) "
            "can change. An attribute names another task in the episodes",
        )

    def _overruled(self) -> list[int]:
        """The episodes with an attribute that names none of the tasks of their steps."""
        found = []
        for position, tasks in enumerate(self.of_episodes if self.column else ()):
            attrs = episode_attrs(self._selection, position)
            named = [as_list(attrs[key]) for key in (*_NAMES, "tasks") if attrs.get(key)]
            if any(not any(task in texts for task in tasks) for texts in named):
                found.append(int(self._selection.episodes.id[position]))
        return found


def as_list(tasks: Any) -> list[Any]:
    """An episode's tasks as a list. Some datasets give a single task as plain text."""
    return tasks if isinstance(tasks, list) else [tasks]


def subtasks_of(selection: Selection) -> list[str | None]:
    """The text of each `subtask_index`, as an import keeps them in the metadata."""
    listed = selection.state.settings.metadata.get("subtasks")
    if isinstance(listed, list) and all(isinstance(text, str | None) for text in listed):
        return listed
    return []


def _write_texts(root: Path, noun: str, texts: list[Any]) -> None:
    """Write the tasks or subtasks. LeRobot takes each text from pandas' index, by position."""
    import pandas as pd

    table = pd.DataFrame({f"{noun}_index": np.arange(len(texts))}, pd.Index(texts, dtype=object))
    table.to_parquet(root / f"meta/{noun}s.parquet", write_page_checksum=True)


def write_steps(
    selection: Selection, root: Path, keys: dict[str, str], fps: float, tasks: Tasks, bar: Any
) -> list[int]:
    """Write the columns that `keys` names. Returns the number of each episode's file."""
    schema = {name: selection.schema[name] for name in [*keys, tasks.column] if name}
    size = rows_per_block(step_table.row_bytes(selection, schema))
    read_as = {
        name: column._as_stored if _has_stored_frames(selection, name) else column
        for name, column in schema.items()
    }
    numbers = []
    with closing(_DataWriter(root)) as files:
        for part in episode_parts(selection, read_as, size):
            if not part.first:
                numbers.append(files.begin_episode())
            table = {}
            for name, key in keys.items():
                with values.damage_in(name):
                    table[key] = arrow_column(schema[name], part.columns[name])
            steps = np.arange(part.first, part.stop)
            table |= features.counters(
                selection.ends, np.full_like(steps, part.episode), steps, fps
            )
            table["task_index"] = tasks.add(part)
            files.add(pa.table(table))
            bar.update(part.stop - part.first)
        files.flush()
    return numbers


def _has_stored_frames(selection: Selection, name: str) -> bool:
    return features.is_camera(selection.schema[name]) and name not in selection.sizes


def arrow_column(column: Column, rows: Array) -> Any:
    if features.is_camera(column):
        return pa.array(
            [{"bytes": file, "path": None} for file in _image_files(column, rows)], _PICTURE
        )
    if not column._is_array:
        return pa.array(rows.tolist(), pa.string())
    numbers = kind_of(column).to_numpy(rows)
    return nested_lists(numbers[:, 0] if column.shape == (1,) else numbers)


def _image_files(column: Column, rows: Array) -> Array:
    """A file for each frame: the stored one if Pillow reads the same pixels from it, else a PNG."""
    plain = Column("image", column.dtype, column.shape)
    if rows.dtype != object:
        return images.encode(plain, None, images.pixel_cells(plain, rows))
    files = rows.copy()
    others = [at for at, cell in enumerate(rows) if not _reads_alike(column, cell)]
    if others:
        files[others] = _image_files(plain, kind_of(column).load_stored(rows[others]))
    return files


def _reads_alike(column: Column, cell: Any) -> bool:
    """Whether LeRobot decodes a stored frame as the store does.

    LeRobot takes a palette's indices for pixels, and rotates a picture as its EXIF says.
    """
    if not isinstance(cell, bytes) or column.bgr:
        return False
    with needs_extra("images"):
        from PIL import Image
    mode = "I;16" if column.dtype == "uint16" else _MODES[[*column.shape, 1][2]]
    with Image.open(io.BytesIO(cell), formats=["JPEG", "PNG"]) as picture:
        is_turned = "exif" in picture.info and picture.getexif().get(_ORIENTATION, 1) != 1
        return picture.mode == mode and not is_turned


class _DataWriter:
    """Writes the Parquet files. An episode lies in one file, and short ones share a row group."""

    def __init__(self, root: Path) -> None:
        self._root, self._number = root, 0
        self._writer: Any = None
        self._waiting: list[Any] = []
        self._waiting_bytes = self._file_bytes = 0

    def begin_episode(self) -> int:
        if self._file_bytes >= features.DATA_FILE_BYTES:
            self.flush()
            self.close()
            self._number, self._file_bytes = self._number + 1, 0
        return self._number

    def add(self, table: Any) -> None:
        self._waiting.append(table)
        self._waiting_bytes += table.nbytes
        self._file_bytes += table.nbytes
        if self._waiting_bytes >= _GROUP_BYTES or len(self._waiting) >= _GROUP_PARTS:
            self.flush()

    def flush(self) -> None:
        import pyarrow.parquet

        if not self._waiting:
            return
        table = pa.concat_tables(self._waiting)
        if self._writer is None:
            file = features.new_file(self._root, features.DATA_PATH, self._number)
            self._writer = pyarrow.parquet.ParquetWriter(
                file, table.schema, write_page_checksum=True
            )
        self._writer.write_table(table)
        self._waiting, self._waiting_bytes = [], 0

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
