"""The memory of the decoded cache, which the worker processes of one parent can share.

Every cached column is one array with the same layout: segment after segment, each with its final
values reversed in front of its rows, so that `base + row` finds both kinds of address.

To share it (Linux only), the parent makes an anonymous file, which takes no memory until it is
written. The file has a counter for each column of each segment, and then the columns. A worker
decodes a segment's rows under a lock on their counter, so that each is decoded once.
"""

import mmap
import os
import struct
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Self
from uuid import uuid4

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns.schema import Column
from trajstore._format import compiled
from trajstore._format.manifest import Segment
from trajstore._format.state import State
from trajstore._system import IS_WINDOWS

if not IS_WINDOWS:
    import fcntl

_COUNTER = struct.Struct("I")


@dataclass(frozen=True)
class SharedColumns:
    """It pickles as the way to the parent's file, which leads nowhere on another machine."""

    owner: int
    descriptor: int
    name: str
    segments: dict[int, int]
    """The position of each, by id. Their rows are laid out in that order."""
    rows: int
    keys: frozenset[str]
    offsets: dict[str, tuple[int, int]]
    """For each column, where its counters and its values begin."""

    @classmethod
    def create(cls, state: State, budget: int) -> Self | None:
        offsets, size = {}, 0
        counter_bytes = _in_pages(_COUNTER.size * len(state.segments))
        for name, column in state.stored.items():
            value_bytes = column._row_bytes * state.segment_rows
            if column._is_array and 0 < value_bytes <= budget:
                offsets[name] = size, size + counter_bytes
                size += counter_bytes + _in_pages(value_bytes)
        if not offsets or not hasattr(os, "memfd_create"):
            return None
        descriptor = os.memfd_create(name := f"trajstore-{uuid4().hex}")
        os.ftruncate(descriptor, size)
        positions = {key: position for position, key in enumerate(state.segments)}
        keys = frozenset(state.stored)
        shared = cls(os.getpid(), descriptor, name, positions, state.segment_rows, keys, offsets)
        weakref.finalize(shared, os.close, descriptor)
        return shared

    def is_for(self, state: State) -> bool:
        return self.segments.keys() == state.segments.keys() and self.keys == state.stored.keys()

    def attach(self) -> "Attachment | None":
        """From a worker. None if the parent is elsewhere, or has let go of the file."""
        for process in ("self", self.owner):  # A fork has inherited it.
            path = f"/proc/{process}/fd/{self.descriptor}"
            try:
                if self.name in os.readlink(path):
                    return Attachment(self, os.open(path, os.O_RDWR))
            except OSError:
                continue
        return None


class Attachment:
    def __init__(self, shared: SharedColumns, descriptor: int) -> None:
        self._shared, self._descriptor = shared, descriptor
        weakref.finalize(self, os.close, descriptor)

    def values(self, name: str, column: Column) -> Array:
        rows, (_, offset) = self._shared.rows, self._shared.offsets[name]
        memory = mmap.mmap(self._descriptor, rows * column._row_bytes, offset=offset)
        return np.frombuffer(memory, column._array_dtype).reshape(rows, *column.shape)

    def advance(self, name: str, segment: Segment, fill: Callable[[int], int]) -> int:
        """Let `fill` go on from where all workers have come. A worker that is killed unlocks."""
        counter = self._shared.offsets[name][0] + _COUNTER.size * self._shared.segments[segment.id]
        try:
            self._lock(counter, fcntl.F_WRLCK)
            [filled] = _COUNTER.unpack(os.pread(self._descriptor, _COUNTER.size, counter))
            filled = fill(filled)
            os.pwrite(self._descriptor, _COUNTER.pack(filled), counter)
        finally:
            self._lock(counter, fcntl.F_UNLCK)
        return int(filled)

    def _lock(self, byte: int, kind: int) -> None:
        """Not `lockf`, which sees a deadlock when threads of two processes wait in turn."""
        fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLKW, struct.pack("hhqqq", kind, 0, byte, 1, 0))


def _in_pages(size: int) -> int:
    return -(-size // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY


@dataclass(eq=False)
class CachedColumn:
    values: Array
    filled: dict[int, int] = field(default_factory=dict)
    """By segment: how many of its places are decoded, from the first on."""
    loaded: set[int] = field(default_factory=set)
    """The segments that are decoded whole."""
    _covers: Mapping[int, Segment] | None = None

    def covers(self, state: State) -> bool:
        """Whether it is decoded in every segment."""
        if self._covers is not state.segments and self.loaded.issuperset(state.segments):
            self._covers = state.segments
        return self._covers is state.segments


@dataclass(eq=False)
class Arena:
    wanted: frozenset[str] = frozenset()
    """The columns that batches have asked for, whether or not they fit."""
    capacity: int = 0
    attachment: Attachment | None = None
    """If the values are shared with other workers. Then it has no room for more segments."""
    columns: dict[str, CachedColumn] = field(default_factory=dict)
    used: int = 0
    bases: dict[int, int] = field(default_factory=dict)
    _lookup: tuple[Ints, Ints] = (np.empty(0, np.int64), np.empty(0, np.int64))
    """`bases` as sorted arrays, replaced in one step so that readers need no lock."""

    def take(self, segment: Ints, row: Ints, outs: dict[str, Array], threads: int) -> None:
        ids, bases = self._lookup
        rows = bases[ids.searchsorted(segment)] + row
        copies = [(self.columns[name].values, out) for name, out in outs.items()]
        if compiled.IN_USE:
            compiled._native.take(rows, copies, threads)
        else:
            for values, out in copies:
                values.take(rows, 0, out, "clip")  # "raise" would buffer.

    def place(self, segments: Collection[Segment]) -> bool:
        """Reserve rows for those of `segments` that have none, if there is room."""
        new = [segment for segment in segments if segment.id not in self.bases]
        if self.used + sum(map(places_of, new)) > self.capacity:
            return False
        if new:
            bases, used = dict(self.bases), self.used
            for segment in new:
                bases[segment.id] = used + segment.pieces
                used += places_of(segment)
            ids, rows = np.array(sorted(bases.items()), dtype=np.int64).T.copy()
            self.used, self._lookup, self.bases = used, (ids, rows), bases
        return True

    def region(self, name: str, segment: Segment) -> Array:
        """A segment's places in a column."""
        base = self.bases[segment.id]
        return self.columns[name].values[base - segment.pieces : base + segment.rows]

    def advance(self, name: str, segment: Segment, fill: Callable[[int], int]) -> None:
        """Let `fill` go on from the places that are decoded. It returns how many then are."""
        column = self.columns[name]
        if self.attachment is None:
            filled = fill(column.filled.get(segment.id, 0))
        else:
            filled = self.attachment.advance(name, segment, fill)
        column.filled[segment.id] = filled
        if filled == places_of(segment):
            column.loaded.add(segment.id)

    def copy_from(self, old: "Arena", name: str, segment: Segment) -> None:
        if filled := old.columns[name].filled.get(segment.id):
            self.region(name, segment)[:filled] = old.region(name, segment)[:filled]
            self.advance(name, segment, lambda _: filled)


def places_of(segment: Segment) -> int:
    return segment.pieces + segment.rows
