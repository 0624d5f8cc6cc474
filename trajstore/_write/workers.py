"""Runs a job's tasks in forked processes, or on a Ray cluster."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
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

_AHEAD = 4  # Tasks under way for each worker. One that is slow holds up the commits, not the work.
_WATCH_SECONDS = 0.1


@dataclass(frozen=True)
class Workers:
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
        if self.choice != "ray":
            return self.choice
        with needs_extra("ray"):
            import ray
        if not ray.is_initialized():
            raise ArgumentError("workers='ray' needs a cluster: call ray.init() first")
        return max(1, int(ray.cluster_resources().get("CPU", 1)))

    def map(self, function: Callable[[Any], Any], tasks: Sequence[Any]) -> Generator[Any]:
        """`map(function, tasks)`, in order."""
        run = _on_ray if self.choice == "ray" else _in_forks
        return run(function, tasks, self.count())


def _in_forks(function: Callable[[Any], Any], tasks: Sequence[Any], count: int) -> Generator[Any]:
    """A fork inherits `function`, so it need not pickle, and the caller's script needs no guard.

    Not on a `ProcessPoolExecutor`: Ctrl-C can leave a future locked, and its shutdown then hangs.
    """
    context = multiprocessing.get_context("fork")
    positions: SimpleQueue[int | None] = context.SimpleQueue()
    workers: dict[Any, BaseProcess] = {}  # By the pipe on which each replies.
    replies: dict[int, tuple[Any, BaseException | None]] = {}

    def start(position: int) -> int:
        positions.put(position)
        return position

    try:
        for _ in range(count):
            reading, writing = context.Pipe(duplex=False)
            arguments = (function, tasks, positions, writing, os.getpid())
            workers[reading] = context.Process(target=_serve, args=arguments)
            # Python warns of threads, and a progress bar has one.
            with writing, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                workers[reading].start()
        for position in _ahead(map(start, range(len(tasks))), count):
            while position not in replies:
                replies |= _received(workers)
            result, error = replies.pop(position)
            if error is not None:
                raise error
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


def _received(pipes: Iterable[Any]) -> dict[int, Any]:
    """The next replies, by the positions of their tasks."""
    ready: list[Any] = wait(pipes)
    try:
        return dict(pipe.recv() for pipe in ready)
    except (EOFError, OSError):
        raise WorkerError("a worker process was killed, perhaps for want of memory") from None


def _serve(
    function: Callable[[Any], Any],
    tasks: Sequence[Any],
    positions: "SimpleQueue[int | None]",
    replies: Connection,
    driver: int,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to all. The driver acts.
    threading.Thread(target=_end_with, args=(driver,), daemon=True).start()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its thread pool hangs in a fork.
        torch.manual_seed(int.from_bytes(os.urandom(7)))  # Or all workers would draw alike.
    np.random.seed()
    for position in iter(positions.get, None):
        try:
            reply = function(tasks[position]), None
        except BaseException as error:
            reply = None, ExceptionWithTraceback(error, error.__traceback__)
        replies.send((position, reply))


def _end_with(driver: int) -> None:
    """A driver that is killed cannot end its workers, but they then get another parent."""
    while os.getppid() == driver:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


def _on_ray(function: Callable[[Any], Any], tasks: Sequence[Any], count: int) -> Generator[Any]:
    import ray

    remote = ray.remote(lambda function, task: function(task))
    shared, started = ray.put(function), set()

    def start(task: Any) -> Any:
        reference = remote.remote(shared, task)
        started.add(reference)
        return reference

    try:
        for reference in _ahead(map(start, tasks), count):
            yield ray.get(reference)
            started.remove(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, Error) else error from error
    except ray.exceptions.RayError as error:
        raise WorkerError(f"Ray gave up on a task: {error}") from error
    finally:
        for reference in started:
            ray.cancel(reference)


def _ahead(started: Iterator[Any], workers: int) -> Iterator[Any]:
    waiting: deque[Any] = deque()
    for task in started:
        waiting.append(task)
        if len(waiting) >= _AHEAD * workers:
            yield waiting.popleft()
    yield from waiting
