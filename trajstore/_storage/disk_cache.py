"""Blocks of remote files, kept in one local file of a fixed size.

It works as a CPU's cache does: a block's key picks a set, and the block takes one of that set's
slots. So the limit holds with no bookkeeping, and processes share the file with no lock: a slot
that was torn or overwritten fails its checksum, and is a miss.
"""

import hashlib
import math
import os
import secrets
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import ClassVar

from google_crc32c import value as crc32c

from trajstore._storage import disk
from trajstore._storage.location import Location, PathLike
from trajstore.errors import ArgumentError, needs_extra, storage_errors

Key = tuple[str, int]
"""A file's URL, and the number of a block of it."""

BLOCK_BYTES = 1 << 16

_WAYS = 16
_DIGEST_BYTES = 16
_PREFIX = struct.Struct("<II")  # A slot's checksum, over its key and block, and the block's size.
_SLOT_BYTES = _PREFIX.size + BLOCK_BYTES
_KEYS_BYTES = _WAYS * _DIGEST_BYTES
_SET_BYTES = _KEYS_BYTES + _WAYS * _SLOT_BYTES


@dataclass(frozen=True)
class DiskCache:
    folder: str
    limit: int
    MIN_BYTES: ClassVar[int] = 2 << 20

    @classmethod
    def at(cls, folder: PathLike, limit: int) -> "DiskCache":
        if not (place := Location.of(folder)).is_local:
            raise ArgumentError(f"disk_cache must be a local folder, not {place}")
        return cls(place.path, limit)

    @classmethod
    def of_hub(cls, limit: int) -> "DiskCache | None":
        """In the folder that the Hub's client sets aside for libraries, if that can be written."""
        with needs_extra("hf"):
            from huggingface_hub.constants import HF_ASSETS_CACHE

        cache = cls.at(f"{HF_ASSETS_CACHE}/trajstore", limit)
        try:
            cache.prepare()
        except OSError:
            return None
        return cache

    def prepare(self) -> None:
        with storage_errors(f"keep a cache in {self.folder}"), self._opened() as file:
            if os.fstat(file).st_size > self.limit:
                os.ftruncate(file, 0)

    def get(self, keys: Iterable[Key]) -> dict[Key, bytes]:
        blocks = {}
        with suppress(OSError), self._opened() as file:
            for key in keys:
                digest, start, held = self._set_of(file, key)
                if digest in held:
                    slot = disk.read_at(file, _SLOT_BYTES, _slot(start, held.index(digest)))
                    checksum, size = _PREFIX.unpack_from(slot.ljust(_PREFIX.size))
                    block = slot[_PREFIX.size : _PREFIX.size + size]
                    if crc32c(digest + block) == checksum:
                        blocks[key] = block
        return blocks

    def put(self, blocks: Mapping[Key, bytes | memoryview]) -> None:
        """On a full disk, training goes on without the cache."""
        with suppress(OSError), self._opened() as file:
            for key, block in blocks.items():
                digest, start, held = self._set_of(file, key)
                free = [way for way, other in enumerate(held) if other == digest or not any(other)]
                # In epochs over more than fits, evicting the least recently used would never hit.
                way = free[0] if free else secrets.randbelow(_WAYS)
                prefix = _PREFIX.pack(crc32c(digest + block), len(block))
                disk.write_at(file, prefix + block, _slot(start, way))
                disk.write_at(file, digest, start + way * _DIGEST_BYTES)

    def _set_of(self, file: int, key: Key) -> tuple[bytes, int, list[bytes]]:
        """A key's digest, where its set begins, and the digests that the set holds."""
        name, number = key
        digest = hashlib.blake2b(f"{name} {number}".encode(), digest_size=_DIGEST_BYTES).digest()
        # A file's blocks take the sets in turn, which fills them more evenly than chance would.
        start = (crc32c(name.encode()) + number) % (self.limit // _SET_BYTES) * _SET_BYTES
        keys = disk.read_at(file, _KEYS_BYTES, start)
        held = [keys[at : at + _DIGEST_BYTES] for at in range(0, _KEYS_BYTES, _DIGEST_BYTES)]
        return digest, start, held

    @contextmanager
    def _opened(self) -> Iterator[int]:
        os.makedirs(self.folder, exist_ok=True)
        file = disk.open_file(f"{self.folder}/trajstore.cache", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            yield file
        finally:
            os.close(file)


def blocks_of(name: str, offset: int, size: int) -> list[Key]:
    numbers = range(offset // BLOCK_BYTES, math.ceil((offset + size) / BLOCK_BYTES))
    return [(name, number) for number in numbers]


def _slot(start: int, way: int) -> int:
    return start + _KEYS_BYTES + way * _SLOT_BYTES
