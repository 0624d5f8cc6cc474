"""A store in a folder on a disk."""

import os
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from trajstore._storage import disk
from trajstore.errors import StoreNotFoundError

_CAN_ADVISE = hasattr(os, "posix_fadvise")
if _CAN_ADVISE:
    import resource

    _CAN_ADVISE = hasattr(resource, "RUSAGE_THREAD")


@dataclass(frozen=True)
class LocalStorage:
    """Keeps no file open between calls, so it forks and pickles freely and pins no disk space."""

    url: str
    is_remote: ClassVar[bool] = False
    rewrite_seconds: ClassVar[float] = 0

    @property
    def folder(self) -> str:
        return self.url

    def inside(self, folder: str) -> "LocalStorage":
        return LocalStorage(self._path(folder))

    def read(self, name: str) -> bytes:
        with open(self._path(name), "rb", buffering=0, opener=disk.open_file) as file:
            return file.read()

    def read_start(self, name: str, size: int) -> bytes:
        with open(self._path(name), "rb", buffering=0, opener=disk.open_file) as file:
            return file.read(size)

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Read the ranges in turn. Once one has missed the page cache, prefetch them all."""
        data = [b""] * len(ranges)
        by_file: dict[str, list[int]] = defaultdict(list)
        for position, (name, _, _) in enumerate(ranges):
            by_file[name].append(position)
        blocks = _blocks_read() if len(ranges) > 2 and _CAN_ADVISE else None
        done = 0
        for name, positions in by_file.items():
            descriptor = disk.open_file(self._path(name), os.O_RDONLY)
            try:
                for position in positions:
                    _, offset, size = ranges[position]
                    data[position] = disk.read_at(descriptor, size, offset)
                    done += 1
                    # Check for a miss only when `done` is a power of two.
                    if blocks is not None and not done & (done - 1) and _blocks_read() > blocks:
                        self._prefetch(ranges, by_file)
                        blocks = None
            finally:
                os.close(descriptor)
        return data

    def _prefetch(
        self, ranges: Sequence[tuple[str, int, int]], by_file: dict[str, list[int]]
    ) -> None:
        for name, positions in by_file.items():
            descriptor = disk.open_file(self._path(name), os.O_RDONLY)
            try:
                for position in positions:
                    os.posix_fadvise(descriptor, *ranges[position][1:], os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)

    def put(self, name: str, data: bytes) -> None:
        folder = os.path.dirname(name)
        try:
            _make_folder(self._path(folder))
        except FileNotFoundError:
            raise StoreNotFoundError(
                f"there is no store at {self.url} any more: it was moved or removed"
            ) from None
        _write(self._path(name), data)
        self.sync(folder)

    def create(self, name: str, data: bytes) -> None:
        path = self._path(name)
        temporary = f"{os.path.dirname(path)}/{uuid.uuid4().hex}.tmp"
        _write(temporary, data)
        try:
            disk.publish(temporary, path)
        finally:
            disk.unlink(temporary)
        self.sync(os.path.dirname(name))

    def replace(self, name: str, data: bytes) -> None:
        # In place, because ext4 flushes a file that is renamed over another.
        path = self._path(name)
        with suppress(FileNotFoundError):
            if os.stat(path).st_nlink > 1:  # A copy made with `cp -al` must not change with us.
                os.unlink(path)
        descriptor = disk.open_file(path, os.O_WRONLY | os.O_CREAT)
        try:
            os.ftruncate(descriptor, os.write(descriptor, data))
        finally:
            os.close(descriptor)

    def make_folder(self, folder: str) -> None:
        path = Path(self._path(folder))
        for ancestor in reversed([path, *path.parents]):
            _make_folder(str(ancestor))

    def sync(self, folder: str) -> None:
        disk.sync_folder(self._path(folder))

    def files(self, folder: str) -> list[str]:
        try:
            return os.listdir(self._path(folder))
        except FileNotFoundError:
            return []

    def modified(self, name: str) -> float:
        return os.stat(self._path(name)).st_mtime

    def delete(self, name: str) -> None:
        disk.unlink(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self.url}/{name}"


def _blocks_read() -> int:
    """How many blocks this thread has read from the disk, and not from the page cache."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


def _write(path: str, data: bytes) -> None:
    """Write and sync a file. After a failure, no partial file is left."""
    try:
        with open(path, "wb") as file:
            file.write(data)
            file.flush()
            disk.sync(file.fileno())
    except BaseException:
        with suppress(OSError):
            os.unlink(path)
        raise


def _make_folder(path: str) -> None:
    if not os.path.isdir(path):
        with suppress(FileExistsError):
            os.mkdir(path)
        disk.sync_folder(os.path.dirname(path))
