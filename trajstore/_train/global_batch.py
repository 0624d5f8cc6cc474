"""Gives each member of a mixture its exact share of every batch, on any number of ranks.

The ranks' batches together are a *global batch*, whose rows are called *lanes*. The members take
the lanes in turn. A share is seldom a whole number of lanes, so each batch has a *phase* from 0 to
1, and lane j goes to the member whose share holds `(j + phase) / lanes`. Each member so gets its
share rounded down or up. The phase moves on by the golden ratio, which spreads the remainders.

Ranks are dealt the lanes like cards, so that their own batches have exact shares too.
"""

import math
from fractions import Fraction

import numpy as np

from trajstore._arrays import Floats, Ints, hash64
from trajstore._train.slices import UNIFORMS_PER_SLICE, Population

_GOLDEN = 0x9E3779B97F4A7C15  # The golden ratio's fraction, in units of 2**-64.
_JUST_UNDER = 1 - 2**-53


def dealt_lanes(lanes: int, batch: int, rank: int, world_size: int) -> Ints:
    """A rank's lanes. The deal moves on with each batch, so that no rank keeps the remainders."""
    return np.arange((rank + batch) % world_size, lanes, world_size)


def row_order(size: int, batch: int) -> Ints:
    """A shuffle of a batch's rows, so that any part of the batch has all members."""
    return hash64(np.arange(size) + batch * _GOLDEN % 2**62).argsort()


def mixture_uniforms(key: int, batch: int, size: int, rank: int, world_size: int) -> Floats:
    """`[size, UNIFORMS_PER_SLICE]` for a rank's random batch. `key` is a random 62-bit number.

    The first column, which chooses the members, is evenly spaced.
    """
    width = size * world_size
    lanes = dealt_lanes(width, batch, rank, world_size)[row_order(size, batch)]
    first = (key + batch * width * UNIFORMS_PER_SLICE) % 2**62
    counters = first + lanes[:, None] * UNIFORMS_PER_SLICE + np.arange(UNIFORMS_PER_SLICE)
    uniforms: Floats = (hash64(counters) >> 11) / 2**53
    phase = (4 * key + batch * _GOLDEN) % 2**64 / 2**64
    uniforms[:, 0] = np.minimum((lanes + phase) / width, _JUST_UNDER)
    return uniforms


class EpochShares:
    """Which member has which lanes in each global batch of an epoch that holds every slice.

    With N full batches, the phases are the multiples of 1 / N, each once. So the roundings cancel.
    """

    def __init__(self, population: Population, lanes: int) -> None:
        self.lanes, self.sizes = lanes, population.sizes
        self.full_batches = population.count // lanes
        weights = population.weights or self.sizes
        self.in_full_batches = _apportion(self.full_batches * lanes, list(weights), self.sizes)
        """Each member's slices in the full batches. Its others are in one last, smaller batch."""
        self._edges = np.cumsum([0, *self.in_full_batches])
        self._step = self.full_batches * _GOLDEN >> 64
        while math.gcd(self._step, self.full_batches) > 1:
            self._step += 1

    def bounds(self, batches: range) -> Ints:
        """`[batches, members + 1]`: the first lane of each member in some full batches."""
        count = self.full_batches
        first = batches.start * self._step % count
        steps = np.arange(len(batches), dtype=np.int64 if len(batches) * count < 2**62 else object)
        phases = ((first + steps * self._step) % count).astype(np.int64)
        bounds: Ints = (self._edges + phases[:, None]) // count
        return bounds

    def used_before(self, batch: int) -> Ints:
        """How many slices of each member are in the batches before this one."""
        count = self.full_batches or 1
        return np.diff([_floor_sum(batch, self._step, x, count) for x in self._edges.tolist()])

    def places(self, batch: int, rank: int, world_size: int) -> tuple[Ints, Ints]:
        """For each row of a rank's batch: its member, and its place in that member's epoch."""
        used = self.used_before(batch)
        if batch < self.full_batches:
            [bounds] = self.bounds(range(batch, batch + 1))
        else:
            bounds = np.append(0, (self.sizes - used).cumsum())
        lanes = dealt_lanes(bounds[-1], batch, rank, world_size)
        source = bounds.searchsorted(lanes, "right") - 1
        places = used[source] + lanes - bounds[source]
        # The members are shuffled among the rows, but each keeps the order of its slices.
        source = source[row_order(len(source), batch)]
        places[source.argsort(kind="stable")] = places.copy()
        return source, places


def _apportion(total: int, weights: list[float], limits: list[int]) -> list[int]:
    """Split `total` by `weights`, within `limits`. The largest remainders are rounded up."""
    shares = [Fraction(weight) for weight in weights]
    unit = total / sum(shares, Fraction())
    ideals = [share * unit for share in shares]
    parts = [min(int(ideal), limit) for ideal, limit in zip(ideals, limits, strict=True)]
    for _ in range(total - sum(parts)):
        with_room = (index for index, limit in enumerate(limits) if parts[index] < limit)
        parts[max(with_room, key=lambda index: ideals[index] - parts[index])] += 1
    return parts


def _floor_sum(count: int, step: int, first: int, divisor: int) -> int:
    """The sum of `(first + i * step) // divisor` for i below `count`, in logarithmic time.

    It counts the lattice points under a line, swapping the axes as Euclid's algorithm does.
    """
    total = 0
    while count:
        total += step // divisor * count * (count - 1) // 2 + first // divisor * count
        step, first = step % divisor, first % divisor
        count, first = divmod(first + count * step, divisor)
        step, divisor = divisor, step
    return total
