"""Checks an episode's or a step's columns against a schema, which it infers and extends."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trajstore._arrays import Array
from trajstore._columns import signals, sparse
from trajstore._columns.absence import to_stored_form
from trajstore._columns.cells import as_cells, has_gaps
from trajstore._columns.encodings import Encodings
from trajstore._columns.kinds import about_column, kind_of
from trajstore._columns.numeric import as_numbers
from trajstore._columns.schema import Column, Schema, check_names, flatten, is_under
from trajstore._columns.signals import CLOCK_COLUMN, Signal
from trajstore._columns.values import StoredValues, infer, is_alike, some_samples, store
from trajstore._display import format_names
from trajstore.errors import SchemaError

_HOW_TO_DECLARE = "Columns that only some steps have are declared with optional=[...]"

Leaves = dict[str, Any]

logger = logging.getLogger("trajstore")


@dataclass
class Validator:
    """Checks users' data against a store's schema, or infers the schema from the first data."""

    schema: Schema
    """Empty until data has been seen, if the store has none yet."""
    encodings: Encodings
    trusted: bool

    def validate_episode(
        self, steps: Any, final: Any
    ) -> tuple[Schema, dict[str, Array], dict[str, Array]]:
        """As `validate` for a whole episode. Its steps share each signal's samples out."""
        leaves, finals = self._flatten(steps, final)
        finals = {name: x for name, x in finals.items() if not _is_outdated(name, leaves, finals)}
        schema, stored, stored_finals = self._store(leaves, finals, (1, 0), "final", None)
        for name, column in schema.items():
            if not column.clock:
                continue
            times, given = stored[CLOCK_COLUMN], leaves.get(name)
            if isinstance(given, StoredValues):
                _check_same_times(name, given, times)
            final_time = stored_finals.get(CLOCK_COLUMN)
            has_final = not column.final or _is_at(finals.get(name), final_time)
            if isinstance(given, StoredValues) and is_alike(given.column, column) and has_final:
                continue
            cells = stored[name]
            if isinstance(finals.get(name), Signal):
                cells = np.append(cells, stored_finals[name])
            stored[name], final_cell = signals.align_episode(name, column, cells, times, final_time)
            if column.final:
                stored_finals[name] = final_cell
        return schema, stored, stored_finals

    def validate(
        self,
        steps: Any,
        final: Any,
        axes: tuple[int, int],
        final_name: str,
        lead: tuple[int, ...] | None = None,
    ) -> tuple[Schema, dict[str, Array], dict[str, Array]]:
        """Return the schema, and the stored forms of `steps` and `final`.

        `self.schema` is not set here, since the caller may still refuse the data. An optional
        column that is left out is absent. A signal's cells own their samples, and read none yet.

        Args:
            steps: The columns, as nested mappings.
            final: The final values of some columns.
            axes: The numbers of leading axes in `steps` and in `final`.
            final_name: The user's name for the argument `final`, for errors.
            lead: The sizes that the leading axes must have, if they are known.
        """
        return self._store(*self._flatten(steps, final), axes, final_name, lead)

    def _flatten(self, steps: Any, final: Any) -> tuple[Leaves, Leaves]:
        """The leaves of both, but for each None that stands for optional columns."""
        # In a table column, a mapping is a value and not a group of columns.
        whole = {name for name, column in self.schema.items() if not column._is_array}
        leaves = flatten(steps, whole.union(self.encodings.kinds))
        finals = flatten(final, whole.union(leaves))
        for given in (leaves, finals):
            for path in [path for path, leaf in given.items() if type(leaf) is not np.ndarray]:
                given[path] = to_stored_form(path, given[path])
            for path in [path for path, leaf in given.items() if leaf is None]:
                if given is finals and path in leaves and path not in self.schema:
                    continue  # The column is new, and this says that it has final values.
                optional = (name for name, column in self.schema.items() if column.optional)
                if self.encodings.may_gain_under(path) or any(is_under(x, path) for x in optional):
                    del given[path]
        return leaves, finals

    def _store(
        self,
        leaves: Leaves,
        finals: Leaves,
        axes: tuple[int, int],
        final_name: str,
        lead: tuple[int, ...] | None,
    ) -> tuple[Schema, dict[str, Array], dict[str, Array]]:
        if lead:
            _check_leading_axes(lead, leaves, "")
            with_values = {name: x for name, x in finals.items() if x is not None}
            _check_leading_axes(lead, with_values, f"in {final_name}=, ")
        schema = self.schema
        if leaves.keys() != schema.keys() or not schema:
            schema = self._with_new_columns(leaves, finals, axes, final_name)
            optional = {name for name, column in schema.items() if column.optional}
            finals = {name: x for name, x in finals.items() if not (x is None and name in optional)}
        if difference := _describe_difference(leaves, schema):
            raise SchemaError(f"the columns are not the store's: {difference}. {_HOW_TO_DECLARE}")
        expected = {name: column for name, column in schema.items() if column.final}
        if difference := _describe_difference(finals, expected):
            raise SchemaError(
                f"{final_name}= must give the columns that have final values in this store: "
                f"{difference}"
            )
        stored = self._store_each(schema, leaves, axes[0], lead)
        try:
            final_lead = lead if axes[1] else ()
            return schema, stored, self._store_each(expected, finals, axes[1], final_lead)
        except SchemaError as error:
            raise SchemaError(f"in {final_name}=, {error}") from None

    def _store_each(
        self, schema: Schema, leaves: Leaves, axes: int, lead: tuple[int, ...] | None
    ) -> dict[str, Array]:
        stored = {
            name: store(name, column, leaves[name], axes, trusted=self.trusted)
            for name, column in schema.items()
            if name in leaves
        }
        if len(stored) == len(schema):
            return stored
        if lead is None:
            by_step = (rows for name, rows in stored.items() if not schema[name].clock)
            lead = next(by_step, sparse.absent((0,) * axes)).shape[:axes]
        return {name: stored[name] if name in stored else sparse.absent(lead) for name in schema}

    def _with_new_columns(
        self, leaves: Leaves, finals: Leaves, axes: tuple[int, int], final_name: str
    ) -> Schema:
        """The schema, with the columns of the first data or with optional ones that are new.

        An optional column's type is unknown until it has a value. One that has none yet is taken
        out of `leaves` and `finals`.
        """
        encodings, is_first = self.encodings, not self.schema
        new = [name for name in {**leaves, **finals} if name not in self.schema]
        new = [name for name in new if is_first or self._may_gain(name, leaves.get(name))]
        if not new and not is_first:
            return self.schema
        if unknown := [x for x in new if x not in leaves and not encodings.is_optional(x)]:
            raise SchemaError(
                f"{final_name}= names {format_names(sorted(unknown))}, which is not a column"
            )
        check_names([*self.schema, *new])
        schema = dict(self.schema)
        for name in sorted(new, key=lambda name: name != CLOCK_COLUMN):  # Signals need the clock.
            column = self._infer(name, leaves.get(name), axes[0], schema)
            column = column or self._infer(name, finals.get(name), axes[1], schema)
            if column is None:
                leaves.pop(name, None)
                finals.pop(name, None)
            else:
                is_final = schema[CLOCK_COLUMN].final if column.clock else name in finals
                schema[name] = replace(column, final=is_final)
        schema = {name: schema[name] for name in [*self.schema, *new] if name in schema}
        check_names(schema)
        encodings.resolve(schema, self.schema)
        for path in encodings.inherited if is_first else ():
            if not any(is_under(x, path) for x in schema) and not encodings.may_gain_under(path):
                logger.warning("The store was given an encoding for %r, which is no column.", path)
        return schema

    def _may_gain(self, name: str, leaf: Any) -> bool:
        is_optional = isinstance(leaf, StoredValues) and leaf.column.optional
        return is_optional or self.encodings.is_optional(name)

    def _infer(self, name: str, leaf: Any, axes: int, schema: Schema) -> Column | None:
        """The column for `leaf`, as it was declared. None if it is optional, and has no value."""
        encodings = self.encodings
        kind, signal_path = encodings.declared_kind(name), encodings.signal_path(name)
        source = leaf.column if isinstance(leaf, StoredValues) else None
        is_optional = encodings.is_optional(name) or bool(source and source.optional)
        is_signal = signal_path is not None or bool(source and source.clock)
        if is_optional:
            with about_column(name):
                leaf, axes = some_samples(name, leaf, axes, is_signal), 1
            if leaf is None:
                return None
            if kind != "json" and has_gaps(leaf):
                raise SchemaError(f"the signal {name!r} has None as a sample: leave that one out")
        column = infer(name, leaf, axes, kind, trusted=self.trusted)
        if kind_of(column).has_files and kind is None and name in encodings.codecs:
            # Stored images that were given a codec for tensors become tensors.
            column = Column("tensor", column.dtype, column.shape)
        if not is_optional:
            return column
        with about_column(name):
            if column._is_array and 0 in column.shape:
                raise ValueError(f"has no elements, so it cannot be optional: it holds {column}")
            clock = signals.clock_of(schema) if is_signal else None
        max_age = encodings.signals.get(signal_path or "", source.max_age if source else None)
        return replace(column, optional=True, clock=clock, max_age=max_age)


