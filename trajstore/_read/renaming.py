"""Other names for a state's columns. Reads go by the columns' keys, so nothing else changes."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from trajstore._columns.encodings import moved_record
from trajstore._columns.schema import check_names, expand
from trajstore._columns.signals import CLOCK_COLUMN
from trajstore._display import format_names
from trajstore._format.metadata import fit_to_schema
from trajstore._format.state import State
from trajstore.errors import ArgumentTypeError, SchemaError

HIDDEN = "_"
"""Before the name of each column that a view had left out when it was renamed."""
READ_BY_NAME = (CLOCK_COLUMN, "reward")
"""Signals and `total_reward` read these even if a view leaves them out, so they get no `HIDDEN`."""


def names_after_renaming(new_paths: Any, columns: Collection[str]) -> dict[str, str]:
    """The new name of each column. A path takes along all under it. The most specific one wins."""
    is_mapping = isinstance(new_paths, Mapping)
    if not is_mapping or not all(isinstance(x, str) for pair in new_paths.items() for x in pair):
        raise ArgumentTypeError(f"renaming takes {{old name: new name}}, not {new_paths!r}")
    names = {name: name for name in columns}
    for path in sorted(new_paths, key=len):
        for name in expand(path, columns):
            names[name] = new_paths[path] + name.removeprefix(path)
    last_with = {new: name for name, new in names.items()}
    if taken := {new for name, new in names.items() if last_with[new] != name}:
        raise SchemaError(
            f"the name {format_names(sorted(taken))} is taken: drop or rename that column"
        )
    return names


def renamed_state(state: State, shown: Collection[str], moves: Mapping[str, str]) -> State:
    """`state` as if the paths in `moves` were renamed, among a view's columns, `shown`."""
    if not state.schema:
        return state
    new_names = names_after_renaming(moves, shown)
    taken = set(new_names.values())
    check_names(taken)
    hidden = {
        name: name if name in READ_BY_NAME and name not in taken else HIDDEN + name
        for name in state.schema
        if name not in new_names
    }
    names = new_names | hidden
    signals = [name for name in shown if state.schema[name].clock]
    if signals and names[CLOCK_COLUMN] != CLOCK_COLUMN:
        raise SchemaError(
            f"{CLOCK_COLUMN!r} is the clock of the signals {format_names(signals)}, so it must "
            "keep its name, or they must be dropped first"
        )
    old = state.settings
    described = fit_to_schema(old.metadata, {name: state.schema[name] for name in shown})
    schema = {new: state.schema[name] for name, new in names.items()}
    settings = replace(
        old,
        encodings={new_names[name]: x for name, x in old.encodings.items() if name in new_names},
        pending_encodings=moved_record(old.pending_encodings, {**dict.fromkeys(hidden), **moves}),
        metadata=fit_to_schema(described, schema, new_names),
    )
    keys = {new: state.key_of(name) for name, new in names.items()}
    return replace(state, schema=schema, keys=keys, settings=settings)
