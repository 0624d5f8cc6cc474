"""Builds a segment, which is a Zarr v3 group in an uncompressed zip, and reads rows of segments."""

import io
import json
import math
import re
import threading
import uuid
import zipfile
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from operator import call
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from trajstore._arrays import Array, Ints
from trajstore._columns.codecs import Chain
from trajstore._columns.dictionary import Trainer
from trajstore._columns.kinds import Written, kind_of
from trajstore._columns.schema import Column, Schema, ancestors
from trajstore._format import compiled
from trajstore._format.fetching import Cache, Fetcher, Shards
from trajstore._format.manifest import Segment
from trajstore._format.plan import Addresses
from trajstore._format.shard import Shard
from trajstore._storage import Storage
from trajstore._system import map_tasks
from trajstore.errors import SchemaError

_GROUP = {"zarr_format": 3, "node_type": "group"}
_BREAKS_ZARR = re.compile(r"[%\\\x00-\x1f]|(?<![^/])(\.|z(?=arr\.json(?![^/])))")

Parts = Mapping[str, Sequence[Array]]
"""For each column, arrays in the stored form whose rows follow one another."""


def build(
    schema: Schema,
    chains: Mapping[str, Chain | Trainer],
    steps: Parts,
    finals: Parts,
    lengths: Ints,
    *,
    exact: bool = False,
) -> tuple[Segment, bytes]:
    """A new segment and its bytes. Its pieces have those `lengths`, and a row each in `finals`.

    A chain that changes a value gives way to the default, unless it is meant to and not `exact`.
    """
    buffer = io.BytesIO()
    columns: dict[str, dict[str, Any]] = {name: {} for name in schema}
    firsts = {"steps": lengths.cumsum() - lengths, "final": np.arange(len(lengths))}
    with _SegmentZip(buffer) as archive:
        for role, prefix, arrays in (("steps", "", steps), ("final", "_final/", finals)):
            for name, parts in arrays.items():
                path = prefix + _BREAKS_ZARR.sub(lambda match: f"%{ord(match[0]):02X}", name)
                try:
                    kind = kind_of(schema[name])
                    written = kind.write(parts, firsts[role], chains.get(name), exact)
                except Exception as error:
                    if name not in chains or isinstance(error, MemoryError | ImportError):
                        raise
                    raise SchemaError(f"the codec of column {name!r} failed: {error!r}") from error
                columns[name][role] = archive.add_array(path, written)
        manifest = _json(_GROUP | {"attributes": {"trajstore": {"columns": columns}}})
        manifest_offset = archive.add("zarr.json", manifest)
    data = buffer.getvalue()
    segment = Segment(
        name=uuid.uuid4().hex,
        size=len(data),
        crc32c=crc32c(data),
        rows=sum(map(len, next(iter(steps.values())))),
        pieces=len(lengths),
        raw_bytes=archive.raw_bytes,
        manifest_offset=manifest_offset,
        manifest_size=len(manifest),
        manifest_crc32c=crc32c(manifest),
        features=tuple(sorted(archive.features)),
    )
    return segment, data


class _SegmentZip(zipfile.ZipFile):
    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer, "w")
        self._buffer = buffer
        self._groups: set[str] = set()
        self.raw_bytes = 0
        """The size of the stored forms so far."""
        self.features: set[str] = set()

    def add(self, path: str, data: bytes) -> int:
        """Returns the offset of `data` in the file."""
        self.writestr(zipfile.ZipInfo(path), data)
        return self._buffer.tell() - len(data)

    def add_array(self, path: str, written: Written) -> dict[str, Any]:
        """Returns the array's entry in the manifest."""
        for group in ancestors(path):
            if group not in self._groups:
                self._groups.add(group)
                self.add(f"{group}/zarr.json", _json(_GROUP))
        self.raw_bytes += written.raw_bytes
        self.features.update(filter(None, [written.feature]))
        description = _json(written.zarr_json)
        description_offset = self.add(f"{path}/zarr.json", description)
        if written.key is None:
            return {}
        offset = self.add(f"{path}/{written.key}", written.data)
        entry = {"offset": offset, "size": len(written.data), **written.layout}
        if written.trained:
            dictionary, gain = written.trained
            entry["dictionary"] = {
                "offset": description_offset + description.index(dictionary.text.encode()),
                "size": len(dictionary.text),
                "sha256": dictionary.digest,
                "gain": round(gain, 3),
            }
        return entry


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


