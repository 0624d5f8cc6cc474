"""Decoded blocks: the steps that some slices need, read once and then copied into many batches.

A group is only a cache. Where it cannot be read or reached, a batch is gathered from the files as
in any other order, which raises the error for damage or replaces deleted slices.

A group that is sent to a loader's workers lies in a `MemoryFile`, and they decode it together. The
file has the pickled plan, a byte for each task that says whether it is done, and then the columns.
"""

import os
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self
from uuid import uuid4

import numpy as np

from trajstore._arrays import Array, Ints, run_starts
from trajstore._columns.schema import Schema
from trajstore._format.state import State
from trajstore._read.arena import take_rows
from trajstore._read.memory_file import FileAddress, MemoryFile, whole_pages
from trajstore._read.source import Options, Source, allocate
from trajstore._system import Lock, on_threads, start_thread, wait_for_threads
from trajstore.errors import Error

Read = Callable[[Ints, list[Ints], list[dict[str, Array]]], None]
"""A gather from the store, of (episode ids, steps, outs)."""

_TASK_BYTES = 8 << 20
_ROW_ADDRESS_BYTES = 64  # What a gather needs for each row, beside the values.
_PLAN_INTERVALS = 1 << 18  # The intervals of steps that are joined into spans at a time.
_TASKS_PER_THREAD = 4  # For a server: while one task decodes, the others wait for replies.


class Reach(NamedTuple):
    """Columns that a batch reads at the same steps."""

    columns: Schema
    intervals: Ints
    """`[n, 2]`: the first and last step of each run of steps, counted from a slice's start."""
    has_final: bool

    @property
    def row_bytes(self) -> int:
        return sum(column._row_bytes for column in self.columns.values())

    def rows_for(self, slices: float, stride: int) -> float:
        """The most steps that so many slices need, if they follow one another in an episode."""
        lengths = self.intervals[:, 1] - self.intervals[:, 0] + 1
        apart = (lengths + (slices - 1) * np.minimum(lengths, stride)).sum()
        together = self.intervals[-1, 1] - self.intervals[0, 0] + 1 + (slices - 1) * stride
        return float(min(apart, together))


class SliceRuns(NamedTuple):
    """Runs of slices whose starts follow one another in one episode. Each array is `[N]`."""

    episodes: Ints
    starts: Ints
    """The start of each run's first slice."""
    counts: Ints
    firsts: Ints
    """The first step of each run's episode, which ends before the step in `stops`."""
    stops: Ints


