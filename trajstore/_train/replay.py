"""`ReplayBuffer`: a writer and a sampler in one, for a learner that steps its own environments.

Committed steps are read from the store, and the others from the `Tail` in memory.

Batches are gathered several at a time, into a pool. When one is handed out, each of its slices is
replaced by a slice that is newer than the pool, with the chance that the newer slices have among
all. So every batch is uniform over all slices, and few batches need a read of their own.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np

from trajstore._arrays import Array, Bools, Ints, find, integer, ranges
from trajstore._columns.cells import raw_bytes
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Schema
from trajstore._format.fetching import MissingSegmentError
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._read.source import Options, Source, allocate, retry
from trajstore._system import THREADS, Lock
from trajstore._train.batch import BatchLayout, Leaves, check_fits
from trajstore._train.datasets import SliceDataset, apply_transform
from trajstore._train.shuffling import generator_for
from trajstore._train.slices import Draw, StoreColumns, Window
from trajstore._write.flusher import WriterSnapshot
from trajstore._write.reset_rows import Autoreset
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingEpisodeError, SchemaError
from trajstore.store import Store

_Arrays = dict[str, Array]

_NONE = np.empty(0, np.int64)
_MIN_LANE_BYTES = 1 << 20  # For all lanes together, so that they are seldom reallocated.
_MAX_OVERLAP = 256  # The most committed steps that a lane keeps.
_COMMITS_AT_CAPACITY = 16  # Only a commit evicts, so this bounds how far the capacity is exceeded.
_GATHER_COST = 8  # The fixed cost of a gather, in units of half the cost of replacing one slice.


@dataclass(frozen=True, eq=False)
class Tail:
    """The steps that a replay buffer has not yet committed, and the slices that end among them.

    Each environment has a *lane*: an array in which its steps follow one another, with one more
    place after each episode for the final values. A *position* counts places since the lane began.
    Lanes keep some committed steps too, so a slice that spans a commit is read from here alone,
    unless it reaches back very far. Then its older steps are read from the store.

    A tail never changes. Each method that adds to it returns a new one, which shares the lanes and
    writes only beyond the old one's steps.
    """

    window: Window
    reach: int
    """How many steps before its last step a slice may read."""
    capacity: float
    """The store's capacity, or infinity."""
    lanes: _Arrays = field(default_factory=dict)
    """Each column's lanes, `[envs, width, ...]`."""
    base: Ints = field(default_factory=lambda: _NONE)
    """For each lane, the position of the oldest place that it still holds."""
    cursor: Ints = field(default_factory=lambda: _NONE)
    """For each lane, the position of its next step."""
    origin: Ints = field(default_factory=lambda: _NONE)
    """For each lane, the position of step 0 of its running episode."""
    committed: Ints = field(default_factory=lambda: _NONE)
    """For each lane, the position of its first step that is not committed."""
    slices: Table = field(
        default_factory=lambda: Table(lane=_NONE, origin=_NONE, start=_NONE, episode=_NONE)
    )
    """The uncommitted slices, oldest first. `episode` is the writer's number, not an id."""
    ended: Table = field(default_factory=lambda: Table(episode=_NONE, stop=_NONE))
    """The episodes whose end is not yet committed, and the step at which each stops."""
    committed_slices: int = 0
    """How many rows commits have removed from the front of `slices`."""
    committed_ends: int = 0
    """How many rows commits have removed from the front of `ended`."""

    @property
    def count(self) -> int:
        """The number of slices that were ever added, committed or not."""
        return self.committed_slices + len(self.slices)

    @property
    def overlap(self) -> int:
        """How many committed steps a lane keeps."""
        return self.reach if self.reach <= _MAX_OVERLAP else min(self.window.length, _MAX_OVERLAP)

    def with_steps(
        self, steps: _Arrays, following: _Arrays, done: Bools, episode: Ints, cut: Ints | None
    ) -> Self:
        """The tail with a block of steps, `[envs, T, ...]`, as `Follower.with_steps` describes."""
        tail, is_step = self._with_room(steps, 2 * done.shape[1] + 1), episode >= 0
        widths = is_step.astype(np.int64) + done
        if cut is not None:
            widths += cut >= 0  # The final values of the cut episode come before the step.
        ends = tail.cursor[:, None] + widths.cumsum(axis=1)
        places = ends - is_step - done
        origins = np.concatenate([tail.origin[:, None], ends * done], axis=1)
        if cut is not None:
            origins[:, :-1][cut >= 0] = places[cut >= 0]
        origins = np.maximum.accumulate(origins, axis=1)

        # A step's `following` values go in the next place, unless the next step fills that.
        is_last = done | (is_step & (ends == ends[:, -1:])) if cut is None else is_step
        for mask, columns, later in ((is_last, following, 1), (is_step, steps, 0)):
            lane = mask.nonzero()[0]
            at = places[mask] - tail.base[lane] + later
            for name, rows in columns.items():
                tail.lanes[name][lane, at] = rows[mask]

        origin = origins[:, :-1][is_step]
        added = Table(lane=lane, origin=origin, episode=episode[is_step])
        stops, is_done = places[is_step] - origin + 1, done[is_step]
        ended = tail.ended.extended(Table(episode=added.episode[is_done], stop=stops[is_done]))
        if cut is not None:
            older = np.concatenate([tail.origin[:, None], origins[:, :-2]], axis=1)
            ended = ended.extended(Table(episode=cut, stop=places - 1 - older).rows(cut >= 0))
        return replace(
            tail,
            cursor=ends[:, -1],
            origin=origins[:, -1],
            slices=tail.slices.extended(tail._new_slices(added, stops, is_done)),
            ended=ended,
        )

    def _new_slices(self, steps: Table, stops: Ints, is_done: Bools) -> Table:
        """The slices that end at each of `steps`, and those that stick out of an episode."""
        window, starts = self.window, stops - self.window.length
        if window.after and is_done.any():
            first = np.maximum(starts[is_done] + 1, -window.before)
            counts = np.maximum(starts[is_done] + window.after + 1 - first, 0)
            rows = np.flatnonzero(is_done).repeat(counts)
            steps, stops = steps.extended(steps.rows(rows)), np.append(stops, stops[rows])
            starts = np.append(starts, ranges(first, counts))
        from_first_start = starts + window.before
        is_slice = (from_first_start >= 0) & (from_first_start % window.stride == 0)
        if window.length > self.overlap:  # The store may have evicted such a slice's first steps.
            longest = max(self.overlap, self.capacity / len(self.cursor))
            is_slice &= stops - np.maximum(starts, 0) <= longest
        return steps.replace(start=starts).where(is_slice)

    def with_reset(self, envs: Ints, episode: Ints) -> Self:
        """The tail after the environments `envs` have left their episodes, numbered `episode`."""
        if not self.lanes:
            return self
        stops = (self.cursor - self.origin)[envs]
        cursor, origin = self.cursor.copy(), self.origin.copy()
        origin[envs] = cursor[envs] = cursor[envs] + (stops > 0)
        ended = self.ended.extended(Table(episode=episode, stop=stops))
        return replace(self, cursor=cursor, origin=origin, ended=ended)

    def without(self, committed: Self) -> Self:
        """The tail without the slices and ends of the older tail `committed`."""
        ends = committed.committed_ends + len(committed.ended)
        return replace(
            self,
            slices=self.slices.window(committed.count - self.committed_slices),
            ended=self.ended.window(ends - self.committed_ends),
            committed=committed.cursor if committed.lanes else self.committed,
            committed_slices=committed.count,
            committed_ends=ends,
        )

    def _with_room(self, steps: _Arrays, places: int) -> Self:
        """The tail with room for `places` more in each lane. New lanes drop what no slice needs."""
        tail, envs = self, len(next(iter(steps.values())))
        if not self.lanes:
            zeros = np.zeros(envs, np.int64)
            tail = replace(self, base=zeros, cursor=zeros, origin=zeros, committed=zeros)
        elif (self.cursor - self.base).max() + places <= next(iter(self.lanes.values())).shape[1]:
            return self
        slices, needed = tail.slices, np.maximum(tail.cursor - self.reach, tail.origin)
        first_read = np.maximum(slices.start + self.window.length - 1 - self.reach, 0)
        np.minimum.at(needed, slices.lane, slices.origin + first_read)
        base = np.maximum.reduce([needed, tail.committed - self.overlap, tail.base])
        kept = int((tail.cursor - base).max()) + 1
        step_bytes = sum(raw_bytes(rows[:, 0]) for rows in steps.values())
        width = max((kept + places) * 3 // 2, _MIN_LANE_BYTES // max(step_bytes, 1))
        lanes = {n: np.empty((envs, width, *x.shape[2:]), x.dtype) for n, x in steps.items()}
        for name, old in self.lanes.items():
            for shift in np.unique(base - tail.base).tolist():
                moved, which = old[:, shift : shift + kept], base - tail.base == shift
                lanes[name][which, : moved.shape[1]] = moved if which.all() else moved[which]
        return replace(tail, lanes=lanes, base=base)

    def locate(self, slices: Table) -> tuple[Ints, Ints]:
        """For some of the slices: the index in `rows` of the episode's step 0, and its stop."""
        width = next(iter(self.lanes.values())).shape[1]
        stops = (self.cursor - self.origin)[slices.lane]
        if len(self.ended):
            at, has_ended = find(self._ended_in_order.episode, slices.episode)
            stops[has_ended] = self._ended_in_order.stop[at[has_ended]]
        return slices.lane * width + slices.origin - self.base[slices.lane], stops

    @cached_property
    def _ended_in_order(self) -> Table:
        return self.ended.rows(self.ended.episode.argsort())

    def rows(self, name: str, places: Ints) -> Array:
        """The values of a column at indices that count the places of all lanes end to end."""
        lanes = self.lanes[name]
        return lanes.reshape(lanes.shape[0] * lanes.shape[1], *lanes.shape[2:]).take(places, axis=0)


@dataclass(slots=True)
class _BatchPool:
    """Batches that were gathered ahead."""

    state: State
    layout: BatchLayout
    leaves: Leaves
    batch_size: int
    size: int
    """The number of slices in all its batches together."""
    population: int
    """The number of slices that the pool was drawn from."""
    tail_count: int
    """`Tail.count` when the pool was drawn."""
    used: int = 0
    """How many of its slices have been handed out."""


class ReplayBuffer:
    """Takes steps as a `Writer` does, and gives batches as a `SliceDataset` does.

    A step can be drawn as soon as it is added, uniformly with all that the store has. Commits go on
    in the background. `_episode` is -1 for an episode that no commit has given an id yet.

    Args:
        store: Open to append. Its capacity is the buffer's.
        length, next, offsets, pad, stride, transform: As for `SliceDataset`.
        num_envs, flush_seconds, autoreset: As for `Store.writer`.
        seed: Seeds the draws. They also depend on when commits happen.
        device, pin_memory: As for `SliceLoader`. In `trajstore.torch` only.
    """

    _dataset_type = SliceDataset

    def __init__(
        self,
        store: Store,
        length: int = 1,
        *,
        next: str | Iterable[str] = (),
        offsets: Mapping[str, Iterable[int]] | None = None,
        pad: tuple[int, int] = (0, 0),
        stride: int = 1,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        num_envs: int | Sequence[int] | None = None,
        flush_seconds: float | None = 5,
        autoreset: Autoreset = None,
        seed: int = 0,
        device: Any = None,
        pin_memory: bool | None = None,
    ) -> None:
        self._transfer = self._dataset_type._framework.transfer(device, pin_memory)
        if not isinstance(store, Store):
            raise ArgumentTypeError(
                f"expected a store from trajstore.open(path, 'a'), not {store!r}"
            )
        # Begin with an empty view: a dataset refuses a store whose episodes are all too short.
        options: dict[str, Any] = {"next": next, "offsets": offsets, "pad": pad, "stride": stride}
        no_episodes = store.refresh().filter(ids=[])
        self._dataset = dataset = self._dataset_type(
            no_episodes, length, transform=transform, **options
        )
        dataset._set_selection(store._selection, None)
        earliest = min([0, *(min(steps) for steps in dataset._offsets.values())])
        capacity = store.capacity or math.inf
        tail = Tail(dataset._window, dataset._window.length - earliest, capacity)
        most_rows = max(1, capacity / _COMMITS_AT_CAPACITY)
        self._writer = store._writer(num_envs, flush_seconds, autoreset, tail, most_rows)
        self._max_slices_per_add = self._writer._envs * (1 + dataset._window.after)
        """The most slices that one call of `add` can create."""
        # A buffer that is opened again does not repeat the draws of its first run.
        self._generator = generator_for(integer("seed", seed) % 2**128, store.num_steps)
        self._pool: _BatchPool | None = None
        self._sample_lock = Lock()

    def add(
        self,
        step: Mapping[str, Any],
        *,
        done: Any = None,
        next: Mapping[str, Any] | None = None,
        valid: Any = None,
    ) -> None:
        """Add one step of each environment.

        Args:
            step, done, next, valid: As for `Writer.add`.
        """
        self._writer.add(step, done=done, next=next, valid=valid)

    def extend(
        self,
        block: Mapping[str, Any],
        *,
        done: Any = None,
        next: Mapping[str, Any] | None = None,
        valid: Any = None,
        time_axis: int | None = None,
    ) -> None:
        """Add several steps of each environment.

        Args:
            block, done, next, valid, time_axis: As for `Writer.extend`.
        """
        self._writer.extend(block, done=done, next=next, valid=valid, time_axis=time_axis)

    def reset(self, where: Any = None, attrs: Any = None) -> None:
        """Begin new episodes.

        Args:
            where, attrs: As for `Writer.reset`.
        """
        self._writer.reset(where, attrs)

    def flush(self) -> None:
        """Return once every step so far is durable."""
        self._writer.flush()

    def close(self) -> None:
        """Flush, and take no more steps. The buffer can still be sampled."""
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """The number of slices."""
        # Loops ask at every step. If each row is one slice, the rows that have not reached the
        # tail yet can simply be counted.
        window, skips_rows = self._dataset._window, self._writer._autoreset == "next_step"
        is_one_each = window.length == window.stride == 1 and not skips_rows
        with self._sample_lock:
            progress = self._writer._flusher.progress(whole=not is_one_each)
            latest = progress.waiting * self._max_slices_per_add
            return self._count_committed(progress.state) + len(progress.follower.slices) + latest

    def __repr__(self) -> str:
        return f"<ReplayBuffer: {len(self):,} slices of length {self._dataset._window.length}>"

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(
            "a ReplayBuffer cannot be pickled: flush() it, and make another on the same store"
        )

    def __bool__(self) -> bool:
        return True  # Otherwise `if buffer:` would be false for an empty buffer.

    def sample(self, batch_size: int) -> Any:
        """A batch of slices, each drawn uniformly from all the buffer's slices.

        Args:
            batch_size: The number of slices. They may repeat.
        """
        is_valid = type(batch_size) is int and batch_size > 0  # Much faster than `integer`.
        size = batch_size if is_valid else integer("batch_size", batch_size, least=1)
        with self._sample_lock:
            pool = self._pool
            if pool is None or not self._prepare_next_batch(pool, size):
                pool = self._pool = self._new_pool(size)
            rows = slice(pool.used, pool.used + size)
            pool.used += size
        batch = apply_transform(self._dataset._transform, pool.layout.to_batch(pool.leaves, rows))
        return self._transfer.receive(self._transfer.send(batch))

    def _prepare_next_batch(self, pool: _BatchPool, size: int) -> bool:
        """Mix newer slices into the pool's next batch. Returns False if a new pool is needed."""
        flusher, generator = self._writer._flusher, self._generator
        progress = flusher.progress(whole=False)
        if pool.batch_size != size or pool.used == pool.size or progress.state is not pool.state:
            return False
        # Counting the slices of the steps that have not reached the tail costs more than a batch.
        # So draw with an upper bound on their number, and count them only if a draw falls among
        # them. A draw that falls beyond their true number is made again.
        newer = progress.follower.count - pool.tail_count
        bound = newer + progress.waiting * self._max_slices_per_add
        if not (hits := generator.binomial(size, bound / (pool.population + bound))):
            return True
        numbers = generator.integers(bound, size=hits)
        if numbers.max() >= newer:
            progress = flusher.progress(whole=True)
            if progress.state is not pool.state:
                return False
            newer = min(progress.follower.count - pool.tail_count, bound)
            if (is_beyond := numbers >= newer).any():
                numbers[is_beyond] = generator.integers(-pool.population, newer, is_beyond.sum())
                numbers = numbers[numbers >= 0]
        if len(numbers):
            rows = pool.used + generator.permutation(size)[: len(numbers)]
            try:
                others = self._read_tail(progress, pool.layout, pool.tail_count + numbers)
            except (MissingSegmentError, MissingEpisodeError):  # Another handle has deleted steps.
                return False
            _replace_rows(pool.leaves, rows, others)
        return True

    def _new_pool(self, batch_size: int) -> _BatchPool:
        """Gather a pool. Try again if another handle has meanwhile deleted steps and files."""
        flusher = self._writer._flusher

        def newer(failed: WriterSnapshot) -> WriterSnapshot | None:
            progress = flusher.progress(whole=True)
            return None if progress.state is failed.state else progress

        first = flusher.progress(whole=True)
        return retry(lambda progress: self._gather_pool(progress, batch_size), first, newer)

    def _gather_pool(self, progress: WriterSnapshot, batch_size: int) -> _BatchPool:
        dataset = self._dataset
        committed = self._count_committed(progress.state)
        population = committed + len(progress.follower.slices)
        if not population:
            raise ArgumentError(
                f"there is no slice of length {dataset._window.length} yet: add more steps, until "
                "len(buffer) is above 0"
            )
        columns = StoreColumns.of(progress.state)
        layout = dataset._layout_for(columns._replace(schema=columns.schema or self._schema))
        check_fits(batch_size, layout.peak_bytes)

        size = self._next_pool_size(layout, batch_size, population)
        empty = self._transfer.empty if dataset._needs_no_finish else np.empty
        numbers = self._generator.integers(population, size=size)
        rows = np.flatnonzero(numbers >= committed)
        in_tail = numbers[rows] - committed + progress.follower.committed_slices
        if len(rows) == size:
            leaves = self._read_tail(progress, layout, in_tail, empty)
        else:
            # Fill the tail's rows with one committed slice for now, which is read only once.
            numbers[rows] = numbers[numbers.argmin()]
            snapshot = dataset._snapshot
            draw = snapshot.request(snapshot.population.pick(numbers)).draws[0]
            leaves = layout.read(dataset._source, draw, empty, THREADS)
            if len(rows):
                _replace_rows(leaves, rows, self._read_tail(progress, layout, in_tail))
        tail_count = progress.follower.count
        return _BatchPool(progress.state, layout, leaves, batch_size, size, population, tail_count)

    def _next_pool_size(self, layout: BatchLayout, batch_size: int, population: int) -> int:
        """A commit discards the pool, so pools grow only while each is used up."""
        last = self._pool
        is_used_up = last and last.batch_size == batch_size and last.used == last.size
        if not last or not is_used_up or self._transfer.pins_memory:
            return batch_size
        # The longer a pool lasts, the more of its slices are replaced, which is costly.
        worthwhile = 1 + math.isqrt(_GATHER_COST * population // batch_size)
        batches = min(worthwhile, self._dataset._batches_per_gather_of(layout, batch_size))
        return min(2 * last.size, batches * batch_size)

    @property
    def _schema(self) -> Schema:
        return self._writer._validator.schema

    def _count_committed(self, state: State) -> int:
        """Bring the dataset up to `state`, and count its slices."""
        snapshot = self._dataset._snapshot
        [selection], [slices] = snapshot.selections, snapshot.population.members
        if selection.state is not state:
            self._dataset._set_selection(selection.at(state), slices)
        return len(self._dataset)

    def _read_tail(
        self, progress: WriterSnapshot, layout: BatchLayout, numbers: Ints, empty: Any = np.empty
    ) -> Leaves:
        """Read the uncommitted slices `numbers`, which count as `Tail.count` does."""
        if layout.store_columns.schema != self._schema:
            raise SchemaError(
                "the store's columns were changed while the buffer had steps to commit: close a "
                "buffer before such an edit, and make a new one after it"
            )
        tail: Tail = progress.follower
        slices = tail.slices.rows(numbers - tail.committed_slices)
        origins, stops = tail.locate(slices)
        ids = np.array([progress.ids.get(x, -1) for x in slices.episode.tolist()], np.int64)
        firsts, held = np.zeros_like(stops), None
        if tail.reach > tail.overlap:
            held = np.maximum(tail.base[slices.lane] - slices.origin, 0)
            firsts = _first_steps(progress.state, ids, held)
        draw = Draw(ids, slices.start, firsts, stops, state=progress.state)
        source = _TailSource(tail, self._schema, self._dataset._source, origins, held)
        return layout.read(source, draw, empty, THREADS)


def _first_steps(state: State, ids: Ints, held: Ints) -> Ints:
    """The oldest step of each episode that can be read, given that the lanes begin at `held`."""
    firsts = held.copy()
    if held.any():
        episodes = state.index.episodes_of(np.unique(ids[held > 0]))
        at, is_stored = find(episodes.id, ids)
        is_stored[is_stored] = episodes.stop[at[is_stored]] >= held[is_stored]
        firsts[is_stored] = np.minimum(episodes.start[at[is_stored]], held[is_stored])
    return firsts


@dataclass(frozen=True)
class _TailSource:
    """Lets a layout gather one draw from a tail, and from the store what the tail has dropped."""

    tail: Tail
    schema: Schema
    store: Source
    origins: Ints
    """For each slice, the index in `Tail.rows` of its episode's step 0."""
    held: Ints | None
    """For each slice, its episode's oldest step in the lanes. None if no slice reads an older."""

    @property
    def options(self) -> Options:
        return self.store.options

    def gather(
        self, state: State, ids: Ints, steps: Sequence[Ints], outs: list[_Arrays], **options: Any
    ) -> None:
        for wanted, out in zip(steps, outs, strict=True):
            in_lanes = wanted if self.held is None else np.maximum(wanted, self.held[:, None])
            places = self.origins[:, None] + in_lanes
            for name, slices in out.items():
                rows, kind = self.tail.rows(name, places), kind_of(self.schema[name])
                slices[...] = kind.load_stored(rows) if kind.has_files else rows
            if self.held is not None and (is_older := wanted < in_lanes).any():
                older_ids, older_steps = ids[is_older.nonzero()[0]], wanted[is_older][:, None]
                older = allocate({name: self.schema[name] for name in out}, older_steps.shape)
                self.store.gather(state, older_ids, [older_steps], [older], **options)
                for name, slices in out.items():
                    slices[is_older] = older[name][:, 0]


def _replace_rows(leaves: Leaves, rows: Ints, others: Leaves) -> None:
    for name, leaf in leaves.items():
        if isinstance(leaf, list):
            for row, other in zip(rows.tolist(), others[name], strict=True):
                leaf[row] = other
        else:
            leaf[rows] = others[name]
