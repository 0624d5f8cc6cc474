"""Random numbers and permutations that follow from a seed and a position, with no table."""

import numpy as np
from numpy.random import PCG64

from trajstore._arrays import Ints, hash64
from trajstore._train.slices import UNIFORMS_PER_SLICE

_FEISTEL_ROUNDS = 4
_MAX_SHUFFLED_TABLE = 4096  # Up to this size, shuffling a table is faster than a Feistel network.


def generator_for(seed: int, *counters: int, skipped: int = 0) -> np.random.Generator:
    """An independent generator for `seed` and `counters`, advanced past `skipped` slices."""
    bits = PCG64(np.random.SeedSequence(seed, spawn_key=counters))
    return np.random.Generator(bits.advance(skipped * UNIFORMS_PER_SLICE) if skipped else bits)


def permute(numbers: Ints, count: int, generator: np.random.Generator) -> Ints:
    """Where a random permutation of `range(count)` sends `numbers`, without computing the rest.

    A Feistel network permutes all numbers of a given bit width. Applying it again to each result
    that is too large, until it fits, permutes the numbers below `count`.
    """
    if count <= _MAX_SHUFFLED_TABLE:
        return generator.permutation(count)[numbers]
    bits = (count - 1).bit_length()
    keys = generator.integers(2**62, size=_FEISTEL_ROUNDS).tolist()

    def feistel(values: Ints) -> Ints:
        low, high = bits // 2, bits - bits // 2
        for key in keys:
            right = values & ((1 << low) - 1)
            left = (values >> low) ^ (hash64(right + key) >> (64 - high)).view(np.int64)
            values, low, high = (right << high) | left, high, low
        return values

    result = feistel(numbers)
    while len(outside := np.flatnonzero(result >= count)):
        result[outside] = feistel(result[outside])
    return result
