"""One transaction for every write."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from trajstore._arrays import Array, Bools, Floats, Ints
from trajstore._columns.cells import raw_bytes
from trajstore._columns.codec_table import Configs, codecs_for
from trajstore._columns.codecs import Codec, TensorCodec
from trajstore._columns.encodings import Encodings
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Schema, flatten
from trajstore._columns.validation import Validator, common_length
from trajstore._columns.values import StoredValues, check_usable
from trajstore._display import format_names
from trajstore._format import manifest, segment
from trajstore._format.attributes import attrs_text
from trajstore._format.entry import Entry
from trajstore._format.header import Header, Settings
from trajstore._format.log import CommitToken
from trajstore._format.manifest import Segment
from trajstore._format.pieces import NO_PIECES, reward_sums
from trajstore._format.segment import Parts
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._read.source import Options, Source
from trajstore._storage import Storage
from trajstore._write.commit import commit, retry_when_full
from trajstore._write.interrupts import reraising_interrupts
from trajstore.episode import Episode
from trajstore.errors import ArgumentTypeError, Error, SchemaError, storage_errors

_codecs: WeakKeyDictionary[Source, dict[str, Codec]] = WeakKeyDictionary()


def store_codecs(source: Source, configs: Configs) -> dict[str, Codec]:
    """The handle's codecs for `configs`, by column name. They resume from the last segments."""
    state = source.log.state

    def earlier(key: str) -> Iterator[TensorCodec]:
        if key in state.stored:
            yield from source.reader(state).recent_codecs(key, state.stored[key], state.segments)

    by_key = {state.key_of(name): config for name, config in configs.items()}
    codecs = codecs_for(by_key, _codecs.setdefault(source, {}), earlier)
    return {name: codecs[state.key_of(name)] for name in configs}


@dataclass(frozen=True)
class SegmentData:
    """The pieces that will make one segment. Every array has one element a piece."""

    steps: Parts
    finals: Parts
    episode: Ints
    """The writer's own number for the episode. Ids are given in the order of these."""
    step: Ints
    length: Ints
    done: Bools
    attrs: Sequence[str | None]
    reward: Floats | None = None
    """Each piece's sum, if that is known already. NaN where it is not."""
    begins: Bools | None = None


@dataclass
class Staged:
    """Segments that are in the storage, and their pieces. No entry names them yet."""

    storage: Storage
    options: Options
    schema: Schema = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict)
    segments: list[Segment] = field(default_factory=list)
    pieces: Table = NO_PIECES
    attrs: list[str | None] = field(default_factory=list)

    def write(
        self,
        drafts: Iterable[SegmentData],
        schema: Schema,
        codecs: Mapping[str, Codec],
        *,
        exact: bool,
    ) -> None:
        """Make a segment of each draft. If `exact`, a codec that changes a value gives way."""
        self.schema = schema
        for draft in drafts:
            made = self.put(draft.steps, draft.finals, draft.length, codecs, exact=exact)
            self.pieces = self.pieces.extended(_pieces(draft, schema, made.id))
            self.attrs += draft.attrs

    def put(
        self,
        steps: Parts,
        finals: Parts,
        lengths: Ints,
        codecs: Mapping[str, Codec],
        *,
        exact: bool,
    ) -> Segment:
        """Write one file. It holds the columns under their keys."""

        def keyed(by_name: Mapping[str, Any]) -> dict[str, Any]:
            return {self.keys.get(name, name): value for name, value in by_name.items()}

        for name, codec in codecs.items():
            codec.check_allowed(name, self.options.trusts)
        with reraising_interrupts():
            made, data = segment.build(
                keyed(self.schema), keyed(codecs), keyed(steps), keyed(finals), lengths, exact=exact
            )
        self.segments.append(made)  # First, so that a file that was cut short is known.
        with storage_errors(f"write to {self.storage.url}"):
            self.storage.put(made.file, data)
        return made

    def ids(self, state: State, known: Mapping[int, int]) -> dict[int, int]:
        """By number: the `known` ids, and for each other episode the next that `state` has free."""
        new = sorted(set(self.pieces.episode.tolist()) - known.keys())
        return {**known, **dict(zip(new, count(state.next_episode)))}

    def entry(self, state: State, ids: Mapping[int, int], header: Header) -> Entry:
        """The entry that adds the pieces to `state`, but for those of episodes deleted there."""
        is_same = (state.schema, state.keys) == (self.schema, self.keys)
        if state.schema and self.schema and not is_same:
            theirs = {name: str(column) for name, column in state.schema.items()}
            names = {**state.schema, **self.schema}
            changed = [name for name in names if state.schema.get(name) != self.schema.get(name)]
            raise SchemaError(
                f"the store has meanwhile been given the columns {theirs}, and these steps differ "
                f"in {format_names(changed)}"
            )
        episode = np.array([ids[number] for number in self.pieces.episode.tolist()], np.int64)
        is_new = episode >= state.next_episode
        is_kept = is_new | state.index.contains(episode)
        pieces = self.pieces.replace(episode=episode)
        attrs = pa.array(self.attrs, pa.large_string(), mask=~is_new)
        if not is_kept.all():
            pieces, attrs = pieces.rows(is_kept), attrs.filter(is_kept)
        schema = None if state.schema else self.schema
        return Entry(header, schema, tuple(self.segments), pieces, attrs)


