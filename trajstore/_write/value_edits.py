"""`set_values`: gives some episodes other values in some columns.

Each segment that holds those episodes gets a joined file with the changed columns, which takes the
place of the arrays that it had. The columns' keys get a new revision, so that snapshots and caches
never mix the old values with the new.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Ints, integer
from trajstore._columns import sparse, values
from trajstore._columns.absence import to_stored_form
from trajstore._columns.encodings import Encodings
from trajstore._columns.schema import Column, expand, flatten
from trajstore._columns.signals import CLOCK_COLUMN
from trajstore._columns.validator import Validator
from trajstore._display import format_names
from trajstore._format.entry import Entry
from trajstore._format.header import Header
from trajstore._format.manifest import Segment, revised_key
from trajstore._format.pieces import NO_PIECES, reward_sums
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._read.selection import Selection
from trajstore._read.source import Source
from trajstore._write import packing, task_numbers
from trajstore._write.edits import check_clock_stays, check_not_recording, check_present
from trajstore._write.task_numbers import TASK, TASK_INDEX
from trajstore._write.transaction import FileColumns, Transaction, lengths_in
from trajstore.episode import Episode
from trajstore.errors import ArgumentTypeError, SchemaError, with_prefix

_EDIT = "set values"


class _NewValues(NamedTuple):
    """One column of one episode, in the stored form."""

    start: int
    """The number of the episode's first step."""
    rows: Array
    final: Array | None
    """The final value as one row, if the column has final values."""

    def between(self, step: int, stop: int) -> Array:
        return self.rows[step - self.start : stop - self.start]

    def at(self, step: int) -> Array:
        """The value of a step as one row. The step after the last has the final value."""
        is_final = step == self.start + len(self.rows)
        return self.final if is_final and self.final is not None else self.between(step, step + 1)


_Changes = dict[int, dict[str, _NewValues]]
"""By episode id and column."""


def set_values(transaction: Transaction, given: Any) -> None:
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(
            f"set_values takes {{id: {{column: values}}}}, not {type(given).__name__}"
        )
    by_id = {integer("an episode's id", key): values for key, values in given.items()}
    source = transaction.source
    while not source.retrying(partial(_attempt, transaction, by_id), source.log.refresh()):
        pass


def _attempt(transaction: Transaction, given: dict[int, Any], state: State) -> bool:
    """Make the change to `state`. False if another commit has meanwhile changed what it needs."""
    source = transaction.source
    changes = _checked_changes(source, state, given)
    if not changes:
        return True
    ids = np.array(sorted(changes), np.int64)
    check_not_recording(state, _EDIT, ids)
    pieces = state.index.pieces_of(ids)
    segments: list[Segment] = []

    def write() -> None:
        segments.clear()
        for key in np.unique(pieces.segment).tolist():
            inside = pieces.where(pieces.segment == key)
            segments.append(_write_file(transaction, state, state.segments[key], inside, changes))

    def propose(now: State) -> Entry | None:
        if now.last_edit > state.number or not _has_same_rows(now, pieces, ids):
            return None
        check_not_recording(now, _EDIT, ids)
        return _entry(now, changes, tuple(segments), pieces)

    transaction.commit(propose, write)
    return bool(transaction.token.is_committed)


def _has_same_rows(state: State, pieces: Table, ids: Ints) -> bool:
    """Whether the episodes `ids` still consist of `pieces`: none was moved, cut or continued."""
    now = state.index.pieces_of(ids)
    places = "episode", "step", "length", "segment", "row"
    return all(np.array_equal(now.columns[name], pieces.columns[name]) for name in places)


def _entry(state: State, changes: _Changes, segments: tuple[Segment, ...], pieces: Table) -> Entry:
    names = {name for columns in changes.values() for name in columns}
    keys = {**state.keys, **{name: revised_key(state.key_of(name)) for name in names}}
    if "reward" not in names:
        return Entry(Header(), state.schema, segments, NO_PIECES, keys=keys)
    # The index keeps each piece's total reward, so the pieces are listed again.
    totals = pieces.reward.copy()
    for position, (episode, step, stop) in enumerate(_spans(pieces)):
        if new := changes[episode].get("reward"):
            rows = {"reward": [new.between(step, stop)]}
            [totals[position]] = reward_sums(state.schema, rows, np.zeros(1, np.int64))
    header = Header(replaced=tuple(sorted(changes)))
    return Entry(header, state.schema, segments, pieces.replace(reward=totals), keys=keys)


def _spans(pieces: Table) -> list[list[int]]:
    """The episode, first step and stop of each piece."""
    spans = np.stack([pieces.episode, pieces.step, pieces.step + pieces.length], axis=1)
    return list(spans.tolist())


