"""Fetches one column's bytes from any number of segments, and says which file is damaged.

Each call asks the storage once for all the ranges that it needs. An array is numbered as
`Addresses` does it: 2 * segment id, plus 1 for final values.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from random import SystemRandom
from typing import Any
from weakref import WeakValueDictionary

from cachetools import LRUCache

from trajstore._columns.codec_table import codec_of_chain
from trajstore._columns.codecs import Attachment, TensorCodec
from trajstore._columns.malformed import MalformedError
from trajstore._columns.schema import Column
from trajstore._format import manifest, shard
from trajstore._format.decoding_slots import DecodingSlot
from trajstore._format.manifest import Member, Segment
from trajstore._format.shard import Shard
from trajstore._storage import Storage
from trajstore._system import Lock
from trajstore.errors import CorruptionError, storage_errors

Key = tuple[Any, ...]
"""A key in a `Cache`. Its first element is a segment's id."""


class Cache:
    """Parts of segments, within a budget in bytes. Thread-safe.

    Each call takes the items out, and puts them back when it is done. So a call that Ctrl-C or a
    fork cuts short leaves no half-changed items behind, only an empty cache.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._items: LRUCache[Key, tuple[Any, int]] | None = None
        self._lock = Lock()

    def _take(self) -> LRUCache[Key, tuple[Any, int]]:
        items, self._items = self._items, None
        return LRUCache(self._budget, itemgetter(1)) if items is None else items

    def get(self, keys: Iterable[Key]) -> list[Any]:
        """The value of each key, or None."""
        with self._lock:
            items = self._take()
            found = [items[key][0] if key in items else None for key in keys]
            self._items = items
        return found

    def put(self, key: Key, value: object, size: int) -> None:
        if size <= self._budget:
            with self._lock:
                items = self._take()
                items[key] = value, size
                self._items = items

    def keep_only(self, segment_ids: Container[int]) -> None:
        with self._lock:
            items = self._take()
            for key in [key for key in items if key[0] not in segment_ids]:
                del items[key]
            self._items = items


class ShardCache:
    """Parsed shards, within a budget in bytes. Thread-safe.

    They are kept in plain dicts, in which the compiled gather looks them up.
    """

    def __init__(self, budget: int) -> None:
        self._budget, self._used = budget, 0
        self.by_column: dict[str, dict[int, Shard]] = defaultdict(dict)
        self.codecs: WeakValueDictionary[str, TensorCodec] = WeakValueDictionary()
        """The codecs that have an attachment, by its SHA-256, so that shards share them."""

    def put(self, name: str, array: int, shard: Shard) -> None:
        self._used += _memory([shard])
        if self._used > self._budget:
            self._keep(
                lambda _: True
            )  # Recount: a shared codec was counted for each of its shards.
            if self._used > self._budget * 3 // 4:
                # Batches draw at random, so no shard is likelier to be needed than another.
                # Half are dropped, by one of the random bits of their segment's id.
                bit = 2 << SystemRandom().randrange(60)
                self._keep(lambda array: array & bit != 0)
        self.by_column[name][array] = shard

    def keep_only(self, segment_ids: Container[int]) -> None:
        self._keep(lambda array: array // 2 in segment_ids)

    def _keep(self, is_kept: Callable[[int], bool]) -> None:
        kept: dict[str, dict[int, Shard]] = defaultdict(dict)
        for name, shards in self.by_column.copy().items():
            kept[name] = {array: x for array, x in shards.copy().items() if is_kept(array)}
        self._used = _memory([shard for shards in kept.values() for shard in shards.values()])
        self.by_column = kept


def _memory(shards: list[Shard]) -> int:
    codecs = {shard.codec for shard in shards}
    return sum(shard.memory for shard in shards) + sum(codec.memory for codec in codecs)


class MissingSegmentError(CorruptionError):
    """A segment's file is gone. That is damage, unless the log has meanwhile retired it."""


