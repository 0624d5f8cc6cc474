"""Locks and threads that are safe in a process that forks, as `DataLoader` does."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
THREADS = min(_cores or 1, 8)
REQUESTS = 64


class Lock:
    """A reentrant lock that is free in a forked child, where the thread that held it is gone.

    Whatever it guards must therefore be usable at every moment: build first, publish last.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __reduce__(self) -> tuple[type["Lock"], tuple[()]]:
        return Lock, ()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def _free_locks() -> None:
    for lock in _locks:
        lock._lock = threading.RLock()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_free_locks)


def in_parallel(
    work: Callable[[Task], Result], tasks: Sequence[Task], threads: int = THREADS
) -> list[Result]:
    """`[work(task) for task in tasks]`, on the calling thread and some that end with the call."""
    return _on_threads(work, tasks, min(threads, len(tasks) // 2))  # A thread pays for two tasks.


def concurrently(work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """The same for tasks that mostly wait, as requests to a server do."""
    return _on_threads(work, tasks, min(REQUESTS, len(tasks)))


def each(work: Callable[[Task], Result], tasks: Sequence[Task], *, at_once: bool) -> list[Result]:
    return concurrently(work, tasks) if at_once else list(map(work, tasks))


def _on_threads(
    work: Callable[[Task], Result], tasks: Sequence[Task], threads: int
) -> list[Result]:
    if (others := threads - 1) < 1:
        return [work(task) for task in tasks]
    waiting = enumerate(tasks)
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            for position, task in waiting:
                if errors:
                    break
                results[position] = work(task)
        except BaseException as error:
            errors.append(error)

    started = []
    with suppress(RuntimeError):  # An interpreter that is exiting starts no thread.
        for _ in range(others):
            (thread := threading.Thread(target=drain, name="trajstore-codec")).start()
            started.append(thread)
    drain()
    for thread in started:
        thread.join()
    if errors:
        raise errors[0]
    return [results[position] for position in range(len(tasks))]
