"""Commits a writer's buffered steps from a background thread."""

import logging
import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa

from trajstore._arrays import Ints
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Schema
from trajstore._columns.signals import CLOCK_COLUMN
from trajstore._columns.validator import Validator
from trajstore._display import format_names
from trajstore._format.entry import Entry
from trajstore._format.header import writer_name
from trajstore._format.state import State
from trajstore._read.source import Source
from trajstore._system import AutoResetEvent, Lock, start_thread
from trajstore._write import termination
from trajstore._write.arrivals import Alignment
from trajstore._write.continuity import Columns
from trajstore._write.packing import SegmentRows
from trajstore._write.step_buffer import LATE_SECONDS, ReplayBlock, StepBuffer, StepRecords
from trajstore._write.transaction import Transaction
from trajstore.errors import ArgumentError

KEEPS_ITS_STEPS = "The writer keeps the steps that it has; flush() tries again."

_MAX_FULLNESS = 1.5  # `add` blocks at this fullness. The room above 1 absorbs one slow commit.
_POLL_SECONDS = 0.1
_MANY_CUTS = 16

logger = logging.getLogger("trajstore")


class WriterChanges(NamedTuple):
    """The steps and commits of a writer since its replay buffer last asked for them."""

    blocks: Sequence[ReplayBlock]
    single_steps: Sequence[tuple[Columns, Columns]]
    """After the blocks: steps that continue every environment's episode, each with its `next`."""
    commits: Sequence[tuple[int, Mapping[int, int]]]
    """For each commit: the writer's clock at its end, and the id of each episode by its number."""
    state: State
    """The store with those commits, and without the one that is under way."""
    schema: Schema
    """The columns of the steps so far."""
    time: int
    """The clock after `blocks`. A reset advances it too, and gives no block."""


class CommitPlan(NamedTuple):
    """What a replay buffer asks of a commit."""

    order: Sequence[int] = ()
    """The numbers of the episodes, in the order in which they are to get ids."""
    evictable: Sequence[Sequence[int]] = ()
    """Each (an episode's number, its id, a step): the steps before that one are to be evicted."""


PlanCommit = Callable[["Flusher", int], CommitPlan]
"""A replay buffer's callback. It gets the writer's clock at the end of the commit's steps."""


