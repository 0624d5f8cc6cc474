"""Keeps the zeros of absent steps from being stored as data.

An episode gives an optional column or a signal as an array or a list that knows its `Origin`.
Handed to a store again, whole or sliced along time, it is stored as it was read. What NumPy
computes from it knows only which columns it came from, and is refused if they have absent steps.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, SupportsIndex

import numpy as np

from trajstore._columns import signals
from trajstore._columns.values import StoredValues
from trajstore.errors import SchemaError


@dataclass(frozen=True, eq=False)
class Origin:
    """The rows of a stored column that a user was given."""

    name: str
    rows: range | int
    """An int stands for one value, which has no axis of steps."""
    read: Callable[[int, int], StoredValues]
    """Gives the rows from a start to a stop, in the stored form."""

    def stored(self) -> StoredValues:
        rows = self.rows
        if isinstance(rows, int):
            return self.read(rows, rows + 1)[0]
        first = min(rows[0], rows[-1])
        span = self.read(first, max(rows[0], rows[-1]) + 1)
        picked = span[:: rows.step]
        if rows.step == 1 or picked.step_times is None:
            return picked
        # The steps that stay also get the samples of those between them.
        cells, _ = signals.align_episode(self.name, span.column, span.rows, picked.step_times, None)
        return replace(picked, rows=cells)

    def is_present(self) -> bool:
        return bool(self.stored().rows["present"].all())

    def at(self, index: Any) -> "Origin | None":
        """The origin of `value[index]`, if that picks one row or a run of them."""
        if isinstance(self.rows, int) or type(index) is bool:
            return None
        if not isinstance(index, slice | int | np.integer):
            return None
        rows = self.rows[index]
        return None if rows == range(0) else replace(self, rows=rows)


class ArrayWithAbsence(np.ndarray[Any, Any]):
    """The values of an optional column, or what was computed from some."""

    _origin: Origin | None = None
    """None in an array that was computed."""
    _computed_from: frozenset[Origin] = frozenset()

    def __array_finalize__(self, parent: Any) -> None:
        if isinstance(parent, ArrayWithAbsence):
            self._computed_from = _origins_in([parent])

    def __getitem__(self, index: Any) -> Any:
        picked = np.asarray(self)[index]
        first = index[0] if isinstance(index, tuple) and index else index
        if isinstance(first, np.ndarray) and first.ndim:  # The user has chosen the steps.
            return picked
        origin = self._origin and self._origin.at(index)
        # A single number stays a plain one, unless it is the zero of an absent step.
        if origin and (isinstance(picked, np.ndarray) or not (picked or origin.is_present())):
            return with_origin(picked, origin)
        return _computed(picked, [self])

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        result = getattr(ufunc, method)(*_plain(inputs), **_plain(options))
        outs = options.get("out", ())
        return outs[0] if len(outs) == 1 else _computed(result, inputs)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        result = function(*_plain(arguments), **_plain(options))
        # With `np.where`, the user says what the absent steps get.
        return result if function is np.where else _computed(result, arguments)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class ListWithAbsence(list[Any]):
    """The values of an optional column that does not hold numbers."""

    _origin: Origin

    def __getitem__(self, index: Any) -> Any:
        picked = super().__getitem__(index)
        origin = self._origin.at(index) if isinstance(index, slice) else None
        return with_origin(picked, origin) if origin else picked

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return list, (list(self),)


def with_origin(value: Any, origin: Origin) -> Any:
    """`value`, which was loaded from `origin`, in a form that remembers it."""
    if isinstance(value, np.ndarray | np.generic):
        value = np.asarray(value).view(ArrayWithAbsence)
    elif isinstance(value, list) and isinstance(origin.rows, range):
        value = ListWithAbsence(value)
    elif not hasattr(value, "detach"):  # bfloat16 comes as a torch tensor.
        return value
    value._origin = origin
    return value


def origin_of(value: Any) -> Origin | None:
    # A masked array copies the attributes of its data, but its mask says what is absent.
    origin = None if isinstance(value, np.ma.MaskedArray) else getattr(value, "_origin", None)
    return origin if isinstance(origin, Origin) else None


def to_stored_form(name: str, value: Any) -> Any:
    """What a user gives for the column `name`: in its stored form, if an episode gave it."""
    if origin := origin_of(value):
        return origin.stored().with_edits(origin.name, value, int(isinstance(origin.rows, range)))
    for origin in value._computed_from if isinstance(value, ArrayWithAbsence) else ():
        if not origin.is_present():
            raise SchemaError(
                f"column {name!r} was computed from {origin.name!r}, whose absent steps read as "
                f"zeros. {how_to_keep_absence(origin.name)}"
            )
    return value


def how_to_keep_absence(name: str) -> str:
    return (
        f"episode.present({name!r}) says which steps have a value. Give the result as a masked "
        "array or a list with None, for a column in optional=; or as a Signal, for one in "
        "signals=; or fill the other steps with np.where"
    )


def _leaves_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from _leaves_in(value) if type(value) in (list, tuple) else [value]


def _origins_in(values: Iterable[Any]) -> frozenset[Origin]:
    arrays = [value for value in _leaves_in(values) if isinstance(value, ArrayWithAbsence)]
    return frozenset().union(*({x._origin} if x._origin else x._computed_from for x in arrays))


def _computed(result: Any, inputs: Iterable[Any]) -> Any:
    """`result`, as an array that was computed from the `inputs`. A single number stays plain."""
    if type(result) is not np.ndarray or not result.ndim:
        return result
    marked: ArrayWithAbsence = result.view(ArrayWithAbsence)
    marked._computed_from = _origins_in(inputs)
    return marked


def _plain(value: Any) -> Any:
    """Arguments for NumPy, with plain arrays in place of ours."""
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return np.asarray(value) if isinstance(value, ArrayWithAbsence) else value
