"""A table column's rows as an Arrow IPC file, in blocks that can be read one at a time."""

from typing import Any

import numpy as np
import pyarrow as pa
from google_crc32c import value as crc32c

from trajstore._arrays import Array, run_starts
from trajstore._segment.schema import Column

BLOCK_BYTES = 1 << 16
_CELL_BYTES = 8  # A value's Arrow offset.

_TEXT = pa.schema([pa.field("value", pa.large_string(), nullable=False)])
_BINARY = pa.schema([pa.field("value", pa.large_binary(), nullable=False)])


def cell_sizes(cells: Array) -> Array:
    """Roughly the bytes that each stored value takes."""
    return np.fromiter(map(len, cells.flat), np.int64, cells.size) + _CELL_BYTES


def encode(column: Column, cells: Array) -> tuple[bytes, list[list[int]]]:
    """The file, and for each record batch its [first row, offset, size, CRC32C]."""
    schema = _schema(column)
    sizes = cell_sizes(cells)
    firsts = run_starts((sizes.cumsum() - sizes) // BLOCK_BYTES)
    sink = pa.BufferOutputStream()
    bounds = [8 + schema.serialize().size]  # After the file's magic and its schema.
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_file(sink, schema, options=options) as file:
        for block in np.split(cells, firsts[1:]):
            file.write_batch(pa.record_batch([pa.array(block.tolist(), schema[0].type)], schema))
            bounds.append(sink.tell())
    data = sink.getvalue().to_pybytes()
    spans = zip(firsts.tolist(), bounds, bounds[1:], strict=False)
    return data, [[first, a, b - a, crc32c(data[a:b])] for first, a, b in spans]


def first_rows(member: dict[str, Any], rows: int) -> list[int]:
    """The first row of each block that a manifest describes, and then `rows`."""
    firsts = [block[0] for block in member["blocks"]] + [rows]
    for (first, offset, size, _), end in zip(member["blocks"], firsts[1:], strict=True):
        is_inside = 0 <= offset < offset + size <= member["size"]
        if {type(first), type(offset), type(size)} != {int} or first >= end or not is_inside:
            raise ValueError("a table's blocks are out of order or outside it")
    if firsts[0] != 0:
        raise ValueError("a table's first rows are in no block")
    return firsts


def decode_block(column: Column, data: bytes, checksum: int, rows: int) -> Array:
    if crc32c(data) != checksum:
        raise ValueError("a checksum does not match")
    batch = pa.ipc.read_record_batch(pa.py_buffer(data), _schema(column))
    batch.validate(full=True)
    if batch.num_rows != rows or batch[0].null_count:
        raise ValueError(f"a block does not hold the {rows} values that it should")
    return np.fromiter(batch[0].to_pylist(), object, rows)


def zarr_array(rows: int) -> dict[str, Any]:
    """The `zarr.json` of an array without elements, under which Zarr ignores the Arrow file."""
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [rows, 0],
        "data_type": "uint8",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [rows, 1]}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": 0,
        "codecs": [{"name": "bytes"}],
        "attributes": {"values": "values.arrow"},
    }


def _schema(column: Column) -> Any:
    return _TEXT if column.kind in ("text", "json") else _BINARY
