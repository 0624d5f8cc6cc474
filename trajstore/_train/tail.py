"""The steps that a replay buffer has not yet committed, and the slices that end among them.

Each environment has a lane, in which its steps follow one another, with a place for the final
values after each episode. A position counts places from the lane's very first. Lanes reach a little
way back into what is committed, so a slice that crosses the seam is read from here alone.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from trajstore._arrays import Array, Bools, Ints, find
from trajstore._format.table import Table
from trajstore._train.slices import Window

Columns = dict[str, Array]

_NONE = np.empty(0, np.int64)
_LEAST_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class Tail:
    """A change gives a new one, which shares the lanes and writes only beyond the old's steps."""

    window: Window
    reach: int
    """How many steps before its last a slice may read."""
    lanes: Columns = field(default_factory=dict)
    """Each `[E, width, ...]`."""
    base: Ints = field(default_factory=lambda: _NONE)
    """For each lane: the position of its first place, of its next step, and of its episode."""
    cursor: Ints = field(default_factory=lambda: _NONE)
    origin: Ints = field(default_factory=lambda: _NONE)
    slices: Table = field(
        default_factory=lambda: Table(lane=_NONE, origin=_NONE, start=_NONE, episode=_NONE)
    )
    """In the order in which they came to be. `episode` is the writer's number."""
    ended: Table = field(default_factory=lambda: Table(episode=_NONE, stop=_NONE))
    committed_slices: int = 0
    committed_ends: int = 0
    """How many rows have left the front of each table."""

    @property
    def count(self) -> int:
        """Of all slices so far, committed or not."""
        return self.committed_slices + len(self.slices)

    def with_steps(self, steps: Columns, following: Columns, done: Bools, episode: Ints) -> Self:
        tail, is_step = self._with_room(steps, 2 * done.shape[1] + 1), episode >= 0
        ends = tail.cursor[:, None] + (is_step.astype(np.int64) + done).cumsum(axis=1)
        places = ends - is_step - done
        origins = np.concatenate([tail.origin[:, None], ends * done], axis=1)
        origins = np.maximum.accumulate(origins, axis=1)

        # What follows a step is in the next place, unless the next step is there.
        is_last = done | (is_step & (ends == ends[:, -1:]))
        for chosen, columns, later in ((is_last, following, 1), (is_step, steps, 0)):
            lane = chosen.nonzero()[0]
            at = places[chosen] - tail.base[lane] + later
            for name, rows in columns.items():
                tail.lanes[name][lane, at] = rows[chosen]

        origin = origins[:, :-1][is_step]
        added = Table(lane=lane, origin=origin, episode=episode[is_step])
        stops, is_done = places[is_step] - origin + 1, done[is_step]
        return replace(
            tail,
            cursor=ends[:, -1],
            origin=origins[:, -1],
            slices=tail.slices.extended(self._slices(added, stops, is_done)),
            ended=tail.ended.extended(Table(episode=added.episode[is_done], stop=stops[is_done])),
        )

    def _slices(self, steps: Table, stops: Ints, is_done: Bools) -> Table:
        """Those that end with each step and, after an episode's last, those that stick out."""
        window, starts = self.window, stops - self.window.length
        if window.after and is_done.any():
            rows = np.flatnonzero(is_done).repeat(window.after)
            beyond = starts[rows] + 1 + np.arange(len(rows)) % window.after
            steps, starts = steps.extended(steps.rows(rows)), np.concatenate([starts, beyond])
        counted = starts + window.before
        return steps.replace(start=starts).where((counted >= 0) & (counted % window.stride == 0))

    def with_reset(self, envs: Ints, episode: Ints) -> Self:
        if not self.lanes:
            return self
        stops = (self.cursor - self.origin)[envs]
        cursor, origin = self.cursor.copy(), self.origin.copy()
        origin[envs] = cursor[envs] = cursor[envs] + (stops > 0)
        ended = self.ended.extended(Table(episode=episode, stop=stops))
        return replace(self, cursor=cursor, origin=origin, ended=ended)

    def without(self, committed: Self) -> Self:
        ends = committed.committed_ends + len(committed.ended)
        return replace(
            self,
            slices=self.slices.window(committed.count - self.committed_slices),
            ended=self.ended.window(ends - self.committed_ends),
            committed_slices=committed.count,
            committed_ends=ends,
        )

    def _with_room(self, steps: Columns, places: int) -> Self:
        """With that many more places in each lane. New lanes leave out what no slice can need."""
        tail, envs = self, len(next(iter(steps.values())))
        if not self.lanes:
            zeros = np.zeros(envs, np.int64)
            tail = replace(self, base=zeros, cursor=zeros, origin=zeros)
        elif (self.cursor - self.base).max() + places <= next(iter(self.lanes.values())).shape[1]:
            return self
        oldest, slices = tail.cursor.copy(), tail.slices
        np.minimum.at(oldest, slices.lane, slices.origin + slices.start + self.window.length - 1)
        base = np.maximum(oldest - self.reach, tail.base)
        kept = int((tail.cursor - base).max()) + 1
        step_bytes = sum(rows[:, 0].nbytes for rows in steps.values())
        width = max((kept + places) * 3 // 2, _LEAST_BYTES // max(step_bytes, 1))
        lanes = {n: np.empty((envs, width, *x.shape[2:]), x.dtype) for n, x in steps.items()}
        for name, old in self.lanes.items():
            for shift in np.unique(base - tail.base).tolist():
                moved, which = old[:, shift : shift + kept], base - tail.base == shift
                lanes[name][which, : moved.shape[1]] = moved if which.all() else moved[which]
        return replace(tail, lanes=lanes, base=base)

    def locate(self, slices: Table) -> tuple[Ints, Ints]:
        """For some of `slices`: the place, among all lanes', of the episode's step 0; its stop."""
        width = next(iter(self.lanes.values())).shape[1]
        stops = (self.cursor - self.origin)[slices.lane]
        if len(self.ended):
            at, has_ended = find(self._ended_in_order.episode, slices.episode)
            stops[has_ended] = self._ended_in_order.stop[at[has_ended]]
        return slices.lane * width + slices.origin - self.base[slices.lane], stops

    @cached_property
    def _ended_in_order(self) -> Table:
        return self.ended.rows(self.ended.episode.argsort())

    def rows(self, name: str, places: Ints) -> Array:
        lanes = self.lanes[name]
        return lanes.reshape(lanes.shape[0] * lanes.shape[1], *lanes.shape[2:]).take(places, axis=0)
