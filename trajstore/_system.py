"""Processes, memory, locks and threads, on POSIX and on Windows.

These locks and threads are safe beside Ctrl-C, and in a process that forks, as `DataLoader` does.
Ctrl-C can interrupt Python code between any two calls, and so leave a `Condition` held, and with
it an `Event`, a `Future` or `Thread.start`. This module uses only primitives that are written in C.
"""

import _thread
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

IS_WINDOWS = sys.platform == "win32"

if IS_WINDOWS:
    import psutil
else:
    import resource


def at_fork(**hooks: Callable[[], None]) -> None:
    """`os.register_at_fork`. Windows has no fork, and so nothing to prepare for."""
    if not IS_WINDOWS:
        os.register_at_fork(**hooks)


def process_exists(pid: int) -> bool:
    if IS_WINDOWS:  # There, `os.kill` would interrupt or end the process.
        return bool(psutil.pid_exists(pid))
    try:
        with suppress(PermissionError):  # It runs as another user.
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


Task = TypeVar("Task")
Result = TypeVar("Result")

_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
THREADS = min(_cores or 1, 8)
REQUESTS = 64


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
    """Wakes a thread that waits for it, or else the next that does."""

    def __init__(self) -> None:
        self._silent = threading.Lock()

    def ring(self) -> None:
        with suppress(RuntimeError):  # It is ringing already.
            self._silent.release()

    def wait(self, seconds: float) -> None:
        self._silent.acquire(timeout=seconds)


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


def in_parallel(
    function: Callable[[Task], Result], tasks: Sequence[Task], threads: int = THREADS
) -> list[Result]:
    """`list(map(function, tasks))`, on the calling thread and some that end with the call."""
    worthwhile = len(tasks) // 2  # A thread pays for two tasks.
    return _on_threads(function, tasks, min(threads, worthwhile))


def concurrently(function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """The same for tasks that mostly wait, as requests to a server do."""
    return _on_threads(function, tasks, min(REQUESTS, len(tasks)))


def map_tasks(
    function: Callable[[Task], Result], tasks: Sequence[Task], *, at_once: bool
) -> list[Result]:
    return concurrently(function, tasks) if at_once else list(map(function, tasks))


def _on_threads(
    function: Callable[[Task], Result], tasks: Sequence[Task], threads: int
) -> list[Result]:
    """Not on a `ThreadPoolExecutor`, which takes no work once the main thread has ended.

    A writer's thread still compresses then. An executor also waits for each thread to start, and
    makes a future of each task, which a gather of a millisecond would feel.
    """
    if threads < 2:
        return [function(task) for task in tasks]
    waiting = enumerate(tasks)
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    is_stopped = False

    def drain() -> None:
        for position, task in waiting:
            if errors or is_stopped:
                break
            results[position] = function(task)

    def assist(busy: threading.Lock) -> None:
        with busy:
            try:
                drain()
            except BaseException as error:
                errors.append(error)

    helpers = [threading.Lock() for _ in range(threads - 1)]
    try:
        with suppress(RuntimeError):  # An interpreter that is exiting starts no thread.
            for busy in helpers:
                _thread.start_new_thread(assist, (busy,))
        drain()
    except BaseException:
        is_stopped = True
        raise
    finally:
        for busy in helpers:
            with busy:  # A helper that has not begun by now has nothing to do.
                pass
    if errors:
        raise errors[0]
    return [results[position] for position in range(len(tasks))]
