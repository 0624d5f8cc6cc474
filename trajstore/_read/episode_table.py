"""The table with a row for each episode, and episodes' attributes as typed columns."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trajstore._arrays import Array, Floats, Ints, find
from trajstore._format.attributes import Attributes, parse_attrs
from trajstore._format.pieces import has_reward
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._read.source import Source, summed_rewards

# What a value is, as bits, so that a whole column's are found in one step.
_ABSENT, _NULL, _BOOL, _INT, _FLOAT, _OTHER, _NEGATIVE, _PAST_FLOAT, _PAST_INT64 = (
    1 << bit for bit in range(9)
)
_TYPES = {type(None): _NULL, bool: _BOOL, float: _FLOAT}
_GAP = _ABSENT | _NULL


class _Cells(NamedTuple):
    values: Array
    traits: Array

    @classmethod
    def absent(cls, count: int) -> "_Cells":
        return cls(np.full(count, None), np.full(count, _ABSENT, np.uint16))


class AttributeColumns:
    """Remembers the episodes that it was last asked for. Thread-safe, and pickles empty."""

    def __init__(self) -> None:
        self._known: tuple[int, Ints, dict[str, _Cells]] = -1, np.empty(0, np.int64), {}

    def __reduce__(self) -> tuple[Any, ...]:
        return AttributeColumns, ()

    def of(self, attrs: Attributes, ids: Ints) -> dict[str, Any]:
        """A column for each key that any of the rising `ids` has, in the order of appearance."""
        revision, known_ids, known = self._known
        if revision != attrs.revision:
            known_ids, known = known_ids[:0], {}
        at, is_known = find(known_ids, ids)
        old_rows, kept_rows = _as_slice(at[is_known]), _as_slice(np.flatnonzero(is_known))
        cells: dict[str, _Cells] = defaultdict(lambda: _Cells.absent(len(ids)))
        for key, old in known.items():
            traits = old.traits[old_rows]
            if (traits != _ABSENT).any():
                cells[key].values[kept_rows] = old.values[old_rows]
                cells[key].traits[kept_rows] = traits
        new_rows = np.flatnonzero(~is_known)
        for row, text in zip(new_rows.tolist(), attrs.texts(ids[new_rows]), strict=True):
            for key, value in parse_attrs(ids[row], text).items() if text else ():
                values, traits = cells[key]
                values[row], traits[row] = value, _traits_of(value)
        self._known = attrs.revision, ids, cells
        return {key: _column(column) for key, column in cells.items()}


def _as_slice(rows: Ints) -> Ints | slice:
    """Objects are copied far faster by a slice. `rows` rise."""
    is_run = len(rows) and rows[-1] - rows[0] == len(rows) - 1
    return slice(rows[0], rows[-1] + 1) if is_run else rows


def _traits_of(value: Any) -> int:
    if type(value) is not int or not -(2**63) <= value < 2**64:
        return _TYPES.get(type(value), _OTHER)
    traits = _INT | _NEGATIVE if value < 0 else _INT
    if abs(value) > 2**53:
        traits |= _PAST_FLOAT if value < 2**63 else _PAST_FLOAT | _PAST_INT64
    return traits


def _column(cells: _Cells) -> Any:
    """A column that changes no value. Left alone, pandas would round a seed beside a gap."""
    import pandas as pd

    traits = int(np.bitwise_or.reduce(cells.traits))
    types = traits & (_BOOL | _INT | _FLOAT | _OTHER)
    is_unsigned = traits & _PAST_INT64
    if types == _BOOL:
        dtype, nullable = "bool", pd.arrays.BooleanArray
    elif types == _INT and not (is_unsigned and traits & _NEGATIVE):
        dtype, nullable = "uint64" if is_unsigned else "int64", pd.arrays.IntegerArray
    elif types in (_FLOAT, _FLOAT | _INT) and not traits & _PAST_FLOAT:
        return cells.values.astype(np.float64)
    else:
        return cells.values
    if not traits & _GAP:
        return cells.values.astype(dtype)
    is_gap = cells.traits & _GAP != 0
    return nullable(np.where(is_gap, 0, cells.values).astype(dtype), is_gap)


def episode_table(
    source: Source, state: State, episodes: Table, attributes: AttributeColumns
) -> pd.DataFrame:
    columns: dict[str, Any] = {
        "length": episodes.stop - episodes.start,
        "complete": episodes.complete,
    }
    if has_reward(state.schema):
        columns["total_reward"] = _total_rewards(source, state, episodes)
    by_key = attributes.of(state.attrs, episodes.id)
    for key, values in by_key.items():
        label = key
        while label in columns or (label != key and label in by_key):
            label = f"attrs.{label}"
        columns[label] = values
    return pd.DataFrame(columns, index=pd.Index(episodes.id, name="episode", copy=True))


def _total_rewards(source: Source, state: State, episodes: Table) -> Floats:
    """The log has each piece's sum, unless its first steps were evicted or the column is new."""
    totals = episodes.reward.copy()
    if (is_unknown := episodes.is_cut | np.isnan(totals)).any():
        some = episodes.rows(is_unknown)
        totals[is_unknown] = summed_rewards(source, state, some.id, some.start, some.stop)
    return totals
