"""A tensor or image column as one Zarr v3 shard: checksummed chunks in order, then their index."""

import math
import os
import struct
from dataclasses import dataclass
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._checksums import crc32c
from trajstore._columns.codecs import ZARR_BYTES, Buffer, Config, TensorCodec
from trajstore._columns.kinds import kind_of
from trajstore._columns.malformed import MalformedError
from trajstore._columns.schema import MAX_ROW_BYTES, Column
from trajstore._format import compiled, video_index
from trajstore._format.manifest import Member
from trajstore._format.video_index import VideoIndex

_SHARD_BYTES = 1000  # The memory that a `Shard` takes besides its bounds.
_FILE_HEADER = struct.Struct("<II")  # The number of values, and the size of the only one.
RESIDUE = 0x48674BC7  # The CRC32C of any bytes that are followed by their own CRC32C.
_ZARR_CHECKSUM: Config = {"name": "crc32c"}

_native_states: WeakKeyDictionary[TensorCodec, object | None] = WeakKeyDictionary()


def encode_files(files: Array) -> bytes:
    """The shard of an image column: each file is a chunk of Zarr's `vlen-bytes` codec."""
    return assemble([_FILE_HEADER.pack(1, len(file)) + file for file in files])


def file_in(chunk: Buffer) -> Buffer:
    """The JPEG or PNG file in a chunk of an image column. Raises unless it is intact."""
    return strip_checksum(chunk)[_FILE_HEADER.size :]


def assemble(chunks: list[bytes]) -> bytes:
    """A shard of encoded chunks: each with its checksum, and then their index."""
    sizes = np.array([len(chunk) + 4 for chunk in chunks], dtype="<u8")
    index = np.stack([sizes.cumsum() - sizes, sizes], axis=1).tobytes()
    pairs = ((data, crc32c(data).to_bytes(4, "little")) for data in (*chunks, index))
    return b"".join(chain.from_iterable(pairs))


def strip_checksum(chunk: Buffer) -> Buffer:
    """`chunk` without the checksum that ends it. Raises unless it is intact."""
    if crc32c(chunk) != RESIDUE:
        raise MalformedError("a checksum does not match")
    return chunk[:-4]


@dataclass(frozen=True, slots=True, eq=False)
class Shard:
    """Where the chunks of one array lie."""

    file: str
    codec: TensorCodec
    chunk_rows: int
    bounds: memoryview | range
    """Chunk i is bytes `bounds[i]` to `bounds[i + 1]` of the file. Indexing gives plain ints."""
    native: object | None
    """This shard as the compiled gather takes it, or None if that cannot decode it."""
    video: VideoIndex | None = None
    """For a video array, the chunks that each row needs."""

    @property
    def memory(self) -> int:
        bounds = 0 if isinstance(self.bounds, range) else self.bounds.nbytes
        return _SHARD_BYTES + bounds + (self.video.rows.nbytes if self.video else 0)

    def chunk_range(self, first: int, end: int) -> tuple[str, int, int]:
        """The file, offset and size of the chunks from `first` up to `end`."""
        start = self.bounds[first]
        return self.file, start, self.bounds[end] - start


def index_range(member: Member, column: Column) -> tuple[str, int, int] | None:
    """The file, offset and size of a shard's index. None for raw chunks, which need no index."""
    if member.video and kind_of(column).has_files:
        size = member.video.table_size
        return member.file, member.offset + member.size - size, size
    chunk_bytes = member.chunk_rows * column._row_bytes
    if not 0 < chunk_bytes <= MAX_ROW_BYTES or (
        member.chunk_rows > 1 and kind_of(column).has_files
    ):
        raise MalformedError(f"it declares chunks of {member.chunk_rows} rows")
    chunks = math.ceil(member.rows / member.chunk_rows)
    size = 16 * chunks + 4
    if size > member.size:
        raise MalformedError("a shard is smaller than its index")
    is_raw = kind_of(column).is_chunked and not member.codecs
    if is_raw and member.size == chunks * (chunk_bytes + 4) + size:
        return None
    return member.file, member.offset + member.size - size, size