# Writing the files.


def _write_file(
    transaction: Transaction, state: State, segment: Segment, pieces: Table, changes: _Changes
) -> Segment:
    """Write the columns that change in `pieces`, and return `segment` with that file joined."""
    changed = {name for episode in pieces.episode.tolist() for name in changes[episode]}
    schema = {name: column for name, column in state.schema.items() if name in changed}

    def read(name: str, rows: Ints) -> Array:
        return transaction.source.read_rows(state, name, np.full(len(rows), segment.id), rows)

    steps = {name: read(name, np.arange(segment.rows)) for name in schema}
    # A segment has the final value of its piece i in the row `~i`.
    finals = {name: read(name, ~np.arange(segment.pieces)) for name in schema if schema[name].final}
    places = zip(_spans(pieces), pieces.row.tolist(), pieces.slot.tolist(), strict=True)
    for (episode, step, stop), row, slot in places:
        for name, new in changes[episode].items():
            steps[name][row : row + stop - step] = new.between(step, stop)
            if name in finals:
                # A piece whose end was trimmed has its final value in the row of steps `~slot`.
                array, at = (finals[name], slot) if slot >= 0 else (steps[name], ~slot)
                array[at : at + 1] = new.at(stop)

    live = state.index.pieces_in([segment.id])
    for name in schema:
        if schema[name].optional:  # The first live piece must not hold a deleted episode's sample.
            steps[name][: live.row.min()] = sparse.absent(())

    configs = {name: x for name, x in state.settings.encodings.items() if name in schema}
    columns = FileColumns(schema, state.keys, configs, exact=True)
    file = transaction.write_file(
        {name: [rows] for name, rows in steps.items()},
        {name: [rows] for name, rows in finals.items()},
        lengths_in(segment, live),
        columns,
    )
    return _joined_with(state, segment, replace(file, columns=tuple(columns.by_key(schema))))


def _joined_with(state: State, segment: Segment, file: Segment) -> Segment:
    """`segment`, with `file` for its columns. Joined files that are left with none are dropped."""
    others = state.in_files.keys() - file.columns
    joined = [
        replace(part, columns=tuple(key for key in part.columns if key in others))
        for part in segment.joined
    ]
    return replace(segment, joined=(*(part for part in joined if part.columns), file))


# Checking the user's values.


def _checked_changes(source: Source, state: State, given: dict[int, Any]) -> _Changes:
    ids = np.array(sorted(given), np.int64)
    check_present(state, ids)
    episodes, changes = state.index.episodes_of(ids), {}
    extents = zip(ids.tolist(), episodes.start.tolist(), episodes.stop.tolist(), strict=True)
    for episode, start, stop in extents:
        try:
            if columns := _checked_columns(
                source, state, episode, given[episode], range(start, stop)
            ):
                changes[episode] = columns
        except (SchemaError, ArgumentTypeError) as error:
            raise with_prefix(f"episode {episode}", error) from None
    if task_numbers.has_numbered_tasks(state.schema):
        _number_tasks(source, state, changes)
    return changes


def _checked_columns(
    source: Source, state: State, episode: int, given: Any, steps: range
) -> dict[str, _NewValues]:
    tables = [name for name, column in state.schema.items() if not column._is_array]
    leaves, is_episode = flatten(given, tables), isinstance(given, Episode)
    leaves = {name: to_stored_form(name, leaf) for name, leaf in leaves.items()}
    check_clock_stays(state.schema, leaves, "changed")
    if is_episode:
        packing.check_finals_are_current(given)
    finals = flatten(given._finals_to_store(), leaves) if is_episode else {}
    for name in leaves:
        if (under := expand(name, state.schema)) != [name]:
            raise SchemaError(f"{name!r} is not one column, but holds {format_names(under)}")
    if extra := [name for name in finals if name not in leaves or not state.schema[name].final]:
        raise SchemaError(f"final= names {format_names(extra)}, which takes no final value here")
    packing.check_trusted({name: state.schema[name] for name in leaves}, leaves)

    checked, trusted = {}, source.options.trusted
    for name, leaf in leaves.items():
        column = state.schema[name]
        final = None
        if column.optional and leaf is None:
            rows, final = sparse.absent(len(steps)), sparse.absent(1)
        elif column.clock:
            rows, final = _aligned(source, state, episode, steps, name, leaf)
        elif is_episode:
            rows = values.store(name, column, leaf, 1, trusted=trusted)
        else:
            rows = _value_or_rows(name, column, leaf, len(steps), trusted)
            if rows.ndim == len(_cell_shape(column)):
                final, rows = rows[None], np.broadcast_to(rows, (len(steps), *rows.shape))
        if name in finals and not column.clock:
            final = values.store(name, column, finals[name], 0, trusted=trusted)[None]
        _check_extent(name, column, rows, final, len(steps))
        encode = partial(
            values.form_of(column).encode_frames, config=state.settings.encodings.get(name)
        )
        rows = encode(rows)  # First, since a signal's final value is one of these frames.
        final = encode(final) if final is not None and column.final else None
        checked[name] = _NewValues(steps.start, rows, final)
    return checked


