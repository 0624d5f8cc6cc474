"""A file at a URL, for libraries that read and seek."""

import io
from collections.abc import Callable
from typing import Any


class RemoteFile(io.RawIOBase):
    """Each read is one request, unless the server only ever sends the whole file."""

    def __init__(
        self, name: str, size: int, fetch: Callable[[int, int], tuple[int, bytes]]
    ) -> None:
        self.name, self._size, self._fetch = name, size, fetch
        self._position = 0
        self._held = 0, b""
        """The last reply, and where in the file it begins."""

    def __repr__(self) -> str:
        return self.name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        if start >= stop:
            return 0
        if not self._held[0] <= start < stop <= self._held[0] + len(self._held[1]):
            self._held = self._fetch(start, stop - start)
        first, data = self._held
        part = memoryview(data)[start - first : stop - first]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)
