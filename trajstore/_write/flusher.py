"""Commits a writer's backlog from a background thread."""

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

from trajstore._columns.validation import Validator
from trajstore._format.header import writer_name
from trajstore._format.log import CommitToken
from trajstore._format.state import State
from trajstore._read.source import Source
from trajstore._system import AutoResetEvent, Lock, start_thread
from trajstore._write.step_buffer import Follower, Records, StepBuffer
from trajstore._write.transaction import StepCommit
from trajstore.errors import ArgumentError

KEEPS_ITS_STEPS = "The writer keeps the steps that it has; flush() tries again."

_MAX_FULLNESS = 1.5  # The room above 1 absorbs a commit that is slow for once.
_POLL_SECONDS = 0.1


class WriterSnapshot(NamedTuple):
    """Where a writer's steps are. Each is in one place."""

    state: State
    ids: Mapping[int, int]
    """By the writer's number, the id of each running episode that the state has."""
    follower: Any
    waiting: int
    """How many steps of each environment the follower is yet to get."""


class Flusher:
    """One backlog fills while the one before it is committed, and that is all the queue there is.

    The thread runs only while there is something to commit. It is no daemon: when the main thread
    ends it commits the rest, so a program that forgets to close its writer loses nothing.

    After an error the thread stops and keeps its steps. The next call raises the error, and the
    call after that tries again.
    """

    def __init__(
        self,
        source: Source,
        validator: Validator,
        upkeep: Callable[[], None],
        envs: int,
        seconds: float,
        follower: Follower | None,
        most_rows: float,
    ) -> None:
        """A commit is due after `seconds`, at `most_rows`, or at a segment's worth."""
        self._source, self._validator, self._upkeep = source, validator, upkeep
        self._seconds, self._most_rows = seconds, most_rows
        pa.array([])  # Arrow imports pandas at this call. A fork could catch our thread at that.
        self._process, self._name = os.getpid(), writer_name(uuid4().hex)
        self._lock = Lock()
        self._due, self._progressed = (
            AutoResetEvent(),
            AutoResetEvent(),
        )  # For the thread, and for its callers.
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._backlog = StepBuffer(np.arange(envs), follower=follower)
        self._records: list[bytes] = []
        """Steps that follow the backlog's, and are yet to become a block of it."""
        self._most_records = 0
        self._format: Records | None = None
        self._deadline = math.inf
        self._taken: StepBuffer | None = None
        self._durable_time = 0
        self._before_taken = source.log.state, dict[int, int]()
        self.is_closed = False

        # The thread's own. By number: the id, steps written and attrs of each running episode.
        self._commit: StepCommit | None = None
        self._ids: dict[int, int] = {}
        self._written: dict[int, int] = {}
        self._attrs: dict[int, str] = {}

    @property
    def clock(self) -> int:
        """Rises by one with each step that is taken, and each reset."""
        return self._backlog.time + len(self._records)

    def change(self, change: Callable[[StepBuffer], StepBuffer]) -> None:
        """Add to the backlog, once it has room. If this raises an error, nothing was added."""
        self.check_open()
        self._wait(lambda: self._fullness < _MAX_FULLNESS)
        with self._lock:
            self._begin()
            self._backlog = change(self._folded())
        if self._fullness >= 1:
            self._due.ring()

    def take_records(self, format: Records | None) -> None:
        """From now on, `add` takes steps in that format."""
        if format is not None:
            most = min(format.most, self._most_rows / len(self._backlog.current) / 4)
            self._most_records, self._format = int(most), format

    def add(self, step: Any, following: Any, done: Any) -> bool:
        """Add a step that needs no check, unless it is time for a block. Returns whether it did."""
        if self._format is None or len(self._records) >= self._most_records or self._error:
            return False
        if (record := self._format.encode(step, following, done)) is None:
            return False
        with self._lock:
            if not self._records:
                if self._fullness >= 1:
                    return False
                self._begin()
            self._records.append(record)
        return True

    def progress(self, *, whole: bool) -> WriterSnapshot:
        """If not `whole`, the follower may lack the latest steps, which saves making a block."""
        with self._lock:
            backlog = self._folded() if whole else self._backlog
            idle = self._source.log.state, self._ids
            state, ids = idle if self._taken is None else self._before_taken
            return WriterSnapshot(state, ids, backlog.follower, len(self._records))

    @property
    def _fullness(self) -> float:
        return max(self._backlog.fullness, self._backlog.rows / self._most_rows)

    def _begin(self) -> None:
        self._start()  # First, so that no step is ever without a thread to commit it.
        if not self._backlog and not self._records:
            self._deadline = time.monotonic() + self._seconds

    def _folded(self) -> StepBuffer:
        """The backlog, once it has the records. The caller holds the lock."""
        if self._records and self._format:
            self._backlog, self._records = self._format.added(self._backlog, self._records), []
        return self._backlog

    def flush(self) -> None:
        self.check_open()
        with self._lock:
            wanted = self._folded().time
            self._deadline = 0 if self._backlog else math.inf
        self._due.ring()
        self._wait(lambda: self._durable_time >= wanted)

    def close(self) -> None:
        """Commit everything, and leave the running episodes incomplete."""
        if self.is_closed or os.getpid() != self._process:
            return
        with self._lock:
            unreported, self._error = self._error, None
            self._start()
            envs = np.arange(len(self._backlog.current))
            self._backlog = self._folded().with_reset(envs, [None] * len(envs))
        self.flush()
        self.is_closed, thread = True, self._thread
        if thread is not None:
            thread.join()
        if unreported is not None:
            unreported.add_note("A second try succeeded: every step is committed.")
            raise unreported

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
                self._start()
            self._progressed.wait(_POLL_SECONDS)

    def _start(self) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="trajstore-writer", daemon=False)
            start_thread(thread)
            self._thread = thread

    def _run(self) -> None:
        try:
            while (backlog := self._take()) is not None:
                self._commit_all(backlog)
                with self._lock:
                    if (follower := self._backlog.follower) and backlog.follower:
                        self._backlog.follower = follower.without(backlog.follower)
                    self._taken, self._durable_time = None, backlog.time
                self._progressed.ring()
                del backlog
                self._upkeep()
        except BaseException as error:
            if not threading.main_thread().is_alive():  # Nobody is left to tell.
                traceback.print_exception(error)
            error.add_note(KEEPS_ITS_STEPS)
            with self._lock:
                self._error, self._thread = error, None
            self._progressed.ring()

    def _take(self) -> StepBuffer | None:
        """Wait until the backlog is due. None ends the thread."""
        while True:
            with self._lock:
                if self._thread is not threading.current_thread():  # Ctrl-C struck as it started.
                    return None
                if self._taken is None and not self._backlog and not self._records:
                    self._thread = None
                    return None
                left = self._deadline - time.monotonic()
                is_exiting = not threading.main_thread().is_alive()
                is_due = left <= 0 or self._fullness >= 1 or is_exiting
                if self._taken is None and is_due:
                    self._before_taken = self._source.log.state, self._ids
                    self._taken, self._backlog = self._folded(), self._backlog.emptied()
                    self._progressed.ring()
                if self._taken is not None:
                    return self._taken
            self._due.wait(min(left, _POLL_SECONDS))

    def _commit_all(self, backlog: StepBuffer) -> None:
        running = backlog.current.tolist()
        self._attrs |= backlog.attrs()
        if self._commit is None:
            draft = backlog.draft(self._written, self._attrs)
            if draft is not None or self._ids.keys() - set(running):
                schema, encodings = self._validator.schema, self._validator.encodings
                drafts = [draft] if draft else []
                self._commit = StepCommit(
                    self._source,
                    schema,
                    encodings,
                    drafts,
                    CommitToken(self._name),
                    self._ids,
                    running,
                )
        if self._commit is not None:
            backlog.release()
            self._commit.run()
            for draft in self._commit.drafts:
                stops = (draft.step + draft.length).tolist()
                self._written.update(zip(draft.episode.tolist(), stops, strict=True))
            self._ids = _only(running, self._commit.ids)
            self._commit = None
        self._written = _only(running, self._written)
        self._attrs = _only(running, self._attrs)


def _only(numbers: list[int], by_number: dict[int, Any]) -> dict[int, Any]:
    return {number: by_number[number] for number in numbers if number in by_number}
