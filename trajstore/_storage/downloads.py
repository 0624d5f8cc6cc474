"""Whole files fetched into the disk cache, for a server that counts requests and not bytes."""

from collections.abc import Callable, Iterable
from typing import Any

from trajstore._storage.disk_cache import BLOCK_BYTES, DiskCache, blocks_of
from trajstore._system import Lock, concurrently

_AT_ONCE = 8  # Each is in memory while it is fetched.


class Downloads:
    """A process downloads each file once at most, and in all about as much as the cache holds.

    Beyond that, files would evict each other, and every batch would download them again.
    """

    def __init__(self, cache: DiskCache) -> None:
        self._cache = cache
        self._sizes: dict[str, int] = {}
        self._downloading = Lock()  # A batch's columns ask for the same files at the same time.

    def __reduce__(self) -> tuple[Any, ...]:
        return Downloads, (self._cache,)

    def fetch(self, names: Iterable[str], read: Callable[[str], bytes]) -> None:
        def download(name: str) -> None:
            data = memoryview(read(name))
            keys = blocks_of(name, 0, len(data))
            self._cache.put({key: data[key[1] * BLOCK_BYTES :][:BLOCK_BYTES] for key in keys})
            self._sizes[name] = len(data)

        with self._downloading:
            wanted = sorted(set(names) - self._sizes.keys())
            for first in range(0, len(wanted), _AT_ONCE):
                if sum(self._sizes.values()) >= self._cache.limit:
                    return
                concurrently(download, wanted[first : first + _AT_ONCE])
