"""Keeps a replay buffer's index and values in step with its writer and its store."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from trajstore._arrays import Ints, find
from trajstore._columns.schema import Schema
from trajstore._format.state import State
from trajstore._read.source import Source
from trajstore._system import Lock
from trajstore._train.replay_index import NONE, ReplayIndex
from trajstore._train.replay_values import ReplayValues
from trajstore._train.slices import Window
from trajstore._write.flusher import CommitPlan, Flusher, WriterChanges
from trajstore._write.step_buffer import ReplayBlock
from trajstore.errors import Error

_MOST_SINGLE_STEPS = 32  # More steps than these are indexed faster as a block.


class ReplayContents:
    """The steps of a replay buffer. Whoever uses them holds `lock`, and calls `catch_up` first."""

    def __init__(self, source: Source, window: Window, envs: int, first_key: int) -> None:
        self.lock = Lock()
        self.index = ReplayIndex(window, first_key)
        self.values = ReplayValues(source, self.index)
        self.is_torn = False
        """Whether an update was interrupted, as by Ctrl-C. The contents are then of no use."""
        self.own_schema: Schema = {}
        """The columns of the writer's steps."""
        self._running = np.full(envs, NONE)
        """The slot of each environment's latest episode."""
        self._time = 0
        """The writer's clock, as far as the index has its steps."""
        self._commit_points = [(0, 0, 0)]
        """Where a commit may end: (the writer's clock, `next_number`, `oldest_number`)."""
        self._state: State | None = None

    def catch_up(self, flusher: Flusher) -> None:
        """Take in the steps that were added, and the commits that were made."""
        if self.is_torn:
            flusher.take_changes(flusher.clock, 0)  # Discard the changes, which would pile up.
            return
        self.is_torn = True
        changes = flusher.take_changes(self._time, _MOST_SINGLE_STEPS)
        if self._state is None:
            self._follow(changes.state)
        self._take(changes)
        for step in changes.single_steps:
            slots = self._running.tolist()
            if not (self.index.has_room(slots) and self.values.has_room(slots)):
                self._take(flusher.take_changes(self._time, 0))
                break
            self.values.put_one(slots, *step)
            for slot in slots:
                self.index.append_one(slot)
            self._time += 1
        self.is_torn = False

    def _take(self, changes: WriterChanges) -> None:
        if changes.schema is not self.own_schema:
            self.own_schema = changes.schema
            self.values.schema = {**changes.schema, **changes.state.schema}
        for block in changes.blocks:
            self._add_block(block)
            point = self._time, self.index.next_number, self.index.oldest_number
            self._commit_points.append(point)
        self._time = max(self._time, changes.time)
        for time, ids in changes.commits:
            self._note_commit(time, ids)
        if changes.state is not self._state or changes.commits:
            self._follow(changes.state)

    def _add_block(self, block: ReplayBlock) -> None:
        """Index the steps of `block`, except the first ones that came singly."""
        index, episodes, envs = self.index, self.index.episodes, len(self._running)
        skipped = max(self._time - block.time, 0)
        self._time = block.time + block.episode.shape[1]
        time, env = (block.episode[:, skipped:].T >= 0).nonzero()
        if not len(time):
            return
        time += skipped
        writer_ids, first, which = np.unique(block.episode[env, time], True, True)
        slots = self._running[writer_ids % envs]
        new = np.flatnonzero((slots == NONE) | (episodes.writer_id[slots] != writer_ids))
        if len(new):
            new = new[first[new].argsort()]
            zeros = np.zeros(len(new), np.int64)
            slots[new] = index.begin(writer_ids[new] % envs, zeros, zeros - index.window.before)
            episodes.writer_id[slots[new]] = writer_ids[new]
            self._running[writer_ids[new] % envs] = slots[new]  # The latest is assigned last.
        last = np.zeros_like(slots)
        np.maximum.at(last, which, np.arange(len(which)))
        ends = env[last], time[last]
        episodes.complete[slots] = block.done[ends]
        self.values.check_budget(self.own_schema)
        self.values.put_steps(index.next_number, {n: x[env, time] for n, x in block.steps.items()})
        self.values.put_finals(slots, {n: x[ends] for n, x in block.following.items()})
        index.append(slots[which])
        index.evict()

    # Commits.

    def plan_commit(self, flusher: Flusher, time: int) -> CommitPlan:
        """For the commit of the steps up to `time`: evict what the buffer had evicted by then."""
        with self.lock:
            self.catch_up(flusher)
            if self.is_torn:
                return CommitPlan()
            episodes, (_, end, oldest) = self.index.episodes, self._commit_point_at(time)
            self._allow_eviction(oldest)
            slots = self.index.stops_among(self.values.committed_stop, end)[0]
            slots = slots[episodes.public_id[slots].argsort()]
            cut = np.flatnonzero((episodes.is_used > 0) & (episodes.evictable_stop > 0))
            columns = episodes.writer_id, episodes.store_id, episodes.evictable_stop
            evictions = np.stack([column[cut] for column in columns], 1)
            return CommitPlan(episodes.writer_id[slots].tolist(), evictions.tolist())

    def _commit_point_at(self, time: int) -> tuple[int, int, int]:
        del self._commit_points[: bisect_right(self._commit_points, time, key=itemgetter(0)) - 1]
        return self._commit_points[0]

    def _allow_eviction(self, oldest: int) -> None:
        slots, stops = self.index.stops_among(self.index.oldest_in_store, oldest)
        self.index.episodes.evictable_stop[slots] = stops

    def _note_commit(self, time: int, ids: Mapping[int, int]) -> None:
        """The store has the steps up to `time`, and `ids` maps writer ids to store ids."""
        episodes, (_, end, oldest) = self.index.episodes, self._commit_point_at(time)
        slots, stops = self.index.stops_among(self.values.committed_stop, end)
        is_own = episodes.writer_id[slots] != NONE
        slots = slots[is_own]
        episodes.stored_stop[slots] = stops[is_own]
        episodes.store_id[slots] = [ids[x] for x in episodes.writer_id[slots].tolist()]
        self.values.committed_stop = max(self.values.committed_stop, end)
        self.index.oldest_in_store = max(self.index.oldest_in_store, oldest)

    def _follow(self, state: State) -> None:
        """Take in what other handles have added to the store, or removed from it."""
        index, values, episodes = self.index, self.values, self.index.episodes
        if self._state and state.last_edit != self._state.last_edit:
            values.keep_only_uncommitted()
        self._state = values.state = state
        values.schema = {**self.own_schema, **state.schema}
        index.capacity = state.capacity or math.inf
        theirs = state.index.episodes
        slots = np.flatnonzero((episodes.is_used > 0) & (episodes.store_id != NONE))
        at, is_found = find(theirs.id, episodes.store_id[slots])
        firsts, stops = episodes.stored_stop[slots], episodes.stop[slots]
        firsts[is_found] = np.minimum(theirs.start[at[is_found]], stops[is_found])
        is_short = is_found.copy()
        is_short[is_found] = theirs.stop[at[is_found]] < episodes.stored_stop[slots[is_found]]
        stops[is_short] = theirs.stop[at[is_short]]
        if (has_lost := (firsts > episodes.first[slots]) | is_short).any():
            index.shrink(slots[has_lost], firsts[has_lost], stops[has_lost])
            episodes.stored_stop[slots[is_short]] = episodes.stop[slots[is_short]]
        episodes.store_id[slots[~is_found]] = NONE

        known = np.full(len(theirs), NONE)
        known[at[is_found]] = slots[is_found]
        self._add_stored(state, known)
        index.evict()
        is_stored = (episodes.is_used > 0) & (episodes.stored_stop == episodes.stop)
        if np.count_nonzero(is_stored) == np.count_nonzero(episodes.is_used):
            self._allow_eviction(index.oldest_number)
            values.committed_stop, index.oldest_in_store = index.next_number, index.oldest_number
        is_gone = is_stored & (episodes.store_id == NONE)
        is_gone &= episodes.last_number < index.oldest_in_store
        is_gone[self._running[self._running != NONE]] = False
        values.drop_finals(np.flatnonzero(is_gone if values.keeps_all else is_stored))
        index.forget(np.flatnonzero(is_gone))

    def _add_stored(self, state: State, slots: Ints) -> None:
        """Index the store's steps that are new. `slots` are those of its episodes, or NONE."""
        index, episodes, theirs = self.index, self.index.episodes, state.index.episodes
        if len(new := theirs.rows(is_new := slots == NONE)):
            lanes = np.full(len(new), len(self._running))
            public_id, first_starts = index.next_public_id, index.window.starts(new)[0]
            slots[is_new] = begun = index.begin(lanes, new.start, first_starts)
            episodes.store_id[begun] = new.id
            episodes.public_id[begun] = new.id + max(public_id - int(new.id[0]), 0)
            index.next_public_id = int(episodes.public_id[begun[-1]]) + 1
        if not index.next_number:
            index.next_public_id = max(index.next_public_id, state.next_episode)
        grown = np.flatnonzero(theirs.stop > episodes.stop[slots])
        if len(grown):
            slots, begin = slots[grown], index.next_number
            episodes.complete[slots] = theirs.complete[grown]
            episodes.stored_stop[slots] = theirs.stop[grown]
            added = slots.repeat(theirs.stop[grown] - episodes.stop[slots])
            self.values.skip(len(added))
            index.append(added)
            self._load(begin)

    def _load(self, begin: int) -> None:
        try:
            self.values.load(begin)
        except Error:  # The draw that needs those steps will say what is wrong.
            self.values.keep_only_uncommitted()

    # Checkpoints.

    def save(self) -> dict[str, Any]:
        """Every step must be committed."""
        return {"index": self.index.save(), "running": self._running, "time": self._time}

    def load(self, saved: dict[str, Any], state: State) -> None:
        """Go on from `save`. `state` has the steps that the store had then."""
        index = self.index
        index.load(saved["index"])
        index.episodes.final_row[:] = NONE
        index.capacity = state.capacity or math.inf
        self._running, self._time = saved["running"], saved["time"]
        self._commit_points = [(self._time, index.next_number, index.oldest_number)]
        self.values.state, self.values.committed_stop = state, index.next_number
        self._load(0)
        self._follow(state)
