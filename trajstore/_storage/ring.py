"""A cache of byte strings in one file of a bounded size, which threads and processes share.

The file has a header, an index and a ring. Values are written one after another round the ring, so
they may have any sizes, and each overwrites the oldest. A value's *position* is the number of bytes
that went into the ring before it, and the *head* is the position of the next.

The index is set-associative, like a CPU's cache: a key picks a set, and takes one of its entries.
An entry has a checksum over the key and the value. So readers take no lock, and nothing is synced:
whatever was torn, overwritten or damaged is a miss.

Were every miss written, epochs over more data than fits would overwrite each value before its next
use. So values have an *owner*, such as a camera of a store. An owner writes freely for one lap of
the ring, which replaces older data. After that only a few of its writes are let in.
"""

import hashlib
import io
import secrets
import struct
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

import numpy as np

from trajstore._arrays import Array
from trajstore._checksums import crc32c
from trajstore._storage import disk

# `_format/native/ring.c` reads the index too.
_KEY_BYTES = 16
_WAYS = 16  # The entries in a set.
_ENTRY = struct.Struct("<16sqII")  # A key, and its value's position, size and checksum.
_OWNER = struct.Struct("<16sqq")  # An owner's entry: the head at its last write, and its lap's end.
_SET_BYTES = _WAYS * _ENTRY.size
_HEADER = struct.Struct("<8sqq")  # `_MAGIC`, the file's limit and the head. A checksum follows.
_MAGIC = b"trajring"
_INDEX_AT = 512
_BYTES_PER_ENTRY = 4096  # Of smaller values, the index holds fewer than the ring could.
_WRITES_PER_LATE_WRITE = 32  # After its lap, one in this many of an owner's writes is let in.

MIN_BYTES = _WAYS * _BYTES_PER_ENTRY

File = io.FileIO | io.BytesIO


def make_keys(names: Sequence[str], which: Any, numbers: Any) -> Array:
    """Keys `[N, 2]` for parts of named things. Key i is for `numbers[i]` of `names[which[i]]`."""
    texts = (name.encode(errors="surrogatepass") for name in names)
    digests = b"".join(hashlib.blake2b(text, digest_size=_KEY_BYTES).digest() for text in texts)
    keys: Array = np.frombuffer(digests, "<u8").reshape(-1, 2).take(which, axis=0)
    # Parts take the sets in turn, which fills them more evenly than chance would.
    keys[:, 1] += np.asarray(numbers, np.uint64)
    return keys


class RingLayout(NamedTuple):
    """Where the parts of a file lie."""

    sets: int
    ring_at: int
    capacity: int

    @classmethod
    def of(cls, limit: int) -> Self:
        sets = limit // (_WAYS * _BYTES_PER_ENTRY)
        ring_at = _INDEX_AT + sets * _SET_BYTES
        return cls(sets, ring_at, limit - ring_at)

    def sets_at(self, keys: Array) -> Array:
        """Where the set of each key begins."""
        offsets: Array = _INDEX_AT + (keys[:, 1] % self.sets).astype(np.int64) * _SET_BYTES
        return offsets


