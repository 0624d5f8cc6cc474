"""Builds a segment, which is a Zarr v3 group in an uncompressed zip, and reads rows of segments."""

import io
import json
import math
import re
import threading
import uuid
import zipfile
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import call
from typing import Any, NamedTuple, Protocol

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._checksums import crc32c
from trajstore._columns.codecs import Codec, TensorCodec
from trajstore._columns.kinds import kind_of
from trajstore._columns.malformed import MalformedError
from trajstore._columns.schema import Column, Schema, ancestors
from trajstore._format import compiled, image_arrays, sparse_arrays, table_arrays, tensor_arrays
from trajstore._format.decoding_slots import DecodingSlot
from trajstore._format.fetching import Cache, Fetcher, ShardCache
from trajstore._format.manifest import PRESENCE, EncodedArray, Member, Segment, column_key
from trajstore._format.plan import Addresses, end_to_end
from trajstore._format.shard import Shard
from trajstore._format.sparse_arrays import Descriptions, PlainArray, Read, SparseReader
from trajstore._storage import Storage
from trajstore._system import map_tasks
from trajstore.errors import CorruptionError, SchemaError

_ZARR_GROUP = {"zarr_format": 3, "node_type": "group"}
_UNSAFE_IN_ZARR_PATHS = re.compile(r"[%\\\x00-\x1f]|(?<![^/])(\.|z(?=arr\.json(?![^/])))")

Parts = Mapping[str, Sequence[Array]]
"""For each column, arrays in the stored form whose rows follow one another."""


class ArrayLayout(Protocol):
    """A module that writes and reads one type of array."""

    def write(
        self, column: Column, parts: Sequence[Array], firsts: Ints, codec: Codec | None, exact: bool
    ) -> EncodedArray:
        """Encode the rows of `parts`. Pieces of episodes begin at the rows `firsts`."""

    def gather(
        self, files: Fetcher, wanted: Addresses, outs: Sequence[Array], threads: int
    ) -> None:
        """Fill each of the K `outs`, `[N, ...]`: out k gets the `wanted` rows k, K + k and so on.

        Every byte that is used is checked, so this also serves to verify a segment.
        """

    def encoding_names(self, files: Fetcher, members: list[Member]) -> set[str]:
        """The names, for people, of the readers in which `members` are encoded."""


_LAYOUTS: dict[str, ArrayLayout] = {
    "tensor": tensor_arrays,
    "image": image_arrays,
    "table": table_arrays,
}


def layout_of(column: Column) -> ArrayLayout:
    return _LAYOUTS[kind_of(column).layout]


def build(
    schema: Schema,
    codecs: Mapping[str, Codec],
    steps: Parts,
    finals: Parts,
    lengths: Ints,
    *,
    exact: bool = False,
) -> tuple[Segment, bytes]:
    """A new segment and its bytes. Its pieces have the given `lengths`, and a row each in `finals`.

    A column that `codecs` lacks gets the default. So does one whose codec would change a value,
    unless the codec is meant to do that and `exact` is false.
    """
    buffer = io.BytesIO()
    columns: dict[str, dict[str, Any]] = defaultdict(dict)
    firsts = {"steps": lengths.cumsum() - lengths, "final": np.arange(len(lengths))}
    counts = {"steps": int(lengths.sum()), "final": len(lengths)}
    with _SegmentZip(buffer) as archive:
        for role, prefix, arrays in (("steps", "", steps), ("final", "_final/", finals)):
            for array in _plain_arrays(schema, arrays, firsts[role], role == "final"):
                path = prefix + _UNSAFE_IN_ZARR_PATHS.sub(
                    lambda match: f"%{ord(match[0]):02X}", array.key
                )
                entry = archive.add_array(path, _encode(array, codecs.get(array.key), exact))
                rows = sum(map(len, array.parts))
                columns[array.key][role] = entry if rows == counts[role] else entry | {"rows": rows}
        manifest = _json(_ZARR_GROUP | {"attributes": {"trajstore": {"columns": columns}}})
        manifest_offset = archive.add("zarr.json", manifest)
    data = buffer.getvalue()
    segment = Segment(
        name=uuid.uuid4().hex,
        size=len(data),
        crc32c=crc32c(data),
        rows=counts["steps"],
        pieces=len(lengths),
        raw_bytes=archive.raw_bytes,
        manifest_offset=manifest_offset,
        manifest_size=len(manifest),
        manifest_crc32c=crc32c(manifest),
        features=tuple(sorted(archive.features)),
    )
    return segment, data


def _plain_arrays(
    schema: Schema, columns: Parts, firsts: Ints, is_final: bool
) -> Iterator[PlainArray]:
    for key, parts in columns.items():
        array = PlainArray(key, schema[key], parts, firsts)
        yield from sparse_arrays.arrays_of(array, is_final) if schema[key].optional else [array]


