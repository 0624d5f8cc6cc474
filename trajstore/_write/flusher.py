"""Commits a writer's buffered steps from a background thread."""

import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa

from trajstore._columns.values import Validator
from trajstore._format.header import writer_name
from trajstore._format.state import State
from trajstore._read.source import Source
from trajstore._system import AutoResetEvent, Lock, start_thread
from trajstore._write import termination
from trajstore._write.packing import SegmentRows
from trajstore._write.step_buffer import StepBuffer, StepRecords
from trajstore._write.transaction import Transaction
from trajstore.errors import ArgumentError

KEEPS_ITS_STEPS = "The writer keeps the steps that it has; flush() tries again."

_MAX_FULLNESS = 1.5  # `add` blocks at this fullness. The room above 1 absorbs one slow commit.
_POLL_SECONDS = 0.1


class WriterSnapshot(NamedTuple):
    """Where a writer's steps are at one moment: each is in `state`, in `follower`, or waiting."""

    state: State
    ids: Mapping[int, int]
    """By the writer's number, the id of each running episode that the state has."""
    follower: Any
    waiting: int
    """How many steps of each environment are in neither of those yet."""


class Flusher:
    """Double buffering: one buffer fills while a thread commits the one before it.

    The thread runs only while there is something to commit. It is no daemon: when the main thread
    ends it commits the rest, so a program that forgets to close its writer loses nothing.
    `termination` does the same for a program that a signal ends.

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
    ) -> None:
        """A commit is due after `seconds`, at `most_rows` rows, or at a segment's worth."""
        self._source, self._validator, self._upkeep = source, validator, upkeep
        self._seconds, self._most_rows = seconds, most_rows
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
        self._durable_time = 0
        self._before_commit = source.log.state, dict[int, int]()
        self.is_closed = False

        # Only the thread uses these. A transaction that failed is kept, to be tried again.
        self._transaction: Transaction | None = None
        self._rows: SegmentRows | None = None
        # By its number: each running episode's id, committed steps and attributes.
        self._ids: dict[int, int] = {}
        self._written: dict[int, int] = {}
        self._attrs: dict[int, str] = {}
        termination.register(self)

    @property
    def clock(self) -> int:
        """Rises by one with each step that is taken, and each reset."""
        return self._buffer.time + len(self._records)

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

    def use_records(self, format: StepRecords | None) -> None:
        """Let `add` take steps in that format from now on."""
        if format is not None:
            most = min(format.block_size, self._most_rows / len(self._buffer.current) / 4)
            self._most_records, self._format = int(most), format

    def add(self, step: Any, following: Any, done: Any) -> bool:
        """The fast path for one step. Returns False if the step must take the checked path."""
        if self._format is None or len(self._records) >= self._most_records or self._error:
            return False
        if (record := self._format.encode(step, following, done)) is None:
            return False
        # Records are looked at too late to be refused, so none may follow a done during the check.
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

    def progress(self, *, whole: bool) -> WriterSnapshot:
        """Where the steps are now. With `whole=False`, the newest are only counted, to be fast."""
        with self._lock:
            buffer = self._merge_records() if whole else self._buffer
            idle = self._source.log.state, self._ids
            state, ids = idle if self._committing is None else self._before_commit
            return WriterSnapshot(state, ids, buffer.follower, len(self._records))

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

    def hurry(self) -> None:
        """Commit soon, without waiting. It takes no lock, so the garbage collector may call it."""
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
                self._commit(buffer)
                with self._lock:
                    if (follower := self._buffer.follower) and buffer.follower:
                        self._buffer.follower = follower.without(buffer.follower)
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
                    self._before_commit = self._source.log.state, self._ids
                    self._committing, self._buffer = self._merge_records(), self._buffer.emptied()
                    self._progressed.set()
                if self._committing is not None:
                    return self._committing
            self._due.wait(min(left, _POLL_SECONDS))

    def _commit(self, buffer: StepBuffer) -> None:
        running = buffer.current.tolist()
        self._attrs |= buffer.attrs()
        if self._transaction is None:
            self._rows = buffer.segment_rows(self._written, self._attrs)
            has_ended_some = bool(self._ids.keys() - set(running))
            if self._rows is not None or has_ended_some:
                self._transaction = Transaction(self._source, self._validator, writer=self._name)
                if self._rows is not None:
                    self._transaction.add_rows(self._rows)
        if (transaction := self._transaction) is not None:
            buffer.release()
            transaction.commit(
                lambda state: transaction.entry(state, self._continued_ids(state), running)
            )
            if (rows := self._rows) is not None:
                stops = (rows.step + rows.length).tolist()
                self._written.update(zip(rows.episode.tolist(), stops, strict=True))
            self._ids = _only(running, transaction.ids)
            self._transaction = self._rows = None
        self._written = _only(running, self._written)
        self._attrs = _only(running, self._attrs)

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
