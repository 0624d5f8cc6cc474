"""The memory of the decoded cache, which the worker processes of one parent can share.

Every cached column is one array with the same layout: segment after segment, each with its final
values reversed in front of its rows, so that `base + row` finds both kinds of address.

To share it, the parent makes a `MemoryFile` that has a counter for each column of each segment, and
then the columns. A worker decodes a segment's rows under a lock on their counter, so that each is
decoded once.
"""

import struct
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns.schema import Column
from trajstore._format import compiled
from trajstore._format.manifest import Segment
from trajstore._format.state import State
from trajstore._read.memory_file import FileAddress, MemoryFile, whole_pages

_COUNTER = struct.Struct("I")


def take_rows(
    rows: Ints, copies: list[tuple[Array, Array]], threads: int, places: Ints | None = None
) -> None:
    """For each (values, out), copy `rows`, `[n, T]`, into all slices of `out` or into `places`."""
    if not compiled.IN_USE:
        for values, out in copies:
            if places is None:
                values.take(rows, 0, out, "clip")  # The default mode would copy `out`.
            else:
                out[places] = values[rows]
    elif places is None:
        compiled._native.take(rows, copies, threads)
    else:
        slices, length = copies[0][1].shape[:2]
        out_rows = places[:, None] * length + np.arange(length)
        compiled._native.take(rows, copies, threads, out_rows, slices * length)


def cached_rows(segment: Segment) -> int:
    """The rows that a segment takes in an arena: its steps, and a final value for each piece."""
    return segment.pieces + segment.rows


@dataclass(eq=False)
class CachedColumn:
    """One column of an arena, and how much of it is decoded."""

    values: Array
    filled: dict[int, int] = field(default_factory=dict)
    """By segment: how many rows of its region are decoded, from the first on."""
    loaded: set[int] = field(default_factory=set)
    """The segments that are decoded whole."""
    _covered_segments: Mapping[int, Segment] | None = None

    def covers(self, state: State) -> bool:
        """Whether the column is decoded in every segment of `state`."""
        if self._covered_segments is not state.segments and self.loaded.issuperset(state.segments):
            self._covered_segments = state.segments
        return self._covered_segments is state.segments


@dataclass(eq=False)
class Arena:
    """The arrays of the cached columns, and where each segment lies in them."""

    wanted: frozenset[str] = frozenset()
    """The columns that batches have asked for, whether or not they fit."""
    capacity: int = 0
    attachment: "SharedFile | None" = None
    """Set if other workers share the values. Such an arena has no room for more segments."""
    columns: dict[str, CachedColumn] = field(default_factory=dict)
    used: int = 0
    bases: dict[int, int] = field(default_factory=dict)
    """By segment: the row of the arena that holds its row 0."""
    _lookup: tuple[Ints, Ints] = (np.empty(0, np.int64), np.empty(0, np.int64))
    """`bases` as sorted arrays, replaced in one step so that readers need no lock."""

    def take(self, segment: Ints, row: Ints, outs: dict[str, Array], threads: int) -> None:
        """Copy the values at (segment, row) addresses into `outs`."""
        ids, bases = self._lookup
        rows = bases[ids.searchsorted(segment)] + row
        copies = [(self.columns[name].values, out) for name, out in outs.items()]
        take_rows(rows, copies, threads)

    def place(self, segments: Collection[Segment]) -> bool:
        """Reserve rows for those `segments` that have none. Returns whether there was room."""
        new = [segment for segment in segments if segment.id not in self.bases]
        if self.used + sum(map(cached_rows, new)) > self.capacity:
            return False
        if new:
            bases, used = dict(self.bases), self.used
            for segment in new:
                bases[segment.id] = used + segment.pieces
                used += cached_rows(segment)
            ids, rows = np.array(sorted(bases.items()), dtype=np.int64).T.copy()
            self.used, self._lookup, self.bases = used, (ids, rows), bases
        return True

    def region(self, name: str, segment: Segment) -> Array:
        """A segment's part of a column: its final values, then its steps."""
        base = self.bases[segment.id]
        return self.columns[name].values[base - segment.pieces : base + segment.rows]

    def advance(self, name: str, segment: Segment, fill: Callable[[int], int]) -> None:
        """Decode more of a region. `fill` gets the count of decoded rows, and gives the new one."""
        column = self.columns[name]
        if self.attachment is None:
            filled = fill(column.filled.get(segment.id, 0))
        else:
            filled = self.attachment.advance(name, segment, fill)
        column.filled[segment.id] = filled
        if filled == cached_rows(segment):
            column.loaded.add(segment.id)

    def copy_from(self, old: "Arena", name: str, segment: Segment) -> None:
        """Take over what an older arena had decoded of one region."""
        if filled := old.columns[name].filled.get(segment.id):
            self.region(name, segment)[:filled] = old.region(name, segment)[:filled]
            self.advance(name, segment, lambda _: filled)


@dataclass(frozen=True)
class SharedColumns:
    """The layout of the parent's shared file. Its pickle lets a worker on this machine find it."""

    address: FileAddress
    segments: dict[int, int]
    """Each segment's position, by id. Their rows are laid out in that order."""
    rows: int
    keys: frozenset[str]
    offsets: dict[str, tuple[int, int]]
    """For each column, where its counters and its values begin."""

    @classmethod
    def create(cls, state: State, budget: int) -> Self | None:
        """A file for the columns that fit the `budget`. None if none does, or this is not Linux."""
        offsets, size = {}, 0
        counter_bytes = whole_pages(_COUNTER.size * len(state.segments))
        for name, column in state.stored.items():
            value_bytes = column._row_bytes * state.segment_rows
            if column.kind == "tensor" and 0 < value_bytes <= budget:
                offsets[name] = size, size + counter_bytes
                size += counter_bytes + whole_pages(value_bytes)
        if not offsets or (file := MemoryFile.create(size)) is None:
            return None
        positions = {key: position for position, key in enumerate(state.segments)}
        shared = cls(file.address, positions, state.segment_rows, frozenset(state.stored), offsets)
        weakref.finalize(shared, lambda _: None, file)  # The file stays open while `shared` lives.
        return shared

    def is_for(self, state: State) -> bool:
        """Whether the file was laid out for the segments and columns of `state`."""
        return self.segments.keys() == state.segments.keys() and self.keys == state.stored.keys()

    def attach(self) -> "SharedFile | None":
        """Open the file in a worker. None if the parent is on another machine, or has closed it."""
        file = MemoryFile.attach(self.address)
        return None if file is None else SharedFile(self, file)


class SharedFile:
    """One worker's handle on the shared file."""

    def __init__(self, shared: SharedColumns, file: MemoryFile) -> None:
        self._shared, self._file = shared, file

    def values(self, name: str, column: Column) -> Array:
        """A column of the file, mapped into memory."""
        _, offset = self._shared.offsets[name]
        return self._file.array(offset, (self._shared.rows, *column.shape), column._array_dtype)

    def advance(self, name: str, segment: Segment, fill: Callable[[int], int]) -> int:
        """As `Arena.advance`, counting the rows of all workers."""
        counter = self._shared.offsets[name][0] + _COUNTER.size * self._shared.segments[segment.id]
        with self._file.locked(counter):
            [filled] = _COUNTER.unpack(self._file.read(counter, _COUNTER.size))
            filled = fill(filled)
            self._file.write(counter, _COUNTER.pack(filled))
        return int(filled)
