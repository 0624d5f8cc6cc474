"""A file in memory that a loader's process makes, and its workers find, map and lock.

It needs Linux. It has no name in any folder, so it goes with the last process that has it open, and
a container's limit on shared memory does not apply. It takes no memory until it is written.
"""

import ctypes
import math
import mmap
import os
import struct
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self
from uuid import uuid4

import numpy as np

from trajstore._arrays import Array
from trajstore._system import IS_WINDOWS

if not IS_WINDOWS:
    import fcntl

_IS_LINUX = sys.platform == "linux" and not IS_WINDOWS

# A Python that was built for old systems, as conda's and uv's are, may lack Linux's own names.
_MFD_CLOEXEC = 1
_F_OFD_SETLK, _F_OFD_SETLKW = 37, 38


class FileAddress(NamedTuple):
    """Where another process on this machine finds a `MemoryFile`."""

    pid: int
    descriptor: int
    name: str


class MemoryFile:
    """One process's handle on the file. The file is closed when the handle is dropped."""

    def __init__(self, descriptor: int, address: FileAddress) -> None:
        self._descriptor, self.address = descriptor, address
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def create(cls, size: int) -> Self | None:
        """A new file of zeros, or None if the system cannot make one."""
        create = _IS_LINUX and getattr(ctypes.CDLL(None), "memfd_create", None)
        name = f"trajstore-{uuid4().hex}"
        if not create or (descriptor := create(name.encode(), _MFD_CLOEXEC)) < 0:
            return None
        file = cls(descriptor, FileAddress(os.getpid(), descriptor, name))
        try:
            os.ftruncate(descriptor, size)
        except OSError:
            return None
        return file

    @classmethod
    def attach(cls, address: FileAddress) -> Self | None:
        """Open the file in a worker. None if its maker is on another machine, or has closed it."""
        for process in ("self", address.pid):  # A forked worker has inherited the descriptor.
            with suppress(OSError):
                path = f"/proc/{process}/fd/{address.descriptor}"
                if address.name not in os.readlink(path):
                    continue
                file = cls(os.open(path, os.O_RDWR), address)
                # The maker may have closed the descriptor meanwhile, and used it for another file.
                if address.name in os.readlink(file.path):
                    return file
        return None

    @property
    def path(self) -> str:
        """A path by which this process can open the file again."""
        return f"/proc/self/fd/{self._descriptor}"

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def write(self, offset: int, data: bytes) -> None:
        os.pwrite(self._descriptor, data, offset)

    def array(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """A part of the file, mapped into memory. `offset` is a number of whole pages."""
        memory = mmap.mmap(self._descriptor, math.prod(shape) * dtype.itemsize, offset=offset)
        return np.frombuffer(memory, dtype).reshape(shape)

    @contextmanager
    def locked(self, byte: int, wait: bool = True) -> Iterator[bool]:
        """Keep other handles off one byte, and yield whether that succeeded.

        A killed process's lock is freed. Threads that share a handle share its locks too.
        """
        try:
            yield self._lock(byte, fcntl.F_WRLCK, _F_OFD_SETLKW if wait else _F_OFD_SETLK)
        finally:
            self._lock(byte, fcntl.F_UNLCK, _F_OFD_SETLK)

    def _lock(self, byte: int, kind: int, command: int) -> bool:
        """`lockf` would report a deadlock when threads of two processes wait for each other."""
        try:
            fcntl.fcntl(self._descriptor, command, struct.pack("hhqqq", kind, 0, byte, 1, 0))
        except BlockingIOError:
            return False
        return True


def whole_pages(size: int) -> int:
    """`size`, rounded up to what can be mapped."""
    return -(-size // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