_MANIFEST_BYTES = 16 << 20
_SHARD_BYTES = 256 << 20  # Four bytes for each compressed chunk: enough for 60 million.

Segments = Mapping[int, Segment]
Outs = list[dict[str, Array]]


class SegmentReader:
    """Thread-safe. Caches manifests and shard indexes, and `table_bytes` of table blocks."""

    def __init__(self, storage: Storage, trusts: Callable[[str], bool], table_bytes: int) -> None:
        self._storage = storage
        self._trusts = trusts
        self._manifests = Cache(_MANIFEST_BYTES)
        self._shards = Shards(_SHARD_BYTES)
        self._blocks = Cache(table_bytes)

    def read(
        self,
        columns: Schema,
        segments: Segments,
        addresses: list[tuple[Ints, Ints]],
        outs: Outs,
        threads: int,
    ) -> None:
        """Fill some `columns` of each of `outs`, from its own (segment, row) `addresses`.

        The rows are `[B, T]`, and the segments that or `[B, 1]`. An out is contiguous, with B * T
        rows. Chunks that outs share, as a column and its next values do, are decoded once. An image
        column gives files or cells to outs of objects, and to any other its frames, at their size.
        """
        if not addresses[0][1].size:
            return
        chunked: dict[str, Column] = {}
        others: dict[str, Column] = {}
        for name, column in columns.items():
            if column._row_bytes:
                is_chunked = compiled.IN_USE and kind_of(column).is_chunked
                (chunked if is_chunked else others)[name] = column
        ways = [(self._read_compiled, chunked), (self._read_by_kind, others)]
        reads = [
            partial(way, some, segments, addresses, outs, threads) for way, some in ways if some
        ]
        map_tasks(call, reads, at_once=self._storage.is_remote)

    def fetcher(self, name: str, column: Column, segments: Segments) -> Fetcher:
        caches = self._manifests, self._shards, self._blocks
        return Fetcher(name, column, segments, self._storage, self._trusts, *caches)

    def keep_only(self, segment_ids: Container[int]) -> None:
        """Forget all that is cached of other segments."""
        for cache in (self._manifests, self._shards, self._blocks):
            cache.keep_only(segment_ids)

    def _read_by_kind(
        self,
        columns: Schema,
        segments: Segments,
        addresses: list[tuple[Ints, Ints]],
        outs: Outs,
        threads: int,
    ) -> None:
        wanted, rows = Addresses.interleaved(addresses), math.prod(addresses[0][1].shape)

        def read(name: str) -> None:
            column = columns[name]
            first = outs[0][name]
            row_shape = (
                () if first.dtype == object else first.shape[first.ndim - len(column.shape) :]
            )
            flat = [out[name].reshape(rows, *row_shape) for out in outs]
            kind_of(column).read(self.fetcher(name, column, segments), wanted, flat, threads)

        map_tasks(read, list(columns), at_once=self._storage.is_remote)

    def _read_compiled(
        self,
        columns: Schema,
        segments: Segments,
        addresses: list[tuple[Ints, Ints]],
        outs: Outs,
        threads: int,
    ) -> None:
        """Python reads what this leaves: other codecs, and damage, which it then names."""
        names, at_once = list(columns), self._storage.is_remote

        def fetch(spans: Sequence[tuple[int, int, int, int]]) -> list[bytes]:
            ranges = [
                (segments[array // 2].part_with(names[column]).file, offset, size)
                for column, array, offset, size in spans
            ]
            try:
                return self._storage.read_ranges(ranges)
            except FileNotFoundError:
                return [b""] * len(ranges)

        def gather(shards: list[dict[int, Shard]]) -> list[str] | None:
            fetcher = None if self._storage.folder else fetch
            is_main = threading.get_ident() == threading.main_thread().ident
            return compiled._native.gather(
                addresses, outs, names, shards, fetcher, threads, is_main
            )

        def load(name: str) -> dict[int, Shard]:
            shards = self.fetcher(name, columns[name], segments).shards(arrays)
            return dict(zip(arrays, shards, strict=True))

        left = gather([self._shards.by_column[name] for name in names])
        if left is None:
            arrays = Addresses.interleaved(addresses).arrays[0]
            left = gather(map_tasks(load, names, at_once=at_once))
        if left:
            unread = {name: columns[name] for name in left}
            self._read_by_kind(unread, segments, addresses, outs, threads)
