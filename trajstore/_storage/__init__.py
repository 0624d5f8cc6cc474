"""The few calls through which every byte of a store is read and written."""

from collections.abc import Sequence
from typing import Protocol

from trajstore._storage.disk_cache import DiskCache
from trajstore._storage.downloads import Downloads
from trajstore._storage.local import LocalStorage
from trajstore._storage.location import Location, Options, PathLike
from trajstore._storage.remote import WRITABLE, RemoteStorage
from trajstore.errors import NotAllowedError


class Storage(Protocol):
    """Files named by `/`-separated paths. Only `FileNotFoundError` means that one is absent."""

    @property
    def url(self) -> str: ...

    @property
    def is_remote(self) -> bool:
        """Whether each call waits for a server, which may still act on one that failed."""

    @property
    def rewrite_seconds(self) -> float:
        """How long to leave between two calls of `replace` on one file, from all writers."""

    @property
    def folder(self) -> str | None:
        """Where the files can be opened, if they are on a disk."""

    def inside(self, folder: str) -> "Storage":
        """The storage of a store in one of its folders."""

    def read(self, name: str) -> bytes:
        """A whole file."""

    def read_start(self, name: str, size: int) -> bytes:
        """About the first `size` bytes, as they are now: no cache keeps or gives them."""

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """The bytes of each (name, offset, size): fewer where the file ends early."""

    def put(self, name: str, data: bytes) -> None:
        """Write a file under a name that nobody else uses, durably."""

    def create(self, name: str, data: bytes) -> None:
        """Write a file whole and durably, or fail if it exists. It may exist after an error."""

    def replace(self, name: str, data: bytes) -> None:
        """Write a small file over its old content. A reader, or power loss, may find it torn."""

    def make_folder(self, folder: str) -> None:
        """Make a folder and those above it, durably. No other call makes the store's own."""

    def sync(self, folder: str) -> None:
        """Make the names in a folder durable."""

    def files(self, folder: str) -> list[str]:
        """The names in a folder, listed afresh. A missing folder is empty."""

    def modified(self, name: str) -> float:
        """When a file was written, in seconds since the epoch."""

    def delete(self, name: str) -> None:
        """Remove a file, if it is there."""


def storage_at(
    path: PathLike,
    options: Options,
    *,
    writes: bool = True,
    cache_folder: PathLike | None = None,
    cache_bytes: int = DiskCache.MIN_BYTES,
) -> Storage:
    place = Location.of(path, options)
    cache = None if cache_folder is None else DiskCache.at(cache_folder, cache_bytes)
    if place.is_local:
        return LocalStorage(place.path)
    if writes and place.protocol not in WRITABLE:
        raise NotAllowedError(
            f"{place} can only be read: a store is written on a disk, or at s3:// or gs://"
        )
    if cache is not None:
        cache.prepare()
    downloads = None
    if place.service == "hf":  # It allows too few requests to fetch each batch's chunks.
        cache = cache or DiskCache.of_hub(cache_bytes)
        downloads = Downloads(cache) if cache else None
    return RemoteStorage(place, cache, downloads, writes)
