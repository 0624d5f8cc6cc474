"""The transaction through which every change to a store goes.

A transaction first writes its new files, under random names that no reader knows. It then adds one
entry to the log, and that is the commit. An edit is a transaction with an entry and no files.
"""

import errno
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple
from uuid import uuid4
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from trajstore._arrays import Ints
from trajstore._columns.codec_table import codecs_for
from trajstore._columns.codecs import Codec, TensorCodec
from trajstore._columns.encodings import Encodings
from trajstore._columns.schema import Schema, check_names
from trajstore._columns.validator import Validator
from trajstore._display import format_names
from trajstore._format import manifest, segment
from trajstore._format.entry import Entry
from trajstore._format.header import COLUMNS_FEATURE, VERSIONS_FEATURE, Header
from trajstore._format.log import CommitToken, Proposal
from trajstore._format.manifest import Segment
from trajstore._format.pieces import NO_PIECES
from trajstore._format.segment import Parts
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._read.source import Source
from trajstore._write import packing
from trajstore._write.eviction import evictions
from trajstore._write.packing import CheckedEpisode, SegmentRows
from trajstore.episode import Episode
from trajstore.errors import (
    Error,
    SchemaError,
    reraising_interrupts,
    storage_errors,
)

DISK_FULL = errno.ENOSPC, errno.EDQUOT
GRACE_SECONDS = 60
"""How long a snapshot can still read steps that were deleted or evicted."""
# A file is *retired* once no piece needs it, and *released* when it is deleted.
_MAX_RETIRED = 128
_RETIRED_BYTES = 16 << 20  # Retired files may take this much, or as much as the live ones.

_kept_codecs: WeakKeyDictionary[Source, dict[str, Codec]] = WeakKeyDictionary()
"""Each handle's codecs. They outlast a transaction, since a codec may learn from the data."""


class FileColumns(NamedTuple):
    """The columns of a new file, and how to store them. Each mapping is by column name."""

    schema: Schema
    keys: Mapping[str, str]
    configs: Mapping[str, Any]
    exact: bool
    """Whether the values were stored before, so that not even a lossy codec may change them."""

    def file_key(self, name: str) -> str:
        return manifest.file_key(self.keys.get(name, name))

    def by_key(self, by_name: Mapping[str, Any]) -> dict[str, Any]:
        return {self.file_key(name): value for name, value in by_name.items()}


@dataclass
class NewSegments:
    """Segments that are in the storage but not yet in the log, and their pieces."""

    schema: Schema = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict)
    segments: list[Segment] = field(default_factory=list)
    pieces: Table = NO_PIECES
    """`pieces.episode` holds temporary numbers, since only the commit assigns ids."""
    attrs: list[str | None] = field(default_factory=list)
    """For each piece, its episode's attributes as JSON."""

    def assign_ids(self, state: State, known: Mapping[int, int] = {}) -> dict[int, int]:
        """Map each episode's temporary number to its `known` id, or else to a new one."""
        new = sorted(set(self.pieces.episode.tolist()) - known.keys())
        return {**known, **dict(zip(new, count(state.next_episode)))}

    def entry(self, state: State, ids: Mapping[int, int], header: Header) -> Entry:
        """The entry that adds the pieces to `state`, except those of episodes deleted there."""
        schema, keys = self._columns_after(state)
        episode = np.array([ids[number] for number in self.pieces.episode.tolist()], np.int64)
        is_new = episode >= state.next_episode
        is_kept = is_new | state.index.contains(episode)
        pieces = self.pieces.replace(episode=episode)
        attrs = pa.array(self.attrs, pa.large_string(), mask=~is_new)
        if not is_kept.all():
            pieces, attrs = pieces.rows(is_kept), attrs.filter(is_kept)
        is_same = schema == state.schema
        segments = tuple(self.segments)
        return Entry(header, None if is_same else schema, segments, pieces, attrs, keys)

    def schema_after(self, state: State) -> Schema:
        """The columns of `state`, and those that these segments bring."""
        return self._columns_after(state)[0]

    def _columns_after(self, state: State) -> tuple[Schema, Mapping[str, str]]:
        """Raises unless the segments fit `state`. Either may have optional columns of its own."""
        if not state.schema or not self.schema:
            return state.schema or self.schema, {}
        schema, changed = {**self.schema, **state.schema}, []
        for name, column in schema.items():
            ours, theirs = self.schema.get(name), state.schema.get(name)
            if ours is None or theirs is None:
                fits = column.optional
            else:
                is_alike = ours == theirs or (not theirs.clock and ours == theirs._required)
                fits = is_alike and self.keys.get(name) == state.keys.get(name)
            if not fits:
                changed.append(name)
        if changed:
            given = {name: str(column) for name, column in state.schema.items()}
            raise SchemaError(
                f"the store has meanwhile been given the columns {given}, and these steps differ "
                f"in {format_names(changed)}"
            )
        check_names(schema)
        keys = {name: key for name, key in {**self.keys, **state.keys}.items() if name in schema}
        return {**state.schema, **schema}, keys


