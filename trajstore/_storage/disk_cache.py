"""Blocks of remote files, kept in one local file of a fixed size.

The cache is set-associative, like a CPU's: a block's key picks a set, and the block takes one of
that set's slots. So the limit holds with no bookkeeping, and processes share the file with no lock:
a slot that was torn or overwritten fails its checksum, and is a miss.
"""

import hashlib
import math
import os
import secrets
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from trajstore._checksums import crc32c
from trajstore._storage import disk
from trajstore._storage.location import Location, PathLike
from trajstore._system import Lock, concurrently
from trajstore.errors import ArgumentError, needs_extra, storage_errors

Key = tuple[str, int]
"""A file's URL, and the number of a block of it."""

BLOCK_BYTES = 1 << 16

_WAYS = 16  # The slots in a set.
_DIGEST_BYTES = 16
_PREFIX = struct.Struct("<II")  # A slot's checksum, over its key and block, and the block's size.
_SLOT_BYTES = _PREFIX.size + BLOCK_BYTES
_KEYS_BYTES = _WAYS * _DIGEST_BYTES
_SET_BYTES = _KEYS_BYTES + _WAYS * _SLOT_BYTES
_CONCURRENT_DOWNLOADS = 8  # Each file is held in memory while it is fetched.


@dataclass(frozen=True)
class DiskCache:
    folder: str
    limit: int
    MIN_BYTES: ClassVar[int] = 2 << 20

    @classmethod
    def at(cls, folder: PathLike, limit: int) -> "DiskCache":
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

    def prepare(self) -> None:
        """Create the cache's file, and empty it if it is larger than the limit."""
        with storage_errors(f"keep a cache in {self.folder}"), self._open() as file:
            if os.fstat(file).st_size > self.limit:
                os.ftruncate(file, 0)

    def get(self, keys: Iterable[Key]) -> dict[Key, bytes]:
        """The blocks that are in the cache. Other keys are left out."""
        blocks = {}
        with suppress(OSError), self._open() as file:
            for key in keys:
                digest, start, digests = self._find_set(file, key)
                if digest in digests:
                    slot = disk.read_at(
                        file, _SLOT_BYTES, _slot_offset(start, digests.index(digest))
                    )
                    checksum, size = _PREFIX.unpack_from(slot.ljust(_PREFIX.size))
                    block = slot[_PREFIX.size : _PREFIX.size + size]
                    if crc32c(digest + block) == checksum:
                        blocks[key] = block
        return blocks

    def put(self, blocks: Mapping[Key, bytes | memoryview]) -> None:
        """Store blocks. Errors are ignored, so that training goes on when the disk is full."""
        with suppress(OSError), self._open() as file:
            for key, block in blocks.items():
                digest, start, digests = self._find_set(file, key)
                free = [
                    way for way, other in enumerate(digests) if other == digest or not any(other)
                ]
                # Evict at random: LRU would never hit in epochs over more data than fits.
                way = free[0] if free else secrets.randbelow(_WAYS)
                prefix = _PREFIX.pack(crc32c(digest + block), len(block))
                disk.write_at(file, prefix + block, _slot_offset(start, way))
                disk.write_at(file, digest, start + way * _DIGEST_BYTES)

    def _find_set(self, file: int, key: Key) -> tuple[bytes, int, list[bytes]]:
        """A key's digest, where its set begins, and the digests that the set holds."""
        name, number = key
        digest = hashlib.blake2b(f"{name} {number}".encode(), digest_size=_DIGEST_BYTES).digest()
        # A file's blocks take the sets in turn, which fills them more evenly than chance would.
        start = (crc32c(name.encode()) + number) % (self.limit // _SET_BYTES) * _SET_BYTES
        keys = disk.read_at(file, _KEYS_BYTES, start)
        digests = [keys[at : at + _DIGEST_BYTES] for at in range(0, _KEYS_BYTES, _DIGEST_BYTES)]
        return digest, start, digests

    @contextmanager
    def _open(self) -> Iterator[int]:
        os.makedirs(self.folder, exist_ok=True)
        file = disk.open_file(f"{self.folder}/trajstore.cache", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            yield file
        finally:
            os.close(file)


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
            self._cache.put({key: data[key[1] * BLOCK_BYTES :][:BLOCK_BYTES] for key in keys})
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


def _slot_offset(start: int, way: int) -> int:
    return start + _KEYS_BYTES + way * _SLOT_BYTES
