"""Turns the values of a Gymnasium space into columns, with a row for each environment.

Columns are an array or, for a Dict or Tuple space, a dict of columns.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trajstore._arrays import Array, Bools, Ints, as_array
from trajstore.errors import UnsupportedError, needs_extra

with needs_extra("gym"):
    from gymnasium import spaces

_NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def _subspaces(space: Any) -> dict[Any, Any] | None:
    """The subspaces of a Dict or Tuple space by key, or None for any other space."""
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return dict(space.spaces) if isinstance(space, spaces.Dict) else None


def check_space(space: Any) -> None:
    """Raise `UnsupportedError` unless the values of `space` can be recorded."""
    if (subspaces := _subspaces(space)) is not None:
        for subspace in subspaces.values():
            check_space(subspace)
    elif not isinstance(space, (*_NUMERIC, spaces.Text)):
        raise UnsupportedError(
            f"cannot record a {type(space).__name__} space: write its steps with store.writer()"
        )


def batch_to_columns(space: Any, batch: Any) -> Any:
    """A copy of a vector environment's batch of values, as columns."""
    if (subspaces := _subspaces(space)) is not None:
        return {
            str(key): batch_to_columns(subspace, batch[key]) for key, subspace in subspaces.items()
        }
    if isinstance(space, spaces.Text):
        return np.fromiter(batch, object)
    values: Array = np.array(as_array(batch))
    values = values.reshape(len(values), *space.shape) if values[0].size == 1 else values
    # Take the space's dtype, unless that would round: a policy may well act in float64.
    if values.dtype.kind == "f" and space.dtype.kind == "f":
        return values.astype(np.result_type(values, space.dtype), copy=False)
    cast = values.astype(space.dtype, copy=False)
    return cast if np.array_equal(cast, values) else values


def values_to_columns(space: Any, values: Sequence[Any]) -> Any:
    """A copy of `values`, one from each environment, as columns."""
    if (subspaces := _subspaces(space)) is not None:
        return {
            str(key): values_to_columns(subspace, [value[key] for value in values])
            for key, subspace in subspaces.items()
        }
    is_text = isinstance(space, spaces.Text)
    return batch_to_columns(space, values if is_text else list(map(as_array, values)))


def assign_rows(columns: Any, where: Bools, rows: Any) -> None:
    if isinstance(columns, dict):
        for key in columns:
            assign_rows(columns[key], where, rows[key])
    else:
        columns[where] = rows


def scatter_rows(rows: Any, envs: Ints, count: int, others: Any = None) -> Any:
    """Columns for `count` environments: `rows` for `envs`, and `others` or zeros for the rest."""
    if isinstance(rows, dict):
        return {key: scatter_rows(rows[key], envs, count, others and others[key]) for key in rows}
    if others is None:  # The caller marks these rows as not valid.
        others = np.zeros((count, *rows.shape[1:]), rows.dtype)
    columns = others.astype(np.result_type(rows, others))
    columns[envs] = rows
    return columns


def rows_are_equal(columns: Any, others: Any, where: Bools) -> bool:
    if isinstance(columns, dict):
        return all(rows_are_equal(columns[key], others[key], where) for key in columns)
    return np.array_equal(columns[where], others[where], equal_nan=columns.dtype.kind == "f")
