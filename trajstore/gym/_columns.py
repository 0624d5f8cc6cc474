"""The values of a Gymnasium space as columns: an array, or a dict of columns, with a row each."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trajstore._arrays import Array, Bools, Ints, as_array
from trajstore.errors import UnsupportedError, needs_extra

with needs_extra("gym"):
    from gymnasium import spaces

_NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def _members(space: Any) -> dict[Any, Any] | None:
    """The subspaces of a Dict or a Tuple."""
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return dict(space.spaces) if isinstance(space, spaces.Dict) else None


def check_space(space: Any) -> None:
    if (members := _members(space)) is not None:
        for member in members.values():
            check_space(member)
    elif not isinstance(space, (*_NUMERIC, spaces.Text)):
        raise UnsupportedError(
            f"cannot record a {type(space).__name__} space: write its steps with store.writer()"
        )


def batched(space: Any, batch: Any) -> Any:
    """A copy of a vector environment's batch of values, as columns."""
    if (members := _members(space)) is not None:
        return {str(key): batched(member, batch[key]) for key, member in members.items()}
    if isinstance(space, spaces.Text):
        return np.fromiter(batch, object)
    values: Array = np.array(as_array(batch))
    values = values.reshape(len(values), *space.shape) if values[0].size == 1 else values
    # The space's dtype, unless that would round: a policy may well act in float64.
    if values.dtype.kind == "f" and space.dtype.kind == "f":
        return values.astype(np.result_type(values, space.dtype), copy=False)
    cast = values.astype(space.dtype, copy=False)
    return cast if np.array_equal(cast, values) else values


def stacked(space: Any, values: Sequence[Any]) -> Any:
    """A copy of single environments' values, as columns."""
    if (members := _members(space)) is not None:
        return {
            str(key): stacked(member, [value[key] for value in values])
            for key, member in members.items()
        }
    is_text = isinstance(space, spaces.Text)
    return batched(space, values if is_text else list(map(as_array, values)))


def assign(columns: Any, where: Bools, rows: Any) -> None:
    if isinstance(columns, dict):
        for key in columns:
            assign(columns[key], where, rows[key])
    else:
        columns[where] = rows


def spread(rows: Any, envs: Ints, count: int, others: Any = None) -> Any:
    """Columns with a row for each of `count` environments: `rows` for `envs`, and else `others`."""
    if isinstance(rows, dict):
        return {key: spread(rows[key], envs, count, others and others[key]) for key in rows}
    if others is None:  # The writer is told to skip these.
        others = np.zeros((count, *rows.shape[1:]), rows.dtype)
    columns = others.astype(np.result_type(rows, others))
    columns[envs] = rows
    return columns


def are_equal(columns: Any, others: Any, where: Bools) -> bool:
    if isinstance(columns, dict):
        return all(are_equal(columns[key], others[key], where) for key in columns)
    return np.array_equal(columns[where], others[where], equal_nan=columns.dtype.kind == "f")
