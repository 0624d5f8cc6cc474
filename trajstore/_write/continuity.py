"""Compares each step with the `next` of the step before it."""

import json
from typing import Any

import numpy as np

from trajstore._arrays import Array, Bools
from trajstore._columns import sparse
from trajstore._columns.kinds import Json, Kind, kind_of
from trajstore._columns.schema import Schema

Columns = dict[str, Array]


def previous_valid_rows(
    before_block: Array, rows: Array, valid: Bools | None
) -> tuple[Array, Array]:
    """The latest valid row before each of `rows`, `[E, T, ...]`, and a copy of the last valid one.

    `before_block`, `[E, ...]`, is the latest valid row before the block.
    """
    if valid is None and rows.shape[1] == 1:
        return before_block[:, None], rows[:, 0].copy()
    joined = np.concatenate([before_block[:, None], rows], axis=1)
    if valid is not None:
        latest = np.maximum.accumulate(valid * np.arange(1, valid.shape[1] + 1), axis=1)
        envs, steps = (~valid).nonzero()
        joined[envs, steps + 1] = joined[envs, latest[envs, steps]]
    return joined[:, :-1], joined[:, -1].copy()


def are_equal(schema: Schema, columns: Columns, others: Columns) -> Bools | np.bool_:
    """For each row, whether all of `columns` have the values of `others`. NaN equals NaN.

    Rows may have any leading axes. If all are equal, the result may be a single True. A value that
    is absent from `columns` says nothing, so it equals any other.
    """
    result: Any = np.True_
    for name, rows in columns.items():
        other = others[name]
        if (column := schema[name]).optional:
            in_both = rows["present"] & other["present"]
            ours, theirs = ({name: sparse.values_read(column, x[in_both])} for x in (rows, other))
            matches = ~rows["present"]
            matches[in_both] = are_equal({name: column._required}, ours, theirs)
            result = result & matches
        elif rows.dtype == object:
            kind = kind_of(schema[name])
            pairs = zip(rows.flat, other.flat, strict=True)
            equal = [_cells_are_equal(kind, *pair) for pair in pairs]
            result = result & np.array(equal, bool).reshape(rows.shape)
        elif np.count_nonzero(differs := rows != other):
            axes = tuple(range(-len(schema[name].shape), 0))
            is_other = differs.any(axis=axes)
            these, those = rows[is_other], other[is_other]  # Only these few are searched for NaN.
            is_other[is_other] = ((these != those) & ((these == these) | (those == those))).any(
                axes
            )
            result = result & ~is_other
    return result  # type: ignore[no-any-return]


def _cells_are_equal(kind: Kind, cell: Any, other: Any) -> bool:
    if isinstance(cell, str | bytes) and isinstance(other, str | bytes):
        is_json = isinstance(kind, Json)  # The order of its keys means nothing.
        return cell == other or (is_json and json.loads(cell) == json.loads(other))
    if isinstance(cell, np.ndarray) and isinstance(other, np.ndarray):
        return np.array_equal(cell, other)
    # One frame may come in two forms, such as a stored video's frame and its pixels.
    return np.array_equal(*kind.load_stored(np.fromiter((cell, other), object)))
