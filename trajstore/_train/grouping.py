"""Cuts an epoch of whole episodes into batches by their lengths. Every rank makes the same plan."""

import heapq
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from trajstore._arrays import Ints

_ALIKE = 1.04
"""Lengths within this ratio count as the same, so an episode gets other company in each epoch."""
_MOST_PADDING = 0.05
"""The share of `most_steps` that a grouped batch may spend on padding. Where episodes of like
length are few, it stays less than full instead."""


class Plan(NamedTuple):
    """The batches of one rank."""

    numbers: Ints
    """The episodes of the epoch, in its order."""
    bounds: Ints
    """`[batches, 2]`: where each batch begins and ends in `numbers`."""


@dataclass(frozen=True)
class Grouping:
    """What a batch may hold, and whether its episodes should be of like length."""

    most_episodes: int | None
    most_steps: int | None
    by_length: bool
    is_packed: bool
    """If not, padding counts as steps."""

    def plan(self, lengths: Ints, shuffler: Generator | None, rank: int, world_size: int) -> Plan:
        """For episodes of those `lengths`, none of which is above `most_steps`."""
        count = len(lengths)
        numbers = np.arange(count) if shuffler is None else shuffler.permutation(count)
        if self.by_length:
            lengths = lengths if shuffler is None else _rounded_up(lengths)
            numbers = numbers[lengths[numbers].argsort(kind="stable")]
        bounds = _evened(self._cuts(lengths[numbers]), world_size)
        # Ranks take turns, so at each step all have episodes of like length, and none waits long.
        turns = np.arange(-(-len(bounds) // world_size))
        if shuffler is not None and self.by_length:
            shuffler.shuffle(turns)
        return Plan(numbers, bounds[(turns * world_size + rank) % len(bounds)])

    def _cuts(self, lengths: Ints) -> list[int]:
        """Where each batch begins, and the last one ends. A batch takes episodes while they fit."""
        most_episodes = self.most_episodes or len(lengths)
        if self.most_steps is None:
            return [*range(0, len(lengths), most_episodes), len(lengths)]
        most_padding = self.most_steps * (_MOST_PADDING if self.by_length else 1)
        cuts, total, longest = [0], 0, 0
        for at, length in enumerate(lengths.tolist()):
            size, total, longest = at + 1 - cuts[-1], total + length, max(longest, length)
            steps = total if self.is_packed else size * longest
            if size > most_episodes or steps > self.most_steps or steps - total > most_padding:
                cuts.append(at)
                total = longest = length
        return [*cuts, len(lengths)]


def _rounded_up(lengths: Ints) -> Ints:
    """Each length as the longest of those that are like it.

    Sorted, these are the same in every epoch, and so then is the number of batches.
    """
    classes = (np.log(lengths) / np.log(_ALIKE)).astype(np.int64)
    longest = np.zeros(classes.max() + 1, np.int64)
    np.maximum.at(longest, classes, lengths)
    rounded: Ints = longest[classes]
    return rounded


def _evened(cuts: list[int], world_size: int) -> Ints:
    """The bounds of the batches, of which the largest are halved until ranks have equally many.

    That ends early if every batch has but one episode.
    """
    largest_first = [(begin - end, begin, end) for begin, end in pairwise(cuts)]
    heapq.heapify(largest_first)
    while len(largest_first) % world_size and len(largest_first) < cuts[-1]:
        _, begin, end = heapq.heappop(largest_first)
        middle = (begin + end) // 2
        heapq.heappush(largest_first, (begin - middle, begin, middle))
        heapq.heappush(largest_first, (middle - end, middle, end))
    return np.array(sorted((begin, end) for _, begin, end in largest_first))
