"""Reads the columns of a batch whose `offsets` are `Seconds`.

A signal in a store is read by `Source.gather_at`. A plain column, whose samples are its steps, and
a signal in a replay buffer are read through the steps that lie between the wanted times.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trajstore._arrays import Array, Bools, Ints
from trajstore._columns import sparse
from trajstore._columns.kinds import about_column, kind_of
from trajstore._columns.schema import PRESENT, Column, element_dtype
from trajstore._columns.signals import CLOCK_COLUMN, Seconds, check_rising, clock_of, ticks
from trajstore._format.latest import Windows
from trajstore._read.source import Allocate, Source, allocate
from trajstore._train.slices import Draw, StoreColumns
from trajstore.errors import ArgumentError

_MAX_GROUPS = 16
_GROUP_GAP = 1.0  # Seconds. Offsets further apart are read apart, to skip the samples between.


class TimedColumn:
    """A column and its `Seconds`, on the store's clock."""

    def __init__(self, name: str, column: Column, seconds: Seconds, store: StoreColumns) -> None:
        try:
            clock = clock_of(store.schema, "is read by Seconds")
        except ValueError as error:
            raise ArgumentError(f"column {name!r} {error}") from None
        self.name, self.column, self.keys = name, column, store.keys
        self.time = store.schema[CLOCK_COLUMN]
        self.offsets = np.array([ticks(x, clock) for x in seconds.offsets], element_dtype(clock))
        max_age = store.schema[name].max_age
        self.max_age = None if max_age is None else ticks(max_age, clock)
        self.is_signal = store.schema[name].clock is not None
        self.is_optional = store.schema[name].optional
        order = np.argsort(seconds.offsets, kind="stable")
        gaps = np.diff(np.array(seconds.offsets)[order])
        widest = gaps.argsort()[::-1][: _MAX_GROUPS - 1]
        self.groups = np.split(order, 1 + np.sort(widest[gaps[widest] > _GROUP_GAP]))
        """The positions of the offsets that are read together."""


