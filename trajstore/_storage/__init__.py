"""The few calls through which every byte of a store is read and written."""

import os
from collections.abc import Sequence
from typing import Protocol

from trajstore._errors import ArgumentTypeError, UnsupportedError
from trajstore._storage.local import LocalStorage


class Storage(Protocol):
    """Files named by `/`-separated paths. Only `FileNotFoundError` means that one is absent."""

    @property
    def url(self) -> str: ...

    def read(self, name: str) -> bytes:
        """A whole file."""

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """The bytes of each (name, offset, size): fewer where the file ends early."""

    def put(self, name: str, data: bytes) -> None:
        """Write a file under a name that nobody else uses, durably."""

    def create(self, name: str, data: bytes) -> None:
        """Write a file whole and durably, or fail if it exists. It may exist after an error."""

    def replace(self, name: str, data: bytes) -> None:
        """Write a small file over its old content. A reader, or power loss, may find it torn."""

    def sync(self, folder: str) -> None:
        """Make the names in a folder durable."""

    def files(self, folder: str) -> list[str]:
        """The names in a folder, listed afresh. A missing folder is empty."""

    def modified(self, name: str) -> float:
        """When a file was written, in seconds since the epoch."""

    def delete(self, name: str) -> None:
        """Remove a file, if it is there."""


def storage_at(path: str | os.PathLike[str]) -> Storage:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"the path must be a str or PathLike, not {path!r}")
    location = os.fsdecode(path).removeprefix("file://")
    if "://" in location:
        protocol = location.partition("://")[0]
        raise UnsupportedError(f"cannot open a {protocol}:// URL: a store must be a local folder")
    return LocalStorage(os.path.abspath(os.path.expanduser(location)))
