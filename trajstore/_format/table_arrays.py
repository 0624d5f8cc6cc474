"""Writes and reads a table column, as an Arrow IPC file whose blocks can be read singly."""

import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._arrays import Array, Ints, run_starts
from trajstore._checksums import crc32c
from trajstore._columns.cells import cell_sizes, raw_bytes
from trajstore._columns.codecs import Codec
from trajstore._columns.kinds import kind_of
from trajstore._columns.malformed import ARROW_ERRORS, MalformedError, malformed_on
from trajstore._columns.schema import Column
from trajstore._format.fetching import Fetcher
from trajstore._format.manifest import EncodedArray, Member, TableBlock
from trajstore._format.plan import Addresses

BLOCK_BYTES = 1 << 16

_ALIGNMENT = 16  # What the allocator may add to each value.
_ENTRY_BYTES = 1000  # A cached block's array, key and links.


def write(
    column: Column, parts: Sequence[Array], firsts: Ints, codec: Codec | None, exact: bool
) -> EncodedArray:
    cells = np.concatenate(parts)
    data, blocks = _encode(cells, kind_of(column).cell_type)
    return EncodedArray(
        zarr_json=zarr_json(len(cells)),
        raw_bytes=raw_bytes(cells),
        key="values.arrow",
        data=data,
        fields={"blocks": blocks},
    )


def encoding_names(files: Fetcher, members: list[Member]) -> set[str]:
    return {"zstd"}


def gather(files: Fetcher, wanted: Addresses, outs: Sequence[Array], threads: int) -> None:
    cells = _read_cells(files, wanted, kind_of(files.column).cell_type)
    for out_number, out in enumerate(outs):
        out[:] = cells[out_number :: len(outs)]


def _encode(cells: Array, cell_type: Any) -> tuple[bytes, list[list[int]]]:
    """The file, and for each record batch its [first row, offset, size, CRC32C]."""
    schema, sizes = _schema(cell_type), cell_sizes(cells)
    firsts = run_starts((sizes.cumsum() - sizes) // BLOCK_BYTES)
    sink = pa.BufferOutputStream()
    bounds = [8 + schema.serialize().size]  # After the file's magic and its schema.
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_file(sink, schema, options=options) as file:
        for block in np.split(cells, firsts[1:]):
            file.write_batch(pa.record_batch([pa.array(block.tolist(), cell_type)], schema))
            bounds.append(sink.tell())
    data = sink.getvalue().to_pybytes()
    spans = zip(firsts.tolist(), pairwise(bounds), strict=True)
    return data, [[row, start, end - start, crc32c(data[start:end])] for row, (start, end) in spans]


def _read_cells(files: Fetcher, wanted: Addresses, cell_type: Any) -> Array:
    """The cells of the `wanted` rows. Each block is decoded once, and then cached."""
    order = np.lexsort((wanted.row, wanted.array))
    arrays, rows = wanted.array[order], wanted.row[order]
    runs = run_starts(arrays).tolist()
    members = files.members(arrays[runs].tolist())
    needed = []
    for member, (start, stop) in zip(members, pairwise([*runs, len(rows)]), strict=True):
        if not member.blocks:
            raise files.damage_error(member.file, "a table has no blocks")
        firsts = [block.first for block in member.blocks] + [member.rows]
        edges = (rows[start:stop].searchsorted(firsts) + start).tolist()
        for block, (low, high) in zip(member.blocks, pairwise(edges), strict=True):
            if low < high:
                key = member.array // 2, member.file, block.offset
                needed.append((key, member.file, block, slice(low, high)))

    cached = files.blocks.get(key for key, *_ in needed)
    missing = [need for need, known in zip(needed, cached, strict=True) if known is None]
    fetched = iter(files.fetch([(file, block.offset, block.size) for _, file, block, _ in missing]))
    cells = np.empty(len(rows), dtype=object)
    for (key, file, block, part), decoded in zip(needed, cached, strict=True):
        if decoded is None:
            with files.damage_in(file):
                decoded = _decode(block, next(fetched), cell_type)
            files.blocks.put(key, decoded, _memory_of(decoded))
        cells[order[part]] = decoded[rows[part] - block.first]
    return cells


def _decode(block: TableBlock, data: bytes, cell_type: Any) -> Array:
    if crc32c(data) != block.crc32c:
        raise MalformedError("a checksum does not match")
    with malformed_on(*ARROW_ERRORS):
        batch = pa.ipc.read_record_batch(pa.py_buffer(data), _schema(cell_type))
        batch.validate(full=True)
    rows = block.end - block.first
    if batch.num_rows != rows or batch[0].null_count:
        raise MalformedError(f"a block does not hold the {rows} values that it should")
    return np.fromiter(batch[0].to_pylist(), object, rows)


def _memory_of(cells: Array) -> int:
    """An upper estimate of the memory that a decoded block takes."""
    values = cells.tolist()
    size = sum(map(sys.getsizeof, values))
    if isinstance(values[0], str):  # Text beyond ASCII keeps its UTF-8 too, once Arrow has seen it.
        size += sum(len(text.encode()) + _ALIGNMENT for text in values if not text.isascii())
    return size + cells.nbytes + _ALIGNMENT * len(values) + _ENTRY_BYTES


def zarr_json(rows: int) -> dict[str, Any]:
    """The `zarr.json` of an array without elements, under which Zarr ignores our own file."""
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


def _schema(cell_type: Any) -> Any:
    return pa.schema([pa.field("value", cell_type, nullable=False)])