def _pieces(draft: SegmentData, schema: Schema, segment_id: int) -> Table:
    rows, reward = draft.length.cumsum() - draft.length, draft.reward
    if reward is None or np.isnan(reward).any():
        sums = reward_sums(schema, draft.steps, rows)
        reward = sums if reward is None else np.where(np.isnan(reward), sums, reward)
    return Table(
        episode=draft.episode,
        step=draft.step,
        length=draft.length,
        segment=np.full(len(rows), segment_id),
        row=rows,
        slot=np.arange(len(rows)),
        done=draft.done,
        reward=reward,
        begins=np.zeros(len(rows), bool) if draft.begins is None else draft.begins,
    )


_EPISODE_BYTES = 1000  # What a small episode's Python objects weigh while it waits.


@dataclass(slots=True)
class EncodedEpisode:
    """An episode in the stored form."""

    steps: dict[str, Array]
    final: dict[str, Array]
    attrs: str | None
    complete: bool
    length: int
    start: int = 0
    """The number of its first step."""
    begins: bool = False
    """Whether a trim has made that step the beginning."""
    size: int = _EPISODE_BYTES


def check(validator: Validator, settings: Settings, episode: Episode) -> EncodedEpisode:
    """`episode` for a store with those `settings`. The first gives `validator` its schema."""
    if getattr(getattr(episode, "_columns", None), "ndim", 1) > 1:
        raise SchemaError(
            "an episode has one batch axis, time, but this TensorDict has more. Pass whole "
            "episodes of one length to extend(), or a collector's batch to a writer"
        )
    schema, steps, final = validator.validate(episode, episode._finals_to_store(), (1, 0), "final")
    length, attrs = common_length(steps), attrs_text(episode.attrs)
    if settings.capacity and length > settings.capacity:
        raise SchemaError(
            f"the episode has {length:,} steps, but the store's capacity is {settings.capacity:,}"
        )
    validator.schema = schema
    return EncodedEpisode(steps, final, attrs, episode.complete, length)


def prepare(
    validator: Validator, settings: Settings, episode: Episode, *, copy: bool
) -> EncodedEpisode:
    """As `check`, with its frames encoded, so that segments are sized by the files."""
    checked, schema = check(validator, settings, episode), validator.schema
    for columns in (checked.steps, checked.final):
        for name, rows in columns.items():
            kind = kind_of(schema[name])
            if kind.has_files:
                configs = {**settings.encodings, **validator.encodings.resolve(schema)}
                columns[name] = kind.encoded(rows, configs.get(name))
            elif copy:
                columns[name] = rows.copy()
            checked.size += raw_bytes(columns[name])
    checked.size += len(checked.attrs or "")
    return checked


def pickled(schema: Schema) -> list[str]:
    return [name for name, column in schema.items() if kind_of(column).runs_code]


def check_trusted(schema: Schema, columns: Mapping[str, Any]) -> None:
    """Refuse pickles out of a store that is not trusted. They would pass for the caller's own."""
    if names := pickled(schema):
        leaves = flatten(columns, schema)
        for name in names:
            if isinstance(leaves[name], StoredValues):
                check_usable(name, schema[name], trusted=leaves[name].trusted)


class Batch:
    """Episodes that wait to be written: as many as fit one segment, or one that is larger."""

    def __init__(self) -> None:
        self._episodes: list[EncodedEpisode] = []
        self._rows = self._size = 0
        self._taken = 0

    def __len__(self) -> int:
        return len(self._episodes)

    @property
    def is_overfull(self) -> bool:
        return not _fits(self._rows, self._size)

    def has_room(self, episode: EncodedEpisode) -> bool:
        return not self._episodes or _fits(self._rows + episode.length, self._size + episode.size)

    def add(self, episode: EncodedEpisode) -> None:
        self._rows, self._size = self._rows + episode.length, self._size + episode.size
        self._episodes.append(episode)

    def take(self, count: int) -> list[SegmentData]:
        """Drafts of the first `count` episodes, numbered on from those that were taken before."""
        taken, left = self._episodes[:count], self._episodes[count:]
        if not taken:
            return []
        is_too_large = not _fits(taken[0].length, taken[0].size)
        groups = [[piece] for piece in _split(taken[0])] if is_too_large else [taken]
        drafts = [_draft(group, self._taken) for group in groups]
        self._rows = sum(episode.length for episode in left)
        self._size = sum(episode.size for episode in left)
        self._episodes, self._taken = left, self._taken + count
        return drafts


