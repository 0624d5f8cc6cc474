"""Gives one episode its share of each column: as steps, as a final value, or as an attribute."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from trajstore._convert.named import spellings
from trajstore._convert.named.boundaries import Cuts
from trajstore._convert.named.bundle import LazyRows
from trajstore._convert.reader import Leaf
from trajstore.errors import CorruptionError

_MAX_ATTRIBUTE_SIZE = 1024


def shares(
    columns: Mapping[str, LazyRows], count: int, cuts: Cuts, position: int
) -> tuple[dict[str, Leaf], dict[str, Any]]:
    """The leaves and attributes of the episode at that position, in a run of `count` steps."""
    rows = cuts.rows_of(position)
    episodes = len(cuts.stops)
    final_row = -1 if cuts.final_rows is None else cuts.final_rows[position]
    with_final_row = _observations_without_copy(columns) if final_row >= 0 else []
    is_in_order = cuts.order is None or cuts.final_rows is not None
    start_flags = spellings.all_named("first", columns)
    leaves, attrs = {}, {}
    for name, column in columns.items():
        extra_rows = len(column) - count
        if name in with_final_row and extra_rows in (0, 1):
            leaves[name] = Leaf(partial(column.take, np.append(rows, final_row)), has_final=True)
        elif extra_rows == episodes and cuts.order is None:
            with_final = np.append(rows, rows[-1] + 1) + position
            leaves[name] = Leaf(partial(column.take, with_final), has_final=True)
        elif extra_rows == 0 or (extra_rows == 1 and (is_in_order or name in start_flags)):
            # With one row more, that after an end is a reset, and no final value.
            leaves[name] = Leaf(partial(column.take, rows))
        elif column.is_pickle or not _describes(column, count, episodes):
            leaves[name] = Leaf(partial(_refuse, column, count))
        elif len(column) == episodes > 1:
            attrs[name] = column.read(position, position + 1)[0]
        else:
            attrs[name] = column.whole()
    return leaves, attrs


def _observations_without_copy(columns: Mapping[str, LazyRows]) -> list[str]:
    """A copy of the next observations gives the final ones by itself."""
    roots = {name.partition("/")[0] for name in columns}
    uncopied = set(spellings.all_named("observation", roots)) - spellings.next_paths(columns).keys()
    return [name for name in columns if name.partition("/")[0] in uncopied]


def _describes(column: LazyRows, steps: int, episodes: int) -> bool:
    """Whether it is about the episodes or the file, and is not a column that has lost rows."""
    shape = column.shape[1:] if len(column) == episodes else column.shape
    is_small = np.prod(shape, dtype=object) <= _MAX_ATTRIBUTE_SIZE
    return bool(is_small) and (len(column) in (0, 1, episodes) or 2 * len(column) < steps)


def _refuse(column: LazyRows, steps: int) -> None:
    column.read(0, min(1, len(column)))  # A pickle has a refusal of its own.
    raise CorruptionError(f"{column.label} has {len(column):,} rows, but there are {steps:,} steps")
