"""A store that lasts as long as the object, for the buffer of a stream."""

import errno
import time
from collections.abc import Sequence


class MemoryStorage:
    url = "a stream's buffer"
    is_remote = False
    rewrite_seconds = 0
    folder = None

    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}

    def inside(self, folder: str) -> "MemoryStorage":
        return MemoryStorage()

    def read(self, name: str) -> bytes:
        if name not in self._files:
            raise FileNotFoundError(errno.ENOENT, "No such file", name)
        return self._files[name]

    def read_start(self, name: str, size: int) -> bytes:
        return self.read(name)[:size]

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        return [self.read(name)[offset : offset + size] for name, offset, size in ranges]

    def put(self, name: str, data: bytes) -> None:
        self._files[name] = data

    create = replace = put  # A buffer has only one writer, so nothing can race.

    def make_folder(self, folder: str) -> None:
        """A folder is only a part of its files' names."""

    def sync(self, folder: str) -> None:
        """Nothing here is durable."""

    def files(self, folder: str) -> list[str]:
        return [name.rpartition("/")[2] for name in self._files if name.startswith(f"{folder}/")]

    def modified(self, name: str) -> float:
        return time.time()

    def delete(self, name: str) -> None:
        self._files.pop(name, None)
