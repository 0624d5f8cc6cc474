"""The table with a row for each episode, and the rule that gives attributes their dtypes."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from trajstore._arrays import Array, Floats, Ints, find
from trajstore._columns.cells import to_json
from trajstore._format.attributes import Attributes, parse_attrs
from trajstore._format.pieces import has_reward
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._read.source import Source, summed_rewards

if TYPE_CHECKING:
    import pandas as pd  # It is slow to import, so only the functions that need it do so.

COMPUTED_COLUMNS = ("length", "complete", "start", "total_reward")
"""The columns of the table that are no attributes."""

# The *traits* of a value are bits that say which dtypes can hold it. A column's are their union.
_ABSENT, _NULL, _BOOL, _INT, _FLOAT, _OTHER, _NEGATIVE, _INEXACT_AS_FLOAT, _ABOVE_INT64 = (
    1 << bit for bit in range(9)
)
_TYPES = {type(None): _NULL, bool: _BOOL, float: _FLOAT}
_MISSING = _ABSENT | _NULL


def _traits_of(value: Any) -> int:
    if type(value) is not int or not -(2**63) <= value < 2**64:
        return _TYPES.get(type(value), _OTHER)
    traits = _INT | _NEGATIVE if value < 0 else _INT
    if abs(value) > 2**53:
        traits |= _INEXACT_AS_FLOAT
    if value >= 2**63:
        traits |= _ABOVE_INT64
    return traits


def traits_of_all(values: Iterable[Any]) -> int:
    """The traits of a column of attribute values. Those of two parts are joined with `|`."""
    traits = 0
    for value in values:
        traits |= _traits_of(value)
    return traits


def narrowest_dtype(traits: int) -> str:
    """The first of bool, int64, uint64, float64 and object that changes no value of a column."""
    types = traits & (_BOOL | _INT | _FLOAT | _OTHER | _MISSING)
    if types == _BOOL:
        return "bool"
    if types == _INT and not traits & _ABOVE_INT64:
        return "int64"
    if types == _INT and not traits & _NEGATIVE:
        return "uint64"
    if types in (_FLOAT, _FLOAT | _INT) and not traits & _INEXACT_AS_FLOAT:
        return "float64"
    return "object"


class AttributeValues(NamedTuple):
    """One key's parsed value in each episode, and the traits of each value."""

    values: Array
    traits: Array

    @classmethod
    def absent(cls, count: int) -> "AttributeValues":
        return cls(np.full(count, None), np.full(count, _ABSENT, np.uint16))

    def to_pandas(self) -> Any:
        """A typed column. Left to itself, pandas would round large integers beside a gap."""
        import pandas as pd

        traits = int(np.bitwise_or.reduce(self.traits))
        dtype = narrowest_dtype(traits & ~_MISSING)
        if dtype in ("float64", "object") or not traits & _MISSING:
            return self.values.astype(dtype, copy=False)
        is_missing = self.traits & _MISSING != 0
        nullable = pd.arrays.BooleanArray if dtype == "bool" else pd.arrays.IntegerArray
        return nullable(np.where(is_missing, 0, self.values).astype(dtype), is_missing)

    def to_arrow(self) -> Any:
        """An Arrow array of numbers or of text. Other values, and mixed ones, become JSON text."""
        dtype = narrowest_dtype(int(np.bitwise_or.reduce(self.traits)) & ~_MISSING)
        cells = self.values.tolist()
        if dtype != "object":
            return pa.array(cells, pa.type_for_alias(dtype))
        if not all(isinstance(cell, str | None) for cell in cells):
            cells = [None if cell is None else to_json(cell) for cell in cells]
        return pa.array(cells, pa.large_string())


