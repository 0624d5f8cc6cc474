"""An integer that a process shares with the loader's workers that it starts."""

import multiprocessing
import os
import weakref
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import BufferWrapper
from typing import Any

from trajstore._system import at_fork


class SharedInteger:
    """An int64 that a worker can still read and write after it has been forked or spawned.

    Each process has a value of its own, so ranks that were forked from one parent do not disturb
    one another. The value moves to shared memory only when its process starts another.
    """

    def __init__(self, value: int, blocks: dict[int, BufferWrapper] | None = None) -> None:
        self._private = [value]
        self._blocks = blocks or {}
        """The shared memory of this process and of its ancestors, by their process ids."""
        _instances.add(self)

    def cell(self, *, of_parent: bool = False) -> Any:
        """A sequence whose one item is this process's value or, in a worker, its parent's."""
        parent = multiprocessing.parent_process() if of_parent else None
        block = self._blocks.get(parent.pid if parent and parent.pid else os.getpid())
        return self._private if block is None else block.create_memoryview().cast("q")

    def _share(self) -> None:
        """Prepare for a child process. The child's own value begins as this process's."""
        value = self._private[0] = self.cell()[0]
        if os.getpid() not in self._blocks:
            block = BufferWrapper(8)
            block.create_memoryview().cast("q")[0] = value
            self._blocks[os.getpid()] = block

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:  # An ordinary pickle or copy shares nothing.
            return SharedInteger, (self.cell()[0],)
        self._share()
        return SharedInteger, (self._private[0], self._blocks)


def _before_fork() -> None:
    for instance in list(_instances):
        instance._share()


_instances: weakref.WeakSet[SharedInteger] = weakref.WeakSet()
at_fork(before=_before_fork)