def _encode(array: PlainArray, codec: Codec | None, exact: bool) -> EncodedArray:
    key, column, parts, firsts = array
    try:
        return layout_of(column).write(column, parts, firsts, codec, exact)
    except MalformedError as error:
        raise SchemaError(f"column {key!r} cannot be encoded: {error}") from error
    except Exception as error:
        # A user's codec may refuse the values with any error.
        if not isinstance(codec, TensorCodec) or isinstance(error, MemoryError | ImportError):
            raise
        raise SchemaError(f"the codec of column {key!r} failed: {error!r}") from error


class _SegmentZip(zipfile.ZipFile):
    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer, "w")
        self._buffer = buffer
        self._groups: set[str] = set()
        self.raw_bytes = 0
        """The size of the arrays so far, before compression."""
        self.features: set[str] = set()

    def add(self, path: str, data: bytes) -> int:
        """Add a member to the zip, and return the offset of `data` in the file."""
        self.writestr(zipfile.ZipInfo(path), data)
        return self._buffer.tell() - len(data)

    def add_array(self, path: str, array: EncodedArray) -> dict[str, Any]:
        """Add an array and the groups above it, and return its entry in the manifest."""
        for group in ancestors(path):
            if group not in self._groups:
                self._groups.add(group)
                self.add(f"{group}/zarr.json", _json(_ZARR_GROUP))
        self.raw_bytes += array.raw_bytes
        self.features.update(filter(None, [array.feature]))
        description = _json(array.zarr_json)
        description_offset = self.add(f"{path}/zarr.json", description)
        if array.key is None:
            return {}
        offset = self.add(f"{path}/{array.key}", array.data)
        entry = {"offset": offset, "size": len(array.data), **array.fields}
        if array.codec and array.codec.attachment_key and (attachment := array.codec.attachment):
            entry[array.codec.attachment_key] = {
                "offset": description_offset + description.index(attachment.text.encode()),
                "size": len(attachment.text),
                "sha256": attachment.sha256,
                **attachment.fields,
            }
        return entry


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


_MANIFEST_BYTES = 16 << 20
_SHARD_BYTES = 256 << 20  # Four bytes for each compressed chunk: enough for 60 million.
_RECENT_SEGMENTS = 64  # Searched by `recent_codecs`. Compaction leaves fewer small ones than this.

Segments = Mapping[int, Segment]
Outs = list[dict[str, Array]]


class _SharedArguments(NamedTuple):
    """The arguments of `SegmentReader.read` that all of its columns share."""

    segments: Segments
    addresses: list[tuple[Ints, Ints]]
    outs: Outs
    threads: int


