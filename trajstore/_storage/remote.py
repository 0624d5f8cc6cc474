"""A store in a bucket or on a web server."""

import errno
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from trajstore._storage.disk_cache import BLOCK_BYTES, DiskCache, Key, blocks_of
from trajstore._storage.downloads import Downloads
from trajstore._storage.location import Location
from trajstore._system import concurrently
from trajstore.errors import NotAllowedError

Range = tuple[str, int, int]

WRITABLE = ("s3", "s3a", "gs", "gcs")
"""Where fsspec creates a file only if it is absent, in one step."""

_SLACK = 0.25  # The bytes between ranges that may be fetched too, as a share of those needed.
_MAX_GAP = 1 << 20
_LANDMARKS = ("log/latest", f"log/{0:020}.arrow")  # Every store has one of these, or both.


@dataclass(frozen=True)
class RemoteStorage:
    place: Location
    cache: DiskCache | None = None
    downloads: Downloads | None = field(default=None, compare=False)
    writes: bool = True
    is_remote: ClassVar[bool] = True
    folder: ClassVar[None] = None

    @property
    def url(self) -> str:
        return repr(self.place)

    @property
    def rewrite_seconds(self) -> float:
        """Google allows one write a second to a name. The rest is for requests that are slow."""
        return 2 if self.place.service == "gcs" else 0

    def inside(self, folder: str) -> "RemoteStorage":
        return RemoteStorage(self.place / folder, writes=self.writes)

    def read(self, name: str) -> bytes:
        with self._reading(name) as file:
            return file.read()

    def read_start(self, name: str, size: int) -> bytes:
        with self._reading(name) as file:
            return file.read_start(size)

    @contextmanager
    def _reading(self, name: str) -> Iterator[Location]:
        """A bucket that may not be listed refuses a missing file, so as not to tell what it has."""
        try:
            yield self.place / name
        except NotAllowedError as refusal:
            if self.writes or self.place.service == "hf" or self._may_list():
                raise
            if not self._may_read():
                raise NotAllowedError(
                    f"{refusal}. A bucket that may not be listed also says so of an absent store"
                ) from None
            raise FileNotFoundError(errno.ENOENT, "No such file", f"{self.url}/{name}") from None

    def _may_list(self) -> bool:
        if self.place.is_web:  # It may stand in front of a bucket.
            return False
        try:
            self.place.names()
        except NotAllowedError:
            return False
        return True

    def _may_read(self) -> bool:
        """Asked anew each time, since credentials expire."""
        for name in _LANDMARKS:
            with suppress(NotAllowedError, FileNotFoundError):
                (self.place / name).read()
                return True
        return False

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        return self._fetched(ranges) if self.cache is None else self._cached(self.cache, ranges)

    def _fetched(self, ranges: Sequence[Range]) -> list[bytes]:
        requests, owners = _merged(ranges, whole=self.place.ignores_ranges)
        replies = concurrently(self._fetch, requests)
        parts = []
        for (_, offset, size), owner in zip(ranges, owners, strict=True):
            start = offset - requests[owner][1]
            parts.append(replies[owner][start : start + size])
        return parts

    def _fetch(self, request: Range) -> bytes:
        name, offset, size = request
        with self._reading(name) as file:
            return file.read_range(offset, size)

    def _cached(self, cache: DiskCache, ranges: Sequence[Range]) -> list[bytes]:
        """Only segments are read by range, and they never change."""
        root = f"{self.url}/"  # Stores share a cache, and one must not speak for another.
        needs = [blocks_of(root + name, offset, size) for name, offset, size in ranges]
        ends: dict[Key, int] = {}  # How much of each block is needed.
        for need, (_, offset, size) in zip(needs, ranges, strict=True):
            for key in need:
                end = min(BLOCK_BYTES, offset + size - key[1] * BLOCK_BYTES)
                ends[key] = max(end, ends.get(key, 0))
        # A block of a file that was cut short is no hit, since its upload may have been repeated.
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
            fetched = dict(zip(missing, self._fetched(requests), strict=True))
            cache.put(fetched)
            blocks |= fetched
        parts = []
        for need, (_, offset, size) in zip(needs, ranges, strict=True):
            start = offset % BLOCK_BYTES
            parts.append(b"".join(blocks[key] for key in need)[start : start + size])
        return parts

    def put(self, name: str, data: bytes) -> None:
        (self.place / name).attempt(lambda fs, address: fs.pipe_file(address, data))

    def create(self, name: str, data: bytes) -> None:
        def create(fs: Any, address: str) -> None:
            try:
                fs.pipe_file(address, data, mode="create", **self._uncached)
            except Exception as error:
                # Servers tell of a lost race in many ways, and trying again would not help.
                if not isinstance(error, FileExistsError) and (self.place / name).exists():
                    raise FileExistsError(errno.EEXIST, "File exists") from None
                raise

        (self.place / name).attempt(create)

    def replace(self, name: str, data: bytes) -> None:
        def replace(fs: Any, address: str) -> None:
            fs.pipe_file(address, data, **self._uncached)

        (self.place / name).attempt(replace, attempts=1)

    @property
    def _uncached(self) -> dict[str, Any]:
        """Or Google may serve a public file from its cache, long after it changed or went."""
        is_google = self.place.service == "gcs"
        return {"fixed_key_metadata": {"cache_control": "no-store"}} if is_google else {}

    def make_folder(self, folder: str) -> None:
        """A folder is only a part of its objects' names."""

    def sync(self, folder: str) -> None:
        """An object is durable once it can be seen."""

    def files(self, folder: str) -> list[str]:
        """Reading needs no listing. So a web server's is not relied on, and one may be refused."""
        try:
            return [] if self.place.is_web else (self.place / folder).names()
        except NotAllowedError:
            if self.writes or not self._may_read():
                raise
            return []

    def modified(self, name: str) -> float:
        moment = (self.place / name).attempt(lambda fs, address: fs.modified(address))
        return float(moment.timestamp())

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            (self.place / name).attempt(lambda fs, address: fs.rm_file(address))


def _merged(ranges: Sequence[Range], whole: bool) -> tuple[list[Range], list[int]]:
    """Fewer requests that cover `ranges`, and which covers each. The smallest gaps close first."""
    order = sorted(range(len(ranges)), key=ranges.__getitem__)
    gaps, ends = [], defaultdict[str, int](int)
    for name, offset, size in map(ranges.__getitem__, order):
        gaps.append(max(0, offset - ends[name]) if name in ends else np.inf)
        ends[name] = max(ends[name], offset + size)
    spare, closed = _SLACK * sum(size for _, _, size in ranges), set()
    for position in np.argsort(gaps, kind="stable").tolist():
        spare -= gaps[position]
        if gaps[position] < np.inf and (whole or (spare >= 0 and gaps[position] <= _MAX_GAP)):
            closed.add(position)
    requests: list[Range] = []
    owners = [0] * len(ranges)
    for position, index in enumerate(order):
        name, offset, size = ranges[index]
        _, start, held = requests.pop() if position in closed else (name, offset, 0)
        requests.append((name, start, max(held, offset + size - start)))
        owners[index] = len(requests) - 1
    return requests, owners