class Transaction:
    """One commit. After an error, `commit` can be called again, and never commits twice.

        transaction = Transaction(source, validator)
        transaction.add(transaction.prepare(episode))
        transaction.commit()

    Args:
        validator: The schema and the encodings of the new rows. An edit needs none.
        writer: The name under which the log keeps a step writer's running episodes.
        copied_configs: For rows that are copied from another store, that store's codecs.
    """

    def __init__(
        self,
        source: Source,
        validator: Validator | None = None,
        *,
        writer: str | None = None,
        copied_configs: Mapping[str, Any] = {},
    ) -> None:
        self.source = source
        self.validator = validator or Validator({}, Encodings({}, {}), trusted=False)
        self.token = CommitToken(writer)
        self.written = NewSegments()
        self.ids: dict[int, int] = {}
        """By number, the id that the last proposed entry gave each episode."""
        self.evictable: Mapping[int, int] = {}
        """By id, the step before which an episode is evicted, if the capacity demands any."""
        self._copied_configs = copied_configs
        self._key_prefix = new_key_prefix()
        # What waits in memory: episodes that fit one segment together, and rows already packed.
        self._episodes: list[CheckedEpisode] = []
        self._steps = self._bytes = 0
        self._packed: list[SegmentRows] = []
        self._num_spilled = 0

    # Adding rows.

    @property
    def num_episodes(self) -> int:
        """How many episodes were added. They are numbered from 0."""
        return self._num_spilled + len(self._episodes)

    def prepare(self, episode: Episode, *, copy: bool = False) -> CheckedEpisode:
        """Validate `episode` and encode its frames. Without `copy`, its arrays are shared."""
        checked = self.validate(episode)
        configs = {} if self._copied_configs else self.codec_configs(self.source.log.state)
        packing.encode_frames(checked, self.validator.schema, configs, copy=copy)
        return checked

    def validate(self, episode: Episode) -> CheckedEpisode:
        """Raises unless `episode` fits the columns, which another handle may have changed."""
        log, validator = self.source.log, self.validator
        try:
            return packing.check_episode(validator, episode, log.state.capacity)
        except SchemaError:
            if self.num_episodes or log.refresh().schema in ({}, validator.schema):
                raise
        validator.schema = log.state.schema
        return packing.check_episode(validator, episode, log.state.capacity)

    def has_room(self, episode: CheckedEpisode) -> bool:
        """Whether `episode` fits into one segment with those that wait in memory."""
        steps, size = self._steps + episode.length, self._bytes + episode.size
        return not self._episodes or packing.fits_segment(steps, size)

    @property
    def is_overfull(self) -> bool:
        """Whether it holds an episode that is larger than a segment."""
        return not packing.fits_segment(self._steps, self._bytes)

    def add(self, episode: CheckedEpisode) -> None:
        """Keep an episode for the commit. The caller has made sure that there is room."""
        self._steps += episode.length
        self._bytes += episode.size
        self._episodes.append(episode)

    def add_rows(self, rows: SegmentRows) -> None:
        """Keep pieces of episodes for the commit, as one segment."""
        self._packed.append(rows)

    def rollback(self, num_episodes: int) -> None:
        """Forget all but the first `num_episodes`. Rows that are written stay there, unused."""
        self._num_spilled = min(self._num_spilled, num_episodes)
        del self._episodes[num_episodes - self._num_spilled :]
        written = self.written
        is_kept = written.pieces.episode < num_episodes
        written.pieces = written.pieces.where(is_kept)
        del written.attrs[len(written.pieces) :]

    # Writing files.

    def spill(self) -> NewSegments:
        """Write the episodes that wait, and free their memory. Returns all that is written.

        This is for jobs alone. In a finished store, a vacuum could delete the uncommitted files.
        """
        self._write_waiting()
        self._num_spilled, self._episodes = self.num_episodes, []
        self._steps = self._bytes = 0
        return self.written

    def reopen_last(self) -> None:
        """Write what waits, as `spill` does. The next episode that is added continues the last."""
        self._episodes[-1].complete = False
        self.spill()
        self._num_spilled -= 1

    def _write_waiting(self) -> None:
        if segments := [*self._packed, *packing.pack(self._episodes, self._num_spilled)]:
            state, is_copy = self.source.log.state, bool(self._copied_configs)
            schema = self.validator.schema
            columns = FileColumns(schema, self._keys(state), self.codec_configs(state), is_copy)
            self.write_segments(segments, columns)

    def _keys(self, state: State) -> Mapping[str, str]:
        """The columns' keys. One that is gained gets a new key, if its name may have been used."""
        if state.features.isdisjoint((COLUMNS_FEATURE, VERSIONS_FEATURE)) or not state.schema:
            return state.keys
        gained = (name for name in self.validator.schema if name not in state.schema)
        return {**state.keys, **{name: self._key_prefix + name for name in gained}}

    def write_segments(self, segments: Iterable[SegmentRows], columns: FileColumns) -> None:
        written = self.written
        written.schema, written.keys = columns.schema, columns.keys
        for rows in segments:
            file = self.write_file(rows.steps, rows.finals, rows.length, columns)
            pieces = written.pieces.extended(rows.pieces(columns.schema, file.id))
            written.pieces, written.attrs = pieces, [*written.attrs, *rows.attrs]

    def write_file(
        self, steps: Parts, finals: Parts, lengths: Ints, columns: FileColumns
    ) -> Segment:
        """Write one file, whose pieces have those `lengths`. It knows the columns by their keys."""
        schema, codecs = columns.by_key(columns.schema), self._codecs(columns)
        steps, finals = columns.by_key(steps), columns.by_key(finals)
        with reraising_interrupts():
            file, data = segment.build(schema, codecs, steps, finals, lengths, exact=columns.exact)
        self.written.segments.append(file)  # First, so that a half-written file gets deleted.
        with storage_errors(f"write to {self.source.storage.url}"):
            self.source.storage.put(file.file, data)
        return file

    def codec_configs(self, state: State) -> dict[str, Any]:
        """The codec of each column: the one that this handle asks for, or else the store's."""
        schema = self.validator.schema
        copied = {name: config for name, config in self._copied_configs.items() if name in schema}
        asked = self.validator.encodings.resolve(schema, state.schema) if schema else {}
        return {**state.settings.encodings, **copied, **asked}

    def _codecs(self, columns: FileColumns) -> dict[str, Codec]:
        """The handle's codecs, by column key. A new one takes over from the last segments'."""
        source, state = self.source, self.source.log.state

        def earlier(key: str) -> Iterator[TensorCodec]:
            if key in state.in_files:
                reader = source.reader(state)
                yield from reader.recent_codecs(key, state.in_files[key], state.segments)

        def trusts(codec_id: str) -> bool:
            return source.options.trusts(codec_id) or codec_id in self.validator.encodings.ids

        kept = _kept_codecs.setdefault(source, {})
        codecs = codecs_for(columns.by_key(columns.configs), kept, earlier)
        for name in columns.configs:
            codecs[columns.file_key(name)].check_allowed(name, trusts)
        return codecs

    # Committing.

    def commit(
        self, propose: Proposal | None = None, write: Callable[[], None] | None = None
    ) -> None:
        """Write the files, and commit an entry. By default, those are for what was added.

        Args:
            propose: Gives the entry that should follow a state, or None to commit nothing. It is
                asked again whenever another writer commits first.
            write: Writes the files, with `write_segments` or `write_file`. It is called again if
                a vacuum may have deleted them, or if the columns have changed meanwhile.
        """
        is_done = False
        while not is_done:
            with storage_errors(f"write to {self.source.storage.url}"):
                try:
                    is_done = self._attempt(propose or self.entry, write or self._write_waiting)
                except OSError as error:
                    if error.errno not in DISK_FULL or not _delete_retired(self.source):
                        raise
        self._episodes, self._packed, self.written = [], [], NewSegments()

    def entry(
        self, state: State, known: Mapping[int, int] = {}, running: Collection[int] = ()
    ) -> Entry:
        """The entry that adds this transaction's rows to `state`.

        Args:
            known: By number, the ids of the episodes that earlier commits began.
            running: The numbers of the episodes that later commits will continue.
        """
        self.ids = self.written.assign_ids(state, known)
        encodings = self.validator.encodings.over(state.settings.pending_encodings)
        pending = encodings.record(self.written.schema_after(state))
        settings = replace(
            state.settings, encodings=self.codec_configs(state), pending_encodings=pending
        )
        header = Header(
            running=tuple(self.ids[number] for number in running if number in self.ids),
            settings=None if settings == state.settings else settings,
        )
        return self.written.entry(state, self.ids, header)

    def _attempt(self, propose: Proposal, write: Callable[[], None]) -> bool:
        """Try once. False means that nothing was committed, and the files must be written again."""
        log, before = self.source.log, self.source.log.state
        written = self.written = NewSegments()
        are_usable = True
        released: tuple[str, ...] = ()

        def full_entry(state: State) -> Entry | None:
            nonlocal are_usable, released
            has_other_keys = len(written.pieces) > 0 and self._keys(state) != self._keys(before)
            are_usable = state.last_vacuum <= before.number and not has_other_keys
            entry = propose(state) if are_usable else None
            if entry is None:
                return None
            entry = self._with_deletions(entry, state)
            released = entry.header.released
            return entry

        try:
            write()
            log.commit(full_entry, self.token)
        finally:
            if self.token.is_committed is not None:
                self._delete(file.name for file in written.segments if _is_unused(file, log.state))
        if self.token.is_committed:
            self._delete(released)
            with suppress(Error):  # A read that needs these segments will say what is wrong.
                self.source.warm(written.segments)
        return are_usable

    def _with_deletions(self, entry: Entry, state: State) -> Entry:
        """`entry`, with the evictions that the capacity demands and the files due for deletion."""
        header = entry.header
        capacity = (header.settings or state.settings).capacity
        if capacity and not (header.retired or header.removed or header.replaced or header.reset):
            removed, trimmed = evictions(
                state, entry.pieces, capacity, self.token.writer, header.running, self.evictable
            )
            header = replace(header, removed=removed, trimmed=trimmed)
        may_need_retired = header.reset or self.source.options.keeps_retired
        expired = () if may_need_retired else _expired(state)
        released = tuple(dict.fromkeys([*header.released, *expired]))
        return replace(entry, header=replace(header, released=released))

    def _delete(self, names: Iterable[str]) -> None:
        with suppress(OSError):  # A vacuum will find the files that stay.
            for name in names:
                self.source.storage.delete(manifest.file_of(name))


