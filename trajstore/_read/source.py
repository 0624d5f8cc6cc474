"""The gather, which reads steps by episode, with the log and the caches that it uses.

`Source.gather` turns (episode, step) into (segment, row) through the index. It takes what it can
from the decoded cache and the frame cache, and has the segment reader decode the rest.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import call
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trajstore._arrays import Array, Bools, Floats, Ints
from trajstore._columns import tensor_frames, values
from trajstore._columns.schema import Column, Schema
from trajstore._display import format_names
from trajstore._format.fetching import MissingSegmentError
from trajstore._format.latest import Windows
from trajstore._format.log import Log
from trajstore._format.manifest import Segment
from trajstore._format.pieces import has_reward, reward_sums
from trajstore._format.plan import end_to_end
from trajstore._format.segment import SegmentReader
from trajstore._format.state import State
from trajstore._format.versions import last_seen
from trajstore._read.arena import SharedColumns
from trajstore._read.cache import DecodedCache
from trajstore._read.frame_cache import FrameCache, MemoryCache
from trajstore._read.sample_cache import SampleCache
from trajstore._read.samples import SampleReader, SpanTable
from trajstore._storage import Storage
from trajstore._storage.disk_cache import DiskCache
from trajstore._system import THREADS, at_fork, map_tasks
from trajstore.errors import CorruptionError, MissingEpisodeError, MissingFileError

Input = TypeVar("Input")
Result = TypeVar("Result")
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]
_SharedMemory = tuple[SharedColumns | None, MemoryCache | None]

CACHE_BYTES = 1 << 30
DISK_CACHE_BYTES = 10 << 30

_SCALED_BYTES = 16 << 20  # Of tensor frames that wait at their full size to be scaled.
_SPAN_ROWS = 1 << 18  # Rows in one gather. Their addresses take more memory than a narrow column.


@dataclass(frozen=True)
class Options:
    """How a store was opened."""

    cache_bytes: int = CACHE_BYTES
    trusted: bool = False
    codecs: frozenset[str] = frozenset()
    """The ids of the codecs that the user passed in, and so trusts."""
    is_frozen: bool = False
    """Whether the store is open at an earlier version, and so never catches up."""
    keeps_retired: bool = False
    """Whether commits leave the files that are no longer needed, so that they can be undone."""
    disk_cache: str | None = None
    """The absolute path of the folder that the user gave."""
    disk_cache_bytes: int = DISK_CACHE_BYTES

    def trusts(self, codec: str) -> bool:
        return self.trusted or codec in self.codecs


class _GatherRequest(NamedTuple):
    """The arguments of one gather. The arrays in `outs` are under the columns' keys."""

    ids: Ints
    steps: Sequence[Ints]
    outs: list[dict[str, Array]]
    threads: int

    def found_in(self, state: State) -> Bools:
        """For each of `ids`, whether `state` has the requested steps and columns.

        Any state that has them will do, since a step under one key never changes its value.
        """
        columns = [state.stored.get(key) for key in self.outs[0]]
        if not all(columns):
            return np.zeros(len(self.ids), bool)
        # A column that was optional in a snapshot may be required again, after a restore.
        pairs = zip(columns, self.outs[0].values(), strict=True)
        if any(out.dtype.names and column and not column.optional for column, out in pairs):
            return np.zeros(len(self.ids), bool)
        has_finals = all(column and column.final for column in columns)
        return state.index.joined.holds(self.ids, self.steps, has_finals)

    def for_episode(self, episode: int) -> "_GatherRequest":
        """The same request for one episode only. It reuses the first rows of the output arrays."""
        rows = np.flatnonzero(self.ids == episode)
        outs = [{key: slices[: len(rows)] for key, slices in out.items()} for out in self.outs]
        return _GatherRequest(
            self.ids[rows], [some[rows] for some in self.steps], outs, self.threads
        )


class _Caches(NamedTuple):
    reader: SegmentReader
    decoded: DecodedCache
    frames: FrameCache
    samples: SampleCache
    spans: dict[str, SpanTable]
    """By signal, for the state in which it was last read by time."""
    has_tables: bool
    """Whether part of the budget went to the reader, for columns that are stored as tables."""
    has_signals: bool
    """Whether part of the budget went to the `samples`."""


