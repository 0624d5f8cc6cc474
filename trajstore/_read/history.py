"""A store's history as a table."""

from collections import defaultdict

import pandas as pd

from trajstore._display import format_names
from trajstore._format import versions
from trajstore._format.entry import Entry
from trajstore._format.log import Log
from trajstore._format.manifest import file_key
from trajstore._format.state import State
from trajstore._storage import Storage
from trajstore.errors import storage_errors


def history(storage: Storage) -> pd.DataFrame:
    """A row for each commit that the log still has, and for each that a tag keeps."""
    with storage_errors(f"read the log of {storage.url}"):
        log, rows, before = Log(storage), {}, State()
        for state, entry in versions.replay_all(log.files, log.state):
            if entry.header.checkpoint is None:
                rows[state.number] = _row(state, entry.header.time, _action(before, entry, state))
            before = state
        names = defaultdict(list)
        for name, tag in log.state.tags.by_name.items():
            names[tag.number].append(name)
            if tag.number not in rows:  # Its entry was pruned.
                state = versions.load_tag(log.files, log.state, tag)
                rows[tag.number] = _row(state, tag.time, "")
    numbers = sorted(rows)
    labels = ["number", "time", "action", "episodes", "steps", "tags"]
    table = pd.DataFrame([[*rows[number], names[number]] for number in numbers], columns=labels)
    table["time"] = pd.to_datetime(table["time"], unit="s", utc=True)
    return table


def _row(state: State, time: float, action: str) -> list[object]:
    return [state.number, time, action, state.index.num_episodes, state.index.num_steps]


def _action(before: State, entry: Entry, after: State) -> str:
    """The name of the call that made a commit."""
    header = entry.header
    gains_columns = len(entry.pieces) and not header.replaced  # An append brings optional ones.
    if before.schema and entry.schema and not header.reset and not gains_columns:
        return _column_action(before, after)
    actions = {
        "create": not header.number,
        "restore": header.reset,
        f"tag {format_names(header.tagged)}": header.tagged,
        f"untag {format_names(header.untagged)}": header.untagged,
        "set_attrs": header.attrs,
        "trim": header.replaced,
        "compact": header.retired,
        "append": len(entry.pieces),
        "set_metadata": before.settings.metadata != after.settings.metadata,
        "set capacity": before.capacity != after.capacity,
        "set encodings": before.settings.encodings != after.settings.encodings
        or before.settings.pending_encodings != after.settings.pending_encodings,
        "delete": header.removed,
        "vacuum": header.vacuum or header.released or after.settings.history_start == after.number,
    }
    return next((action for action, applies in actions.items() if applies), "upkeep")


def _column_action(before: State, after: State) -> str:
    """The name of the call that changed the schema, with the columns that it changed."""
    if added := [name for name in after.schema if after.key_of(name) not in before.stored]:
        is_revision = file_key(after.key_of(added[0])) in before.in_files
        return f"{'set_values' if is_revision else 'add_columns'} {format_names(added)}"
    if dropped := [name for name in before.schema if before.key_of(name) not in after.stored]:
        return f"drop_columns {format_names(dropped)}"
    if before.schema.keys() == after.schema.keys() and before.keys == after.keys:
        changed = [name for name, column in after.schema.items() if column != before.schema[name]]
        return f"set optional {format_names(changed)}"
    moved = [
        name
        for name in after.schema
        if name not in before.schema or before.key_of(name) != after.key_of(name)
    ]
    return f"rename_columns {format_names(moved)}"