def new_key_prefix() -> str:
    """What makes the keys of new columns unique. No column's name begins with "_"."""
    return f"_{uuid4().hex[:12]}/"


def lengths_in(segment: Segment, pieces: Table) -> Ints:
    """The `lengths` for a file that is joined with `segment`, whose live pieces are `pieces`.

    Dead rows count with the live piece before them, or with the first. Dead pieces have no rows.
    """
    lengths = np.diff(np.sort(pieces.row)[1:], prepend=0, append=segment.rows)
    return np.append(np.zeros(segment.pieces - len(lengths), np.int64), lengths)


def reset_codecs(source: Source, state: State) -> None:
    """Give a handle codecs that have learned nothing, not even from the store's segments."""
    columns = FileColumns(state.schema, state.keys, state.settings.encodings, exact=True)
    _kept_codecs[source] = codecs_for(columns.by_key(columns.configs), {})


def _is_unused(file: Segment, state: State) -> bool:
    return file.id not in state.segments and not state.keeps(file.name)


def _expired(state: State) -> list[str]:
    """The retired files whose grace period is over. It ends early where they would pile up."""
    if not state.retired:
        return []
    room = max(_RETIRED_BYTES, sum(file.size for file in state.segments.values()))
    names, now = [], time.time()
    for num_newer, (name, retired) in enumerate(reversed(list(state.retired.items()))):
        room -= retired.size
        if now - retired.time >= GRACE_SECONDS or num_newer >= _MAX_RETIRED or room < 0:
            names.append(name)
    return names


def _delete_retired(source: Source) -> bool:
    """Make room on a full disk by ending all grace periods. Returns whether a file was deleted.

    They are deleted without a log entry, since the disk may have no room for one.
    """
    retired = set(map(manifest.file_of, source.log.refresh().retired))
    listed = {f"{manifest.FOLDER}/{name}" for name in source.storage.files(manifest.FOLDER)}
    for file in retired & listed:
        source.storage.delete(file)
    return bool(retired & listed)
