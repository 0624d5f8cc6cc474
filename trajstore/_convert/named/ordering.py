"""Separates the interleaved rows of parallel environments, by next observations or counters."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trajstore._arrays import Array, Bools, Ints
from trajstore._columns.schema import ancestors
from trajstore._convert.named import spellings
from trajstore._convert.named.bundle import LazyRows

MAX_PERIOD = 4096

_BLOCK_BYTES = 32 << 20
_PROBED_ROWS = 64

Pair = tuple[LazyRows, LazyRows]
"""Observations, and the source's copy of them a step later."""


def observation_pair(columns: Mapping[str, LazyRows]) -> Pair | None:
    """The widest that can be compared, since a narrow one may stay the same at a reset."""
    pairs, following = [], spellings.next_paths(columns)
    for name, rows in columns.items():
        for path in following.keys() & {name, *ancestors(name)}:
            twin = columns.get(following[path] + name.removeprefix(path))
            if twin and twin.shape == rows.shape and rows.dtype.kind in "biuf":
                pairs.append((rows, twin))
    return max(pairs, key=lambda pair: pair[0].nbytes, default=None)


def same_rows(first: Array, second: Array) -> Bools:
    """Two copies may have been rounded to different dtypes."""
    if first.dtype == second.dtype:
        same = (first == second) | ((first != first) & (second != second))
    else:
        same = np.isclose(first, second, rtol=1e-3, atol=1e-6, equal_nan=True)
    return np.asarray(same.all(axis=tuple(range(1, same.ndim))))


def follows(pair: Pair, order: Ints) -> Bools:
    """For each row in `order` but the last, whether the next is what the source says followed."""
    size = max(1, _BLOCK_BYTES * len(order) // max(pair[0].nbytes, 1))

    def blocks() -> Iterator[Bools]:
        for start in range(0, len(order) - 1, size):
            rows = order[start : start + size + 1]
            yield same_rows(pair[0].cells(rows)[1:], pair[1].cells(rows)[:-1])

    return np.concatenate([np.zeros(0, bool), *blocks()])


def period(pair: Pair | None, counter: Array | None) -> int | None:
    """How many rows on each step's successor lies: the number of environments that alternate.

    None if there is no such number, and 1 if there is nothing to tell by.
    """
    if pair is not None:
        rows_in_block = _BLOCK_BYTES * len(pair[0]) // max(pair[0].nbytes, 1)
        count = min(len(pair[0]), 2 * MAX_PERIOD, rows_in_block + 2)
        now, later = (np.asarray(rows.read(0, count)) for rows in pair)
    elif counter is not None:
        now, later = counter[: 2 * MAX_PERIOD], counter[: 2 * MAX_PERIOD] + 1
    else:
        return 1
    best, best_share = None, 0.5
    for distance in range(1, max(len(now) // 2, 1) + 1):
        compared = min(max(_PROBED_ROWS, distance), len(now) - distance)
        successors = now[distance : distance + compared]
        share = same_rows(successors, later[:compared]).mean() if compared else 1
        if share > best_share or (share == best_share and best is None):
            best, best_share = distance, share
        if best_share > 0.9:
            break
    return best


def numbered(labels: Any) -> Ints:
    """Equal labels get equal numbers, which rise in the order in which they first appear."""
    _, firsts, which = np.unique(np.ravel(labels), return_index=True, return_inverse=True)
    ranks = firsts.argsort().argsort()
    numbers: Ints = ranks[which]
    return numbers


def paired(first: Ints, second: Ints) -> Ints:
    """Numbers the pairs of two labels that are numbered already."""
    return numbered(first * (second.max() + 1) + second)
