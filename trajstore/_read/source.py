"""What a store and all its views share: the log, the caches, and the one way to read steps."""

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trajstore._arrays import Array, Bools, Floats, Ints
from trajstore._columns import values
from trajstore._columns.schema import Column, Schema
from trajstore._display import format_names
from trajstore._format.fetching import MissingSegmentError
from trajstore._format.log import Log
from trajstore._format.manifest import Segment
from trajstore._format.pieces import has_reward, reward_sums
from trajstore._format.segment import SegmentReader
from trajstore._format.state import State
from trajstore._format.versions import last_seen
from trajstore._read.arena import SharedColumns
from trajstore._read.cache import DecodedCache
from trajstore._storage import Storage
from trajstore._system import THREADS, at_fork
from trajstore.errors import CorruptionError, MissingEpisodeError, MissingFileError

Input = TypeVar("Input")
Result = TypeVar("Result")
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]

CACHE_BYTES = 1 << 30

_SPAN_ROWS = 1 << 18  # Bounds the arrays of addresses, which outweigh a narrow column.


@dataclass(frozen=True)
class Options:
    cache_bytes: int = CACHE_BYTES
    trusted: bool = False
    codecs: frozenset[str] = frozenset()
    """The ids of the codecs that the user passed in, and so trusts."""
    is_frozen: bool = False
    """Whether it reads an earlier version, and so never catches up."""
    keeps_retired: bool = False
    """Whether its commits leave files that are no longer needed, so that it can undo them."""

    def trusts(self, codec: str) -> bool:
        return self.trusted or codec in self.codecs


class _Wanted(NamedTuple):
    """The arguments of a gather. Its `outs` are by the columns' keys."""

    ids: Ints
    steps: Sequence[Ints]
    outs: list[dict[str, Array]]
    threads: int

    def held_in(self, state: State) -> Bools:
        """For each of `ids`. A step of a column has the same value in every state that has it."""
        columns = [state.stored.get(key) for key in self.outs[0]]
        if not all(columns):
            return np.zeros(len(self.ids), bool)
        has_finals = all(column and column.final for column in columns)
        return state.index.joined.holds(self.ids, self.steps, has_finals)

    def of_episode(self, episode: int) -> "_Wanted":
        """It takes the first slices of the `outs` for room."""
        rows = np.flatnonzero(self.ids == episode)
        outs = [{key: slices[: len(rows)] for key, slices in out.items()} for out in self.outs]
        return _Wanted(self.ids[rows], [some[rows] for some in self.steps], outs, self.threads)


def retry(
    read: Callable[[Input], Result], first: Input, replacement: Callable[[Input], Input | None]
) -> Result:
    """`read(first)`, tried again if a writer has meanwhile deleted the files or steps it needs.

    `replacement` gets the input that failed, and gives the one to try next, such as a newer state
    or other slices. If it gives None, no writer is to blame, and the error is raised.
    """
    current = first
    while True:
        try:
            return read(current)
        except (MissingSegmentError, MissingEpisodeError):
            following = replacement(current)
            if following is None:
                raise
            current = following


