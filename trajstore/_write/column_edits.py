"""Adds, drops and renames columns.

Segments know columns by their keys, so dropping and renaming touch no file. Adding writes one more
file for each segment, with the same rows. The user's function sees episodes, while files hold
pieces. So it first runs as a job into a scratch store, whose rows are then laid out by segment.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np

from trajstore._arrays import Array, Bools, Ints, find, ranges
from trajstore._columns import sparse
from trajstore._columns.encodings import Encodings, moved_record
from trajstore._columns.schema import Schema, check_names, expand
from trajstore._columns.signals import CLOCK_COLUMN
from trajstore._display import format_names
from trajstore._format import manifest, metadata
from trajstore._format.entry import Entry
from trajstore._format.header import COLUMNS_FEATURE, Header
from trajstore._format.log import HINT, Log
from trajstore._format.manifest import FOLDER, Segment
from trajstore._format.state import State
from trajstore._read.selection import Selection
from trajstore._read.source import Source, allocate
from trajstore._read.stored_episode import StoredEpisode
from trajstore._storage import Storage
from trajstore._write import compaction, folder, jobs
from trajstore._write.edits import check_clock_stays, check_not_recording
from trajstore._write.folder import ScratchStatus
from trajstore._write.mapping import Function, MapWork
from trajstore._write.transaction import FileColumns, Transaction, lengths_in, new_key_prefix
from trajstore._write.workers import Workers
from trajstore.episode import Episode
from trajstore.errors import (
    ArgumentError,
    ArgumentTypeError,
    ConflictError,
    CorruptionError,
    Error,
    SchemaError,
    StoreExistsError,
    storage_errors,
)

logger = logging.getLogger("trajstore")

_MAX_ROUNDS = 10
_STEPS = "(steps)"
"""A column that gives the scratch store's episodes their length, since all others may be absent."""
_MAX_FILE_SEGMENTS = 4  # A new file is built in memory, so it may be only this many segments large.

Names = dict[str, str]
"""The new name of each column that stays."""


def names_after_dropping(paths: Sequence[str], schema: Schema) -> Names:
    dropped = set(expand(paths, schema))
    if schema and len(dropped) == len(schema):
        raise ArgumentError("a store must keep at least one column")
    return {name: name for name in schema if name not in dropped}


def change_columns(
    transaction: Transaction, naming: Callable[[Schema], Names], moves: Mapping[str, str | None]
) -> None:
    """Drop and rename columns, as `naming` says for the schema at the time of the commit.

    `moves` has the new name of each path that the user gave, or None. Declarations follow it.
    """

    def propose(state: State) -> Entry | None:
        names = naming(state.schema)
        if names == {name: name for name in state.schema}:
            return None
        if names.get(CLOCK_COLUMN) != CLOCK_COLUMN:
            staying = {name: state.schema[name] for name in names}
            check_clock_stays(staying, [CLOCK_COLUMN], "dropped or renamed")
        declared = moved_record(state.settings.pending_encodings, moves)
        return _columns_entry(state, names, {}, {}, {}, declared)

    transaction.commit(propose)


def _columns_entry(
    state: State,
    names: Names,
    added: Schema,
    added_keys: Mapping[str, str],
    added_configs: Mapping[str, Any],
    declared: Mapping[str, Any],
) -> Entry:
    """The entry after which the store has the columns that are in `names`, and the `added` ones.

    A column that replaces another keeps that one's position and element names. `declared` is the
    new `Settings.pending_encodings`.
    """
    check_not_recording(state, "change the columns")
    schema = {new: state.schema[name] for name, new in names.items()} | dict(added)
    check_names(schema)
    keys = {new: state.key_of(name) for name, new in names.items()} | dict(added_keys)
    old = state.settings
    kept = {name: new for name, new in names.items() if new not in added}
    configs = {new: old.encodings[name] for name, new in kept.items() if name in old.encodings}
    labelled = metadata.fit_to_schema(old.metadata, {name: state.schema[name] for name in names})
    settings = replace(
        old,
        encodings=configs | dict(added_configs),
        pending_encodings=declared,
        metadata=metadata.fit_to_schema(labelled, schema, names),
    )
    header = Header(features=frozenset({COLUMNS_FEATURE}), settings=settings)
    return Entry(header, schema, keys={name: key for name, key in keys.items() if key != name})


