"""Processes, memory, locks and threads, on POSIX and on Windows.

The locks and threads here survive Ctrl-C, and a fork such as `DataLoader` makes. Ctrl-C can
interrupt Python code between any two calls, and so leave a `Condition` locked. `Event`, `Future`
and `Thread.start` are built on `Condition`, so this module uses only primitives written in C.
"""

import _thread
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

IS_WINDOWS = sys.platform == "win32"

if IS_WINDOWS:
    import psutil
else:
    import resource

Task = TypeVar("Task")
Result = TypeVar("Result")

_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
THREADS = min(_cores or 1, 8)
"""The most threads for work that needs the CPU."""
REQUESTS = 64
"""The most requests to a server that one call has under way at a time."""
_THREAD_END_SECONDS = 10


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`. Windows has no fork, and so nothing to prepare for."""
    if not IS_WINDOWS:
        os.register_at_fork(**hooks)


def process_exists(pid: int) -> bool:
    if IS_WINDOWS:  # On Windows, `os.kill` would interrupt or end the process.
        return bool(psutil.pid_exists(pid))
    try:
        with suppress(PermissionError):  # The process belongs to another user.
            os.kill(pid, 0)  # Signal 0 only asks whether the process exists.
    except ProcessLookupError:
        return False
    return True


def memory_limits() -> list[int]:
    """The machine's memory, and what a container or `ulimit` allows, in bytes."""
    if IS_WINDOWS:
        return [psutil.virtual_memory().total]
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return [limit for limit in limits if limit > 0]


@contextmanager
def keeping_priority() -> Iterator[None]:
    """Undo what a library does to this thread's scheduling, which its children would inherit."""
    if sys.platform != "linux":
        yield
        return
    before = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        if os.sched_getscheduler(0) != before[0]:
            os.sched_setscheduler(0, *before)


class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock that is free in a forked child, where the thread that held it is gone.

    Whatever it guards must therefore be usable at every moment: build first, publish last.
    """

    def __init__(self) -> None:
        _locks.add(self)

    def __reduce__(self) -> tuple[type["Lock"], tuple[()]]:
        return Lock, ()


def _free_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # type: ignore[attr-defined]


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
at_fork(after_in_child=_free_locks)


class AutoResetEvent:
    """An event that wakes one waiting thread, or else the next to wait, and then resets itself."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Unlocked while the event is set, as it is at first.

    def set(self) -> None:
        with suppress(RuntimeError):  # The event is set already.
            self._lock.release()

    def wait(self, seconds: float) -> None:
        self._lock.acquire(timeout=seconds)


def start_thread(thread: threading.Thread) -> None:
    """`thread.start()`, done on another thread, since Ctrl-C reaches only the main one."""
    outcome: SimpleQueue[Exception | None] = SimpleQueue()

    def launch() -> None:
        try:
            thread.start()
        except Exception as error:
            outcome.put(error)
        else:
            outcome.put(None)

    _thread.start_new_thread(launch, ())
    if error := outcome.get():
        raise error


def wait_for_threads(prefix: str) -> None:
    """Wait, for a few seconds at most, until the threads whose names begin so have ended.

    This is for a generator's cleanup, which the garbage collector can run on any thread, under any
    lock. There `Thread.join` could deadlock, since it takes a lock that a starting thread holds.
    """
    deadline, own = time.monotonic() + _THREAD_END_SECONDS, threading.get_ident()
    while time.monotonic() < deadline and not sys.is_finalizing():
        if not any(x.name.startswith(prefix) and x.ident != own for x in threading.enumerate()):
            return
        time.sleep(0.0002)


def in_parallel(
    function: Callable[[Task], Result], tasks: Sequence[Task], threads: int = THREADS
) -> list[Result]:
    """`list(map(function, tasks))` for CPU-bound tasks, on threads that end with the call."""
    worthwhile = len(tasks) // 2  # A thread is worth starting only for two tasks or more.
    return on_threads(function, tasks, min(threads, worthwhile))


def concurrently(function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """`list(map(function, tasks))` for tasks that mostly wait, such as requests to a server."""
    return on_threads(function, tasks, min(REQUESTS, len(tasks)))


def map_tasks(
    function: Callable[[Task], Result], tasks: Sequence[Task], *, at_once: bool
) -> list[Result]:
    """`list(map(function, tasks))`: concurrently if `at_once`, and else one after another."""
    return concurrently(function, tasks) if at_once else list(map(function, tasks))


def on_threads(
    function: Callable[[Task], Result], tasks: Sequence[Task], threads: int
) -> list[Result]:
    """Run the tasks on `threads` threads, of which the calling thread is one.

    The others get its context variables.

    A `ThreadPoolExecutor` would not do. It takes no work once the main thread has ended, when a
    writer's thread may still be compressing. It also waits for each thread to start and makes a
    future of each task, which would slow a gather that takes a millisecond.
    """
    if threads < 2:
        return [function(task) for task in tasks]
    waiting = deque(enumerate(tasks))  # Without the GIL, threads cannot share an iterator.
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    is_stopped = False

    def run_tasks() -> None:
        while not errors and not is_stopped:
            try:
                position, task = waiting.popleft()
            except IndexError:
                return
            results[position] = function(task)

    def run_worker(busy: threading.Lock) -> None:
        with busy:
            try:
                run_tasks()
            except BaseException as error:
                errors.append(error)

    busy_locks = [threading.Lock() for _ in range(threads - 1)]
    try:
        with suppress(RuntimeError):  # An interpreter that is exiting starts no thread.
            for busy in busy_locks:
                _thread.start_new_thread(copy_context().run, (run_worker, busy))
        run_tasks()
    except BaseException:
        is_stopped = True
        raise
    finally:
        for busy in busy_locks:
            with busy:  # Wait for the worker. One that has not begun yet will find no work.
                pass
    if errors:
        raise errors[0]
    return [results[position] for position in range(len(tasks))]
