"""Prioritized experience replay over slices: a sum tree, its map to slices, and the sampler."""

import math
from collections.abc import Mapping, Sequence
from itertools import compress, pairwise
from typing import Any

import numpy as np

from trajstore._arrays import Bools, Floats, Ints, as_array, find, integers, ranges, run_starts
from trajstore._format import compiled
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._system import Lock
from trajstore._train.batch import check_fits
from trajstore._train.datasets import BatchDataset
from trajstore._train.mixture import check_sources
from trajstore._train.sampler import SliceSampler
from trajstore._train.slices import DatasetSnapshot, Picks, Slices, pick_members, rows_by_source
from trajstore._train.where import ChosenSlices
from trajstore.errors import ArgumentError

_Groups = Sequence[tuple[int, Ints | slice]]
"""Each member of a mixture that has a part in a batch, with its rows."""

_FAN_BITS = 4
_FAN = 1 << _FAN_BITS  # NumPy's cost is per call, so a wide, shallow tree beats a binary one.
_TOP = 4096  # The most nodes in the top level, which is searched whole.
_JUST_UNDER = 1 - 2**-52

_PRIORITY_BYTES = 40
_MAX_MASS = 1e290  # So that any number of masses has a finite sum.


class SumTree:
    """A tree of sums, for drawing leaves in proportion to weights that change.

    Sums are always recomputed from their children, so rounding errors never build up.
    """

    def __init__(self, weights: Floats, room: int) -> None:
        """`weights` are the first leaves, and zeros follow up to at least `room`."""
        depth = 0
        while room > _TOP << (_FAN_BITS * depth):
            depth += 1
        unit = _FAN**depth
        self.leaves = np.zeros(max(1, -(-room // unit)) * unit)
        self.leaves[: len(weights)] = weights
        self._levels = [self.leaves]
        for _ in range(depth):
            self._levels.append(_sums(self._levels[-1].reshape(-1, _FAN)))

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, slots: Ints, weights: Floats | float) -> None:
        if compiled.IN_USE:
            each = np.empty(len(slots))
            each[:] = weights
            compiled._native.set_leaves(self._levels, np.ascontiguousarray(slots, np.int64), each)
            return
        self.leaves[slots] = weights
        for children, parents in pairwise(self._levels):
            slots = slots >> _FAN_BITS
            if len(slots) > _TOP:  # Whole ranges were set, so most parents repeat.
                slots = slots[run_starts(slots)]
            parents[slots] = _sums(children.reshape(-1, _FAN).take(slots, 0))

    def find(self, fractions: Floats) -> Ints:
        """The leaf at each fraction, from 0 to 1, of the total. Its weight is never 0.

        At each level we take the first child whose running sum exceeds what is left of the target.
        Rounding may leave more than the children hold, so the target is kept just under their sum.
        """
        if compiled.IN_USE:
            found = np.empty(len(fractions), np.int64)
            compiled._native.find_leaves(self._levels, found, np.array(fractions, np.float64))
            return found
        sums = np.zeros(len(self._levels[-1]) + 1)
        self._levels[-1].cumsum(out=sums[1:])
        left = np.minimum(fractions, _JUST_UNDER) * sums[-1]
        slots: Ints = sums.searchsorted(left, "right") - 1
        left -= sums[slots]
        rows = np.arange(0, len(slots) * (_FAN + 1), _FAN + 1)
        sums = np.zeros((len(slots), _FAN + 1))
        for level in self._levels[-2::-1]:
            level.reshape(-1, _FAN).take(slots, 0).cumsum(1, out=sums[:, 1:])
            np.minimum(left, sums[:, -1] * _JUST_UNDER, out=left)
            child = (sums > left[:, None]).argmax(1) - 1
            left -= sums.take(rows + child)
            slots = (slots << _FAN_BITS) + child
        return slots


def _sums(rows: Floats) -> Floats:
    sums: Floats = np.einsum("ij->i", rows)  # Several times faster than `sum` on short rows.
    return sums


class SliceMasses:
    """The *mass* of each slice of a dataset that may grow and shrink: its priority ** alpha.

    Slice k of an episode starts at `k * stride - lead`, or up to a stride later if a trim has
    moved the beginning. Its mass is the leaf `origin + k` of a sum tree. An episode that outgrows
    its range of leaves moves to a range of twice the size, after the last one in use. When the tree
    has no room left, all ranges are packed into a new tree.

    A slice that `where` leaves out has a leaf too, of mass 0, so k does not depend on that column.
    """

    def __init__(self, slices: Slices) -> None:
        self.highest = 1.0
        self.slices = slices
        self._last_stop = int(slices.episodes.stop.max(initial=0))
        """No episode that the dataset has had went on beyond this step."""
        self._shrunk_ids = range(0)
        """Covers the ids of all episodes that have lost a slice."""
        self.load(_extents(slices, 0), np.ones(slices.unfiltered.count))

    def save(self) -> tuple[Table, Floats]:
        """A table of each episode's `id` and its slices `low` to `high`, and all their masses.

        Saving packs the leaves as `load` does, so that a saved and a loaded copy draw the same
        slices.
        """
        self._set_left_out(self.highest)  # `where` may choose them by the time they are loaded.
        episodes = self._episodes
        extents = Table(id=episodes.id, low=episodes.low, high=episodes.high)
        masses = self.tree.leaves[_leaf_indices(episodes.origin, episodes.low, episodes.high)]
        self.load(extents, masses)
        return extents, masses

    def load(self, extents: Table, masses: Floats) -> None:
        """Restore what `save` returned, perhaps for an earlier state of the dataset."""
        self._pack(extents, masses, 0)
        self._replace_all()
        self._set_left_out(0.0)

    def catch_up(self, slices: Slices) -> None:
        """Forget the slices that are gone, and give the new ones the highest priority so far."""
        if slices is not self.slices:
            start, stop = self.slices.unchanged_in(slices.episodes)
            episodes = self._episodes
            others = np.r_[:start, stop : len(episodes)]
            self._note_changes(others, slices.unfiltered, stop - start)
            older = self.slices
            self._set_left_out(self.highest, skip_same_in=slices)
            self.slices = slices
            added = _extents(slices, stop - start)
            self._replace_episodes(episodes.window(start, stop), episodes.rows(others), added)
            self._set_left_out(0.0, skip_same_in=older)

    def _set_left_out(self, mass: float, skip_same_in: Slices | None = None) -> None:
        """Set the mass of the slices that `where` leaves out.

        An episode is skipped if `where` chose the same slices of it in `skip_same_in`.
        """
        slices, episodes = self.slices, self._episodes
        if not isinstance(slices, ChosenSlices):
            return
        is_touched = np.ones(len(episodes), bool)
        if isinstance(skip_same_in, ChosenSlices) and skip_same_in.key == slices.key:
            is_touched = ~_are_in(slices.unfiltered, skip_same_in.unfiltered)
        runs = slices.runs.rows(is_touched[slices.runs.episode])
        nth = (runs.first - slices.spans.first[runs.episode]) // slices.window.stride
        chosen = ranges((episodes.origin + episodes.low)[runs.episode] + nth, runs.end - runs.begin)
        masses, touched = self.tree.leaves[chosen], episodes.rows(is_touched)
        self.tree.set(_leaf_indices(touched.origin, touched.low, touched.high), mass)
        self.tree.set(chosen, masses)

    def _note_changes(self, rows: Ints, newer: Slices, skip: int) -> None:
        """Compare some `rows` of the episodes with those of `newer` after its first `skip`."""
        self._last_stop = int(newer.episodes.stop[skip:].max(initial=self._last_stop))
        ids, old = self.slices.episodes.id[rows], self.slices.unfiltered.spans.rows(rows)
        at, is_whole = find(newer.episodes.id, ids)
        old, new = old.rows(is_whole), newer.spans.rows(at[is_whole])
        is_whole[is_whole] = (new.first == old.first) & (new.end - new.begin >= old.end - old.begin)
        if not is_whole.all():
            bounds = [*ids[~is_whole][[0, -1]], *self._shrunk_ids[:1], *self._shrunk_ids[-1:]]
            self._shrunk_ids = range(min(bounds), max(bounds) + 1)

    def draw(self, fractions: Floats) -> tuple[Ints, Ints, Floats]:
        """The episode's position, the start and the mass at each fraction of the total mass."""
        leaves, window = self.tree.find(fractions), self.slices.window
        owner = self._owners.leaf.searchsorted(leaves, "right") - 1
        at = owner if self._is_packed else self._episodes.id.searchsorted(self._owners.id[owner])
        nth = leaves - self._episodes.origin[at] - self._episodes.low[at]
        starts = self.slices.spans.first[at] + nth * window.stride
        return at, starts, self.tree.leaves[leaves]

    def locate(self, ids: Ints, starts: Ints, masses: Floats, state: State) -> tuple[Ints, Floats]:
        """The leaves of the slices that still exist, and the `masses` that go with those.

        Raises for an address that cannot have been a slice. `state` is that of the dataset.
        """
        episodes, window = self._episodes, self.slices.window
        if not len(episodes):
            self._check_were_slices(ids, starts, state)
            return ids[:0], masses[:0]
        at = np.minimum(episodes.id.searchsorted(ids), len(episodes) - 1)
        nth, remainder = np.divmod(starts - self.slices.spans.first[at], window.stride)
        k = episodes.low[at] + nth
        is_live = (episodes.id[at] == ids) & (nth >= 0) & (k < episodes.high[at]) & (remainder == 0)
        leaves = episodes.origin[at] + k
        if not is_live.all():
            self._check_were_slices(ids[~is_live], starts[~is_live], state)
        if isinstance(self.slices, ChosenSlices):  # The column may have changed since the draw.
            is_live &= self.slices.has(at, starts)
        return leaves[is_live], masses[is_live]

    def _check_were_slices(self, ids: Ints, starts: Ints, state: State) -> None:
        """A record of each lost slice would grow without end, so this checks only their bounds."""
        is_deleted = (ids >= 0) & (ids < state.next_episode) & ~state.index.contains(ids)
        has_shrunk = (ids >= self._shrunk_ids.start) & (ids < self._shrunk_ids.stop)
        is_start = (starts >= -self.slices.window.lead) & (starts < self._last_stop)
        was_slice = (is_deleted | has_shrunk) & is_start
        if not was_slice.all():
            row = was_slice.argmin()
            raise ArgumentError(
                f"the dataset has never had a slice at step {starts[row]} of episode {ids[row]}: "
                "call update(batch['_episode'], batch['_start'], priorities)"
            )

    def set_masses(self, leaves: Ints, masses: Floats) -> None:
        self.tree.set(leaves, masses)
        self.highest = float(masses.max(initial=self.highest))

    def _pack(self, extents: Table, masses: Floats, more: int) -> None:
        """Make a new tree that holds `masses` without gaps, and has room for `more`."""
        counts = extents.high - extents.low
        leaves = counts.cumsum() - counts
        self.tree = SumTree(masses, (len(masses) + more) * 3 // 2)
        self._used = len(masses)
        self._episodes = extents.replace(origin=leaves - extents.low, limit=extents.high)
        """For each episode: it has the slices k from `low` to `high`, and leaves up to `limit`."""
        self._owners = Table(leaf=leaves, id=extents.id)
        """For each range of leaves, in order: its first `leaf`, and the episode that had it."""
        self._is_packed = True
        """Whether `_owners` has exactly the episodes of `_episodes`."""

    def _replace_all(self) -> None:
        """Match every episode to `slices`, keeping the masses of the slices that remain."""
        none = self._episodes.window(0, 0)
        self._replace_episodes(none, self._episodes, _extents(self.slices, 0))

    def _replace_episodes(self, same: Table, old: Table, new: Table) -> None:
        """Keep the episodes `same`, and replace the episodes `old` by the extents `new`."""
        at, found = find(old.id, new.id)
        before = {name: np.zeros(len(new), np.int64) for name in ("low", "high", "origin", "limit")}
        for name, column in before.items():
            column[found] = old.columns[name][at[found]]
        was = Table(**before)
        # The slices from `low` to `high` keep their mass. All others are removed or are new.
        low = np.maximum(new.low, was.low)
        high = np.maximum(low, np.minimum(new.high, was.high))
        moves = ((new.high > was.limit) | (new.low < was.low)) & (new.high > new.low)
        sizes = np.where(moves, (new.high - new.low) * (1 + found), 0)
        if self._used + sizes.sum() > len(self.tree.leaves):
            episodes = self._episodes
            masses = self.tree.leaves[_leaf_indices(episodes.origin, episodes.low, episodes.high)]
            self._pack(episodes, masses, 2 * int((new.high - new.low).sum()))
            return self._replace_all()

        changed = moves | (new.low != was.low) | (new.high != was.high)
        is_stale = np.ones(len(old), dtype=bool)
        is_stale[at[found & ~changed]] = False
        if not changed.any() and not is_stale.any() and len(old) == len(new):
            return None
        leaves = self._used + sizes.cumsum() - sizes
        origin = np.where(moves, leaves - new.low, was.origin)
        kept = self.tree.leaves[_leaf_indices(was.origin[changed], low[changed], high[changed])]
        stale = old.rows(is_stale)
        self.tree.set(_leaf_indices(stale.origin, stale.low, stale.high), 0.0)
        renewed = _leaf_indices(origin[changed], new.low[changed], new.high[changed])
        self.tree.set(renewed, self.highest)
        self.tree.set(_leaf_indices(origin[changed], low[changed], high[changed]), kept)
        # The leaves before an episode's range are another episode's. So an episode whose `low`
        # has fallen gives up its range.
        limit = np.where(moves, new.low + sizes, np.where(new.low < was.low, 0, was.limit))
        self._episodes = same.extended(new.replace(origin=origin, limit=limit))
        self._owners = self._owners.extended(Table(leaf=leaves[moves], id=new.id[moves]))
        self._used += int(sizes.sum())
        self._is_packed = False
        return None


def _are_in(slices: Slices, other: Slices) -> Bools:
    """Which episodes of `slices` are in `other` too, with the same steps and slices."""
    episodes, others = (
        x.episodes.replace(slices=x.spans.end - x.spans.begin) for x in (slices, other)
    )
    at, is_same = find(others.id, episodes.id)
    for name in ("start", "stop", "complete", "is_cut", "slices"):
        is_same[is_same] = episodes.columns[name][is_same] == others.columns[name][at[is_same]]
    return is_same


def _extents(slices: Slices, skip: int) -> Table:
    """The `id` of each episode but the first `skip`, and the range of its slices' k."""
    spans, window = slices.unfiltered.spans.window(skip), slices.window
    low = (spans.first + window.lead) // window.stride
    return Table(id=slices.episodes.id[skip:], low=low, high=low + spans.end - spans.begin)


def _leaf_indices(origin: Ints, low: Ints, high: Ints) -> Ints:
    return ranges(origin + low, high - low)


class PrioritizedSampler(SliceSampler):
    """Draws each slice with a chance proportional to `priority ** alpha`.

    Batches get `_weight`, float32 `[B]`: `chance ** -beta`, scaled so that the batch's largest is
    1. A new slice has the highest priority so far, at first 1. Each rank keeps priorities of its
    own, which take 8 to 40 bytes a slice, also for the slices that `where` leaves out. The sampler
    is thread-safe. A `SliceLoader` does not draw ahead with it, so each draw sees the last update.

    In a `Mixture` with weights, priorities act within each member's share, and `_weight` does not
    correct for the shares. In a `Mixture` without weights, priorities set the shares too.

    Args:
        dataset, batch_size, seed, num_batches, follow, rank, world_size: As for `SliceSampler`.
        alpha: How much priorities count. With 0, all slices whose priority is above 0 are
            equally likely.
        beta: How much `_weight` corrects for the unequal chances. With 1, it does so in full.
    """

    _can_prefetch = False  # The next draw must see this batch's update.
    _name = "PrioritizedSampler"
    _has_global_batches = False  # Each rank has priorities of its own.

    def __init__(
        self,
        dataset: BatchDataset,
        batch_size: int,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        seed: int = 0,
        num_batches: int | None = None,
        follow: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            seed=seed,
            num_batches=num_batches,
            follow=follow,
            rank=rank,
            world_size=world_size,
        )
        self._alpha, self.beta = check_exponent("alpha", alpha), beta
        members = dataset._snapshot.population.members
        count = sum(slices.unfiltered.count for slices in members)
        check_fits(count, _PRIORITY_BYTES, "For priorities, lower pad or raise stride")
        self._members = [SliceMasses(slices) for slices in members]
        self._lock = Lock()

    @property
    def beta(self) -> float:
        """The exponent of `_weight`. Set it to anneal."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._beta = check_exponent("beta", beta)

    def update(self, episode_ids: Any, starts: Any, priorities: Any, sources: Any = None) -> None:
        """Set the priorities of slices, each `[B]`. Those deleted since their draw are ignored.

        A slice of priority 0 is never drawn. A `Mixture` needs `sources`: the batch's `_source`.

        Args:
            episode_ids, starts: A batch's `_episode` and `_start`.
            priorities: Finite numbers of at least 0, such as the sizes of the TD errors.
        """
        ids, starts = integers("episode_ids", episode_ids), integers("starts", starts)
        if len(starts) != len(ids):
            raise ArgumentError(
                f"got {len(ids)} episode ids and {len(starts)} starts: each slice needs both"
            )
        masses = masses_of(priorities, len(ids), self._alpha)
        if sources is None and len(self._members) > 1:
            raise ArgumentError("the slices of a Mixture need sources=batch['_source']")
        groups: _Groups = [(0, slice(None))]
        if sources is not None:
            groups = rows_by_source(check_sources(sources, len(ids), len(self._members)))
        with self._lock:
            try:
                self._update(self._dataset._snapshot, groups, ids, starts, masses)
            except ArgumentError:
                if not self._follow:
                    raise
                # A worker may have replaced evicted slices by some that are newer than the dataset.
                self._update(self._dataset.refresh()._snapshot, groups, ids, starts, masses)

    def _update(
        self, snapshot: DatasetSnapshot, groups: _Groups, ids: Ints, starts: Ints, masses: Floats
    ) -> None:
        """Check every member's addresses before any mass is set."""
        self._catch_up(snapshot)
        changes = []
        for index, rows in groups:
            member, state = self._members[index], snapshot.selections[index].state
            changes.append((member, *member.locate(ids[rows], starts[rows], masses[rows], state)))
        for member, leaves, live_masses in changes:
            member.set_masses(leaves, live_masses)

    def state_dict(self) -> dict[str, Any]:
        """The sampler's progress, with `beta` and every priority: 8 bytes a slice."""
        from_numpy, saved = self._dataset._framework.from_numpy, []
        with self._lock:
            self._catch_up(self._dataset._snapshot)
            for member in self._members:
                extents, masses = member.save()
                arrays = extents.columns | {"masses": masses}
                copies = {name: from_numpy(array.copy()) for name, array in arrays.items()}
                saved.append(copies | {"highest": member.highest})
        return super().state_dict() | {"beta": self._beta, "priorities": saved}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.beta = state["beta"]
        with self._lock:
            self._catch_up(self._dataset._snapshot)
            for member, saved in zip(self._members, state["priorities"], strict=True):
                member.highest = saved["highest"]
                extents = {name: as_array(saved[name]).copy() for name in ("id", "low", "high")}
                member.load(Table(**extents), as_array(saved["masses"]))

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {"alpha": self._alpha}

    def _catch_up(self, snapshot: DatasetSnapshot) -> None:
        for member, slices in zip(self._members, snapshot.population.members, strict=True):
            member.catch_up(slices)

    def _pick_random(self, snapshot: DatasetSnapshot, uniforms: Floats) -> Picks:
        with self._lock:
            self._catch_up(snapshot)
            totals = [member.tree.total for member in self._members]
            weights = snapshot.population.weights
            needed = compress(totals, weights) if weights else [any(totals)]
            if not all(needed):
                raise ArgumentError("there is nothing to draw: every priority of a dataset is 0")
            source, fractions = pick_members(uniforms[:, 0], weights or totals), uniforms[:, 2]
            if len(self._members) == 1:
                positions, starts, masses = self._members[0].draw(fractions)
            else:
                positions, starts = np.empty_like(source), np.empty_like(source)
                masses = np.empty(len(source))
                for index, rows in rows_by_source(source):
                    member = self._members[index]
                    positions[rows], starts[rows], masses[rows] = member.draw(fractions[rows])
                    if weights:  # The members' shares are intended, so `_weight` ignores them.
                        masses[rows] *= member.slices.count / totals[index]
        return Picks(source, positions, starts, (masses.min() / masses) ** self._beta)


def masses_of(priorities: Any, count: int, alpha: float) -> Floats:
    """Check a user's priorities for `count` slices, and raise them to the power `alpha`."""
    given = as_array(priorities).astype(np.float64)
    if given.shape not in ((), (count,), (count, 1)):
        raise ArgumentError(
            f"got {count} slices and priorities of shape {given.shape}: give one for each slice"
        )
    given = given.reshape(-1) if given.ndim else given.repeat(count)
    limit = _MAX_MASS ** (1 / max(alpha, 1))
    if count and not 0 <= given.min() <= given.max() < limit:
        bad = given[~((given >= 0) & (given < limit))][0]
        raise ArgumentError(f"a priority must be finite and not negative, but one is {bad}")
    return given**alpha if alpha else np.sign(given)


def check_exponent(name: str, value: Any) -> float:
    if not isinstance(value, int | float | np.number) or not 0 <= value < math.inf:
        raise ArgumentError(f"{name} must be a number of at least 0, not {value!r}")
    return float(value)