class AttributeColumns:
    """Turns episodes' attributes into the columns of a DataFrame.

    It caches the episodes of the last call, so that the next call parses only new ones. It is
    thread-safe, and a pickle leaves the cache out.
    """

    def __init__(self) -> None:
        self._known: tuple[int, Ints, dict[str, AttributeValues]] = -1, np.empty(0, np.int64), {}

    def __reduce__(self) -> tuple[Any, ...]:
        return AttributeColumns, ()

    def of(self, attrs: Attributes, ids: Ints) -> dict[str, Any]:
        """The columns of `parse`, typed for pandas."""
        return {key: column.to_pandas() for key, column in self.parse(attrs, ids).items()}

    def parse(self, attrs: Attributes, ids: Ints) -> dict[str, AttributeValues]:
        """A column for each key that any of the rising `ids` has, in the order of appearance."""
        revision, known_ids, known = self._known
        if revision != attrs.revision:
            known_ids, known = known_ids[:0], {}
        at, is_known = find(known_ids, ids)
        old_rows, kept_rows = _as_slice(at[is_known]), _as_slice(np.flatnonzero(is_known))
        columns: dict[str, AttributeValues] = defaultdict(lambda: AttributeValues.absent(len(ids)))
        for key, old in known.items():
            traits = old.traits[old_rows]
            if (traits != _ABSENT).any():
                columns[key].values[kept_rows] = old.values[old_rows]
                columns[key].traits[kept_rows] = traits
        new_rows = np.flatnonzero(~is_known)
        for key, (positions, values) in _parse_by_key(attrs, ids[new_rows]).items():
            rows = new_rows[positions]
            columns[key].values[rows] = np.fromiter(values, object, len(values))
            columns[key].traits[rows] = list(map(_traits_of, values))
        self._known = attrs.revision, ids, columns
        return dict(columns)


def _parse_by_key(attrs: Attributes, ids: Ints) -> dict[str, tuple[list[int], list[Any]]]:
    """For each key: the positions in `ids` of the episodes that have it, and their values."""
    found: dict[str, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
    for position, (episode, text) in enumerate(zip(ids.tolist(), attrs.texts(ids), strict=True)):
        for key, value in parse_attrs(episode, text).items() if text else ():
            positions, values = found[key]
            positions.append(position)
            values.append(value)
    return found


def _as_slice(rows: Ints) -> Ints | slice:
    """The rising `rows` as a slice if they have no gaps, since that copies objects far faster."""
    is_run = len(rows) and rows[-1] - rows[0] == len(rows) - 1
    return slice(rows[0], rows[-1] + 1) if is_run else rows


def episode_table(
    source: Source, state: State, episodes: Table, attributes: AttributeColumns, has_sums: bool
) -> "pd.DataFrame":
    """The DataFrame of `episodes`. An attribute whose name is taken gets the prefix "attrs.".

    `has_sums` says that the log's sums are those of the state's column `reward`.
    """
    import pandas as pd

    columns: dict[str, Any] = {
        "length": episodes.stop - episodes.start,
        "complete": episodes.complete,
        "start": episodes.start,
    }
    if has_reward(state.schema):
        columns["total_reward"] = _total_rewards(source, state, episodes, has_sums)
    by_key = attributes.of(state.attrs, episodes.id)
    for key, values in by_key.items():
        columns[attribute_label(key, by_key, columns)] = values
    return pd.DataFrame(columns, index=pd.Index(episodes.id, name="episode", copy=True))


def attribute_label(key: str, keys: Collection[str], taken: Collection[str]) -> str:
    """The label of `key`, one of the attributes `keys`, in a table whose labels are `taken`."""
    label = key
    while label in taken or (label != key and label in keys):
        label = f"attrs.{label}"
    return label


def _total_rewards(source: Source, state: State, episodes: Table, has_sums: bool) -> Floats:
    """Each episode's sum of rewards.

    The log has the sums, except where an episode's first steps were evicted or the column is new.
    """
    totals = episodes.reward.copy()
    if (is_unknown := episodes.is_cut | np.isnan(totals) | (not has_sums)).any():
        unknown = episodes.rows(is_unknown)
        totals[is_unknown] = summed_rewards(source, state, unknown.id, unknown.start, unknown.stop)
    return totals
