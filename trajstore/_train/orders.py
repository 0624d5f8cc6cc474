"""The orders in which slices are drawn.

A batch follows from its position alone, so resuming needs no replay and an epoch needs no table.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
from numpy.random import Generator

from trajstore._arrays import Floats, Ints, hash64
from trajstore._train.slices import Slices, Whole

ENDLESS = ("random", "random_episode")
FINITE = ("shuffled", "sequential")

UNIFORMS = 3
"""The random numbers that each slice takes, whatever the order needs of them."""

_FEISTEL_ROUNDS = 4
_SMALL = 4096  # Up to here, shuffling a table is quicker.


class Picks(NamedTuple):
    """The slices of one batch, each `[B]`."""

    source: Ints
    """Which member of a mixture: all 0 for a single dataset."""
    episode: Ints
    """The position in that member's table of episodes."""
    start: Ints
    weight: Floats | None = None


@dataclass(frozen=True, eq=False)
class Population:
    """The slices of one dataset or several, with the share of the draws that each should get."""

    members: tuple[Slices, ...]
    weights: tuple[float, ...] | None = None
    """They sum to 1. None gives every slice the same chance."""

    @cached_property
    def sizes(self) -> list[int]:
        """How many of an epoch's numbers each member has.

        With weights, an epoch is just long enough for every slice to be in it, and the members
        that are small for their weight repeat.
        """
        counts = [member.count for member in self.members]
        if self.weights is None:
            return counts
        pairs = list(zip(counts, self.weights, strict=True))
        total = min(2.0**62, max(count / weight for count, weight in pairs if weight))
        return [round(total * weight) if count else 0 for count, weight in pairs]

    @property
    def count(self) -> int:
        return sum(self.sizes)

    @property
    def whole(self) -> Whole | None:
        """If the slices are whole episodes, the first member's window. All are packed, or none."""
        window = self.members[0].window
        return window if isinstance(window, Whole) else None

    def lengths(self, numbers: Ints) -> Ints:
        """The steps that are read of the whole episodes with these numbers."""
        picks, lengths = self.numbered(numbers), np.empty_like(numbers)
        for index, rows in rows_by_source(picks.source):
            member = self.members[index]
            stops = member.episodes.stop[picks.episode[rows]]
            lengths[rows] = cast(Whole, member.window).lengths(picks.start[rows], stops)
        return lengths

    def numbered(self, numbers: Ints) -> Picks:
        """The slices with these numbers, from 0 to `count`."""
        if len(self.members) == 1:
            return Picks(np.zeros_like(numbers), *self.members[0].address(numbers))
        ends = np.cumsum(self.sizes)
        source = ends.searchsorted(numbers, "right")
        picks = Picks(source, np.empty_like(numbers), np.empty_like(numbers))
        for index, rows in rows_by_source(source):
            member, size = self.members[index], self.sizes[index]
            own = numbers[rows] - (ends[index] - size)
            # The last, partial repeat is spread over the member, not taken from its beginning.
            spare = size % member.count
            extra = own - (size - spare)
            spread = (extra * (member.count / max(spare, 1))).astype(np.int64)
            own = np.where(extra < 0, own % member.count, spread)
            picks.episode[rows], picks.start[rows] = member.address(own)
        return picks

    def random(self, uniforms: Floats, *, episode_first: bool = False) -> Picks:
        """A slice for each row of `uniforms`, `[B, UNIFORMS]`: its member, episode and start."""
        if self.weights is None and not episode_first:
            return self.numbered(_below(self.count, uniforms[:, 2]))
        shares = self.weights or [len(member.nonempty) for member in self.members]
        source = sources(uniforms[:, 0], shares)
        picks = Picks(source, np.empty_like(source), np.empty_like(source))
        for index, rows in rows_by_source(source):
            member = self.members[index]
            if episode_first:
                at = member.nonempty[_below(len(member.nonempty), uniforms[rows, 1])]
                begin, end = (
                    x[at] - member.spans.begin[0] for x in (member.spans.begin, member.spans.end)
                )
                numbers = begin + _below(end - begin, uniforms[rows, 2])
            else:
                numbers = _below(member.count, uniforms[rows, 2])
            picks.episode[rows], picks.start[rows] = member.address(numbers)
        return picks


def _below(counts: Ints | int, uniforms: Floats) -> Ints:
    """A uniform is at most 1 - 2**-53, so its product with a count never rounds up to that."""
    return (uniforms * counts).astype(np.int64)


def sources(uniforms: Floats, shares: Sequence[float]) -> Ints:
    """Draw members in proportion to their `shares`."""
    if len(shares) == 1:
        return np.zeros(len(uniforms), np.int64)
    ends = np.cumsum(shares)
    return np.asarray((ends / ends[-1]).searchsorted(uniforms, "right"))


def rows_by_source(source: Ints) -> list[tuple[int, Ints]]:
    return [(index, np.flatnonzero(source == index)) for index in np.unique(source).tolist()]


def generator_for(seed: int, *counters: int, skipped: int = 0) -> Generator:
    """A stream of its own for each seed and counters, after the uniforms of `skipped` slices."""
    bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=counters))
    return Generator(bits.advance(skipped * UNIFORMS) if skipped else bits)


def batches_in_epoch(count: int, batch_size: int, world_size: int) -> int:
    return -(-count // (batch_size * world_size))


def epoch_numbers(count: int, batches: range, batch_size: int, rank: int, world_size: int) -> Ints:
    """The places within an epoch that make up some batches of a rank. Ranks take turns.

    Only a rank that would have nothing for its last batch repeats a place: one from the beginning.
    """
    first = batches.start * batch_size * world_size + rank
    stop = min(batches.stop * batch_size * world_size, count)
    return np.arange(first, stop, world_size) if first < count else np.array([first % count])


def permuted(numbers: Ints, count: int, generator: Generator) -> Ints:
    """Where a random permutation of `range(count)` sends `numbers`, computed for those alone.

    A Feistel network permutes all numbers of some bits. Applying it again to any result that is
    too large, until it fits, permutes those below `count`.
    """
    if count <= _SMALL:
        return generator.permutation(count)[numbers]
    bits = (count - 1).bit_length()
    keys = generator.integers(2**62, size=_FEISTEL_ROUNDS).tolist()

    def shuffled(values: Ints) -> Ints:
        low, high = bits // 2, bits - bits // 2
        for key in keys:
            right = values & ((1 << low) - 1)
            left = (values >> low) ^ (hash64(right + key) >> (64 - high)).view(np.int64)
            values, low, high = (right << high) | left, high, low
        return values

    result = shuffled(numbers)
    while len(outside := np.flatnonzero(result >= count)):
        result[outside] = shuffled(result[outside])
    return result