def _aligned(
    source: Source, state: State, episode: int, steps: range, name: str, given: Any
) -> tuple[Array, Array | None]:
    """A signal's rows and its final value, for the times that the episode's steps have."""
    schema = {key: state.schema[key] for key in (CLOCK_COLUMN, name)}
    clock = schema[CLOCK_COLUMN]
    span = np.array([[episode], [steps.start], [steps.stop + clock.final]])
    rows = source.read_spans(state, {CLOCK_COLUMN: clock}, *span)[CLOCK_COLUMN]
    times = values.StoredValues(clock, rows)
    validator = Validator(schema, Encodings({}, {}), source.options.trusted)
    _, stored, finals = validator.validate_episode(
        {CLOCK_COLUMN: times[: len(steps)], name: given},
        {CLOCK_COLUMN: times[-1]} if clock.final else {},
    )
    return stored[name], finals[name][None] if name in finals else None


def _cell_shape(column: Column) -> tuple[int, ...]:
    """The shape of one value in the stored form."""
    return column._as_stored._array_shape


def _value_or_rows(name: str, column: Column, given: Any, length: int, trusted: bool) -> Array:
    """The stored form of one value or of a row a step, whichever `given` can be."""
    store = partial(values.store, name, column, given, trusted=trusted)
    try:
        value = store(0)
    except SchemaError:
        if _length_of(given) == length:
            return store(1)
        with suppress(SchemaError):  # Rows of another length get a better message later.
            return store(1)
        raise
    if _length_of(given) and not column._is_array:
        try:
            store(1)
        except SchemaError:
            return value
        raise SchemaError(
            f"column {name!r} holds {column}, so a list could be one value or a row for each "
            f"step. Pass trajstore.Episode({{{name!r}: rows}}), which always has a row for each"
        )
    return value


def _length_of(given: Any) -> int:
    """The length of a list or an array, and 0 for any other value."""
    is_sequence = isinstance(given, list | tuple | range) or getattr(given, "ndim", 0) > 0
    return len(given) if is_sequence else 0


def _check_extent(name: str, column: Column, rows: Array, final: Array | None, length: int) -> None:
    if len(rows) != length:
        raise SchemaError(f"it has {length} steps, but column {name!r} was given {len(rows)} rows")
    if column.final and final is None:
        raise SchemaError(
            f"column {name!r} has a final value, which new rows would leave stale. Pass "
            "trajstore.Episode(columns, final) with both"
        )


def _number_tasks(source: Source, state: State, changes: _Changes) -> None:
    """Add to `changes` the `task_index` of each new task."""
    if any(TASK_INDEX in columns and TASK not in columns for columns in changes.values()):
        raise SchemaError(f"{TASK_INDEX!r} numbers the texts of {TASK!r}: set that, and it follows")
    waiting = [x for x in changes.values() if TASK in x and TASK_INDEX not in x]
    if not waiting:
        return
    texts_by_episode = [_texts_of(state.schema[TASK], columns[TASK]) for columns in waiting]
    texts = (text for some in texts_by_episode for text in some if text is not None)
    numbers = task_numbers.numbers_for(Selection(source, state), texts)
    column = state.schema[TASK_INDEX]
    for columns, some in zip(waiting, texts_by_episode, strict=True):
        task = columns[TASK]
        indices = [None if text is None else np.full(column.shape, numbers[text]) for text in some]
        stored = values.store(TASK_INDEX, column, indices, 1, trusted=False)
        final = stored[-1:] if column.final else None
        columns[TASK_INDEX] = _NewValues(task.start, stored[: len(task.rows)], final)


def _texts_of(column: Column, task: _NewValues) -> list[str | None]:
    """The text of each step, and then any final one. None where it is absent."""
    rows = task.rows if task.final is None else np.concatenate([task.rows, task.final])
    if not column.optional:
        return list(rows)
    texts = iter(sparse.values_read(column, rows))
    return [next(texts) if is_there else None for is_there in rows["present"]]
