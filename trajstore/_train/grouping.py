"""For `batch_steps` and `group_by_length`: cuts an epoch of whole episodes into batches."""

import heapq
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from trajstore._arrays import Ints, integer
from trajstore._train.batch import check_fits
from trajstore._train.slices import DatasetSnapshot, Whole
from trajstore.errors import ArgumentError

_PLAN_BYTES = 200  # The peak memory of planning an epoch, for each episode.
_SIMILAR_LENGTHS = 1.04
"""Lengths within this ratio count as equal, so that grouped batches differ from epoch to epoch."""
_MAX_PADDING = 0.05
"""The share of `batch_steps` that a grouped batch may spend on padding before it ends early."""


class EpochPlan(NamedTuple):
    """One rank's batches of whole episodes, for one epoch."""

    numbers: Ints
    """The numbers of all episodes, in the epoch's order."""
    bounds: Ints
    """`[batches, 2]`: where each batch begins and ends in `numbers`."""


@dataclass(frozen=True)
class Grouping:
    """How to cut an epoch of whole episodes into batches. Every rank computes the same cuts.

    The repr is part of a sampler's saved state.
    """

    most_episodes: int | None
    most_steps: int | None
    by_length: bool
    is_packed: bool
    """Whether batches are packed. If they are not, padding counts towards `most_steps`."""

    def check_fits(self, snapshot: DatasetSnapshot) -> None:
        """Raise unless an epoch's plan fits in memory, and each episode fits in a batch."""
        check_fits(snapshot.population.count, _PLAN_BYTES, "Make the weights less unequal")
        for slices in snapshot.population.members:
            episodes = slices.episodes
            lengths = cast(Whole, slices.window).lengths(episodes.start, episodes.stop)
            if self.most_steps is not None and lengths.max(initial=0) > self.most_steps:
                raise ArgumentError(
                    f"episode {episodes.id[lengths.argmax()]} gives {lengths.max():,} steps, more "
                    f"than batch_steps={self.most_steps}. Raise that, or give the dataset a lower "
                    "max_length"
                )

    def plan(
        self, lengths: Ints, shuffler: np.random.Generator | None, rank: int, world_size: int
    ) -> EpochPlan:
        """Plan an epoch of episodes that have these `lengths`, none above `most_steps`."""
        count = len(lengths)
        numbers = np.arange(count) if shuffler is None else shuffler.permutation(count)
        if self.by_length:
            lengths = lengths if shuffler is None else _round_up_lengths(lengths)
            numbers = numbers[lengths[numbers].argsort(kind="stable")]
        bounds = _split_for_ranks(self._cuts(lengths[numbers]), world_size)
        # Ranks take batches in turn, so at each step their lengths are similar and none waits long.
        turns = np.arange(-(-len(bounds) // world_size))
        if shuffler is not None and self.by_length:
            shuffler.shuffle(turns)
        return EpochPlan(numbers, bounds[(turns * world_size + rank) % len(bounds)])

    def _cuts(self, lengths: Ints) -> list[int]:
        """Where each batch begins, and the last one ends. A batch takes episodes while they fit."""
        most_episodes = self.most_episodes or len(lengths)
        if self.most_steps is None:
            return [*range(0, len(lengths), most_episodes), len(lengths)]
        most_padding = self.most_steps * (_MAX_PADDING if self.by_length else 1)
        cuts, total, longest = [0], 0, 0
        for at, length in enumerate(lengths.tolist()):
            size = at + 1 - cuts[-1]
            total += length
            longest = max(longest, length)
            steps = total if self.is_packed else size * longest
            if size > most_episodes or steps > self.most_steps or steps - total > most_padding:
                cuts.append(at)
                total = longest = length
        return [*cuts, len(lengths)]


def _round_up_lengths(lengths: Ints) -> Ints:
    """Each length, rounded up to the longest of the lengths that are similar to it.

    Once sorted, the results are the same in every epoch, and so is the number of batches.
    """
    classes = (np.log(lengths) / np.log(_SIMILAR_LENGTHS)).astype(np.int64)
    longest = np.zeros(classes.max() + 1, np.int64)
    np.maximum.at(longest, classes, lengths)
    rounded: Ints = longest[classes]
    return rounded


def _split_for_ranks(cuts: list[int], world_size: int) -> Ints:
    """The bounds of the batches, after halving the largest until all ranks get equally many.

    The halving stops early if every batch has only one episode.
    """
    largest_first = [(begin - end, begin, end) for begin, end in pairwise(cuts)]
    heapq.heapify(largest_first)
    while len(largest_first) % world_size and len(largest_first) < cuts[-1]:
        _, begin, end = heapq.heappop(largest_first)
        middle = (begin + end) // 2
        heapq.heappush(largest_first, (begin - middle, begin, middle))
        heapq.heappush(largest_first, (middle - end, middle, end))
    return np.array(sorted((begin, end) for _, begin, end in largest_first))


def grouping_for(
    snapshot: DatasetSnapshot, is_finite: bool, size: int | None, steps: int | None, by_length: bool
) -> Grouping | None:
    """The grouping that `batch_steps` and `group_by_length` ask for, if any."""
    if steps is None and not by_length:
        return None
    keyword = "group_by_length" if steps is None else "batch_steps"
    window = snapshot.population.episode_window
    if window is None:
        raise ArgumentError(f"{keyword} is for an EpisodeDataset: slices all have one length")
    if not is_finite:
        raise ArgumentError(
            f"{keyword} arranges the episodes of an epoch, so it needs order='shuffled' or "
            "'sequential'. With num_batches, these orders repeat as often as needed"
        )
    steps = None if steps is None else integer("batch_steps", steps, least=1)
    return Grouping(size, steps, by_length, window.is_packed)