def _is_outdated(name: str, leaves: Leaves, finals: Leaves) -> bool:
    """Whether a signal's final value was carried over without its samples or its time."""
    if not isinstance(final := finals[name], StoredValues) or not final.column.clock:
        return False
    steps = leaves.get(name)
    return CLOCK_COLUMN not in finals or not isinstance(steps, StoredValues)


def _is_at(final: Any, time: Array | None) -> bool:
    """Whether `final` is a signal's stored final value, for that final `time`."""
    if not isinstance(final, StoredValues) or time is None:
        return False
    return final.step_times is None or final.step_times.tobytes() == time.tobytes()


def _check_same_times(name: str, given: StoredValues, step_times: Array) -> None:
    if given.step_times is not None and given.step_times.tobytes() != step_times.tobytes():
        raise SchemaError(
            f"{CLOCK_COLUMN!r} was changed, but the signal {name!r} was not. Give it as a Signal "
            f"on the new clock: episode.signal({name!r}) has its samples"
        )


def _check_leading_axes(lead: tuple[int, ...], leaves: Mapping[str, Any], where: str) -> None:
    for name, leaf in leaves.items():
        shape = lead if isinstance(leaf, Signal) else _leading_shape(name, leaf, len(lead))
        if shape != lead:
            raise SchemaError(
                f"{where}column {name!r} must begin with the axes {lead}, as num_envs and done= "
                f"say; not with {shape}"
            )


