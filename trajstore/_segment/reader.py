"""Reads rows of one column from any number of segments.

Each kind of read asks the storage once for all the ranges that it needs.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from trajstore._arrays import Array, Ints, run_starts
from trajstore._concurrency import in_parallel
from trajstore._errors import CorruptionError, Error, storage_errors
from trajstore._segment import codecs, images, shard, table
from trajstore._segment.lru import LRU
from trajstore._segment.plan import Addresses, plan
from trajstore._segment.schema import Column
from trajstore._segment.segment import Segment
from trajstore._segment.shard import Shard, Span
from trajstore._storage import Storage

_METADATA_BYTES = 32 << 20

Segments = Mapping[int, Segment]


class MissingSegmentError(CorruptionError):
    """Damage, unless the log has retired the segment since the reader last looked."""


class SegmentReader:
    """Thread-safe. Caches manifests and shard indexes, and `table_bytes` of table blocks."""

    def __init__(self, storage: Storage, trusts: Callable[[str], bool], table_bytes: int) -> None:
        self._storage = storage
        self._trusts = trusts
        self._metadata = LRU(_METADATA_BYTES)
        self._blocks = LRU(table_bytes)

    def read(
        self,
        name: str,
        column: Column,
        segments: Segments,
        wanted: Addresses,
        outs: Sequence[Array],
        threads: int,
    ) -> None:
        """Fill each of the K contiguous `outs`, `[N, ...]`, from the N * K rows that are `wanted`.

        `outs[k]` gets rows k, K + k, 2K + k and so on. With a column and its next values
        interleaved like that, the chunks that they share are decoded once. An image column gives
        its files to `outs` of objects, and its frames to any other.
        """
        if not len(wanted.row) or not column._row_bytes:
            return
        if column.kind == "tensor":
            self._read_tensor(name, column, segments, wanted, outs, threads)
        elif column.kind == "image":
            self._read_images(name, column, segments, wanted, outs, threads)
        else:
            cells = self._read_table(name, column, segments, wanted.array, wanted.row)
            for k, out in enumerate(outs):
                out[:] = cells[k :: len(outs)]

    def _read_tensor(
        self,
        name: str,
        column: Column,
        segments: Segments,
        wanted: Addresses,
        outs: Sequence[Array],
        threads: int,
    ) -> None:
        shards = list(self._shards(name, column, segments, wanted.arrays[0]).values())
        chunk_rows = np.array([one.chunk_rows for one in shards])
        work = plan(wanted, chunk_rows, max(1, shard.TASK_BYTES // column._row_bytes))
        spans = [(one := shards[i], one.bounds[a : b + 1].tolist()) for i, a, b in work.spans]
        data = self._fetch(name, [(one.file, x[0], x[-1] - x[0]) for one, x in spans])

        def run(task: int) -> None:
            (start, low), (stop, high) = work.tasks[task : task + 2]
            decoded = self._decode(name, column, spans[low:high], data[low:high])
            for k, out in enumerate(outs):
                skip = start + (k - start) % len(outs)
                places, at = work.place[skip : stop : len(outs)], skip // len(outs)
                decoded.take(places, 0, out[at : at + len(places)], "clip")  # "raise" would buffer.

        in_parallel(run, range(len(work.tasks) - 1), threads)

    def _read_images(
        self,
        name: str,
        column: Column,
        segments: Segments,
        wanted: Addresses,
        outs: Sequence[Array],
        threads: int,
    ) -> None:
        shards = self._shards(name, column, segments, wanted.arrays[0])
        places: dict[tuple[int, int], list[int]] = defaultdict(list)
        for position, address in enumerate(
            zip(wanted.array.tolist(), wanted.row.tolist(), strict=True)
        ):
            places[address].append(position)
        ranges = []
        for key, number in places:
            bounds = shards[key].bounds
            ranges.append((shards[key].file, bounds[number], bounds[number + 1] - bounds[number]))
        frames = list(zip(ranges, self._fetch(name, ranges), places.values(), strict=True))
        decode = None if outs[0].dtype == object else images.decoder(column)
        count = max(1, images.TASK_BYTES // column._row_bytes) if decode else len(frames)

        def run(start: int) -> None:
            for (file, _, _), chunk, positions in frames[start : start + count]:
                (at, k), *repeats = (divmod(position, len(outs)) for position in positions)
                with self._blaming(name, file):
                    data = shard.file_in(memoryview(chunk))
                    if decode:
                        decode(data, outs[k][at])
                    else:
                        outs[k][at] = bytes(data)
                for other, j in repeats:
                    outs[j][other] = outs[k][at]

        in_parallel(run, range(0, len(frames), count), threads)

    def _decode(self, name: str, column: Column, spans: list[Span], data: list[bytes]) -> Array:
        """The rows of some spans, one after another."""
        try:
            return shard.decode(column, spans, data)
        except Exception:
            for span, stored in zip(spans, data, strict=True):
                with self._blaming(name, span[0].file):  # One at a time, to find the file.
                    shard.decode(column, [span], [stored])
            raise

    def _shards(
        self, name: str, column: Column, segments: Segments, arrays: list[int]
    ) -> dict[int, Shard]:
        shards = {array: self._metadata.get((array, name)) for array in arrays}
        if missing := [array for array, known in shards.items() if known is None]:
            members = self.members(name, segments, missing)
            ranges = []
            for file, rows, member in members:
                with self._blaming(name, file):
                    codecs.check_allowed(name, member["codecs"], self._trusts)
                    ranges.append((file, *shard.index_range(member, rows, column)))
            indexes = self._fetch(name, ranges)
            for array, (file, _, member), index in zip(missing, members, indexes, strict=True):
                with self._blaming(name, file):
                    shards[array] = shard.parse(file, member, shard.checked(index))
                self._metadata.put((array, name), shards[array], len(index) // 2 + 1000)
        return shards

    def _read_table(
        self, name: str, column: Column, segments: Segments, array: Ints, row: Ints
    ) -> Array:
        order = np.lexsort((row, array))
        array, row = array[order], row[order]
        runs = run_starts(array)
        members = self.members(name, segments, array[runs].tolist())
        cells = np.empty(len(row), dtype=object)
        ranges, waiting = [], []
        bounds = [*runs.tolist(), len(row)]
        for start, stop, (file, rows, member) in zip(bounds, bounds[1:], members, strict=False):
            with self._blaming(name, file):
                firsts = table.first_rows(member, rows)
            edges = (row[start:stop].searchsorted(firsts) + start).tolist()
            for number, (first, offset, size, checksum) in enumerate(member["blocks"]):
                if (wanted := slice(edges[number], edges[number + 1])).start == wanted.stop:
                    continue
                key = file, member["offset"] + offset
                if (block := self._blocks.get(key)) is not None:
                    cells[order[wanted]] = block[row[wanted] - first]
                else:
                    ranges.append((*key, size))
                    waiting.append((key, checksum, first, firsts[number + 1], wanted))
        fetched = zip(self._fetch(name, ranges), waiting, strict=True)
        for data, (key, checksum, first, end, wanted) in fetched:
            with self._blaming(name, key[0]):
                block = table.decode_block(column, data, checksum, end - first)
            # As a Python object, a value takes some 50 bytes more.
            self._blocks.put(key, block, int(table.cell_sizes(block).sum()) + 50 * len(block))
            cells[order[wanted]] = block[row[wanted] - first]
        return cells

    def members(
        self, name: str, segments: Segments, arrays: list[int]
    ) -> list[tuple[str, int, dict[str, Any]]]:
        """The file, rows and manifest entry of each array: 2 * segment id, plus 1 for finals."""
        manifests = {array // 2: self._metadata.get(array // 2) for array in arrays}
        unread = [segments[key] for key, known in manifests.items() if known is None]
        ranges = [(one.file, one.manifest_offset, one.manifest_size) for one in unread]
        for segment, data in zip(unread, self._fetch(name, ranges), strict=True):
            with self._blaming(name, segment.file):
                if crc32c(data) != segment.manifest_crc32c:
                    raise ValueError("the checksum of its manifest does not match")
                manifests[segment.id] = json.loads(data)["attributes"]["trajstore"]["columns"]
            self._metadata.put(segment.id, manifests[segment.id], 8 * len(data))
        members = []
        for array in arrays:
            segment, is_final = segments[array // 2], array % 2
            with self._blaming(name, segment.file):
                member = manifests[segment.id][name]["final" if is_final else "steps"]
                offset, size = member["offset"], member["size"]
                if {type(offset), type(size)} != {int} or not 0 <= offset <= segment.size - size:
                    raise ValueError("its manifest points outside it")
            members.append((segment.file, segment.pieces if is_final else segment.rows, member))
        return members

    def _fetch(self, name: str, ranges: list[tuple[str, int, int]]) -> list[bytes]:
        if not ranges:
            return []
        with storage_errors(f"read column {name!r} of {self._storage.url}"):
            try:
                fetched = self._storage.read_ranges(ranges)
            except FileNotFoundError as error:
                raise MissingSegmentError(
                    f"cannot read column {name!r}: {error.filename} is missing"
                ) from None
        if sum(map(len, fetched)) != sum(map(itemgetter(2), ranges)):
            file = next(x[0] for x, data in zip(ranges, fetched, strict=True) if len(data) != x[2])
            raise self._damaged(name, file, "it is cut short")
        return fetched

    @contextmanager
    def _blaming(self, name: str, file: str) -> Iterator[None]:
        """Whatever goes wrong while bytes are interpreted, the file that held them is at fault."""
        try:
            yield
        except Error:
            raise
        except Exception as error:
            raise self._damaged(name, file, error) from error

    def _damaged(self, name: str, file: str, cause: object) -> CorruptionError:
        return CorruptionError(
            f"cannot read column {name!r}: {self._storage.url}/{file} is damaged ({cause})"
        )
