"""How fast the observations change from row to row, which shows where a reset lies."""

from collections.abc import Mapping

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._convert.named import spellings
from trajstore._convert.named.bundle import KEPT_BYTES, LazyRows

_LEAST_ROWS = 8
_CONFIRMING_JUMP = 2  # Times the usual change, at rows that something else has singled out.


def observations(columns: Mapping[str, LazyRows], kinds: str = "f") -> Array | None:
    """As `[steps, values]`, if they are enough numbers of those kinds of dtype to tell by."""
    name = spellings.first_under("observation", columns)
    if name is None:
        return None
    rows = columns[name]
    if rows.dtype.kind not in kinds or rows.nbytes > KEPT_BYTES or len(rows) < _LEAST_ROWS:
        return None
    return np.asarray(rows.whole().reshape(len(rows), -1))


def changes(values: Array, distance: int = 1) -> Array:
    return np.asarray(np.abs(values[distance:] - values[:-distance]).sum(axis=1))


def usual(all_changes: Array) -> float:
    return float(np.quantile(all_changes, 0.75))


def jumps_before(columns: Mapping[str, LazyRows], starts: Ints) -> bool:
    """Whether most of these rows are far from the row before."""
    values = observations(columns)
    if values is None:
        return False
    starts = starts[(starts > 0) & (starts < len(values))]
    if len(starts) in (0, len(values) - 1):
        return False
    found = changes(values)
    elsewhere = np.delete(found, starts - 1)
    return bool(np.median(found[starts - 1]) > _CONFIRMING_JUMP * usual(elsewhere))


def drifts(values: Array, distance: int) -> bool:
    """Whether half the values move on from row to row, as positions do while speeds swing."""
    near = np.abs(values[1:] - values[:-1])
    far = np.abs(values[distance:] - values[:-distance])
    always_move = np.quantile(near, 0.25, axis=0) > 0
    move_on = np.median(far, axis=0) >= np.median(near, axis=0)
    return bool((always_move & move_on).mean() >= 0.5)
