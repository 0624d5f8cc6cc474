"""A priority for each slice of a dataset that may grow and shrink.

Slice k of an episode is the one that starts at `k * stride - before`, or up to a stride later if a
trim has moved the beginning. It has the leaf `origin + k` of a sum tree. An episode that outgrows
its leaves moves to twice as many at the end. When there are none left, everything is packed afresh.
"""

import numpy as np

from trajstore._arrays import Floats, Ints, find, ranges
from trajstore._format.table import Table
from trajstore._train.slices import Slices
from trajstore._train.sumtree import SumTree


class Priorities:
    """Holds each priority raised to the power alpha, here called its mass."""

    def __init__(self, slices: Slices) -> None:
        self.highest = 1.0
        self.slices = slices
        self.load(_extents(slices, 0), np.ones(slices.count))

    def save(self) -> tuple[Table, Floats]:
        """Each episode's `id` and its slices from `low` to `high`; and their masses, in order.

        It also packs the leaves as `load` would, so that both go on to draw the same slices.
        """
        held = self._held
        extents = Table(id=held.id, low=held.low, high=held.high)
        masses = self.tree.leaves[_leaves(held.origin, held.low, held.high)]
        self.load(extents, masses)
        return extents, masses

    def load(self, extents: Table, masses: Floats) -> None:
        """Take what `save` gave, perhaps for an earlier state of the dataset."""
        self._pack(extents, masses, 0)
        self._change(self._held.window(0, 0), self._held, _extents(self.slices, 0))

    def follow(self, slices: Slices) -> None:
        """Forget the slices that are gone, and give the new ones the highest priority so far."""
        if slices is not self.slices:
            start, stop = slices.episodes.overlap(self.slices.episodes)
            held, self.slices = self._held, slices
            others = held.rows(np.r_[:start, stop : len(held)]) if stop else held
            self._change(held.window(start, stop), others, _extents(slices, stop - start))

    def draw(self, fractions: Floats) -> tuple[Ints, Ints, Floats]:
        """The episode's position, the start and the mass at each fraction of the total mass."""
        leaves, window = self.tree.find(fractions), self.slices.window
        placed = self._placed.leaf.searchsorted(leaves, "right") - 1
        at = placed if self._is_packed else self._held.id.searchsorted(self._placed.id[placed])
        counted = leaves - self._held.origin[at] - self._held.low[at]
        starts = self.slices.spans.first[at] + counted * window.stride
        return at, starts, self.tree.leaves[leaves]

    def update(self, ids: Ints, starts: Ints, masses: Floats) -> None:
        """Addresses that are not among the slices, as after an eviction, are ignored."""
        held, window = self._held, self.slices.window
        if not len(held):
            return
        at = np.minimum(held.id.searchsorted(ids), len(held) - 1)
        counted, remainder = np.divmod(starts - self.slices.spans.first[at], window.stride)
        k = held.low[at] + counted
        is_live = (
            (held.id[at] == ids) & (k >= held.low[at]) & (k < held.high[at]) & (remainder == 0)
        )
        leaves = held.origin[at] + k
        if not is_live.all():
            leaves, masses = leaves[is_live], masses[is_live]
        self.tree.set(leaves, masses)
        self.highest = float(masses.max(initial=self.highest))

    def _pack(self, extents: Table, masses: Floats, more: int) -> None:
        counts = extents.high - extents.low
        leaves = counts.cumsum() - counts
        self.tree = SumTree(masses, (len(masses) + more) * 3 // 2)
        self._used = len(masses)
        self._held = extents.replace(origin=leaves - extents.low, limit=extents.high)
        self._placed = Table(leaf=leaves, id=extents.id)
        """Whose each range of leaves is or was, in the order of the leaves."""
        self._is_packed = True
        """Whether `_placed` has exactly the episodes of `_held`."""

    def _change(self, same: Table, old: Table, new: Table) -> None:
        """Of the episodes held, `same` stay as they are, and `old` give way to `new`."""
        at, found = find(old.id, new.id)
        before = {name: np.zeros(len(new), np.int64) for name in ("low", "high", "origin", "limit")}
        for name, column in before.items():
            column[found] = old.columns[name][at[found]]
        was = Table(**before)
        # The slices from `low` to `high` keep their mass. Others go, and the rest of `new` come.
        low = np.maximum(new.low, was.low)
        high = np.maximum(low, np.minimum(new.high, was.high))
        moves = ((new.high > was.limit) | (new.low < was.low)) & (new.high > new.low)
        sizes = np.where(moves, (new.high - new.low) * (1 + found), 0)
        if self._used + sizes.sum() > len(self.tree.leaves):
            held = self._held
            masses = self.tree.leaves[_leaves(held.origin, held.low, held.high)]
            self._pack(held, masses, 2 * int((new.high - new.low).sum()))
            return self._change(self._held.window(0, 0), self._held, _extents(self.slices, 0))

        changed = moves | (new.low != was.low) | (new.high != was.high)
        is_dirty = np.ones(len(old), dtype=bool)
        is_dirty[at[found & ~changed]] = False
        if not changed.any() and not is_dirty.any() and len(old) == len(new):
            return None
        leaves = self._used + sizes.cumsum() - sizes
        origin = np.where(moves, leaves - new.low, was.origin)
        kept = self.tree.leaves[_leaves(was.origin[changed], low[changed], high[changed])]
        dirty = old.rows(is_dirty)
        self.tree.set(_leaves(dirty.origin, dirty.low, dirty.high), 0.0)
        self.tree.set(_leaves(origin[changed], new.low[changed], new.high[changed]), self.highest)
        self.tree.set(_leaves(origin[changed], low[changed], high[changed]), kept)
        # The leaves below an episode's are another's, so one that reaches back gives up its own.
        limit = np.where(moves, new.low + sizes, np.where(new.low < was.low, 0, was.limit))
        self._held = same.extended(new.replace(origin=origin, limit=limit))
        self._placed = self._placed.extended(Table(leaf=leaves[moves], id=new.id[moves]))
        self._used += int(sizes.sum())
        self._is_packed = False
        return None


def _extents(slices: Slices, skip: int) -> Table:
    """The range of k in each episode but the first `skip`."""
    spans, window = slices.spans.window(skip), slices.window
    low = (spans.first + window.before) // window.stride
    return Table(id=slices.episodes.id[skip:], low=low, high=low + spans.end - spans.begin)


def _leaves(origin: Ints, low: Ints, high: Ints) -> Ints:
    return ranges(origin + low, high - low)