@dataclass(slots=True)
class Fetcher:
    """Fetches the manifests, shard indexes and bytes of one column, through a reader's caches."""

    name: str
    """The column's key, with its revision if it has one."""
    column: Column
    segments: Mapping[int, Segment]
    storage: Storage
    trusts: Callable[[str], bool]
    manifests: Cache
    known_shards: ShardCache
    blocks: Cache
    """Decoded blocks of table columns."""
    slot: DecodingSlot | None = None
    """That of the thread which decodes the bytes."""

    @property
    def file_key(self) -> str:
        return manifest.file_key(self.name)

    def read_manifests(
        self, segment_ids: Iterable[int]
    ) -> dict[int, dict[tuple[str, int], Member]]:
        """For each segment, the manifest of the file that holds the column."""
        parts = {key: self.segments[key].part_with(self.name) for key in segment_ids}
        cached = self.manifests.get((key, part.name) for key, part in parts.items())
        manifests = dict(zip(parts, cached, strict=True))
        unread = [key for key, known in manifests.items() if known is None]
        fetched = self.fetch([parts[key].manifest_range for key in unread])
        for key, data in zip(unread, fetched, strict=True):
            with self.damage_in(parts[key].file):
                manifests[key] = manifest.parse(parts[key], key, data)
            self.manifests.put((key, parts[key].name), manifests[key], 8 * len(data))
        return manifests

    def members(self, arrays: list[int]) -> list[Member]:
        """What the manifests say of each of the column's `arrays`."""
        manifests = self.read_manifests(array // 2 for array in arrays)
        members = []
        for array in arrays:
            member = manifests[array // 2].get((self.file_key, array))
            if member is None:
                file = self.segments[array // 2].part_with(self.name).file
                raise self.damage_error(file, "its manifest lacks the column")
            members.append(member)
        return members

    def shards(self, arrays: list[int]) -> list[Shard]:
        """The shard of each of `arrays`. Raises if one has a codec that is not allowed."""
        cached = self.known_shards.by_column[self.name]
        shards = {array: cached.get(array) for array in arrays}
        members = self.members([array for array, known in shards.items() if known is None])
        codecs, ranges = [], []
        for member in members:
            with self.damage_in(member.file):
                codecs.append(self.codec_of(member))
                codecs[-1].check_allowed(self.name, self.trusts)
                ranges.append(shard.index_range(member, self.column))
        indexes = iter(self.fetch([index for index in ranges if index]))
        for member, has_index, codec in zip(members, ranges, codecs, strict=True):
            with self.damage_in(member.file):
                index = next(indexes) if has_index else None
                parsed = shard.parse(member, self.column, index, codec, self.storage.folder)
            self.known_shards.put(self.name, member.array, parsed)
            shards[member.array] = parsed
        return [shards[array] for array in arrays]  # type: ignore[misc]

    def codec_of(self, member: Member) -> TensorCodec:
        """The codec that decodes `member`. An attachment is fetched only if no codec has it yet."""
        codec, copy = codec_of_chain(member.codecs), member.attachment
        if copy is None:
            return codec
        if known := self.known_shards.codecs.get(copy.sha256):
            return known
        [text] = self.fetch([(member.file, copy.offset, copy.size)])
        with self.damage_in(member.file):
            if hashlib.sha256(text).hexdigest() != copy.sha256 or not text.isascii():
                raise MalformedError(f"the checksum of its {copy.key} does not match")
            codec = codec.with_attachment(Attachment(text.decode(), copy.sha256, copy.fields))
        self.known_shards.codecs[copy.sha256] = codec
        return codec

    def fetch(self, ranges: list[tuple[str, int, int]]) -> list[bytes]:
        """The bytes of each (file, offset, size)."""
        if not ranges:
            return []
        with storage_errors(f"read column {self.file_key!r} of {self.storage.url}"):
            try:
                fetched = (self.slot or self.storage).read_ranges(ranges)
            except FileNotFoundError as error:
                raise MissingSegmentError(
                    f"cannot read column {self.file_key!r}: {error.filename} is missing",
                    file=error.filename,
                ) from None
        if sum(map(len, fetched)) != sum(map(itemgetter(2), ranges)):
            for (file, _, size), data in zip(ranges, fetched, strict=True):
                if len(data) != size:
                    raise self.damage_error(file, "it is cut short")
        return fetched

    @contextmanager
    def damage_in(self, file: str) -> Iterator[None]:
        """Report malformed bytes as a `CorruptionError` that names `file`."""
        try:
            yield
        except MalformedError as error:
            raise self.damage_error(file, error) from error

    def damage_error(self, file: str, cause: object) -> CorruptionError:
        url = f"{self.storage.url}/{file}"
        return CorruptionError(
            f"cannot read column {self.file_key!r}: {url} is damaged ({cause})", file=url
        )
