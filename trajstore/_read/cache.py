"""The decoded cache: it keeps the narrowest tensors in memory, so that a gather is one `take`.

It fills a little with each batch that misses, so no batch waits for much more data than it needs.
"""

import os
import random
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import numpy as np

from trajstore._arrays import Array, Ints, run_starts
from trajstore._columns.schema import Column
from trajstore._format.fetching import MissingSegmentError
from trajstore._format.manifest import Segment
from trajstore._format.state import State
from trajstore._read.arena import Arena, CachedColumn, SharedColumns, cached_rows
from trajstore._system import Lock, concurrently
from trajstore.errors import CorruptionError

Fill = Callable[[str, Column, Segment, Ints, Array], None]
"""Decodes some rows of a column of a segment into an array."""

FILL_BYTES = 4 << 20
"""What a batch that misses decodes for the cache, unless it is larger itself."""
_GROWTH_ROOM = 1.25  # Columns are chosen to fit still when the store has grown by this factor.
_REQUEST_BYTES = 32 << 10  # A request to a server costs as much as downloading this many bytes.
_READ_BYTES = 64 << 10  # Beginning to read a local column costs as much as decoding this many.


class DecodedCache:
    """Thread-safe. Columns are known by their keys, so a reused name never finds old values."""

    def __init__(self, budget: int, fill: Fill, is_remote: bool) -> None:
        self._budget = budget
        self._fill, self._is_remote = fill, is_remote
        self._visits: Counter[int] = Counter()
        """By segment: how many slices have missed the cache there. Counted only for a server."""
        self._arena = Arena()
        self._damaged: set[tuple[str, int]] = set()
        self._lock = Lock()
        self.shared: SharedColumns | None = None
        """The parent's shared memory, which a worker fills in place of an arena of its own."""

    def take(
        self, state: State, segment: Ints, row: Ints, outs: dict[str, Array], threads: int
    ) -> Sequence[str]:
        """Fill the `outs` that are cached, `[B, T, ...]`. Returns the names of the others."""
        arena = self._arena
        names = [name for name in outs if state.stored[name].kind == "tensor"]
        if not arena.wanted.issuperset(names):
            arena = self._rebuild(state, names)
        names = [name for name in names if name in arena.columns]
        if not all(arena.columns[name].covers(state) for name in names):
            needed = _distinct_segments(segment)
            if missed := [name for name in names if not needed <= arena.columns[name].loaded]:
                allowance = max(FILL_BYTES, sum(outs[name].nbytes for name in missed))
                if self._is_remote:
                    self._visits.update(segment[:, 0].tolist())
                    allowance += len(segment) * _REQUEST_BYTES
                arena = self._load(state, missed, needed, allowance)
                names = [name for name in names if name in arena.columns]
                names = [name for name in names if needed <= arena.columns[name].loaded]
        if names:
            arena.take(segment, row, {name: outs[name] for name in names}, threads)
        return [name for name in outs if name not in names]

    def spare_bytes(self, state: State) -> int:
        """What is left of the budget once every column that fits is cached."""
        chosen = _narrowest_columns(state, state.stored, self._budget / max(state.segment_rows, 1))
        width = sum(state.stored[name]._row_bytes for name in chosen)
        return max(0, self._budget - width * max(state.segment_rows, self._arena.used))

    def share(self, state: State) -> None:
        """Set up shared memory for workers that are about to start."""
        if self.shared is None or not self.shared.is_for(state):
            # If there can be none, each worker has a cache of its own.
            self.shared = SharedColumns.create(state, self._budget)

    def warm(self, state: State, segments: set[int]) -> None:
        """Begin to decode the cached columns of new segments, before a batch misses them."""
        names = [name for name in self._arena.columns if name in state.stored]
        if segments and names:
            self._load(state, names, segments, FILL_BYTES)

    def _load(self, state: State, names: list[str], needed: set[int], allowance: int) -> Arena:
        """Decode about `allowance` bytes more of some columns in the `needed` segments."""
        with self._lock:
            segments = [state.segments[key] for key in sorted(needed)]
            arena = self._arena
            if self._can_share(state) or not arena.place(segments):
                arena = self._rebuild(state, ())
                arena.place(segments)
            if arena.attachment is not None:  # Keep workers from queueing at the same segments.
                random.SystemRandom().shuffle(segments)

            waiting = [
                (name, segment)
                for name, column in arena.columns.items()  # The narrowest come first.
                for segment in (segments if name in names else ())
                if segment.id not in column.loaded and self._is_worth_loading(state, name, segment)
            ]
            if self._is_remote:
                share = allowance // max(len(waiting), 1)
                concurrently(lambda task: self._advance(arena, state, *task, share), waiting)
                return arena
            for name, segment in waiting:
                allowance -= self._advance(arena, state, name, segment, allowance)
                if allowance <= 0:
                    break
            return arena

    def _is_worth_loading(self, state: State, name: str, segment: Segment) -> bool:
        """From a server, a column is fetched whole once fetching parts has cost about as much."""
        spent = (self._visits[segment.id] + 1) * _REQUEST_BYTES
        is_cheap = not self._is_remote or segment.rows * state.stored[name]._row_bytes <= spent
        return is_cheap and (name, segment.id) not in self._damaged

    def _advance(self, arena: Arena, state: State, name: str, segment: Segment, most: int) -> int:
        """Decode about `most` more bytes of a column of a segment. Returns the cost, in bytes."""
        column, cost = state.stored[name], 0

        def fill(start: int) -> int:
            nonlocal cost
            start = start if column.final else max(start, segment.pieces)
            stop = min(start + max(1, most // column._row_bytes), cached_rows(segment))
            if start < stop:
                rows = np.arange(start, stop) - segment.pieces
                self._fill(name, column, segment, rows, arena.region(name, segment)[start:stop])
                cost = max(_READ_BYTES, len(rows) * column._row_bytes)
            return stop

        try:
            arena.advance(name, segment, fill)
        except MissingSegmentError:
            raise
        except CorruptionError:
            self._damaged.add((name, segment.id))  # Its sound chunks can still be read one by one.
        return cost

    def _rebuild(self, state: State, new_names: Collection[str]) -> Arena:
        """Choose the columns anew, and carry over what is decoded of the live segments."""
        with self._lock:
            old = self._arena
            wanted = old.wanted.union(new_names)
            if new_names and wanted == old.wanted:
                return old
            wanted &= frozenset(state.stored)
            # A store that has outgrown its arena will grow on, and each rebuild copies everything.
            can_share = self._can_share(state, even_if_attached=True)
            rows = state.segment_rows * (1 if new_names or can_share else _GROWTH_ROOM)
            chosen = _narrowest_columns(state, wanted, self._budget / max(rows, 1))
            shared = self._shared_arena(state, wanted, chosen) if can_share else None
            self._arena = shared or self._private_arena(state, wanted, chosen)
            self._visits = Counter({key: self._visits[key] for key in state.segments})
            return self._arena

    def _private_arena(self, state: State, wanted: frozenset[str], chosen: list[str]) -> Arena:
        """A new arena in this process's own memory, with what the old one had decoded."""
        old = self._arena
        width = sum(state.stored[name]._row_bytes for name in chosen)
        # Rows that are never written take no memory, so room to grow is free until it is used.
        arena = Arena(wanted, min(2 * state.segment_rows, self._budget // width) if width else 0)
        kept = [state.segments[key] for key in old.bases if key in state.segments]
        arena.place(kept)
        for name in chosen:
            column = state.stored[name]
            values = np.empty((arena.capacity, *column.shape), column._array_dtype)
            arena.columns[name] = CachedColumn(values)
            for segment in kept if name in old.columns else ():
                arena.copy_from(old, name, segment)
        return arena

    def _can_share(self, state: State, even_if_attached: bool = False) -> bool:
        """Whether this is a worker whose parent set up shared memory for `state`."""
        shared = self.shared
        if shared is None or shared.address.pid == os.getpid():
            return False
        return (even_if_attached or not self._arena.attachment) and shared.is_for(state)

    def _shared_arena(
        self, state: State, wanted: frozenset[str], chosen: list[str]
    ) -> Arena | None:
        """An arena in the parent's shared memory, or None if that cannot be reached."""
        shared = self.shared
        attachment = None if shared is None else self._arena.attachment or shared.attach()
        if shared is None or attachment is None:
            self.shared = None
            return None
        arena = Arena(wanted, shared.rows, attachment)
        arena.place([state.segments[key] for key in shared.segments])
        for name in chosen:
            arena.columns[name] = CachedColumn(attachment.values(name, state.stored[name]))
        return arena


def _narrowest_columns(state: State, names: Collection[str], row_bytes: float) -> list[str]:
    """As many tensor columns as fit in `row_bytes` a step, the narrowest first."""
    chosen = []
    for width, name in sorted((state.stored[name]._row_bytes, name) for name in names):
        if state.stored[name].kind == "tensor" and 0 < width <= row_bytes:
            chosen.append(name)
            row_bytes -= width
    return chosen


def _distinct_segments(segment: Ints) -> set[int]:
    flat = segment.ravel()
    return set(flat[run_starts(flat)].tolist())
