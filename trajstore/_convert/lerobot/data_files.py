"""Reads a LeRobot dataset's tables of steps: Parquet, or the Arrow streams of version 1."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trajstore._arrays import run_starts
from trajstore._columns import images, stills
from trajstore._columns.schema import Column
from trajstore._convert import arrow_tables, convention
from trajstore._convert.lerobot import language
from trajstore._convert.lerobot.meta import Info
from trajstore._convert.parquet_file import ParquetColumn, ParquetTable
from trajstore._convert.reader import OpenFiles, check_not_pointer, check_size, read_errors
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, needs_extra

_TIFF = (b"II*\0", b"MM\0*")


class EpisodeRows(NamedTuple):
    """A run of consecutive rows of one file that have the same episode number."""

    episode: int
    file: Location
    rows: range
    first_frame: int | None
    """The `frame_index` of its first row, if there is that column."""


class DataFile:
    """An open table of steps. It keeps the last batch that was read of each column."""

    def __init__(self, location: Location) -> None:
        self.location, self._kept = location, OpenFiles()
        self._table: Any
        with read_errors(location):
            self._file = location.open()
            try:
                if location.name.endswith(".arrow"):
                    source = pa.memory_map(location.path) if location.is_local else self._file
                    self._table = pa.ipc.open_stream(source).read_all()
                else:
                    self._table = ParquetTable(location, self._file)
                self.schema, self.count = self._table.schema, len(self._table)
            except BaseException:
                self._file.close()
                raise

    def close(self) -> None:
        self._file.close()

    def runs(self) -> list[EpisodeRows]:
        return self._kept.get("runs", None, self._runs) if self.count else []

    def _runs(self) -> list[EpisodeRows]:
        if "episode_index" not in self.schema.names:
            raise CorruptionError(f"{self.location} has no column 'episode_index'")
        owners = self._integers("episode_index")
        starts, frames = run_starts(owners), None
        if "frame_index" in self.schema.names:
            frames = self._integers("frame_index")
            # A recording that was resumed can use the number of its last episode again.
            again = np.flatnonzero((frames[1:] == 0) & (frames[:-1] > 0)) + 1
            starts = np.union1d(starts, again)
        stops = [*starts[1:].tolist(), self.count]
        return [
            EpisodeRows(
                int(owners[a]),
                self.location,
                range(a, b),
                None if frames is None else int(frames[a]),
            )
            for a, b in zip(starts.tolist(), stops, strict=True)
        ]

    def _integers(self, key: str) -> Any:
        rows = arrow_tables.to_rows(key, pa.chunked_array(self.chunks(key, range(self.count))))
        if not isinstance(rows, np.ndarray) or rows.size != self.count or (rows % 1).any():
            raise CorruptionError(
                f"{key!r} in {self.location} must hold a whole number in each row"
            )
        return rows.ravel()

    def chunks(self, key: str, rows: range) -> list[Any]:
        """The Arrow arrays that hold some rows of a column."""
        with read_errors(self.location):
            read = self._kept.get(("column", key), None, partial(self._column_reader, key))
            return read(rows.start, rows.stop) if rows else []

    def _column_reader(self, key: str) -> Callable[[int, int], list[Any]]:
        if isinstance(self._table, ParquetTable):
            return ParquetColumn(self._table, key)
        column = self._table[key]
        column.validate(full=True)
        return lambda start, stop: column[start:stop].chunks


def column_names(keys: Collection[str]) -> dict[str, str]:
    """The store's name for each key. Dots under `observation` and `action` become levels.

    A dot stays where a level would put one column under another.
    """
    names = {}
    for key in keys:
        parts = key.split(".")
        depth = len(parts) if parts[0] in ("observation", "action") else 1
        depth = next((n for n in range(1, depth) if ".".join(parts[:n]) in keys), depth)
        names[key] = "/".join([*parts[: depth - 1], ".".join(parts[depth - 1 :])])
    return names


def has_fields(kind: Any, *names: str) -> bool:
    return bool(pa.types.is_struct(kind)) and set(names) <= {field.name for field in kind}


def column_values(key: str, array: Any, info: Info) -> Any:
    """A column's rows, in the shape that `info` declares."""
    if has_fields(array.type, "bytes"):
        files = [_image_file(key, cell, info.location) for cell in array.to_pylist()]
        if files[0].startswith(_TIFF):
            return _read_tiffs(key, files)
        frames = convention.frames(key, files)
        if info.is_depth(key) and len(frames.column.shape) == 2:
            # As from TIFF, which LeRobot records onto a dataset of PNG.
            column = replace(frames.column, shape=(*frames.column.shape, 1))
            return convention.frames(key, files, column)
        return frames
    if key in language.FIELDS and hasattr(array.type, "value_type"):
        return language.from_arrow(key, array)
    rows, shape = arrow_tables.to_rows(key, array), info.shapes.get(key, ())
    is_flat = isinstance(rows, np.ndarray) and rows.ndim == 2 and len(shape) > 1
    return rows.reshape(-1, *shape) if is_flat and rows.shape[1] == np.prod(shape) else rows


def _image_file(key: str, cell: dict[str, Any] | None, root: Location) -> bytes:
    if not cell or not (cell["bytes"] or cell.get("path")):
        raise CorruptionError(f"a step has no image in {key!r}")
    if cell["bytes"]:
        return bytes(cell["bytes"])
    with read_errors(file := root / cell["path"]):
        data: bytes = file.read()
    check_not_pointer(file, data)
    return data


def _read_tiffs(key: str, files: list[bytes]) -> Any:
    """TIFF images as lossless PNG if they hold depth (uint16 or float32), or else as pixels."""
    with needs_extra("images"):
        from imagecodecs import tiff_decode
    first = np.atleast_3d(tiff_decode(files[0]))

    def pixels(file: bytes) -> Any:
        frame = np.atleast_3d(tiff_decode(file))
        if (frame.shape, frame.dtype) != (first.shape, first.dtype):
            raise CorruptionError(f"the TIFF images of {key!r} differ in their shapes or types")
        return frame

    if first.shape[2:] != (1,) or first.dtype.name not in ("uint16", "float32"):
        check_size(repr(key), (len(files), *first.shape), first.dtype)
        return np.stack([pixels(file) for file in files])
    column = Column("image", first.dtype.name, first.shape)
    png = stills.PngCodec(images.LOSSLESS)
    encoded = [png.encode_frame(column, pixels(file)) for file in files]
    return convention.frames(key, encoded, column)
