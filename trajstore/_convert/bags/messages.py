"""Decoded messages, as arrays with a row for each message."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Ints

AXES = ("x", "y", "z", "w")
"""A message that has just the first three of these fields, or all four, becomes one vector."""


class Alike(NamedTuple):
    """Messages whose arrays have the same lengths."""

    rows: Ints
    """Their positions among the messages that were decoded together."""
    fields: dict[str, Array]
    """By path, such as `pose/position`: `[messages, ...]`. Times are in nanoseconds.

    An array of messages adds an axis to each field under it. Text has the dtype `object`, as have
    arrays of arrays whose lengths differ, which are nested lists.
    """


@dataclass
class Decoded:
    """Consecutive messages of one channel."""

    count: int
    groups: list[Alike] = field(default_factory=list)
    unusable: dict[int, str] = field(default_factory=dict)
    """By row: why a message cannot be used."""
    partly_unusable: dict[int, str] = field(default_factory=dict)
    """By row: why a part of a message cannot be used."""
    vectors: set[str] = field(default_factory=set)
    """The paths of the fields whose last axis is `AXES`."""

    def each(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """The row and the fields of each message, in order."""
        places = [(row, x, at) for x in self.groups for at, row in enumerate(x.rows.tolist())]
        for row, group, at in sorted(places, key=lambda place: place[0]):
            yield row, {path: values[at] for path, values in group.fields.items()}

    def stamps(self) -> Ints | None:
        """The time in each message's header, if they have headers. Foxglove's have `timestamp`."""
        stamps = np.zeros(self.count, np.int64)
        for group in self.groups:
            found = group.fields.get("header/stamp", group.fields.get("timestamp"))
            if found is None or found.dtype != np.int64 or found.ndim != 1:
                return None
            stamps[group.rows] = found
        return stamps


def boxed(values: list[Any]) -> Array:
    return np.fromiter(values, object, len(values))


def join(parent: str, name: str) -> str:
    return f"{parent}/{name}" if parent and name else parent or name
