"""Finds the columns and size of a source's episode, and tells whether it fits the others."""

from dataclasses import replace
from typing import Any

import numpy as np

from trajstore._columns import values
from trajstore._columns.cells import raw_bytes
from trajstore._columns.encodings import Encodings
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column, Schema
from trajstore._columns.validator import Validator
from trajstore._columns.values import StoredValues
from trajstore.episode import Episode
from trajstore.errors import SchemaError

_CELL_BYTES = 100
_EPISODE_BYTES = 2000


def schema_of(episode: Episode, encodings: Encodings) -> dict[str, Column]:
    """The columns that a store would have if this were its first episode. Nothing is decoded."""
    schema = {}
    for name, rows in episode._leaves.items():
        if isinstance(rows, StoredValues) and kind_of(rows.column).has_files:
            column = rows.column
        else:
            rows = rows.data if isinstance(rows, np.ma.MaskedArray) else rows
            column = values.infer(name, rows, 1, encodings.declared_kind(name), trusted=False)
        is_optional = column.optional or encodings.is_optional(name)
        schema[name] = replace(column, final=name in episode._finals, optional=is_optional)
    return schema


def conform(episode: Episode, schema: Schema, encodings: Encodings) -> Episode:
    """The episode with the types of `schema`. Raises a `SchemaError` if it does not fit.

    A store takes its types from its first episode, which may have integers where most have floats.
    """
    own = schema_of(episode, encodings)
    expected = {name: x for name, x in schema.items() if name in own or not x.optional}
    expected |= {name: x for name, x in own.items() if x.optional and name not in schema}
    if own == expected:
        return episode
    for name in own.keys() & schema.keys():
        if kind_of(own[name]).has_files or kind_of(schema[name]).has_files:
            # Frames are compared by their size, since converting them would decode them.
            if (own[name].dtype, own[name].shape) != (schema[name].dtype, schema[name].shape):
                raise SchemaError(f"column {name!r} holds {own[name]}, and not {schema[name]}")
            expected[name] = replace(own[name], final=schema[name].final)
    validator = Validator(expected, encodings, trusted=False)
    _, stored, _ = validator.validate(episode._leaves, episode._finals, (1, 0), "final")
    columns: dict[str, Any] = {
        name: episode._leaves[name] if own[name] == column else StoredValues(column, stored[name])
        for name, column in expected.items()
    }
    return Episode(columns, episode._finals, episode.attrs, complete=episode.complete)


def weight(episode: Episode) -> int:
    """Roughly the bytes of memory that an episode of a stream takes."""
    size = _EPISODE_BYTES
    for leaf in episode._leaves.values():
        rows = leaf.rows if isinstance(leaf, StoredValues) else leaf
        if isinstance(rows, np.ndarray):
            size += raw_bytes(rows)
        else:
            size += sum(getattr(x, "nbytes", 0) or len(str(x)) + _CELL_BYTES for x in rows)
    return size
