"""A store in a bucket or on a web server."""

import errno
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from trajstore._storage.disk_cache import BLOCK_BYTES, DiskCache, Downloads, Key, blocks_of
from trajstore._storage.location import Location
from trajstore._system import concurrently
from trajstore.errors import NotAllowedError

Range = tuple[str, int, int]
"""A file's name, an offset and a size."""

WRITABLE = ("s3", "s3a", "gs", "gcs")
"""The protocols in which fsspec can atomically create a file only if it is absent."""

_SLACK = 0.25  # The bytes between ranges that may be fetched too, as a share of those needed.
_MAX_GAP = 1 << 20
_PROBE_FILES = ("log/latest", f"log/{0:020}.arrow")  # Every store has one of these, or both.


@dataclass(frozen=True)
class RemoteStorage:
    location: Location
    cache: DiskCache | None = None
    downloads: Downloads | None = field(default=None, compare=False)
    writes: bool = True
    is_remote: ClassVar[bool] = True
    folder: ClassVar[None] = None

    @property
    def url(self) -> str:
        return repr(self.location)

    @property
    def rewrite_seconds(self) -> float:
        """Google allows one write a second to a name. Another second allows for slow requests."""
        return 2 if self.location.service == "gcs" else 0

    def inside(self, folder: str) -> "RemoteStorage":
        return RemoteStorage(self.location / folder, writes=self.writes)

    def read(self, name: str) -> bytes:
        with self._reading(name) as file:
            return file.read()

    def read_start(self, name: str, size: int) -> bytes:
        with self._reading(name) as file:
            return file.read_start(size)

    @contextmanager
    def _reading(self, name: str) -> Iterator[Location]:
        """Yield a file's location, and raise `FileNotFoundError` for a refusal that means "absent".

        A bucket that may not be listed answers 403 for a missing file, to hide what it holds.
        """
        try:
            yield self.location / name
        except NotAllowedError as refusal:
            if self.writes or self.location.service == "hf" or self._may_list():
                raise
            if not self._may_read():
                raise NotAllowedError(
                    f"{refusal}. A bucket that may not be listed also says so of an absent store"
                ) from None
            raise FileNotFoundError(errno.ENOENT, "No such file", f"{self.url}/{name}") from None

    def _may_list(self) -> bool:
        if self.location.is_web:  # A web server may be the front of such a bucket.
            return False
        try:
            self.location.names()
        except NotAllowedError:
            return False
        return True

    def _may_read(self) -> bool:
        """Whether the store's log can be read now. Never cached, since credentials expire."""
        for name in _PROBE_FILES:
            with suppress(NotAllowedError, FileNotFoundError):
                (self.location / name).read()
                return True
        return False

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        if self.cache is None:
            return self._fetch_ranges(ranges)
        return self._read_through(self.cache, ranges)

    def _fetch_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        requests, request_indices = _merge_ranges(ranges, whole=self.location.ignores_ranges)
        replies = self._fetch(requests)
        parts = []
        for (_, offset, size), index in zip(ranges, request_indices, strict=True):
            start = offset - requests[index][1]
            parts.append(replies[index][start : start + size])
        return parts

    def _fetch(self, requests: Sequence[Range]) -> dict[int, bytes]:
        """The bytes of each request, by position. Those without a whole reply get a thread each."""
        replies = self.location.request_ranges(requests)

        def complete(position: int) -> bytes:
            name, offset, size = requests[position]
            with self._reading(name) as file:
                return file.read_range(offset, size, replies.get(position))

        fetched = {
            position: reply
            for position, reply in replies.items()
            if isinstance(reply, bytes) and len(reply) == requests[position][2]
        }
        left = [position for position in range(len(requests)) if position not in fetched]
        return fetched | dict(zip(left, concurrently(complete, left), strict=True))

    def _read_through(self, cache: DiskCache, ranges: Sequence[Range]) -> list[bytes]:
        """Read ranges through the disk cache. Only segments are read so, and they never change."""
        root = f"{self.url}/"  # Stores share a cache, so keys hold the whole URL.
        keys_by_range = [blocks_of(root + name, offset, size) for name, offset, size in ranges]
        ends: dict[Key, int] = {}  # How much of each block is needed.
        for keys, (_, offset, size) in zip(keys_by_range, ranges, strict=True):
            for key in keys:
                end = min(BLOCK_BYTES, offset + size - key[1] * BLOCK_BYTES)
                ends[key] = max(end, ends.get(key, 0))
        # A block that is too short is a miss: the truncated file may have been uploaded again.
        blocks = {key: block for key, block in cache.get(ends).items() if len(block) >= ends[key]}
        if self.downloads and (missing := [key for key in ends if key not in blocks]):
            urls = [url for url, _ in missing]
            self.downloads.fetch(urls, lambda url: self.read(url.removeprefix(root)))
            blocks |= cache.get(missing)
        if missing := [key for key in ends if key not in blocks]:
            requests = [
                (url.removeprefix(root), number * BLOCK_BYTES, BLOCK_BYTES)
                for url, number in missing
            ]
            fetched = dict(zip(missing, self._fetch_ranges(requests), strict=True))
            cache.put(fetched)
            blocks |= fetched
        parts = []
        for keys, (_, offset, size) in zip(keys_by_range, ranges, strict=True):
            start = offset % BLOCK_BYTES
            parts.append(b"".join(blocks[key] for key in keys)[start : start + size])
        return parts

    def put(self, name: str, data: bytes) -> None:
        (self.location / name).attempt(lambda fs, address: fs.pipe_file(address, data))

    def create(self, name: str, data: bytes) -> None:
        def create(fs: Any, address: str) -> None:
            try:
                fs.pipe_file(address, data, mode="create", **self._no_cache_options)
            except Exception as error:
                # Servers tell of a lost race in many ways, and trying again would not help.
                if not isinstance(error, FileExistsError) and (self.location / name).exists():
                    raise FileExistsError(errno.EEXIST, "File exists") from None
                raise

        (self.location / name).attempt(create)

    def replace(self, name: str, data: bytes) -> None:
        def replace(fs: Any, address: str) -> None:
            fs.pipe_file(address, data, **self._no_cache_options)

        (self.location / name).attempt(replace, attempts=1)

    @property
    def _no_cache_options(self) -> dict[str, Any]:
        """Upload options that stop Google from serving a public file after it changed or went."""
        is_google = self.location.service == "gcs"
        return {"fixed_key_metadata": {"cache_control": "no-store"}} if is_google else {}

    def make_folder(self, folder: str) -> None:
        """A folder is only a part of its objects' names."""

    def sync(self, folder: str) -> None:
        """An object is durable once it can be seen."""

    def files(self, folder: str) -> list[str]:
        """The names in a folder; none on a web server, or if a reader may not list the bucket."""
        try:
            return [] if self.location.is_web else (self.location / folder).names()
        except NotAllowedError:
            if self.writes or not self._may_read():
                raise
            return []

    def modified(self, name: str) -> float:
        moment = (self.location / name).attempt(lambda fs, address: fs.modified(address))
        return float(moment.timestamp())

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            (self.location / name).attempt(lambda fs, address: fs.rm_file(address))