@dataclass
class TimedRead:
    """Reads one `TimedColumn` for one draw. `source` is a `Source`, or has its `gather`."""

    timed: TimedColumn
    source: Any
    draw: Draw
    hop: Ints | int
    """The stored steps from each slice's start to its `next`."""
    threads: int

    def read(self, empty: Allocate, is_next: bool) -> tuple[Array, Bools]:
        """The column's values, `[B, K, ...]`, and where they are present."""
        timed, shape = self.timed, (len(self.draw.starts), len(self.timed.offsets))
        windows = Windows(self._times[:, 1 + is_next], timed.offsets, timed.max_age)
        out, present = self._allocate(shape, empty), np.zeros(shape, bool)
        if not len(out):
            return out, present
        if len(timed.groups) == 1:
            return out, self._reader(windows, out)
        for group in timed.groups:
            part = self._allocate((len(out), len(group)), np.empty)
            present[:, group] = self._reader(windows._replace(offsets=timed.offsets[group]), part)
            out[:, group] = part
        return out, present

    def mask(self) -> Bools:
        """Which of the times, `[B, K]`, lie from the episode's first step to its end."""
        first, origin, _, last = self._times.T[:, :, None]
        offsets = self.timed.offsets
        mask = np.ones((len(origin), len(offsets)), bool)
        rows = np.flatnonzero((origin + offsets.min() < first) | (origin + offsets.max() > last))
        windows = Windows(origin[rows, 0], offsets, None)
        bounds, wanted = windows.bounds(offsets), origin[rows] + offsets
        mask[rows] = (bounds >= first[rows]) & (wanted - (bounds - wanted) <= last[rows])
        return mask

    @cached_property
    def _times(self) -> Array:
        """`[B, 4]`: the times of the episode's first step, the slice's, the next, and the end."""
        draw = self.draw
        last = draw.stops - (not self.timed.time.final)
        steps = np.stack([draw.firsts, draw.starts, draw.starts + self.hop, last], axis=1)
        return self._gather_times(steps.clip(draw.firsts[:, None], last[:, None]))

    @property
    def _reader(self) -> Callable[[Windows, Array], Bools]:
        if not self.timed.is_signal:
            return self._read_steps
        return self._read_signal if isinstance(self.source, Source) else self._read_cells

    def _read_signal(self, windows: Windows, out: Array) -> Bools:
        draw, timed = self.draw, self.timed
        steps = np.stack([draw.firsts, draw.stops - 1], axis=1)
        key = (timed.keys if draw.state is None else draw.state.read_keys).get(
            timed.name, timed.name
        )
        source: Source = self.source
        return source.gather_at(draw.state, draw.episodes, steps, key, windows, out, self.threads)

    def _read_steps(self, windows: Windows, out: Array) -> Bools:
        timed = self.timed
        steps, counts = self._steps_around(windows, timed.column.final and timed.time.final)
        times = self._gather_times(steps)
        with about_column(CLOCK_COLUMN):
            for falling in times[(times[:, 1:] < times[:, :-1]).any(axis=1)][:1]:
                check_rising(falling, str(timed.time.dtype), "step")
        window = np.arange(len(steps))
        firsts = window * steps.shape[1]
        spans = np.stack([window, firsts, firsts + counts, -firsts], axis=1)
        found, present = windows.latest(times.ravel(), spans)
        outs = {timed.name: out}
        if timed.is_optional:
            outs[PRESENT + timed.name] = np.empty_like(present)
        self._gather(steps[:, :1] + found, outs)
        present &= outs.get(PRESENT + timed.name, True)
        out[~present] = sparse.blank_of(timed.column, out)
        return present

    def _read_cells(self, windows: Windows, out: Array) -> Bools:
        column = self.timed.column
        steps, counts = self._steps_around(windows, column.final)
        cells = sparse.absent(steps.shape)
        self._gather(steps, {self.timed.name: cells}, cache=False)  # Caches hold values only.
        is_final = steps == self.draw.stops[:, None]
        cells[is_final] = sparse.without_own(cells[is_final])
        is_needed = np.arange(steps.shape[1]) < counts[:, None]
        samples, index = sparse.pack(cells[is_needed], counts.cumsum() - counts)
        if samples is None or samples.times is None:
            out[...] = sparse.blank_of(column, out)
            return np.zeros(out.shape[:2], bool)
        ends = index[counts.cumsum() - 1, 2]
        firsts = np.append(0, ends[:-1])
        # The final cell may repeat a sample that the last step owns, together with later ones.
        before_last, last = samples.times.take([ends - 2, ends - 1], mode="clip")
        ends = ends - ((ends - firsts > 1) & (last < before_last))
        spans = np.stack([np.arange(len(ends)), firsts, ends, 0 * ends], axis=1)
        found, present = windows.latest(samples.times, spans)
        distinct, which = np.unique(found[present], return_inverse=True)
        kind, values = kind_of(column), samples.values[distinct]
        with sparse.present_rows(column, out, present) as rows:
            rows[...] = (kind.load_stored(values) if kind.has_files else values)[which]
        return present

    def _steps_around(self, windows: Windows, has_final: bool) -> tuple[Ints, Ints]:
        """The steps from the last at or before each window to the first after it, and how many.

        They are `[B, T]`, in which a shorter row repeats its last.
        """
        first, last = self.draw.firsts[:, None], self.draw.stops[:, None] - (not has_final)
        goals, low, high = windows.extremes(), first.repeat(2, axis=1), last.repeat(2, axis=1)
        while (low < high).any():
            middle = (low + high + 1) // 2
            is_after = (self._gather_times(middle) > goals) & (low < high)
            low, high = np.where(is_after, low, middle), np.where(is_after, middle - 1, high)
        begin = np.minimum(low[:, :1], self.draw.stops[:, None] - 1)
        end = np.minimum(low.max(axis=1, keepdims=True) + 1, last)
        counts = (end - begin + 1)[:, 0]
        return np.minimum(begin + np.arange(counts.max()), end), counts

    def _allocate(self, shape: tuple[int, ...], empty: Allocate) -> Array:
        [out] = allocate({self.timed.name: self.timed.column}, shape, empty).values()
        return out

    def _gather_times(self, steps: Ints) -> Array:
        times = np.empty(steps.shape, self.timed.offsets.dtype)
        self._gather(steps, {CLOCK_COLUMN: times})
        return times

    def _gather(self, steps: Ints, outs: dict[str, Array], cache: bool = True) -> None:
        options = {"keys": self.timed.keys, "cache": cache, "threads": self.threads}
        self.source.gather(self.draw.state, self.draw.episodes, [steps], [outs], **options)