def _describe_difference(given: Mapping[str, Any], expected: Schema) -> str:
    if given.keys() == expected.keys():
        return ""
    missing = [name for name, x in expected.items() if name not in given and not x.optional]
    unknown = [name for name in given if name not in expected]
    sides = (("missing", missing), ("unexpected", unknown))
    return "; ".join(f"{label} {format_names(names)}" for label, names in sides if names)


def common_length(columns: Mapping[str, Array]) -> int:
    """The number of steps in an episode's columns. Raises unless all agree, and it is not 0."""
    lengths = {name: len(rows) for name, rows in columns.items()}
    counts = Counter(lengths.values())
    if len(counts) > 1:
        usual = min(counts) if max(counts) == min(counts) + 1 else counts.most_common(1)[0][0]
        odd = next(name for name, length in lengths.items() if length != usual)
        other = next(name for name, length in lengths.items() if length == usual)
        message = f"column {odd!r} has {lengths[odd]} rows, but {other!r} has {usual}"
        if lengths[odd] == usual + 1:
            message += (
                f". If its last row follows the last step, pass that as final={{{odd!r}: ...}}"
            )
        raise SchemaError(message)
    if 0 in counts:
        raise SchemaError("the episode is empty: it needs at least one step")
    return next(iter(counts))


def _leading_shape(name: str, value: Any, axes: int) -> tuple[int, ...]:
    """The sizes of the first `axes` axes of `value`, or of as many as it has."""
    if isinstance(value, StoredValues):
        return tuple(value.rows.shape[:axes])
    if isinstance(value, np.ndarray) and value.dtype != object:
        return tuple(value.shape[:axes])
    with about_column(name):
        numbers = as_numbers(value) if hasattr(value, "shape") else None
        return numbers.array.shape[:axes] if numbers else as_cells(value, axes).shape
