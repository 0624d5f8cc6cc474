"""Lets many threads wait for a server's replies, while only a few of them decode at a time.

Only a loader's own threads have slots. So Ctrl-C, which reaches only the main thread, cannot lose
one, and neither can a fork.
"""

import threading
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Self

from trajstore._storage import Storage

_slots: ContextVar[threading.Semaphore | None] = ContextVar("decoding_slots", default=None)


def use_decoding_slots(slots: threading.Semaphore | None) -> None:
    """From now on, this thread and those that it gives tasks to need one of `slots` to decode."""
    _slots.set(slots)


class DecodingSlot:
    """One thread's turn to decode, which it gives up whenever it waits for a server.

    From a server there is nothing to decode before the first reply, so the turn begins with that.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage, self._slots, self._is_held = storage, _slots.get(), False

    def __enter__(self) -> Self:
        if not self._storage.is_remote:
            self._acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """As `Storage.read_ranges`."""
        if not self._storage.is_remote:
            return self._storage.read_ranges(ranges)
        self._release()
        parts = self._storage.read_ranges(ranges)
        self._acquire()
        return parts

    def _acquire(self) -> None:
        if self._slots is not None:
            self._is_held = self._slots.acquire()

    def _release(self) -> None:
        if self._slots is not None and self._is_held:
            self._is_held = False
            self._slots.release()
