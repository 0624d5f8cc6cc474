"""A writer and a sampler in one, for a learner that takes its own steps.

Batches are gathered several at a time, from the slices that there are at that moment. When one is
handed out, each of its slices gives way to one that has come since, with the chance that those
have among all. So every batch is uniform over all slices, and few need any work of their own.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from trajstore._arrays import Array, Ints, integer
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Schema
from trajstore._format.state import State
from trajstore._read.source import Options
from trajstore._system import THREADS, Lock
from trajstore._train.batch import Columns, Draw, Layout
from trajstore._train.dataset import SliceDataset, transformed
from trajstore._train.limits import check_fits
from trajstore._train.loader import Transfer
from trajstore._train.orders import generator_for
from trajstore._train.tail import Tail
from trajstore._write.flusher import WriterSnapshot
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingEpisodeError, SchemaError
from trajstore.store import Store

Leaves = dict[str, Any]

_COMMITS_AT_CAPACITY = 16  # Only a commit evicts, so this bounds how far the capacity is exceeded.
_GATHER_COST = 8  # That of beginning a gather, over half that of fetching one newer slice.


@dataclass(slots=True)
class _Pool:
    """Batches that were gathered ahead."""

    state: State
    layout: Layout
    leaves: Leaves
    batch_size: int
    size: int
    """Of all its batches together."""
    population: int
    tail_count: int
    """How many slices it was drawn from, and `Tail.count` at the time."""
    used: int = 0


class ReplayBuffer:
    """Takes steps as a `Writer` does, and gives batches as a `SliceDataset` does.

    A step can be drawn as soon as it is added, uniformly with all that the store has. Commits go on
    in the background. `_episode` is -1 for an episode that no commit has given an id yet.

    Args:
        store: Open to append. Its capacity is the buffer's.
        length, next, offsets, pad, stride, transform: As for `SliceDataset`.
        num_envs, flush_seconds: As for `Store.writer`.
        seed: For the draws. They also depend on when commits happen.
    """

    _dataset_type = SliceDataset
    _transfer = Transfer()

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
        seed: int = 0,
    ) -> None:
        if not isinstance(store, Store):
            raise ArgumentTypeError(
                f"expected a store from trajstore.open(path, 'a'), not {store!r}"
            )
        # It begins with no episode, since those that are there may all be too short for a slice.
        options: dict[str, Any] = {"next": next, "offsets": offsets, "pad": pad, "stride": stride}
        nothing = store.refresh().filter(ids=[])
        self._dataset = dataset = self._dataset_type(
            nothing, length, transform=transform, **options
        )
        dataset._move_to(store._selection, None)
        earliest = min([0, *(min(steps) for steps in dataset._offsets.values())])
        tail = Tail(dataset._window, reach=dataset._window.length - earliest)
        most_rows = max(1, (store.capacity or math.inf) / _COMMITS_AT_CAPACITY)
        self._writer = store._writer(num_envs, flush_seconds, tail, most_rows)
        self._most_slices = self._writer._envs * (1 + dataset._window.after)
        """That one step of each environment can bring."""
        # A buffer that is opened again does not repeat the draws of its first run.
        self._generator = generator_for(integer("seed", seed) % 2**128, store.num_steps)
        self._pool: _Pool | None = None
        self._sampling = Lock()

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
        """Flush, and take no more steps. It can still be sampled."""
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """The number of slices."""
        # Loops ask at every step. Where each step is a slice, the latest need only be counted.
        window = self._dataset._window
        with self._sampling:
            progress = self._writer._flusher.progress(whole=max(window.length, window.stride) > 1)
            latest = progress.waiting * self._most_slices
            return self._committed(progress.state) + len(progress.follower.slices) + latest

    def __repr__(self) -> str:
        return f"<ReplayBuffer: {len(self):,} slices of length {self._dataset._window.length}>"

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(
            "a ReplayBuffer cannot be pickled: flush() it, and make another on the same store"
        )

    def __bool__(self) -> bool:
        return True  # Or `if buffer:` would take an empty one for none.

    def sample(self, batch_size: int) -> Any:
        """A batch of slices, each drawn uniformly from all.

        Args:
            batch_size: The number of slices. They may repeat.
        """
        size = batch_size if type(batch_size) is int and batch_size > 0 else None
        size = size or integer("batch_size", batch_size, least=1)
        with self._sampling:
            pool = self._pool
            if pool is None or not self._is_of_use(pool, size):
                pool = self._pool = self._new_pool(size)
            rows, pool.used = slice(pool.used, pool.used + size), pool.used + size
        batch = transformed(self._dataset._transform, pool.layout.batch(pool.leaves, rows))
        return self._transfer.receive(self._transfer.send(batch))

    def _is_of_use(self, pool: _Pool, size: int) -> bool:
        """Whether it has a next batch of that size. If so, newer slices get their share of that."""
        flusher, generator = self._writer._flusher, self._generator
        progress = flusher.progress(whole=False)
        if pool.batch_size != size or pool.used == pool.size or progress.state is not pool.state:
            return False
        # Counting the very latest slices costs more than a batch. So draw with a bound on their
        # number, and count only if a draw falls among them. One that falls beyond is made again.
        newer = progress.follower.count - pool.tail_count
        bound = newer + progress.waiting * self._most_slices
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
            others = self._from_tail(progress, pool.layout, pool.tail_count + numbers)
            _put(pool.leaves, rows, others)
        return True

    def _new_pool(self, batch_size: int) -> _Pool:
        while True:
            progress = self._writer._flusher.progress(whole=True)
            try:
                return self._gathered(progress, batch_size)
            except MissingEpisodeError:  # Another handle has deleted steps, and their files too.
                if self._writer._flusher.progress(whole=False).state is progress.state:
                    raise

    def _gathered(self, progress: WriterSnapshot, batch_size: int) -> _Pool:
        dataset = self._dataset
        committed, waiting = self._committed(progress.state), len(progress.follower.slices)
        if not committed + waiting:
            raise ArgumentError(
                f"there is no slice of length {dataset._window.length} yet: add more steps, until "
                "len(buffer) is above 0"
            )
        columns = Columns.of(progress.state)
        layout = dataset._layout_for(columns._replace(schema=columns.schema or self._schema))
        check_fits(batch_size, layout.peak_bytes)

        # Gathering ahead is lost at each commit, so it grows only while it is used up.
        last = self._pool
        is_used_up = last and last.batch_size == batch_size and last.used == last.size
        most = 1 if self._transfer.pins else dataset._at_once(layout, batch_size)
        # The longer a pool lasts, the more of its slices give way, and each of those is costly.
        most = min(most, 1 + math.isqrt(_GATHER_COST * (committed + waiting) // batch_size))
        size = min(2 * last.size, most * batch_size) if last and is_used_up else batch_size

        empty = self._transfer.empty if dataset._is_final else np.empty
        numbers = self._generator.integers(committed + waiting, size=size)
        rows = np.flatnonzero(numbers >= committed)
        in_tail = numbers[rows] - committed + progress.follower.committed_slices
        if len(rows) == size:
            leaves = self._from_tail(progress, layout, in_tail, empty)
        else:
            numbers[rows] = numbers[numbers.argmin()]  # One slice stands in, and is read once.
            snapshot = dataset._snapshot
            draw = snapshot.request(snapshot.population.numbered(numbers)).draws[0]
            leaves = layout.read(dataset._source, draw, empty, THREADS)
            if len(rows):
                _put(leaves, rows, self._from_tail(progress, layout, in_tail))
        population, tail_count = committed + waiting, progress.follower.count
        return _Pool(progress.state, layout, leaves, batch_size, size, population, tail_count)

    @property
    def _schema(self) -> Schema:
        return self._writer._validator.schema

    def _committed(self, state: State) -> int:
        """Move the dataset to `state`, and count its slices."""
        snapshot = self._dataset._snapshot
        [selection], [slices] = snapshot.selections, snapshot.population.members
        if selection.state is not state:
            self._dataset._move_to(selection.at(state), slices)
        return len(self._dataset)

    def _from_tail(
        self, progress: WriterSnapshot, layout: Layout, numbers: Ints, empty: Any = np.empty
    ) -> Leaves:
        """Some slices that are not committed, numbered as `Tail.count` counts."""
        if layout.made_for.schema != self._schema:
            raise SchemaError(
                "the store's columns were changed while the buffer had steps to commit: close a "
                "buffer before such an edit, and make a new one after it"
            )
        tail: Tail = progress.follower
        slices = tail.slices.rows(numbers - tail.committed_slices)
        origins, stops = tail.locate(slices)
        draw = Draw(
            origins, slices.start, np.zeros_like(stops), stops, "", 0, None, None, None, None
        )
        source = _TailSource(tail, self._schema, self._dataset._source.options)
        leaves = layout.read(source, draw, empty, THREADS)
        ids = [progress.ids.get(number, -1) for number in slices.episode.tolist()]
        return leaves | {"_episode": np.array(ids, np.int64)}


@dataclass(frozen=True)
class _TailSource:
    """Stands in for a `Source`. An episode's id is the place of its step 0."""

    tail: Tail
    schema: Schema
    options: Options

    def gather(
        self, _: Any, ids: Ints, steps: Sequence[Ints], outs: list[dict[str, Array]], **__: Any
    ) -> None:
        for wanted, out in zip(steps, outs, strict=True):
            places = ids[:, None] + wanted
            for name, slices in out.items():
                rows, kind = self.tail.rows(name, places), kind_of(self.schema[name])
                slices[...] = kind.load_unread(rows) if kind.has_files else rows


def _put(leaves: Leaves, rows: Ints, others: Leaves) -> None:
    for name, leaf in leaves.items():
        if isinstance(leaf, list):
            for row, other in zip(rows.tolist(), others[name], strict=True):
                leaf[row] = other
        else:
            leaf[rows] = others[name]