class SegmentReader:
    """Reads rows of segments. Thread-safe.

    It caches manifests, shard indexes, and up to `table_bytes` of decoded table blocks.
    """

    def __init__(self, storage: Storage, trusts: Callable[[str], bool], table_bytes: int) -> None:
        self._storage = storage
        self._trusts = trusts
        self._manifests = Cache(_MANIFEST_BYTES)
        self._shards = ShardCache(_SHARD_BYTES)
        self._blocks = Cache(table_bytes)
        self._descriptions: dict[str, Descriptions] = defaultdict(dict)
        """By optional column, so that a batch need not go through each segment's manifest."""

    def read(
        self,
        columns: Schema,
        segments: Segments,
        addresses: list[tuple[Ints, Ints]],
        outs: Outs,
        threads: int,
    ) -> None:
        """Fill some `columns` of each of `outs`, from its own (segment, row) `addresses`.

        An address has rows `[B, T]`, and segment ids `[B, T]` or `[B, 1]`. Each output array is
        contiguous, with B * T rows. Chunks that outputs share, as a column and its next values do,
        are decoded once. An image column fills an object array with files or cells, and any other
        array with frames that are scaled to fit. An optional column gives zeros or blanks where it
        is absent, and its key after `PRESENCE` gives where that is not.
        """
        if not addresses[0][1].size:
            return
        chunked: dict[str, Column] = {}
        others: dict[str, Column] = {}
        optional: dict[str, Column] = {}
        for name, column in columns.items():
            if column.optional or name.startswith(PRESENCE):
                optional[name] = column
            elif column._row_bytes:
                is_chunked = compiled.IN_USE and kind_of(column).is_chunked
                (chunked if is_chunked else others)[name] = column
        readers = [
            (self._read_compiled, chunked),
            (self._read_in_python, others),
            (self._read_optional, optional),
        ]
        shared = _SharedArguments(segments, addresses, outs, threads)
        reads = [partial(read, some, shared) for read, some in readers if some]
        map_tasks(call, reads, at_once=self._storage.is_remote)

    def fetcher(self, name: str, column: Column, segments: Segments) -> Fetcher:
        """A fetcher for the column whose key is `name`. It shares this reader's caches."""
        caches = self._manifests, self._shards, self._blocks
        return Fetcher(name, column, segments, self._storage, self._trusts, *caches)

    def sparse_reader(
        self, key: str, column: Column, segments: Segments, read: Read, segment: Ints, row: Ints
    ) -> SparseReader:
        """Looks up the index of an optional column at addresses `[N]`. `read` reads its arrays."""
        files = self.fetcher(key, column, segments)
        return SparseReader(files, self._descriptions[key], read, segment, row)

    def recent_codecs(self, name: str, column: Column, segments: Segments) -> Iterator[TensorCodec]:
        """The codecs of a column in the last `segments`, newest first, for `Codec.resume`."""
        files = self.fetcher(name, column, segments)
        for segment_id in islice(reversed(list(segments)), _RECENT_SEGMENTS):
            with suppress(CorruptionError):  # Damage, or a compaction, must not stop an append.
                [member] = files.members([2 * segment_id])
                yield files.codec_of(member)

    def keep_only(self, segment_ids: Container[int]) -> None:
        """Forget all that is cached of other segments."""
        for cache in (self._manifests, self._shards, self._blocks):
            cache.keep_only(segment_ids)
        for key, known in self._descriptions.copy().items():
            kept = {array: x for array, x in known.copy().items() if array // 2 in segment_ids}
            self._descriptions[key] = kept

    def _read_optional(self, columns: Schema, shared: _SharedArguments) -> None:
        """Each column's index is read once, for its values and its presence and for all `outs`."""
        segments, addresses, outs, threads = shared
        segment, row = end_to_end(addresses)

        def read_plain(plain: Schema, segment: Ints, row: Ints, out: dict[str, Array]) -> None:
            self.read(plain, segments, [(segment[None], row[None])], [out], threads)

        def read(key: str) -> None:
            column = columns.get(key) or columns[PRESENCE + key]
            reader = self.sparse_reader(key, column, segments, read_plain, segment, row)
            if PRESENCE + key in columns:
                for out, present in zip(outs, np.split(reader.present, len(outs)), strict=True):
                    out[PRESENCE + key].reshape(-1)[:] = present
            if key in columns:
                reader.fill([out[key] for out in outs])

        keys = list(dict.fromkeys(map(column_key, columns)))
        map_tasks(read, keys, at_once=self._storage.is_remote)

    def _read_in_python(self, columns: Schema, shared: _SharedArguments) -> None:
        segments, addresses, outs, threads = shared
        wanted, rows = Addresses.interleaved(addresses), math.prod(addresses[0][1].shape)

        def read(name: str) -> None:
            column = columns[name]
            first = outs[0][name]
            row_shape = (
                () if first.dtype == object else first.shape[first.ndim - len(column.shape) :]
            )
            flat = [out[name].reshape(rows, *row_shape) for out in outs]
            files = self.fetcher(name, column, segments)
            with DecodingSlot(self._storage) as files.slot:
                layout_of(column).gather(files, wanted, flat, threads)

        map_tasks(read, list(columns), at_once=self._storage.is_remote)

    def _read_compiled(self, columns: Schema, shared: _SharedArguments) -> None:
        """Columns that the compiled gather cannot decode are read in Python, which names damage."""
        segments, addresses, outs, threads = shared
        names, at_once = list(columns), self._storage.is_remote
        slot = DecodingSlot(self._storage)

        def fetch(spans: Sequence[tuple[int, int, int, int]]) -> list[bytes]:
            ranges = [
                (segments[array // 2].part_with(names[column]).file, offset, size)
                for column, array, offset, size in spans
            ]
            try:
                return slot.read_ranges(ranges)
            except FileNotFoundError:
                return [b""] * len(ranges)  # The Python gather then says which file is missing.

        def gather(shards: list[dict[int, Shard]]) -> list[str] | None:
            fetcher = None if self._storage.folder else fetch
            is_main = threading.get_ident() == threading.main_thread().ident
            with slot:
                return compiled._native.gather(
                    addresses, outs, names, shards, fetcher, threads, is_main
                )

        def load(name: str) -> dict[int, Shard]:
            shards = self.fetcher(name, columns[name], segments).shards(arrays)
            return dict(zip(arrays, shards, strict=True))

        left = gather([self._shards.by_column[name] for name in names])
        if left is None:  # Some shards are not in the cache.
            arrays = Addresses.interleaved(addresses).arrays[0]
            left = gather(map_tasks(load, names, at_once=at_once))
        if left:
            unread = {name: columns[name] for name in left}
            self._read_in_python(unread, shared)
