"""The cache in the `disk_cache` folder: one `Ring`, for blocks of remote files and for frames."""

import io
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trajstore._arrays import Array
from trajstore._storage import disk
from trajstore._storage.location import Location, PathLike
from trajstore._storage.ring import Ring, make_keys
from trajstore._system import Lock, concurrently
from trajstore.errors import ArgumentError, ArgumentTypeError, needs_extra, storage_errors

Key = tuple[str, int]
"""A file's URL, and the number of a block of it."""

BLOCK_BYTES = 1 << 16

_CONCURRENT_DOWNLOADS = 8  # Each file is held in memory while it is fetched.


@dataclass(frozen=True)
class DiskCache:
    folder: str
    limit: int
    MIN_BYTES: ClassVar[int] = 2 << 20

    @classmethod
    def at(cls, folder: PathLike, limit: int) -> "DiskCache":
        if not isinstance(folder, str | os.PathLike):
            raise ArgumentTypeError(f"disk_cache must be the path of a folder, not {folder!r}")
        location = Location.of(folder)
        if not location.is_local:
            raise ArgumentError(f"disk_cache must be a local folder, not {location}")
        return cls(location.path, limit)

    @classmethod
    def for_hub(cls, limit: int) -> "DiskCache | None":
        """A cache in the Hugging Face assets folder, or None if that cannot be written."""
        with needs_extra("hf"):
            from huggingface_hub.constants import HF_ASSETS_CACHE

        cache = cls.at(f"{HF_ASSETS_CACHE}/trajstore", limit)
        try:
            cache.prepare()
        except OSError:
            return None
        return cache

    @property
    def path(self) -> str:
        return f"{self.folder}/trajstore.cache"

    def prepare(self) -> None:
        """Create the cache's file, and empty it if it was made for another limit."""
        with storage_errors(f"keep a cache in {self.folder}"), self.open() as ring:
            if os.stat(self.path).st_mode & 0o077:
                os.chmod(self.path, 0o600)
            ring.apply_limit()

    def get(self, keys: Iterable[Key]) -> dict[Key, bytes]:
        """The blocks that are in the cache. Other keys are left out."""
        keys = list(keys)
        with suppress(OSError), self.open() as ring:
            blocks = zip(keys, ring.read(_ring_keys(keys)), strict=True)
            return {key: block for key, block in blocks if block is not None}
        return {}

    def put(self, blocks: Mapping[Key, bytes | memoryview], is_whole_file: bool = False) -> None:
        """Store one store's blocks. Errors are ignored, so training goes on if the disk is full."""
        if not blocks:
            return
        url, _ = next(iter(blocks))
        owner = None if is_whole_file else url.rpartition("/")[0]
        with suppress(OSError), self.open() as ring:
            ring.write(_ring_keys(blocks), list(blocks.values()), owner)

    @contextmanager
    def open(self) -> Iterator[Ring]:
        """The file is opened for each use, so that the user may delete it at any time."""
        # A symbolic link in a shared folder must not get another file emptied.
        flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
        try:
            descriptor = disk.open_file(self.path, flags, 0o600)
        except FileNotFoundError:
            os.makedirs(self.folder, exist_ok=True)
            descriptor = disk.open_file(self.path, flags, 0o600)
        with io.FileIO(descriptor, "r+") as file:
            yield Ring(file, self.limit)


class Downloads:
    """Fetches whole files into the disk cache, for a server that limits requests and not bytes.

    A process downloads each file at most once, and stops when it has downloaded as much as the
    cache holds. Beyond that, files would evict each other, and every batch would fetch them again.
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
            blocks = {key: data[key[1] * BLOCK_BYTES :][:BLOCK_BYTES] for key in keys}
            self._cache.put(blocks, is_whole_file=True)
            self._sizes[name] = len(data)

        with self._downloading:
            wanted = sorted(set(names) - self._sizes.keys())
            for first in range(0, len(wanted), _CONCURRENT_DOWNLOADS):
                if sum(self._sizes.values()) >= self._cache.limit:
                    return
                concurrently(download, wanted[first : first + _CONCURRENT_DOWNLOADS])


def blocks_of(name: str, offset: int, size: int) -> list[Key]:
    """The keys of the blocks that cover a range of a file."""
    numbers = range(offset // BLOCK_BYTES, math.ceil((offset + size) / BLOCK_BYTES))
    return [(name, number) for number in numbers]


def _ring_keys(blocks: Collection[Key]) -> Array:
    urls, numbers = [url for url, _ in blocks], [number for _, number in blocks]
    return make_keys(urls, np.arange(len(urls)), numbers)
