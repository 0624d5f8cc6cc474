"""Runs a job's tasks in forked processes, or on a Ray cluster."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.pool import ExceptionWithTraceback  # type: ignore[attr-defined]
from multiprocessing.process import BaseProcess
from multiprocessing.queues import SimpleQueue
from typing import Any, Literal

import numpy as np

from trajstore._arrays import integer
from trajstore._system import IS_WINDOWS
from trajstore.errors import ArgumentError, Error, WorkerError, needs_extra

_TASKS_AHEAD = 4  # Tasks queued for each worker, so that one slow task leaves no other worker idle.
_WATCH_SECONDS = 0.1


@dataclass(frozen=True)
class Workers:
    """A job's argument `workers`: a number of processes, or `"ray"`."""

    choice: int | Literal["ray"]

    def __post_init__(self) -> None:
        if isinstance(self.choice, str) and self.choice != "ray":
            raise ArgumentError(
                f"workers must be a number of processes or 'ray', not {self.choice!r}"
            )
        if self.choice != "ray":
            integer("workers", self.choice, least=0)
            if IS_WINDOWS and self.are_many:
                raise ArgumentError(
                    "worker processes are forked, which Windows cannot do: use workers=0 or 'ray'"
                )

    @property
    def are_many(self) -> bool:
        return self.choice == "ray" or self.choice > 1

    def count(self) -> int:
        """The number of processes, or of the cluster's CPUs."""
        if self.choice != "ray":
            return self.choice
        with needs_extra("ray"):
            import ray
        if not ray.is_initialized():
            raise ArgumentError("workers='ray' needs a cluster: call ray.init() first")
        return max(1, int(ray.cluster_resources().get("CPU", 1)))

    def map(self, function: Callable[[Any], Any], tasks: Sequence[Any]) -> Generator[Any]:
        """`map(function, tasks)` on the workers, in order. Closing the generator stops them."""
        run = _map_on_ray if self.choice == "ray" else _map_in_forks
        return run(function, tasks, self.count())


def _map_in_forks(
    function: Callable[[Any], Any], tasks: Sequence[Any], count: int
) -> Generator[Any]:
    """A fork inherits `function`, so it need not pickle, and the caller's script needs no guard.

    The standard library's pools can hang. `ProcessPoolExecutor` does so if Ctrl-C strikes while it
    holds a lock, or if a worker is killed halfway through a reply; `multiprocessing.Pool` does so
    whenever a busy worker is killed. Here the driver holds no lock that a thread waits for, and
    each worker replies on a pipe of its own, which closes when that worker dies.
    """
    context = multiprocessing.get_context("fork")
    positions: SimpleQueue[int | None] = context.SimpleQueue()
    workers: dict[Any, BaseProcess] = {}  # By the pipe on which each replies.
    replies: dict[int, tuple[Any, BaseException | None, BaseException | None]] = {}

    def submit(position: int) -> int:
        positions.put(position)
        return position

    try:
        for _ in range(count):
            reading, writing = context.Pipe(duplex=False)
            arguments = (function, tasks, positions, writing, os.getpid())
            workers[reading] = context.Process(target=_run_worker, args=arguments)
            # Python warns of a fork in a process with threads, and a progress bar has one.
            with writing, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                workers[reading].start()
        for position in _look_ahead(map(submit, range(len(tasks))), count):
            while position not in replies:
                replies |= _receive(workers)
            result, error, cause = replies.pop(position)
            if error is not None:
                raise error from cause or error.__cause__
            yield result
        for _ in workers:
            positions.put(None)
        for process in workers.values():
            process.join()
    finally:
        for reading, process in workers.items():
            reading.close()
            if process.pid is not None:
                process.kill()
                process.join()
        positions.close()


def _receive(pipes: Iterable[Any]) -> dict[int, Any]:
    """The next replies, by the positions of their tasks."""
    ready: list[Any] = wait(pipes)
    try:
        return dict(pipe.recv() for pipe in ready)
    except (EOFError, OSError):
        raise WorkerError("a worker process was killed, perhaps for want of memory") from None


def _run_worker(
    function: Callable[[Any], Any],
    tasks: Sequence[Any],
    positions: "SimpleQueue[int | None]",
    replies: Connection,
    driver: int,
) -> None:
    """Run the task at each position in the queue, and reply with its result or exception."""
    _set_up_worker(driver)
    for position in iter(positions.get, None):
        try:
            reply = function(tasks[position]), None, None
        except BaseException as error:
            reply = None, ExceptionWithTraceback(error, error.__traceback__), _cause_of(error)
        replies.send((position, reply))


def _cause_of(error: BaseException) -> Any:
    """`error.__cause__` with its traceback, to send to the driver. None if it does not pickle."""
    if cause := error.__cause__:
        with suppress(Exception):
            pickle.loads(pickle.dumps(cause))
            return ExceptionWithTraceback(cause, cause.__traceback__)
    return None


def _set_up_worker(driver: int) -> None:
    """Leave Ctrl-C to the driver, end when the driver does, and take new random seeds."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_when_orphaned, args=(driver,), daemon=True).start()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Torch's thread pool hangs in a fork.
        torch.manual_seed(int.from_bytes(os.urandom(7)))
    np.random.seed()


def _exit_when_orphaned(driver: int) -> None:
    """End this worker once the driver is killed, which gives the worker another parent."""
    while os.getppid() == driver:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


def _map_on_ray(function: Callable[[Any], Any], tasks: Sequence[Any], count: int) -> Generator[Any]:
    import ray

    remote = ray.remote(lambda function, task: function(task))
    shared, started = ray.put(function), set()

    def submit(task: Any) -> Any:
        reference = remote.remote(shared, task)
        started.add(reference)
        return reference

    try:
        for reference in _look_ahead(map(submit, tasks), count):
            yield ray.get(reference)
            started.remove(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, Error) else error from error
    except ray.exceptions.RayError as error:
        raise WorkerError(f"Ray gave up on a task: {error}") from error
    finally:
        for reference in started:
            ray.cancel(reference)


def _look_ahead(started: Iterator[Any], workers: int) -> Iterator[Any]:
    """Yield the tasks in order. Advancing `started` submits one, and it is kept a few ahead."""
    waiting: deque[Any] = deque()
    for task in started:
        waiting.append(task)
        if len(waiting) >= _TASKS_AHEAD * workers:
            yield waiting.popleft()
    yield from waiting