def _fits(rows: int, size: int) -> bool:
    return rows <= manifest.MAX_ROWS and size <= manifest.TARGET_BYTES


def _draft(episodes: Sequence[EncodedEpisode], first_number: int) -> SegmentData:
    first = episodes[0]
    return SegmentData(
        steps={name: [episode.steps[name] for episode in episodes] for name in first.steps},
        finals={name: [episode.final[name][None] for episode in episodes] for name in first.final},
        episode=first_number + np.arange(len(episodes)),
        step=np.array([episode.start for episode in episodes]),
        length=np.array([episode.length for episode in episodes]),
        done=np.array([episode.complete for episode in episodes]),
        attrs=[episode.attrs for episode in episodes],
        begins=np.array([episode.begins for episode in episodes]),
    )


def _split(episode: EncodedEpisode) -> Iterator[EncodedEpisode]:
    """One episode as pieces that each fit a segment."""
    most = min(manifest.MAX_ROWS, episode.length * manifest.TARGET_BYTES // episode.size) or 1
    for start in range(0, episode.length, most):
        stop = min(start + most, episode.length)
        is_last = stop == episode.length
        final = episode.final
        if not is_last:
            final = {name: episode.steps[name][stop, ...] for name in final}
        yield EncodedEpisode(
            steps={name: rows[start:stop] for name, rows in episode.steps.items()},
            final=final,
            attrs=None if start else episode.attrs,
            complete=is_last and episode.complete,
            length=stop - start,
            start=episode.start + start,
            begins=episode.begins and not start,
        )


@dataclass
class StepCommit:
    """One commit of drafts. After an error `run` can be called again, and never commits twice."""

    source: Source
    schema: Schema
    encodings: Encodings
    drafts: Sequence[SegmentData]
    token: CommitToken = field(default_factory=CommitToken)
    known: Mapping[int, int] = field(default_factory=dict)
    """The ids of the episodes that earlier commits began, by the writer's numbers."""
    running: Collection[int] = ()
    """The numbers of the episodes that later commits will go on with."""
    ids: dict[int, int] = field(default_factory=dict)
    """Once the commit is made: the id of every episode involved, by its number."""

    def run(self) -> None:
        commit_segments(self.source, self._stage, self._propose, self.token)

    def _configs(self, state: State) -> dict[str, Any]:
        return {**state.settings.encodings, **self.encodings.resolve(self.schema)}

    def _stage(self, staged: Staged) -> None:
        state = self.source.log.state
        configs, staged.keys = self._configs(state), state.keys
        staged.write(self.drafts, self.schema, store_codecs(self.source, configs), exact=False)

    def _propose(self, state: State, staged: Staged) -> Entry:
        self.ids = staged.ids(state, self._continued(state))
        running = tuple(self.ids[number] for number in self.running if number in self.ids)
        settings = replace(state.settings, encodings=self._configs(state))
        header = Header(running=running, settings=None if settings == state.settings else settings)
        return staged.entry(state, self.ids, header)

    def _continued(self, state: State) -> dict[int, int]:
        """The known ids that still count. An episode that was evicted whole gets a new one."""
        record = state.writers.get(self.token.writer or "")
        listed = set(record.running if record else ())
        ids = np.fromiter(self.known.values(), np.int64)
        live = set(ids[state.index.contains(ids)].tolist())
        counting = live | listed
        if state.edited >= 0:
            counting -= self._cut_short(state)
        return {number: episode for number, episode in self.known.items() if episode in counting}

    def _cut_short(self, state: State) -> set[int]:
        """Episodes that were trimmed or restored while their writer was silent, and seemed gone."""
        firsts: dict[int, int] = {}
        for draft in reversed(self.drafts):
            for number, step in zip(draft.episode.tolist(), draft.step.tolist(), strict=True):
                if number in self.known:
                    firsts[self.known[number]] = step
        episodes = state.index.episodes_of(np.sort(np.fromiter(firsts, np.int64)))
        stops = zip(episodes.id.tolist(), episodes.stop.tolist(), strict=True)
        return {episode for episode, stop in stops if stop != firsts[episode]}


class Appender:
    """One call of `append` or `extend`."""

    def __init__(self, source: Source, encodings: Encodings, upkeep: Callable[[], None]) -> None:
        self._upkeep = upkeep
        self._source = source
        self._encodings = encodings
        state = source.log.state if source.log.state.schema else source.log.refresh()
        self._validator = Validator(state.schema, encodings, source.options.trusted)
        self._batch = Batch()
        self._ids: list[int] = []
        self._pending: StepCommit | None = None
        """A commit that was begun, and whose ids are not in `_ids`."""

    def kept(self) -> str | None:
        """What an `extend` that was cut short has appended."""
        sure, unsure = self._outcome()
        notes = [f"The first {len(sure):,} episodes were appended."] if sure else []
        if unsure:
            which = "next" if sure else "first"
            notes.append(f"The {which} {len(unsure):,} episodes may or may not have been appended.")
        return " ".join(notes)

    def kept_one(self) -> str | None:
        """The same for an `append`."""
        sure, unsure = self._outcome()
        if sure:
            return f"The episode was appended, with the id {sure[0]}."
        return "The episode may or may not have been appended." if unsure else None

    def _outcome(self) -> tuple[list[int], list[int]]:
        """The ids that were appended, and those that may have been."""
        if self._pending is None or self._pending.token.is_committed is False:
            return self._ids, []
        ids = list(self._pending.ids.values())
        return (self._ids + ids, []) if self._pending.token.is_committed else (self._ids, ids)

    def append(self, episode: Episode) -> int:
        checked = self._checked(partial(prepare, copy=False), episode)
        check_trusted(self._validator.schema, episode)
        self._batch.add(checked)
        self._commit()
        return self._ids[0]

    def extend(self, episodes: Iterable[Mapping[str, Any]]) -> list[int]:
        if isinstance(episodes, Mapping) and getattr(episodes, "ndim", 0) < 2:
            raise ArgumentTypeError("extend takes many episodes: call append for one")
        if isinstance(episodes, Mapping):  # A TensorDict of [episodes, steps].
            episodes = list(episodes)
        is_held = isinstance(episodes, list | tuple)
        if is_held:
            for _ in self._each(check, episodes):
                pass
        try:
            # A generator may well yield the same buffers again with other values.
            for episode in self._each(partial(prepare, copy=not is_held), episodes):
                if not self._batch.has_room(episode):
                    self._commit()
                self._batch.add(episode)
        except KeyboardInterrupt:
            with suppress(Exception):  # It would hide the interrupt, whose note tells enough.
                self._commit()
            raise
        finally:
            self._commit()
        return self._ids

    def _each(
        self, checking: Callable[..., EncodedEpisode], episodes: Iterable[Mapping[str, Any]]
    ) -> Iterator[EncodedEpisode]:
        for position, episode in enumerate(episodes):
            given = episode if isinstance(episode, Episode) else Episode(episode)
            try:
                checked = self._checked(checking, given)
            except (SchemaError, ArgumentTypeError) as error:
                raise type(error)(f"episode {position} of those given: {error}") from None
            check_trusted(self._validator.schema, given)
            yield checked

    def _checked(self, checking: Callable[..., EncodedEpisode], episode: Episode) -> EncodedEpisode:
        """An episode that does not fit may have the columns that another handle has just made."""
        log, validator = self._source.log, self._validator
        try:
            return checking(validator, log.state.settings, episode)
        except SchemaError:
            if len(self._batch) or log.refresh().schema in ({}, validator.schema):
                raise
        validator.schema = log.state.schema
        return checking(validator, log.state.settings, episode)

    def _commit(self) -> None:
        if drafts := self._batch.take(len(self._batch)):
            commit = StepCommit(self._source, self._validator.schema, self._encodings, drafts)
            self._pending = commit
            commit.run()
            self._ids, self._pending = [*self._ids, *commit.ids.values()], None
            self._upkeep()


def commit_segments(
    source: Source,
    stage: Callable[[Staged], None],
    propose: Callable[[State, Staged], Entry | None],
    token: CommitToken,
) -> None:
    """Have `stage` write some segments, and commit the entry that `propose` makes of them.

    If a vacuum comes in between, it may have taken them for orphans, so they are written again.
    So they are if a column was replaced, and has another key.
    """
    log, is_condemned = source.log, True

    def attempt() -> None:
        nonlocal is_condemned
        staged, began, is_condemned = Staged(source.storage, source.options), log.state, False

        def guarded(state: State) -> Entry | None:
            nonlocal is_condemned
            is_condemned = state.vacuumed > began.number
            is_condemned |= len(staged.pieces) > 0 and state.keys != began.keys
            return None if is_condemned else propose(state, staged)

        try:
            stage(staged)
            commit(source, guarded, token)
        finally:
            if token.is_committed is not None:
                _discard_unused(staged, log.state)
        with suppress(Error):  # A read that needs them will say what is wrong.
            source.warm(staged.segments)

    while is_condemned:
        with storage_errors(f"write to {source.storage.url}"):
            retry_when_full(source, attempt)


def _discard_unused(staged: Staged, state: State) -> None:
    with suppress(OSError):
        for file in staged.segments:
            if file.id not in state.segments and not state.keeps(file.name):
                staged.storage.delete(file.file)
