"""The ways in which a view chooses episodes. Each can be applied again to a later state."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from trajstore._arrays import Array, Bools, Ints, find, hash64
from trajstore._format.table import Table
from trajstore._read.episode_table import AttributeColumns
from trajstore.errors import ArgumentError

MakeDataFrame = Callable[[AttributeColumns], Any]
Filter = Callable[[Table, MakeDataFrame], Bools]
"""Tells which rows of a table of episodes stay. Its second argument makes them a DataFrame."""


@dataclass(frozen=True)
class ById:
    """Keeps the episodes with these rising ids."""

    ids: Ints

    def __call__(self, episodes: Table, _: MakeDataFrame) -> Bools:
        return find(self.ids, episodes.id)[1]


@dataclass(frozen=True)
class ByPredicate:
    """Keeps what a user's function picks. That gets all episodes each time, as a median needs."""

    predicate: Callable[[Any], Any] | None
    attributes: AttributeColumns = field(default_factory=AttributeColumns)

    def __call__(self, episodes: Table, make_dataframe: MakeDataFrame) -> Bools:
        if self.predicate is None:
            raise ArgumentError(
                "this view was pickled without its filter, which was a lambda or local function, "
                "so it cannot be refreshed: filter with a function defined at module level"
            )
        if not len(episodes):  # There is no telling yet which attributes there will be.
            return np.zeros(0, dtype=bool)
        table = make_dataframe(self.attributes)
        index, mask = table.index, self.predicate(table)
        if hasattr(mask, "reindex") and len(mask) == len(index):
            mask = mask.reindex(index)
            mask = mask.fillna(False).astype(bool) if str(mask.dtype) == "boolean" else mask
        mask = np.asarray(mask)
        if mask.dtype != bool or mask.shape != (len(episodes),):
            raise ArgumentError(
                f"a filter must return one bool for each of the {len(episodes)} episodes, as "
                f"`lambda episodes: episodes.length > 100` does; not {mask.dtype} {mask.shape}"
            )
        return mask

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out a function that cannot be pickled. A worker needs only its result."""
        try:
            pickle.dumps(self.predicate)
        except (pickle.PicklingError, AttributeError, TypeError):
            return ByPredicate, (None,)
        return ByPredicate, (self.predicate,)


@dataclass(frozen=True)
class ByStableSplit:
    """One side of a split in which an episode's side depends on its id alone.

    Ids are laid on a circle of length 1, a fixed step apart, and the first side is the arc from 0
    to `fraction`. The step is far from every simple fraction, as the golden ratio is. So any run of
    ids covers the circle evenly, and so does every n-th id.
    """

    fraction: float
    seed: int
    parent: "ByStableSplit | None"
    """The side that is split again. Its arc is divided further, which keeps the shares even."""
    side: bool = True
    """True for the first side."""

    def __call__(self, episodes: Table, _: MakeDataFrame) -> Bools:
        return np.equal(self._positions(episodes.id) < self.fraction, self.side)

    def _positions(self, ids: Ints) -> Array:
        if (parent := self.parent) is None:
            step, offset = self._step_and_offset
            return np.asarray((offset + step * ids) % 1)
        start, stop = (0.0, parent.fraction) if parent.side else (parent.fraction, 1.0)
        [offset] = _hash_to_unit_range(np.array([-1]), self.seed)
        return np.asarray((offset + (parent._positions(ids) - start) / (stop - start)) % 1)

    @cached_property
    def _step_and_offset(self) -> tuple[float, float]:
        """Drawn from the seed, such that the ids 0 and 1 fall on different sides."""
        digits, [anchor, *draws] = _hash_to_unit_range(np.arange(128), self.seed).reshape(2, -1)
        step = 0.0
        for digit in digits:  # A continued fraction of ones and twos.
            step = 1 / (1 + (digit < 0.5) + step)
        # Each candidate puts id 0, or else id 1, somewhere on the smaller side.
        start, stop = (0.0, self.fraction) if self.fraction < 0.5 else (self.fraction, 1.0)
        offsets = (start + (stop - start) * np.array(draws) - step * (anchor < 0.5)) % 1
        separates = (offsets < self.fraction) != ((offsets + step) % 1 < self.fraction)
        return float(step), float(offsets[separates.argmax()])


@dataclass(frozen=True)
class ByExactSplit:
    """One side of a split in exact shares. Episodes that come later go to a side at random."""

    seed: int
    exact_below: int
    threshold: float
    """For the ids below `exact_below`: the hash that divides them exactly as asked."""
    fraction: float
    """For later ids: the hash that divides them as asked on average."""
    depth: int
    """How many splits came before. It varies the hash, since one side has only low or high ones."""
    side: bool = True
    """True for the side with the low hashes."""

    @classmethod
    def of(
        cls, ids: Ints, exact_below: int, fraction: float, seed: int, depth: int
    ) -> "ByExactSplit":
        """The first side of a split that gives it `fraction` of `ids`, and leaves neither empty."""
        count = round(fraction * len(ids))
        if 0 < fraction < 1 and len(ids) > 1:
            count = min(max(count, 1), len(ids) - 1)
        threshold = float(np.append(np.sort(_hash_to_unit_range(ids, seed)), 1)[count])
        return cls(seed, exact_below, threshold, fraction, depth)

    def __call__(self, episodes: Table, _: MakeDataFrame) -> Bools:
        ids = episodes.id
        exact, later = np.split(ids, [ids.searchsorted(self.exact_below)])
        own_seed = self.seed + (self.depth << 48)
        sides = (
            _hash_to_unit_range(exact, self.seed) < self.threshold,
            _hash_to_unit_range(later, own_seed) < self.fraction,
        )
        return np.equal(np.concatenate(sides), self.side)


def _hash_to_unit_range(ids: Ints, seed: int) -> Array:
    """For each id, a number from 0 up to 1 that depends only on it and the seed."""
    return (hash64(hash64(ids) + np.uint64(seed % 2**64)) >> 11) / 2**53