class Source:
    """Thread-safe. Pickles as its index, without the caches."""

    def __init__(self, storage: Storage, options: Options, state: State | None = None) -> None:
        self.storage = storage
        self.options = options
        self.log = Log(storage, state, options.is_frozen)
        self.drop_caches()

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.storage, self.options, self.log.state), self._share()

    def __setstate__(self, shared: SharedColumns) -> None:
        self._caches_for(self.log.state)[1].shared = shared

    def expect_workers(self) -> None:
        """From now on, processes that fork from this one, or get its pickle, share one cache."""
        _sampled.add(self)

    def _share(self) -> SharedColumns | None:
        if self not in _sampled or not (state := self.log.state).schema:
            return None
        (cache := self._caches_for(state)[1]).share(state)
        return cache.shared

    def drop_caches(self) -> None:
        self._caches: tuple[SegmentReader, DecodedCache] | None = None
        self._has_tables = False
        self._live: dict[int, Segment] = {}
        self._witness: State | None = None
        """The last state that had all the deleted steps of the latest search for some."""

    def _caches_for(self, state: State) -> tuple[SegmentReader, DecodedCache]:
        """Made at the first read, since how they share the budget depends on the schema."""
        caches = self._caches
        if caches is None or (state.edited >= 0 and not self._has_tables and _has_tables(state)):
            self._has_tables, budget = _has_tables(state), self.options.cache_bytes
            table_bytes = budget // 4 if self._has_tables else 0
            reader = SegmentReader(self.storage, self.options.trusts, table_bytes)

            def fill(key: str, column: Column, segment: Segment, rows: Ints, out: Array) -> None:
                addresses = [(np.array([[segment.id]]), rows[None])]
                reader.read({key: column}, {segment.id: segment}, addresses, [{key: out}], THREADS)

            decoded = DecodedCache(budget - table_bytes, fill, self.storage.is_remote)
            caches = self._caches = reader, decoded
        return caches

    def warm(self, segments: Iterable[Segment]) -> None:
        if (caches := self._caches) is not None:
            state = self.log.state
            caches[1].warm(state, {one.id for one in segments if one.id in state.segments})

    def retrying(self, attempt: Callable[[State], Result], state: State) -> Result:
        """`attempt(state)`, and again on the newest state whenever a writer took its files away."""
        return retry(attempt, state, self._state_without_some_files)

    def _state_without_some_files(self, state: State) -> State | None:
        """The newest state, if that no longer uses some file of `state`."""
        newest = self.log.refresh()
        if self.options.is_frozen:
            self._check_kept()
        return None if state.files.keys() <= newest.files.keys() else newest

    def _check_kept(self) -> None:
        """A file that an earlier version lacks is no damage if the store has let it go."""
        version = self.log.state
        if not all(map(Log(self.storage).state.keeps, version.files)):
            raise MissingFileError(
                f"{self.storage.url} no longer has the files of commit {version.number}. Only a "
                "tag keeps a version for good"
            ) from None

    def gather(
        self,
        snapshot: State | None,
        ids: Ints,
        steps: Sequence[Ints],
        outs: list[dict[str, Array]],
        *,
        keys: Mapping[str, str] | None = None,
        cache: bool = False,
        threads: int = THREADS,
    ) -> None:
        """Fill the columns `outs[k]`, `[B, T, ...]`, with `steps[k]`, `[B, T]`, of episodes `[B]`.

        The step after an episode's last is its final value. Steps are read where the newest known
        state has them, or, if they have gone since the `snapshot`, where they last lay. Columns
        have the names that they had in the snapshot, or else in the state with those `keys`.
        """
        keys = (keys or {}) if snapshot is None else snapshot.keys
        if keys:
            outs = [{keys.get(name, name): rows for name, rows in out.items()} for out in outs]
        wanted = _Wanted(ids, steps, outs, threads)
        try:
            self._gather_anywhere(snapshot, keys, wanted, cache)
        except CorruptionError:
            for episode in np.unique(ids).tolist():  # One at a time, to name one that is affected.
                try:
                    self._gather_anywhere(snapshot, keys, wanted.of_episode(episode), False)
                except CorruptionError as error:
                    raise CorruptionError(f"episode {episode}: {error}", file=error.file) from None
            raise

    def _gather_anywhere(
        self, snapshot: State | None, keys: Mapping[str, str], wanted: _Wanted, cache: bool
    ) -> None:
        def attempt(state: State) -> bool:
            is_there = state is snapshot or wanted.held_in(state).all()
            if is_there:
                self._gather(state, wanted, cache)
            return bool(is_there)

        if self.retrying(attempt, self.log.state):
            return None
        if snapshot is not None:
            with suppress(MissingSegmentError):
                return self._gather_departed(snapshot, wanted)
        newest, names = self.log.state, {key: name for name, key in keys.items()}
        if dropped := [names.get(key, key) for key in wanted.outs[0] if key not in newest.stored]:
            gone = f"the columns {format_names(dropped)} were dropped or replaced in"
        else:
            lost = np.unique(wanted.ids[~wanted.held_in(newest)]).tolist()
            gone = (
                f"the steps asked for of episodes {format_names(lost)} were deleted or evicted from"
            )
        raise MissingEpisodeError(
            f"{gone} {self.storage.url}: call refresh(), or sample with follow=True"
        )

    def _gather(self, state: State, wanted: _Wanted, cache: bool) -> None:
        (ids, steps, outs, threads), layer = wanted, state.index.joined
        episodes = layer.positions(ids)
        addresses = [layer.locate(episodes, some) for some in steps]
        left: Collection[str] = outs[0]
        if cache:
            decoded = self._caches_for(state)[1]
            pairs = zip(addresses, outs, strict=True)
            left = {
                key for where, out in pairs for key in decoded.take(state, *where, out, threads)
            }
        if left:
            self._read(state, left, addresses, outs, threads)

    def _gather_departed(self, snapshot: State, wanted: _Wanted) -> None:
        """Read what the newest state lacks, from files that are kept for a while."""
        # A view reads one deleted episode after another, and should not replay the log for each.
        witness = self._witness or snapshot
        if witness.number < snapshot.number or not wanted.held_in(witness).all():
            witness = snapshot
        try:
            self._gather(witness, wanted, False)
        except MissingSegmentError:  # They were moved before they were deleted.
            ids, steps, outs, threads = wanted
            found = last_seen(self.log.files, witness, self.log.state, ids, steps, outs[0].keys())
            self._witness = found.witness
            state = replace(snapshot, segments=found.segments)
            self._read(state, outs[0], found.addresses, outs, threads)

    def _read(
        self,
        state: State,
        keys: Collection[str],
        addresses: list[tuple[Ints, Ints]],
        outs: list[dict[str, Array]],
        threads: int,
    ) -> None:
        """Fill some columns of each of `outs` from the files, at its (segment, row) addresses."""
        columns = {key: state.stored[key] for key in keys}
        self.reader(state).read(columns, state.segments, addresses, outs, threads)

    def reader(self, state: State) -> SegmentReader:
        """The reader, once it has forgotten the segments that left the store."""
        reader, live = self._caches_for(state)[0], self.log.state.segments
        if live is not self._live:
            if not self._live.keys() <= live.keys():
                reader.keep_only(live)
            self._live = live
        return reader

    def read_spans(
        self, state: State, schema: Schema, ids: Ints, starts: Ints, stops: Ints
    ) -> dict[str, Array]:
        """Steps `starts[i]` to `stops[i]` of each episode `ids[i]`, joined."""
        ends = (stops - starts).cumsum()
        total = int(ends[-1]) if len(ends) else 0
        columns = allocate(schema, (total,))
        for first in range(0, total if schema else 0, _SPAN_ROWS):
            rows = np.arange(first, min(first + _SPAN_ROWS, total))
            outs = {name: out[first : first + len(rows)] for name, out in columns.items()}
            if len(ids) == 1:
                self.gather(
                    state, ids, [rows[None] + starts], [{n: x[None] for n, x in outs.items()}]
                )
            else:
                span = ends.searchsorted(rows, "right")
                steps = rows + stops[span] - ends[span]
                self.gather(state, ids[span], [steps[:, None]], [outs])
        return columns

    def read_rows(self, state: State, name: str, segment: Ints, row: Ints) -> Array:
        """The stored form of a column at addresses `[N]`."""
        key = state.key_of(name)
        out = allocate({key: state.schema[name]._as_stored}, row.shape)
        self._read(state, [key], [(segment[None], row[None])], [out], THREADS)
        return out[key]

    def check_readable(self, state: State, names: Collection[str]) -> None:
        for name in names:
            values.check_usable(name, state.schema[name], trusted=self.options.trusted)


def _has_tables(state: State) -> bool:
    return not all(column._is_array for column in state.schema.values())


def _before_fork() -> None:
    for source in list(_sampled):
        source._share()


_sampled: weakref.WeakSet[Source] = weakref.WeakSet()
at_fork(before=_before_fork)


def allocate(
    schema: Schema, shape: tuple[int, ...], empty: Allocate = np.empty
) -> dict[str, Array]:
    """Room to read some columns into, with `shape` as the leading axes."""
    return {
        name: empty((*shape, *column._array_shape), column._array_dtype)
        for name, column in schema.items()
    }


def summed_rewards(source: Source, state: State, ids: Ints, starts: Ints, stops: Ints) -> Floats:
    """The sum over steps `starts[i]` to `stops[i]` of each episode `ids[i]`."""
    if not has_reward(state.schema) or not len(ids):
        return np.zeros(len(ids))
    schema, lengths = {"reward": state.schema["reward"]}, stops - starts
    rewards = source.read_spans(state, schema, ids, starts, stops)["reward"]
    return reward_sums(schema, {"reward": [rewards]}, lengths.cumsum() - lengths)
