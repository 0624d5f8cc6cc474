"""Checks users' data against a store's schema, or finds the schema in the first data."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trajstore._arrays import Array
from trajstore._columns import values
from trajstore._columns.encodings import Encodings
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column, Schema, check_names, flatten
from trajstore._display import format_names
from trajstore.errors import SchemaError


@dataclass
class Validator:
    schema: Schema
    """Empty until data has been seen, if the store has none yet."""
    encodings: Encodings
    trusted: bool

    def validate(
        self,
        steps: Any,
        final: Any,
        axes: tuple[int, int],
        final_name: str,
        lead: tuple[int, ...] | None = None,
    ) -> tuple[Schema, dict[str, Array], dict[str, Array]]:
        """The schema, and the stored forms of `steps` and `final`, which have `axes` leading axes.

        `lead` gives the sizes of those axes, where they are known. The caller has more to check, so
        it keeps the schema itself.
        """
        # A mapping is a value of such a column, and no group of columns.
        tables = [name for name, column in self.schema.items() if not column._is_array]
        leaves = flatten(steps, {*self.encodings.kinds, *tables})
        finals = flatten(final, leaves)
        if lead:
            _check_leading(lead, leaves, "")
            _check_leading(lead, finals, f"in {final_name}=, ")
        schema = self.schema or self._infer(leaves, finals, axes[0], final_name)
        if leaves.keys() != schema.keys():
            raise SchemaError(f"the columns are not the store's: {_difference(leaves, schema)}")
        expected = {name: column for name, column in schema.items() if column.final}
        if finals.keys() != expected.keys():
            raise SchemaError(
                f"{final_name}= must give the columns that have final values in this store: "
                f"{_difference(finals, expected)}"
            )
        stored = {
            name: values.store(name, column, leaves[name], axes[0], trusted=self.trusted)
            for name, column in schema.items()
        }
        try:
            stored_finals = {
                name: values.store(name, column, finals[name], axes[1], trusted=self.trusted)
                for name, column in expected.items()
            }
        except SchemaError as error:
            raise SchemaError(f"in {final_name}=, {error}") from None
        return schema, stored, stored_finals

    def _infer(
        self, leaves: dict[str, Any], finals: dict[str, Any], axes: int, label: str
    ) -> Schema:
        check_names(leaves)
        if strangers := finals.keys() - leaves.keys():
            raise SchemaError(
                f"{label}= names {format_names(sorted(strangers))}, which is not a column"
            )
        schema = {}
        for name, leaf in leaves.items():
            kind = self.encodings.declared_kind(name)
            column = values.infer(name, leaf, axes, kind, trusted=self.trusted)
            if kind_of(column).has_files and kind is None and name in self.encodings.codecs:
                column = Column("tensor", column.dtype, column.shape)
            schema[name] = replace(column, final=name in finals)
        self.encodings.resolve(schema)
        return schema


def _check_leading(lead: tuple[int, ...], leaves: Mapping[str, Any], where: str) -> None:
    for name, leaf in leaves.items():
        shape = values.leading_shape(name, leaf, len(lead))
        if shape != lead:
            raise SchemaError(
                f"{where}column {name!r} must begin with the axes {lead}, as num_envs and done= "
                f"say; not with {shape}"
            )


def _difference(given: Mapping[str, Any], expected: Mapping[str, Any]) -> str:
    missing = [name for name in expected if name not in given]
    unknown = [name for name in given if name not in expected]
    sides = (("missing", missing), ("unexpected", unknown))
    return "; ".join(f"{label} {format_names(names)}" for label, names in sides if names)


def common_length(columns: Mapping[str, Array]) -> int:
    """The number of steps in an episode's columns."""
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
