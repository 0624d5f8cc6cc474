"""A store as of one entry of its log. States are immutable, so each is a snapshot."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trajstore._arrays import Ints
from trajstore._columns.malformed import malformed_on
from trajstore._columns.schema import PRESENT, Schema, presence_columns
from trajstore._format.attributes import Attributes
from trajstore._format.entry import Entry
from trajstore._format.header import (
    COLUMNS_FEATURE,
    MAX_WRITERS,
    OPTIONAL_FEATURE,
    TRIM_FEATURE,
    VERSIONS_FEATURE,
    CheckpointSummary,
    Header,
    Retired,
    Settings,
    WriterRecord,
)
from trajstore._format.index import Change, Index
from trajstore._format.manifest import PRESENCE, Segment, file_key
from trajstore._format.tags import Tags

CHECKPOINT_EVERY = 64
"""The least `replay_cost` at which a checkpoint is written."""

_EDIT_FEATURES = (COLUMNS_FEATURE, OPTIONAL_FEATURE, TRIM_FEATURE, VERSIONS_FEATURE)


@dataclass(frozen=True)
class State:
    """All that the log says of a store, up to and including the entry `number`."""

    store: str = ""
    number: int = -1
    uuid: str | None = None
    schema: Schema = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict)
    """The keys of the columns that were renamed, added or changed. No key is used twice."""
    features: frozenset[str] = frozenset()
    """The additions to the format that some commit has needed. None is ever dropped."""
    settings: Settings = field(default_factory=Settings)
    next_episode: int = 0
    index: Index = field(default_factory=Index)
    attrs: Attributes = field(default_factory=Attributes)
    segments: dict[int, Segment] = field(default_factory=dict)
    """By id: the segments that hold at least one piece."""
    stored_rows: int = 0
    """The rows of `segments`, including those of deleted steps."""
    retired: Mapping[str, Retired] = field(default_factory=dict)
    """By name, oldest first: files that are no longer used, kept a while for older snapshots."""
    writers: Mapping[str, WriterRecord] = field(default_factory=dict)
    tags: Tags = field(default_factory=Tags)
    last_edit: int = -1
    """The number of the last entry that changed columns or values, trimmed or restored, or -1.

    A state that was loaded from a checkpoint may give that checkpoint's number instead."""
    last_restore: int = -1
    """Like `edited`, for the last restore alone. No deleted step has come back since."""
    last_vacuum: int = -1
    """The number of the last vacuum's entry, or -1.

    That vacuum may delete any file that had been written, but not committed, before it."""
    replay_cost: float = 0
    """The cost of replaying the log from the last due checkpoint, in entries. 0 when one is due."""

    @property
    def capacity(self) -> int | None:
        return self.settings.capacity

    @cached_property
    def segment_rows(self) -> int:
        """The rows of all segments, with a row for each piece's final values."""
        return sum(segment.rows + segment.pieces for segment in self.segments.values())

    def key_of(self, name: str) -> str:
        """A column's key. A step under one key never changes its value."""
        return self.read_keys.get(name, name)

    @cached_property
    def read_keys(self) -> Mapping[str, str]:
        """`keys`, and the key of each optional column's presence, by its name with `PRESENT`."""
        optional = (name for name, column in self.schema.items() if column.optional)
        presence = {PRESENT + name: PRESENCE + self.keys.get(name, name) for name in optional}
        return {**self.keys, **presence}

    @cached_property
    def stored(self) -> Schema:
        """The schema by the columns' keys, as the caches and the segment reader know them."""
        columns = {**self.schema, **presence_columns(self.schema)}
        return {self.key_of(name): column for name, column in columns.items()}

    @cached_property
    def matrices(self) -> Schema:
        """Of `stored`, the tensors with several axes, which a read may want scaled."""
        return {key: x for key, x in self.stored.items() if x.kind == "tensor" and x.shape[1:]}

    @cached_property
    def in_files(self) -> Schema:
        """The schema by the keys under which files hold the columns."""
        return {file_key(self.key_of(name)): column for name, column in self.schema.items()}

    @cached_property
    def files(self) -> dict[str, Segment]:
        """By name: each file of each segment."""
        return {part.name: part for segment in self.segments.values() for part in segment.parts}

    def keeps(self, name: str) -> bool:
        """Whether the segment file of that name must not be deleted."""
        return name in self.retired or name in self.tags.pins or name in self.files

    @malformed_on(ValueError, LookupError)
    def after(self, entry: Entry) -> "State":
        """The next state. Raises if the entry cannot follow this one."""
        header = entry.header
        if header.checkpoint is not None:
            return replace(State(**vars(header.checkpoint))._apply(entry), replay_cost=0)
        if (header.number, header.parent) != (self.number + 1, self.uuid):
            raise ValueError("it does not follow the entry before it")
        return self._apply(entry)

    def _apply(self, entry: Entry) -> "State":
        header, pieces = entry.header, entry.pieces
        replaces_all = header.reset or header.checkpoint is not None
        changes_columns = bool(self.schema and entry.schema)
        may_change_columns = replaces_all or header.features & {COLUMNS_FEATURE, OPTIONAL_FEATURE}
        if changes_columns and not may_change_columns:
            raise ValueError("it changes the schema")
        if len(pieces) and not (self.schema or entry.schema):
            raise ValueError("it has data before there is a schema")
        first_new = 0 if replaces_all else self.next_episode
        continued = pieces.episode[pieces.episode < first_new]
        if len(continued) and not self.index.contains(continued).all():
            raise ValueError("it adds to an episode that was removed")
        highest = int(pieces.episode.max(initial=-1))
        schema, keys = (entry.schema, entry.keys) if entry.schema else (self.schema, self.keys)

        change = Change(
            retired=[self.files[name].id for name in header.retired],
            replaced=np.array(header.replaced, np.int64),
            added=pieces,
            removed=np.array(header.removed, np.int64),
            trimmed=np.array(header.trimmed, np.int64).reshape(-1, 2),
            running=header.running,
            # A compaction or a trim does not say which episodes are running.
            seals=not header.retired and not header.replaced,
        )
        index, emptied = (Index() if replaces_all else self.index).apply(change)
        if changes_columns and not replaces_all and _has_new_reward(self, schema, keys):
            index = index.without_rewards()
        attrs = Attributes(revision=header.number) if replaces_all else self.attrs
        attrs = attrs.with_new_episodes(pieces.episode, entry.attrs, first_new, index)
        if header.attrs:
            attrs = attrs.with_edits(dict(header.attrs), header.number)
        files = _Inventory(self.segments, self.stored_rows, self.retired, self.tags)
        files = files.after(entry, index.usage, list(self.segments) if replaces_all else emptied)

        # A checkpoint does not tell when the last edit was, only whether there has been one.
        may_be_edited = replaces_all and not header.features.isdisjoint(_EDIT_FEATURES)
        is_edit = may_be_edited or changes_columns or header.replaced
        # Every process computes the same cost, so exactly one of them writes each checkpoint.
        replay_cost = self.replay_cost + 1 + len(pieces) / 1000
        # Edits of attributes come in long runs, so they bring the next checkpoint nearer.
        replay_cost += 3 + len(header.attrs) / 100 if header.attrs else 0
        replay_cost += len(entry.segments) / 50 if is_edit else 0
        size = index.num_pieces / 2000 + len(files.segments) / 50
        is_due = replay_cost >= max(CHECKPOINT_EVERY, size)
        return State(
            store=header.store,
            number=header.number,
            uuid=header.uuid,
            schema=schema,
            keys=keys,
            features=self.features | header.features,
            settings=header.settings or self.settings,
            next_episode=max(self.next_episode, header.next_episode, highest + 1),
            index=index,
            attrs=attrs,
            **files._asdict(),
            writers=self._writers_after(header, change.trimmed[:, 0], index),
            last_edit=header.number if is_edit else self.last_edit,
            last_restore=header.number if may_be_edited else self.last_restore,
            last_vacuum=header.number if header.vacuum else self.last_vacuum,
            replay_cost=0 if is_due or header.saved else replay_cost,
        )

    def _writers_after(
        self, header: Header, trimmed: Ints, index: Index
    ) -> dict[str, WriterRecord]:
        """The writers after an entry. An episode that it evicted whole is no longer running."""
        writers = dict(self.writers)
        if header.writer is not None:
            writers.pop(header.writer, None)
            record = WriterRecord(header.uuid, header.number, header.time, header.running)
            writers[header.writer] = record
        if len(writers) > MAX_WRITERS:
            del writers[next(iter(writers))]
        evicted = set(trimmed[~index.contains(trimmed)].tolist()) if len(trimmed) else set()
        for name, record in writers.items() if evicted else ():
            running = tuple(episode for episode in record.running if episode not in evicted)
            writers[name] = record._replace(running=running)
        return writers

    def checkpoint(self) -> Entry:
        """The entry from which this state can be loaded without its history."""
        summary = CheckpointSummary(
            self.next_episode, self.retired, self.writers, self.last_vacuum, self.tags
        )
        header = Header(
            features=self.features,
            settings=self.settings,
            checkpoint=summary,
            store=self.store,
            number=self.number,
            uuid=str(self.uuid),
        )
        pieces = self.index.pieces
        attrs = self.attrs.for_pieces(pieces.episode)
        return Entry(header, self.schema, tuple(self.segments.values()), pieces, attrs, self.keys)