class Ring:
    """One thread's use of an open cache file. `limit` applies if the file has none of its own."""

    limit: int
    head: int
    layout: RingLayout

    def __init__(self, file: File, limit: int) -> None:
        self.file, self._new_limit = file, limit
        self._read_header()

    def read(self, keys: Array) -> list[bytes | None]:
        """The value of each key, or None."""
        values: list[bytes | None] = []
        for key, set_at in self._with_sets(keys):
            _, entry = self._find(key, set_at)
            _, position, size, checksum = _ENTRY.unpack(entry)
            value = None
            if entry.startswith(key) and self._holds(position) and size <= self.layout.capacity:
                value = self._read_at(self._offset_of(position), size)
            is_intact = value is not None and crc32c(value, crc32c(key)) == checksum
            values.append(value if is_intact else None)
        return values

    def write(self, keys: Array, values: Sequence[Any], owner: object = None) -> int:
        """Store as many of `values` as the `owner` may, or else all. Returns how many."""
        with self._locked():
            self._read_header()
            if not self._has_header:
                self._clear()
            positions = self._reserve_for(owner, [len(value) for value in values])
        if not positions:
            return 0
        entries = []
        places = list(self._with_sets(keys[: len(positions)]))
        for (key, _), value, position in zip(places, values, positions, strict=False):
            if self._write_at(self._offset_of(position), value) < len(value):
                break  # The disk is full.
            entries.append(_ENTRY.pack(key, position, len(value), crc32c(value, crc32c(key))))
        with self._locked():
            self._read_header()
            for (key, set_at), entry in zip(places, entries, strict=False):
                self._write_at(self._find(key, set_at)[0], entry)
        return len(entries)

    def apply_limit(self) -> None:
        """Empty the file, unless it has the limit that was asked for."""
        with self._locked():
            self._read_header()
            if not self._has_header or self.limit != self._new_limit:
                self._clear()

    def _clear(self) -> None:
        self.file.truncate(0)
        self._read_header()
        self._write_header()

    def _reserve_for(self, owner: object, sizes: list[int]) -> list[int]:
        """Positions for as many values as `owner` may write now."""
        if owner is None:
            return self._reserve(sizes, self.head + self.layout.capacity)
        [(key, set_at)] = self._with_sets(make_keys([f"owner {owner!r}"], [0], [0]))
        entry_at, entry = self._find(key, set_at)
        found, last_head, lap_end = _OWNER.unpack(entry)
        head, capacity = self.head, self.layout.capacity
        # An owner that comes back after others have taken half the ring is as good as new.
        is_known = found == key and 0 <= head - last_head <= capacity // 2
        if not is_known or lap_end > head + capacity:
            lap_end = head + capacity
        is_let_in = head >= lap_end and secrets.randbelow(_WRITES_PER_LATE_WRITE) == 0
        # A late write takes at most an eighth of the ring, so one large batch cannot empty it.
        positions = self._reserve(sizes, head + capacity // 8 if is_let_in else lap_end)
        self._write_at(entry_at, _OWNER.pack(key, self.head, lap_end))
        return positions

    def _reserve(self, sizes: list[int], end: int) -> list[int]:
        """Positions for the first values of some `sizes`, as far as they fit before `end`."""
        positions, capacity = [], self.layout.capacity
        for size in sizes:
            if size > capacity:
                break
            if (room := -self.head % capacity) < size:  # No value wraps round the ring's end.
                self.head = min(self.head + room, max(self.head, end))
            if self.head >= end:
                break
            positions.append(self.head)
            self.head += size
        self._write_header()
        return positions

    def _find(self, key: bytes, set_at: int) -> tuple[int, bytes]:
        """The offset and bytes of a key's entry, or else of the entry that it should replace."""
        entries = self._read_at(set_at, _SET_BYTES).ljust(_SET_BYTES, b"\0")
        at = entries.find(key)
        if at % _ENTRY.size:  # Also if it is -1.
            positions = [
                position if any(other) and position <= self.head else -1
                for other, position, _, _ in _ENTRY.iter_unpack(entries)
            ]
            at = positions.index(min(positions)) * _ENTRY.size
        return set_at + at, entries[at : at + _ENTRY.size]

    def _with_sets(self, keys: Array) -> Iterator[tuple[bytes, int]]:
        return zip(map(np.ndarray.tobytes, keys), self.layout.sets_at(keys).tolist(), strict=True)

    def _holds(self, position: int) -> bool:
        return max(0, self.head - self.layout.capacity) <= position < self.head

    def _offset_of(self, position: int) -> int:
        return self.layout.ring_at + position % self.layout.capacity

    def _read_header(self) -> None:
        data = self._read_at(0, _HEADER.size + 4)
        fields, checksum = data[: _HEADER.size], int.from_bytes(data[_HEADER.size :], "little")
        self._has_header = data.startswith(_MAGIC) and crc32c(fields) == checksum
        self.limit, self.head = self._new_limit, 0
        if self._has_header:
            _, self.limit, self.head = _HEADER.unpack(fields)
        self.layout = RingLayout.of(self.limit)

    def _write_header(self) -> None:
        fields = _HEADER.pack(_MAGIC, self.limit, self.head)
        self._write_at(0, fields + crc32c(fields).to_bytes(4, "little"))

    def _read_at(self, offset: int, size: int) -> bytes:
        self.file.seek(offset)
        return self.file.read(size)

    def _write_at(self, offset: int, data: Any) -> int:
        self.file.seek(offset)
        return self.file.write(data)

    def _locked(self) -> AbstractContextManager[object]:
        return (
            nullcontext() if isinstance(self.file, io.BytesIO) else disk.locked(self.file.fileno())
        )
