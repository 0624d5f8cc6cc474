"""Adds, drops and renames columns.

Segments know columns by their keys, so dropping and renaming touch no file. Adding writes one more
file for each segment, with the same rows. The user's function sees episodes, while files hold
pieces. So it first runs as a job into a scratch store, whose rows are then laid out by segment.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np

from trajstore._arrays import Array, Ints, find, ranges
from trajstore._columns.codec_table import codecs_for
from trajstore._columns.codecs import Codec
from trajstore._columns.encodings import Encodings
from trajstore._columns.schema import Schema, check_names, expand
from trajstore._display import format_names
from trajstore._format import manifest, metadata
from trajstore._format.entry import Entry
from trajstore._format.header import COLUMNS_FEATURE, Header
from trajstore._format.log import CommitToken
from trajstore._format.manifest import FOLDER, Segment
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._read.selection import Selection
from trajstore._read.source import Source, allocate
from trajstore._write import compaction, folder, jobs
from trajstore._write.commit import commit
from trajstore._write.edits import check_not_recording
from trajstore._write.fingerprint import fingerprint
from trajstore._write.folder import SCRATCH
from trajstore._write.mapping import Function, Mapped
from trajstore._write.transaction import Staged, commit_segments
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

Names = dict[str, str]
"""The new name of each column that stays."""


def without(paths: Sequence[str], schema: Schema) -> Names:
    dropped = set(expand(paths, schema))
    if schema and len(dropped) == len(schema):
        raise ArgumentError("a store must keep at least one column")
    return {name: name for name in schema if name not in dropped}


def renamed(new_paths: Any, schema: Schema) -> Names:
    """A path takes along all that is under it. The most specific one wins."""
    is_mapping = isinstance(new_paths, Mapping)
    if not is_mapping or not all(isinstance(x, str) for pair in new_paths.items() for x in pair):
        raise ArgumentTypeError(f"rename_columns takes {{old name: new name}}, not {new_paths!r}")
    names = {name: name for name in schema}
    for path in sorted(new_paths, key=len):
        for name in expand(path, schema):
            names[name] = new_paths[path] + name.removeprefix(path)
    last_with = {new: name for name, new in names.items()}
    if taken := {new for name, new in names.items() if last_with[new] != name}:
        raise SchemaError(
            f"the name {format_names(sorted(taken))} is taken: drop or rename that column"
        )
    return names


def change_columns(source: Source, naming: Callable[[Schema], Names], token: CommitToken) -> None:
    def propose(state: State) -> Entry | None:
        names = naming(state.schema)
        if names == {name: name for name in state.schema}:
            return None
        return _columns_entry(state, names, {}, {}, {})

    commit(source, propose, token)


def _columns_entry(
    state: State,
    names: Names,
    added: Schema,
    added_keys: Mapping[str, str],
    added_configs: Mapping[str, Any],
) -> Entry:
    """The entry after which the store has the columns that are in `names`, and the `added` ones.

    One that is added in the place of another takes its position, and the names of its elements.
    """
    check_not_recording(state, "change the columns")
    schema = {new: state.schema[name] for name, new in names.items()} | dict(added)
    check_names(schema)
    keys = {new: state.key_of(name) for name, new in names.items()} | dict(added_keys)
    old = state.settings
    kept = {name: new for name, new in names.items() if new not in added}
    configs = {new: old.encodings[name] for name, new in kept.items() if name in old.encodings}
    labelled = metadata.fitted(old.metadata, {name: state.schema[name] for name in names})
    settings = replace(
        old,
        encodings=configs | dict(added_configs),
        metadata=metadata.fitted(labelled, schema, names),
    )
    header = Header(features=frozenset({COLUMNS_FEATURE}), settings=settings)
    return Entry(header, schema, keys={name: key for name, key in keys.items() if key != name})


logger = logging.getLogger("trajstore")

_MAX_ROUNDS = 10
_LARGEST = 4  # Full segments' worth of new rows in one file, which is built in memory.


@dataclass(frozen=True)
class _NewColumns(Mapped):
    """A map that must give new columns for exactly the steps of each episode."""

    replaces: bool

    def items(self, numbers: Iterable[int]) -> Iterator[jobs.Item]:
        for item in super().items(numbers):
            yield item._replace(episodes=_only_one(item), check=partial(self._check, item))

    def _check(self, item: jobs.Item, added: Schema, length: int) -> None:
        if length != len(item.steps):
            raise SchemaError(
                f"{item.label} has {len(item.steps)} steps, but the function gave {length} rows of "
                f"{format_names(added)}. A row that follows the last step goes in an Episode's "
                "final="
            )
        _check_names(self.selections[0].schema, added, self.replaces)


def _only_one(item: jobs.Item) -> list[Episode]:
    episodes = list(item.episodes)
    if len(episodes) != 1:
        raise ArgumentTypeError(f"{item.label}: the function must return one mapping or Episode")
    return episodes


def _check_names(schema: Schema, added: Schema, replaces: bool) -> None:
    if (taken := [name for name in added if name in schema]) and not replaces:
        raise SchemaError(
            f"the store has {format_names(taken)} already: return only the new columns, or pass "
            "replace=True"
        )
    check_names({**schema, **added})


def _tell_lost_finals(before: Schema, added: Schema) -> None:
    had = [name for name, column in before.items() if column.final and name in added]
    if lost := [name for name in had if not added[name].final]:
        logger.warning(
            "The new %s has no final values, though the old had. To keep them, restore the commit "
            "before this one, and return Episode(columns, final).",
            format_names(lost),
        )


def _has_its_files(scratch: Source) -> bool:
    with storage_errors(f"read {scratch.storage.url}"):
        present = {f"{FOLDER}/{name}" for name in scratch.storage.files(FOLDER)}
    return all(part.file in present for part in scratch.log.state.files.values())


class Adder:
    """One call of `add_columns`."""

    def __init__(
        self, source: Source, function: Function, encodings: Any, replaces: bool, workers: Any
    ) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"add_columns takes a function of an episode, not {function!r}")
        self._source, self._function, self._replaces = source, function, replaces
        self._fingerprint, parsed = fingerprint(function), Encodings.parse(encodings)
        call = json.dumps([self._fingerprint, vars(parsed)], sort_keys=True).encode()
        folder = f"{SCRATCH}/{hashlib.sha256(call).hexdigest()[:32]}"
        self._target = jobs.Target(source.storage.inside(folder), parsed, Workers(workers))
        self._token, self._rounds = uuid4().hex[:12], 0
        self._codecs: dict[str, Codec] = {}
        self._scratch: Source
        self._seen = State()
        self._laid_out: dict[int, Segment] = {}
        """By the id of the segment that each is to be joined with."""

    @property
    def added(self) -> Schema:
        return self._scratch.log.state.schema

    @property
    def _episodes(self) -> Table:
        """Those that the function has seen."""
        return self._seen.index.episodes

    def run(self, token: CommitToken) -> None:
        source = self._source
        try:
            self._compute(source.log.refresh())
        except Error:
            folder.remove_if_empty(self._target.storage)
            raise
        before = source.log.state.schema
        _check_names(before, self.added, self._replaces)
        self._make_room()
        commit_segments(source, self._stage, self._propose, token)
        _tell_lost_finals(before, self.added)
        with suppress(OSError):  # A vacuum will find what stays.
            folder.remove(self._target.storage)

    def _compute(self, state: State) -> None:
        """Fill the scratch store. Its episode i has the steps, so numbered, of the state's i-th."""
        check_not_recording(state, "change the columns")
        if not state.index.num_episodes:
            raise ArgumentError("the store has no episodes: its first one fixes its columns")
        selection = Selection(self._source, state)
        work = _NewColumns((selection,), self._function, selection.num_episodes, self._replaces)
        fill = partial(jobs.fill, work, self._target, self._source.options, self._fingerprint)
        try:
            scratch = fill().source
            is_sound = _has_its_files(scratch)
        except (StoreExistsError, CorruptionError) as error:
            if isinstance(error, CorruptionError) and self._target.storage.url not in str(error):
                raise
            is_sound = False
        if not is_sound:  # It is of other episodes, or half removed.
            folder.remove(self._target.storage)
            scratch = fill().source
        if self._laid_out and scratch.log.state.store != self._scratch.log.state.store:
            self._laid_out = {}  # The function may have given other values this time.
        self._scratch, self._seen = scratch, state

    def _make_room(self) -> None:
        """Divide the segments beside which the new columns would not fit in memory."""
        scratch = self._scratch.log.state
        row_bytes = sum(x.raw_bytes for x in scratch.segments.values()) / scratch.stored_rows
        for segment in self._source.log.refresh().segments.values():
            if segment.rows * row_bytes > _LARGEST * manifest.TARGET_BYTES:
                most_rows = max(1, int(manifest.TARGET_BYTES / row_bytes))
                compaction.divide(self._source, segment, most_rows)

    def _stage(self, staged: Staged) -> None:
        self._laid_out = {}
        self._catch_up(self._source.log.refresh(), staged)

    def _propose(self, state: State, staged: Staged) -> Entry:
        _check_names(state.schema, self.added, self._replaces)
        self._catch_up(state, staged)
        names = {name: name for name in state.schema}
        configs = self._target.configs(self.added)
        entry = _columns_entry(state, names, self.added, staged.keys, configs)
        in_use = {entry.keys.get(name, name) for name in entry.schema or {}}
        segments = []
        for key, segment in state.segments.items():
            # Files whose columns were all replaced or dropped would pile up with each call.
            joined = [part for part in segment.joined if not in_use.isdisjoint(part.columns)]
            segments.append(replace(segment, joined=(*joined, self._laid_out[key])))
        return replace(entry, segments=tuple(segments))

    def _catch_up(self, state: State, staged: Staged) -> None:
        """Write a file for each segment that lacks one. Others may have appended or compacted."""
        if state.restored > self._seen.number:  # Rows that were dead may be live again.
            self._laid_out = {}
        is_covered = self._covers(state)
        self._rounds += not (is_covered and state.segments.keys() <= self._laid_out.keys())
        if self._rounds > _MAX_ROUNDS:
            raise ConflictError(
                "others keep appending to the store, so no column was added. Stop them, and make "
                "the same call again: it goes on from where it stopped"
            )
        if not is_covered:
            self._compute(state)
        staged.options, staged.schema = self._scratch.options, self.added
        staged.keys = {name: _key(name, self._token) for name in self.added}
        for key, segment in state.segments.items():
            if key not in self._laid_out:
                self._laid_out[key] = self._lay_out(state, segment, staged)

    def _covers(self, state: State) -> bool:
        """Whether the function has seen all its steps, and would undo nothing of another's."""
        seen, episodes = self._seen, state.index.episodes
        is_overtaken = any(state.key_of(name) != seen.key_of(name) for name in self.added)
        if is_overtaken or state.restored > seen.number:
            return False
        at, found = find(self._episodes.id, episodes.id)
        if not found.all():
            return False
        known = self._episodes.rows(at)
        return bool(((known.start <= episodes.start) & (episodes.stop <= known.stop)).all())

    def _lay_out(self, state: State, segment: Segment, staged: Staged) -> Segment:
        pieces = state.index.pieces_in([segment.id])
        owners, ends = self._episodes.id.searchsorted(pieces.episode), pieces.step + pieces.length
        has_slot = pieces.slot >= 0  # The others take their final values from the next row.
        rows = _Places(segment.rows)
        rows.assign(~pieces.slot[~has_slot], owners[~has_slot], ends[~has_slot])
        live = ranges(pieces.row, pieces.length)
        rows.assign(live, owners.repeat(pieces.length), ranges(pieces.step, pieces.length))
        slots = _Places(segment.pieces)
        slots.assign(np.zeros(1, np.int64), owners[:1], ends[:1])  # In case none is live.
        slots.assign(pieces.slot[has_slot], owners[has_slot], ends[has_slot])

        steps = {name: [self._read(name, rows)] for name in self.added}
        finals = {name: [self._read(name, slots)] for name, x in self.added.items() if x.final}
        # No frame is encoded, so only the count matters.
        lengths = np.ones(segment.pieces, np.int64)
        codecs = codecs_for(self._target.configs(self.added), self._codecs)
        made = staged.put(steps, finals, lengths, codecs, exact=True)
        return replace(made, columns=tuple(staged.keys.values()))

    def _read(self, name: str, places: "_Places") -> Array:
        column, (owners, steps) = self.added[name], places.filled()
        if not column.final:
            steps = np.minimum(steps, self._episodes.stop[owners] - 1)
        out = allocate({name: column._as_stored}, steps.shape)
        self._scratch.gather(self._scratch.log.state, owners, [steps[:, None]], [out])
        return out[name]


class _Places:
    """For each row of an array, the episode of the scratch store and the step that it gets."""

    def __init__(self, count: int) -> None:
        self._owners, self._steps = np.full((2, count), -1)

    def assign(self, rows: Ints, owners: Ints, steps: Ints) -> None:
        self._owners[rows], self._steps[rows] = owners, steps

    def filled(self) -> tuple[Ints, Ints]:
        """A dead row repeats a live one, which takes the least room. Nothing ever reads it."""
        is_live = self._owners >= 0
        rows = np.where(is_live, np.arange(len(is_live)), is_live.argmax())
        nearest = np.maximum.accumulate(rows)
        return self._owners[nearest], self._steps[nearest]


def _key(name: str, token: str) -> str:
    """No name begins with an underscore, so no column has this key already."""
    return f"_{token}/{name}"