class _Inventory(NamedTuple):
    """The fields of a `State` that keep track of its files."""

    segments: dict[int, Segment]
    stored_rows: int
    retired: Mapping[str, Retired]
    tags: Tags

    def after(self, entry: Entry, used: Container[int], emptied: list[int]) -> "_Inventory":
        """The inventory after `entry`.

        `used` are the segments that now hold a piece, and `emptied` those that may have lost their
        last.
        """
        header, segments, rows = entry.header, dict(self.segments), self.stored_rows
        entering = {part.name: part for segment in entry.segments for part in segment.parts}
        leaving: list[Segment] = []
        for segment in entry.segments:
            if old := segments.get(segment.id):  # It is listed again, perhaps with other files.
                leaving += [part for part in old.joined if part.name not in entering]
            else:
                rows += segment.rows
            segments[segment.id] = segment
        # A new segment's pieces may all have been dropped.
        for key in dict.fromkeys([*emptied, *(segment.id for segment in entry.segments)]):
            if key not in used:
                leaving += segments[key].parts
                rows -= segments.pop(key).rows

        tags = self.tags.after(entering.values(), leaving, header.number)
        sizes = {part.name: part.size for part in leaving if part.name not in tags.pins}
        if header.untagged:
            tags, freed = tags.untagged(header.untagged)
            sizes |= freed
        if header.tagged:
            in_use = (part for segment in segments.values() for part in segment.parts)
            tags = tags.with_tags(header.tagged, in_use, header.number)
        retired = {name: since for name, since in self.retired.items() if name not in entering}
        retired |= {name: Retired(header.time, size) for name, size in sizes.items()}
        for name in header.released:
            del retired[name]
        return _Inventory(segments, rows, retired, tags)


def _has_new_reward(old: State, schema: Schema, keys: Mapping[str, str]) -> bool:
    """Whether the column `reward` was added or replaced, which makes the index's sums wrong."""
    old_key, new_key = file_key(old.key_of("reward")), file_key(keys.get("reward", "reward"))
    is_same = "reward" in old.schema and old_key == new_key
    return "reward" in schema and not is_same