def parse(
    member: Member,
    column: Column,
    index: bytes | None,
    codec: TensorCodec,
    folder: str | None,
) -> Shard:
    """Parse the bytes at `index_range`. `folder` is the store's, if that is on a local disk."""
    if member.video and kind_of(column).has_files and index:
        offsets, rows = video_index.parse(
            member.video, member.rows, member.size, strip_checksum(index)
        )
        return Shard(member.file, codec, 1, (offsets + member.offset).data, None, rows)

    bounds: memoryview | range
    if index is None:
        stride = member.chunk_rows * column._row_bytes + 4
        chunks = math.ceil(member.rows / member.chunk_rows)
        bounds = range(member.offset, member.offset + chunks * stride + 1, stride)
        packed = b""
    else:
        offsets = _chunk_offsets(member, strip_checksum(index))
        dtype = np.dtype(np.uint32 if offsets[-1] < 1 << 32 else np.int64)
        packed = offsets.astype(dtype).tobytes()
        bounds = np.frombuffer(packed, dtype).data

    native = None
    if compiled.IN_USE and codec.native_id is not None:
        path = os.fsencode(f"{folder}/{member.file}")
        sizes = member.rows, member.chunk_rows, column._row_bytes
        native = compiled._native.shard(
            path, *sizes, member.offset, packed, codec.native_id, _native_state(codec)
        )
    return Shard(member.file, codec, member.chunk_rows, bounds, native)


def _native_state(codec: TensorCodec) -> object | None:
    """The codec's `native_data` as the compiled gather takes it. It is prepared only once."""
    if not codec.native_data:
        return None
    if codec not in _native_states:
        _native_states[codec] = compiled._native.dictionary(codec.native_data)
    return _native_states[codec]


def _chunk_offsets(member: Member, index: Buffer) -> Ints:
    """Where in the file each chunk begins, and the last one ends."""
    starts, sizes = np.frombuffer(index, "<i8").reshape(-1, 2).T
    offsets = np.concatenate([[0], sizes.cumsum()])
    in_order = (starts == offsets[:-1]).all() and 4 < sizes.min() <= sizes.max() <= member.size
    if not in_order or offsets[-1] + len(index) + 4 != member.size:
        raise MalformedError("a shard's chunks are not contiguous and in order")
    offsets += member.offset
    return offsets


def tensor_json(column: Column, rows: int, chunk_rows: int, codec: TensorCodec) -> dict[str, Any]:
    """The `zarr.json` of a tensor column."""
    dtype = column._array_dtype
    inner = [*codec.zarr_codecs(dtype.itemsize), _ZARR_CHECKSUM]
    return _zarr_json(rows, chunk_rows, column.shape, inner) | {
        "data_type": dtype.name,
        "fill_value": {"b": False, "c": [0, 0]}.get(dtype.kind, 0),
        "attributes": {} if column.dtype == dtype.name else {"dtype": column.dtype},
    }


def files_json(rows: int) -> dict[str, Any]:
    """The `zarr.json` of an image column."""
    inner: list[Config] = [{"name": "vlen-bytes", "configuration": {}}, _ZARR_CHECKSUM]
    elements = {"data_type": "variable_length_bytes", "fill_value": "", "attributes": {}}
    return _zarr_json(rows, 1, (), inner) | elements


def _zarr_json(
    rows: int, chunk_rows: int, shape: tuple[int, ...], inner: list[Config]
) -> dict[str, Any]:
    extents = [max(size, 1) for size in shape]
    sharding = {
        "chunk_shape": [chunk_rows, *extents],
        "codecs": inner,
        "index_codecs": [ZARR_BYTES, _ZARR_CHECKSUM],
        "index_location": "end",
    }
    shard_shape = [math.ceil(rows / chunk_rows) * chunk_rows, *extents]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [rows, *shape],
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard_shape}},
        "chunk_key_encoding": {"name": "default"},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
