"""The few calls through which every byte of a store is read and written."""

from collections.abc import Sequence
from typing import Protocol

from trajstore._storage.disk_cache import DiskCache, Downloads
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
        """Whether calls go to a server. A server may still carry out a call that has failed."""

    @property
    def rewrite_seconds(self) -> float:
        """How long to leave between two calls of `replace` on one file, from all writers."""

    @property
    def folder(self) -> str | None:
        """The local folder that holds the files, or None if they are not on a disk."""

    def inside(self, folder: str) -> "Storage":
        """A storage whose root is the subfolder `folder` of this one."""

    def read(self, name: str) -> bytes:
        """A whole file."""

    def read_start(self, name: str, size: int) -> bytes:
        """The first `size` bytes of a file, bypassing every cache. A server may send more."""

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """The bytes of each (name, offset, size): fewer where the file ends early."""

    def put(self, name: str, data: bytes) -> None:
        """Write a file under a name that nobody else uses, durably."""

    def create(self, name: str, data: bytes) -> None:
        """Write a file atomically and durably, or raise `FileExistsError`.

        After any other error, the file may or may not have been written.
        """

    def replace(self, name: str, data: bytes) -> None:
        """Write a small file over its old content. A reader, or power loss, may find it torn."""

    def make_folder(self, folder: str) -> None:
        """Make a folder and its parents, durably. No other call makes the store's root."""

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
    """The storage for a local path or a URL. `options` are the user's `storage_options`."""
    location = Location.of(path, options)
    cache = None if cache_folder is None else DiskCache.at(cache_folder, cache_bytes)
    if writes and not location.is_local and location.protocol not in WRITABLE:
        raise NotAllowedError(
            f"{location} can only be read: a store is written on a disk, or at s3:// or gs://"
        )
    if cache is not None:
        cache.prepare()
    if location.is_local:
        return LocalStorage(location.path)
    downloads = None
    if location.service == "hf":  # The Hub allows too few requests to fetch chunk by chunk.
        cache = cache or DiskCache.for_hub(cache_bytes)
        downloads = Downloads(cache) if cache else None
    return RemoteStorage(location, cache, downloads, writes)
