"""The files of steps: Parquet, or the Arrow streams in which version 1 saved them locally."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trajstore._arrays import run_starts
from trajstore._convert import arrow_rows
from trajstore._convert.reader import Files, check_size, reading
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError


class Run(NamedTuple):
    """Rows of one file that follow each other, and have the same episode number."""

    episode: int
    file: Location
    rows: range
    first_frame: int | None
    """The `frame_index` of its first row, if there is that column."""


class Steps:
    """An open file. It keeps the last row group read of each column."""

    def __init__(self, place: Location) -> None:
        import pyarrow.parquet

        self.place, self._kept = place, Files()
        self._table = self._parquet = None
        with reading(place):
            self._file = place.open()
            try:
                if place.name.endswith(".arrow"):
                    source = pa.memory_map(place.path) if place.is_local else self._file
                    self._table = pa.ipc.open_stream(source).read_all()
                    self.schema, sizes = self._table.schema, [len(self._table)]
                else:
                    parquet = pyarrow.parquet.ParquetFile(
                        self._file, page_checksum_verification=True
                    )
                    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
                    self._parquet, self.schema = parquet, parquet.schema_arrow
                    sizes = [group.num_rows for group in groups]
            except BaseException:
                self._file.close()
                raise
        self._firsts, self.count = np.cumsum([0, *sizes]), sum(sizes)

    def close(self) -> None:
        self._file.close()

    def runs(self) -> list[Run]:
        return self._kept.held("runs", None, self._runs) if self.count else []

    def _runs(self) -> list[Run]:
        if "episode_index" not in self.schema.names:
            raise CorruptionError(f"{self.place} has no column 'episode_index'")
        owners = self._integers("episode_index")
        starts, frames = run_starts(owners), None
        if "frame_index" in self.schema.names:
            frames = self._integers("frame_index")
            # A recording that was resumed can use the number of its last episode again.
            again = np.flatnonzero((frames[1:] == 0) & (frames[:-1] > 0)) + 1
            starts = np.union1d(starts, again)
        stops = [*starts[1:].tolist(), self.count]
        return [
            Run(int(owners[a]), self.place, range(a, b), None if frames is None else int(frames[a]))
            for a, b in zip(starts.tolist(), stops, strict=True)
        ]

    def _integers(self, key: str) -> Any:
        rows = arrow_rows.rows(key, pa.chunked_array(self.chunks(key, range(self.count))))
        if not isinstance(rows, np.ndarray) or rows.size != self.count or (rows % 1).any():
            raise CorruptionError(f"{key!r} in {self.place} must hold a whole number in each row")
        return rows.ravel()

    def chunks(self, key: str, rows: range) -> list[Any]:
        first, last = self._firsts.searchsorted([rows.start, rows.stop - 1], "right") - 1
        parts = []
        with reading(self.place):
            for group in range(first, last + 1):
                column = self._kept.held(("column", key), group, partial(self._group, key, group))
                offset = int(self._firsts[group])
                parts += column[max(rows.start - offset, 0) : rows.stop - offset].chunks
        return parts

    def _group(self, key: str, group: int) -> Any:
        if self._table is not None:
            self._table[key].validate(full=True)
            return self._table[key]
        assert self._parquet is not None
        check_size(self.place, [self._parquet.metadata.row_group(group).total_byte_size], "u1")
        return self._parquet.read_row_group(group, [key], use_threads=False)[key]
