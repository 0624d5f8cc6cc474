"""`Priorities`, and the priority of each key of a replay buffer."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trajstore._arrays import Floats, Ints
from trajstore._train.priorities import SumTree, check_exponent, masses_of
from trajstore._train.replay_index import ReplayIndex
from trajstore.errors import ArgumentError


@dataclass(frozen=True)
class Priorities:
    """For a `ReplayBuffer`: draws each slice with a chance proportional to `priority ** alpha`.

    Batches get `_weight`, float32 `[B]`: `chance ** -beta`, scaled so that the batch's largest is
    1. A new slice has the highest priority so far, at first 1.

    Args:
        alpha, beta: As for `PrioritizedSampler`. Set `buffer.beta` to anneal.
    """

    alpha: float = 0.6
    beta: float = 0.4

    def __post_init__(self) -> None:
        for name in ("alpha", "beta"):
            object.__setattr__(self, name, check_exponent(name, getattr(self, name)))


class KeyMasses:
    """The mass, `priority ** alpha`, of each key. Key k is the leaf `k % size` of a sum tree.

    The tree catches up with the index only in the user's calls, so that its size, on which the
    draws depend, does not depend on when commits happen.
    """

    def __init__(self, priorities: Priorities) -> None:
        self._alpha, self.beta = priorities.alpha, priorities.beta
        self._tree, self._highest = SumTree(np.zeros(0), 1), 1.0
        self._begin = self._end = 0
        """The tree has the keys from `_begin` to `_end`."""

    def _catch_up(self, index: ReplayIndex) -> None:
        begin, end, size = index.lowest_key, index.next_key, len(self._tree.leaves)
        if end - begin > size:
            kept = np.arange(begin, self._end)
            masses = self._tree.leaves[kept % size]
            self._tree = SumTree(np.zeros(0), (end - begin) * 5 // 4)
            self._tree.set(kept % len(self._tree.leaves), masses)
        else:
            self._fill(self._begin, min(begin, self._end), 0.0)
        self._fill(max(begin, self._end), end, self._highest)
        self._begin, self._end = begin, end

    def _fill(self, begin: int, end: int, mass: float) -> None:
        if begin < end:
            self._tree.set(np.arange(begin, end) % len(self._tree.leaves), mass)

    def draw(
        self, index: ReplayIndex, generator: np.random.Generator, count: int
    ) -> tuple[Ints, Floats]:
        """Random keys, and their weights."""
        self._catch_up(index)
        tree, size = self._tree, len(self._tree.leaves)
        while True:
            leaves = tree.find(generator.random(count))
            masses = tree.leaves.take(leaves)
            if not (least := masses.min()):
                raise ArgumentError("there is nothing to draw: every priority is 0")
            keys = (leaves - self._begin) % size + self._begin
            if index.num_slices == self._end - self._begin or (is_live := index.has(keys)).all():
                return keys, (least / masses) ** self.beta
            tree.set(leaves[~is_live], 0.0)  # The tree learns of these lost slices only now.

    def update(self, index: ReplayIndex, keys: Ints, priorities: Any) -> None:
        """Set the priorities of `keys`, which were all given out. Lost ones are ignored."""
        masses = masses_of(priorities, len(keys), self._alpha)
        self._catch_up(index)
        if np.count_nonzero(is_live := index.has(keys)) < len(keys):
            keys, masses = keys[is_live], masses[is_live]
        self._tree.set(keys % len(self._tree.leaves), masses)
        self._highest = float(masses.max(initial=self._highest))

    def save(self) -> list[Any]:
        return [self._tree.leaves, self.beta, self._highest, self._begin, self._end]

    def load(self, saved: list[Any]) -> None:
        leaves, self.beta, self._highest, self._begin, self._end = saved
        self._tree = SumTree(np.zeros(0), len(leaves))
        self._tree.set(np.arange(len(leaves)), leaves)  # So the sums are rounded as they were.
