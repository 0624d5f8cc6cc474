"""Actions as differences from the state at a slice's start."""

import json
import os
from collections.abc import Iterable, Mapping, Set
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from trajstore._arrays import Array, integer
from trajstore._columns.schema import Column, Schema
from trajstore._display import format_names
from trajstore._read.selection import Selection
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingColumnError, storage_errors

_FLOATS = ("float16", "float32", "float64")


@dataclass(frozen=True, init=False)
class Relative:
    """Has a `SliceDataset` subtract the state at each slice's start from all steps of a column.

    Elements are paired by the names in the store's metadata. If either column has no names, they
    are paired by position, and the widths must be equal. `dataset.relative[column]` is a copy that
    knows the pairs. Save that copy, and use it on the robot.

    For a slice that starts in padding, the state is that of the episode's first step. Absent
    actions stay zero. A relative column cannot be in `next`.

    Args:
        column: The actions, a vector of floats. They keep their dtype.
        to: The state, a vector of floats. The view need not select it. Where it is absent at the
            start, all of `column` is absent.
        absolute: The names or positions of the elements of `column` that stay as they are.
        pairs: For each element of `column`, the name or position of the one in `to` to subtract, or
            None to leave it absolute. It overrides the pairing by name or position.
    """

    column: str
    to: str
    absolute: tuple[str | int, ...]
    pairs: tuple[str | int | None, ...] | None

    def __init__(
        self,
        column: str,
        to: str,
        absolute: str | int | Iterable[str | int] = (),
        *,
        pairs: Iterable[str | int | None] | None = None,
    ) -> None:
        if not (isinstance(column, str) and isinstance(to, str)):
            raise ArgumentTypeError(f"column and to must be names, not {column!r} and {to!r}")
        paired = None if pairs is None else _elements("pairs", pairs, may_be_none=True)
        vars(self).update(
            column=column, to=to, absolute=_elements("absolute", absolute), pairs=paired
        )

    def inverse(self, values: Any, state: Any) -> Any:
        """The absolute actions for relative `values`. Both are NumPy arrays, or both are tensors.

        Args:
            values: A chunk, `[..., T, width]`, or one action, `[width]`, in the column's own units.
            state: `to` at the chunk's start, not normalised: `[..., width]` or `[..., 1, width]`.
        """
        positions = self._positions()
        is_numpy = {isinstance(x, np.ndarray) for x in (values, state)}
        if len(is_numpy) > 1 or not (hasattr(values, "shape") and hasattr(state, "shape")):
            raise ArgumentTypeError(
                "values and state must both be NumPy arrays or both be tensors, not "
                f"{type(values).__name__} and {type(state).__name__}"
            )
        chunks, least = tuple(values.shape[:-2]), max(positions) + 1
        if state.ndim == values.ndim - 1 > 0:
            state = state[..., None, :]
        leading = (*chunks, 1) if values.ndim > 1 else ()
        fits = state.ndim and state.shape[:-1] == leading and state.shape[-1] >= least
        if not fits or values.shape[-1:] != (len(positions),):
            raise ArgumentError(
                f"inverse takes values [..., T, {len(positions)}] and one state [..., {least} or "
                f"more] for each chunk, not {list(values.shape)} and {list(state.shape)}"
            )
        return values + self._origin(state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the columns' names and `pairs` to a JSON file.

        For each element of the action, `pairs` has the position in the state to add, or `null`.

        Args:
            path: The file to write, such as one beside a checkpoint.
        """
        self._positions()
        with storage_errors(f"write {path}"):
            Path(path).write_text(json.dumps(asdict(self)) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote. It needs no store.

        Args:
            path: The JSON file.
        """
        data = Path(path).read_bytes()
        try:
            relative = cls(**json.loads(data))
            relative._positions()
        except (ValueError, TypeError, RecursionError) as error:
            raise ArgumentError(f"{path} is not what Relative.save writes: {error!r}") from None
        return relative

    def _positions(self) -> list[int]:
        """For each element, the position in the state to subtract, or -1 if it is absolute."""
        pairs = self.pairs or ()
        needs_store = any(x is not None and (isinstance(x, str) or x < 0) for x in pairs)
        if needs_store or self.absolute or not pairs:
            raise ArgumentError(
                f"only a store's names tell how {self.column!r} pairs with {self.to!r}: use "
                f"dataset.relative[{self.column!r}], or Relative.load of the file that it saved"
            )
        return [-1 if x is None else int(x) for x in pairs]

    def _origin(self, state: Any) -> Any:
        """What is subtracted from each element, given the `state`. Zero for the absolute ones."""
        positions = self._positions()
        origin = state[..., [max(x, 0) for x in positions]]
        origin[..., [index for index, x in enumerate(positions) if x < 0]] = 0
        return origin

    def _subtract(self, values: Array, state: Array) -> None:
        """Make `values`, `[B, T, width]`, relative to `state`, `[B, 1, width]`, in place."""
        with np.errstate(invalid="ignore"):  # Infinities give NaN.
            values -= self._origin(state)

    def _paired(self, selection: Selection) -> Self:
        """A copy with no `absolute`, whose `pairs` are positions."""
        schema, own = selection.schema, selection.names.get(self.column)
        width = _width(self.column, schema.get(self.column), schema)
        to, theirs = selection.find_column(self.to)
        state_width = _width(self.to, selection.state.schema.get(to), schema)
        absolute = {_position(x, self.column, width, own) for x in self.absolute}
        if len(absolute) < len(self.absolute):
            raise ArgumentError(
                f"absolute has an element twice: it takes names or positions, not a mask: "
                f"{self.absolute}"
            )
        pairs = self.pairs
        if pairs is None and own and theirs and own != theirs:
            pairs = tuple(own)
            if lacking := [x for i, x in enumerate(own) if i not in absolute and x not in theirs]:
                raise ArgumentError(
                    f"{self.column!r} has {format_names(lacking)}, but {self.to!r} has only "
                    f"{format_names(theirs)}: list those in absolute=, or give pairs="
                )
        elif pairs is None:
            pairs = tuple(range(width))
            if width != state_width:
                raise ArgumentError(
                    f"{self.column!r} has {width} elements and {self.to!r} has {state_width}, with "
                    "no names to pair them by: name both in the metadata, or give pairs="
                )
        if len(pairs) != width:
            raise ArgumentError(f"pairs has {len(pairs)} items, but {self.column!r} has {width}")
        positions = [
            None if x is None or index in absolute else _position(x, self.to, state_width, theirs)
            for index, x in enumerate(pairs)
        ]
        return replace(self, absolute=(), pairs=tuple(positions))


def by_column(relative: Relative | Iterable[Relative] | None) -> dict[str, Relative]:
    """Check a dataset's `relative` argument."""
    given = list(relative) if isinstance(relative, Iterable) else [relative] if relative else []
    if not all(isinstance(x, Relative) for x in given):
        raise ArgumentTypeError(
            f"relative must be a trajstore.Relative or a list, not {relative!r}"
        )
    found = {x.column: x for x in given}
    if len(found) < len(given):
        raise ArgumentError("relative names a column twice")
    return found


def _elements(name: str, given: Any, may_be_none: bool = False) -> tuple[Any, ...]:
    """Check the names and positions in the argument `name`."""
    if isinstance(given, Mapping) or (may_be_none and isinstance(given, Set)):
        raise ArgumentTypeError(f"{name} takes a list, not a {type(given).__name__}: {given!r}")
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if any(isinstance(x, bool | np.bool_) for x in items):
        raise ArgumentTypeError(f"{name} takes names or positions, not a mask: {given!r}")
    return tuple(
        x if isinstance(x, str) or (may_be_none and x is None) else integer(name, x) for x in items
    )


def _width(name: str, column: Column | None, schema: Schema) -> int:
    if column is None:
        raise MissingColumnError(f"no column {name!r}; the columns are {format_names(schema)}")
    if not (column._is_array and column.dtype in _FLOATS and len(column.shape) == 1):
        raise ArgumentError(
            f"Relative needs vectors of {format_names(_FLOATS)}, but {name!r} holds {column}"
        )
    return column.shape[0]


def _position(element: str | int, column: str, width: int, names: list[str] | None) -> int:
    if not isinstance(element, str):
        if not -width <= element < width:
            raise ArgumentError(f"{column!r} has {width} elements, so none at {element}")
        return element % width
    if not names:
        raise ArgumentError(
            f"the metadata has no names for {column!r}: give the position of {element!r}"
        )
    if names.count(element) != 1:
        raise ArgumentError(
            f"{column!r} has {names.count(element) or 'no'} elements named {element!r}; its names "
            f"are {format_names(names)}"
        )
    return names.index(element)