@dataclass(frozen=True)
class _NewColumns(MapWork):
    """A map that must give new columns for exactly the steps of each episode."""

    replaces: bool
    declared: Encodings

    def _with_steps(self, number: int, item: jobs.Item, result: Episode) -> Episode:
        """`result` with the columns that the scratch store needs, and which are not added."""
        if not self.declared.optional and not self.declared.signals:
            return result
        if result.length:
            self._check_length(item, result._names, result.length)
        columns: dict[str, Any] = {_STEPS: np.zeros(len(item.steps), bool)}
        finals = dict(result._finals_to_store())
        if _copies_clock(self.declared, self.selections[0].schema):
            if CLOCK_COLUMN in result._names:
                raise SchemaError(
                    f"{CLOCK_COLUMN!r} cannot be replaced, since it is the clock of the signals "
                    f"{format_names(self.declared.signals)}: make another store with map"
                )
            clock = replace(self.selections[0], projections=((True, (CLOCK_COLUMN,)),))
            source = StoredEpisode.at(clock, number)
            columns |= source._items_to_store()
            finals |= source._finals
        return Episode(dict(result._items_to_store()) | columns, finals)

    def items(self, numbers: Iterable[int]) -> Iterator[jobs.Item]:
        for number in numbers:
            [item] = super().items([number])
            result = self._with_steps(number, item, self._only_result(item))
            yield item._replace(episodes=[result], check=partial(self._check, item))

    def _check(self, item: jobs.Item, scratch: Schema, length: int) -> None:
        schema = self.selections[0].schema
        added = _added_columns(scratch, self.declared, schema)
        self._check_length(item, added, length)
        _check_names(schema, added, self.replaces)

    def _check_length(self, item: jobs.Item, added: Iterable[str], length: int) -> None:
        if length != len(item.steps):
            raise SchemaError(
                f"{item.label} has {len(item.steps)} steps, but the function gave {length} rows of "
                f"{format_names(added)}. A row that follows the last step goes in an Episode's "
                "final="
            )

    def _only_result(self, item: jobs.Item) -> Episode:
        episodes = list(item.episodes)
        if len(episodes) != 1:
            raise ArgumentTypeError(
                f"{item.label}: the function must return one mapping or Episode"
            )
        [episode], schema = episodes, self.selections[0].schema
        had_finals = [name for name in episode._names if name in schema and schema[name].final]
        lost = [
            name
            for name in had_finals
            if name not in episode._finals and self.declared.signal_path(name) is None
        ]
        if lost and self.replaces and not episode._has_own_finals:
            raise SchemaError(
                f"replacing {format_names(lost)} would lose its final values. Return "
                "trajstore.Episode(columns, final) with new ones, or trajstore.Episode(columns) "
                "to do without"
            )
        return episode


def _copies_clock(declared: Encodings, schema: Schema) -> bool:
    """Whether the scratch store gets the store's column `time`, for new signals to follow."""
    return bool(declared.signals) and CLOCK_COLUMN in schema


def _added_columns(scratch: Schema, declared: Encodings, schema: Schema) -> Schema:
    """The columns of the `scratch` store that the function gave."""
    own = (_STEPS, CLOCK_COLUMN) if _copies_clock(declared, schema) else (_STEPS,)
    return {name: column for name, column in scratch.items() if name not in own}


def _check_names(schema: Schema, added: Schema, replaces: bool) -> None:
    if (taken := [name for name in added if name in schema]) and not replaces:
        raise SchemaError(
            f"the store has {format_names(taken)} already: return only the new columns, or pass "
            "replace=True"
        )
    check_names({**schema, **added})


def _check_same_clock(seen: State, state: State) -> None:
    clocks = [(one.schema.get(CLOCK_COLUMN), one.key_of(CLOCK_COLUMN)) for one in (seen, state)]
    if clocks[0] != clocks[1]:
        raise ConflictError(f"{CLOCK_COLUMN!r} was changed meanwhile, so no signal was added")


def _has_its_files(scratch: Source) -> bool:
    with storage_errors(f"read {scratch.storage.url}"):
        present = {f"{FOLDER}/{name}" for name in scratch.storage.files(FOLDER)}
    return all(part.file in present for part in scratch.log.state.files.values())