def _merge_ranges(ranges: Sequence[Range], whole: bool) -> tuple[list[Range], list[int]]:
    """Merge nearby ranges. Returns the requests, and for each range the index of its request.

    The smallest gaps are closed first. With `whole`, all the ranges of a file become one request.
    """
    order = sorted(range(len(ranges)), key=ranges.__getitem__)
    gaps = []  # Before each range in `order`. The first of a file has an infinite one.
    ends = defaultdict[str, int](int)
    for name, offset, size in map(ranges.__getitem__, order):
        gaps.append(max(0, offset - ends[name]) if name in ends else np.inf)
        ends[name] = max(ends[name], offset + size)
    spare = _SLACK * sum(size for _, _, size in ranges)
    closed = set()
    for position in np.argsort(gaps, kind="stable").tolist():
        spare -= gaps[position]
        if gaps[position] < np.inf and (whole or (spare >= 0 and gaps[position] <= _MAX_GAP)):
            closed.add(position)
    requests: list[Range] = []
    request_indices = [0] * len(ranges)
    for position, index in enumerate(order):
        name, offset, size = ranges[index]
        _, start, length = requests.pop() if position in closed else (name, offset, 0)
        requests.append((name, start, max(length, offset + size - start)))
        request_indices[index] = len(requests) - 1
    return requests, request_indices
