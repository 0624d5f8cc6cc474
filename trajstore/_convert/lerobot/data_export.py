"""Writes a LeRobot dataset's steps under `data/`, with their tasks and any still images."""

import io
import json
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._arrays import Array, Ints
from trajstore._columns import images, values
from trajstore._columns.kinds import kind_of, nested_lists
from trajstore._columns.schema import Column
from trajstore._convert.export import EpisodePart, episode_attrs, episode_parts
from trajstore._convert.lerobot import features, language
from trajstore._convert.lerobot.depth import Depth, is_depth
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
        self.missing: dict[int, None] = {}
        """The ids of the episodes that have no task."""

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
        for value in map(attrs.get, _NAMES):
            if isinstance(value, str):
                return value
        self.missing[int(self._selection.episodes.id[position])] = None
        return ""


def subtasks_of(selection: Selection) -> list[str | None]:
    """The text of each `subtask_index`, as an import keeps them in the metadata."""
    listed = selection.state.settings.metadata.get("subtasks")
    if isinstance(listed, list) and all(isinstance(text, str | None) for text in listed):
        return listed
    return []


def depths_of(selection: Selection) -> dict[str, Depth]:
    """The columns of depth, by name."""
    metadata = selection.state.settings.metadata
    return {
        name: Depth.of(name, column, metadata)
        for name, column in selection.schema.items()
        if is_depth(column)
    }


def write_steps(
    selection: Selection,
    root: Path,
    layout: features.Layout,
    keys: dict[str, str],
    fps: float,
    bar: Any,
) -> list[int]:
    """Write the columns that `keys` names. Returns the number of each episode's file."""
    tasks, depths = Tasks(selection), depths_of(selection)
    schema = {name: selection.schema[name] for name in [*keys, tasks.column] if name}
    size = rows_per_block(step_table.row_bytes(selection, schema))
    # Only a frame whose stored file LeRobot can use is read without being decoded.
    as_tiff = {x for x in depths if layout.is_v21 or selection.schema[x].dtype == "float32"}
    decoded = {*selection.sizes, *as_tiff, *(x for x in depths if depths[x].has_codes)}
    read_as = {
        name: column._as_stored if features.is_camera(column) and name not in decoded else column
        for name, column in schema.items()
    }
    annotations = [name for name in keys if features.is_language(keys[name], schema[name], layout)]
    clocks = language.clock_starts(selection, fps) if annotations else []

    def to_arrow(name: str, part: EpisodePart) -> Any:
        column, rows = schema[name], part.columns[name]
        if name in annotations:
            texts = arrow_column(column, rows).to_pylist()
            return language.to_arrow(keys[name], texts, clocks[part.episode], fps)
        if name in depths and name in decoded:
            # LeRobot's releases for v2.1 take the pixels of a 16-bit PNG for signed.
            distances = depths[name].distances(rows)
            return _depth_pictures(distances.astype(np.float32) if layout.is_v21 else distances)
        return arrow_column(column, rows)

    numbers = []
    with closing(_DataWriter(root, layout)) as files:
        for part in episode_parts(selection, read_as, size):
            if not part.first:
                numbers.append(files.begin_episode())
            table = {}
            for name, key in keys.items():
                with values.damage_in(name):
                    table[key] = to_arrow(name, part)
            steps = np.arange(part.first, part.stop)
            table |= features.counters(
                selection.ends, np.full_like(steps, part.episode), steps, fps
            )
            table["task_index"] = tasks.add(part)
            files.add(pa.table(table))
            bar.update(part.stop - part.first)
        files.flush()
    return numbers


def arrow_column(column: Column, rows: Array) -> Any:
    """A column's rows as the Parquet files hold them, unless they are annotations or codes."""
    if features.is_camera(column):
        return _pictures(_image_files(column, rows))
    if not column._is_array:
        return pa.array(rows.tolist(), pa.string())
    numbers = kind_of(column).to_numpy(rows)
    return nested_lists(numbers[:, 0] if column.shape == (1,) else numbers)


def _pictures(files: Iterable[bytes]) -> Any:
    return pa.array([{"bytes": file, "path": None} for file in files], _PICTURE)


def _depth_pictures(frames: Array) -> Any:
    """Frames of uint16 as PNG files, and of float32 as TIFF files."""
    if frames.dtype == np.uint16:
        return _pictures(_image_files(Column("image", "uint16", frames.shape[1:]), frames))
    return _pictures(map(_tiff_file, frames.reshape(frames.shape[:3])))


def _tiff_file(plane: Array) -> bytes:
    with needs_extra("images"):
        from PIL import Image  # The imagecodecs that openpi locks cannot write TIFF.
    file = io.BytesIO()
    Image.fromarray(plane).save(file, "TIFF", compression="tiff_adobe_deflate")
    return file.getvalue()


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


def _with_pictures_marked(schema: Any) -> Any:
    """Mark the columns that Hugging Face's `datasets` is to decode. v2.1 has no other way."""
    pictures = {field.name: {"_type": "Image"} for field in schema if field.type == _PICTURE}
    return schema.with_metadata({"huggingface": json.dumps({"info": {"features": pictures}})})


class _DataWriter:
    """Writes the Parquet files. An episode lies in one file, and short ones share a row group."""

    def __init__(self, root: Path, layout: features.Layout) -> None:
        self._root, self._layout, self._number = root, layout, 0
        self._writer: Any = None
        self._waiting: list[Any] = []
        self._waiting_bytes = self._file_bytes = 0

    def begin_episode(self) -> int:
        if self._file_bytes >= (1 if self._layout.is_v21 else features.DATA_FILE_BYTES):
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
            file = features.new_file(self._root, self._layout.data_path, self._number)
            self._writer = pyarrow.parquet.ParquetWriter(
                file, _with_pictures_marked(table.schema), write_page_checksum=True
            )
        self._writer.write_table(table)
        self._waiting, self._waiting_bytes = [], 0

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