class ColumnAdder:
    """One call of `add_columns`."""

    def __init__(
        self,
        source: Source,
        function: Function,
        encodings: Encodings,
        replaces: bool,
        workers: Any,
        resume: bool,
    ) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"add_columns takes a function of an episode, not {function!r}")
        self._source, self._function = source, function
        self._replaces, self._resume = replaces, resume
        self._asked, state = encodings, source.log.refresh()
        declared = encodings.with_declarations(state.settings.pending_encodings, state.schema)
        self._target = jobs.Target(_new_scratch(source), declared, Workers(workers))
        self._key_prefix = new_key_prefix()
        self._rounds = 0
        self._scratch: Source
        self._seen = State()
        """The state whose episodes the function has seen. The scratch store has one for each."""
        self._files: dict[int, Segment] = {}
        """The new files, by the id of the segment that each will be joined with."""

    @property
    def added(self) -> Schema:
        scratch = self._scratch.log.state.schema
        return _added_columns(scratch, self._target.encodings, self._seen.schema)

    @property
    def _columns(self) -> FileColumns:
        keys = {name: self._key_prefix + name for name in self.added}
        return FileColumns(self.added, keys, self._target.encodings.resolve(self.added), exact=True)

    def run(self, transaction: Transaction) -> None:
        source = self._source
        transaction.validator.encodings = self._target.encodings
        with storage_errors(f"read {source.storage.url}"):
            stopped = _last_stopped_scratch(source) if self._resume else None
            if not self._resume:
                folder.remove_scratch(
                    source.storage, ScratchStatus.STOPPED, ScratchStatus.ABANDONED
                )
        try:
            self._use_scratch(stopped or self._target.storage)
            self._compute(source.log.refresh())
            _check_names(source.log.state.schema, self.added, self._replaces)
            if not self.added:
                raise SchemaError(
                    "the function gave no value for any episode, so nothing was added"
                )
            self._split_large_segments()
            transaction.commit(
                partial(self._propose, transaction), partial(self._write_all, transaction)
            )
        except Error:
            _remove_if_empty(self._target.storage)
            raise
        finally:
            folder.active_scratch.discard(self._target.storage.url)
        with suppress(OSError):  # A vacuum will find the files that stay.
            folder.remove(self._target.storage)

    def _use_scratch(self, storage: Storage) -> None:
        folder.active_scratch.discard(self._target.storage.url)
        self._target = self._target._replace(storage=storage)
        folder.active_scratch.add(storage.url)

    def _compute(self, state: State) -> None:
        """Run the function on each episode of `state` whose result the scratch store lacks."""
        check_not_recording(state, "change the columns")
        if not state.index.num_episodes:
            raise ArgumentError("the store has no episodes: its first one fixes its columns")
        selection = Selection(self._source, state)
        count, declared = selection.num_episodes, self._target.encodings
        work = _NewColumns((selection,), self._function, count, self._replaces, declared)

        def fill_scratch() -> Source:
            return jobs.write_items(work, self._target, self._source.options, resume=True).source

        try:
            scratch = fill_scratch()
            is_usable = _has_its_files(scratch)
        except StoreExistsError:  # The episodes have changed since it was begun.
            is_usable = False
        except CorruptionError as error:
            if not (error.file or "").startswith(self._target.storage.url):
                raise
            is_usable = False
        if not is_usable:
            logger.warning(
                "Computing the columns anew: the results so far are outdated or damaged."
            )
            folder.remove(self._target.storage)
            self._use_scratch(_new_scratch(self._source))
            self._files = {}  # The function may give other values this time.
            scratch = fill_scratch()
        self._scratch, self._seen = scratch, state

    def _split_large_segments(self) -> None:
        """Split each segment for which the new columns' file would not fit in memory."""
        scratch = self._scratch.log.state
        row_bytes = sum(x.raw_bytes for x in scratch.segments.values()) / scratch.stored_rows
        for segment in self._source.log.refresh().segments.values():
            if segment.rows * row_bytes > _MAX_FILE_SEGMENTS * manifest.TARGET_BYTES:
                most_rows = max(1, int(manifest.TARGET_BYTES / row_bytes))
                compaction.split_segment(self._source, segment, most_rows)

    def _write_all(self, transaction: Transaction) -> None:
        self._files = {}
        self._write_missing(transaction, self._source.log.refresh())

    def _propose(self, transaction: Transaction, state: State) -> Entry:
        _check_names(state.schema, self.added, self._replaces)
        self._write_missing(transaction, state)
        names, columns = {name: name for name in state.schema}, self._columns
        check_clock_stays(state.schema, self.added, "replaced")
        if any(column.clock for column in self.added.values()) and CLOCK_COLUMN not in self.added:
            _check_same_clock(self._seen, state)
        # A replaced column loses its old `optional` and `signals` declarations.
        declared = moved_record(state.settings.pending_encodings, dict.fromkeys(self.added))
        declared = self._asked.over(declared).record({**state.schema, **self.added})
        entry = _columns_entry(state, names, self.added, columns.keys, columns.configs, declared)
        in_use = {manifest.file_key(entry.keys.get(name, name)) for name in entry.schema or {}}
        segments = []
        for key, segment in state.segments.items():
            # Files whose columns were all replaced or dropped would pile up with each call.
            joined = [part for part in segment.joined if not in_use.isdisjoint(part.columns)]
            segments.append(replace(segment, joined=(*joined, self._files[key])))
        return replace(entry, segments=tuple(segments))

    def _write_missing(self, transaction: Transaction, state: State) -> None:
        """Write a file for each segment that lacks one. Others may have appended or compacted."""
        if state.last_restore > self._seen.number:  # Rows that were dead may be live again.
            self._files = {}
        has_results = self._has_results_for(state)
        if not has_results or not state.segments.keys() <= self._files.keys():
            self._rounds += 1
        if self._rounds > _MAX_ROUNDS:
            raise ConflictError(
                "others keep appending to the store, so no column was added. Stop them, and make "
                "the call again with resume=True"
            )
        if not has_results:
            self._compute(state)
        for key, segment in state.segments.items():
            if key not in self._files:
                self._files[key] = self._write_file(transaction, state, segment)

    def _has_results_for(self, state: State) -> bool:
        """Whether the function has seen every step of `state`, with the values that it has now."""
        seen, episodes = self._seen, state.index.episodes
        was_replaced = any(state.key_of(name) != seen.key_of(name) for name in self.added)
        if was_replaced or state.last_restore > seen.number:
            return False
        at, found = find(seen.index.episodes.id, episodes.id)
        if not found.all():
            return False
        known = seen.index.episodes.rows(at)
        return bool(((known.start <= episodes.start) & (episodes.stop <= known.stop)).all())

    def _write_file(self, transaction: Transaction, state: State, segment: Segment) -> Segment:
        """Write the new columns with the same rows and slots as `segment` has."""
        pieces = state.index.pieces_in([segment.id])
        episodes = self._seen.index.episodes.id.searchsorted(pieces.episode)
        ends = pieces.step + pieces.length
        # A slot is a row of final values. A piece whose end was trimmed has none: its slot is
        # negative, and `~slot` is the row of steps that holds its final value.
        has_slot = pieces.slot >= 0

        rows = _RowSources(segment.rows)
        rows.assign(~pieces.slot[~has_slot], episodes[~has_slot], ends[~has_slot])
        live = ranges(pieces.row, pieces.length)
        rows.assign(live, episodes.repeat(pieces.length), ranges(pieces.step, pieces.length))
        slots = _RowSources(segment.pieces)
        slots.assign(np.zeros(1, np.int64), episodes[:1], ends[:1])  # In case no slot is live.
        slots.assign(pieces.slot[has_slot], episodes[has_slot], ends[has_slot])

        steps = {name: [self._read(name, rows)] for name in self.added}
        finals = {name: [self._read(name, slots)] for name, x in self.added.items() if x.final}
        columns = self._columns
        file = transaction.write_file(steps, finals, lengths_in(segment, pieces), columns)
        return replace(file, columns=tuple(columns.keys.values()))

    def _read(self, name: str, sources: "_RowSources") -> Array:
        column = self.added[name]
        episodes, steps = sources.with_dead_rows()
        if not column.final:
            steps = np.minimum(steps, self._seen.index.episodes.stop[episodes] - 1)
        out = allocate({name: column._as_stored}, steps.shape)
        self._scratch.gather(self._scratch.log.state, episodes, [steps[:, None]], [out])
        if column.optional:
            out[name][~sources.is_live] = sparse.absent(())
        return out[name]


