"""The attributes that a dataset puts into its batches, as one array for each key."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from trajstore._arrays import Array, Ints, find
from trajstore._columns.schema import ancestors
from trajstore._display import format_names
from trajstore._format.attributes import Attributes, parse_attrs
from trajstore._format.table import Table
from trajstore._read.selection import Selection
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingColumnError

_EXACT_IN_FLOAT = 2**53


@dataclass(frozen=True, eq=False)
class ChosenAttributes:
    """Some attributes of each episode of a selection.

    A key's dtype is chosen for all episodes together, so it is the same in every batch.
    """

    revision: int
    episodes: Table
    values: Table
    """A column for each key, by its path in a batch, with a row for each of `episodes`."""

    @classmethod
    def of(cls, keys: tuple[str, ...], selection: Selection, older: Self | None) -> Self:
        """Given the `older` ones of the same view, only the new episodes' texts are parsed."""
        attrs, episodes = selection.state.attrs, selection.episodes
        if older is not None and older.revision == attrs.revision:
            known = older._leading(episodes)
            added = _parsed(keys, attrs, episodes.id[len(known) :])
            dtypes = {path: column.dtype for path, column in known.columns.items()}
            if len(known) and all(_holds(dtypes[path], added[path]) for path in added):
                typed = {path: _array(added[path], dtypes[path]) for path in added}
                return cls(attrs.revision, episodes, known.extended(Table(**typed)))
        parsed = _parsed(keys, attrs, episodes.id)
        typed = {path: _array(values, _narrowest(values)) for path, values in parsed.items()}
        return cls(attrs.revision, episodes, Table(**typed))

    def at(self, positions: Ints) -> dict[str, Array]:
        return {path: column[positions] for path, column in self.values.columns.items()}

    def _leading(self, episodes: Table) -> Table:
        """The values of as many of the first `episodes` as are known here."""
        start, stop = episodes.overlap(self.episodes)
        if stop:
            return self.values.window(start, stop)
        positions, is_known = find(self.episodes.id, episodes.id)
        return self.values.rows(positions[np.logical_and.accumulate(is_known)])


def checked_keys(attrs: str | Iterable[str] | None) -> tuple[str, ...]:
    is_several = isinstance(attrs, Iterable) and not isinstance(attrs, str)
    keys = () if attrs is None else tuple(attrs) if is_several else (attrs,)
    names = tuple(key for key in keys if isinstance(key, str))
    if len(names) != len(keys):
        raise ArgumentTypeError(f"attrs must list keys, as in ['task_id']; not {attrs!r}")
    for name in names:
        if clashes := [group for group in ancestors(name) if group in names]:
            raise ArgumentError(f"a batch nests {name!r} under {clashes[0]!r}: ask for only one")
    return names


def check_has(keys: Iterable[str], attrs: Mapping[str, Any], episode: int) -> None:
    for key in keys:
        if key not in attrs:
            others = f"only {format_names(attrs)}" if attrs else "nor any other"
            raise MissingColumnError(
                f"episode {episode} has no attribute {key!r}, {others}. Give it one with "
                "set_attrs, or filter such episodes out"
            )


def _parsed(keys: tuple[str, ...], attrs: Attributes, ids: Ints) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {key: [] for key in keys}
    for episode, text in zip(ids.tolist(), attrs.texts(ids), strict=True):
        found = parse_attrs(episode, text) if text else {}
        check_has(keys, found, episode)
        for key, values in columns.items():
            values.append(found[key])
    return {f"_attrs/{key}": values for key, values in columns.items()}


def _narrowest(values: list[Any]) -> np.dtype[Any]:
    dtypes = map(np.dtype, ("bool", "int64", "float64", "object"))
    return next(dtype for dtype in dtypes if _holds(dtype, values))


def _holds(dtype: np.dtype[Any], values: list[Any]) -> bool:
    """Whether it changes none of the values."""
    if dtype.kind == "b":
        return all(type(value) is bool for value in values)
    if dtype.kind == "i":
        return all(type(value) is int and -(2**63) <= value < 2**63 for value in values)
    if dtype.kind == "f":
        return all(
            type(value) is float or (type(value) is int and abs(value) <= _EXACT_IN_FLOAT)
            for value in values
        )
    return True


def _array(values: list[Any], dtype: np.dtype[Any]) -> Array:
    return np.fromiter(values, dtype, len(values))  # `np.array` would look inside lists.
