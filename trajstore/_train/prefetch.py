"""Works ahead on threads, where that pays."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from trajstore._system import THREADS

Item = TypeVar("Item")
Result = TypeVar("Result")

CHEAP_SECONDS = 0.001
"""Work that takes less is mostly Python, so a thread would add only a fight for the GIL."""


def prefetched(
    prepare: Callable[[Item, int], Result], items: Iterator[Item]
) -> Generator[tuple[Item, Result]]:
    """Each item with `prepare(item, threads)`, in order. No thread outlives the iterator.

    `threads` is how many `prepare` may use itself. An error is raised in its turn.
    """
    recent: deque[float] = deque([0.0], maxlen=4)
    ahead: deque[tuple[Item, Future[Result]]] = deque()

    def timed(item: Item, threads: int) -> Result:
        began = time.perf_counter()
        result = prepare(item, threads)
        recent.append(time.perf_counter() - began)
        return result

    def finished(keep: int) -> Iterator[tuple[Item, Result]]:
        while len(ahead) > keep:
            item, future = ahead.popleft()
            yield item, future.result()

    pool = ThreadPoolExecutor(THREADS, "trajstore-loader")
    try:
        for item in items:
            if min(tuple(recent)) < CHEAP_SECONDS:
                yield from finished(0)
                yield item, timed(item, THREADS)
            else:
                ahead.append((item, pool.submit(timed, item, 1)))
                yield from finished(THREADS + 1)
        yield from finished(0)
    finally:
        pool.shutdown(cancel_futures=True)
