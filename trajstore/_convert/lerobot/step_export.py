"""The files under `data/`: a row a step, with every camera that is not a video."""

import io
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._arrays import Array
from trajstore._columns import images, values
from trajstore._columns.kinds import kind_of, nested_lists
from trajstore._columns.schema import Column
from trajstore._convert.episode_blocks import Run, runs
from trajstore._convert.lerobot import features, paths
from trajstore._convert.lerobot.tasks import Tasks
from trajstore._read import step_table
from trajstore._read.selection import Selection, rows_per_block
from trajstore.errors import needs_extra

_GROUP_BYTES = 16 << 20
_GROUP_RUNS = 1024
_PICTURE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_ORIENTATION = 0x0112


def write(
    selection: Selection, root: Path, keys: dict[str, str], fps: float, tasks: Tasks, bar: Any
) -> list[int]:
    """Write the columns that `keys` names. Returns the number of each episode's file."""
    schema = {name: selection.schema[name] for name in [*keys, tasks.column] if name}
    size = rows_per_block(step_table.row_bytes(selection, schema))
    read_as = {
        name: column._as_stored if _has_cells(selection, name) else column
        for name, column in schema.items()
    }
    numbers = []
    with closing(_Files(root)) as files:
        for run in runs(selection, read_as, size):
            if not run.first:
                numbers.append(files.begin_episode())
            table = {}
            for name, key in keys.items():
                with values.damage_in(name):
                    table[key] = _array(schema[name], run.columns[name])
            table |= _counters(selection, run, fps) | {"task_index": tasks.add(run)}
            files.add(pa.table(table))
            bar.update(run.stop - run.first)
        files.flush()
    return numbers


def _has_cells(selection: Selection, name: str) -> bool:
    return features.is_camera(selection.schema[name]) and name not in selection.sizes


def _counters(selection: Selection, run: Run, fps: float) -> dict[str, Array]:
    rows = np.arange(run.first, run.stop)
    return {
        "timestamp": (rows / fps).astype(np.float32),
        "frame_index": rows,
        "episode_index": np.full(len(rows), run.episode),
        "index": rows + (selection.ends[run.episode] - run.length),
    }


def _array(column: Column, rows: Array) -> Any:
    if features.is_camera(column):
        return pa.array([{"bytes": file, "path": None} for file in _files(column, rows)], _PICTURE)
    if not column._is_array:
        return pa.array(rows.tolist(), pa.string())
    numbers = kind_of(column).to_numpy(rows)
    return nested_lists(numbers[:, 0] if column.shape == (1,) else numbers)


def _files(column: Column, rows: Array) -> Array:
    """A file a frame: the store's own where Pillow reads the same pixels from it, else a PNG."""
    plain = Column("image", column.dtype, column.shape)
    if rows.dtype != object:
        return images.encoded(plain, images.LOSSLESS, images.pixel_cells(plain, rows))
    files = rows.copy()
    others = [at for at, cell in enumerate(rows) if not _reads_alike(column, cell)]
    if others:
        files[others] = _files(plain, kind_of(column).load_unread(rows[others]))
    return files


def _reads_alike(column: Column, cell: Any) -> bool:
    """LeRobot takes a palette's numbers for pixels, and turns a picture as its EXIF says."""
    if not isinstance(cell, bytes) or column.bgr:
        return False
    with needs_extra("images"):
        from PIL import Image
    mode = "I;16" if column.dtype == "uint16" else _MODES[[*column.shape, 1][2]]
    with Image.open(io.BytesIO(cell), formats=["JPEG", "PNG"]) as picture:
        is_turned = "exif" in picture.info and picture.getexif().get(_ORIENTATION, 1) != 1
        return picture.mode == mode and not is_turned


class _Files:
    """An episode lies in one file. Short ones share a row group."""

    def __init__(self, root: Path) -> None:
        self._root, self._number = root, 0
        self._writer: Any = None
        self._waiting: list[Any] = []
        self._waiting_bytes = self._file_bytes = 0

    def begin_episode(self) -> int:
        if self._file_bytes >= paths.DATA_FILE_BYTES:
            self.flush()
            self.close()
            self._number, self._file_bytes = self._number + 1, 0
        return self._number

    def add(self, table: Any) -> None:
        self._waiting.append(table)
        self._waiting_bytes += table.nbytes
        self._file_bytes += table.nbytes
        if self._waiting_bytes >= _GROUP_BYTES or len(self._waiting) >= _GROUP_RUNS:
            self.flush()

    def flush(self) -> None:
        import pyarrow.parquet

        if not self._waiting:
            return
        table = pa.concat_tables(self._waiting)
        if self._writer is None:
            file = paths.new_file(self._root, paths.DATA_PATH, self._number)
            self._writer = pyarrow.parquet.ParquetWriter(file, table.schema)
        self._writer.write_table(table)
        self._waiting, self._waiting_bytes = [], 0

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
