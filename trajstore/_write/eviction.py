"""Which steps a commit must evict to keep a store within its capacity.

Ended episodes go whole, oldest first, and running ones are spared. But where many environments
fill much of the store with running episodes, that would leave a learner too few endings. Then the
oldest steps go, whichever episodes they belong to.
"""

import heapq
from bisect import bisect_left
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from trajstore._arrays import Bools, Ints, find
from trajstore._format.header import is_recording
from trajstore._format.index import Change
from trajstore._format.state import State
from trajstore._format.table import Table

_CROWDED = 1 / 4  # Running episodes are spared until they fill this share of the capacity.
_FIRST_LOOK = 64  # How many of the oldest episodes are considered at first.


class Evictions(NamedTuple):
    """The ids of the episodes that go, and the (id, new first step) of those that are cut."""

    removed: tuple[int, ...] = ()
    trimmed: tuple[tuple[int, int], ...] = ()


def evictions(
    state: State,
    added: Table,
    capacity: int,
    writer: str | None,
    running: Collection[int],
    evictable: Mapping[int, int],
) -> Evictions:
    """What must go if `writer` adds these pieces. It will continue the `running` episodes.

    `evictable` is a replay buffer's own choice, as in `Transaction`. It holds if it is enough.
    """
    excess = state.index.num_steps + int(added.length.sum()) - capacity
    if excess <= 0:
        return Evictions()
    listed, spared = list(running), list(running)
    for name, record in state.writers.items():
        if name != writer:
            listed += record.running
            spared += record.running if is_recording(name, record) else ()
    spared_ids = np.unique(np.array(spared, np.int64))
    index, _ = state.index.apply(Change(added=added, seals=False))

    if evictable:
        episodes = index.episodes_of(np.array(sorted(evictable), np.int64))
        firsts = np.array([evictable[episode] for episode in episodes.id.tolist()], np.int64)
        firsts = firsts.clip(episodes.start, episodes.stop)
        if (firsts - episodes.start).sum() >= excess:
            return _up_to(episodes, firsts, listed)

    # Only the oldest episodes are considered. The search widens until the last is untouched.
    count = _FIRST_LOOK + 2 * len(spared)
    while True:
        oldest = index.oldest(count)
        episodes = index.episodes_of(np.union1d(oldest, spared_ids))
        is_running = find(spared_ids, episodes.id)[1]
        lost = _steps_lost(episodes, is_running, capacity, excess)
        firsts = episodes.start + lost
        if len(oldest) < count or not firsts[~is_running][-1]:
            break
        count *= 4
    return _up_to(episodes, firsts, listed)


def _up_to(episodes: Table, firsts: Ints, listed: list[int]) -> Evictions:
    """Evict the steps before `firsts`. Some writer has the `listed` episodes as running."""
    # A running episode is trimmed but never removed, or its writer would drop its later steps.
    is_removed = (firsts == episodes.stop) & ~np.isin(episodes.id, listed)
    is_trimmed = (firsts > episodes.start) & ~is_removed
    trimmed = zip(episodes.id[is_trimmed].tolist(), firsts[is_trimmed].tolist(), strict=True)
    return Evictions(tuple(episodes.id[is_removed].tolist()), tuple(trimmed))


def _steps_lost(episodes: Table, is_running: Bools, capacity: int, excess: int) -> Ints:
    """How many of its first steps each episode loses."""
    lengths = episodes.stop - episodes.start
    is_cut = episodes.is_cut
    is_partial = is_running | is_cut
    if is_partial.sum() > 1 and lengths[is_partial].sum() > _CROWDED * capacity:
        times = _start_times(lengths, is_running, is_cut, capacity + excess)
        return _oldest_steps(times, lengths, excess)

    ended = np.flatnonzero(~is_running)
    victims = ended[: lengths[ended].cumsum().searchsorted(excess) + 1]
    lost = np.zeros_like(lengths)
    lost[victims] = lengths[victims]
    surplus = int(lost.sum()) - excess
    if surplus < 0:  # A running episode is longer than the capacity.
        lost[is_running] = np.minimum(-surplus, lengths[is_running])
    elif len(victims) == len(lengths) or is_cut[victims[-1]]:
        # Removing the only episode, or one so long that it was cut, could leave nothing to draw.
        lost[victims[-1]] -= surplus
    return lost


def _start_times(lengths: Ints, is_running: Bools, is_cut: Bools, total: int) -> Ints:
    """An estimate of when each episode began, as if some environments had run side by side.

    The log keeps no time for a step, but ids are in the order in which episodes began. So with one
    environment (a lane) for each running episode, each began when a lane fell free. That is exact
    for the environments of one writer, and near enough for several writers.
    """
    lanes = max(1, int(is_running.sum()))
    latest = total // max(lanes, int(is_cut.sum()))  # Some lanes may be between two episodes.
    times = np.where(is_running, latest - lengths, 0)
    # Cut episodes begin at the oldest step. A lane with a running one never falls free.
    lanes -= int((is_cut & is_running).sum())
    busy_until = sorted(lengths[is_cut & ~is_running].tolist())
    now = 0
    for at in np.flatnonzero(~is_cut).tolist():
        while len(busy_until) >= max(1, lanes):
            now = heapq.heappop(busy_until)
        if is_running[at]:
            lanes -= 1
        else:
            times[at] = now
            heapq.heappush(busy_until, now + int(lengths[at]))
    return times


def _oldest_steps(times: Ints, lengths: Ints, count: int) -> Ints:
    """How many of the `count` oldest steps each episode has."""

    def steps_before(time: int) -> Ints:
        return (time - times).clip(0, lengths)

    moments = range(times.min(), (times + lengths).max() + 1)
    cutoff = moments.start + bisect_left(moments, count, key=lambda time: steps_before(time).sum())
    lost = steps_before(cutoff - 1)
    at_cutoff = np.flatnonzero(steps_before(cutoff) > lost)
    lost[at_cutoff[: count - lost.sum()]] += 1
    return lost