class Flusher:
    """Double buffering: one buffer fills while a thread commits the one before it.

    The thread runs only while there is something to commit. It is no daemon: when the main thread
    ends it commits the rest, so a program that forgets to close its writer loses nothing.
    `termination` does the same for a program that a signal ends.

    With signals, a commit leaves the newest steps in the buffer, since samples for them may still
    come. Only a deadline of 0, which `flush` sets, commits those at once.

    After an error the thread stops and keeps its steps. The next call raises the error, and the
    call after that tries again.
    """

    def __init__(
        self,
        source: Source,
        validator: Validator,
        upkeep: Callable[[], None],
        buffer: StepBuffer,
        seconds: float,
        most_rows: float,
        plan_commit: PlanCommit | None,
    ) -> None:
        """A commit is due after `seconds`, at `most_rows` rows, or at a segment's worth."""
        self._source, self._validator, self._upkeep = source, validator, upkeep
        self._seconds, self._most_rows, self._plan_commit = seconds, most_rows, plan_commit
        # Arrow imports pandas here, rather than on the thread, where a fork could hang.
        pa.array([])
        self._process, self._name = os.getpid(), writer_name(uuid4().hex)
        self._lock = Lock()
        self._due = AutoResetEvent()  # Wakes the thread.
        self._progressed = AutoResetEvent()  # Wakes a caller that waits for the thread.
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._buffer = buffer
        self._records: list[bytes] = []
        """The newest steps, serialised. They move to the buffer a block at a time."""
        self._most_records = 0
        self._format: StepRecords | None = None
        self._deadline = math.inf
        self._committing: StepBuffer | None = None
        self._continued: set[int] = set()
        """The episodes with steps that this commit has left in the buffer."""
        self._durable_time = 0
        self._before_commit = source.log.state
        self._commits: list[tuple[int, Mapping[int, int]]] = []
        """The commits that `take_changes` has not yet handed to the replay buffer."""
        self.is_closed = False

        # Only the thread uses these. A transaction that failed is kept, to be tried again.
        self._transaction: Transaction | None = None
        self._rows: SegmentRows | None = None
        self._alignment = Alignment()
        self._has_warned = False
        # By its number: each running episode's id, committed steps and attributes.
        self._ids: dict[int, int] = {}
        self._written: dict[int, int] = {}
        self._attrs: dict[int, str] = {}
        termination.register(self)

    @property
    def clock(self) -> int:
        """Rises by one with each step that is taken, and each reset."""
        return self._buffer.time + len(self._records)

    @property
    def schema(self) -> Schema:
        """The columns of the steps that were taken. Empty until there are some."""
        return self._buffer.schema

    def change(self, change: Callable[[StepBuffer], StepBuffer]) -> None:
        """Replace the buffer by `change(buffer)`, once it has room. An error adds nothing."""
        self.check_open()
        self._wait(lambda: self._fullness < _MAX_FULLNESS)
        with self._lock:
            self._prepare_to_add()
            self._buffer = change(self._merge_records())
        if self._fullness >= 1:
            self._due.set()
        termination.wait_if_dying()

    def dry_run(self, change: Callable[[StepBuffer], StepBuffer]) -> None:
        """Raise if `change` would. Nothing is kept."""
        change(replace(self._buffer.emptied(), replay_blocks=None))

    def use_records(self, format: StepRecords | None) -> None:
        """Let `add` take steps in that format from now on."""
        size = format.block_size if format else 0
        most = int(min(size, self._most_rows / len(self._buffer.current) / 4))
        with self._lock:
            self._merge_records()
            self._most_records, self._format = most, format

    def add(self, step: Any, following: Any, done: Any) -> bool:
        """The fast path for one step. Returns False if the step must take the checked path."""
        if self._format is None or len(self._records) >= self._most_records or self._error:
            return False
        if (record := self._format.encode(step, following, done)) is None:
            return False
        # A record is examined too late to refuse it. So while the check for reset rows lasts, the
        # steps at and after a `done` take the checked path.
        if self._buffer.check and (self._buffer.has_done or self._format.has_done(record)):
            return False
        with self._lock:
            if not self._records:
                if self._fullness >= 1:
                    return False
                self._prepare_to_add()
            self._records.append(record)
        termination.wait_if_dying()
        return True

    def take_changes(self, time: int, most_single: int) -> WriterChanges:
        """Hand over what has happened to a replay buffer, which has the steps up to `time`.

        Up to `most_single` steps, of all environments together, may come singly, which is faster.
        """
        with self._lock:
            buffer, records, format, singles = self._buffer, self._records, self._format, []
            if format and len(records) > (had := max(time - buffer.time, 0)):
                are_few = (len(records) - had) * len(buffer.current) <= most_single
                if are_few and format.continue_episodes(buffer, records, had):
                    singles = [format.split(record) for record in records[had:]]
                else:
                    buffer = self._merge_records()
            blocks, buffer.replay_blocks = buffer.replay_blocks or (), ()
            commits, self._commits = self._commits, []
            state = self._source.log.state if self._committing is None else self._before_commit
            return WriterChanges(blocks, singles, commits, state, buffer.schema, buffer.time)

    def save(self) -> dict[str, Any]:
        """After a `flush`, what another writer needs to continue the running episodes."""
        with self._lock:
            buffer = self._buffer
            # An absent value is like any other, so optional columns need no `following`.
            following = {n: x for n, x in buffer.following.items() if not buffer.schema[n].optional}
            fields = {"time": buffer.time, "current": buffer.current, "status": buffer.status}
            fields["following"] = {
                name: kind_of(buffer.schema[name]).load_stored(rows)
                if rows.dtype == object and kind_of(buffer.schema[name]).has_files
                else rows
                for name, rows in following.items()
            }
            episodes = {"ids": self._ids, "written": self._written, "attrs": self._attrs}
            return {"buffer": fields, "is_checked": buffer.check is None, **episodes}

    def load(self, saved: dict[str, Any]) -> None:
        """Make a new writer go on from `save`. The store must have the steps that it had then."""
        check = None if saved["is_checked"] else self._buffer.check
        self._buffer = replace(self._buffer, check=check, **saved["buffer"])
        self._ids, self._written, self._attrs = saved["ids"], saved["written"], saved["attrs"]
        self._durable_time = self._buffer.time
        self._resume_signals(self._source.log.state)

    def _resume_signals(self, state: State) -> None:
        """Let the running episodes hold the samples that their last stored steps have."""
        columns = {name: x._as_stored for name, x in state.schema.items() if x.clock}
        numbers = [x for x, key in self._ids.items() if state.index.contains(np.array([key]))[0]]
        if not columns or not numbers:
            return
        columns[CLOCK_COLUMN] = state.schema[CLOCK_COLUMN]
        ids, stops = np.array([(self._ids[x], self._written[x]) for x in numbers]).T
        last_steps = self._source.read_spans(state, columns, ids, stops - 1, stops)
        envs = len(self._buffer.current)
        self._alignment, last_times = Alignment.resumed(state.schema, numbers, last_steps, envs)
        self._buffer = replace(
            self._buffer,
            schema=state.schema,
            last_times=last_times,
            replay_alignment=self._alignment,
        )

    @property
    def _fullness(self) -> float:
        return max(self._buffer.fullness, self._buffer.rows / self._most_rows)

    def _prepare_to_add(self) -> None:
        self._start_thread()  # First, so that no step is ever without a thread to commit it.
        if not self._buffer and not self._records:
            self._deadline = time.monotonic() + self._seconds

    def _merge_records(self) -> StepBuffer:
        """Move the records into the buffer, and return that. The caller holds the lock."""
        if self._records and self._format:
            self._buffer, self._records = self._format.add_to(self._buffer, self._records), []
        return self._buffer

    def flush(self) -> None:
        self.check_open()
        with self._lock:
            wanted = self._merge_records().time
            self._deadline = 0 if self._buffer else math.inf
        self._due.set()
        self._wait(lambda: self._durable_time >= wanted)

    def close(self) -> None:
        """Commit everything, and leave the running episodes incomplete."""
        if self.is_closed or os.getpid() != self._process:
            return
        with self._lock:
            unreported, self._error = self._error, None
            self._start_thread()
            envs = np.arange(len(self._buffer.current))
            self._buffer = self._merge_records().with_reset(envs, [None] * len(envs))
        self.flush()
        self.is_closed, thread = True, self._thread
        termination.unregister(self)
        if thread is not None:
            thread.join()
        if unreported is not None:
            unreported.add_note("A second try succeeded: every step is committed.")
            raise unreported

    def commit_before_dying(self) -> None:
        """Flush, with a new try if an earlier commit has failed."""
        with self._lock:
            self._error = None
        if not self.is_closed:
            self.flush()

    def commit_soon(self) -> None:
        """Make a commit due. This takes no lock, so the garbage collector may call it."""
        self._deadline = 0

    def check_open(self) -> None:
        if self.is_closed:
            raise ArgumentError("the writer is closed: get another from store.writer()")
        if os.getpid() != self._process:
            raise ArgumentError("a writer cannot cross a fork: call store.writer() in each process")

    def _wait(self, condition: Callable[[], bool]) -> None:
        while True:
            with self._lock:
                error, self._error = self._error, None
                if error is not None:
                    raise error
                if condition():
                    return
                self._start_thread()
            self._progressed.wait(_POLL_SECONDS)

    def _start_thread(self) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="trajstore-writer", daemon=False)
            start_thread(thread)
            self._thread = thread

    def _run(self) -> None:
        try:
            while (buffer := self._next_buffer()) is not None:
                ids = self._commit(buffer)
                with self._lock:
                    if self._plan_commit:
                        self._commits.append((buffer.time, ids))
                    self._committing, self._durable_time = None, buffer.time
                self._progressed.set()
                del buffer
                self._upkeep()
        except BaseException as error:
            if not threading.main_thread().is_alive():  # No caller is left to raise it to.
                traceback.print_exception(error)
            error.add_note(KEEPS_ITS_STEPS)
            with self._lock:
                self._error, self._thread = error, None
            self._progressed.set()

    def _next_buffer(self) -> StepBuffer | None:
        """Wait until a commit is due, and return its buffer. None ends the thread."""
        while True:
            with self._lock:
                if self._thread is not threading.current_thread():  # Ctrl-C struck as it started.
                    return None
                if self._committing is None and not self._buffer and not self._records:
                    self._thread = None
                    return None
                left = self._deadline - time.monotonic()
                is_exiting = not threading.main_thread().is_alive()
                is_due = left <= 0 or self._fullness >= 1 or is_exiting
                if self._committing is None and is_due:
                    self._begin_commit(takes_all=is_exiting or self._deadline == 0)
                    left = self._deadline - time.monotonic()
                if self._committing is not None:
                    return self._committing
            self._due.wait(min(max(left, 0), _POLL_SECONDS))

    def _begin_commit(self, *, takes_all: bool) -> None:
        """Move the steps that are ready out of the buffer. The caller holds the lock."""
        now, longest_hold = time.monotonic(), max(self._seconds, LATE_SECONDS)
        ready, rest = self._merge_records().split(math.inf if takes_all else now - longest_hold)
        self._before_commit = self._source.log.state
        self._committing, self._buffer, self._continued = ready, rest, rest.episodes()
        if rest:
            soonest = now + max(self._seconds, _POLL_SECONDS)
            self._deadline = min(soonest, rest.first_added + longest_hold)
        self._progressed.set()

    def _commit(self, buffer: StepBuffer) -> Mapping[int, int]:
        """Returns the id of each episode that has steps in `buffer`, by its number."""
        running, ids = buffer.current.tolist(), dict[int, int]()
        self._attrs |= buffer.attrs()
        if self._transaction is None:
            self._prepare_transaction(buffer)
        if (transaction := self._transaction) is not None:
            buffer.release()
            plan = self._plan_commit(self, buffer.time) if self._plan_commit else CommitPlan()
            transaction.commit(partial(self._entry, transaction, running, plan))
            ids = transaction.ids
            if (rows := self._rows) is not None:
                stops = (rows.step + rows.length).tolist()
                self._written.update(zip(rows.episode.tolist(), stops, strict=True))
            self._ids = _only(running, transaction.ids)
            self._transaction = self._rows = None
        self._written = _only(running, self._written)
        self._attrs = _only(running, self._attrs)
        return ids

    def _entry(
        self, transaction: Transaction, running: list[int], plan: CommitPlan, state: State
    ) -> Entry:
        known = self._continued_ids(state)
        new = [number for number in plan.order if number >= 0 and number not in known]
        known |= {number: state.next_episode + at for at, number in enumerate(new)}
        transaction.evictable = {known.get(number, id): step for number, id, step in plan.evictable}
        return transaction.entry(state, known, running)

    def _prepare_transaction(self, buffer: StepBuffer) -> None:
        """Make the transaction for `buffer`, if it needs one. An error changes nothing."""
        validator = replace(self._validator, schema=buffer.schema)
        transaction = Transaction(self._source, validator, writer=self._name)
        rows, alignment = buffer.segment_rows(self._written, self._attrs), self._alignment
        if buffer.last_times is not None:
            configs = transaction.codec_configs(self._source.log.state)
            alignment = alignment.with_arrivals(buffer.schema, buffer.arrivals(), configs)
            if rows is not None:
                rows, alignment = alignment.of_pieces(buffer.schema, rows, self._continued)
        self._rows, self._alignment = rows, alignment.since(buffer.current)
        alignment.warn_of_dropped_samples(self._alignment)
        if rows is not None:
            self._warn_of_single_steps(rows, buffer.current)
            transaction.add_rows(rows)
        if rows is not None or self._ids.keys() - set(buffer.current.tolist()):
            self._transaction = transaction

    def _warn_of_single_steps(self, rows: SegmentRows, running: Ints) -> None:
        """Tell, once, if `next` keeps differing from the following step, which cuts an episode."""
        if self._has_warned or not rows.finals or len(rows.length) < _MANY_CUTS:
            return
        is_cut = (rows.step + rows.length == 1) & ~rows.done & ~np.isin(rows.episode, running)
        if is_cut.sum() >= max(_MANY_CUTS, rows.length.sum() / 2):
            self._has_warned = True
            logger.warning(
                "In %s, most steps are episodes of their own, since %s differs from the next= of "
                "the step before. Give both the very same values, in one dtype.",
                self._source.storage.url,
                format_names(rows.finals),
            )

    def _continued_ids(self, state: State) -> dict[int, int]:
        """By number, the episodes whose next steps keep their id. Any other gets a new one.

        An episode that was evicted whole is not among them. One that was deleted is, since its
        later steps are to be dropped.
        """
        record = state.writers.get(self._name)
        listed = set(record.running if record else ())
        ids = np.fromiter(self._ids.values(), np.int64)
        continued = listed.union(ids[state.index.contains(ids)].tolist())
        if state.last_edit >= 0:
            continued -= self._edited_ids(state)
        return {number: episode for number, episode in self._ids.items() if episode in continued}

    def _edited_ids(self, state: State) -> set[int]:
        """The episodes that were trimmed or restored while this writer was taken for dead."""
        numbers = () if self._rows is None else self._rows.episode.tolist()
        expected_stops = {self._ids[x]: self._written[x] for x in numbers if x in self._ids}
        episodes = state.index.episodes_of(np.sort(np.fromiter(expected_stops, np.int64)))
        stops = zip(episodes.id.tolist(), episodes.stop.tolist(), strict=True)
        return {episode for episode, stop in stops if stop != expected_stops[episode]}


def _only(numbers: list[int], by_number: dict[int, Any]) -> dict[int, Any]:
    return {number: by_number[number] for number in numbers if number in by_number}
