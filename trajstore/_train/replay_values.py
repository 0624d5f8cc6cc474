"""The values of a replay buffer's steps: from memory where it has them, and else from the store.

Memory has the steps that are not committed yet. While all columns are narrow tensors and fit the
store's `cache_bytes`, it keeps the committed steps too, and no draw touches the store.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns import sparse
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import PRESENT, SPARSE, Schema
from trajstore._format.state import State
from trajstore._read.arena import take_rows
from trajstore._read.source import Allocate, Source, allocate
from trajstore._train.growing_columns import GrowingColumns, RingColumns, SlotColumns
from trajstore._train.replay_index import NONE, ReplayIndex
from trajstore._train.slices import Draw
from trajstore._write.continuity import Columns

_NARROW_BYTES = 4096  # Wider steps, such as pictures, compress too well to be kept as they are.
_LOADED_STEPS = 1 << 16  # In one gather.


class ReplayValues:
    """A `Gatherer` that takes the slots of a `ReplayIndex` instead of episode ids."""

    def __init__(self, source: Source, index: ReplayIndex) -> None:
        self._source, self._index, self.options = source, index, source.options
        self.state = source.log.state
        """The state in which the episodes have their `store_id` and `stored_stop`."""
        self.schema: Schema = {}
        self.keeps_all = True
        self.committed_stop = 0
        """All steps with lower numbers have been committed."""
        self._steps, self._finals = RingColumns(), SlotColumns()
        self._own_and_next = np.arange(index.window.length) + np.arange(2)[:, None, None]
        """`[2, 1, length]`: a slice's steps and their next steps, counted from its start."""

    def check_budget(self, schema: Schema) -> None:
        """Stop keeping the committed steps, unless those of these columns are narrow and fit."""
        index, size = self._index, 0
        for column in schema.values():
            is_plain = kind_of(column).is_chunked and column._is_array and not column.optional
            size += column._row_bytes if is_plain else _NARROW_BYTES + 1
        steps = index.next_number if index.capacity == math.inf else index.capacity
        if size > _NARROW_BYTES or size * steps > self.options.cache_bytes:
            self.keep_only_uncommitted()

    def keep_only_uncommitted(self) -> None:
        if self.keeps_all:
            self.keeps_all = False
            whole, self._steps = self._steps, RingColumns()
            rows = np.arange(self.committed_stop, self._index.next_number) % whole.size
            uncommitted = {name: x[rows] for name, x in whole.columns.items()}
            self.put_steps(self.committed_stop, uncommitted)

    def put_steps(self, number: int, steps: Columns) -> None:
        """Keep `steps`, `[N, ...]`, which have the numbers from `number` on."""
        if steps:
            count = len(next(iter(steps.values())))
            _add_columns(self._steps, steps)
            self._steps.reserve(min(self._oldest, number), number, count)
            rows = np.arange(number, number + count) % self._steps.size
            for name, values in steps.items():
                self._steps.columns[name][rows] = values

    def skip(self, count: int) -> None:
        """Let the next `count` numbers go to steps that the store has."""
        if self.committed_stop == self._index.next_number:
            self.committed_stop += count
        elif self._steps.columns:
            self._steps.reserve(self._oldest, self._index.next_number, count)

    @property
    def _oldest(self) -> int:
        """The lowest number whose values memory must have."""
        return max(0 if self.keeps_all else self.committed_stop, self._index.oldest_number)

    def put_finals(self, slots: Ints, finals: Columns) -> None:
        """Keep what follows the last step of each of the episodes `slots`."""
        final = self._index.episodes.final_row
        new = slots[final[slots] == NONE]
        final[new] = self._finals.claim(len(new))
        _add_columns(self._finals, finals)
        for name, values in finals.items():
            self._finals.columns[name][final[slots]] = values

    def drop_finals(self, slots: Ints) -> None:
        final = self._index.episodes.final_row
        self._finals.release(final[slots][final[slots] != NONE])
        final[slots] = NONE

    def has_room(self, slots: list[int]) -> bool:
        """Whether `put_one` can be called for these different `slots`."""
        index = self._index
        has_finals = all(index.episodes.final_row.item(slot) != NONE for slot in slots)
        return has_finals and index.next_number + len(slots) - self._oldest <= self._steps.size

    def put_one(self, slots: list[int], steps: Columns, following: Columns) -> None:
        """`put_steps` and `put_finals` for one more step, `[E, ...]`, of each of `slots`."""
        ring, finals, index = self._steps.columns, self._finals.columns, self._index
        for env, slot in enumerate(slots):
            row = (index.next_number + env) % self._steps.size
            final = index.episodes.final_row.item(slot)
            for name, values in steps.items():
                ring[name][row] = values[env]
            for name, values in following.items():
                finals[name][final] = values[env]

    def load(self, begin: int) -> None:
        """Read the steps from the number `begin` on from the store, if memory is to have all."""
        index, state = self._index, self.state
        self.check_budget(state.schema)
        if not self.keeps_all:
            return
        episodes, schema = index.episodes, state.schema
        for first in range(max(begin, index.oldest_number), index.next_number, _LOADED_STEPS):
            end = min(first + _LOADED_STEPS, index.next_number)
            rows = np.arange(first, end) % index.steps.size
            slots, steps = index.steps.slot[rows], index.steps.step[rows]
            is_kept = (steps >= episodes.first[slots]) & (steps < episodes.stop[slots])
            ids, steps = episodes.store_id[slots[is_kept]], steps[is_kept]
            values = self._source.read_spans(state, schema, ids, steps, steps + 1)
            for name, kept in values.items():
                values[name] = np.zeros((len(rows), *kept.shape[1:]), kept.dtype)
                values[name][is_kept] = kept
            _add_columns(self._steps, values)
            self._steps.reserve(min(index.oldest_number, first), first, index.next_number - first)
            self.put_steps(first, values)
        is_live = (episodes.is_used > 0) & (episodes.first < episodes.stop)
        slots = np.flatnonzero(is_live & (episodes.last_number >= begin))
        finals = {name: column for name, column in schema.items() if column.final}
        ids, stops = episodes.store_id[slots], episodes.stop[slots]
        self.put_finals(slots, self._source.read_spans(state, finals, ids, stops, stops + 1))

    def gather(
        self, _: State | None, slots: Ints, steps: Sequence[Ints], outs: list[Columns], **more: Any
    ) -> None:
        """As `Source.gather`."""
        if self.keeps_all:
            for wanted, out in zip(steps, outs, strict=True):
                self._copy(slots, wanted, out)
            return
        episodes = self._index.episodes
        ids, stored = episodes.store_id.take(slots), episodes.stored_stop.take(slots)
        # The last step, or the final value, that is to come from the store.
        last = (stored - (stored < episodes.stop.take(slots)))[:, None]
        are_held = [wanted > last for wanted in steps]
        if not any(map(np.count_nonzero, are_held)):
            self._gather_stored(ids, steps, outs, more)
            return
        needs_store = ~np.concatenate(are_held, axis=1).all(axis=1)
        if needs_store.any():
            # A slice that is wholly in memory repeats a stored slice's request, which costs no
            # decoding. The loop below overwrites it.
            rows = np.where(needs_store, np.arange(len(slots)), needs_store.argmax())
            in_store = [np.minimum(wanted, last)[rows] for wanted in steps]
            self._gather_stored(ids[rows], in_store, outs, more)
        for wanted, out, is_held in zip(steps, outs, are_held, strict=True):
            if len(rows := is_held.nonzero()[0]):
                for path, slices in out.items():
                    slices[is_held] = self._held(path, slots[rows], wanted[is_held], slices.dtype)

    def read_plain(self, draw: Draw, schema: Schema, next: list[str], empty: Allocate) -> Columns:
        """As `BatchLayout.read`, if memory has every step and there is no pad, offset or n_step.

        Such a batch costs mostly Python's overhead. One lookup here serves all columns and `next`.
        """
        index, columns, slots = self._index, self._steps.columns, draw.episodes
        rows = index.numbers(slots[:, None], draw.starts[:, None] + self._own_and_next)
        rows %= self._steps.size
        leaves = allocate(schema, rows.shape[1:], empty)
        take_rows(rows[0], [(columns[name], out) for name, out in leaves.items()], 1)
        following = allocate({name: schema[name] for name in next}, rows.shape[1:], empty)
        take_rows(rows[1], [(columns[name], out) for name, out in following.items()], 1)
        [last] = (draw.starts + index.window.length == draw.stops).nonzero()
        for name, out in following.items():
            if len(last):
                out[last, -1] = self._finals.columns[name][index.episodes.final_row[slots[last]]]
            leaves[f"next/{name}"] = out
        leaves |= {"_episode": slots, "_start": draw.starts, "_length": draw.stops}
        return leaves | {"_mask": np.ones(rows.shape[1:], bool)}

    def _copy(self, slots: Ints, steps: Ints, out: Columns) -> None:
        """Fill `out` from memory, which has every step, in columns of tensors."""
        index, columns, finals = self._index, self._steps.columns, self._finals.columns
        rows = index.numbers(slots[:, None], steps)
        rows %= self._steps.size
        take_rows(rows, [(columns[name], slices) for name, slices in out.items()], 1)
        if not finals.keys().isdisjoint(out):
            which, at = (steps == index.episodes.stop.take(slots)[:, None]).nonzero()
            if len(which):
                rows = index.episodes.final_row[slots[which]]
                for name in out.keys() & finals.keys():
                    out[name][which, at] = finals[name][rows]

    def _gather_stored(
        self, ids: Ints, steps: Sequence[Ints], outs: list[Columns], more: dict[str, Any]
    ) -> None:
        """Read from the store. A column that only uncommitted steps have reads as absent."""
        outs = [dict(out) for out in outs]
        for name in self.schema.keys() - self.state.schema.keys():
            for out in outs:
                for path in out.keys() & {name, PRESENT + name}:
                    rows = out.pop(path)
                    is_cells = rows.dtype == SPARSE
                    rows[...] = (
                        sparse.absent(()) if is_cells else sparse.blank_of(self.schema[name], rows)
                    )
        if outs[0]:
            self._source.gather(self.state, ids, steps, outs, **more)

    def _held(self, path: str, slots: Ints, steps: Ints, dtype: np.dtype[Any]) -> Any:
        """Uncommitted steps, `[N]`: their values, their `SPARSE` cells, or where they are."""
        name, episodes = path.removeprefix(PRESENT), self._index.episodes
        column, kind = self.schema[name], kind_of(self.schema[name])
        rows = sparse.absent(len(steps))
        if name in self._steps.columns:
            rows = self._steps.columns[name][self._index.numbers(slots, steps) % self._steps.size]
        if name in self._finals.columns and (is_final := steps == episodes.stop[slots]).any():
            rows[is_final] = self._finals.columns[name][episodes.final_row[slots[is_final]]]
        if name != path:
            return rows["present"]
        if column.optional and dtype != SPARSE:
            return sparse.SparseForm(column).as_read(rows)
        return kind.load_stored(rows) if kind.has_files and not column.optional else rows


def _add_columns(table: GrowingColumns, given: Columns) -> None:
    """Give `table` the columns that it lacks. An optional one is absent in the earlier rows."""
    for name in given.keys() - table.columns.keys():
        rows: Array = given[name]
        blank = np.zeros((table.size, *rows.shape[1:]), rows.dtype)
        table.replace({name: sparse.absent(table.size) if rows.dtype == SPARSE else blank})