class Source:
    """What a store and all its views share. Thread-safe. Pickles without the caches."""

    def __init__(self, storage: Storage, options: Options, state: State | None = None) -> None:
        self.storage = storage
        self.options = options
        self.log = Log(storage, state, options.is_frozen)
        self.drop_caches()

    def drop_caches(self) -> None:
        self._caches: _Caches | None = None
        self._live_segments: dict[int, Segment] = {}
        self._before_deletion: State | None = None
        """The older state in which deleted steps were last found. It is tried first next time."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.storage, self.options, self.log.state), self._share_cache()

    def __setstate__(self, shared: _SharedMemory) -> None:
        caches = self._get_caches(self.log.state)
        caches.decoded.shared, caches.frames.memory = shared

    # The gather.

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
        """Set `outs[k][column][b, t]` to step `steps[k][b, t]` of the episode `ids[b]`.

        There are several k where a batch has next values too, so that chunks are decoded once.
        The step after an episode's last is its final value. Steps that were deleted since the
        `snapshot` are still read while their files are kept. Columns have the names that they had
        in the snapshot; without one, `keys` gives the key of each name that differs from its key.
        With `cache`, the caches of decoded columns and frames are used and filled.
        """
        keys = (keys or {}) if snapshot is None else snapshot.read_keys
        if keys:
            outs = [{keys.get(name, name): rows for name, rows in out.items()} for out in outs]
        request = _GatherRequest(ids, steps, outs, threads)
        matrices = (snapshot or self.log.state).matrices
        if matrices:
            request = self._gather_scaled(snapshot, matrices, request, cache)
            if not request.outs[0]:
                return
        try:
            self._gather_with_retries(snapshot, keys, request, cache)
        except CorruptionError:
            for episode in np.unique(ids).tolist():  # Find an episode to name in the error.
                try:
                    self._gather_with_retries(snapshot, keys, request.for_episode(episode), False)
                except CorruptionError as error:
                    raise CorruptionError(f"episode {episode}: {error}", file=error.file) from None
            raise

    def _gather_scaled(
        self, snapshot: State | None, matrices: Schema, request: _GatherRequest, cache: bool
    ) -> _GatherRequest:
        """Fill the tensor frames that `request` wants at another size. Returns the rest of it."""
        rest = [dict(out) for out in request.outs]
        for key, column in matrices.items():
            if key not in rest[0] or not tensor_frames.is_scaled(column, rest[0][key]):
                continue
            count = max(1, _SCALED_BYTES // column._row_bytes)
            for steps, outs in zip(request.steps, rest, strict=True):
                ids, out = request.ids.repeat(steps.shape[1]), outs.pop(key)
                frames = out.reshape(-1, *out.shape[-len(column.shape) :])
                for first in range(0, len(ids), count):
                    rows = slice(first, first + count)
                    whole = allocate({key: column}, ids[rows].shape)
                    part = _GatherRequest(
                        ids[rows], [steps.reshape(-1, 1)[rows]], [whole], request.threads
                    )
                    keys = snapshot.read_keys if snapshot else {}
                    self._gather_with_retries(snapshot, keys, part, cache)
                    tensor_frames.scale(column, whole[key], frames[rows])
        return request._replace(outs=rest)

    def _gather_with_retries(
        self, snapshot: State | None, keys: Mapping[str, str], request: _GatherRequest, cache: bool
    ) -> None:
        """Read from the newest state or, for deleted steps, from the files that had them."""

        def gather_if_found(state: State) -> bool:
            is_found = state is snapshot or request.found_in(state).all()
            if is_found:
                self._gather_from(state, request, cache)
            return bool(is_found)

        if self.retrying(gather_if_found, self.log.state):
            return None
        if snapshot is not None:
            with suppress(MissingSegmentError):
                return self._gather_deleted(snapshot, request)
        raise self._missing_error(keys, request)

    def _gather_from(self, state: State, request: _GatherRequest, cache: bool) -> None:
        """Find the steps' addresses in `state`, and read them from the cache or the files."""
        ids, steps, outs, threads = request
        pieces = state.index.joined
        episodes = pieces.positions(ids)
        addresses = [pieces.locate(episodes, some) for some in steps]
        if not cache:
            self._read_files(state, outs[0], addresses, outs, threads)
            return
        caches = self._get_caches(state)
        uncached = {
            key
            for address, out in zip(addresses, outs, strict=True)
            for key in caches.decoded.take(state, *address, out, threads)
        }
        if not uncached:
            return
        cameras = {key for key in uncached if caches.frames.keeps(state, key, outs[0][key])}
        read = partial(self._read_files, state)
        reads = [
            partial(self._read_frames, state, key, addresses, outs, threads) for key in cameras
        ]
        if others := uncached - cameras:
            reads.append(partial(read, others, addresses, outs, threads))
        map_tasks(call, reads, at_once=self.storage.is_remote)

    def _read_frames(
        self,
        state: State,
        key: str,
        addresses: list[tuple[Ints, Ints]],
        outs: list[dict[str, Array]],
        threads: int,
    ) -> None:
        """Fill an image column of each of `outs`, through the frame cache."""
        if state.stored[key].optional:
            read = partial(self._read_samples, state, threads)
            where = state.stored[key], state.segments, read, *end_to_end(addresses)
            self.reader(state).sparse_reader(key, *where).fill([out[key] for out in outs])
        else:
            read_files = partial(self._read_files, state)
            self._get_caches(state).frames.gather(state, key, addresses, outs, threads, read_files)

    def _read_samples(
        self,
        state: State,
        threads: int,
        columns: Schema,
        segment: Ints,
        row: Ints,
        out: dict[str, Array],
    ) -> None:
        """Read arrays of an optional column at addresses `[N]`: frames through their cache."""
        read = partial(self.reader(state).read, columns, state.segments)
        addresses, frames = [(segment[None], row[None])], self._get_caches(state).frames
        key = next(iter(columns))
        if key in state.stored and frames.keeps(state, key, out[key]):
            frames.gather(state, key, addresses, [out], threads, lambda _, *rest: read(*rest))
        else:
            read(addresses, [out], threads)

    def _read_files(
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

    def _gather_deleted(self, snapshot: State, request: _GatherRequest) -> None:
        """Read steps that were deleted since the `snapshot`. Their files are kept for a while."""
        # A view reads one deleted episode after another, and should not replay the log for each.
        older = self._before_deletion or snapshot
        if older.number < snapshot.number or not request.found_in(older).all():
            older = snapshot
        try:
            self._gather_from(older, request, False)
        except MissingSegmentError:  # A compaction moved the steps before they were deleted.
            ids, steps, outs, threads = request
            found = last_seen(self.log.files, older, self.log.state, ids, steps, outs[0].keys())
            self._before_deletion = found.state
            state = replace(snapshot, segments=found.segments)
            self._read_files(state, outs[0], found.addresses, outs, threads)

    def _missing_error(
        self, keys: Mapping[str, str], request: _GatherRequest
    ) -> MissingEpisodeError:
        """The error that names the requested columns or episodes which the store has lost."""
        newest = self.log.state
        names = {key: name for name, key in keys.items()}
        dropped = [names.get(key, key) for key in request.outs[0] if key not in newest.stored]
        if dropped:
            loss = f"the columns {format_names(dropped)} were edited, dropped or replaced in"
        else:
            lost = format_names(np.unique(request.ids[~request.found_in(newest)]).tolist())
            loss = f"the steps asked for of episodes {lost} were deleted or evicted from"
        return MissingEpisodeError(
            f"{loss} {self.storage.url}: call refresh(), or sample with follow=True"
        )

    def gather_at(
        self,
        snapshot: State | None,
        ids: Ints,
        steps: Ints,
        key: str,
        windows: Windows,
        out: Array,
        threads: int,
    ) -> Bools:
        """Fill `out`, `[B, K, ...]`, with a signal's samples at the times of `windows`.

        Returns where there was one. `steps`, `[B, 2]`, are the first and last step of each of the
        episodes `ids`. Once the `snapshot` has lost files, a newer state must still have those.
        """
        request = _GatherRequest(ids, [steps], [{key: out}], threads)

        def gather_from(state: State) -> Bools:
            if state is not snapshot and not request.found_in(state).all():
                raise self._missing_error(snapshot.read_keys if snapshot else {}, request)
            caches, column = self._get_caches(state), state.stored[key]
            table = caches.spans.get(key)
            if table is None or table.pieces is not state.index.joined:
                table = caches.spans[key] = SpanTable(state, column)
            read = partial(self._read_samples, state, threads)
            index = partial(self.reader(state).sparse_reader, key, column, state.segments, read)
            reader = SampleReader(state, key, table, caches.samples, index, read, threads)
            if not tensor_frames.is_scaled(column, out):
                return reader.gather(ids, windows, out)
            whole = allocate({key: column}, out.shape[:2])[key]
            present = reader.gather(ids, windows, whole)
            tensor_frames.scale(column, whole, out)
            return present

        return self.retrying(gather_from, snapshot or self.log.state)

    # Other reads.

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
                one_slice = {name: out[None] for name, out in outs.items()}
                self.gather(state, ids, [rows[None] + starts], [one_slice])
            else:
                span = ends.searchsorted(rows, "right")
                steps = rows + stops[span] - ends[span]
                self.gather(state, ids[span], [steps[:, None]], [outs])
        return columns

    def read_rows(self, state: State, name: str, segment: Ints, row: Ints) -> Array:
        """The stored form of a column at addresses `[N]`."""
        key = state.key_of(name)
        out = allocate({key: state.schema[name]._as_stored}, row.shape)
        self._read_files(state, [key], [(segment[None], row[None])], [out], THREADS)
        return out[key]

    def check_readable(self, state: State, names: Collection[str]) -> None:
        """Raise if a column needs a trusted store, or is of an unknown kind."""
        for name in names:
            values.check_usable(name, state.schema[name], trusted=self.options.trusted)

    # Files that a writer has deleted.

    def retrying(self, attempt: Callable[[State], Result], state: State) -> Result:
        """`attempt(state)`, tried again on the newest state whenever a writer deleted its files."""
        return retry(attempt, state, self._newer_state)

    def _newer_state(self, state: State) -> State | None:
        """The newest state, if it has dropped a file of `state`. Otherwise None."""
        newest = self.log.refresh()
        if self.options.is_frozen:
            self._check_version_is_kept()
        return None if state.files.keys() <= newest.files.keys() else newest

    def _check_version_is_kept(self) -> None:
        """Raise if the store has released files of this earlier version, which is not damage."""
        version = self.log.state
        if not all(map(Log(self.storage).state.keeps, version.files)):
            raise MissingFileError(
                f"{self.storage.url} no longer has the files of commit {version.number}. Only a "
                "tag keeps a version for good"
            ) from None

    # The caches.

    def reader(self, state: State) -> SegmentReader:
        """The segment reader, cleared of what it had cached for segments that left the store."""
        reader, live = self._get_caches(state).reader, self.log.state.segments
        if live is not self._live_segments:
            if not self._live_segments.keys() <= live.keys():
                reader.keep_only(live)
            self._live_segments = live
        return reader

    def warm(self, segments: Iterable[Segment]) -> None:
        """Begin to decode new segments into the cache, before a batch needs them."""
        if (caches := self._caches) is not None:
            state = self.log.state
            caches.decoded.warm(state, {new.id for new in segments if new.id in state.segments})

    def expect_workers(self) -> None:
        """From now on, processes that fork from this one, or get its pickle, share one cache."""
        _sources_with_workers.add(self)

    def _share_cache(self) -> _SharedMemory | None:
        """Set up the memory that workers share, if any are expected."""
        if self not in _sources_with_workers or not (state := self.log.state).schema:
            return None
        caches = self._get_caches(state)
        caches.decoded.share(state)
        caches.frames.prepare(state)
        return caches.decoded.shared, caches.frames.memory

    def _get_caches(self, state: State) -> _Caches:
        """The caches. They are made at the first read, since the schema divides their budget."""
        caches = self._caches
        if caches is None or (state.last_edit >= 0 and _needs_other_shares(caches, state)):
            caches = self._caches = _make_caches(self.storage, self.options, state)
        return caches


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


def allocate(
    schema: Schema, shape: tuple[int, ...], empty: Allocate = np.empty
) -> dict[str, Array]:
    """Empty arrays to read some columns into, with `shape` as the leading axes."""
    return {
        name: empty((*shape, *column._array_shape), column._array_dtype)
        for name, column in schema.items()
    }


def summed_rewards(source: Source, state: State, ids: Ints, starts: Ints, stops: Ints) -> Floats:
    """The sum of `reward` over steps `starts[i]` to `stops[i]` of each episode `ids[i]`."""
    if not has_reward(state.schema) or not len(ids):
        return np.zeros(len(ids))
    schema, lengths = {"reward": state.schema["reward"]}, stops - starts
    rewards = source.read_spans(state, schema, ids, starts, stops)["reward"]
    return reward_sums(schema, {"reward": [rewards]}, lengths.cumsum() - lengths)


def _make_caches(storage: Storage, options: Options, state: State) -> _Caches:
    has_tables, has_signals = _has_tables(state), _has_signals(state)
    table_bytes = options.cache_bytes // 4 if has_tables else 0
    sample_bytes = options.cache_bytes // 3 if has_signals else 0
    reader = SegmentReader(storage, options.trusts, table_bytes)

    def fill(key: str, column: Column, segment: Segment, rows: Ints, out: Array) -> None:
        addresses = [(np.array([[segment.id]]), rows[None])]
        reader.read({key: column}, {segment.id: segment}, addresses, [{key: out}], THREADS)

    decoded = DecodedCache(
        options.cache_bytes - table_bytes - sample_bytes, fill, storage.is_remote
    )
    disk = DiskCache(options.disk_cache, options.disk_cache_bytes) if options.disk_cache else None
    frames = FrameCache(storage, disk, decoded.spare_bytes)
    return _Caches(reader, decoded, frames, SampleCache(sample_bytes), {}, has_tables, has_signals)


def _needs_other_shares(caches: _Caches, state: State) -> bool:
    """Whether the store has gained a sort of column for which the budget has no part."""
    gained_tables = not caches.has_tables and _has_tables(state)
    return gained_tables or (not caches.has_signals and _has_signals(state))


def _has_signals(state: State) -> bool:
    return any(column.clock for column in state.schema.values())


def _has_tables(state: State) -> bool:
    """Whether some column, such as text, is stored as a table and not as an array."""
    return not all(column._is_array for column in state.schema.values())


def _before_fork() -> None:
    for source in list(_sources_with_workers):
        source._share_cache()


_sources_with_workers: weakref.WeakSet[Source] = weakref.WeakSet()
at_fork(before=_before_fork)