@dataclass(frozen=True)
class StepSpans:
    """Spans of steps, laid end to end as the rows of some columns.

    A step's *coordinate* is its number plus its episode's shift. So one search finds any step.
    """

    reach: Reach
    episodes: Ints
    """The distinct ids, rising."""
    shifts: Ints
    coordinates: Ints
    """For each span, that of its first step."""
    span_episodes: Ints
    """For each span, its episode's position in `episodes`."""
    bounds: Ints
    """The first row of each span, and then the number of rows."""

    @classmethod
    def of(cls, reach: Reach, runs: SliceRuns) -> Self:
        """The fewest spans that hold all that `runs` need."""
        episodes, first_run, position = np.unique(runs.episodes, True, True)
        # A final value and a gap follow each episode, so that no span runs into the next.
        widths = (runs.stops - runs.firsts + 2)[first_run]
        shifts = widths.cumsum() - widths - runs.firsts[first_run]

        last_starts, lasts = runs.starts + runs.counts - 1, runs.stops - (not reach.has_final)
        coordinates = np.stack([runs.starts, last_starts, runs.firsts, lasts]) + shifts[position]
        parts, size = [], max(1, _PLAN_INTERVALS // len(reach.intervals))
        for begin in range(0, len(position), size):
            start, last_start, first, last = coordinates[:, begin : begin + size, None]
            lows = (start + reach.intervals[:, 0]).clip(first, last)
            highs = (last_start + reach.intervals[:, 1]).clip(first, last)
            parts.append(_union(lows.ravel(), highs.ravel()))
        lows, highs = _union(*map(np.concatenate, zip(*parts, strict=True)))
        span_episodes = widths.cumsum().searchsorted(lows, "right")
        bounds = np.append(0, (highs + 1 - lows).cumsum())
        return cls(reach, episodes, shifts, lows, span_episodes, bounds)

    @property
    def num_rows(self) -> int:
        return int(self.bounds[-1])

    def rows_of(self, ids: Ints, steps: Ints) -> Ints:
        """The rows of `steps`, `[B, T]`, of the episodes `ids`, `[B]`."""
        shifts = self.shifts[self.episodes.searchsorted(ids), None]
        is_one_span = len(self.reach.intervals) == 1
        sought = (steps[:, :1] if is_one_span else steps) + shifts
        span = self.coordinates.searchsorted(sought, "right") - 1
        rows: Ints = steps + (shifts + self.bounds[span] - self.coordinates[span])
        return rows

    def steps_at(self, rows: Ints) -> tuple[Ints, Ints]:
        """The episode's id and the step in each of `rows`."""
        span = self.bounds.searchsorted(rows, "right") - 1
        position = self.span_episodes[span]
        steps = rows - self.bounds[span] + self.coordinates[span] - self.shifts[position]
        return self.episodes[position], steps

    def cuts(self) -> list[int]:
        """Where to cut the rows into tasks. A cut within a span decodes a chunk twice."""
        size = max(1, _TASK_BYTES // (self.reach.row_bytes + _ROW_ADDRESS_BYTES))
        even = np.arange(0, self.num_rows, size)
        span_first = self.bounds[self.bounds.searchsorted(even, "right") - 1]
        cuts = np.where(even - span_first < 2 * size, span_first, even)
        return [*cuts[run_starts(cuts)].tolist(), self.num_rows]


def _union(lows: Ints, highs: Ints) -> tuple[Ints, Ints]:
    """The fewest intervals that cover those from `lows` to `highs`, both ends included."""
    order = lows.argsort()
    lows, covered = lows[order], np.maximum.accumulate(highs[order])
    begins = np.append(0, 1 + np.flatnonzero(lows[1:] > covered[:-1] + 1))
    return lows[begins], covered[np.append(begins[1:], len(lows)) - 1]


class _DecodeTask(NamedTuple):
    """Some rows of one `StepSpans`, which one gather decodes."""

    spans: StepSpans
    first: int
    stop: int


class BlockGroup:
    """The decoded steps of some blocks of one dataset. Thread-safe."""

    def __init__(
        self, plan: list[StepSpans], file: MemoryFile | None = None, flags_at: int = 0
    ) -> None:
        self._plan = plan
        self._tasks = [
            _DecodeTask(spans, *rows) for spans in plan for rows in pairwise(spans.cuts())
        ]
        self._task_locks = [Lock() for _ in self._tasks]
        self._file, self._flags_at = file, flags_at
        """In a worker: the file that all workers fill, and where its flags begin."""
        self._file_for_workers: MemoryFile | None = None
        self._plan_bytes = 0
        self._columns: dict[str, Array] = {}
        self._is_done = np.zeros(len(self._tasks), bool)
        self._lock = Lock()
        self._thread: threading.Thread | None = None
        self._is_loaded = self._has_failed = self._is_stopped = False

    def load(self, read: Read, threads: int) -> bool:
        """Decode what no thread or worker has yet. Returns whether the group can be used."""
        if not self._is_loaded and not self._has_failed:
            self._load(read, threads, in_background=False)
        return self._is_loaded

    def load_in_background(self, read: Read, threads: int) -> None:
        with self._lock:
            if self._thread is None and not self._is_stopped:
                work = partial(self._load, read, threads, in_background=True)
                self._thread = threading.Thread(target=work, name=f"trajstore-blocks-{uuid4().hex}")
                start_thread(self._thread)

    def stop(self) -> None:
        """End the loading in the background. A batch that needs the rest can still `load` it."""
        with self._lock:
            self._is_stopped = True
        if self._thread is not None:
            wait_for_threads(self._thread.name)

    def take(
        self, ids: Ints, steps: Ints, outs: dict[str, Array], places: Ints | None, threads: int
    ) -> None:
        """Copy `steps`, `[n, T]`, of episodes `[n]` into the slices `places` of `outs`, or all."""
        for spans in self._plan:
            names = [name for name in spans.reach.columns if name in outs]
            if copies := [(self._columns[name], outs[name]) for name in names]:
                take_rows(spans.rows_of(ids, steps), copies, threads, places)

    def _load(self, read: Read, threads: int, in_background: bool) -> None:
        def run(number: int, wait: bool) -> None:
            if not self._has_failed and not (in_background and self._is_stopped):
                self._run_task(number, read, wait)

        try:
            self._allocate()
            # First take the tasks that nobody else has, and only then wait for the others.
            for wait in (False, True):
                on_threads(
                    partial(run, wait=wait), np.flatnonzero(~self._is_done).tolist(), threads
                )
        except Error:
            self._has_failed = True
        except Exception:
            if not in_background:  # The batch that needs the group will meet the error again.
                raise
        self._is_loaded = bool(self._is_done.all())

    def _run_task(self, number: int, read: Read, wait: bool) -> None:
        thread_lock, file = self._task_locks[number], self._file
        if not thread_lock.acquire(wait):
            return
        try:
            with file.locked(number, wait) if file else nullcontext(True) as is_mine:
                if is_mine and not self._is_done[number]:
                    spans, first, stop = self._tasks[number]
                    ids, steps = spans.steps_at(np.arange(first, stop))
                    outs = {x: self._columns[x][first:stop, None] for x in spans.reach.columns}
                    read(ids, [steps[:, None]], [outs])
                    self._is_done[number] = True
        finally:
            thread_lock.release()

    def _allocate(self) -> None:
        with self._lock:
            if self._columns:
                return
            file, offsets = self._file, self._offsets_in_file(self._flags_at)

            def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
                return file.array(next(offsets), shape, dtype) if file else np.zeros(shape, dtype)

            self._is_done = empty(self._is_done.shape, np.dtype(bool))
            self._columns = {
                name: values
                for spans in self._plan
                for name, values in allocate(spans.reach.columns, (spans.num_rows,), empty).items()
            }

    def _offsets_in_file(self, flags_at: int) -> Iterator[int]:
        """Where the flags and each column begin, and where the file ends."""
        sizes = [len(self._tasks)]
        for spans in self._plan:
            sizes += [spans.num_rows * x._row_bytes for x in spans.reach.columns.values()]
        return accumulate(map(whole_pages, sizes), initial=flags_at)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the file's address is sent, since every batch's request names the group."""
        with self._lock:
            if self._file_for_workers is None:
                plan = pickle.dumps(self._plan)
                self._plan_bytes = len(plan)
                *_, size = self._offsets_in_file(whole_pages(len(plan)))
                self._file_for_workers = MemoryFile.create(size)
                if self._file_for_workers:
                    self._file_for_workers.write(0, plan)
        file = self._file_for_workers
        return _attach, (file and file.address, self._plan_bytes)


def _attach(address: FileAddress | None, plan_bytes: int) -> BlockGroup | None:
    """In a worker, the group in the file at `address`. None if that cannot be reached."""
    key = os.getpid(), address
    if (group := _attached.get(key)) is None and address and (file := MemoryFile.attach(address)):
        plan = pickle.loads(file.read(0, plan_bytes))
        group = _attached[key] = BlockGroup(plan, file, whole_pages(plan_bytes))
    return group


_attached: weakref.WeakValueDictionary[Any, BlockGroup] = weakref.WeakValueDictionary()


class BlockGatherer:
    """Stands in for a `Source` while one request's slices are gathered from their groups.

    Args:
        groups: Those in the window. The last is the next to enter, and is loaded in the background.
        group_of_slice: `[B]`: a position in `groups`.
        threads: For loading.
    """

    def __init__(
        self,
        source: Source,
        groups: Sequence[BlockGroup | None],
        group_of_slice: Ints,
        threads: int,
    ) -> None:
        self.source, self._groups = source, groups
        self._threads = threads * (_TASKS_PER_THREAD if source.storage.is_remote else 1)
        self._places = {
            number: np.flatnonzero(group_of_slice == number)
            for number in np.flatnonzero(np.bincount(group_of_slice)).tolist()
        }

    @property
    def options(self) -> Options:
        return self.source.options

    def gather(
        self,
        state: State | None,
        ids: Ints,
        steps: Sequence[Ints],
        outs: list[dict[str, Array]],
        *,
        threads: int,
        **options: Any,
    ) -> None:
        """As `Source.gather`."""
        read = partial(self.source.gather, state, **options, threads=1)
        loaded = {
            number: group
            for number in self._places
            if (group := self._groups[number]) and group.load(read, self._threads)
        }
        if entering := self._groups[-1]:
            entering.load_in_background(read, self._threads)
        if len(loaded) < len(self._places):
            self.source.gather(state, ids, steps, outs, **options, threads=threads)
            return
        for number, group in loaded.items():
            places = self._places[number] if len(loaded) > 1 else None
            rows = slice(None) if places is None else places
            for wanted, out in zip(steps, outs, strict=True):
                group.take(ids[rows], wanted[rows], out, places, threads)
        if unheld := [name for name, out in outs[0].items() if out.dtype == object]:
            cells = [{name: out[name] for name in unheld} for out in outs]
            self.source.gather(state, ids, steps, cells, **options, threads=threads)