class _RowSources:
    """For each row of a new array, the episode and step of the scratch store that it gets."""

    def __init__(self, count: int) -> None:
        self._episodes, self._steps = np.full((2, count), -1)

    def assign(self, rows: Ints, episodes: Ints, steps: Ints) -> None:
        self._episodes[rows], self._steps[rows] = episodes, steps

    @property
    def is_live(self) -> Bools:
        return np.asarray(self._episodes >= 0)

    def with_dead_rows(self) -> tuple[Ints, Ints]:
        """The episodes and steps. An unassigned row repeats a neighbour, to compress well."""
        is_live = self.is_live
        rows = np.where(is_live, np.arange(len(is_live)), is_live.argmax())
        nearest = np.maximum.accumulate(rows)
        return self._episodes[nearest], self._steps[nearest]


def _new_scratch(source: Source) -> Storage:
    return source.storage.inside(f"{folder.SCRATCH}/{uuid4().hex}")


def _last_stopped_scratch(source: Source) -> Storage | None:
    """The scratch store of the latest call of `add_columns` that has stopped, if there is one."""
    by_time = {}
    for scratch in folder.scratch_stores(source.storage):
        with suppress(FileNotFoundError):
            if folder.scratch_status(scratch) is not ScratchStatus.RUNNING:
                by_time[scratch.modified(HINT)] = scratch
    return by_time[max(by_time)] if by_time else None


def _remove_if_empty(scratch: Storage) -> None:
    with suppress(OSError):
        if not Log(scratch).state.schema:
            folder.remove(scratch)
