"""Reads a Parquet file's columns in batches, since one row group may hold a whole dataset."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from trajstore._convert.flat import BLOCK_BYTES
from trajstore._convert.reader import check_size, read_errors
from trajstore._storage.location import Location

_BUFFER_BYTES = 1 << 20
_VALUE_BYTES = 8  # While it is decoded, a value takes about this much, however well it was packed.
_MAX_PASSES = 8


class ParquetTable:
    """An open Parquet file. Page checksums are checked if it has them."""

    def __init__(self, location: Location, file: IO[bytes]) -> None:
        import pyarrow.parquet

        self.location = location
        self._reader = pyarrow.parquet.ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        self.schema = self._reader.schema_arrow
        self._groups = list(
            map(self._reader.metadata.row_group, range(self._reader.num_row_groups))
        )
        self.firsts = np.cumsum([0, *(group.num_rows for group in self._groups)])
        """The first row of each row group, and last the number of rows."""
        self._batch_rows = self._rows_per_batch()

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def _rows_per_batch(self) -> int:
        """How many rows fill a block, with all their columns. The first row group tells."""
        for group in self._groups:
            if group.num_rows > 0:
                values = sum(group.column(at).num_values for at in range(group.num_columns))
                size = max(values * _VALUE_BYTES, group.total_byte_size, 1)
                return int(min(max(1, BLOCK_BYTES * group.num_rows // size), len(self)))
        return 1

    def batches(self, label: str, group: int) -> Iterator[Any]:
        """One column of one row group, as Arrow arrays."""
        check_size(self.location, [self._groups[group].total_byte_size], "u1")
        for batch in self._reader.iter_batches(self._batch_rows, [group], [label], False):
            yield batch[label]


class ParquetColumn:
    """Reads rows of one column, and keeps the last batch for the rows that follow.

    A row group can be decoded only from its beginning. If rows are asked for so far out of order
    that this happens again and again, all its batches are kept.
    """

    def __init__(self, table: ParquetTable, label: str) -> None:
        self._table, self._label = table, label
        self._group = -1
        self._batches: Iterator[Any] = iter(())
        self._kept: list[Any] = []
        self._stops: list[int] = []
        """The row of the file at which the first kept batch begins, and at which each one ends."""
        self._num_decoded = 0

    def __call__(self, start: int, stop: int) -> list[Any]:
        """The Arrow arrays that hold the rows from `start` to `stop`."""
        arrays = []
        with read_errors(self._table.location):
            while start < stop:
                batch, first = self._batch_with(start)
                arrays.append(batch[start - first : stop - first])
                start += len(arrays[-1])
        return arrays

    def _batch_with(self, row: int) -> tuple[Any, int]:
        """The batch that holds a row, and the number of its first row."""
        firsts = self._table.firsts
        group = int(firsts.searchsorted(row, "right")) - 1
        if group != self._group:
            self._num_decoded = 0
        if group != self._group or row < self._stops[0]:
            self._batches = self._table.batches(self._label, group)
            self._kept, self._stops = [], [int(firsts[group])]
        self._group = -1  # After an error, the next call begins the group anew.
        while row >= self._stops[-1]:
            if self._num_decoded < _MAX_PASSES * (firsts[group + 1] - firsts[group]):
                self._kept, self._stops = [], self._stops[-1:]
            if (batch := next(self._batches, None)) is None:
                raise ValueError(f"{self._label!r} has fewer rows than the file declares")
            self._kept.append(batch)
            self._stops.append(self._stops[-1] + len(batch))
            self._num_decoded += len(batch)
        if self._stops[-1] >= firsts[group + 1]:
            self._batches = iter(())  # This frees the decoder's buffers.
        self._group, at = group, bisect_right(self._stops, row) - 1
        return self._kept[at], self._stops[at]
